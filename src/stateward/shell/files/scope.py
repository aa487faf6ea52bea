"""What on disk a snapshot may read and change."""

import os
import stat
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path, PurePath

from stateward.errors import InvalidInputError, StateIntegrityError
from stateward.shell import git
from stateward.shell.files import git_folder


class Scope:
    def __init__(self, root: Path, spare: list[Path]) -> None:
        self._root = root.resolve()
        self._given_root = Path(os.path.abspath(root))
        self._spared = {(self._root / path).resolve() for path in spare}
        self._checkout = git.top_of(self._root)
        inside = self._root.relative_to(self._checkout) if self._checkout else self._root
        self.folder = os.fsencode(inside.as_posix()).decode(errors="replace")

    def roots(self, folder: str, own: str) -> set[Path]:
        """Where a snapshot made in `folder` starts, if one made in `own` starts at the root."""
        there = (self._checkout or self._root) / folder
        return {there, self._root} if folder == own else {there}

    def shown(self, path: Path) -> str:
        return str(path.relative_to(self._root) if path.is_relative_to(self._root) else path)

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
        name = path.name.lower()
        is_own = name == ".stateward" or (name == ".git" and path.parent == self._root)
        return is_own or path in self._spared

    def is_ignored(self, top: Path) -> bool:
        is_folder = top.is_dir() and not top.is_symlink() and git_folder.inside(top) is None
        return is_folder and top != self._checkout and git.ignores_all_of(top)

    def walk(
        self, top: Path, ignored: set[Path], wanted: Container[Path] = ()
    ) -> Iterator[tuple[Path, os.stat_result]]:
        """Files, links and folders, each folder before its contents. No link is followed.

        It adds to `ignored` what git ignores, and passes over all of that which is not `wanted`.
        """
        # Naming an ignored folder names all that it holds.
        heeds_git = top.is_dir() and git_folder.inside(top) is None and not self.is_ignored(top)

        def is_left_out(path: Path) -> bool:
            if path in ignored and path not in wanted:
                return True
            return self.spares(path) or (path.name == ".git" and self._points_out(path, top))

        waiting = [top]
        while waiting:
            path = waiting.pop()
            # A command that is still running may remove anything at any moment.
            with suppress(FileNotFoundError, NotADirectoryError):
                status = path.lstat()
                if stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR):
                    yield path, status
                if stat.S_ISDIR(status.st_mode):
                    names = sorted(os.listdir(path), reverse=True)
                    is_checkout = ".git" in names or (path == top and git.top_of(top))
                    if heeds_git and is_checkout:
                        ignored |= git.ignored(path)
                    waiting += filterfalse(is_left_out, (path / name for name in names))

    def _points_out(self, path: Path, top: Path) -> bool:
        """A `.git` file is of use only with the folder that it names."""
        if path.is_symlink() or not path.is_file():
            return False
        folder = git_folder.submodule_folder(path, path.read_bytes())
        return not folder or top not in folder.parents or any(map(self.spares, folder.parents))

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
