"""A step: return its recorded result, or else run it and record one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from stateward._observe import telemetry
from stateward._util.clock import iso, to_milliseconds
from stateward.errors import (
    EffectNotDoneError,
    InvalidInputError,
    RunPausedError,
    StateExpiredError,
    StateSourceInvalidError,
    StatewardError,
    StepTimeoutError,
)
from stateward.log.backend import jitter
from stateward.log.records import Fact, Pin, Record, Result
from stateward.memory.scope import current
from stateward.memory.writes import Change, Write
from stateward.runs.advice import SEED, Advice
from stateward.runs.attempt import Attempt
from stateward.runs.calls import Caller, is_async
from stateward.runs.frames import Frame, Reliance
from stateward.runs.results import decode_result, encode_result
from stateward.values import NULL, fingerprint


class Call(Struct, kw_only=True):
    """One call of a step or an effect."""

    frame: Frame
    name: str
    step: str
    digest: str
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    caller: Caller
    returns: Any = None

    def under_way(self) -> AbstractContextManager[str]:
        return self.frame.ids.using(self.step, self.name, self.digest, self.function)


class Steps:
    def __init__(self, attempt: Attempt, advice: Advice, deadline: float | None, taints_all: bool):
        self.attempt = attempt
        self.advice = advice
        self.clock = attempt.log.clock
        self.reliance = Reliance(attempt, taints_all=taints_all)
        self.body = Frame(attempt, self.reliance, self._write_as_step)
        self.declines: dict[str, EffectNotDoneError] = {}
        """How each effect has said, in this attempt, that it was not done."""
        self._deadline = deadline

    def frame(self) -> Frame:
        """A new thread inherits no frame, and so counts as the run's body."""
        frame = current.get()
        return frame if isinstance(frame, Frame) and frame.attempt is self.attempt else self.body

    def require_body(self, what: str) -> None:
        if step := self.frame().step:
            raise InvalidInputError(
                f"{what}() was called inside the step {step!r}, which a replay would skip. Call it "
                "between steps."
            )
        if running := list(self.body.ids.running):
            raise InvalidInputError(
                f"{what}() was called while {running[0]!r} is running, which a resumed run would "
                "count as past and do again. Wait for all steps first."
            )

    def prepare(
        self,
        name: str,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        timeout: float | None = None,
        returns: Any = None,
    ) -> Call:
        if not callable(function):
            raise InvalidInputError(f"{name!r} needs a function to call, not {type(function)}.")
        frame = self.frame()
        digest = fingerprint([args, kwargs]) if args or kwargs else ""
        step = frame.ids.allocate(name, digest, function)
        return Call(
            frame=frame,
            name=name,
            step=step,
            digest=digest,
            function=function,
            args=args,
            kwargs=kwargs,
            caller=Caller(step, timeout),
            returns=returns,
        )

    def drive(self, call: Call, engine: Callable[[], Any]) -> Any:
        """Returns `engine()`, or for an `async def` function, what awaits it."""
        if is_async(call.function):
            return self._awaited(call, engine)
        with call.under_way():
            return engine()

    async def _awaited(self, call: Call, engine: Callable[[], Any]) -> Any:
        with call.under_way():
            return await call.caller.off_loop(engine)

    def run(self, call: Call, retries: int, backoff: float, critical: bool) -> Any:
        result = self.recorded(call.frame, call.step, call.digest, effect=False)
        if result is None:
            self.begin(call.step, plain=True)
            with telemetry.span("step", run=self.attempt.name, step=call.step):
                result = self.save(*self._execute(call, retries, backoff), critical=critical)
        return self.value(call, result)

    def _execute(self, call: Call, retries: int, backoff: float) -> tuple[Frame, Result]:
        failures = 0
        while True:
            started = self.clock.now()
            try:
                frame, value = self.invoke(call, call.kwargs)
            except Exception as error:
                # Stateward's own verdicts would only be given again.
                final = isinstance(error, StatewardError) and not isinstance(
                    error, StepTimeoutError
                )
                if failures >= retries or final:
                    raise
                telemetry.logger("runs").info("%r failed with %s.", call.step, type(error).__name__)
                self.clock.sleep(jitter(failures, backoff, 60))
                failures += 1
            else:
                return frame, self.result(call, frame, value, started)

    def invoke(self, call: Call, kwargs: Mapping[str, Any]) -> tuple[Frame, Any]:
        frame = call.frame.child(call.step)
        token = current.set(frame)
        try:
            return frame, call.caller.call(call.function, call.args, kwargs)
        finally:
            frame.over = True
            current.reset(token)

    def result(self, call: Call, frame: Frame, value: Any, started: float) -> Result:
        try:
            raw, typed = encode_result(value, call.function, call.returns)
        except InvalidInputError as error:
            raise InvalidInputError(f"The result of {call.step!r}: {error}") from None
        return Result(
            call.digest,
            raw,
            to_milliseconds(started),
            to_milliseconds(self.clock.now() - started),
            typed=typed,
            relied=tuple(frame.pins),
            edits=self.reliance.edited_since(frame.stamps) if frame.stamps else (),
            usage=frame.usage,
        )

    def save(self, frame: Frame, result: Result, *, critical: bool) -> Result:
        kind = "tool_output" if frame.tool or result.effect else "partial_result"
        record = self.attempt.make(result, frame.step, kind)
        if frame.batch and frame.batch.writes:
            result = self.attempt.record_with_facts(record, frame.batch.writes, critical=critical)
        else:
            self.attempt.record(record, critical=critical)
        if critical and self.attempt.log.journal:
            self.attempt.log.journal.wait_until_uploaded()
        return result

    def value(self, call: Call, result: Result) -> Any:
        return decode_result(result, call.function, call.returns)

    def recorded(self, frame: Frame, step: str, digest: str, *, effect: bool) -> Result | None:
        if not (record := self.attempt.fold.results.get(step)):
            return None
        result = record.payload
        if result.erased or result.effect != effect or result.arguments != digest:
            raise self._mismatch(record, effect)
        if result.relied:
            self.require_standing(dict.fromkeys(result.relied, step), strong=False)
            frame.rely(result.relied, step)
        return result

    def _mismatch(self, record: Record[Result], effect: bool) -> RunPausedError:
        step, result = record.step, record.payload
        if result.erased:
            reason, what = "erased", f"the result of {step!r} was erased with {result.erased!r}."
        elif result.effect != effect:
            was = "an effect" if result.effect else "a plain step"
            reason, what = "changed", f"{step!r} was recorded as {was}."
        else:
            reason, what = "changed", f"{step!r} was reached with other arguments than recorded."
        if not result.effect:
            return self.advice.redo(reason, what, step)
        if result.erased:
            done = self.advice.command("resolve", "--step", step, "--done", "--result", "JSON")
            return self.advice.pause(reason, what, f"It was done. Give it a result:\n  {done}")
        again = self.advice.command("resolve", "--step", step, "--not-done")
        return self.advice.pause(
            reason,
            f"{what} It was done, and is not repeated.",
            f"Put the code or its input back. Or, to perform it anew:\n  {again}",
        )

    def require_standing(self, pins: Mapping[Pin, str], *, strong: bool) -> None:
        """Pauses if a fact has fallen. Each comes with the pointer from which to redo."""
        gate = self.attempt.gate
        if strong or gate.freshness.age() > 1:
            gate.freshness.catch_up()
        answers: dict[str, str | None] = {}
        for pin, pointer in list(pins.items()):
            try:
                gate.recheck(pin, self.reliance.edits, answers)
            except (StateSourceInvalidError, StateExpiredError) as error:
                if pointer == SEED:
                    what = f"it began at a checkpoint that relied on a fact now fallen. {error}"
                    raise self.advice.start_anew("fact_fallen", what) from error
                who = f"{pointer!r}" if pointer else "it"
                what = f"{who} relied on a fact that has fallen. {error}"
                if not pointer:
                    raise self.advice.pause("fact_fallen", what) from error
                raise self.advice.redo("fact_fallen", what, pointer) from error

    def begin(self, step: str, *, plain: bool = False) -> None:
        """Comes before any new work."""
        if self._deadline is not None and self.clock.now() >= self._deadline:
            what = f"it reached its deadline, {iso(self._deadline)}, before {step!r}."
            raise self.advice.pause("deadline", what)
        if not (plain and self.attempt.postponed):
            self.attempt.hold()

    def _write_as_step(self, frame: Frame, writes: Sequence[Write]) -> list[Change]:
        changes = [change for change, _ in writes]
        if not changes:
            return []
        digest = fingerprint([(c.key, *_content(c)) for c in changes])
        name = f"{'put' if isinstance(changes[0], Fact) else 'delete'}:{changes[0].key}"
        with frame.allocating(name, digest) as step:
            if not (result := self.recorded(frame, step, digest, effect=False)):
                self.begin(step)
                started = to_milliseconds(self.clock.now())
                record = self.attempt.make(Result(digest, NULL, started), step)
                result = self.attempt.record_with_facts(record, frame.derived(writes))
            pairs = zip(changes, result.wrote, strict=True)
            return [self._as_stored(change, generation) for change, (_, generation) in pairs]

    def _as_stored(self, change: Change, generation: int) -> Change:
        gate = self.attempt.gate
        with gate.main.lock:
            version = gate.index.version(change.key, generation)
        stored = version.fact if version and isinstance(change, Fact) else None
        return stored or replace(change, generation=generation)


def _content(change: Change) -> Iterable[Any]:
    return (change.source, bytes(change.value)) if isinstance(change, Fact) else ()
