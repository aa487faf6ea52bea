"""`Run`: what code holds inside `with state.run(...)`."""

# Otherwise the inner functions' annotations would be evaluated at every step.
from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar

from msgspec.structs import replace

from stateward._observe import telemetry
from stateward._util.clock import Duration, seconds
from stateward._util.redact import storable
from stateward.errors import InvalidInputError, RunPausedError
from stateward.log.records import Output, Patch
from stateward.log.screening import refuse_secrets_in_bytes
from stateward.memory.client import GovernedStateClient
from stateward.memory.scope import current
from stateward.runs import approvals, ending, kinds, loops, options, waits
from stateward.runs.branches import current_branch, follow_branches, place
from stateward.runs.calls import in_thread
from stateward.runs.checkpoints import Checkpoints
from stateward.runs.fan_out import FanOut
from stateward.runs.managed import ManagedObjects
from stateward.runs.options import UNSET, EffectOptions, StepOptions
from stateward.runs.results import encode_result
from stateward.runs.signals import flushing_on_signal
from stateward.runs.steps import Steps
from stateward.values import NULL, check_name

if TYPE_CHECKING:
    from uuid import UUID

    from stateward.runs.manager import Opening, Runs
    from stateward.runs.signatures import (
        EffectDecorator,
        EffectMethod,
        MapMethod,
        StepDecorator,
        StepMethod,
    )

T = TypeVar("T")


class Host(Protocol):
    """Code that a framework resumes by itself, such as a graph's node. It has a run of its own.

    The run round it cannot serve: the framework skips finished code, and repeats other code.
    """

    def run(self) -> Run: ...


find_hosts: list[Callable[[], Host | None]] = []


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
        self._own_pause: RunPausedError | None = None
        self._host = _host()

    if TYPE_CHECKING:
        step: StepMethod
        effect: EffectMethod
        map: MapMethod
    else:

        def step(
            self,
            name,
            function=None,
            /,
            *args,
            critical=False,
            retries=0,
            backoff=None,
            timeout=UNSET,
            returns=None,
            **kwargs,
        ):
            """Returns `function(*args, **kwargs)`, or what that returned in an earlier attempt.

            With no function it is a decorator: `@run.step`, or `@run.step("name", retries=2)`.
            `returns` is the type to rebuild, by default the function's return annotation.
            """
            ours = StepOptions(critical, retries, backoff, timeout, returns)
            if function is None and not args and not kwargs:
                return options.decorator(options.step, lambda name: self._steps, name, ours)
            return options.step(self._steps, name, function, args, kwargs, ours)

        def effect(
            self,
            name,
            function,
            /,
            *args,
            probe=None,
            idempotent=False,
            timeout=UNSET,
            returns=None,
            **kwargs,
        ):
            """Calls `function(*args, **kwargs, idempotency_key=...)`, and never blindly again.

            `probe` takes the same arguments, or just `idempotency_key`. It returns the effect's
            result if that was done, and None or False if it was not.
            """
            ours = EffectOptions(probe, idempotent, timeout, returns)
            return options.effect(self._steps, name, function, args, kwargs, ours)

        def map(self, name, function, items, /, *, limit=8, return_exceptions=False, **kwargs):
            """A step for each item, `limit` at a time, in threads or tasks. Results are in order.

            Every item is tried. If any fail, it raises a `MapError` with each one's exception, or
            with `return_exceptions` puts that in the item's place. Other keywords are as in `step`.
            """
            fields = kwargs.keys() & StepOptions.__struct_fields__
            ours = StepOptions(**{field: kwargs.pop(field) for field in fields})
            fan_out = FanOut(self._steps, name, limit, return_exceptions)
            return fan_out.run(function, items, kwargs, ours)

    @contextmanager
    def scope(self, key: str | int | UUID) -> Iterator[None]:
        """A branch whose calls are its own, so that they are not taken for another branch's."""
        if type(key).__str__ is object.__str__ and type(key).__repr__ is object.__repr__:
            raise InvalidInputError(
                f"A scope's key must be the same in every attempt, which a {type(key).__name__} is "
                "not. Use text or a number, such as the item's id."
            )
        frame, prefix = self._steps.place()
        token = place.set((frame, f"{prefix}[{check_name(str(key), 'scope key')}]/"))
        try:
            yield
        finally:
            place.reset(token)

    def patched(self, name: str) -> bool:
        """For `if run.patched("new-tax"):` round new code. False if the run had passed it."""
        steps, name = self._steps, check_name(name, "patch name")
        attempt, replay, name = steps.attempt, steps.replay, steps.attempt.fold.named(name)
        steps.require_going()
        with replay.lock:
            passed = steps.frame().level().has_work_ahead() or self._checkpoints.lies_ahead
        with attempt.stream.lock:
            if name not in attempt.fold.patches:
                if replay.finished:
                    return False
                attempt.writer.owe(attempt.make(Patch(name, not passed)))
            return attempt.fold.patches[name].payload.applied

    def propose(self, name: str, kind: str, arguments: Any) -> kinds.Receipt:
        """An effect by kind. A trusted job performs it; a read-only one leaves it to `apply`."""
        return kinds.propose(self._steps, _name(name), kind, arguments, self._runs.kinds)

    def approval(self, name: str, action: Any = None, *, expires: Duration = "7d") -> str:
        """Pauses until someone approves exactly `action`, then returns who did.

        A no raises `ApprovalRejectedError`.
        """
        lifetime = seconds(expires, "expires")
        return str(approvals.ask(self._steps, _name(name), action, lifetime))

    def approval_comment(self, name: str) -> str:
        """What the person wrote with their answer to the last `approval` of this name."""
        comments, path = self._steps.comments, self._steps.place()[1] + _name(name)
        if (path := self._steps.attempt.fold.named(path)) not in comments:
            raise InvalidInputError(f"Call run.approval({name!r}) first, in this step or scope.")
        return comments[path]

    def sleep(self, duration: Duration) -> Any:
        """Waits. For a minute or more, the run pauses until then. In an `async def`, await it."""
        length = seconds(duration)
        return waits.wait(self._steps, "sleep", length, length, sys._getframe(1))

    def wait_for(self, name: str, *, timeout: Duration | None = None) -> Any:
        """The oldest value sent under this name that no wait has had. It waits as `sleep` does.

        After `timeout`, it raises `WaitTimeoutError`.
        """
        name, limit = check_name(name, "value's name"), _limit(timeout)
        return waits.wait(self._steps, "value", name, limit, sys._getframe(1))

    def ask(self, question: str, *, timeout: Duration | None = None) -> Any:
        """A person's answer. It waits as `wait_for` does."""
        if not isinstance(question, str) or not question.strip():
            raise InvalidInputError("A question must be text, and not empty.")
        shown = storable(question)
        return waits.wait(self._steps, "question", shown, _limit(timeout), sys._getframe(1))

    def set_result(self, value: Any) -> None:
        """What `state.runs.get(id).result` gives. `stateward run` sets what `main` returns."""
        steps = self._steps
        steps.require_going()
        try:
            output = Output(encode_result(value, type(None), Any, steps.secrets)[0])
        except InvalidInputError as error:  # The work is done, so this must not fail the run.
            output = Output(NULL, refused=storable(str(error)))
        if not steps.replay.finished:
            steps.body.listen()
            output = replace(output, relied=tuple(steps.reliance.given | steps.reliance.inner))
            steps.attempt.writer.owe(steps.attempt.make(output))

    def checkpoint(self, value: Any = None, *, critical: bool = False) -> None:
        self._steps.require_body("checkpoint")
        self._checkpoints.save(value, critical)

    def restore(self, returns: Any = None) -> Any:
        """The newest checkpoint's value, or None. Steps are then counted on from there."""
        self._steps.require_body("restore")
        return self._checkpoints.restore(returns)

    def manage(self, target: T, name: str = "") -> T:
        """Has `checkpoint` save the object's `Managed` fields, and `restore` set them."""
        self._steps.require_body("manage")
        self._managed.add(target, name or type(target).__name__)
        return target

    def pause(self, why: str, *, reason: str = "paused") -> RunPausedError:
        """For `raise run.pause("...")`, which keeps the work and says how to continue."""
        self._own_pause = self._steps.advice.pause(reason, why)
        return self._own_pause

    def attach(self, data: bytes) -> str:
        """Stores bytes beside the run, and returns a reference for a step to return."""
        if not self._steps.attempt.log.sealed:
            refuse_secrets_in_bytes(data, "The attachment")
        frame, writer = self._steps.frame(), self._steps.attempt.writer
        frame.listen()
        if frame.given():  # An erasure finds the data by what was read, so that is stored first.
            frame.note_reads()
            writer.flush()
        return writer.attach(data, frame.step)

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
        try:
            if isinstance(error, RunPausedError):
                await self._steps.sparing.let_end()
        finally:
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
        steps.body.run = self
        self._managed = ManagedObjects(self.memory, steps)
        self._checkpoints = Checkpoints(steps, self._managed)

    def _watch(self) -> None:
        self._exits.enter_context(telemetry.span("run", run=self.id))
        body = self._steps.body
        body.open_in(place.get())
        self._exits.callback(current.reset, current.set(body))
        self._exits.callback(place.reset, place.set((body, "")))
        self._exits.enter_context(flushing_on_signal(self._steps.attempt.writer.flush_quietly))
        follow_branches()
        if self.resumed:
            self._steps.waiting.opener = current_branch()
            self._steps.held.opened_in = loops.stack()

    def _end(self, error: BaseException | None) -> None:
        steps, self._open = self._steps, None
        steps.close()
        ending.end(steps, self._runs, self._opening.finish, error, self._own_pause)


def current_run() -> Run:
    """The run that the calling code is in, also in a thread or task that the run started."""
    return _current("stateward.current_run() was called")


def _current(what: str) -> Run:
    where = place.get()
    run = where[0].body().run if where else None
    if (host := _host()) and not (run and run._host == host):
        run = host.run()
    if not (run and run._open):
        raise InvalidInputError(
            f"{what} outside a run. Call it inside `with state.run(...)`, or from the "
            "`main(run)` of a file that `stateward run` starts."
        )
    return run


def _host() -> Host | None:
    return next(filter(None, (find() for find in find_hosts)), None) if find_hosts else None


if TYPE_CHECKING:
    step: StepDecorator
    effect: EffectDecorator
else:

    def step(name=None, /, **settings):
        """Makes each call of the function a step of the current run. Options are `Run.step`'s."""
        return options.decorator(options.step, _steps_for, name, StepOptions(**settings))

    def effect(name=None, /, **settings):
        """Makes each call an effect of the current run. Options are `Run.effect`'s."""
        return options.decorator(options.effect, _steps_for, name, EffectOptions(**settings))


def _steps_for(name: str) -> Steps:
    return _current(f"The step {name!r} was called")._steps


def _limit(timeout: Duration | None) -> float | None:
    return None if timeout is None else seconds(timeout, "timeout")


def _name(name: object) -> str:
    return check_name(name, "step name")
