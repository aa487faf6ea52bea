"""Work on a whole store, across its layers: verifying, collecting, erasing and sealing."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from stateward.engine import Engine
from stateward.errors import StateIntegrityError, StateNotFoundError
from stateward.log.backend import moved
from stateward.log.codec import META
from stateward.log.commit import Commit
from stateward.log.compaction import compact, is_compact
from stateward.log.entries import Entries
from stateward.log.fold import Fold
from stateward.log.log import MAIN
from stateward.log.records import Attachment, Forget, Pin, Record, RunState, Withdrawal
from stateward.log.verify import Head, parse_head, verify_stream
from stateward.memory.client import default_caller
from stateward.memory.index import Index
from stateward.runs import retention
from stateward.runs.attempt import Attempt
from stateward.runs.fold import RunFold
from stateward.values import check_name

Progress = Callable[[str], None]
"""Is told the name of the stream at each piece of work."""

_BATCH = 5000


class Verified(Struct):
    head: str
    """Of `main`, which records the head of every run. Keep it, and pass it to a later `verify`."""
    streams: int
    commits: int


class Collected(Struct):
    expired_facts: int = 0
    compacted_streams: int = 0
    dropped_payloads: int = 0


def verify(engine: Engine, heads: Iterable[str] = (), progress: Progress | None = None) -> Verified:
    """Reads the store itself, never the index."""
    log = engine.log
    known: dict[str, list[Head]] = {MAIN: [parse_head(head) for head in heads]}
    attached: dict[str, Attachment] = {}

    def note(commit: Commit) -> None:
        if progress:
            progress(commit.header.stream)
        for record in commit.records:
            match record.payload:
                case RunState(stream=stream, head=head):
                    known[stream] = [head]
                case Attachment(ref=ref):
                    attached[ref] = record.payload
                case Forget(attachments=refs):
                    for ref in refs:
                        attached.pop(ref, None)

    def check(name: str) -> Head:
        head = verify_stream(log, name, known.get(name, ()), note)
        while attached:
            blob = attached.popitem()[1].blob
            if blob and log.codec.get_blob(blob) is None:
                if log.backend.load(name, 0, 0).head > head[0]:
                    raise moved(name)
                raise StateIntegrityError(f"The blob {blob.name}, which {name} needs, is missing.")
        return head

    try:
        commits = check(META)[0]
        store = log.identity()
        log.prepare(writing=bool(store))  # Opens the keys, or finds that there should be some.
        head = check(MAIN)
        if head[0] and not (store := store or log.identity()):  # It may have been made just now.
            raise StateIntegrityError(f"The stream {META} is missing from position 1.")
        others = sorted({*known, *log.streams()} - {MAIN})
        commits += head[0] + sum(check(name)[0] for name in others)
    except StateIntegrityError as error:
        log.report(error)
        raise
    return Verified(f"{head[0]}:{head[1]}", len(others) + 2 if store else 0, commits)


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
            done.dropped_payloads += compact(log, name, _fold_of(name))
            done.compacted_streams += 1
    return done


def _fold_of(stream: str) -> Callable[[], Fold]:
    return Index if stream == MAIN else RunFold if stream.startswith("runs/") else Entries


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


def erase(engine: Engine, key: str, progress: Progress | None = None) -> int:
    """Returns how many runs held the value. If it is interrupted, run it again."""
    log, main, caller = engine.log, engine.main, default_caller()
    log.require_writable("Erasure")

    def decide() -> list[Record[Any]]:
        if not (generation := main.fold.last_generation(check_name(key, "key"))):
            raise StateNotFoundError(f"There is no fact {key!r}, and never was.")
        current = main.fold.current(key)
        rule = engine.gate.rule_for(key, current)
        rule.admit("write", key, current.fact if current else None, caller)
        return [Record(Withdrawal(key, generation, "erased"))]

    main.refresh()
    main.backfill()
    commit = main.append(decide)
    assert commit
    own = [(key, number) for number in range(1, commit.records[0].payload.generation + 1)]
    with main.lock:
        pins = main.fold.resting_on(own)
    holders = 0
    for attempt in _attempts(engine, progress):
        past = [record for commit in attempt.stream.history() for record in commit.records]
        if retention.depends_on([*attempt.fold.results.values(), *past], pins):
            attempt.take_over(upkeep=True)
            attempt.commit(partial(retention.erase, attempt, key, pins, past))
            attempt.mark(lambda state: state)
            compact(log, attempt.stream.name, RunFold)
            holders += 1
        elif attempt.stream.head().compacted and not is_compact(log, attempt.stream.name):
            compact(log, attempt.stream.name, RunFold)  # An erasure may have been killed in it.
    compact(log, MAIN, Index)
    return holders


def seal(engine: Engine, progress: Progress | None = None) -> None:
    """Encrypts all that a plain store holds. If it is interrupted, run it again."""
    log = engine.log
    log.codec.sealing = True
    try:
        log.add_key()
        for attempt in _attempts(engine, progress):
            if plain := [r for r in attempt.fold.attachments.values() if not r.header.key]:
                attempt.take_over(upkeep=True)
                for record in plain:
                    attempt.attach(
                        attempt.fetch(record.payload.ref), record.step, record.payload.ref
                    )
        for name in log.streams():
            compact(log, name, _fold_of(name))
    finally:
        log.codec.sealing = False


def _attempts(engine: Engine, progress: Progress | None) -> Iterator[Attempt]:
    for row in engine.runs.rows():
        if progress:
            progress(row.state.stream)
        yield Attempt(engine.gate, row.name)
