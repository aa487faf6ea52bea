"""Runs the user's command so that a cancellation reaches all of it.

The runner signals only the step's first process, and bash passes no signal on. So the command
gets a process group of its own, and the group is signalled. On Windows there is nothing to pass
on: the runner sends Ctrl-C to every process of the console.
"""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stateward._util.clock import Clock
from stateward._util.process import Group
from stateward.errors import InvalidInputError

# After SIGTERM the runner waits 2.5 s, and the last upload needs some of that.
_GRACE = 1.5


def run(command: str, environment: Mapping[str, str], folder: Path) -> int:
    if not (bash := shutil.which("bash")):
        raise InvalidInputError("The input `run` needs bash, which this runner does not have.")
    # As an argument it would have a limit of length, and Windows would mangle its quotes.
    script = folder / f"{os.urandom(8).hex()}.sh"
    script.write_bytes(os.fsencode(command.replace("\r\n", "\n")))
    child = Group(
        [bash, "--noprofile", "--norc", "-eo", "pipefail", script.as_posix()],
        env=environment,
        stdin=subprocess.DEVNULL,
    )
    received = []

    def forward(number: int, frame: Any) -> None:
        received.append(number)
        if sys.platform != "win32":
            child.send(number)

    # These stay in place afterwards, so that a late signal cannot cut short the last upload.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, forward)
    status = child.status() or 0
    # bash can die of the signal while what it started is still saving.
    Clock().soon(lambda: not (received and child.send(0)), _GRACE)
    return status
