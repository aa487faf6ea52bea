"""`stateward apply`: the trusted half of a read-only job.

1. The whole file is checked, and refused if anything in it cannot be proposed.
2. Its facts commit to `main`, all or none.
3. Each run takes its steps and checkpoints, also when the facts were refused.
4. Each run's effects are performed in order, unless the facts were refused: they were decided on
   a state that did not come to be.

Every commit says which entries it took, so any of this can be interrupted and done again. The runs
are taken over before 2, so that no other attempt goes on from the facts without the steps.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

from msgspec import Raw, Struct, field
from msgspec.structs import replace

from stateward._util.redact import storable, summary
from stateward.errors import (
    ApprovalRejectedError,
    InvalidInputError,
    RunPausedError,
    StateAccessDeniedError,
    StateConflictError,
    StateRefusedError,
    StateUnavailableError,
    StatewardError,
)
from stateward.log import records as kinds
from stateward.log.entries import Entries
from stateward.log.journal import Journal, opened
from stateward.log.log import MAIN
from stateward.log.records import Pin, Proposal, Record, RunState
from stateward.memory.types import AgentContext
from stateward.proposals import facts
from stateward.proposals.checks import Item, Rules, check, fresh, marker
from stateward.proposals.journals import digest_of_file, refusal_session
from stateward.proposals.work import Fitting, giving_way, is_work, landings, require_unerased
from stateward.runs import approvals, origins, unapplied
from stateward.runs.attempt import Attempt
from stateward.runs.fold import RunFold
from stateward.runs.ids import first_id
from stateward.runs.kinds import perform
from stateward.runs.lease import require_runnable
from stateward.runs.manager import Runs
from stateward.runs.recorded import digest_of
from stateward.values import dumps, loads

_REFUSALS = (InvalidInputError, StateConflictError, StateRefusedError)
_APPLYING, _REFUSED = "applying", "refused"


class RunReport(Struct):
    id: str
    status: str = ""
    reason: str = ""
    message: str = ""
    remedy: str = ""
    records: int = 0
    superseded: int = 0
    """Records for which the store already had another attempt's."""
    effects: list[dict[str, Any]] = field(default_factory=list)
    """Those that were performed now: step, kind and result. In a dry run, their arguments."""


class Report(Struct):
    facts: list[str] = field(default_factory=list)
    """The keys written or deleted."""
    sources: list[str] = field(default_factory=list)
    runs: list[RunReport] = field(default_factory=list)
    data_records: int = 0
    refused: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    exit_status: int = 0
    head: str = ""


class Application:
    """`only` limits which runs the file may add to. `command` applies the same file again.

    A dry run `without_effects` says only whether the store would take the file's records.
    """

    def __init__(
        self,
        runs: Runs,
        rules: Rules,
        caller: AgentContext,
        *,
        choices: facts.Choices | None = None,
        only: Collection[str] = (),
        dry_run: bool = False,
        without_effects: bool = False,
        command: str = "stateward apply FILE",
    ) -> None:
        runs.gate.log.require_writable("Applying proposals")
        self._runs = runs
        self._gate = runs.gate
        self._log = runs.gate.log
        self._rules = rules
        self._caller = caller
        self._choices = choices or facts.Choices()
        self._only = only
        self._dry_run, self._without_effects = dry_run, without_effects
        self._again = f"Then apply the proposals again:\n  {command}"
        self._effects = 0
        self._attempts: dict[str, Attempt] = {}
        self._audited: dict[str, str] = {}
        """What the audit keeps of a refusal whose own words may quote a fact."""
        self.records_origin = True
        """Whether this job's workflow is the one that continues the runs."""
        self.report = Report()

    def apply(self, data: bytes | Path, where: str) -> Report:
        """A refusal is in the report and the audit. Only an outage or a damaged store raises."""
        self._gate.catch_up()
        self._attempts.clear()
        try:
            items = self._read(data, where)
        except _REFUSALS as error:
            self.refuse(error, f"Nothing in {where} was applied.")
        else:
            self._apply(items)
        if self.report.refused and not self._dry_run:
            self._audit_refusals(digest_of_file(data))
        self.report.head = str(self._gate.main.head())
        return self.report

    def carry_on(self, name: str) -> Report:
        """Performs the effects that waited in the store for a person, without their file."""
        self._attempts[name] = attempt = self._runs.read(name)
        if (found := attempt.found) and found.state.reason in ("approval", "in_doubt", _APPLYING):
            self._run(name, [], {}, {})
        self.report.head = str(self._gate.main.head())
        return self.report

    def _read(self, data: bytes | Path, where: str) -> list[Item]:
        journal = Journal(where, self._log.codec.masters, self._log.clock)
        journal.most_records = self._rules.max_records
        entries, whole = journal.parse(data, where)
        with opened(data) as file:
            file.seek(whole)
            if file.read(1000).strip():
                self.report.warnings.append("Its last line was never finished, and is passed over.")
        items = check(entries)
        named = {item.record.run for item in items} - {""}
        if self._only and (others := sorted(named.difference(self._only))):
            raise StateAccessDeniedError(f"It adds to other runs than were named: {others[:5]}.")
        for name in {item.record.run for item in items if is_work(item)}:
            self._attempts[name] = attempt = Attempt(self._gate, name)
            if pause := unapplied.cut_off(
                attempt.main, attempt.fold, self._runs.advice(attempt), entries
            ):
                raise StateRefusedError(str(pause))
        return items

    def _apply(self, items: Sequence[Item]) -> None:
        by_stream, by_run = defaultdict(list), defaultdict(list)
        for item in items:
            if is_work(item):
                by_run[item.record.run].append(item)
            if not item.entry.stream.startswith("runs/"):
                by_stream[item.entry.stream].append(item)
        main = by_stream.pop(MAIN, [])
        refused = {} if self._facts(main, by_run, items) else self._sessions_left(main)
        moved = facts.renumbering(self._gate, main)
        for name, own in by_stream.items():
            self._data(name, own)
        for name, own in by_run.items():
            try:
                self._run(name, own, moved, refused)
            except _REFUSALS as error:
                self.refuse(error, f"The work of the run {name!r} was not applied.")

    def _sessions_left(self, items: Sequence[Item]) -> dict[str, int]:
        with self._gate.main.lock:
            return marker(fresh(items, self._gate.index.applied)).payload.sessions

    def _superseded(self, items: Sequence[Item]) -> set[str]:
        """The salts of the changes that give way to another attempt's."""
        own, lost = defaultdict(list), set[str]()
        for item in items:
            own[item.record.run].append(item)
        for name, attempt in self._attempts.items():
            if attempt.fold.results or attempt.fold.failures:
                lost |= giving_way(attempt.fold, own[name], self._log.clock.now())
        return lost

    def _facts(
        self, items: Sequence[Item], by_run: Mapping[str, Sequence[Item]], file: Sequence[Item]
    ) -> bool:
        main, rules, choices = self._gate.main, self._rules, self._choices

        def decide() -> list[Record[Any]]:
            for attempt in self._attempts.values():
                if attempt.lease.epoch:
                    attempt.lease.require_in_main()
            return facts.decide(self._gate, items, rules, self._caller, choices, lost)

        try:
            lost = self._superseded(file)
            with main.lock:
                records: Sequence[Record[Any]] = decide()
            if records and not self._dry_run:
                self._gate.declare_policy()
                self._announce(items, by_run)
                commit = main.append(decide)
                records = commit.records if commit else ()
        except _REFUSALS as error:
            main.check()
            self.refuse(
                error,
                "No fact was applied. To go on without a key, apply again with --skip KEY; to "
                "write it whatever its generation, with --overwrite KEY.",
            )
            return False
        for change in (record.payload for record in records):
            if isinstance(change, kinds.Fact | kinds.Withdrawal):
                self.report.facts.append(change.key)
            elif isinstance(change, kinds.Source):
                self.report.sources.append(change.id)
        return True

    def _announce(self, items: Sequence[Item], by_run: Mapping[str, Sequence[Item]]) -> None:
        if not any(isinstance(i.record.payload, kinds.Fact | kinds.Withdrawal) for i in items):
            return
        proposed = facts.renumbering(self._gate, items)
        for name, own in by_run.items():
            attempt = self._attempts[name]
            with suppress(*_REFUSALS):  # They are reported when the run's turn comes.
                new = self._admit(attempt, own, proposed)
                if work := [item for item in new if type(item.record.payload) is not RunState]:
                    plan = unapplied.plan(self._sessions_left(items), marker(work).payload.sessions)
                    is_open = unapplied.cut_off(
                        attempt.main, attempt.fold, self._runs.advice(attempt)
                    )
                    attempt.lease.take(reason=_APPLYING, then=() if is_open else [plan])

    def _admit(self, attempt: Attempt, items: Sequence[Item], moved: dict[Pin, Pin]) -> list[Item]:
        """Those that the run lacks. Raises if it cannot take them."""
        claimed, new = _claimed(items), fresh(items, attempt.fold.applied)
        attempt.series, attempt.command = claimed.series, claimed.command
        if new and attempt.found:
            require_runnable(attempt.name, attempt.found.state)
        erasures = attempt.found.state.erasures if attempt.found else 0
        require_unerased(self._gate, erasures, _records(new), moved)
        if new and self.records_origin and not self._dry_run:
            attempt.origin = origins.here(attempt, with_event=claimed.status != "finished")
        return new

    def _data(self, name: str, items: Sequence[Item]) -> None:
        stream = self._log.stream(name, Entries())

        def decide() -> list[Record[Any]]:
            new = fresh(items, stream.fold.applied)
            return [*_records(new), marker(new)] if new else []

        stream.refresh()
        self.report.data_records += len(fresh(items, stream.fold.applied))
        if not self._dry_run:
            stream.append(decide)

    def _run(
        self, name: str, items: Sequence[Item], moved: dict[Pin, Pin], refused: dict[str, int]
    ) -> None:
        """`refused` has the sessions whose facts were, each with its last entry."""
        attempt, claimed, report = self._attempts[name], _claimed(items), RunReport(name)
        if not self._dry_run and (landed := landings(attempt.fold, _records(items), moved)):
            attempt.stream.append(lambda: landed)

        def fit() -> Fitting:
            fitting = Fitting(attempt.fold, moved, self._log.clock.now())
            for item in fresh(items, attempt.fold.applied):
                fitting.add(item.record)
            report.records, report.superseded = len(fitting.records), fitting.superseded
            return fitting

        new, fitting = self._admit(attempt, items, moved), fit()
        if fitting.diverged and attempt.found:
            claimed = attempt.found.state
        self.report.runs.append(report)
        if self._dry_run and self._without_effects:
            return
        ready, hindrance = list[Record[Proposal]](), self._held_back() if refused else None
        if not hindrance:
            advice = self._runs.advice(attempt)
            hindrance = unapplied.cut_off(
                attempt.main, attempt.fold, advice, (item.entry for item in items)
            )
            if hindrance := hindrance or unapplied.hindrance(attempt.main, fitting.fold, advice):
                self.refuse(StateRefusedError(hindrance.message), "No effect of it was performed.")
            else:
                ready, hindrance = self._ready(fitting.fold)
        if self._dry_run:
            report.effects = [_described(r, arguments=r.payload.arguments) for r in ready]
            return
        was = attempt.found.state.reason if attempt.found else ""
        waits = len(ready) == 0 or self._awaits_answer(attempt.fold, ready[0])
        is_cleared = was == _REFUSED or (claimed.reason != was and _is_settled(attempt))
        is_begun = attempt.lease.epoch or was == _APPLYING
        if new or not waits or is_begun or (is_cleared and not hindrance):
            if not attempt.lease.epoch:
                attempt.lease.take(reason=_APPLYING)
            for record in fitting.attachments:
                if record.payload.lender:
                    attempt.writer.owe(attempt.make(record.payload, record.step))
                else:
                    attempt.writer.attach(record.payload.content(), record.step, record.payload.ref)
            if new:
                attempt.writer.commit(
                    lambda: [*unapplied.noted(fit().records, refused), marker(new)]
                )
            self._close(attempt, claimed, self._perform(attempt, ready, report) or hindrance)
        elif ready:
            self.report.exit_status = self.report.exit_status or RunPausedError.exit_status
        if row := attempt.row():
            report.status, report.reason = row.state.status, row.state.reason
            report.message, report.remedy = row.state.message, row.state.remedy

    def _held_back(self) -> RunPausedError:
        message = f"Its proposals were refused. {self.report.refused[-1]}"
        return RunPausedError(message, reason=_REFUSED, remedy=self._again)

    def _ready(self, fold: RunFold) -> tuple[list[Record[Proposal]], RunPausedError | None]:
        """The effects up to the first that is refused. A later one may depend on that."""
        rules, ready = self._rules, list[Record[Proposal]]()
        for record in fold.unperformed():
            kind = record.payload.kind
            try:
                if kind not in (*rules.effects, *rules.approve):
                    raise StateAccessDeniedError(
                        f"The kind {kind!r} is not allowed. List it under proposals.effects in the "
                        "config, or pass --allow."
                    )
                self._runs.kinds(kind).check(loads(record.payload.arguments))
                if self._effects >= rules.max_effects:
                    raise StateAccessDeniedError(f"proposals.max_effects is {rules.max_effects}.")
                if record.step not in fold.intents and not self._dry_run:
                    self._require_standing(record.payload)
            except _REFUSALS as error:
                self.refuse(
                    error, f"The effect {record.step!r} was not performed, nor any after it."
                )
                return ready, self._held_back()
            ready.append(record)
            self._effects += 1
        return ready, None

    def _require_standing(self, proposal: Proposal) -> None:
        """By the log alone. A file that the job read need not be on this runner."""
        with self._gate.main.lock:
            for pin in proposal.relied:
                standing = self._gate.lineage.of_pin(pin)
                standing.require(f"It relied on {pin[0]!r}", self._log.clock.now())

    def _recheck(self, proposal: Proposal) -> None:
        if proposal.relied:
            self._gate.catch_up()
            self._require_standing(proposal)

    def _awaits_answer(self, fold: RunFold, record: Record[Proposal]) -> bool:
        asked = fold.approvals.get(first_id("approval", record.step))
        if record.payload.kind not in self._rules.approve or not asked or asked.payload.answer:
            return False
        return approvals.is_current(asked.payload, _action(record.payload), self._log.clock.now())

    def _perform(
        self, attempt: Attempt, ready: Sequence[Record[Proposal]], report: RunReport
    ) -> RunPausedError | None:
        steps = self._runs.steps(attempt)
        for record in ready:
            step, proposal = record.step, record.payload
            try:
                if proposal.kind in self._rules.approve and not self._approved(attempt, record):
                    continue
                kind, guard = self._runs.kinds(proposal.kind), partial(self._recheck, proposal)
                result = perform(steps, record, kind, guard)
                report.effects.append(_described(record, result=result))
            except RunPausedError as stop:
                self.report.exit_status = self.report.exit_status or stop.exit_status
                first = stop.remedy.rpartition("\nThen ")[0]
                return RunPausedError(
                    stop.message, reason=stop.reason, remedy=f"{first}\n{self._again}"
                )
            except Exception as error:
                self.refuse(error, f"The effect {step!r} failed, and none after it was begun.")
                # The error itself is in the run, where an erasure reaches it.
                audited = f"The effect {step!r} of the run {attempt.name!r} failed."
                self._audited[self.report.refused[-1]] = audited
                pause = self._held_back()
                if isinstance(error, StateUnavailableError) and self._can_retry(proposal):
                    pause.reason = "unavailable"
                return pause
        return None

    def _can_retry(self, proposal: Proposal) -> bool:
        kind = self._runs.kinds(proposal.kind)
        return bool(kind.probe or kind.idempotent)

    def _approved(self, attempt: Attempt, record: Record[Proposal]) -> bool:
        """A rejected effect is over: it gets a result that says so, and the rest go on."""
        step, advice = record.step, self._runs.advice(attempt)
        asked = first_id("approval", step)
        try:
            approvals.require(attempt, advice, asked, _action(record.payload), approvals.LIFETIME)
        except ApprovalRejectedError as error:
            by = attempt.fold.approvals[asked].payload.by
            value, now = dumps({"rejected": str(error)}), self._log.clock.now()
            result = kinds.Result(digest_of(record.payload), value, now, effect=True, settled_by=by)
            result = replace(result, occurrence=record.payload.occurrence, undone="rejected")
            attempt.writer.store(attempt.make(result, step, "tool_output"))
            self.report.warnings.append(f"{error} It was not performed.")
            return False
        return True

    def _close(self, attempt: Attempt, claimed: RunState, pause: RunPausedError | None) -> None:
        advice = self._runs.advice(attempt)
        if pause:
            attempt.lease.close(
                "paused", pause.reason, storable(pause.message), storable(pause.remedy)
            )
            self._log.notifier.alert("paused", str(pause))
        elif claimed.status == "finished":
            attempt.lease.close("finished")
            self._runs.finished(attempt)
        elif claimed.status == "abandoned" and not attempt.fold.has_effects():
            attempt.lease.close("abandoned", claimed.reason, claimed.message)
        elif claimed.reason == "proposed":
            attempt.lease.close(
                "paused", "proposed", "Its proposals were applied.", advice.resume()
            )
        elif claimed.status in ("paused", "failed") and claimed.reason not in (_APPLYING, _REFUSED):
            remedy = f"In the words of the read-only job:\n{claimed.remedy}"
            attempt.lease.close(claimed.status, claimed.reason, claimed.message, remedy)
        else:
            attempt.lease.close(
                "paused", "interrupted", "Its job ended before it did.", advice.resume()
            )

    def refuse(self, error: Exception, consequence: str) -> None:
        why = str(error) if isinstance(error, StatewardError) else summary(error)
        stop = "." * why[-1:].isalnum()
        self.report.refused.append(storable(f"{why}{stop} {consequence}"))
        if self.report.exit_status in (0, StateUnavailableError.exit_status):
            self.report.exit_status = getattr(error, "exit_status", 1)

    def _audit_refusals(self, file: str) -> None:
        """Once for each file and reason."""
        why = [self._audited.get(refusal, refusal) for refusal in self.report.refused]
        event = kinds.Event("proposals_refused", dumps({"file": file, "why": why}))
        once = "refused-" + sha256(bytes(event.data)).hexdigest()[:16]
        records = [Record(event), Record(kinds.Applied({once: 1, refusal_session(file): 1}))]
        if self._gate.main.append(lambda: [] if self._gate.index.applied(once) else records):
            self._log.notifier.alert("proposals_refused", "\n".join(self.report.refused))


def _records(items: Sequence[Item]) -> list[Record[Any]]:
    return [item.record for item in items]


def _claimed(items: Sequence[Item]) -> RunState:
    states = [item.record.payload for item in items if isinstance(item.record.payload, RunState)]
    return states[-1] if states else RunState("", 0, "paused", 0, reason="proposed")


def _is_settled(attempt: Attempt) -> bool:
    """Whether the run is paused for a proposed effect in doubt, which has since got its result."""
    fold, state = attempt.fold, attempt.found and attempt.found.state
    if not state or state.reason != "in_doubt" or fold.intents:
        return False
    results = (fold.results[step] for step in fold.proposals if step in fold.results)
    return any(result.header.position > state.head[0] for result in results)


def _action(proposal: Proposal) -> Raw:
    return dumps({"kind": proposal.kind, "arguments": loads(proposal.arguments)})


def _described(record: Record[Proposal], **more: Any) -> dict[str, Any]:
    return {"step": record.step, "kind": record.payload.kind, **more}
