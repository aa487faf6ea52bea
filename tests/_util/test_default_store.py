import os
import shutil
import subprocess
from contextlib import chdir
from pathlib import Path

import pytest
from support.cli import STATEWARD, cli
from support.git import bare, commit, git

import stateward

OLD = "sqlite:///.stateward/state.db"


def save(key, *options):
    cli("state", "save", key, "--source", "s", *options, input="1")


def has(key, where=".", url=None):
    with chdir(where), stateward.open(url) as state:
        return state.memory.get_state(key) is not None


@pytest.fixture
def work(monkeypatch):
    monkeypatch.chdir(root := commit("work", {"sub/a": "", "other/a": ""}))
    return root


def test_every_folder_and_work_tree_shares_it_and_git_leaves_it_alone(work):
    git(".", "worktree", "add", "../tree")
    with chdir("../tree/sub"):
        save("k")
    git(".", "worktree", "remove", "../tree")
    assert git(".", "status", "--porcelain", "--ignored") == ""
    git(".", "clean", "-xffd")
    git(".", "gc", "--quiet")
    assert has("k") and has("k", "sub")
    assert not has("k", commit("nested", {"a": ""}))


def test_with_no_repository_the_nearest_store_is_used_but_not_the_homes(monkeypatch):
    save("k")
    os.mkdir("sub")
    assert has("k", "sub")
    monkeypatch.setenv("HOME", os.getcwd())
    assert has("k") and not has("k", "sub")


def test_a_store_in_the_work_tree_is_moved_and_its_old_name_still_leads_to_it(work):
    save("before", "--store", OLD)
    assert has("before", "sub")
    save("after", "--store", OLD)
    git(".", "clean", "-xffd")
    assert has("before") and has("after")


def test_what_a_killed_process_left_in_the_write_ahead_log_moves_too(work):
    with stateward.open("sqlite:///../live/state.db") as state:
        state.memory.put("k", 1, source="s")
        shutil.copytree("../live", ".stateward")
    assert has("k")
    git(".", "clean", "-xffd")
    assert has("k")


def test_a_store_that_is_open_stays_until_it_is_closed(work):
    with stateward.open(OLD) as state:
        state.memory.put("a", 1, source="s")
        subprocess.run([*STATEWARD, "state", "save", "b", "--source", "s"], input=b"1", check=True)
        assert not Path(".stateward/state.db").is_symlink()
        state.memory.put("c", 1, source="s")
    assert all(map(has, "abc")) and Path(".stateward/state.db").is_symlink()


def test_a_move_that_was_killed_half_way_is_finished(work):
    save("k", "--store", OLD)
    os.mkdir(".git/stateward")
    os.link(".stateward/state.db", ".git/stateward/state.db")
    assert has("k") and Path(".stateward/state.db").is_symlink()


def test_folders_that_had_a_store_each_keep_their_own(work):
    for folder in ("sub", "other"):
        with chdir(folder):
            save(folder, "--store", OLD)
    for _ in range(2):
        assert has("sub", "sub") and has("other", "other") and not has("sub", "other")
        git(".", "clean", "-xffd")


def test_in_actions_it_is_the_state_branch(work, monkeypatch):
    git(".", "remote", "add", "origin", str(origin := bare("../origin.git")))
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    save("k")
    assert has("k", url=f"git+{origin}")


def test_in_actions_a_file_that_the_workflow_restored_is_still_used(work, monkeypatch):
    save("k", "--store", OLD)
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    assert has("k") and not Path(".stateward/state.db").is_symlink()
