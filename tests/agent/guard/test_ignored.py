import os
from pathlib import Path

import pytest
from support.git import commit
from support.tools import program

from stateward.agent.guard import Allowlist, CommandRunner, Workspace
from stateward.errors import StateAccessDeniedError

HIDDEN = [".env", "build/key", "new/.env", "nested/local.ini", "only/.env"]
SHOWN = ["app.py", "build/report", "new/a.py", "node_modules/a.js", "named.log"]


@pytest.fixture
def checkout():
    root = commit("work", {".gitignore": ".env\nbuild\nnode_modules\n*.log", "app.py": ""})
    commit("work/nested", {".gitignore": "local.ini"})
    for name in [*HIDDEN, *SHOWN, ".git/stateward/state.db"]:
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text("findme")
    (root / "innocent").symlink_to(".env")
    workspace = Workspace(root)
    workspace.hide_ignored([".", "new", "build/report", "./named.log"])
    return workspace


def test_an_ignored_file_is_used_only_if_it_is_named(checkout):
    (checkout.root / ".gitignore").unlink()
    for name in [*HIDDEN, "innocent", "build/../.env", ".ENV"]:
        with pytest.raises(StateAccessDeniedError, match="ignored by git"):
            checkout.resolve(name)
    assert checkout.resolve("only/new.py")
    assert set(checkout.files()) == {*SHOWN, "nested/.gitignore"}


def test_a_workspace_below_the_top_of_the_repository(checkout):
    below = Workspace(checkout.root / "new")
    below.hide_ignored([])
    assert list(below.files()) == ["a.py"]


def test_a_command_sees_neither_ignored_files_nor_the_store(checkout, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{Path(program('bwrap')).parent}")
    runner = CommandRunner(checkout, Allowlist(["grep -rl findme"]))
    assert sorted(runner.run(["grep", "-rl", "findme"]).output.split()) == sorted(SHOWN)
