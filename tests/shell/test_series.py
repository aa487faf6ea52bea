"""A series whose script leaves its run open."""

import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.cli import STATEWARD, cli, cli_json
from support.steps import follow, go_to_another_machine, lines, script

from stateward.shell.finishing import may_leave_open

pytestmark = pytest.mark.usefixtures("store")

FETCH = "step fetch -- sh -c 'echo x >> ../fetched'"


@pytest.fixture(autouse=True)
def series(monkeypatch):
    monkeypatch.setenv("STATEWARD_SERIES", "n")


@pytest.fixture
def night(monkeypatch):
    """Makes the calls that follow those of a new workflow run, a day later."""
    days, now = [], time.time

    def night():
        days.append(86400)
        monkeypatch.setenv("GITHUB_RUN_ID", str(len(days)))

    monkeypatch.setattr(time, "time", lambda: now() + sum(days))
    return night


def call(name, status=0):
    return cli("step", name, "--", "sh", "-c", f"echo {name} >> ran", status=status)


def test_a_script_that_never_finishes_is_stopped_at_its_second_start():
    script(FETCH)
    follow(script(FETCH, status=75), "--finish")
    script(FETCH)
    assert len(lines("../fetched")) == 2


@pytest.mark.parametrize(
    "rest",
    [
        "[ -e news ] || exit 0\nstep publish --finish -- true",
        "if [ -e news ]; then\n  step publish --finish -- true\nfi",
        "step any -- test -e news || exit 0\nstep --finish",
    ],
)
def test_so_is_one_that_ends_early_on_a_day_with_no_news(rest):
    Path("news").touch()
    script(f"set -e\n{FETCH}\n{rest}")
    Path("news").unlink()
    script(f"set -e\n{FETCH}\n{rest}")
    follow(script(f"set -e\n{FETCH}\n{rest}", status=75), "--finish")


@pytest.mark.parametrize(
    ("text", "is_sign"),
    [
        ("step a -- x\n[ -s news ] && exit\nstep --finish", True),
        ("step a -- x\n[ ! -s news ] || step b --finish -- x", True),
        ("step a -- x\ncase $1 in\n  all) step --finish;;\nesac", True),
        ("step a -- x\nif y; then\n  step b -- x\n  exit 0\nfi\nstep --finish", True),
        ("quit() { echo $1; exit 0; }\nstep a -- x\ny || quit none\nstep --finish", True),
        (". ./lib.sh\nstep a -- x\ny || quit\nstep --finish", True),
        (". ./lib.sh\ny || quit\nstep a -- x\ny || die\nstep --finish", False),
        ("y || exit 0\nstep a -- x\nstep --finish", False),
        ("step a -- x\nstep b -- x\ny || exit 0\nstep --finish", False),
        ("step a -- x || exit\ny || exit 1  # not exit 0\nsh -c 'exit 0'\nstep --finish", False),
        ("step a -- x\ny || { step --finish; exit 0; }\nstep --finish\nif y; then z; fi", False),
        ("step a -- x\nif y; then step b --finish -- x; else step --finish; fi", False),
        ("step a -- x\nif y; then step --finish; else exit 1; fi", False),
        ("trap 'step --finish' EXIT\nstep a -- x\nexit 0", False),
        ("- run: exit 0\n  if: y\n- run: step --finish\n  if: success()\n- if: y", False),
        ("- run: step a -- x\n- if: steps.a.outputs.news\n  run: step --finish", True),
        ("- run: |\n    [ -s news ] || exit 0\n    step --finish", True),
    ],
)
def test_what_counts_as_a_way_past_the_finish(text, is_sign):
    Path("lib.sh").write_text("die() {\n  exit 1\n}\nquit() {\n  exit 0\n}\n")
    (file := Path("job.yml" if text.startswith("-") else "job.sh")).write_text(text)
    assert may_leave_open(SimpleNamespace(scripts=lambda: [file]), "a") == is_sign


@pytest.mark.parametrize("then", ["", "|| exit 1"])
def test_one_that_could_end_early_resumes_after_a_failure(then):
    text = f"set -e\n{FETCH}\nstep b -- test -e ok {then}\n[ -e ok ] || exit 0\nstep --finish"
    script(text, status=1)
    Path("ok").touch()
    script(text)
    assert len(lines("../fetched")) == 1


def test_that_script_resumes_if_a_step_was_cut_off(monkeypatch):
    text = f"{FETCH} && step long -- sh -c '[ -e ../again ] || kill -9 $PPID'"
    script(text, status=137)
    go_to_another_machine(monkeypatch, "../other")
    Path("../again").touch()
    script(text)
    assert len(lines("../fetched")) == 1


def test_a_script_that_does_finish_resumes_after_a_kill_between_steps():
    text = f"{FETCH}; [ -e again ] || kill -9 $$; step --finish"
    script(text, status=-9)
    Path("again").touch()
    script(text)
    assert len(lines("../fetched")) == 1


@pytest.mark.parametrize("end", ['. "$(dirname "$0")/lib/end.sh"', "here=..; . $here/lib/end.sh"])
def test_so_does_one_that_finishes_in_another_file(end):
    Path("../lib").mkdir()
    Path("../lib/end.sh").write_text("step --finish")
    text = f"{FETCH}; [ -e again ] || kill -9 $$; {end}"
    script(text, status=-9)
    Path("again").touch()
    script(text)
    assert len(lines("../fetched")) == 1


def job(monkeypatch, name, attempt, *, to, label="it", status=0):
    for key, value in {"RUN_ID": "5", "RUN_ATTEMPT": str(attempt), "JOB": name}.items():
        monkeypatch.setenv(f"GITHUB_{key}", value)
    cli("step", "test", "--", "true")
    Path("to").write_text(f"{to}\n" * (not status))
    cli("step", f"check {label}", "--", "test", "-s", "to", status=status)
    if not status:
        cli("step", "deploy", "--effect", "--finish", "--", "sh", "-c", "cat to >> ran")


def test_a_re_run_does_not_take_another_jobs_run_for_its_own(monkeypatch):
    job(monkeypatch, "first", 1, to="staging")
    for attempt in (2, 3):
        job(monkeypatch, "second", attempt, to="production")
    job(monkeypatch, "first", 3, to="staging")
    assert lines("ran") == ["staging", "production"]


def test_a_re_run_replays_each_of_its_jobs_runs_once(monkeypatch):
    for attempt, places in enumerate(("a", "ab", "abc"), 1):
        for place in places:
            job(monkeypatch, "all", attempt, to=place)
    assert lines("ran") == ["a", "b", "c"]


def test_also_before_one_that_failed(monkeypatch):
    for attempt in (1, 2):
        job(monkeypatch, "all", attempt, to="a", label="a")
        job(monkeypatch, "all", attempt, to="b", label="b", status=2 - attempt)
    assert lines("ran") == ["a", "b"]


def test_a_re_run_in_a_matrix_resumes_the_run_that_failed(monkeypatch):
    job(monkeypatch, "matrix", 1, to="a")
    job(monkeypatch, "matrix", 1, to="b", status=1)
    monkeypatch.setenv("GITHUB_RUN_ATTEMPT", "2")
    cli("step", "only b has this", "--", "true")
    job(monkeypatch, "matrix", 2, to="b")
    assert lines("ran") == ["a", "b"]


def test_a_job_of_a_matrix_neither_replays_nor_resumes_anothers_run(monkeypatch):
    def leg(to, attempt, **outcome):
        monkeypatch.setenv("ACTIONS_ORCHESTRATION_ID", f"plan{attempt}.matrix.{to}")
        job(monkeypatch, "matrix", attempt, to=to, **outcome)

    leg("a", 1)
    leg("b", 2, status=1)
    monkeypatch.setenv("ACTIONS_ORCHESTRATION_ID", "plan2.matrix.c")
    assert "another job of this matrix" in call("test", status=2).stderr
    for to in "abc":
        leg(to, 3)
    assert lines("ran") == ["a", "b", "c"]


def test_nor_does_it_take_anothers_wait_even_if_both_have_names(monkeypatch):
    monkeypatch.setenv("GITHUB_RUN_ID", "5")
    for place, status in ("a", 75), ("b", 2):
        monkeypatch.setenv("ACTIONS_ORCHESTRATION_ID", f"plan.deploy.{place}")
        monkeypatch.setenv("STATEWARD_JOB", place)
        cli("wait", "--approval", "Deploy", status=status)


def test_in_a_named_run_it_is_refused_only_the_steps_that_another_made(monkeypatch):
    monkeypatch.setenv("STATEWARD_RUN", "r")
    monkeypatch.setenv("GITHUB_RUN_ID", "5")
    call("build")
    monkeypatch.setenv("GITHUB_JOB", "test")
    for place, status in ("a", 0), ("b", 2):
        monkeypatch.setenv("ACTIONS_ORCHESTRATION_ID", f"plan.test.{place}")
        call("build"), call(place), call("deploy", status)
    monkeypatch.setenv("GITHUB_RUN_ID", "6")
    call("b"), call("deploy", 2)
    assert lines("ran") == ["build", "a", "deploy", "b"]


def test_its_values_count_and_not_the_number_that_the_runner_gives_long_ones(monkeypatch):
    monkeypatch.setenv("STATEWARD_RUN", "r")
    monkeypatch.setenv("GITHUB_JOB", "test")
    for number, (values, place, status) in enumerate(
        [("a", "x", 0), ("b", "x", 2), ("a", "x_2", 0)]
    ):
        monkeypatch.setenv("GITHUB_RUN_ID", str(number + 5))
        monkeypatch.setenv("STATEWARD_MATRIX", values)
        monkeypatch.setenv("ACTIONS_ORCHESTRATION_ID", f"plan{number}.test.{place}")
        call("deploy", status)
    assert lines("ran") == ["deploy"]


def test_a_fact_that_a_re_run_saves_between_steps_rests_on_what_they_had_read(monkeypatch):
    cli("state", "save", "price", "--source", "shop", input="1")
    monkeypatch.setenv("GITHUB_RUN_ID", "5")
    for attempt in "12":
        monkeypatch.setenv("GITHUB_RUN_ATTEMPT", attempt)
        price = cli("step", "read", "--", *STATEWARD, "state", "load", "price").stdout
        cli("state", "save", f"total{attempt}", "--source", "sum", input=price)
        cli("step", "--finish")
    cli("source", "revoke", "shop")
    assert cli_json("state", "list") == []


def test_what_a_read_only_job_leaves_open_is_stopped_too(night):
    for number, status in enumerate((0, 0, 75)):
        night()
        with pytest.MonkeyPatch.context() as job:
            job.setenv("STATEWARD_PROPOSALS", f"../proposals{number}")
            call("a", status)
        if not status:
            cli("apply", f"../proposals{number}")


def test_a_run_that_has_been_replayed_to_no_end_is_not_replayed_again(night):
    for _ in range(2):
        night()
        call("a"), call("b")
    for _ in range(2):
        night()
        paused = call("a", status=75)
    follow(paused, "--retry")
    night()
    call("a"), call("b"), call("c")
    night()
    call("a"), call("b"), call("c")
    assert lines("ran") == ["a", "b", "c"]
