"""Durable steps a second on one PostgreSQL server: Stateward, LangGraph's PostgresSaver and DBOS.

Every step is committed before the next begins. Concurrent runs are threads of one process, over a
pool of 16 connections. Figures are medians of three, and include starting and finishing each run.
Round trips are counted by a proxy, as the difference between a long run and a short one.

Needs the `bench` extra and `make tools`.
"""

import os
import statistics
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypedDict

from dbos import DBOS, SetWorkflowID
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.graph import END, START, StateGraph
from psycopg.rows import dict_row
from psycopg_pool import ConnectionPool

import stateward

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.proxy import Proxy
from support.servers import Postgres

STEPS = 960
POOL = 16


def increment(number):
    return number + 1


@contextmanager
def ours(dsn):
    with stateward.open(f"{dsn}?pool_size={POOL}") as state:

        def work(name, steps):
            number = 0
            with state.run(name) as run:
                for _ in range(steps):
                    number = run.step("increment", increment, number)
            return number

        yield work


class Count(TypedDict):
    number: int
    steps: int


@contextmanager
def langgraph(dsn):
    graph = StateGraph(Count).add_node("step", lambda s: {"number": increment(s["number"])})
    graph.add_edge(START, "step")
    graph.add_conditional_edges("step", lambda s: "step" if s["number"] < s["steps"] else END)
    options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    with ConnectionPool(dsn, min_size=POOL, kwargs=options) as pool:
        PostgresSaver(pool).setup()
        pool.wait()

        def work(name, steps):
            # A saver for each run, because one saver makes its threads take turns.
            compiled = graph.compile(checkpointer=PostgresSaver(pool))
            config = {"configurable": {"thread_id": name}, "recursion_limit": 2 * steps + 2}
            start = {"number": 0, "steps": steps}
            return compiled.invoke(start, config, durability="sync")["number"]

        yield work


@contextmanager
def dbos(dsn):
    config = {"name": "bench", "system_database_url": dsn, "sys_db_pool_size": POOL + 2}
    DBOS(config=config | {"log_level": "ERROR", "run_admin_server": False})
    step = DBOS.step()(increment)

    @DBOS.workflow()
    def workflow(steps):
        number = 0
        for _ in range(steps):
            number = step(number)
        return number

    def work(name, steps):
        with SetWorkflowID(name):
            return workflow(steps)

    DBOS.launch()
    try:
        yield work
    finally:
        DBOS.destroy(destroy_registry=True)


def rate(work, runs):
    names, steps = [uuid.uuid4().hex for _ in range(runs)], STEPS // runs
    with ThreadPoolExecutor(runs) as threads:
        start = time.perf_counter()
        assert list(threads.map(work, names, [steps] * runs)) == [steps] * runs
        return STEPS / (time.perf_counter() - start)


def round_trips(work, proxy):
    counts = []
    for steps in (5, 20, 220):
        before = proxy.round_trips
        work(uuid.uuid4().hex, steps)
        counts.append(proxy.round_trips - before)
    return (counts[2] - counts[1]) / 200


def measure(server, engine):
    server.sql(f"CREATE DATABASE {engine.__name__}")
    with engine(server.dsn(database=engine.__name__)) as work:
        work("warm-up", 20)
        rates = [statistics.median(rate(work, runs) for _ in range(3)) for runs in (1, 16)]
    with Proxy(server.port) as proxy, engine(server.dsn(proxy.port, engine.__name__)) as work:
        return *rates, round_trips(work, proxy)


def main():
    engines = {"Stateward": ours, "PostgresSaver": langgraph, "DBOS": dbos}
    with Postgres() as server, tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        results = {name: measure(server, engine) for name, engine in engines.items()}
    print(f"{'':14}{'steps/s, 1 run':>16}{'steps/s, 16 runs':>18}{'round trips a step':>20}")
    for name, (one, many, trips) in results.items():
        print(f"{name:14}{one:16,.0f}{many:18,.0f}{trips:20.2f}")
    one, many, _ = results.pop("Stateward")
    for name, peer in results.items():
        print(f"Against {name}: {one / peer[0]:.1f}x and {many / peer[1]:.1f}x (target 1.5x)")


if __name__ == "__main__":
    main()
