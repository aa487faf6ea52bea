"""Approvals: a person's yes covers one exact action, once, until it expires."""

from hashlib import sha256
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from stateward._util.clock import iso, to_milliseconds
from stateward.errors import (
    ApprovalNeededError,
    ApprovalRejectedError,
    InvalidInputError,
    StateConflictError,
    StateExpiredError,
    StateNotFoundError,
)
from stateward.log.records import Approval, Forget, Record
from stateward.runs.advice import Advice
from stateward.runs.attempt import Attempt
from stateward.runs.branches import current_branch, running_loop
from stateward.runs.calls import Call
from stateward.runs.ids import path_of
from stateward.runs.recorded import digest_of
from stateward.runs.steps import Steps
from stateward.values import as_json, dumps, loads
from stateward.values.references import named

LIFETIME = 7 * 86400
"""Of a request that is not made by `run.approval`, whose caller can choose."""


def approval_id(record: Record[Approval]) -> str:
    """Differs as soon as the action does, so an answer cannot land on another request."""
    parts = [record.run, record.step, record.payload.action, float(record.payload.expires_at)]
    return sha256(msgspec.json.encode(parts)).hexdigest()[:16]


def ask(
    steps: Steps,
    name: str,
    asked: Any,
    lifetime: float,
    *,
    awaited: bool = False,
    is_aside: bool = False,
) -> Any:
    """`run.approval`. A request for another action is another call, and withdraws the first.

    A framework has tasks of its own, so a caller that awaits this says whether it has company.
    """
    attempt, approvals = steps.attempt, steps.attempt.fold.approvals
    action = action_of(asked)
    call = steps.new_call(name, digest_of(Approval(action, 0)))
    call.branch, call.awaited = current_branch(), awaited
    is_aside = is_aside if awaited else call.is_aside()

    async def approved() -> str:
        if call.step not in approvals:
            if steps.replay.finished:
                await steps.wait_for_end(call)
                raise steps.advice.finished(call.path)
            steps.announce(call)
            await withdraw_stale(steps, call)
        try:
            request = _request(attempt, call.step, action, lifetime, call.occurrence)
            has_company = is_aside or len(call.level.running) > 1 or call.level.has_work_ahead()
            # A plain function on an event loop would hold up the very tasks it waits for.
            if has_company and (awaited or not running_loop()) and not request.payload.answer:
                await _let_others_go_on(steps, call, request)
            return _answer_to(attempt, steps.advice, approvals.get(call.step, request))
        finally:
            call.level.follow(call)  # A person has been asked about this path.
            if record := approvals.get(call.step):
                steps.comments[call.path] = record.payload.comment

    return steps.carry_out(steps.claim(call), approved)


async def _let_others_go_on(steps: Steps, call: Call, request: Record[Approval]) -> None:
    """A pause stops every branch, so it comes only once the others have stopped by themselves."""
    attempt = steps.attempt
    interval = 0.05 if attempt.log.backend.guarantees.local else 1
    steps.waited[call.step] = False
    try:
        while not attempt.fold.approvals.get(call.step, request).payload.answer:
            steps.require_going()
            if await steps.waiting.for_others_to_stop(call, interval):
                return
            await steps.blocking(call, attempt.stream.refresh)
    except BaseException:
        pause(steps.advice, request)  # It sticks, or a time limit would get the code past it.
        raise
    finally:
        steps.waited[call.step] = True


def action_of(asked: Any) -> Raw:
    """Stored as the person sees it. It is only shown and compared, so nothing is ever filled in."""
    return dumps(named(as_json(loads(dumps(asked)))))


async def withdraw_stale(steps: Steps, call: Call) -> None:
    """Takes back the unanswered requests of this name that the code no longer makes."""
    attempt, level = steps.attempt, call.level

    def stale() -> tuple[str, ...]:
        waiting = (record.step for record in attempt.fold.waiting())
        return tuple(step for step in waiting if step in level.unreached.get(call.path, ()))

    if call.path in level.unreached and stale() and not steps.replay.finished:
        await steps.waiting.to_reach(call, level, call.path)
        if gone := stale():
            attempt.writer.owe(attempt.make(Forget("its action changed", gone)))


def commands(advice: Advice, request: Record[Approval]) -> list[str]:
    """Each of these ends the wait."""
    wanted, own = request.payload, ("--id", approval_id(request))
    match wanted.wait:
        case "approval":
            return [advice.command("approve", *own, *no) for no in ((), ("--reject",))]
        case "question":
            return [advice.command("answer", *own, "--text", "ANSWER")]
        case "value":
            send = advice.plain("send", advice.run, loads(wanted.action))
            return [f"echo '\"VALUE\"' | {send}"]
    return []


def how_to_end(advice: Advice, request: Record[Approval]) -> str:
    verbs = {
        "approval": "Approve it, or add --reject",
        "question": "Answer it",
        "value": "Send it, as JSON",
    }
    first = commands(advice, request)[:1]
    return f"{verbs[request.payload.wait]}:\n  {first[0]}" if first else ""


def require(attempt: Attempt, advice: Advice, step: str, action: Raw, lifetime: float) -> str:
    """Returns who approved. Otherwise it raises, having asked if that was still to do."""
    return _answer_to(attempt, advice, _request(attempt, step, action, lifetime))


def _request(
    attempt: Attempt, step: str, action: Raw, lifetime: float, occurrence: int = 1
) -> Record[Approval]:
    now, record = attempt.log.clock.now(), attempt.fold.approvals.get(step)
    if record is None or not is_current(record.payload, action, now):
        request = Approval(action, to_milliseconds(now + lifetime), occurrence=occurrence)
        record = attempt.make(request, step)
        attempt.writer.store(record)
    return record


def _answer_to(attempt: Attempt, advice: Advice, record: Record[Approval]) -> str:
    step, approval = record.step, record.payload
    if approval.answer == "rejected":
        why = f": {approval.comment!r}" if approval.comment else "."
        raise ApprovalRejectedError(f"{approval.by!r} rejected {step!r}{why}")
    if approval.answer == "approved":
        if not approval.used:
            attempt.writer.store(attempt.make(replace(approval, used=True), step))
        return approval.by
    raise pause(advice, record)


def pause(advice: Advice, request: Record[Approval]) -> ApprovalNeededError:
    what = f"{request.step!r} needs approval by {iso(request.payload.expires_at)}."
    error = advice.pause("approval", what, how_to_end(advice, request), ApprovalNeededError)
    assert isinstance(error, ApprovalNeededError)
    error.approval_id = approval_id(request)
    return error


def is_current(approval: Approval, action: Raw, now: float) -> bool:
    """A no, and a yes that was acted on, hold for every replay."""
    settled = approval.used or approval.answer == "rejected"
    return approval.action == action and (settled or now < approval.expires_at)


def answer(
    attempt: Attempt, wanted: str, approved: bool, by: str, comment: str
) -> Record[Approval]:
    """`wanted` is a request's id or step. It can be left out if only one request waits."""

    def decide() -> list[Record[Any]]:
        requests = [r for r in attempt.fold.approvals.values() if r.payload.wait == "approval"]
        if wanted:
            names = {r: (approval_id(r), r.step, path_of(r.step)) for r in requests}
            requests = [record for record in requests if wanted in names[record]]
        waiting = [record for record in requests if not record.payload.answer]
        if len(waiting) > 1:
            choices = ", ".join(f"{approval_id(r)} ({r.step!r})" for r in waiting)
            raise InvalidInputError(f"Several requests wait. Choose with --id: {choices}.")
        if not requests:
            raise StateNotFoundError(f"The run {attempt.name!r} has no such request for approval.")
        step, approval = (record := (waiting or requests)[-1]).step, record.payload
        if approval.answer:
            raise StateConflictError(
                f"{step!r} was already {approval.answer} by {approval.by!r}. That is final."
            )
        if attempt.log.clock.now() >= approval.expires_at:
            raise StateExpiredError(
                f"The request for {step!r} expired at {iso(approval.expires_at)}. Continue the "
                "run, and it asks again."
            )
        word = "approved" if approved else "rejected"
        return [attempt.make(replace(approval, answer=word, by=by, comment=comment), step)]

    commit = attempt.stream.append(decide)
    assert commit
    return commit.records[0]
