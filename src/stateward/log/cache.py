"""Folds of long streams, kept on this machine so that the next process reads only what is new.

A file has a position, and then the fold, sealed. The key is derived from the store's commit at that
position: its hash, the random salts of its records, and its data key if it has one. So a file opens
only while the store has that very commit, and says nothing to whoever cannot read the store. One
that does not open is removed, and the fold is read from the store.
"""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from hashlib import sha256
from typing import TypeVar

import msgspec

from stateward.errors import StateIntegrityError
from stateward.log.backend import CompactedError
from stateward.log.commit import MAX_BODY_BYTES, Commit, first_line
from stateward.log.fold import Cursor, Fold
from stateward.log.keys import derive, seal, unseal
from stateward.log.stream import Home, Stream

ENDING = ".fold"
_MOST_FILES = 256
_MOST_WAITING = 64
_POSITION_BYTES = 8
_SHORTEST = 16
# Saving a fold takes about as long as reading one commit for each so many of its bytes.
_BYTES_A_COMMIT = 16_000


class Cacheable(Fold, ABC):
    layout = ""
    """Names the form of the bytes. A file in another form does not open."""

    @abstractmethod
    def dump(self) -> bytes:
        """Empty if there is nothing to keep."""

    @abstractmethod
    def load(self, data: memoryview) -> None:
        """Fills an empty fold with what `dump` returned."""


C = TypeVar("C", bound=Cacheable)


class FoldCache:
    """The files of one store. Without a `stem`, or where they cannot be kept, there are none."""

    def __init__(self, stem: str = "") -> None:
        self.stem = stem
        self._waiting: dict[str, Callable[[], None]] = {}
        self._lock = threading.Lock()

    def read(self, stream: str) -> bytes:
        with suppress(OSError), open(self._path(stream), "rb", 0) as file:
            return file.read()
        return b""

    def write(self, stream: str, *parts: bytes) -> None:
        """In place, since a torn file merely fails to open."""
        path = self._path(stream)
        try:
            if not os.path.exists(path):
                self._make_room()
            with open(path, "wb", opener=_overwriting) as file:
                file.writelines(parts)
                file.truncate()
        except OSError:
            self.discard(stream)

    def discard(self, stream: str) -> None:
        with self._lock:
            self._waiting.pop(stream, None)
        with suppress(OSError):
            os.remove(self._path(stream))

    def at_close(self, stream: str, save: Callable[[], None]) -> None:
        with self._lock:
            self._waiting.pop(stream, None)
            self._waiting[stream] = save
            if len(self._waiting) > _MOST_WAITING:
                del self._waiting[next(iter(self._waiting))]

    def close(self) -> None:
        with self._lock:
            waiting, self._waiting = self._waiting, {}
        for save in waiting.values():
            save()

    def _path(self, stream: str) -> str:
        return self.stem and f"{self.stem}.{sha256(stream.encode()).hexdigest()[:32]}{ENDING}"

    def _make_room(self) -> None:
        folder, place = os.path.split(self.stem)
        ours = (n for n in os.listdir(folder) if n.startswith(place) and n.endswith(ENDING))
        if len(paths := [os.path.join(folder, name) for name in ours]) >= _MOST_FILES:
            with suppress(FileNotFoundError):
                for path in sorted(paths, key=os.path.getmtime)[: _MOST_FILES // 4]:
                    os.remove(path)


class CachedStream(Stream[C]):
    def __init__(self, home: Home, name: str, fold: C, cache: FoldCache) -> None:
        super().__init__(home, name, fold)
        self._cache = cache
        self._last: Commit | None = None
        self._saved = self._saved_bytes = 0

    def recall(self) -> None:
        """Begins at the kept fold, if the store bears it out. Comes before the first refresh."""
        if not (data := memoryview(self._cache.read(self.name))):
            return
        self.open()
        commit = self._commit_at(int.from_bytes(data[:_POSITION_BYTES]))
        opened = commit and unseal(self._key(commit), data[_POSITION_BYTES:], b"")
        if not (commit and opened):
            return self._cache.discard(self.name)
        line, rest = first_line(memoryview(opened))
        self._begin_at(msgspec.json.decode(line, type=Cursor), rest)

    def _begin_at(self, cursor: Cursor, data: memoryview) -> None:
        with self.lock:
            self.fold.load(data)
            self.fold.advance(cursor)
            self._saved, self._saved_bytes = cursor.position, len(data)
            # Its commit was just read. In another store, the refresh reads it again and refuses.
            if (known := self._witness.head(self.name)).store in ("", cursor.store):
                self._witness.check(self.name, known, cursor)
                self._witness.note(self.name, cursor)
                self._confirmed = True

    def save(self, least: int = 1) -> None:
        """Keeps the fold, if that spares the next reader at least so many commits."""
        with self.lock:
            last, cursor = self._last, self.fold.cursor()
            if not last or last.hash != cursor.hash or cursor.position - self._saved < least:
                return
            data = self.fold.dump()
            self._saved, self._saved_bytes = cursor.position, len(data)
            if not 0 < len(data) <= MAX_BODY_BYTES:
                return self._cache.discard(self.name)
            sealed = seal(self._key(last), b"\n".join([msgspec.json.encode(cursor), data]), b"")
            self._cache.write(self.name, cursor.position.to_bytes(_POSITION_BYTES), sealed)

    def keep_up(self, every: int) -> None:
        """Saves now and then, for a process that is killed, and again when the store closes."""
        if (position := self.head().position) >= _SHORTEST and position > self._saved:
            self._cache.at_close(self.name, self.save)
            least = max(every, self._saved_bytes // _BYTES_A_COMMIT)
            if position - self._saved >= least:
                self.save(least)

    def _fold(self, commits: Iterable[Commit]) -> Cursor:
        return super()._fold(self._noting(commits))

    def _noting(self, commits: Iterable[Commit]) -> Iterator[Commit]:
        for commit in commits:
            yield commit
            if commit.records and commit.header.position > self.fold.cursor().position:
                self._last = commit

    def _commit_at(self, position: int) -> Commit | None:
        with suppress(CompactedError, StateIntegrityError):  # The refresh reports damage.
            page = self._backend.load(self.name, position - 1, 1) if 0 < position < 2**31 else None
            if page and page.commits and page.floor < position:
                return self._codec.decode(self.name, position, page.commits[0])
        return None

    def _key(self, commit: Commit) -> bytes:
        data_key = self._codec.keyring.keys.get(commit.header.key, b"")
        salts = " ".join(record.salt for record in commit.records)
        return derive(data_key + f"{commit.hash} {salts}".encode(), f"fold {self.fold.layout}")


def _overwriting(path: str, flags: int) -> int:
    # On ext4, closing a file that was emptied and filled again starts a write to the disk.
    return os.open(path, flags & ~os.O_TRUNC, 0o600)
