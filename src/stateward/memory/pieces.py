"""A large value is stored in pieces, and its next version stores only the pieces that are new.

The cuts depend on the content, so an edit changes only the pieces around it. A version reuses
pieces of the version that it replaces and of no other. That one is live, so a reader that begins
at a snapshot has them. Each piece is a record of its own, so that compaction can drop it once the
last version that uses it has expired or was erased.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from stateward.errors import StateConsistencyError
from stateward.log.records import Fact, Piece, Record
from stateward.memory.database import Database
from stateward.values import NULL

LARGE_BYTES = 65_536
_PIECE_BYTES = 4096
# Each piece leaves a digest in the chain for ever, so a huge value is cut into fewer.
_HUGE_BYTES, _HUGE_PIECE_BYTES = 8_000_000, 262_144

PieceId = tuple[int, int]
"""Within a key: the generation that brought the piece, and its number there."""


class Pieces:
    """The index's table of pieces."""

    def __init__(self, db: Database) -> None:
        self._rows = db.rows
        self.thinned: set[str] = set()
        """The keys that have lost a version since the last sweep."""

    def split(self, records: Sequence[Record[Any]]) -> Sequence[Record[Any]]:
        """The same records, with each large value in pieces. The new pieces come last."""
        if not any(map(_must_split, records)):
            return records
        stored, added = list(records), list[Record[Any]]()
        newest: dict[str, dict[bytes, PieceId]] = {}
        for at, record in enumerate(records):
            if _must_split(record):
                key = record.payload.key
                earlier = newest[key] if key in newest else self._of_current(key)
                fact, new, newest[key] = _split(record.payload, earlier)
                stored[at] = Record(fact, record.run, record.step, record.kind, record.salt)
                added += map(Record, new)
        return stored + added

    def _of_current(self, key: str) -> dict[bytes, PieceId]:
        current = "heads JOIN versions USING (key, generation) WHERE NOT deleted AND key = ?"
        return {
            text: piece
            for fact in self._facts(current, key)
            for piece, text in zip(used_by(fact), self._texts(fact), strict=True)
        }

    def add(self, piece: Piece) -> None:
        row = (piece.key, piece.generation, piece.number, piece.text.encode())
        self._rows("REPLACE INTO pieces VALUES (?, ?, ?, ?)", row)

    def join(self, fact: Fact) -> Fact:
        return replace(fact, value=msgspec.Raw(b"".join(self._texts(fact))), pieces=())

    def _texts(self, fact: Fact) -> Iterator[bytes]:
        query = "SELECT text FROM pieces WHERE key = ? AND generation = ? AND number >= ? AND "
        for generation, start, end in fact.pieces:
            rows = self._rows(
                query + "number < ? ORDER BY number", (fact.key, generation, start, end)
            )
            if len(rows) != end - start:
                raise StateConsistencyError(
                    f"{fact.key!r} was erased or expired while it was read. Try again."
                )
            yield from (text for (text,) in rows)

    def all(self) -> set[tuple[str, int, int]]:
        return set(self._rows("SELECT key, generation, number FROM pieces"))

    def sweep(self) -> None:
        """Only between batches: in the midst of a compacted history, a user may be yet to come."""
        while self.thinned:
            key = self.thinned.pop()
            unused = set(self._rows("SELECT generation, number FROM pieces WHERE key = ?", (key,)))
            for fact in self._facts("versions WHERE key = ?", key) if unused else ():
                unused.difference_update(used_by(fact))
            for piece in unused:
                self._rows(
                    "DELETE FROM pieces WHERE (key, generation, number) = (?, ?, ?)", (key, *piece)
                )

    def _facts(self, clause: str, key: str) -> list[Fact]:
        rows = self._rows(f"SELECT fact FROM {clause} AND fate = ''", (key,))
        return [msgspec.json.decode(fact, type=Fact) for (fact,) in rows]


def used_by(fact: Fact) -> Iterator[PieceId]:
    for generation, start, end in fact.pieces:
        for number in range(start, end):
            yield generation, number


def _must_split(record: Record[Any]) -> bool:
    """A proposal may claim pieces of a revoked version. Splitting replaces that claim."""
    fact = record.payload
    return type(fact) is Fact and (len(fact.value) >= LARGE_BYTES or bool(fact.pieces))


def _split(
    fact: Fact, earlier: Mapping[bytes, PieceId]
) -> tuple[Fact, list[Piece], dict[bytes, PieceId]]:
    """Returns the fact without its value, the pieces that are new, and all that it uses."""
    new: list[Piece] = []
    used: dict[bytes, PieceId] = {}
    spans: list[tuple[int, int, int]] = []
    for text in _cut(bytes(fact.value)):
        if not (found := used.get(text) or earlier.get(text)):
            found = (fact.generation, len(new))
            new.append(Piece(fact.key, *found, text.decode()))
        used[text] = generation, number = found
        if spans and (spans[-1][0], spans[-1][2]) == found:
            spans[-1] = (generation, spans[-1][1], number + 1)
        else:
            spans.append((generation, number, number + 1))
    return replace(fact, value=NULL, pieces=tuple(spans)), new, used


def _cut(value: bytes) -> Iterator[bytes]:
    from pyfastcdc import FastCDC

    start = 0
    average = _PIECE_BYTES if len(value) < _HUGE_BYTES else _HUGE_PIECE_BYTES
    for cut in FastCDC(average).cut_buf(value):
        end = cut.offset + cut.length
        while end < len(value) and value[end] & 0xC0 == 0x80:
            end += 1  # A piece is stored as text, so it must end with a whole character.
        if end > start:
            yield value[start:end]
            start = end
