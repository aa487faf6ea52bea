"""What the local index saves an encrypted store, and what old versions of a large fact cost."""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import slices

import stateward
from stateward import GovernedState, StateMetadata

VALUE = {"status": "ok", "score": 0.25, "notes": "x" * 100}
KEY = os.urandom(24).hex()
READ_ONLY = {"STATEWARD_PROPOSALS": "proposals.jsonl"}

# A child's peak memory starts at its parent's, so a small process in between does the measuring.
MEASURE = """
import os, subprocess, sys
child = subprocess.Popen(sys.argv[1:], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
child.stdin.write(b"1")
child.stdin.close()
_, status, used = os.wait4(child.pid, 0)
assert status == 0
print(used.ru_utime + used.ru_stime, used.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3))
"""


def command(url, *arguments, **variables):
    """The CPU seconds and the peak megabytes of a new process."""
    words = [sys.executable, "-c", MEASURE, sys.executable, "-m", "stateward", *arguments]
    environment = os.environ | variables | {"STATEWARD_STORE": url}
    done = subprocess.run(words, env=environment, check=True, capture_output=True)
    return tuple(map(float, done.stdout.split()))


def filled(name, size):
    with stateward.open(url := f"sqlite:///{name}-{size}.db") as state:
        for start in range(0, size, 1000):
            state.memory.put_states(
                GovernedState(f"k{n}", VALUE, StateMetadata(f"source {n % 100}"))
                for n in range(start, start + 1000)
            )
    return url


def warm_read(url, size):
    keys = [f"k{n}" for n in random.Random(1).choices(range(size), k=2000)]
    rounds = []
    with stateward.open(url) as state:
        for _ in range(5):
            start = time.process_time()
            for key in keys:
                assert state.memory.release_state_for_use(key).value == VALUE
            rounds.append((time.process_time() - start) / len(keys))
    return statistics.median(rounds) * 1e6


def many_facts():
    print(f"warm read, plain: {warm_read(filled('plain', 3000), 3000):.0f} us")
    os.environ["STATE_ENCRYPTION_KEY"] = KEY
    urls = filled("encrypted", 3000), filled("encrypted", 30_000)
    print(f"warm read, encrypted: {warm_read(urls[0], 3000):.0f} us")
    for name, arguments, variables in [
        ("state load", ("state", "load", "k7"), {}),
        ("state save", ("state", "save", "k7", "--source", "s"), {}),
        ("state load, read-only", ("state", "load", "k7"), READ_ONLY),
    ]:
        rounds = [[command(url, *arguments, **variables)[0] for url in urls] for _ in range(5)]
        few, many = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
        print(
            f"{name}, encrypted: {few:.0f} ms of CPU at 3,000 facts, {many:.0f} ms at 30,000: "
            f"{many / few:.2f}x (at most 1.3)"
        )


def large_fact():
    for versions in (1, 40):
        notes, url = slices(1000), f"sqlite:///{versions}/state.db"
        with stateward.open(url) as state:
            state.memory.put("small", 1, source="s")
            for number in range(versions):
                notes[number * 25] = "edited"
                state.memory.put("notes", notes, source="s")
        stored = sum(file.stat().st_size for file in Path(str(versions)).iterdir()) / 1e6
        memory = command(url, "state", "load", "small", **READ_ONLY)[1]
        print(
            f"a 2 MB fact at generation {versions}, encrypted: {stored:.2f} MB stored "
            f"(at most 3), {memory:.0f} MB of memory in a read-only job"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["XDG_CACHE_HOME"] = f"{folder}/cache"
        many_facts()
        large_fact()
        os.chdir("/")
