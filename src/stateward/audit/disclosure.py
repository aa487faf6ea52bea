"""Which of a run's stored values may be shown. The audit is not a way round the gate.

A value can pass from one step to the next unseen. So once a run has had a fact that the gate would
not release to this caller today, all that it recorded from then on is withheld. Erasure draws the
same line.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from stateward.errors import StateConsistencyError, StateRefusedError
from stateward.log.records import Pin, Record
from stateward.memory.gate import Answers, Gate
from stateward.memory.lineage import SOUND
from stateward.memory.reads import hand_over
from stateward.memory.survey import Survey
from stateward.memory.types import AgentContext, Finding
from stateward.runs.fold import RunFold

_OUTERMOST = re.compile(r".*?#\d+(?=/|$)", re.DOTALL)


class Disclosure:
    """`reads` are those between steps, each with the places from it to the end of its attempt."""

    def __init__(
        self, gate: Gate, context: AgentContext, fold: RunFold, reads: Iterable[tuple[Pin, range]]
    ) -> None:
        self._gate = gate
        self._context = context
        self._fold = fold
        self._survey = Survey(gate, context)
        self._answers: Answers = {}
        self._findings: dict[Pin, Finding] = {}
        self._edits: dict[str, set[str]] = {}
        for record in fold.results.values():
            for source, version in record.payload.edits:
                self._edits.setdefault(source, set()).add(version)
        since: dict[Pin, int] = {}
        for pin, place in sorted(self._holdings(reads), key=lambda held: held[1]):
            since.setdefault(pin, place)
        # What only a checkpoint knows of could have been read at any time before.
        for checkpoint in fold.checkpoints.values():
            since.update((pin, 0) for pin in checkpoint.payload.relied if pin not in since)
        self._unjudged = sorted(since.items(), key=lambda held: held[1], reverse=True)
        self._cut: tuple[int, str] | None = None

    def _holdings(self, reads: Iterable[tuple[Pin, range]]) -> Iterator[tuple[Pin, int]]:
        fold = self._fold
        work: list[Record[Any]] = [*fold.results.values(), *fold.proposals.values()]
        # A step's inner steps are recorded before it is, and may have had what it had.
        begins: dict[str, int] = {}
        for record in (*work, *fold.approvals.values()):
            outermost, place = _outermost(record.step), fold.order[record.salt]
            begins[outermost] = min(place, begins.get(outermost, place))
        for record in work:
            for pin in (*record.payload.relied, *getattr(record.payload, "wrote", ())):
                yield pin, begins[_outermost(record.step)]
        # Once all that followed a read has been done again, nothing is left of it.
        places = sorted(fold.order[record.salt] for record in (*work, *fold.approvals.values()))
        for pin, rest in reads:
            if (at := bisect_left(places, rest.start)) < len(places) and places[at] in rest:
                yield pin, places[at]
        for trace in fold.traces:
            for pin in trace.payload.touched:
                yield pin, 0

    def finding(self, pin: Pin) -> Finding:
        """The gate's verdict today. As in a replay, the run's own edits do not count against it."""
        if pin not in self._findings:
            self._findings[pin] = self._find(pin)
        return self._findings[pin]

    def _find(self, pin: Pin) -> Finding:
        gate = self._gate
        with gate.main.lock:
            version = gate.index.version(*pin)
            if not version and gate.main.backfill():
                version = gate.index.version(*pin)
        if not version:
            reason = f"{pin[0]!r} is withheld: it is no longer in the store."
            return Finding(key=pin[0], generation=pin[1], status="invalid", reason=reason)
        finding = self._survey.find(version, current=False)
        if finding.status == "invalid" and self._edits:
            with suppress(StateRefusedError, StateConsistencyError):
                gate.recheck(pin, self._edits, self._answers)
                finding.status, finding.reason = "released", ""
        return finding

    def withheld(self, record: Record[Any]) -> str:
        """Why the record's value may not be shown. If it may, the release is now on record."""
        place = self._fold.order[record.salt]
        admitted = []
        while not self._cut and self._unjudged and self._unjudged[-1][1] <= place:
            pin, since = self._unjudged.pop()
            if (finding := self.finding(pin)).status == "released":
                admitted.append(pin)
            else:
                self._cut = since, f"It may hold a fact that the gate keeps back. {finding.reason}"
        try:
            self._hand_over(admitted)
        except BaseException:
            self._cut = 0, "The release of a critical fact could not be recorded."
            raise
        return self._cut[1] if self._cut and place >= self._cut[0] else ""

    def _hand_over(self, pins: list[Pin]) -> None:
        gate = self._gate
        with gate.main.lock:
            versions = [version for pin in pins if (version := gate.index.version(*pin))]
        if admitted := [(v, gate.rule_for(v.key, v), SOUND) for v in versions]:
            hand_over(gate, admitted, self._context, gate.deadline())


def _outermost(step: str) -> str:
    return match[0] if (match := _OUTERMOST.match(step)) else step
