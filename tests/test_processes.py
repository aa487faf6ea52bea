"""Children of a process that has a store open, however they are started."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from support.cli import cli, cli_json, process
from support.git import bare
from support.servers import use

import stateward

METHODS = ["fork", "spawn", "forkserver"]

OUTLIVES = """
import os, sys, stateward
with stateward.open(sys.argv[1]) as state:
    state.memory.put("before", 0, source="s")
    memory, (closed, closing), children = state.memory, os.pipe(), []
    for name in "ab":
        if not (child := os.fork()):
            os.close(closing)
            os.chdir("/")
            try:
                memory.put("stolen", 0, source="s")
            except stateward.InvalidInputError as error:
                os.write(1, b"%r " % ("parent" in str(error)))
            state.memory.put(name + "1", 0, source="s")
            os.read(closed, 1)
            state.memory.put(name + "2", 0, source="s")
            sys.exit()
        children.append(child)
    state.memory.put("meanwhile", 0, source="s")
os.close(closing)
sys.exit(any([os.waitpid(child, 0)[1] for child in children]))
"""

POOL = """
import multiprocessing, sys, stateward

def work(number):
    with stateward.open() as state:
        state.memory.put(f"worker/{number}", number, source="s")
    return number * number

def pooled(start):
    with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
        return sum(pool.map_async(work, [start, start + 1]).get(60))

def main(run):
    run.step("note", lambda: run.memory.put("note", 0, source="s") and None)
    print([run.step("pooled", pooled, 1), pooled(3)])
"""

BORROWS = """
import os, signal, sys, stateward
with stateward.open() as state, state.run("r") as run:
    def forks():
        if not (child := os.fork()):
            try:
                run.step("in the child", int)
            except stateward.InvalidInputError:
                os.kill(os.getpid(), signal.SIGTERM)
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    run.step("unsaved", int)
    print(forks(), run.step("forks", forks))
    if not (child := os.fork()):
        sys.exit()
    print(os.waitpid(child, 0)[1], run.step("last", int))
"""


def python(code, *arguments):
    command = [sys.executable, "-u", "-W", "ignore", "-c", code, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def keys(*options):
    cli("verify", *options)
    return {fact["key"] for fact in cli_json("state", "list", *options)}


@pytest.mark.parametrize("kind", ["sqlite", "git", "postgres", "redis"])
def test_a_forked_child_gets_connections_of_its_own(kind, monkeypatch):
    local = {"sqlite": "sqlite:///s.db", "git": f"git+./{bare('s.git').name}"}
    url = local.get(kind) or use(kind, monkeypatch).url()
    assert python(OUTLIVES, url) == ["True", "True"]
    assert keys("--store", url) == {"before", "meanwhile", "a1", "a2", "b1", "b2"}


def test_on_s3_it_is_refused_and_does_not_hang(monkeypatch):
    code = """
import os, sys, stateward
state = stateward.open(sys.argv[1])
state.memory.put("before", 0, source="s")
if child := os.fork():
    sys.exit(os.waitpid(child, 0)[1])
try:
    state.memory.put("child", 0, source="s")
except stateward.InvalidInputError as error:
    print("spawn" in str(error))
"""
    assert python(code, use("s3", monkeypatch).url()) == ["True"]


@pytest.mark.parametrize("method", METHODS)
def test_a_pool_works_in_and_out_of_a_step_and_opens_the_runs_store(method):
    Path("job.py").write_text(POOL)
    Path("c.yml").write_text("state_persistence: {checkpoint_interval: 10m}")
    options = ("--store", "sqlite:///named.db", "--namespace", "n", "--config", "c.yml")
    done = process("run", "job.py", "--run", "r", *options, "--", method)
    assert json.loads(done.stdout) == [5, 25] and "Traceback" not in done.stderr
    assert keys(*options) == {"note", *(f"worker/{number}" for number in range(1, 5))}


def test_a_child_has_neither_the_run_nor_its_signal_handlers(monkeypatch):
    Path("c.yml").write_text("state_persistence: {checkpoint_interval: 10m}")
    monkeypatch.setenv("STATEWARD_CONFIG", "c.yml")
    assert python(BORROWS) == ["-15", "-15", "0", "0"]
    [run] = cli_json("runs")
    assert (run["status"], run["steps"]) == ("finished", 3) and keys() == set()


def test_a_handle_says_why_it_cannot_be_sent_to_a_worker():
    with stateward.open() as state, state.run("r") as run:
        for handle in (state, state.memory, run):
            with pytest.raises(TypeError, match="handle of its own"):
                pickle.dumps(handle)
