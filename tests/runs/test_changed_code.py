"""Rule 5: code that changes under an open run, and what a person can say of it."""

import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support.cli import cli, cli_json
from support.tools import wait_until
from support.world import World, follow, remedy

import stateward
from stateward import RunPausedError


def mails(world, name="mail", suffix="", users="ab", outer="handle"):
    def program(run):
        for user in users:
            with run.scope(user):
                run.effect(name, world.act, user + suffix)
        run.step(outer, lambda: run.effect("log", world.act, "log"))

    return program


@pytest.mark.parametrize(
    ("change", "pauses", "named"),
    [
        ({"name": "send"}, 1, r"'\[a\]/send'.*'\[a\]/mail#1'"),
        ({"suffix": "@example.com"}, 2, r"mail#1' was reached with other arguments"),
        ({"outer": "finish"}, 1, r"'finish'.*'handle#1'"),
    ],
)
def test_a_renamed_effect_pauses_and_saying_so_repeats_nothing(
    state, cut_off, change, pauses, named
):
    world = World()
    cut_off(mails(world))
    for _ in range(pauses):
        with pytest.raises(RunPausedError, match=named) as pause, state.run("r") as run:
            mails(world, **change)(run)
        follow(pause.value, "--renamed")
    with state.run("r") as run:
        mails(world, **change)(run)
        run.effect("last", world.act, "last")
    assert world == ["a", "b", "log", "last"]


def test_an_effect_that_was_moved_into_a_step_is_found_there(state, cut_off):
    def moved(run):
        run.step("pay", lambda: run.effect("charge", world.act, 5))
        run.effect("ship", world.act, "ship")

    world = World()
    cut_off(lambda run: run.effect("charge", world.act, 5))
    with pytest.raises(RunPausedError) as pause, state.run("r") as run:
        moved(run)
    follow(pause.value, "--renamed")
    with state.run("r") as run:
        moved(run)
    assert world == [5, "ship"]


@pytest.mark.parametrize("proposed", [False, True])
def test_a_removed_effect_holds_up_new_ones_until_it_is_skipped(cut_off, proposed):
    def new():
        with stateward.open(proposals="p.jsonl" * proposed) as state, state.run("r") as run:
            assert run.step("added", int, "7") == 7
            return run.propose("ship", "mine", {}) if proposed else run.effect("ship", world.act, 2)

    world = World()
    cut_off(lambda run: (run.step("removed", int), run.effect("refund", world.act, 1)))
    with pytest.raises(RunPausedError, match=r"'ship'.*'refund#1'") as pause:
        new()
    follow(pause.value, "--skip")
    assert new()
    assert world == [1, 2][: 2 - proposed]


def test_a_changed_step_can_keep_its_result(state, cut_off):
    cut_off(lambda run: run.step("ask", str.upper, "old prompt"))
    with pytest.raises(RunPausedError) as pause, state.run("r") as run:
        run.step("ask", str.upper, "new prompt")
    assert remedy(pause.value, "--redo") == ["resolve", "r", "--redo", "ask#1"]
    follow(pause.value, "--renamed")
    with state.run("r") as run:
        assert run.step("ask", str.upper, "new prompt") == "OLD PROMPT"


def test_patched_is_false_only_in_a_run_that_had_passed_it(state, cut_off):
    def old(run, steps):
        for name in ("price", "charge")[:steps]:
            run.step(name, str, name)

    def new(run):
        run.step("price", str, "price")
        taken.append(run.patched("tax"))
        run.step("charge", str, "charge and tax" if run.patched("tax") else "charge")

    taken = []
    for steps in (0, 1, 2):
        with suppress(RunPausedError), state.run(f"r{steps}") as run:
            old(run, steps)
            raise run.pause("for the test")
        cut_off(new, f"r{steps}")
        cut_off(new, f"r{steps}")
    assert taken == [True, True, True, True, False, False]


def test_a_finished_run_does_no_new_work_until_it_is_reopened(state):
    def more():
        with state.run("r") as run:
            run.effect("late", world.act, "late")

    world = World()
    with state.run("r"):
        pass
    with pytest.raises(RunPausedError, match="has finished") as pause:
        more()
    assert (world, cli_json("runs")[0]["status"]) == ([], "finished")
    follow(pause.value, "--reopen")
    more()
    assert world == ["late"]


def test_a_live_attempt_stops_when_its_run_is_abandoned(state):
    world = World()
    with pytest.raises(stateward.RunFencedError, match="abandoned"), state.run("r") as run:
        cli("resolve", "r", "--abandon")
        run.effect("next", world.act, "next")
    assert world == []


@pytest.mark.parametrize("named", [{"run_id": "r"}, {"series": "nightly"}])
def test_after_a_restore_no_other_effect_gets_a_lost_ones_key(named):
    def pay(url, *invoices):
        with suppress(RunPausedError), stateward.open(url) as state, state.run(**named) as run:
            for invoice in invoices:
                run.effect("by argument", world.act, invoice)
                run.effect("by closure", lambda idempotency_key: world.act(0, idempotency_key))
            raise run.pause("for the test")

    world = World()
    pay("sqlite:///a.db")
    cli("copy", "sqlite:///a.db", "sqlite:///b.db")
    pay("sqlite:///a.db", "first")
    pay("sqlite:///b.db", "second")
    assert len(set(world.keys)) == 4


def test_an_answer_is_given_once_and_only_a_correction_changes_it(state):
    def charge(idempotency_key):
        return world.ask(world.act("card", idempotency_key))

    def pay():
        with state.run("r") as run:
            paid = run.effect("charge", charge)
        return paid

    def doubt():
        with pytest.raises(ConnectionError):
            pay()
        with pytest.raises(RunPausedError) as pause:
            pay()
        return pause.value

    world = World("card")
    first = doubt()
    follow(first, "--not-done")
    follow(first, "--done", status=4)
    second = doubt()
    assert "begun again" in follow(first, "--not-done", status=4).stderr
    follow(second, "--done")
    follow(second, "--not-done", status=4)
    cli("resolve", "r", "--step", "charge#1", "--not-done", status=4)
    cli("resolve", "r", "--step", "charge#1", "--correct", "--done", "--result", '"ch_1"')
    assert (pay(), len(world)) == ("ch_1", 2)


HOLDER = """
import os, time, stateward
def charge(idempotency_key):
    open("begun", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.02)
    return "receipt"
with stateward.open() as state, state.run("r") as run:
    run.effect("charge", charge)
"""


@pytest.mark.parametrize("killed", [False, True])
def test_an_effect_whose_process_lives_is_not_in_doubt(state, killed):
    with subprocess.Popen([sys.executable, "-c", HOLDER], stderr=subprocess.DEVNULL) as holder:
        try:
            wait_until(Path("begun").exists, "the effect")
            assert "still performing" in cli("resolve", "r", "--not-done", status=4).stderr
            if killed:
                holder.send_signal(signal.SIGKILL)
                holder.wait()
                cli("resolve", "r", "--done", "--result", '"receipt"')
            with state.run("r") as run:
                Path("go").touch()
                assert run.effect("charge", lambda idempotency_key: "again") == "receipt"
        finally:
            holder.kill()
