"""Keeps a program's time limits from running out while a replay makes its calls wait.

A replay gives most outcomes at once, but must sit out the program's own sleeps and time-outs. So a
limit in another task begins early, and could run out while its call waits for its turn. By then a
`gather` or a task group is cancelled for good, so it is the event loop's timer that is held back.

A timer *covers* the calls that begin after it was set: those of its task, and of the tasks that
this one starts. To know them, a loop that replays has its methods for both wrapped.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from traceback import walk_stack
from typing import TYPE_CHECKING, Any
from weakref import ref

from stateward.runs.branches import current_task, place

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, TimerHandle

# Weak, since a timer holds the context that it was set in, and so would hold all earlier timers.
_covering: ContextVar[list[ref["Timer"]]] = ContextVar("stateward_timers")

_LEAST_LEFT = 0.05

LIMITS = ("Timeout", "CancelScope")
"""The classes of asyncio's and AnyIO's time limits."""


class Timer:
    """One of the loop's timers, which goes off late if it is held."""

    def __init__(self, loop: "_Loop", when: float, ring: Callable[[], object], **how: Any) -> None:
        self._loop, self._ring = loop, ring
        self._when = self._set_for = when
        self._holds: dict[Callable[[], float], None] = {}
        self._has_rung = False
        self.recorded: dict[float, float] = {}
        """By the beginning of an earlier attempt, when it was due in that one."""
        self.cancels = 0
        """How many of the calls that it covers are waiting to be cancelled again."""
        self.is_limit = False
        """It cancels what it covers, so it is seldom what a replay waits for."""
        self.handle: TimerHandle = loop.call_at(when, self._check, **how)

    def is_pending(self) -> bool:
        return not (self._has_rung or self.handle.cancelled())

    def left(self) -> float:
        """At least. It looks at only the newest hold, since each of a crowd of calls asks."""
        newest = next(reversed(self._holds), lambda: self._when)
        return max(self._when, newest()) - self._loop.time()

    def leave(self, seconds: float) -> None:
        """It does not go off within that time."""
        self._when = max(self._when, self._loop.time() + max(seconds, _LEAST_LEFT))

    @contextmanager
    def held(self, seconds: float, ago: Callable[[], float]) -> Iterator[None]:
        """It has that long left, counted from `ago()` seconds before now."""

        def due() -> float:
            return self._loop.time() - ago() + max(seconds, _LEAST_LEFT)

        self._holds[due] = None
        try:
            yield
        finally:
            self._when = max(self._when, due())
            del self._holds[due]

    def let_go(self) -> bool:
        """Has it go off now, if only holds have kept it from that."""
        if is_overdue := self.is_limit and self.is_pending() and self._when < self._loop.time():
            self._has_rung = True
            self._ring()
        return is_overdue

    def _check(self) -> None:
        if not self.is_pending():
            return
        when = max([self._when, *(due() for due in list(self._holds))])
        if when > max(self._set_for, self._loop.time() + 0.001):
            self._loop.call_at(when, self._check)
        else:
            self._has_rung = True
            self._ring()


class _Loop:
    def __init__(self, loop: "AbstractEventLoop") -> None:
        self.time, self.call_at, self._call_soon = loop.time, loop.call_at, loop.call_soon
        self._create_task, self._call_later = loop.create_task, loop.call_later
        self._unstarted: dict[object, list[list[ref[Timer]]]] = {}
        """By their maker, the timers of tasks yet to start, as in `wait_for(gather())`."""
        vars(loop).update(call_at=self._set_timer, create_task=self._make_task)
        vars(loop).update(call_later=self._set_delay)

    def _set_delay(self, delay: float, callback: Any, *args: Any, **how: Any) -> "TimerHandle":
        """In asyncio, `call_later` calls `call_at`. In uvloop it is the other way round."""
        if not _is_followed(callback):
            return self._call_later(delay, callback, *args, **how)
        return self._set_timer(self.time() + delay, callback, *args, **how)

    def _set_timer(self, when: float, callback: Any, *args: Any, **how: Any) -> "TimerHandle":
        if not _is_followed(callback):
            return self.call_at(when, callback, *args, **how)
        timer = Timer(self, when, lambda: callback(*args), **how)
        timer.is_limit = _is_limit(callback)
        _covering.set([*map(ref, covering()), ref(timer)])
        for timers in self._unstarted.get(current_task(), ()):
            timers.append(ref(timer))
        return timer.handle

    def _make_task(self, *args: Any, **how: Any) -> Any:
        if not (place.get() and (maker := current_task())):
            return self._create_task(*args, **how)
        if maker not in self._unstarted:
            self._call_soon(self._unstarted.pop, maker)
        self._unstarted.setdefault(maker, []).append(timers := [*map(ref, covering())])
        token = _covering.set(timers)
        try:
            return self._create_task(*args, **how)
        finally:
            _covering.reset(token)


def _is_followed(callback: object) -> bool:
    is_ours = isinstance(getattr(callback, "__self__", None), Timer)
    return bool(place.get() and current_task()) and not is_ours


def _is_limit(callback: object) -> bool:
    """Before Python 3.12, `wait_for` sets the same timer as `wait`, through `call_later`."""
    if type(getattr(callback, "__self__", None)).__name__ in LIMITS:
        return True
    callers = islice(walk_stack(sys._getframe()), 4)
    return any(frame.f_code.co_name == "wait_for" for frame, _ in callers)


def follow_timers(loop: "AbstractEventLoop") -> None:
    if not isinstance(getattr(loop.call_at, "__self__", None), _Loop):
        _Loop(loop)


def covering() -> list[Timer]:
    return [timer for weak in _covering.get(()) if (timer := weak()) and timer.is_pending()]
