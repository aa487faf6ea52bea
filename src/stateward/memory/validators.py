"""Sources that are asked, at each release, whether they still say the same.

A validator is chosen by the part of the source's id before the colon. It is given the rest, and
returns the source's present version, or None if the source is gone. If it cannot tell, it raises.
"""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from stateward.errors import InvalidInputError, StateNotFoundError

Validator = Callable[[str], str | None]

_WAIT = 30


def file(path: str) -> str | None:
    """`file:PATH`, from the working directory: the file's content."""
    if not os.path.isfile(path):
        return None
    with open(path, "rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def git(name: str) -> str | None:
    """`git:REF:PATH`, in the repository of the working directory: the object's id."""
    import subprocess

    def resolve(revision: str) -> str:
        command = ["git", "rev-parse", "--verify", "--quiet", "--end-of-options", revision]
        done = subprocess.run(command, capture_output=True, timeout=_WAIT, check=False)
        if done.returncode > 1:
            raise OSError(done.stderr.decode(errors="replace").strip())
        return done.stdout.decode().strip()

    if found := resolve(name):
        return found
    ref = name.partition(":")[0]
    if not resolve(f"{ref}^{{tree}}"):
        raise OSError(f"this clone does not have {ref!r}; fetch it")
    return None


def github_issue(name: str) -> str | None:
    """`github-issue:OWNER/REPO#N`: its title and body."""
    issue = _github(name, "issues")
    text = issue and f"{issue['title']}\n{issue.get('body') or ''}"
    return text and hashlib.sha256(text.encode(errors="replace")).hexdigest()


def github_pr(name: str) -> str | None:
    """`github-pr:OWNER/REPO#N`: its head commit."""
    pull = _github(name, "pulls")
    return str(pull["head"]["sha"]) if pull else None


def _github(name: str, kind: str) -> Any:
    from stateward.github.client import GitHubClient

    match = re.fullmatch(r"([\w-][\w.-]*/(?!\.\.?#)[\w.-]+)#(\d+)", name, re.ASCII)
    if not match:
        raise InvalidInputError(f"{name!r} is not of the form OWNER/REPO#NUMBER.")
    with GitHubClient.from_environment(max_wait=0) as client:
        try:
            return client.get(f"/repos/{match[1]}/{kind}/{match[2]}")
        except StateNotFoundError:
            return None


def etag(url: str) -> str | None:
    """`etag:URL`: the ETag that a HEAD request gets."""
    from stateward._util.connections import http_client

    with http_client(_WAIT) as client:
        response = client.head(url, follow_redirects=True)
    if response.status_code in (404, 410):
        return None
    if not response.is_success or "etag" not in response.headers:
        raise OSError(f"the server answered {response.status_code}, with no ETag to go by")
    return str(response.headers["etag"])


BUILT_IN: Mapping[str, Validator] = {
    "file": file,
    "git": git,
    "github-issue": github_issue,
    "github-pr": github_pr,
    "etag": etag,
}


def outside_workspace(source: str) -> bool:
    """For sources that an untrusted party names: each reader would open that file."""
    scheme, _, path = source.partition(":")
    workspace = os.path.join(os.path.realpath(os.getcwd()), "")
    return scheme == "file" and not os.path.realpath(path).startswith(workspace)


def withdrawn_by(event: Mapping[str, Any]) -> list[str]:
    """The sources that a GitHub event takes away. Most events take none."""
    try:
        repository, action = event["repository"]["full_name"], event.get("action")
        if action == "deleted" and "comment" in event:
            return [f"github-comment:{repository}#{event['comment']['id']}"]
        if action in ("deleted", "transferred") and "issue" in event:
            return [f"github-issue:{repository}#{event['issue']['number']}"]
    except (KeyError, TypeError) as error:
        raise InvalidInputError("That is not the payload of a repository's event.") from error
    return []
