"""What on disk a snapshot may read and change."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePath

from stateward.errors import InvalidInputError, StateIntegrityError

# A checkout keeps its token in .git, and the default store is in .stateward.
_SPARED_NAMES = {".git", ".stateward"}


class Scope:
    def __init__(self, root: Path, spare: list[Path]) -> None:
        self._root = root.resolve()
        self._given_root = Path(os.path.abspath(root))
        self._spared = {(self._root / path).resolve() for path in spare}

    def names(self, paths: Iterable[str | os.PathLike[str]]) -> list[str]:
        """Relative to the root where possible, and without those that another one covers."""
        named = {self._name(os.fspath(path)) for path in paths}
        located = {self.top(name) for name in named}
        return sorted(name for name in named if not self._is_covered(self._locate(name), located))

    def top(self, name: str) -> Path:
        """Where a named path is now."""
        path = self._locate(name)
        if path in self._spared:
            raise InvalidInputError(f"{name} is Stateward's own, and cannot be saved or restored.")
        return path

    def below(self, top: Path, relative: bytes) -> Path:
        """Where a snapshot's entry belongs. Its folders must have been passed here before it."""
        path = top / os.fsdecode(relative)
        # Windows also reads \ and C: in a name as a way to another place.
        if relative and os.fsencode(path.name) != relative.rpartition(b"/")[2]:
            raise StateIntegrityError(f"This system cannot have a file called {relative!r}.")
        return path

    def spares(self, path: Path) -> bool:
        return path.name.lower() in _SPARED_NAMES or path in self._spared

    def walk(self, top: Path) -> Iterator[tuple[Path, os.stat_result]]:
        """Files, links and folders, each folder before its contents. No link is followed."""
        waiting = [top]
        while waiting:
            path = waiting.pop()
            # A command that is still running may remove anything at any moment.
            with suppress(FileNotFoundError, NotADirectoryError):
                status = path.lstat()
                if stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR):
                    yield path, status
                if stat.S_ISDIR(status.st_mode):
                    children = (path / name for name in sorted(os.listdir(path), reverse=True))
                    waiting += (child for child in children if not self.spares(child))

    def _name(self, text: str) -> str:
        if not text or "\0" in text or any("\ud800" <= char <= "\udfff" for char in text):
            raise InvalidInputError(f"{text!r} cannot name a path to save.")
        path = Path(os.path.normpath(self._root / text))
        if path == path.parent or path in (*self._root.parents, Path.home().resolve()):
            raise InvalidInputError(
                f"{text} holds the working folder or is the home folder, and restoring it would "
                "remove whatever was added since. Name the files or folders inside it."
            )
        for root in (self._root, self._given_root):
            if path.is_relative_to(root):
                return path.relative_to(root).as_posix()
        return PurePath(os.path.normpath(text)).as_posix()

    def _locate(self, name: str) -> Path:
        path = Path(os.path.normpath(self._root / name))
        real = Path(os.path.realpath(path.parent), path.name)
        if real != path and path.is_relative_to(self._root):
            raise InvalidInputError(
                f"The way to {name} leads through a symbolic link. Name {real} instead."
            )
        return real

    def _is_covered(self, path: Path, named: set[Path]) -> bool:
        for inner, outer in zip([path, *path.parents], path.parents, strict=False):
            if self.spares(inner):
                return False
            if outer in named:
                return True
        return False
