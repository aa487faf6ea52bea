"""Says what a new fact rests on, from what its writer named, read and had seen.

What was seen is recorded in a chain of sightings. Each holds only the versions that are new since
the one before, and a fact names the last, so a write costs the same however much was seen.
"""

import os
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from hashlib import sha256
from itertools import islice
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from stateward._util.clock import iso
from stateward.errors import StateExpiredError
from stateward.log.records import Fact, Pin, Sighting
from stateward.memory.changes import Changes, Drift
from stateward.memory.gate import Gate
from stateward.memory.index import Version
from stateward.memory.lineage import parents_of, with_parents
from stateward.memory.own_work import OwnWork
from stateward.memory.seen import Found
from stateward.memory.types import AgentContext, Dependence
from stateward.memory.writes import Batch, Known, Link, Write

_FEW = 16


class Trail:
    """The chain of one run or session. `seen` is its owner's, and only ever grows."""

    def __init__(self, gate: Gate, name: str, seen: dict[Pin, Any]) -> None:
        self.seen = seen
        self.found = Found()
        self._gate, self._name = gate, name
        self.owner = sha256(name.encode(errors="replace")).hexdigest()[:16] if name else ""
        self._last: Link | None = None
        self._covered: set[Pin] = set()
        self._followed: set[Pin] = set()
        self._made: set[str] = set()
        self._count = 0
        self._lock = threading.Lock()

    def stored(self) -> tuple[Link | None, set[Pin]]:
        """The chain that an earlier process left under this name, and the versions in it."""
        links, pins = self._gate.index.links, set[Pin]()
        with self._gate.main.lock:
            last = sighting = links.last_sighting(self.owner) if self.owner else None
            followed = set()
            while last and sighting and sighting.id not in followed:
                followed.add(sighting.id)
                pins.update(sighting.pins)
                if not sighting.after:
                    return Link(last, None), pins
                sighting = links.sighting(sighting.after)
        return None, set()

    def last(self, around: Iterable[Pin] = ()) -> Link | None:
        """The link that stands for all that has been seen, by its owner and `around` it."""
        with self._lock:
            if not self._count and self.seen:
                last, pins = self.stored()
                if all(pin in self.seen for pin in pins):  # After a redo, it holds too much.
                    self._last, self._covered = last, pins
            while (count := len(self.seen)) > self._count:
                newest = list(islice(reversed(self.seen), count - self._count))
                new = [pin for pin in reversed(newest) if pin not in self._covered]
                if len(new) > _FEW:
                    self._cover_ancestors([*new, *self._covered - self._followed])
                self._add(new)
                if count == len(self.seen):  # Otherwise another thread has read meanwhile.
                    self._count = count
            self._add(around)
            return self._last

    def _add(self, pins: Iterable[Pin]) -> None:
        if new := [pin for pin in dict.fromkeys(pins) if pin not in self._covered]:
            self._last = link_to(new, self._last, self.owner)
            self._made.add(self._last.sighting.id)
            self._covered.update(new)

    def wrote(self, fact: Fact, run: str) -> bool:
        """Whether its owner wrote the fact. A session is known only by what it had seen."""
        if run and run == self._name:
            return True
        links = self._gate.index.links
        with self._gate.main.lock:
            last = links.sighting(fact.seen)
            # A write may add one link of its own to the chain.
            chain = filter(None, (last, last and links.sighting(last.after)))
        return any(s.id in self._made or (self.owner and s.owner == self.owner) for s in chain)

    def had_before(self, pin: Pin) -> Pin | None:
        """The newest version of the key that was seen, unless this one was."""
        had = self._newest(pin)
        return None if had == pin else had

    def known(self, key: str) -> Known | None:
        """How the key stands as far as its owner knows, if that has ever read it."""
        index = self._gate.index
        with self._gate.main.lock:
            last, row = index.last_change(key), index.run(self._name)
        had = self.found.generations.get(key)
        is_aware = bool(last and self._made_change(last))
        if had is None and last and (pin := self._newest((key, last.generation))):
            had = pin[1]
            # If the key has not changed since the run began, it asked for a past version.
            is_aware |= bool(row and last.time < row.state.started)
        if had is None and key.startswith(tuple(self.found.listed)):
            had = 0
        if had is not None and last and is_aware:
            had = 0 if last.fate == "deleted" else last.generation
        return None if had is None else Known(self._name, had)

    def _made_change(self, last: Version) -> bool:
        return self.wrote(last.fact, last.run) if last.fact else "" != last.run == self._name

    def _newest(self, pin: Pin) -> Pin | None:
        key, generation = pin
        if generation <= len(self.seen):
            pins: Iterable[Pin] = ((key, each) for each in range(generation, 0, -1))
        else:
            pins = sorted((p for p in list(self.seen) if p[0] == key and p <= pin), reverse=True)
        return next((each for each in pins if each in self.seen), None)

    def _cover_ancestors(self, waiting: list[Pin]) -> None:
        """Seeing a fact implies all that it rests on. Without this, a series of runs that each
        list the facts of those before would store the square of their number."""
        index = self._gate.index
        with self._gate.main.lock:
            while waiting:
                if (pin := waiting.pop()) not in self._followed:
                    self._followed.add(pin)
                    waiting += (ancestors := index.links.above(pin))
                    self._covered.update(ancestors)


def link_to(pins: Iterable[Pin], earlier: Link | None, owner: str = "") -> Link:
    after = earlier.sighting.id if earlier else ""
    return Link(Sighting(os.urandom(12).hex(), tuple(pins), after, owner), earlier)


def derive(
    gate: Gate,
    writes: Sequence[Write],
    read: Sequence[Pin] = (),
    trail: Trail | None = None,
    own: OwnWork | None = None,
    batch: Batch | None = None,
    *,
    around: Collection[Pin] = (),
) -> list[Write]:
    """`around` is what the runs and sessions round the writer's own have seen.

    It asks live sources, so its caller does not hold the stream's lock.
    """
    staged = batch.overwrites if batch else {}
    together = {w.change.key: w.change.value for w in writes if isinstance(w.change, Fact)}
    if len(together) > 1 and (read or any(getattr(w.change, "parents", ()) for w in writes)):
        bears = gate.index.links.has_dependents
        with gate.main.lock:
            staged = {**staged, **{k: v for k, v in together.items() if bears(k)}}
    deriving = _Deriving(gate, staged, read, trail, own, around)
    derived = [deriving.write(w, w.change) if isinstance(w.change, Fact) else w for w in writes]
    if trail and gate.log.read_only:
        return [write._replace(known=trail.known(write.change.key)) for write in derived]
    return derived


class _Deriving:
    def __init__(
        self,
        gate: Gate,
        staged: Mapping[str, Raw],
        read: Sequence[Pin],
        trail: Trail | None,
        own: OwnWork | None,
        around: Collection[Pin],
    ) -> None:
        self._gate, self._trail, self._own, self._around = gate, trail, own, around
        self._read: list[tuple[Pin, Dependence]] = [(pin, "read") for pin in read]
        self._changes = Changes(gate, staged=staged)

    def write(self, write: Write, fact: Fact) -> Write:
        if fact.expires_at is not None and fact.expires_at <= self._gate.log.clock.now():
            raise StateExpiredError(
                f"{fact.key!r} cannot be written: it would have expired at {iso(fact.expires_at)}. "
                "Give it a later time."
            )
        if fact.source_version:
            self._changes.answers[fact.source] = fact.source_version
        parents, only_seen = [], list(write.seen.sighting.pins if write.seen else ())
        for pin, dependence in (*parents_of(fact), *self._read):
            if pin[1] > 1 and dependence == "named" and pin[0] != fact.key and not write.seen:
                self._require_as_seen(fact.key, pin, write.context)
            if pin[1] > 0 and self._is_superseded(fact.key, pin, dependence, write.context):
                only_seen.append(pin)
            else:
                parents.append((pin, dependence))
        fact = with_parents(replace(fact, named=0, corrects=self._corrected(fact.key)), parents)
        seen, link = self._trail.seen if self._trail else {}, None
        saw_more = len(seen) > len(parents) or not {*fact.parents}.issuperset(seen)
        # A session has no run's name to write under, so `Trail.wrote` goes by the link.
        replaces = not self._own and any(key == fact.key for key, _ in fact.parents)
        if self._trail and (saw_more or self._around or replaces):
            link = self._trail.last(self._around)
        if more := [pin for pin in only_seen if not (link and pin in seen)]:
            link = link_to(more, link)
        return Write(replace(fact, seen=link.sighting.id) if link else fact, write.context, link)

    def _require_as_seen(self, key: str, pin: Pin, context: AgentContext) -> None:
        """A named key stands for its newest version, but its writer used the one that it read."""
        if not (self._trail and (had := self._trail.had_before(pin))):
            return
        version = self._gate.version_at(pin)
        if not (version and version.fact) or self._trail.wrote(version.fact, version.run):
            return
        if self._changes.is_overwritten(had):
            raise Drift(had, None).told(self._gate, context).refusal_to_write(key, pin[0])

    def _is_superseded(
        self, key: str, pin: Pin, dependence: Dependence, context: AgentContext
    ) -> bool:
        """Whether the writer has dealt with what changed under a parent. If not, this raises.

        Such a parent counts as only seen: load a note, edit its file, and save the corrected note.
        """
        changes, own = self._changes, self._own
        drifts = [drift for drift in changes.as_parent(pin, key) if not drift.silence]
        if pin[0] == key:
            return bool(drifts)
        if dependence == "named" and changes.is_overwritten(pin) and self._stands(pin):
            raise Drift(pin, None).told(self._gate, context).refusal_to_write(key, pin[0])
        for drift in drifts:
            is_known = own and (own.has_rechecked(pin) or changes.is_work_of(own, drift))
            if drift.at[0] != key and not (is_known and dependence == "read"):
                raise drift.told(self._gate, context).refusal_to_write(key, pin[0])
        return bool(drifts)

    def _stands(self, pin: Pin) -> bool:
        with self._gate.main.lock:
            return not self._gate.lineage.of_pin(pin).withheld

    def _corrected(self, key: str) -> int:
        """The key's generation, if a change withholds it."""
        with self._gate.main.lock:
            if not (current := self._gate.index.current(key)):
                return 0
        drifts = self._changes.as_parent((key, current.generation))
        return current.generation if any(not drift.silence for drift in drifts) else 0
