"""A transaction, kept as the orchestrator's run `sync:ID`.

The plan is the run's one step. The saga's progress and an inbox of replies are on the run's stream,
which any job can add to. A job decides from the newest progress, and commits only if no other job
came between.

Most replies leave the transaction waiting, and touch nothing else. A job that changes its status
takes the run over first, so that `main` is told, or the schedule notices that it was not.
"""

import math
import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from stateward._observe import telemetry
from stateward._util.clock import to_milliseconds
from stateward._util.redact import storable
from stateward.engine import Engine
from stateward.errors import (
    RunFencedError,
    RunPausedError,
    StateConflictError,
    StateNotFoundError,
    StatewardError,
)
from stateward.log.compaction import compact
from stateward.log.fold import Keep
from stateward.log.records import Approval, Event, Forget, Record
from stateward.runs import approvals
from stateward.runs.approvals import approval_id
from stateward.runs.attempt import Attempt
from stateward.runs.fold import RunFold
from stateward.runs.ids import first_id
from stateward.runs.internal import InternalRun
from stateward.runs.manager import Opening
from stateward.runs.results import secrets_of
from stateward.runs.retention import ENDED
from stateward.sync.courier import Letter
from stateward.sync.legs import LegStatus
from stateward.sync.messages import Label, Outcome
from stateward.sync.plan import Plan, check_name
from stateward.sync.progress import PLAN, Stored, beginning
from stateward.sync.saga import Saga, Send, Status, Verdict
from stateward.values import dumps, loads
from stateward.values.packing import refuse_secrets

PREFIX, SERIES = "sync:", "sync:plans"

_RECENT = 30 * 86400
_MOST_TAIL = 32
"""Commits since the run's last snapshot, each of which every wake has to read."""

Decide = Callable[["Ledger", Saga], list[Send]]


class TargetStatus(Struct, frozen=True, gc=False):
    name: str
    repository: str
    needs: list[str]
    status: LegStatus
    detail: str
    sha: str
    result: dict[str, Any]
    waiting_since: float | None


class Targets(Sequence[TargetStatus]):
    """A list that is made when it is first read, which the job for a reply never does."""

    def __init__(self, saga: Saga) -> None:
        self.saga = saga

    @cached_property
    def _list(self) -> list[TargetStatus]:
        return [
            TargetStatus(
                name,
                self.saga.plan.targets[name].repository.lower(),
                self.saga.plan.targets[name].needs,
                leg.status,
                leg.detail,
                leg.sha,
                leg.result,
                leg.since if leg.status in ("asked", "undoing") else None,
            )
            for name, leg in self.saga.legs.items()
        ]

    def __getitem__(self, at: Any) -> Any:
        return self._list[at]

    def __len__(self) -> int:
        return len(self.saga.legs)

    def __eq__(self, other: object) -> bool:
        return self._list == other

    def __repr__(self) -> str:
        return repr(self._list)


class Transaction(Struct, frozen=True):
    """How a transaction stands."""

    id: str
    status: Status
    reason: str
    remedy: str
    started: float
    updated: float
    targets: Sequence[TargetStatus]
    messages: dict[str, str] = {}
    """By target, the messages that the workflow is to pass on itself, by `workflow_call`."""


def listed(transaction: Transaction) -> Transaction:
    """As plain data, which a caller can store."""
    return replace(transaction, targets=list(transaction.targets))


class _Fold(RunFold):
    most_segments = 256  # Enough to apply and undo the largest plan.

    def judge(self) -> Callable[[Record[Any]], Keep]:
        """Outdated progress would be most of the history, and the audit has events of its own."""
        judge = super().judge()

        def keep(record: Record[Any]) -> Keep:
            is_progress = isinstance(record.payload, Event) and record.payload.name == "progress"
            return "drop" if (fate := judge(record)) == "history" and is_progress else fate

        return keep


class Ledger:
    """The run as it stood when it was read."""

    def __init__(self, engine: Engine, attempt: Attempt) -> None:
        self.id = attempt.name.removeprefix(PREFIX)
        self._engine = engine
        self.attempt = attempt
        if not (planned := attempt.fold.results.get(PLAN)):
            raise _not_found(self.id)
        self._started = planned.payload.started
        self._stored = Stored(attempt)

    @classmethod
    def read(cls, engine: Engine, id: str) -> "Ledger":
        id = check_name(id.removeprefix(PREFIX), "A transaction's id")
        try:
            return cls(engine, engine.runs.read(PREFIX + id))
        except StateNotFoundError:
            raise _not_found(id) from None

    @classmethod
    def find(cls, engine: Engine, id: str, plan: Plan) -> "Ledger | None":
        """The transaction that this same plan began earlier, if there is one."""
        try:
            ledger = cls.read(engine, id)
        except StateNotFoundError:
            return None
        if ledger._stored.plan != plan:
            raise StateConflictError(f"The transaction {id} has another plan. Use a new id.")
        return ledger

    @classmethod
    def create(cls, engine: Engine, id: str, plan: Plan, orchestrator: str) -> "Ledger":
        refuse_secrets(
            dumps(plan),
            "The plan",
            "Its targets would get it: leave it out.",
            secrets_of(engine.log),
        )
        with _run(engine, id, finish=False) as run:
            run.attempt.lease.mark(lambda state: replace(state, series=SERIES))
            run.step(
                "plan", lambda: beginning(plan, os.urandom(4).hex(), orchestrator), critical=True
            )
        ledger = cls.find(engine, id, plan)
        assert ledger
        return ledger

    @classmethod
    def each(cls, engine: Engine, since: float = math.inf) -> Iterator["Ledger"]:
        """Every unfinished transaction, and those that finished `since`."""
        for row in engine.runs.rows(series=SERIES):
            wanted = row.state.status not in ENDED or row.updated >= since
            if wanted and row.name.startswith(PREFIX) and row.state.status != "abandoned":
                attempt = Attempt(engine.gate, row.name)
                if PLAN in attempt.fold.results:  # Its start may have been killed before that.
                    yield cls(engine, attempt)

    @classmethod
    def recent(cls, engine: Engine) -> Iterator["Ledger"]:
        return cls.each(engine, engine.log.clock.now() - _RECENT)

    def saga(self) -> Saga:
        return self._stored.read()

    def transaction(self, saga: Saga | None = None) -> Transaction:
        saga = saga or self.saga()
        verdict, pause = saga.verdict(), self._pause(saga)
        row = self.attempt.found
        updated = max(row.updated if row else self._started, self._stored.updated())
        remedy = pause.remedy if pause else ""
        if row and row.state.status == "abandoned":
            verdict = Verdict("paused", "", "It was abandoned. What its targets have done stays.")
            remedy = ""
        return Transaction(
            self.id, verdict.status, verdict.text, remedy, self._started, updated, Targets(saga)
        )

    # The inbox.

    def deliver(self, letter: Letter, late: bool) -> None:
        """The first answer to a question stands."""
        assert isinstance(letter.body, Outcome)
        attempt, now = self.attempt, self._engine.log.clock.now()
        outcome = replace(letter.body, detail=storable(letter.body.detail))
        slot = _slot(letter.label, doubt=outcome.verdict == "in_doubt")

        def decide() -> list[Record[Any]]:
            if slot in attempt.fold.progress:
                return [attempt.make(letter.transfer("received", now, "duplicate"))]
            return [
                attempt.make(letter.transfer("received", now, "late" if late else "")),
                attempt.make(Event("progress", dumps(msgspec.to_builtins(outcome))), slot),
            ]

        attempt.stream.append(decide)

    def answer(self, label: Label) -> Outcome | None:
        inbox = self.attempt.fold.progress
        record = inbox.get(_slot(label, doubt=False)) or inbox.get(_slot(label, doubt=True))
        return msgspec.convert(loads(record.payload.data), Outcome) if record else None

    # Compensations that an agent has proposed.

    def ask_approval(self, name: str, reason: str) -> str:
        """Returns the command that approves it."""
        attempt, expires = self.attempt, self._engine.log.clock.now() + approvals.LIFETIME
        step = first_id(name)
        action = dumps({"compensate": self.id, "reason": storable(reason)})
        request = attempt.make(Approval(action, to_milliseconds(expires)), step)
        attempt.stream.append(lambda: [] if step in attempt.fold.approvals else [request])
        return self._approve_command(attempt.fold.approvals[step])

    def approvals(self, answer: str) -> list[Record[Approval]]:
        now = self._engine.log.clock.now()
        records = self.attempt.fold.approvals.values()
        return [r for r in records if r.payload.answer == answer and now < r.payload.expires_at]

    def _approve_command(self, record: Record[Approval]) -> str:
        return self._engine.runs.advice(self.attempt).command(
            "approve", "--id", approval_id(record)
        )

    # Writing.

    def update(self, decide: Decide) -> tuple[Transaction, list[Send]]:
        """Stores what `decide` does to the saga. If that is nothing, the run is not touched.

        It raises `RunFencedError` if another job took over before anything was stored.
        """
        if stored := self._commit(decide, held=False):
            return self.transaction(stored[0]), stored[1]
        result = None
        try:
            with suppress(RunPausedError), _run(self._engine, self.id) as run:
                run.attempt.lease.hold()
                held = Ledger(self._engine, run.attempt)
                stored = held._commit(decide, held=True)
                assert stored
                result = held.transaction(stored[0]), stored[1]
                if pause := held._pause(stored[0]):
                    raise pause
                run.attempt.shortfall = held._shortfall(stored[0])
        except RunFencedError:
            if not result:
                raise
        assert result
        return result

    def _commit(self, decide: Decide, *, held: bool) -> tuple[Saga, list[Send]] | None:
        """Without the lease, it returns None if the run's status would have to change."""
        attempt, row = self.attempt, self.attempt.found
        stored = None

        def records() -> list[Record[Any]]:
            nonlocal stored
            if held:
                attempt.lease.require_in_stream()
            sends = decide(self, saga := self.saga())
            news = self._news(saga)
            changes = self._stored.changes(saga)
            # A newer epoch means that the row is no longer as it was read.
            waiting = row and (row.state.reason, row.state.epoch) == ("waiting", attempt.fold.epoch)
            if not held and (news or (changes and not waiting) or not self._is_told(saga)):
                stored = None
                return []
            stored = saga, sends
            news = [*self._sightings(saga), *news]
            return news + [attempt.make(Event("progress", dumps(v)), slot) for slot, v in changes]

        attempt.stream.append(records)
        return stored

    def snapshot_if_overdue(self) -> None:
        """Every wake reads the run afresh. After this it reads the state, and not the history."""
        attempt, log = self.attempt, self._engine.log

        def forget_answers() -> list[Record[Any]]:
            legs = self.saga().legs
            replies = [slot for slot in attempt.fold.progress if slot.startswith("reply/")]
            heard = tuple(slot for slot in replies if legs[slot.split("/")[1]].settled)
            return [attempt.make(Forget("retention", heard))] if heard else []

        if (head := attempt.stream.head()).position > head.compacted + _MOST_TAIL:
            try:
                attempt.stream.append(forget_answers)
                self._stored.stow()
                compact(log, attempt.stream.name, _Fold, rewrite=False)
            except StatewardError as error:
                telemetry.logger("sync").info("No snapshot was taken: %s", error)

    def _is_told(self, saga: Saga) -> bool:
        pause, row = self._pause(saga), self.attempt.found
        told = row and (row.state.status, row.state.reason)
        if pause:
            return told == ("paused", pause.reason)
        return told in (("finished", ""), ("finished", self._shortfall(saga)[0]))

    def _shortfall(self, saga: Saga) -> tuple[str, str]:
        if (verdict := saga.verdict()).status != "compensated":
            return "", ""
        return verdict.status, f"The transaction {self.id} was undone. {verdict.text}"

    def _sightings(self, saga: Saga) -> Iterator[Record[Any]]:
        for name, status, detail in saga.seen:
            fields = {
                "transaction": self.id,
                "name": name,
                "source": saga.plan.targets[name].repository.lower(),
                "target": self._stored.orchestrator,
                "side": "received",
                "kind": "seen",
                "time": to_milliseconds(self._engine.log.clock.now()),
                "outcome": status,
                "detail": detail,
            }
            yield self.attempt.make(Event("transfer", dumps(fields)))

    def _news(self, saga: Saga) -> list[Record[Any]]:
        """For the audit: the approvals that were used, and a status that it has not been given."""
        attempt, verdict = self.attempt, saga.verdict()
        used = [
            attempt.make(replace(record.payload, used=True), record.step)
            for record in self.approvals("approved")
            if saga.progress.backward and not record.payload.used
        ]
        if saga.progress.told == (news := f"{verdict.status} {verdict.text}"):
            return used
        saga.progress.told = news
        shown = ("name", "repository", "needs", "status", "detail")
        fields = {
            "transaction": self.id,
            "orchestrator": self._stored.orchestrator,
            "status": verdict.status,
            "reason": verdict.text,
            "time": to_milliseconds(self._engine.log.clock.now()),
            "targets": [{key: getattr(t, key) for key in shown} for t in Targets(saga)],
        }
        return [*used, attempt.make(Event("transaction", dumps(fields)))]

    def _pause(self, saga: Saga) -> RunPausedError | None:
        """How the run is to be left. None finishes it."""
        verdict, name = saga.verdict(), f"The transaction {self.id}"
        resume, compensate = (_command(self._engine, v, self.id) for v in ("resume", "compensate"))
        if verdict.reason == "compensation_failed":
            remedy = (
                f"Remove the cause, then try again:\n  {resume}\n"
                f"Or undo a target by hand, and say so:\n  {compensate} --undone NAME"
            )
        else:
            remedy = f"To go on as things now stand:\n  {resume}\nTo undo it all:\n  {compensate}"
        asked = [] if saga.progress.backward else self.approvals("")
        approve = "".join(
            f"An agent proposes to undo it. Approve, or add --reject:\n  {command}\n"
            for command in map(self._approve_command, asked[:1])
        )
        if verdict.status == "paused":
            message = f"{name} is paused. {verdict.text}"
            return RunPausedError(message, reason=verdict.reason, remedy=approve + remedy)
        if verdict.status in ("applying", "compensating"):
            remedy = (
                f"{approve}A reply or upkeep continues it. To ask or look again now:\n  {resume}"
            )
            return RunPausedError(f"{name} is {verdict.status}.", reason="waiting", remedy=remedy)
        if asked:
            return RunPausedError(f"{name} is applied.", reason="approval", remedy=approve.strip())
        return None


def _run(engine: Engine, id: str, *, finish: bool = True) -> InternalRun:
    opening = Opening(
        share="any",
        of_job=False,
        name=PREFIX + id,
        resume_from="latest",
        deadline=math.inf,
        command=lambda _: _command(engine, "resume", id),
        finish=finish,
    )
    return InternalRun(engine.runs, opening)


def _command(engine: Engine, verb: str, id: str) -> str:
    return shlex.join(["stateward", "sync", verb, id]) + engine.options


def _slot(label: Label, *, doubt: bool) -> str:
    """Doubt is no final answer: it holds only until the question is put anew."""
    which = f"doubt {label.serial}" if doubt else f"{label.asks} {label.round}"
    return f"reply/{label.name}/{which}"


def _not_found(id: str) -> StateNotFoundError:
    return StateNotFoundError(f"There is no transaction {id}. `stateward sync status` lists them.")
