"""The action continues a run on the run's own commit, if that is safe."""

from pathlib import Path

import pytest
from support.cli import cli_json
from support.git import commit, git
from support.runner import Step

SCRIPT = "stateward step one -- cat app; %s; stateward step two -- cp app ../seen"
KILLED = SCRIPT % "[ -e ../healed ] || kill -9 $$"


@pytest.fixture
def night(github, tmp_path, quickly):
    store = f"sqlite:///{tmp_path}/state.db"

    def night(script, status=0, **inputs):
        run = github.run()
        checkout = f"night-{run.id}"
        git(tmp_path, "clone", "--quiet", "--depth=1", (tmp_path / "origin").as_uri(), checkout)
        inputs |= {"run": script, "series": "n", "working_directory": tmp_path / checkout}
        job = run.job("work", {"contents": "read", "actions": "read"})
        quickly(Step(job, store, home=tmp_path / checkout / ".git", **inputs), status)
        quickly(Step(run.job("apply"), store, mode="apply"))
        return {row["id"]: row["status"] for row in cli_json("runs", "--store", store)}

    commit("origin", {"app": "old"})
    return night


@pytest.mark.parametrize("read_only", ["true", "false"])
def test_an_interrupted_run_goes_on_with_its_own_commit(night, tmp_path, read_only):
    night(KILLED, 137, read_only=read_only)
    commit(tmp_path / "origin", {"app": "new"})
    (tmp_path / "healed").touch()
    assert night(KILLED, read_only=read_only) == {"n-1": "finished"}
    assert (tmp_path / "seen").read_text() == "old"


@pytest.mark.parametrize("why", ["failed", "not in the history", "only a read-only job's word"])
def test_any_other_gives_way_to_a_new_run(night, tmp_path, why):
    script = SCRIPT % "[ -e ../healed ] || exit 3" if why == "failed" else KILLED
    night(script, 3 if why == "failed" else 137)
    commit(tmp_path / "origin", {"app": "new"})
    if why == "not in the history":
        git(tmp_path / "origin", "checkout", "--quiet", "--orphan", "rewritten")
        commit(tmp_path / "origin", {})
    (tmp_path / "healed").touch()
    runs = night(script, read_only=str("word" not in why).lower())
    assert runs == {"n-1": "abandoned", "n-2": "finished"}
    assert Path(tmp_path, "seen").read_text() == "new"
