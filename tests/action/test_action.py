"""The action under Node, against the strict fake: what act cannot show."""

import importlib.util
import os
import signal
import subprocess
import sys
import sysconfig
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from support.cli import cli, cli_json
from support.fake_github import FakeGitHub
from support.runner import Step
from support.tools import ROOT, kill_with_children, wait_until

import stateward
from stateward.github.artifacts import unpack
from stateward.stores import artifact

READ = {"contents": "read", "actions": "read"}

SHIPS = """
import stateward

def note(text, idempotency_key=""):
    with open("calls", "a") as calls:
        calls.write(f"{text} ")

SHIP = stateward.EffectKind("ship", str, note)

def main(run):
    run.step("build", note, "built")
    run.propose("ship", "ship", "shipped")
"""

JOB = """
import os, time

def work(number):
    with open("calls", "a") as calls:
        calls.write(f"{number} ")
    while str(number) == os.environ.get("HANG_AT"):
        time.sleep(0.05)

def main(run):
    for number in (1, 2, 3):
        run.step("work", work, number)
"""


@pytest.fixture
def github():
    Path("job.py").write_text(JOB)
    Path("calls").touch()
    with FakeGitHub() as fake:
        yield fake


@pytest.fixture
def store(tmp_path):
    return f"sqlite:///{tmp_path}/state.db"


def calls():
    return Path("calls").read_text().split()


def saving(key, value, *flags):
    return f"echo {value} | stateward state save {key} --source job {' '.join(flags)}"


def test_a_cancellation_reaches_the_command_and_rerunning_all_jobs_loses_nothing(
    github, store, quickly
):
    run, inputs = github.run(), {"run": "stateward run job.py; echo unreachable", "series": "n"}
    first = Step(run.job("work", READ), store, env={"HANG_AT": 2}, **inputs).start()
    wait_until(lambda: "2" in calls(), "step 2")
    first.process.send_signal(signal.SIGINT)
    first.wait(130)
    assert (first.outputs["paused"], first.outputs["reason"]) == ("true", "interrupted")
    assert cli_json("runs", "--store", store) == []
    quickly(Step(run.job("apply"), store, mode="apply"))

    for _ in range(2):  # The second time, the series' run has finished already.
        run.rerun(all_jobs=True)
        again = quickly(Step(run.job("work", READ), store, **inputs))
        quickly(Step(run.job("apply"), store, mode="apply"))
        assert (again.outputs["run-id"], again.outputs["resumed"]) == ("n-1", "true")

    assert calls() == ["1", "2", "2", "3"]
    assert "n-1" in again.summary and "finished" in again.summary.lower()
    assert not github.actions.dispatches
    cli("verify", "--store", store, "--head", again.outputs["head"])


def test_the_post_step_saves_for_a_killed_step_and_the_next_run_carries_it(github, store, quickly):
    run, inputs = github.run(), {"run": "stateward run job.py", "series": "n"}
    github.fail("POST", "CreateArtifact", times=1000)
    first = Step(run.job("work", READ), store, env={"HANG_AT": 3}, **inputs).start()
    wait_until(lambda: "3" in calls(), "step 3")
    kill_with_children(psutil.Process(first.process.pid))
    first.process.wait()
    github.heal()
    assert not run.artifacts
    first.post()
    run.finish()

    later = quickly(Step(github.run().job("work", READ), store, **inputs))

    assert calls() == ["1", "2", "3", "3"]
    assert (later.outputs["run-id"], later.outputs["resumed"]) == ("n-1", "true")


def test_an_effect_that_only_the_apply_job_knows_is_carried_too(github, store, quickly):
    Path(".github").mkdir(exist_ok=True)
    Path(".github/stateward.yml").write_text("proposals: {effects: [ship]}")
    Path("job.py").write_text(SHIPS)
    inputs = {"run": "stateward run job.py", "run_id": "release"}
    quickly(Step((lost := github.run()).job("work", READ), store, **inputs))
    lost.finish()

    run = github.run()
    quickly(Step(run.job("work", READ), store, **inputs))
    quickly(Step(run.job("apply"), store, mode="apply", kinds="job.py"))

    assert calls() == ["built", "shipped"]


def test_refused_proposals_fail_their_job_but_not_the_next_run(github, store, quickly):
    run = github.run()
    quickly(Step(run.job("work", READ), store, run=saving("k", 1, "--if-generation 0"), series="n"))
    cli("state", "save", "k", "--source", "other", "--store", store, input="2")
    refused = quickly(Step(run.job("apply"), store, mode="apply"), status=4)
    assert "::error title=Refused::" in refused.log and "kept in the artifact" in refused.log
    run.finish()

    run = github.run()
    later = quickly(Step(run.job("work", READ), store, run=saving("j", 3), series="n"))
    quickly(Step(run.job("apply"), store, mode="apply"))

    assert "::warning::Starting from the store alone" in later.log
    with stateward.open(store) as state:
        assert {s.key: s.value for s in state.memory.list_states()} == {"j": 3, "k": 2}


@pytest.mark.parametrize("change", ["namespace", "emptied"])
def test_proposals_are_not_carried_into_another_store(github, store, quickly, change):
    cli("state", "save", "first", "--source", "s", "--store", store, input="1")
    run = github.run()
    quickly(Step(run.job("work", READ), store, run=saving("k", 1), series="n"))
    quickly(Step(run.job("apply"), store, mode="apply"))
    run.finish()
    for path in Path().glob("state.db*") if change == "emptied" else ():
        path.unlink()
    env = {"STATEWARD_NAMESPACE": "other"} if change == "namespace" else {}

    later = Step(github.run().job(), store, env=env, run="stateward state load k", series="n")

    assert "Starting from the store alone" in quickly(later, status=3).log


def test_a_named_apply_step_takes_only_its_own_journal(github, store, quickly):
    run = github.run()
    for name in ("a", "a-b"):
        quickly(Step(run.job("work", READ), store, run=saving(name, 1), name=name))
    quickly(Step(run.job("apply"), store, mode="apply", name="a"))
    with stateward.open(store) as state:
        assert [fact.key for fact in state.memory.list_states()] == ["a"]


def test_jobs_that_wrote_at_once_under_one_name_are_all_applied(github, store, quickly):
    run = github.run()
    command = (
        f"{saving('a', 1)}; touch begun; until [ -e go ]; do sleep 0.05; done; {saving('b', 2)}"
    )
    slow = Step(run.job("work", READ), store, run=command).start()
    wait_until(Path("begun").exists, "the first job")
    quickly(Step(run.job("work", READ), store, run=saving("c", 3)))
    Path("go").touch()
    slow.wait()

    quickly(Step(run.job("apply"), store, mode="apply"))

    with stateward.open(store) as state:
        assert [s.key for s in state.memory.list_states()] == ["a", "b", "c"]


def test_the_command_gets_no_runtime_token_and_its_shell_run_is_finished(github, store, quickly):
    command = "env > seen\r\nstateward step one -- true\r\n"
    run = github.run()
    step = quickly(Step(run.job("work", READ), store, run=command, name="Linux x"))
    quickly(Step(run.job("apply"), store, mode="apply"))

    seen = Path("seen").read_text()
    assert "GITHUB_TOKEN=" in seen and "ACTIONS_RUNTIME_TOKEN" not in seen
    assert step.outputs["resumed"] == "false"
    [row] = cli_json("runs", "--store", store)
    assert (row["id"], row["status"]) == (f"gh-{run.id}-Linux x", "finished")


@pytest.mark.parametrize("series", ["", "n"])
def test_one_dispatch_continues_every_job_of_a_matrix(github, store, quickly, series):
    def workflow_run(event, **inputs):
        run = github.run(event="workflow_dispatch")
        inputs |= {"run": "stateward run job.py", "series": series, "event": event}
        legs = [quickly(Step(run.job("work", READ), store, name=name, **inputs)) for name in "ab"]
        quickly(Step(run.job("apply"), store, mode="apply", event=event))
        return [(leg.outputs["run-id"], leg.outputs["resumed"]) for leg in legs]

    first = workflow_run({}, deadline="0s")
    [sent] = github.actions.dispatches
    second = workflow_run({"inputs": sent.get("inputs")})

    assert first[0] != first[1] and second == [(name, "true") for name, _ in first]
    assert [run["status"] for run in cli_json("runs", "--store", store)] == ["finished"] * 2


@pytest.mark.parametrize(("second", "matrix"), [("work", '{"to": "us"}'), ("other", "null")])
def test_a_re_run_replays_only_its_own_jobs_run(github, store, quickly, second, matrix):
    def work(name, to, matrix):
        command = "stateward step send -- sh -c 'printenv | sed -n s/^to=//p >> calls'"
        job = run.job(name, READ)
        quickly(Step(job, store, run=command, series="n", matrix=matrix, env={"to": to}))
        quickly(Step(run.job("apply"), store, mode="apply"))

    run = github.run()
    work("work", "eu", '{"to": "eu"}')
    for _ in range(2):
        run.rerun(all_jobs=True)
        work(second, "us", matrix)
    work("work", "eu", '{"to": "eu"}')
    assert calls() == ["eu", "us"]


def paused_at_deadline(github, store, quickly, name, *, permissions=None, first=False, status=0):
    """One workflow run whose agent pauses the run `name`."""
    run = github.run(event="issues" if first else "workflow_dispatch")
    job = run.job("work", READ)
    work = Step(job, store, run=f"stateward run job.py --run {name}", deadline="0s")
    assert quickly(work).outputs | {"head": ""} == {
        "run-id": name, "resumed": "false", "paused": "true", "reason": "deadline", "head": "",
    }  # fmt: skip
    return run, quickly(
        Step(run.job("apply", permissions), store, mode="apply", max_continuations=2), status
    )


def test_continuations_stop_at_the_cap_even_if_the_run_is_renamed(github, store, quickly):
    run, _ = paused_at_deadline(github, store, quickly, "a", first=True)
    rerun = quickly(Step(run.rerun(all_jobs=False).job("apply"), store, mode="apply"))
    assert "was dispatched before" in rerun.log
    paused_at_deadline(github, store, quickly, "b")
    _, last = paused_at_deadline(github, store, quickly, "c", status=75)

    sent = [(d["workflow"], d["ref"], d["inputs"]) for d in github.actions.dispatches]
    assert sent == [("agent.yml", "main", {"run-id": name}) for name in "ab"]
    assert "stays paused after 2 continuations" in last.log


def test_a_review_is_continued_on_its_pull_requests_base(github, store, quickly):
    run, event = github.run(event="pull_request_review"), {"pull_request": {"base": {"ref": "v2"}}}
    quickly(Step(run.job("work", READ), store, run="stateward run job.py", deadline="0s"))
    quickly(Step(run.job("apply"), store, mode="apply", event=event))
    assert [sent["ref"] for sent in github.actions.dispatches] == ["v2"]


def test_a_refused_dispatch_names_the_permission(github, store, quickly):
    _, step = paused_at_deadline(github, store, quickly, "a", permissions=READ, first=True)
    assert "Add `actions: write`" in step.log


def test_an_outage_is_a_red_job_and_not_a_pause(github, store, quickly):
    step = quickly(Step(github.run().job("work", READ), store, run="exit 75"), status=75)
    assert step.outputs["paused"] == "false"


def test_a_pause_exits_with_75_and_its_job_is_green(github, store, quickly):
    command = "stateward run job.py || { echo $? > status; exit 75; }"
    step = quickly(Step(github.run().job("work", READ), store, run=command, deadline="0s"))
    assert Path("status").read_text() == "75\n"
    assert (step.outputs["paused"], step.outputs["reason"]) == ("true", "deadline")
    assert "title=Paused::" in step.log and "::error" not in step.log


def test_an_encrypted_summary_counts_the_steps_of_a_killed_run(github, store, quickly):
    Path("job.py").write_text(JOB.replace("time.sleep(0.05)", "os.kill(os.getpid(), 9)"))
    job, env = github.run().job("work", READ), {"STATE_ENCRYPTION_KEY": "k" * 44, "HANG_AT": "3"}
    step = quickly(Step(job, store, env=env, run="exec stateward run job.py"), 137)
    assert "| `2` |" in step.summary


def test_a_dispatch_by_hand_continues_a_named_jobs_run_by_its_id(github, store, quickly):
    def work(event, **inputs):
        job = github.run(event="workflow_dispatch").job()
        inputs |= {"run": "true", "name": "a", "read_only": False, "event": event}
        return quickly(Step(job, store, **inputs)).outputs["run-id"]

    cli("run", "job.py", "--run", "gh-5-a", "--store", store)
    assert work({"inputs": {"run-id": "gh-5-a"}}) == "gh-5-a"


@pytest.mark.parametrize("is_private", [True, False])
def test_a_public_summary_shows_nothing_from_a_private_database(github, quickly, is_private):
    store, event = f"sqlite:///{Path.cwd()}/state.db", {"repository": {"private": is_private}}
    inputs = {"run": "stateward step hush-step -- true", "read_only": False, "event": event}
    summary = quickly(Step(github.run().job(), store, **inputs)).summary
    assert "finished" in summary and ("hush" in summary) == is_private


def test_an_encrypted_run_shows_no_name_in_its_summary_or_artifacts(github, store, quickly):
    run, env = github.run(), {"STATE_ENCRYPTION_KEY": "k" * 44}
    command = f"stateward step hush-step -- true; {saving('hush-key', 1)}"
    steps = [
        quickly(Step(run.job("work", READ), store, env=env, run=command)),
        quickly(Step(run.job("apply"), store, env=env, mode="apply")),
    ]
    assert all("finished" in step.summary and "hush" not in step.summary for step in steps)
    files = [unpack(a.name, a.content, 10**6) for a in run.artifacts]
    uploaded = b"".join(data for each in files for data in each.values())
    assert files and b"hush-step" not in uploaded and b"hush-key" not in uploaded


def test_the_artifact_store_is_written_directly(github, quickly):
    run = github.run()
    quickly(Step(run.job("work", READ), "artifact:", run=saving("k", 1)))
    run.finish()
    quickly(Step(github.run().job("work", READ), "artifact:", run="stateward state load k"))


def test_the_post_step_uploads_what_waited_when_the_main_step_was_killed(github, quickly):
    job = github.run().job("work", READ)
    step = Step(job, "artifact:", run="true")
    with closing(artifact.connect("artifact:", step.environment | job.environment)) as killed:
        with killed.coalescing():
            killed.save("data/waiting", 0, b"kept")
        assert not job.uploads
    quickly(step, phase="post")
    with closing(artifact.connect("artifact:", job.run.job().environment)) as elsewhere:
        assert list(elsewhere.load("data/waiting", 0, 1).commits) == [b"kept"]


def test_the_cache_carries_the_hot_tier_and_a_refusal_costs_nothing(github, tmp_path, quickly):
    subprocess.run(["git", "init", "-q", "--bare", "state.git"], check=True)
    store, inputs = f"git+file://{tmp_path}/state.git", {"cache_state": True}
    first = quickly(Step(github.run().job(), store, run=saving("k", 1), **inputs))
    assert "The cache has no local copy" in first.log
    quickly(first, phase="post")

    trusted = quickly(
        Step(github.run().job(), store, run=saving("k", 1), read_only=False, **inputs)
    )
    assert "Restored" not in trusted.log
    second = quickly(Step(github.run().job(), store, run="stateward state load k", **inputs))
    assert "Restored the local copy" in second.log
    del second.environment["ACTIONS_CACHE_SERVICE_V2"]
    quickly(second, phase="post")
    assert len(github.actions.cache) == 1


@pytest.mark.parametrize(
    ("inputs", "said"),
    [
        ({}, "needs the input `run`"),
        ({"mode": "aply"}, "'aply'"),
        ({"run": "true", "deadline": "soon"}, "deadline: 'soon' is not a duration"),
        ({"run": "true", "series": "a", "run_id": "b"}, "not both"),
        ({"run": "true", "working_directory": "nowhere"}, "cannot enter nowhere"),
        ({"mode": "apply", "run": "true"}, "runs no command"),
        ({"mode": "apply", "max_continuations": "-1"}, "max_continuations"),
    ],
)
def test_a_wrong_input_is_named(github, store, quickly, inputs, said):
    step = quickly(Step(github.run().job(), store, **inputs), status=2)
    assert step.log.startswith("::error") and said in step.log


def test_a_missing_permission_is_named(github, store, quickly):
    step = Step(github.run().job("work", {"contents": "read"}), store, run="true", series="n")
    assert "Add `actions: read`" in quickly(step, status=5).log


def test_install_gives_later_steps_the_command_alone(github, store, quickly):
    step = quickly(Step(github.run().job(), store, mode="install"))
    folder = Path((step.files / "path").read_text().strip())
    assert os.listdir(folder) == ["stateward"]
    subprocess.run([folder / "stateward", "--version"], check=True)


def test_it_installs_itself_once_and_then_comes_from_the_cache(github, store):
    bare = Path("bare").resolve()
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", bare], check=True)
    (next(bare.glob("lib/*/site-packages")) / "jobs_own.py").touch()
    inputs = {"python": bare / "bin" / "python", "run": "python -c 'import stateward, jobs_own'"}
    first = Step(github.run().job("work", READ), store, **inputs).run()
    assert "Installing Stateward" in first.log
    subprocess.run(["rm", "-r", first.home / "stateward"], check=True)

    offline = {"PIP_NO_INDEX": "1"}
    second = Step(github.run().job("work", READ), store, home=first.home, env=offline, **inputs)
    assert "Restored Stateward from the cache" in second.run().log


def test_a_read_only_command_gets_identity_tokens_without_the_runners_token(github, store, quickly):
    job = github.run().job("work", {**READ, "id-token": "write"})
    ask = "from stateward.github.runtime import identity_token as t; print(t('sts'))"
    quickly(Step(job, store, run=f'env > env; python -c "{ask}" > identity'))
    assert Path("identity").read_text() == "identity-for-sts\n"
    assert job.runtime_token not in Path("env").read_text()


@pytest.fixture
def bootstrap():
    spec = importlib.util.spec_from_file_location("bootstrap", ROOT / "action" / "bootstrap.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.parametrize(("mode", "saves"), [("write", True), ("read", False), ("none", False)])
def test_nothing_is_packed_for_a_cache_that_would_refuse_it(bootstrap, monkeypatch, mode, saves):
    def call(command):
        Path(sysconfig.get_path("purelib", "venv", {"base": "v"})).mkdir(0o700, True, True)
        commands.append(str(command))

    commands = []
    monkeypatch.setenv("ACTIONS_CACHE_SERVICE_V2", "true")
    monkeypatch.setenv("ACTIONS_CACHE_MODE", mode)
    monkeypatch.setattr(subprocess, "call", call)
    bootstrap.install(Path("v"), "python", "")
    assert ("cache.save" in commands[-1]) == saves


@pytest.mark.parametrize(
    ("name", "value", "used"),
    [
        ("MODE", "run", True),
        ("MODE", "apply", False),
        ("MODE", "install", False),
        ("READ-ONLY", "False", False),
        ("STORE", "artifact:", False),
        ("WORKING-DIRECTORY", "on-artifacts", False),
    ],
)
def test_a_job_with_a_write_token_runs_no_cached_code(bootstrap, monkeypatch, name, value, used):
    Path("on-artifacts/.github").mkdir(parents=True)
    Path("on-artifacts/.github/stateward.yml").write_text("state_persistence: {engine: artifact}")
    monkeypatch.setenv("ACTIONS_CACHE_SERVICE_V2", "true")
    monkeypatch.setenv(f"INPUT_{name}", value)
    assert bootstrap.may_use_cache() is used
    monkeypatch.setenv("INPUT_READ-ONLY", "true")
    assert bootstrap.may_use_cache() is (value != "apply")


def test_saved_files_that_take_several_artifacts_reach_the_store(github, store, quickly):
    make = "stateward step make --path large -- sh -c 'head -c 9000000 /dev/urandom > large'"
    contents = []
    for _ in range(2):
        run = github.run()
        quickly(Step(run.job("work", READ), store, run=make, run_id="r"))
        quickly(Step(run.job("apply"), store, mode="apply"))
        contents.append(Path("large").read_bytes())
        Path("large").unlink()
    assert contents[0] == contents[1]
