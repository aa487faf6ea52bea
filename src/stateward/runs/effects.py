"""An effect: a step that changes the outside world, and so must never be blindly repeated.

recorded        what this attempt does
a result        returns it
nothing         writes an intent, performs the effect, writes the result
only an intent  asks the probe, if there is one: done is the result. Otherwise performs it
                again if it is idempotent, or if the probe said not done and its holder can no
                longer act. In every other case the run pauses, in doubt.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from typing import Any

import msgspec
from msgspec.structs import replace

from stateward._observe import telemetry
from stateward._util.clock import iso
from stateward._util.redact import summary
from stateward.errors import (
    EffectNotDoneError,
    InvalidInputError,
    StateAccessDeniedError,
    StateConflictError,
    StateRefusedError,
    StatewardError,
    StepTimeoutError,
)
from stateward.log.records import Forget, Intent, Record, Result
from stateward.runs.calls import fitting
from stateward.runs.fold import NOT_DONE
from stateward.runs.frames import Frame
from stateward.runs.holders import is_dead, machine
from stateward.runs.steps import Call, Steps

ASSUMED_TIMEOUT = 900.0
"""How long the holder of an effect with no `timeout` is taken to be at work, if it is not seen."""

_WORTH_WAITING = 30.0


class Effect:
    def __init__(
        self,
        steps: Steps,
        call: Call,
        probe: Callable[..., Any] | None,
        idempotent: bool,
        timeout: float | None,
        guard: Callable[[], None] | None = None,
    ) -> None:
        """`guard` can refuse the effect just before each time that it would be performed."""
        self._guard = guard
        self._steps = steps
        self._attempt = steps.attempt
        self._log = steps.attempt.log
        self._call = call
        self._probe = probe
        self._idempotent = idempotent
        self._timeout = ASSUMED_TIMEOUT if timeout is None else timeout

    def run(self) -> Any:
        call, steps = self._call, self._steps
        result = steps.recorded(call.frame, call.step, call.digest, effect=True)
        if result is None:
            with telemetry.span("effect", run=self._attempt.name, step=call.step):
                result = self._settle()
        return steps.value(call, result)

    def _settle(self) -> Result:
        call, fold = self._call, self._attempt.fold
        self._require_allowed()
        self._steps.begin(call.step)
        key = self._key()
        kwargs = {**call.kwargs, "idempotency_key": key}
        fitting(f"The effect {call.name!r}", call.function, [(call.args, kwargs)])
        ask = self._asker(kwargs)
        if taken := fold.results.get(call.step):  # It came in with the takeover.
            return taken.payload
        earlier = fold.intents.get(call.step)
        if earlier and earlier.payload.arguments != call.digest:
            raise self._steps.advice.in_doubt(call.step, "It was begun with other arguments.")
        # Where writers are not arbitrated, an earlier intent may be hidden from this attempt.
        unsure = earlier or not self._log.backend.guarantees.arbitrates
        if unsure and (found := self._recover(earlier, ask)):
            return found
        if not earlier:
            self._require_new()
        if self._steps.reliance.given:
            self._steps.require_standing(self._steps.reliance.given, strong=True)
        if self._guard:
            self._guard()
        return self._perform(earlier, key, kwargs)

    def _require_allowed(self) -> None:
        name = self._call.name
        if self._log.journal:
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
        log = self._log
        # A store that can start afresh on a re-run gets a new id, and the key must outlive that.
        store = log.codec.store_id if log.backend.guarantees.arbitrates else log.actor.repository
        parts = [store, log.namespace, self._attempt.name, self._call.step]
        return sha256(msgspec.json.encode(parts)).hexdigest()[:32]

    def _asker(self, kwargs: dict[str, Any]) -> Callable[[], Any] | None:
        if not (probe := self._probe):
            return None
        call = self._call
        key = {"idempotency_key": kwargs["idempotency_key"]}
        offers = [(call.args, kwargs), ((), key), (call.args, call.kwargs), ((), {})]
        args, named = fitting(f"The probe of {call.name!r}", probe, offers)
        return lambda: call.caller.call(probe, args, named)

    def _require_new(self) -> None:
        call, fold, advice = self._call, self._attempt.fold, self._steps.advice
        if self._passed_over():
            anew = advice.command("resolve", "--step", call.step, "--not-done")
            error = self._steps.declines[call.step] = EffectNotDoneError(
                f"{call.step!r} failed before, and the run went on without it. To have it "
                f"performed all the same:\n  {anew}"
            )
            telemetry.logger("runs").warning("%s", error)  # The code is about to catch it.
            raise error
        if call.digest:
            return
        for name, _, step in call.frame.ids.failures():
            if name == call.name and step in fold.intents:
                why = "The next call of that name may be another try, or another effect."
                raise advice.in_doubt(step, f"{why} Tell effects apart by their arguments.")

    def _passed_over(self) -> bool:
        """The code caught its failure and tried another way. Performing it now would do both."""
        call, fold = self._call, self._attempt.fold
        if not (decline := fold.declined.get(call.step)):
            return False
        effects = [r for r in list(fold.results.values()) if r.payload.effect]
        return any(
            fold.order[record.salt] > fold.order[decline.salt]
            and not call.frame.has_reached(record.step)
            for record in (*effects, *fold.intents.values())
        )

    def _recover(
        self, earlier: Record[Intent] | None, ask: Callable[[], Any] | None
    ) -> Result | None:
        """Returns the result if the effect was done, and None if it is safe to perform."""
        step, advice, clock = self._call.step, self._steps.advice, self._log.clock
        if not ask:
            if self._idempotent:
                return None
            stopped = earlier and earlier.payload.stopped
            why = f"It failed with {stopped}" if stopped else "Its process ended with no result"
            raise advice.in_doubt(step, f"{why}, and it has no probe.")
        while True:
            # Judged before the probe is asked: a holder could act after the answer, and then die.
            left = 0.0
            if earlier and not self._idempotent and not is_dead(earlier, self._log.actor):
                left = earlier.payload.deadline - clock.now()
            started = clock.now()
            try:
                answer = ask()
            except Exception as error:
                if self._idempotent:
                    return None
                raise advice.in_doubt(step, f"Its probe failed with {summary(error)}.") from error
            if answer is not None and answer is not False:
                frame = self._call.frame.child(step)
                result = self._steps.result(self._call, frame, answer, started)
                return self._save(frame, replace(result, settled_by="probe"))
            if left <= 0:
                return None
            if left > _WORTH_WAITING:
                until = iso(clock.now() + left)
                why = f"It is not done yet, but its holder may be at work until {until}."
                raise advice.in_doubt(step, f"{why} After that, the run continues by itself.")
            clock.sleep(min(left, 1))

    def _perform(self, earlier: Record[Intent] | None, key: str, kwargs: dict[str, Any]) -> Result:
        call, attempt, started = self._call, self._attempt, self._log.clock.now()
        intent = Intent(call.digest, key, started + self._timeout, machine(), os.getpid())
        mine = attempt.make(intent, call.step)

        def claim() -> list[Record[Any]]:
            standing = attempt.fold.intents.get(call.step)
            changed = (standing and standing.salt) != (earlier and earlier.salt)
            if changed or call.step in attempt.fold.results:
                raise StateConflictError(f"Another process has begun or settled {call.step!r}.")
            return [mine]

        attempt.commit(claim)
        try:
            frame, value = self._steps.invoke(call, kwargs)
            result = self._steps.result(call, frame, value, started)
        except BaseException as error:
            self._give_up(intent, error)
            raise
        return self._save(frame, result)

    def _save(self, frame: Frame, result: Result) -> Result:
        result = replace(result, effect=True)
        try:
            return self._steps.save(frame, result, critical=True)
        except (StateConflictError, InvalidInputError, StateRefusedError):
            if frame.batch:  # Its facts were refused, but it was done all the same.
                frame.batch = None
                relied = tuple(pin for pin in result.relied if pin[1] > 0)
                self._steps.save(frame, replace(result, relied=relied), critical=True)
            raise

    def _give_up(self, intent: Intent, error: BaseException) -> None:
        attempt, step, declines = self._attempt, self._call.step, self._steps.declines
        # An effect inside this one speaks only for itself.
        inner = any(e is error and s.startswith(f"{step}/") for s, e in list(declines.items()))
        if isinstance(error, EffectNotDoneError) and not inner:
            declines[step] = error
            record = attempt.make(Forget(NOT_DONE, (step,)), step)
        elif isinstance(error, StepTimeoutError):
            return  # It may still be running.
        else:
            record = attempt.make(replace(intent, stopped=summary(error)), step)
        # If this fails too, the bare intent says the same, less exactly.
        with suppress(StatewardError):
            attempt.commit(lambda: [record] if step in attempt.fold.intents else [])


def forget_decline(steps: Steps, error: BaseException | None) -> None:
    """A run that ends with an effect's failure did not go on without it, whatever it did last."""
    # Not its context: an error in the other way round has the failure as that, too.
    attempt, causes = steps.attempt, (error, error and error.__cause__)
    for step in [step for step, decline in steps.declines.items() if decline in causes]:
        if step in attempt.fold.declined:
            forget = Forget("the run ended with its failure", (step,))
            attempt.record(attempt.make(forget, step), critical=True)
