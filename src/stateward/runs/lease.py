"""The lease: which attempt may write to a run.

Taking it raises the run's epoch in `main`, then on the run's stream. Every later write has that
epoch as its precondition, so an older attempt is fenced at its next write, and nobody waits.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from stateward._util import forks
from stateward.errors import (
    InvalidInputError,
    RunFencedError,
    StateRefusedError,
    StateUnavailableError,
    StatewardError,
)
from stateward.log import records as kinds
from stateward.log.records import Holder, Record, RunState, RunStatus
from stateward.memory.index import RunRow
from stateward.runs import holders
from stateward.runs.branches import OWN_THREADS
from stateward.runs.ids import TRANSACTIONS

if TYPE_CHECKING:
    from stateward.runs.attempt import Attempt

AUTOMATIC = "STATEWARD_RESUMED"
"""Names the run that `resume` has started this process for. It then takes over no live attempt."""

BY_HAND = ("redo", "reopened")
"""The reasons for which a person takes a run, only to pause it."""


class Lease:
    def __init__(self, attempt: Attempt) -> None:
        self.epoch = 0
        """0 until the lease is held."""
        self.postponed: object = None
        """While the takeover waits for the first write: how the run stood when it was read."""
        self.process = os.getpid()
        """The run is alive for as long as this process is. 0 if no one process stands for it."""
        self._is_kept = False
        self._worker: kinds.Actor | None = None
        self._closed = threading.Event()
        self._attempt = attempt
        self._main, self._stream, self._fold = attempt.main, attempt.stream, attempt.fold
        self._lock = threading.RLock()
        forks.confine(self, attempt, attempt.stream)  # A forked child does not hold it.

    def take(self, *, upkeep: bool = False, reason: str = "", then: Sequence[Any] = ()) -> None:
        """`upkeep` is for work on the run's record, which an ended run allows too.

        `then` has payloads to store in the same commit.
        """
        attempt, fold = self._attempt, self._fold

        def begin() -> list[Record[Any]]:
            if fold.epoch >= epoch:
                raise self.fenced()
            left = [r for r in (*outbox, *attempt.writer.left_behind()) if not fold.has_taken(r)]
            origin = [attempt.make(attempt.origin)] if attempt.origin else []
            begun = kinds.Attempt(epoch, upkeep or reason in BY_HAND)
            return [*left, *origin, *map(attempt.make, (begun, *then))]

        with self._lock:
            if self.postponed:
                self._stream.refresh()
            attempt.writer.before_takeover()
            claimed = self._main.append(lambda: [attempt.make(self._claim(upkeep, reason))])
            assert claimed
            self.postponed = None
            epoch = claimed.records[0].payload.epoch
            with self._main.lock:
                outbox = self._main.fold.outbox(attempt.name)
            before = fold.epoch
            self._stream.append(begin)
            self.epoch = epoch
            if not upkeep and (holder := self._holder()) and holder.beats:
                threading.Thread(target=self._beat, name=OWN_THREADS, daemon=True).start()
            attempt.writer.clear_up_after(before)
            if outbox:
                self.mark(lambda state: state)

    def _claim(self, upkeep: bool, reason: str) -> RunState:
        attempt = self._attempt
        row = self._main.fold.run(attempt.name)
        if row and not upkeep:
            require_runnable(attempt.name, row.state)
            self._spare_the_living(row)
        elif not upkeep:
            self._require_wanted()
        if self.postponed and self.postponed != self._standing():
            raise RunFencedError(
                f"Another attempt has written to the run {attempt.name!r} since this one read "
                "it, so this one stops. Run it again once the other has ended."
            )
        now = attempt.log.clock.now()
        state = row.state if row else RunState(self._stream.name, 0, "running", now)
        self._worker = row.actor if row and upkeep else None
        state = replace(
            state,
            worker=self._worker,
            epoch=max(state.epoch, self._fold.epoch) + 1,
            series=state.series or attempt.series,
            command=attempt.command or state.command,
            mirrored=False,
        )
        if upkeep:
            has_ended = state.status in ("finished", "abandoned")
            return replace(state, ended=row.updated) if row and has_ended else state
        state = replace(state, status="running", reason=reason, message="", remedy="", ended=0)
        return replace(state, holder=self._holder(), quiet=False)

    def _holder(self) -> Holder | None:
        is_cheap = self._attempt.log.backend.guarantees.cheap and self._attempt.writer.trusted
        beats = is_cheap and self._is_kept and self.process == os.getpid()
        return holders.holder_of(self.process, beats=beats) if self.process else None

    def _spare_the_living(self, row: RunRow) -> None:
        """Someone may have started the run since `resume` looked, or it is another run."""
        state, log, meant = row.state, self._attempt.log, os.environ.get(AUTOMATIC)
        if not (meant and state.status == "running" and state.holder):
            return
        silent = log.clock.now() - max(self._fold.heard, row.updated)
        life = holders.life(state.holder, row.actor, log.actor, silent, None)
        may_live = life == "alive" or (life == "unknown" and meant != row.name)
        if may_live and state.holder != self._holder():
            raise RunFencedError(f"The run {row.name!r} is at work already, so it is left alone.")

    def _require_wanted(self) -> None:
        """A command that makes up its run's id would do all the work again, under a new one."""
        attempt, meant = self._attempt, os.environ.get(AUTOMATIC, "")
        if (row := meant and self._main.fold.run(meant)) and row.updated < _restarted(attempt, row):
            raise InvalidInputError(
                f"This command was started to continue the run {meant!r}, and would begin the new "
                f"run {attempt.name!r} instead. Have it open the run that STATEWARD_RUN names."
            )

    def keep(self, process: int) -> None:
        """For an attempt that runs code, until `let_go`. Call it before the lease is taken."""
        self.process, self._is_kept = process, True

    def let_go(self) -> None:
        self._closed.set()

    def _beat(self) -> None:
        """Tells other machines that the holder lives, when nothing else has."""

        def decide() -> list[Record[Any]]:
            self.require_in_stream()
            return [] if self._closed.is_set() else [self._attempt.make(kinds.Heartbeat())]

        clock = self._attempt.log.clock
        while not self._closed.wait(holders.BEAT_SECONDS):
            if clock.now() - self._fold.heard >= holders.BEAT_SECONDS:
                try:
                    self._stream.append(decide)
                except StateUnavailableError:
                    continue
                except StatewardError:
                    return

    def postpone(self) -> bool:
        """A store that cannot arbitrate fences nobody, so there the takeover waits for a write.

        Not so when it has steps to bring in from this machine's disk, or the write is bound to
        be refused: that should show before a step has run.
        """
        attempt = self._attempt
        if attempt.found and not attempt.writer.fences:
            attempt.log.prepare(writing=True)
            if attempt.log.backend.guarantees.writable and not attempt.writer.left_behind():
                self.postponed = self._standing()
        return bool(self.postponed)

    def _standing(self) -> object:
        attempt = self._attempt
        with self._main.lock:
            return attempt.row(), len(self._main.fold.outbox(attempt.name)), self._stream.head()

    def join(self) -> bool:
        """Carries on an attempt that another process of this same job began, if there is one."""
        attempt, found, last = self._attempt, self._attempt.found, self._fold.attempt
        if not (found and last and found.state.status == "running"):
            return False
        if self._fold.retry and os.environ.get(AUTOMATIC) == attempt.name:
            return False  # Only a new attempt answers the request for one.
        theirs, ours, trusted = last.header.actor, attempt.log.actor, attempt.writer.trusted
        same_job = (theirs.run, theirs.attempt) == (ours.run, ours.attempt) or not trusted
        if same_job and found.state.epoch == self._fold.epoch:
            # Blobs and idempotency keys need the store's id, and may come before any commit.
            attempt.log.prepare(writing=trusted)
            if (row := attempt.row()) and trusted:
                self._spare_the_living(row)
            self.epoch = self._fold.epoch
            if trusted and (holder := self._holder()) != found.state.holder:
                self.mark(lambda state: replace(state, holder=holder))
        return bool(self.epoch)

    def hold(self) -> None:
        """Takes the lease if that was put off, as it is for a run that may only be replayed."""
        if not self.epoch:
            with self._lock:
                if not self.epoch:
                    self.take()

    def close(
        self, status: RunStatus, reason: str = "", message: str = "", remedy: str = ""
    ) -> None:
        self.let_go()
        self.hold()
        self._attempt.writer.flush()
        results = self._fold.results.values() if status == "finished" else ()
        with self._stream.lock:
            skipped = any(record.payload.undone == "skipped" for record in results)
        said: dict[str, Any] = {"reason": reason, "message": message, "remedy": remedy}
        self.mark(lambda state: replace(state, status=status, ended=0, skipped=skipped, **said))
        self._attempt.cache_if_open(status)

    def mark(self, change: Callable[[RunState], RunState]) -> None:
        """Tells `main` how the run stands."""
        attempt = self._attempt

        def decide() -> list[Record[Any]]:
            state = replace(change(self.require_in_main()), worker=self._worker)
            head = self._stream.head()
            with self._stream.lock:
                mirrored, steps = not attempt.unmirrored(), len(self._fold.results)
                quiet = state.status in ("paused", "failed") and self._fold.is_quiet()
            # A transaction is stuck, or asked about, with nothing of the kind open.
            state = replace(state, quiet=quiet and not attempt.name.startswith(TRANSACTIONS))
            steps = max(steps, state.steps) if state.thinned else steps
            state = replace(state, head=(head.position, head.hash), steps=steps, mirrored=mirrored)
            return [attempt.make(state)]

        self._main.append(decide)

    def require_in_stream(self) -> None:
        if self._fold.epoch != self.epoch:
            raise self.fenced()

    def require_in_main(self) -> RunState:
        row = self._main.fold.run(self._attempt.name)
        if not row or row.state.epoch != self.epoch:
            raise self.fenced(row.state if row else None)
        return row.state

    def fenced(self, state: RunState | None = None) -> RunFencedError:
        name = self._attempt.name
        if state and state.status == "abandoned":
            return RunFencedError(f"The run {name!r} was abandoned, so it stops. {state.message}")
        return RunFencedError(
            f"A newer attempt has taken over the run {name!r}, so this one stops. "
            "The newer one carries on from what was saved."
        )

    def why_fenced(self) -> RunFencedError:
        """Only `main` knows whether the run was taken over in order to abandon it."""
        with suppress(StatewardError):
            self._main.refresh()
        row = self._attempt.row()
        return self.fenced(row.state if row else None)


def _restarted(attempt: Attempt, row: RunRow) -> float:
    restarts = attempt.other(row.name).fold.restarts
    return restarts[-1].header.time if restarts else 0


def require_runnable(name: str, state: RunState) -> None:
    if state.thinned or state.status == "abandoned":
        why = "was abandoned" if state.status == "abandoned" else "has ended, and gc has thinned it"
        raise StateRefusedError(f"The run {name!r} {why}. It is never run again: use a new id.")
