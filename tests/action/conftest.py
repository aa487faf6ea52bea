import os
import signal

import pytest
from support.act import act, private_network  # noqa: F401

from stateward.action.__main__ import main


@pytest.fixture
def quickly(monkeypatch, capfd):
    """Runs a step in this process, where neither Node nor a signal matters."""

    def run(step, status=0, phase="main"):
        handlers = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM)}
        before, folder = dict(os.environ), os.getcwd()
        os.environ.update(step.environment)
        try:
            found = main(phase)
        finally:
            os.chdir(folder)
            os.environ.clear()
            os.environ.update(before)
            for number, handler in handlers.items():
                signal.signal(number, handler)
        with (step.files / "log").open("a") as log:
            log.write("".join(capfd.readouterr()))
        assert found == status, step.log
        return step

    return run
