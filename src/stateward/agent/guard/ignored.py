"""Finds what git ignores in a workspace: that is where people keep credentials."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def git(folder: Path, *arguments: str) -> list[str] | None:
    """The rows that git prints, or None if it fails. Give it no command that runs a filter."""
    options = ["--literal-pathspecs", "-c", "core.fsmonitor=false", "-c", "safe.directory=*"]
    passed = ("PATH", "HOME", "XDG_CONFIG_HOME", "SYSTEMROOT")
    with suppress(OSError, subprocess.SubprocessError):
        output = subprocess.check_output(
            ["git", *options, *arguments],
            cwd=folder,
            env={name: os.environ[name] for name in passed if name in os.environ},
            stderr=subprocess.DEVNULL,
            timeout=60,
        )
        return [row for row in os.fsdecode(output).rstrip("\n").split("\0") if row]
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
