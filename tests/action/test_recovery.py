"""Breaks things as docs/recovery.md describes, and runs the page's own commands."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.cli import cli, cli_json
from support.fake_github import FakeGitHub
from support.tools import ROOT

import stateward
from stateward.errors import RunPausedError
from stateward.stores.artifact import JournalMirror

PAGE = {
    section.partition("\n")[0]: re.findall(r"(?s)```sh\n(.*?)```", section)
    for section in (ROOT / "docs" / "recovery.md").read_text().split("\n## ")[1:]
}


def sh(script, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-e", "-c", script],
        env={**os.environ, "PATH": path, **variables},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(autouse=True)
def clone(isolated, monkeypatch):
    sh("git init -q --bare origin.git; git clone -q origin.git clone")
    monkeypatch.chdir("clone")
    sh("git config user.name Test; git config user.email test@example.com; mkdir .github")
    Path(".github/stateward.yml").write_text("state_persistence: {engine: git}")


def save(key, value, *options):
    cli("state", "save", key, "--source", "s", *options, input=str(value))


def test_a_job_timed_out():
    look, abandon = PAGE["A job timed out"]
    with stateward.open() as state, pytest.raises(KeyboardInterrupt), state.run(series="n") as run:
        run.step("first", int)
        raise KeyboardInterrupt
    assert "interrupted" in sh(look, RUN="n-1")
    sh(abandon, RUN="n-1")
    with stateward.open() as state, state.run(series="n") as run:
        assert run.id == "n-2"


def test_a_runner_was_lost_and_its_proposals_refused():
    [unpack_and_apply], [skip] = PAGE["A runner was lost"], PAGE["Refused proposals"]

    def propose(*keys):
        with stateward.open(proposals=f"{keys[0]}.jsonl") as state:
            for key in keys:
                state.memory.put(key, "proposed", source="s", if_generation=0)

    propose("a")
    with FakeGitHub() as github:
        run = github.run()
        mirror = JournalMirror("a.jsonl", "n", environment=run.job().environment)
        name = mirror.push()
        mirror.close()
        Path("journal.zip").write_bytes(next(a.content for a in run.artifacts if a.name == name))
    sh(unpack_and_apply)

    propose("b", "c")
    save("b", 1)
    Path("b.jsonl").replace("journal/data")
    cli("apply", "journal/data", status=4)
    sh(skip, KEY="b")

    with stateward.open() as state:
        found = {fact.key: fact.value for fact in state.memory.list_states()}
    assert found == {"a": "proposed", "b": 1, "c": "proposed"}


@pytest.mark.parametrize(("choice", "result"), [(1, {"id": 81}), (2, "performed")])
def test_an_effect_is_in_doubt(choice, result):
    commands = PAGE["An effect is in doubt"]
    crash = "lambda idempotency_key: os._exit(0)"
    sh(f"""python -c 'import os, stateward
with stateward.open().run("r") as run: run.effect("charge", {crash})'""")

    def resume():
        with stateward.open() as state, state.run("r") as run:
            return run.effect("charge", lambda idempotency_key: "performed")

    with pytest.raises(RunPausedError):
        resume()
    assert "charge" in sh(commands[0], RUN="r")
    sh(commands[choice], RUN="r")
    assert resume() == result


def test_the_history_has_forked(monkeypatch):
    [choose] = PAGE["The history has forked"]
    store = ("--store", "artifact://octo/app/agent.yml")
    with FakeGitHub() as github:
        for value, url in enumerate(("artifact:", "artifact:?runs=this")):
            with monkeypatch.context() as job:
                for name, text in github.run().job().environment.items():
                    job.setenv(name, text)
                save("k", value, "--store", url)
        for name, text in github.environment().items():
            monkeypatch.setenv(name, text)
        first = min(re.findall(r"app-agent-\S+\.json", cli("verify", *store, status=5).stderr))

        sh(choose, KEEP=first, REPOSITORY="octo/app", WORKFLOW_FILE="agent.yml")

        assert cli("state", "load", "k", *store).stdout == "0\n"


def test_the_store_is_damaged():
    revert, restore = PAGE["The store is damaged"]
    save("k", 123456)
    head = cli_json("verify")["head"]
    cli("copy", "git+origin", "backup.stateward")
    bad = sh(
        "git clone -q -b stateward ../origin.git ../vandal; cd ../vandal; "
        "git grep -l 123456 | xargs sed -i s/123456/654321/; "
        "git -c user.name=x -c user.email=x@example.com commit -qam edit; git push -q; "
        "git rev-parse HEAD"
    )
    cli("verify", status=5)

    assert head in sh(restore)
    assert head in sh(revert, BAD=bad.strip())


def test_the_key_is_lost(monkeypatch):
    rotate, afresh = PAGE["The key is lost"]
    monkeypatch.setenv("STATE_ENCRYPTION_KEY", old := "o" * 44)
    save("k", 1)
    monkeypatch.setenv("STATE_ENCRYPTION_KEY", "n" * 44)
    cli("state", "load", "k", status=5)

    assert "is empty" in sh(afresh)
    assert "It opens the store" in sh(rotate, OLD_KEY=old)


def test_the_store_is_gone():
    save("k", 1)
    sh("git push -q origin :stateward")
    cli("state", "load", "k", status=5)
    sh(*PAGE["The store is gone, replaced or rewound"])
    cli("state", "load", "k", status=3)
