"""A run's fold in a form that this machine can keep, so that a command need not read it all."""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from stateward.log.cache import Cacheable
from stateward.log.records import KINDS, Actor, Header, Record
from stateward.runs.fold import RunFold

WORTH_KEEPING = 100
"""Fewer commits than this are read about as quickly from the store."""


class _Columns(Struct):
    """A list of like things is decoded in one call."""

    headers: list[Header]
    payloads: dict[str, Raw]
    rows: list[tuple[int, str, str, str, str]]
    """For each record: the index of its header, and its kind, run, step and salt."""


_PARTS: list[type[Struct]] = [*KINDS.values(), Header, Actor, _Columns]


class CachedRunFold(RunFold, Cacheable):
    """It keeps every committed record, and so adds up to exactly what the store's would."""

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
        headers: list[Header] = []
        payloads: dict[str, list[Any]] = {}
        rows = []
        for record in self._records:
            if not headers or headers[-1] is not record.header:
                headers.append(record.header)
            payloads.setdefault(record.kind, []).append(record.payload)
            rows.append((len(headers) - 1, record.kind, record.run, record.step, record.salt))
        if len(payloads.get("snapshot", ())) > (not self.cursor().complete):
            return b""  # A compaction came after it began, and may have erased what it holds.
        encoded = {kind: Raw(msgspec.json.encode(each)) for kind, each in payloads.items()}
        return msgspec.json.encode(_Columns(headers, encoded, rows))

    def load(self, data: memoryview) -> None:
        columns = msgspec.json.decode(data, type=_Columns)
        payloads = {
            kind: iter(msgspec.json.decode(each, type=list.__class_getitem__(KINDS[kind])))
            for kind, each in columns.payloads.items()
        }
        for header, kind, run, step, salt in columns.rows:
            record = Record(next(payloads[kind]), run, step, kind, salt)
            record.header = columns.headers[header]
            self.apply(record)
