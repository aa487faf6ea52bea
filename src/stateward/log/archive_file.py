"""A whole store in one file, for backups and for carrying it between networks.

The file is a first line, then frames, each a `save` or a `trim`, then an end frame:

    kind (1 byte), name's length (1), position (8), data's length (4), name, data, CRC-32 (4)

It acts as a store, so that `copy` treats it as any other. It is written as NAME.partial, which a
later copy continues from its last whole frame, and gets its name only when it is complete. Nothing
in it is unpacked, run or used as a path, and all of it is checked before any of it is used.
"""

import os
import re
import shutil
import struct
import zlib
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import BinaryIO

from stateward.errors import (
    InvalidInputError,
    StateIntegrityError,
    StateNotFoundError,
)
from stateward.stores.protocol import PAGE_BYTES, Guarantees, Note, Page, head_moved

_FIRST_LINE = b"stateward archive 1\n"
_FRAME = struct.Struct(">cBQI")
_SAVE, _TRIM, _END = b"S", b"T", b"E"
_NAME = re.compile(rb"(?=.{1,200}\Z)[a-z0-9_-]+(/[a-z0-9_-]+)*")
_LAST_POSITION = 2**53


class ArchiveFile:
    """For one thread. Memory holds each stream's name, and eight bytes for each commit."""

    guarantees = Guarantees(local=True, arbitrates=False)

    def __init__(self, path: str, file: BinaryIO) -> None:
        self._path = path
        self._file = file
        self._end = len(_FIRST_LINE)
        self._floors: dict[str, int] = {}
        self._offsets: dict[str, array[int]] = {}
        self._names: list[str] = []
        self._holds_trimmed = False

    def save(self, stream: str, expected: int, data: bytes, note: Note | None = None) -> None:
        if self._head(stream) != expected:
            raise head_moved(stream, expected)
        self._index(_SAVE, stream, expected + 1, self._append(_SAVE, stream, expected + 1, data))

    def load(self, stream: str, after: int, limit: int) -> Page:
        floor = self._floors.get(stream, 0)
        start, commits, size = max(0, after - floor), [], 0
        for offset in self._offsets.get(stream, ())[start : start + limit]:
            try:
                commits.append(self._frame(offset)[3])
            except ValueError as error:
                raise self._damaged(offset, error) from error
            if (size := size + len(commits[-1])) > PAGE_BYTES:
                break
        return Page(floor, self._head(stream), commits)

    def list(self, prefix: str) -> Sequence[str]:
        self._names.sort()
        start, end = (bisect_left(self._names, name) for name in (prefix, prefix + "~"))
        return [name for name in self._names[start:end] if self._offsets[name]]

    def trim(self, stream: str, through: int) -> None:
        if through > self._floors.get(stream, 0):
            self._index(_TRIM, stream, through, self._append(_TRIM, stream, through))

    def close(self) -> None:
        self._file.close()

    def _head(self, stream: str) -> int:
        return self._floors.get(stream, 0) + len(self._offsets.get(stream, ()))

    def _index(self, kind: bytes, stream: str, position: int, offset: int) -> None:
        if stream not in self._offsets:
            self._offsets[stream] = array("Q")
            self._names.append(stream)
        offsets, floor = self._offsets[stream], self._floors.get(stream, 0)
        if kind == _SAVE and position == self._head(stream) + 1:
            offsets.append(offset)
        elif kind == _TRIM and floor < position < _LAST_POSITION:
            self._holds_trimmed |= bool(offsets)
            del offsets[: position - floor]
            self._floors[stream] = position
        else:
            raise ValueError("a frame is out of order")

    def _append(self, kind: bytes, stream: str, position: int, data: bytes = b"") -> int:
        frame = _FRAME.pack(kind, len(stream), position, len(data)) + stream.encode() + data
        if self._file.tell() != self._end:
            self._file.seek(self._end)
        offset = self._end
        self._end += self._file.write(frame + zlib.crc32(frame).to_bytes(4))
        return offset

    def _frame(self, offset: int) -> tuple[bytes, str, int, bytes]:
        self._file.seek(offset)
        header = self._read(_FRAME.size)
        kind, name_bytes, position, data_bytes = _FRAME.unpack(header)
        if data_bytes > self.guarantees.max_commit_bytes:
            raise ValueError("a frame is too large")
        name, data = self._read(name_bytes), self._read(data_bytes)
        if self._read(4) != zlib.crc32(data, zlib.crc32(header + name)).to_bytes(4):
            raise ValueError("a checksum does not match")
        if not _NAME.fullmatch(name):
            raise ValueError("a stream's name is not valid")
        return kind, name.decode(), position, data

    def _read(self, size: int) -> bytes:
        if len(data := self._file.read(size)) < size:
            raise ValueError("it is cut short")
        return data

    def _scan(self) -> None:
        """Indexes frames until the end frame, or raises with `_end` at the first bad one."""
        self._file.seek(0)
        if (line := self._file.read(len(_FIRST_LINE))) != _FIRST_LINE:
            raise _foreign(self._path, line)
        try:
            while (frame := self._frame(self._end))[0] != _END:
                self._index(frame[0], frame[1], frame[2], self._end)
                self._end = self._file.tell()
            if frame[2] != self._end or self._file.read(1):
                raise ValueError("it does not have the length that it states")
        except ValueError as error:
            raise self._damaged(self._end, error) from error

    def _finish(self) -> None:
        self._append(_END, "end", self._end)
        self._file.flush()
        os.fsync(self._file.fileno())

    def _damaged(self, offset: int, problem: object) -> StateIntegrityError:
        return StateIntegrityError(
            f"The archive {self._path} is damaged at byte {offset:,}: {problem}. Use another copy."
        )


@contextmanager
def reading(path: str) -> Iterator[ArchiveFile]:
    if not os.path.exists(path):
        raise StateNotFoundError(f"{path} is neither a store URL nor an archive file that exists.")
    if not os.path.isfile(path):
        raise InvalidInputError(f"{path} is not a regular file, so it cannot be an archive.")
    with _file_errors(path), open(path, "rb") as file:
        archive = ArchiveFile(path, file)
        archive._scan()
        yield archive


@contextmanager
def writing(path: str) -> Iterator[ArchiveFile]:
    """Starts from the interrupted copy if there is one, else from the archive that it replaces."""
    partial = f"{path}.partial"
    with _file_errors(path):
        replaces = os.path.exists(path)
        if replaces and not os.path.exists(partial):
            with reading(path) as old, _create(partial) as file:
                old._file.seek(0)
                shutil.copyfileobj(old._file, file)
        with closing(_resume(partial)) as archive:
            start = archive._end
            try:
                yield archive
            except BaseException:
                # A refused copy leaves nothing behind.
                if archive._end == start and (replaces or not archive._names):
                    archive.close()
                    os.remove(partial)
                raise
            if archive._holds_trimmed:
                _rewrite(archive, f"{path}.new")
            else:
                archive._finish()
        if archive._holds_trimmed:
            os.replace(f"{path}.new", partial)
        # Read back, so that a good archive is replaced only by a good one.
        with reading(partial):
            pass
        os.replace(partial, path)


def _create(path: str) -> BinaryIO:
    """Only its owner may read it: it holds all of the store."""
    return open(path, "w+b", opener=lambda name, flags: os.open(name, flags, 0o600))


def _resume(path: str) -> ArchiveFile:
    if not os.path.exists(path) or not os.path.getsize(path):
        with _create(path) as file:
            file.write(_FIRST_LINE)
    archive = ArchiveFile(path, open(path, "r+b"))  # noqa: SIM115 - the archive closes it
    try:
        archive._scan()
    except StateIntegrityError:
        pass  # The writer was killed. What follows its last whole frame is copied again.
    except BaseException:
        archive.close()
        raise
    archive._file.truncate(archive._end)
    return archive


def _rewrite(old: ArchiveFile, path: str) -> None:
    """Leaves out trimmed commits, so that what was erased from the store leaves its archive."""
    with _create(path) as file:
        file.write(_FIRST_LINE)
        new = ArchiveFile(path, file)
        for stream in old.list(""):
            position = old.load(stream, 0, 0).floor
            new.trim(stream, position)
            while commits := old.load(stream, position, 1000).commits:
                for data in commits:
                    new.save(stream, position, data)
                    position += 1
        new._finish()


def _foreign(path: str, first_line: bytes) -> InvalidInputError:
    if first_line.startswith(b"SQLite format"):
        return InvalidInputError(f"{path} is an SQLite file. Name it as sqlite:///{path}.")
    if re.match(rb"stateward archive ([2-9]|1\d)", first_line):
        return InvalidInputError(f"{path} is an archive in a newer format. Upgrade Stateward.")
    return InvalidInputError(
        f"{path} is not a Stateward archive, or was compressed or converted as text since."
    )


@contextmanager
def _file_errors(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidInputError(f"Cannot use the archive {path}: {error.strerror}.") from error
