"""The queue in which writers wait when the branch is busy.

A writer that has just pushed can push again at once, while any other must fetch first. Left to
race, the first would always win. So one that keeps losing pushes a *ticket*, a ref beside the
branch, and whoever sees a ticket takes a later one. Every push and fetch reports the tickets, so
a writer that is alone pays nothing. The queue only orders the writers: the lease keeps them safe.

A ticket's name is its number, a random part, and the seconds that its holder needs for a turn.
One that has been first for longer is passed over, since its holder may have been killed.
"""

import math
import os
import random
import time

from stateward.errors import StateServiceUnavailableError
from stateward.stores.git.commits import Commit
from stateward.stores.git.mirror import Mirror

_RACE_SECONDS = 120.0
_LONGEST_TURN = 60


class Turns:
    """A ticket is kept until a push lands, so a conflict on a stream does not cost the turn."""

    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self._ticket = ""
        self._passed: set[str] = set()
        self._losses = 0
        self._call = 0.0
        """How long a push takes: milliseconds on a disk, and seconds afar."""
        self._deadline = math.inf

    def begin(self) -> None:
        self._deadline = time.monotonic() + _RACE_SECONDS

    def wait(self) -> bool:
        """Returns when this writer may push. True if the mirror has moved meanwhile."""
        mirror = self._mirror
        # One loss only shows that the tip was out of date.
        contested = self._losses > 1 and self._ticket not in mirror.queue
        if not (contested or self._ahead()):
            return False
        first, since = "", 0.0
        while True:
            self._check_deadline()
            if self._ticket not in mirror.queue and not self._join():
                # The host takes no refs but branches and tags, so only chance can give a turn.
                time.sleep(random.uniform(0, min(5, self._call * 2 ** min(self._losses, 4))))
                mirror.fetch()
                return True
            mirror.fetch()
            now = time.monotonic()
            if (ahead := self._ahead()) and ahead[0] != first:
                first, since = ahead[0], now
            self._passed.update(t for t in ahead if now - since > _seconds(t))
            if not (ahead := self._ahead()):
                return True
            time.sleep(min(1, max((len(ahead) - 1) * self._call, (now - since) / 8)))

    def push(self, commit: Commit) -> bool:
        """Tries once, and gives up this writer's ticket. After a loss, the mirror is up to date."""
        mirror, started = self._mirror, time.monotonic()
        self._passed.intersection_update(mirror.queue)
        landed = mirror.push(commit, leaving={self._ticket, *self._passed} - {""})
        self._call = time.monotonic() - started
        if landed:
            self._passed.add(self._ticket)
            self._ticket, self._losses = "", 0
            return True
        self._losses += 1
        self._check_deadline()
        if self._ticket in mirror.queue:
            time.sleep(self._call)  # It could not be deleted, and nothing else would slow this.
        mirror.fetch()
        return False

    def _ahead(self) -> list[str]:
        queue = [ticket for ticket in self._mirror.queue if ticket not in self._passed]
        return [ticket for ticket in queue if not self._ticket or ticket < self._ticket]

    def _join(self) -> bool:
        """A writer that lost its turn, or was passed over, comes back at its old place."""
        if not self._ticket:
            number = int(self._mirror.queue[-1][:9]) + 1 if self._mirror.queue else 1
            seconds = math.ceil(2 + 6 * max(self._call, self._mirror.fetch_seconds))
            self._ticket = f"{number % 10**9:09}-{os.urandom(4).hex()}-{seconds}"
        self._call = self._call or self._mirror.fetch_seconds
        return self._mirror.enqueue(self._ticket)

    def _check_deadline(self) -> None:
        if time.monotonic() > self._deadline:
            raise StateServiceUnavailableError(
                f"{self._mirror.remote} stayed busy for {_RACE_SECONDS:.0f} s: too many writers "
                "are waiting, or the branch is locked on the server. Try again, or use a store "
                "for more writers, such as Postgres."
            )


def _seconds(ticket: str) -> int:
    return min(int(ticket.rpartition("-")[2]), _LONGEST_TURN)
