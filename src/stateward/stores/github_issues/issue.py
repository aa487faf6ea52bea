"""The issue that holds a store: finding it, reading its comments, and adding one."""

from collections import deque
from typing import Any

import httpx

from stateward._util.clock import iso, timestamp
from stateward.errors import StateAccessDeniedError, StateServiceUnavailableError
from stateward.github.client import GitHubClient, RateLimitedError
from stateward.github.transport import body_of

LABEL = "stateward-state"
# Just under GitHub's limits on creating content: 80 a minute and 500 an hour.
_CREATIONS = {60: 75, 3600: 480}
# A comment can appear a moment after the time that it bears.
_OVERLAP = 5
_LONG_ANSWER = 10


class Issue:
    """Without a number, it is the repository's first issue with the label."""

    def __init__(self, client: GitHubClient, repository: str, number: int, writers: set[str]):
        self.client, self.number = client, number
        self.url = self.body = ""
        self._repository = f"/repos/{repository}"
        self._writers = {login.lower() for login in writers}
        self._since = self._etag = ""
        self._created: deque[float] = deque(maxlen=max(_CREATIONS.values()))

    @property
    def _path(self) -> str:
        return f"{self._repository}/issues/{self.number}"

    def find(self) -> bool:
        if not self.url:
            found = [self.client.get(self._path)] if self.number else self._labelled()
            if not found:
                return False
            issue = min(found, key=lambda issue: issue["number"])
            self.number, self.url, self.body = (
                issue["number"],
                issue["html_url"],
                issue["body"] or "",
            )
            if issue["user"]:
                self._writers.add(issue["user"]["login"].lower())
        return True

    def create(self) -> None:
        """Writers that race each open an issue, and all then use the first."""
        if self.find():
            return
        label = self._label()
        # Labelled as it is opened, or a later issue could be found first. Gitea takes an id.
        labels = [LABEL if "node_id" in label else label["id"]]
        request = {"title": "Stateward state", "labels": labels}
        opened = self.client.post(f"{self._repository}/issues", request)
        if not opened["labels"]:
            raise StateAccessDeniedError(
                f"This token may not label issues. Put the number of {opened['html_url']} in the "
                "store's URL: github-issues://OWNER/REPO/NUMBER."
            )
        if not self.client.clock.soon(self.find, 6, 0.1):
            raise StateServiceUnavailableError(f"{opened['html_url']} is not listed yet.")
        if opened["number"] != self.number:
            spare = {"state": "closed", "body": f"The state is in #{self.number}."}
            self.client.patch(
                f"{self._repository}/issues/{opened['number']}", spare, idempotent=True
            )

    def news(self) -> tuple[list[Any], tuple[str, str]]:
        """The writers' comments that may be new or changed, and a mark to pass to `skip_to`."""
        path = f"{self._path}/comments"
        query = {"per_page": "100"} | ({"since": self._since} if self._since else {})
        # GitHub does not charge for a reply that says "no change".
        headers = {"If-None-Match": self._etag} if self._etag else {}
        reply = self.client.request("GET", path, params=query, headers=headers, allow={304})
        if reply.status_code == 304:
            return [], (self._since, self._etag)
        comments, etag = body_of(reply), reply.headers.get("etag", "")
        if "next" in reply.links:
            comments = self._all_pages(reply)
        mark = self._since, etag
        # An ETag belongs to one query, so the query moves on only when its answer has grown long.
        if len(comments) >= _LONG_ANSWER:
            since = iso(max(timestamp(comment["updated_at"]) for comment in comments) - _OVERLAP)
            # A full page stays the same when a comment is added after it.
            mark = since, etag if since == self._since and len(comments) < 100 else ""
        return [comment for comment in comments if self._is_writers(comment)], mark

    def _all_pages(self, first: httpx.Response) -> list[Any]:
        """A deletion moves comments to earlier pages, so those are asked for again, last first."""
        pages = [first]
        while following := pages[-1].links.get("next"):
            pages.append(self.client.request("GET", following["url"]))
        for page in pages[-2::-1]:
            headers = {"If-None-Match": tag} if (tag := page.headers.get("etag")) else {}
            again = self.client.request("GET", str(page.url), headers=headers, allow={304})
            if again.status_code != 304:
                pages.append(again)
        return list({each["id"]: each for page in pages for each in body_of(page)}.values())

    def skip_to(self, mark: tuple[str, str] = ("", "")) -> None:
        self._since, self._etag = mark

    def add(self, body: str) -> int:
        self._wait_to_create()
        try:
            comment = self.client.post(f"{self._path}/comments", {"body": body})
        except StateAccessDeniedError as error:
            if "2500 comments" not in str(error):
                raise
            raise StateAccessDeniedError(
                f"{self.url} is full: GitHub allows an issue 2,500 comments. Move the state to "
                "another issue or store with `stateward copy`, and run `stateward gc` more often."
            ) from error
        if not self._is_writers(comment):
            self.delete(comment["id"])
            login = comment["user"]["login"]
            raise StateAccessDeniedError(
                f"{login} is not a writer of {self.url}, so readers would ignore this commit. "
                f"Add ?writers={login} to the store's URL, wherever it is used."
            )
        return int(comment["id"])

    def delete(self, comment: int) -> None:
        path = f"{self._repository}/issues/comments/{comment}"
        self.client.request("DELETE", path, idempotent=True, allow={404})

    def describe(self, body: str) -> None:
        self._wait_to_create()
        self.client.patch(self._path, {"body": body}, idempotent=True)
        self.body = body

    def _is_writers(self, comment: Any) -> bool:
        return (comment["user"] or {}).get("login", "").lower() in self._writers

    def _labelled(self) -> list[Any]:
        query = {"labels": LABEL, "state": "all"}
        return [
            issue
            for issue in self.client.paginate(f"{self._repository}/issues", query)
            # Gitea ignores a label that does not exist, and lists every issue.
            if not issue.get("pull_request") and LABEL in (each["name"] for each in issue["labels"])
        ]

    def _label(self) -> Any:
        path = f"{self._repository}/labels"

        def first() -> Any:
            labels = [label for label in self.client.paginate(path) if label["name"] == LABEL]
            return min(labels, key=lambda label: label["id"], default=None)

        if label := first():
            return label
        request = {"name": LABEL, "color": "ededed", "description": "Holds an agent's state"}
        made = body_of(self.client.request("POST", path, json=request, allow={422}))
        if not (label := first()):
            raise StateServiceUnavailableError(f"The label {LABEL} could not be created.")
        # GitHub refuses a second label of one name. Gitea accepts it, then finds neither's issues.
        if made.get("id", label["id"]) != label["id"]:
            self.client.delete(f"{path}/{made['id']}", idempotent=True)
        return label

    def _wait_to_create(self) -> None:
        clock = self.client.clock
        for span, most in _CREATIONS.items():
            wait = (
                self._created[-most] + span - clock.monotonic() if len(self._created) >= most else 0
            )
            if wait > 60:
                raise RateLimitedError(
                    f"GitHub allows about 500 comments an hour. Try again in {wait:.0f} seconds.",
                    retry_after=wait,
                )
            clock.sleep(max(0, wait))
        self._created.append(clock.monotonic())
