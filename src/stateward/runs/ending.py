"""How an attempt ends: the run's status, and which failures the next attempt tries again."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from stateward._observe import telemetry
from stateward._util import forks
from stateward._util.redact import storable, summary
from stateward.config import cache_folder
from stateward.errors import RunFencedError, RunPausedError, StateUnavailableError, StatewardError
from stateward.github import runtime
from stateward.log.records import RunStatus
from stateward.runs import waits
from stateward.runs.lease import AUTOMATIC
from stateward.runs.signals import Terminated
from stateward.runs.standing import CTRL_C, ROUTINE, WAITS
from stateward.runs.steps import Steps
from stateward.values import fingerprint

if TYPE_CHECKING:
    from stateward.runs.manager import Runs


def end(
    steps: Steps,
    runs: Runs,
    finish: bool,
    raised: BaseException | None,
    own_pause: RunPausedError | None,
) -> None:
    """Raises if the run did not end as its code thinks: a pause was swallowed, or doubt is left."""
    attempt = steps.attempt
    if forks.inherited(attempt):
        return
    attempt.lease.let_go()
    error = None if isinstance(raised, SystemExit) and not raised.code else raised
    if isinstance(error, RunFencedError):
        return
    if (stopped := steps.replay.stopped) and not _is_interruption(error):
        error = error if isinstance(error, RunPausedError) else stopped
    if attempt.lease.epoch or attempt.lease.postponed:
        if error is None and not finish:
            return attempt.writer.flush()
        error = error or _doubt(steps) or _other_items(steps)
        error = _close(steps, runs, error, by_hand=error is own_pause)
    elif finish and error is None and runs.gate.log.actor.run:
        with suppress(OSError):
            replay_mark(runs, attempt.name).touch()
    if error and error is not raised:
        raise error


def replay_mark(runs: Runs, name: str) -> Path:
    """Exists once this job has replayed the finished run to its end, which stores nothing."""
    ours = runs.gate.log.actor
    digest = fingerprint([runs.gate.log.namespace, name, ours.run, ours.attempt, ours.job])
    return Path(os.environ.get("RUNNER_TEMP") or cache_folder(), f"stateward-replayed-{digest}")


def _close(
    steps: Steps, runs: Runs, error: BaseException | None, by_hand: bool
) -> BaseException | None:
    attempt = steps.attempt
    status, reason, message, remedy = _outcome(steps, error)
    if error and status != "finished":
        _release(steps, error, status, reason, by_hand)
    if status == "paused" and reason in WAITS:
        waits.note_passed_by(steps, reason)
    if error and status == "failed":
        remedy = _after_failure(steps, error)
    try:
        attempt.lease.close(status, reason, message, remedy)
    except StatewardError as failure:
        if error is None:
            raise
        telemetry.logger("runs").warning("The run's end was not recorded: %s", failure)
    if status == "paused" and reason not in ROUTINE:
        attempt.log.notifier.alert("paused", f"{message}\n{remedy}")
    if status == "finished":
        runs.finished(attempt)
    return error


def _doubt(steps: Steps) -> RunPausedError | None:
    fold = steps.attempt.fold
    # A proposed effect is for `apply` to settle, and it keeps the run open until it has.
    proposed = {} if steps.attempt.writer.trusted else fold.proposals
    for intent in list(fold.intents.values()):
        if intent.step not in proposed:
            return steps.advice.in_doubt(intent, "The run came to its end without a result for it.")
    return None


def _other_items(steps: Steps) -> RunPausedError | None:
    try:
        steps.held.require_none_cut_short()
    except RunPausedError as pause:
        return pause
    return None


def _release(
    steps: Steps, error: BaseException, status: RunStatus, reason: str, by_hand: bool
) -> None:
    body = steps.replay.body
    if steps.replay.share == "script":
        return  # The script may catch the failure, and go on.
    if status == "failed":
        failed = body.release(error)
    elif by_hand or reason in ("interrupted", "unavailable"):
        failed = body.release(error, otherwise="last")  # As after "try again later".
    else:
        failed = []
    steps.failures.release(body, failed)


def _after_failure(steps: Steps, error: BaseException) -> str:
    step, advice = steps.failures.step_of(error, innermost=False), steps.advice
    if steps.replay.share != "all" or not steps.replay.recorded.has_failed(step):
        return advice.resume()
    stays = (
        f"An effect has followed the failure of {step!r}, so the next attempt fails in the same "
        f"way. {advice.try_again(step)}"
    )
    error.add_note(stays)
    return advice.resume(stays)


def _is_interruption(error: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return any(map(_is_interruption, error.exceptions))
    return isinstance(error, Terminated) or not isinstance(error, Exception | SystemExit | None)


def _outcome(steps: Steps, error: BaseException | None) -> tuple[RunStatus, str, str, str]:
    if error is None or (isinstance(error, RunPausedError) and error.reason == "finished"):
        return "finished", *steps.attempt.shortfall, ""
    if isinstance(error, RunPausedError):
        remedy = storable(error.remedy or steps.advice.resume())
        return "paused", storable(error.reason), storable(error.message), remedy
    if isinstance(error, StateUnavailableError):
        return "paused", "unavailable", summary(error), steps.advice.resume()
    if _is_interruption(error):
        # A runner sends the same signal when its job times out, and a worker's is meant for it.
        is_attended = not (runtime.in_actions() or os.environ.get(AUTOMATIC))
        by_hand = isinstance(error, KeyboardInterrupt) and is_attended
        return (
            "paused",
            "interrupted",
            CTRL_C if by_hand else "The run was interrupted.",
            steps.advice.resume(),
        )
    step = steps.failures.step_of(error)
    return "failed", "error", f"{step!r} failed with " * bool(step) + summary(error), ""
