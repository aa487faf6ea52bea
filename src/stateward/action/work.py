"""`mode: run`: restore, run the command, save."""

import json
import os
import re
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from stateward._util.clock import as_datetime, seconds
from stateward.action import ending, hot, identity, pinned, report, shell
from stateward.action.job import WorkflowJob
from stateward.action.warm import Warm
from stateward.cli.output import say
from stateward.engine import Engine
from stateward.errors import InvalidInputError, RunPausedError, StatewardError
from stateward.github import results, runtime
from stateward.github.cache import replace_file
from stateward.memory.index import RunRow
from stateward.runs.attempt import Attempt
from stateward.runs.jobs import require_own
from stateward.runs.manager import Opening
from stateward.runs.results import secrets_of
from stateward.runs.retention import ENDED
from stateward.runs.run import Run
from stateward.shell.commits import Pin, give_way
from stateward.stores.artifact import ArtifactStore
from stateward.upkeep.workers import EARLIER, PROPOSED, continued_here, finished_by
from stateward.values import loads
from stateward.values.references import MissingSecretError

_RECENT = 100
_CUT_OFF = (75, 129, 130, 137, 143)
"""The exit statuses of an outage that could not be recorded, and of signals."""


def main(job: WorkflowJob) -> int:
    began = time.time()
    if not job.inputs.run:
        raise InvalidInputError("The action needs the input `run`: the command to run.")
    if job.inputs.cache_state and job.read_only:
        hot.restore(job)
    elif job.inputs.cache_state:
        say("`cache-state` is not used: this job can write, and an agent's job can fill the cache.")
    warm = Warm(job) if job.read_only else None
    if warm:
        warm.restore()
    proposals = warm.path if warm else ""
    with job.open(proposals) as engine:
        name, variables = _plan(job, engine, bool(warm and warm.from_this_run))
    if warm:
        variables |= {"STATEWARD_PROPOSALS": str(warm.path), "STATEWARD_UPLOADS": str(warm.waiting)}
    if limit := job.inputs.deadline:
        variables["STATEWARD_DEADLINE"] = as_datetime(began + seconds(limit)).isoformat()
    runtime.set_output("run-id", name)  # A command that is killed leaves no later chance.

    with ExitStack() as stack:
        if warm:
            stack.enter_context(warm.mirrored())
            variables |= stack.enter_context(identity.relayed())
        status = shell.run(job.inputs.run, job.environment() | variables, job.folder)
    with job.open(proposals) as engine:
        _upload_waiting(engine)
        row = _worked_on(job, engine, name, began)
        if row and row.name == name and row.state.status == "running" and status not in _CUT_OFF:
            status = _fail(engine, name, status) if status else _finish(engine, name)
            row = _worked_on(job, engine, name, began)
            if warm:
                warm.save()
        paused = bool(row and row.state.status == "paused")
        report.set_outputs(engine, name, row, bool(row and row.state.started < began))
        runtime.add_summary(report.of_run(engine, row) if row else report.of_no_run(engine))
        if row and paused and status == RunPausedError.exit_status:
            report.announce_pause(row)
            status = 0
        return ending.hand_on(job, engine, [row], status) if row and not warm else status


def post(job: WorkflowJob) -> int:
    """Runs also when the main step was killed. What that step saved is not saved twice."""
    if job.read_only and results.available():
        Warm(job).save()
    elif job.on_artifacts:
        with job.open() as engine:
            _upload_waiting(engine)
    if job.inputs.cache_state and job.read_only:
        hot.save(job)
    return 0


def _upload_waiting(engine: Engine) -> None:
    if isinstance(store := engine.log.backend.store, ArtifactStore):
        store.flush()


def _plan(job: WorkflowJob, engine: Engine, own_journal: bool) -> tuple[str, dict[str, str]]:
    """The run that the command is expected to work on, and how it is told."""
    inputs = job.inputs
    report.announce_store(job, engine)
    restarted = continued_here(engine.runs, job.number, job.continued) if job.was_dispatched else {}
    earlier = [number for numbers in restarted.values() for number in numbers]
    if name := (beside := _run_beside_the_continued(job, engine, earlier)):
        variables = {"STATEWARD_RUN": name}
    elif not inputs.series:
        name = inputs.run_id or "-".join(filter(None, (_stem(job, engine), inputs.name)))
        variables = {"STATEWARD_RUN": name}
    elif name := finished_by(engine.runs, job.series, _rerun(job, own_journal)):
        variables = {"STATEWARD_RUN": name}
    else:
        name = engine.runs.name_for(None, job.series)
        variables = {"STATEWARD_SERIES": job.series}
    variables[EARLIER] = json.dumps([*earlier, *_rerun(job, own_journal)])
    attempt = Attempt(engine.gate, name)
    require_own(attempt, "")
    variables |= pinned.check_out(attempt, is_restart=bool(beside))
    if "STATEWARD_SERIES" in variables and give_way(attempt, Pin(attempt, Path.cwd())):
        say(f"The run {name!r} began on another commit and has had no effect. It is abandoned.")
        name = engine.runs.name_for(None, job.series)
    if not (row := engine.run_row(name)):
        _require_wanted(job, engine, name, restarted)
    # A run that finished in a read-only job has kept no event, so it gets the restarted run's.
    others = [] if row and row.state.status not in ENDED else [job.continued, *restarted]
    names = filter(engine.run_row, [name, *others] if job.was_dispatched else [])
    events = (_own_event(job, engine.runs.read(each)) for each in names)
    variables |= next(filter(None, events), {})
    say(f"The run {name!r} is {row.state.status}." if row else f"The run {name!r} is new.")
    return name, variables


def _own_event(job: WorkflowJob, attempt: Attempt) -> dict[str, str]:
    """A dispatch that continues a run gives its command the event that the run began with."""
    origin = attempt.fold.origin.payload if attempt.fold.origin else None
    if not (origin and origin.workflow == runtime.workflow_file()):
        return {}
    try:
        if not (event := loads(origin.payload, secrets_of(attempt.log))):
            return {}
    except MissingSecretError as error:
        runtime.warn(f"The run {attempt.name!r} goes on without its own event. {error}")
        return {}
    path = job.folder / f"event-{os.urandom(4).hex()}.json"
    replace_file(path, json.dumps(event).encode())
    return {"GITHUB_EVENT_NAME": origin.event, "GITHUB_EVENT_PATH": str(path)}


def _require_wanted(job: WorkflowJob, engine: Engine, name: str, restarted: Iterable[str]) -> None:
    """A restart has another event, number and perhaps commit. An id made of these would be new."""
    is_derived = job.continued and job.continued in name
    if is_derived or not job.computes_run_id:
        return
    for meant in restarted:
        if engine.runs.row(meant).state.status not in ENDED:
            raise InvalidInputError(
                f"This workflow was started to continue the run {meant!r}, and its `run-id` would "
                f"begin the new run {name!r} instead. Give `workflow_dispatch` an input `run-id`, "
                "and write `run-id: ${{ inputs.run-id || … }}`."
            )


def _stem(job: WorkflowJob, engine: Engine) -> str:
    """A matrix is continued under the stem of its runs' ids, which may be no run itself."""
    if not (job.inputs.name and engine.run_row(job.continued)):
        return job.default_run
    found = re.match(r"gh-\d+(?=-|$)", job.continued)
    return found[0] if found else f"gh-{job.number}"


def _run_beside_the_continued(job: WorkflowJob, engine: Engine, earlier: list[str]) -> str:
    """A restart runs all of the workflow's jobs. A new run in any would repeat its effects."""
    inputs = job.inputs
    if inputs.run_id:
        return ""
    if inputs.series:
        return finished_by(engine.runs, job.series, earlier)
    names = ("-".join(filter(None, (f"gh-{number}", inputs.name))) for number in reversed(earlier))
    return next(filter(engine.run_row, names), "")


def _rerun(job: WorkflowJob, own_journal: bool) -> list[str]:
    """For `finished_by`: a re-run replays what its earlier attempts finished."""
    if os.environ.get("GITHUB_RUN_ATTEMPT", "1") == "1":
        return []
    return [job.number, ""] if own_journal else [job.number]


def _worked_on(job: WorkflowJob, engine: Engine, name: str, began: float) -> RunRow | None:
    """The command may have named a run of its own."""
    rows = engine.runs.rows(limit=_RECENT)
    recent = (row for row in rows if row.updated >= began)
    ours = [row for row in recent if row.actor.run == job.number or row.actor == PROPOSED]
    if ours and all(row.name != name for row in ours):
        return ours[0]
    return engine.run_row(name)


def _fail(engine: Engine, name: str, status: int) -> int:
    """Left running, the run would pass for interrupted, and keep the commit that is broken."""
    attempt = engine.runs.read(name)
    with suppress(StatewardError):
        if attempt.lease.join():
            attempt.lease.close("failed", "error", f"The job's command exited with {status}.")
    return status


def _finish(engine: Engine, name: str) -> int:
    """No single `stateward step` knows that it was the last. The command's success says so."""
    try:
        with Run(engine.runs, Opening(name=name, share="script")):
            return 0
    except RunPausedError as pause:
        return pause.exit_status
