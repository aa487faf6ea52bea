"""Where streams are on the branch. This is a stored format.

    .gh-aw/state/layout.version            1
    .gh-aw/state/STREAM.log/000100/000123  the commit at position 123, byte for byte
    .gh-aw/state/STREAM.floor              the last position trimmed, if any was

Stream names have no dot, so these never collide with the folders of longer names. Commits are
filed by the hundred, because git writes a folder's whole listing again whenever it changes.
"""

import os
import re
from collections.abc import Iterator

from msgspec.structs import replace

from stateward.errors import InvalidInputError, StateIntegrityError
from stateward.stores.git.commits import Commit
from stateward.stores.git.mirror import Mirror
from stateward.stores.git.objects import FILE, FOLDER, Entry, Tree

Changes = dict[str, bytes | None]
"""New contents by path. None removes a file or folder."""

_ROOT = ".gh-aw/state"
_VERSION = b"1\n"
_FOLDER = 100
_MANY_NAMES = 200
"""A store with a longer folder is large: a new client fetches only the streams that it reads."""
_READ_FIRST = (("", _ROOT, f"{_ROOT}/blobs/main"), (".gh-aw", f"{_ROOT}/blobs", f"{_ROOT}/runs"))
"""Two fetches, because git leaves out a wanted folder that is directly inside another."""
_README = b"""# Stateward state

Stateward writes this branch, with one commit for each update. The commit messages say what changed.
`stateward state list`, `stateward runs` and `stateward verify` read it.

Do not edit, merge or rewind it: the files form a hash chain. `stateward gc` and
`stateward state erase` drop its history, so let them force-push.
"""


class Layout:
    """The streams at the mirror's tip."""

    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self._is_large = bool(mirror.tip.folders)
        if not mirror.tip.oid:
            return
        if self._is_large:
            self._listing(f"{_ROOT}/meta.log")  # It brings the files that are read next.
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
        folders = self._numbered(f"{_ROOT}/{stream}.log")
        path = f"{_ROOT}/{stream}.floor"
        text = self._read(path)
        floor = 0 if text is None else self._number(text.decode("latin-1").strip(), path)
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

    def changed(self, changes: Changes) -> Commit:
        """A child of the tip, yet to be written."""
        tip, tree = self._mirror.tip, self._edit("", changes)
        found = ([self._find(p, tree) for p in paths] for paths in _READ_FIRST if self._is_large)
        folders = tuple(" ".join(filter(None, oids)) for oids in found)
        return Commit("", tree, tip.oid, tip.history or _new_history(), folders)

    def without_history(self) -> Commit | None:
        tip = self._mirror.tip
        return replace(tip, parent="", history=_new_history()) if tip.parent else None

    def _founding(self) -> Changes:
        if self._mirror.tip.oid:
            return {}
        return {f"{_ROOT}/layout.version": _VERSION, f"{_ROOT}/README.md": _README}

    def _edit(self, folder: str, changes: Changes) -> str:
        """Writes the folder as changed. Returns its id, or nothing if it has become empty."""
        objects, entries = self._mirror.objects, dict(self._listing(folder))
        below: dict[str, Changes] = {}
        for path, data in changes.items():
            name, _, rest = path.partition("/")
            if rest:
                below.setdefault(name, {})[rest] = data
            elif data is None:
                entries.pop(name, None)
            else:
                entries[name] = Entry(FILE, objects.write(b"blob", data))
        for name, inner in below.items():
            entries[name] = Entry(FOLDER, self._edit(f"{folder}/{name}".lstrip("/"), inner))
            if not entries[name].oid:
                del entries[name]
        self._is_large |= len(entries) > _MANY_NAMES
        return objects.write_tree(entries) if entries else ""

    def _listing(self, path: str, root: str = "") -> Tree:
        if not (oid := self._find(path, root)):
            return {}
        folder, _, name = path.rpartition("/")
        if not name.endswith(".log"):
            return self._mirror.tree(oid)
        # A stream is fetched whole, with its floor. `main` and `meta` are read together.
        beside = self._listing(folder, root)
        names = [name, name.replace(".log", ".floor")]
        if name in ("main.log", "meta.log"):
            names += ["main.log", "main.floor", "meta.log", "layout.version"]
        return self._mirror.tree(oid, [beside[name].oid for name in names if name in beside])

    def _find(self, path: str, root: str = "") -> str:
        if not path:
            return root or self._mirror.tip.tree
        folder, _, name = path.rpartition("/")
        entry = self._listing(folder, root).get(name)
        return entry.oid if entry else ""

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


def _new_history() -> str:
    return os.urandom(8).hex()


def other_stores(mirror: Mirror) -> list[str]:
    """The repository's other branches and tags that have the store's top folder."""
    refs = mirror.refs()
    refs.pop(f"refs/heads/{mirror.remote.branch}", None)
    if not refs:
        return []
    mirror.get(set(refs.values()), "--depth=1", shallow=True)
    # A tag can also be of a file or a folder.
    commits = {
        ref: mirror.objects.read(f"{oid}^{{commit}}", b"commit") for ref, oid in refs.items()
    }
    roots = {ref: Commit.parse("", data).tree for ref, data in commits.items() if data}
    if roots:
        mirror.get(set(roots.values()), shallow=True)
    tops = {ref: mirror.tree(root).get(".gh-aw") for ref, root in roots.items()}
    if folders := {ref: top.oid for ref, top in tops.items() if top and top.mode == FOLDER}:
        mirror.get(set(folders.values()), shallow=True)
    return [ref for ref, oid in folders.items() if "state" in mirror.tree(oid)]
