"""Runs as the rows of a list."""

from collections.abc import Sequence

from stateward.audit.entries import moment
from stateward.audit.model import RunSummary
from stateward.engine import Engine
from stateward.errors import StateIntegrityError
from stateward.memory.index import NEWEST_FIRST, RunRow
from stateward.memory.types import AgentContext
from stateward.runs.fold import RunFold
from stateward.runs.standing import Standing


def search(
    engine: Engine,
    *,
    text: str = "",
    status: str = "",
    series: str = "",
    since: float | None = None,
    until: float | None = None,
    offset: int = 0,
    limit: int = -1,
) -> list[RunRow]:
    """The most recently changed first. `failed` also finds a transaction that was undone."""
    wanted: dict[str, object] = {
        "instr(lower(name || char(10) || series), lower(?))": text,
        **({"fell_short = ?": 1} if status == "failed" else {"status = ?": status}),
        "series = ?": series,
        "(time >= ? OR status = 'running')": since,
        "started < ?": until,
    }
    given = {clause: value for clause, value in wanted.items() if value not in ("", None)}
    clause = f"{' AND '.join(given) or 1} {NEWEST_FIRST}"
    engine.gate.catch_up()
    with engine.main.lock:
        return engine.main.fold.runs_where(clause, *given.values(), limit, offset)


def summaries(
    engine: Engine, rows: Sequence[RunRow], context: AgentContext | None = None
) -> list[RunSummary]:
    folds = engine.runs.glances.folds(rows)
    return [summary_of(engine, row, folds.get(row.name), context) for row in rows]


def summary_of(
    engine: Engine, row: RunRow, fold: RunFold | None = None, context: AgentContext | None = None
) -> RunSummary:
    state = row.state
    try:
        now = engine.runs.standing(row, fold, context)
    except StateIntegrityError as error:  # One damaged run must not hide the others in a list.
        now = Standing(
            row=row,
            status=state.status,
            reason="damaged",
            message=str(error),
            steps=state.steps,
            active=row.updated,
        )
    return RunSummary(
        id=row.name,
        series=state.series,
        status=now.status,
        reason=now.reason,
        message=now.message,
        remedy=now.remedy,
        steps=now.steps,
        attempt=state.epoch,
        started_at=moment(state.started),
        updated_at=moment(now.active),
        holder=now.holder,
        needs=[need.kind for need in now.needs],
        waiting_for=now.waiting_for,
        due=now.due,
        due_at=moment(now.due_at) if now.due_at else "",
    )
