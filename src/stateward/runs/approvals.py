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
from stateward.runs.branches import current_branch
from stateward.runs.ids import path_of
from stateward.runs.recorded import digest_of
from stateward.runs.steps import Steps
from stateward.values import as_json, dumps, loads
from stateward.values.references import named


def approval_id(record: Record[Approval]) -> str:
    """Differs as soon as the action does, so an answer cannot land on another request."""
    parts = [record.run, record.step, record.payload.action, record.payload.expires_at]
    return sha256(msgspec.json.encode(parts)).hexdigest()[:16]


def ask(steps: Steps, name: str, asked: Any, lifetime: float) -> str:
    """`run.approval`. A request for another action is another call, and withdraws the first."""
    attempt, approvals = steps.attempt, steps.attempt.fold.approvals
    # Stored as the person sees it. It is only shown and compared, so nothing is ever filled in.
    action = dumps(named(as_json(loads(dumps(asked)))))
    call = steps.new_call(name, digest_of(Approval(action, 0)))
    call.branch = current_branch()

    async def approved() -> str:
        if call.step not in approvals:
            if steps.replay.finished:
                raise steps.advice.finished(call.path)
            steps.announce(call)
            others = call.level.unreached.get(call.path, ())
            if stale := [s for s in others if s in approvals and not approvals[s].payload.answer]:
                attempt.writer.owe(attempt.make(Forget("its action changed", tuple(stale))))
        try:
            return require(attempt, steps.advice, call.step, action, lifetime, call.occurrence)
        finally:
            call.level.follow(call)  # A person has been asked about this path.

    return steps.carry_out(steps.claim(call), approved)


def require(
    attempt: Attempt, advice: Advice, step: str, action: Raw, lifetime: float, occurrence: int = 1
) -> str:
    """Returns who approved. Otherwise it raises, having asked if that was still to do."""
    now, record = attempt.log.clock.now(), attempt.fold.approvals.get(step)
    if record is None or not is_current(record.payload, action, now):
        request = Approval(action, to_milliseconds(now + lifetime), occurrence=occurrence)
        record = attempt.make(request, step)
        attempt.writer.store(record)
    approval = record.payload
    if approval.answer == "rejected":
        why = f": {approval.comment!r}" if approval.comment else "."
        raise ApprovalRejectedError(f"{approval.by!r} rejected {step!r}{why}")
    if approval.answer == "approved":
        if not approval.used:
            attempt.writer.store(attempt.make(replace(approval, used=True), step))
        return approval.by
    approve = advice.command("approve", "--id", approval_id(record))
    error = advice.pause(
        "approval",
        f"{step!r} needs approval by {iso(approval.expires_at)}.",
        f"Approve it, or add --reject:\n  {approve}",
        ApprovalNeededError,
    )
    assert isinstance(error, ApprovalNeededError)
    error.approval_id = approval_id(record)
    raise error


def is_current(approval: Approval, action: Raw, now: float) -> bool:
    """A no, and a yes that was acted on, hold for every replay."""
    settled = approval.used or approval.answer == "rejected"
    return approval.action == action and (settled or now < approval.expires_at)


def answer(
    attempt: Attempt, wanted: str, approved: bool, by: str, comment: str
) -> Record[Approval]:
    """`wanted` is a request's id or step. It can be left out if only one request waits."""

    def decide() -> list[Record[Any]]:
        requests = list(attempt.fold.approvals.values())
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
                f"{step!r} was already {approval.answer} by {approval.by!r}. That answer stands."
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
