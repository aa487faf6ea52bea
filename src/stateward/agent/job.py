"""One run of one task, as its tools see it."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from stateward._util.clock import seconds
from stateward._util.redact import summary
from stateward.agent.checkout import Checkout
from stateward.agent.events import Event
from stateward.agent.guard import Allowlist, CommandRunner
from stateward.agent.model import Model
from stateward.agent.spending import Spending
from stateward.agent.task import OWN_KEYS, Task
from stateward.errors import (
    InvalidInputError,
    RunFencedError,
    RunPausedError,
    StateAccessDeniedError,
    StateRefusedError,
    StateUnavailableError,
)
from stateward.memory.client import finder
from stateward.memory.search.finder import Finder
from stateward.memory.types import AgentContext, GovernedState
from stateward.proposals.kinds.conditions import SKIPPED
from stateward.proposals.kinds.repository import Repository
from stateward.runs.internal import InternalRun
from stateward.values import loads


@dataclass
class Job:
    run: InternalRun
    task: Task
    event: Event
    model: Model
    checkout: Checkout
    spending: Spending
    needs_approval: frozenset[str] = frozenset()
    read_only: bool = False
    dry_run: bool = False
    left_out: frozenset[str] = frozenset()
    """The keys under `memory.needs` that are for other runs."""

    @cached_property
    def repository(self) -> Repository:
        return Repository()

    @cached_property
    def commands(self) -> CommandRunner:
        shell = self.task.shell
        runner = partial(
            CommandRunner,
            self.checkout.workspace,
            Allowlist(shell.allow),
            timeout=seconds(shell.timeout),
            readable=shell.readable,
        )
        try:
            return runner(sandbox="off" if shell.sandbox in ("off", False) else "required")
        except StateAccessDeniedError:
            if self.dry_run and shell.sandbox == "auto":
                return runner(sandbox="off")  # Without a sandbox, a dry run skips its commands.
            raise

    @property
    def number(self) -> int:
        """Of the issue or pull request that started the run: the only one that it may change."""
        if not self.event.number:
            raise InvalidInputError("This run is not about an issue or a pull request.")
        return self.event.number

    @property
    def caller(self) -> AgentContext:
        return AgentContext(self.task.name)

    @property
    def source(self) -> str:
        """Revoking it withdraws all that this run wrote."""
        return f"run:{self.run.id}"

    def facts(self, prefix: str = "") -> list[GovernedState]:
        """The released facts under a prefix, of those that the task may read."""
        found, most = {}, 200 + len(self.left_out)
        for narrower in self.readable(prefix):
            listed = self.run.memory.list_states(narrower, limit=most, context=self.caller)
            found.update({f.key: f for f in listed if self._is_shown(f.key)})
        return list(found.values())

    def own_fact(self, key: str) -> GovernedState | None:
        """None also if it is withheld: revoking a run has its work done anew."""
        with suppress(StateRefusedError):
            return self.run.memory.get_state(key)
        return None

    def is_unsaid(self, fact: GovernedState, kind: str, version: str) -> bool:
        """Whether the run that wrote `fact` has posted no `kind`, and will not at this `version`.

        A read-only job notes what it has dealt with before anything is posted.
        """
        fold = self.run.attempt.other(fact.metadata.source_id.removeprefix("run:")).fold
        for step, record in fold.proposals.items():
            if record.payload.kind == kind:
                if result := fold.results.get(step):
                    return result.payload.undone == "skipped"
                asked = loads(record.payload.arguments).get("only_if", {})
                return bool(asked.get("version", version) != version)
        return False

    def readable(self, prefix: str = "") -> tuple[str, ...]:
        """The parts of a prefix that the task may read. Reading more would make the run rely on
        facts that are then left out."""
        pairs = (sorted((allowed, prefix), key=len) for allowed in self.task.read_prefixes)
        parts = (longer for shorter, longer in pairs if longer.startswith(shorter))
        return tuple(part for part in parts if not part.startswith(OWN_KEYS))

    def finder(self, prefixes: Sequence[str], without: Collection[str] = ()) -> Finder:
        def wanted(key: str, _: Any) -> bool:
            return self._is_shown(key) and key not in without

        return finder(self.run.memory, self.caller, tuple(prefixes), wanted)

    def _is_shown(self, key: str) -> bool:
        return not (key.startswith(OWN_KEYS) or key in self.left_out)

    def act(self, kind: str, arguments: dict[str, Any]) -> Any:
        """Performs an effect, or in a read-only job proposes it."""
        if kind in self.needs_approval and not self.read_only:  # There, `apply` asks.
            self.run.approval(f"approve:{kind}", {"kind": kind, "arguments": arguments})
        try:
            receipt = self.run.propose(kind, kind, arguments)
        except (RunFencedError, RunPausedError, StateUnavailableError):
            raise
        except Exception as error:
            # Told that it failed, a model would try again, and it may have been done.
            if intent := next(iter(self.run.attempt.fold.intents.values()), None):
                why = f"It failed with {summary(error)}"
                raise self.run.advice.in_doubt(intent, why) from error
            raise
        return receipt.result if receipt.done else {"proposed": "It is done after this run ends."}

    def close(self) -> None:
        if "repository" in vars(self):
            self.repository.client.close()


def why_skipped(result: Any) -> str:
    return str(result.get(SKIPPED, "")) if isinstance(result, dict) else ""
