"""What a proposals file may hold. Its writer is not trusted, so every field is checked here.

These checks need no store. A file that fails one was not written by Stateward, and is refused
whole.
"""

import shlex
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Annotated, Any

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from stateward._util.redact import storable
from stateward.config import Section
from stateward.errors import InvalidInputError, StateAccessDeniedError, StateIntegrityError
from stateward.log import records as kinds
from stateward.log.journal import Entry
from stateward.log.log import MAIN
from stateward.log.records import Pin, Record
from stateward.memory.validators import BUILT_IN
from stateward.values import check_name, repack
from stateward.values.delta import proposed
from stateward.values.references import distrusted

_EARLIEST_TIME, _LATEST_TIME = -(2**35), 2**36  # Every reader must be able to make a date of it.
_TRUSTED_RUNS = "sync:"  # Their state decides what is done to other repositories.
_TRUSTED_DATA = ("data/upkeep/", "data/continuations/", "data/sync/", "data/imports/")
_ENGINE_EVENTS = (
    "accepted",
    "applied",
    "applying",
    "blocked",
    "collected",
    "landed",
    "proposals_refused",
    "resolved",
    "transaction",
    "transfer",
    "unapplied",
    "unchecked",
)


class Rules(Section, frozen=True):
    """The config's `proposals` section."""

    effects: list[str] = field(default_factory=list)
    """The effect kinds that may be performed."""
    approve: list[str] = field(default_factory=list)
    """Kinds that may be performed once a person has approved each one."""
    live_sources: list[str] = field(
        default_factory=lambda: ["file", "git", "github-issue", "github-pr"]
    )
    """`etag` is left out: it would have every reader call a URL of the proposer's choice."""
    revocations: bool = True
    max_records: Annotated[int, Meta(ge=0)] = 100_000
    max_effects: Annotated[int, Meta(ge=0)] = 50


class Item(Struct, frozen=True):
    """One checked record, and the entry that it came in."""

    entry: Entry
    record: Record[Any]


def check(entries: Sequence[Entry]) -> list[Item]:
    try:
        return [Item(entry, _record(entry, r)) for entry in entries for r in entry.records]
    except StateIntegrityError as error:
        raise InvalidInputError(f"A proposed value is malformed. {error}") from error


def _record(entry: Entry, record: Record[Any]) -> Record[Any]:
    area = entry.stream.partition("/")[0]
    of_run = area == "runs" or isinstance(record.payload, kinds.RunState | kinds.Result)
    if of_run or record.run:
        check_name(record.run, "run id")
    series = record.payload.series if isinstance(record.payload, kinds.RunState) else ""
    if record.run.startswith(_TRUSTED_RUNS) or series.startswith(_TRUSTED_RUNS):
        raise StateAccessDeniedError(f"Only a trusted job can add to the run {record.run!r}.")
    if entry.stream.startswith(_TRUSTED_DATA):
        raise StateAccessDeniedError(f"Only a trusted job can add to {entry.stream!r}.")
    if len(check_name(record.salt, "salt")) > 64 or len(record.step) > 10_000:
        raise InvalidInputError("A proposed record's salt or step is too long.")
    payload = {MAIN: _of_main, "runs": _of_run, "data": _of_data}[area](record.payload)
    if payload is None:
        raise StateAccessDeniedError(
            f"A record of the kind {record.kind!r} cannot be proposed as this one is. Approvals, "
            "snapshots, erasures and the results of effects come only from a trusted job."
        )
    return Record(payload, record.run, record.step, record.kind, record.salt)


def _of_main(payload: Any) -> kinds.Stored | None:
    match payload:
        case kinds.Fact():
            for name in filter(None, (payload.source_version, *payload.tags)):
                check_name(name, "tag or version")
            _pins([(payload.key, payload.generation), *payload.parents])
            _time(payload.expires_at)
            scheme, colon, _ = check_name(payload.source, "source").partition(":")
            if colon and scheme in BUILT_IN and not payload.source_version:
                raise InvalidInputError(f"{payload.key!r} names no version of its live source.")
            _citations(payload.cites)
            if not 0 <= (payload.named or 0) <= len(payload.parents):
                raise InvalidInputError(f"{payload.key!r} names more parents than it has.")
            if payload.seen:
                check_name(payload.seen, "sighting")
            return replace(payload, value=repack(payload.value), agent="", session="")
        case kinds.Sighting():
            for name in (payload.id, *filter(None, (payload.after, payload.owner))):
                check_name(name, "sighting")
            _pins(payload.pins)
            return payload
        case kinds.Withdrawal(cause="deleted" | "withdrawn", source="", parents=(), seen=""):
            _pins([(payload.key, payload.generation)])
            return replace(payload, agent="", reason=storable(payload.reason))
        case kinds.Source():
            check_name(payload.id, "source")
            _time(payload.expires_at)
            return replace(payload, reason=storable(payload.reason))
        case kinds.RunState():
            return _claimed_state(payload)
        case kinds.Result() | kinds.Event():
            return _of_run(payload)
    return None


def _of_run(payload: Any) -> kinds.Stored | None:
    match payload:
        case kinds.Failure(effect=False, settled_by="", erased="", doubt=False):
            _pins(payload.relied)
            _time(payload.started, payload.seconds)
            return replace(payload, error=repack(payload.error), summary=storable(payload.summary))
        case kinds.Call(path="", key="") | kinds.Patch():
            return payload
        case kinds.Result(effect=False, settled_by="", erased="", refused="", undone=""):
            _pins([*payload.relied, *payload.wrote])
            _time(payload.started, payload.seconds)
            return replace(payload, value=repack(payload.value), usage=repack(payload.usage))
        case kinds.Checkpoint() if 0 <= payload.number < 2**53:
            _pins(payload.relied)
            return replace(payload, delta=proposed(payload.delta))
        case kinds.Proposal():
            check_name(payload.kind, "effect kind")
            _pins(payload.relied)
            return replace(payload, arguments=repack(payload.arguments))
        case kinds.Output():
            _pins(payload.relied)
            return replace(payload, value=repack(payload.value), refused=storable(payload.refused))
        case kinds.Approval(answer="" | "ended" | "timed_out") if payload.wait != "approval":
            _time(payload.expires_at)
            return replace(payload, action=repack(payload.action), by="", comment="", used=False)
        case kinds.Approval(wait="approval", took="") if not payload.answer or payload.used:
            _time(payload.expires_at)
            return replace(payload, action=repack(payload.action), answer="", by="", comment="")
        case kinds.Attachment(blob=None):
            check_name(payload.ref, "reference")
            if payload.lender:
                return kinds.Attachment(payload.ref, lender=check_name(payload.lender, "run id"))
            return payload
        case kinds.Forget():
            _pins((*payload.touched, *dict(payload.had)))
            return replace(
                payload,
                reason=f"proposed: {storable(payload.reason)}",
                by="",
                hidden=(),
                dropped=(),
            )
        case kinds.Event(name):
            name = f"proposed:{name}" if name in _ENGINE_EVENTS else check_name(name, "event name")
            return kinds.Event(name, repack(payload.data))
        case kinds.Attempt():
            return payload  # It is passed over: the applying job takes an epoch of its own.
    return None


def _of_data(payload: Any) -> kinds.Stored | None:
    if isinstance(payload, kinds.Event):
        return replace(payload, data=distrusted(payload.data))
    return payload if isinstance(payload, kinds.Forget) else None


def _claimed_state(state: kinds.RunState) -> kinds.RunState:
    """Keeps only how the run stands. Its words will be shown to people, and its command typed."""
    if state.series:
        check_name(state.series, "series")
    try:
        words = shlex.split(storable(state.command))
    except ValueError:
        words = []
    return kinds.RunState(
        "",
        0,
        state.status,
        0,
        series=state.series,
        reason=storable(state.reason)[:40],
        message=storable(state.message),
        remedy=storable(state.remedy),
        erasures=state.erasures,
        command=shlex.join(words) if words[:1] == ["stateward"] else "",
    )


def _pins(pins: Iterable[Pin]) -> None:
    for key, generation in pins:
        if not 0 < generation < 2**63 or not check_name(key, "key"):
            raise InvalidInputError(f"{generation} is not a generation of {key!r}.")


def _citations(cites: Iterable[kinds.Citation]) -> None:
    for cited in cites:
        near = cited.surroundings
        is_range = 0 <= cited.anchor[0] <= cited.end - cited.start and cited.start >= 0
        marks = len(near.before) + len(near.after) + len(near.headings)
        if not is_range or cited.end > 2**31 or len(cited.text) > 100_000 or marks > 100:
            raise InvalidInputError(f"The citation of {cited.path[:80]!r} is malformed.")
        if ".." in (parts := check_name(cited.path, "path").split("/")) or not parts[0]:
            raise StateAccessDeniedError(f"{cited.path!r} is outside the repository.")


def _time(*times: float | None) -> None:
    if any(time is not None and not _EARLIEST_TIME < time < _LATEST_TIME for time in times):
        raise InvalidInputError("A proposed time is out of range.")


def fresh(items: Iterable[Item], applied: Callable[[str], int]) -> list[Item]:
    """Those that a stream has not taken yet."""
    taken = cache(applied)
    return [item for item in items if item.entry.number > taken(item.entry.session)]


def marker(items: Iterable[Item]) -> Record[kinds.Applied]:
    return Record(kinds.Applied({item.entry.session: item.entry.number for item in items}))
