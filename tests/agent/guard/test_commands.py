import json
import os
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest
from support.tools import program, wait_until

from stateward.agent.guard import Allowlist, CommandRunner, commands
from stateward.errors import InvalidInputError, StateAccessDeniedError

RULES = Allowlist([f"'{sys.executable}' job.py ...", "echo ...", "git ...", "absent", "./tool"])
TOKEN = "ghp_" + "a1" * 18


@pytest.fixture
def bwrap(monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{Path(program('bwrap')).parent}")


@pytest.fixture(params=["off", "required"])
def sandbox(request):
    if request.param == "required":
        request.getfixturevalue("bwrap")
    return request.param


def python(workspace, sandbox, code, *arguments, **options):
    (workspace.root / "job.py").write_text(f"import json, os, subprocess, sys, time\n{code}")
    runner = CommandRunner(workspace, RULES, sandbox=sandbox, **options)
    return runner.run([sys.executable, "job.py", *arguments])


def test_reports_status_and_output_and_may_edit_the_workspace(workspace, sandbox):
    code = "open('new', 'w').write(sys.stdin.read() + 'x'); os.write(1, b'a\\xff'); sys.exit('b')"
    result = python(workspace, sandbox, code)
    assert (result.exit_status, result.output, result.truncated) == (1, "a\ufffdb\n", False)
    assert result.sandboxed == (sandbox == "required")
    assert (workspace.root / "new").read_text() == "x"


def test_no_shell_reads_the_arguments(workspace, sandbox):
    result = CommandRunner(workspace, RULES, sandbox=sandbox).run(
        ["echo", "$HOME `id`", "*", "a;b"]
    )
    assert result.output == "$HOME `id` * a;b\n"


def test_the_environment_is_scrubbed(workspace, sandbox, monkeypatch):
    monkeypatch.setenv("INNOCENT_NAME", "value")
    code = "print(json.dumps(dict(os.environ)))"
    seen = json.loads(python(workspace, sandbox, code).output)
    assert seen["HOME"] != str(Path.home())
    expected = {"PATH", "HOME", "TMPDIR", "NO_COLOR", "TERM", "PWD", "LANG", "TZ"}
    assert {name for name in seen if not name.startswith("LC_")} <= expected


def test_a_program_in_the_workspace_cannot_stand_in_for_an_allowed_one(workspace, monkeypatch):
    for name in ("echo", "tool"):
        (workspace.root / name).write_text("#!/bin/sh\nprintf local")
        (workspace.root / name).chmod(0o755)
    monkeypatch.setenv("PATH", f".:{workspace.root}:{os.environ['PATH']}")
    runner = CommandRunner(workspace, RULES, sandbox="off")
    assert runner.run(["echo", "real"]).output == "real\n"
    assert runner.run(["./tool"]).output == "local"
    with pytest.raises(InvalidInputError, match="not installed"):
        runner.run(["absent"])
    with pytest.raises(StateAccessDeniedError):
        runner.run(["touch", "made"])
    assert not (workspace.root / "made").exists()


@pytest.mark.parametrize("waits", [True, False])
def test_nothing_outlives_the_command(workspace, sandbox, waits):
    mark = uuid.uuid4().hex
    code = "subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(99)', sys.argv[1]])"
    code += "; time.sleep(99)" * waits
    result = python(workspace, sandbox, code, mark, timeout=1 if waits else 90)
    assert (result.exit_status, result.timed_out) == ((None, True) if waits else (0, False))

    def gone():
        return not any(mark in (p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]))

    wait_until(gone, "the child to end", seconds=30)


@pytest.mark.parametrize("filler", [200, 900_000])
def test_long_output_keeps_both_ends_and_no_part_of_a_secret(workspace, filler, monkeypatch):
    monkeypatch.setattr(commands, "_SHOWN", 100)
    code = f"print('start', ' ' * 30, '{TOKEN}', '中' * {filler}, '{TOKEN}', ' ' * 30, 'end')"
    result = python(workspace, "off", code)
    assert result.truncated and len(result.output) < 130
    assert result.output.startswith("start") and result.output.endswith("end\n")
    assert "a1" not in result.output


def test_endless_output_is_stopped(workspace, monkeypatch):
    monkeypatch.setattr(commands, "_FLOOD", 1_000_000)
    result = python(workspace, "off", "while True: print('y' * 999)")
    assert (result.truncated, result.timed_out) == (True, False)
    assert result.exit_status != 0


@pytest.mark.parametrize(
    "attempt",
    [
        "assert open('../outside.txt').read()",
        "assert open('.git/config').read()",
        "assert open('.stateward/state.db').read()",
        "open('.git/new', 'w')",
        "open('.github/workflows/ci.yml', 'w')",
        "os.rename('.github', 'moved')",
        "import socket; socket.create_connection(('127.0.0.1', int(sys.argv[1])), 30)",
    ],
)
def test_the_sandbox_stops_what_works_without_it(workspace, bwrap, attempt):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
        confined = python(workspace, "auto", attempt, port)
        assert confined.exit_status == 1 and "Traceback" in confined.output
        assert python(workspace, "off", attempt, port).exit_status == 0


def test_the_sandbox_can_show_more_to_be_read(workspace, bwrap, tmp_path):
    code = "print(open('../outside.txt').read(), flush=True); open('../outside.txt', 'w')"
    readable = [str(tmp_path / "outside.txt")]
    result = python(workspace, "required", code, readable=readable)
    assert result.output.startswith("private\n") and "Read-only" in result.output


def test_git_reads_the_checkout_in_the_sandbox(workspace, bwrap):
    (workspace.root / ".git/config").unlink()
    for line in ("init -q", "add src", "-c user.name=a -c user.email=a@example.com commit -qm one"):
        subprocess.run(["git", *line.split()], cwd=workspace.root, check=True)
    runner = CommandRunner(workspace, RULES, sandbox="required")
    assert "+text of src/app.py" in runner.run(["git", "show"]).output
    assert runner.run(["git", "status"]).exit_status == 0


@pytest.mark.parametrize("script", [None, "#!/bin/sh\necho no namespaces >&2; exit 1"])
def test_a_missing_or_broken_sandbox(workspace, tmp_path, monkeypatch, script):
    monkeypatch.setenv("PATH", str(tmp_path))
    if script:
        (tmp_path / "bwrap").write_text(script)
        (tmp_path / "bwrap").chmod(0o755)
    for options in ({}, {"sandbox": "required"}):
        with pytest.raises(StateAccessDeniedError, match="no names" if script else "installed"):
            CommandRunner(workspace, RULES, **options)
