"""Plans, keys and messages as users type them."""

import datetime
from pathlib import Path

import pytest
from support.cli import cli, cli_json
from support.tools import ROOT

from stateward.errors import InvalidInputError
from stateward.sync import Commit, Plan, Target

PLAN = (ROOT / "examples" / "version_bump" / "plan.yml").read_text()
DRY_RUN = ("sync", "start", "plan.yml", "--dry-run")


@pytest.fixture(autouse=True)
def allowlist(isolated, monkeypatch):
    Path(".github").mkdir()
    Path(".github/stateward.yml").write_text("sync:\n  targets: [Octo/*]\n  orchestrator: octo/hub")
    monkeypatch.setenv("GITHUB_REPOSITORY", "octo/app")


def test_a_plan_reads_the_same_however_it_was_saved():
    Path("plan.yml").write_text(PLAN)
    clean = cli_json(*DRY_RUN)
    assert [row["stage"] for row in clean] == [1, 2, 2, 2]
    typed = PLAN.replace("on_moved: replan", "On-Moved: Replan").replace("[library]", "library")
    typed = typed.replace("octo/api", "Octo/API").replace("pull_request", "pull-request")
    for encoding in ("utf-8-sig", "utf-16"):
        Path("plan.yml").write_bytes(typed.replace("\n", "\r\n\r\n").encode(encoding))
        assert cli_json(*DRY_RUN) == clean


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (PLAN, "", "plan.yml"),
        (PLAN, "targets: {}", "between 1 and 1,000 targets"),
        ("needs: [library]", "needs: [libary]", "api needs 'libary', which is not in the plan"),
        ("octo/library\n", "octo/library\n    needs: api\n", "in a circle"),
        ("octo/api", "https://github.com/octo/api", "Write it as OWNER/NAME"),
        ("  worker:", "  api:", "'api' is repeated"),
        ("  worker:", "  my worker:", "A target's name"),
        ("commit: *bump", "command: deploy", "needs a `compensation`"),
        ("commit: *bump", "commit: {}", "target worker: Object missing required field `message`"),
        ("commit: *bump", "branch: main", "exactly one of"),
        ("commit: *bump", "commit: {message: x}", "changes nothing"),
        ("commit: *bump", "commit: *bump\n    sha: abc123", "`sha` in full"),
        ("commit: *bump", "commit: *bump\n    branch: --force", "git does not allow"),
        ("title: Use", "title: " + "x" * 250, "256 characters of title"),
        ("path: pyproject.toml", "path: ../x", "not a plain path"),
        ("path: pyproject.toml", "path: .GitHub/workflows/ci.yml", "no plan may"),
        ("new: library==2.0.0", "new: true", "Expected `str`, got `bool`"),
        ("on_moved: replan", "on_move: replan", "unknown key `on_move`"),
        ("on_moved: replan", "timeout: soon", "not a duration"),
    ],
    ids=lambda text: text[:24],
)
def test_a_wrong_plan_is_refused_with_its_cause(old, new, message):
    Path("plan.yml").write_text(PLAN.replace(old, new))
    assert message.lower() in cli(*DRY_RUN, status=2).stderr.lower()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("targets: octo/api, octo/worker", "no brackets"),
        ("orchestrator: https://github.com/octo/hub", "Write it as OWNER/NAME"),
        ("commands: {go: {run: echo it's}}", "sync.commands.go cannot be split"),
        ("commands: {go: {run: ' '}}", "nothing to `run`"),
        ("commands: {go: {run: x, probe: ' '}}", "blank `probe`"),
        ('commands: {go: {run: ["x\\0"]}}', "NUL"),
        ("commands: {go: {run: x, env: 'A, B'}}", "no brackets"),
        ("commands: {go: {run: x, env: [A, B=1]}}", "number 2 is no name"),
        ("orchestrator: {repository: octo/hub, id: R_kgDO}", "is a number"),
        ("commands: {None: {run: x}}", "named `none`"),
    ],
)
def test_a_wrong_setting_is_refused_with_its_cause(setting, message):
    Path("plan.yml").write_text(PLAN)
    Path(".github/stateward.yml").write_text(f"sync:\n  {setting}")
    assert message in cli(*DRY_RUN, status=2).stderr


@pytest.mark.parametrize(
    "state",
    [b"bytes", {1: "a"}, datetime.date.min, float("nan"), "x" * 10_000_001],
    ids=lambda v: type(v).__name__,
)
def test_state_that_would_not_arrive_as_it_was_is_refused(state):
    plan = Plan({"a": Target("octo/a", commit=Commit("x", {"a": "b"}))}, state=state)
    with pytest.raises(InvalidInputError):
        plan.checked()


@pytest.mark.parametrize(
    "message", ["hello", "sw1.e30=.e30=", "sw1.a.b", "sw1." + "a" * 70_000], ids=len
)
def test_what_is_no_message_is_refused(message):
    assert "message" in cli("sync", "receive", "--message", message, status=2).stderr
    cli("sync", "reply", "--message", message, status=2)


def test_missing_things_are_named():
    Path("event.json").write_text('{"inputs": null}')
    assert "no message" in cli("sync", "receive", "--event", "event.json", status=2).stderr
    assert "no transaction nope" in cli("sync", "status", "nope", status=3).stderr


def test_rotation_keeps_the_old_key_until_it_is_finished(monkeypatch):
    def key(ring, *arguments, **options):
        monkeypatch.setenv("STATEWARD_SYNC_KEY", ring)
        return cli("sync", "key", *arguments, **options).stdout.strip()

    old = key("", "new")
    both = key(f"{old}\r\n", "rotate")
    new = key(both, "rotate", "--finish")
    assert both == f"{new},{old}" and new != old
    derived = [key(ring, "for", "octo/app") for ring in (new, old)]
    assert key(both, "for", "Octo/App").split(",") == derived
    assert key(old, "for", "octo/other") not in derived
    key(derived[0], "for", "octo/other", status=5)
