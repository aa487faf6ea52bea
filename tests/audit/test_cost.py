import json
import random
import sys
from collections import Counter
from contextlib import closing

import pytest
from pytest import approx
from support.cli import cli, cli_json
from support.clock import FakeClock
from support.fake_github import FakeGitHub
from support.inside import engine_of
from support.servers import use
from support.settings import configure
from support.tools import ROOT

import stateward
from stateward.audit.cost.engines import JobLoad
from stateward.audit.cost.settings import Workload
from stateward.runs.frames import annotate
from stateward.stores import artifact, github_issues, s3_bucket

RUNS, STEPS, SECONDS = 3, 20, 15


@pytest.fixture(autouse=True)
def in_a_workflow(monkeypatch):
    """Who wrote a commit is part of its size."""
    actor = {"REPOSITORY": "octo/app", "WORKFLOW": "Nightly agent", "RUN_ID": "20123456789"}
    for name, value in {**actor, "RUN_ATTEMPT": "1", "JOB": "agent", "ACTOR": "octocat"}.items():
        monkeypatch.setenv(f"GITHUB_{name}", value)


def work(state, number, clock, steps=STEPS):
    noise = random.Random(number)

    def step(result=None):
        clock.sleep(SECONDS)
        return result

    def think():
        annotate(usage={"model": "openai:gpt-5", "input_tokens": 10_000, "output_tokens": 500})
        return step(noise.randbytes(700).hex())

    def learn():
        state.memory.put(f"fact:{number}", noise.randbytes(300).hex(), source="crm")
        step()

    with state.run(series="nightly") as run:
        for _ in range(steps):
            run.step("think", think)
        run.step("learn", learn)
        run.effect("post", lambda idempotency_key: step("posted"), idempotent=True)


def record_runs(runs=RUNS, steps=STEPS):
    """On SQLite, ten days ago. Returns the commits that it made."""
    clock = FakeClock(stateward.Clock().now() - 10 * 86400)
    with stateward.open(clock=clock) as state:
        for number in range(runs):
            work(state, number, clock, steps)
        log = engine_of(state).log
        return [c for name in log.streams() for c in log.backend.load(name, 0, 10_000).commits]


def estimate(engine, *options, runs=RUNS):
    month = cli_json("cost", "--runs", runs, *options)
    return next(each for each in month["engines"] if each["engine"] == engine)


class TestAgainstRealRuns:
    """The runs are recorded on SQLite, and the estimate is checked on the store that it is for."""

    def test_what_is_stored(self):
        commits = record_runs()
        found = estimate("sqlite")
        assert found["commits"] == len(commits)
        assert found["stored_bytes"] == approx(sum(map(len, commits)), rel=0.05)

    def test_from_assumptions_alone(self):
        commits = record_runs()
        stated = ("--steps", STEPS, "--effects", 1, "--writes", 1, "--step-bytes", 1400)
        found = estimate("sqlite", "--assume", *stated)
        assert found["commits"] == len(commits)
        assert found["stored_bytes"] == approx(sum(map(len, commits)), rel=0.1)

    def test_with_an_interval(self):
        configure("state_persistence: {checkpoint_interval: 1h}")
        commits = record_runs()
        found = estimate("sqlite")
        assert found["commits"] == len(commits)
        assert found["stored_bytes"] == approx(sum(map(len, commits)), rel=0.2)

    def test_artifacts(self):
        record_runs()
        with FakeGitHub(clock=FakeClock()) as github:
            for number in range(RUNS):
                job = github.run().job()
                store = artifact.connect("artifact:", job.environment, github.clock)
                with closing(store), stateward.open(store, clock=github.clock) as state:
                    work(state, number, github.clock)
                job.run.finish()
            held = sum(len(upload.content) for upload in github.actions.artifacts)
            found = estimate("artifact")
            assert found["requests"] == approx(len(github.requests), rel=0.1)
            assert found["stored_bytes"] == approx(held, rel=0.25)

    def test_issues(self):
        record_runs()
        with FakeGitHub(clock=FakeClock()) as github:
            for number in range(RUNS):
                url, environment = "github-issues://octo/app", github.environment()
                store = github_issues.connect(url, environment, github.clock)
                with closing(store), stateward.open(store, clock=github.clock) as state:
                    work(state, number, github.clock)
            posted = [r for r in github.requests if r.method == "POST" and "/comments" in r.path]
            found = estimate("issues")
            assert found["requests"] == approx(len(github.requests), rel=0.1)
            assert found["stored_bytes"] == approx(
                sum(len(r.json["body"]) for r in posted), rel=0.4
            )

    def test_s3(self, monkeypatch):
        record_runs()
        url, calls, clock = use("s3", monkeypatch).url(), Counter(), FakeClock()
        request = s3_bucket.Bucket._request
        monkeypatch.setattr(
            s3_bucket.Bucket, "_request", lambda self: calls.update(["s3"]) or request(self)
        )
        for number in range(RUNS):
            with stateward.open(url, clock=clock) as state:
                work(state, number, clock)
        assert estimate("s3")["requests"] == approx(calls["s3"], rel=0.1)


def test_the_workload_is_read_from_the_runs():
    record_runs()
    month = cli_json("cost", "--series", "nightly")
    load = month["workload"]
    assert load["runs"] == approx(9, rel=0.01)  # Three in ten days.
    assert (load["steps"], load["effects"], load["writes"]) == (STEPS, 1, 1)
    assert load["step_time"] == SECONDS
    assert month["origins"]["steps"] == "recorded"
    [model] = month["models"]
    assert model["input_tokens"] == approx(9 * STEPS * 10_000, rel=0.01)
    assert model["usd"] > 0
    cli("cost", "--series", "weekly", status=3)


def test_prices_can_be_overridden():
    record_runs(1)
    configure("""
cost:
  Workload: {runs: 10, runner: Linux-ARM64, job-setup: 0}
  commit_seconds: {server: 0}
  prices:
    date: 2027-03-01
    runner_minute: {linux_arm64: 1}
    server_month: 7
    models:
      openai:gpt-5: {input: 2, output: 100}
""")
    month = cli_json("cost")
    tokens = 10 * STEPS * (10_000 * 2 + 500 * 100) / 1e6
    # 22 steps of 15 s are five and a half minutes, billed as six.
    assert month["engines"][-1]["total_usd"] == approx(7 + 10 * 6 + tokens)
    assert (month["prices_date"], month["origins"]["runs"]) == ("2027-03-01", "stated")
    assert cli_json("cost", "--runs", 20)["workload"]["runs"] == 20


def test_the_documented_settings_are_the_defaults():
    defaults = cli_json("cost")
    configure((ROOT / "docs/cost.md").read_text().partition("```yaml")[2].partition("```")[0])
    assert cli_json("cost") | {"origins": None} == defaults | {"origins": None}


def test_a_model_without_a_price_is_said_to_be_left_out(monkeypatch):
    tokens = ("--input-tokens", 1000, "--output-tokens", 10)
    assert "whose price is unknown" in cli("cost", "--model", "ours:secret-1", *tokens).stdout
    monkeypatch.setitem(sys.modules, "genai_prices", None)
    assert "extra 'cost'" in cli("cost", "--model", "openai:gpt-5", *tokens).stdout


@pytest.mark.parametrize("model", ["github-copilot:gpt-5-mini", "azure-responses:gpt-5-mini"])
def test_a_provider_with_a_dash_in_its_name_is_priced(model):
    tokens = ("--runs", 1, "--input-tokens", 1_000_000, "--output-tokens", 0)
    assert cli_json("cost", "--model", model, *tokens)["models"][0]["usd"] == pytest.approx(0.25)


def test_githubs_limits_are_named():
    text = cli("cost", "--runs", 5000, "--effects", 300).stdout
    assert "requests an hour pass GitHub's 1,000" in text
    assert "uploads, and stops at 490" in text
    assert "pass an issue's 2,500" in text
    assert "pass GitHub's" not in cli("cost").stdout


@pytest.mark.parametrize("interval", [0, 5, 25, 64, 300])
def test_work_lost_agrees_with_a_crash_at_every_moment(interval):
    step, steps = 7, 4000
    saved, due, losses = 0, None, []
    for now in range(1, step * steps):
        if now % step == 0 and due is None:
            due = now + interval
        if now == due:
            saved, due = now // step * step, None
        losses.append(now + 0.5 - saved)
    job = JobLoad.of(Workload(steps=steps, effects=0, writes=0, step_time=step))
    average, worst = job.lost(interval)
    assert average == approx(sum(losses) / len(losses), rel=0.02)
    assert worst == approx(max(losses), abs=0.5)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (("--runs", "-1"), "runs"),
        (("--runs", "nan"), "runs"),
        (("--steps", "many"), "steps"),
        (("--jobs", "0"), "jobs"),
        (("--step-time", "soon"), "step_time"),
        (("--runner", "amiga"), "runner"),
        (("--input-tokens", "5"), "--model"),
        (("--model", "openai:gpt-5"), "--input-tokens"),
    ],
)
def test_a_wrong_assumption_is_named(options, named):
    assert named in cli("cost", *options, status=2).stderr


@pytest.mark.parametrize("nothing", ["--runs", "--steps", "--step-time"])
def test_zero_is_a_number_too(nothing):
    month = cli_json("cost", nothing, 0, "--model", "openai:gpt-5", "--input-tokens", 9)
    json.dumps(month, allow_nan=False)
    assert (month["engines"][0]["total_usd"] == 0) == (nothing == "--runs")
