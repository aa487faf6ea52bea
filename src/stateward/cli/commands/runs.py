from typing import get_args

import click

from stateward.audit.model import RunSummary
from stateward.audit.summary import summaries
from stateward.cli.options import as_json, with_caller, with_engine
from stateward.cli.output import say, show, show_table
from stateward.cli.reporting import json_of
from stateward.engine import Engine
from stateward.log.records import RunStatus
from stateward.memory.types import AgentContext


@click.command()
@click.option("--series", default="", metavar="NAME", help="Only the runs of this series.")
@click.option("--status", type=click.Choice(get_args(RunStatus), case_sensitive=False))
@click.option("--limit", type=click.IntRange(0), default=50, help="Default: 50. 0 lists all.")
@as_json
@with_engine
@with_caller
def command(
    engine: Engine,
    context: AgentContext,
    series: str,
    status: str | None,
    limit: int,
    as_json: bool,
) -> None:
    """List runs, the most recently changed first.

    The holder is the process or job that is working on a run. A run that was killed stays
    `running`, and its holder is `gone`, or `unknown` if that cannot be seen from here.

    \b
    Example:
      stateward runs --status paused
    """
    rows = engine.runs.rows(status=status or "", series=series, limit=limit + 1 if limit else -1)
    if limit and rows[limit:]:
        rows = rows[:limit]
        say(f"These are the last {limit}; --limit 0 lists all.")
    found = summaries(engine, rows, context)
    if as_json:
        return show(json_of(found, indent=2))
    table = [(r.id, r.status, r.reason, r.holder, r.steps, r.attempt, r.updated_at) for r in found]
    columns = ("run", "status", "reason", "holder", "steps", "attempt", "last active")
    show_table(columns, table, "No runs.")
    for run in [run for run in found if _is_worth_telling(run)][:3]:
        say(f"\n{run.message}\n{run.remedy}")


def _is_worth_telling(run: RunSummary) -> bool:
    return bool(run.status == "paused" or run.needs or run.due or run.reason == "damaged")
