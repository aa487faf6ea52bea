"""Effects by name, which a read-only job can ask for and a trusted one performs."""

import shlex
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from stateward.errors import InvalidInputError
from stateward.log.records import Proposal
from stateward.runs.calls import Caller
from stateward.runs.effects import Effect
from stateward.runs.steps import Call, Steps
from stateward.values import dumps, fingerprint, loads


class EffectKind(Struct, frozen=True):
    """`perform` and `probe` are called as `f(arguments, idempotency_key=...)`.

    `arguments` is a dataclass or a msgspec Struct. What a proposal holds is checked against it.
    """

    name: str
    arguments: type
    perform: Callable[..., Any]
    probe: Callable[..., Any] | None = None
    idempotent: bool = False
    timeout: float | None = None

    def check(self, arguments: Any) -> Any:
        try:
            return msgspec.convert(arguments, self.arguments, builtin_types=(bytes,))
        except msgspec.ValidationError as error:
            raise InvalidInputError(f"The arguments of {self.name!r} are wrong: {error}") from error


class Receipt:
    """Stands for a proposed effect."""

    def __init__(self, steps: Steps, step: str, digest: str) -> None:
        self.step = step
        self._steps = steps
        self._digest = digest

    @property
    def done(self) -> bool:
        return self.step in self._steps.attempt.fold.results

    @property
    def result(self) -> Any:
        """In a read-only job, asking for this pauses the run until the effect is applied."""
        steps = self._steps
        if result := steps.recorded(steps.frame(), self.step, self._digest, effect=True):
            return loads(result.value)
        journal = steps.attempt.log.journal
        apply = shlex.join(["stateward", "apply", journal.path if journal else "FILE"])
        what = f"it needs the result of {self.step!r}, which is only proposed."
        raise steps.advice.pause("proposed", what, f"In a trusted job:\n  {apply}")


def digest_of(proposal: Proposal) -> str:
    return fingerprint([proposal.kind, loads(proposal.arguments)])


def propose(
    steps: Steps, name: str, kind: str, arguments: Any, kinds: Callable[[str], EffectKind]
) -> Receipt:
    attempt, frame = steps.attempt, steps.frame()
    proposal = Proposal(kind, dumps(arguments))
    digest = digest_of(proposal)
    if not attempt.log.journal:
        known = kinds(kind)
        known.check(loads(proposal.arguments))
        with frame.allocating(name, digest) as step:
            perform(steps, name, step, known, proposal)
        return Receipt(steps, step, digest)
    # A kind of the user's own need only be known to the job that applies it.
    with suppress(UnknownKindError):
        kinds(kind).check(loads(proposal.arguments))
    with frame.allocating(name, digest) as step:
        if steps.recorded(frame, step, digest, effect=True):
            return Receipt(steps, step, digest)
        if not (earlier := attempt.fold.proposals.get(step)):
            steps.begin(step)
            steps.require_standing(steps.reliance.given, strong=True)
            relying = replace(proposal, relied=tuple(steps.reliance.given))
            attempt.record(attempt.make(relying, step), critical=True)
        elif digest_of(earlier.payload) != digest:
            raise steps.advice.redo("changed", f"{step!r} was proposed with other arguments.", step)
    return Receipt(steps, step, digest)


def perform(
    steps: Steps,
    name: str,
    step: str,
    kind: EffectKind,
    proposal: Proposal,
    guard: Callable[[], None] | None = None,
) -> Any:
    call = Call(
        frame=steps.frame(),
        name=name,
        step=step,
        digest=digest_of(proposal),
        function=kind.perform,
        args=[kind.check(loads(proposal.arguments))],
        kwargs={},
        caller=Caller(step, kind.timeout),
        returns=Any,
    )
    return Effect(steps, call, kind.probe, kind.idempotent, kind.timeout, guard).run()


class UnknownKindError(InvalidInputError):
    pass
