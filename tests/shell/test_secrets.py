"""No secret of a command is stored in the clear, and a replay never gives `***` for one."""

import io
import os
from pathlib import Path

import pytest
from support.cli import cli, process
from support.steps import KEY, go_to_another_machine, lines, step, words

from stateward._util.redact import Secret
from stateward.shell import secrets

pytestmark = pytest.mark.usefixtures("store")

SHAPED = "ghp_" + "a1B2" * 9


def test_a_variables_value_is_stored_as_a_reference(store, monkeypatch):
    script = """printf %.5s $DB_PASS; sleep 0.05; echo note >&2; sleep 0.05; echo ${DB_PASS#?????}
        echo "p=$DB_PASS" | tee -a $GITHUB_ENV > $GITHUB_OUTPUT; echo "a $DB_PASS z" > file"""
    for job in ("first", "second"):
        go_to_another_machine(monkeypatch, f"../{job}")
        value = f"{job}-horse-7"
        for name, given in {"DB_PASS": value, "GITHUB_ENV": "e", "GITHUB_OUTPUT": "o"}.items():
            monkeypatch.setenv(name, given)
        result = step("login", script, "--path", "file")
        assert result.stdout == f"{value}\n"
        assert lines("e") + lines("o") + lines("file") == [*[f"p={value}"] * 2, f"a {value} z"]
    assert "already done" in result.stderr
    assert b"horse" not in store()


def test_a_new_token_among_the_arguments_does_not_pause(store, monkeypatch):
    for job, token in enumerate(("first-job-123", "second-job-456"), 1):
        monkeypatch.setenv("GITHUB_RUN_ID", str(job))
        monkeypatch.setenv("API_TOKEN", token)
        result = cli("step", "call", "--run", "r", "--", "echo", f"Bearer {token}")
    assert "already done" in result.stderr and result.stdout == "Bearer second-job-456\n"
    assert b"-job-" not in store()


def test_a_step_that_makes_a_secret_runs_again(store):
    Path("minted").write_text(SHAPED)
    for _ in range(2):
        assert step("login", "cat minted; echo x >> ran").stdout == SHAPED
    assert len(lines("ran")) == 2
    assert SHAPED.encode() not in store()


@pytest.mark.parametrize("option", ["--effect", "--path=out"])
def test_one_that_cannot_just_run_again_pauses(option):
    Path("minted").write_text(SHAPED)
    step("login", "cat minted", option)
    assert step("login", "cat minted", option, status=75).stdout == ""


def test_with_a_key_it_is_replayed(monkeypatch):
    monkeypatch.setenv("STATE_ENCRYPTION_KEY", KEY)
    Path("minted").write_text(SHAPED)
    for _ in range(2):
        Path("out").unlink(missing_ok=True)
        assert step("login", "tee out < minted", "--effect", "--path=out").stdout == SHAPED
    assert lines("out") == [SHAPED]


def test_a_secret_that_a_file_had_before_is_taken_from_it(store):
    edit = ("edit", "echo more >> fixture", "--path", "fixture")
    for _ in range(2):
        Path("fixture").write_text(f"key = {SHAPED}\n")
        result = step(*edit)
        assert lines("fixture") == [f"key = {SHAPED}", "more"]
    assert "already done" in result.stderr and SHAPED.encode() not in store()
    os.remove("fixture")
    assert "'fixture'" in step(*edit, status=75).stderr


def test_a_printed_script_masks_nothing():
    Path("script").write_text('echo "::add-mask::$VALUE"\n')
    for _ in range(2):
        assert step("show", "cat script", "--effect").stdout == Path("script").read_text()


def test_masks_last_for_the_whole_run(store, monkeypatch):
    Path("minted").write_text("plain words")
    monkeypatch.setenv("SESSION", "quite ordinary")
    script = 'cat minted; echo; echo "::add-mask::$(cat minted)"; echo "::add-mask::$SESSION"'
    process(*words("login", script))
    process(*words("use", "cat minted; cp minted out", "--path", "out"))
    go_to_another_machine(monkeypatch, "../elsewhere")
    process(*words("use more", "echo $SESSION"))
    assert b"plain words" not in store() and b"quite ordinary" not in store()


@pytest.mark.parametrize("before", range(130, 330, 13))
def test_a_secret_is_found_wherever_a_block_ends(before, monkeypatch):
    for name, size in {"_BLOCK_BYTES": 200, "_LONGEST_SECRET": 60, "_CONTEXT": 12}.items():
        monkeypatch.setattr(secrets, name, size)
    data = "é".encode() * (before // 2) + b" https://me:s3cret-word@host " + b"\xff" * 300
    found = list(secrets.pieces(io.BytesIO(data)))
    assert [piece.text for piece in found if isinstance(piece, Secret)] == ["s3cret-word"]
    assert b"".join(p for p in found if isinstance(p, bytes)) == data.replace(b"s3cret-word", b"")
