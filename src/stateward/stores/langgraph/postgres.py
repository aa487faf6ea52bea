"""LangGraph's `PostgresSaver`, on one connection that is replaced after any failure."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psycopg
from langgraph.checkpoint.postgres import PostgresSaver
from psycopg.rows import dict_row

from stateward._util.clock import Clock
from stateward.errors import StateServiceUnavailableError
from stateward.stores.address import Address
from stateward.stores.langgraph.streams import SERIALIZER, Saver
from stateward.stores.postgres import PatientConnection, connection_string, translate

_SETUP_LOCK = "hashtext('stateward langgraph')"


class PostgresCheckpointer:
    def __init__(self, url: str) -> None:
        self._address = Address(url, "langgraph+postgresql://USER@HOST/DATABASE", known=None)
        self._settings = connection_string(self._address)
        self._db: PatientConnection | None = None
        self._has_tables = False
        self._lock = threading.RLock()

    @contextmanager
    def reading(self) -> Iterator[Saver | None]:
        with self._connection() as db:
            yield PostgresSaver(db, serde=SERIALIZER) if self._is_set_up(db) else None

    @contextmanager
    def writing(self) -> Iterator[Saver]:
        with self._connection() as db:
            saver = PostgresSaver(db, serde=SERIALIZER)
            if not self._is_set_up(db):
                # `setup` builds indexes concurrently, and would wait for a statement that waits
                # for this lock. So the lock is polled.
                lock = f"pg_try_advisory_lock({_SETUP_LOCK})"
                if not Clock().soon(lambda: _ask(db, lock), self._address.timeout):
                    raise psycopg.OperationalError("another client is creating the tables")
                saver.setup()
                _ask(db, f"pg_advisory_unlock({_SETUP_LOCK})")
            yield saver

    def close(self) -> None:
        with self._lock:
            if self._db:
                self._db.close()
            self._db = None

    @contextmanager
    def _connection(self) -> Iterator[PatientConnection]:
        if not self._lock.acquire(timeout=self._address.timeout):
            raise StateServiceUnavailableError(f"{self._address} is too slow.")
        try:
            self._db = self._db or PatientConnection.connect(
                self._settings, autocommit=True, prepare_threshold=None, row_factory=dict_row
            )
            self._db.patience = self._address.timeout
            yield self._db
        except psycopg.Error as error:
            self.close()
            if_damaged = "The tables are damaged or are not a checkpointer's. Restore a backup."
            raise translate(error, self._address, if_damaged) from error
        finally:
            self._lock.release()

    def _is_set_up(self, db: PatientConnection) -> bool:
        """`task_path` is the last column that LangGraph's migrations add."""
        self._has_tables = self._has_tables or _ask(
            db,
            "EXISTS (SELECT FROM pg_attribute WHERE attrelid = to_regclass('checkpoint_writes') "
            "AND attname = 'task_path')",
        )
        return self._has_tables


def _ask(db: PatientConnection, condition: str) -> bool:
    row = db.execute(f"SELECT {condition} AS answer".encode()).fetchone()
    return bool(row and row["answer"])
