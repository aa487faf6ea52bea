"""Keeps what was learned in governed memory, so that revoking its source withdraws it."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from stateward._observe.telemetry import logger
from stateward._util.decoding import UNDECODABLE
from stateward._util.extras import needs
from stateward.agent.learn.examples import Example, pick_examples
from stateward.agent.learn.history import Issue, labelled
from stateward.errors import InvalidInputError, StateNotFoundError, StateRefusedError
from stateward.log.notes import left_undone
from stateward.memory.client import gate_of
from stateward.memory.session import Session
from stateward.runs.attempt import Attempt

if TYPE_CHECKING:
    from stateward.agent.learn.classifier import Classifier, Prediction
    from stateward.memory.client import GovernedStateClient
    from stateward.memory.types import GovernedState

log = logger("agent")

CLASSIFIER = "agent:learned:classifier"
EXAMPLES = "agent:learned:examples"
DECISIONS = "agent:decision:"

_MAX_EXAMPLES = 500

T = TypeVar("T")


class Learned(NamedTuple):
    classifier: "Classifier"
    source: str
    issues: int
    corrections: int


class _Decision(msgspec.Struct, frozen=True):
    example: Example
    label: str  # the agent's answer, whatever became of it
    choices: list[str]

    def judged_by(self, issue: Issue) -> Example | None:
        """The decision as the issue's labels now show it, or None if they show none."""
        choices = {name.casefold() for name in [*self.choices, self.label]}
        now = tuple(name for name in issue.labels if name.casefold() in choices)
        stands = self.label.casefold() in {name.casefold() for name in now}
        return (
            Example.of(replace(issue, labels=now), None if stands else self.label) if now else None
        )


def learn(
    memory: "GovernedStateClient",
    issues: Sequence[Issue],
    *,
    only: Collection[str] = (),
    source: str | None = None,
) -> Learned:
    """Trains on the issues and the recorded corrections, and replaces what was learned before."""
    with needs("learn", "Learning"):
        from stateward.agent.learn.training import train

    current = {issue.number: issue for issue in issues}
    corrections, parents = {}, []
    for fact, decision in _decisions(memory):
        example = decision.example
        issue = current.get(example.number) or Issue(example.number, example.title, example.excerpt)
        seen = decision.judged_by(issue)
        if seen and seen.corrected_from and _was_given(memory, fact):
            corrections[issue.number] = seen
        elif example.corrected_from:  # the history is older than the correction
            others = (name for name in issue.labels if name.casefold() != decision.label.casefold())
            current[issue.number] = replace(issue, labels=(*example.labels, *others))
            corrections[issue.number] = example
        else:
            continue
        parents.append(fact)

    others_kept = (issue for issue in issues if issue.number not in corrections)
    history = labelled([*others_kept, *(current[number] for number in corrections)], only)
    classifier = train(history)
    plain = (Example.of(i) for i in history[:_MAX_EXAMPLES] if i.number not in corrections)
    examples = [*corrections.values(), *plain][:_MAX_EXAMPLES]
    # Revocation is for ever, so each history is a source of its own.
    source = source or f"history-{hashlib.sha256(msgspec.json.encode(history)).hexdigest()[:12]}"
    session = Session(gate_of(memory))
    session.read = [(fact.key, fact.metadata.generation_id) for fact in parents]
    with session.active():  # Only read, so that a later correction does not withhold these.
        memory.put(EXAMPLES, _plain(examples), source=source)
        memory.put(CLASSIFIER, classifier.to_value(), source=source)
    return Learned(classifier, source, len(history), len(corrections))


def load_classifier(memory: "GovernedStateClient") -> "Classifier":
    try:
        value = memory.release_state_for_use(CLASSIFIER).value
    except StateNotFoundError as error:
        raise StateNotFoundError(
            "Nothing has been learned in this store. Run `stateward agent learn` first."
        ) from error
    with needs("learn", "The classifier"):
        from stateward.agent.learn.classifier import Classifier
    return Classifier.from_value(value)


def suggest(
    memory: "GovernedStateClient", issue: Issue, *, among: Collection[str] | None = None
) -> "Prediction | None":
    """The classifier's answer, or None if no classifier may be used. Act only if it is `sure`."""
    try:
        classifier = load_classifier(memory)
    except StateNotFoundError:
        return None
    except (StateRefusedError, InvalidInputError) as error:
        log.warning("Going on without the classifier: %s", error)
        return None
    return next(iter(classifier.classify([issue], among=among)), None)


def similar_examples(
    memory: "GovernedStateClient",
    issue: Issue,
    *,
    among: Collection[str] | None = None,
    count: int = 4,
) -> list[Example]:
    """Past decisions on issues like this one, with maintainers' corrections favoured."""
    facts = memory.list_states(EXAMPLES)
    pool = {each.number: each for fact in facts for each in _read(fact, list[Example]) or ()}
    unchecked = {}
    for fact, decision in _decisions(memory):
        example = decision.example
        if example.corrected_from:
            pool[example.number] = example
        elif example.number not in pool:
            pool[example.number], unchecked[example.number] = example, fact
    while True:  # Each check reads a run, so only those that would be shown are checked.
        picked = pick_examples(issue, pool.values(), count, among)
        numbers = [each.number for each in picked if each.number in unchecked]
        if not (void := [n for n in numbers if not _was_given(memory, unchecked.pop(n))]):
            return picked
        for number in void:
            del pool[number]


def record_decision(
    memory: "GovernedStateClient", issue: Issue, label: str, *, among: Iterable[str], source: str
) -> None:
    """Remembers that the agent gave the issue `label`, having chosen it from `among`."""
    decision = _Decision(Example.of(replace(issue, labels=(label,))), label, list(among))
    memory.put(f"{DECISIONS}{issue.number}", _plain(decision), source=source)


def record_correction(memory: "GovernedStateClient", issue: Issue, *, source: str) -> bool:
    """Takes an issue with its present labels. True if they overturn or restore a decision."""
    key = f"{DECISIONS}{issue.number}"
    try:
        decision = _read(fact := memory.release_state_for_use(key), _Decision)
    except (StateNotFoundError, StateRefusedError):
        return False
    if decision is None or (seen := decision.judged_by(issue)) is None:
        return False
    before = decision.example
    if not (seen.corrected_from or before.corrected_from) or seen.labels == before.labels:
        return False
    if not _was_given(memory, fact):
        return False
    memory.put(key, _plain(replace(decision, example=seen)), source=source)
    return True


def _was_given(memory: "GovernedStateClient", decision: "GovernedState") -> bool:
    """A read-only job notes its label before `apply` gives it, skips it, or has it rejected."""
    fold = Attempt(gate_of(memory), decision.metadata.source_id.removeprefix("run:")).fold
    steps = (step for step, record in fold.proposals.items() if record.payload.kind == "label")
    return all((done := fold.results.get(s)) and not left_undone(done.payload) for s in steps)


def _decisions(memory: "GovernedStateClient") -> list[tuple["GovernedState", _Decision]]:
    found = ((fact, _read(fact, _Decision)) for fact in memory.list_states(DECISIONS))
    return [(fact, decision) for fact, decision in found if decision]


def _read(fact: "GovernedState", shape: type[T]) -> T | None:
    try:
        return msgspec.convert(fact.value, shape)
    except UNDECODABLE as error:
        log.warning("Ignoring the fact %r: %s", fact.key, error)
        return None


def _plain(value: object) -> Any:
    return msgspec.to_builtins(value)
