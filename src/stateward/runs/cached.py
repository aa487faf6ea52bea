"""A run's fold in a form that this machine can keep, so that a command need not read it all."""

from typing import Any

import msgspec
from msgspec import Struct

from stateward.log.cache import Cacheable
from stateward.log.records import KINDS, Actor, Header, Record
from stateward.runs.fold import RunFold

WORTH_KEEPING = 100
"""Fewer commits than this are read about as quickly from the store."""


class _Row(Struct, array_like=True, gc=False):
    """A record, with the index of what it shares with most others."""

    shared: int
    step: str
    salt: str
    position: int
    time: float


class _Table(Struct):
    shared: list[tuple[str, str, int, str, Actor, str]]
    """A kind and a run, and a commit's format, stream, actor and key."""
    payloads: dict[str, bytes]
    """For each kind, a list in JSON, which is decoded in one call."""
    rows: list[_Row]


_PARTS: list[type[Struct]] = [*KINDS.values(), Actor, _Row, _Table]


class CachedRunFold(RunFold, Cacheable):
    """It keeps every committed record. Of the headers it leaves out what only the chain needs."""

    layout = repr([kind.__struct_fields__ for kind in _PARTS])

    def reset(self) -> None:
        super().reset()
        self._records: list[Record[Any]] = []

    def apply(self, record: Record[Any]) -> None:
        self._records.append(record)
        RunFold.apply(self, record)

    def anticipate(self, record: Record[Any]) -> None:
        super().anticipate(record)
        self._records.pop()

    def dump(self) -> bytes:
        shared: dict[tuple[str, str, int, str, Actor, str], int] = {}
        payloads: dict[str, list[Any]] = {}
        rows = []
        for record in self._records:
            header = record.header
            usual = record.kind, record.run, header.format, header.stream, header.actor, header.key
            at = shared.setdefault(usual, len(shared))
            rows.append(_Row(at, record.step, record.salt, header.position, header.time))
            payloads.setdefault(record.kind, []).append(record.payload)
        if len(payloads.get("snapshot", ())) > (not self.cursor().complete):
            return b""  # A compaction came after it began, and may have erased what it holds.
        encoded = {kind: msgspec.json.encode(each) for kind, each in payloads.items()}
        return msgspec.msgpack.encode(_Table(list(shared), encoded, rows))

    def load(self, data: memoryview) -> None:
        table = msgspec.msgpack.decode(data, type=_Table)
        payloads = {
            kind: iter(msgspec.json.decode(each, type=list.__class_getitem__(KINDS[kind])))
            for kind, each in table.payloads.items()
        }
        digests: list[str] = []
        for row in table.rows:
            kind, run, form, stream, actor, key = table.shared[row.shared]
            record = Record(next(payloads[kind]), run, row.step, kind, row.salt)
            record.header = Header(
                form, "", stream, "", row.position, "", row.time, actor, digests, key
            )
            self._records.append(record)
            RunFold.apply(self, record)
