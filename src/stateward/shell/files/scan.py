"""Reads a path from disk into entries and chunks."""

import os
import stat
import time
from contextlib import suppress
from pathlib import Path

from stateward.shell.files.chunks import Chunk, Chunks
from stateward.shell.files.manifest import Entry
from stateward.shell.files.scope import Scope

_READS = 3
# File times are coarse, so a file that changed this recently could change again unnoticed.
_SETTLED_NS = 2_000_000_000
# A running command may put a link or a pipe where a file just was.
_CAUTIOUS = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


class Scanner:
    """Reads a file again only if it changed since the last scan."""

    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks
        self._seen: dict[Path, tuple[tuple[int, ...], list[Chunk]]] = {}

    def scan(self, scope: Scope, name: str) -> list[Entry]:
        top = scope.top(name)
        entries = []
        for path, status in scope.walk(top):
            relative = os.fsencode("/".join(path.parts[len(top.parts) :]))
            mode = status.st_mode & 0o777
            with suppress(FileNotFoundError):
                if stat.S_ISDIR(status.st_mode):
                    entries.append(Entry(relative, "folder", mode))
                elif stat.S_ISLNK(status.st_mode):
                    entries.append(Entry(relative, "link", target=os.fsencode(os.readlink(path))))
                else:
                    chunks = self._read(path, status)
                    entries.append(Entry(relative, "file", mode, status.st_mtime_ns, chunks=chunks))
        return entries

    def _read(self, path: Path, status: os.stat_result) -> list[Chunk]:
        version, chunks = self._seen.get(path, ((), []))
        if version == _version(status):
            return chunks
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | _CAUTIOUS)) as file:
            for _ in range(_READS):
                started, before = time.time_ns(), os.fstat(file.fileno())
                file.seek(0)
                chunks = self._chunks.write(file, before.st_size)
                if _version(os.fstat(file.fileno())) == _version(before):
                    if before.st_ctime_ns < started - _SETTLED_NS:
                        self._seen[path] = _version(before), chunks
                    break
        return chunks


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
