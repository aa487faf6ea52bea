"""LangGraph's `PostgresSaver`, on one connection that is replaced after any failure."""

import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from langgraph.checkpoint.postgres import PostgresSaver
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import DictRow, dict_row

from stateward.clock import seconds
from stateward.errors import (
    InvalidInputError,
    StateAccessDeniedError,
    StateServiceUnavailableError,
    StatewardError,
)
from stateward.stores.langgraph.streams import SERIALIZER, Saver

_LOCAL = re.compile(r"|/.*|localhost|127(\.\d+){3}|::1")
_SETUP_LOCK = 0x5374617465776172
_TIMEOUT = re.compile(r"(?<=[?&])timeout=([^&]*)&?")


class PostgresCheckpointer:
    def __init__(self, url: str) -> None:
        timeout = _TIMEOUT.search(url)
        self._timeout = seconds(timeout[1] if timeout else 30, "The LangGraph store's timeout")
        try:
            self._options: dict[str, Any] = conninfo_to_dict(_TIMEOUT.sub("", url).rstrip("?&"))
        except psycopg.Error:
            # The driver's message would quote the URL.
            raise InvalidInputError("The LangGraph store's PostgreSQL URL is malformed.") from None
        host = str(self._options.get("host", os.environ.get("PGHOST", "")))
        if not (_LOCAL.fullmatch(host) or "PGSSLMODE" in os.environ or "sslmode" in self._options):
            self._options["sslmode"] = "verify-full"
            self._options.setdefault("sslrootcert", os.environ.get("PGSSLROOTCERT", "system"))
        self._options.setdefault("connect_timeout", max(2, round(self._timeout)))
        self._where = (
            f"LangGraph's database {self._options.get('dbname', '')} at {host or 'localhost'}"
        )
        self._db: psycopg.Connection[DictRow] | None = None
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
                while not _ask(db, f"pg_try_advisory_lock({_SETUP_LOCK})"):
                    time.sleep(0.05)
                saver.setup()
                _ask(db, f"pg_advisory_unlock({_SETUP_LOCK})")
            yield saver

    def close(self) -> None:
        with self._lock:
            if self._db:
                self._db.close()
            self._db = None

    @contextmanager
    def _connection(self) -> Iterator[psycopg.Connection[DictRow]]:
        if not self._lock.acquire(timeout=self._timeout):
            raise StateServiceUnavailableError(f"{self._where} is too slow.")
        try:
            self._db = self._db or psycopg.connect(
                autocommit=True, prepare_threshold=None, row_factory=dict_row, **self._options
            )
            with _deadline(self._db, self._timeout):
                yield self._db
        except psycopg.Error as error:
            self.close()
            raise self._translate(error) from error
        finally:
            self._lock.release()

    def _is_set_up(self, db: psycopg.Connection[DictRow]) -> bool:
        """`task_path` is the last column that LangGraph's migrations add."""
        self._has_tables = self._has_tables or _ask(
            db,
            "EXISTS (SELECT FROM pg_attribute WHERE attrelid = to_regclass('checkpoint_writes') "
            "AND attname = 'task_path')",
        )
        return self._has_tables

    def _translate(self, error: psycopg.Error) -> StatewardError:
        cause = str(error).partition("\n")[0]
        # A refusal while connecting has no SQLSTATE.
        if error.sqlstate in ("42501", "25006") or re.search("authentication|password", cause):
            return StateAccessDeniedError(f"{self._where} refused access: {cause}")
        return StateServiceUnavailableError(f"{self._where} cannot be used: {cause}")


def _ask(db: psycopg.Connection[DictRow], condition: str) -> bool:
    row = db.execute(f"SELECT {condition} AS answer".encode()).fetchone()
    return bool(row and row["answer"])


@contextmanager
def _deadline(db: psycopg.Connection[DictRow], timeout: float) -> Iterator[None]:
    """Cuts the connection when time is up. The driver itself would wait for a reply for ever."""
    with socket.socket(fileno=socket.dup(db.fileno())) as line:

        def cut() -> None:
            with suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)

        timer = threading.Timer(timeout, cut)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
