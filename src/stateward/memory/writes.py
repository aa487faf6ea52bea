"""Decides what a batch of writes becomes: generations, the policy, and who wins a key.

A *change* is a `Fact` or a `Withdrawal` that has no generation yet. A parent whose generation is
-n stands for the nth change of the same batch.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Raw
from msgspec.structs import replace

from stateward._util.clock import seconds
from stateward.errors import (
    InvalidInputError,
    StateAccessDeniedError,
    StateConflictError,
    StateNotFoundError,
)
from stateward.log.records import Fact, Governed, Pin, Sighting, Withdrawal
from stateward.memory.gate import Gate
from stateward.memory.lineage import SOUND, Standing, parents_of, with_parents
from stateward.memory.policy import Rule
from stateward.memory.types import AgentContext
from stateward.values import as_json, loads
from stateward.values.packing import refuse_secrets
from stateward.values.references import Secrets

Change = Fact | Withdrawal


class Link:
    """A sighting that may not be stored yet, and those before it."""

    def __init__(self, sighting: Sighting, earlier: "Link | None") -> None:
        self.sighting, self.earlier = sighting, earlier


class Known(NamedTuple):
    """In a read-only job, a key's generation as an earlier step found it. That step cannot run
    again, so it is not required at once, but by `apply`, where a person can settle a conflict."""

    run: str
    generation: int


class Write(NamedTuple):
    change: Change
    context: AgentContext
    seen: Link | None = None
    known: Known | None = None


class Batch:
    """Its caller holds the stream's lock. If `add` raises, the batch has no more writes."""

    def __init__(self, gate: Gate, writes: Sequence[Write] = ()) -> None:
        self._gate = gate
        self._index = gate.index
        self._sign = gate.signer()
        self._counts: dict[int, int] = {}
        self.writes: list[Write] = []
        self.outcomes: list[Change] = []
        """For each write, what the key holds after it. An outranked write changes nothing."""
        self.changes: list[Change | Governed | Sighting] = [*gate.declaration()]
        self.latest: dict[str, int] = {}
        """For each key that it changes, the number of the last write that did."""
        self.overwrites: dict[str, Raw] = {}
        """The new values of the keys that other facts rest on."""
        self._sightings: dict[str, Standing] = {}
        """Those that it adds, and how what they saw stands."""
        self._withdrawn: set[Pin] = set()
        for write in writes:
            self.add(write)

    def add(self, write: Write) -> Change:
        change, context = write.change, write.context
        key, policy = change.key, self._gate.policy
        self._gate.require_policy()
        generation, current = self._current(key)
        if isinstance(change, Fact):
            rule = policy.rule_for(key, change.tags)
            rule.admit("write", key, current, context)
        # The rule that covers the key now has its say too, or dropping a tag would escape it.
        covering = policy.rule_for(key, current.tags if current else ())
        if generation:
            covering.admit("write", key, current, context)
        if change.expected is not None and change.expected != generation:
            raise _conflict(key, change.expected, generation)
        if change.expected is None and (known := write.known) and self._is_first(key, known.run):
            change = replace(change, expected=known.generation)
        outcome: Change
        if isinstance(change, Fact):
            self.add_seen(write.seen)
            self.require_standing(change, context)
            outcome = self._fact(change, rule, covering if current else rule, current, generation)
        elif change.cause == "withdrawn" and (last := self._last_generation(key)):
            covering.admit("write", key, current, context)
            outcome = replace(change, generation=last)
            self._withdrawn |= self._index.resting_on((key, n + 1) for n in range(last))
        elif generation:
            outcome = replace(change, generation=generation)
        else:
            raise StateNotFoundError(f"There is no fact {key!r}.")
        self.writes.append(write)
        self.outcomes.append(outcome)
        if outcome is not current:
            self.changes.append(outcome)
            self.latest[key] = len(self.writes)
            if generation and isinstance(outcome, Fact) and self._index.links.has_dependents(key):
                self.overwrites[key] = outcome.value
        return outcome

    def _is_first(self, key: str, run: str) -> bool:
        """A run's first proposal for a key stands guard for its later ones."""
        last = self._index.last_change(key)
        is_proposed = last and not last.position and last.run in (run, "")
        return not (is_proposed or key in self.latest)

    def add_seen(self, link: Link | None) -> None:
        new = []
        while link and not self._has_sighting(link.sighting.id):
            new.append(link.sighting)
            link = link.earlier
        for sighting in reversed(new):
            self.add_sighting(sighting)

    def _has_sighting(self, name: str) -> bool:
        return name in self._sightings or bool(self._index.links.sighting(name))

    def add_sighting(self, sighting: Sighting) -> None:
        if self._has_sighting(sighting.id):
            return
        standing = self._of_seen(sighting.after)
        for pin in sighting.pins:
            if pin[1] > 0:
                standing &= self._of_withdrawn(pin) & self._gate.lineage.of_pin(pin).through("seen")
        self._sightings[sighting.id] = standing
        self.changes.append(replace(sighting, pins=tuple(map(self.pin, sighting.pins))))

    def _of_seen(self, name: str) -> Standing:
        if not name or name in self._sightings:
            return self._sightings.get(name, SOUND)
        return self._gate.lineage.of_pin((name, 0))

    def _of_withdrawn(self, pin: Pin) -> Standing:
        if pin not in self._withdrawn:
            return SOUND
        return Standing(withheld=f"{pin[0]!r} is being withdrawn", cause="withdrawn")

    def require_kept(self, key: str, generation: int) -> None:
        """The step that withdraws a fact is given nothing that rests on it, even before it ends."""
        standing = self._of_withdrawn((key, generation))
        standing.require(f"{key!r} is withheld", self._gate.log.clock.now())

    def staged(self, key: str) -> Change | None:
        return self.outcomes[self.latest[key] - 1] if key in self.latest else None

    def pin(self, pin: Pin) -> Pin:
        return pin if pin[1] > 0 else (pin[0], self.outcomes[-pin[1] - 1].generation)

    def require_standing(self, change: Fact, context: AgentContext) -> None:
        """Parents in this batch were checked when they were added."""
        standing = self._gate.lineage.of_fact(_outside(change)) & self._of_seen(change.seen)
        for pin in map(self.pin, change.parents) if self._withdrawn else ():
            standing &= self._of_withdrawn(pin)
        self._gate.require(standing, f"{change.key!r} cannot be written", context)

    def behind(self, key: str) -> list[Fact]:
        """The key's staged version and those that it rests on, each with its stored parents."""
        facts, wanted = [], {self.latest[key]}
        for number in range(self.latest[key], 0, -1):
            if number in wanted and isinstance(change := self.writes[number - 1].change, Fact):
                facts.append(_outside(change))
                wanted.update(-generation for _, generation in change.parents)
        return facts

    def _last_generation(self, key: str) -> int:
        staged = self.staged(key)
        return staged.generation if staged else self._index.last_generation(key)

    def _current(self, key: str) -> tuple[int, Fact | None]:
        if staged := self.staged(key):
            return (staged.generation, staged) if isinstance(staged, Fact) else (0, None)
        version = self._index.current(key)
        return (version.generation, version.fact) if version else (0, None)

    def _fact(
        self, change: Fact, rule: Rule, covering: Rule, current: Fact | None, generation: int
    ) -> Fact:
        key = change.key
        advice = "Others read a fact, so leave the secret out."
        refuse_secrets(change.value, f"The value of {key!r}", advice, Secrets())
        if rule.schema is not None:
            rule.check_value(key, as_json(loads(change.value)))
        rivals = self._rivals(change, covering, current)
        outranked = any(covering.rank(r.source) < covering.rank(change.source) for r in rivals)
        if current and outranked:
            return current
        self._require_landed(change)
        self._check_quota(change, rule, new=not generation or covering is not rule)
        expiries = [] if change.expires_at is None else [change.expires_at]
        if rule.ttl is not None:
            expiries.append(self._gate.log.clock.now() + seconds(rule.ttl))
        disputed = [r for r in rivals if loads(r.value) != loads(change.value)]
        fact = replace(
            with_parents(change, ((self.pin(pin), how) for pin, how in parents_of(change))),
            generation=self._last_generation(key) + 1,
            expires_at=min(expiries, default=None),
            corrects=generation if change.corrects == generation else 0,
            contests=tuple(r.generation for r in disputed) if covering.conflict == "hold" else (),
            signature="",
        )
        return self._sign(fact)

    def _require_landed(self, change: Fact) -> None:
        """A stronger source may have taken a parent's key since the parent was staged."""
        for at in (-number - 1 for _, number in change.parents if number < 0):
            meant, kept = self.writes[at].change, self.outcomes[at]
            if isinstance(meant, Fact) and isinstance(kept, Fact) and meant.value != kept.value:
                raise StateConflictError(
                    f"{change.key!r} rests on a write to {meant.key!r}, which has lost to a source "
                    "of higher priority. Nothing was written. Work it out again."
                )

    def _rivals(self, change: Fact, rule: Rule, current: Fact | None) -> list[Fact]:
        """What other sources say of the key, as far as it still stands."""
        if rule.conflict == "newest" or not current:
            return []
        if change.key in self.latest:
            rivals = [*self._gate.rivals(change.key, current.contests), current]
        else:
            rivals = self._gate.rivals(change.key, (*current.contests, current.generation))
        return [rival for rival in rivals if rival.source != change.source]

    def _check_quota(self, change: Fact, rule: Rule, *, new: bool) -> None:
        if not (quota := rule.quota):
            return
        subject = f"{change.key!r} cannot be written: the rule {rule.name!r} allows"
        if quota.max_bytes is not None and len(change.value) > quota.max_bytes:
            raise StateAccessDeniedError(
                f"{subject} {quota.max_bytes:,} bytes, and the value has {len(change.value):,}."
            )
        if quota.max_keys is None or not new:
            return
        if id(rule) not in self._counts:
            prefix = min(rule.keys or [""]).replace("?", "*").partition("*")[0]
            if not all(pattern.startswith(prefix) for pattern in rule.keys or ()):
                prefix = ""
            self._counts[id(rule)] = sum(
                self._gate.rule_for(version.key, version) is rule
                for version in self._index.scan(prefix)
                if version.fact
            )
        if self._counts[id(rule)] >= quota.max_keys:
            raise StateAccessDeniedError(
                f"{subject} {quota.max_keys:,} keys, and has them. Delete some, or raise its quota."
            )
        self._counts[id(rule)] += 1


def _outside(change: Fact) -> Fact:
    stored = with_parents(change, (link for link in parents_of(change) if link[0][1] > 0))
    return replace(stored, generation=0, expires_at=None, seen="")


def _conflict(key: str, expected: int, found: int) -> StateConflictError:
    wanted = f"be at generation {expected}" if expected else "not exist"
    actual = f"is at generation {found}" if found else "does not exist"
    return StateConflictError(
        f"{key!r} was expected to {wanted}, but {actual}. Nothing was written. Read it again, and "
        "redo the change on what it holds now."
    )


def check_generation(expected: int | None) -> int | None:
    if expected is not None and (type(expected) is not int or not 0 <= expected < 2**63):
        raise InvalidInputError(f"A generation is a whole number from 0 up, not {expected!r}.")
    return expected
