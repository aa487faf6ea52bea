"""The parts of one round of upkeep in a repository on GitHub."""

from collections.abc import Callable, Iterator

from stateward import config
from stateward.engine import Engine
from stateward.errors import InvalidInputError
from stateward.github.attempts import Workflows
from stateward.log.entries import Table
from stateward.memory.types import AgentContext
from stateward.proposals.apply import Application, Report
from stateward.proposals.checks import Rules
from stateward.proposals.kinds.repository import Repository
from stateward.upkeep import due
from stateward.upkeep.gc import Collected, gc
from stateward.upkeep.issue import entries
from stateward.upkeep.lost import Lost
from stateward.upkeep.restarts import Restarts, continue_soon, outdated

_DAY = 86400
_GC_EVERY, _GC_SPARES = 7 * _DAY, 30 * _DAY


class Tending:
    def __init__(self, engine: Engine, repository: Repository, tell: Callable[[str], None]) -> None:
        self._engine, self._repository = engine, repository
        self.workflows = Workflows(repository.client)
        self._restarts = Restarts(engine.runs, self.workflows, tell)
        self._lost = Lost(engine, self.workflows, tell)

    def perform_settled(self, finish: Callable[[str], bool]) -> Iterator[Report]:
        """Performs the proposals that waited for a person, where this job knows their kinds.

        `finish` ends a run that has no code left to run, and says whether it did.
        """
        runs = self._engine.runs
        rules = config.section(self._engine.config.proposals, Rules, "proposals")
        for run in due.open_runs(runs):
            name = run.row.name
            if not (run.due and run.status == "paused" and run.reason in ("approval", "in_doubt")):
                continue
            is_ours = run.row.actor.repository.lower() in ("", self._repository.name.lower())
            if not (is_ours and self._can_perform(name)) or not due.claim(runs, name):
                continue
            again = f"stateward upkeep{self._engine.options}"
            report = Application(runs, rules, AgentContext(), command=again).carry_on(name)
            if [each.reason for each in report.runs] == ["proposed"] and not finish(name):
                continue_soon(runs, name, "its effects were performed")
            if number := outdated(runs, runs.row(name)):
                self._restarts.start_anew(name, number)
            yield report

    def _can_perform(self, name: str) -> bool:
        """Otherwise the run's own workflow is started, whose apply job can."""
        attempt = self._engine.runs.read(name)
        try:
            kinds = [self._engine.kinds(r.payload.kind) for r in attempt.fold.unperformed()]
        except InvalidInputError:
            return False
        return bool(kinds)

    def continue_due(self, *, series: str = "", patience: float = 0) -> bool:
        """Returns whether any workflow was started."""
        if not series:
            self._lost.recover()
            self._restarts.start_owed()
        self._restarts.busy |= self._lost.restarted
        self._restarts.start_due(series=series, patience=patience)
        return bool(self._restarts.busy or self._restarts.started)

    def entries(self) -> Iterator[entries.Entry]:
        yield from entries.of_runs(self._engine.runs, self._repository, self._restarts)
        yield from self._lost.entries()

    def collect(self) -> Collected | None:
        """Runs `gc`, if a week has passed since it last did."""
        log = self._engine.log
        table, now = Table(log, "upkeep", "gc", "last gc"), log.clock.now()
        if not log.identity() or 0 <= now - table.read().get("at", 0) < _GC_EVERY:
            return None
        table.put("at", now)  # First, so that a gc which cannot finish is not paid for every round.
        return gc(self._engine, _GC_SPARES)
