"""Folds of long streams, kept in the store too, so that a new runner reads only the end.

A *shortcut* is a blob of the stream, named `fold-POSITION-RANDOM`. No record points to it and
nothing depends on it: a reader takes it only if the store has the very commit at which it was made,
and otherwise reads the whole stream. The next shortcut deletes it, and so does any compaction,
which is how deleting, erasure and sealing reach it. `gc` and sealing then make a new one.
"""

import re
from contextlib import ExitStack, suppress

import msgspec

from stateward.errors import (
    EncryptionKeyError,
    StateIntegrityError,
    StateUnavailableError,
    StatewardError,
)
from stateward.log.backend import CompactedError
from stateward.log.cache import C, CachedStream, FoldCache
from stateward.log.commit import first_line
from stateward.log.fold import Cursor
from stateward.log.stream import Home
from stateward.values.standard import MALFORMED

_LABEL = "fold-"
_PLACE = msgspec.json.Decoder(tuple[str, Cursor])
# A shortcut must spare the next reader so many commits, and one for each so many of its bytes. It
# is cheapest on a disk. On git it takes two pushes, and stays in the history until `gc`.
_ON_DISK, _ON_SERVER, _IF_VERSIONED = (16, 64_000), (16, 16_000), (32, 2_000)
# Deleting from a store on disk empties its write-ahead log, which slows the next hundred commits.
# Its readers have this machine's cache, so until the store is closed it gets a shortcut seldom.
_SELDOM = 8


class ShortcutStream(CachedStream[C]):
    def __init__(self, home: Home, name: str, fold: C, cache: FoldCache) -> None:
        super().__init__(home, name, fold, cache)
        self._newest: int | None = None
        """The position of the store's shortcut, once the store has been asked."""

    def recall(self) -> None:
        with ExitStack() as reading:
            with suppress(StateUnavailableError):  # The reads that follow try again.
                reading.enter_context(self._backend.one_reading())
            super().recall()
            self._recall_shortcut()

    def _recall_shortcut(self) -> None:
        if not (self.head().position or self._backend.guarantees.pace):
            self._newest = 0
            if found := self._shortcuts():
                self.open()
                try:
                    self._take(max(found, key=found.__getitem__))
                except (CompactedError, EncryptionKeyError, StateIntegrityError, *MALFORMED):
                    self.fold.reset()

    def save(self, least: int = 1) -> None:
        super().save(least)
        if self.wrote:
            self.share(least * _SELDOM if least > 1 and self._backend.guarantees.local else least)

    def share(self, least: int = 1) -> None:
        # What was asked for has landed, and a later write makes the shortcut if this cannot.
        with suppress(StatewardError):
            if self._is_due(least):
                with self._writing:
                    self._share(least)

    def _take(self, name: str) -> None:
        line, rest = first_line(self._codec.blob_named(name) or memoryview(b""))
        layout, cursor = _PLACE.decode(line)
        commit = self._commit_at(cursor.position)
        if commit and (layout, cursor.hash) == (self.fold.layout, commit.hash):
            self._begin_at(cursor, rest)
            self._newest = cursor.position

    def _is_due(self, least: int) -> bool:
        store = self._backend.guarantees
        usual = _ON_DISK if store.local else _ON_SERVER
        commits, size = _IF_VERSIONED if store.versioned else usual
        cursor, newest = self.head(), self._newest or 0
        spared = cursor.position - (newest if newest > cursor.compacted else 0)
        # A store that rations writes has none to spare.
        return not store.pace and spared >= max(least, commits, self._saved_bytes // size)

    def _share(self, least: int) -> None:
        if not self._is_last(cursor := self.head()):
            return
        older = self._shortcuts()
        if self._newest is None:
            self._newest = max((at for at in older.values() if at <= cursor.position), default=0)
        if not self._is_due(least):
            return
        with self.lock:
            cursor, data = self.fold.cursor(), self.fold.dump()
        self._newest = cursor.position
        if data:
            body = b"\n".join([msgspec.json.encode((self.fold.layout, cursor)), data])
            label, is_local = f"{_LABEL}{cursor.position}-", self._backend.guarantees.local
            made = self._codec.put_blob(self.name, body, label, packed=not is_local)
            # Another writer may just have deleted what it holds, and compacted without seeing it.
            for name in older if self._is_last(cursor) else [made.name]:
                self._backend.trim(name, 1)

    def _is_last(self, cursor: Cursor) -> bool:
        """It asks once, so that closing does not wait for a store that is down."""
        page = self._backend.load(self.name, 0, 0, deadline=self._codec.clock.monotonic())
        return page.head == cursor.position

    def _shortcuts(self) -> dict[str, int]:
        """The position of each, by name."""
        prefix = f"blobs/{self.name}/{_LABEL}"
        numbered = (re.match(rf"{prefix}(\d+)-.*", name) for name in self._backend.list(prefix))
        return {match[0]: int(match[1]) for match in numbered if match}
