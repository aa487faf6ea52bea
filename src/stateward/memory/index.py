"""The fold of `main`, in SQLite, so that a new process need not read the log again.

Its caller holds the stream's lock.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from stateward.log import records as kinds
from stateward.log.fold import Base, Cursor, Fold, Keep
from stateward.log.keys import Keyring, derive
from stateward.log.records import Actor, Fact, Pin, Record, RunState, Source, decode_record
from stateward.memory import links
from stateward.memory.database import Database
from stateward.memory.liveness import Liveness
from stateward.memory.pieces import Pieces

SCHEMA_VERSION = 8
"""Part of the file's name. Raise it with any change to the tables."""

_SCHEMA = """
CREATE TABLE IF NOT EXISTS cursor (store, position, hash, compacted, complete, falls);
INSERT INTO cursor SELECT '', 0, '', 0, 1, 0 WHERE NOT EXISTS (SELECT 1 FROM cursor);
CREATE TABLE IF NOT EXISTS heads (key TEXT PRIMARY KEY, generation, deleted) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS versions (
    key TEXT, generation, fate, position, time, actor, agent, run, source, held, watched, fact,
    PRIMARY KEY (key, generation));
CREATE INDEX IF NOT EXISTS by_source ON versions (source, key);
CREATE INDEX IF NOT EXISTS held ON versions (key) WHERE held;
CREATE INDEX IF NOT EXISTS watched ON versions (watched, position) WHERE watched;
CREATE TABLE IF NOT EXISTS pieces (
    key TEXT, generation, number, text, PRIMARY KEY (key, generation, number));
CREATE TABLE IF NOT EXISTS deletions (
    key TEXT, generation, position, time, actor, agent, run, PRIMARY KEY (key, generation));
CREATE TABLE IF NOT EXISTS sources (
    id TEXT PRIMARY KEY, salt, position, time, actor, agent, run, source);
CREATE TABLE IF NOT EXISTS runs (
    name TEXT UNIQUE, series, status, time, started, may_wait, fell_short, actor, salt, state);
CREATE INDEX IF NOT EXISTS by_series ON runs (series, length(name), name);
CREATE INDEX IF NOT EXISTS by_status ON runs (status, time);
CREATE INDEX IF NOT EXISTS by_time ON runs (time);
CREATE INDEX IF NOT EXISTS may_wait ON runs (may_wait, time);
CREATE INDEX IF NOT EXISTS fell_short ON runs (fell_short, time);
CREATE TABLE IF NOT EXISTS outbox (run TEXT, salt, record);
CREATE INDEX IF NOT EXISTS by_run ON outbox (run);
CREATE TABLE IF NOT EXISTS trail (run TEXT, position, time, actor, record);
CREATE INDEX IF NOT EXISTS of_run ON trail (run);
CREATE TABLE IF NOT EXISTS policy (salt, required);
CREATE TABLE IF NOT EXISTS applied (session TEXT PRIMARY KEY, number);
CREATE TABLE IF NOT EXISTS hits (key TEXT, time);
CREATE INDEX IF NOT EXISTS by_key ON hits (key, time);
CREATE TABLE IF NOT EXISTS blocks (key TEXT PRIMARY KEY, until);
"""
_FOLDED = ("heads", "versions", "deletions", "sources", "runs", "outbox", "applied")
_COLUMNS = "v.key, v.generation, fate, v.position, time, actor, agent, run, fact"
_CURRENT = "heads h JOIN versions v ON (v.key, v.generation) = (h.key, h.generation)"
_MARKS = "falls, coalesce((SELECT max(rowid) FROM superseded), 0)"
_GOVERNED = "SELECT 1 FROM policy WHERE required"
_GLANCE = (
    f"SELECT {_MARKS}, EXISTS ({_GOVERNED}), {_COLUMNS} FROM cursor, {_CURRENT} "
    "WHERE h.key = ? AND NOT deleted"
)
_PAGE = 500
_GENERATION = attrgetter("generation")
NEWEST_FIRST = "ORDER BY time DESC, rowid DESC LIMIT ? OFFSET ?"

_FACT = msgspec.json.Decoder(Fact)


class Version(Struct):
    key: str
    generation: int
    fate: str
    """`expired` or `erased`, once that is recorded. Then there is no `fact`."""
    position: int
    time: float
    actor: str
    agent: str
    run: str
    fact: Fact | None


class Origin(NamedTuple):
    """When a record was committed, and by whom. A proposal has no position."""

    position: int
    time: float
    actor: str
    agent: str
    run: str


class RunRow(Struct):
    name: str
    updated: float
    actor: Actor
    """Who last worked on it. Upkeep does not count."""
    state: RunState


class Index(Base):
    """A `sealed` index is encrypted, and stays empty and in memory until it is unlocked.

    A `lazy` one begins at the newest snapshot. It cannot tell that no old version uses a piece.
    """

    def __init__(self, path: str = "", *, sealed: bool = False, lazy: bool = False) -> None:
        self.needs_history = not lazy
        self.db = Database(_SCHEMA + links.SCHEMA)
        self._locked_path = path if sealed else ""
        if path and not sealed:
            self.db.open(path)
        self._rows = self.db.rows
        self._pieces = Pieces(self.db)
        self.links = links.Links(self.db)
        self.shadowed: dict[Pin, Version | None] = {}
        """In a read-only job: stored versions whose generation one of its proposals took too.
        None stands for one that is in the archived history."""
        self._stored_sources: dict[str, Source | None] = {}

    def close(self) -> None:
        self.db.close()

    def unlock(self, keyring: Keyring) -> None:
        if self._locked_path and keyring.current and not self.cursor().position:
            path, self._locked_path = self._locked_path, ""
            self.db.open(path, derive(keyring.keys[keyring.current], "index"))

    def rebuild_with(self, rebuild: Callable[[], None]) -> None:
        self.db.refill = rebuild

    # Folding.

    def reset(self) -> None:
        for table in (*_FOLDED, *links.TABLES, "policy", "pieces", "trail"):
            self._rows(f"DELETE FROM {table}")
        self.shadowed.clear()
        self.db.scrub_due = self.db.scrub_due or bool(self.cursor().position)
        self.advance(Cursor())
        self._fell()

    def cursor(self) -> Cursor:
        return Cursor(
            *self._rows("SELECT store, position, hash, compacted, complete FROM cursor")[0]
        )

    def advance(self, cursor: Cursor) -> None:
        self._pieces.sweep()
        self._rows(
            "UPDATE cursor SET (store, position, hash, compacted, complete) = (?, ?, ?, ?, ?)",
            msgspec.structs.astuple(cursor),
        )

    def atomically(self) -> AbstractContextManager[Any]:
        return self.db.transaction()

    def copy_to(self, other: Fold) -> None:
        """Page by page, which is far cheaper than folding. The other keeps its own rates."""
        assert isinstance(other, Index)
        hits, blocks = other._rows("SELECT * FROM hits"), other._rows("SELECT * FROM blocks")
        self.db.copy_to(other.db)
        other.shadowed.clear()
        other._stored_sources.clear()
        with other.atomically():
            other._fell()
            other._rows("DELETE FROM hits")
            for key, until in blocks:
                other.block(key, max(until, other.blocked_until(key)))
            for hit in hits:
                other._rows("INSERT INTO hits VALUES (?, ?)", hit)

    def stored_form(self, records: Sequence[Record[Any]]) -> Sequence[Record[Any]]:
        return self._pieces.split(records)

    def apply(self, record: Record[Any]) -> None:
        payload, encode = record.payload, msgspec.json.encode
        if record.run and isinstance(payload, RunState | kinds.Event):
            # For the audit, which must not read all of `main` to tell one run's story.
            at = (record.header.position, record.header.time, encode(record.header.actor))
            self._rows(
                "INSERT INTO trail VALUES (?, ?, ?, ?, ?)", (record.run, *at, record.encode())
            )
        match payload:
            case Fact():
                self._add_fact(record)
            case kinds.Piece():
                self._pieces.add(payload)
            case kinds.Sighting():
                self.links.add_sighting(payload)
            case kinds.Withdrawal():
                self._withdraw(record)
            case Source():
                self._rows(
                    "REPLACE INTO sources VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                    (payload.id, record.salt, *_origin(record), encode(payload)),
                )
                self._fell()
            case RunState():
                self._note_run(record)
            case kinds.Result():
                self._rows(
                    "INSERT INTO outbox VALUES (?, ?, ?)",
                    (record.run, record.salt, record.encode()),
                )
            case kinds.Governed() if record.header.position:
                self._rows("DELETE FROM policy")
                self._rows("INSERT INTO policy VALUES (?, ?)", (record.salt, payload.required))
            case kinds.Applied():
                for session in payload.sessions.items():
                    self._rows("REPLACE INTO applied VALUES (?, ?)", session)
            case kinds.Event("blocked") if record.header.position:
                block = msgspec.json.decode(payload.data)
                self.block(block["key"], block["until"])

    def propose(self, record: Record[Any]) -> None:
        """A proposal never makes a source valid again, or puts off its stored expiry."""
        if isinstance(source := record.payload, Source):
            known = self.source(source.id)
            stored = self._stored_sources.setdefault(source.id, known)
            invalid = known is not None and known.status != "active"
            if (known and known.status == "revoked") or (invalid and source.status == "active"):
                return
            ends = (stored and stored.expires_at) or math.inf
            if source.status == "active" and (source.expires_at or 0) > ends:
                return
        self.apply(record)

    def _add_fact(self, record: Record[Fact]) -> None:
        fact = record.payload
        pin = (fact.key, fact.generation)
        if not record.header.position:
            self._note_shadowed(pin)
        # A change can withhold it: 2 by its own source or citations, 1 by way of a parent.
        watched = 2 if fact.source_version or fact.cites else bool(fact.parents)
        self._rows(
            "REPLACE INTO versions VALUES (?, ?, '', ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (
                *pin,
                *_origin(record),
                fact.source,
                bool(fact.contests),
                watched,
                msgspec.json.encode(fact),
            ),
        )
        self.links.add_fact(fact)
        self._rows("REPLACE INTO heads VALUES (?, ?, 0)", pin)

    def _note_shadowed(self, pin: Pin) -> None:
        since = "WHERE key = ?1 AND generation >= ?2 AND position"
        if self._rows(f"SELECT 1 FROM versions {since} UNION SELECT 1 FROM deletions {since}", pin):
            # Of an erased version, only the erasure at a later generation may be left.
            own = f"versions v {since} AND (generation = ?2 OR fate = 'erased') LIMIT 1"
            self.shadowed[pin] = next(iter(self._versions(own, *pin)), None)
            self._fell()

    def _withdraw(self, record: Record[kinds.Withdrawal]) -> None:
        pin, cause = (record.payload.key, record.payload.generation), record.payload.cause
        self._rows(
            "INSERT INTO heads VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET generation = "
            "excluded.generation, deleted = excluded.deleted WHERE (excluded.generation, "
            "excluded.deleted) > (generation, deleted)",
            (*pin, cause != "expired"),
        )
        if cause != "expired":
            self._rows(
                "INSERT OR IGNORE INTO deletions VALUES (?, ?, ?, ?, ?, ?, ?)",
                (*pin, *_origin(record)),
            )
        self.links.add_withdrawal(record.payload)
        if cause == "withdrawn":
            self._fell()
        elif cause != "deleted":
            self._rows(
                "INSERT OR IGNORE INTO versions VALUES (?, ?, '', ?, ?, ?, ?, ?, ?, 0, 0, NULL)",
                (*pin, *_origin(record), record.payload.source),
            )
            # An erasure takes the key's earlier versions too.
            reach = "<=" if cause == "erased" else "="
            self._rows(
                "UPDATE versions SET fate = ?, fact = NULL, held = 0, watched = 0 "
                f"WHERE key = ? AND generation {reach} ? AND fate != 'erased'",
                (cause, *pin),
            )
            if cause == "erased":
                self._rows("DELETE FROM withdrawn WHERE key = ? AND generation <= ?", pin)
            self._pieces.thinned.add(pin[0])
            self.db.scrub_due = True
            self._fell()

    def _fell(self) -> None:
        self._rows("UPDATE cursor SET falls = random()")

    def applied(self, session: str) -> int:
        rows = self._rows("SELECT number FROM applied WHERE session = ?", (session,))
        return int(rows[0][0]) if rows else 0

    def _note_run(self, record: Record[RunState]) -> None:
        state, header, encode = record.payload, record.header, msgspec.json.encode
        before = self.run(record.run) if state.erasures else None
        may_wait = state.status not in ("finished", "abandoned") and not state.quiet
        fell_short = state.status == "failed" or (state.status == "finished" and bool(state.reason))
        time = state.ended or header.time
        row = (state.series, state.status, time, state.started, may_wait, fell_short)
        self._rows(
            "REPLACE INTO runs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (record.run, *row, encode(state.worker or header.actor), record.salt, encode(state)),
        )
        if state.mirrored:
            self._rows("DELETE FROM outbox WHERE run = ?", (record.run,))
        if before and before.state.erasures < state.erasures:
            query = "SELECT rowid, record FROM trail WHERE run = ?"
            for rowid, line in self._rows(query, (record.run,)):
                if self._has_erased_message(decode_record(line)):
                    self._rows("DELETE FROM trail WHERE rowid = ?", (rowid,))
                    self.db.scrub_due = True

    def _has_erased_message(self, record: Record[Any]) -> bool:
        state = record.payload
        if not (isinstance(state, RunState) and (state.message or state.command)):
            return False
        if not (row := self.run(record.run)) or state.erasures >= row.state.erasures:
            return False
        return bool(state.message) or state.command != row.state.command

    def judge(self) -> Callable[[Record[Any]], Keep]:
        liveness = Liveness(self.db, self._pieces.all() if self.cursor().complete else None)

        def keep(record: Record[Any]) -> Keep:
            verdict = liveness.of(record)
            return "drop" if verdict == "history" and self._has_erased_message(record) else verdict

        return keep

    # Facts.

    def marks(self) -> tuple[int, int]:
        """The first changes when something may have stopped standing, the second is where
        `links.superseded` ends."""
        marks: tuple[int, int] = self._rows(f"SELECT {_MARKS} FROM cursor")[0]
        return marks

    def governed(self) -> bool:
        return bool(self._rows(_GOVERNED))

    def size(self) -> int:
        query = "SELECT (SELECT count(*) FROM heads) + (SELECT count(*) FROM runs)"
        return int(self._rows(query)[0][0])

    def last_generation(self, key: str) -> int:
        rows = self._rows("SELECT generation FROM heads WHERE key = ?", (key,))
        return int(rows[0][0]) if rows else 0

    def current(self, key: str) -> Version | None:
        rows = self._rows(
            f"SELECT {_COLUMNS} FROM {_CURRENT} WHERE h.key = ? AND NOT deleted", (key,)
        )
        return self._version(rows[0]) if rows else None

    def glance(self, key: str) -> tuple[Version | None, tuple[int, int] | None, bool]:
        """`current`, `marks` and `governed` at once, since queries are most of a release's cost."""
        for row in self._rows(_GLANCE, (key,)):
            return self._version(row[3:]), row[:2], bool(row[2])
        return None, None, self.governed()

    def version(self, key: str, generation: int) -> Version | None:
        found = self._versions("versions v WHERE key = ? AND generation = ?", key, generation)
        return found[0] if found else None

    def is_erased(self, pin: Pin) -> bool:
        """Its own row may be gone, and only the erasure at a later generation be left."""
        later = "SELECT 1 FROM versions WHERE key = ? AND generation >= ? AND fate = 'erased'"
        return pin[1] > 0 and bool(self._rows(f"{later} LIMIT 1", pin))

    def versions(self, key: str) -> list[Version]:
        return self._versions("versions v WHERE key = ? ORDER BY generation", key)

    def deletions(self, key: str) -> list[Version]:
        columns = "key, generation, 'deleted', position, time, actor, agent, run, NULL"
        rows = self._rows(f"SELECT {columns} FROM deletions WHERE key = ?", (key,))
        return list(map(self._version, rows))

    def last_change(self, key: str) -> Version | None:
        return self.current(key) or max(self.deletions(key), key=_GENERATION, default=None)

    def page(self, prefix: str, after: str, source: str | None, held: bool) -> list[Version]:
        """The next few current versions, in the order of their keys."""
        # The byte 0xFF sorts after every character in UTF-8.
        where = "NOT deleted AND {0}.key >= ? AND {0}.key < CAST(? AS TEXT) AND {0}.key != ?"
        arguments = [max(prefix, after), prefix.encode() + b"\xff", after]
        if source is not None:
            where += " AND source = ?"
            arguments.append(source)
        where += " AND held" * held + f" ORDER BY {{0}}.key LIMIT {_PAGE}"
        leading = "v" if held or source is not None else "h"
        return self._versions(f"{_CURRENT} WHERE {where.format(leading)}", *arguments)

    def scan(self, prefix: str = "") -> Iterator[Version]:
        after = ""
        while page := self.page(prefix, after, None, False):
            yield from page
            after = page[-1].key

    def unexpired(self) -> list[Pin]:
        """Every version, current or not, that still has its value."""
        return self._rows("SELECT key, generation FROM versions WHERE fate = ''")

    def under(self, source: str) -> list[Pin]:
        return self._rows("SELECT key, generation FROM versions WHERE source = ?", (source,))

    def resting_on(self, roots: Iterable[Pin]) -> set[Pin]:
        """These versions, and all that revoking them would withhold."""
        return self.links.below(roots, seen=True)

    def source(self, name: str) -> Source | None:
        rows = self._rows("SELECT source FROM sources WHERE id = ?", (name,))
        return msgspec.json.decode(rows[0][0], type=Source) if rows else None

    def source_origin(self, name: str) -> Origin | None:
        """Of the source's last change."""
        query = "SELECT position, time, actor, agent, run FROM sources WHERE id = ?"
        return next((Origin(*row) for row in self._rows(query, (name,))), None)

    def sources(self) -> list[Source]:
        rows = self._rows("SELECT source FROM sources")
        return [msgspec.json.decode(source, type=Source) for (source,) in rows]

    def _versions(self, clause: str, *arguments: Any) -> list[Version]:
        return list(map(self._version, self._rows(f"SELECT {_COLUMNS} FROM {clause}", arguments)))

    def _version(self, row: Any) -> Version:
        key, generation, fate, position, time, actor, agent, run, stored = row
        if (fact := stored and _FACT.decode(stored)) and fact.pieces:
            fact = self._pieces.join(fact)
        return Version(key, generation, fate, position, time, actor, agent, run, fact)

    # Rates. Hits are counted on this machine; a block reaches the others through the log.

    def hit(self, key: str, now: float, window: float) -> int:
        self._rows("DELETE FROM hits WHERE key = ? AND time <= ?", (key, now - window))
        self._rows("INSERT INTO hits VALUES (?, ?)", (key, now))
        return int(self._rows("SELECT count(*) FROM hits WHERE key = ?", (key,))[0][0])

    def block(self, key: str, until: float) -> None:
        self._rows("REPLACE INTO blocks VALUES (?, ?)", (key, until))
        self._rows("DELETE FROM hits WHERE key = ?", (key,))

    def blocked_until(self, key: str) -> float:
        rows = self._rows("SELECT until FROM blocks WHERE key = ?", (key,))
        return float(rows[0][0]) if rows else 0

    # Runs.

    def run(self, name: str) -> RunRow | None:
        return next(iter(self.runs_where("name = ?", name)), None)

    def newest_of(self, series: str) -> RunRow | None:
        order = "ORDER BY length(name) DESC, name DESC LIMIT 1"
        return next(iter(self.runs_where(f"series = ? {order}", series)), None)

    def runs(
        self, *, status: str = "", series: str = "", limit: int = -1, offset: int = 0
    ) -> list[RunRow]:
        """The most recently changed come first."""
        filters = {name: v for name, v in (("status", status), ("series", series)) if v}
        where = " AND ".join(f"{name} = ?" for name in filters) or "1"
        return self.runs_where(f"{where} {NEWEST_FIRST}", *filters.values(), limit, offset)

    def outbox(self, run: str) -> list[Record[Any]]:
        """Results that were committed with their facts, and may not be in the run's stream."""
        rows = self._rows("SELECT record FROM outbox WHERE run = ? ORDER BY rowid", (run,))
        return [decode_record(line) for (line,) in rows]

    def runs_where(self, clause: str, *arguments: Any) -> list[RunRow]:
        decode = msgspec.json.decode
        rows = self._rows(f"SELECT name, time, actor, state FROM runs WHERE {clause}", arguments)
        return [
            RunRow(name, time, decode(actor, type=Actor), decode(state, type=RunState))
            for name, time, actor, state in rows
        ]


def _origin(record: Record[Any]) -> tuple[int, float, str, str, str]:
    header = record.header
    return header.position, header.time, str(header.actor), record.agent, record.run
