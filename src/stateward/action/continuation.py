"""Starts the workflow again for a run that paused only because its job had to end.

The cap counts workflow runs dispatched in a row. The count is in the store, where only a trusted
job can write, and it follows the chain even if an agent renames its run at every link.
"""

import os
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import Struct

from stateward._util.wording import count
from stateward.action.job import WorkflowJob
from stateward.action.report import CONTINUED
from stateward.cli.output import say
from stateward.engine import Engine
from stateward.errors import InvalidInputError, StateAccessDeniedError, StateNotFoundError
from stateward.github import runtime
from stateward.github.client import GitHubClient
from stateward.log.entries import Table
from stateward.memory.index import RunRow
from stateward.stores.artifact.scope import own_file, workflow_file

_TRIGGER = "on: {workflow_dispatch: {inputs: {run-id: {required: false}}}}"


class _Link(Struct):
    count: int
    by: str
    """The workflow run that dispatches it."""
    sent: bool = False


def continue_paused(job: WorkflowJob, engine: Engine, rows: list[RunRow]) -> None:
    """`rows` are the runs that this workflow run changed."""
    paused = [r for r in rows if r.state.status == "paused" and r.state.reason in CONTINUED]
    dispatched = os.environ.get("GITHUB_EVENT_NAME") == "workflow_dispatch"
    if not job.inputs.max_continuations or not (paused or dispatched):
        return
    place = os.environ.get("GITHUB_WORKFLOW_REF") or os.environ.get("GITHUB_WORKFLOW", "")
    table = Table(engine.log, "continuations", place, "continuation")
    links = msgspec.convert(table.read(), dict[str, _Link])
    ended = {row.name for row in rows if row not in paused}
    table.remove(lambda name: name in ended, "ended")
    if not paused:
        return
    row = paused[0]
    link = links.get(row.name)
    if not (link and link.by == job.number):
        counts = [link.count] if link else [other.count for other in links.values()]
        link = _Link(max(counts, default=0) + 1 if dispatched else 1, job.number)
    if link.sent:
        return say(f"The continuation of {row.name!r} was dispatched before.")
    if link.count > job.inputs.max_continuations:
        table.remove(lambda name: name == row.name, "ended")
        return runtime.warn(
            f"The run {row.name!r} stays paused after {count(link.count - 1, 'continuation')}. "
            "Start the workflow again, or raise `max-continuations`."
        )
    table.put(row.name, link)
    if _dispatch(job, row):
        table.put(row.name, _Link(link.count, link.by, sent=True))
        say(f"Dispatched continuation {link.count} of the run {row.name!r}.")
    for other in paused[1:]:
        if _inputs(job, other) != _inputs(job, row):
            runtime.warn(f"The run {other.name!r} stays paused: a job continues only one run.")


def _inputs(job: WorkflowJob, row: RunRow) -> dict[str, str]:
    """None are needed where the workflow itself names the work."""
    if row.state.series or row.name == job.inputs.run_id != job.continued:
        return {}
    # Each job of a matrix adds its own name to the default.
    return {"run-id": job.default_run if row.name.startswith(f"{job.default_run}-") else row.name}


def _dispatch(job: WorkflowJob, row: RunRow) -> bool:
    event = runtime.event()
    # A pull request's own branch would run its version of the workflow, with the secrets.
    # GITHUB_BASE_REF will not do: it is empty for a review.
    base = event["pull_request"]["base"]["ref"] if "pull_request" in event else ""
    body: dict[str, Any] = {"ref": base or os.environ.get("GITHUB_REF_NAME", "")}
    inputs = _inputs(job, row)
    if os.environ.get("GITHUB_EVENT_NAME") == "workflow_dispatch":
        spelled = {
            k: v if isinstance(v, str) else msgspec.json.encode(v).decode()
            for k, v in (event.get("inputs") or {}).items()
            if v is not None
        }
        inputs = spelled | inputs
    if inputs:
        body["inputs"] = inputs
    try:
        with GitHubClient.from_environment() as client:
            actions = f"/repos/{client.repository}/actions"
            file = own_file(os.environ) or workflow_file(client.get(f"{actions}/runs/{job.number}"))
            client.post(f"{actions}/workflows/{quote(file, safe='')}/dispatches", body)
        return True
    except StateAccessDeniedError as error:
        problem = f"{error} Add `actions: write` under this job's `permissions:`."
    except (InvalidInputError, StateNotFoundError) as error:
        problem = f"{error} The workflow needs the trigger `{_TRIGGER}`."
    runtime.warn(f"The run {row.name!r} stays paused: it cannot be continued. {problem}")
    return False
