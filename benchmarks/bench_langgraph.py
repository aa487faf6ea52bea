"""One unchanged LangGraph graph on StatewardSaver and on SqliteSaver.

Each step adds a 2 KB slice of Python's standard library to a transcript, and is on disk before the
next begins. An argument sets the number of steps. For 1,000, SqliteSaver needs 1 GB of temporary
space.
"""

import operator
import os
import shutil
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, TypedDict

from common import keyed, slices
from langchain_core.messages import AIMessage
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph

import stateward
from stateward.integrations.langgraph import StatewardSaver

STEPS = 400
RELOADS = 101
THREAD = {"configurable": {"thread_id": "bench"}, "recursion_limit": 1_000_000}


class State(TypedDict):
    steps: int
    transcript: Annotated[list, operator.add]


def build(entries, steps):
    def step(state):
        return {"steps": state["steps"] + 1, "transcript": entries(state["steps"])}

    builder = StateGraph(State).add_node(step).add_edge(START, "step")
    return builder.add_conditional_edges("step", lambda s: "step" if s["steps"] < steps else END)


@contextmanager
def ours(folder, key=False):
    os.environ["XDG_CACHE_HOME"] = f"{folder}/cache"
    with keyed(key), stateward.open(f"sqlite:///{folder}/state.db") as state:
        yield StatewardSaver(state)


@contextmanager
def theirs(folder):
    with SqliteSaver.from_conn_string(f"{folder}/state.db") as saver:
        saver.conn.execute("PRAGMA synchronous = FULL")
        yield saver


SAVERS = ours, partial(ours, key=True), theirs


def run(builder, opened, folder):
    with opened(folder) as saver:
        graph = builder.compile(saver)
        start = time.perf_counter()
        written = graph.invoke({"steps": 0, "transcript": []}, THREAD, durability="sync")
        return time.perf_counter() - start, written


def reload(builder, opened, folder, written):
    """From opening the database to having the graph's state, as a later job does."""
    start = time.perf_counter()
    with opened(folder) as saver:
        read = builder.compile(saver).get_state(THREAD).values
        seconds = time.perf_counter() - start
    assert read == written
    return seconds * 1e3


def size(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file()) / 1e6


def show(figure, rounds):
    """Each round has a figure for each saver. A ratio is the median of those within a round."""
    plain, sealed, peer = map(statistics.median, zip(*rounds, strict=True))
    ratios = [statistics.median(each[at] / each[-1] for each in rounds) for at in (0, 1)]
    print(
        f"{figure:52}{plain:10.2f}{sealed:12.2f}{peer:13.2f}{ratios[0]:12.2f}x{ratios[1]:11.2f}x",
        flush=True,
    )


def compare(name, builder, rounds):
    """The savers take turns, so that a slow moment of the machine slows them all."""
    with tempfile.TemporaryDirectory() as root:
        times = []
        for _ in range(rounds):
            places = [(opened, tempfile.mkdtemp(dir=root)) for opened in SAVERS]
            seconds, (written, *_) = zip(*(run(builder, *place) for place in places), strict=True)
            times.append(seconds)
        show(f"{name}: run, s", times)
        show(f"{name}: on disk, MB", [[size(folder) for _, folder in places]])
        for figure, is_cached in [("reload, ms", True), ("reload with no cache, ms", False)]:
            times = []
            for _ in range(RELOADS):
                for _, folder in () if is_cached else places:
                    shutil.rmtree(f"{folder}/cache", ignore_errors=True)
                times.append([reload(builder, *place, written) for place in places])
            show(f"{name}: {figure}", times)


def main():
    steps = int(sys.argv[1]) if sys.argv[1:] else STEPS
    text = slices(steps)
    print(
        f"{'':52}{'Stateward':>10}{'with a key':>12}{'SqliteSaver':>13}"
        f"{'ours/theirs':>13}{'with a key':>12}"
    )
    compare(f"{steps} strings", build(lambda n: [text[n]], steps), 1)
    compare(f"{steps} messages", build(lambda n: [AIMessage(text[n], id=str(n))], steps), 1)
    compare(f"{steps} empty steps", build(lambda n: [], steps), 15)
    compare(f"{10 * steps} empty steps", build(lambda n: [], 10 * steps), 3)
    print("Targets for ours/theirs: a reload at most 2, and a run of empty steps at most 1.")


if __name__ == "__main__":
    main()
