from pathlib import Path
from typing import Any

import click

from stateward._util.wording import count
from stateward.cli.options import as_json, with_caller, with_engine
from stateward.cli.output import say, say_written, show, show_json
from stateward.engine import Engine
from stateward.integrations.gh_aw import memory
from stateward.memory.types import AgentContext, GovernedState, StateMetadata
from stateward.values import check_name, dumps


@click.command()
@click.argument("path", type=click.Path(path_type=Path))
@click.option("--source", required=True, metavar="ID", help="Revoking it withdraws the import.")
@click.option("--prefix", default="", metavar="TEXT", help="Put this before each key.")
@click.option("--row-key", default="id", metavar="FIELD", help="A table ledger's key. Default: id.")
@click.option("--dry-run", is_flag=True, help="Say what would be imported, and change nothing.")
@as_json
@with_engine
@with_caller
def command(
    engine: Engine,
    path: Path,
    source: str,
    prefix: str,
    row_key: str,
    dry_run: bool,
    as_json: bool,
    context: AgentContext,
) -> None:
    """Import gh-aw's repo-memory, cache-memory or a ledger, or a file such as history.json.

    Each file becomes a fact under its relative path: JSON parsed, other text with LF line ends.
    All are saved or none. A file that is as it was at its last import is passed over, also if its
    fact has changed since.

    \b
    Example:
      git worktree add ../memory origin/memory/triage
      stateward import ../memory --source repo-memory
    """
    check_name(source, "source")
    found = memory.read(path, row_key, say)
    facts = {check_name(prefix + key, "key"): value for key, value in found.items()}
    generations = _outdated(engine, facts, source)
    if generations and not dry_run:
        states = [GovernedState(key, facts[key], StateMetadata(source)) for key in generations]
        engine.memory.put_states(states, context=context, if_generations=generations)
    unchanged = [key for key in facts if key not in generations]
    if as_json:
        return show_json({"imported": list(generations), "unchanged": unchanged})
    for key in generations:
        show(key)
    tally = f"{count(len(generations), 'fact')} from {path}, leaving {len(unchanged):,} unchanged."
    say(f"Would import {tally}") if dry_run else say_written(engine, f"Imported {tally}")


def _outdated(engine: Engine, facts: dict[str, Any], source: str) -> dict[str, int]:
    """The keys whose last import gave another value, each with its present generation."""
    engine.gate.catch_up()
    outdated = {}
    with engine.main.lock:
        engine.main.backfill()
        index = engine.main.fold
        for key, value in facts.items():
            versions = sorted(index.versions(key), key=lambda version: version.generation)
            imported = [v.fact.value for v in versions if v.fact and v.fact.source == source]
            if not imported or imported[-1] != dumps(value):
                current = index.current(key)
                outdated[key] = current.generation if current else 0
    return outdated
