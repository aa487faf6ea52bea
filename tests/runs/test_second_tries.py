"""What is tried again, or read late, must fit the run as it has since become."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

import pytest
from support.cli import cli
from support.clock import FakeClock
from support.faulty import Faulty
from support.inside import engine_of
from support.settings import configure

import stateward
from stateward import (
    ApprovalRejectedError,
    Managed,
    RunPausedError,
    StateRefusedError,
    StateServiceUnavailableError,
)


@pytest.fixture
def store():
    return Faulty(local=True)


def test_a_proposal_that_failed_keeps_its_id_so_that_no_replay_proposes_it_again(store):
    with stateward.open(store, proposals="p.jsonl", clock=FakeClock()) as job:
        with suppress(RunPausedError), job.run("r") as run:
            store.down()
            with pytest.raises(StateServiceUnavailableError):
                run.propose("ship", "deploy", {})
            store.heal()
            engine_of(job).log.clock.sleep(10)
            assert run.propose("ship", "deploy", {}).step == "ship#1"
            raise run.pause("for the test")
        with job.run("r") as run:
            run.propose("ship", "deploy", {})
        assert list(engine_of(job).runs.read("r").fold.proposals) == ["ship#1"]


@pytest.mark.parametrize("collected", [False, True])
def test_an_effect_that_is_tried_again_after_a_checkpoint_is_not_repeated(collected):
    charges, answers = [], [stateward.EffectNotDoneError("Declined."), None, None]

    def charge(idempotency_key):
        if refusal := answers.pop(0):
            raise refusal
        charges.append(idempotency_key)

    def work(run):
        tries = run.restore() or 0
        while True:
            with suppress(stateward.EffectNotDoneError):
                return run.effect("charge", charge)
            run.checkpoint(tries := tries + 1)
            run.checkpoint(tries)

    configure("state: {retention_steps: 1}")
    with stateward.open() as state:
        with suppress(RunPausedError), state.run("r") as run:
            work(run)
            raise run.pause("as a kill would")
        if collected:
            state.gc(older_than=0)
        with state.run("r") as run:
            work(run)
            assert len(charges) == 1
            run.checkpoint("paid")
        cli("resolve", "r", "--reopen")
        with state.run("r") as run:
            run.restore()
            run.effect("charge", charge)
    assert len(set(charges)) == 2


def test_an_approval_is_asked_once_while_it_waits_and_anew_after_a_no():
    def ask_twice(run):
        for _ in range(2):
            with pytest.raises((RunPausedError, ApprovalRejectedError)):
                run.approval("deploy", "v1")
        raise run.pause("for the test")

    with stateward.open() as state:
        runs = engine_of(state).runs
        with suppress(RunPausedError), state.run("r") as run:
            ask_twice(run)
        assert list(runs.read("r").fold.approvals) == ["deploy#1"]
        runs.answer("r", "", approved=False, by="owner", comment="")
        with suppress(RunPausedError), state.run("r") as run:
            ask_twice(run)
        assert list(runs.read("r").fold.approvals) == ["deploy#1", "deploy#2"]


@pytest.mark.parametrize("same_process", [False, True])
def test_waiting_checkpoints_that_landed_are_not_stored_again_after_gc(store, same_process):
    def lose_the_reply(method, stream, landed):
        if method == "save" and landed:
            store.down()
            raise StateServiceUnavailableError("The reply is lost.")

    configure("{state: {retention_steps: 1}, state_persistence: {checkpoint_interval: 1h}}")
    with stateward.open(store, clock=FakeClock()) as state:
        run = state.run("r").__enter__()
        run.checkpoint([1], critical=True)
        run.checkpoint([1, 2])
        run.checkpoint([1, 2, 3])
        store.fault = lose_the_reply
        with pytest.raises(StateServiceUnavailableError):
            run._steps.attempt.writer.flush()
        store.heal()
        with stateward.open(store) as collector:
            collector.gc(older_than=0)
        if same_process:
            run._steps.attempt.writer.flush()
        with stateward.open(store) as later, later.run("r") as resumed:
            assert resumed.restore() == [1, 2, 3]
        with suppress(stateward.RunFencedError):
            run.__exit__(None, None, None)


def test_a_read_only_job_runs_no_step_again_of_a_run_that_is_thinned_as_it_opens(store):
    def work(state):
        with state.run("r") as run:
            for number in range(3):
                run.step("count", ran.append, number)

    def collect_first(method, stream, landed):
        if stream.startswith("runs/"):
            store.heal()
            trusted.gc(older_than=0)

    ran = []
    configure("state: {retention_steps: 1}")
    with stateward.open(store) as trusted, stateward.open(store, proposals="p.jsonl") as job:
        work(trusted)
        store.fault = collect_first
        with pytest.raises(StateRefusedError, match="thinned"):
            work(job)
    assert ran == [0, 1, 2]


@pytest.mark.parametrize("landed", [False, True])
def test_the_checkpoint_after_one_that_failed_is_stored(store, landed):
    def fail(method, stream, after):
        if method == "save" and after == landed:
            store.down()
            raise StateServiceUnavailableError("The store is down.")

    with stateward.open(store, clock=FakeClock()) as state:
        with state.run("r") as run:
            run.checkpoint("one")
            store.fault = fail
            with pytest.raises(StateServiceUnavailableError):
                run.checkpoint("two")
            store.heal()
            run.step("between", int)
            run.checkpoint("three")
        with state.run("r") as run:
            assert run.restore() == "three"


@dataclass
class Tally:
    turn: Annotated[int, Managed()] = 0
    total: Annotated[int, Managed("total", source="till")] = 0


def test_a_managed_fact_comes_back_as_of_the_checkpoint_that_was_stored(store):
    def refuse_the_checkpoint(method, stream, landed):
        if method == "save" and stream.startswith("runs/"):
            raise StateServiceUnavailableError("The store is down.")

    def count(failing):
        with stateward.open(store, clock=FakeClock()) as state, state.run("r") as run:
            tally = run.manage(Tally())
            run.restore()
            while tally.turn < 4:
                tally.turn, tally.total = tally.turn + 1, tally.total + 10
                if tally.turn == failing:
                    store.fault = refuse_the_checkpoint
                run.checkpoint()
            return tally

    with pytest.raises(StateServiceUnavailableError):
        count(failing=2)
    store.heal()
    assert count(failing=None) == Tally(4, 40)


def test_a_step_that_writes_a_fact_takes_the_waiting_steps_with_it(store):
    configure("state_persistence: {checkpoint_interval: 1h}")
    with stateward.open(store) as state, state.run("r") as run:
        plan = run.step("plan", lambda: "north")
        run.step("publish", lambda: state.memory.put("plan", plan, source="s").key)
        assert list(engine_of(state).runs.read("r").fold.results) == ["plan#1", "publish#1"]


def test_the_stores_work_wins_over_an_unapplied_files():
    def job(path, turns):
        state = stateward.open(proposals=path)
        with state, suppress(RunPausedError), state.run("r") as run:
            seen = run.step("who", lambda: path), run.restore()
            for turn in range(turns):
                run.checkpoint([path, turn])
            raise run.pause("for the test")
        return seen

    job("a.jsonl", 2)
    job("b.jsonl", 3)
    cli("apply", "b.jsonl")
    assert job("a.jsonl", 0) == ("b.jsonl", ["b.jsonl", 2])
