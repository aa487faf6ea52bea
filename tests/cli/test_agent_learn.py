import json
import subprocess
import sys
from pathlib import Path

import pytest
from support.cli import cli, cli_json, process
from support.fake_github import FakeGitHub
from support.issues import as_export, history

NEW = [
    {"number": 901, "title": "editor crashes on start", "body": None},
    {"number": 900, "title": "\x1b[2J完全无关", "body": ""},
]


@pytest.fixture(autouse=True)
def files(isolated, monkeypatch):
    monkeypatch.setenv("STATEWARD_ENCODER", "off")
    Path("history.json").write_text(json.dumps(as_export(history()) + NEW))
    Path("new.json").write_text(json.dumps(NEW))


def test_learns_then_classifies_until_the_source_is_revoked():
    assert "agent learn" in cli("agent", "classify", "new.json", status=3).stderr
    assert "Skipped 2 unlabelled" in cli("agent", "learn", "history.json").stdout
    learned = cli_json("agent", "learn", "-", input=Path("history.json").read_bytes())
    assert learned["labels"] == {"bug": 30, "feature": 30, "question": 30}

    crash, other = cli_json("agent", "classify", "new.json")
    assert crash == {"number": 901, "label": "bug", "confidence": crash["confidence"], "sure": True}
    assert crash["confidence"] > 0.9
    assert (other["number"], other["sure"]) == (900, False)
    table = cli("agent", "classify", "new.json").stdout
    assert "完全无关" in table and "\x1b" not in table
    assert cli_json("agent", "classify", "-", input="[]") == []

    cli("source", "revoke", learned["source"])
    cli("agent", "classify", "new.json", status=5)


def test_another_machine_classifies_from_a_git_branch(tmp_path, monkeypatch):
    subprocess.run(["git", "init", "-q", "--bare", "remote.git"], check=True)
    store = ["--store", f"git+{(tmp_path / 'remote.git').as_uri()}"]
    cli("agent", "learn", "history.json", *store)
    here = cli_json("agent", "classify", "new.json", *store)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "elsewhere"))
    assert json.loads(process("agent", "classify", "new.json", "--json", *store).stdout) == here


def test_labels_can_be_chosen():
    only = ["--label", "Bug", "--label", "feature"]
    assert list(cli_json("agent", "learn", "history.json", *only)["labels"]) == ["bug", "feature"]
    crash, _ = cli_json("agent", "classify", "new.json", "--label", "feature")
    assert (crash["label"], crash["sure"]) == ("feature", False)
    assert crash["confidence"] < 0.5
    assert "bug, feature" in cli("agent", "classify", "new.json", "--label", "x", status=2).stderr


def test_learns_straight_from_the_repository(monkeypatch):
    with FakeGitHub() as github:
        for name, value in github.environment().items():
            monkeypatch.setenv(name, value)
        with github.client() as client:
            for issue in history(6):
                fields = {"title": issue.title, "labels": issue.labels}
                client.post(f"/repos/{github.repository}/issues", fields)
        assert cli_json("agent", "learn")["labels"] == {"bug": 2, "feature": 2, "question": 2}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give a FILE"),
        (["absent.json"], "Cannot read absent.json"),
        (["new.json"], "two labels"),
        (["history.json", "--repo", "a/b"], "not both"),
        (["history.json", "--label", "typo"], "'typo'"),
    ],
)
def test_bad_input_keeps_what_was_learned(arguments, message):
    cli("agent", "learn", "history.json")
    assert message in cli("agent", "learn", *arguments, status=2).stderr
    assert cli_json("agent", "classify", "new.json")[0]["sure"]


def test_names_the_extra_when_it_is_missing():
    code = "import sys; sys.modules['numpy'] = None; from stateward.cli import main; main()"
    command = [sys.executable, "-c", code, "agent", "learn", "history.json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "'learn'" in done.stderr
