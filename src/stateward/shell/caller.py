"""Finds the script that a `stateward step` is part of: the Actions job, or the calling shell."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from pathlib import Path

from msgspec import Struct

from stateward.values import fingerprint

_SHELL = r"-?(a|ba|da|k|mk|z|fi|c|tc)?sh[\d.]*|busybox|pwsh|powershell"
# These start the command that they are given, and decide nothing.
_WRAPPER = r"timeout|time|env|nice|nohup|sudo|xargs|flock|stdbuf|setsid|uvx?|pipx|poetry|stateward"
_SCRIPTED = r"g?make|just|(python|Python|pypy|node|deno|bun|ruby|perl|php)[\d.]*"


class Origin(Struct, frozen=True):
    """Which script made a call. This is a stored format."""

    name: str
    """The workflow's job, or the script's file. Empty for a script that has none."""
    arguments: str
    """A digest."""
    attempt: str


class Caller:
    @cached_property
    def origin(self) -> Origin | None:
        """None if the caller is no shell. Such a program may as well be starting over each time."""
        get = os.environ.get
        if get("GITHUB_RUN_ID"):
            job = [get(name, "") for name in ("GITHUB_WORKFLOW", "GITHUB_JOB", "STATEWARD_JOB")]
            attempt = f"{get('GITHUB_RUN_ID')}.{get('GITHUB_RUN_ATTEMPT', '1')}"
            return Origin("/".join(filter(None, job)) or "job", "", attempt)
        if not self.shell:
            return None
        file, arguments = _script_in(self._found[1])
        return Origin(file, fingerprint(arguments), self.shell)

    @property
    def start(self) -> str:
        """Names this start of the script, in this machine's notes. A matrix may share a runner."""
        return repr(self.origin) + os.environ.get("ACTIONS_ORCHESTRATION_ID", "")

    @property
    def shell(self) -> str:
        """Tells the calling shell's process from every other. Empty if there is none."""
        return self._found[0]

    @cached_property
    def outermost(self) -> str:
        """Tells one start of the job, or of the outermost program that may loop, from every other.

        A server, such as cron or a build agent, does not count: each of its starts is a new one.
        """
        if os.environ.get("GITHUB_RUN_ID"):
            return self.start
        found, is_in_file = "", False
        for process in _callers(os.getppid()):
            if process.runs(_SHELL):
                if not any(script := _script_in(process.words)):
                    break  # A person types in this one.
                is_in_file = is_in_file or bool(script[0])
            elif not process.runs(_SCRIPTED):
                return found if is_in_file or not _shares_session(process) else process.id
            found = process.id
        return found

    @property
    def is_typing(self) -> bool:
        """Whether a person may have done anything at all since the last step."""
        return not os.environ.get("GITHUB_RUN_ID") and not any(_script_in(self._found[1]))

    @property
    def process(self) -> int:
        """The shell that runs the whole script, or 0. In Actions, each step has another."""
        return 0 if os.environ.get("GITHUB_RUN_ID") or self.is_typing else self._found[2]

    def has_company(self) -> bool:
        """Whether the calling shell has other commands running."""
        import psutil

        with suppress(psutil.Error):
            if shell := self._found[2]:
                own = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
                others = (c for c in psutil.Process(shell).children() if c.pid not in own)
                return any(child.status() != psutil.STATUS_ZOMBIE for child in others)
        return False

    def scripts(self) -> list[Path | str]:
        """The files or command lines of this script and its callers. Empty if one is unknown."""
        import psutil

        found: list[Path | str] = []
        with suppress(psutil.Error, OSError, ValueError):
            for process in takewhile(lambda it: it.runs(_SHELL), _callers(self._found[2])):
                if _script_in(process.words)[0]:
                    # It may have left the script's folder, but has it open, above the user's 0-9.
                    opened = max(psutil.Process(process.pid).open_files(), key=lambda it: it.fd)
                    if opened.fd < 10:
                        return []
                    found.append(Path(opened.path))
                found.append(" ".join(process.words))
            return found
        return []

    @cached_property
    def _found(self) -> tuple[str, list[str], int]:
        process = next(_callers(os.getppid()), None)
        if not (process and process.runs(_SHELL)):
            return "", [], 0
        # A subshell is a copy of its shell, with the same command line.
        while (outer := _process(process.parent)) and outer.words == process.words:
            process = outer
        return process.id, process.words, process.pid


class _Process(Struct):
    pid: int
    parent: int
    started: str
    words: list[str]

    @property
    def id(self) -> str:
        return f"{self.pid}.{self.started}"

    def runs(self, programs: str) -> bool:
        program = os.path.basename((self.words or [""])[0]).removesuffix(".exe")
        return bool(re.fullmatch(programs, program))


def _callers(pid: int) -> Iterator[_Process]:
    """That process and those above it, without wrappers."""
    while process := _process(pid):
        if not process.runs(_WRAPPER):
            yield process
        pid = process.parent


def _shares_session(process: _Process) -> bool:
    """A server gives what it starts a session of its own."""
    if sys.platform != "win32":
        with suppress(OSError):
            return os.getsid(process.pid) == os.getsid(0)
    return False


def _process(pid: int) -> _Process | None:
    """Linux is asked directly: psutil is slow to import, and its start times move with NTP."""
    if sys.platform == "linux":
        with suppress(OSError):
            status = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()
            line = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).removesuffix("\0")
            return _Process(pid, int(status[1]), status[19].decode(), line.split("\0"))
        return None
    import psutil

    with suppress(psutil.Error, ValueError):
        found = psutil.Process(pid)
        parent = above.pid if (above := found.parent()) else -1
        return _Process(pid, parent, f"{found.create_time():.2f}", found.cmdline())
    return None


def _script_in(words: list[str]) -> tuple[str, list[str]]:
    """The name of a shell's script file, and its arguments. With `-c`, only the latter."""
    rest, is_inline = words[1:], False
    while rest and rest[0].startswith(("-", "+")):
        is_inline |= bool(re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*", rest[0]))
        takes_value = re.fullmatch(r"[-+][a-zA-Z]*[oO]|--rcfile|--init-file", rest[0])
        rest = rest[2 if takes_value else 1 :]
    return ("", rest) if is_inline or not rest else (os.path.basename(rest[0]), rest[1:])
