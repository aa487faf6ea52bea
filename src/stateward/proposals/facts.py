"""Proposed facts and revocations. They pass the same checks as any write, and commit as one."""

from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from stateward.errors import (
    InvalidInputError,
    StateAccessDeniedError,
    StateNotFoundError,
    StateRefusedError,
)
from stateward.log.records import (
    NEVER_WRITTEN,
    Event,
    Fact,
    Pin,
    Record,
    Sighting,
    Source,
    Withdrawal,
)
from stateward.memory.gate import Gate
from stateward.memory.seen import MISSED, missed
from stateward.memory.sources import source_change
from stateward.memory.types import AgentContext
from stateward.memory.validators import BUILT_IN, outside_workspace
from stateward.memory.writes import Batch, Write
from stateward.proposals.checks import Item, Rules, fresh, marker


class Choices(Struct, frozen=True):
    """A person's way past a refusal, by key."""

    skip: Collection[str] = ()
    overwrite: Collection[str] = ()


def decide(
    gate: Gate,
    items: Sequence[Item],
    rules: Rules,
    caller: AgentContext,
    choices: Choices,
    superseded: Collection[str],
) -> list[Record[Any]]:
    """The records to commit to `main`. Raises if any one write is refused.

    `superseded` has the salts of the writes that give way to another attempt's.
    """
    everything, items = items, fresh(items, gate.index.applied)
    if not items:
        return []
    keys = {getattr(item.record.payload, "key", None) for item in everything}
    if unknown := set(choices.skip) - keys:
        raise InvalidInputError(f"--skip names {min(unknown)!r}, but no write to it is proposed.")
    batch, records = Batch(gate), list[Record[Any]]()
    landed = _landed_meanwhile(gate, everything)
    numbers: dict[Pin, int] = {}
    missing: set[bytes] = set()
    for item in items:
        record, change = item.record, item.record.payload
        if isinstance(change, Source):
            records += _source(gate, change, rules)
        elif isinstance(change, Event) and change.name == MISSED:
            missing.add(bytes(change.data))
        elif isinstance(change, Event):
            records.append(Record(change, record.run))
        elif isinstance(change, Sighting):
            written, meant = len(batch.changes), ChainMap(numbers, landed(item.entry.session))
            pins = [(pin[0], meant.get(pin, pin[1])) for pin in change.pins]
            batch.add_sighting(replace(change, pins=tuple(pins)))
            records += [Record(made, record.run) for made in batch.changes[written:]]
        elif isinstance(change, Fact | Withdrawal):
            pin = (change.key, change.generation)
            if missing and (mark := bytes(missed(change.key).data)) in missing:
                missing.remove(mark)
                change = replace(change, expected=change.expected or 0)
            if change.key in choices.skip:
                numbers[pin] = NEVER_WRITTEN
                continue
            if record.salt in superseded:
                numbers.update((at, to[1]) for at, to in renumbering(gate, [item]).items())
                continue
            context = AgentContext(caller.agent, caller.session or record.run)
            meant = ChainMap(numbers, landed(item.entry.session))
            if change.key in choices.overwrite:
                change = replace(change, expected=None)
            elif isinstance(change, Fact) and _is_erased_since(gate, change.key, _base(item)):
                raise StateRefusedError(
                    f"{change.key!r} was erased after the job wrote it, so its write is not taken."
                )
            elif change.expected and (moved := meant.get((change.key, change.expected))):
                # It builds on the job's own proposal, which may have got another generation.
                change = replace(change, expected=batch.pin((change.key, moved))[1])
            if isinstance(change, Fact):
                change = _fact(change, rules, context, meant)
            elif change.cause == "withdrawn" and not rules.revocations:
                raise StateAccessDeniedError(
                    f"{change.key!r} cannot be withdrawn: proposals.revocations is false."
                )
            written = len(batch.changes)
            try:
                batch.add(Write(change, context))
            except StateNotFoundError:
                continue  # It was deleted meanwhile, which is what was asked.
            if isinstance(change, Fact):
                numbers[pin] = -len(batch.writes)
            records += [Record(made, record.run) for made in batch.changes[written:]]
    return [*records, marker(items)]


def _base(item: Item) -> int:
    """The position in `main` that the job had read up to."""
    position = item.entry.base.partition(":")[0]
    return int(position[:18]) if position.isdecimal() else 0


def _is_erased_since(gate: Gate, key: str, position: int) -> bool:
    later = (each for each in gate.index.deletions(key) if each.position > position)
    return any(gate.index.is_erased((key, each.generation)) for each in later)


def _landed_meanwhile(gate: Gate, items: Sequence[Item]) -> Callable[[str], dict[Pin, int]]:
    """For a session: where those facts landed that it saw as proposals, and that are applied."""
    applied = cache(gate.index.applied)
    earlier = [item for item in items if item.entry.number <= applied(item.entry.session)]
    moved = [
        (pin, version)
        for pin, now in renumbering(gate, earlier).items()
        if now != pin and (version := gate.index.version(*now))
    ]
    bases = {item.entry.session: _base(item) for item in reversed(items)}

    @cache
    def seen_by(session: str) -> dict[Pin, int]:
        began = bases[session]
        return {pin: version.generation for pin, version in moved if version.position > began}

    return seen_by


def _fact(fact: Fact, rules: Rules, context: AgentContext, numbers: Mapping[Pin, int]) -> Fact:
    scheme, colon, _ = fact.source.partition(":")
    if colon and scheme in BUILT_IN and scheme not in rules.live_sources:
        raise StateAccessDeniedError(
            f"{fact.key!r} rests on a source of the kind {scheme!r}, which proposals.live_sources "
            "does not list."
        )
    if fact.cites and "file" not in rules.live_sources:
        raise StateAccessDeniedError(
            f"{fact.key!r} cites a file, and proposals.live_sources does not list 'file'."
        )
    if colon and outside_workspace(fact.source):
        raise StateAccessDeniedError(f"The source {fact.source!r} is outside the workspace.")
    parents = tuple((pin[0], numbers.get(pin, pin[1])) for pin in fact.parents)
    return replace(fact, parents=parents, agent=context.agent, session=context.session)


def _source(gate: Gate, source: Source, rules: Rules) -> list[Record[Any]]:
    if not rules.revocations:
        raise StateAccessDeniedError(
            f"The source {source.id!r} cannot be changed: proposals.revocations is false."
        )
    known = gate.index.source(source.id)
    if source.status == "active" and known and (known.expires_at or 0) < (source.expires_at or 0):
        raise StateAccessDeniedError(f"Only a trusted job can extend the source {source.id!r}.")
    return source_change(gate, source)


def renumbering(gate: Gate, items: Sequence[Item]) -> dict[Pin, Pin]:
    """Where each proposed fact landed, if other writers took the generation that it had in mind.

    It is worked out from the store, so that it is the same after an interrupted `apply`.
    """
    moved = {}
    with gate.main.lock:
        for fact in (item.record.payload for item in items):
            if isinstance(fact, Fact):
                tried = range(fact.generation, gate.index.last_generation(fact.key) + 1)
                landed = next((n for n in tried if _is_at(gate, fact, n)), NEVER_WRITTEN)
                moved[fact.key, fact.generation] = (fact.key, landed)
    return moved


def _is_at(gate: Gate, fact: Fact, generation: int) -> bool:
    version = gate.index.version(fact.key, generation)
    stored = version.fact if version else None
    return bool(stored and (stored.value, stored.source) == (fact.value, fact.source))
