"""`gc` keeps recent work, doubts a wrong clock, and does not read a run twice."""

import os
import platform
from contextlib import contextmanager

import pytest
from support.cli import cli, cli_json
from support.clock import FakeClock
from support.faulty import Faulty
from support.settings import on_disk

import stateward
from stateward import StateRefusedError

START = 1_800_000_000.0
HOUR, DAY = 3600, 86_400


@pytest.fixture
def at(monkeypatch):
    @contextmanager
    def at(seconds, machine="laptop"):
        monkeypatch.setattr(platform, "node", lambda: machine)
        monkeypatch.setenv("GITHUB_RUN_ID", str(seconds))  # A new job is no new clock.
        with stateward.open("sqlite:///state.db", clock=FakeClock(START + seconds)) as state:
            yield state

    return at


def work(state, name="r", steps=8):
    calls = []
    with state.run(name) as run:
        for number in range(steps):
            run.step("n", calls.append, number)
    return len(calls)


def test_by_default_a_run_that_just_ended_loses_nothing():
    with stateward.open() as state:
        work(state)
        assert state.gc().dropped_payloads == cli_json("gc")["dropped_payloads"] == 0
        assert work(state) == 0
        cli("gc", "--older-than", "0")
        with pytest.raises(StateRefusedError, match="never run again"):
            work(state)


@pytest.mark.parametrize(("days", "dropped"), [(29, 0), (31, 3)])
@pytest.mark.parametrize("machine", ["laptop", "runner"])
def test_a_run_is_thinned_after_30_days(at, machine, days, dropped):
    with at(0) as state:
        work(state)
    with at(days * DAY) as state:
        work(state, "later")
    with at(days * DAY + 60, machine) as state:
        assert state.gc().dropped_payloads == dropped


def fill(state):
    state.memory.put("fact", 1, source="s", ttl="1h")
    state.memory.put("priced", 1, source="prices")
    state.memory.expire_source("prices", ttl="1h")
    work(state)


def check_whole(state):
    assert [s.key for s in state.memory.list_states(prefix="") if s.key != "own"] == [
        "fact",
        "priced",
    ]
    assert work(state) == 0


@pytest.mark.parametrize("ahead", [2 * HOUR, 40 * DAY, 365 * DAY])
@pytest.mark.parametrize("machine", ["laptop", "wrong"])
def test_a_clock_that_is_ahead_destroys_nothing_however_often_gc_runs(at, machine, ahead):
    with at(0) as state:
        fill(state)
    for turn in range(3):
        with at(ahead + turn * 60, machine) as state:
            # Only a jump of months tells a machine's own wrong writes from a quiet spell.
            if machine == "wrong" or ahead > 180 * DAY:
                state.memory.put("own", turn, source="s")
            assert "only this machine's clock" in state.gc().notes[0]
    with at(300) as state:
        check_whole(state)


def test_a_clock_that_stays_ahead_is_not_believed_while_others_write(at):
    for day in (0, 20, 40):
        with at((day + 100) * DAY, "wrong") as state:
            state.memory.put("own", day, source="s")
        with at(day * DAY) as state:
            state.memory.put(f"day {day}", 1, source="s", ttl="30d")
    with at(141 * DAY, "wrong") as state:
        state.gc()
    with at(41 * DAY) as state:
        assert [s.key for s in state.memory.list_states()] == ["day 20", "day 40", "own"]


def test_a_run_that_ended_on_a_clock_that_is_behind_is_still_recent(at):
    with at(0) as state:
        state.memory.put("fact", 1, source="s")
    with at(-365 * DAY, "wrong") as state:
        work(state)
    with at(60) as state:
        state.memory.put("fact", 2, source="s")
        assert state.gc().dropped_payloads == 0


def test_a_store_that_only_gc_visits_is_collected_in_the_end(at):
    with at(0) as state:
        fill(state)
    expired = []
    for day in (1, 2, 32):
        with at(day * DAY) as state:
            expired.append(state.gc().expired_facts)
    assert expired == [0, 0, 2]


def test_the_files_of_a_short_run_are_freed_once_it_has_ended():
    with stateward.open("sqlite:///store/state.db") as state:
        with state.run("short") as run:
            run.step("build", lambda: run.attach(os.urandom(300_000)))
        with pytest.raises(KeyError), state.run("failed") as run:
            kept = run.step("build", lambda: run.attach(b"needed to resume"))
            raise KeyError
        state.gc(older_than=0)
        with state.run("failed") as run:
            assert run.fetch(kept) == b"needed to resume"
        with pytest.raises(StateRefusedError, match="never run again"):
            work(state, "short")
    assert len(on_disk("store")) < 200_000


def test_a_gc_with_nothing_to_do_reads_no_run_until_one_changes():
    store = Faulty()
    with stateward.open(store) as state:
        work(state, "long"), work(state, "short", 1)
        with pytest.raises(KeyError), state.run("failed"):
            raise KeyError
        state.gc(older_than=0)
        store.calls.clear()
        assert state.gc(older_than=0).compacted_streams == 0
        assert not [
            stream for _, stream in store.calls if stream.startswith("runs/") and stream[5:]
        ]
        work(state, "failed")
        assert state.gc(older_than=0).dropped_payloads == 3
