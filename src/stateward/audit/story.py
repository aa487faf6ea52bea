"""One fact's story: its writes, who read it, what came of it, what withdrew it, and its verdict."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from stateward.audit.entries import Filter, moment
from stateward.audit.model import Entry, Reading, Story, VersionSummary
from stateward.audit.run import RunAudit
from stateward.engine import Engine
from stateward.log.log import MAIN
from stateward.log.records import Pin
from stateward.memory.index import Version
from stateward.memory.inspection import Inspector, Target
from stateward.memory.types import AgentContext
from stateward.upkeep.streams import Progress


def story(
    engine: Engine,
    only: Filter,
    context: AgentContext,
    of_main: Iterable[Entry],
    *,
    values: bool,
    progress: Progress | None,
) -> Story:
    """Of the key that `only` names. `of_main` is the store's whole timeline."""
    gate, key, look = engine.gate, only.key, Inspector(engine.gate, context)
    with gate.main.lock:
        gate.main.backfill()
        roots = Target(key=key).roots(gate.index)
        below = [gate.index.version(*pin) for pin in sorted(gate.index.resting_on(roots))]
    past = look.past(key)
    told = Story(
        key=key,
        today=_summary(look, past[-1]),
        versions=[_summary(look, version) for version in past],
        rests_on=[_summary(look, v) for v in look.above(roots) if v.key != key],
        derived=[_summary(look, v) for v in below if v and v.key != key],
    )
    for summary, found in zip(
        told.versions, look.with_values(past) if values else (), strict=False
    ):
        summary.value = found.value
    related = (*told.versions, *told.rests_on, *told.derived)
    # A fact can also be withheld by one that its writer had only seen.
    blamed = (gate.version_at(each.withheld_by) for each in related if each.withheld_by)
    related += tuple(_summary(look, version) for version in blamed if version)
    pins = {(each.key, each.generation) for each in related}
    sources = {each.source for each in related}
    entries = [entry for entry in of_main if _concerns(entry, key, pins, sources)]
    told.readers = [_reading(e, []) for e in entries if e.kind == "released" and not e.run]
    for audit in _runs(engine, context, progress):
        timeline = audit.timeline()
        entries += (e for e in timeline if e.key == key and e.stream != MAIN and e.kind != "fact")
        told.readers += _readings(audit, timeline, key)
        is_partial = audit.row.state.thinned or any(each.partial for each in audit.attempts())
        told.unread_runs += [audit.name] * bool(audit.damage or is_partial)
    told.readers.sort(key=lambda reading: reading.time)
    written = {version.generation: version.position for version in reversed(past)}

    def place(entry: Entry) -> tuple[str, float]:
        """Within one second, a run's read goes just after the write that it read."""
        is_ours = entry.stream == MAIN
        return entry.time, entry.position if is_ours else written.get(entry.generation, 0) + 0.5

    told.timeline = sorted(replace(only, key="").select(entries), key=place)
    return told


def _summary(look: Inspector, version: Version) -> VersionSummary:
    found = look.verdict(version)
    return VersionSummary(
        key=found.key,
        generation=found.generation,
        verdict=found.verdict,
        reason=found.reason,
        withheld_by=found.withheld_by,
        removal=found.status == "deleted",
        current=look.is_current(version) and found.status != "deleted",
        source=found.source,
        cites=list(found.cites),
        time=moment(version.time),
        actor=found.actor,
        agent=found.agent,
        run=found.run,
    )


def _concerns(entry: Entry, key: str, pins: set[Pin], sources: set[str]) -> bool:
    if entry.kind == "source":
        return entry.source in sources
    return entry.key == key or (entry.kind == "fact" and (entry.key, entry.generation) in pins)


def _runs(engine: Engine, context: AgentContext, progress: Progress | None) -> Iterator[RunAudit]:
    """Only a run's own stream says what it read. One is in memory at a time."""
    for row in reversed(engine.runs.rows(limit=-1)):
        if progress:
            progress(row.name)
        yield RunAudit(engine, row.name, context)


def _readings(audit: RunAudit, timeline: list[Entry], key: str) -> Iterator[Reading]:
    performed = {e.step for e in audit.effects() if e.status in ("done", "in_doubt", "running")}
    for at, entry in enumerate(timeline):
        if entry.kind == "released" and entry.key == key:
            after = (e.step for e in timeline[at:] if e.kind == "effect" and e.step in performed)
            yield _reading(entry, list(dict.fromkeys(after)))


def _reading(entry: Entry, effects: list[str]) -> Reading:
    names = ("generation", "time", "run", "step", "actor", "agent")
    return Reading(**{name: getattr(entry, name) for name in names}, effects=effects)
