"""A record as a line of a timeline, and the filters over such lines."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct
from msgspec.structs import replace

from stateward._util.clock import iso
from stateward._util.decoding import UNDECODABLE
from stateward._util.wording import author
from stateward.audit.model import Entry, Kind, Level, ModelUse, Target, Transfer
from stateward.log import records as kinds
from stateward.log.notes import describe
from stateward.log.records import Record
from stateward.memory.policy import matches
from stateward.runs.fold import ANSWERED_NOT_DONE, NOT_DONE
from stateward.runs.standing import ROUTINE

T = TypeVar("T")
Count = Annotated[int, Meta(ge=0, le=10**15)]

_LAST_TIME = 253_402_300_799  # The end of the year 9999.
GOOD_OUTCOMES = ("", "applied", "undone", "cancelled", "waiting", "reverting")


class Filter(Struct, frozen=True, kw_only=True):
    """`key` and `source` are patterns, as in the policy. `actor` is any part of one."""

    since: float | None = None
    until: float | None = None
    actor: str = ""
    key: str = ""
    source: str = ""

    def select(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        since = "" if self.since is None else moment(self.since)
        until = moment(_LAST_TIME if self.until is None else self.until)
        for entry in entries:
            if (
                since <= entry.time <= until
                and self.actor.casefold() in author(entry.agent, entry.actor).casefold()
                and _fits(entry.key, self.key)
                and _fits(entry.source, self.source)
            ):
                yield entry


def _fits(name: str, pattern: str) -> bool:
    return not pattern or bool(name and matches(name, [pattern]))


class Usage(Struct):
    model: str = ""
    input_tokens: Count = 0
    output_tokens: Count = 0
    tools: list[str] = []
    """The names of those that the model called."""

    def add_to(self, totals: dict[str, ModelUse]) -> None:
        total = totals.setdefault(self.model, ModelUse(self.model))
        total.calls += 1
        total.input_tokens += self.input_tokens
        total.output_tokens += self.output_tokens


class Verdict(Struct):
    """What the gate records of a key."""

    key: str
    generation: Count = 0
    agent: str = ""
    reason: str = ""
    source: str = ""


class Outcome(Struct):
    transaction: str
    orchestrator: str
    status: str
    reason: str = ""
    targets: list[Target] = []


class _Refusals(Struct):
    why: list[str]


def parsed(raw: Raw, kind: type[T]) -> T | None:
    """A read-only job may have written anything here, and that must not break the audit."""
    try:
        return msgspec.json.decode(raw, type=kind)
    except UNDECODABLE:
        return None


def moment(time: float) -> str:
    return _second(int(min(max(time, 0), _LAST_TIME)))


_second = lru_cache(64)(iso)  # Neighbouring entries mostly share theirs.


def transfer_in(record: Record[Any]) -> Transfer | None:
    match record.payload:
        case kinds.Event("transfer", data) if fields := parsed(data, dict[str, Any]):
            fields["time"] = moment(record.header.time)
            return parsed(Raw(msgspec.json.encode(fields)), Transfer)
    return None


def outcome_in(record: Record[Any]) -> Outcome | None:
    match record.payload:
        case kinds.Event("transaction", data):
            return parsed(data, Outcome)
    return None


def entry_for(record: Record[Any]) -> Entry | None:
    """None for bookkeeping, which tells a reader nothing."""
    header = record.header
    entry = Entry(
        time=moment(header.time),
        kind="upkeep",
        summary=describe(record),
        run=record.run,
        step=record.step,
        actor=str(_actor(record)),
        agent=record.agent,
        stream=header.stream,
        position=header.position,
        outside=bool(_outsider(record)) or isinstance(record.payload, kinds.Restart),
    )
    match payload := record.payload:
        case kinds.Applied() | kinds.Piece() | kinds.Attachment() | kinds.Call(path=""):
            return None
        case kinds.Heartbeat() | kinds.Origin():
            return None
        case kinds.Event(
            "progress" | "script" | "series" | "turn" | "looked" | "wrote" | "applying" | "landed"
        ):
            return None
        case kinds.Sighting() | kinds.Event("job"):
            return None
        case kinds.Failure(doubt=True):
            return None  # Its intent tells of it.
        case kinds.Failure():
            entry.kind, entry.seconds = "effect" if payload.effect else "step", payload.seconds
            entry.level = "warning" if payload.effect or payload.cancelled else "error"
            entry.time = moment(payload.started + payload.seconds or header.time)
            entry.began = 0 if entry.outside else payload.started
        case kinds.Intent(stopped=""):
            entry.kind, entry.began = "effect", header.time
        case kinds.Event():
            _of_event(entry, record)
        case kinds.Result():
            _of_result(entry, payload)
        case kinds.Fact() | kinds.Withdrawal() | kinds.Source():
            _of_memory(entry, payload)
        case _:
            _of_run(entry, payload)
    return entry


def _outsider(record: Record[Any]) -> str:
    """The person or program that said it of a run."""
    match record.payload:
        case kinds.Approval(by=by, used=False, wait="approval"):
            return by
        case kinds.Result(settled_by=by) | kinds.Failure(settled_by=by) if by != "probe":
            return by
        case kinds.Forget(by=by) | kinds.Sent(by=by) | kinds.Restart(by=by) if by != "probe":
            return by
    return ""


def _actor(record: Record[Any]) -> kinds.Actor:
    """An answer names its person itself, and need not have been committed under that name."""
    actor, by = record.header.actor, _outsider(record)
    return replace(actor, person=by) if by and not actor.person and by != str(actor) else actor


def _of_memory(entry: Entry, payload: kinds.Fact | kinds.Withdrawal | kinds.Source) -> None:
    if isinstance(payload, kinds.Source):
        entry.kind, entry.source = "source", payload.id
        entry.level = "warning" if payload.status == "revoked" else "info"
        return
    entry.kind, entry.key, entry.generation = "fact", payload.key, payload.generation
    if isinstance(payload, kinds.Fact):
        entry.source = payload.source
        if payload.contests:
            entry.level, entry.summary = "warning", f"{entry.summary}; another source disagrees"


def _of_result(entry: Entry, result: kinds.Result) -> None:
    entry.kind, entry.seconds = "effect" if result.effect else "step", result.seconds
    # With an interval, or by way of proposals, its commit comes long after the step.
    entry.time = moment(result.started + result.seconds)
    # A wrapped agent's steps have no arguments, and each takes the time of its whole turn.
    entry.began = result.started if result.arguments and not entry.outside else 0
    if usage := parsed(result.usage, Usage):
        entry.model = usage.model
        entry.input_tokens, entry.output_tokens = usage.input_tokens, usage.output_tokens
        if usage.tools:
            entry.summary += f"; it calls {', '.join(map(repr, usage.tools[:20]))}"
    if result.erased:
        entry.summary += f"; its result was erased with {result.erased!r}"


def _of_run(entry: Entry, payload: kinds.Stored) -> None:
    match payload:
        case kinds.Attempt():
            entry.kind = "attempt"
        case kinds.RunState(status=status, reason=reason):
            entry.kind, entry.attempt = "status", payload.epoch
            entry.summary = how_it_stands(entry.run, status, payload.message)
            if status == "failed":
                entry.level = "error"
            elif status != "abandoned" and reason not in ("", *ROUTINE):
                entry.level = "warning"
        case kinds.Intent(stopped=stopped):
            entry.kind, entry.level = "effect", "error"
            entry.summary += f": {stopped}"
        case kinds.Checkpoint():
            entry.kind = "checkpoint"
        case kinds.Proposal():
            entry.kind = "proposal"
        case kinds.Approval(wait=wait) if wait != "approval":
            entry.kind, entry.summary = "approval", _of_wait(payload)
            entry.level = "warning" if payload.answer == "timed_out" else "info"
        case kinds.Approval(answer=answer, comment=comment):
            entry.kind, entry.level = "approval", "warning" if answer == "rejected" else "info"
            if payload.used:
                entry.summary = f"Act on the approval of {entry.step!r} by {payload.by!r}"
            elif comment:
                entry.summary += f": {comment!r}"
            elif payload.expires_at and not answer:
                entry.summary += f", until {moment(payload.expires_at)}"
        case kinds.Forget(reason, by=by) if reason in (NOT_DONE, ANSWERED_NOT_DONE):
            entry.kind, entry.level = "effect", "warning"
            entry.summary = f"Effect {entry.step!r} was not done" + (
                f", according to {by!r}" if by else ""
            )
        case kinds.Forget() | kinds.Call():
            entry.kind = "forget"
        case kinds.Sent():
            entry.kind = "approval"
        case kinds.Patch() | kinds.Restart() | kinds.Output():
            entry.kind = "event"


def _of_wait(wait: kinds.Approval) -> str:
    until = f" until {moment(wait.expires_at)}" * bool(wait.expires_at)
    if wait.wait == "sleep":
        return "Wake up" if wait.answer else f"Sleep{until}"
    what = "an answer" if wait.wait == "question" else repr(parsed(wait.action, str))
    words = {"": f"Wait for {what}{until}", "timed_out": f"Give up waiting for {what}"}
    return words.get(wait.answer, f"Receive {what}")


def how_it_stands(run: str, status: str, message: str) -> str:
    """Most messages name the run and say its status themselves."""
    subject = f"The run {run!r} "
    if message.startswith(subject):
        return message
    verb = "has" if status in ("failed", "finished") else "is"
    return f"{subject}{verb} {status}" + (f": {message}" if message else "")


def _of_event(entry: Entry, record: Record[kinds.Event]) -> None:
    name, data = record.payload.name, record.payload.data
    told: tuple[Kind, Level, str] = ("event", "info", entry.summary)
    if name in ("released", "refused", "blocked", "resolved") and (said := parsed(data, Verdict)):
        entry.key, entry.generation, entry.source = said.key, said.generation, said.source
        entry.agent, told = said.agent or entry.agent, _of_verdict(name, said)
    elif name == "proposals_refused" and (refusals := parsed(data, _Refusals)):
        told = ("refused", "error", f"Refuse proposals: {' '.join(refusals.why)}")
    elif name == "unapplied":
        told, entry.step = (
            ("event", "warning", "Keep the steps of a job whose facts were refused"),
            "",
        )
    elif name in ("commit", "accepted"):
        verb = "Work on the commit" if name == "commit" else "Accept"
        told, entry.step = ("event", "info", f"{verb} {record.step!r}"), ""
    elif sent := transfer_in(record):
        bad = sent.note or sent.outcome not in GOOD_OUTCOMES
        words = f"{sent.source} -> {sent.target}: {label(sent)}"
        words += f": {sent.detail}" if sent.detail else ""
        told = ("transfer", "warning" if bad else "info", words)
    elif outcome := outcome_in(record):
        words = f"Transaction {outcome.transaction!r} is {outcome.status}"
        words += f": {outcome.reason}" if outcome.reason else ""
        good = outcome.status in ("applying", "applied")
        told = ("transaction", "info" if good else "warning", words)
    entry.kind, entry.level, entry.summary = told


def _of_verdict(name: str, said: Verdict) -> tuple[Kind, Level, str]:
    to = f" to {said.agent!r}" if said.agent else ""
    if name == "released":
        return "released", "info", f"Release {said.key!r}, generation {said.generation}{to}"
    if name == "refused":
        return "refused", "warning", f"Refuse {said.key!r}{to}: {said.reason}"
    if name == "blocked":
        return "refused", "error", f"Block {said.key!r}: it was used more often than its rate"
    return "fact", "info", f"Settle {said.key!r} in favour of {said.source!r}"


def label(transfer: Transfer) -> str:
    return (transfer.outcome or transfer.kind) + (f" ({transfer.note})" if transfer.note else "")
