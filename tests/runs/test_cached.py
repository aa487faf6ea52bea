"""A long run that has not ended is kept on this machine, for the next command."""

from operator import attrgetter
from pathlib import Path

import pytest
from support.cli import cli
from support.inside import engine_of

import stateward
from stateward.config import cache_folder
from stateward.errors import ApprovalNeededError
from stateward.log.codec import Codec
from stateward.runs.fold import RunFold

URL = "sqlite:///state.db"


def work(done):
    with stateward.open(URL) as state, state.run("long") as run:
        run.step("look", lambda: run.memory.get_state("address").value)
        for number in range(110):
            run.step("note", done.append, number)
        with pytest.raises(ZeroDivisionError):
            run.step("divide", divmod, 1, 0)
        run.checkpoint({"done": 110})
        return run.approval("ship")


@pytest.fixture
def paused():
    with stateward.open(URL) as state:
        state.memory.put("address", "12 Elm Street", source="form")
    with pytest.raises(ApprovalNeededError):
        work([])


def kept():
    return list(Path(cache_folder("index")).glob("*.fold"))


def contents(fold):
    tables = [*fold.by_call(), fold.checkpoints]
    commit = attrgetter("format", "stream", "position", "time", "actor", "key")
    records = [(r.encode(), commit(r.header)) for table in tables for r in table.values()]
    return records, fold.order, fold.beginnings, fold.cursor()


def test_the_kept_fold_equals_the_stores_and_spares_reading_it(paused, monkeypatch):
    positions, decode, done = [], Codec.decode, []

    def counting(codec, stream, position, data):
        positions.extend([position] * stream.startswith("runs/"))
        return decode(codec, stream, position, data)

    monkeypatch.setattr(Codec, "decode", counting)
    assert cli("approve", "long", "--by", "ada", "--store", URL).exit_code == 0
    with stateward.open(URL) as state:
        attempt = engine_of(state).runs.read("long")
        assert min(positions) > 110
        stored = attempt.log.stream(attempt.stream.name, RunFold())
        stored.refresh()
        assert contents(attempt.fold) == contents(stored.fold)
    assert (work(done), done) == ("ada", [])


def test_erasure_reaches_it(paused):
    assert kept()
    assert cli("state", "erase", "address", "--store", URL).exit_code == 0
    assert not kept()
    with stateward.open(URL) as state:
        assert b"Elm Street" not in engine_of(state).runs.read("long").fold.dump()


def test_a_run_that_stops_for_approval_leaves_the_next_command_no_snapshot_to_take():
    with pytest.raises(ApprovalNeededError), stateward.open(URL) as state, state.run("r") as run:
        for number in range(501):
            state.memory.put("count", number, source="till")
        run.approval("ship")
    with stateward.open(URL) as state:
        assert engine_of(state).log.backend.load("main", 0, 0).floor > 500
