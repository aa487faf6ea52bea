"""Lets running effects end when another task pauses the run.

A task group, or `asyncio.run`, then cancels the other tasks, which would leave their effects in
doubt. So that cancellation is put off.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from stateward.runs.branches import current_task, running_loop
from stateward.runs.timers import LIMITS

if TYPE_CHECKING:
    from asyncio import Task, TimerHandle

    from stateward.runs.calls import Call

_WIND_DOWN = 60.0
"""An effect may be waiting for the very task that paused."""
_LIMITS = tuple(f"{name}." for name in LIMITS)
"""A time limit of asyncio's or AnyIO's still cancels, since the effect may count on its own."""


class Sparing:
    def __init__(self) -> None:
        self._effects: set[Call] = set()
        self._spared: dict[Task[Any], TimerHandle | None] = {}
        """Each with the cancellation that it is owed."""

    @contextmanager
    def acting(self, effect: Call) -> Iterator[None]:
        self._effects.add(effect)
        try:
            yield
        finally:
            self._effects.remove(effect)
            if effect.task in self._spared and effect.task not in self._tasks():
                self._stop_sparing(effect.task)

    def spare_others(self) -> None:
        loop, others = running_loop(), self._tasks() - {current_task(), *self._spared}
        for task in (it for it in others if it.get_loop() is loop):
            with suppress(AttributeError):  # A task of another class may take no attributes.
                task.cancel = partial(self._put_off, task)  # type: ignore[method-assign]
                self._spared[task] = None

    async def let_end(self) -> None:
        """For the end of a run that pauses, since `gather` hands on a task's pause at once."""
        import asyncio

        now = asyncio.get_running_loop().time
        until = now() + _WIND_DOWN
        while self._effects and now() < until:
            await asyncio.sleep(0.05)

    def _tasks(self) -> set[Task[Any]]:
        return {effect.task for effect in self._effects.copy() if effect.task}

    def _put_off(self, task: Task[Any], msg: Any = None) -> bool:
        if sys._getframe(1).f_code.co_qualname.startswith(_LIMITS):
            return type(task).cancel(task, msg)
        if not self._spared[task]:
            self._spared[task] = task.get_loop().call_later(_WIND_DOWN, self._stop_sparing, task)
        return True

    def _stop_sparing(self, task: Task[Any]) -> None:
        del task.cancel
        if owed := self._spared.pop(task):
            owed.cancel()
            task.cancel()
