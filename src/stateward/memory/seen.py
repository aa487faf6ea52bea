"""What a step has read, so that it writes over nothing that it has not seen.

A step's own writes wait for its end. They require the generation of its *first* read, since what
is written may have been worked out from that, and after a conflict the step runs again.

A thread that it started, or a second handle, writes at once. Running the step again would repeat
such a write, so the conflict is raised to the writer, and the *last* read counts: that lets it
read again and redo its change.

Either kind of write is guarded by a read through any handle. A generation of 0 stands for a key
that was found missing.

The step's own threads are no rivals to it, as they would write again each time that it ran. It may
read what they wrote and build on that, and those that only write do not conflict with each other.
"""

import math
import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from hashlib import sha256
from itertools import count
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from stateward.log.records import Event, Fact
from stateward.memory.writes import Change, Write
from stateward.values import dumps

MISSED = "missed"
_tick = count(1).__next__


class Reader(NamedTuple):
    handle: Hashable
    """None where writes wait for the step's end."""
    thread: threading.Thread


class _Look(Struct):
    """What one reader knows of one key."""

    first: int
    last: int
    began: int
    ended: int
    has_read: bool = True
    has_written: bool = False
    """Its reads have then gone into its own write, and say nothing of another reader's."""


class Seen:
    """Of one step."""

    def __init__(self) -> None:
        self._looks: dict[str, dict[Reader, _Look]] = {}
        self._listings: dict[tuple[str, Reader], int] = {}
        """Prefixes that were listed to the end. Any other key under one was found missing."""
        self._written: dict[str, int] = {}
        self._by_threads: dict[str, dict[int, int]] = {}
        """For each generation that one of the step's threads replaced, the next."""
        self._lock = threading.RLock()
        self.turn = threading.RLock()
        """Its threads write one at a time, so that each knows of the writes before it."""

    def looks(self, key: str) -> dict[Reader, _Look]:
        with self._lock:
            found = dict(self._looks.get(key, {}))
            for (prefix, reader), at in self._listings.items():
                if reader not in found and key.startswith(prefix):
                    found[reader] = _Look(0, 0, at, at)
                    self._looks.setdefault(key, {})[reader] = found[reader]
            return found

    def note(self, reader: Reader, key: str, generation: int, *, written: bool = False) -> None:
        with self._lock:
            now = _tick()
            look = self.looks(key).get(reader) or _Look(generation, 0, now, now, has_read=False)
            look.last, look.ended = generation, now
            look.has_read |= not written
            look.has_written |= written
            self._looks.setdefault(key, {})[reader] = look
            if key in self._by_threads and not reader.handle:
                for each in self._looks[key].values():
                    if generation in self._after_threads(key, each.first):
                        each.first = generation

    def _after_threads(self, key: str, generation: int) -> Iterator[int]:
        following = dict(self._by_threads[key])
        while generation in following:
            yield (generation := following.pop(generation))

    def note_thread_write(self, reader: Reader, key: str, before: int, after: int) -> None:
        with self._lock:
            self._by_threads.setdefault(key, {})[before] = after
            looks = self.looks(key)
            if not (reader in looks and looks[reader].has_read):
                for other, look in looks.items():
                    if look.last == before and not (other.handle and look.has_read):
                        look.last = after

    def is_by_thread(self, key: str, generation: int) -> bool:
        with self._lock:
            return generation in self._by_threads.get(key, {}).values()

    def note_listing(self, reader: Reader, prefix: str, began: int) -> None:
        with self._lock:
            is_again = (prefix, reader) in self._listings
            self._listings.setdefault((prefix, reader), now := _tick())
            for key, looks in self._looks.items() if is_again else ():
                if key.startswith(prefix) and (look := looks.get(reader)) and look.ended < began:
                    look.last, look.ended = 0, now  # It was deleted since.

    def of(self, key: str) -> int | None:
        """What a write that waits for the step's end requires."""
        looks = self.looks(key).values()
        if unused := [look for look in looks if not look.has_written]:
            return min(unused, key=lambda look: look.began).first
        # Threads may note their writes in another order than they made them.
        if looks and not max(looks, key=lambda look: look.ended).last:
            return 0
        return max((look.last for look in looks), default=None)

    def note_inner_write(self, key: str, before: int | None, after: int) -> None:
        if key in self._by_threads and before is not None:
            self._by_threads[key][before] = after  # It may come between two of the threads' writes.
        for look in self.looks(key).values():
            look.first = after if look.first == before else look.first
            look.last = after if look.last == before else look.last

    def note_own_write(self, key: str) -> None:
        self._written[key] = _tick()

    def has_missed_own_write(self, key: str) -> bool:
        """Whether this thread's last read was through a handle that does not see that write."""
        thread, since = threading.current_thread(), self._written.get(key, math.inf)
        return any(
            reader.handle and reader.thread is thread and look.ended > since
            for reader, look in self.looks(key).items()
            if not look.has_written
        )


class Reading:
    """Notes a caller's reads, and guards its writes that are committed at once. This one is for a
    caller that is in no step."""

    def note(self, key: str, generation: int) -> None:
        pass

    def note_listing(self, prefix: str) -> None:
        pass

    def note_write(self, key: str, generation: int) -> None:
        pass

    def note_own_read(self, key: str) -> None:
        """The step has read what it wrote itself."""

    def last(self, key: str) -> int | None:
        return None

    def turn(self) -> AbstractContextManager[object]:
        return nullcontext()

    def guarded(self, writes: Iterable[Write]) -> Iterator[Write]:
        written = set()
        for write in writes:
            if (change := write.change).expected is None and change.key not in written:
                write = write._replace(change=replace(change, expected=self.last(change.key)))
            written.add(change.key)
            yield write

    def settled(self, fact: Fact) -> None:
        """For the version that ends a conflict, which is written at once by any caller."""
        self.note(fact.key, fact.generation)

    def wrote(self, outcomes: Iterable[Change]) -> None:
        for change in outcomes:
            if self.last(change.key) is not None:
                self.note_write(change.key, change.generation * isinstance(change, Fact))


def missed(key: str) -> Event:
    """Tells `apply` that a shell step found the key missing. No later step could know that."""
    return Event(MISSED, dumps(sha256(key.encode()).hexdigest()))


class Found(Reading):
    """How a read-only job's run last found each key, whether or not it was given a fact."""

    def __init__(self) -> None:
        self.generations: dict[str, int] = {}
        self.listed: set[str] = set()

    def note(self, key: str, generation: int) -> None:
        self.generations[key] = generation

    def note_listing(self, prefix: str) -> None:
        self.listed.add(prefix)


class InStep(Reading):
    """`steps` has the step, and then those round it. `run` hears of the reads too."""

    def __init__(
        self, steps: Sequence[Seen], run: Reading, handle: Hashable, *, is_thread: bool
    ) -> None:
        self._steps, self._run = steps, run
        self._reader = Reader(handle, threading.current_thread())
        self._began, self._is_thread = _tick(), is_thread

    def turn(self) -> AbstractContextManager[object]:
        return self._steps[-1].turn if self._is_thread else nullcontext()

    def note(self, key: str, generation: int) -> None:
        self._steps[0].note(self._reader, key, generation)
        self._run.note(key, generation)

    def note_listing(self, prefix: str) -> None:
        self._steps[0].note_listing(self._reader, prefix, self._began)
        self._run.note_listing(prefix)

    def note_write(self, key: str, generation: int) -> None:
        before = self.last(key)
        is_next = (
            not (before and generation) or before == generation - 1
        )  # `if_generation` can skip.
        for step in self._steps:
            if step.looks(key):
                if is_next and self._is_thread:
                    step.note_thread_write(self._reader, key, before or 0, generation)
                step.note(self._reader, key, generation, written=True)

    def note_own_read(self, key: str) -> None:
        self._steps[0].note_own_write(key)

    def settled(self, fact: Fact) -> None:
        for step in self._steps:
            step.note_inner_write(fact.key, fact.generation - 1, fact.generation)
        super().settled(fact)

    def last(self, key: str) -> int | None:
        me = self._reader
        looks = [
            (reader, look)
            for step in self._steps
            for reader, look in step.looks(key).items()
            if reader == me or not look.has_written
        ]
        here = [look for reader, look in looks if reader.thread is me.thread]
        known = here if any(look.has_read for look in here) else [look for _, look in looks]
        return max(known, key=lambda look: look.ended).last if known else None
