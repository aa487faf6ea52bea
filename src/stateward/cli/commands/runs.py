from typing import Any, get_args

import click

from stateward._util.clock import iso
from stateward.cli.options import as_json, with_engine
from stateward.cli.output import say, show_json, show_table
from stateward.engine import Engine
from stateward.log.records import RunStatus
from stateward.memory.index import RunRow


@click.command()
@click.option("--series", default="", metavar="NAME", help="Only the runs of this series.")
@click.option("--status", type=click.Choice(get_args(RunStatus), case_sensitive=False))
@click.option("--limit", type=click.IntRange(0), default=50, help="Default: 50. 0 lists all.")
@as_json
@with_engine
def command(engine: Engine, series: str, status: str | None, limit: int, as_json: bool) -> None:
    """List runs, the most recently changed first.

    A run that was killed stays `running` until it is resumed.

    \b
    Example:
      stateward runs --status paused
    """
    rows = engine.runs.rows(status=status or "", series=series, limit=limit + 1 if limit else -1)
    if limit and rows[limit:]:
        rows = rows[:limit]
        say(f"These are the last {limit}; --limit 0 lists all.")
    if as_json:
        return show_json([described(row) for row in rows])
    table = [
        (
            row.name,
            row.state.status,
            row.state.reason,
            row.state.steps,
            row.state.epoch,
            iso(row.updated),
        )
        for row in rows
    ]
    show_table(("run", "status", "reason", "steps", "attempt", "changed"), table, "No runs.")
    for row in [row for row in rows if row.state.status == "paused"][:3]:
        say(f"\n{row.state.message}\n{row.state.remedy}")


def described(row: RunRow) -> dict[str, Any]:
    state = row.state
    return {
        "id": row.name,
        "series": state.series,
        "status": state.status,
        "reason": state.reason,
        "message": state.message,
        "remedy": state.remedy,
        "steps": state.steps,
        "attempt": state.epoch,
        "started_at": iso(state.started),
        "updated_at": iso(row.updated),
    }
