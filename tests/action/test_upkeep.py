"""The two jobs and upkeep together, against the strict fake."""

import json
import os
import shlex
import signal
from pathlib import Path

import pytest
from support.agents import add_labels
from support.cli import cli, cli_json
from support.fake_github import Reply
from support.models import ModelServer, call
from support.runner import Step
from support.upkeep import DISPATCHED, place  # noqa: F401
from support.webhook import Webhook

import stateward
from stateward.engine import Engine
from stateward.github import runtime
from stateward.github.workflows import UPKEEP
from stateward.upkeep.streams import take_over

READ = {"contents": "read", "actions": "read", "issues": "read"}
ISSUE = {"action": "opened", "issue": {"number": 7}}
JOB = """
import json, os, signal

def note(text):
    with open("calls", "a") as calls:
        calls.write(text + " ")

def main(run):
    event = json.load(open(os.environ["GITHUB_EVENT_PATH"]))
    run.step("first", note, f"{os.environ['GITHUB_EVENT_NAME']}-{event['issue']['number']}")
    if os.path.exists("kill"):
        os.remove("kill")
        os.kill(os.getpid(), signal.SIGKILL)
    if os.path.exists("ask"):
        run.ask("Why?")
    run.step("second", note, "second")
"""


@pytest.fixture
def jobs(place, quickly):  # noqa: F811
    Path("job.py").write_text(JOB)

    class Jobs:
        def work(self, run, /, event=ISSUE, status=0, **inputs):
            run.status = "in_progress"
            inputs = {"run": "exec stateward run job.py", "event": event, **inputs}
            return quickly(Step(run.job("work", READ), place.store, **inputs), status)

        def apply(self, run, event=ISSUE, status=0, **options):
            step = Step(run.job("apply"), place.store, mode="apply", event=event, **options)
            return quickly(step, status)

        def killed(self):
            Path("kill").touch()
            self.work(run := place.github.run("job.yml", event="issues"), status=137)
            return run

    return Jobs()


def calls():
    return Path("calls").read_text().split()


def test_a_killed_run_is_continued_with_its_own_event(place, jobs):  # noqa: F811
    place.actions.workflows[UPKEEP] = {True: DISPATCHED}
    jobs.apply(run := jobs.killed())
    run.finish("failure")
    assert [each.workflow for each in place.actions.queued()] == [UPKEEP]
    place.upkeep()

    again = place.actions.queued()[-1]
    jobs.work(again, {"inputs": again.inputs})
    jobs.apply(again, {"inputs": again.inputs})

    assert calls() == ["issues-7", "second"] and place.status(f"gh-{run.id}") == "finished"
    assert (run.attempt, len(place.sent())) == (1, 2)


def test_work_that_no_apply_job_took_has_its_workflow_run_again(place, jobs):  # noqa: F811
    run = jobs.killed()
    place.upkeep()
    assert run.attempt == 1
    run.finish("failure")
    for _ in range(2):
        place.upkeep()
    assert (run.attempt, run.status, place.sent()) == (2, "queued", [])

    jobs.work(run)
    jobs.apply(run)
    run.finish("failure")  # Of some other job.
    place.upkeep()

    assert calls() == ["issues-7", "second"] and place.status(f"gh-{run.id}") == "finished"
    assert run.attempt == 2


def test_that_stops_after_three_tries_and_spares_what_was_cancelled(place, jobs):  # noqa: F811
    run, cancelled, forked = jobs.killed(), jobs.killed(), jobs.killed()
    cancelled.finish("cancelled", "The run was forcefully canceled by @ann.")
    forked.fork = True
    forked.finish("failure")
    for _ in range(5):
        run.finish("failure")
        place.upkeep()
    assert (run.attempt, cancelled.attempt, forked.attempt) == (4, 1, 1)
    retry, abandon = sorted(place.ids(), key=lambda id: _is_of(place, id, cancelled))
    place.answer(f"/abandon {abandon}")
    place.answer(f"/retry {retry}")
    assert (run.attempt, cancelled.attempt, place.issue["state"]) == (5, 1, "closed")


def _is_of(place, id, run):  # noqa: F811
    return any(id in c["body"] and f"/{run.id})" in c["body"] for c in place.github.issues.comments)


def test_a_job_that_found_the_store_down_is_run_again(place, quickly):  # noqa: F811
    down, broken = place.github.run("job.yml"), place.github.run("job.yml")
    place.github.fail("GET", "/issues", times=10**6)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("stateward.Clock.sleep", lambda *_: None)
        patch.setattr("stateward.log.backend.PATIENCE", 0)
        step = quickly(Step(down.job(), "github-issues://octo/app", run="true"), 75)
    place.github.heal()
    assert f"title={runtime.UNAVAILABLE.replace(':', '%3A')}::" in step.log
    down.finish("failure", (runtime.UNAVAILABLE, "It is down."))
    broken.finish("failure", "Process completed with exit code 1.")
    place.upkeep()
    assert (down.attempt, broken.attempt) == (2, 1)


def test_refused_proposals_are_not_tried_again(place, jobs):  # noqa: F811
    Path(".github/stateward.yml").write_text("proposals: {max_records: 1}")
    jobs.apply(run := jobs.killed(), status=5)
    run.finish("failure")
    place.upkeep()
    assert run.attempt == 1


@pytest.mark.parametrize("read_only", [True, False])
def test_a_run_that_can_tell_nobody_makes_the_job_red(place, jobs, read_only):  # noqa: F811
    def trusted_job(status, **options):
        run = place.github.run("job.yml", event="issues")
        if not read_only:
            return jobs.work(run, status=status, read_only=False, **options)
        jobs.work(run)
        return jobs.apply(run, status=status, **options)

    Path("ask").touch()
    assert "stateward init --upkeep" in trusted_job(75).log
    with Webhook() as webhook:
        trusted_job(0, env={"STATEWARD_WEBHOOK": webhook.url})
    assert "Why?" in json.dumps(webhook.bodies)
    place.actions.workflows[UPKEEP] = {True: DISPATCHED}
    trusted_job(0)
    assert [each.workflow for each in place.actions.queued()] == [UPKEEP]
    place.actions.disabled.add(UPKEEP)
    trusted_job(75)


def test_a_continuation_that_is_lost_is_dispatched_again(place, jobs):  # noqa: F811
    jobs.work(run := place.github.run("job.yml", event="issues"), deadline="0s")
    jobs.apply(run)
    run.finish("success")
    place.ahead = 600
    place.upkeep()
    place.actions.queued()[0].finish("failure")
    place.upkeep()
    assert place.sent() == [{"run-id": f"gh-{run.id}"}] * 2


def test_a_comment_that_met_an_outage_is_found_again_without_a_person(place, jobs):  # noqa: F811
    Path(".github/stateward.yml").write_text("proposals: {effects: [comment]}")
    Path("job.py").write_text("def main(r): r.propose('c', 'comment', {'number': 1, 'body': 'Hi'})")
    place.github.client().post("/repos/octo/app/issues", {"title": "Hello"})
    place.github.fail("POST", "/comments", Reply(502, "Bad gateway"), after=True)
    jobs.work(run := place.github.run("job.yml", event="issues"))
    jobs.apply(run, status=75)
    run.finish("failure")
    place.upkeep()
    [again] = place.actions.queued()
    jobs.work(again, {"inputs": again.inputs})
    jobs.apply(again, {"inputs": again.inputs})
    assert place.status(f"gh-{run.id}") == "finished" and len(place.github.issues.comments) == 1
    assert place.issue["title"] == "Hello"


def test_a_killed_triage_resumes_its_own_run_with_its_own_issue(place, jobs):  # noqa: F811
    def reply(messages):
        if len(server.requests) == 1:
            os.kill(int(Path("pid").read_text()), signal.SIGKILL)
        return call("answer", category="question", reply="See the manual.")

    client = place.github.client()
    add_labels(client, "octo/app")
    issue = client.post("/repos/octo/app/issues", {"title": "How do I start?"})
    Path(".github/stateward.yml").write_text("proposals: {effects: [comment, label]}")
    event = {"action": "opened", "issue": issue, "sender": {"login": "bea"}}
    with ModelServer(reply) as server:
        command = f"echo $$ > pid; exec stateward agent run triage {shlex.join(server.options())}"
        run = place.github.run("job.yml", event="issues")
        jobs.work(run, event, status=137, run=command)
        jobs.apply(run, event)
        run.finish("failure")
        place.upkeep()
        [again] = place.actions.queued()
        jobs.work(again, {"inputs": again.inputs}, run=command)
        jobs.apply(again, {"inputs": again.inputs})

    assert "How do I start?" in json.dumps(server.requests[-1])
    assert [(r["id"], r["status"]) for r in cli_json("runs")] == [
        (again.inputs["run-id"], "finished")
    ]
    assert [label["name"] for label in place.issue["labels"]] == ["question"]


@pytest.mark.parametrize(
    "how", ["edited", "edited and approved", "closed", "edited twice", "outage"]
)
def test_an_edit_that_starts_no_workflow_has_triage_started_again(place, jobs, how):  # noqa: F811
    def work(run, event):
        with place.inside(run, event), pytest.MonkeyPatch.context() as patch:
            patch.setenv("STATEWARD_PROPOSALS", "proposals")  # In this process, to start quickly.
            name = cli_json("agent", "run", "triage", *server.options())["run"]
        jobs.work(run, event, run='cat proposals > "$STATEWARD_PROPOSALS"; rm proposals')
        return name

    client, config = place.github.client(), Path(".github/stateward.yml")
    add_labels(client, "octo/app")
    place.actions.workflows["job.yml"] = {True: {"workflow_dispatch": {"inputs": {"number": {}}}}}
    issue = client.post("/repos/octo/app/issues", {"title": "How do I start?"})
    path, event = f"/repos/octo/app/issues/{issue['number']}", {"action": "opened", "issue": issue}
    plain, is_approved = "proposals: {effects: [comment, label]}", how.endswith("approved")
    config.write_text("proposals: {effects: [label], approve: [comment]}" if is_approved else plain)
    with ModelServer([call("answer", category="question", reply="See the manual.")]) as server:
        name = work(run := place.github.run("job.yml", event="issues"), event)
        client.patch(path, {"state": "closed"} if how == "closed" else {"title": "[Q] Start?"})
        if how == "outage":
            place.github.fail("POST", "/dispatches", Reply(429, "Wait", {"Retry-After": "3600"}))
        jobs.apply(run, event, status=75 * is_approved)
        run.finish("success")
        if how == "outage":
            place.upkeep(), place.upkeep()
        if is_approved:
            cli("approve", name)
            place.upkeep()
            config.write_text(plain)
        if how != "closed":
            [again] = place.actions.queued()
            work(again, {"inputs": again.inputs})
            if how == "edited twice":
                client.patch(path, {"title": "Start?"})
            jobs.apply(again, {"inputs": again.inputs})
            again.finish("success")
            assert "[Q] Start?" in json.dumps(server.requests[-1])
        if how == "edited twice":
            [third] = place.actions.queued()
            work(third, {"inputs": third.inputs})
            jobs.apply(third, {"inputs": third.inputs})

    starts = {"closed": 0, "edited twice": 2}.get(how, 1)
    assert place.sent() == [{"number": str(issue["number"])}] * starts
    assert {effect["status"] for effect in cli_json("audit", name)["effects"]} == {"not_done"}
    assert len(client.get(f"{path}/comments")) == (how != "closed")


def test_a_workflow_that_edits_its_own_issue_is_not_started_for_ever(place, jobs):  # noqa: F811
    client, event = place.github.client(), {}
    place.actions.workflows["job.yml"] = {True: {"workflow_dispatch": {"inputs": {"number": {}}}}}
    number = client.post("/repos/octo/app/issues", {"title": "Edited"})["number"]
    Path(".github/stateward.yml").write_text("proposals: {effects: [comment]}")
    comment = {"number": number, "body": "Hi", "only_if": {"version": "older", "or_again": True}}
    queued = [place.github.run("job.yml", event="issues")]
    for turn in range(6):
        [run] = queued
        with (
            place.inside(run, event),
            stateward.open(proposals="proposals") as state,
            state.run(f"r{turn}") as opened,
        ):
            opened.propose("comment", "comment", comment)
        jobs.work(run, event, run='cat proposals > "$STATEWARD_PROPOSALS"; rm proposals')
        jobs.apply(run, event)
        run.finish("success")
        queued = place.actions.queued()

    assert (queued, place.sent()) == ([], [{"number": str(number)}] * 5)


LEG = """
import os

def tell():
    with open("calls", "a") as calls:
        calls.write(os.environ["STATEWARD_JOB"] + " ")

def main(run):
    run.step("tell", tell)
    if os.environ["STATEWARD_JOB"] == "slow":
        run.wait_for("go")
"""


def test_a_restart_begins_no_new_run_in_the_workflows_other_jobs(place, jobs):  # noqa: F811
    def workflow(run):
        for name, series in (("early", "s"), ("slow", "s"), ("late", "s"), ("plain", "")):
            jobs.work(run, {}, name=name, series=series, **{"read-only": str(name != "late")})
        jobs.apply(run, {})
        run.finish("success")

    Path("job.py").write_text(LEG)
    workflow(place.github.run("job.yml", event="schedule"))
    cli("send", "s-slow-1", "go", input="1")
    with Engine() as engine:  # As sealing and erasure do.
        take_over(engine, engine.runs.read("s-early-1"))
    place.upkeep()
    workflow(place.actions.queued()[-1])
    assert (calls(), place.status("s-slow-1")) == (["early", "slow", "late", "plain"], "finished")
    by_hand = place.github.run("job.yml", event="workflow_dispatch")
    jobs.work(by_hand, {}, name="early", series="s")
    assert calls()[4:] == ["early"]


def test_a_start_by_hand_before_a_restart_does_its_own_work_and_the_restart_none(place, jobs):  # noqa: F811
    def workflow(run, login, kind):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GITHUB_ACTOR", login)
            for name in ("early", "slow"):
                event = {"sender": {"login": login, "type": kind}}
                jobs.work(run, event, name=name, series="s", **{"read-only": "false"})
        run.finish("success")
        return calls()

    Path("job.py").write_text(LEG)
    workflow(place.github.run("job.yml", event="schedule"), "ann", "User")
    cli("send", "s-slow-1", "go", input="1")
    place.upkeep()
    restart = place.actions.queued()[-1]
    by_hand = place.github.run("job.yml", event="workflow_dispatch")
    assert workflow(by_hand, "ann", "User") == ["early", "slow", "early"]
    assert workflow(restart, "github-actions[bot]", "Bot") == ["early", "slow", "early"]


def test_a_dispatch_by_hand_does_not_take_a_run_that_is_being_restarted(place, jobs):  # noqa: F811
    jobs.apply(run := jobs.killed())
    run.finish("failure")
    place.upkeep()
    assert place.sent() == [{"run-id": f"gh-{run.id}"}]
    by_hand = place.github.run("job.yml", event="workflow_dispatch")
    assert f"'gh-{by_hand.id}' is new" in jobs.work(by_hand, {}, run="true").log


@pytest.mark.parametrize("read_only", [True, False])
def test_a_restart_whose_run_id_has_changed_says_how_to_keep_it(place, jobs, read_only):  # noqa: F811
    def workflow(run, run_id, event, status=0):
        step = jobs.work(run, event, status, **{"run-id": run_id, "read-only": str(read_only)})
        if read_only:
            jobs.apply(run, event, status=75 * (event is ISSUE))
        run.finish("failure" if status else "success")
        return step.log

    file = Path(".github/workflows/job.yml")
    idiom = "run-id: ${{ inputs.run-id || format('issue-{0}', github.event.issue.number) }}"
    file.write_text(f"uses: octo/stateward@v1\n{idiom}")
    Path("ask").touch()
    workflow(place.github.run("job.yml", event="issues"), "issue-7", ISSUE, 0 if read_only else 75)
    cli("answer", "issue-7", "--text", "So.")
    place.upkeep()
    again = place.actions.queued()[-1]
    assert again.inputs == {"run-id": "issue-7"}

    file.write_text("uses: octo/stateward@v1\nrun-id: issue-${{ github.event.issue.number }}")
    assert "inputs.run-id ||" in workflow(again, "issue-", {"inputs": again.inputs}, 2)
    workflow(again.rerun(), "issue-7", {"inputs": again.inputs})
    assert (calls(), place.status("issue-7")) == (["issues-7", "second"], "finished")


SIBLING = """
import json, os

def tell(text):
    with open("calls", "a") as calls:
        calls.write(text + " ")

def main(run):
    event = json.load(open(os.environ["GITHUB_EVENT_PATH"]))
    run.step("tell", tell, f"told-{event['issue']['number']}")
"""


def test_a_restart_that_names_a_run_replays_the_other_job_with_its_event(place, jobs):  # noqa: F811
    def workflow(run, event, status):
        jobs.work(run, event, run="stateward run sibling.py", name="b")
        jobs.work(run, event, status)
        jobs.apply(run, event)
        run.finish("failure" if status else "success")

    Path("sibling.py").write_text(SIBLING)
    Path("kill").touch()
    workflow(place.github.run("job.yml", event="issues"), ISSUE, 137)
    place.upkeep()
    [again] = place.actions.queued()
    workflow(again, {"inputs": again.inputs}, 0)
    assert calls() == ["told-7", "issues-7", "second"]
    assert [run["status"] for run in cli_json("runs")] == ["finished"] * 2


def test_each_dispatch_that_names_a_run_gives_the_other_jobs_their_own(place, jobs):  # noqa: F811
    def work(run, event, status=0, /, **inputs):
        return jobs.work(run, event, status, read_only=False, **inputs).outputs["run-id"]

    first = place.github.run("job.yml", event="issues")
    work(first, ISSUE, run="stateward step one -- true")
    Path("kill").touch()
    work(first, ISSUE, 137, run="exec stateward run job.py --run own", name="a")
    first.finish("failure")
    event = {"inputs": {"run-id": "own"}}
    for is_restart in (False, True):
        if is_restart:
            place.upkeep()
        again = place.github.run("job.yml", event="workflow_dispatch")
        assert work(again, event, run="true") == f"gh-{first.id}"
        again.finish("success")


def test_a_restart_replays_a_series_that_has_gone_on_since(place, jobs):  # noqa: F811
    def quick(run):
        return jobs.work(run, {}, run="stateward step one -- true", series="s", read_only=False)

    quick(run := place.github.run("job.yml", event="issues"))
    Path("kill").touch()
    jobs.work(run, status=137, read_only=False)
    run.finish("failure")
    quick(later := place.github.run("job.yml", event="schedule"))
    later.finish("success")
    place.upkeep()
    [again] = place.actions.queued()
    step = jobs.work(again, {"inputs": again.inputs}, run="true", series="s", read_only=False)
    assert step.outputs["run-id"] == "s-1"


def test_neither_a_rerun_nor_a_restart_has_the_agent_do_its_task_again(place, jobs):  # noqa: F811
    def agent(run, event):
        with pytest.MonkeyPatch.context() as patch:
            jobs.work(run, event, run="env -0 > told", name="agent", read_only=False)
            for pair in Path("told").read_text().split("\0")[:-1]:  # It saves a slow start.
                patch.setenv(*pair.split("=", 1))
            cli("agent", "run", "ask.yml", *server.options())

    Path("ask.yml").write_text("instructions: Answer.")
    with ModelServer(["Done."]) as server:
        agent(run := place.github.run("job.yml", event="schedule"), {})
        agent(run.rerun(), {})
        assert len(server.requests) == 1
        jobs.work(run, {}, run="stateward step a -- true; exit 137", status=137, name="other")
        jobs.apply(run, {})
        run.finish("failure")
        place.upkeep()
        [again] = place.actions.queued()
        agent(again, {"inputs": again.inputs})
        assert len(server.requests) == 1
        agent(place.github.run("job.yml", event="schedule"), {})
        assert len(server.requests) == 2
