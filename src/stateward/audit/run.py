"""One run's story: its own stream, merged with what `main` says of it."""

from collections.abc import Iterator
from copy import copy
from heapq import merge
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from stateward.audit import model, transactions
from stateward.audit.attempts import Attempts
from stateward.audit.entries import Usage, entry_for, moment, parsed
from stateward.audit.model import Entry, FactUse, Waiting
from stateward.audit.reading import trail
from stateward.engine import Engine
from stateward.errors import StateIntegrityError
from stateward.log import records as kinds
from stateward.log.backend import damaged
from stateward.log.notes import describe, left_undone
from stateward.log.records import Pin, Record
from stateward.log.tail import Tail
from stateward.log.verify import missing_tail
from stateward.memory.types import AgentContext
from stateward.runs.advice import try_of
from stateward.runs.disclosure import Disclosure, Purpose, may_quote, without_words
from stateward.runs.fold import ANSWERED_NOT_DONE, LANDED, RunFold
from stateward.runs.retention import ENDED
from stateward.runs.standing import Need, Standing
from stateward.runs.transcript import transcript
from stateward.values import check_name, loads

Line = tuple[Entry, Record[Any]]
"""An entry, and the record that holds its value if it has one."""


class RunAudit:
    """Reads the run once, when it is made. A damaged run is read as far as it can be trusted."""

    def __init__(self, engine: Engine, name: str, context: AgentContext) -> None:
        self.name = check_name(name, "run id")
        self.fold = RunFold()
        self.damage = ""
        self.failures: dict[str, Record[kinds.Failure]] = {}
        """The last of each call, also if it has been released."""
        self._engine, self._gate, self._context = engine, engine.gate, context
        self.row = engine.runs.row(self.name)
        self._main_head = engine.main.head()
        self._tail = Tail(engine.log, self.row.state.stream)
        self._attempts = Attempts()
        self._lines: list[Line] = []
        self._of_main: list[Line] = []
        self._states: list[Record[kinds.RunState]] = []
        self._trail_length = 0
        self._uses: dict[tuple[Pin, str], str] = {}
        self._disclosures: dict[Purpose, Disclosure] = {}
        self._read()

    def news(self, *, values: bool = False) -> list[Entry]:
        """The entries that were added since the run was last read."""
        own, of_main = len(self._lines), len(self._of_main)
        self.row = self._engine.runs.row(self.name)
        self._read()
        return self._merged(self._lines[own:], self._of_main[of_main:], values)

    def again(self) -> "RunAudit | None":
        """This reading with the gate's verdicts of now, or None if the store has changed since."""
        log, now = self._engine.log, (self._engine.runs.row(self.name), self._gate.main.head())
        if self.damage or log.journal or now != (self.row, self._main_head):
            return None
        if log.backend.load(self._tail.name, 0, 0).head != self._tail.position:
            return None
        other = copy(self)
        other._disclosures = {}
        return other

    def _read(self) -> None:
        self._disclosures = {}
        tail, (position, digest) = self._tail, self.row.state.head
        # First, or a run that ends meanwhile would be said to end before its last steps.
        of_main = trail(self._gate, self.name)
        try:
            for commit in tail.commits():
                if tail.position == position > 0 and tail.hash != digest:
                    raise damaged(tail.name, position, "it is not the commit that `main` knows")
                for record in commit.records:
                    self._add(record)
            if tail.position < position:
                raise missing_tail(tail.name, tail.position, position)
        except StateIntegrityError as error:
            self.damage = str(error)
            self._engine.log.report(error)
        with self._gate.main.lock:
            unmirrored = self._gate.index.outbox(self.name)
        for record in unmirrored:
            self._add(record)
        for record in of_main[self._trail_length :]:
            self._trail_length += 1
            self._add_from_main(record)

    def _add(self, record: Record[Any]) -> None:
        if record.salt in self.fold.order:
            return
        is_again = self._restates(record)
        self.fold.apply(record)
        self._attempts.add(record)
        if isinstance(record.payload, kinds.Failure):
            self.failures[record.step] = record
        is_landing = self.fold.notes.get((LANDED, record.step)) is record
        if is_landing:  # An earlier record has its facts only now.
            record = self.fold.marked(record.step) or record
        if not (entry := entry_for(record)):
            return
        if is_again and isinstance(record.payload, kinds.Intent):
            return
        if is_again:
            entry.kind, entry.summary = "forget", f"Keep {record.step!r}, which is not done again"
            entry.time, entry.seconds, entry.began = moment(record.header.time), 0, 0
        entry.run, entry.attempt = self.name, self.fold.epoch
        self._name_source(entry)
        if entry.kind == "released":
            self._uses.setdefault((_pin(entry), "read"), entry.step)
        read = [self._use(entry, pin, "read") for pin in getattr(record.payload, "relied", ())]
        wrote = [self._use(entry, pin, "wrote") for pin in getattr(record.payload, "wrote", ())]
        self._lines += [
            (line, record) for line in (*read, *[entry] * (not is_landing), *wrote) if line
        ]

    def _restates(self, record: Record[Any]) -> bool:
        """One try of an effect can be recorded twice, and must not read as two."""
        fold, step = self.fold, record.step
        match record.payload:
            case kinds.Intent(stopped="") as intent if begun := fold.intents.get(step):
                return try_of(begun.payload) == try_of(intent)
            case kinds.Result(erased="") as result if done := fold.results.get(step):
                return (done.payload.started, done.payload.value) == (result.started, result.value)
        return False

    def _use(self, at: Entry, pin: Pin, use: str) -> Entry | None:
        """A line for the first time that the run read a version, wrote it or deleted it."""
        if use == "read" and (pin, use) in self._uses:
            return None
        version = self._gate.version_at(pin)
        if use == "wrote" and ((pin, use) in self._uses or not version or version.run != self.name):
            use = "deleted" * self._has_deleted(pin)
        if not use or (pin, use) in self._uses:
            return None
        self._uses[pin, use] = at.step
        source = version.fact.source if version and version.fact else ""
        verb = {"read": "Release", "wrote": "Save", "deleted": "Delete"}[use]
        summary = f"{verb} {pin[0]!r}, generation {pin[1]}" + (f", from {source!r}" * bool(source))
        return Entry(
            kind="released" if use == "read" else "fact",
            summary=summary,
            key=pin[0],
            generation=pin[1],
            source=source,
            agent=version.agent if version and use == "wrote" else at.agent,
            **{name: getattr(at, name) for name in _PLACE},
        )

    def _has_deleted(self, pin: Pin) -> bool:
        query = "SELECT 1 FROM deletions WHERE key = ? AND generation = ? AND run = ?"
        with self._gate.main.lock:
            return bool(self._gate.index.db.rows(query, (*pin, self.name)))

    def _add_from_main(self, record: Record[Any]) -> None:
        last = self._states[-1].payload if self._states else None
        if isinstance(state := record.payload, kinds.RunState):
            self._states.append(record)
            is_same = last and (last.status, last.reason) == (state.status, state.reason)
            if state.status == "running" or is_same:
                return  # The attempt's own record tells of its beginning.
        if entry := entry_for(record):
            entry.attempt = entry.attempt or (last.epoch if last else 0)
            self._name_source(entry)
            self._of_main.append((entry, record))

    def _name_source(self, entry: Entry) -> None:
        index = self._gate.index
        if entry.key and not entry.source:
            with self._gate.main.lock:
                version = index.version(entry.key, entry.generation) or index.current(entry.key)
            entry.source = version.fact.source if version and version.fact else ""

    # The timeline.

    def timeline(self, *, values: bool = False) -> list[Entry]:
        return self._merged(self._lines, self._of_main, values)

    def _merged(self, own: list[Line], of_main: list[Line], values: bool) -> list[Entry]:
        """Each stream keeps its order. An attempt's end goes after the head that it names."""
        ends = {
            s.payload.epoch: s.payload.head[0]
            for s in self._states
            if s.payload.status != "running"
        }

        def place(line: Line) -> tuple[int, int, str]:
            entry, record = line
            if entry.kind == "status":
                return entry.attempt, 1, ""
            end = ends.get(entry.attempt) if record.salt in self.fold.order else None
            return entry.attempt, 2 * (end is not None and entry.position > end), entry.time

        # A critical fact's release is recorded in `main`, and again by the step that had it.
        critical = {(e.key, e.generation) for e, _ in of_main if e.kind == "released"}
        own = [o for o in own if o[0].kind != "released" or _pin(o[0]) not in critical]
        lines = merge(own, of_main, key=place)
        return [self._with_value(*line) if values else self._told(*line) for line in lines]

    def _told(self, entry: Entry, record: Record[Any]) -> Entry:
        """An error's words can hold a fact, and so pass the gate as a value does."""
        match None if entry.key else record.payload:
            case kinds.RunState() as state if may_quote(state):
                if self.damage or self._disclosure("words").hides(state):
                    return replace(entry, summary=without_words(self.name, state))
            case kinds.Intent(stopped=error) if error:
                if self.damage or self._disclosure("words").withheld(record):
                    return replace(entry, summary=describe(record))
            case kinds.Failure(summary=error) if error:
                if self.damage or self._disclosure("words").withheld(record):
                    error = error.partition(":")[0]
                return replace(entry, summary=f"{entry.summary}: {error}")
        return entry

    def _with_value(self, entry: Entry, record: Record[Any]) -> Entry:
        if entry.key or (raw := _value_in(record)) is None:
            return self._told(entry, record)
        reason = self.withheld(record)
        return replace(entry, withheld=reason) if reason else replace(entry, value=loads(raw))

    def withheld(self, record: Record[Any]) -> str:
        """Why the value in one of the run's records may not be shown; empty if it may."""
        fold, payload = self.fold, record.payload
        if self.damage or record.salt not in fold.order:
            return "The run's record cannot be trusted."
        if isinstance(payload, kinds.Result | kinds.Failure) and payload.erased:
            return f"It was erased with {payload.erased!r}."
        if isinstance(payload, kinds.Failure | kinds.Intent):
            in_force = True  # A failure that is to be tried again is still worth reading.
        elif isinstance(payload, kinds.Approval):
            newest = fold.approvals.get(record.step)
            in_force = bool(newest and newest.payload.action == payload.action)
        else:
            holders = (fold.results.get(record.step), fold.proposals.get(record.step))
            in_force = record in holders
        if not in_force:
            return "It is no longer part of the run, so what it relied on is not checked."
        return self._disclosure("value").release(record)

    def outcome(self, step: str) -> Record[kinds.Result] | Record[kinds.Failure] | None:
        """Its result, or else the last error that it ended with."""
        return self.fold.results.get(step) or self.failures.get(step)

    def transcript(self, step: str | None = None) -> list[dict[str, Any]]:
        """The calls to a model. One that is withheld has only its step, model and usage."""
        shown = []
        for call in transcript(self.fold, step):
            reason = self.withheld(self.fold.results[call["step"]])
            kept = {name: call[name] for name in ("step", "model", "usage")} if reason else call
            shown.append({**kept, "withheld": reason})
        return shown

    def _disclosure(self, purpose: Purpose) -> Disclosure:
        made = self._disclosures
        if purpose not in made:
            made[purpose] = self._engine.runs.disclosure(
                self.row, self.fold, purpose, self._context
            )
            made[purpose].released = next(iter(made.values())).released
        return made[purpose]

    # The rest of the report.

    def attempts(self) -> list[model.AttemptSummary]:
        return self._attempts.summaries(self._states)

    def chain(self) -> model.Chain:
        return model.Chain(
            verdict="damaged" if self.damage else "intact",
            scope="run",
            head=str(self._gate.main.head()),
            commits=self._tail.position,
            problem=self.damage,
        )

    def facts(self) -> Iterator[FactUse]:
        for (pin, use), step in (*self._uses.items(), *self._dropped_uses()):
            found = self._disclosure("value").finding(pin)
            yield FactUse(
                key=pin[0],
                generation=pin[1],
                use=use,  # type: ignore[arg-type]
                step=step,
                source=found.source,
                status="deleted" if use == "deleted" else found.status,
                reason="" if use == "deleted" else found.reason,
            )

    def _dropped_uses(self) -> Iterator[tuple[tuple[Pin, str], str]]:
        """A step that is no longer in the store has left the names of its facts."""
        forgets = (r.payload for r in self.fold.records if isinstance(r.payload, kinds.Forget))
        pins = (pin for each in forgets for pin in (*each.touched, *dict(each.had)))
        listed = {pin for pin, _ in self._uses}
        for pin in dict.fromkeys(pin for pin in pins if pin not in listed):
            version = self._gate.version_at(pin)
            use = "wrote" if version and version.run == self.name else "read"
            yield (pin, "deleted" if self._has_deleted(pin) else use), ""

    def models(self) -> list[model.ModelUse]:
        """Work that was later done again counts too: it was paid for."""
        used: dict[str, model.ModelUse] = {}
        paid = {(r.step, r.payload.started): r.payload for e, r in self._lines if e.model}
        for result in paid.values():
            (parsed(result.usage, Usage) or Usage()).add_to(used)
        return list(used.values())

    def effects(self) -> list[model.EffectSummary]:
        fold = self.fold
        newest: dict[str, tuple[Record[Any], Any]] = {}
        denials = (r for r in fold.traces if r.payload.reason == ANSWERED_NOT_DONE)
        # A decline that has ended the run is released, so that the next attempt tries again.
        declines = (r for r in self.failures.values() if r.payload.effect and not r.payload.doubt)
        newest.update((record.step, (record, "not_done")) for record in (*declines, *denials))
        newest.update((record.step, (record, "proposed")) for record in fold.unperformed())
        newest.update((step, (record, "not_done")) for step, record in fold.declined().items())
        ended = self.row.state.status in ENDED
        doubted = {need.step for need in self.standing().needs if need.kind == "in_doubt"}
        for step, record in fold.intents.items():
            newest[step] = record, "in_doubt" if ended or step in doubted else "running"
        for step, result in fold.results.items():
            if result.payload.effect:
                newest[step] = result, "not_done" if left_undone(result.payload) else "done"
        return [
            model.EffectSummary(
                step=record.step,
                status=status,
                time=moment(_when(record)),
                settled_by=getattr(record.payload, "settled_by", getattr(record.payload, "by", "")),
            )
            for record, status in sorted(newest.values(), key=lambda at: fold.order[at[0].salt])
        ]

    def standing(self) -> Standing:
        return self._engine.runs.standing(self.row, self.fold, self._context)

    def waiting(self, *, values: bool = False) -> list[Waiting]:
        if self.damage:
            return []
        run, shown = self.standing(), self._disclosure("request") if values else None
        return [waiting_for(run, need, shown) for need in asks_of(run)]

    def transaction(self) -> model.Transaction | None:
        return transactions.assemble(self.row, (record for _, record in self._lines))


def asks_of(run: Standing) -> list[Need]:
    """A failure or another pause is told by the run's own status."""
    return [need for need in run.needs if need.kind not in ("failed", "paused")]


def waiting_for(run: Standing, need: Need, shown: Disclosure | None) -> Waiting:
    """With `shown`, it has what the person decides on, if the gate allows."""
    item = Waiting(
        kind=need.kind,  # type: ignore[arg-type]
        summary=need.cause,
        since=moment(need.since),
        commands=need.commands,
        run=run.row.name,
        step=need.step,
        id=need.id,
        expires_at=moment(need.expires_at) if need.expires_at else "",
        idempotency_key=need.key,
        withheld=need.withheld,
    )
    if shown and need.record:
        item.withheld = shown.release(need.record)
        if need.kind == "in_doubt":
            item.arguments = "" if item.withheld else need.arguments
        elif not item.withheld:
            item.value = loads(need.record.payload.action)
        elif need.kind == "question":
            item.summary = "It asks a question."
    return item


_PLACE = ("time", "run", "attempt", "step", "actor", "stream", "position", "outside")


def _when(record: Record[Any]) -> float:
    """A redo or an erasure records an effect's result again."""
    result = record.payload
    return result.started + result.seconds if type(result) is kinds.Result else record.header.time


def _pin(entry: Entry) -> Pin:
    return entry.key, entry.generation


def _value_in(record: Record[Any]) -> Raw | None:
    match record.payload:
        case kinds.Result(value=raw) | kinds.Proposal(arguments=raw):
            return raw
        case kinds.Approval(action, answer=""):
            return action
    return None
