"""Wrote format-1/open-runs, with the first release's library and test support.

    PYTHONPATH=RELEASE/tests RELEASE/.venv/bin/python tests/compatibility/open_runs/write.py

It refuses to write over them.
"""

import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import chdir, contextmanager
from pathlib import Path

import commands
from commands import FIXTURES
from support.models import ModelServer
from support.sync_world import World

from stateward import stores

KILLED, PAUSED = -signal.SIGKILL, 75
PROGRAMS = """retried_step retried_effect fallback declined checkpoint_arguments checkpoint_lambda
checkpoint_inner_effect doubt_done doubt_not_done probe_done probe_not_done unfinished_step"""

# Every reader finds that the runs were on another machine, long ago.
ELSEWHERE = f"""
import platform, runpy, time
now, platform.node = time.time, lambda: "fixture"
time.time = lambda: now() - {10 * 365 * 86400}
runpy.run_module("stateward", run_name="__main__")
"""


def stateward(*arguments, status=0, input=None, **variables):
    environment = {"PATH": os.defpath, "USER": "fixture", "MODEL_API_KEY": "unused", **variables}
    environment["XDG_CACHE_HOME"] = os.path.abspath(".stateward/cache")
    command = [sys.executable, "-c", ELSEWHERE, *map(str, arguments)]
    done = subprocess.run(command, env=environment, input=input, capture_output=True, text=True)
    assert done.returncode == status, done


@contextmanager
def fixture(name):
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        commands.lay_out()
        Path("trouble").touch()
        Path("die").touch()
        yield
        stateward("copy", FIXTURES / f"{name}.archive")
        shutil.copy("world.log", FIXTURES / f"{name}.txt")


def runs():
    for name in PROGRAMS.split():
        with fixture(name):
            stateward(*commands.python(name), status=KILLED)
    for name in ("declined", "checkpoint_inner_effect"):
        with fixture(f"{name}-compacted"):
            stateward(*commands.python(name), status=KILLED)
            stateward("gc")
    with fixture("approval"):
        stateward(*commands.python("approval"), status=PAUSED)
    with fixture("shell"):
        for step, status in zip(commands.SHELL_STEPS, (0, 0, 1), strict=False):
            stateward(*step, status=status)
    with fixture("agent"), ModelServer(commands.REPLIES) as server:
        stateward(*commands.agent(server), status=KILLED)
    with fixture("proposals"):
        stateward("state", "save", "version", "--source", "s", input="1")
        path = "/proc/self/cwd/p.jsonl"  # The pause stores its absolute path.
        stateward(*commands.python("proposals"), status=PAUSED, STATEWARD_PROPOSALS=path)
        shutil.copy("p.jsonl", FIXTURES / "proposals.jsonl")


def transaction(name, verb):
    """One target's job is killed just after it has done, or undone, its part."""

    class Dying(World):
        def chance(self, probability):
            if self.history[-1:] == [("x", "t1", verb)] and not self.counts["kills"]:
                self.kill_at = self.points + 1
            return False

    def url(repository):
        return f"sqlite:///{repository.removeprefix('octo/')}.db"

    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        world = Dying(store=lambda repository: stores.connect(url(repository)))
        world.ring = [commands.SYNC_KEY]
        world.refuse = {("t2", "do")} if verb == "undo" else set()
        world.command(lambda hub: hub.start(world.plan(parallel=1), "x"))
        while ("x", "t1", verb) not in world.history:
            world.deliver(0)
        assert world.counts["kills"] == 1 and not world.queue
        for repository in world.names:
            if world.stores[repository].list(""):
                archive = FIXTURES / f"{name}-{repository.removeprefix('octo/')}.archive"
                stateward("copy", url(repository), archive)
        outside = {"history": world.history, "heads": world.heads}
        (FIXTURES / f"{name}.json").write_text(json.dumps(outside) + "\n")


if __name__ == "__main__":
    os.environ.clear()
    os.environ["USER"], platform.node = "fixture", lambda: "fixture"
    FIXTURES.mkdir()
    transaction("applying", "do")
    transaction("compensating", "undo")
    runs()
