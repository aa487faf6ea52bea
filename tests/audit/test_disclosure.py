"""No stored value leaves by the audit that the gate would keep back."""

from contextlib import suppress
from pathlib import Path

import pytest
from support.audited import attempt, memory, model_call, report
from support.cli import cli
from support.clock import FakeClock
from support.inside import engine_of
from support.settings import configure

import stateward
from stateward.audit.run import RunAudit
from stateward.memory.types import AgentContext

SECRET = "quartz-7731"


def everything(*options):
    forms = [("audit", "order", "--format", f) for f in ("table", "json", "markdown", "html")]
    commands = [*forms, ("audit",), ("logs", "order"), ("logs", "--all", "--json")]
    return [cli(*command, *options).output for command in commands]


def shown(*options):
    entries = report("--values", *options)["timeline"]
    return {entry["step"]: entry["value"] for entry in entries if entry["value"] is not None}


def read(run):
    return run.memory.release_state_for_use("secret").value


def in_a_step(run):
    return run.step("read", read, run)


def in_an_outer_step(run):
    return run.step("outer", lambda: run.step("inner", str, read(run)))


def in_a_list(run):
    return run.step("list", lambda: [state.value for state in run.memory.list_states()])[0]


def derived(run):
    with memory() as facts:
        facts.put("copy", SECRET, source="other", derived_from=["secret"])
    return run.step("read", lambda: run.memory.release_state_for_use("copy").value)


def work(how, **options):
    with attempt(**options) as run:
        run.step("before", str, "harmless")
        value = how(run)
        run.step("echo", str, value)
        run.step("model", model_call, value)
        run.effect("post", lambda idempotency_key: value)
        run.approval("ship", value)


@pytest.fixture(autouse=True)
def secret():
    with memory() as facts:
        facts.put("secret", SECRET, source="crm")


def test_values_are_shown_only_on_request():
    work(in_a_step)
    assert not any(SECRET in text for text in everything())
    assert all(SECRET in text for text in everything("--values"))


@pytest.mark.parametrize("how", [read, in_a_step, in_an_outer_step, in_a_list, derived])
def test_a_revocation_withholds_all_that_followed_the_read(how):
    work(how)
    cli("source", "revoke", "crm")
    assert not any(SECRET in text for text in everything("--values"))
    assert shown() == {"before#1": "harmless"}
    found = report("--values")
    assert "the source 'crm' was revoked" in found["waiting"][0]["withheld"]
    assert {fact["status"] for fact in found["facts"]} == {"invalid"}


def test_so_does_writing_the_fact():
    def write(run):
        return run.step("write", lambda: run.memory.put("new", SECRET, source="erp").value)

    work(write)
    cli("source", "revoke", "erp")
    assert shown() == {"before#1": "harmless"}


def test_expiry():
    past = FakeClock(stateward.Clock().now() - 7200)
    with memory(clock=past) as facts:
        facts.put("secret", SECRET, source="crm", ttl="1h")
    work(in_a_step, clock=past)
    assert shown() == {"before#1": "harmless"}


def test_erasure():
    work(in_a_step)
    with stateward.open() as state:
        state.erase("secret")
    assert not any(SECRET in text for text in everything("--values"))


def test_only_a_reader_of_the_fact_sees_what_was_made_from_it():
    work(read)
    configure("policy: {rules: [{keys: secret, readers: [hr]}]}")
    assert not any(SECRET in text for text in everything("--values", "--agent", "intern"))
    assert shown("--agent", "hr")["echo#1"] == SECRET


def test_an_invalid_policy_denies():
    work(read)
    configure("policy: {rules: [{keys: secret, reader: hr}]}")
    assert SECRET not in cli("logs", "order", "--values", status=5).output


def test_a_transcript():
    with attempt() as run:
        run.step("model", model_call, "hello")
        run.step("model", model_call, in_a_step(run), 2)
        run.step("model", model_call, "and then?", 4)

    def transcript():
        with stateward.open() as state:
            return RunAudit(engine_of(state), "order", AgentContext()).transcript()

    assert [SECRET in str(call) for call in transcript()] == [False, True, True]
    cli("source", "revoke", "crm")
    assert SECRET not in str(transcript())
    assert [bool(call["withheld"]) for call in transcript()] == [False, True, True]


@pytest.mark.parametrize("how", [read, in_a_step])
def test_after_a_redo_new_work_is_shown_and_an_old_effect_is_not(how):
    def job():
        with attempt() as run:
            value = how(run)
            run.step("echo", str, value)
            run.effect("post", lambda idempotency_key: value)
            raise run.pause("later")

    job()
    with memory() as facts:
        facts.revoke_source("crm")
        facts.put("secret", "corrected", source="erp")
    cli("resolve", "order", "--redo", "start")
    job()
    assert shown()["echo#1"] == "corrected"
    assert not any(SECRET in text for text in everything("--values"))
    cli("gc", "--older-than=0")
    assert not any(SECRET in text for text in everything("--values"))


def test_a_redo_that_leaves_a_holder_ends_nothing():
    def job():
        with attempt() as run:
            value = None
            with suppress(stateward.StateRefusedError):
                value = read(run)
            run.step("second", str, run.step("first", lambda: value))
            raise run.pause("later")

    job()
    cli("source", "revoke", "crm")
    cli("resolve", "order", "--redo", "second")
    job()
    assert shown() == {}


def test_retention_does_not_forget_what_the_remaining_steps_may_hold():
    with attempt() as run:
        value = in_a_step(run)
        for _ in range(8):
            run.step("echo", str, value)
    cli("gc", "--older-than=0")
    assert len(shown()) == 5
    cli("source", "revoke", "crm")
    assert shown() == {}


def test_a_live_source_is_asked_but_the_runs_own_edit_does_not_count():
    notes = Path("notes.txt")
    notes.write_text("first")
    with memory() as facts:
        facts.put("secret", SECRET, source="file:notes.txt")
    with attempt() as run:
        in_a_step(run)
        run.step("edit", notes.write_text, "by the run")
    assert shown()["read#1"] == SECRET
    notes.write_text("by someone else")
    assert shown() == {}


def test_showing_what_rests_on_a_critical_fact_is_itself_on_record():
    def releases():
        return cli("logs", "--key", "secret").stdout.count("to 'auditor'")

    configure("policy: {rules: [{keys: secret, tier: critical}]}")
    work(in_a_step)
    report("--agent", "auditor")
    assert releases() == 0
    shown("--agent", "auditor")
    assert releases() == 1
