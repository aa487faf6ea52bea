"""One stream and its fold: catching up with the store, and the conditional append.

A writer decides what to append from the fold as it stands, and saves at the fold's position. If
another writer got there first, the save fails, and the writer catches up and decides again. So a
decision is always made on exactly the state that it lands on.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, Protocol, TypeVar

from stateward._observe import telemetry
from stateward.errors import (
    StateConflictError,
    StateIntegrityError,
    StateServiceUnavailableError,
    StatewardError,
)
from stateward.log import archive
from stateward.log.backend import CompactedError, damaged, jitter
from stateward.log.codec import META, Codec
from stateward.log.commit import Commit
from stateward.log.fold import Cursor, Fold
from stateward.log.records import Record, Snapshot

F = TypeVar("F", bound=Fold)

Decision = Callable[[], Sequence[Record[Any]]]


class Home(Protocol):
    """What a stream needs of the log that it belongs to."""

    codec: Codec

    def prepare(self, *, writing: bool) -> None: ...

    def identity(self) -> str: ...

    def report(self, error: StateIntegrityError) -> None: ...


class Stream(Generic[F]):
    def __init__(self, home: Home, name: str, fold: F) -> None:
        self.name = name
        self.fold = fold
        self.lock = threading.RLock()
        """Guards the fold. It is not held while waiting for the store."""
        self.wrote = False
        self._home = home
        self._codec = home.codec
        self._backend = home.codec.backend
        self._writing = threading.RLock()
        self._confirmed = False
        self._failure: StateIntegrityError | None = None

    def head(self) -> Cursor:
        with self.lock:
            return self.fold.cursor()

    def close(self) -> None:
        with self.lock:
            self.fold.close()

    def check(self) -> None:
        """After an integrity failure, the handle refuses further work."""
        if self._failure:
            raise self._failure

    def refresh(
        self, deadline: float | None = None, answered: Callable[[], None] | None = None
    ) -> None:
        """Afterwards the fold has every commit that was acknowledged before the call.

        With `answered`, the deadline holds only until the store's first answer, which calls it.
        """
        self.check()
        if self.name != META:
            self._home.prepare(writing=False)
        while True:
            try:
                if self._catch_up(deadline, answered):
                    return
            except CompactedError:
                pass
            except StateIntegrityError as error:
                self._failure = error
                self._home.report(error)
                raise
            if answered:
                deadline = None

    def fall_back(self) -> None:
        """After a failed refresh, the fold has all that is known on this machine."""

    def _catch_up(self, deadline: float | None, answered: Callable[[], None] | None) -> bool:
        """Takes one page, and returns whether that was the last."""
        confirmed, cursor = self._confirmed, self.head()
        # A fold that was kept on disk reads its last commit again, to see that it is still there.
        after = cursor.position - (not confirmed and cursor.position > 0)
        page = self._backend.load(self.name, after, archive.PAGE, deadline)
        if answered:
            answered()
        if page.head < cursor.position:
            return self._diverged(cursor, confirmed, f"it now ends at position {page.head}")
        if page.floor > cursor.position:
            self._restore(page.floor)
            return False
        first = max(after, page.floor) + 1
        if page.commits:
            decode = self._codec.decode
            commits = [decode(self.name, at, data) for at, data in enumerate(page.commits, first)]
            link = commits[0].hash if first == cursor.position else commits[0].header.parent
            if cursor.position and link != cursor.hash:
                return self._diverged(cursor, confirmed, "the history there is now another")
            self._apply(commits)
        elif page.head >= first:
            raise damaged(self.name, first, "the commit is missing")
        self._confirmed = True
        return first + len(page.commits) > page.head

    def _diverged(self, cursor: Cursor, confirmed: bool, problem: str) -> bool:
        if confirmed or self._home.identity() == cursor.store:
            raise StateIntegrityError(
                f"The stream {self.name} was read up to position {cursor.position}, but "
                f"{problem}. Commits were lost or replaced. Restore the store; or, if it was "
                f"put back on purpose, {self.fold.remedy()}."
            )
        telemetry.logger("log").warning("The store was replaced by another. Starting afresh.")
        with self.lock, self.fold.atomically():
            if self.fold.cursor().store == cursor.store:
                self.fold.reset()
        return False

    def _restore(self, floor: int) -> None:
        snapshot, header = archive.find_snapshot(self._codec, self.name, floor)
        live = list(archive.contents(self._codec, self.name, snapshot, snapshot.live))
        with self.lock, self.fold.atomically():
            if self.fold.cursor().position < floor:
                self.fold.reset()
                for commit in archive.merged(self.name, [live]):
                    for record in commit.records:
                        self.fold.apply(record)
                self.fold.advance(Cursor(header.store, floor, snapshot.hash, floor, False))

    def _apply(self, commits: Iterable[Commit]) -> None:
        with self.lock, self.fold.atomically():
            self._fold(commits)

    def _fold(self, commits: Iterable[Commit]) -> None:
        cursor = self.fold.cursor()
        for commit in commits:
            if commit.header.position <= cursor.position:
                continue  # Another thread or process has applied it.
            archive.check_link(commit, cursor.position, cursor.hash)
            compacted = cursor.compacted
            for record in commit.records:
                self.fold.apply(record)
                if type(record.payload) is Snapshot:
                    compacted = record.payload.through
            header = commit.header
            cursor = Cursor(header.store, header.position, commit.hash, compacted, cursor.complete)
        self.fold.advance(cursor)

    def history(self) -> Iterator[Commit]:
        self._home.prepare(writing=False)
        return archive.history(self._codec, self.name)

    def backfill(self) -> bool:
        """Gives a fold that began at a snapshot its history too. False if it already has it."""
        with self.lock:
            if self.fold.cursor().complete:
                return False
            with self.fold.atomically():
                self.fold.reset()
                self._fold(self.history())
        return True

    def append(self, decide: Decision, deadline: float | None = None) -> Commit | None:
        """Commits what `decide` returns, all or nothing. It may be called many times.

        `decide` reads the fold, and raises if a precondition fails. Only a refusal, or an empty
        answer, that was given on the newest state counts.
        """
        self.check()
        if self.name != META:
            self._home.prepare(writing=True)
        with self._writing:
            fresh, losses = False, 0
            while True:
                if fresh or not self._confirmed:
                    self.refresh(deadline)
                    fresh = True
                try:
                    with self.lock:
                        cursor, records = self.fold.cursor(), decide()
                except StatewardError:
                    if fresh:
                        raise
                    records = ()
                if records and (commit := self._save(cursor, records, deadline)):
                    return commit
                if fresh and not records:
                    return None
                if fresh:
                    self._yield(losses, deadline)
                    losses += 1
                fresh = True

    def _save(
        self, cursor: Cursor, records: Sequence[Record[Any]], deadline: float | None
    ) -> Commit | None:
        commit, data = self._codec.encode(self.name, cursor.position + 1, cursor.hash, records)
        note = None
        if self._backend.guarantees.browsable:
            from stateward.log.notes import note_for

            note = note_for(commit, sealed=bool(self._codec.masters))
        try:
            with telemetry.span("commit", stream=self.name, bytes=len(data)):
                self._backend.save(self.name, cursor.position, data, note, deadline)
        except StateConflictError:
            return None
        self.wrote = True
        self._apply([commit])
        return commit

    def _yield(self, losses: int, deadline: float | None) -> None:
        clock = self._codec.clock
        if deadline is not None and clock.monotonic() >= deadline:
            raise StateServiceUnavailableError(
                f"Other writers kept {self.name} busy until the time-out. Nothing was written."
            )
        clock.sleep(jitter(losses, 0.001, 0.05 if self._backend.guarantees.local else 0.5))
