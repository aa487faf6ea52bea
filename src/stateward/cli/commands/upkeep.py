import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

from stateward._util.redact import redact
from stateward._util.wording import count
from stateward.cli.options import with_trusted_engine
from stateward.cli.output import say, show
from stateward.cli.scripts import defined
from stateward.engine import Engine
from stateward.errors import StatewardError
from stateward.github import runtime
from stateward.proposals.kinds.repository import Repository
from stateward.runs.kinds import EffectKind
from stateward.sync import health
from stateward.sync.kinds import register as register_sync_kinds
from stateward.sync.ledger import SERIES
from stateward.sync.settings import ORCHESTRATOR_WORKFLOW, by_workflow
from stateward.upkeep import due
from stateward.upkeep.issue.entries import Entry
from stateward.upkeep.issue.keeper import Keeper
from stateward.upkeep.tending import Tending


@click.command()
@click.option("--list", "only_list", is_flag=True, help="Only print the issue's entries, in full.")
@click.option("--kinds", metavar="FILE.py", help="Register the EffectKinds that this file defines.")
@with_trusted_engine
def command(engine: Engine, only_list: bool, kinds: str | None) -> None:
    """Continue stopped runs, keep an issue of those that need a person, and run gc.

    It also carries out the commands in that issue's comments. The workflow that `init` writes
    does this. It needs GITHUB_TOKEN, and GITHUB_REPOSITORY or a clone from GitHub.

    \b
    Example:
      GITHUB_TOKEN=$(gh auth token) stateward upkeep --list
    """
    if not os.environ.get("GITHUB_REPOSITORY"):
        from stateward.cli.init import places

        os.environ["GITHUB_REPOSITORY"] = places.repository()
    if not only_list:
        sys.exit(tend(engine, kinds))
    with Repository() as repository:
        ids = Keeper(engine, repository, say).ids()
        found = list(_entries(engine, Tending(engine, repository, say)))
        for entry in found:
            show(redact(f"{ids.get(entry.key, '(not listed yet)')}  {entry.run}  {entry.cause}"))
            details = [f"{label}: {text}" for label, text in entry.details.items() if text]
            for text in [entry.in_full()[1]] if entry.in_full else details:
                show("  " + redact(text).replace("\n", "\n  "))
    if not found:
        say("No run needs a person.")


def tend(engine: Engine, kinds: str | None, patience: float = 0) -> int:
    """One round. A part that fails makes the job red, and does not hold up the others."""
    for kind in defined([kinds], EffectKind):
        engine.kinds.register(kind)
    register_sync_kinds(engine)
    engine.gate.catch_up()
    statuses = [0]

    @contextmanager
    def part(what: str) -> Iterator[None]:
        try:
            yield
        except StatewardError as error:
            said = redact(f"Could not {what}: {error}")
            runtime.annotate("error", said, title="Stateward") if runtime.in_actions() else say(
                said
            )
            statuses.append(error.exit_status)

    event = os.environ.get("GITHUB_EVENT_NAME")
    with Repository() as repository:
        tending, keeper = Tending(engine, repository, say), Keeper(engine, repository, say)
        with part("read the issue's comments"):
            keeper.obey(lambda: _entries(engine, tending))
        with part("perform what was approved"):
            for report in tending.perform_settled(lambda name: _finish(engine, name)):
                for run in report.runs:
                    say(f"Performed {count(len(run.effects), 'effect')} of the run {run.id!r}.")
        with part("continue the due runs"):
            tending.continue_due(patience=patience)
        with part("look after the transactions"):
            # A hub's workflow that keeps failing would otherwise start itself without end.
            _tend_transactions(engine, tending, wake=event != "workflow_run")
        with part("update the issue"):
            keeper.show(_entries(engine, tending))
        with part("run gc"):
            if event != "issue_comment" and (done := tending.collect()):
                say(
                    "\n".join(
                        [f"gc dropped {count(done.dropped_payloads, 'payload')}.", *done.notes]
                    )
                )
    return max(statuses)


def _finish(engine: Engine, name: str) -> bool:
    from stateward.agent.finishing import finish_if_done

    return finish_if_done(engine.runs, name)


def _health(engine: Engine) -> health.Health | None:
    return health.measure(engine) if engine.runs.rows(series=SERIES, limit=1) else None


def _tend_transactions(engine: Engine, tending: Tending, *, wake: bool) -> None:
    if not (found := _health(engine)):
        return
    health.report(engine, found)
    answered = any(run.due for run in due.open_runs(engine.runs, series=SERIES))
    if (
        wake
        and (found.under_way or answered)
        and tending.workflows.is_active(ORCHESTRATOR_WORKFLOW)
    ):
        tending.workflows.dispatch(ORCHESTRATOR_WORKFLOW)
        say(f"Dispatched {ORCHESTRATOR_WORKFLOW}, to continue the transactions.")


def _entries(engine: Engine, tending: Tending) -> Iterator[Entry]:
    yield from tending.entries()
    for alert in found.alerts if (found := _health(engine)) else ():
        details = {"Status": f"stateward sync status {alert.transaction}".strip()}
        # A comment cannot do these: more people may comment than are operators.
        for verb in ("resume", "compensate") if alert.kind == "paused" else ():
            hub = os.environ["GITHUB_REPOSITORY"]
            details[f"An operator can {verb} it"] = by_workflow(verb, alert.transaction, hub)
        yield Entry(
            key=f"transaction {alert.kind} {alert.transaction}",
            kind="transaction",
            cause=alert.text,
            details=details,
        )
