"""A run's attempts, and the work that each was spared by resuming."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import astuple, replace

from stateward.audit.elapsed import Elapsed
from stateward.audit.entries import Usage, moment, parsed
from stateward.audit.model import AttemptSummary, Saved
from stateward.log import records as kinds
from stateward.log.records import Record
from stateward.runs.fold import ANSWERED_NOT_DONE, NOT_DONE
from stateward.runs.lease import BY_HAND


class Attempts:
    """Is given the run's records in order.

    An attempt has saved the results that stood when it first did new work, or finished. One that
    only looked and paused again has saved nothing, nor has one that only performed what an earlier
    one proposed: no code of the run ran in it.
    """

    def __init__(self) -> None:
        self._attempts: dict[int, AttemptSummary] = {}
        self._current: AttemptSummary | None = None
        self._at_work: set[int] = set()
        self._applying: set[int] = set()
        self._proposed: set[str] = set()
        self._results: dict[str, Saved] = {}
        self._elapsed = Elapsed()
        self._seconds: dict[tuple[str, float], float] = {}
        """By step and start, since a redo or an erasure may record a result again."""
        self._standing = Saved()
        self._upkeep: dict[int, float] = {}
        """When each began that was not to run the code. A script may still have joined it."""
        self._gap = self._lost = 0
        """Before this attempt, a step was forgotten that has no result on record. It is lost only
        if a compaction has come since."""

    def add(self, record: Record[Any]) -> None:
        payload, current = record.payload, self._current
        if isinstance(payload, kinds.Attempt):
            self._current = self._attempts[payload.epoch] = _begun(payload.epoch, record)
            self._current.saved = replace(self._standing)
            if payload.upkeep and current:  # An archive's copy of a run begins with one.
                self._upkeep[payload.epoch] = record.header.time
        elif isinstance(payload, kinds.Snapshot):
            self._lost = self._gap
        elif isinstance(payload, kinds.Forget):
            is_gap = any(step not in self._results for step in payload.steps)
            if current and is_gap and payload.reason not in (NOT_DONE, ANSWERED_NOT_DONE):
                self._gap = current.number
            for step in payload.steps:
                self._drop(step)
            if current and current.number not in self._at_work:
                current.saved = replace(self._standing)
        elif isinstance(payload, kinds.Approval):
            if current and not payload.answer:
                self._note_work(current, record.step.rpartition("/")[0])
        elif isinstance(payload, kinds.Result | kinds.Intent | kinds.Checkpoint | kinds.Proposal):
            again = record.step in self._results or bool(getattr(payload, "erased", ""))
            by_hand = getattr(payload, "settled_by", "") not in ("", "probe")
            if isinstance(payload, kinds.Result):
                self._keep(record.step, payload)
            elif isinstance(payload, kinds.Proposal):
                self._proposed.add(record.step)
            if current and current.number in self._upkeep:  # The first record may be gone.
                again |= getattr(payload, "started", 0) < self._upkeep[current.number]
            if current and isinstance(payload, kinds.Result) and payload.undone:
                self._applying.add(current.number)
            if current and not again and not by_hand:
                self._note_work(current, "" if type(payload) is kinds.Proposal else record.step)
                current.steps += isinstance(payload, kinds.Result)
                current.ended_at = max(current.ended_at, moment(record.header.time))

    def _note_work(self, attempt: AttemptSummary, step: str) -> None:
        (self._applying if step in self._proposed else self._at_work).add(attempt.number)

    def _keep(self, step: str, result: kinds.Result) -> None:
        self._drop(step)
        usage = parsed(result.usage, Usage) or Usage()
        own = self._elapsed.add(result.started, result.seconds)
        own = self._seconds.setdefault((step, result.started), own)
        self._results[step] = Saved(1, own, usage.input_tokens, usage.output_tokens)
        self._standing = total([self._standing, self._results[step]])

    def _drop(self, step: str) -> None:
        if gone := self._results.pop(step, None):
            self._standing = total([self._standing, Saved(*(-part for part in astuple(gone)))])

    def summaries(self, states: Iterable[Record[kinds.RunState]]) -> list[AttemptSummary]:
        """`states` are the run's records in `main`, which say how each attempt ended."""
        attempts = {number: replace(attempt) for number, attempt in self._attempts.items()}
        claimed: set[int] = set()
        upkeep, erased_at, erasures = set(self._upkeep), 0, 0
        for record in states:
            state = record.payload
            attempt = attempts.setdefault(state.epoch, _begun(state.epoch, record))
            is_first = state.epoch not in claimed
            claimed.add(state.epoch)
            if state.worker or state.reason in BY_HAND or (is_first and state.status != "running"):
                upkeep.add(state.epoch)
            elif state.epoch in self._upkeep:
                upkeep.discard(state.epoch)
            if state.erasures > erasures:
                erased_at, erasures = state.epoch, state.erasures
                # The erasure has taken the record of that attempt's end, and repeats its status.
                if (last := attempts.get(state.epoch - 1)) and last.outcome == "running":
                    last.outcome = "superseded" if state.status == "running" else state.status
                    last.reason = state.reason
            if state.status not in ("running", attempt.outcome):
                attempt.outcome, attempt.reason = state.status, state.reason
                attempt.ended_at = moment(record.header.time)
        for number, attempt in attempts.items():
            attempt.partial = number < self._lost
            if (number in upkeep and not attempt.steps) or attempt.outcome == "abandoned":
                attempt.outcome, attempt.reason, attempt.partial = "upkeep", "", False
            elif attempt.outcome == "running" and number < max(attempts):
                attempt.outcome = "unknown" if number < erased_at else "superseded"
            has_replayed = attempt.outcome == "finished" and number not in self._applying
            if attempt.outcome == "upkeep" or not (number in self._at_work or has_replayed):
                attempt.saved = Saved()
        return [attempts[number] for number in sorted(attempts)]


def total(parts: Iterable[Saved]) -> Saved:
    saved = Saved(*map(sum, zip(*map(astuple, parts), strict=True)))
    saved.seconds = round(saved.seconds, 3)
    return saved


def _begun(number: int, record: Record[Any]) -> AttemptSummary:
    actor, time = record.header.actor, moment(record.header.time)
    return AttemptSummary(
        number=number,
        started_at=time,
        ended_at=time,
        actor=str(actor),
        repository=actor.repository,
        workflow_run_id=actor.run,
    )
