"""Lets running effects end when a pause comes that could not wait for them.

A plain `run.approval` on an event loop pauses at once. A task group, or `asyncio.run`, then cancels
the other tasks, which would leave their effects in doubt. So that cancellation is put off.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from stateward.runs.branches import current_task

if TYPE_CHECKING:
    from asyncio import Task, TimerHandle

    from stateward.runs.calls import Call

WIND_DOWN = 60.0
"""An effect may be waiting for the very task that paused."""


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
        for task in self._tasks() - {current_task(), *self._spared}:
            with suppress(AttributeError):  # A task of another class may take no attributes.
                task.cancel = partial(self._put_off, task)  # type: ignore[method-assign]
                self._spared[task] = None

    def _tasks(self) -> set[Task[Any]]:
        return {effect.task for effect in self._effects.copy() if effect.task}

    def _put_off(self, task: Task[Any], msg: object = None) -> bool:
        if not self._spared[task]:
            self._spared[task] = task.get_loop().call_later(WIND_DOWN, self._stop_sparing, task)
        return True

    def _stop_sparing(self, task: Task[Any]) -> None:
        del task.cancel
        if owed := self._spared.pop(task):
            owed.cancel()
            task.cancel()
