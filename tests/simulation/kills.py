"""Real processes on a real SQLite store and index, killed with SIGKILL at random moments.

In a round, a worker takes one run through its steps, effects and checkpoints, while a collector
compacts the store. Both are killed and started again until the run has finished. They are forked
from this process, so that no kill is spent on Python's start-up.
"""

import os
import random
import signal
import tempfile
import time
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import stateward
from stateward import StateConflictError, StateUnavailableError

TURNS = 12


class Round:
    def __init__(self, folder):
        self._url = f"sqlite:///{folder}/state.db"
        self._outside = Path(folder, "outside")
        self._outside.touch()

    def say(self, line):
        with open(self._outside, "a") as file:
            file.write(line + "\n")

    def said(self):
        return Counter(self._outside.read_text().splitlines())

    def work(self):
        def count():
            seen = memory.get_state("count", stateward.ReadPolicy("strong", 60_000))
            return memory.put("count", seen.value + 1 if seen else 1, source="worker").value

        def send(turn, idempotency_key):
            self.say(f"sent {turn}")

        def was_sent(turn, idempotency_key):
            return f"sent {turn}" in self.said()

        with stateward.open(self._url) as state, state.run("r") as run:
            memory, counts = state.memory, run.restore() or []
            assert f"saved {len(counts) + 1}" not in self.said(), "A checkpoint was lost."
            for turn in range(len(counts), TURNS):
                counts.append(run.step("count", count))
                self.say(f"drew {turn} {run.step('draw', lambda: os.urandom(8).hex())}")
                run.effect("send", send, turn, probe=was_sent)
                run.checkpoint(counts)
                self.say(f"saved {len(counts)}")
            assert counts == list(range(1, TURNS + 1)), counts

    def collect(self):
        with stateward.open(self._url) as state:
            while True:
                # A finished run is left whole, since a killed worker may have to replay it.
                with suppress(StateConflictError, StateUnavailableError):
                    state.gc(older_than="1h")
                time.sleep(0.01)

    def check(self):
        said = self.said()
        assert [said[f"sent {turn}"] for turn in range(TURNS)] == [1] * TURNS, said
        assert sum(line.startswith("drew") for line in said) == TURNS, f"A result changed: {said}"
        with stateward.open(self._url) as state:
            count = state.memory.release_state_for_use("count")
            assert count.value == count.metadata.generation_id == TURNS, count
            state.verify()


def _fork(work):
    if pid := os.fork():
        return pid
    try:
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _kill(pid):
    """Returns its exit status, which is its own if it had already ended."""
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def play(seed):
    """Returns how many workers and collectors were killed. The seed picks only the waits."""
    dice, kills = random.Random(seed), Counter()
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, XDG_CACHE_HOME=folder):
        game, longest = Round(folder), 0.03
        while True:
            before = len(game.said())
            pids = {"workers": _fork(game.work), "collectors": _fork(game.collect)}
            time.sleep(dice.uniform(0, longest))
            ends = {name: _kill(pid) for name, pid in pids.items()}
            assert set(ends.values()) <= {0, -signal.SIGKILL}, f"A process failed: {ends}"
            kills.update(name for name, status in ends.items() if status)
            if not ends["workers"]:
                break
            # On a machine of any speed, about half of the kills come after some progress.
            longest *= 0.8 if len(game.said()) > before else 1.25
        game.check()
    return kills
