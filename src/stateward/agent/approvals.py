"""Approvals on GitHub, for any run: posting what it intends, and taking `/approve` or `/reject`.

This is for a trusted job. What is posted comes from the stored request, which is what a yes binds.
"""

import base64
import difflib
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import msgspec

from stateward import config
from stateward._util.clock import iso
from stateward.agent.events import Event
from stateward.agent.runner import LAST_STEP, started
from stateward.agent.text import clean
from stateward.engine import Engine
from stateward.errors import (
    InvalidInputError,
    StateAccessDeniedError,
    StateConflictError,
    StateExpiredError,
    StateNotFoundError,
)
from stateward.github.runtime import code
from stateward.log.records import Approval, Record
from stateward.memory.types import AgentContext
from stateward.proposals.apply import Application
from stateward.proposals.checks import Rules
from stateward.proposals.kinds.comment import post
from stateward.proposals.kinds.markdown import Marker, inert
from stateward.proposals.kinds.pull_request import FileChange, PullRequest
from stateward.proposals.kinds.repository import Repository
from stateward.runs.approvals import approval_id
from stateward.runs.manager import Opening
from stateward.runs.run import Run
from stateward.values import loads, to_json

_COMMAND = re.compile(r"\s*/(approve|reject)(?:\s+`?([0-9a-f]{6,})`?)?(?:\s+(.*))?", re.I | re.S)
_REQUEST = re.compile(r"approval/(\w+)/(.+)")
_INBOX = "approval/inbox"
_MOST_SHOWN = 50_000
_MOST_POSTED = 10  # For one run. A read-only job can ask without end.
_NO = (InvalidInputError, StateAccessDeniedError, StateNotFoundError)


class Answer(NamedTuple):
    message: str
    run: str = ""
    """Set if this comment decided the run's request."""


def is_answer(event: Event) -> bool:
    """An edit is none: others can edit a maintainer's comment."""
    new = str(event) == "issue_comment.created" and not event.by_bot
    return new and bool(_COMMAND.fullmatch(event.comment))


class Approvals:
    def __init__(self, engine: Engine, repository: Repository) -> None:
        engine.log.require_writable("Handling approvals")
        self._engine, self._runs, self._repository = engine, engine.runs, repository

    def paused(self) -> list[str]:
        return [r.name for r in self._runs.rows(status="paused") if r.state.reason == "approval"]

    def announce(self, name: str) -> Iterator[str]:
        """Posts each waiting request once, and yields where."""
        attempt, now = self._runs.read(name), self._engine.log.clock.now()
        start = started(attempt)
        for record in attempt.fold.waiting()[-_MOST_POSTED:]:
            if now < record.payload.expires_at:
                number, key = (start and start.event.number) or self._inbox(), approval_id(record)
                topic = f"approval/{key}/{quote(name, safe='')}"
                yield post(self._repository, number, self._request(record), topic, key)["url"]

    def answer(self, event: Event) -> Answer:
        command = _COMMAND.fullmatch(event.comment)
        assert command
        if not self._may_write(event.sender):
            # Not in a comment, or anybody could have the bot post at will.
            return Answer(f"{event.sender} has no write access, so the answer is ignored.")
        verb, wanted, why = command[1].lower(), (command[2] or "").lower(), command[3] or ""
        try:
            name, request = self._meant(event, wanted)
            approved, by = verb == "approve", event.sender
            record = self._runs.answer(name, request, approved=approved, by=by, comment=why.strip())
            answer = Answer(f"The request {request} is {record.payload.answer} by {by}.", name)
        except (StateConflictError, StateExpiredError, *_NO) as error:
            answer = Answer(str(error))
        self.reply(event, answer.message, "answer")
        return answer

    def reply(self, event: Event, text: str, stage: str) -> None:
        """One comment for each answer, which each later stage replaces."""
        topic, key = f"answer/{event.comment_id}", f"{stage}{event.comment_id}"
        post(self._repository, event.number, inert(text), topic, key)

    def perform(self, name: str) -> tuple[list[str], int]:
        """Applies a read-only run's proposals once they are answered. Also gives an exit status."""
        fold = self._runs.read(name).fold
        if fold.waiting() or not fold.unperformed():
            return [], 0
        rules = config.section(self._engine.config.proposals, Rules, "proposals")
        again = "stateward agent approvals" + self._engine.options
        application = Application(self._runs, rules, AgentContext(), command=again)
        report = application.carry_on(name)
        if LAST_STEP in fold.results and [run.reason for run in report.runs] == ["proposed"]:
            # An agent does not wait for its proposals, so nothing is left of its run.
            with Run(self._runs, Opening(name=name)):
                pass
        effects = [effect for run in report.runs for effect in run.effects]
        done = [f"Done: {effect['kind']} {to_json(effect['result'])}" for effect in effects]
        return [*done, *report.refused], report.exit_status if report.refused else 0

    def workflow_of(self, name: str) -> str:
        attempt = self._runs.read(name).fold.attempt
        return attempt.header.actor.workflow if attempt else ""

    def dispatch(self, name: str, workflow: str) -> str:
        """Starts the workflow of a run that still has code to run, or else says how to go on."""
        attempt, repository = self._runs.read(name), self._repository
        if not attempt.found or attempt.found.state.reason not in ("approval", "proposed"):
            return ""
        if attempt.fold.waiting():
            return "The run waits for another approval."
        client, path = repository.client, f"{repository.path}/actions/workflows"
        inputs = {} if attempt.found.state.series else {"run-id": name}
        with suppress(*_NO):
            for each in client.paginate(path, key="workflows") if workflow else ():
                if workflow in (each["name"], each["path"]):
                    ref = client.get(repository.path)["default_branch"]
                    client.post(f"{path}/{each['id']}/dispatches", {"ref": ref, "inputs": inputs})
                    return f"The workflow {workflow!r} was started, to continue the run."
        return self._runs.advice(attempt).resume()

    def _may_write(self, login: str) -> bool:
        path = f"{self._repository.path}/collaborators/{quote(login, safe='')}/permission"
        try:
            return self._repository.client.get(path)["permission"] in ("owner", "admin", "write")
        except StateNotFoundError:
            return False

    def _meant(self, event: Event, wanted: str) -> tuple[str, str]:
        """Only a request that stood above the answer. A later one cannot have been read."""
        asked = [
            (unquote(found[2]), found[1])
            for comment, marker in self._repository.marked(f"/issues/{event.number}/comments")
            if (found := _REQUEST.fullmatch(marker.topic))
            and comment["id"] < event.comment_id
            and found[1].startswith(wanted)
        ]
        if not asked:
            raise StateNotFoundError("There is no such request for approval here.")
        paused, now = set(self.paused()), self._engine.log.clock.now()
        waiting = [
            (name, approval_id(record))
            for name in dict.fromkeys(name for name, _ in asked if name in paused)
            for record in self._runs.read(name).fold.waiting()
            if (name, approval_id(record)) in asked and now < record.payload.expires_at
        ]
        if len(waiting) > 1:
            ids = ", ".join(request for _, request in waiting)
            raise InvalidInputError(f"Several requests wait. Name one of them: {ids}.")
        return (waiting or asked)[-1]

    def _inbox(self) -> int:
        """The issue for runs that have none of their own."""
        repository = self._repository
        for issue, marker in repository.marked("/issues", state="open"):
            if marker.topic == _INBOX:
                return int(issue["number"])
        body = f"{Marker(_INBOX, [])}\nRuns with no issue of their own ask for approval here."
        issue = {"title": "Stateward: requests for approval", "body": body}
        return int(repository.client.post(f"{repository.path}/issues", issue)["number"])

    def _request(self, record: Record[Approval]) -> str:
        key, action = approval_id(record), loads(record.payload.action)
        language, shown = "json", to_json(action, indent=2)
        with suppress(KeyError, TypeError, UnicodeError, msgspec.ValidationError, *_NO):
            if list(action) == ["kind", "arguments"] and action["kind"] == "pull_request":
                language, shown = "diff", self._patch(action["arguments"])
        # Characters that reorder or hide text could make one action read as another.
        shown = "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in shown)
        lines = clean(shown).split("\n")
        # Indented, no line of it can close the block.
        block = "\n".join(re.sub(r"^(?= {0,3}```)", "    ", line) for line in lines)
        cut = "**This is only its start.** `stateward audit RUN --values` shows all.\n\n"
        return (
            f"The run {code(record.run)} needs approval for {code(record.step[:200])}:\n\n"
            f"```{language}\n{block[:_MOST_SHOWN]}\n```\n\n{cut * (len(block) > _MOST_SHOWN)}"
            f"Someone with write access can answer `/approve {key}` or `/reject {key} WHY`, "
            f"until {iso(record.payload.expires_at)}."
        )

    def _patch(self, arguments: Any) -> str:
        request = msgspec.convert(arguments, PullRequest)
        heading = f"Open a pull request: {request.title}\n\n{request.body}".split("\n")
        diffs = (line for file in request.files for line in self._diff(file))
        # The changes come first, so that no long description can push them out of sight.
        return "\n".join([*diffs, "", *(f"# {line}" for line in heading)])

    def _diff(self, file: FileChange) -> Iterator[str]:
        before = ""
        if file.was:
            blob = self._repository.client.get(f"{self._repository.path}/git/blobs/{file.was}")
            before = base64.b64decode(blob["content"]).decode()
        state = "deleted" if file.content is None else "changed" if file.was else "new"
        yield f"=== {file.path} ({state}{', executable' * file.executable})"
        old, new = before.split("\n"), (file.content or "").split("\n")
        yield from list(difflib.unified_diff(old, new, lineterm=""))[2:]
