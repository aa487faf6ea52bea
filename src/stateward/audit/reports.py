"""What the commands and the page ask for: reports, transactions and the store's own timeline."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache

from stateward.audit import omissions
from stateward.audit import transactions as sagas
from stateward.audit.attempts import total
from stateward.audit.entries import Filter, entry_for
from stateward.audit.inbox import Inbox
from stateward.audit.model import Chain, Entry, Report, Transaction
from stateward.audit.run import RunAudit
from stateward.audit.story import story
from stateward.audit.summary import search, summaries, summary_of
from stateward.engine import Engine
from stateward.errors import StateIntegrityError, StateNotFoundError
from stateward.log import records as kinds
from stateward.log.log import MAIN
from stateward.log.tail import Tail
from stateward.memory.index import NEWEST_FIRST
from stateward.memory.types import AgentContext
from stateward.runs.disclosure import Disclosure, may_quote, without_words
from stateward.runs.glances import with_history
from stateward.runs.ids import TRANSACTIONS
from stateward.runs.lease import BY_HAND
from stateward.upkeep.streams import Progress
from stateward.upkeep.verify import verify

EVERYTHING = Filter()
PAGE = 50


def run_report(
    engine: Engine,
    name: str,
    context: AgentContext,
    *,
    only: Filter = EVERYTHING,
    limit: int = 0,
    values: bool = False,
) -> Report:
    """`limit` keeps the timeline's last entries; 0 keeps all."""
    audit = RunAudit(engine, name, context)
    report = Report(run=summary_of(engine, audit.row, audit.fold, context), chain=audit.chain())
    report.waiting = audit.waiting(values=values)
    report.attempts = audit.attempts()
    report.saved = total(attempt.saved for attempt in report.attempts)
    report.models, report.effects = audit.models(), audit.effects()
    report.facts = list(audit.facts())
    report.transactions = [found] if (found := audit.transaction()) else []
    report.timeline, report.omitted = _last(only.select(audit.timeline(values=values)), limit)
    report.filter, thinned = omissions.scope(only), audit.row.state.thinned
    report.left_out = list(omissions.of_run(report, values=values, thinned=thinned))
    return report


def store_report(
    engine: Engine,
    context: AgentContext,
    *,
    only: Filter = EVERYTHING,
    limit: int = PAGE,
    values: bool = False,
    check: bool = True,
    progress: Progress | None = None,
) -> Report:
    """Reads all of `main`, and with `check` every stream."""
    report = Report(chain=Chain(verdict="unchecked", scope="store"), filter=omissions.scope(only))
    try:
        if check:
            verified = verify(engine, progress=progress)
            report.chain.verdict, report.chain.commits = "intact", verified.commits
    except StateIntegrityError as error:
        report.chain.verdict, report.chain.problem = "damaged", str(error)
    try:
        # A night's finished runs must not push its one failure out of the report.
        lists = (search(engine, status=s, limit=limit or -1) for s in ("", "failed", "paused"))
        rows = {row.name: row for each in lists for row in each}
        report.runs = summaries(engine, list(rows.values()), context)
        report.chain.head = str(engine.main.head())
        with engine.main.lock:
            query = "SELECT status, count(*) FROM runs GROUP BY status"
            report.counts = dict(engine.main.fold.db.rows(query))
        report.waiting = Inbox(engine, context).items(values=values)
        report.transactions = transactions(engine, limit=min(limit or 10, 10))
        with engine.main.lock:
            query = f"SELECT count(*) FROM runs WHERE name GLOB '{TRANSACTIONS}*'"
            report.transaction_count = engine.main.fold.db.rows(query)[0][0]
        entries = only.select(StoreLog(engine, context).news())
        report.timeline, report.omitted = _last(entries, limit)
    except StateIntegrityError as error:
        report.chain.verdict, report.chain.problem = "damaged", str(error)
    report.left_out = list(omissions.of_store(report))
    return report


def add_story(
    engine: Engine,
    report: Report,
    context: AgentContext,
    only: Filter,
    *,
    limit: int,
    values: bool,
    progress: Progress,
) -> None:
    """Does nothing unless `only` names a key that the store has had. It reads every run."""
    with engine.main.lock:
        if not (only.key and engine.main.fold.last_generation(only.key)):
            return
    of_main = StoreLog(engine, context, steps=True).news()
    told = story(engine, only, context, of_main, values=values, progress=progress)
    told.timeline, told.omitted = _last(told.timeline, limit)
    report.story, report.left_out = told, list(omissions.of_story(told, values=values))


def _last(entries: Iterable[Entry], limit: int) -> tuple[list[Entry], int]:
    kept = deque(enumerate(entries), maxlen=limit or None)
    return [entry for _, entry in kept], kept[0][0] if kept else 0


def transactions(engine: Engine, *, limit: int = PAGE, offset: int = 0) -> list[Transaction]:
    """Those that this repository led or took part in, the most recently changed first."""
    query = f"SELECT name FROM runs WHERE name GLOB '{TRANSACTIONS}*' {NEWEST_FIRST}"
    engine.gate.catch_up()
    with engine.main.lock:
        names = engine.main.fold.db.rows(query, (limit, offset))
    with engine.log.backend.one_reading():
        return [found for (name,) in names if (found := transaction(engine, name))]


def transaction(engine: Engine, run: str) -> Transaction | None:
    if not (row := engine.run_row(run)):
        return None
    commits = Tail(engine.log, row.state.stream).commits()
    return sagas.assemble(row, (record for commit in commits for record in commit.records))


class StoreLog:
    """The timeline of `main`: facts, sources, the gate's verdicts, and runs changing status."""

    def __init__(
        self, engine: Engine, context: AgentContext | None = None, *, steps: bool = False
    ) -> None:
        """With `steps`, a run is read in order to say which of its steps wrote a fact."""
        self._writers_in = lru_cache(64)(self._writers) if steps else None
        self._engine, self._context, self._tail = engine, context, Tail(engine.log, MAIN)
        self._disclosure_of = lru_cache(64)(self._disclosure)
        self._last: dict[str, tuple[int, str, str]] = {}

    def news(self, progress: Progress | None = None) -> Iterator[Entry]:
        """Streams all that this object has not given yet."""
        self._disclosure_of.cache_clear()
        for commit in self._tail.commits():
            if progress:
                progress(MAIN)
            for record in commit.records:
                state = record.payload
                if isinstance(state, kinds.RunState) and self._repeats(record.run, state):
                    continue
                if not isinstance(state, kinds.Result) and (entry := entry_for(record)):
                    if isinstance(state, kinds.RunState) and self._keeps_back(record.run, state):
                        entry.summary = without_words(record.run, state)
                    if self._writers_in and entry.kind == "fact" and record.run and not entry.step:
                        steps = self._writers_in(record.run).get(
                            (entry.key, entry.generation), [""]
                        )
                        entry.step = steps[-isinstance(state, kinds.Withdrawal)]
                    yield entry

    def _writers(self, run: str) -> dict[kinds.Pin, list[str]]:
        """A deletion has the generation of what it deletes, and so may come second."""
        found: dict[kinds.Pin, list[str]] = {}
        with suppress(StateIntegrityError, StateNotFoundError):
            for step, record in self._engine.runs.read(run).fold.results.items():
                for pin in record.payload.wrote:
                    found.setdefault(pin, []).append(step)
        return found

    def _keeps_back(self, run: str, state: kinds.RunState) -> bool:
        if not may_quote(state):
            return False
        try:
            if self._disclosure_of(run)[0] < state.head[0]:  # The run has gone on meanwhile.
                self._disclosure_of.cache_clear()
            return self._disclosure_of(run)[1].hides(state)
        except StateIntegrityError:
            return True

    def _disclosure(self, run: str) -> tuple[int, Disclosure]:
        """With the position up to which the run was read."""
        runs = self._engine.runs
        attempt = with_history(runs.read(run))
        assert attempt.found
        shown = runs.disclosure(attempt.found, attempt.fold, "words", self._context)
        return attempt.stream.head().position, shown

    def _repeats(self, run: str, state: kinds.RunState) -> bool:
        """Work on a run's record states again how the run stood."""
        last, now = self._last.get(run), (state.epoch, state.status, state.reason)
        self._last[run] = now
        is_same = last and last[1:] == now[1:] and (last[0] == state.epoch or state.worker)
        is_by_hand = state.status == "running" and state.reason in BY_HAND
        return bool(is_same or is_by_hand or state.thinned)


def every_run(
    engine: Engine, context: AgentContext, values: bool, progress: Progress
) -> Iterator[Entry]:
    """Each run's own entries, one run in memory at a time. `StoreLog` has the others."""
    query = "SELECT name FROM runs WHERE name > ? ORDER BY name LIMIT 500"
    engine.gate.catch_up()
    name = ""
    while True:
        with engine.main.lock:
            names = engine.main.fold.db.rows(query, (name,))
        if not names:
            return
        for (name,) in names:
            progress(name)
            audit = RunAudit(engine, name, context)
            entries = audit.timeline(values=values)
            yield from (e for e in entries if e.stream != MAIN and e.kind != "fact")
            if audit.damage:
                raise StateIntegrityError(audit.damage)
