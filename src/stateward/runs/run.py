"""`Run`: what code holds inside `with state.run(...)`."""

# Otherwise the inner functions' annotations would be evaluated at every step.
from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Self, TypeVar

from stateward._observe import telemetry
from stateward._util.clock import Duration, seconds
from stateward._util.redact import storable, summary
from stateward.errors import (
    InvalidInputError,
    RunFencedError,
    RunPausedError,
    StateUnavailableError,
    StatewardError,
)
from stateward.log.records import RunStatus
from stateward.memory.client import GovernedStateClient
from stateward.memory.scope import current
from stateward.runs import approvals, kinds
from stateward.runs.calls import in_thread
from stateward.runs.checkpoints import Checkpoints
from stateward.runs.effects import Effect, forget_decline
from stateward.runs.managed import ManagedObjects
from stateward.runs.signals import Terminated, flushing_on_signal
from stateward.runs.steps import Steps
from stateward.values import check_name, dumps, fingerprint, rebuild

if TYPE_CHECKING:
    from stateward.runs.manager import Opening, Runs

T = TypeVar("T")


class Run:
    """Steps may run in threads. With an `async def` function, await the step or the effect."""

    id: str
    resumed: bool
    """Whether an earlier attempt began this run."""
    memory: GovernedStateClient
    args: list[str]
    """What followed `--` on the command line of `stateward run`."""

    def __init__(self, runs: Runs, opening: Opening) -> None:
        self.memory = runs.memory
        self.args = list(opening.args)
        self._runs = runs
        self._opening = opening
        self._open: Steps | None = None
        self._exits = ExitStack()

    def step(
        self,
        name: str | Callable[..., Any],
        function: Callable[..., Any] | None = None,
        /,
        *args: Any,
        critical: bool = False,
        retries: int = 0,
        backoff: Duration = 0.5,
        timeout: Duration | None = None,
        returns: Any = None,
        **kwargs: Any,
    ) -> Any:
        """Returns `function(*args, **kwargs)`, or what that returned in an earlier attempt.

        With no function it is a decorator: `@run.step`, or `@run.step("name", retries=2)`.
        `returns` is the type to rebuild, by default the function's return annotation.
        """
        limit, wait = _limit(timeout), seconds(backoff, "backoff") if retries else 0

        def step(name: object, function: Any, args: Any, kwargs: Any) -> Any:
            steps = self._steps
            call = steps.prepare(_name(name), function, args, kwargs, limit, returns)
            return steps.drive(call, partial(steps.run, call, retries, wait, critical))

        if function is not None or args or kwargs:
            return step(name, function, args, kwargs)

        def decorate(name: str, function: Callable[..., Any]) -> Any:
            return wraps(function)(lambda *args, **kwargs: step(name, function, args, kwargs))

        return decorate(name.__name__, name) if callable(name) else partial(decorate, name)

    def effect(
        self,
        name: str,
        function: Callable[..., Any],
        /,
        *args: Any,
        probe: Callable[..., Any] | None = None,
        idempotent: bool = False,
        timeout: Duration | None = None,
        returns: Any = None,
        **kwargs: Any,
    ) -> Any:
        """Calls `function(*args, **kwargs, idempotency_key=...)`, and never blindly again.

        `probe` takes the same arguments, or just `idempotency_key`. It returns the effect's result
        if that was done, and None or False if it was not.
        """
        limit = _limit(timeout)
        call = self._steps.prepare(_name(name), function, args, kwargs, limit, returns)
        return self._steps.drive(call, Effect(self._steps, call, probe, idempotent, limit).run)

    def propose(self, name: str, kind: str, arguments: Any) -> kinds.Receipt:
        """An effect by kind. A trusted job performs it; a read-only one leaves it to `apply`."""
        return kinds.propose(self._steps, _name(name), kind, arguments, self._runs.kinds)

    def approval(self, name: str, action: Any = None, *, expires: Duration = "7d") -> str:
        """Pauses until someone approves exactly `action`, then returns who did.

        A no raises `ApprovalRejectedError`.
        """
        steps, raw, lifetime = self._steps, dumps(action), seconds(expires, "expires")
        with steps.frame().allocating(_name(name), fingerprint(action)) as step:
            return approvals.require(steps.attempt, steps.advice, step, raw, lifetime)

    def checkpoint(self, value: Any = None, *, critical: bool = False) -> None:
        self._steps.require_body("checkpoint")
        self._checkpoints.save(value, self._managed.collect(), critical)

    def restore(self, returns: Any = None) -> Any:
        """The newest checkpoint's value, or None. Steps are then counted on from there."""
        self._steps.require_body("restore")
        if not (restored := self._checkpoints.restore()):
            return None
        self._managed.restore(restored[1])
        return rebuild(restored[0], returns) if returns else restored[0]

    def manage(self, target: T, name: str = "") -> T:
        """Has `checkpoint` save the object's `Managed` fields, and `restore` set them."""
        self._steps.require_body("manage")
        self._managed.add(target, name or type(target).__name__)
        return target

    def pause(self, why: str, *, reason: str = "paused") -> RunPausedError:
        """For `raise run.pause("...")`, which keeps the work and says how to continue."""
        return self._steps.advice.pause(reason, why)

    def attach(self, data: bytes) -> str:
        """Stores bytes beside the run, and returns a reference for a step to return."""
        return self._steps.attempt.attach(data, self._steps.frame().step)

    def fetch(self, ref: str) -> bytes:
        return self._steps.attempt.fetch(ref)

    def __enter__(self) -> Self:
        self._begin()
        self._watch()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: Any) -> None:
        self._exits.__exit__(type(error) if error else None, error, traceback)
        self._end(error)

    async def __aenter__(self) -> Self:
        await in_thread(self._begin)
        self._watch()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: Any) -> None:
        self._exits.__exit__(type(error) if error else None, error, traceback)
        await in_thread(lambda: self._end(error))

    @property
    def _steps(self) -> Steps:
        if not self._open:
            raise InvalidInputError("The run is not open. Use it inside `with state.run(...)`.")
        return self._open

    def _begin(self) -> None:
        if self._open:
            raise InvalidInputError(f"The run {self.id!r} is open already.")
        steps = self._open = self._runs.begin(self._opening)
        self.id, self.resumed = steps.attempt.name, steps.attempt.found is not None
        self._checkpoints = Checkpoints(steps)
        self._managed = ManagedObjects(self.memory, steps)

    def _watch(self) -> None:
        self._exits.enter_context(telemetry.span("run", run=self.id))
        self._exits.callback(current.reset, current.set(self._steps.body))
        self._exits.enter_context(flushing_on_signal(self._steps.attempt.flush_quietly))

    def _end(self, error: BaseException | None) -> None:
        steps, self._open = self._steps, None
        attempt, steps.body.over = steps.attempt, True
        if not (attempt.epoch or attempt.postponed) or isinstance(error, RunFencedError):
            return
        if isinstance(error, SystemExit) and not error.code:
            error = None
        if error is None and not self._opening.finish:
            return attempt.flush()
        doubt = None
        # A proposed effect is for `apply` to settle, and it keeps the run open until it has.
        proposed = attempt.fold.proposals if attempt.log.journal else {}
        if error is None and (unsettled := [s for s in attempt.fold.intents if s not in proposed]):
            why = "The run came to its end without a result for it."
            error = doubt = steps.advice.in_doubt(unsettled[0], why)
        status, reason, message, remedy = _outcome(steps, error)
        try:
            forget_decline(steps, error)
            attempt.close(status, reason, message, remedy)
        except StatewardError as failure:
            if error is None:
                raise
            telemetry.logger("runs").warning("The run's end was not recorded: %s", failure)
        if status == "paused" and reason not in _ROUTINE:
            attempt.log.notifier.alert("paused", f"{message}\n{remedy}")
        if status == "finished":
            self._runs.finished(attempt)
        if doubt:
            raise doubt


_ROUTINE = ("interrupted", "deadline", "proposed", "waiting")


def _outcome(steps: Steps, error: BaseException | None) -> tuple[RunStatus, str, str, str]:
    if error is None:
        return "finished", "", "", ""
    if isinstance(error, RunPausedError):
        remedy = storable(error.remedy or steps.advice.resume())
        return "paused", storable(error.reason), storable(error.message), remedy
    if isinstance(error, StateUnavailableError):
        return "paused", "unavailable", summary(error), steps.advice.resume()
    if isinstance(error, Terminated) or not isinstance(error, Exception | SystemExit):
        return "paused", "interrupted", "The run was interrupted.", steps.advice.resume()
    return "failed", "error", summary(error), steps.advice.resume()


def _name(name: object) -> str:
    return check_name(name, "step name")


def _limit(timeout: Duration | None) -> float | None:
    return None if timeout is None else seconds(timeout, "timeout")
