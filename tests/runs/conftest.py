from contextlib import suppress

import pytest

import stateward
from stateward.runs import waiting


@pytest.fixture
def state():
    with stateward.open() as state:
        yield state


@pytest.fixture
def impatient(monkeypatch):
    """For tests in which a branch waits for a call that never comes."""
    monkeypatch.setattr(waiting, "LEAST_PATIENCE", 0.2)


@pytest.fixture
def cut_off(state):
    """Runs a program, then leaves its run open with all that it did on record."""

    def cut_off(program, name="r"):
        with suppress(stateward.RunPausedError), state.run(name) as run:
            program(run)
            run.approval("stop here")

    return cut_off
