"""S3 and compatible stores: each stream is one object, replaced by conditional PUT.

    heads/STREAM.head            the floor, the head and the newest commits
    segments/STREAM/LAST-FIRST   older commits, moved out when the head object grew
    probe                        shows whether the server honours conditions

So a save is one PUT and a check for news one GET, and a long history is read a segment at a time.
The head object is never deleted and never returns to an earlier content, which is what stops a
stalled writer. A segment holds only commits that are already in the stream, so writers that race
to make one agree on its content, and it needs no condition.
"""

import re
import struct
import threading
from collections.abc import Iterator, Sequence
from itertools import islice

from msgspec import Struct

from stateward.errors import (
    InvalidInputError,
    StateIntegrityError,
    StateServiceUnavailableError,
)
from stateward.stores.address import Address
from stateward.stores.protocol import PAGE_BYTES, Guarantees, Note, Page, head_moved
from stateward.stores.s3_bucket import Bucket

# Both kinds of object: this header (mark, floor, last position), then each commit after its length.
_HEADER = struct.Struct(">4sQQ")
_LENGTH = struct.Struct(">I")
_MARK = b"SWS1"
_TAIL_BYTES = 64_000
_CACHE_BYTES = 32_000_000
_CACHE_STREAMS = 256
_ATTEMPTS = 20
_EXAMPLE = "s3://BUCKET/PREFIX"


def connect(url: str) -> "S3Store":
    return S3Store(Address(url, _EXAMPLE, known=("region", "endpoint", "ca")))


class _Span(Struct, frozen=True):
    """An object's content: consecutive commits that end at `last`."""

    floor: int = 0
    last: int = 0
    commits: Sequence[bytes] = ()
    etag: str | None = None

    @property
    def before(self) -> int:
        return self.last - len(self.commits)

    @property
    def size(self) -> int:
        return sum(map(len, self.commits))

    def after(self, position: int) -> Sequence[bytes]:
        return self.commits[max(0, position - self.before) :]

    def encode(self) -> bytes:
        parts = (part for data in self.commits for part in (_LENGTH.pack(len(data)), data))
        return b"".join([_HEADER.pack(_MARK, self.floor, self.last), *parts])


class S3Store:
    guarantees = Guarantees()

    def __init__(self, address: Address) -> None:
        self._address = address
        self._bucket = Bucket(address)
        self._probed = False
        self._lock = threading.Lock()
        # Head objects as last seen, oldest first. Only a guess: each use is checked by its ETag.
        self._heads: dict[str, tuple[_Span, int]] = {}

    def save(self, stream: str, expected: int, data: bytes, note: Note | None = None) -> None:
        head = self._remembered(stream)
        # A stale copy must not become a segment: it may hold commits that were erased since.
        if head.last != expected or head.size > _TAIL_BYTES:
            head = self._head(stream)
        for _ in range(_ATTEMPTS):
            if head.last != expected:
                raise head_moved(stream, expected)
            spills = head.size > _TAIL_BYTES
            if spills:
                self._put_segment(stream, head)
            tail = [data] if spills else [*head.commits, data]
            if self._replace(stream, head, _Span(head.floor, expected + 1, tail)):
                return
            floor, head = head.floor, self._head(stream)
            if spills and head.floor > floor:
                self._free(stream, head.floor)
        raise self._contended(stream)

    def load(self, stream: str, after: int, limit: int) -> Page:
        # A trim can replace a segment between a reader's listing it and fetching it.
        floors: set[int] = set()
        while True:
            head = self._head(stream)
            start = max(after, head.floor)
            if start >= head.before or not limit:
                return Page(head.floor, head.last, head.after(start)[:limit])
            if commits := [*islice(self._older(stream, start, head), limit)]:
                return Page(head.floor, head.last, commits)
            if head.floor in floors:
                raise StateIntegrityError(
                    f"{self._address} has lost commit {start + 1} of {stream}. Restore a backup, "
                    "and check that no lifecycle rule expires the store's objects."
                )
            floors.add(head.floor)

    def list(self, prefix: str) -> Sequence[str]:
        # A head object holds the newest commit, so a bare header marks a stream with none.
        names = (
            key.removeprefix("heads/").removesuffix(".head")
            for key, size in self._bucket.sizes(f"heads/{prefix}".rpartition("/")[0])
            if size > _HEADER.size and key.endswith(".head")
        )
        return sorted(name for name in names if name.startswith(prefix))

    def trim(self, stream: str, through: int) -> None:
        for _ in range(_ATTEMPTS):
            head = self._head(stream)
            trimmed = _Span(through, max(head.last, through), head.after(through))
            if head.floor >= through or self._replace(stream, head, trimmed):
                self._free(stream, max(head.floor, through))
                return
        raise self._contended(stream)

    def close(self) -> None:
        with self._lock:
            self._heads.clear()

    def _head(self, stream: str) -> _Span:
        known, key = self._remembered(stream), f"heads/{stream}.head"
        data, etag = self._bucket.get(key, unless=known.etag)
        if data is None and etag:
            return known
        head = _Span() if data is None else self._decode(key, data, etag)
        self._remember(stream, head)
        return head

    def _replace(self, stream: str, old: _Span, new: _Span) -> bool:
        self._probe()
        etag = self._bucket.replace(f"heads/{stream}.head", new.encode(), old.etag)
        if etag:
            self._remember(stream, _Span(new.floor, new.last, new.commits, etag))
        return bool(etag)

    def _probe(self) -> None:
        """Some servers accept a condition and ignore it. On one, racing writers would both win."""
        if self._probed:
            return
        created = (self._bucket.replace("probe", _MARK, None) for _ in range(2))
        if all(created) or self._bucket.replace("probe", _MARK, f'"{"0" * 32}"'):
            raise InvalidInputError(
                f"The server of {self._address} ignores the conditions of a PUT (If-None-Match, "
                "If-Match), so writers would overwrite each other. Upgrade it, or use another."
            )
        self._probed = True

    def _segments(self, stream: str, after: int) -> Iterator[tuple[str, int, int]]:
        """The key, first and last position of each segment that ends past `after`."""
        folder = _folder(stream)
        for key, _ in self._bucket.sizes(folder, f"{folder}/{after + 1:020}"):
            if match := re.search(r"/(\d{20})-(\d+)$", key):
                yield key, int(match[2]), int(match[1])

    def _segment(self, key: str) -> _Span | None:
        data, etag = self._bucket.get(key)
        return None if data is None else self._decode(key, data, etag)

    def _put_segment(self, stream: str, span: _Span) -> None:
        self._bucket.put(f"{_folder(stream)}/{span.last:020}-{span.before + 1}", span.encode())

    def _older(self, stream: str, position: int, head: _Span) -> Iterator[bytes]:
        """The commits after `position`, up to a page's size or a missing segment."""
        size = 0
        for key, first, last in self._segments(stream, position):
            if first <= position + 1 <= last <= head.last and (span := self._segment(key)):
                yield from span.after(position)
                position, size = last, size + span.size
                if position >= head.before or size > PAGE_BYTES:
                    break
        if position >= head.before and size <= PAGE_BYTES:
            yield from head.after(position)

    def _free(self, stream: str, floor: int) -> None:
        """Deletes each segment that holds a trimmed commit, after saving the rest of it."""
        doomed = [found for found in self._segments(stream, 0) if found[1] <= floor]
        for key, _, last in doomed:
            if last > floor and (span := self._segment(key)):
                self._put_segment(stream, _Span(floor, last, span.after(floor)))
        if doomed:
            self._bucket.delete([key for key, _, _ in doomed])

    def _remembered(self, stream: str) -> _Span:
        return self._heads.get(stream, (_Span(), 0))[0]

    def _remember(self, stream: str, head: _Span) -> None:
        with self._lock:
            self._heads.pop(stream, None)
            self._heads[stream] = head, head.size
            while (
                len(self._heads) > _CACHE_STREAMS
                or sum(size for _, size in self._heads.values()) > _CACHE_BYTES
            ):
                del self._heads[next(iter(self._heads))]

    def _decode(self, key: str, data: bytes, etag: str | None) -> _Span:
        try:
            mark, floor, last = _HEADER.unpack_from(data)
            commits, offset = [], _HEADER.size
            while mark == _MARK and offset < len(data):
                start = offset + _LENGTH.size
                offset = start + _LENGTH.unpack_from(data, offset)[0]
                commits.append(data[start:offset])
            if mark == _MARK and offset == len(data) and floor + len(commits) <= last:
                return _Span(floor, last, commits, etag)
        except struct.error:
            pass
        raise StateIntegrityError(
            f"{self._address}/{key} is damaged or is not Stateward's. Restore a backup, or name "
            "another prefix."
        )

    def _contended(self, stream: str) -> StateServiceUnavailableError:
        return StateServiceUnavailableError(
            f"{self._address} refused {_ATTEMPTS} conditional writes to {stream} in a row."
        )


def _folder(stream: str) -> str:
    # Flat, so that listing one stream's segments does not list those of the streams below it.
    return f"segments/{stream.replace('/', '.')}"
