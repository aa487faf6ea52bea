"""Recording expiry, applying retention, and compacting."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from stateward.engine import Engine
from stateward.errors import StateAccessDeniedError
from stateward.log.compaction import compact, is_compact
from stateward.log.log import MAIN
from stateward.log.records import Pin, Record, Withdrawal
from stateward.runs import retention
from stateward.runs.attempt import Attempt
from stateward.upkeep.history import drop_history
from stateward.upkeep.streams import Progress, fold_of

_BATCH = 5000


class Collected(Struct):
    expired_facts: int = 0
    compacted_streams: int = 0
    dropped_payloads: int = 0
    notes: list[str] = []
    """What it had to leave, and why."""


def gc(engine: Engine, older_than: float = 0, progress: Progress | None = None) -> Collected:
    """Records expiry, applies retention to runs last changed `older_than` ago, and compacts."""
    log = engine.log
    log.require_writable("gc")
    done = Collected(expired_facts=_expire(engine))
    recent = set()
    for row in engine.runs.rows():
        if row.updated > log.clock.now() - older_than and older_than:
            recent.add(row.state.stream)
        elif not (row.state.thinned and is_compact(log, row.state.stream)):
            retention.thin(Attempt(engine.gate, row.name), engine.config.state.retention_steps)
    for name in reversed(log.streams()):
        if name not in recent and (name == MAIN or not is_compact(log, name)):
            if progress:
                progress(name)
            done.dropped_payloads += compact(log, name, fold_of(name))
            done.compacted_streams += 1
    try:
        drop_history(engine, "all that gc has dropped")
    except StateAccessDeniedError as error:
        done.notes.append(str(error))
    return done


def _expire(engine: Engine) -> int:
    main, now = engine.main, engine.log.clock.now()
    main.refresh()
    main.backfill()

    def sources() -> list[Record[Any]]:
        active = [source for source in main.fold.sources() if source.status == "active"]
        due = [source for source in active if (source.expires_at or 0) <= now]
        return [Record(replace(source, status="expired")) for source in due]

    def expired(pin: Pin) -> bool:
        version = main.fold.version(*pin)
        if not (fact := version and version.fact):
            return False
        source = main.fold.source(fact.source)
        lapsed = fact.expires_at is not None and fact.expires_at <= now
        return lapsed or bool(source and source.status == "expired")

    if not main.head().position:
        return 0
    main.append(sources)
    with main.lock:
        due = list(filter(expired, main.fold.unexpired()))
    for start in range(0, len(due), _BATCH):
        records = [Record(Withdrawal(*pin, "expired")) for pin in due[start : start + _BATCH]]
        main.append(records.copy)
    return len(due)
