"""What a command printed, kept without its secrets so that a replay can print it again.

A short recording is a list of `[stream, text]` in the step's result. A long one is in
attachments, each a series of frames: the stream's number (1 byte), a length (4 bytes, big-endian)
and that many bytes. Both are stored formats.
"""

import re
import struct
import threading
from collections.abc import Iterable, Iterator
from typing import IO

from stateward._util.redact import MASK, redact
from stateward.errors import StateIntegrityError
from stateward.shell.files import Blobs

_HEADER = struct.Struct(">BI")
_INLINE_BYTES = 32 * 1024
_FRAME_BYTES = 1_000_000
_ADD_MASK = re.compile(r"::add-mask::([^\r\n]+)")


class Recording:
    """Output is gathered into whole lines, so that no secret is cut in two and missed."""

    def __init__(self, spool: IO[bytes]) -> None:
        self.has_masked = False
        self._spool = spool
        self._lock = threading.Lock()
        self._unfinished = {1: b"", 2: b""}
        self._stream, self._frame = 1, bytearray()
        self._declared: set[str] = set()

    def add(self, stream: int, data: bytes) -> None:
        with self._lock:
            data = self._unfinished[stream] + data
            end = len(data) if len(data) > _FRAME_BYTES else data.rfind(b"\n") + 1
            self._unfinished[stream] = data[end:]
            self._extend(stream, data[:end])

    def store(self, blobs: Blobs) -> tuple[list[tuple[int, str]], list[str]]:
        """The output itself if it is short, or else the references of its attachments."""
        with self._lock:
            for stream, rest in self._unfinished.items():
                self._extend(stream, rest)
            self._end_frame()
        size = self._spool.tell()
        self._spool.seek(0)
        if size <= _INLINE_BYTES:
            return [(stream, as_text(data)) for stream, data in _frames(self._spool.read())], []
        references, blob = [], bytearray()
        while header := self._spool.read(_HEADER.size):
            blob += header + self._spool.read(_HEADER.unpack(header)[1])
            if len(blob) > 2 * _FRAME_BYTES or self._spool.tell() == size:
                references.append(blobs.attach(bytes(blob)))
                blob.clear()
        return [], references

    def masked(self, text: str) -> str:
        self._declared.update(filter(None, map(str.strip, _ADD_MASK.findall(text))))
        safe = text
        for secret in sorted(self._declared, key=len, reverse=True):
            safe = safe.replace(secret, MASK)
        safe = redact(safe)
        self.has_masked |= safe != text
        return safe

    def _extend(self, stream: int, data: bytes) -> None:
        if data:
            if stream != self._stream or len(self._frame) > _FRAME_BYTES:
                self._end_frame()
            self._stream = stream
            self._frame += data

    def _end_frame(self) -> None:
        if self._frame:
            data = as_bytes(self.masked(as_text(self._frame)))
            self._spool.write(_HEADER.pack(self._stream, len(data)) + data)
            self._frame.clear()


def played(
    short: Iterable[tuple[int, str]], references: Iterable[str], blobs: Blobs
) -> Iterator[tuple[int, bytes]]:
    for stream, text in short:
        yield stream, as_bytes(text)
    for reference in references:
        yield from _frames(blobs.fetch(reference))


def as_text(data: bytes | bytearray) -> str:
    return data.decode(errors="surrogateescape")


def as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _frames(blob: bytes) -> Iterator[tuple[int, bytes]]:
    end = 0
    while end < len(blob):
        try:
            stream, length = _HEADER.unpack_from(blob, end)
        except struct.error as error:
            raise StateIntegrityError("A step's recorded output is cut short.") from error
        end += _HEADER.size + length
        yield stream, blob[end - length : end]
