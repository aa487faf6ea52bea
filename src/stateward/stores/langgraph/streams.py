"""Streams kept through LangGraph's checkpointer interface alone, beside the graphs' own threads.

A checkpointer has no conditional write, but it keeps the *first* write of each task. So a position
is a checkpoint, and racing writers all write to it as the same task, then read back who won.

| Thread                   | Checkpoints                                                        |
| `stateward`              | One for each stream's name                                         |
| `stateward:STREAM`       | One for each position, whose write is the winner's random token    |
| `stateward:STREAM:floor` | One for each trim. The newest is the highest, so it never falls    |
| `stateward:STREAM:TOKEN` | One, whose write is the commit                                     |

Only a whole thread can be deleted, hence one for each commit. A position's checkpoint stays for
ever, so a stalled writer cannot take it again.
"""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple, empty_checkpoint
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from stateward.errors import StateIntegrityError
from stateward.stores.protocol import PAGE_BYTES, Guarantees, Note, Page, head_moved

Saver = BaseCheckpointSaver[Any]

SERIALIZER = JsonPlusSerializer(allowed_msgpack_modules=None)
"""Imports nothing that stored data names."""

_DIRECTORY = "stateward"
_PROBE = "stateward:.probe"
_PAGE_COMMITS = 100


class Checkpointer(Protocol):
    """Lends its saver to one caller at a time, and translates its driver's errors."""

    def reading(self) -> AbstractContextManager[Saver | None]:
        """Gives None while the tables do not exist."""

    def writing(self) -> AbstractContextManager[Saver]:
        """Creates the tables if need be."""

    def close(self) -> None: ...


class LangGraphStore:
    def __init__(self, checkpointer: Checkpointer) -> None:
        self._checkpointer = checkpointer
        self._arbitrates = False
        # It arbitrates as long as a task's first write stands, which `_check_arbitration` tests.
        self.guarantees = Guarantees(warnings=self.warnings)

    def save(self, stream: str, expected: int, data: bytes, note: Note | None = None) -> None:
        with self._checkpointer.writing() as saver:
            self._check_arbitration(saver)
            floor, head = _bounds(saver, stream)
            if head == expected:
                if head == floor:
                    _mark(saver, _DIRECTORY, stream)
                token = os.urandom(12).hex()
                _write(saver, _thread(stream, token), 0, data)
                _write(saver, _thread(stream), expected + 1, token)
                if _read(saver, _thread(stream), expected + 1) == token:
                    return
                saver.delete_thread(_thread(stream, token))
        raise head_moved(stream, expected)

    def load(self, stream: str, after: int, limit: int) -> Page:
        with self._checkpointer.reading() as saver:
            while saver:
                floor, head = _bounds(saver, stream)
                start = max(after, floor)
                last = min(head, start + min(limit, _PAGE_COMMITS))
                commits = _commits(saver, stream, range(start + 1, last + 1))
                if commits is not None:
                    return Page(floor, head, commits)
                if _floor(saver, stream) == floor:
                    raise StateIntegrityError(
                        f"LangGraph has lost commits of {stream} after position {start}: a "
                        "stateward thread was deleted or pruned. Restore the database from a copy."
                    )
        return Page(0, 0, [])

    def list(self, prefix: str) -> Sequence[str]:
        with self._checkpointer.reading() as saver:
            if not saver:
                return []
            names = sorted(found.checkpoint["id"] for found in saver.list(_config(_DIRECTORY)))
        return [name for name in names if name.startswith(prefix) and self._has_commits(name)]

    def trim(self, stream: str, through: int) -> None:
        with self._checkpointer.writing() as saver:
            floors = _thread(stream, "floor")
            floor = max(through, _floor(saver, stream))
            _mark(saver, floors, _id(floor))
            # A floor has a write once its commits are gone, so a trim cut short is finished later.
            freed = max(
                (_number(f) for f in saver.list(_config(floors)) if f.pending_writes), default=0
            )
        before = floor + 1
        while before > freed + 1:
            with self._checkpointer.writing() as saver:
                before = _free(saver, stream, freed, before)
        with self._checkpointer.writing() as saver:
            _write(saver, floors, floor, "freed")

    def warnings(self) -> Sequence[str]:
        return [
            "Keep LangGraph's pruning and time to live away from threads whose id starts with "
            "`stateward`: they hold this store."
        ]

    def close(self) -> None:
        self._checkpointer.close()

    def _has_commits(self, stream: str) -> bool:
        page = self.load(stream, 0, 0)
        return page.head > page.floor

    def _check_arbitration(self, saver: Saver) -> None:
        if not self._arbitrates:
            _write(saver, _PROBE, 0, "first")
            _write(saver, _PROBE, 0, "second")
            if _read(saver, _PROBE, 0) != "first":
                raise StateIntegrityError(
                    f"This {type(saver).__name__} lets a later write replace an earlier one, so "
                    "racing writers would lose commits. Use a sqlite:// or postgresql:// store."
                )
            self._arbitrates = True


def _bounds(saver: Saver, stream: str) -> tuple[int, int]:
    floor = _floor(saver, stream)
    newest = saver.get_tuple(_config(_thread(stream)))
    # A position without its write is not taken yet: its writer is between the two, or died there.
    taken = _number(newest) - (not newest.pending_writes) if newest else 0
    return floor, max(floor, taken)


def _floor(saver: Saver, stream: str) -> int:
    newest = saver.get_tuple(_config(_thread(stream, "floor")))
    return _number(newest) if newest else 0


def _commits(saver: Saver, stream: str, positions: range) -> list[bytes] | None:
    """Returns None if one is gone."""
    commits, size = [], 0
    for position in positions:
        token = _read(saver, _thread(stream), position)
        data = _read(saver, _thread(stream, token), 0) if isinstance(token, str) else None
        if not isinstance(data, bytes):
            return None
        commits.append(data)
        size += len(data)
        if size > PAGE_BYTES:
            break
    return commits


def _free(saver: Saver, stream: str, freed: int, before: int) -> int:
    """Deletes one batch of the commits between two positions. Returns the lowest that it saw."""
    thread = _thread(stream)
    older = _config(thread, checkpoint_id=_id(before))
    batch = list(
        saver.list(_config(thread), before=older, limit=min(before - freed, _PAGE_COMMITS))
    )
    for found in batch:
        for _, _, token in found.pending_writes or ():
            saver.delete_thread(_thread(stream, token))
    return _number(batch[-1]) if batch else 0


def _mark(saver: Saver, thread: str, checkpoint_id: str) -> RunnableConfig:
    checkpoint = empty_checkpoint()
    checkpoint["id"] = checkpoint_id
    return saver.put(_config(thread), checkpoint, {}, {})


def _write(saver: Saver, thread: str, number: int, value: str | bytes) -> None:
    saver.put_writes(_mark(saver, thread, _id(number)), [("stateward", value)], "stateward")


def _read(saver: Saver, thread: str, number: int) -> object:
    found = saver.get_tuple(_config(thread, checkpoint_id=_id(number)))
    return found.pending_writes[0][2] if found and found.pending_writes else None


def _thread(*parts: str) -> str:
    return ":".join((_DIRECTORY, *parts))


def _config(thread: str, **more: str) -> RunnableConfig:
    return {"configurable": {"thread_id": thread, "checkpoint_ns": "", **more}}


def _id(number: int) -> str:
    """The newest checkpoint is the one whose id sorts last."""
    return f"{number:020}"


def _number(found: CheckpointTuple) -> int:
    name = found.checkpoint["id"]
    if not name.isdecimal():
        raise StateIntegrityError(
            f"A graph has written to the thread {found.config['configurable']['thread_id']}, "
            f"which belongs to Stateward. Remove its checkpoint {name}."
        )
    return int(name)
