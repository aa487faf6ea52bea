"""What the issue lists."""

import base64
import difflib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct

from stateward.errors import InvalidInputError, StateAccessDeniedError, StateNotFoundError
from stateward.log.records import Approval
from stateward.proposals.kinds.pull_request import FileChange, PullRequest
from stateward.proposals.kinds.repository import Repository
from stateward.runs.disclosure import LEFT_OUT
from stateward.runs.handles import RunHandle
from stateward.runs.ids import TRANSACTIONS
from stateward.runs.manager import Runs
from stateward.runs.standing import RETRIED, Need, Standing
from stateward.upkeep import due
from stateward.upkeep.restarts import Restarts
from stateward.values import loads, to_json

_UNREADABLE = (KeyError, TypeError, UnicodeError, msgspec.ValidationError)
_REFUSED = (InvalidInputError, StateAccessDeniedError, StateNotFoundError)


class Entry(Struct, kw_only=True):
    key: str
    """The same for as long as the same thing is needed, and never for a later try."""
    kind: str
    run: str = ""
    cause: str
    details: dict[str, str] = {}
    """What to look up, by its label."""
    in_full: Callable[[], tuple[str, str]] | None = None
    """The language and the text of what is to be approved."""
    is_secret: bool = True
    """Whether any of the above comes from the store."""
    workflow_run: str = ""
    started_by: str = ""
    actions: tuple[str, ...] = ()
    settle: Callable[[Any, str, str], object] | None = None
    """Takes one of `actions`, the rest of the comment, and its author."""


def of_runs(runs: Runs, repository: Repository, restarts: Restarts) -> Iterator[Entry]:
    for run in due.open_runs(runs):
        is_ours = run.row.actor.repository.lower() in ("", repository.name.lower())
        if not (run.needs and is_ours):
            continue
        attempt = runs.read(run.row.name)
        origin, record = restarts.origin(attempt), attempt.fold.origin
        is_transaction = run.row.name.startswith(TRANSACTIONS)
        for need in runs.standing(run.row, purpose="request").needs:
            if is_transaction and need.kind != "approval":
                continue  # Only its orchestrator can settle the rest.
            was_cut_off = run.status == "running" or run.reason in RETRIED
            if origin and was_cut_off and (run.due or run.due_at):
                continue  # Its next attempt may find the answer by itself.
            if origin and need.kind == "stuck" and restarts.is_busy(origin):
                continue
            entry = _entry(RunHandle(runs, run.row.name), run, need, repository)
            if is_transaction:
                entry.actions = tuple(action for action in entry.actions if action != "abandon")
            if record:
                entry.workflow_run = record.header.actor.run
                entry.started_by = record.header.actor.user
            yield entry


def _entry(handle: RunHandle, run: Standing, need: Need, repository: Repository) -> Entry:
    # Under a new key, the comment is struck that shows what is now withheld, or offers answers
    # that no longer fit, as when a request has expired.
    is_withheld = bool(need.withheld) or LEFT_OUT in need.cause
    entry = Entry(
        key=" ".join([handle.id, need.id, *need.actions]) + " withheld" * is_withheld,
        kind=need.kind,
        run=handle.id,
        cause=need.cause,
        details={"Arguments": need.arguments, "Idempotency key": need.key},
        actions=need.actions,
        settle=lambda action, text, by: handle.settle(need.id, action, text, by=by),
    )
    if need.kind == "approval" and need.record and isinstance(need.record.payload, Approval):
        action = loads(need.record.payload.action)
        entry.details = {"To approve": to_json(action)}
        entry.in_full = partial(_in_full, repository, action)
    elif need.kind in ("paused", "failed"):
        entry.details = {"Advice": run.remedy}
    return entry


def _in_full(repository: Repository, action: Any) -> tuple[str, str]:
    with suppress(*_UNREADABLE, *_REFUSED):
        if list(action) == ["kind", "arguments"] and action["kind"] == "pull_request":
            request = msgspec.convert(action["arguments"], PullRequest)
            heading = f"Open a pull request: {request.title}\n\n{request.body}".split("\n")
            diffs = (line for file in request.files for line in _diff(repository, file))
            # The changes come first, so that no long description can push them out of sight.
            return "diff", "\n".join([*diffs, "", *(f"# {line}" for line in heading)])
    return "json", to_json(action, indent=2)


def _diff(repository: Repository, file: FileChange) -> Iterator[str]:
    before = ""
    if file.was:
        blob = repository.client.get(f"{repository.path}/git/blobs/{file.was}")
        before = base64.b64decode(blob["content"]).decode()
    state = "deleted" if file.content is None else "changed" if file.was else "new"
    yield f"=== {file.path} ({state}{', executable' * file.executable})"
    old, new = before.split("\n"), (file.content or "").split("\n")
    yield from list(difflib.unified_diff(old, new, lineterm=""))[2:]
