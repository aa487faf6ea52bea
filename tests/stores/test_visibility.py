import json
from pathlib import Path

import pytest
from support.cli import cli
from support.fake_github import Reply
from support.git import bare, commit, git
from support.settings import KEY

from stateward.action.job import Inputs, WorkflowJob
from stateward.errors import EncryptionKeyError, StateServiceUnavailableError
from stateward.stores.visibility import is_public

REPOSITORY = "/repos/{owner}/{repo}"


def save(*options, **expected):
    return cli("state", "save", "k", "--source", "s", *options, input="1", **expected)


@pytest.fixture
def origin(monkeypatch):
    """A job in a public repository, whose secret was never set."""
    Path("event.json").write_text(json.dumps({"repository": {"private": False}}))
    monkeypatch.setenv("GITHUB_EVENT_PATH", str(Path("event.json").absolute()))
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("STATE_ENCRYPTION_KEY", "")
    path = bare("origin.git")
    monkeypatch.chdir(commit("work", {".github/stateward.yml": "{}"}))
    git(".", "remote", "add", "origin", str(path))
    return path


@pytest.fixture
def api(github, monkeypatch):
    github.route("GET", REPOSITORY, authenticate=False)(
        lambda request: {"private": request.args["repo"] != "open"}
    )
    for name, value in github.environment().items():
        monkeypatch.setenv(name, value)
    return github


def test_plain_state_is_refused_by_every_route_and_fails_the_doctor(origin, monkeypatch):
    assert "STATE_ENCRYPTION_KEY" in save(status=5).stderr
    save("--store", "sqlite:///../plain.db")
    assert "is public" in cli("copy", "sqlite:///../plain.db", "git+origin", status=5).stderr
    assert git(origin, "for-each-ref") == ""
    assert "problem key: The repository is public" in cli("doctor", status=1).stdout

    monkeypatch.setenv("PATH", "/usr/bin:/bin")  # A job changes it.
    with pytest.raises(EncryptionKeyError):
        WorkflowJob(Inputs(store="sqlite:///../plain.db")).open("proposals.jsonl")


def test_a_key_lets_it_be_written_and_a_sealed_store_be_copied(origin, monkeypatch):
    monkeypatch.setenv("STATE_ENCRYPTION_KEY", KEY)
    save()
    cli("doctor")
    monkeypatch.delenv("STATE_ENCRYPTION_KEY")
    cli("copy", "git+origin", "sqlite:///../sealed.db")
    git(origin, "branch", "-D", "stateward")
    cli("copy", "sqlite:///../sealed.db", "git+origin")


def test_so_does_saying_that_the_state_may_be_public(origin):
    Path(".github/stateward.yml").write_text("state_persistence: {encryption: {enabled: false}}")
    save()
    assert "warning key: The repository is public" in cli("doctor").stdout


@pytest.mark.parametrize(
    "url",
    [
        "git+{server}/octo/{name}.git",
        "git+git@127.0.0.1:octo/{name}",
        "github-issues://octo/{name}/1",
    ],
)
def test_outside_actions_github_is_asked_and_a_private_answer_is_remembered(api, url):
    for _ in range(2):
        assert is_public(url.format(server=api.url, name="open"))
        assert not is_public(url.format(server=api.url, name="closed"))
    assert len(api.requests) == 3


def test_no_answer_is_not_taken_for_private(api):
    api.route("GET", REPOSITORY)(lambda request: Reply(429, "Slow down", {"Retry-After": 600}))
    with pytest.raises(StateServiceUnavailableError, match="did not say"):
        is_public("github-issues://octo/open")
