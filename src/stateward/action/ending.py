"""How a trusted job hands its open runs on: to a continuation, to upkeep, or to a person."""

from contextlib import suppress

from stateward.action import continuation
from stateward.action.job import WorkflowJob
from stateward.cli.output import say
from stateward.engine import Engine
from stateward.errors import RunPausedError, StatewardError
from stateward.github import runtime
from stateward.github.attempts import Workflows
from stateward.github.client import GitHubClient
from stateward.github.workflows import UPKEEP
from stateward.memory.index import RunRow
from stateward.runs.ids import TRANSACTIONS
from stateward.runs.retention import ENDED
from stateward.upkeep.restarts import Restarts, outdated

PATIENCE = 150
"""How long upkeep waits for a run that is nearly due. Its next round may be hours away."""


def hand_on(job: WorkflowJob, engine: Engine, rows: list[RunRow], status: int) -> int:
    """`rows` are the runs that this workflow run changed. Returns the job's exit status."""
    runs, still_open = engine.runs, [row.name for row in rows if row.state.status not in ENDED]
    others = [] if job.on_artifacts else _due_here(engine, still_open)
    issues = {row.name: number for row in rows if (number := outdated(runs, row))}
    if not (still_open or others or issues):
        continuation.forget_ended(job, engine, rows)
        return status
    with GitHubClient.from_environment(token=runtime.token() or "none") as client:
        workflows = Workflows(client)
        has_upkeep = not job.on_artifacts and _has_upkeep(workflows)
        restarts = Restarts(runs, workflows, say)
        for name, number in issues.items():
            restarts.start_anew(name, number)
        if not status and (has_upkeep or job.inputs.mode == "apply"):
            continuation.continue_paused(job, engine, rows, restarts, has_upkeep)
        left = [
            runs.standing(runs.row(name)) for name in still_open if name not in restarts.started
        ]
        soon = engine.log.clock.now() + PATIENCE
        is_due = any(r.due or 0 < r.due_at <= soon for r in left)
        is_proposed = any(name.startswith(TRANSACTIONS) for name in still_open)
        if has_upkeep and (others or is_due or is_proposed or any(run.needs for run in left)):
            # A workflow run that a job's token started may fire no `workflow_run` event.
            try:
                workflows.dispatch(UPKEEP)
            except StatewardError as error:
                runtime.warn(f"{UPKEEP} goes on from here at its next scheduled time. {error}")
    # A failure has made its own job red.
    unheard = [run for run in left if run.needs and run.status != "failed"]
    if status or has_upkeep or not unheard:
        return status
    lines = [f"The run {run.row.name!r} needs a person. {run.needs[0].cause}" for run in unheard]
    if engine.log.notifier.alert("needs_person", "\n".join(lines[:20])):
        return 0
    message = f"The run {unheard[0].row.name!r} needs a person, and nothing else would tell one."
    how = "" if job.on_artifacts else f", or add {UPKEEP} with `stateward init --upkeep`"
    runtime.annotate("error", f"{message} Set STATEWARD_WEBHOOK{how}.", title="Paused")
    return RunPausedError.exit_status


def _has_upkeep(workflows: Workflows) -> bool:
    with suppress(StatewardError):
        if runtime.token():
            return workflows.is_active(UPKEEP)
    return (runtime.workspace() / ".github" / "workflows" / UPKEEP).exists()


def _due_here(engine: Engine, ours: list[str]) -> list[str]:
    """Other runs of this workflow, which upkeep has left alone for as long as it was busy."""
    runs, own = engine.runs, engine.log.actor.workflow
    rows = (row for status in ("running", "paused") for row in runs.rows(status=status))
    here = (row for row in rows if row.name not in ours and row.actor.workflow == own)
    return [row.name for row in here if runs.standing(row).due]
