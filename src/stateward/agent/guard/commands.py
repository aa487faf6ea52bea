"""Runs an allowed command with no shell, no secrets, and limits on its time and output."""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

import msgspec

from stateward._util.process import Child
from stateward._util.redact import redact
from stateward.agent.guard import sandbox as bubblewrap
from stateward.agent.guard.allowlist import Allowlist
from stateward.agent.guard.workspace import Workspace
from stateward.errors import InvalidInputError, StateAccessDeniedError

_INHERITED = ("LANG", "LC_ALL", "TZ", "SYSTEMROOT", "PATHEXT")
_SHOWN = 16_000
# Output is redacted before it is cut, with this much beyond the cut, so no secret is cut in half.
_MARGIN = 16_384
# A command that prints more than this is stopped.
_FLOOD = 64 * 1024 * 1024


class CommandResult(msgspec.Struct, frozen=True):
    exit_status: int | None  # None: it was stopped
    output: str  # standard output and error together, redacted
    truncated: bool
    timed_out: bool
    sandboxed: bool


class CommandRunner:
    """`readable` names what the sandbox, if any, shows beside the system and the workspace."""

    def __init__(
        self,
        workspace: Workspace,
        allowlist: Allowlist,
        *,
        timeout: float = 120,
        sandbox: Literal["auto", "required", "off"] = "auto",
        readable: Iterable[str] = (),
    ) -> None:
        self.workspace = workspace
        self.allowlist = allowlist
        self._timeout = timeout
        self._readable = [Path(path).expanduser().absolute() for path in readable]
        self._bwrap = None if sandbox == "off" else self._find_bwrap()

    @property
    def sandboxed(self) -> bool:
        return self._bwrap is not None

    def run(self, command: Sequence[str]) -> CommandResult:
        """A command that fails or runs too long is a result. One that may not run is an error."""
        self.allowlist.check(command, self.workspace)
        name, *arguments = command
        program = self._which(name)
        if program is None:
            raise InvalidInputError(f"The program {name!r} is not installed, or not executable.")
        line = [program, *arguments]
        if self._bwrap:
            visible = [*self._readable, *map(Path, self._search_path())]
            options = bubblewrap.arguments(self.workspace, visible)
            return self._execute([self._bwrap, *options, *line], bubblewrap.HOME)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
            return self._execute(line, home)

    def _search_path(self) -> list[str]:
        """PATH without the workspace, where the agent could write a program of an allowed name."""
        folders = filter(os.path.isabs, os.get_exec_path())
        root = self.workspace.root
        return [f for f in folders if not Path(os.path.realpath(f)).is_relative_to(root)]

    def _which(self, name: str) -> str | None:
        if os.path.dirname(name):
            return shutil.which(str(self.workspace.root / name))
        return shutil.which(name, path=os.pathsep.join(self._search_path()))

    def _find_bwrap(self) -> str:
        bwrap = self._which("bwrap")
        trouble = bubblewrap.trouble(bwrap) if bwrap else "bwrap is not installed"
        if bwrap and not trouble:
            return bwrap
        raise StateAccessDeniedError(
            f"The task's commands need a sandbox, but {trouble}. On Ubuntu, run `sudo apt-get "
            "install bubblewrap` and `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`. "
            "To let them do all that you can, set `sandbox: off` under the task's `shell:`."
        )

    def _execute(self, line: list[str], home: str) -> CommandResult:
        environment = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        search_path = os.pathsep.join(self._search_path()) or os.defpath
        environment |= {"PATH": search_path, "HOME": home, "TMPDIR": home}
        environment |= {"NO_COLOR": "1", "TERM": "dumb"}
        output = _Output()
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stderr": subprocess.STDOUT}
        try:
            child = Child(line, output.add, cwd=self.workspace.root, env=environment, **streams)
        except OSError as error:
            raise InvalidInputError(f"{line[0]} cannot be started: {error.strerror}.") from error
        status = None
        deadline = time.monotonic() + self._timeout
        with closing(child):
            while status is None and output.size <= _FLOOD and time.monotonic() < deadline:
                status = child.status(0.05)
            child.kill()
        text, truncated = output.text()
        timed_out = status is None and output.size <= _FLOOD
        return CommandResult(status, text, truncated, timed_out, self.sandboxed)


class _Output:
    """Keeps the start and the end: a failure is usually explained last."""

    def __init__(self) -> None:
        self.size = 0
        self._head = self._tail = b""

    def add(self, stream: int, chunk: bytes) -> None:
        keep = 4 * _SHOWN + _MARGIN  # a character takes up to four bytes
        room = keep - len(self._head)
        self._head += chunk[:room]
        self._tail = (self._tail + chunk[room:])[-keep:]
        self.size += len(chunk)

    def text(self) -> tuple[str, bool]:
        if self.size == len(self._head) + len(self._tail):
            start = end = _clean(self._head + self._tail)
            if len(start) <= _SHOWN:
                return start, False
        else:
            start, end = _clean(self._head), _clean(self._tail)
        half = _SHOWN // 2
        return f"{start[:half]}\n[... output cut ...]\n{end[-half:]}", True


def _clean(output: bytes) -> str:
    return redact(output.decode(errors="replace"))
