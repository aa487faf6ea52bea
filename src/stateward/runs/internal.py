"""A run as Stateward's own packages hold it: all that a user's code has, and these few more."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from stateward.log.records import Pin
from stateward.runs.advice import Advice
from stateward.runs.attempt import Attempt
from stateward.runs.branches import follow_branches
from stateward.runs.calls import Call
from stateward.runs.manager import Runs
from stateward.runs.rules import Level, Replay
from stateward.runs.run import Run
from stateward.runs.steps import Steps
from stateward.runs.tries import Try


class InternalRun(Run):
    @classmethod
    def of(cls, run: Run) -> Self:
        """A run that a user's code has opened. The two share all their state."""
        view = cls.__new__(cls)
        view.__dict__ = run.__dict__
        return view

    @property
    def runs(self) -> Runs:
        return self._runs

    @property
    def steps(self) -> Steps:
        return self._steps

    @property
    def level(self) -> Level:
        """The calls beside those that the caller makes."""
        return self._steps.frame().level()

    @property
    def prefix(self) -> str:
        """How the paths of the caller's calls begin."""
        return self._steps.place()[1]

    def before_end(self, callback: Callable[[], None]) -> None:
        self._exits.callback(callback)

    @property
    def attempt(self) -> Attempt:
        """Its record, its lease and its writer."""
        return self._steps.attempt

    @property
    def advice(self) -> Advice:
        return self._steps.advice

    @property
    def replay(self) -> Replay:
        """How far this attempt has come through the record."""
        return self._steps.replay

    @property
    def current_step(self) -> str:
        """The id of the step that the caller is in."""
        return self._steps.frame().step

    @property
    def given(self) -> Mapping[Pin, str]:
        """The facts that the run relies on."""
        return self._steps.reliance.given

    def rely_on(self, pin: Pin) -> None:
        """Notes that the current step was given a fact."""
        self._steps.frame().rely([pin], "")

    # For a host, which learns on another thread that its code has ended.

    def begin_hosted(
        self, before_work: Callable[[Call], Awaitable[None]], tries: Callable[[], Sequence[Try]]
    ) -> None:
        self._begin()
        self._steps.before_work, self._steps.find_tries = before_work, tries
        follow_branches()

    def end_hosted(self, error: BaseException | None) -> None:
        self._end(error)

    # For a server, whose calls come on many threads and are never replayed.

    def begin(self) -> None:
        self._begin()
        self._steps.reliance.own.only_saw = True

    def add_checkpoint(self, value: Any, relied: Iterable[Pin]) -> None:
        """It comes after all that the run has, and is durable when this returns."""
        for pin in relied:
            self._steps.reliance.given.setdefault(pin, "")
        self._checkpoints.skip_to_newest()
        self.checkpoint(value, critical=True)

    def end(self, *, finish: bool) -> None:
        self._opening.finish = finish
        self._end(None)
