"""Hands out step ids, so that a replay gives each call the id that it had.

An id is a name and an occurrence. A failure is not recorded, so a replay may succeed at the first
try. A call that failed and is made again therefore keeps its id, and any other call gets the next.
"""

import inspect
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from types import MethodType

from stateward.errors import ApprovalRejectedError
from stateward.log.records import FailedCall
from stateward.values import fingerprint


class Numbering:
    """For the calls in one step, whose id is `within`, or in the run's body."""

    def __init__(self, within: str = "") -> None:
        self.counters: dict[str, int] = {}
        self.touched: set[str] = set()
        """The names whose counters have changed since the last checkpoint."""
        self.running: set[str] = set()
        self.prefix = within and f"{within}/"
        self._failed: dict[str, dict[str, list[str]]] = {}
        self._held: dict[int, tuple[object, str]] = {}
        self._lock = threading.Lock()

    def allocate(self, name: str, digest: str, function: object = None) -> str:
        with self._lock:
            tries = self._failed.get(name)
            if tries and (call := digest or self._digest(function)) in tries:
                step = tries[call].pop(0)
                if not tries[call]:
                    del tries[call]
            else:
                count = self.counters[name] = self.counters.get(name, 0) + 1
                self.touched.add(name)
                step = f"{self.prefix}{name}#{count}"
        return step

    @contextmanager
    def using(self, step: str, name: str, digest: str, function: object = None) -> Iterator[str]:
        self.running.add(step)
        try:
            yield step
        except BaseException as error:
            # An approval's no is recorded, so a replay does see that.
            if function is not None or not isinstance(error, ApprovalRejectedError):
                self._fail(name, digest or self._digest(function, failed=True), step)
            raise
        finally:
            self.running.discard(step)

    def _digest(self, function: object, *, failed: bool = False) -> str:
        """What tells a loop's next item from another try, where the call has no arguments.

        An object that a failed call held stays the same, however the retry loop changes it.
        """
        digests = []
        with suppress(Exception):  # It must not mask the call's own error.
            for value in _held_by(function):
                known = self._held.get(id(value)) or (value, fingerprint(value))
                if failed:
                    self._held[id(value)] = known
                digests.append(known[1])
        return fingerprint(digests) if digests else ""

    def _fail(self, name: str, call: str, step: str) -> None:
        with self._lock:
            self._failed.setdefault(name, {}).setdefault(call, []).append(step)

    def failures(self) -> set[FailedCall]:
        with self._lock:
            return {
                (name, call, step)
                for name, tries in self._failed.items()
                for call, steps in tries.items()
                for step in steps
            }

    def count_from(self, counters: Mapping[str, int], failures: Iterable[FailedCall]) -> None:
        self.counters, self.touched, self._failed = dict(counters), set(), {}
        for failure in sorted(failures, key=lambda failure: outermost(failure[2])):
            self._fail(*failure)

    def has_reached(self, step: str) -> bool:
        name, occurrence = outermost(step.removeprefix(self.prefix))
        return occurrence <= self.counters.get(name, 0)


def outermost(step: str) -> tuple[str, int]:
    """The name and occurrence of the step in the run's body that this one is, or is inside."""
    match = re.match(r"(.*?)#(\d{1,18})(?:/|\Z)", step, re.DOTALL)
    return (match[1], int(match[2])) if match else (step, 1)


def _held_by(function: object) -> list[object]:
    if isinstance(function, partial):
        return [*function.args, *function.keywords.values()]
    if isinstance(function, MethodType):
        return [function.__self__]
    if inspect.isfunction(function) and function.__name__ == "<lambda>":
        found = inspect.getclosurevars(function)
        named = {**found.globals, **found.nonlocals, **(function.__kwdefaults__ or {})}
        return [*(function.__defaults__ or ()), *(named[name] for name in sorted(named))]
    return []
