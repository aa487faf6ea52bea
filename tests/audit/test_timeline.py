import asyncio
import itertools
import json
import os
import shlex
import signal
import sqlite3
import subprocess
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime
from pathlib import Path

import jsonschema
import msgspec
import pytest
from support.audited import attempt, memory, model_call, report, told
from support.cli import STATEWARD, cli, cli_json, process
from support.clock import FakeClock
from support.faulty import Faulty
from support.inside import engine_of
from support.settings import KEY, configure
from support.tools import ROOT

import stateward
from stateward.audit import reports
from stateward.audit.model import Report
from stateward.audit.run import RunAudit
from stateward.memory.types import AgentContext
from stateward.stores.sqlite import SqliteStore

JOB = """
import os
from pathlib import Path

def charge(idempotency_key):
    if not Path("charged").exists():
        Path("charged").touch()
        os.kill(os.getpid(), 9)

def main(run):
    run.step("price", lambda: run.memory.release_state_for_use("price").value)
    run.step("judge", lambda: run.memory.put("risk", "low", source="model") and None)
    run.effect("charge", charge)
    run.approval("ship", {"to": "Oslo"})
    run.step("report", str)
"""


def lines(*arguments):
    return [json.loads(line) for line in cli("logs", *arguments, "--json").stdout.splitlines()]


def test_a_killed_run_is_finished_by_typing_what_the_audit_says():
    Path("job.py").write_text(JOB)
    store = ("--store", "sqlite:///my state.db")
    cli("state", "save", "price", "--source", "crm", *store, input="5")
    process("run", "job.py", "--run", "order", *store, status=-signal.SIGKILL)

    killed = report(*store)
    assert [(e["step"], e["status"]) for e in killed["effects"]] == [("charge#1", "in_doubt")]
    assert [(f["key"], f["use"], f["source"]) for f in killed["facts"]] == [
        ("price", "read", "crm"),
        ("risk", "wrote", "model"),
    ]
    again = killed["run"]["remedy"].splitlines()[-1]
    assert again.strip() in cli("audit", "order", *store).stdout
    assert again.strip() in cli("logs", "order", *store).stderr
    for kind, status in (("in_doubt", 75), ("approval", 0)):
        [waiting] = report(*store)["waiting"]
        assert waiting["kind"] == kind
        cli(*shlex.split(waiting["commands"][0])[1:])
        process(*shlex.split(again)[1:], status=status)

    done = report(*store)
    assert (done["run"]["status"], done["run"]["remedy"], done["waiting"]) == ("finished", "", [])
    assert [a["outcome"] for a in done["attempts"]] == ["superseded", "paused", "finished"]
    assert [(e["attempt"], e["kind"]) for e in done["timeline"]] == [
        *(
            (1, kind)
            for kind in ("attempt", "released", "step", "step", "fact", "effect", "effect")
        ),
        *((2, kind) for kind in ("attempt", "approval", "status", "approval")),
        *((3, kind) for kind in ("attempt", "approval", "step", "status")),
    ]
    assert done["chain"]["head"] == cli_json("verify", *store)["head"]
    schema = json.loads((ROOT / "docs/schemas/audit.json").read_text())
    assert schema == {"$schema": schema["$schema"], **msgspec.json.schema(Report)}
    for each in (killed, done, cli_json("audit", *store)):
        jsonschema.validate(each, schema)
    assert lines("order", *store) == done["timeline"]


class TestSavedByResuming:
    def work(self, clock, steps, stop=True):
        def call(number):
            clock.sleep(10)
            return model_call("hello", tokens=100 * number)

        with attempt(clock=clock) as run:
            for number in range(1, steps + 1):
                run.step("call", call, number)
            if stop:
                raise run.pause("later")

    def test_it_is_what_starting_again_would_have_repeated(self):
        clock = FakeClock()
        self.work(clock, 2)
        self.work(clock, 2)  # This one finds nothing new to do.
        self.work(clock, 3)
        self.work(clock, 3, stop=False)
        found = report()
        assert [a["saved"]["steps"] for a in found["attempts"]] == [0, 0, 2, 3]
        assert [a["steps"] for a in found["attempts"]] == [2, 0, 1, 0]
        saved = {"steps": 5, "seconds": 50, "input_tokens": 300 + 600, "output_tokens": 50}
        assert found["saved"] == saved
        assert "Resuming saved 5 steps, 50.0 s, 950 tokens." in cli("audit", "order").stdout

    def test_work_done_again_is_paid_for_and_not_saved(self):
        clock = FakeClock()
        self.work(clock, 3)
        cli("resolve", "order", "--redo", "call#2")
        self.work(clock, 3, stop=False)
        found = report()
        assert (found["saved"]["steps"], found["saved"]["input_tokens"]) == (1, 100)
        assert [(m["calls"], m["input_tokens"]) for m in found["models"]] == [(5, 1100)]

    def test_an_inner_step_is_counted_once(self):
        clock = FakeClock()
        for stop in (True, False):
            with attempt(clock=clock) as run:
                run.step("outer", lambda r=run: r.step("a/b", clock.sleep, 7) or clock.sleep(1))
                if stop:
                    raise run.pause("later")
        assert report()["saved"]["seconds"] == 8

    def test_gc_is_not_an_attempt_that_saved_anything(self):
        self.work(FakeClock(), 8, stop=False)
        cli("gc", "--older-than=0")
        found = report()
        assert [a["outcome"] for a in found["attempts"]] == ["finished", "upkeep"]
        assert (found["saved"]["steps"], found["run"]["steps"]) == (0, 8)
        assert [kind for kind, _ in told(found["timeline"])].count("status") == 1


@pytest.mark.parametrize("sealed", [False, True])
def test_earlier_pauses_and_refusals_outlive_compaction_and_the_index(
    sealed, monkeypatch, tmp_path
):
    if sealed:
        monkeypatch.setenv("STATE_ENCRYPTION_KEY", KEY)
    configure("policy: {rules: [{keys: salary, readers: [hr]}, {keys: limit, tier: critical}]}")
    with memory() as facts:
        for key in ("salary", "limit", "old"):
            facts.put(key, 1, source=f"of-{key}")
        facts.revoke_source("of-old")
    with attempt() as run:
        for key in ("salary", "limit", "old"):
            with suppress(stateward.StateRefusedError):
                run.memory.release_state_for_use(key)
        raise ValueError("first trouble")
    with attempt() as run:
        run.memory.put("note", 1, source="me")
        run.memory.delete("note")
    before = lines("order")
    verdicts = {(e["kind"], e["key"], e["source"]): e["summary"] for e in before if e["key"]}
    assert "allows only ['hr']" in verdicts["refused", "salary", "of-salary"]
    assert "was revoked" in verdicts["refused", "old", "of-old"]
    assert told(before).count(("released", "limit")) == 1
    assert [e["summary"][:6] for e in before if e["key"] == "note"] == ["Save '", "Delete"]
    assert any("first trouble" in entry["summary"] for entry in before)

    cli("gc", "--older-than=0")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    assert [entry for entry in lines("order") if entry["kind"] != "upkeep"] == before


def test_one_run_is_read_without_reading_main_or_the_others():
    store = Faulty()
    with stateward.open(store) as state:
        for name in ("other", "order"):
            with state.run(name) as run:
                run.memory.put(name, 1, source="me")
        loads, load = [], store.real.load
        store.real.load = lambda *call: loads.append(page := load(*call)) or page
        found = reports.run_report(engine_of(state), "order", AgentContext())
    assert sum(len(page.commits) for page in loads) == found.chain.commits == 2


class TestFilters:
    @pytest.fixture(autouse=True)
    def history(self, monkeypatch):
        clock = FakeClock(datetime(2026, 3, 1, 12, tzinfo=UTC).timestamp())
        for user, key, source in (("Ada", "a:1", "crm"), ("bo", "a:2", "erp"), ("bo", "b", "crm")):
            monkeypatch.setenv("GITHUB_ACTOR", user)
            with attempt(clock=clock) as run:
                run.memory.put(key, 1, source=source)
                raise run.pause("later")
            clock.sleep(86400)

    @pytest.mark.parametrize("run", [(), ("order",)])
    @pytest.mark.parametrize(
        ("options", "keys"),
        [
            (("--key", "a:*"), "a:1 a:2"),
            (("--key", "a"), ""),
            (("--source", "crm"), "a:1 b"),
            (("--actor", "ADA"), "a:1"),
            (("--actor", "bo", "--source", "crm"), "b"),
            (("--since", "2026-03-02"), "a:2 b"),
            (("--until", "2026/3/2"), "a:1 a:2"),
            (("--since", "2026-03-02T13:00+01:00", "--until", "2026-03-02 12:00 UTC"), "a:2"),
            (("--since", "5000 weeks ago"), "a:1 a:2 b"),
            (("--until", "5000w"), ""),
        ],
    )
    def test_each(self, run, options, keys):
        for entries in (lines(*run, *options), cli_json("audit", *run, *options)["timeline"]):
            assert [entry["key"] for entry in entries if entry["key"]] == keys.split()

    def test_a_time_that_cannot_be_read(self):
        for text in ("03/02/2026", "yesterday"):
            assert "year first" in cli("logs", "--since", text, status=2).stderr

    def test_the_limit_keeps_the_last_entries(self):
        whole, last = report(), report("--limit", 2)
        assert last["timeline"] == whole["timeline"][-2:]
        assert last["omitted"] == len(whole["timeline"]) - 2

    def test_the_export_has_each_entry_once(self):
        assert sorted(told(lines("--all"))) == sorted(told(lines("order")) + [("status", "")] * 3)


def test_follow_prints_as_the_run_goes_and_ends_with_it():
    with attempt() as run:
        run.step("first", int)
        command = [*STATEWARD, "logs", "order", "--follow", "--json"]
        follower = subprocess.Popen(command, stdout=subprocess.PIPE)
        seen = [json.loads(follower.stdout.readline()) for _ in range(2)]
        run.step("second", lambda: run.memory.put("key", 1, source="me") and None)
        seen += [json.loads(follower.stdout.readline()) for _ in range(2)]
        cli("gc", "--older-than=0")
        run.step("third", int)
    seen += map(json.loads, follower.communicate()[0].splitlines())
    assert follower.returncode == 0
    assert sorted(told(seen)) == sorted(told(lines("order")))
    assert told(seen)[-2:] == [("step", "third#1"), ("status", "")]


@pytest.mark.parametrize("meanwhile", ["gc", "the end"])
def test_a_follower_is_told_all_in_order_whenever_the_run_moves(meanwhile, monkeypatch):
    load, countdown = SqliteStore.load, [0]

    def load_beside_the_run(*arguments):
        page = load(*arguments)
        countdown[0] -= 1
        if not countdown[0]:
            cli("gc", "--older-than=0") if meanwhile == "gc" else (run.step("last", int), end())
        return page

    monkeypatch.setattr(SqliteStore, "load", load_beside_the_run)
    for number in itertools.count(1):
        with stateward.open() as state, ExitStack() as stack:
            run, end = stack.enter_context(attempt(f"r{number}")), stack.close
            run.step("first", int)
            audit = RunAudit(engine_of(state), run.id, AgentContext())
            seen = audit.timeline()
            run.step("second", int)
            countdown[0] = number
            seen += audit.news()
            if countdown[0] > 0:
                countdown[0] = 0
                break
            end()
            seen += audit.news()
        printed = told(msgspec.to_builtins(seen))
        assert sorted(printed) == sorted(told(lines(run.id))), number
        assert [kind for kind, _ in printed if kind != "upkeep"][-1] == "status", number
    assert number > 2


def test_following_the_store():
    with memory() as facts:
        facts.put("first", 1, source="me")
        with subprocess.Popen([*STATEWARD, "logs", "-f"], stdout=subprocess.PIPE) as follower:
            try:
                assert b"Save 'first'" in follower.stdout.readline()
                facts.revoke_source("me")
                assert b"'me' is revoked" in follower.stdout.readline()
            finally:
                follower.kill()


@pytest.mark.parametrize("harm", ["UPDATE commits SET data = data || 'x'", "DELETE FROM commits"])
def test_a_damaged_run_is_told_as_far_as_it_can_be_trusted(harm):
    with attempt() as run:
        run.step("first", str, "value")
        run.step("second", int)
    with closing(sqlite3.connect(".stateward/state.db")) as db, db:
        db.execute(
            harm.replace("data || 'x'", "CAST(data || 'x' AS BLOB)")
            + " WHERE stream GLOB 'runs/*' AND position = 3"
        )
    found = report("--values", status=5)
    assert (found["chain"]["verdict"], found["chain"]["commits"]) == ("damaged", 2)
    assert "position 3" in found["chain"]["problem"]
    assert [e["value"] for e in found["timeline"] if e["kind"] == "step"] == [None]
    assert "'first'" in cli("logs", "order", status=5).stdout
    assert "DAMAGED" in cli("audit", status=5).stdout
    assert cli_json("audit", "--no-verify")["chain"]["verdict"] == "unchecked"
    cli("logs", "--all", status=5)


def test_the_inbox_has_what_only_a_person_can_settle(monkeypatch):
    configure("policy: {rules: [{keys: '*address', conflict: hold}]}")
    monkeypatch.setattr(reports, "PAGE", 2)

    def fail(idempotency_key):
        raise ValueError("no answer")

    with memory() as facts:
        for source in ("crm", "the form"):
            facts.put("-address", source, source=source)
    for name in ("a", "b", "c", "abandoned"):
        with attempt(name) as run:
            run.approval("ship")
    cli("resolve", "abandoned", "--abandon")
    with attempt("expired", clock=FakeClock(1e9)) as run:
        run.approval("ship")
    with attempt("doubt") as run:
        run.effect("charge", fail)

    def look(idempotency_key):
        return cli_json("audit")["waiting"]

    with attempt("at work") as run:
        waiting = run.effect("look", look)
    assert sorted((item["kind"], item["run"] or item["key"]) for item in waiting) == [
        *(("approval", name) for name in "abc"),
        ("conflict", "-address"),
        ("expired", "expired"),
        ("in_doubt", "doubt"),
    ]
    for item in waiting:
        cli(*shlex.split(item["commands"][-1])[1:])
    assert cli_json("audit")["waiting"] == []
    assert cli("state", "load", "--", "-address").stdout.strip() == '"the form"'


def test_a_read_only_job_sees_its_own_proposals(monkeypatch):
    monkeypatch.setenv("STATEWARD_PROPOSALS", "proposals.jsonl")
    with attempt() as run:
        run.step("think", lambda: run.memory.put("key", 1, source="me") and "thought")
    proposed = report("--values")
    expected = [("attempt", ""), ("step", "think#1"), ("fact", "think#1"), ("status", "")]
    assert told(proposed["timeline"]) == expected
    assert proposed["timeline"][1]["value"] == "thought"
    cli("apply", os.environ["STATEWARD_PROPOSALS"])
    monkeypatch.delenv("STATEWARD_PROPOSALS")
    assert told(report()["timeline"]) == expected


def test_nothing_to_report():
    assert "Runs: none." in cli("audit").stdout
    assert cli("logs").stdout == ""
    for command in ("audit", "logs"):
        assert "no run 'nope'" in cli(command, "nope", status=3).stderr
    cli("audit", "--json", "--format", "html", status=2)


def test_a_change_of_status_is_said_once():
    with attempt() as run:
        raise run.pause("enough")
    with attempt():
        raise ValueError("no stock")
    with attempt():
        pass
    assert [entry["summary"] for entry in lines("order") if entry["kind"] == "status"] == [
        "The run 'order' is paused: enough",
        "The run 'order' has failed: ValueError: no stock",
        "The run 'order' has finished",
    ]


def test_an_erasure_is_not_taken_for_the_work_that_it_records_again():
    with stateward.open(clock=FakeClock(1e9)) as state:
        state.memory.put("k", "secret", source="s")
        with suppress(stateward.RunPausedError), state.run("r") as run:
            run.step("read", lambda: run.memory.release_state_for_use("k").value)
            run.effect("mail", lambda idempotency_key: None)
            run.ask("Why?")
    [mailed] = cli_json("audit", "r")["effects"]
    cli("state", "erase", "k")

    after = cli_json("audit", "r")
    assert [attempt["outcome"] for attempt in after["attempts"]] == ["paused", "upkeep"]
    assert after["effects"] == [mailed]


def test_an_effect_that_was_performed_once_is_told_once():
    async def job():
        with stateward.open() as state, suppress(stateward.RunPausedError):
            state.memory.put("to", "ann", source="crm")
            async with state.run("order") as run:
                run.effect("mail", lambda idempotency_key: run.memory.get_state("to").value)
                await run.effect("post", lambda idempotency_key: asyncio.sleep(0))
                raise run.pause("enough")

    asyncio.run(job())
    cli("resolve", "order", "--redo", "start")
    assert [e["summary"] for e in report()["timeline"] if e["kind"] == "effect"] == [
        f"{verb} effect {name!r}" for name in ("mail", "post") for verb in ("Begin", "Finish")
    ]


def test_a_plain_step_that_is_to_be_tried_again_is_no_effect():
    with attempt() as run:
        with suppress(KeyError):
            run.step("lookup", {}.pop, "a")
        run.step("after", int)
        raise run.pause("enough")
    cli("resolve", "order", "--step", "lookup#1", "--correct", "--not-done")

    found = report()
    assert found["effects"] == [] and found["run"]["due"]
    assert told(found["timeline"])[-1] == ("forget", "lookup#1")
