"""Encrypting a store that was plain, and moving one to another key."""

from collections.abc import Callable

from stateward.engine import Engine
from stateward.errors import EncryptionKeyError
from stateward.log.commit import envelope
from stateward.log.copy import namespaces
from stateward.log.log import Log
from stateward.upkeep.history import drop_history
from stateward.upkeep.streams import (
    Progress,
    attempts,
    begin,
    free_stray_shards,
    rewrite,
    take_over,
)


def seal(engine: Engine, progress: Progress | None = None) -> None:
    """Encrypts all that a plain store holds. If it is interrupted, run it again.

    A writer with no key goes on until it meets a sealed commit, so each stream gets one before
    its attachments are looked for.
    """
    log = engine.log
    log.codec.sealing = True
    try:
        log.add_key()
        for name in (first := log.streams()):
            _seal_stream(log, name)
        for attempt in attempts(engine, progress):
            if (name := attempt.stream.name) not in first and _is_plain(log, name):
                _seal_stream(log, name)
                attempt.stream.refresh()
            if plain := [r for r in attempt.fold.attachments.values() if not r.header.key]:
                take_over(engine, attempt)
                for record in plain:
                    ref = record.payload.ref
                    if record.payload.lender:  # Its lender has the data, unless that was erased.
                        attempt.writer.store(attempt.make(record.payload, record.step))
                    else:
                        attempt.writer.attach(attempt.fetch(ref), record.step, ref)
                rewrite(log, name)
        for name in sorted({*log.streams()}.difference(first)):
            if _is_plain(log, name):
                _seal_stream(log, name)
        free_stray_shards(log)
    finally:
        log.codec.sealing = False
    drop_history(engine, "the state as it was before it was sealed")


def _seal_stream(log: Log, name: str) -> None:
    begin(log, name)
    rewrite(log, name)
    if _is_plain(log, name):  # A commit landed while it was being rewritten.
        rewrite(log, name)


def _is_plain(log: Log, name: str) -> bool:
    """Whether it is empty or has a plain commit. None can follow a sealed one."""
    page = log.backend.load(name, 0, 1)
    return not page.head or any(not envelope(data)[0].key for data in page.commits)


def with_archive(engine: Engine, change: Callable[[Engine], None]) -> None:
    """Runs open the archive with the store's key, so the two change keys together."""
    change(engine)
    if engine.config.state_persistence.archive and engine.url == engine.config.store_url():
        with engine.open_archive() as archive:
            if archive.log.identity():
                change(archive)


def left_behind(engine: Engine) -> int:
    """How many of the store's namespaces the current key does not open."""
    left = 0
    for store in namespaces(engine.log.backend.store):
        try:
            Log(store, keys=engine.config.keys()[:1]).prepare(writing=False)
        except EncryptionKeyError:
            left += 1
    return left
