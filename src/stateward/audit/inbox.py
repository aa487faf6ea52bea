"""What waits for a person, in the whole store.

A run that has only failed or paused is not here: the list of runs has it.
"""

import shlex
from collections.abc import Iterator
from itertools import chain, count, islice

from stateward.audit.entries import moment
from stateward.audit.model import Waiting
from stateward.audit.run import asks_of, waiting_for
from stateward.engine import Engine
from stateward.errors import StateAccessDeniedError, StateIntegrityError
from stateward.memory.index import NEWEST_FIRST
from stateward.memory.survey import Survey
from stateward.memory.types import AgentContext
from stateward.runs.fold import RunFold
from stateward.runs.standing import Need, Standing

_BATCH = 50

_Asked = tuple[Standing, Need, RunFold]


class Inbox:
    def __init__(self, engine: Engine, context: AgentContext) -> None:
        self._engine, self._context = engine, context

    def items(
        self, offset: int = 0, limit: int | None = None, *, values: bool = False
    ) -> list[Waiting]:
        """Those of runs, the most recently changed first, and then the held keys."""
        self._engine.gate.catch_up()
        found: Iterator[_Asked | Waiting] = chain(self._needs(), self._conflicts())
        page = islice(found, offset, limit and offset + limit)
        return [each if isinstance(each, Waiting) else self._item(*each, values) for each in page]

    def _item(self, run: Standing, need: Need, fold: RunFold, values: bool) -> Waiting:
        shown = self._engine.runs.disclosure(run.row, fold, "request", self._context)
        return waiting_for(run, need, shown if values else None)

    def _needs(self) -> Iterator[_Asked]:
        engine = self._engine
        for start in count(0, _BATCH):
            with engine.main.lock:
                rows = engine.main.fold.runs_where(f"may_wait = 1 {NEWEST_FIRST}", _BATCH, start)
            folds = engine.runs.glances.folds(rows)
            for row in rows:
                try:
                    fold = folds.get(row.name) or engine.runs.glances.fold(row)
                    run = engine.runs.standing(row, fold, self._context)
                except StateIntegrityError:
                    continue  # Nothing in it can be settled. The list of runs says why.
                yield from ((run, need, fold) for need in asks_of(run))
            if len(rows) < _BATCH:
                return

    def _conflicts(self) -> Iterator[Waiting]:
        engine = self._engine
        try:
            survey = Survey(engine.gate, self._context)
        except StateAccessDeniedError:  # An invalid policy denies every key, but not the runs.
            return
        for found in survey.findings(held=True):
            if not (sources := list(found.rivals)):
                continue
            assert found.created_at
            key = shlex.join(["--", found.key] if found.key.startswith("-") else [found.key])
            yield Waiting(
                kind="conflict",
                summary=f"The sources {sources} disagree on {found.key!r}."
                if found.status == "held"
                else f"The newest value of {found.key!r} is withheld. "
                f"That of {sources} is still valid.",
                since=moment(found.created_at.timestamp()),
                commands=[
                    f"stateward state resolve{engine.options} --source {shlex.quote(source)} {key}"
                    for source in sources
                ],
                key=found.key,
                sources=sources,
            )
