"""How late it is, as far as the log bears out this machine's clock.

What `gc` drops is gone for good, and dropping it late does no harm: readers withhold an expired
fact anyway. So a moment counts as past only when the clock and the times in `main` both say so.
Everything here takes values and returns values.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

_DAY = 86_400
_TOLERANCE = 3600
"""Clocks this close agree. One that is set to the wrong time zone is further out."""
_LONGEST_SILENCE = 180 * _DAY
"""A write that follows a longer one is more likely to have the wrong year."""
_SETTLING = 30 * _DAY
"""A time that has stood this long is believed, or a store that nobody writes would never shrink."""


class Stamp(NamedTuple):
    """Of one commit."""

    time: float
    is_ours: bool
    """This machine wrote it."""
    is_work: bool
    """`gc` did not write it. Otherwise a second `gc` would take the first one's word."""


class Timeline:
    def __init__(self, stamps: Sequence[Stamp], now: float) -> None:
        """`stamps[0]` is at position 1."""
        self._stamps, self._now = stamps, now
        self._latest = list(accumulate((s.time * (s.time <= now) for s in stamps), max))
        self._alone_after = max((at for at, s in enumerate(stamps, 1) if not s.is_ours), default=0)
        self._by_all = self._reached(lambda stamp: True)
        self._by_others = self._reached(lambda stamp: not stamp.is_ours)

    def has_passed(self, moment: float, position: int) -> bool:
        """For a moment that the commit at `position` set, by its writer's clock.

        This machine's own writes vouch only for what it has written since any other last wrote.
        """
        if not 0 < position <= len(self._stamps):
            return False
        behind = max(0, self._latest[position - 1] - self._stamps[position - 1].time)
        reached = self._by_all if position > self._alone_after else self._by_others
        return moment + behind * (behind > _TOLERANCE) <= reached

    def _reached(self, counts: Callable[[Stamp], bool]) -> float:
        """The time of the last commit that can be believed, or now if that agrees with it."""
        reached = peak = -math.inf
        for stamp in self._stamps:
            follows = math.isinf(peak) or stamp.time - peak <= _LONGEST_SILENCE
            if stamp.time <= self._now - _SETTLING or (stamp.is_work and follows and counts(stamp)):
                reached, peak = stamp.time, max(peak, stamp.time)
        return self._now if self._now - reached <= _TOLERANCE else reached
