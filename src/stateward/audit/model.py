"""What the audit reports, as plain data.

This file is the JSON that `audit` and `logs` print: a field may be added, and never changed or
removed. Every text in it may be a user's or a model's.
"""

from typing import Any, Literal

import msgspec
from msgspec import Struct, field

Level = Literal["info", "warning", "error"]
Kind = Literal[
    "attempt",
    "status",
    "step",
    "effect",
    "checkpoint",
    "proposal",
    "approval",
    "forget",
    "fact",
    "source",
    "released",
    "refused",
    "transfer",
    "transaction",
    "event",
    "upkeep",
]


class Entry(Struct, kw_only=True):
    """One line of a timeline."""

    time: str
    kind: Kind
    summary: str
    """What happened, in words. It never holds a stored value."""
    level: Level = "info"
    run: str = ""
    attempt: int = 0
    step: str = ""
    key: str = ""
    generation: int = 0
    source: str = ""
    actor: str = ""
    """The person, the account and the workflow."""
    agent: str = ""
    stream: str = ""
    position: int = 0
    """Of its commit. A proposal that was not applied yet has none."""
    seconds: float = 0
    began: float = 0
    """Of a call that was timed by itself, in seconds since 1970."""
    outside: bool = False
    """A person or another program said it of the run, and not an attempt."""
    model: str = ""
    input_tokens: int = 0
    output_tokens: int = 0
    value: Any = None
    """Only if values were asked for, and the gate lets this one out."""
    withheld: str = ""
    """Why a value that was asked for is not there."""


class Saved(Struct):
    """Finished work that resuming reused, and that starting again would have repeated."""

    steps: int = 0
    seconds: float = 0
    input_tokens: int = 0
    output_tokens: int = 0


class AttemptSummary(Struct, kw_only=True):
    number: int
    started_at: str
    ended_at: str
    """The time of its last record."""
    actor: str
    repository: str = ""
    workflow_run_id: str = ""
    outcome: str = "running"
    """A run's status; `superseded` if it recorded no end; `upkeep` if it only tidied the run;
    `unknown` if an erasure may have taken the record of its end."""
    reason: str = ""
    steps: int = 0
    partial: bool = False
    """`gc` or an erasure has dropped steps that may be its own, so its counts may be too low."""
    saved: Saved = field(default_factory=Saved)


class RunSummary(Struct, kw_only=True):
    id: str
    series: str
    status: str
    reason: str
    message: str
    remedy: str
    """What to type next. Only a run that has ended has none."""
    steps: int
    attempt: int
    started_at: str
    updated_at: str
    """When it ended, or else when anything was last recorded of it."""
    holder: str = ""
    """Of a running run: `alive`, `gone` or `unknown`."""
    needs: list[str] = []
    """The kinds of what only a person can settle."""
    waiting_for: list[str] = []
    due: str = ""
    """Why `resume --due` would start it now."""
    due_at: str = ""


class FactUse(Struct, kw_only=True):
    """A fact that the run was given or wrote, and the gate's verdict on it today."""

    key: str
    generation: int
    use: Literal["read", "wrote", "deleted"]
    step: str
    source: str
    status: str
    reason: str = ""


class EffectSummary(Struct, kw_only=True):
    step: str
    status: Literal["done", "running", "in_doubt", "proposed", "not_done"]
    time: str
    settled_by: str = ""


class ModelUse(Struct):
    model: str
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0


class Waiting(Struct, kw_only=True):
    """Something that only a person can settle."""

    kind: Literal["approval", "question", "in_doubt", "expired", "stuck", "transaction", "conflict"]
    summary: str
    since: str
    commands: list[str]
    """Each of these settles it, one way or the other."""
    run: str = ""
    step: str = ""
    id: str = ""
    """Of an approval, or of the try of an effect that is in doubt."""
    expires_at: str = ""
    arguments: str = ""
    idempotency_key: str = ""
    """With `arguments`, what to look up for an effect in doubt."""
    key: str = ""
    sources: list[str] = []
    value: Any = None
    """The action to approve, or the question, if values were asked for."""
    withheld: str = ""


class Transfer(Struct, kw_only=True):
    transaction: str
    name: str
    source: str
    target: str
    side: str
    kind: str
    round: int = 1
    time: str = ""
    digest: str = ""
    bytes: int = 0
    transport: str = ""
    by_reference: bool = False
    outcome: str = ""
    detail: str = ""
    note: str = ""


class Target(Struct, kw_only=True):
    name: str
    repository: str
    needs: list[str] = []
    status: str
    detail: str = ""
    to_undo: bool = False
    """Its change was made, and the transaction has turned back."""


class Transaction(Struct, kw_only=True):
    """In a target's store it has only that target's transfers, and no `targets`."""

    id: str
    run: str
    orchestrator: str = ""
    status: str = ""
    reason: str = ""
    cause: str = ""
    """Why it turned back."""
    targets: list[Target] = []
    transfers: list[Transfer] = []


class Chain(Struct, kw_only=True):
    verdict: Literal["intact", "damaged", "unchecked"]
    scope: Literal["run", "store"]
    head: str = ""
    """Of `main`. Keep it, and pass it to a later `verify`."""
    commits: int = 0
    problem: str = ""


class WorkflowRun(Struct, kw_only=True):
    """What gh-aw downloaded about one workflow run."""

    id: str
    workflow: str = ""
    repository: str = ""
    conclusion: str = ""
    url: str = ""
    engine: str = ""
    model: str = ""
    tokens: int = 0
    turns: int = 0
    safe_outputs: dict[str, int] = {}
    runs: list[str] = []
    """Our runs that it worked on."""


class VersionSummary(Struct, kw_only=True):
    """One version of a fact, or the removal of its key, and the gate's verdict today."""

    key: str
    generation: int
    verdict: str
    reason: str = ""
    withheld_by: tuple[str, int] | None = None
    removal: bool = False
    current: bool = False
    source: str = ""
    cites: list[str] = []
    time: str
    actor: str = ""
    agent: str = ""
    run: str = ""
    value: Any = None
    """Only if values were asked for, and the verdict is `released`."""


class Reading(Struct, kw_only=True):
    generation: int
    time: str
    run: str = ""
    step: str = ""
    actor: str = ""
    agent: str = ""
    effects: list[str] = []
    """Those that the run began afterwards."""


class Story(Struct, kw_only=True):
    """All that the store knows of one key."""

    key: str
    today: VersionSummary
    versions: list[VersionSummary]
    rests_on: list[VersionSummary]
    derived: list[VersionSummary]
    readers: list[Reading] = []
    unread_runs: list[str] = []
    """Runs whose record is no longer whole, and which may have read it too."""
    timeline: list[Entry] = []
    """With what happened to its sources, and to the facts above and below it."""
    omitted: int = 0


class Report(Struct, kw_only=True):
    """Of one run if `run` is set, and otherwise of the store."""

    schema: int = 1
    run: RunSummary | None = None
    chain: Chain
    waiting: list[Waiting] = []
    attempts: list[AttemptSummary] = []
    saved: Saved = field(default_factory=Saved)
    models: list[ModelUse] = []
    effects: list[EffectSummary] = []
    facts: list[FactUse] = []
    counts: dict[str, int] = {}
    """Of the store's runs, by status."""
    runs: list[RunSummary] = []
    transactions: list[Transaction] = []
    transaction_count: int = 0
    """How many the store has."""
    workflow_runs: list[WorkflowRun] = []
    timeline: list[Entry] = []
    omitted: int = 0
    """Earlier entries that the limit left out."""
    filter: str = ""
    """The options that narrowed the timeline."""
    story: Story | None = None
    """If `--key` names one key."""
    left_out: list[str] = []
    """In words, what the report does not have."""


def plain(part: object) -> Any:
    """Dicts and lists, for `to_json`. A stored value stays as it is, bytes included."""
    if isinstance(part, Struct):
        if type(part) is Entry:  # It is flat, and there may be millions.
            return msgspec.structs.asdict(part)
        fields = msgspec.structs.asdict(part).items()
        return {name: item if name == "value" else plain(item) for name, item in fields}
    return [plain(item) for item in part] if isinstance(part, list) else part
