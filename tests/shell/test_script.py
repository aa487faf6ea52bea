"""The rules of replay across the processes of a script."""

import os
import shlex
import sys
from pathlib import Path

import pytest
from support.cli import STATEWARD, cli, cli_json
from support.steps import follow, lines, script, status, step

from stateward import StateServiceUnavailableError
from stateward.memory.gate import Gate

pytestmark = pytest.mark.usefixtures("store")

CHECK = ("check", "echo x >> checks; echo sick; [ -e healthy ] || exit 7")


@pytest.fixture
def job(monkeypatch):
    def job(name="work", attempt=1):
        for key, value in {"RUN_ID": "5", "RUN_ATTEMPT": str(attempt), "JOB": name}.items():
            monkeypatch.setenv(f"GITHUB_{key}", value)

    job()
    return job


def effect(name, status=0):
    return step(name, f"echo {name} >> done", "--effect", status=status)


def test_a_failure_that_an_effect_followed_is_replayed_as_often_as_it_came(job):
    for attempt in (1, 2):
        job(attempt=attempt)
        for _ in range(2):
            failed = step(*CHECK, status=7)
            assert failed.stdout == "sick\n"
        effect("roll-back")
        Path("healthy").touch()
    assert (lines("done"), len(lines("checks"))) == (["roll-back"], 2)
    follow(failed, "--redo")
    job(attempt=3)
    step(*CHECK)
    follow(effect("deploy", status=75), "--skip")
    effect("deploy")
    assert lines("done") == ["roll-back", "deploy"]


def test_a_long_failure_is_replayed_whole(job):
    printed = step("check", "seq 50000; exit 3", status=3).stdout
    effect("report")
    job(attempt=2)
    assert step("check", "seq 50000; exit 3", status=3).stdout == printed


def test_a_loop_with_no_effect_gets_past_a_replayed_failure(job):
    step(*CHECK, status=7)
    effect("report")
    Path("healthy").touch()
    job(attempt=2)
    step(*CHECK, status=7)
    step(*CHECK)


def test_the_steps_of_a_job_check_anew_after_an_effect(job):
    for attempt in (1, 2):
        job(attempt=attempt)
        step(*CHECK, status=7)
        step("restart", "touch healthy", "--effect")
        step(*CHECK)
    assert len(lines("checks")) == 2


def test_a_retry_loop_performs_its_effect_each_time_round_and_a_replay_follows_it():
    loop = """until (step check -- sh -c 'echo x >> checks; grep -c x done | grep 2')
        do echo round; step restart --effect -- sh -c 'echo x >> done'; done"""
    for _ in range(2):
        assert script(loop).stdout.split() == ["round", "round", "2"]
        assert (len(lines("checks")), len(lines("done"))) == (3, 2)


def test_a_script_that_comes_to_a_series_left_open_is_told_once_how_to_end_it(job, monkeypatch):
    def night(number):
        monkeypatch.setenv("GITHUB_RUN_ID", str(number))
        return [cli("step", name, "--series", "n", "--", "true") for name in "ab"]

    said = [*night(1), *night(2)]
    assert ["--finish" in each.stderr for each in said] == [False, False, True, False]
    follow(said[2], "--finish")
    assert "Starting the run 'n-2'" in night(3)[0].stderr


def test_a_loop_round_a_finished_effect_does_not_repeat_it():
    script("""until step publish --effect -- sh -c 'echo x >> done' && step verify -- test -e up
        do touch up; done""")
    assert lines("done") == ["x"]


def test_a_command_that_only_failed_can_be_mended():
    step("build", "exit 2", status=2)
    assert step("build", "echo built").stdout == "built\n"


def test_a_renamed_effect_pauses_only_its_own_script():
    publish = "step %s --effect -- sh -c 'echo x >> done'"
    script(publish % "publish", "eu")
    paused = script(publish % "release", "eu", status=75)
    follow(paused, "--renamed")
    script(publish % "release", "eu")
    assert lines("done") == ["x"]
    script(publish % "announce", "us")
    assert lines("done") == ["x", "x"]


def test_jobs_that_each_make_some_of_the_steps_do_not_pause(job, monkeypatch):
    job("build")
    step("build", "true")
    effect("upload")
    for attempt, region in enumerate(("eu", "us"), 1):
        job("deploy", attempt)
        monkeypatch.setenv("STATEWARD_JOB", region)
        step("build", "true")
        effect(region)
    assert lines("done") == ["upload", "eu", "us"]


def test_a_new_effect_waits_for_a_recorded_one_beside_it():
    script("step a --effect -- true")
    script("(sleep 1; step a --effect -- true) & step b --effect -- true")


def test_a_pause_is_not_taken_for_a_failure(job):
    step("check", "touch out", "--path", "out")
    Path("out").write_text("mine")
    job(attempt=2)
    step("check", "touch out", "--path", "out", status=75)
    assert "'out'" in effect("roll-back", status=75).stderr
    cli("step", "--run", "r", "--finish", status=75)
    os.remove("out")
    step("check", "touch out", "--path", "out")
    effect("deploy")
    assert lines("done") == ["deploy"]


@pytest.mark.parametrize("between", ["replay", "reject", "send"])
def test_a_script_cannot_get_past_a_wait_whatever_happens_to_the_run(job, between):
    step("status", "true")
    retried = ("push", "echo push >> done; false", "--effect", "--idempotent")
    step(*retried, status=1)
    paused = cli("wait", "--run", "r", "--approval", "Publish", status=75)
    if between == "replay":
        step("status", "true")
    elif between == "reject":
        cli("approve", "r", "--reject")
    else:
        cli("send", "r", "ci", input="1")
    effect("publish", status=75), step(*retried, status=75)
    cli("step", "--run", "r", "--finish", status=75)
    assert (lines("done"), status()) == (["push"], ["paused"])
    if between != "reject":
        follow(paused, "--id")
        cli("wait", "--run", "r", "--approval", "Publish")
        effect("publish")


def test_an_outage_is_not_taken_for_a_failure(job, monkeypatch):
    def down(gate):
        raise StateServiceUnavailableError("It is down.")

    step("build", "true")
    with monkeypatch.context() as patch:
        patch.setattr(Gate, "catch_up", down)
        step("check", "true", status=75)
    effect("roll-back", status=75)
    assert cli_json("runs")[0]["reason"] == "unavailable"
    step("build", "true"), step("check", "true"), effect("deploy")
    assert lines("done") == ["deploy"]


def test_a_pause_does_not_offer_to_run_one_step_of_a_script():
    text = "step send --effect -- false; step send --effect -- false"
    paused = script(text, status=75)
    assert "stateward step" not in paused.stderr
    assert "starting the run 'r' again" in paused.stderr
    assert "start the run 'r' again" in cli("resolve", "r", "--not-done").stderr


@pytest.mark.parametrize(("fed", "text"), [("echo $to |", "cat"), ("TO=$to", "sh ../send")])
def test_a_loop_that_gives_one_step_other_input_does_not_skip_it(fed, text):
    Path("../send").write_text("echo $TO")
    mail = f"{fed} {shlex.join(STATEWARD)} step mail --effect -- {text}"
    paused = script(f"for to in ann bob; do {mail}; done", status=75)
    assert paused.stdout == "ann\n"
    assert "its own name" in paused.stderr


@pytest.mark.parametrize(
    ("each", "in_actions"),
    [
        ("TO=$to sh ../mail.sh", False),
        ("make -s -f ../Makefile TO=$to", False),
        (f"TO=$to {shlex.quote(sys.executable)} ../mail.py", True),
    ],
)
def test_nor_does_a_loop_around_the_steps_caller(each, in_actions, request):
    if in_actions:
        request.getfixturevalue("job")
    mail = [*STATEWARD, "step", "mail", "--effect", "--", "sh", "../send"]
    Path("../send").write_text("echo $TO")
    Path("../mail.sh").write_text(shlex.join(mail))
    Path("../Makefile").write_text(f"mail:\n\t{shlex.join(mail)}\n")
    Path("../mail.py").write_text(f"import subprocess; exit(subprocess.call({mail}))")
    paused = script(f"for to in ann ann bob; do {each} || exit 9; done", status=9)
    assert paused.stdout == "ann\nann\n"
    assert "its own name" in paused.stderr


@pytest.mark.parametrize(
    "each",
    [
        "run(mail + ['sh', '../send'], env=environ | {'TO': to})",
        "run(f'TO={to} {shlex.join(mail)} sh ../send; exit', shell=True)",
        "run(['sh', '../mail.sh'], env=environ | {'TO': to})",
        "(open('to', 'w').write(to + '\\n') and run(mail + ['cat', 'to']))",
        "run(mail + ['cat'], input=f'{to}\\n', text=True)",
        "run(['mkdir', to]) and open(f'{to}/to', 'w').write(to + '\\n') and "
        "run(mail + ['sh', '-c', 'cat ./to'], cwd=to)",
        "run(mail + ['echo', 'ann'], env=environ | {'API_TOKEN': to + '-0123456789'})",
        "open('to', 'w').write(to + '\\n') and run([*mail[:-3], 'other', '--', 'true']) and "
        "run([*mail[:-2], '--', 'cat', 'to'])",
    ],
)
def test_nor_does_a_loop_in_python(each):
    mail = [*STATEWARD, "step", "mail", "--effect", "--"]
    Path("../send").write_text("echo $TO")
    Path("../mail.sh").write_text(shlex.join([*mail, "sh", "../send"]))
    Path("../loop.py").write_text(
        f"import shlex; from os import environ; from subprocess import run; mail = {mail}\n"
        f"for to in 'ann', 'bob': status = {each}.returncode\nexit(status)"
    )
    paused = script(f"exec {shlex.quote(sys.executable)} ../loop.py", status=75)
    assert paused.stdout == "ann\n"


@pytest.mark.parametrize(
    "text",
    [
        "TO=ann MAIL; export SENT=1; TO=bob MAIL",
        "TO=ann MAIL; MAIL",
        "export TO=ann; git init -q; git init -q ../bob; MAIL; cd ../bob; MAIL",
        "export TO=ann; MAIL; mkdir ../bob; cd ../bob; MAIL",
        "export TO=ann; MAIL; echo 'echo bob' > ../send; MAIL",
        "export TO=ann; USER=ann MAIL; USER=bob MAIL",
        "export TO=ann; API_TOKEN=first-0123456789 MAIL; API_TOKEN=second-0123456789 MAIL",
        "TO=ann MAIL; step log -- false; TO=bob MAIL",
        "for to in ann bob; do echo $to | TO=ann sh -c 'MAIL; exit'; done",
    ],
)
def test_whatever_else_the_loop_does(text):
    Path("../send").write_text("echo $TO")
    mail = f"{shlex.join(STATEWARD)} step mail --effect -- sh ../send"
    assert script(text.replace("MAIL", mail), status=75).stdout == "ann\n"


def test_a_script_may_start_again_after_a_later_step_changed_a_file_that_one_names():
    command = f"{shlex.join(STATEWARD)} step"
    steps = f"{command} a --effect -- cat n; {command} b -- sh -c 'echo 2 > n'"
    Path("../inner.sh").write_text(f"set -e; {steps}")
    assert script("echo 1 > n; sh ../inner.sh && sh ../inner.sh").stdout == "1\n1\n"


@pytest.mark.parametrize("again", ["seq 20000 > n", "git init -q ../new; cd ../new; echo 1 > n"])
def test_or_after_the_file_was_made_again_or_in_a_new_clone(again):
    Path("../inner.sh").write_text(f"{shlex.join(STATEWARD)} step a --effect -- tail -n1 n; exit")
    done = script(f"git init -q; seq 20000 > n; sh ../inner.sh; {again}; sh ../inner.sh")
    assert done.stdout == "20000\n20000\n"


def test_or_after_what_a_step_did_to_the_file_was_undone():
    edit = """sh -c 'echo 2 > "$0"' d/n"""
    Path("../inner.sh").write_text(f"{shlex.join(STATEWARD)} step a --effect -- {edit}; exit")
    script("set -e; mkdir d; for _ in 1 2; do echo 1 > d/n; sh ../inner.sh; done")
    assert lines("d/n") == ["1"]


def test_a_finished_run_is_offered_no_retry():
    paused = script("for to in a b; do TO=$to step a --finish -- true; done", status=75)
    assert "its own name" in paused.stderr
    assert "--retry" not in paused.stderr


def test_a_step_may_change_a_file_that_it_names_and_no_note_has_that_name():
    script("touch s3cr3t; for _ in 1 2; do echo x | step a --effect -- tee -a s3cr3t || exit; done")
    assert lines("s3cr3t") == ["x"]
    notes = [file.read_text() for file in Path(os.environ["XDG_CACHE_HOME"]).rglob("*.turns")]
    assert notes and "s3cr3t" not in "".join(notes)


def test_a_person_can_say_that_it_was_a_retry():
    Path("../inner.sh").write_text(f"{shlex.join(STATEWARD)} step a -- echo a")
    retry = f"{shlex.join(STATEWARD)} resolve r --retry"
    done = script(f"for try in 1 2 3; do TRY=$try sh ../inner.sh || {retry}; done")
    assert done.stdout == "a\na\n"
    assert "another value of TRY" in done.stderr


def test_an_outer_script_may_retry_a_killed_one_with_other_variables():
    command = f"{shlex.join(STATEWARD)} step"
    dies = f"{command} b -- sh -c 'mkdir ../once 2>/dev/null && kill -9 $PPID; true'"
    Path("../inner.sh").write_text(f"set -e; {command} a -- echo a; {dies}")
    assert script("TRY=1 sh ../inner.sh || TRY=2 sh ../inner.sh").stdout == "a\na\n"


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a pipe cannot be looked into")
@pytest.mark.parametrize("fed", ["<<END\n$it\nEND\n", '< "$round"'])
def test_the_same_input_again_is_a_replay(fed):
    loop = f'for it in a a b; do round=$round.x; echo $it > "$round"; step apply -- cat {fed}'
    assert script(f"set -e; {loop}\ndone", status=75).stdout == "a\na\n"


def test_a_job_may_retry_a_killed_script_that_exports_a_new_folder(job):
    dies = "step b -- sh -c 'mkdir ../once 2>/dev/null && kill -9 $PPID; true'"
    for status_then in (137, 0):
        script(f"set -e; export WORK=../$$; step a -- true; {dies}", status=status_then)


def test_nor_does_a_job_whose_later_step_has_other_variables(job):
    deploy = "export GITHUB_ACTION=$$ TO=$1; step deploy --effect -- true"
    script(deploy, "staging")
    script(deploy, "staging")
    script(deploy, "production", status=75)
