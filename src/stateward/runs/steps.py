"""Carries out one call by the rules: gives back its recorded outcome, or else makes one."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from math import inf
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from stateward._observe import telemetry
from stateward._util.clock import Clock, iso, to_milliseconds
from stateward.errors import (
    InvalidInputError,
    RunPausedError,
    StateExpiredError,
    StateSourceInvalidError,
    StateUnavailableError,
)
from stateward.log import records as kinds
from stateward.log.records import Event, Fact, Pin, Result
from stateward.log.screening import refuse_secrets
from stateward.memory.changes import Changes
from stateward.memory.children import tell_parents
from stateward.memory.scope import current
from stateward.memory.writes import Change, Write
from stateward.runs import changes, tries
from stateward.runs.advice import SEED, Advice
from stateward.runs.attempt import Attempt
from stateward.runs.branches import OWN_THREADS, Crew, other_tasks, place
from stateward.runs.calls import Call, drive, in_thread, is_async, off_loop, unwrapped
from stateward.runs.failures import Failures
from stateward.runs.frames import Frame, Reliance
from stateward.runs.held import Held
from stateward.runs.restored import Restored
from stateward.runs.results import decode_result, encode_result, secrets_of
from stateward.runs.retry import Retry
from stateward.runs.rules import AmbiguousError, Replay, is_outcome
from stateward.runs.sparing import Sparing
from stateward.runs.waiting import Waiting
from stateward.values import NULL, check_name, dumps, fingerprint
from stateward.values.reading import MisfitError

if TYPE_CHECKING:
    from concurrent.futures import Executor

T = TypeVar("T")

_MOST_WRITERS = 64


class Steps:
    def __init__(
        self,
        attempt: Attempt,
        advice: Advice,
        replay: Replay,
        deadline: float | None = None,
        taints_all: bool = False,
    ) -> None:
        self.attempt, self.advice, self.replay = attempt, advice, replay
        self.clock = attempt.log.clock
        self.secrets = secrets_of(attempt.log)
        self.reliance = Reliance(attempt, taints_all=taints_all)
        self.body = Frame(attempt, self.reliance, replay, self._write_as_step)
        self.failures = Failures(self)
        self.waiting = Waiting(replay, attempt.found.updated if attempt.found else 0)
        self.comments: dict[str, str] = {}
        """By path, what came with the last approval that the code has passed."""
        self.waited: dict[str, bool] = {}
        """The open waits that this attempt has come to, and whether it has left each again."""
        self.crew, self.sparing = Crew(), Sparing()
        self.before_work: Callable[[Call], Awaitable[None]] | None = None
        """For a host, whose own record must be in the store first."""
        self.find_tries: Callable[[], Sequence[tries.Try]] | None = None
        """For a host that may try a part of its code again."""
        self.deadline = inf if deadline is None else deadline
        self.restored: Restored | None = None
        self.held = Held(attempt, advice, replay)
        self._checked: set[str] = set()
        advice.on_pause = self.stop

    # Where a call is made.

    def place(self) -> tuple[Frame, str]:
        where = place.get()
        while where and where[0].attempt is not self.attempt:
            where = where[0].body().outside
        frame, prefix = where or (self.body, "")
        # A thread or task may outlive the step that began it.
        while frame.over and (call := frame.call):
            if frame.failed:
                raise InvalidInputError(
                    f"The step {frame.step!r} has failed or timed out, so a thread or task that "
                    "it left running can make no more calls."
                )
            frame, prefix = call.frame, call.path.removesuffix(call.name)
        return frame, prefix

    def frame(self) -> Frame:
        return self.place()[0]

    def stop(self, error: BaseException) -> None:
        where = place.get()
        frame = where[0] if where and where[0].attempt is self.attempt else self.body
        self.replay.stop(error, frame.level())
        if isinstance(error, RunPausedError) and self.replay.stopped:
            self.sparing.spare_others()

    def require_going(self) -> None:
        if stopped := self.replay.stopped:
            self.stop(stopped)
            raise stopped

    def require_body(self, what: str) -> None:
        self.require_going()
        if step := self.frame().step:
            raise InvalidInputError(
                f"{what}() was called inside the step {step!r}, which a replay would skip. Call it "
                "between steps."
            )
        if running := list(self.replay.body.running):
            raise InvalidInputError(
                f"{what}() was called while {running[0].step!r} is running, which a resumed run "
                "would count as past and do again. Wait for all steps first."
            )
        self.body.listen()

    def prepare(
        self,
        name: str,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Call:
        if not callable(function):
            raise InvalidInputError(f"{name!r} needs a function to call, not {type(function)}.")
        call = self.new_call(name if type(name) is str else check_name(name, "step name"))
        if call.path not in self._checked:  # Most calls repeat a path.
            check_name(name, "step name")
            if not self.attempt.log.sealed:
                refuse_secrets([call.path], "The step's name or scope")
            self._checked.add(call.path)
        call.function, call.args, call.kwargs = function, args, kwargs
        call.awaited = is_async(function)
        call.describe()
        self.claim(call)
        if call.holds:
            self.held.note(call)
        if not (call.awaited or call.new):
            call.awaited = self.replay.recorded.was_awaited(call.step)
        return call

    def new_call(self, name: str, digest: str = "") -> Call:
        frame, prefix = self.place()
        if (fold := self.attempt.fold).hidden:
            prefix, name = fold.named(prefix), fold.named(name)
        return Call(prefix + name, digest, None, frame=frame, level=frame.level(), name=name)

    def claim(self, call: Call) -> Call:
        self.require_going()
        try:
            if self.find_tries and (current_tries := self.find_tries()):
                with self.replay.lock:
                    tries.claim(call, current_tries, self.replay.recorded)
            else:
                call.level.claim(call)
        except AmbiguousError as ambiguous:
            self.stop(error := changes.ambiguous(self, call, ambiguous))
            raise error from None
        if self.restored:
            self.restored.note(call)
        return call

    # Any call.

    def carry_out(self, call: Call, work: Callable[[], Awaitable[T]]) -> T:
        return drive(call, self._carry_out(call, work))  # type: ignore[no-any-return]

    async def _carry_out(self, call: Call, work: Callable[[], Awaitable[T]]) -> T:
        level, call.has_begun = call.level, True
        level.start(call)
        try:
            try:
                if not call.new:
                    self.waiting.note(call)
                if call.awaited and level.has_effect_before(inf):
                    await self.waiting.before_beginning(call)
                value = await work()
            except BaseException as error:
                if self.failures.note(call, unwrapped(error)) and self._must_wait(call):
                    await self._in_turn(call)
                raise
            if self._must_wait(call):
                await self._in_turn(call)
            return value
        finally:
            level.end(call)

    def _must_wait(self, call: Call) -> bool:
        return self._has_turn(call) or (call.awaited and call.level.has_effect_before(inf))

    def _has_turn(self, call: Call) -> bool:
        """Gives one to a proposal, an approval, or an outcome whose order was let go."""
        level, replay, fold = call.level, self.replay, self.attempt.fold
        if call.step in level.queue or call.started is not None or not call.is_aside():
            return call.step in level.queue
        unplaced = call.step in fold.loose or not replay.recorded.turn(call.step)
        if unplaced and replay.share == "all" and not replay.finished:
            with replay.lock:
                # An old call must not be put behind those that may have come of it.
                ended = (step in level.by_id and step not in fold.failures for step in level.queue)
                result = fold.results.get(call.step)
                is_answer = result and result.payload.settled_by and call.step not in fold.loose
                is_last = call.new or is_answer or all(ended)
                turn = level.take_turn(call) if is_last else 0
            if turn:
                self.attempt.writer.owe(self.attempt.make(Event("turn", dumps(turn)), call.step))
        return call.step in level.queue

    async def _in_turn(self, call: Call) -> None:
        try:
            await self.waiting.before_ending(call)
        except BaseException as error:
            self.failures.note(call, error)  # The code gets a cancellation, and not the outcome.
            raise

    async def replayed(self, call: Call) -> Result | None:
        """The recorded result, if there is one. A recorded failure is raised."""
        fold = self.attempt.fold
        if call.step in fold.failures:
            await self.failures.replay(call)
        if not (record := fold.results.get(call.step)):
            return None
        call.replayed = call.has_outcome = True
        result = record.payload
        if result.erased or result.effect != call.effect:
            raise changes.unusable(self, call.step, result)
        if result.relied:
            await self.rely(call, result.relied)
        return result

    async def rely(self, call: Call, pins: Sequence[Pin]) -> None:
        standing = partial(self.require_standing, dict.fromkeys(pins, call.step), strong=False)
        await self.blocking(call, standing)
        call.frame.rely(pins, call.step)

    async def admit(self, call: Call) -> None:
        """Comes before any new work."""
        level, replay, lease = call.level, self.replay, self.attempt.lease
        if replay.finished:
            await self.wait_for_end(call)
            raise changes.in_finished_run(self, call)
        is_changed = level.is_changed(call) and not await self.waiting.to_reach(
            call, level, call.path
        )
        # A plain function cannot wait for other tasks. If they may yet come to the call, it is run.
        if is_changed and (call.awaited or not other_tasks()):
            raise changes.changed(self, call, level, call.path)
        if self.restored and call.effect:
            self.restored.require_meant(call, self.attempt, replay.recorded, self.advice)
        if self.before_work:
            await self.before_work(call)
        self.require_going()
        self.require_time(call.step, self.clock.now() if self.deadline < inf else 0)
        if not lease.epoch and (call.effect or not lease.postponed):
            await self.blocking(call, lease.hold)
        replay.work += 1
        self.announce(call)

    async def wait_for_end(self, call: Call) -> None:
        try:
            await self.waiting.for_end(call)
        except BaseException:
            self.advice.finished(call.path)  # It sticks, or a time limit would hide the new work.
            raise

    def require_time(self, step: str, then: float) -> None:
        if then >= self.deadline:
            what = f"it reached its deadline, {iso(self.deadline)}, before {step!r}."
            raise self.advice.pause("deadline", what)

    def announce(self, call: Call) -> None:
        """What is recorded inside a step is found by the step's id, which must not change."""
        attempt, outer = self.attempt, call.frame.call
        if outer and outer.inner not in attempt.fold.calls:
            self.announce(outer)
            if identity := self.replay.recorded.identities.get(outer.inner):
                attempt.writer.owe(attempt.make(kinds.Call(*identity[1:]), outer.inner))

    async def blocking(self, call: Call, work: Callable[[], T]) -> T:
        """Does work that waits for the store, without holding up an event loop."""
        if not call.awaited or (self.attempt.writer.quick and len(call.level.running) == 1):
            return work()
        return await off_loop(self._pool, work)

    @cached_property
    def _pool(self) -> "Executor":
        from concurrent.futures import ThreadPoolExecutor

        return ThreadPoolExecutor(_MOST_WRITERS, OWN_THREADS)

    def close(self) -> None:
        self.body.over, self.restored = True, None
        self.crew.dismiss()
        self.reliance.children.close()
        if self.reliance.given:  # The steps that it replayed have read nothing in this process.
            tell_parents(self.attempt.gate, read=list(self.reliance.given))
        if pool := vars(self).pop("_pool", None):
            pool.shutdown(wait=False)

    # A plain step.

    async def step(self, call: Call, retry: Retry | None, critical: bool) -> Any:
        if call.new or not (result := await self.replayed(call)):
            await self.admit(call)
            with telemetry.span("step", run=self.attempt.name, step=call.step):
                result = self.result(call, await self._try(call, retry))
                result = await self.blocking(call, partial(self.save, call, result, critical))
        return self.value(call, result)

    def value(self, call: Call, result: Result) -> Any:
        try:
            return decode_result(result, call.function, call.returns, self.secrets)
        except (InvalidInputError, MisfitError) as error:
            raise changes.cannot_give_back(self, call, error) from error

    async def _try(self, call: Call, retry: Retry | None) -> Any:
        failures = 0
        while True:
            try:
                return await self.invoke(call, call.kwargs)
            except Exception as raised:
                error, now = unwrapped(raised), self.clock.now()
                wait = retry.wait_after(error, failures, now) if retry else None
                if wait is None or self.replay.stopped:
                    raise
                self.failures.release_inside(call, error)
            telemetry.logger("runs").info("%r failed with %s.", call.step, type(error).__name__)
            self.require_time(call.step, now + wait)
            await self.sleep(call, wait)
            failures += 1

    async def sleep(self, call: Call, seconds: float) -> None:
        if not call.awaited:
            return self.clock.sleep(seconds)
        import asyncio

        real = type(self.clock).sleep is Clock.sleep
        await (asyncio.sleep(seconds) if real else in_thread(partial(self.clock.sleep, seconds)))

    async def invoke(self, call: Call, kwargs: Mapping[str, Any], on_switch: Any = None) -> Any:
        frame = call.inside = call.frame.child(call)
        call.started = self.clock.now()
        scope, where = current.set(frame), place.set((frame, call.inner + "/"))
        try:
            value = await call.invoke(call.function, call.args, kwargs, on_switch)
        except GeneratorExit:  # It is being collected, in no particular context.
            raise
        except BaseException as error:
            frame.failed = frame.over = True
            current.reset(scope)
            place.reset(where)
            frame.listen()
            if frame.pins and is_outcome(error):
                await self.blocking(call, partial(self._require_unerased, frame))
            raise
        frame.over = True
        current.reset(scope)
        place.reset(where)
        frame.listen()
        # The function swallowed a pause, so what it returned is not its result.
        if frame.calls and frame.calls.stopped and not call.effect:
            raise frame.calls.stopped
        if frame.pins and not isinstance(value, bool | None):
            await self.blocking(call, partial(self._require_unerased, frame))
        return value

    def result(self, call: Call, value: Any) -> Result:
        try:
            raw, typed = encode_result(value, call.function, call.returns, self.secrets)
        except InvalidInputError as error:
            raise InvalidInputError(f"The result of {call.step!r}: {error}") from None
        frame, started = call.inside, call.started
        assert frame and started is not None
        return Result(
            call.digest,
            raw,
            to_milliseconds(started),
            to_milliseconds(self.clock.now() - started),
            effect=call.effect,
            typed=typed,
            relied=tuple(frame.pins),
            edits=frame.edits() if frame.stamps or frame.accepted else (),
            usage=frame.usage,
            occurrence=call.occurrence,
            turn=call.level.take_turn(call),
            awaited=call.awaited,
            held=call.held,
        )

    def save(self, call: Call, result: Result, critical: bool) -> Result:
        frame, writer = call.inside, self.attempt.writer
        assert frame
        kind = "tool_output" if frame.tool or result.effect else "partial_result"
        record = self.attempt.make(result, call.step, kind)
        hand_over = None if critical or frame.batch or call.awaited else call.hand_over
        if frame.batch and frame.batch.writes:
            result = writer.record_with_facts(record, frame.batch.writes, critical=critical)
        elif not (hand_over and hand_over(record)):
            writer.record(record, critical=critical)
        call.has_outcome = True
        return result

    # Facts.

    def require_standing(self, pins: Mapping[Pin, str], *, strong: bool) -> None:
        """Pauses if a fact is no longer valid. Each comes with the pointer from which to redo."""
        gate = self.attempt.gate
        if strong or gate.freshness.age() > 1:
            gate.freshness.catch_up()
        changed = Changes(gate, self.reliance.own)
        for pin, pointer in list(pins.items()):
            try:
                self.reliance.watch(changed.require_usable(pin))
            except (StateSourceInvalidError, StateExpiredError) as error:
                if pointer == SEED:
                    what = f"it began at a checkpoint that relied on a withheld fact. {error}"
                    raise self.advice.start_anew("fact_fallen", what) from error
                who = f"{pointer!r}" if pointer else "it"
                what = f"{who} relied on a fact that is no longer valid. {error}"
                if not pointer:
                    raise self.advice.pause("fact_fallen", what) from error
                raise self.advice.redo("fact_fallen", what, pointer) from error

    def _require_unerased(self, frame: Frame) -> None:
        """An erasure cannot know what a running step has read, so the step must not store it."""
        gate = self.attempt.gate
        # On a slow store, an erasure takes over a second to come to the runs.
        if not gate.freshness.is_slow or gate.freshness.age() > 1:
            with suppress(StateUnavailableError):
                gate.freshness.catch_up()
        with gate.main.lock:
            key = next((pin[0] for pin in list(frame.pins) if gate.index.is_erased(pin)), "")
        if key:
            what = f"{key!r} was erased while {frame.step!r} used it, so its outcome was not saved."
            raise self.advice.pause("erased", what) from None

    def _write_as_step(self, writes: Sequence[Write]) -> list[Change]:
        """A write between steps is a step of its own, so that a replay does not repeat it."""
        if not (changed := [write.change for write in writes]):
            return []
        name = f"{'put' if isinstance(changed[0], Fact) else 'delete'}:{changed[0].key}"
        call = self.new_call(name, fingerprint([(c.key, *_content(c)) for c in changed]))

        async def write() -> Result:
            if not (result := await self.replayed(call)):
                await self.admit(call)
                call.started = to_milliseconds(self.clock.now())
                result = Result(call.digest, NULL, call.started, occurrence=call.occurrence)
                record = self.attempt.make(result, call.step)
                result = self.attempt.writer.record_with_facts(record, self.body.derived(writes))
            return result

        pairs = zip(changed, self.carry_out(self.claim(call), write).wrote, strict=True)
        return [self._as_stored(change, generation) for change, (_, generation) in pairs]

    def _as_stored(self, change: Change, generation: int) -> Change:
        gate = self.attempt.gate
        with gate.main.lock:
            version = gate.index.version(change.key, generation)
        stored = version.fact if version and isinstance(change, Fact) else None
        return stored or replace(change, generation=generation)


def _content(change: Change) -> Iterable[Any]:
    return (change.source, bytes(change.value)) if isinstance(change, Fact) else ()
