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
from stateward.log.records import Approval, Record
from stateward.runs.advice import Advice
from stateward.runs.attempt import Attempt


def approval_id(record: Record[Approval]) -> str:
    """Differs as soon as the action does, so an answer cannot land on another request."""
    parts = [record.run, record.step, record.payload.action, record.payload.expires_at]
    return sha256(msgspec.json.encode(parts)).hexdigest()[:16]


def require(attempt: Attempt, advice: Advice, step: str, action: Raw, lifetime: float) -> str:
    """Returns who approved. Otherwise it raises, having asked if that was still to do."""
    now, record = attempt.log.clock.now(), attempt.fold.approvals.get(step)
    if record is None or not is_current(record.payload, action, now):
        record = attempt.make(Approval(action, to_milliseconds(now + lifetime)), step)
        attempt.record(record, critical=True)
    approval = record.payload
    if approval.answer == "rejected":
        why = f": {approval.comment!r}" if approval.comment else "."
        raise ApprovalRejectedError(f"{approval.by!r} rejected {step!r}{why}")
    if approval.answer == "approved":
        if not approval.used:
            attempt.record(attempt.make(replace(approval, used=True), step), critical=True)
        return approval.by
    approve = advice.command("approve", "--id", approval_id(record))
    pause = advice.pause(
        "approval",
        f"{step!r} needs approval by {iso(approval.expires_at)}.",
        f"Approve it, or add --reject:\n  {approve}",
    )
    error = ApprovalNeededError(pause.message, reason=pause.reason, remedy=pause.remedy)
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
            requests = [r for r in requests if wanted in (approval_id(r), r.step, r.step[:-2])]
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
