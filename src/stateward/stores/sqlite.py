"""The embedded store: one SQLite file, shared by any number of processes."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from stateward._util import forks
from stateward.errors import (
    InvalidInputError,
    StateAccessDeniedError,
    StateIntegrityError,
    StateServiceUnavailableError,
    StatewardError,
)
from stateward.stores.protocol import PAGE_BYTES, Guarantees, Note, Page, head_moved

_SCHEMA = """
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS commits (
    stream TEXT NOT NULL, position INTEGER NOT NULL, data BLOB NOT NULL,
    PRIMARY KEY (stream, position)
);
CREATE TABLE IF NOT EXISTS floors (stream TEXT PRIMARY KEY, floor INTEGER NOT NULL) WITHOUT ROWID;
COMMIT;
"""
_FLOOR = "coalesce((SELECT floor FROM floors WHERE stream = :stream), 0)"
_HEAD = f"coalesce((SELECT max(position) FROM commits WHERE stream = :stream), {_FLOOR})"
# At another head the position is NULL, and the row is ignored. `INSERT ... SELECT` would say that
# more plainly, but fills a temporary table first.
_NEXT = f"CASE WHEN :expected = {_HEAD} THEN :expected + 1 END"
_SAVE = f"INSERT OR IGNORE INTO commits VALUES (:stream, {_NEXT}, :data)"
# One statement sees one state of the file, with no transaction round it.
_LOAD = f"""SELECT {_FLOOR}, {_HEAD} UNION ALL SELECT * FROM (
    SELECT CAST(data AS BLOB), 0 FROM commits WHERE stream = :stream AND position > :after
    ORDER BY position LIMIT :limit
)"""
_WRITE_WAIT = 30.0
# In WAL mode a reader is blocked only by recovery or an exclusive lock. It gives up soon, so that
# the caller's deadline decides how long to keep trying.
_READ_WAIT = 0.02


def connect(url: str) -> "SqliteStore":
    path = url.removeprefix("sqlite:///")
    if path in (url, "", ":memory:"):
        raise InvalidInputError(
            f"{url!r} names no file. Write sqlite:///relative/path.db or "
            "sqlite:////absolute/path.db."
        )
    return SqliteStore(path)


class SqliteStore:
    guarantees = Guarantees(local=True, cheap=True)

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))
        # Two connections, so that a read never queues behind a write that waits for the disk.
        self._writer: sqlite3.Connection | None = None
        self._reader: sqlite3.Connection | None = None
        self._writing = threading.Lock()
        self._reading = threading.Lock()
        self._files: dict[str, int] = {}
        forks.rest_at_forks(self)

    def save(self, stream: str, expected: int, data: bytes, note: Note | None = None) -> None:
        arguments = {"stream": stream, "expected": expected, "data": data}
        with self._writing:
            try:
                written = (self._writer or self._open_writer()).execute(_SAVE, arguments).rowcount
                self._require_in_place()
            except (sqlite3.Error, OSError) as error:
                raise self._translate(error) from error
        if not written:
            raise head_moved(stream, expected)

    def load(self, stream: str, after: int, limit: int) -> Page:
        with self._reading:
            try:
                db = self._reader or self._open_reader()
                if db is None:
                    return Page(0, 0, [])
                self._require_in_place()
                return _page(db.execute(_LOAD, {"stream": stream, "after": after, "limit": limit}))
            except (sqlite3.Error, OSError) as error:
                raise self._translate(error) from error

    def list(self, prefix: str) -> Sequence[str]:
        query = "SELECT DISTINCT stream FROM commits WHERE stream >= ? AND stream < ? ORDER BY 1"
        with self._reading:
            try:
                db = self._reader or self._open_reader()
                return [row[0] for row in db.execute(query, (prefix, prefix + "~"))] if db else []
            except (sqlite3.Error, OSError) as error:
                raise self._translate(error) from error

    def trim(self, stream: str, through: int) -> None:
        with self._writing:
            try:
                db = self._writer or self._open_writer()
                db.execute("BEGIN IMMEDIATE")
                with db:
                    db.execute(
                        "INSERT INTO floors VALUES (?, ?) ON CONFLICT DO UPDATE "
                        "SET floor = max(floor, excluded.floor)",
                        (stream, through),
                    )
                    db.execute(
                        "DELETE FROM commits WHERE stream = ? AND position <= ?", (stream, through)
                    )
                # Erased values must not linger in free pages or in the write-ahead log.
                db.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE)")
                self._require_in_place()
            except (sqlite3.Error, OSError) as error:
                raise self._translate(error) from error

    def close(self) -> None:
        with self.at_rest():
            self._files = {}

    @contextmanager
    def at_rest(self) -> Iterator[None]:
        """With an inherited connection, SQLite would believe that a child held its locks."""
        with self._writing, self._reading:
            for db in (self._reader, self._writer):
                if db:
                    db.close()
            self._reader = self._writer = None
            self._files.pop(f"{self._real_path()}-wal", None)  # Closing removes it.
            yield

    def _real_path(self) -> str:
        return os.path.realpath(self.path) if os.path.islink(self.path) else self.path

    def _note_files(self) -> None:
        real = self._real_path()
        names = filter(os.path.exists, (real, f"{real}-wal"))
        self._files = {name: os.stat(name).st_ino for name in names} | self._files

    def _require_in_place(self) -> None:
        """SQLite goes on using an open file that was deleted, and nobody else sees its writes."""
        for name, inode in self._files.items():
            try:
                if os.stat(name).st_ino == inode:
                    continue
            except (FileNotFoundError, NotADirectoryError):
                pass
            raise StateIntegrityError(
                f"The SQLite store's file {name} was deleted, moved or replaced while it was open, "
                "so nothing more can be saved. Put it back, then run the command again."
            )

    def _open(self, wait: float) -> sqlite3.Connection:
        return sqlite3.connect(
            self.path, timeout=wait, isolation_level=None, check_same_thread=False
        )

    def _open_reader(self) -> sqlite3.Connection | None:
        """Returns None while nothing was ever written."""
        self._require_in_place()
        try:
            os.stat(self.path)
        except FileNotFoundError:
            return None
        db = self._open(_READ_WAIT)
        try:
            if db.execute("SELECT 1 FROM sqlite_master WHERE name = 'floors'").fetchone():
                self._note_files()
                self._reader = db
        finally:
            if not self._reader:
                db.close()
        return self._reader

    def _open_writer(self) -> sqlite3.Connection:
        self._require_in_place()
        _make_folder(os.path.dirname(self.path))
        db = self._open(_WRITE_WAIT)
        try:
            db.execute("PRAGMA auto_vacuum = INCREMENTAL")
            use_wal(db)
            db.execute("PRAGMA synchronous = FULL")
            # From the first write: an insert that splits a page would leave copies of its rows,
            # which no later erasure finds. Only some builds of SQLite have this on by default.
            db.execute("PRAGMA secure_delete = ON")
            # Syncing a write-ahead log that grows also syncs its size, which doubles the wait. A
            # short one is soon written over in place.
            db.execute("PRAGMA wal_autocheckpoint = 200")
            db.executescript(_SCHEMA)
            self._note_files()
        except BaseException:
            db.close()
            raise
        self._writer = db
        return db

    def _translate(self, error: Exception) -> StatewardError:
        advice = "is not a Stateward store ({}). Restore it from a copy, or name another file."
        return translate(error, f"The SQLite store {self.path}", advice)


def translate(error: Exception, where: str, if_damaged: str) -> StatewardError:
    """`if_damaged` has a place for SQLite's own words."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
        return StateIntegrityError(f"{where} is damaged or {if_damaged.format(error)}")
    if code == sqlite3.SQLITE_READONLY or isinstance(error, PermissionError):
        return StateAccessDeniedError(f"{where}: {error}. Check the file's permissions.")
    return StateServiceUnavailableError(f"{where} cannot be used: {error}.")


def use_wal(db: sqlite3.Connection) -> None:
    """Switches to WAL. SQLite does not wait for a busy file here as it does elsewhere."""
    deadline = time.monotonic() + _WRITE_WAIT
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _page(rows: sqlite3.Cursor) -> Page:
    floor, head = next(rows)
    commits, size = [], 0
    for data, _ in rows:
        commits.append(data)
        size += len(data)
        if size > PAGE_BYTES:
            break
    rows.close()
    return Page(floor, head, commits)


def _make_folder(folder: str) -> None:
    """The folder may lie in a work tree, where `git add -A` must not publish it."""
    is_new = not os.path.isdir(folder)
    os.makedirs(folder, exist_ok=True)
    if is_new and os.path.basename(folder) == ".stateward":
        with open(os.path.join(folder, ".gitignore"), "wb") as file:
            file.write(b"*\n")
