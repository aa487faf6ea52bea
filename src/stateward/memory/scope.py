"""How a run learns what memory did inside it, with no bookkeeping by its code."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Protocol

from stateward.errors import StatewardError
from stateward.log.records import Pin
from stateward.memory.gate import Gate
from stateward.memory.seen import Seen
from stateward.memory.writes import Batch, Change, Write


class Scope(Protocol):
    @property
    def gate(self) -> Gate: ...

    @property
    def run_id(self) -> str: ...

    @property
    def batch(self) -> Batch | None:
        """The writes that will be committed when the step ends."""

    @property
    def edits(self) -> dict[str, set[str]]:
        """The versions that the run itself gave to live sources."""

    @property
    def seen(self) -> Seen: ...

    def released(self, pin: Pin, sources: Sequence[str]) -> None:
        """`sources` are the live sources that the fact depends on."""

    def note_edits(self) -> None:
        """Adds to `edits` what the running step has changed so far."""

    def refused(self, key: str, error: StatewardError) -> None: ...

    def write(self, writes: Sequence[Write]) -> list[Change]: ...


current: ContextVar[Scope | None] = ContextVar("stateward_scope", default=None)


def scope_of(gate: Gate) -> Scope | None:
    scope = current.get()
    return scope if scope and scope.gate is gate else None
