"""Every kind of record, and the envelope that each is stored in.

This file is the stored format: a field may be added with a default, and never changed or removed.
A record states the whole of what it sets, so that a fold can be rebuilt from just those records
that are still in force.
"""

import os
import platform
from hashlib import sha256
from typing import Any, Generic, Literal, TypeVar

import msgspec
from msgspec import Raw, Struct, field

from stateward._util.decoding import UNDECODABLE
from stateward.values import NULL

FORMAT = 2

Pin = tuple[str, int]
"""A key and a generation: one version of a fact."""

NEVER_WRITTEN = 2**62
"""In a run's pins, the generation of a proposed fact that had not landed when they were stored."""

FailedCall = tuple[str, str, str]
"""A call's path and digest, and the id of the step that another try of it carries on."""

RunStatus = Literal["running", "paused", "failed", "finished", "abandoned"]

WaitKind = Literal["approval", "question", "value", "sleep"]


def _null() -> Raw:
    return NULL


class Stored(Struct, frozen=True, omit_defaults=True, gc=False):
    """It holds only data, and so is in no cycle that the collector would have to look for."""


class Actor(Stored, frozen=True):
    """Who wrote a commit, by the writer's own account."""

    repository: str = ""
    workflow: str = ""
    run: str = ""
    attempt: str = ""
    job: str = ""
    user: str = ""
    machine: str = ""
    """The same for writers that share a clock."""
    person: str = ""
    """Who asked for it, where that is not the account in `user`."""
    agent: str = ""

    @classmethod
    def from_environment(cls) -> "Actor":
        names = ("REPOSITORY", "WORKFLOW", "RUN_ID", "RUN_ATTEMPT", "JOB")
        user = next(filter(None, map(os.environ.get, ("GITHUB_ACTOR", "USER", "USERNAME"))), "")
        if not user and hasattr(os, "getuid"):
            user = f"uid {os.getuid()}"
        values = [*(os.environ.get(f"GITHUB_{name}", "") for name in names), user]
        # Hosted runners share host names, though each job has a machine to itself.
        is_hosted = os.environ.get("RUNNER_ENVIRONMENT") == "github-hosted"
        machine = sha256(ascii([platform.node(), is_hosted and values]).encode()).hexdigest()[:8]
        values += [machine, *(os.environ.get(f"STATEWARD_{name}", "") for name in ("BY", "AGENT"))]
        return cls(*(value.encode(errors="replace").decode() for value in values))

    def __str__(self) -> str:
        job = "/".join(filter(None, (self.repository, self.workflow, self.job)))
        where = f"{job} run {self.run}.{self.attempt}" if self.run else job
        who = " via ".join(dict.fromkeys(filter(None, (self.person, self.user))))
        return f"{who} ({where})" if who and where else who or where


class Header(Stored, frozen=True):
    format: int
    store: str
    stream: str
    id: str
    position: int
    parent: str
    time: float
    actor: Actor
    digests: list[str]
    key: str = ""
    sealed_actor: bytes = b""
    """In a sealed commit, this stands for `actor`, which is stored empty."""


class Blob(Stored, frozen=True):
    name: str
    digest: str


# The log's own records.


class Genesis(Stored, frozen=True):
    """Begins the stream `meta`. Its header gives the store its id."""


class Keys(Stored, frozen=True):
    wrapped: bytes
    """The data key that seals from now on, under the user's key."""
    earlier: bytes
    """Every earlier data key, under that one."""


class Snapshot(Stored, frozen=True):
    """Stands for the commits up to `through`, whose last has this `hash`."""

    through: int
    hash: str
    live: list[Blob]
    history: list[list[Blob]]
    condemned: list[str]


class Applied(Stored, frozen=True):
    """For each session of a proposals file, its last entry that this stream has taken."""

    sessions: dict[str, int]


class Event(Stored, frozen=True):
    """Something for the audit. An integration's own stream holds only these."""

    name: str
    data: Raw = field(default_factory=_null)


# Memory.


class Surroundings(Stored, frozen=True):
    """The CRC-32 of lines near cited ones, nearest first. 0 stands for the file's start or end."""

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    headings: tuple[int, ...] = ()
    """The lines that they are indented under."""


class Citation(Stored, frozen=True):
    """A file, a folder or some lines, as they were when a fact was written."""

    path: str
    """From the repository's top. A folder's ends with a slash."""
    digest: str
    start: int = 0
    end: int = 0
    """The first and last line, counted from 1. Both are 0 for a whole file or folder."""
    text: str = ""
    """For the diff. Left out if it is long, holds a secret, or is in a file that git ignores."""
    file: str = ""
    """The digest of the file that the lines are in."""
    anchor: tuple[int, int] = (0, 0)
    """The offset and the CRC-32 of one of the lines."""
    surroundings: Surroundings = Surroundings()
    frame: int | None = None
    """If the lines are a whole indented block, the CRC-32 of the decorators above it."""
    twins: tuple[int, int] = (0, 0)
    elsewhere: tuple[int, int] = (0, 0)
    """For other copies in this file, and in other files: how many there were, and the highest
    percentage of the surroundings that one of them had."""

    def __str__(self) -> str:
        lines = f"#L{self.start}" + f"-L{self.end}" * (self.end > self.start)
        return self.path + lines * bool(self.start)


class Sighting(Stored, frozen=True):
    """Versions that a run or session had been given, beside those of the sighting `after`."""

    id: str
    pins: tuple[Pin, ...]
    after: str = ""
    owner: str = ""
    """A digest of the run's or session's name."""


class Fact(Stored, frozen=True):
    key: str
    generation: int
    value: Raw
    source: str
    source_version: str = ""
    expires_at: float | None = None
    tags: tuple[str, ...] = ()
    parents: tuple[Pin, ...] = ()
    agent: str = ""
    session: str = ""
    signature: str = ""
    contests: tuple[int, ...] = ()
    """Earlier generations that disagree with this one. While there are any, the key is held."""
    expected: int | None = None
    """The generation that the writer required."""
    pieces: tuple[tuple[int, int, int], ...] = ()
    """In place of a large value: a generation, its first piece, and the one after its last."""
    named: int | None = None
    """The first so many parents were named by the writer, the rest read. Format 1 does not say."""
    seen: str = ""
    """The id of the sighting that covers what else the writer had been given."""
    corrects: int = 0
    """The generation before this one, if it was withheld because something had changed."""
    cites: tuple[Citation, ...] = ()


class Piece(Stored, frozen=True):
    """Part of a large value's JSON. It came with this generation, and later ones may use it."""

    key: str
    generation: int
    number: int
    text: str


class Withdrawal(Stored, frozen=True):
    key: str
    generation: int
    cause: Literal["deleted", "expired", "erased", "withdrawn"]
    expected: int | None = None
    agent: str = ""
    reason: str = ""
    source: str = ""
    parents: tuple[Pin, ...] = ()
    seen: str = ""
    """An expired fact's own record is dropped, so these three take over from it."""


class Source(Stored, frozen=True):
    id: str
    status: Literal["active", "revoked", "ended", "expired"]
    expires_at: float | None = None
    reason: str = ""


class Governed(Stored, frozen=True):
    """Whether a client needs a policy in order to use the store's facts."""

    required: bool


# Runs.


class Holder(Stored, frozen=True):
    """The process that a run is alive with. The fields are as in `Intent`."""

    machine: str
    process: int
    born: int
    beats: bool = False
    """It writes a `Heartbeat` when it has nothing else to write."""


class RunState(Stored, frozen=True):
    """What `main` knows of a run."""

    stream: str
    epoch: int
    status: RunStatus
    started: float
    series: str = ""
    reason: str = ""
    message: str = ""
    remedy: str = ""
    command: str = ""
    head: tuple[int, str] = (0, "")
    steps: int = 0
    mirrored: bool = False
    """The run's own stream now has every result that was committed to `main`."""
    thinned: bool = False
    erasures: int = 0
    """How many have reached the run. Compaction drops the messages from before the last."""
    holder: Holder | None = None
    quiet: bool = False
    """It stopped with no effect, approval or question open, so an inbox need not read it."""
    worker: Actor | None = None
    """Who made the last attempt, if this record is another's work on the run's record."""
    ended: float = 0
    """When the run ended, if that was before such work."""
    skipped: bool = False
    """It has finished with an effect that was skipped."""


class Attempt(Stored, frozen=True):
    epoch: int
    upkeep: bool = False
    """It was begun to change the run's record, and not to run its code."""


class Origin(Stored, frozen=True):
    """The workflow that continues the run, as a trusted job saw it."""

    repository: str
    workflow: str
    """Its file's name."""
    ref: str
    event: str
    inputs: Raw
    """Those with which a dispatch finds the run."""
    payload: Raw = field(default_factory=_null)
    """The event's, unless that was a dispatch or a schedule."""


class Heartbeat(Stored, frozen=True):
    """The run's holder was alive at this commit's time."""


class Restart(Stored, frozen=True):
    """`resume` starts the run. With `by`, a person asks it to."""

    why: str
    by: str = ""
    sender: str = ""
    """The account that dispatches its workflow, unless that is a bot."""


class Output(Stored, frozen=True):
    """What the run's `main` returned. The fields are as in `Result`."""

    value: Raw
    relied: tuple[Pin, ...] = ()
    refused: str = ""


class Result(Stored, frozen=True):
    """A finished step or effect."""

    arguments: str
    value: Raw
    started: float
    seconds: float = 0
    effect: bool = False
    typed: bool = False
    """The value held a dataclass or a model."""
    relied: tuple[Pin, ...] = ()
    wrote: tuple[Pin, ...] = ()
    edits: tuple[tuple[str, str], ...] = ()
    """Sources that the step itself changed, with their new versions."""
    usage: Raw = field(default_factory=_null)
    settled_by: str = ""
    """`probe`, or the person who said that the effect was done."""
    erased: str = ""
    """The key whose erasure took the value."""
    occurrence: int = 0
    """Among equal calls, from 1. Format 1 has none."""
    turn: int = 0
    """Its place among the outcomes of calls that ran side by side."""
    awaited: bool = False
    refused: str = ""
    """Why the value of an effect, which was done, could not be stored."""
    held: str = ""
    """Six hex digits for each text or number that its function or an opaque argument held."""
    undone: Literal["", "skipped", "rejected"] = ""
    """The effect was not performed, and has a result only so that its run can go on."""


class Failure(Stored, frozen=True):
    """The error with which a step or an effect ended. Most fields are as in `Result`."""

    arguments: str
    error: Raw = field(default_factory=_null)
    summary: str = ""
    started: float = 0
    seconds: float = 0
    effect: bool = False
    relied: tuple[Pin, ...] = ()
    settled_by: str = ""
    erased: str = ""
    occurrence: int = 0
    turn: int = 0
    awaited: bool = False
    cancelled: bool = False
    doubt: bool = False
    """The error does not say whether the effect was done, and so is not its outcome."""
    repeats: int = 0
    """How many equal calls before this one had ended with no outcome, and so were this call."""
    hides: str = ""
    """A digest of the salt of the call's result, if the code got a cancellation in its place."""


class Call(Stored, frozen=True):
    """Says which call has this id, where no outcome does, or a person has renamed it."""

    arguments: str
    occurrence: int
    path: str = ""
    """The name that it has now."""
    key: str = ""
    """The idempotency key for another try."""
    awaited: bool = False


class Patch(Stored, frozen=True):
    """What `run.patched` answers in this run."""

    name: str
    applied: bool


class Checkpoint(Stored, frozen=True):
    """A change to `[value, managed fields]` since the checkpoint whose id is `base`."""

    id: str
    number: int
    delta: Raw
    base: str = ""
    counters: tuple[tuple[str, int], ...] = ()
    relied: tuple[Pin, ...] = ()
    failed: tuple[FailedCall, ...] = ()
    """The calls that have begun, or ceased, to wait for another try."""
    calls: tuple[tuple[str, str, int], ...] | None = None
    """For each path and digest whose count has changed, how many such calls were made."""


class Intent(Stored, frozen=True):
    """An effect is about to start."""

    arguments: str
    key: str
    deadline: float
    machine: str
    process: int
    stopped: str = ""
    """The error with which its holder gave up, not knowing the outcome."""
    born: int = 0
    """When the process started, by its machine's count, while it waits for the effect."""
    occurrence: int = 0
    awaited: bool = False
    shown: str = ""
    """Its arguments, in words and without secrets."""
    relied: tuple[Pin, ...] = ()
    """What the unfinished steps round it have read."""
    held: str = ""


class Forget(Stored, frozen=True):
    """Takes steps and checkpoints out of replay."""

    reason: str
    steps: tuple[str, ...] = ()
    checkpoints: tuple[int, ...] = ()
    by: str = ""
    attachments: tuple[str, ...] = ()
    touched: tuple[Pin, ...] = ()
    """Facts that the forgotten work read or wrote, and which what remains may still hold."""
    failures: tuple[str, ...] = ()
    """Calls of which only the failure is forgotten."""
    loose: tuple[str, ...] = ()
    """Calls that stay, but that a replay need not come to."""
    had: tuple[tuple[Pin, int], ...] = ()
    """Each fact that the forgotten work had, with the position from which the run had it."""
    hidden: tuple[str, ...] = ()
    """The stand-ins for the parts of names that are erased."""
    dropped: tuple[str, ...] = ()
    """A digest of the salt of each record that is erased with them."""


class Attachment(Stored, frozen=True):
    ref: str
    blob: Blob | None = None
    data: bytes = b""
    """Only in a proposals file, which has no blobs."""
    lender: str = ""
    """An earlier run of the series, which holds the data under the same `ref`."""

    def content(self) -> bytes:
        """`data`, also where a proposals file's reader has left it on disk."""
        return self.data


class Proposal(Stored, frozen=True):
    """An effect that a read-only job asks for."""

    kind: str
    arguments: Raw
    relied: tuple[Pin, ...] = ()
    occurrence: int = 0


class Approval(Stored, frozen=True):
    """A wait, and once it is over, how it ended."""

    action: Raw
    """What is to be approved, the question, the value's name, or the seconds to sleep."""
    expires_at: float
    """0 is never."""
    answer: Literal["", "approved", "rejected", "ended", "timed_out"] = ""
    by: str = ""
    comment: str = ""
    used: bool = False
    occurrence: int = 0
    wait: WaitKind = "approval"
    took: str = ""
    """The salt of the `Sent` that ended it."""


class Sent(Stored, frozen=True):
    """A value for the next wait of this `name`, or the answer `to` one question, by its id."""

    name: str
    value: Raw
    by: str
    to: str = ""


KINDS: dict[str, type[Stored]] = {
    "genesis": Genesis,
    "keys": Keys,
    "snapshot": Snapshot,
    "applied": Applied,
    "event": Event,
    "fact": Fact,
    "piece": Piece,
    "sighting": Sighting,
    "withdrawal": Withdrawal,
    "source": Source,
    "policy": Governed,
    "run": RunState,
    "attempt": Attempt,
    "tool_output": Result,
    "partial_result": Result,
    "failure": Failure,
    "call": Call,
    "patch": Patch,
    "agent_context": Checkpoint,
    "intent": Intent,
    "forget": Forget,
    "attachment": Attachment,
    "proposal": Proposal,
    "approval": Approval,
    "sent": Sent,
    "output": Output,
    "restart": Restart,
    "heartbeat": Heartbeat,
    "origin": Origin,
}
_NAMES = {payload: name for name, payload in KINDS.items()}
_DECODERS: dict[str, msgspec.json.Decoder[Any]] = {}

P = TypeVar("P", bound=Stored, covariant=True)


class Envelope(Struct):
    state_type: str
    workflow_run_id: str
    step_id: str
    payload: Raw
    salt: str


_ENVELOPE = msgspec.json.Decoder(Envelope)
_UNCOMMITTED = Header(FORMAT, "", "", "", 0, "", 0, Actor(), [])


class Record(Generic[P]):
    """The salt makes the digest unguessable once the payload is gone, and tells records apart."""

    __slots__ = ("header", "kind", "payload", "run", "salt", "step")

    def __init__(
        self, payload: P, run: str = "", step: str = "", kind: str = "", salt: str = ""
    ) -> None:
        self.payload = payload
        self.run = run
        self.step = step
        self.kind = kind or _NAMES[type(payload)]
        self.salt = salt or os.urandom(16).hex()
        self.header = _UNCOMMITTED

    @property
    def agent(self) -> str:
        """One commit can hold the writes of several agents, so a record's own word comes first."""
        return getattr(self.payload, "agent", "") or self.header.actor.agent

    def encode(self) -> bytes:
        payload = Raw(msgspec.json.encode(self.payload))
        return msgspec.json.encode(Envelope(self.kind, self.run, self.step, payload, self.salt))


def decode_record(line: bytes | Raw) -> Record[Any]:
    """Raises `ValueError` for what is not a record that this version knows."""
    try:
        envelope = _ENVELOPE.decode(line)
        kind = envelope.state_type
        if kind not in _DECODERS:
            if kind not in KINDS:
                raise ValueError(f"the record kind {kind[:40]!r} is unknown; upgrade Stateward")
            _DECODERS[kind] = msgspec.json.Decoder(KINDS[kind])
        payload = _DECODERS[kind].decode(envelope.payload)
    except UNDECODABLE as error:
        raise ValueError(f"a record is malformed ({error})") from error
    return Record(payload, envelope.workflow_run_id, envelope.step_id, kind, envelope.salt)
