"""What the rules of replay cost: plain and awaited steps, threads on a slow store, long replays.

    bench_replay.py [PYTHON]

PYTHON has another version of Stateward installed, whose empty steps are timed in turn with ours.
Each measurement is a process of its own, on SQLite with every step on disk before the next.
"""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import stateward
from stateward import stores

ROUNDS = 9


def nothing(number):
    return None


async def nothing_later(number):
    return None


@contextmanager
def opened(store="sqlite:///state.db"):
    with stateward.open(store) as state, state.run("bench") as run:
        yield run


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def plain(steps):
    with opened() as run:
        return timed(lambda: [run.step("turn", nothing, n) for n in range(steps)])


def awaited(steps):
    async def work():
        for number in range(steps):
            await run.step("turn", nothing_later, number)

    with opened() as run:
        return timed(lambda: asyncio.run(work()))


class Slow:
    """A store that takes 20 ms for each write."""

    def __init__(self):
        self._store = stores.connect("sqlite:///state.db")
        self.guarantees = stores.Guarantees()

    def __getattr__(self, name):
        return getattr(self._store, name)

    def save(self, *arguments):
        time.sleep(0.02)
        self._store.save(*arguments)


def threads(count):
    with opened(Slow()) as run, ThreadPoolExecutor(count) as pool:
        steps = range(20 * count)
        return timed(lambda: list(pool.map(lambda n: run.step("turn", nothing, n), steps))) / count


def replay(calls, together=False):
    async def gathered(run):
        await asyncio.gather(*(run.step("turn", nothing_later, n) for n in range(calls)))

    def work():
        with opened() as run:
            if together:
                return asyncio.run(gathered(run))
            for number in range(calls):
                run.step("turn", nothing, number)

    work()
    return timed(work)


def replay_together(calls):
    return replay(calls, together=True)


def measure(name, size, python=sys.executable):
    with tempfile.TemporaryDirectory() as folder:
        command = [python, os.path.abspath(__file__), "--one", name, str(size)]
        env = os.environ | {"XDG_CACHE_HOME": folder}
        return float(subprocess.check_output(command, cwd=folder, env=env))


def main(other=None):
    kinds = {"plain": ("plain", 2000), "awaited": ("awaited", 2000)}
    if other:
        kinds |= {f"other {name}": (*how, other) for name, how in kinds.items()}
    rounds = [{name: measure(*how) for name, how in kinds.items()} for _ in range(ROUNDS)]
    took = {name: statistics.median(each[name] for each in rounds) for name in kinds}
    for name, seconds in took.items():
        ratio = seconds / took["plain"]
        print(f"An empty step, {name}: {seconds / 2000 * 1e6:.0f} us, {ratio:.2f} of a plain one")
    gain = measure("threads", 1) / measure("threads", 16)
    print(f"16 threads on a store of 20 ms a write: {gain:.1f} times the rate of one")
    for name in ("replay", "replay_together"):
        small, large = measure(name, 10_000), measure(name, 100_000)
        print(f"{name}: 10,000 calls {small:.2f} s, 100,000 {large:.2f} s ({large / small:.1f}x)")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(globals()[sys.argv[2]](int(sys.argv[3])))
    else:
        main(*sys.argv[1:])
