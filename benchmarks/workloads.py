"""Fills a store for the benchmarks: `python workloads.py KIND SIZE`, in an empty folder.

For the kinds `steps` and `proposals` it stays empty: the first command measured fills it.
"""

import json
import sys
import time
from pathlib import Path

from stateward.engine import Engine
from stateward.log.backend import stream_name
from stateward.log.records import Approval, Attempt, Fact, Record, Result, RunState
from stateward.runs.fold import RunFold
from stateward.values import dumps

FACTS_A_RUN, STEPS_A_RUN = 10, 3
ONE_IN = 10
"""One run in so many waits for approval; one step in so many saves a fact and a checkpoint."""


def facts(size):
    """All from one source, and every other one derived from the one before it."""

    def fact(number):
        parents = ((f"order:{number - 1}", 1),) * (number % 2)
        return Fact(f"order:{number}", 1, dumps({"n": number}), "shop", parents=parents)

    with Engine() as engine:
        for first in range(0, size, 10):
            engine.main.append([Record(fact(number)) for number in range(first, first + 10)].copy)


def versions(size):
    with Engine() as engine:
        for number in range(size):
            engine.memory.put("counter", {"n": number}, source="shop")


def runs(size, url=None):
    """Writes the records that runs would, but in three commits a run."""
    with Engine(url) as engine:
        for number in range(size):
            name, now, paused = f"run-{number}", time.time(), number % ONE_IN == 0
            keys = [f"order:{number}:{field}" for field in range(FACTS_A_RUN)]
            stream = engine.log.stream(stream_name("runs", name), RunFold())
            begun = RunState(stream.name, 1, "running", now)
            engine.main.append([Record(begun, name)].copy)
            result = Result("", dumps({"n": number}), now, 1)
            saving = Result("", result.value, now, 1, wrote=tuple((key, 1) for key in keys))
            work = [Record(Attempt(1), name), Record(saving, name, "save#1")]
            work += [Record(result, name, f"work#{step}") for step in range(1, STEPS_A_RUN)]
            work += [Record(Approval(dumps("ship"), now + 86400), name, "ship#1")] * paused
            head = (1, stream.append(work.copy).hash)
            status = "paused" if paused else "finished"
            ended = RunState(
                stream.name, 1, status, now, head=head, steps=STEPS_A_RUN, mirrored=True
            )
            saved = [Record(Fact(k, 1, dumps({"n": number}), f"s{number}"), name) for k in keys]
            engine.main.append([*saved, Record(ended, name)].copy)


def files(size):
    for number in range(size):
        path = Path("memory", str(number // 100), f"{number}.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"n": number, "note": "seen " * 20}))


def main(run):
    """For `stateward run FILE -- STEPS`. It ends by asking for approval."""

    def work(number):
        if number % ONE_IN == 0:
            run.memory.put(f"order:{number}", number, source="shop")
        return {"n": number}

    for number in range(int(run.args[0])):
        run.step("work", work, number)
        if number % ONE_IN == 0:
            run.checkpoint({"done": number})
    run.approval("ship")


if __name__ == "__main__":
    if fill := {"facts": facts, "versions": versions, "runs": runs, "files": files}.get(
        sys.argv[1]
    ):
        fill(int(sys.argv[2]))
