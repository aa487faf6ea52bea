"""The same work on each store, with its server on this machine: `bench_stores.py [URL]...`.

A URL adds a store of your own, which must be empty. S3 here is moto, so its row shows the client's
cost and a slow imitation's, not AWS's. On a real network, add one round trip to each operation.

Needs the `dev` extra and `make tools`.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import stateward
from stateward.stores import redact

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.servers import aws_environment, shared

COUNT = 200
VALUE = {"summary": "x" * 200}
COLUMNS = ("steps/s", "fact write, ms", "strong read, ms", "cold resume, ms", "steps vs SQLite")


def milliseconds(call):
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1000


def steps(run, result):
    for _ in range(COUNT):
        assert run.step("step", lambda: result) == VALUE


def measure(url, folder):
    os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=folder)
    with stateward.open(url) as state:
        memory, keys = state.memory, [f"key:{number}" for number in range(COUNT)]
        writes = [milliseconds(lambda k=k: memory.put(k, VALUE, source="bench")) for k in keys]
        reads = [milliseconds(lambda k=k: memory.release_state_for_use(k)) for k in keys]
        with state.run("bench") as run:
            rate = COUNT * 1000 / milliseconds(lambda: steps(run, VALUE))

    def replay():
        with stateward.open(url) as state, state.run("bench") as run:
            steps(run, None)

    os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=folder)
    return rate, statistics.median(writes), statistics.median(reads), milliseconds(replay)


def main():
    with tempfile.TemporaryDirectory() as folder:
        theirs = {redact(url): measure(url, folder) for url in sys.argv[1:]}
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(aws_environment())
        subprocess.run(["git", "init", "--quiet", "--bare", f"{folder}/state.git"], check=True)
        urls = {
            "SQLite": f"sqlite:///{folder}/state.db",
            "PostgreSQL": shared("postgres").url(),
            "Valkey": shared("redis").url(),
            "etcd": shared("etcd").url(),
            "S3 (moto)": shared("s3").url(),
            "git (on disk)": f"git+file://{folder}/state.git",
            "LangGraph (SQLite)": f"langgraph+sqlite:///{folder}/langgraph.db",
        }
        results = {name: measure(url, folder) for name, url in urls.items()} | theirs
    print(" " * 20 + "".join(f"{column:>17}" for column in COLUMNS))
    for name, figures in results.items():
        ratio = figures[0] / results["SQLite"][0]
        print(f"{name:20}" + "".join(f"{figure:17,.2f}" for figure in (*figures, ratio)))


if __name__ == "__main__":
    main()
