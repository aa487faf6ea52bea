"""Whether the process that began an effect can still be performing it."""

import os
from contextlib import suppress
from functools import cache
from hashlib import sha256

from stateward.log.records import Actor, Intent, Record


@cache
def machine() -> str:
    """The same for two processes only if a process id means the same to both."""
    import platform

    parts = [platform.node()]
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id", encoding="ascii") as boot:
        parts += [boot.read(), os.readlink("/proc/self/ns/pid")]
    return sha256(repr(parts).encode()).hexdigest()[:16]


def is_dead(record: Record[Intent], observer: Actor) -> bool:
    """True only when that is certain."""
    intent, holder = record.payload, record.header.actor
    if intent.stopped:
        return True
    if intent.machine == machine() and os.name == "posix":
        return not _running(intent.process)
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
    with suppress(OSError), open(f"/proc/{process}/stat", "rb") as status:
        return not status.read().rpartition(b") ")[2].startswith(b"Z")
    return True
