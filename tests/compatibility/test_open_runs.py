"""A run that the first release left unfinished goes on, or pauses with a remedy that works.

Either way, it repeats nothing. open_runs/ has the programs, and what stored their runs.
"""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from compatibility.open_runs import commands
from compatibility.open_runs.commands import FIXTURES
from support.cli import cli, cli_json, process
from support.models import ModelServer
from support.sync_world import World

import stateward
from stateward import stores
from stateward.cli import root

PAUSED = stateward.RunPausedError.exit_status


class Stored:
    """Puts a fixture's store, and the outside world as it then was, in the working folder."""

    def __init__(self, name):
        commands.lay_out()
        cli("copy", FIXTURES / f"{name}.archive", "sqlite:///.stateward/state.db")
        shutil.copy(FIXTURES / f"{name}.txt", "world.log")
        self.before = len(Path("world.log").read_text().splitlines())

    def new_work(self):
        """It also checks that no effect has changed its idempotency key, or shared one."""
        lines = Path("world.log").read_text().splitlines()
        keys = {tuple(line.rsplit(" ", 1)) for line in lines if line.startswith("key ")}
        assert len(keys) == len(dict(keys)) == len({key for _, key in keys})
        return [line for line in lines[self.before :] if not line.startswith("key ")]


def follow(message, choice=""):
    """Runs the first remedy that a pause printed, or the first that ends with `choice`."""
    offered = re.findall(r"^ +stateward ((?:resolve|approve) .*)$", message, re.MULTILINE)
    chosen = [words for words in map(shlex.split, offered) if not choice or choice in words]
    assert chosen, message
    cli(*chosen[0])


def assert_finished(name):
    assert [run["status"] for run in cli_json("runs")] == ["finished"]
    cli("verify")
    cli("logs", name)


FETCHED = ["fetch c", "report fetch a, fetch d, fetch b, fetch c"]
WHAT_IS_LEFT = {
    "retried_step": ["second quote", "report quote, charge, second quote"],
    "retried_effect": ["report charge"],
    "declined": ["report invoice"],
    "declined-compacted": ["report invoice"],
    "checkpoint_arguments": FETCHED,
    "checkpoint_lambda": FETCHED,
    "checkpoint_inner_effect": FETCHED,
    "checkpoint_inner_effect-compacted": FETCHED,
    "probe_done": ["report quote"],
    "probe_not_done": ["charge", "report quote"],
    "unfinished_step": ["ship lamp", "report pay lamp, ship lamp"],
}


@pytest.mark.parametrize("collected", [False, True])
@pytest.mark.parametrize("fixture", WHAT_IS_LEFT)
def test_a_killed_run_does_only_what_was_left(fixture, collected):
    stored, name = Stored(fixture), fixture.removesuffix("-compacted")
    if collected:
        cli("gc", "--older-than=0")
    cli(*commands.python(name))
    assert stored.new_work() == WHAT_IS_LEFT[fixture]
    assert_finished(name)


@pytest.mark.parametrize("name", ["retried_step", "retried_effect", "declined", "fallback"])
def test_a_call_that_failed_may_fail_again(name):
    stored = Stored(name)
    Path("trouble").touch()
    cli(*commands.python(name))
    assert stored.new_work() == WHAT_IS_LEFT.get(name, ["report refund"])
    assert_finished(name)


def test_a_refunded_order_is_not_shipped_when_its_failed_step_would_now_succeed():
    stored = Stored("fallback")
    result = CliRunner().invoke(root, commands.python("fallback"), catch_exceptions=False)
    assert set(stored.new_work()) <= {"reserve", "report refund"}
    if result.exit_code == PAUSED:
        assert "refund" in result.stderr
        follow(result.stderr)
    else:
        assert stored.new_work() == ["report refund"]
        assert_finished("fallback")


@pytest.mark.parametrize(
    ("name", "choice", "left"),
    [
        ("doubt_done", "--done", ["report quote"]),
        ("doubt_not_done", "--not-done", ["charge", "report quote"]),
        ("approval", "", ["deploy", "report True, deploy"]),
    ],
)
def test_a_run_that_needs_a_person_pauses_and_its_remedy_works(name, choice, left):
    stored = Stored(name)
    pause = cli(*commands.python(name), status=PAUSED)
    assert stored.new_work() == []
    follow(pause.stderr, choice)
    cli(*commands.python(name))
    assert stored.new_work() == left
    assert_finished(name)


@pytest.mark.parametrize(
    ("name", "answer", "left"),
    [
        ("doubt_not_done", ["resolve", "--not-done"], ["charge", "report quote"]),
        ("approval", ["approve"], ["deploy", "report True, deploy"]),
    ],
)
def test_a_person_can_answer_before_the_run_is_started_again(name, answer, left):
    stored = Stored(name)
    cli(*answer, name)
    cli(*commands.python(name))
    assert stored.new_work() == left


def test_shell_steps_give_back_their_output_and_files():
    stored = Stored("shell")
    build, upload, announce, tidy = commands.SHELL_STEPS
    assert [process(*step).stdout for step in (build, upload)] == ["built\n", "uploaded\n"]
    follow(process(*announce, status=PAUSED).stderr, "--not-done")
    assert stored.new_work() == []
    assert [process(*step).stdout for step in (announce, tidy)] == ["", "1.2\n"]
    assert stored.new_work() == ["announce", "tidy"]
    assert_finished("shell")


def test_an_agent_pays_for_no_finished_call_and_gets_its_files_back(monkeypatch):
    monkeypatch.setenv("MODEL_API_KEY", "unused")
    stored = Stored("agent")
    with ModelServer(commands.REPLIES) as server:
        cli(*commands.agent(server))
    (request,) = server.requests
    results = [message["content"] for message in request["messages"] if message["role"] == "tool"]
    assert len(results) == 6 and "look up version failed" in results[0]
    assert stored.new_work() == ["check two"]
    assert cli_json("state", "load", "chore:next")["value"] == "2"
    assert_finished("agent")


@pytest.mark.parametrize("read_only_first", [False, True])
def test_a_file_of_proposals_is_applied_once_and_its_run_goes_on(read_only_first, monkeypatch):
    stored = Stored("proposals")
    shutil.copy(FIXTURES / "proposals.jsonl", "p.jsonl")
    if read_only_first:
        with monkeypatch.context() as job:
            job.setenv("STATEWARD_PROPOSALS", "p.jsonl")
            cli(*commands.python("proposals"), status=PAUSED)
    for _ in range(2):
        cli("apply", "p.jsonl", "--kinds", "programs.py", "--allow", "release")
    cli(*commands.python("proposals"))
    assert stored.new_work() == ["release 2", "report release 2"]
    with stateward.open() as state:
        assert [version.value for version in state.memory.history("next")] == [2]
    assert_finished("proposals")


@pytest.mark.parametrize(
    ("name", "status", "deeds"),
    [
        ("applying", "applied", ["do t0", "do t1", "do t2"]),
        ("compensating", "compensated", ["do t0", "do t1", "undo t1", "undo t0"]),
    ],
)
def test_a_transaction_whose_target_was_killed_comes_to_its_end(name, status, deeds):
    def store(repository):
        url = f"sqlite:///{(short := repository.removeprefix('octo/'))}.db"
        if (archive := FIXTURES / f"{name}-{short}.archive").exists():
            cli("copy", archive, url)
        return stores.connect(url)

    world, outside = World(store=store), json.loads((FIXTURES / f"{name}.json").read_text())
    world.ring, world.history = [commands.SYNC_KEY], list(map(tuple, outside["history"]))
    world.heads.update(outside["heads"])
    assert world.status("x").status == name
    world.settle()
    assert world.check("x", world.plan()).status == status
    assert [f"{verb} {target}" for _, target, verb in world.history] == deeds
    assert world.errors == []
    for opened in world.stores.values():
        opened.close()
