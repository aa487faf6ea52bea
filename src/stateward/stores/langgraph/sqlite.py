"""LangGraph's `SqliteSaver`."""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from langgraph.checkpoint.sqlite import SqliteSaver

from stateward._util import forks
from stateward.stores.langgraph.streams import SERIALIZER, Saver
from stateward.stores.sqlite import translate, use_wal

_WAIT = 30.0


class SqliteCheckpointer:
    def __init__(self, path: str) -> None:
        self._path = os.path.abspath(os.path.expanduser(path))
        self._saver: SqliteSaver | None = None
        self._lock = threading.RLock()
        forks.rest_at_forks(self)

    @contextmanager
    def reading(self) -> Iterator[Saver | None]:
        if not os.path.exists(self._path):
            yield None
            return
        with self.writing() as saver:
            yield saver

    @contextmanager
    def writing(self) -> Iterator[Saver]:
        with self._lock:
            try:
                yield self._saver or self._open()
            except (sqlite3.Error, OSError) as error:
                self.close()
                where = f"LangGraph's database {self._path}"
                raise translate(error, where, "is not a checkpointer's: {}.") from error

    def close(self) -> None:
        with self._lock:
            if self._saver:
                self._saver.conn.close()
            self._saver = None

    @contextmanager
    def at_rest(self) -> Iterator[None]:
        with self._lock:
            self.close()
            yield

    def _open(self) -> SqliteSaver:
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        db = sqlite3.connect(self._path, timeout=_WAIT, check_same_thread=False)
        self._saver = SqliteSaver(db, serde=SERIALIZER)
        use_wal(db)
        db.executescript("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")
        return self._saver
