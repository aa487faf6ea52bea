import itertools
import json
import shutil
from pathlib import Path

import pytest
from support.agents import add_labels, event_file, killed_after, serve_pull_request, use, write
from support.cli import cli, cli_json
from support.fake_github import FakeGitHub
from support.gitea import new_repository
from support.inside import engine_of
from support.issues import history
from support.models import ModelServer, ScriptedModel, call
from support.tools import in_soak, npm_package

import stateward
from stateward.agent.events import Event, parse_event
from stateward.agent.learn import Issue, learn, similar_examples
from stateward.agent.runner import Agent
from stateward.agent.task import load_task
from stateward.agent.triage import map_labels

BUG = call("answer", category="bug", reply="请问是哪个版本？")


@pytest.fixture(scope="module")
def shared_repo():
    repo = new_repository()
    add_labels(repo.client, repo.name)
    return repo


@pytest.fixture
def repo(shared_repo, monkeypatch):
    monkeypatch.setenv("STATEWARD_ENCODER", "off")
    return use(monkeypatch, shared_repo)


@pytest.fixture
def server():
    with ModelServer([BUG]) as server:
        yield server


def shown(repo, issue):
    labels = repo.client.get(f"{repo.path}/issues/{issue['number']}/labels")
    bodies = [c["body"].partition("\n")[2] for c in repo.comments(issue["number"])]
    return [label["name"] for label in labels], bodies


def triage(issue, *options, action="opened", status=0):
    event = event_file(action, issue=issue)
    return cli_json("agent", "run", "triage", "--event", event, *options, status=status)


@pytest.mark.parametrize("victim", [*in_soak("trusted"), "read-only", "apply"])
def test_killed_after_every_write_there_is_one_label_and_one_comment(victim, repo, monkeypatch):
    apply = ["apply", "proposals", "--allow", "label", "--allow", "comment"]
    if victim != "trusted":
        monkeypatch.setenv("STATEWARD_PROPOSALS", "proposals")
    with ModelServer([call("answer", category="crash", reply="?"), BUG]) as server:
        for count in itertools.count(1):
            shutil.rmtree(".stateward", ignore_errors=True)
            cli("accept-loss")
            Path("proposals").unlink(missing_ok=True)
            server.requests.clear()
            issue = repo.issue("启动时崩溃")
            event = event_file("opened", issue=issue)
            run = ["agent", "run", "triage", "--event", event, *server.options()]
            if victim == "apply":
                cli(*run)
            killed = killed_after(count, *(apply if victim == "apply" else run))
            if victim != "apply":
                cli(*run)
            if victim != "trusted":
                assert victim == "apply" or shown(repo, issue) == ([], [])
                cli(*apply)
            assert shown(repo, issue) == (["Type: Bug"], ["请问是哪个版本？"]), count
            assert len(server.requests) == 2, count
            if not killed:
                break
    assert count > 8


def test_it_remembers_that_it_has_answered(repo, server):
    issue = repo.issue("Crash")
    first = triage(issue, *server.options())
    assert triage(issue, *server.options())["status"] == "skipped"
    assert "has been answered" in triage(issue, *server.options(), action="reopened")["message"]
    assert len(server.requests) == 1 and server.requests[0]["temperature"] == 0
    # With that answer withdrawn, a new one takes its place.
    cli("source", "revoke", f"run:{first['run']}")
    server.script = [call("answer", category="bug", reply="Second thoughts")]
    cli("agent", "run", "triage", "--input", f"number={issue['number']}", *server.options())
    assert shown(repo, issue) == (["Type: Bug"], ["Second thoughts"])
    assert "Title: Crash" in server.requests[1]["messages"][1]["content"]


def test_a_re_run_begins_no_new_run_of_the_series_that_it_names(repo, server, monkeypatch):
    issue = repo.issue("Crash")
    monkeypatch.setenv("GITHUB_RUN_ID", "5")
    for attempt in "12":
        monkeypatch.setenv("GITHUB_RUN_ATTEMPT", attempt)
        assert triage(issue, *server.options(), "--series", "n")["run"] == "n-1"


def test_a_run_that_resumes_late_keeps_what_was_decided_meanwhile(repo, server):
    answered, labelled = repo.issue("Crash"), repo.issue("Hang")
    for issue in (answered, labelled):
        triage(issue, *server.options(), "--token-budget", "1", status=75)
    cli("agent", "run", "triage", "--input", f"number={answered['number']}", *server.options())
    repo.client.post(f"{repo.path}/issues/{labelled['number']}/labels", {"labels": ["Type: Bug"]})
    server.script = [call("answer", category="question", reply="Late")]
    for issue in (answered, labelled):
        triage(issue, *server.options())
    assert shown(repo, answered) == (["Type: Bug"], ["请问是哪个版本？"])
    assert shown(repo, labelled) == (["Type: Bug"], ["Late"])


@pytest.mark.parametrize(
    ("how", "change"), [("read-only", "edit"), ("approval", "close"), ("approval", "label")]
)
def test_a_late_answer_is_not_posted_on_an_issue_that_has_changed(repo, server, how, change):
    def start(issue, action="opened"):
        with pytest.MonkeyPatch.context() as patch:
            if how == "read-only":
                patch.setenv("STATEWARD_PROPOSALS", "proposals")
            return triage(issue, *server.options(), action=action, status=75 * (how == "approval"))

    def finish(run):
        if how == "read-only":
            return cli("apply", "proposals", "--allow", "label", "--allow", "comment")
        cli("approve", run)
        return cli("agent", "run", "triage", "--run", run, *server.options())

    if how == "approval":
        write({".github/stateward.yml": "proposals: {approve: [label]}"})
    issue = repo.issue("Crash")
    run, path = start(issue)["run"], f"{repo.path}/issues/{issue['number']}"
    if change == "label":
        repo.client.post(f"{path}/labels", {"labels": ["question"]})
        finish(run)
        assert shown(repo, issue) == (["question"], ["请问是哪个版本？"])
        return
    edit = {"title": "How do I start it?"} if change == "edit" else {"state": "closed"}
    issue = repo.client.patch(path, edit)
    finish(run)
    assert shown(repo, issue) == ([], [])
    if change == "edit":
        server.script = [call("answer", category="question", reply="So.")]
        finish(start(issue, "edited")["run"])
        assert shown(repo, issue) == (["question"], ["So."])


@pytest.mark.parametrize("fate", ["given", "skipped", "rejected", "waiting"])
def test_a_proposed_label_is_a_decision_only_once_it_is_given(repo, server, fate):
    issue, apply = repo.issue("Zzyzx crash"), ["apply", "proposals", "--allow", "comment"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STATEWARD_PROPOSALS", "proposals")
        run = triage(issue, *server.options())["run"]
    if fate == "skipped":
        repo.client.post(f"{repo.path}/issues/{issue['number']}/labels", {"labels": ["question"]})
    if fate in ("rejected", "waiting"):
        write({".github/stateward.yml": "proposals: {approve: [label]}"})
        cli(*apply, status=75)
    if fate == "rejected":
        cli("approve", run, "--reject")
    if fate != "waiting":
        cli(*apply, "--allow", "label")

    now = Issue(issue["number"], issue["title"], labels=("question",))
    with stateward.open() as state:
        examples = len(similar_examples(state.memory, Issue(0, issue["title"])))
        corrections = learn(state.memory, [*history(12), now]).corrections
    noted = triage(issue | {"labels": [{"name": "question"}]}, action="labeled")["message"]
    assert [examples, corrections, "Noted" in noted] == [fate == "given"] * 3


def test_an_edit_starts_no_triage_of_an_old_or_answered_issue(repo, server):
    old, answered = repo.issue("Old"), repo.issue("Crash")
    triage(answered, *server.options())
    for issue in (old, old | {"body": "More"}, answered | {"body": "More"}):
        assert "Did nothing" in triage(issue, *server.options(), action="edited")["message"]
    assert len(server.requests) == 1


def test_three_calls_on_a_long_issue_stay_within_5000_tokens(repo, server):
    write({"README.md": "An editor. " * 500})
    with stateward.open() as state:
        learn(state.memory, history())
    server.script = ["It is a bug.", call("answer", category="bug"), BUG]
    outcome = triage(repo.issue("Zzyzx", "Qwfp zxcv 崩溃. " * 3000), *server.options())
    assert (outcome["status"], outcome["model_calls"]) == ("finished", 3)
    assert outcome["tokens"] < 5000


def test_when_unsure_it_does_nothing(repo, server):
    server.script = [call("answer", category="unsure", reply="Too vague.")]
    issue = repo.issue("Hm")
    assert "Too vague" in triage(issue, *server.options())["message"]
    assert "No model is named" in triage(issue, action="reopened")["message"]
    assert shown(repo, issue) == ([], [])


def test_the_classifier_needs_no_model_and_corrections_are_kept(repo):
    renamed = {"bug": "Type: Bug", "feature": "enhancement"}
    past = [
        Issue(i.number + 1000, i.title, i.body, tuple(renamed.get(x, x) for x in i.labels))
        for i in history()
    ]
    with stateward.open() as state:
        learn(state.memory, past)
    issue = repo.issue("editor crashes on start")
    assert triage(issue)["model_calls"] == 0
    assert shown(repo, issue)[0] == ["Type: Bug"]
    corrected = {**issue, "labels": [{"name": "question"}]}
    assert triage(corrected, action="labeled")["message"] == "Noted the correction."
    with stateward.open() as state:
        best = similar_examples(state.memory, Issue(0, issue["title"]))[0]
    assert (best.labels, best.corrected_from) == (["question"], "Type: Bug")


def test_a_dry_run_and_an_estimate_change_nothing(repo, server):
    issue = repo.issue("Crash", "It crashes. " * 50)
    event, options = event_file("opened", issue=issue), server.options()
    estimate = cli_json("agent", "estimate", "triage", "--event", event, *options)
    assert server.requests == []
    outcome = triage(issue, *options, "--dry-run")
    assert [each["kind"] for each in outcome["proposed"]] == ["label", "comment"]
    assert shown(repo, issue) == ([], [])
    assert cli_json("runs") == [] and cli_json("state", "list") == []
    first, most = estimate["first_call"], estimate["at_most"]
    assert 0.7 < first["input_tokens"] / outcome["tokens"] < 1.5
    assert 0 < first["usd"] < most["usd"] and most["calls"] == 3


def test_an_estimate_uses_the_configs_own_prices():
    write({".github/stateward.yml": "cost: {prices: {models: {llama: {input: 1, output: 10}}}}"})
    first = cli_json("agent", "estimate", "patrol", "--model", "openai:llama")["first_call"]
    assert first["usd"] == pytest.approx((first["input_tokens"] + 40_960) / 1e6)


def test_each_release_gets_a_run_and_is_shown_to_the_model(server):
    write({"notes.yml": "instructions: Announce it."})
    server.script, statuses = ["Done."], []
    for tag in ("v1", "v2", "v2"):
        release = {"tag_name": tag, "assets_url": "https://example.com/assets"}
        event = event_file("published", release=release)
        ran = cli_json("agent", "run", "notes.yml", "--event", event, *server.options())
        statuses.append(ran["status"])
    assert statuses == ["finished", "finished", "skipped"]
    assert 'Body: {"release":{"tag_name":"v2"}}' in server.requests[1]["messages"][1]["content"]


def test_a_tasks_file_that_is_missing_is_named(caplog):
    write({"t.yml": "instructions: x\nfiles: [GUIDE.md]"})
    cli("agent", "estimate", "t.yml")
    assert "'GUIDE.md', under the task's `files`, is left out: No such file" in caplog.text


def test_labels_are_mapped_to_the_repositorys_own():
    wanted = load_task("triage").labels
    existing = ["not a bug", "kind/bug", "✨ Feature Request", "C-question", ":book: docs"]
    assert list(map_labels(wanted, existing).values()) == existing[1:]
    assert map_labels(wanted, ["type: bug", "BUG", "debug"]) == {"bug": "BUG"}


def test_every_example_payload_is_handled_or_skipped_with_a_reason(monkeypatch):
    index = npm_package("@octokit/webhooks-examples") / "api.github.com" / "index.json"
    kinds = {each["name"]: each["examples"] for each in json.loads(index.read_text())}
    files = [{"filename": "a", "changes": 2, "patch": "@@ -1 +1 @@\n-x\n+y"}]
    scripts = {"triage": [BUG], "review": [call("submit_review", summary="Fine.", comments=[])]}
    write({"chat.yml": "instructions: Answer.\ntools: [comment]"})
    acted = set()
    with FakeGitHub() as github, stateward.open() as state:
        add_labels(use(monkeypatch, github).client(), github.repository)
        serve_pull_request(github, files)
        for name in ("issues", "issue_comment", "pull_request"):
            for payload, task in itertools.product(kinds[name], ("triage", "review", "chat.yml")):
                event = parse_event(payload)
                assert event.name == name
                model = ScriptedModel(scripts.get(task, [call("comment", body="Hi"), "Done."]))
                agent = Agent(engine_of(state), load_task(task), model=model, dry_run=True)
                outcome = agent.handle(event)
                assert outcome.status in ("finished", "skipped") and outcome.message
                acted |= {(task, name)} if outcome.proposed else set()
    assert {name for task, name in acted if task == "triage"} == {"issues"}
    assert {name for task, name in acted if task == "review"} == {"pull_request"}
    assert len(acted) == 5
    for name in ("push", "workflow_dispatch", "repository_dispatch"):
        assert {parse_event(payload).name for payload in kinds[name]} == {name}
    for name, payloads in kinds.items():
        assert all(parse_event(payload, name).name == name for payload in payloads)


def test_inputs_that_are_not_text_are_given_as_json():
    sent = {"deploy": False, "count": 0, "to": {"a": None}, "note": "", "number": 7}
    event = parse_event({"client_payload": sent})
    assert event.inputs == {"deploy": "false", "count": "0", "to": '{"a":null}', "number": "7"}
    assert event.number == 7


@pytest.mark.parametrize(
    ("payload", "why"),
    [
        ({"comment": {"id": 1, "body": "<!-- stateward topic=t keys=k -->\n/ask"}}, "itself"),
        ({"comment": {"id": 1, "body": "/ask"}, "sender": "x[bot]"}, "A bot"),
        ({"comment": {"id": 1, "body": None}}, "does not begin with '/ask'"),
        ({"comment": {"id": 1, "body": "/ask"}, "repository": {"full_name": "a/b"}}, "from a/b"),
        ({}, "takes issue_comment"),
    ],
)
def test_events_that_start_nothing(payload, why, monkeypatch):
    monkeypatch.setenv("GITHUB_REPOSITORY", "octo/app")
    write({"chat.yml": "\ufeffInstructions: Answer.\r\nevents: Issue_Comment\r\ncommand: /ask\r\n"})
    monkeypatch.setenv("GITHUB_EVENT_PATH", str(event_file("Created", issue={}, **payload)))
    assert why in cli("agent", "run", "chat.yml").stderr


@pytest.mark.parametrize(
    ("task", "event", "why"),
    [
        ("instructions: x", "[]", "not the payload"),
        ("instructions: x", '{"number": 1, "title": "From gh issue view"}', "--input number=N"),
        ("instructions: x", "{", "not valid JSON"),
        ("instructions: x\nmax_step: 3", "{}", "unknown key `max_step`"),
        ("instructions: x\ntools: [rm]", "{}", "the tool 'rm'"),
        ("instructions: x\ntools: [shell]", "{}", "shell.allow"),
        ("instructions: x\nmemory: {write: 'agent:'}", "{}", "Stateward's own"),
        ("instructions: x\nevents: issues.opened, push", "{}", "Write a list"),
        ("tools: []", "{}", "`instructions`"),
    ],
)
def test_bad_files_are_named(task, event, why):
    write({"t.yml": task, "e.json": event})
    assert why in cli("agent", "run", "t.yml", "--event", "e.json", status=2).stderr
    assert cli_json("runs") == []


def test_an_event_without_an_issue_is_not_triaged():
    with stateward.open() as state:
        assert (
            "--input number" in Agent(engine_of(state), load_task("triage")).handle(Event()).message
        )
