"""All of a store's streams as one value, and how two such values merge. No I/O.

Jobs cannot lock each other out, so two may save from the same starting point. Each checkpoint
records the last checkpoint of every job that it descends from (a version vector), and each stream
the checkpoint that last changed it. Two states merge stream by stream, taking the side that has
seen the other's change. If neither has, the history has forked.
"""

from collections.abc import Iterable
from typing import Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

Stamp = tuple[str, int]
"""A checkpoint: its writer and sequence number."""

_REMEMBERED_WRITERS = 500
_REMEMBERED_MARKERS = 300


class Ancestry(Struct, frozen=True):
    seen: dict[str, int] = {}
    horizon: int = 0
    """A checkpoint up to this number, by a writer no longer in `seen`, counts as an ancestor."""
    markers: list[int] = []
    """Of finished runs that have nothing to add, in ascending order."""

    @property
    def sequence(self) -> int:
        return max(self.seen.values(), default=0)

    def covers(self, stamp: Stamp) -> bool:
        return self.seen.get(stamp[0], self.horizon) >= stamp[1]

    def includes(self, other: "Ancestry") -> bool:
        return all(map(self.covers, other.seen.items()))

    def settled(self, marker: int) -> bool:
        forgotten = len(self.markers) == _REMEMBERED_MARKERS and marker < self.markers[0]
        return forgotten or marker in self.markers

    def __or__(self, other: "Ancestry") -> "Ancestry":
        oldest_first = sorted([*self.seen.items(), *other.seen.items()], key=lambda item: item[1])
        seen = sorted(dict(oldest_first).items(), key=lambda item: item[1])
        forgotten = [sequence for _, sequence in seen[:-_REMEMBERED_WRITERS]]
        return Ancestry(
            dict(seen[-_REMEMBERED_WRITERS:]),
            max(self.horizon, other.horizon, *forgotten),
            sorted({*self.markers, *other.markers})[-_REMEMBERED_MARKERS:],
        )


class Stream(Struct, frozen=True):
    stamp: Stamp = ("", 0)
    floor: int = 0
    commits: tuple[bytes, ...] = ()

    @property
    def head(self) -> int:
        return self.floor + len(self.commits)


class Change(Struct, frozen=True, omit_defaults=True):
    """A line of the stored log: raise the floor, then append."""

    stream: str
    stamp: Stamp
    floor: int = 0
    commits: tuple[bytes, ...] = ()

    def applied_to(self, old: Stream) -> Stream:
        floor = max(old.floor, self.floor)
        return Stream(self.stamp, floor, old.commits[floor - old.floor :] + self.commits)


class ForkError(Exception):
    """Both sides changed the stream that it names."""


class State(Struct, frozen=True):
    ancestry: Ancestry = Ancestry()
    streams: dict[str, Stream] = {}
    log: bytes = b""
    """`streams` as JSON lines. It grows at the end, so that its shards stay as they are."""

    @classmethod
    def decode(cls, ancestry: Ancestry, log: bytes) -> Self:
        streams: dict[str, Stream] = {}
        for change in msgspec.json.Decoder(Change).decode_lines(log):
            streams[change.stream] = change.applied_to(streams.get(change.stream, Stream()))
        return cls(ancestry, streams, log)

    @classmethod
    def of(cls, ancestry: Ancestry, streams: dict[str, Stream]) -> Self:
        lines = [Change(name, s.stamp, s.floor, s.commits) for name, s in streams.items()]
        return cls(ancestry, streams, msgspec.json.Encoder().encode_lines(lines))

    def stream(self, name: str) -> Stream:
        return self.streams.get(name, Stream())

    def holds_trimmed(self) -> bool:
        logged = msgspec.json.Decoder(Change).decode_lines(self.log)
        kept = sum(len(stream.commits) for stream in self.streams.values())
        return sum(len(change.commits) for change in logged) > kept

    def changed(self, change: Change, rewrite_below: int) -> "State":
        """Trimmed commits leave the log when it is short, or when they are half of it."""
        ancestry = self.ancestry | Ancestry(dict([change.stamp]))
        streams = self.streams | {change.stream: change.applied_to(self.stream(change.stream))}
        if change.floor:
            fresh = State.of(ancestry, streams)
            if len(self.log) < rewrite_below or 2 * len(fresh.log) < len(self.log):
                return fresh
        return State(ancestry, streams, self.log + msgspec.json.encode(change) + b"\n")

    def merged(self, other: "State") -> "State":
        ancestry = self.ancestry | other.ancestry
        if self.ancestry.includes(other.ancestry):
            return replace(self, ancestry=ancestry)
        if other.ancestry.includes(self.ancestry):
            return replace(other, ancestry=ancestry)
        changes = {}
        for name, theirs in other.streams.items():
            if not self.ancestry.covers(theirs.stamp):
                if not other.ancestry.covers(self.stream(name).stamp):
                    raise ForkError(name)
                changes[name] = theirs
        # Appended, so that a job with a large state need not upload its shards again.
        streams, lines = self.streams | changes, []
        for name, new in changes.items():
            old = self.stream(name)
            if new.floor < old.floor or not _continues(old, new):
                return State.of(ancestry, streams)
            added = new.commits[max(0, old.head - new.floor) :]
            lines.append(Change(name, new.stamp, new.floor, added))
        return State(ancestry, streams, self.log + msgspec.json.Encoder().encode_lines(lines))

    def superseding(self, others: Ancestry, stamp: Stamp) -> "State":
        """This state, as the chosen end of a fork. A loser that writes on forks again."""
        streams = {name: replace(stream, stamp=stamp) for name, stream in self.streams.items()}
        return State.of(self.ancestry | others | Ancestry(dict([stamp])), streams)


def tips(states: Iterable[State]) -> list[State]:
    """Those that are not an ancestor of another."""
    found: list[State] = []
    for state in states:
        if not any(tip.ancestry.includes(state.ancestry) for tip in found):
            found = [tip for tip in found if not state.ancestry.includes(tip.ancestry)] + [state]
    return found


def _continues(old: Stream, new: Stream) -> bool:
    shared = old.commits[new.floor - old.floor :]
    return new.commits[: len(shared)] == shared
