"""Shell steps of the run `r`."""

import base64
import os
from pathlib import Path

from support.cli import cli, cli_json

KEY = base64.b64encode(bytes(32)).decode()
WAIT = "while :; do sleep 0.05; done"


def words(name, script, *options):
    return ["step", name, "--run", "r", *options, "--", "sh", "-c", script]


def step(name, script, *options, status=0):
    return cli(*words(name, script, *options), status=status)


def lines(path):
    return Path(path).read_text().splitlines() if Path(path).exists() else []


def status():
    return [run["status"] for run in cli_json("runs")]


def go_to_another_machine(monkeypatch, folder):
    Path(folder).mkdir(exist_ok=True)
    monkeypatch.setenv("XDG_CACHE_HOME", f"{os.environ['XDG_CACHE_HOME']}-next")
    monkeypatch.chdir(folder)
