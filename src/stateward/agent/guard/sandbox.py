"""Builds the bubblewrap command line that confines a command.

Inside there is no network and no other process. The system's programs are visible but read-only,
and the home folder is not there. The workspace is, with its protected folders read-only or empty,
and what git ignores empty.
"""

import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from stateward.agent.guard.workspace import Workspace, names_protected

HOME = "/tmp"

_ISOLATION = ("--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL")
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/opt/hostedtoolcache")
# Not all of /etc, where package managers and services keep credentials.
_SETTINGS = ("alternatives", "ld.so.cache", "passwd", "group", "localtime", "hosts", "ssl/certs")


@cache
def trouble(bwrap: str) -> str | None:
    """Why this bubblewrap cannot confine anything here, or None if it can."""
    try:
        tried = subprocess.run(
            [bwrap, *_base(), "--", "true"],
            env={"PATH": os.defpath},
            capture_output=True,
            timeout=60,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return (
        (tried.stderr.decode(errors="replace").strip() or "it failed") if tried.returncode else None
    )


def arguments(workspace: Workspace, readable: Iterable[Path]) -> list[str]:
    root = str(workspace.root)
    options = _base()
    shown = [Path(path) for path in _SYSTEM]
    for path in sorted([Path(sys.base_prefix), Path(sys.prefix), *readable]):
        if not Path.home().is_relative_to(path) and not any(map(path.is_relative_to, shown)):
            options += ["--ro-bind-try", str(path), str(path)]
            shown.append(path)
    options += ["--bind", root, root]
    for place in _protected(workspace):
        options += _cover(place)
    options += _hide_ignored(workspace)
    return [*options, "--chdir", root, "--"]


def _base() -> list[str]:
    options = [*_ISOLATION, "--proc", "/proc", "--dev", "/dev", "--tmpfs", HOME]
    for path in (*_SYSTEM, *(f"/etc/{name}" for name in _SETTINGS)):
        options += ["--ro-bind-try", path, path]
    return options


def _protected(workspace: Workspace) -> Iterator[Path]:
    for folder, folders, names in os.walk(workspace.root):
        for name in [*folders, *names]:
            # All of .github, or a command could rename it and put another in its place.
            if name.lower() in (".git", ".github", ".stateward"):
                real = Path(os.path.realpath(Path(folder, name)))
                if real.is_relative_to(workspace.root) and real.exists():
                    yield real
        folders[:] = [name for name in folders if name.lower() not in (".git", ".stateward")]


def _cover(place: Path) -> list[str]:
    path = str(place)
    if place.name == ".stateward" and place.is_dir():
        return ["--tmpfs", path, "--remount-ro", path]
    options = ["--ro-bind", path, path]
    if place.name == ".git":
        if (store := place / "stateward").is_dir():
            options += ["--tmpfs", str(store), "--remount-ro", str(store)]
        # actions/checkout leaves its token in these. Git reads a repository well without them.
        for config in [*place.glob("config"), *place.glob("modules/**/config")]:
            if config.is_file():
                options += ["--dev-bind", os.devnull, str(config)]
    return options


def _hide_ignored(workspace: Workspace) -> Iterator[str]:
    covered: set[Path] = set()
    for name in sorted({*workspace.hidden.values(), *workspace.named}):
        path = workspace.root / name
        if names_protected(name) or not path.exists() or path.resolve() != path:
            continue
        if not workspace.is_hidden(name):
            if not covered.isdisjoint(path.parents):
                yield from ("--bind", str(path), str(path))
        elif path.is_dir():
            covered.add(path)
            yield from ("--tmpfs", str(path))
        else:
            yield from ("--dev-bind", os.devnull, str(path))
