"""Finds what git ignores in a workspace: that is where people keep credentials."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from stateward.errors import StatewardError
from stateward.shell.git import ask


def git(folder: Path, *arguments: str) -> list[str] | None:
    """The rows that git prints, or None if it fails. Give it no command that runs a filter."""
    with suppress(StatewardError):
        return ask(folder, "--literal-pathspecs", *arguments)
    return None


def ignored(root: Path) -> Iterator[Path]:
    """Files and whole folders, also in nested checkouts, except installed dependencies."""
    names = git(root, "ls-files", "-z", "-oi", "--exclude-standard", "--directory") or ()
    paths = {root / name for name in names}
    # A folder that is listed beside its contents is not ignored itself, but has nothing else.
    for path in paths - {path.parent for path in paths}:
        if path != root and not path.is_symlink() and not _holds_dependencies(path):
            yield path
    for row in git(root, "ls-files", "-z", "-so", "--exclude-standard") or ():
        if row.startswith("160000 ") or row.endswith("/"):
            nested = root / row.rpartition("\t")[2]
            if nested != root and os.path.exists(nested / ".git") and not nested.is_symlink():
                yield from ignored(nested)


def _holds_dependencies(path: Path) -> bool:
    return path.name == "node_modules" or os.path.exists(path / "pyvenv.cfg")
