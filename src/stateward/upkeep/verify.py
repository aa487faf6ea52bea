"""Checking every commit and blob that a store holds."""

from collections.abc import Iterable

from msgspec import Struct

from stateward.engine import Engine
from stateward.errors import StateIntegrityError
from stateward.log.backend import moved
from stateward.log.codec import META
from stateward.log.commit import Commit
from stateward.log.log import MAIN
from stateward.log.records import Attachment, Forget, RunState
from stateward.log.verify import Head, parse_head, verify_stream
from stateward.upkeep.streams import Progress


class Verified(Struct):
    head: str
    """Of `main`, which records the head of every run. Keep it, and pass it to a later `verify`."""
    streams: int
    commits: int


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
