"""Compaction: the one mechanism for snapshots, retention, erasure and sealing.

The order is what makes it safe to kill at any point: write the blobs, append the snapshot, trim,
and only then delete the blobs that the snapshot condemns. Writers carry on meanwhile, so the
snapshot may land well after the position that it stands for.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import chain, takewhile
from typing import Any

from stateward.errors import EncryptionKeyError, StateConflictError
from stateward.log import archive
from stateward.log.backend import CompactedError
from stateward.log.commit import Commit
from stateward.log.fold import Cursor, Fold, Keep
from stateward.log.log import Log
from stateward.log.records import Applied, Blob, Record, Snapshot
from stateward.log.stream import Stream


def compact(log: Log, name: str, new_fold: Callable[[], Fold], *, rewrite: bool = True) -> int:
    """Returns how many payloads were dropped.

    Without `rewrite` the archived history is left as it is, so the cost is that of the live state
    and the recent commits. What it holds is then not dropped either.
    """
    log.require_writable("Compaction")
    for _ in range(5):
        # A private fold, read from the store, because a shared index may be at another position.
        with closing(new_fold()) as fold:
            stream = Stream(log, name, fold)
            stream.refresh()
            try:
                return _compact(log, stream, rewrite) if stream.head().position else 0
            except CompactedError:
                if not rewrite:
                    return 0  # Another writer's snapshot serves as well.
    raise StateConflictError(f"Another process keeps compacting {name}. Try again later.")


def _compact(log: Log, stream: Stream[Fold], rewrite: bool) -> int:
    log.prepare(writing=True)
    name, codec, start = stream.name, log.codec, stream.head()
    if start.compacted:
        # The last compaction may not have trimmed yet. This one must build on that, no older one.
        log.backend.trim(name, start.compacted)
    before = log.backend.blobs(name)
    commits, segments = _material(log, stream, rewrite)
    judge, attached = stream.fold.judge(), stream.fold.blobs()
    live, past = archive.SegmentWriter(codec, name), archive.SegmentWriter(codec, name)
    dropped = 0
    for commit in takewhile(lambda commit: commit.header.position <= start.position, commits):
        records = iter(commit.records)
        fates = [_fate(next(records), judge) if line else None for line in commit.lines]
        dropped += fates.count("drop")
        for writer, fate in ((live, "live"), (past, "history")):
            if fate in fates or (writer is past and "live" not in fates):
                kept = zip(commit.lines, fates, strict=True)
                writer.add(commit.header_line, [line if f == fate else b"" for line, f in kept])
    live.flush()
    past.flush()
    segments = [segment for segment in (*segments, past.blobs) if segment]
    needed = {blob.name for blob in chain(live.blobs, *segments)} | attached

    def decide() -> list[Record[Any]]:
        if stream.fold.cursor().compacted != start.compacted:
            raise CompactedError(name)
        # A blob's writer points to it only if no snapshot came between, so the rest are orphans.
        condemned = sorted(before - needed - stream.fold.blobs())
        return [Record(Snapshot(start.position, start.hash, live.blobs, segments, condemned))]

    try:
        landed = stream.append(decide)
    except (CompactedError, EncryptionKeyError):
        # What came first may be an erasure or a seal, and these would keep what it removed.
        for unused in (*live.blobs, *past.blobs):
            log.backend.trim(unused.name, 1)
        raise
    assert landed
    log.cache.discard(name)
    log.backend.trim(name, start.position)
    for blob in landed.records[0].payload.condemned:
        log.backend.trim(blob, 1)
    return dropped


def is_compact(log: Log, name: str) -> bool:
    """Whether only its snapshot is left. If so, it frees what a killed compaction left behind."""
    snapshot = _lone_snapshot(log, name)
    if snapshot and snapshot.condemned:
        for blob in set(snapshot.condemned).intersection(log.backend.blobs(name)):
            log.backend.trim(blob, 1)
    return bool(snapshot)


def is_tidy(log: Log, name: str) -> bool:
    """Whether its history was rewritten too, and it has no blob but those of its snapshot."""
    if not (snapshot := _lone_snapshot(log, name)) or len(snapshot.history) > 1:
        return False
    needed = {blob.name for blob in chain(snapshot.live, *snapshot.history)}
    return needed.issuperset(log.backend.blobs(name))


def _lone_snapshot(log: Log, name: str) -> Snapshot | None:
    page = log.backend.load(name, 0, 0)
    if not page.floor or page.head > page.floor + 1:
        return None
    log.backend.trim(name, page.floor)  # Its shards.
    return archive.find_snapshot(log.codec, name, page.floor)[0]


def _material(
    log: Log, stream: Stream[Fold], rewrite: bool
) -> tuple[Iterator[Commit], list[list[Blob]]]:
    """The commits to sort anew, and the segments of history that stay."""
    name, start = stream.name, stream.head()
    if start.compacted and not rewrite:
        last, _ = archive.find_snapshot(log.codec, name, start.compacted)
        if len(last.history) < stream.fold.most_segments:
            live = archive.merged(name, [archive.contents(log.codec, name, last, last.live)])
            since = archive.stored(log.codec, name, last.through)
            return chain(map(log.codec.with_actor, live), since), last.history
    return stream.history(), []


def _fate(record: Record[Any], judge: Callable[[Record[Any]], Keep]) -> Keep:
    if isinstance(record.payload, Snapshot):
        return "history"
    return "live" if isinstance(record.payload, Applied) else judge(record)


def overdue(cursor: Cursor, live: Callable[[], int], least: int = 500) -> bool:
    """Waiting until the tail outgrows the live state keeps the total cost linear."""
    tail = cursor.position - cursor.compacted
    return tail > least and tail > live() // 2
