"""One process's hold on a run, and the only way that it writes to it.

An attempt raises the run's epoch in `main`, then on the run's stream. Every later write has that
epoch as its precondition, so an older attempt is fenced at its next write, and nobody waits.

A step that wrote facts commits its result to `main`, with them. From that *outbox* the result is
mirrored to the run's stream: by this attempt in passing, or by the next one when it takes over.
"""

# Otherwise the inner functions' annotations would be evaluated at every step.
from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from msgspec.structs import replace

from stateward._observe import telemetry
from stateward.config import cache_folder
from stateward.errors import (
    RunFencedError,
    StateIntegrityError,
    StateNotFoundError,
    StateRefusedError,
    StatewardError,
)
from stateward.log import records as kinds
from stateward.log.backend import damaged, stream_name
from stateward.log.journal import Journal
from stateward.log.records import Record, RunState, RunStatus
from stateward.log.verify import missing_tail
from stateward.memory.gate import Gate
from stateward.memory.index import RunRow
from stateward.memory.writes import Batch, Write
from stateward.runs.fold import RunFold

_MOST_PENDING = 500


class Attempt:
    def __init__(self, gate: Gate, name: str, *, interval: float = 0) -> None:
        """Reads the run. It writes nothing until `take_over` or `join`."""
        self.gate, self.log, self.name = gate, gate.log, name
        self.main = gate.main
        self.found = self.row()
        fresh = stream_name("runs", name, readable=not self.log.sealed)
        self.stream = self.log.stream(self.found.state.stream if self.found else fresh, RunFold())
        self.fold = self.stream.fold
        self.epoch = 0
        self.series = self.command = ""
        self._interval = interval
        self.postponed: object = None
        """While the takeover waits for the first write: how the run stood when it was read."""
        store = self.log.backend.store
        self._pace: Callable[[], float] = getattr(store, "pace", float)
        self._coalescing: Callable[[], AbstractContextManager[None]] | None
        self._coalescing = getattr(store, "coalescing", None)
        self._pending: list[Record[Any]] = []
        self._unsure: set[str] = set()
        self._spool: Journal | None = None
        self._timer: threading.Timer | None = None
        self._lock = threading.RLock()
        self.stream.refresh()
        self._check_head()
        with self.main.lock, self.stream.lock:
            self._keep(self._unmirrored())

    def row(self) -> RunRow | None:
        with self.main.lock:
            return self.main.fold.run(self.name)

    def _check_head(self) -> None:
        position, digest = self.found.state.head if self.found else (0, "")
        head = self.stream.head()
        if head.position < position:
            raise missing_tail(self.stream.name, head.position, position)
        if head.position == position and head.hash != digest:
            raise damaged(self.stream.name, position, "it is not the commit that `main` knows")

    # Beginning and ending.

    def take_over(self, *, upkeep: bool = False, reason: str = "") -> None:
        """`upkeep` is for work on the run's record, which an ended run allows too."""

        def claim() -> list[Record[Any]]:
            row = self.main.fold.run(self.name)
            if row and not upkeep:
                require_runnable(self.name, row.state)
            if self.postponed and self.postponed != self._standing():
                raise RunFencedError(
                    f"Another attempt has written to the run {self.name!r} since this one read "
                    "it, so this one stops. Run it again once the other has ended."
                )
            state = (
                row.state if row else RunState(self.stream.name, 0, "running", self.log.clock.now())
            )
            state = replace(
                state,
                epoch=max(state.epoch, self.fold.epoch) + 1,
                series=state.series or self.series,
                command=self.command or state.command,
                mirrored=False,
            )
            if not upkeep:
                state = replace(state, status="running", reason=reason, message="", remedy="")
            return [self.make(state)]

        def begin() -> list[Record[Any]]:
            if self.fold.epoch >= epoch:
                raise self._fenced()
            left = [r for r in (*outbox, *self._spooled()) if not self.fold.has_taken(r)]
            return [*left, self.make(kinds.Attempt(epoch))]

        with self._lock:
            if self.postponed:
                self.stream.refresh()
            if self.log.journal and self.fold.epoch:
                # A read-only job loses no race that would tell it that `gc` has thinned the run.
                self.main.refresh()
            claimed = self.main.append(claim)
            assert claimed
            self.postponed = None
            epoch = claimed.records[0].payload.epoch
            with self.main.lock:
                outbox = self.main.fold.outbox(self.name)
            before = self.fold.epoch
            self.stream.append(begin)
            self.epoch = epoch
            self._remove_spool(before)
            if outbox:
                self.mark(lambda state: state)

    def postpone(self) -> bool:
        """A store that cannot arbitrate fences nobody, so there the takeover waits for a write.

        Not so when it has steps to bring in from this machine's disk, or the write is bound to
        be refused: that should show before a step has run.
        """
        if self.found and not (self.log.backend.guarantees.arbitrates or self.log.journal):
            self.log.prepare(writing=True)
            if getattr(self.log.backend.store, "writable", True) and not self._spooled():
                self.postponed = self._standing()
        return bool(self.postponed)

    def _standing(self) -> object:
        with self.main.lock:
            return self.row(), len(self.main.fold.outbox(self.name)), self.stream.head()

    def join(self) -> bool:
        """Carries on an attempt that another process of this same job began, if there is one."""
        if not (self.found and self.fold.attempt and self.found.state.status == "running"):
            return False
        theirs, ours = self.fold.attempt.header.actor, self.log.actor
        same_job = (theirs.run, theirs.attempt) == (ours.run, ours.attempt) or self.log.journal
        if same_job and self.found.state.epoch == self.fold.epoch:
            # Blobs and idempotency keys need the store's id, and may come before any commit.
            self.log.prepare(writing=not self.log.journal)
            self.epoch = self.fold.epoch
        return bool(self.epoch)

    def hold(self) -> None:
        """A finished run is replayed without a write, until it comes to something new."""
        if not self.epoch:
            with self._lock:
                if not self.epoch:
                    self.take_over()

    def close(
        self, status: RunStatus, reason: str = "", message: str = "", remedy: str = ""
    ) -> None:
        self.hold()
        self.flush()
        self.mark(
            lambda s: replace(s, status=status, reason=reason, message=message, remedy=remedy)
        )

    def mark(self, change: Callable[[RunState], RunState]) -> None:
        """Tells `main` how the run stands."""

        def decide() -> list[Record[Any]]:
            state = change(self._require_current_in_main())
            head = self.stream.head()
            with self.stream.lock:
                mirrored, steps = not self._unmirrored(), len(self.fold.results)
            steps = max(steps, state.steps) if state.thinned else steps
            state = replace(state, head=(head.position, head.hash), steps=steps, mirrored=mirrored)
            return [self.make(state)]

        self.main.append(decide)

    # Writing.

    def make(self, payload: kinds.Stored, step: str = "", kind: str = "") -> Record[Any]:
        return Record(payload, self.name, step, kind)

    def record(self, record: Record[Any], *, critical: bool = False) -> None:
        """With an interval, a plain record reaches this machine's disk now and the store later."""
        interval = 0 if critical or self.log.journal else max(self._interval, self._pace())
        if not interval:
            return self.commit(lambda: [record])
        self.hold()
        with self._lock:
            if not self._spool:
                self._spool = self._spool_for(self.epoch)
            self._spool.append(self.stream.name, "", [record])
            with self.stream.lock:
                self._keep([record])
            self._flush_after(interval)

    def _flush_after(self, interval: float) -> None:
        if not self._timer:
            self._timer = threading.Timer(interval, self.flush_quietly)
            self._timer.daemon = True
            self._timer.start()

    def mention(self, record: Record[Any]) -> None:
        """It goes with the next commit, and a crash before that loses it."""
        with self._lock:
            self._pending.append(record)
            if len(self._pending) >= _MOST_PENDING:
                self.flush_quietly()

    def record_with_facts(
        self, result: Record[kinds.Result], writes: Sequence[Write], *, critical: bool = False
    ) -> kinds.Result:
        """Commits a step's result and its writes as one, and returns the result that stands.

        A store that rations uploads may keep a plain step's commit back until the next `flush`.
        """
        self.hold()
        coalescing = None if critical or self.log.journal else self._coalescing
        interval = self._pace() if coalescing else 0
        # An upload that is due takes along all that the timer waits for, which would be another.
        due = bool(coalescing and self._timer and not interval)
        if self._spool and not interval:  # Its facts may come from steps that are still waiting.
            self.flush()
        standing = result

        def decide() -> list[Record[Any]]:
            nonlocal standing
            self._require_current_in_main()
            # An earlier try that was reported as failed may have landed after all.
            for landed in self._unmirrored() if result.step in self._unsure else ():
                if landed.step == result.step:
                    standing = landed
                    return []
            batch = Batch(self.gate, writes)
            payload = replace(
                result.payload,
                relied=tuple(pin for pin in result.payload.relied if pin[1] > 0),
                wrote=tuple((c.key, c.generation) for c in batch.outcomes),
            )
            standing = Record(payload, self.name, result.step, result.kind, result.salt)
            return [*(self.make(change, result.step) for change in batch.changes), standing]

        try:
            with coalescing() if coalescing and (interval or due) else nullcontext():
                self.main.append(decide)
        except BaseException:
            self._unsure.add(result.step)
            raise
        with self._lock:
            with self.stream.lock:
                self._keep([standing])
            full = len(self._pending) >= _MOST_PENDING
            if due or full or self.log.journal or result.payload.effect:
                self.flush()
            elif interval:
                self._flush_after(interval)
        return standing.payload

    def commit(self, decide: Callable[[], Sequence[Record[Any]]]) -> None:
        """Durable when it returns, as is all that was recorded before."""
        self.hold()

        def checked() -> list[Record[Any]]:
            if self.fold.epoch != self.epoch:
                raise self._fenced()
            waiting = [r for r in self._pending if not self.fold.has_taken(r)]
            return waiting + [r for r in decide() if not self.fold.committed(r)]

        with self._lock:
            self.stream.append(checked)
            self._pending = []
            if self._timer:
                self._timer.cancel()
                self._timer = None
            if self._spool:
                self._spool = None
                self._remove_spool(self.epoch)

    def flush(self) -> None:
        if self._pending and self.epoch:
            self.commit(list)

    def flush_quietly(self) -> None:
        """For a timer or a signal. What fails here is tried again by the next write."""
        try:
            self.flush()
        except StatewardError as error:
            telemetry.logger("runs").warning("Recent steps are only on this machine: %s", error)
            self._timer = None

    def attach(self, data: bytes, step: str = "", ref: str = "") -> str:
        self.hold()
        ref = ref or os.urandom(12).hex()
        if self.log.journal:
            self.commit(lambda: [self.make(kinds.Attachment(ref, data=data), step)])
            return ref
        while not self._attach(ref, data, step):
            pass
        return ref

    def _attach(self, ref: str, data: bytes, step: str) -> bool:
        """A snapshot that comes between the blob and its record may condemn it as an orphan."""
        compacted = self.stream.head().compacted
        blob = self.log.codec.put_blob(self.stream.name, data)
        record = self.make(kinds.Attachment(ref, blob), step)
        self.commit(lambda: [record] if self.fold.cursor().compacted == compacted else [])
        return self.fold.committed(record)

    def fetch(self, ref: str) -> bytes:
        if not (record := self.fold.attachments.get(ref)):
            raise StateNotFoundError(f"The run {self.name!r} no longer has the attachment {ref!r}.")
        blob = record.payload.blob
        if (data := self.log.codec.get_blob(blob) if blob else record.payload.data) is None:
            raise StateIntegrityError(f"The blob of the attachment {ref!r} is missing.")
        return data

    # What is not in the run's stream yet.

    def _keep(self, records: Sequence[Record[Any]]) -> None:
        for record in records:
            self.fold.anticipate(record)
        self._pending += records

    def _unmirrored(self) -> list[Record[Any]]:
        return [r for r in self.main.fold.outbox(self.name) if not self.fold.committed(r)]

    def _spool_for(self, epoch: int) -> Journal:
        name = f"{self.log.codec.store_id}-{self.stream.name.rpartition('-')[2][-20:]}-{epoch}"
        path = os.path.join(cache_folder("spool"), name)
        return Journal(path, self.log.codec.masters, self.log.clock)

    def _spooled(self) -> list[Record[Any]]:
        """Only the last attempt's. Work from before it was done again, perhaps differently."""
        if self.log.journal or not self.fold.epoch:
            return []
        try:
            entries = self._spool_for(self.fold.epoch).entries(self.stream.name)
        except (StatewardError, OSError) as error:
            telemetry.logger("runs").warning("Steps kept on this machine will run again: %s", error)
            return []
        return [record for entry in entries for record in entry.records]

    def _remove_spool(self, epoch: int) -> None:
        if epoch and not self.log.journal:
            with suppress(OSError):
                os.remove(self._spool_for(epoch).path)

    def _require_current_in_main(self) -> RunState:
        row = self.main.fold.run(self.name)
        if not row or row.state.epoch != self.epoch:
            raise self._fenced()
        return row.state

    def _fenced(self) -> RunFencedError:
        return RunFencedError(
            f"A newer attempt has taken over the run {self.name!r}, so this one stops. "
            "The newer one carries on from what was saved."
        )


def require_runnable(name: str, state: RunState) -> None:
    if state.thinned or state.status == "abandoned":
        why = "was abandoned" if state.status == "abandoned" else "has ended, and gc has thinned it"
        raise StateRefusedError(f"The run {name!r} {why}. It is never run again: use a new id.")
