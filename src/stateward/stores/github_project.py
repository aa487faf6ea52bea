"""The Issues store, with each run also shown as an item on a Projects board.

The board is only a view. Nothing is read back from it, and a board that cannot be reached costs a
warning, never a commit.
"""

import hashlib
import os
import re
import threading
from collections.abc import Mapping
from typing import Any

from stateward._util.clock import Clock
from stateward.errors import InvalidInputError, StateAccessDeniedError, StatewardError
from stateward.github import runtime
from stateward.github.client import GitHubClient
from stateward.stores.github_issues.comments import clip
from stateward.stores.github_issues.issue import Issue
from stateward.stores.github_issues.store import IssuesStore, locate
from stateward.stores.pacing import Allowance
from stateward.stores.protocol import Note

_FIELDS = {"status": "Run status", "step": "Step", "checkpoint": "Last checkpoint"}
_COLOURS = {
    "running": "BLUE",
    "paused": "YELLOW",
    "failed": "RED",
    "finished": "GREEN",
    "abandoned": "GRAY",
}
_INTERVAL = 60


def connect(
    url: str, environment: Mapping[str, str] = os.environ, clock: Clock | None = None
) -> "ProjectStore":
    """`github-project://OWNER/REPO[/NUMBER]?project=7`, or `project=users/NAME/7`."""
    issue, options = locate(url, environment, clock, "project")
    board = re.fullmatch(
        r"(?:(?:https://[^/]+/)?(orgs|users)/([\w-]+)/(?:projects/)?)?(\d+)(?:/views/\d+)?/?",
        options.get("project", ""),
        re.ASCII,
    )
    if not board:
        issue.client.close()
        raise InvalidInputError(
            "The Projects store needs a board. Add ?project=7 for one of the repository's "
            "organisation, or ?project=orgs/NAME/7 or ?project=users/NAME/7."
        )
    client = GitHubClient.from_environment(
        token=environment.get("STATEWARD_PROJECT_TOKEN", ""),
        environment=environment,
        clock=clock,
        timeout=5,
        max_wait=0,
    )
    owner = board[2] or issue.client.repository.partition("/")[0]
    return ProjectStore(issue, Board(client, f"/{board[1] or 'orgs'}/{owner}", int(board[3])))


class Board:
    def __init__(self, client: GitHubClient, owner: str, number: int) -> None:
        self.client = client
        self._owner, self._project = owner, f"/projectsV2/{number}"
        self._path = owner + self._project
        self._fields: dict[str, Any] = {}
        self._items: dict[str, int] = {}

    def show(self, run: str, values: Mapping[str, str], issue_url: str) -> None:
        try:
            changes = [self._change(_FIELDS[key], text) for key, text in values.items()]
            item = self._items.get(run) or self._items.setdefault(run, self._item(run, issue_url))
            if fields := [change for change in changes if change["value"]]:
                self.client.patch(f"{self._path}/items/{item}", {"fields": fields}, idempotent=True)
        except StatewardError:
            # Someone may have removed the item or a field.
            self._fields, self._items = {}, {}
            raise

    def _change(self, name: str, text: str) -> dict[str, Any]:
        if not self._fields:
            listed = self.client.paginate(f"{self._path}/fields")
            self._fields = {field["name"].lower(): field for field in listed}
        if name.lower() not in self._fields:
            request: dict[str, Any] = {"name": name, "data_type": "text"}
            if name == _FIELDS["status"]:  # a board's columns can follow only a choice
                options = [{"name": s, "color": c, "description": ""} for s, c in _COLOURS.items()]
                request |= {"data_type": "single_select", "single_select_options": options}
            self._fields[name.lower()] = self.client.post(f"{self._path}/fields", request)
        field = self._fields[name.lower()]
        if field["data_type"] != "single_select":
            return {"id": field["id"], "value": clip(text, 250)}  # at most 1,024 bytes
        choices = {option["name"]["raw"].lower(): option["id"] for option in field["options"]}
        if text.lower() not in choices:
            runtime.warn(f"The board's field {name!r} has no option {text!r}. Add it to show it.")
        return {"id": field["id"], "value": choices.get(text.lower())}

    def _item(self, run: str, issue_url: str) -> int:
        # Found by a mark in its body, so that people may retitle it and stores may share a board.
        identity = f"{issue_url} {run}".encode(errors="surrogatepass")
        mark = f"<!-- stateward-run {hashlib.sha256(identity).hexdigest()[:32]} -->"
        for item in self.client.paginate(f"{self._path}/items"):
            body = (item.get("content") or {}).get("body") or ""
            if item["content_type"] == "DraftIssue" and mark in body:
                return int(item["id"])
        owner = self._owner
        if owner.startswith("/users/"):  # this one route takes the user's id
            owner = f"/user/{self.client.get(owner)['id']}"
        draft = {
            "title": " ".join(clip(run, 200).split()) or "(run)",
            "body": f"The state of this run is in {issue_url}.\n\n{mark}",
        }
        return int(self.client.post(f"{owner}{self._project}/drafts", draft)["id"])


class ProjectStore(IssuesStore):
    def __init__(self, issue: Issue, board: Board) -> None:
        super().__init__(issue)
        self._board, self._showing = board, threading.Lock()
        self._run_of: dict[str, str] = {}
        self._unshown: dict[str, dict[str, str]] = {}
        self._updates = Allowance(20)
        self._failed_at = 0.0

    def save(self, stream: str, expected: int, data: bytes, note: Note | None = None) -> None:
        super().save(stream, expected, data, note)
        with self._showing:
            if not note or not (run := note.run or self._run_of.get(stream)):
                return
            self._run_of[stream] = run
            if values := {key: text for key in _FIELDS if (text := getattr(note, key))}:
                self._unshown.setdefault(run, {}).update(values)
                now = self._clock.now()
                resting = now < self._failed_at + _INTERVAL
                if not resting and (note.status or self._updates.take(now, _INTERVAL)):
                    self._show()

    def close(self) -> None:
        with self._showing:
            self._show()
            self._unshown.clear()
            self._board.client.close()
        super().close()

    def _show(self) -> None:
        try:
            for run, values in tuple(self._unshown.items()):
                self._board.show(run, values, self._issue.url)
                del self._unshown[run]
        except StatewardError as error:
            if not self._failed_at:
                hint = (
                    " A workflow's own token cannot reach Projects: set STATEWARD_PROJECT_TOKEN."
                    if isinstance(error, StateAccessDeniedError)
                    else ""
                )
                runtime.warn(f"The state is saved, but the board is not up to date: {error}{hint}")
            self._failed_at = self._clock.now()
