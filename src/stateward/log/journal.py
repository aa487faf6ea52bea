"""The proposals file: what a read-only job would have committed, an entry on each line.

Each process that appends is a *session*, and numbers its entries from 1. A stream that has taken
a session's entries up to some number records that, which is how applying twice changes nothing.
"""

import os
import threading
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from stateward._util.clock import Clock
from stateward.errors import InvalidInputError, StateIntegrityError, StateServiceUnavailableError
from stateward.log import keys
from stateward.log.records import FORMAT, Actor, Header, Record, decode_record

MAX_BYTES = 256_000_000
_CONTEXT = "proposals"
_TORN = b" (torn)"
_UPLOAD_WAIT = 600


class _Line(Struct, omit_defaults=True, forbid_unknown_fields=True):
    format: int
    stream: Annotated[str, Meta(pattern=r"^(main|(runs|data)/[a-z0-9_/-]{1,100})\Z")]
    session: Annotated[str, Meta(pattern=r"^[0-9a-f]{16}\Z")]
    number: Annotated[int, Meta(ge=1, le=2**53)]
    time: Annotated[float, Meta(ge=0, le=2**36)]
    base: str
    """The head of the stream, in the store, that the writer had read."""
    records: list[Raw] = []
    wrapped: bytes = b""
    sealed: bytes = b""

    def binding(self) -> bytes:
        return f"{self.stream} {self.session} {self.number}".encode()


class Entry(Struct, frozen=True):
    stream: str
    session: str
    number: int
    base: str
    records: list[Record[Any]]


class Journal:
    def __init__(self, path: str, masters: Sequence[keys.MasterKey], clock: Clock) -> None:
        self.path = os.path.abspath(path)
        self._masters = masters
        self._clock = clock
        self._session = os.urandom(8).hex()
        self._written = 0
        self._wrapped = b""
        self._data_keys: dict[bytes, bytes] = {}
        self._entries: dict[str, list[Entry]] = {}
        self._in_order: list[Entry] = []
        self._seen: dict[str, int] = {}
        self._offset = 0
        self._lock = threading.RLock()

    def entries(self, stream: str) -> Sequence[Entry]:
        """The stream's entries so far, with those that other processes have added."""
        with self._lock:
            for entry in self._read():
                self._entries.setdefault(entry.stream, []).append(entry)
                self._in_order.append(entry)
            return self._entries.get(stream, [])

    def in_order(self) -> Sequence[Entry]:
        """The entries of all streams, as the file has them."""
        self.entries("")
        return self._in_order

    def streams(self) -> list[str]:
        with self._lock:
            self.entries("")
            return list(self._entries)

    def append(self, stream: str, base: str, records: Sequence[Record[Any]]) -> None:
        with self._lock:
            self._written += 1
            line = _Line(FORMAT, stream, self._session, self._written, self._clock.now(), base)
            line.records = [Raw(record.encode()) for record in records]
            if self._masters:
                self._seal(line)
            self._write(msgspec.json.encode(line) + b"\n")

    def wait_until_uploaded(self) -> None:
        """Under the action, returns once all that was appended would outlive this runner.

        The action watches the folder, and removes each request after its next upload.
        """
        if not os.path.isdir(folder := os.environ.get("STATEWARD_UPLOADS", "")):
            return
        request = os.path.join(folder, os.urandom(8).hex())
        open(request, "x").close()
        if not Clock().soon(lambda: not os.path.exists(request), _UPLOAD_WAIT):
            raise StateServiceUnavailableError(
                "A critical step is only on this runner: the action could not upload it."
            )

    def _seal(self, line: _Line) -> None:
        if not self._wrapped:
            key = os.urandom(keys.KEY_BYTES)
            self._wrapped = self._masters[0].wrap(key, _CONTEXT)
            self._data_keys[self._wrapped] = key
        body = msgspec.json.encode(line.records)
        line.sealed = keys.seal(self._data_keys[self._wrapped], body, line.binding())
        line.records, line.wrapped = [], self._wrapped

    def _write(self, data: bytes) -> None:
        try:
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            with open(self.path, "a+b") as file:
                if file.tell() + len(data) > MAX_BYTES:
                    raise InvalidInputError(
                        f"{self.path} would pass its limit of {MAX_BYTES:,} bytes. Apply it, and "
                        "go on with a new file."
                    )
                if file.tell():
                    file.seek(-1, os.SEEK_END)
                    if file.read(1) != b"\n":  # A writer was killed in mid-line.
                        data = _TORN + b"\n" + data
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise StateServiceUnavailableError(
                f"Cannot write the proposals to {self.path}: {error.strerror}."
            ) from error

    def _read(self) -> Iterator[Entry]:
        try:
            if (size := os.path.getsize(self.path)) <= self._offset:
                return
            if size > MAX_BYTES:
                raise InvalidInputError(f"{self.path} is over the limit of {MAX_BYTES:,} bytes.")
            with open(self.path, "rb") as file:
                file.seek(self._offset)
                data = file.read(size - self._offset)
        except FileNotFoundError:
            return
        except OSError as error:
            raise InvalidInputError(f"Cannot read {self.path}: {error.strerror}.") from error
        entries, whole = self.parse(data, self.path)
        self._offset += whole
        yield from entries

    def parse(self, data: bytes, where: str) -> tuple[list[Entry], int]:
        """Returns the new entries, and how many bytes are done with.

        A last line that its writer never finished was never acknowledged, and is passed over.
        """
        entries = []
        *lines, last = data.removeprefix(b"\xef\xbb\xbf").split(b"\n")
        if _is_whole(last) or not b'{"format":'.startswith(last.strip()[:10]):
            lines, last = [*lines, last], b""
        for number, text in enumerate(lines, 1):
            text = text.strip()
            if text.endswith(_TORN.strip()):
                text = text.removesuffix(_TORN.strip())
                if not _is_whole(text):
                    continue
            try:
                entry = self._entry(text) if text else None
            except (ValueError, RecursionError, msgspec.DecodeError) as error:
                raise InvalidInputError(
                    f"{where}, line {number}, is not a proposal: {error}."
                ) from error
            if entry and entry.number > self._seen.get(entry.session, 0):
                self._seen[entry.session] = entry.number
                entries.append(entry)
        return entries, len(data) - len(last)

    def _entry(self, text: bytes) -> Entry:
        line = msgspec.json.decode(text, type=_Line)
        if not 1 <= line.format <= FORMAT:
            raise StateIntegrityError(f"The proposals are in format {line.format}. Upgrade.")
        if line.sealed:
            if line.wrapped not in self._data_keys:
                key = keys.unwrap(self._masters, line.wrapped, _CONTEXT, "The proposals file")
                self._data_keys[line.wrapped] = key
            body = keys.unseal(self._data_keys[line.wrapped], line.sealed, line.binding())
            if body is None:
                raise ValueError("it was altered after it was sealed")
            line.records = msgspec.json.decode(body, type=list[Raw])
        records = [decode_record(record) for record in line.records]
        header = Header(FORMAT, "", line.stream, line.session, 0, "", line.time, Actor(), [])
        for record in records:
            record.header = header
        return Entry(line.stream, line.session, line.number, line.base, records)


def unsealed_line(entry: Entry) -> bytes:
    written = entry.records[0].header.time if entry.records else 0
    line = _Line(FORMAT, entry.stream, entry.session, entry.number, written, entry.base)
    line.records = [Raw(record.encode()) for record in entry.records]
    return msgspec.json.encode(line) + b"\n"


def _is_whole(text: bytes) -> bool:
    try:
        msgspec.json.decode(text, type=Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
