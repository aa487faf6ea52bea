"""What every store needs and none should write for itself: retry, read-back and sharding."""

import os
import re
from collections.abc import Callable, MutableSequence, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from hashlib import sha256
from typing import Literal, TypeVar, cast

from stateward._util.clock import Clock, jitter
from stateward.errors import (
    StateConflictError,
    StateConsistencyError,
    StateIntegrityError,
    StateServiceUnavailableError,
)
from stateward.stores.protocol import Note, Page, StateStoreClient, Versioned

T = TypeVar("T")

PATIENCE = 10.0
"""Seconds for which a failing call is tried again."""

_MAX_OBJECT_BYTES = 10_000_000
_SHARDED = b"shards "


def stream_name(folder: str, name: str, *, readable: bool = True) -> str:
    """A legal and distinct name for any text, also where letter case is ignored."""
    slug = re.sub("[^a-z0-9]+", "-", name.lower())[:24].strip("-") if readable else ""
    return f"{folder}/{slug}{'-' if slug else ''}{sha256(name.encode()).hexdigest()[:20]}"


class Backend:
    """One namespace of a store. A `deadline` is on the clock's steady time, and ends retrying."""

    def __init__(self, store: StateStoreClient, clock: Clock, namespace: str = "") -> None:
        self.store = store
        self.clock = clock
        self.guarantees = store.guarantees
        self.patience = PATIENCE
        self.admit: Callable[[], None] | None = None
        """Comes before the first write, and may refuse it."""
        self.beginning: Callable[[], AbstractContextManager[None]] = nullcontext
        """Surrounds the first write to a stream, a blob or a shard."""
        self._prefix = stream_name("ns", namespace) + "/" if namespace else ""
        self._largest = min(_MAX_OBJECT_BYTES, self.guarantees.max_commit_bytes)

    def save(
        self,
        stream: str,
        expected: int,
        data: bytes,
        note: Note | None = None,
        deadline: float | None = None,
    ) -> None:
        if admit := self.admit:
            admit()
            self.admit = None
        if len(data) <= self._largest:
            return self._save(stream, expected, data, note, deadline)
        # The shards come first, so a reader never meets a pointer to half a commit.
        batch = os.urandom(8).hex()
        starts = range(0, len(data), self._largest)
        names = _shards(stream, expected + 1, batch, len(starts))
        for name, start in zip(names, starts, strict=True):
            self._save(name, 0, data[start : start + self._largest], None, deadline)
        pointer = _SHARDED + f"{batch} {len(names)}\n".encode()
        try:
            self._save(stream, expected, pointer, note, deadline)
        except StateConflictError:
            with suppress(StateServiceUnavailableError):
                self._free(names)
            raise

    def _save(
        self, stream: str, expected: int, data: bytes, note: Note | None, deadline: float | None
    ) -> None:
        tries = 0

        def attempt() -> None:
            nonlocal tries
            tries += 1
            self.store.save(self._prefix + stream, expected, data, note)

        try:
            with nullcontext() if expected else self.beginning():
                self._retry(attempt, deadline)
        except StateConflictError:
            if tries == 1 or not self._landed(stream, expected, data, deadline):
                raise

    def _landed(self, stream: str, expected: int, data: bytes, deadline: float | None) -> bool:
        """A try that failed may have landed, and then the next one loses to it."""
        page = self._load(stream, expected, 1, deadline)
        if page.floor > expected:
            raise StateServiceUnavailableError(
                f"A write to {stream} timed out, and the stream was compacted before it could be "
                "read back. It may have landed: read before writing it again."
            )
        return list(page.commits[:1]) == [data]

    def provided(self, stream: str, head: int) -> AbstractContextManager[None]:
        return cast(Versioned, self.store).provided(self._prefix + stream, head)

    def one_reading(self) -> AbstractContextManager[None]:
        """As in `Versioned`. Any other store is asked each time."""
        is_versioned = self.guarantees.versioned
        return cast(Versioned, self.store).one_reading() if is_versioned else nullcontext()

    def load(self, stream: str, after: int, limit: int, deadline: float | None = None) -> Page:
        page = self._load(stream, after, limit, deadline)
        commits: list[bytes] = []
        for position, data in enumerate(page.commits, max(after, page.floor) + 1):
            if data.startswith(_SHARDED):
                # One sharded commit to a page bounds the memory that a page takes.
                whole = commits or [self._join(stream, position, data, deadline)]
                return Page(page.floor, page.head, whole)
            commits.append(data)
        return page

    def _load(self, stream: str, after: int, limit: int, deadline: float | None) -> Page:
        return self._retry(lambda: self.store.load(self._prefix + stream, after, limit), deadline)

    def _join(self, stream: str, position: int, pointer: bytes, deadline: float | None) -> bytes:
        if match := re.fullmatch(rb"shards ([0-9a-f]{16}) (\d{1,5})\n", pointer):
            parts = []
            for name in _shards(stream, position, match[1].decode(), int(match[2])):
                if not (found := self._load(name, 0, 1, deadline).commits):
                    break
                parts.append(found[0])
            else:
                return b"".join(parts)
        if self._load(stream, 0, 0, deadline).floor >= position:
            raise moved(stream)
        raise damaged(stream, position, "one of its shards is missing")

    def list(self, prefix: str) -> Sequence[str]:
        names = self._retry(lambda: self.store.list(self._prefix + prefix), None)
        return [name.removeprefix(self._prefix) for name in names]

    def blobs(self, owner: str) -> set[str]:
        """With those of which a kill has left only shards."""
        shards = self.list(f"shards/blobs/{owner}/")
        partial = (name.removeprefix("shards/").rpartition("/")[0] for name in shards)
        return {*self.list(f"blobs/{owner}/"), *partial}

    def trim(self, stream: str, through: int) -> None:
        self._retry(lambda: self.store.trim(self._prefix + stream, through), None)
        for (owner, position, batch), names in self._batches(f"{stream}/").items():
            if owner == stream and (
                position <= through or self._fate(stream, position, batch) == "lost"
            ):
                self._free(names)

    def with_stray_shards(self) -> set[str]:
        """The streams, blobs aside, that have shards to which no commit points."""
        batches = (each for each in self._batches("") if not each[0].startswith("blobs/"))
        return {each[0] for each in batches if self._fate(*each) != "landed"}

    def _batches(self, prefix: str) -> dict[tuple[str, int, str], MutableSequence[str]]:
        batches: dict[tuple[str, int, str], MutableSequence[str]] = {}
        for name in self.list(f"shards/{prefix}"):
            if match := re.fullmatch(r"shards/(.+)/(\d+)-(\w+)-\d+", name):
                batches.setdefault((match[1], int(match[2]), match[3]), []).append(name)
        return batches

    def _fate(self, stream: str, position: int, batch: str) -> Literal["open", "landed", "lost"]:
        """While the position is open, nobody can tell whether the batch's writer was killed."""
        page = self._load(stream, position - 1, 1, None)
        if page.floor >= position:
            return "lost"
        if not page.commits:
            return "open"
        return "landed" if page.commits[0].startswith(_SHARDED + f"{batch} ".encode()) else "lost"

    def _free(self, shards: Sequence[str]) -> None:
        for name in shards:
            self.store.trim(self._prefix + name, 1)

    def _retry(self, call: Callable[[], T], deadline: float | None) -> T:
        failures = 0
        while True:
            try:
                return call()
            except StateServiceUnavailableError as error:
                now = self.clock.monotonic()
                if deadline is None:
                    deadline = now + self.patience
                wait = max(error.retry_after, jitter(failures, 0.02, 1.0))
                if now + wait >= deadline:
                    raise
                self.clock.sleep(wait)
                failures += 1


def _shards(stream: str, position: int, batch: str, count: int) -> list[str]:
    return [f"shards/{stream}/{position}-{batch}-{index}" for index in range(count)]


def damaged(stream: str, position: int, problem: object) -> StateIntegrityError:
    return StateIntegrityError(
        f"The stream {stream} is damaged at position {position}: {problem}. Nothing past it is "
        "trusted. Restore the store from a copy, then run `stateward verify`."
    )


class CompactedError(StateConsistencyError):
    """What a reader was reading was compacted away. It can start again."""


def moved(stream: str) -> CompactedError:
    return CompactedError(f"The stream {stream} was compacted while it was read. Try again.")
