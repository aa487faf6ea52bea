"""Makes paths on disk match a snapshot.

First, all that is missing is fetched, checked and spooled to a nameless file. Then whatever
differs is removed. Last, what is missing is created, always exclusively, so nothing is ever
written through a link or into a file that has another name elsewhere.
"""

import errno
import os
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path

from stateward.shell.files.chunks import Chunk, Chunks, digest
from stateward.shell.files.manifest import Entry, Trees
from stateward.shell.files.scope import Scope

_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}


def restore(chunks: Chunks, scope: Scope, trees: Trees) -> None:
    plans = [_Plan(scope, name, entries) for name, entries in trees.items()]
    needed = (chunk for plan in plans for entry in plan.missing.values() for chunk in entry.chunks)
    with tempfile.TemporaryFile() as spool:
        places = {}
        for key, data in chunks.read(needed):
            places[key] = spool.tell(), len(data)
            spool.write(data)
        spool.flush()

        def content(chunk: Chunk) -> bytes:
            offset, length = places[chunk.digest]
            spool.seek(offset)
            return spool.read(length)

        for plan in plans:
            plan.carry_out(content)


class _Plan:
    def __init__(self, scope: Scope, name: str, entries: list[Entry]) -> None:
        self._scope, self._name = scope, name
        top = scope.top(name)
        self._wanted: dict[Path, Entry] = {}
        for entry in entries:
            path = scope.below(top, entry.path)
            if path == top or (path.parent in self._wanted and not scope.spares(path)):
                self._wanted[path] = entry
        self._found = dict(scope.walk(top))
        self.missing = {
            path: entry
            for path, entry in self._wanted.items()
            if path not in self._found or not _matches(path, self._found[path], entry)
        }

    def carry_out(self, content: Callable[[Chunk], bytes]) -> None:
        top = self._scope.top(self._name)  # Checked again: an earlier plan may have made a link.
        for path, status in self._found.items():
            if stat.S_ISDIR(status.st_mode) and not status.st_mode & stat.S_IWUSR:
                path.chmod(status.st_mode | stat.S_IRWXU)
        for path, status in reversed(self._found.items()):
            if path in self.missing or path not in self._wanted:
                _remove(path, status)
        if self.missing:
            top.parent.mkdir(parents=True, exist_ok=True)
        for path, entry in self.missing.items():
            if entry.kind == "folder":
                path.mkdir(0o700)
            elif entry.kind == "link":
                os.symlink(os.fsdecode(entry.target), path)
            else:
                with open(path, "xb", opener=_private) as file:
                    file.writelines(content(chunk) for chunk in entry.chunks)
        for path, entry in reversed(self._wanted.items()):
            status = path.lstat()
            if entry.kind == "file" and status.st_mtime_ns != entry.modified_ns:
                os.utime(path, ns=(entry.modified_ns, entry.modified_ns))
            if entry.kind != "link" and status.st_mode & 0o777 != entry.mode:
                path.chmod(entry.mode)


def _matches(path: Path, status: os.stat_result, entry: Entry) -> bool:
    if _KINDS[stat.S_IFMT(status.st_mode)] != entry.kind:
        return False
    if entry.kind != "file":
        return entry.kind == "folder" or os.fsencode(os.readlink(path)) == entry.target
    is_shared = status.st_nlink > 1
    if is_shared and (status.st_mode & 0o777, status.st_mtime_ns) != (
        entry.mode,
        entry.modified_ns,
    ):
        return False
    if status.st_size != sum(chunk.length for chunk in entry.chunks) or not os.access(
        path, os.R_OK
    ):
        return False
    with path.open("rb") as file:
        return all(digest(file.read(chunk.length)) == chunk.digest for chunk in entry.chunks)


def _remove(path: Path, status: os.stat_result) -> None:
    if not stat.S_ISDIR(status.st_mode):
        path.unlink()
        return
    try:
        path.rmdir()
    except OSError as error:
        if error.errno != errno.ENOTEMPTY:  # Otherwise it holds something that is spared.
            raise


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
