"""The fold of a run's stream: all that a replay needs, by the id of each call."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from stateward.log import records as kinds
from stateward.log.fold import Fold, Keep
from stateward.log.records import Record
from stateward.runs.ids import mark_of, renamed
from stateward.values import loads

NOT_DONE = "the effect said that it was not done"
"""Format 1 stored a declined effect as a `Forget` with this reason."""

ANSWERED_NOT_DONE = "not done"
"""The reason of a `Forget` by which a person says so."""

ERASURE = "erasure"
"""The reason of a `Forget` after which no earlier error may stay in the history."""

LOOKED = "looked"
"""The event by which a run says that it was shown another run's words."""

WROTE = "wrote"
"""The event that names a fact which was saved at once, and so is in no result's `wrote`."""

UNAPPLIED = "unapplied"
"""The event that names the calls which `apply` stored without their facts."""

APPLYING = "applying"
"""The event by which `apply` says that it is about to store facts, and then the run's steps."""

LANDED = "landed"
"""The event that gives a record which was stored before its facts their generations."""

UNKNOWN = "?"
"""Stands for a digest of arguments that the log no longer has."""

_NO_HISTORY = (
    kinds.Result,
    kinds.Failure,
    kinds.Checkpoint,
    kinds.Attachment,
    kinds.Proposal,
    kinds.Output,
    kinds.Heartbeat,
    kinds.Origin,
)
_PROGRESS = (kinds.Result, kinds.Proposal, kinds.Approval, kinds.Sent)
_MOST_ON_CHECKPOINTS = 10
_FROM_OUTSIDE = (kinds.Sent, kinds.Restart)
_NO_CHANGE = b'["list",[["edit",0,["same"]],["edit",1,["same"]]]]'


class RunFold(Fold):
    def reset(self) -> None:
        super().reset()
        self.attempt: Record[kinds.Attempt] | None = None
        self.results: dict[str, Record[kinds.Result]] = {}
        self.intents: dict[str, Record[kinds.Intent]] = {}
        """Effects that began and have no result: they are running, or in doubt."""
        self.proposals: dict[str, Record[kinds.Proposal]] = {}
        self.approvals: dict[str, Record[kinds.Approval]] = {}
        """Every wait: for approval, an answer, a value or a time."""
        self.sent: dict[str, Record[kinds.Sent]] = {}
        self.untaken: dict[str, None] = {}
        """The salts of those that no wait has taken, oldest first."""
        self.output: Record[kinds.Output] | None = None
        self.restarts: list[Record[kinds.Restart]] = []
        """Those by `resume` since the run last made progress."""
        self.retry: Record[kinds.Restart] | None = None
        """A person's request for another attempt, until one begins."""
        self.origin: Record[kinds.Origin] | None = None
        self.active = 0.0
        """When the run's stream was last written to, other than to compact it."""
        self.heard = 0.0
        """The same, without what is sent or asked from outside, which is no sign of life."""
        self.progress: dict[str, Record[kinds.Event]] = {}
        """The last that each unfinished step has said of itself."""
        self.checkpoints: dict[int, Record[kinds.Checkpoint]] = {}
        self.attachments: dict[str, Record[kinds.Attachment]] = {}
        self.failures: dict[str, Record[kinds.Failure]] = {}
        self.calls: dict[str, Record[kinds.Call]] = {}
        self.patches: dict[str, Record[kinds.Patch]] = {}
        self.notes: dict[tuple[str, str], Record[kinds.Event]] = {}
        """The events that stay in force, by their name and what they are about."""
        self.has_proposals = False
        """Whether `apply` has added to the run."""
        self.loose: set[str] = set()
        """Calls that a replay need not come to. They are still replayed if it does."""
        self.turns: dict[str, Record[kinds.Event]] = {}
        """The place in the order, for a call whose outcome has none, or has an outdated one."""
        self.begun: dict[str, int] = {}
        """Where in the order each effect was first begun, since it was last declined."""
        self.beginnings: list[float] = []
        """When each attempt began."""
        self.traces: list[Record[kinds.Forget]] = []
        self.hidden: set[str] = set()
        self.dropped: set[str] = set()
        """Both as in `Forget`."""
        self.order: dict[str, int] = {}
        """By salt, each record's place in the run."""
        self.records: list[Record[Any]] = []
        """By place."""
        self.exposure: object = None
        """What `exposure_of` has made of them."""
        self._marked: dict[str, Record[Any]] = {}
        self._early: set[str] = set()
        self._last_checkpoint = -1
        self._on_checkpoints = 0
        """How many restarts in a row have had only a checkpoint to show."""

    @property
    def epoch(self) -> int:
        return self.attempt.payload.epoch if self.attempt else 0

    @property
    def steps(self) -> int:
        return len(self.results)

    def marked(self, mark: str) -> Record[Any] | None:
        """The record whose salt has this digest. The salt itself must not outlive an erasure."""
        self._marked.update((mark_of(r.salt), r) for r in self.records[len(self._marked) :])
        return self._marked.get(mark)

    def named(self, name: str) -> str:
        """What the run calls a path, of which an erasure may have replaced parts."""
        return renamed(name, self.traces[0].run, self.hidden) if self.hidden else name

    def is_quiet(self) -> bool:
        """Whether nothing is open that a person may have to settle, now or as time passes."""
        asks = any(r.payload.wait in ("approval", "question") for r in self.waiting())
        return not (asks or self.intents or self.restarts)

    def newest_checkpoint(self) -> kinds.Checkpoint | None:
        record = self.checkpoints.get(self._last_checkpoint)
        return record.payload if record else None

    def anticipate(self, record: Record[Any]) -> None:
        """Applies a record that will be committed later."""
        self.apply(record)
        self._early.add(record.salt)

    def committed(self, record: Record[Any]) -> bool:
        return record.salt in self.order and record.salt not in self._early

    def has_taken(self, record: Record[Any]) -> bool:
        """For a record that waited: `gc` may have dropped a checkpoint since it was committed."""
        if type(record.payload) is kinds.Checkpoint and record.salt not in self.order:
            return record.payload.number <= self._last_checkpoint
        return self.committed(record)

    def apply(self, record: Record[Any]) -> None:
        if record.salt in self.order:
            self._early.discard(record.salt)
            return
        self.order[record.salt] = len(self.order)
        self.records.append(record)
        step, payload, self.exposure = record.step, record.payload, None
        if (time := record.header.time) and type(payload) is not kinds.Snapshot:
            self.active = time
            if not isinstance(payload, _FROM_OUTSIDE):
                self.heard = time
        self._note_progress(payload)
        match payload:
            case kinds.Result():
                self.results[step] = record
                self.intents.pop(step, None)
                self.progress.pop(step, None)
                self._begin_anew(step)
            case kinds.Failure():
                self._begin_anew(step)
                self.failures[step] = record
                if payload.effect and not payload.doubt:
                    self.begun.pop(step, None)
                    self.intents.pop(step, None)
            case kinds.Checkpoint():
                self.checkpoints[payload.number] = record
                self._last_checkpoint = max(self._last_checkpoint, payload.number)
            case kinds.Intent():
                self._begin_anew(step)
                self.intents[step] = record
                self.begun.setdefault(step, self.order[record.salt])
            case kinds.Call():
                self.calls[step] = record
            case kinds.Patch():
                self.patches.setdefault(payload.name, record)
            case kinds.Attempt() if payload.epoch > self.epoch:
                self.attempt, self.retry = record, None
                self.beginnings.append(record.header.time)
            case kinds.Proposal():
                self.loose.discard(step)
                self.proposals[step] = record
            case kinds.Approval():
                self.approvals[step] = record
                self.untaken.pop(payload.took, None)
            case kinds.Sent():
                self.sent[record.salt], self.untaken[record.salt] = record, None
            case kinds.Output():
                self.output = record
            case kinds.Origin():
                self.origin = record
            case kinds.Restart(by=""):
                self.restarts.append(record)
            case kinds.Restart():
                self.restarts, self.retry, self._on_checkpoints = [], record, 0
            case kinds.Attachment():
                self.attachments[payload.ref] = record
            case kinds.Event("progress"):
                self.progress[step] = record
            case kinds.Event(
                "commit" | "job" | "script" | "series" | "accepted" | "unapplied" | "applying"
            ):
                self.notes[payload.name, step] = record
            case kinds.Event("landed", data) if earlier := self.marked(step):
                self.notes[LANDED, step] = record
                pins = msgspec.json.decode(data, type=dict[str, tuple[kinds.Pin, ...]])
                # It keeps its place in the run.
                earlier.payload = msgspec.structs.replace(earlier.payload, **pins)
            case kinds.Event("turn", data) if bytes(data).isdigit() and len(data) < 19:
                self.loose.discard(step)
                self.turns[step] = record
            case kinds.Forget():
                self._forget(record)
            case _:
                self.has_proposals |= isinstance(payload, kinds.Applied)
                super().apply(record)

    def propose(self, record: Record[Any]) -> None:
        payload = record.payload
        if isinstance(payload, kinds.Checkpoint) and not self.admits(payload):
            return
        stored = self.results.get(record.step)
        is_outcome = isinstance(payload, kinds.Result | kinds.Failure)
        if not (is_outcome and stored and stored.header.position):
            self.apply(record)

    def admits(self, checkpoint: kinds.Checkpoint) -> bool:
        """Whether it is new, and is whole or builds on the newest."""
        if not (newest := self.newest_checkpoint()):
            return not checkpoint.base
        if not checkpoint.base:
            return checkpoint.number > newest.number
        return (checkpoint.base, checkpoint.number) == (newest.id, newest.number + 1)

    def _note_progress(self, payload: object) -> None:
        """A checkpoint may be the same again, or differ only in a time or a count of tries."""
        if isinstance(payload, _PROGRESS):
            self.restarts, self._on_checkpoints = [], 0
        elif self.restarts and isinstance(payload, kinds.Checkpoint):
            is_same = bytes(payload.delta) in (_NO_CHANGE, b'["proposed",%b]' % _NO_CHANGE)
            if not is_same and self._on_checkpoints < _MOST_ON_CHECKPOINTS:
                self.restarts, self._on_checkpoints = [], self._on_checkpoints + 1

    def _begin_anew(self, step: str) -> None:
        self.failures.pop(step, None)
        self.loose.discard(step)

    def _forget(self, record: Record[kinds.Forget]) -> None:
        forget = record.payload
        intent = self.intents.get(record.step)
        self.restarts = [] if forget.by else self.restarts
        self.output = None if forget.reason == ERASURE else self.output
        for step in forget.steps:
            # The wait is made again, and must get the same value.
            if (wait := self.approvals.get(step)) and wait.payload.took in self.sent:
                self.untaken[wait.payload.took] = None
                self.untaken = {salt: None for salt in self.sent if salt in self.untaken}
            for table in (*self.by_call(), self.progress):
                # An effect that was not done is still asked for.
                if table is not self.proposals or forget.reason != ANSWERED_NOT_DONE:
                    table.pop(step, None)
        for step in forget.failures:
            self.failures.pop(step, None)
        self.loose.update(forget.loose)
        if forget.reason.removeprefix("proposed: ") == "redo from start":
            over = ("commit", APPLYING)
            self.notes = {key: note for key, note in self.notes.items() if key[0] not in over}
        if forget.reason == NOT_DONE:
            decline = kinds.Failure(intent.payload.arguments if intent else UNKNOWN, effect=True)
            self.failures[record.step] = Record(decline, record.run, record.step, salt=record.salt)
            self.failures[record.step].header = record.header
        for number in forget.checkpoints:
            self.checkpoints.pop(number, None)
        if forget.checkpoints:
            self._last_checkpoint = max(self.checkpoints, default=-1)
        for ref in forget.attachments:
            self.attachments.pop(ref, None)
        if forget.reason == ERASURE and (forget.hidden or forget.dropped):
            self._drop(forget)
        if forget.touched or forget.loose or forget.reason == ERASURE:
            self.traces.append(record)

    def _drop(self, forget: kinds.Forget) -> None:
        self.hidden.update(forget.hidden)
        self.dropped.update(forget.dropped)
        for table in self._tables():
            for key in [key for key, record in table.items() if self._is_dropped(record)]:
                del table[key]
        taken = {record.payload.took for record in self.approvals.values()}
        self.untaken = {salt: None for salt in self.sent if salt not in taken}

    def _is_dropped(self, record: Record[Any]) -> bool:
        return bool(self.dropped) and mark_of(record.salt) in self.dropped

    def _tables(self) -> list[dict[Any, Record[Any]]]:
        return [
            *self.by_call(),
            self.progress,
            self.turns,
            self.patches,
            self.notes,
            self.checkpoints,
            self.attachments,
            self.sent,
        ]

    def by_call(self) -> list[dict[str, Record[Any]]]:
        """Every table that has a record of a call, the most telling first."""
        outcomes: list[dict[str, Record[Any]]] = [self.results, self.intents, self.failures]
        return [*outcomes, self.proposals, self.approvals, self.calls]

    def is_effect(self, step: str) -> bool:
        """Whether the call has changed the outside world, may have, or has asked to."""
        if result := self.results.get(step):
            return result.payload.effect
        return step in self.intents or step in self.proposals  # `apply` retries a declined one.

    def has_effects(self) -> bool:
        return any(map(self.is_effect, (*self.results, *self.intents, *self.proposals)))

    def declined(self) -> dict[str, Record[kinds.Failure]]:
        """The effects that are known not to have been done."""
        failures = (item for item in self.failures.items() if item[1].payload.effect)
        return {s: r for s, r in failures if s not in self.results and s not in self.intents}

    def judge(self) -> Callable[[Record[Any]], Keep]:
        live = {record.salt for table in self._tables() for record in table.values()}
        single = (self.attempt, self.output, self.retry, self.origin)
        live.update(record.salt for record in (*self.traces, *self.restarts, *single) if record)
        asked = {step: record.payload.action for step, record in self.approvals.items()}
        erasures = (r.header.position for r in self.traces if r.payload.reason == ERASURE)
        erased_at = max(erasures, default=0)

        def keep(record: Record[Any]) -> Keep:
            if self._is_dropped(record):
                return "drop"
            if record.salt in live:
                return "live"
            if isinstance(record.payload, kinds.Approval):
                is_outdated = record.payload.action != asked.get(record.step)
                is_erased = is_outdated and record.header.position < erased_at
                return "history" if record.step in asked and not is_erased else "drop"
            match record.payload:
                # A failure's facts are how an erasure finds the run, whose status may quote it.
                # A decline stays as long as its intent, or the audit would see a doubt again.
                case kinds.Intent() | kinds.Failure(effect=True) | kinds.Failure(relied=(_, *_)):
                    return "drop" if record.header.position < erased_at else "history"
            return "drop" if isinstance(record.payload, _NO_HISTORY) else "history"

        return keep

    def blobs(self) -> set[str]:
        return {r.payload.blob.name for r in self.attachments.values() if r.payload.blob}

    def unperformed(self) -> list[Record[kinds.Proposal]]:
        return [record for step, record in self.proposals.items() if step not in self.results]

    def waiting(self) -> list[Record[kinds.Approval]]:
        """The waits that have not ended, nor been cancelled."""
        waits = self.approvals.items()
        return [r for step, r in waits if not (r.payload.answer or step in self.failures)]

    def touched(self) -> tuple[kinds.Pin, ...]:
        """Every fact whose value may be somewhere in the run."""
        results = [record.payload for record in self.results.values()]
        groups = [
            *(pins for result in results for pins in (result.relied, result.wrote)),
            *(record.payload.relied for record in self.failures.values()),
            *(record.payload.relied for record in self.checkpoints.values()),
            *(record.payload.relied for record in self.intents.values()),
            *(record.payload.touched for record in self.traces),
        ]
        return tuple(dict.fromkeys(pin for pins in groups for pin in pins))


def pin_released(event: kinds.Event) -> list[kinds.Pin]:
    match loads(event.data):
        case {"key": str(key), "generation": int(generation)}:
            return [(key, generation)]
    return []


def pins_of(payload: object) -> Iterable[kinds.Pin]:
    """The facts by which an erasure finds a run."""
    match payload:
        case kinds.Result(erased=""):
            return (*payload.relied, *payload.wrote)
        case kinds.Checkpoint() | kinds.Proposal() | kinds.Intent() | kinds.Failure(erased=""):
            return payload.relied
        case kinds.Forget():
            return payload.touched
        case kinds.Event(name) if name in ("released", WROTE):
            return pin_released(payload)
    return ()
