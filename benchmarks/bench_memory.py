"""A governed release beside LangGraph's ungoverned SqliteStore.get, and how both ends scale."""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time

from langgraph.store.sqlite import SqliteStore

import stateward
from stateward import GovernedState, StateMetadata

VALUE = {"status": "ok", "score": 0.25, "notes": "x" * 100}


def microseconds(call, size):
    keys = [f"k{n}" for n in random.Random(1).choices(range(size), k=2000)]
    times = []
    for _ in range(7):
        start = time.perf_counter()
        for key in keys:
            assert call(key).value == VALUE
        times.append((time.perf_counter() - start) / len(keys) * 1e6)
    return statistics.median(times)


def ours(size):
    url = f"sqlite:///{size}.db"
    with stateward.open(url) as state:
        for start in range(0, size, 1000):
            state.memory.put_states(
                GovernedState(f"k{n}", VALUE, StateMetadata(f"source {n % 100}"))
                for n in range(start, start + 1000)
            )
        warm = microseconds(state.memory.release_state_for_use, size)
    command, times = [sys.executable, "-m", "stateward", "state", "load", "k7", "--store", url], []
    for _ in range(9):
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        times.append((time.perf_counter() - start) * 1e3)
    return warm, statistics.median(times)


def theirs(size):
    with SqliteStore.from_conn_string("langgraph.db") as store:
        store.setup()
        store.conn.execute("PRAGMA synchronous = OFF")
        for n in range(size):
            store.put(("facts",), f"k{n}", VALUE)
        return microseconds(lambda key: store.get(("facts",), key), size)


def revocation():
    """What it costs, in plain writes, to revoke and then to refuse the furthest descendant."""
    with stateward.open("sqlite:///lineage.db") as state:
        memory = state.memory

        def build():
            memory.put("d0", 0, source="root")
            for n in range(1, 10_001):
                memory.put(f"d{n}", n, source="s", derived_from=[f"d{(n - 1) // 10}"])

        with state.run("build") as run:
            run.step("build", build)
        start = time.perf_counter()
        for n in range(100):
            memory.put(f"plain{n}", n, source="s")
        write = (time.perf_counter() - start) / 100
        start = time.perf_counter()
        memory.revoke_source("root")
        assert memory.explain("d10000").fact.status == "invalid"
        return (time.perf_counter() - start) / write


def main():
    (warm, cold), (large_warm, large_cold), peer = ours(10_000), ours(100_000), theirs(10_000)
    print(
        f"warm release {warm:.0f} us, SqliteStore.get {peer:.0f} us: {warm / peer:.2f}x (at most 2)"
    )
    print(
        f"at 100,000 facts {large_warm:.0f} us: {large_warm / warm:.2f}x that at 10,000 (under 1.5)"
    )
    print(
        f"new process {cold:.0f} ms, then {large_cold:.0f} ms: {large_cold / cold:.2f}x (under 1.5)"
    )
    print(f"revoking 10,000 descendants costs {revocation():.1f} writes (at most 100)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["XDG_CACHE_HOME"] = f"{folder}/cache"
        main()
        os.chdir("/")
