"""Work on a run's record, such as `gc` or a redo, does not change what is said of its past."""

from contextlib import suppress

import pytest
from support.audited import attempt, memory, model_call, report
from support.cli import cli, cli_json
from support.clock import FakeClock
from support.page import visiting, write_config
from support.upkeep import place  # noqa: F401

import stateward

GC = ("gc", "--older-than", "0s")


def test_a_thinned_run_keeps_its_end_and_its_place_and_says_what_it_has_lost():
    write_config("state: {retention_steps: 1}")
    for name, steps, time in (("old", 3, 1e9), ("new", 1, 1.1e9)):
        with attempt(name, clock=FakeClock(time)) as run:
            for turn in range(steps):
                run.step("model", model_call, turn)
    before = [(run["id"], run["updated_at"]) for run in cli_json("runs")]
    cli(*GC)

    assert [(run["id"], run["updated_at"]) for run in cli_json("runs")] == before
    attempts = report(run="old")["attempts"]
    assert [(a["outcome"], a["partial"]) for a in attempts] == [
        ("finished", True),
        ("upkeep", False),
    ]
    with visiting() as page:
        assert "at least 110 tokens" in page.get("/run", id="old")
        assert "at least" not in page.get("/run", id="new")


@pytest.mark.parametrize("how", [("--redo", "start"), ("--reopen",)])
def test_a_redo_or_a_reopening_is_no_attempt(how):
    with attempt() as run:
        run.step("model", model_call, "hi")
    cli("resolve", "order", *how)

    assert [a["outcome"] for a in report()["attempts"]] == ["finished", "upkeep"]
    assert "1 attempt," in cli("audit", "order").stdout
    assert cli("logs").stdout.count("is running") == 1


@pytest.mark.parametrize("is_collected", [False, True])
def test_a_decline_that_ended_the_run_is_listed_as_not_done(is_collected):
    def charge(idempotency_key):
        raise stateward.EffectNotDoneError("declined")

    with suppress(stateward.EffectNotDoneError), attempt() as run:
        run.effect("charge", charge)
    if is_collected:
        cli(*GC)

    assert [(e["step"], e["status"]) for e in report()["effects"]] == [("charge#1", "not_done")]
    assert report()["waiting"] == []


def test_a_facts_story_names_the_run_whose_read_was_redone_and_then_dropped():
    with memory() as facts:
        facts.put("price", 5, source="crm")
    with attempt() as run:
        run.step("read", lambda: run.memory.get_state("price").value)
    cli("resolve", "order", "--redo", "start")
    assert cli_json("audit", "--key", "price")["story"]["unread_runs"] == []
    cli(*GC)

    story = cli_json("audit", "--key", "price")["story"]
    assert (story["readers"], story["unread_runs"]) == ([], ["order"])


@pytest.mark.parametrize("wait", [("sleep", "2h"), ("wait_for", "ci")])
def test_a_run_whose_wait_was_erased_needs_a_person(wait):
    with memory() as facts:
        facts.put("address", "1 Mill Lane", source="crm")
    with attempt() as run:
        run.step("read", lambda: run.memory.get_state("address").value)
        getattr(run, wait[0])(wait[1])
    assert report()["run"]["needs"] == []
    cli("state", "erase", "address")

    assert report()["run"]["needs"] == ["paused"]


def test_gc_does_not_void_an_answer_to_a_failed_run(place):  # noqa: F811
    place.work("order", lambda run: run.step("divide", divmod, 1, 0))
    place.upkeep()
    [listed] = place.ids()
    cli(*GC)

    assert "is recorded" in place.answer(f"/retry {listed}")
    assert len(place.sent()) == 1


def test_gc_is_no_activity_of_a_failed_run():
    with attempt(clock=FakeClock(1e9)) as run:
        run.step("parse", int, "x")
    cli(*GC)

    assert [run["updated_at"] for run in cli_json("runs")] == ["2001-09-09T01:46:40Z"]


@pytest.mark.parametrize("is_redone", [False, True])
def test_a_runs_facts_are_listed_after_their_steps_were_dropped(is_redone):
    write_config(f"state: {{retention_steps: {9 if is_redone else 1}}}")
    with memory() as facts:
        facts.put("price", 5, source="crm"), facts.put("stale", 1, source="crm")
    with attempt() as run:
        run.step("read", lambda: run.memory.get_state("price").value)
        run.step("write", lambda: run.memory.put("total", 10, source="sum") and None)
        run.step("delete", lambda: run.memory.delete("stale"))
        run.step("last", int)
    if is_redone:
        cli("resolve", "order", "--redo", "start")
    cli(*GC)

    uses = {fact["key"]: fact["use"] for fact in report()["facts"]}
    assert uses == {"price": "read", "total": "wrote", "stale": "deleted"}
