"""A run is pinned to its commit."""

import os
import shutil
from pathlib import Path

import pytest
from support.cli import cli, cli_json
from support.git import commit, git
from support.steps import AS_SOMEONE, WAIT, follow, lines, script, step
from support.tools import wait_until

from stateward.config import cache_folder
from stateward.shell.caller import Caller

TEST = ("test", "cat app; echo x >> ../ran")


@pytest.fixture(autouse=True)
def checkout(store, monkeypatch):
    """Steps in this process have no calling shell, whatever started the tests."""
    monkeypatch.setattr(Caller, "_found", ("", [], None))
    commit(".", {"app": "old"})


def head():
    return git(".", "rev-parse", "--short=12", "HEAD")


def nightly(name, text, *options, status=0):
    return cli("step", name, "--series", "n", *options, "--", "sh", "-c", text, status=status)


@pytest.mark.parametrize(("remedy", "shown"), [("--redo", "new"), ("--accept", "old")])
def test_another_commit_pauses_the_run(remedy, shown):
    step(*TEST)
    step("publish", "echo x >> ../published", "--effect")
    old = head()
    commit(".", {"app": "new"})
    step("announce", "true", "--effect", status=75)
    paused = step(*TEST, status=75)
    assert old in paused.stderr and head() in paused.stderr
    follow(paused, remedy)
    cli("gc", "--older-than=0")
    assert step(*TEST).stdout == shown
    step("publish", "echo x >> ../published", "--effect")
    assert lines("../published") == ["x"]
    commit(".", {"app": "newer"})
    step(*TEST, status=75)


def test_a_run_with_no_work_moves_to_the_new_commit():
    step("test", "grep new app", status=1)
    commit(".", {"app": "new"})
    step("test", "grep new app")


@pytest.mark.parametrize("read_only", [False, True])
def test_a_series_with_no_effect_starts_a_new_run(read_only, monkeypatch):
    if read_only:
        monkeypatch.setenv("STATEWARD_PROPOSALS", "../proposals")
    nightly(*TEST)
    commit(".", {"app": "new"})
    assert nightly(*TEST).stdout == "new"
    if read_only:
        cli("apply", "../proposals")
        monkeypatch.delenv("STATEWARD_PROPOSALS")
    assert [run["id"] for run in cli_json("runs") if run["status"] == "abandoned"] == ["n-1"]
    assert "already done" in nightly(*TEST).stderr


def test_a_series_does_not_start_a_new_run_with_an_effect_or_after_one():
    nightly(*TEST)
    commit(".", {"app": "new"})
    nightly("publish", "true", "--effect", status=75)
    git(".", "checkout", "--quiet", "HEAD~")
    nightly("publish", "true", "--effect")
    git(".", "checkout", "--quiet", "main")
    nightly(*TEST, status=75)


def test_a_run_follows_the_commits_of_its_steps():
    for _ in range(2):
        step(*TEST)
        step("fix", f"{AS_SOMEONE} commit -q --allow-empty -m Fix")
        step("push", "true", "--effect")
    assert lines("../ran") == ["x"]


FIX = ("fix", f"echo new > app; {AS_SOMEONE} commit -q -a -m Fix")


@pytest.mark.parametrize(("remedy", "shown"), [("--redo", "new\n"), ("--accept", "old")])
def test_a_run_does_not_go_on_without_the_commit_of_a_step(remedy, shown, monkeypatch):
    git("..", "clone", "--quiet", "work", "fresh")
    step(*FIX)
    made = head()
    monkeypatch.chdir("../fresh")
    paused = step(*FIX, status=75)
    assert made in paused.stderr
    follow(paused, remedy)
    step(*FIX)
    assert step("publish", "git show HEAD:app", "--effect").stdout == shown


def test_a_saved_git_folder_carries_that_commit(monkeypatch):
    shutil.copytree(".", "../fresh")
    for folder in ("../work", "../fresh"):
        monkeypatch.chdir(folder)
        step(*FIX, "--path", ".", "--path", ".git")
    assert step("publish", "git show HEAD:app", "--effect").stdout == "new\n"


def test_a_later_step_may_have_left_that_commit():
    for _ in range(2):
        step("branch", f"git checkout -q -b side; {FIX[1]}")
        step("back", "git checkout -q main")


@pytest.mark.parametrize(("later", "status"), [(False, 0), (True, 75)])
def test_also_of_one_that_was_killed(start, later, status):
    step(*TEST)
    running = start("fix", f"{AS_SOMEONE} commit -q --allow-empty -m Fix; echo ready; {WAIT}")
    running.kill()
    [mark] = wait_until(lambda: list(Path(cache_folder()).rglob("*.killed")), "the watchdog")
    if later:
        wait_until(lambda: Path("../now").touch() or is_newer("../now", mark), "a later time")
        commit(".", {"app": "new"})
    step(*TEST, status=status)


def is_newer(path, other):
    return os.path.getsize(other) and os.stat(path).st_mtime_ns > os.stat(other).st_mtime_ns


def test_a_script_may_commit_between_steps_but_not_pull():
    git("..", "clone", "--quiet", "work", "other")
    script(
        f"""step test -- true; {AS_SOMEONE} commit -q --allow-empty -m Mine
        step push --effect -- touch ../pushed
        {AS_SOMEONE} -C ../other commit -q --allow-empty -m Theirs
        {AS_SOMEONE} pull -q --rebase ../other; step publish --effect -- touch ../published""",
        status=75,
    )
    assert Path("../pushed").exists() and not Path("../published").exists()


def test_each_repository_has_its_own_pin(monkeypatch):
    commit("../library", {"lib": "old"})
    for expected in (0, 0, 75):
        if expected:
            commit(".", {"lib": "new"})
        monkeypatch.chdir("../work")
        step(*TEST)
        monkeypatch.chdir("../library")
        step("library", "true", status=expected)
