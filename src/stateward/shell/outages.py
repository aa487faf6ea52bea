"""The steps of a script that found the store down, and so may have left no other trace."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stateward.errors import StateUnavailableError
from stateward.shell.caller import Caller
from stateward.shell.local import Notes

_KIND = "outage"


@contextmanager
def noted(name: str) -> Iterator[None]:
    try:
        yield
    except StateUnavailableError:
        if (caller := Caller()).origin:
            with suppress(OSError):
                _file(caller, name).write_text(name, "utf-8")
        raise


def missed(caller: Caller) -> list[str]:
    """The names of those that the script has not come back to."""
    names = []
    for file in _file(caller, "").parent.glob(f"*.{_KIND}"):
        with suppress(OSError, UnicodeError):
            if file == _file(caller, name := file.read_text("utf-8")):
                names.append(name)
    return names


def forget(caller: Caller, name: str) -> None:
    with suppress(OSError):
        _file(caller, name).unlink()


def _file(caller: Caller, name: str) -> Path:
    return Notes(_KIND).file_for(_KIND, caller.start, name)
