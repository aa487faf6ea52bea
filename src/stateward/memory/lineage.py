"""Whether a fact stands: its own source and lifetime, and those of all that it came from.

Revoking a source writes one record, however much rests on it. The cost is moved to the reader,
who walks up from the fact and remembers the answers until a source or a fact is next withdrawn.
"""

import math

from msgspec import Struct

from stateward._util.clock import iso
from stateward.errors import StateExpiredError, StateRefusedError, StateSourceInvalidError
from stateward.log.records import Fact, Pin
from stateward.log.stream import Stream
from stateward.memory.index import Index, Version

_MOST_REMEMBERED = 200_000


class Standing(Struct, frozen=True):
    """What a version's release depends on."""

    expires_at: float = math.inf
    expiring: str = ""
    """The fact or source that expires first."""
    checks: frozenset[tuple[str, str]] = frozenset()
    """Live sources, each with the version that it must still have."""
    withheld: str = ""
    refusal: type[StateRefusedError] = StateSourceInvalidError

    def __and__(self, other: "Standing") -> "Standing":
        if self.withheld or other is SOUND:
            return self
        if other.withheld or self is SOUND:
            return other
        first = self if self.expires_at <= other.expires_at else other
        return Standing(first.expires_at, first.expiring, self.checks | other.checks)

    def require(self, subject: str, now: float) -> None:
        if self.withheld:
            raise self.refusal(f"{subject}: {self.withheld}. {_ADVICE}")
        if now >= self.expires_at:
            raise StateExpiredError(
                f"{subject}: {self.expiring} expired at {iso(self.expires_at)}. {_ADVICE}"
            )


SOUND = Standing()
_ADVICE = "Work the fact out afresh, from a source that stands."


class _GapError(Exception):
    """A version is not in the index. It may be in the history that a snapshot left out."""


class Lineage:
    """Its caller holds the stream's lock."""

    def __init__(self, main: Stream[Index]) -> None:
        self._main = main
        self._index = main.fold
        self._falls: int | None = None
        self._versions: dict[Pin, Standing] = {}
        self._sources: dict[str, Standing] = {}

    def of_version(self, version: Version) -> Standing:
        return self.of_fact(version.fact) if version.fact else _gone(version)

    def of_fact(self, fact: Fact) -> Standing:
        self._forget_if_changed()
        standing = self._own(fact)
        for parent in fact.parents:
            standing &= self._of_pin(parent)
        return standing

    def of_pin(self, pin: Pin) -> Standing:
        self._forget_if_changed()
        return self._of_pin(pin)

    def _of_pin(self, pin: Pin) -> Standing:
        try:
            return self._walk(pin)
        except _GapError:
            self._main.backfill()
            self._forget_if_changed()
            return self._walk(pin)

    def _walk(self, start: Pin) -> Standing:
        """Depth first, with a list for a stack, since lineage can be of any depth."""
        known, stack = self._versions, [start]
        entered: dict[Pin, list[Version]] = {}
        while stack:
            pin = stack[-1]
            if pin in known:
                stack.pop()
            elif versions := entered.get(pin):
                standing = SOUND
                for each in versions:
                    standing &= self._own(each.fact) if each.fact else _gone(each)
                for parent in _parents(versions):
                    standing &= known.get(parent) or Standing(withheld="its lineage is a circle")
                known[pin] = standing
            elif versions := self._meant_by(pin):
                entered[pin] = versions
                stack += [parent for parent in _parents(versions) if parent not in entered]
            else:
                known[pin] = Standing(withheld=f"{_name(*pin)} is no longer in the store")
        return known[start]

    def _meant_by(self, pin: Pin) -> list[Version]:
        """Where a pin could mean a proposal or a stored version, both must stand."""
        meant = [self._index.version(*pin)]
        if pin in self._index.shadowed:
            meant.append(self._index.shadowed[pin])
        if not all(meant) and not self._index.cursor().complete:
            raise _GapError
        return [version for version in meant if version]

    def _own(self, fact: Fact) -> Standing:
        standing = self._sources.get(fact.source) or self._of_source(fact.source)
        if fact.expires_at is not None:
            standing &= Standing(fact.expires_at, _name(fact.key, fact.generation))
        if fact.source_version:
            standing &= Standing(checks=frozenset([(fact.source, fact.source_version)]))
        return standing

    def _of_source(self, name: str) -> Standing:
        source, subject = self._index.source(name), f"the source {name!r}"
        if source is None:
            standing = SOUND
        elif source.status == "active":
            standing = Standing(source.expires_at or math.inf, subject)
        elif source.status == "expired":
            standing = Standing(withheld=f"{subject} has expired", refusal=StateExpiredError)
        else:
            verb = "was revoked" if source.status == "revoked" else "has ended"
            why = f" ({source.reason!r})" if source.reason else ""
            standing = Standing(withheld=f"{subject} {verb}{why}")
        self._sources[name] = standing
        return standing

    def _forget_if_changed(self) -> None:
        falls = self._index.falls()
        if falls != self._falls or len(self._versions) + len(self._sources) > _MOST_REMEMBERED:
            self._falls, self._versions, self._sources = falls, {}, {}


def _parents(versions: list[Version]) -> list[Pin]:
    return [parent for version in versions if version.fact for parent in version.fact.parents]


def _gone(version: Version) -> Standing:
    name = _name(version.key, version.generation)
    if version.fate == "expired":
        return Standing(withheld=f"{name} has expired", refusal=StateExpiredError)
    return Standing(withheld=f"{name} was {version.fate}")


def _name(key: str, generation: int) -> str:
    return f"{key!r} (generation {generation})"
