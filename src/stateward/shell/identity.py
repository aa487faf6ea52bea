"""What makes a command the same command: its words, paths, folder and the variables it names."""

import os
import re
import select
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from msgspec import Struct

from stateward._util.redact import split, variables
from stateward.shell import git
from stateward.values import fingerprint

# `$name` and `${name…}`, and a word in capitals, as in `printenv NAME` or `os.environ["NAME"]`.
_NAMED = r"\$\{?[#!]?([A-Za-z_]\w*)|\b([A-Z][A-Z0-9_]+)\b"
# These say where and in which attempt the command runs, and so differ in every replay.
_CIRCUMSTANCES = (
    r"PATH|HOME|USER|PWD|OLDPWD|SHELL|SHLVL|TERM|TMPDIR|TMP|TEMP|HOSTNAME|_|VIRTUAL_ENV|SSH_AUTH_SOCK"
    r"|XDG_\w+|STATEWARD_\w+|RUNNER_(TEMP|NAME|WORKSPACE|TOOL_CACHE)"
    r"|GITHUB_(OUTPUT|ENV|PATH|STATE|STEP_SUMMARY|WORKSPACE|EVENT_PATH|ACTION_PATH|RUN_ATTEMPT)"
)
_NO_INPUT = rf"{_CIRCUMSTANCES}|(GITHUB|RUNNER)_\w+|MAKE(LEVEL|FLAGS)|MFLAGS"
# Of those, a loop may well set these for each item.
_ITEMS, _SETTING = ("USER", "HOSTNAME", "GITHUB_REPOSITORY"), ("PATH", "HOME", "VIRTUAL_ENV")
_MOST_COMPARED = 4096 * 8  # Half of what a pipe holds.
_LARGEST_READ = 1 << 20


def identity(arguments: Sequence[str], paths: Sequence[str]) -> str:
    """A secret counts by its variable's name, since every job has a token of its own."""
    here = Path.cwd()
    folder = here.relative_to(git.top_of(here) or here).as_posix()
    values = {name: _without_secrets(os.environ[name]) for name in named_variables(arguments)}
    return fingerprint([[_without_secrets(word) for word in arguments], paths, folder, values])


class Inputs(Struct):
    """Digests of what `identity` leaves out."""

    variables: dict[str, str] = {}
    setting: dict[str, str] = {}
    """`PATH` and the like, which may differ between the shells of a job but not in one."""
    files: dict[str, list[str]] = {}
    """Each as the step found it, and as the step left it."""
    written: dict[str, float] = {}
    """When each of those files last changed."""
    folder: str = ""
    is_checkout: bool = False
    """Another clone at the same commit is where a script is resumed."""
    secrets: dict[str, str] = {}
    source: str = ""
    """Which pipe or file standard input is."""
    content: str = ""
    """What it holds, if that can be seen without using it up."""

    def change_from(self, earlier: "Inputs", *, closely: bool, effect: bool) -> str:
        """In words, or empty. Only `closely` does a mere sign of a change count."""
        ours, theirs = self.variables, earlier.variables
        if earlier.folder not in ("", self.folder) and not self.is_checkout:
            return "another folder"
        names = _changed(ours, theirs) + _changed(self.secrets, earlier.secrets)
        if closely:  # A script may well export more as it goes, and ask for a step's output again.
            names += theirs.keys() ^ ours.keys() if effect else theirs.keys() - ours.keys()
        if names:
            return f"another value of {min(names)}"
        if not (self.source and earlier.source) or self.source == earlier.source:
            return ""
        is_other = self.content != earlier.content if self.content and earlier.content else closely
        return "other standard input" * is_other

    def move_from(self, earlier: "Inputs") -> str:
        names = _changed(self.setting, earlier.setting)
        is_moved = earlier.folder not in ("", self.folder)
        return f"another value of {min(names)}" if names else "another folder" * is_moved

    def edit_from(self, earlier: "Inputs", since: float) -> str:
        if self.folder != earlier.folder:
            return ""  # In a new clone, every file is newly written.
        names = (n for n, its in self.files.items() if its[0] not in earlier.files.get(n, its))
        return "a change to a file that it names" * any(self.written[n] > since for n in names)

    def note_files(self, arguments: Sequence[str], paths: Sequence[str]) -> None:
        """Those that the command's words name, as in `-f app.yml` or `body=@note.md`."""
        for word in {re.split("[=@]", word)[-1] for word in arguments[1:]}.difference(paths):
            with suppress(OSError, ValueError):
                if stat.S_ISREG((found := os.stat(word)).st_mode):
                    is_small = found.st_size <= _LARGEST_READ
                    data = Path(word).read_bytes() if is_small else b"%d" % found.st_mtime_ns
                    self.files.setdefault(_short(word), []).append(_short(data))
                    self.written[_short(word)] = max(found.st_ctime, os.lstat(word).st_ctime)


def _changed(ours: dict[str, str], theirs: dict[str, str]) -> list[str]:
    return [name for name, it in ours.items() if theirs.get(name, it) != it]


def _short(data: str | bytes) -> str:
    """Too short to give away a secret."""
    return sha256(os.fsencode(data)).hexdigest()[:8]


def unseen_inputs() -> Inputs:
    found, secrets = Inputs(folder=_short(os.getcwd())), set(variables())
    found.is_checkout = bool(git.top_of(Path.cwd()))
    for name, value in os.environ.items():
        shown = name.encode(errors="replace").decode()
        if name in secrets:
            found.secrets[shown] = _short(value)
        elif name in _SETTING:
            found.setting[shown] = _short(value)
        elif name in _ITEMS or not re.fullmatch(_NO_INPUT, name):
            found.variables[shown] = _digest(os.fsencode(value))
    with suppress(OSError):
        if stat.S_ISFIFO((given := os.fstat(0)).st_mode):
            found.source, found.content = str(given.st_ino), _digest(_peek())
        elif stat.S_ISREG(given.st_mode):
            found.source = f"{given.st_ino} {given.st_mtime_ns}"
            if given.st_size <= _MOST_COMPARED and sys.platform != "win32":
                found.content = _digest(os.pread(0, _MOST_COMPARED, 0))
    return found


def _peek() -> bytes | None:
    """What is piped to standard input, if its writer is done. Linux's `tee` leaves it there."""
    if sys.platform != "linux":
        return None
    (poll := select.poll()).register(0, select.POLLIN)
    if not any(events & select.POLLHUP for _, events in poll.poll(0)):
        return None
    import ctypes

    out, into = os.pipe()
    with open(out, "rb") as copy, open(into, "wb") as writer:
        size = ctypes.CDLL(None).tee(0, into, ctypes.c_size_t(_MOST_COMPARED), 0)
        writer.close()
        return copy.read() if 0 <= size < _MOST_COMPARED else None


def _digest(content: bytes | None) -> str:
    return "" if content is None else fingerprint(_without_secrets(os.fsdecode(content)))[:8]


def named_variables(arguments: Sequence[str]) -> list[str]:
    names = {a or b for word in arguments for a, b in re.findall(_NAMED, word)}
    inputs = {name for name in names if not re.fullmatch(_CIRCUMSTANCES, name)}
    return sorted(inputs.intersection(os.environ).difference(variables()))


def _without_secrets(text: str) -> list[Any]:
    return [piece if isinstance(piece, str) else [piece.variable] for piece in split(text)]
