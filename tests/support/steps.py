"""Shell steps of the run `r`."""

import base64
import os
import shlex
import subprocess
from pathlib import Path

from support.cli import STATEWARD, cli, cli_json

KEY = base64.b64encode(bytes(32)).decode()
AS_SOMEONE = "git -c user.name=T -c user.email=t@example.invalid"
WAIT = "while :; do sleep 0.05; done"


def words(name, script, *options):
    return ["step", name, "--run", "r", *options, "--", "sh", "-c", script]


def step(name, script, *options, status=0):
    return cli(*words(name, script, *options), status=status)


def script(text, *arguments, status=0):
    """Runs a shell script in which `step` is `stateward step`."""
    Path("../job.sh").write_text(f'step() {{ {shlex.join(STATEWARD)} step "$@"; }}\n{text}\n')
    env = os.environ | ({} if "STATEWARD_SERIES" in os.environ else {"STATEWARD_RUN": "r"})
    command = ["sh", "../job.sh", *arguments]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == status, done.stderr
    return done


def follow(paused, option):
    """Runs the command with this option that a pause has offered."""
    [line] = (line for line in paused.stderr.splitlines() if option in line.split())
    cli(*shlex.split(line)[1:])


def lines(path):
    return Path(path).read_text().splitlines() if Path(path).exists() else []


def status():
    return [run["status"] for run in cli_json("runs")]


def go_to_another_machine(monkeypatch, folder):
    Path(folder).mkdir(exist_ok=True)
    monkeypatch.setenv("XDG_CACHE_HOME", f"{os.environ['XDG_CACHE_HOME']}-next")
    monkeypatch.chdir(folder)
