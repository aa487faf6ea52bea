"""Where streams are on the branch. This is a stored format.

    .gh-aw/state/layout.version            1
    .gh-aw/state/STREAM.log/000100/000123  the commit at position 123, byte for byte
    .gh-aw/state/STREAM.floor              the last position trimmed, if any was

Stream names have no dot, so these never collide with the folders of longer names. Commits are
filed by the hundred, because git writes a folder's whole listing again whenever it changes.
"""

import re
from collections.abc import Iterator

from stateward.errors import InvalidInputError, StateIntegrityError
from stateward.stores.git.mirror import Mirror

Changes = dict[str, bytes | None]
"""New contents by path. None removes a file or folder."""

_ROOT = ".gh-aw/state"
_VERSION = b"1\n"
_FOLDER = 100
_README = b"""# Stateward state

Stateward writes this branch, with one commit for each update. The commit messages say what changed.
`stateward state list`, `stateward runs` and `stateward verify` read it.

Do not edit, merge, rewind or force-push it: the files form a hash chain.
"""


class Layout:
    """The streams at the mirror's tip."""

    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        if not mirror.tip:
            return
        version = self._read(f"{_ROOT}/layout.version")
        if version is None:
            raise StateIntegrityError(
                f"{mirror.remote} exists and is not a Stateward store, so it was left alone. "
                "Name a new branch by ending the store's URL with ?branch=NAME."
            )
        if version != _VERSION:
            raise StateIntegrityError(
                f"{mirror.remote} has a layout that this version cannot read. Upgrade Stateward."
            )

    def bounds(self, stream: str) -> tuple[int, int]:
        """The floor and the head."""
        if not re.fullmatch(r"[a-z0-9_-]+(/[a-z0-9_-]+)*", stream):
            raise InvalidInputError(f"{stream!r} is not a stream name.")
        path = f"{_ROOT}/{stream}.floor"
        text = self._read(path)
        floor = 0 if text is None else self._number(text.decode("latin-1").strip(), path)
        folders = self._numbered(f"{_ROOT}/{stream}.log")
        if not folders:
            return floor, floor
        last = f"{_ROOT}/{stream}.log/{max(folders):06}"
        return floor, max([floor, *self._numbered(last)])

    def files(self, stream: str, positions: range) -> list[str]:
        """The object ids of the commits at `positions`, as far as they are consecutive."""
        found: list[str] = []
        for position in positions:
            if oid := self._find(_path(stream, position)):
                found.append(oid)
            elif found:
                break
            else:
                raise StateIntegrityError(
                    f"{self._mirror.remote} has lost position {position} of {stream}. Restore "
                    f"{_path(stream, position)} from the branch's history."
                )
        return found

    def holds(self, stream: str, position: int, data: bytes) -> bool:
        return self._read(_path(stream, position)) == data

    def streams(self, prefix: str, folder: str = "") -> Iterator[str]:
        for name in self._listing(f"{_ROOT}/{folder}".rstrip("/")):
            stream = folder + name.removesuffix(".log")
            if name.endswith(".log") and stream.startswith(prefix):
                yield stream
            elif "." not in name and (stream.startswith(prefix) or prefix.startswith(stream + "/")):
                yield from self.streams(prefix, stream + "/")

    def append(self, stream: str, position: int, data: bytes) -> Changes:
        return self._founding() | {_path(stream, position): data}

    def trim(self, stream: str, through: int) -> Changes | None:
        if through <= self.bounds(stream)[0]:
            return None
        changes = self._founding() | {f"{_ROOT}/{stream}.floor": b"%d\n" % through}
        for first in self._numbered(f"{_ROOT}/{stream}.log"):
            folder = f"{_ROOT}/{stream}.log/{first:06}"
            if first + _FOLDER - 1 <= through:
                changes[folder] = None
            elif first <= through:
                changes |= {_path(stream, n): None for n in self._numbered(folder) if n <= through}
        return changes

    def _founding(self) -> Changes:
        if self._mirror.tip:
            return {}
        return {f"{_ROOT}/layout.version": _VERSION, f"{_ROOT}/README.md": _README}

    def _listing(self, path: str) -> dict[str, str]:
        oid = self._find(path) if path else self._mirror.tip and self._mirror.tip + "^{tree}"
        return self._mirror.tree(oid) if oid else {}

    def _find(self, path: str) -> str | None:
        folder, _, name = path.rpartition("/")
        return self._listing(folder).get(name)

    def _read(self, path: str) -> bytes | None:
        oid = self._find(path)
        return next(self._mirror.blobs([oid])) if oid else None

    def _numbered(self, path: str) -> list[int]:
        return [self._number(name, f"{path}/{name}") for name in self._listing(path)]

    def _number(self, text: str, path: str) -> int:
        if not re.fullmatch(r"[0-9]{1,20}", text):
            raise StateIntegrityError(
                f"{self._mirror.remote} is damaged: Stateward did not write {path!r}. Revert the "
                "git commit that did."
            )
        return int(text)


def _path(stream: str, position: int) -> str:
    return f"{_ROOT}/{stream}.log/{position - position % _FOLDER:06}/{position:06}"
