import signal
import subprocess

import pytest
from support.cli import STATEWARD
from support.steps import words

from stateward.engine import Engine


@pytest.fixture
def start():
    started = []

    def start(name, script, *options):
        """Returns once the command has printed `ready`, which also shows that output is live."""
        command = [*STATEWARD, *words(name, script, *options)]
        running = subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=heed_signals)
        started.append(running)
        assert running.stdout.readline() == b"ready\n"
        return running

    yield start
    for running in started:
        with running:
            running.kill()


def heed_signals():
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


@pytest.fixture
def store(tmp_path, monkeypatch):
    """A store outside the working folder, which is `work`. Returns what reads all that it holds."""
    for folder in ("store", "work"):
        (tmp_path / folder).mkdir()
    monkeypatch.setenv("STATEWARD_STORE", f"sqlite:///{tmp_path}/store/state.db")
    monkeypatch.chdir(tmp_path / "work")

    def stored():
        with Engine() as engine:
            run = engine.runs.read("r")
            commits = [*engine.main.history(), *run.stream.history()]
            lines = [line for commit in commits for line in commit.lines]
            return b"".join([*lines, *map(run.fetch, run.fold.attachments)])

    return stored
