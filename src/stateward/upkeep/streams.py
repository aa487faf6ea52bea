"""Going through every stream of a store."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

from stateward.engine import Engine
from stateward.log import threads
from stateward.log.compaction import compact
from stateward.log.entries import Entries
from stateward.log.fold import Fold
from stateward.log.log import MAIN, Log
from stateward.log.records import Forget, Record, Restart
from stateward.log.shortcuts import ShortcutStream
from stateward.memory.index import Index
from stateward.runs.attempt import Attempt
from stateward.runs.fold import RunFold
from stateward.runs.standing import RETRIED
from stateward.values.references import Secrets

Progress = Callable[[str], None]
"""Is told the name of the stream at each piece of work."""


def fold_of(stream: str) -> Callable[[], Fold]:
    return Index if stream == MAIN else RunFold if stream.startswith("runs/") else Entries


def rewrite(log: Log, name: str) -> int:
    """Compacts a stream with its history, and returns how many payloads were dropped."""
    dropped = compact(log, name, fold_of(name))
    if name.startswith(f"data/{threads.KIND}/"):
        stream = ShortcutStream(log, name, threads.Thread("", Secrets()), log.cache)
        stream.refresh()
        stream.share()
    return dropped


def free_stray_shards(log: Log) -> bool:
    """Of large commits that were killed before they landed. Returns whether there were any.

    Compaction takes the position that they wait for, so a writer that is alive only tries again.
    """
    names = sorted(log.backend.with_stray_shards())
    for name in names:
        begin(log, name)  # A snapshot needs a commit to stand for.
        rewrite(log, name)
    return bool(names)


def begin(log: Log, name: str) -> None:
    if not log.backend.load(name, 0, 0).head:
        with closing(log.stream(name, Entries())) as empty:
            empty.append([Record[Any](Forget("begun"))].copy)


def attempts(engine: Engine, progress: Progress | None) -> Iterator[Attempt]:
    for row in engine.runs.rows():
        if progress:
            progress(row.state.stream)
        yield Attempt(engine.gate, row.name)


def take_over(engine: Engine, attempt: Attempt) -> None:
    """For work on a run's record. That would pass for the attempt which someone has asked for."""
    fold, row = attempt.fold, attempt.row()
    asked = fold.retry and fold.retry.payload
    if row and not asked and row.state.status != "running" and row.state.reason not in RETRIED:
        run = engine.runs.standing(row, fold)
        if run.due or (run.due_at and fold.restarts):
            asked = Restart("it could go on", by=str(engine.log.actor))
    # A request starts the count of restarts anew, so they follow it.
    then = [asked, *(record.payload for record in fold.restarts)] if asked else []
    attempt.lease.take(upkeep=True, then=then)
