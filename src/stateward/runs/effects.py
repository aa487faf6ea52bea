"""An effect: a step that changes the outside world, and so must never be blindly repeated.

recorded        what this attempt does
an outcome      gives it back
nothing         writes an intent, performs the effect, writes the result
only an intent  asks the probe, if there is one: done is the result. Otherwise performs it
                again if it is idempotent, or if the probe said not done and its holder can no
                longer act. In every other case the run pauses, in doubt.

If the code was given an error and went on to other effects, the effect is not performed after all.
That would take both paths.
"""

import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from hashlib import sha256
from typing import Any

import msgspec
from msgspec.structs import replace

from stateward._observe import telemetry
from stateward._util.clock import iso, to_milliseconds
from stateward._util.redact import storable, summary
from stateward.errors import (
    EffectNotDoneError,
    InvalidInputError,
    RunFencedError,
    StateAccessDeniedError,
    StateConflictError,
    StateRefusedError,
    StatewardError,
    StepTimeoutError,
)
from stateward.log import records as kinds
from stateward.log.records import Intent, Record, Result
from stateward.runs import changes, holders
from stateward.runs.advice import try_of
from stateward.runs.attempt import Attempt
from stateward.runs.calls import Call, fitting, in_thread, is_async, is_cancellation, unwrapped
from stateward.runs.fold import ERASURE
from stateward.runs.rules import EFFECTS, Level
from stateward.runs.steps import Steps
from stateward.values import NULL
from stateward.values.arguments import in_words

ASSUMED_TIMEOUT = 900.0
"""How long the holder of an effect with no `timeout` is taken to be at work, if it is not seen."""

_WORTH_WAITING = 30.0

watchers: list[Callable[[Call], None]] = []
"""For `stateward.testing`. Each is told when an effect that must not repeat has been performed."""

Probe = Callable[[], Awaitable[Any]]


class Skipped(dict[str, Any]):
    """The result of an effect that has looked, and found that it is no longer to be performed."""


class Effect:
    def __init__(
        self,
        steps: Steps,
        call: Call,
        probe: Callable[..., Any] | None,
        idempotent: bool,
        guard: Callable[[], None] | None = None,
    ) -> None:
        """`guard` can refuse the effect just before each time that it would be performed."""
        call.effect = True
        if probe and not call.new and call.step in steps.attempt.fold.intents:
            call.awaited |= is_async(probe)
        self._steps, self._call = steps, call
        self._attempt, self._fold, self._log = steps.attempt, steps.attempt.fold, steps.attempt.log
        self._probe, self._idempotent, self._guard = probe, idempotent, guard
        self._blocking = partial(steps.blocking, call)

    async def run(self) -> Any:
        call = self._call
        if not (result := await self._steps.replayed(call)):
            with telemetry.span("effect", run=self._attempt.name, step=call.step):
                result = await self._settle()
        if result.refused:
            raise InvalidInputError(f"{result.refused} {self._steps.advice.give_result(call.step)}")
        return self._steps.value(call, result)

    async def _settle(self) -> Result:
        call, fold, steps = self._call, self._fold, self._steps
        self._require_allowed()
        await steps.admit(call)
        kwargs = {**call.kwargs, "idempotency_key": self._key()}
        fitting(f"The effect {call.name!r}", call.function, [(call.args, kwargs)])
        ask = self._asker(kwargs)
        await self._wait_for_holder()
        if taken := fold.results.get(call.step):  # It came in with the takeover, or meanwhile.
            call.has_outcome = True
            return taken.payload
        earlier = fold.intents.get(call.step)
        if earlier and earlier.payload.arguments != call.digest and call.step not in fold.calls:
            raise steps.advice.in_doubt(earlier, "It was begun with other arguments.")
        # Where writers are not arbitrated, an earlier intent may be hidden from this attempt.
        unsure = earlier or not self._log.backend.guarantees.arbitrates
        if unsure and (found := await self._recover(earlier, ask)):
            return found
        await self._require_on_path(earlier, answered=bool(ask))
        if steps.reliance.given:
            await self._blocking(partial(steps.require_standing, steps.reliance.given, strong=True))
        if self._guard:
            self._guard()
        steps.require_going()
        return await self._perform(earlier, kwargs)

    def _require_allowed(self) -> None:
        name = self._call.name
        if not self._attempt.writer.trusted:
            raise StateAccessDeniedError(
                f"The effect {name!r} cannot run here: STATEWARD_PROPOSALS is set, so this job is "
                "read-only. Ask for it with run.propose(), and `stateward apply` will perform it."
            )
        if not (self._log.backend.guarantees.arbitrates or self._probe or self._idempotent):
            raise StateAccessDeniedError(
                f"The effect {name!r} needs a probe, or to be idempotent: on this store a re-run "
                "can hide that it began. Add one, or use a git branch or a server as the store."
            )

    def _key(self) -> str:
        """The same for each try of this effect, and for no other, even in a restored backup."""
        call, fold, log = self._call, self._fold, self._log
        for known in (fold.intents.get(call.step), fold.calls.get(call.step)):
            if known and known.payload.key:
                return known.payload.key
        chain = list(call.and_outer())
        # Ids are left out: they depend on which branch came first.
        parts: list[Any] = [
            (c.path.removeprefix(f"{c.level.within}/"), c.digest, c.occurrence) for c in chain
        ]
        if not log.backend.guarantees.arbitrates:
            # This store can start afresh on a re-run, with a new id. The key must outlive that.
            parts += [log.actor.repository]
        elif any(c.vague for c in chain) or not call.digest:
            return os.urandom(16).hex()  # Nothing says what it does, so only its intent knows it.
        else:
            row = self._attempt.row()
            # After a restore, a series gives the ids of its lost runs to new ones.
            parts += [log.codec.store_id, row and row.state.series and row.state.started]
        parts += [log.namespace, self._attempt.name]
        return sha256(msgspec.json.encode(parts)).hexdigest()[:32]

    def _asker(self, kwargs: dict[str, Any]) -> Probe | None:
        if not (probe := self._probe):
            return None
        call = self._call
        key = {"idempotency_key": kwargs["idempotency_key"]}
        offers = [(call.args, kwargs), ((), key), (call.args, call.kwargs), ((), {})]
        args, named = fitting(f"The probe of {call.name!r}", probe, offers)
        if call.awaited and not is_async(probe):
            return lambda: _settled(call, probe, args, named)
        return lambda: call.invoke(probe, args, named)

    async def _wait_for_holder(self) -> None:
        """An effect whose process is known to be at work is not in doubt: its result will come."""
        steps, call = self._steps, self._call
        until = self._log.clock.monotonic() + _WORTH_WAITING
        while (intent := self._fold.intents.get(call.step)) and holders.is_at_work(intent.payload):
            if self._log.clock.monotonic() >= until:
                who = f"process {intent.payload.process} on this machine"
                what = f"the effect {call.step!r} is still being performed, by {who}."
                raise steps.advice.pause("running", what, "Wait for it, or end that process.")
            await steps.sleep(call, 0.2)
            await self._blocking(self._attempt.stream.refresh)

    async def _require_on_path(self, earlier: Record[Intent] | None, answered: bool) -> None:
        """Rule 5. An effect that was cut off or proposed is recorded, and so is not new."""
        call, steps = self._call, self._steps
        seen = self._fold.failures.get(call.step)
        if (earlier or call.step in self._fold.proposals) and not seen:
            return
        if not (level := await unreached_effects(steps, call)):
            return
        if not seen:
            raise changes.changed(steps, call, level, EFFECTS)
        if earlier and not answered:
            error = seen.payload.summary.rstrip(".")
            went = f"It failed with {error}, and the run went on without it"
            raise steps.advice.in_doubt(earlier, f"{went}, to {level.missing(EFFECTS)!r}.")
        failure = replace(seen.payload, doubt=False, settled_by=seen.payload.settled_by or "probe")
        records = [self._attempt.make(failure, call.step), *self._key_record()]
        await self._blocking(partial(self._attempt.writer.store, *records))
        await steps.failures.raise_again(call)
        raise changes.changed(steps, call, level, EFFECTS)

    async def _recover(self, earlier: Record[Intent] | None, ask: Probe | None) -> Result | None:
        """Returns the result if the effect was done, and None if it is safe to perform."""
        call, advice, clock = self._call, self._steps.advice, self._log.clock
        if not ask:
            if self._idempotent:
                return None
            assert earlier
            stopped = earlier.payload.stopped.rstrip(".")
            why = f"It failed with {stopped}" if stopped else "Its process ended with no result"
            raise advice.in_doubt(earlier, f"{why}, and it has no probe.")
        while True:
            # Judged before the probe is asked: a holder could act after the answer, and then die.
            left = 0.0
            if earlier and not self._idempotent and not holders.is_dead(earlier, self._log.actor):
                left = earlier.payload.deadline - clock.now()
            started = clock.now()
            try:
                answer = await ask()
            except Exception as error:
                if self._idempotent:
                    return None
                why = f"Its probe failed with {summary(unwrapped(error))}."
                if not earlier:
                    what = f"{call.step!r} may have been begun by an attempt that is hidden. {why}"
                    raise advice.pause("unavailable", what) from error
                raise advice.in_doubt(earlier, why) from error
            if answer is not None and answer is not False:
                call.inside, call.started = call.frame.child(call), started
                result = replace(self._result(answer), settled_by="probe")
                return await self._blocking(partial(self._save, result, earlier))
            if not earlier or left <= 0:
                return None
            if left > _WORTH_WAITING:
                until = iso(clock.now() + left)
                why = f"It is not done yet, but its process may be at work until {until}."
                raise advice.in_doubt(earlier, f"{why} After that, the run continues by itself.")
            await self._steps.sleep(call, min(left, 1))

    async def _perform(self, earlier: Record[Intent] | None, kwargs: dict[str, Any]) -> Result:
        call, attempt, fold = self._call, self._attempt, self._fold
        process, born = holders.this_process()
        intent = Intent(
            call.digest,
            kwargs["idempotency_key"],
            self._log.clock.now() + (ASSUMED_TIMEOUT if call.timeout is None else call.timeout),
            holders.machine(),
            process,
            born=born,
            occurrence=call.occurrence,
            awaited=call.awaited,
            held=call.held,
            shown=in_words(call.function, call.args, call.kwargs),
            relied=tuple(
                p for c in call.and_outer() if c.frame.call for p in c.frame.pins if p[1] > 0
            ),
        )
        mine = attempt.make(intent, call.step)

        def claim() -> list[Record[Any]]:
            standing = fold.intents.get(call.step)
            changed = (standing and standing.salt) != (earlier and earlier.salt)
            if changed or call.step in fold.results:
                raise StateConflictError(f"Another process has begun or settled {call.step!r}.")
            return [mine]

        async def on_switch() -> None:
            """Whoever settles it in another attempt must know that its caller awaits it."""
            record = attempt.make(replace(intent, awaited=True), call.step)
            await self._blocking(partial(attempt.writer.store, record))

        with holders.performing(intent), self._steps.sparing.acting(call):
            try:
                await self._blocking(partial(attempt.writer.commit, claim))
                value = await self._steps.invoke(call, kwargs, on_switch)
            except BaseException as error:
                if call.started is not None or (is_cancellation(error) and not earlier):
                    self._give_up(mine, unwrapped(error))
                raise
            for watcher in () if self._idempotent else watchers:
                watcher(call)
            try:
                return await self._blocking(partial(self._save, self._result(value), mine))
            except BaseException as error:
                if not call.has_outcome and call.step not in fold.results:
                    self._give_up(mine, error)
                raise

    def _result(self, value: Any) -> Result:
        """An effect whose result cannot be stored has been done all the same."""
        try:
            if type(value) is Skipped:
                return replace(self._steps.result(self._call, dict(value)), undone="skipped")
            return self._steps.result(self._call, value)
        except InvalidInputError as error:
            call, now = self._call, to_milliseconds(self._log.clock.now())
            bare = Result(call.digest, NULL, now, effect=True, occurrence=call.occurrence)
            return replace(bare, awaited=call.awaited, refused=storable(str(error)))

    def _save(self, result: Result, intent: Record[Intent] | None) -> Result:
        call, frame = self._call, self._call.inside
        bare = replace(result, relied=tuple(pin for pin in result.relied if pin[1] > 0))
        try:
            return self._steps.save(call, result, critical=True)
        except RunFencedError:
            if intent:
                self._report(intent, [self._attempt.make(bare, call.step, "tool_output")])
            raise
        except (StateConflictError, InvalidInputError, StateRefusedError):
            if frame and frame.batch:  # Its facts were refused, but it was done all the same.
                frame.batch = None
                self._steps.save(call, bare, critical=True)
            raise

    def _give_up(self, mine: Record[Intent], error: BaseException) -> None:
        call, attempt, failures = self._call, self._attempt, self._steps.failures
        # An effect inside this one speaks only for itself.
        own = not failures.step_of(error).startswith(f"{call.inner}/")
        declined = call.started is None or (isinstance(error, EffectNotDoneError) and own)
        if declined:
            failures.release_inside(call, error)
            records = [failures.record_of(call, error), *self._key_record(mine)]
        else:
            # After a time-out it may still be running, but nobody is left to record its result.
            stopped = "" if isinstance(error, StepTimeoutError) else summary(error)
            intent = replace(mine.payload, stopped=stopped, born=0, awaited=call.awaited)
            records = [attempt.make(intent, call.step)]
            if isinstance(error, Exception) or is_cancellation(error):
                records.append(failures.record_of(call, error, doubt=True))
        # If this fails too, the bare intent says the same, less exactly.
        with suppress(StatewardError):
            try:
                attempt.writer.commit(lambda: records if self._stands(mine) else [])
            except RunFencedError:
                self._report(mine, records)
        call.has_outcome = declined and call.step not in self._fold.intents

    def _stands(self, mine: Record[Intent]) -> bool:
        standing = self._fold.intents.get(mine.step)
        return bool(standing and try_of(standing.payload) == try_of(mine.payload))

    def _report(self, mine: Record[Intent], records: list[Record[Any]]) -> None:
        """How an effect ended is true whoever holds the run, and spares the new holder a doubt."""

        def decide() -> list[Record[Any]]:
            # After an erasure the doubt stays, since the result or error may quote the value.
            erasures = (r for r in self._fold.traces if r.payload.reason == ERASURE)
            is_erased = any(r.header.position > mine.header.position for r in erasures)
            return records if self._stands(mine) and not is_erased else []

        with suppress(StatewardError):
            self._attempt.stream.append(decide)

    def _key_record(self, intent: Record[Intent] | None = None) -> list[Record[Any]]:
        intent = intent or self._fold.intents.get(self._call.step)
        return [keeping_key(self._attempt, intent)] if intent else []


def keeping_key(attempt: Attempt, intent: Record[Intent]) -> Record[kinds.Call]:
    """For an effect that was not done, so that another try has the same idempotency key."""
    known, was = attempt.fold.calls.get(intent.step), intent.payload
    call = known.payload if known else kinds.Call(was.arguments, was.occurrence)
    return attempt.make(replace(call, key=was.key, awaited=was.awaited), intent.step)


async def unreached_effects(steps: Steps, call: Call) -> Level | None:
    """Waits for other branches, and returns a level where a recorded effect is still unreached."""
    has_failed = call.step in steps.attempt.fold.failures
    for level in (outer.level for outer in call.and_outer()):
        if level.effects and not await steps.waiting.to_reach(call, level, EFFECTS, has_failed):
            return level
    return None


async def _settled(call: Call, probe: Callable[..., Any], args: Any, named: Any) -> Any:
    """A plain probe of an awaited effect must not hold up the event loop."""
    answer = await call.invoke(lambda: in_thread(partial(probe, *args, **named)), (), {})
    return await call.invoke(lambda: answer, (), {})
