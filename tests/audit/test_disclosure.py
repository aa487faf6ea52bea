"""No stored value leaves by the audit that the gate would keep back."""

from contextlib import suppress
from pathlib import Path

import pytest
from support.audited import attempt, memory, model_call, report
from support.cli import cli
from support.clock import FakeClock
from support.inside import engine_of
from support.page import visiting
from support.settings import KEY, configure
from support.upkeep import place  # noqa: F401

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


def fail(value, **_):
    raise ValueError(value)


def pause(run, why, **options):
    raise run.pause(why, **options)


ENDINGS = {
    "error": lambda run, value: fail(value),
    "pause": lambda run, value: pause(run, value, reason="review"),
    "question": lambda run, value: run.ask(value),
    "approval": lambda run, value: run.approval("ship", value),
    "doubt": lambda run, value: run.effect("post", fail, value),
    "inner step": lambda run, value: (run.step("echo", str, value), pause(run, "later")),
}


def all_that_is_said(*options):
    commands = [("runs", "--json"), ("logs", "--all", "--values"), ("audit", "--values")]
    said = [cli(*command, *options).output for command in commands]
    with stateward.open() as state:
        for run in state.runs.list():
            records = [need.record.encode() for need in run.needs if need.record]
            said.append(repr([run.message, run.waiting_for, run.needs, records]))
    return "\n".join(said)


@pytest.mark.parametrize("how", ["revoke", "gc", "expire", "deny", "erase"])
def test_no_way_of_stopping_quotes_a_fact_that_is_withheld(how):
    clock = FakeClock(stateward.Clock().now() - 7200 * (how == "expire"))
    with memory(clock=clock) as facts:
        facts.put("secret", SECRET, source="crm", ttl="1h")
    for name, ending in ENDINGS.items():
        with attempt(name, clock=clock) as run:
            ending(run, read(run))
        with attempt(f"{name} in a step", clock=clock) as run:
            run.step("before", str, "harmless")
            run.step("outer", lambda: ending(run, read(run)))  # noqa: B023 - it is called at once
    if how == "deny":
        configure("policy: {rules: [{keys: secret, readers: [hr]}]}")
        assert cli("runs", "--json", "--agent", "hr").stdout.count(SECRET) >= 8
    elif how == "erase":
        with stateward.open() as state:
            state.erase("secret")
    elif how != "expire":
        cli("gc", "--older-than=0") if how == "gc" else None
        cli("source", "revoke", "crm")
    said = all_that_is_said()
    assert [line for line in said.splitlines() if SECRET in line] == []
    assert said.count("harmless") == len(ENDINGS)
    assert how == "erase" or "'outer#1' failed with ValueError. Its words are left out" in said


@pytest.mark.parametrize("reader", ["outer", "inner"])
def test_a_run_inside_another_shares_its_facts(reader):
    with stateward.open() as state, suppress(ValueError), state.run("outer") as outer:
        value = reader == "outer" and read(outer)
        with state.run("inner") as inner:
            value = inner.step("echo", str, value or read(inner))
        fail(value)
    cli("source", "revoke", "crm")
    assert SECRET not in all_that_is_said()


def test_what_is_withheld_can_be_rejected_but_not_approved_or_answered():
    for name in ("approval", "question"):
        with attempt(name) as run:
            ENDINGS[name](run, in_a_step(run))
    configure("policy: {rules: [{keys: secret, readers: [hr]}]}")
    for command in (("approve", "approval"), ("answer", "question", "--text", "yes")):
        refusal = cli(*command, status=5).output
        assert "is withheld, so nothing was done" in refusal and SECRET not in refusal
    with stateward.open() as state:
        run = state.runs.get("approval")
        [need] = run.needs
        assert need.actions == ("reject", "abandon")
        for act in (run.approve, lambda: run.settle(need.id, "approve")):
            with pytest.raises(stateward.StateAccessDeniedError):
                act()
    assert SECRET in cli("answer", "question", "--text", "yes", "--agent", "hr").output
    assert SECRET not in cli("approve", "approval", "--reject").output


def test_a_request_is_approved_again_after_the_redo_that_the_refusal_names():
    def job():
        with attempt() as run:
            read(run)
            run.approval("ship", "the same action")

    job()
    with memory() as facts:
        facts.revoke_source("crm")
        facts.put("secret", "corrected", source="erp")
    assert "stateward resolve order --redo start" in cli("approve", "order", status=5).output
    cli("resolve", "order", "--redo", "start")
    job()
    cli("approve", "order")


def test_a_request_is_withheld_only_by_what_the_approver_can_know(monkeypatch):
    notes, past = Path("notes.txt"), FakeClock(stateward.Clock().now() - 7200)
    notes.write_text("first")
    with stateward.open(clock=past) as state, suppress(stateward.RunPausedError):
        state.memory.register_validator("erp", lambda name: "v1")
        state.memory.put("secret", SECRET, source="file:notes.txt")
        state.memory.put("stock", 3, source="erp:7")
        with state.run("order") as run:
            run.memory.put("lock", True, source="job", ttl="1m")
            run.memory.release_state_for_use("stock")
            run.approval("ship", read(run))
    notes.write_text("changed")
    assert "has changed" in cli("approve", "order", status=5).output
    monkeypatch.setattr("platform.node", lambda: "a laptop with another checkout")
    cli("approve", "order")


def test_a_result_is_kept_to_the_readers_of_what_it_rests_on():
    with attempt() as run:
        run.checkpoint(in_a_step(run))
    configure("policy: {rules: [{keys: secret, readers: [hr]}]}")
    with stateward.open() as state:
        assert state.runs.get("order", context=AgentContext("hr")).checkpoint() == SECRET
        with pytest.raises(stateward.StateAccessDeniedError):
            state.runs.get("order").checkpoint()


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


def test_a_token_that_only_an_encrypted_store_keeps_is_shown_nowhere(place, monkeypatch):  # noqa: F811
    monkeypatch.setenv("STATE_ENCRYPTION_KEY", KEY)
    token = "ghp_" + "a1B2" * 9
    with attempt() as run:
        run.step("login", lambda: {"token": token})
        run.step("model", model_call, f"Use {token}")
        run.ask(f"Is {token} right?")

    commands = [("runs", "--json"), ("upkeep", "--list"), ("audit", "order", "--values")]
    shown = [cli(*command).stdout for command in commands]
    with visiting() as page:
        shown += [page.get(path, id="order").text for path in ("/run", "/transcript", "/inbox")]
        shown.append(page.get("/step", id="order", step="login#1").text)
    assert [("***" in text, token in text) for text in shown] == [(True, False)] * 7
