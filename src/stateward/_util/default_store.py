"""Where state is kept when nothing names a store.

In Actions it is the state branch, as a runner's disk does not last. Elsewhere it is a file in the
repository's git directory, which every folder and work tree shares and `git clean` leaves alone.
"""

import os
import sqlite3
import stat
from contextlib import closing, suppress
from pathlib import Path

IN_FOLDER = ".stateward/state.db"
"""Its place where there is no repository. One that is found inside a repository is moved."""


def url() -> str:
    if os.environ.get("GITHUB_ACTIONS") == "true" and not os.path.exists(IN_FOLDER):
        if _repository(Path.cwd())[1]:
            return "git+origin"
        if name := os.environ.get("GITHUB_REPOSITORY"):
            server = os.environ.get("GITHUB_SERVER_URL") or "https://github.com"
            return f"git+{server.rstrip('/')}/{name}"
    return file_url()


def file_url() -> str:
    # A workflow that keeps the file does so by its path, with a cache or an artifact.
    in_actions = os.environ.get("GITHUB_ACTIONS") == "true"
    return f"sqlite:///{IN_FOLDER if in_actions else _file()}"


def _file() -> Path | str:
    here = Path.cwd()
    folders, git = _repository(here)
    for folder in folders:
        found = folder / IN_FOLDER
        if folder != here and not git and _is_shared(folder):
            break
        if git and os.path.exists(own := _own_file(git, folder)) and not os.path.exists(found):
            return own
        if os.path.exists(found):
            return _moved(found, git) if git else os.path.relpath(found)
    return git / "stateward" / "state.db" if git else IN_FOLDER


def _repository(here: Path) -> tuple[list[Path], Path | None]:
    """The folders up to the work tree's top, then the main tree; and the git directory."""
    folders = []
    for folder in (here, *here.parents):
        folders.append(folder)
        git = folder / ".git"
        if os.path.isfile(git):
            git = folder / _line(git).removeprefix("gitdir: ")
        if os.path.isfile(git / "HEAD"):
            if os.path.isfile(git / "commondir"):
                git /= _line(git / "commondir")
            git = git.resolve()
            return folders + [git.parent] * (git.name == ".git"), git
    return folders, None


def _line(file: Path) -> str:
    return os.fsdecode(file.read_bytes()).strip()


def _is_shared(folder: Path) -> bool:
    """A store in the home folder or /tmp is not that of each project below it."""
    return str(folder) == os.path.expanduser("~") or bool(folder.stat().st_mode & stat.S_IWOTH)


def _own_file(git: Path, folder: Path) -> Path:
    """Two stores cannot be merged. So if several folders had one, the later ones keep their own."""
    from hashlib import sha256

    name = sha256(os.fsencode(os.path.relpath(folder, git))).hexdigest()[:16]
    return git / "stateward" / f"{name}.db"


def _moved(old: Path, git: Path) -> Path:
    """Where the store is now. It stays where it was while it is in use, or if it cannot move."""
    if old.resolve() == old:
        with suppress(OSError, sqlite3.Error):
            (git / "stateward").mkdir(exist_ok=True)
            with closing(sqlite3.connect(git / "stateward" / "moving", timeout=60)) as lock:
                lock.execute("BEGIN EXCLUSIVE")
                for new in (git / "stateward" / "state.db", _own_file(git, old.parents[1])):
                    if not old.is_symlink() and (not new.exists() or new.samefile(old)):
                        _move(old, new)
    return old.resolve()


def _move(old: Path, new: Path) -> None:
    """Leaves a link behind, so that whatever names the old place goes on sharing the store."""
    link = old.with_suffix(".link")
    link.unlink(missing_ok=True)
    link.symlink_to(os.path.relpath(new, old.parent))
    try:
        if new.exists():  # A move was killed after the file had got its second name.
            return os.replace(link, old)
        with closing(sqlite3.connect(old, timeout=0)) as db:
            # This fails if another process has it open. It folds the write-ahead log into the file.
            db.execute("PRAGMA journal_mode = DELETE")
            db.execute("BEGIN EXCLUSIVE")
            os.link(old, new)
            try:
                _sync(new.parent)
                os.replace(link, old)
            except OSError:
                new.unlink()
                raise
    finally:
        link.unlink(missing_ok=True)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
