"""Whether the process that began an effect can still be performing it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from hashlib import sha256

from stateward.log.records import Actor, Intent, Record

_performing: set[tuple[str, float]] = set()


@cache
def machine() -> str:
    """The same for two processes only if a process id means the same to both."""
    import platform

    parts = [platform.node()]
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id", encoding="ascii") as boot:
        parts += [boot.read(), os.readlink("/proc/self/ns/pid")]
    return sha256(repr(parts).encode()).hexdigest()[:16]


def this_process() -> tuple[int, int]:
    """Its id, and when it started, since ids are used again."""
    return os.getpid(), _started(os.getpid())


@contextmanager
def performing(intent: Intent) -> Iterator[None]:
    _performing.add(mark := (intent.key, intent.deadline))
    try:
        yield
    finally:
        _performing.discard(mark)


def is_at_work(intent: Intent) -> bool:
    """True only when that is certain."""
    if intent.stopped or not intent.born or intent.machine != machine():
        return False
    if intent.process == os.getpid():
        return (intent.key, intent.deadline) in _performing
    return _running(intent.process) and _started(intent.process) == intent.born


def is_dead(record: Record[Intent], observer: Actor) -> bool:
    """True only when that is certain."""
    intent, holder = record.payload, record.header.actor
    if intent.stopped:
        return True
    if intent.machine == machine() and os.name == "posix":
        reused = intent.born and _started(intent.process) not in (0, intent.born)
        return bool(reused) or not _running(intent.process)
    # GitHub starts a re-run only when the attempt before it is over.
    same_run = holder.run and (holder.repository, holder.run) == (observer.repository, observer.run)
    numbered = holder.attempt.isdecimal() and observer.attempt.isdecimal()
    return bool(same_run and numbered and int(holder.attempt) < int(observer.attempt))


def _running(process: int) -> bool:
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        return True
    return _status(process)[:1] != [b"Z"]


def _started(process: int) -> int:
    return int(status[19]) if (status := _status(process)) else 0


def _status(process: int) -> list[bytes]:
    with suppress(OSError), open(f"/proc/{process}/stat", "rb") as status:
        return status.read().rpartition(b") ")[2].split()
    return []
