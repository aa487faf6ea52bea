"""Keeps paths inside the workspace, and out of the folders that decide what runs next."""

import os
import re
import stat
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath

from stateward.agent.guard.ignored import ignored
from stateward.errors import InvalidInputError, StateAccessDeniedError

# `.git` holds the checkout's token and hooks, `.stateward` the local store, and a workflow runs
# with the repository's secrets. They are protected at any depth, for submodules have them too.
_PROTECTED = ("/.git/", "/.github/workflows/", "/.stateward/")
_MAX_PATH = 4096


class Workspace:
    """A check holds for the moment it is made, so make it when no command is running."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = Path(root).resolve()
        if not self.root.is_dir():
            raise InvalidInputError(f"The workspace {os.fspath(root)!r} is not a folder.")
        self.hidden: dict[str, str] = {}
        """What git ignored at the start, by its name in lower case, as some disks compare it."""
        self.named: set[str] = set()
        """What may be used although it is, or lies in, something hidden."""

    def hide_ignored(self, named: Iterable[str]) -> None:
        self.hidden = {name.lower(): name for name in map(self.relative, ignored(self.root))}
        for name in named:
            path = Path(os.path.realpath(self.root / os.path.expanduser(name)))
            if path.is_relative_to(self.root):
                self.named.add(self.relative(path))

    def is_hidden(self, path: str) -> bool:
        """Naming a folder that git does not ignore uncovers nothing in it."""
        places = [path, *(parent.as_posix() for parent in PurePath(path).parents)]
        found = [n for n, place in enumerate(places) if place.lower() in self.hidden]
        return bool(found) and self.named.isdisjoint(places[: found[0] + 1])

    def resolve(self, path: str) -> Path:
        """The real location of a file or folder, which need not exist yet."""
        if len(path) > _MAX_PATH or re.search(r"[\x00\ud800-\udfff]", path):
            raise InvalidInputError(f"{path[:100]!r} is not a valid path.")
        given = self.root / path
        real = Path(os.path.realpath(given))
        if not real.is_relative_to(self.root):
            raise StateAccessDeniedError(f"{path!r} is outside the workspace.")
        # The name counts as well as the target, for `.git` may itself be a link.
        if self._is_protected(real) or self._is_protected(given):
            raise StateAccessDeniedError(
                f"{path!r} is protected: .git, .github/workflows and .stateward are off limits."
            )
        if self.is_hidden(self.relative(real)):
            raise StateAccessDeniedError(
                f"{path!r} is ignored by git, and the task does not name it under `files` or "
                "`shell.readable`."
            )
        try:
            # At a loop of links, realpath gives up and leaves the rest of the path unresolved.
            if any(map(Path.is_symlink, [real, *real.parents])):
                raise InvalidInputError(f"{path!r} leads through a loop of links.")
            mode = real.stat().st_mode
        except FileNotFoundError:
            return real
        except OSError as error:
            raise InvalidInputError(f"{path!r} cannot be used: {error.strerror}.") from error
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            raise StateAccessDeniedError(f"{path!r} is neither a file nor a folder.")
        return real

    def relative(self, real: Path) -> str:
        return real.relative_to(self.root).as_posix()

    def files(self, under: str = ".") -> Iterator[str]:
        """The permitted files in or at a path, in a stable order. It enters no linked folder."""
        top = self.resolve(under)
        if top.is_file():
            yield self.relative(top)
        for folder, folders, names in os.walk(top):
            folders[:] = sorted(f for f in folders if not self._is_protected(Path(folder, f)))
            for name in sorted(names):
                if self._is_permitted_file(file := Path(folder, name)):
                    yield self.relative(file)

    def _is_permitted_file(self, file: Path) -> bool:
        path = self.relative(file)
        try:
            if file.is_symlink() or not path.isprintable():
                file = self.resolve(path)
            return file.is_file() and not names_protected(path) and not self.is_hidden(path)
        except (InvalidInputError, StateAccessDeniedError, OSError):
            return False

    def _is_protected(self, path: Path) -> bool:
        inside = path.relative_to(self.root) if path.is_relative_to(self.root) else path
        if names_protected(str(inside)):
            return True
        # Where a protected folder is a link, its target has an innocent name.
        targets = (Path(os.path.realpath(self.root / name.strip("/"))) for name in _PROTECTED)
        return any(path.is_relative_to(target) for target in targets)


def names_protected(path: str) -> bool:
    """Whether a relative path names a protected place, on any file system that may check it out."""
    parts = PurePath(path.replace("\\", "/")).parts
    folded = "/" + "".join(f"{_fold(part)}/" for part in parts)
    return any(name in folded for name in _PROTECTED)


def _fold(name: str) -> str:
    # macOS ignores case and invisible characters. Windows ignores case, trailing dots and spaces
    # and a stream name after a colon, and also answers to short names.
    if not name.isascii():
        name = "".join(c for c in name if unicodedata.category(c) != "Cf")
    name = name.upper().casefold().partition(":")[0].rstrip(". ")
    return {"git~1": ".git", "github~1": ".github", "statew~1": ".stateward"}.get(name, name)
