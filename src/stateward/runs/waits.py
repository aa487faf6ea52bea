"""Waits that cost no runner: for a time, for a value, or for a person's answer.

A wait is recorded as an approval is, with the time at which it ends. What others send lies in the
run's stream until a wait takes it. Only the run itself ends a wait, so a value and a time-out
cannot both happen. A time-out is a failure, and is replayed by the same rules as any other.
"""

import inspect
import math
import weakref
from functools import partial
from types import FrameType
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from stateward._util.clock import iso, to_milliseconds
from stateward.errors import (
    InvalidInputError,
    RunPausedError,
    StateConflictError,
    StateExpiredError,
    StateNotFoundError,
    WaitTimeoutError,
)
from stateward.log.records import Approval, Forget, Record, Sent, WaitKind
from stateward.runs import approvals
from stateward.runs.attempt import Attempt
from stateward.runs.branches import current_branch, running_loop
from stateward.runs.calls import Call
from stateward.runs.fold import RunFold
from stateward.runs.recorded import digest_of
from stateward.runs.steps import Steps
from stateward.values import dumps, loads

PASSED_BY = "the code did not get past them"
"""The reason of a `Forget` that names the waits which are over, and were no use to its attempt."""

_NAMES = {"sleep": "run.sleep", "value": "wait_for:{}", "question": "run.ask"}
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def identity(kind: WaitKind, about: object) -> tuple[str, str]:
    """The name and digest of the call. `about` is the seconds, the value's name or the question."""
    return _NAMES[kind].format(about), digest_of(Approval(dumps(about), 0))


def wait(
    steps: Steps, kind: WaitKind, about: object, seconds: float | None, caller: FrameType | None
) -> Any:
    """The value that was waited for. An `async def` that calls it gets that by awaiting."""
    call = steps.new_call(*identity(kind, about))
    call.branch = current_branch()
    while caller and caller.f_code.co_name in _COMPREHENSIONS:
        caller = caller.f_back
    if caller and caller.f_code is Call.invoke.__code__:  # It is itself a step's function.
        call.awaited = bool(running_loop())
    else:
        call.awaited = bool(caller and caller.f_code.co_flags & _ASYNC)
    work = _Wait(steps, steps.claim(call), Approval(dumps(about), 0, wait=kind), seconds)
    outcome = steps.carry_out(call, work.run)
    if call.awaited:
        weakref.finalize(outcome, work.require_begun).atexit = False
    return outcome


def ends_at(request: Approval) -> float:
    return request.expires_at or math.inf


def arrived(fold: RunFold, request: Record[Approval]) -> Record[Sent] | None:
    """The oldest value for this wait that came in time, and that no other has taken."""
    wanted = request.payload
    if wanted.wait == "sleep" or not fold.untaken:
        return None
    name, own = loads(wanted.action), approvals.approval_id(request)
    sent = (fold.sent[salt] for salt in fold.untaken)
    fitting = (r for r in sent if (r.payload.to == own if r.payload.to else r.payload.name == name))
    return next((r for r in fitting if r.header.time <= ends_at(wanted)), None)


def is_over(fold: RunFold, request: Record[Approval], now: float) -> bool:
    if request.payload.wait == "approval":
        return False  # One that has expired is asked again, which a person must want.
    return now >= ends_at(request.payload) or bool(arrived(fold, request))


def _over_at(fold: RunFold, request: Record[Approval]) -> float:
    if request.payload.wait == "approval":
        return math.inf
    return sent.header.time if (sent := arrived(fold, request)) else ends_at(request.payload)


def note_passed_by(steps: Steps, reason: str) -> None:
    """A wait that the code no longer makes would otherwise keep a paused run due for ever."""
    attempt, fold, now = steps.attempt, steps.attempt.fold, steps.clock.now()
    with attempt.stream.lock:
        over = [r.step for r in fold.waiting() if is_over(fold, r, now)]
        # An approval may pause the other branches at once, and would in the next attempt too.
        passed = [step for step in over if reason == "approval" or step not in steps.waited]
        began = fold.order[fold.attempt.salt] if fold.attempt else 0
        passed += [
            step
            for step, record in fold.approvals.items()
            if record.payload.answer == "approved" and not record.payload.used
            if fold.order[record.salt] < began and not fold.is_effect(step)
        ]
    if passed:
        attempt.writer.owe(attempt.make(Forget(PASSED_BY, loose=tuple(passed))))


def passed_by(fold: RunFold) -> set[str]:
    """Only by the last attempt, since the next may come to them again."""
    began = fold.attempt.header.position if fold.attempt else 0
    notes = (r for r in fold.traces if r.payload.reason.endswith(PASSED_BY))
    return {step for r in notes if r.header.position >= began for step in r.payload.loose}


def describe(request: Approval) -> str:
    about, until = loads(request.action), request.expires_at and iso(request.expires_at)
    if request.wait == "sleep":
        return f"it sleeps until {until}."
    what = f"asks {about!r}" if request.wait == "question" else f"waits for {about!r}"
    return f"it {what}, until {until}." if until else f"it {what}."


def reply(attempt: Attempt, wanted: str, value: Raw, by: str) -> str:
    """Sends the answer to one question, once. Returns the question."""
    fold = attempt.fold

    def decide() -> list[Record[Any]]:
        asked = {
            approvals.approval_id(r): r for r in fold.waiting() if r.payload.wait == "question"
        }
        asked = {own: r for own, r in asked.items() if wanted in ("", own, r.step)}
        unanswered = {own: r for own, r in asked.items() if not arrived(fold, r)}
        if len(unanswered) > 1:
            choices = ", ".join(f"{own} ({loads(r.payload.action)!r})" for own, r in asked.items())
            raise InvalidInputError(f"Several questions are open. Choose with --id: {choices}.")
        if not asked:
            raise StateNotFoundError(f"The run {attempt.name!r} has no such open question.")
        if not unanswered:
            raise StateConflictError(
                "The question was answered already. Only the first answer counts."
            )
        own, request = unanswered.popitem()
        if attempt.log.clock.now() >= ends_at(request.payload):
            raise StateExpiredError(f"The question timed out at {iso(request.payload.expires_at)}.")
        return [attempt.make(Sent("", value, by, to=own), request.step)]

    commit = attempt.stream.append(decide)
    assert commit
    return str(loads(fold.approvals[commit.records[0].step].payload.action))


class _Wait:
    def __init__(self, steps: Steps, call: Call, request: Approval, seconds: float | None) -> None:
        self._steps, self._call, self._seconds = steps, call, seconds
        self._attempt, self._fold, self._clock = steps.attempt, steps.attempt.fold, steps.clock
        self._request = request

    def require_begun(self) -> None:
        """Code that forgot `await` would otherwise go straight on, to whatever was to wait."""
        # A task that is cancelled before it starts drops its coroutine too, but not in the caller.
        if not self._call.has_begun and current_branch() is self._call.branch:
            how = "In an `async def`, write `await` before run.sleep, run.wait_for and run.ask."
            self._steps.stop(InvalidInputError(f"{self._call.step!r} was not awaited. {how}"))

    async def run(self) -> Any:
        steps, call, fold = self._steps, self._call, self._fold
        if call.step not in fold.approvals:
            await self._look_back()
        await steps.replayed(call)  # Raises a time-out, or waits to be cancelled, as before.
        record = fold.approvals.get(call.step)
        if not record or record.payload.answer != "ended":
            if steps.replay.finished:
                await steps.wait_for_end(call)
                raise steps.advice.finished(call.path)
            record = await self._begin(record)
            try:
                record = await self._until_over(record)
            finally:
                steps.waited[call.step] = True
        if self._request.wait == "question":
            call.level.follow(call)  # A person has chosen this path.
        sent = fold.sent.get(record.payload.took)
        return loads(sent.payload.value, steps.secrets) if sent else None

    async def _look_back(self) -> None:
        """For a call that is not recorded, though another of its name is."""
        steps, call = self._steps, self._call
        if self._request.wait != "sleep":
            return await approvals.withdraw_stale(steps, call)
        # A sleep's length is often random, or worked out from the time. It is the same sleep.
        if not await steps.waiting.to_reach(call, call.level, call.path):
            call.level.adopt(call)

    async def _begin(self, record: Record[Approval] | None) -> Record[Approval]:
        steps, call = self._steps, self._call
        steps.require_going()
        await steps.blocking(call, self._attempt.lease.hold)
        steps.replay.work += 1
        steps.waited[call.step] = False
        if record and not record.payload.answer:
            return record
        steps.announce(call)
        until = 0 if self._seconds is None else to_milliseconds(self._clock.now() + self._seconds)
        request = replace(self._request, expires_at=until, occurrence=call.occurrence)
        record = self._attempt.make(request, call.step)
        await steps.blocking(call, partial(self._attempt.writer.store, record))
        return record

    async def _until_over(self, request: Record[Approval]) -> Record[Approval]:
        steps, call, clock = self._steps, self._call, self._clock
        began, until = clock.now(), ends_at(request.payload)
        least = 0.05 if self._attempt.log.backend.guarantees.local else 1
        await self._after_earlier_waits(request)
        while not await steps.blocking(call, partial(self._end, request, clock.now() >= until)):
            steps.require_going()
            self._require_wanted()
            left = max(until - clock.now(), 0)
            if left >= clock.longest_wait or until >= steps.deadline:
                if await steps.waiting.for_others_to_stop(call, min(left, least)):
                    raise self._pause(request)
            elif request.payload.wait == "sleep":
                await steps.sleep(call, left)
            else:
                await steps.sleep(call, min(left, max(least, (clock.now() - began) / 20)))
        record = self._fold.approvals[call.step]
        if record.payload.answer == "timed_out":
            call.started = began
            about = loads(record.payload.action)
            raise WaitTimeoutError(f"Nothing came for {about!r} by {iso(until)}.")
        return record

    def _end(self, request: Record[Approval], is_late: bool) -> bool:
        """Records the wait's end, if it has come. The time is read before the store is."""
        attempt, wanted = self._attempt, request.payload

        def decide() -> list[Record[Any]]:
            self._require_wanted()
            if sent := arrived(self._fold, request):
                ended = replace(wanted, answer="ended", took=sent.salt, by=sent.payload.by)
            elif is_late:
                ended = replace(wanted, answer="ended" if wanted.wait == "sleep" else "timed_out")
            else:
                return []
            return [attempt.make(ended, request.step)]

        if wanted.wait != "sleep":
            attempt.stream.refresh()
        # Two waits in one commit would both see the same value as free.
        with attempt.taking:
            if is_late or arrived(self._fold, request):
                attempt.writer.commit(decide)
        return bool(self._fold.approvals[request.step].payload.answer)

    async def _after_earlier_waits(self, request: Record[Approval]) -> None:
        """Several may be over when a run resumes. A race goes to the one that was over first."""
        steps, fold, clock = self._steps, self._fold, self._clock
        skips_time = clock.longest_wait == math.inf
        if skips_time:  # It ends at once, so the others must have begun.
            others = self._call.level.running
            await steps.waiting.for_lead(
                self._call, lambda: any(c.step not in steps.waited for c in list(others))
            )
        with self._attempt.stream.lock:
            own = _over_at(fold, request)
            if own > clock.now() and not skips_time:
                return
            waits = [
                (_over_at(fold, r), r.step) for r in fold.waiting() if r.step not in fold.loose
            ]
        if len(waits) > 1:
            _, before = max((wait for wait in waits if wait[0] < own), default=(0, ""))
            await steps.waiting.for_lead(
                self._call, lambda: bool(before) and not steps.waited.get(before)
            )

    def _require_wanted(self) -> None:
        """A step that timed out leaves its thread running, which must not take another's value."""
        if failed := next((c.frame for c in self._call.and_outer() if c.frame.failed), None):
            raise InvalidInputError(f"The step {failed.step!r} has failed, so its wait is off.")

    def _pause(self, request: Record[Approval]) -> RunPausedError:
        """A request for approval goes first, since a person is told only of the run's pause."""
        advice, wanted = self._steps.advice, request.payload
        with self._attempt.stream.lock:
            asked = [r for r in self._fold.waiting() if r.payload.wait == "approval"]
        if here := [r for r in asked if r.step in self._steps.waited]:
            return approvals.pause(advice, here[0])
        reason = "question" if wanted.wait == "question" else "waiting"
        return advice.pause(reason, describe(wanted), approvals.how_to_end(advice, request))
