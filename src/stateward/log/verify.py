"""Checks one stream from its first commit: every link, digest and blob."""

import re
from collections.abc import Callable, Iterable

from stateward.errors import InvalidInputError, StateIntegrityError
from stateward.log import archive
from stateward.log.backend import damaged
from stateward.log.commit import Commit
from stateward.log.fold import Cursor
from stateward.log.log import Log

Head = tuple[int, str]


def parse_head(text: str) -> Head:
    """`POSITION:HASH`, as heads are printed. The hash may be cut to its first 16 digits."""
    if not (match := re.fullmatch(r"(\d{1,18}):([0-9a-f]{16,64})|0:", text.strip().lower())):
        raise InvalidInputError(f"{text!r} is not a head. One looks like 12:9f86d081884c7d65.")
    return int(match[1] or 0), match[2] or ""


def verify_stream(
    log: Log, name: str, known: Iterable[Head] = (), each: Callable[[Commit], None] | None = None
) -> Head:
    """Returns the head. `known` are heads that were seen before: each must be in the chain."""
    log.prepare(writing=False)
    wanted = sorted((head for head in known if head[0]), reverse=True)
    head: Head = (0, "")
    seen = log.witness.head(name)
    for commit in archive.history(log.codec, name):
        head = (commit.header.position, commit.hash)
        while wanted and wanted[-1][0] == head[0]:
            if not commit.hash.startswith(wanted.pop()[1]):
                raise damaged(name, head[0], "it is not the commit that was seen there before")
        log.witness.check(name, seen, Cursor(commit.header.store, *head))
        if each:
            each(commit)
    if wanted:
        raise missing_tail(name, head[0], wanted[0][0])
    log.witness.check_end(name, seen, head[0])
    return head


def missing_tail(name: str, end: int, known: int) -> StateIntegrityError:
    return damaged(name, end + 1, f"the stream ends, but it once reached position {known}")
