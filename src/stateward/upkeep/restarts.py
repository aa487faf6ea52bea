"""Continues a due run in Actions, by dispatching the workflow that it recorded.

The store does not know of a read-only job until that job's proposals are applied. So nothing is
dispatched while any run of the workflow has yet to end: it may be working on this one.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from stateward._util.clock import iso
from stateward._util.redact import storable
from stateward.errors import (
    InvalidInputError,
    StateAccessDeniedError,
    StateConflictError,
    StateNotFoundError,
    StateUnavailableError,
    StatewardError,
)
from stateward.github import runtime
from stateward.github.attempts import Workflows
from stateward.log.acting import only_if
from stateward.log.entries import Table
from stateward.log.log import MAIN
from stateward.log.records import Origin, Restart
from stateward.memory.index import RunRow
from stateward.proposals.kinds.conditions import OUTDATED
from stateward.runs.attempt import Attempt
from stateward.runs.ids import TRANSACTIONS
from stateward.runs.manager import Runs
from stateward.runs.results import secrets_of
from stateward.runs.standing import Standing
from stateward.upkeep import due
from stateward.values import loads

HELD = "held"
"""The reason for a pause that Actions would have ended, but cannot or should not."""

_TRIGGER = "on: {workflow_dispatch: {inputs: {run-id: {required: false}}}}"
_NOTHING_CONTINUES = "No workflow of this repository is recorded for it."
_LOOK_SECONDS, _BUSY_SECONDS = 5, 30
_MOST_A_DAY, _MOST_FOR_AN_ISSUE = 100, 5


class Restarts:
    def __init__(self, runs: Runs, workflows: Workflows, tell: Callable[[str], None]) -> None:
        self._runs, self._workflows, self._tell = runs, workflows, tell
        self._clock = runs.gate.log.clock
        self._sent: set[tuple[str, str, bytes]] = set()
        self.busy: set[str] = set()
        """The workflows that were just started, which GitHub may not list yet."""
        self.started: list[str] = []
        repository = workflows.client.repository.lower()
        self._owed = Table(runs.gate.log, "upkeep", f"outdated {repository}", "outdated issue")

    def origin(self, attempt: Attempt) -> Origin | None:
        """A store may serve several repositories, and a token starts workflows in only one."""
        origin = attempt.fold.origin.payload if attempt.fold.origin else None
        own = self._workflows.client.repository.lower()
        return origin if origin and origin.repository.lower() == own else None

    def is_busy(self, origin: Origin) -> bool:
        with suppress(StateNotFoundError):  # Dispatching it will say so.
            return origin.workflow in self.busy or self._workflows.is_busy(origin.workflow)
        return False

    def start_due(self, *, series: str = "", patience: float = 0) -> None:
        """Waits up to `patience` for a run that is nearly due, or whose workflow is ending."""
        began = self._clock.now()
        found = due.open_runs(self._runs, series=series)
        soon = [r for r in found if r.due or 0 < r.due_at <= began + patience]
        for run in sorted(soon, key=lambda run: run.due_at):
            if run.row.name.startswith(TRANSACTIONS):
                continue
            if not (origin := self.origin(self._runs.read(run.row.name))):
                self._tell(f"The run {run.row.name!r} is left alone. {_NOTHING_CONTINUES}")
            elif self._is_free(origin, began + min(patience, _BUSY_SECONDS)):
                self._clock.sleep(max(run.due_at - self._clock.now(), 0))
                self._consider(self._runs.standing(self._runs.row(run.row.name)), origin)
            else:
                self._tell(f"The run {run.row.name!r} waits for {origin.workflow} to end.")

    def _is_free(self, origin: Origin, until: float) -> bool:
        if origin.workflow in self.busy:
            return False
        if any(sent[0] == origin.workflow for sent in self._sent):
            return True  # It was free a moment ago, and runs only what was started here.
        while self.is_busy(origin):
            if self._clock.now() >= until:
                return False
            self._clock.sleep(_LOOK_SECONDS)
        return True

    def _consider(self, run: Standing, origin: Origin) -> None:
        attempt = self._runs.read(run.row.name)
        was_stopped = run.status == "running" or run.reason == "interrupted"
        if run.due and was_stopped and run.row.actor.run and not attempt.fold.retry:
            ending = self._workflows.ending(run.row.actor.run)
            if ending == "success":  # Its job meant to leave it open, as shell steps may.
                return None
            if ending == "cancelled":
                return hold(self._runs, run.row, "Its workflow run was cancelled on purpose.")
        if not run.due or not self._spend(origin, "", _MOST_A_DAY):
            return None
        if refusal := self.start(run.row.name, origin):
            hold(self._runs, run.row, refusal)
            runtime.warn(f"The run {run.row.name!r} stays paused. {refusal}")
        return None

    def _spend(self, origin: Origin, about: str, most: int) -> bool:
        """A read-only job can leave any number of runs, each of which would leave more."""
        table = Table(self._runs.gate.log, "upkeep", "dispatches", "dispatches in a day")
        key, today = f"{origin.repository}/{origin.workflow}{about}", iso(self._clock.now())[:10]
        counts = {key: used for key, (day, used) in table.read().items() if day == today}
        if (used := counts.get(key, 0)) >= most:
            why = f" for {about}." if about else ". The rest must wait."
            runtime.warn(f"{origin.workflow} was dispatched {used} times today{why}")
            return False
        table.remove(lambda other: other not in counts, "past")
        table.put(key, [today, used + 1])
        return True

    def start(self, name: str, origin: Origin) -> str:
        """Does nothing unless the run is due. If GitHub refuses, returns why."""
        if not due.claim(self._runs, name, self._workflows.client.login or ""):
            return ""
        request = (origin.workflow, origin.ref, bytes(origin.inputs))
        try:
            if request not in self._sent:  # One dispatch serves all the jobs of a matrix.
                inputs = loads(origin.inputs, secrets_of(self._runs.gate.log))
                self._workflows.dispatch(origin.workflow, origin.ref, inputs)
        except StateAccessDeniedError as error:
            problem = f"{error} Add `actions: write` under this job's `permissions:`."
        except (InvalidInputError, StateNotFoundError) as error:
            problem = f"{error} On {origin.ref}, it needs the trigger `{_TRIGGER}`."
        else:
            self._sent.add(request)
            self.started.append(name)
            self._tell(f"Dispatched {origin.workflow}, to continue the run {name!r}.")
            return ""
        return f"{origin.workflow} cannot be dispatched. {problem}"

    def start_anew(self, name: str, number: int) -> None:
        """Starts the run's workflow for an issue that changed before the run's answer was posted.

        That is done only a few times in a day, since the workflow itself may be what edits it.
        """
        origin = self.origin(self._runs.read(name))
        what = f"#{number} changed before the run {name!r} could answer it"
        is_owed = name in self._owed.read()
        if not (origin and (is_owed or self._spend(origin, f"#{number}", _MOST_FOR_AN_ISSUE))):
            return runtime.warn(f"{what}. If it gets no answer, start its workflow by hand.")
        if not is_owed:
            self._owed.put(name, number)
        try:
            self._workflows.dispatch(origin.workflow, origin.ref, {"number": str(number)})
        except StateUnavailableError as error:
            return runtime.warn(f"{what}. Upkeep will try {origin.workflow} again. {error}")
        except StatewardError as error:
            runtime.warn(f"{what}, and {origin.workflow} cannot be dispatched. {error}")
        else:
            self.busy.add(origin.workflow)
            self._tell(f"Dispatched {origin.workflow}, since {what}.")
        return self._owed.remove(lambda key: key == name, "dispatched")

    def start_owed(self) -> None:
        """What `start_anew` began and could not finish, as when GitHub was down."""
        for name, number in self._owed.read().items():
            self.start_anew(name, number)


def outdated(runs: Runs, row: RunRow) -> int:
    """The issue that needs `start_anew`, if the run has finished and left one."""
    if not (row.state.status == "finished" and row.state.skipped):
        return 0
    results = (record.payload for record in runs.read(row.name).fold.results.values())
    said = (loads(r.value) for r in results if r.undone == "skipped" and not r.erased)
    return next((int(each[OUTDATED]) for each in said if OUTDATED in each), 0)


def continue_soon(runs: Runs, name: str, why: str) -> None:
    """Makes the run due until its next attempt, so that a continuation that is lost is retried."""
    attempt = runs.read(name)
    attempt.stream.append(lambda: [attempt.make(Restart(why, by=str(runs.gate.log.actor)))])


def hold(runs: Runs, row: RunRow, why: str) -> None:
    """Pauses the run for a person, unless an attempt has taken it since it was as in `row`."""
    attempt = runs.read(row.name)
    with suppress(StateConflictError):
        with only_if(MAIN, partial(_require_same, attempt, row)):
            attempt.lease.take(upkeep=True)
        advice = runs.advice(attempt)
        remedy = f"To have its workflow started:\n  {advice.command('resolve', '--retry')}"
        message = storable(f"The run {row.name!r} is paused. {why}")
        attempt.lease.close("paused", HELD, message, remedy)


def _require_same(attempt: Attempt, row: RunRow) -> None:
    if not (now := attempt.row()) or now.state.epoch != row.state.epoch:
        raise StateConflictError(f"The run {row.name!r} has been taken since.")
