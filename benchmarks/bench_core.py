"""Steps, transcripts and resuming on SQLite: Stateward, LangGraph, DBOS and bare sqlite3.

All use WAL with synchronous=FULL, and have each step on disk before the next begins. The transcript
grows by one 2 KB slice of Python's standard library a step. Each measurement is a process of its
own, and each figure the median of three. Plain LangGraph needs 1 GB of temporary space.
"""

import json
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from common import keyed, slices

STEPS = 1000
KEY = ", with a key"


# Each engine returns a function that does the work. Given `stop`, that leaves the process before
# its last step, as a kill does; called again in a new process, it resumes and finishes.


def bare(message, stop, wal_pages=1000):
    db = sqlite3.connect("state.db", isolation_level=None)
    db.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
        f"PRAGMA wal_autocheckpoint = {wal_pages};"
        "CREATE TABLE IF NOT EXISTS steps (number INTEGER PRIMARY KEY, value)"
    )

    def work():
        done = [json.loads(value) for (value,) in db.execute("SELECT value FROM steps")]
        for number in range(len(done), STEPS):
            done.append(message(number))
            db.execute("INSERT INTO steps VALUES (?, ?)", (number, json.dumps(done[-1])))
        stop()
        db.close()
        return done

    return work


def bare_tuned(message, stop):
    """With Stateward's short write-ahead log, in place of SQLite's default."""
    return bare(message, stop, wal_pages=200)


def stateward_steps(message, stop):
    import stateward

    state = stateward.open("sqlite:///state.db")
    handle = state.run("bench")

    def work():
        with state, handle as run:
            done = [run.step("turn", message, number) for number in range(STEPS)]
            run.step("last", stop)
        return done

    return work


def stateward_checkpoints(message, stop):
    import stateward

    state = stateward.open("sqlite:///state.db")
    handle = state.run("bench")

    def work():
        with state, handle as run:
            done = run.restore() or []
            for number in range(len(done), STEPS):
                done.append(message(number))
                run.checkpoint(done)
            run.step("last", stop)
        return done

    return work


def langgraph(message, stop, delta=False):
    import operator
    from typing import Annotated, TypedDict

    from langgraph.channels import DeltaChannel
    from langgraph.checkpoint.sqlite import SqliteSaver
    from langgraph.graph import END, START, StateGraph

    def extend(items, writes):
        return [*(items or []), *(item for write in writes for item in write)]

    class State(TypedDict):
        count: int
        done: Annotated[list, DeltaChannel(extend) if delta else operator.add]

    def turn(state):
        new = message(state["count"])
        return {"count": state["count"] + 1, **({"done": [new]} if new else {})}

    builder = StateGraph(State).add_node("turn", turn).add_node("last", lambda state: stop())
    builder.add_edge(START, "turn").add_edge("last", END)
    builder.add_conditional_edges("turn", lambda s: "turn" if s["count"] < STEPS else "last")
    db = sqlite3.connect("state.db", check_same_thread=False)
    db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
    graph = builder.compile(SqliteSaver(db))
    thread = {"configurable": {"thread_id": "bench"}, "recursion_limit": 2 * STEPS}

    def work():
        start = None if graph.get_state(thread).next else {"count": 0, "done": []}
        with closing(db):
            return graph.invoke(start, thread, durability="sync")["done"]

    return work


def langgraph_delta(message, stop):
    return langgraph(message, stop, delta=True)


def dbos(message, stop):
    from dbos import DBOS, SetWorkflowID

    resuming = os.path.exists("state.db")
    with closing(sqlite3.connect("state.db")) as db:
        db.execute("PRAGMA journal_mode = WAL")
    config = {"name": "bench", "system_database_url": "sqlite:///state.db", "log_level": "ERROR"}
    DBOS(config=config | {"run_admin_server": False})
    turn = DBOS.step(name="turn")(message)
    done = []

    @DBOS.workflow(name="workflow")
    def workflow():
        done.extend(turn(number) for number in range(STEPS))
        stop()

    DBOS.launch()

    def work():
        if resuming:
            DBOS.retrieve_workflow("bench").get_result(polling_interval_sec=0.01)
        else:
            with SetWorkflowID("bench"):
                workflow()
        return done

    return work


ENGINES = {
    "bare sqlite3": bare,
    "bare sqlite3, short WAL": bare_tuned,
    "Stateward, steps": stateward_steps,
    "Stateward, checkpoints": stateward_checkpoints,
    f"Stateward, steps{KEY}": stateward_steps,
    f"Stateward, checkpoints{KEY}": stateward_checkpoints,
    "LangGraph": langgraph,
    "LangGraph, DeltaChannel": langgraph_delta,
    "DBOS, WAL": dbos,
}


def child(engine, mode):
    texts = slices(STEPS) if mode in ("transcript", "killed") else []

    def message(number):
        assert mode != "resume", "a finished step ran again"
        return {"speaker": "model", "text": texts[number]} if texts else None

    def stop():
        if mode in ("killed", "resume"):
            print(time.time(), flush=True)
            os._exit(0)

    work = ENGINES[engine](message, stop)
    start = time.perf_counter()
    done = work()
    print(time.perf_counter() - start, flush=True)
    assert not texts or [turn["text"] for turn in done] == texts
    os._exit(0)


def spawn(folder, *command):
    environment = {**os.environ, "XDG_CACHE_HOME": f"{folder}/cache"}
    done = subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.PIPE)
    return done.stdout


def megabytes(folder):
    with closing(sqlite3.connect(f"{folder}/state.db")) as db:
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file()) / 1e6


def measure(engine):
    with keyed(engine.endswith(KEY)):
        return figures_of(engine)


def figures_of(engine):
    def run(folder, mode):
        return float(spawn(folder, sys.executable, os.path.abspath(__file__), engine, mode))

    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        figures["empty steps/s"] = STEPS / run(folder, "empty")
    with tempfile.TemporaryDirectory() as folder:
        figures["transcript, s"] = run(folder, "transcript")
        figures["on disk, MB"] = megabytes(folder)
        if engine.startswith("Stateward"):
            Path(folder, "keep.yml").write_text(f"state: {{retention_steps: {keep(engine)}}}")
            gc = ["gc", "--older-than=0", "--store", "sqlite:///state.db", "--config", "keep.yml"]
            spawn(folder, sys.executable, "-m", "stateward", *gc)
            figures["after gc, MB"] = os.path.getsize(f"{folder}/state.db") / 1e6
    with tempfile.TemporaryDirectory() as folder:
        run(folder, "killed")
        start = time.time()
        figures["start to resumed, s"] = run(folder, "resume") - start
    return figures


def keep(engine):
    """Either way, gc keeps the whole transcript."""
    return 2 * STEPS if "steps" in engine else 5


def start_up():
    script = Path(sys.executable).with_name("stateward")
    commands = {"load": [script, "state", "load", "k"], "pass": [sys.executable, "-c", "pass"]}
    times = {name: [] for name in commands}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "value.json").write_text("1")
        spawn(folder, script, "state", "save", "k", "value.json", "--source", "s")
        for _ in range(15):
            for name, command in commands.items():
                start = time.perf_counter()
                spawn(folder, *command)
                times[name].append(time.perf_counter() - start)
    return [statistics.median(times[name]) for name in commands]


def ratios(table, key):
    import zstandard

    floor, tuned = table["bare sqlite3"], table["bare sqlite3, short WAL"]
    steps, checkpoints = table[f"Stateward, steps{key}"], table[f"Stateward, checkpoints{key}"]
    peers = [figures for name, figures in table.items() if name.startswith(("Lang", "DBOS"))]
    plain = table["LangGraph"]
    rate, took, resumed = "empty steps/s", "transcript, s", "start to resumed, s"
    zstd = len(zstandard.compress(json.dumps(slices(STEPS)).encode(), 3)) / 1e6
    with keyed(bool(key)):
        load, nothing = start_up()
    return {
        "empty steps, against the fastest peer (target 2)": steps[rate]
        / max(p[rate] for p in peers),
        "empty steps, against bare sqlite3 (0.6, then 0.9)": steps[rate] / floor[rate],
        "empty steps, against bare sqlite3 with the same short WAL": steps[rate] / tuned[rate],
        "transcript, against the fastest peer (2)": min(p[took] for p in peers) / steps[took],
        "checkpoints, against plain LangGraph (5)": plain[took] / checkpoints[took],
        "resuming, against the fastest peer (4)": min(p[resumed] for p in peers) / steps[resumed],
        "steps after gc, against zstd's size (at most 1.5)": steps["after gc, MB"] / zstd,
        "checkpoints after gc, likewise": checkpoints["after gc, MB"] / zstd,
        "state load, against python -c pass (at most 8)": load / nothing,
        "state load, in ms": load * 1e3,
    }


def main():
    rounds = [{engine: measure(engine) for engine in ENGINES} for _ in range(3)]
    table = {
        engine: {name: statistics.median(r[engine][name] for r in rounds) for name in figures}
        for engine, figures in rounds[0].items()
    }
    for engine, figures in table.items():
        print(f"{engine:35}", "  ".join(f"{name} {value:8.3f}" for name, value in figures.items()))
    plain, sealed = ratios(table, ""), ratios(table, KEY)
    print(f"{'plain':>7}{'with a key':>12}")
    for label in plain:
        print(f"{plain[label]:7.2f}{sealed[label]:12.2f}  {label}")


if __name__ == "__main__":
    child(*sys.argv[1:]) if sys.argv[1:] else main()
