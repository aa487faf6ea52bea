import json
import os
import sys
from typing import TYPE_CHECKING, Any

import click

from stateward.cli.options import as_json, with_engine
from stateward.cli.output import say, show, show_json, show_table
from stateward.errors import InvalidInputError

if TYPE_CHECKING:
    from stateward._engine import Engine
    from stateward.sync import Orchestrator, Plan, Transaction

dry_run_option = click.option("--dry-run", is_flag=True, help="Say what would happen, and stop.")
message_option = click.option(
    "--message",
    envvar="STATEWARD_SYNC_MESSAGE",
    default="",
    help="The sealed message, or - for standard input. Default: STATEWARD_SYNC_MESSAGE.",
)


@click.group()
def command() -> None:
    """Change several repositories: everywhere, or else nowhere.

    \b
    Example:
      stateward sync start .github/sync/plan.yml --id bump-2.0
      stateward sync status bump-2.0
    """


@command.command()
@click.argument("file", metavar="PLAN")
@click.option("--id", default="", help="Default: made from the plan and the workflow run.")
@dry_run_option
@as_json
@with_engine
def start(engine: "Engine", file: str, id: str, dry_run: bool, as_json: bool) -> None:
    """Begin a transaction: send the first requests, and exit.

    \b
    Example:
      stateward sync start .github/sync/plan.yml --dry-run
    """
    from stateward.sync import Plan

    plan = Plan.read(file)
    transaction = _orchestrator(engine).start(plan, id, dry_run=dry_run)
    if dry_run:
        return _rehearsal(plan, transaction, as_json)
    _report(transaction, as_json)
    sys.exit({"paused": 75, "compensating": 1, "compensated": 1}.get(transaction.status, 0))


@command.command()
@click.argument("id", required=False)
@as_json
@with_engine
def status(engine: "Engine", id: str | None, as_json: bool) -> None:
    """Show a transaction, or list the unfinished ones and those of the last 30 days.

    \b
    Example:
      stateward sync status bump-2.0
    """
    from stateward.sync.ledger import Ledger

    if id:
        return _show(Ledger.read(engine, id).transaction(), as_json)
    since = engine.log.clock.now() - 30 * 86400
    _list([ledger.transaction() for ledger in Ledger.each(engine, since)], as_json)


@command.command()
@message_option
@click.option("--event", metavar="FILE", help="A dispatch's event. Default: GITHUB_EVENT_PATH.")
@as_json
@with_engine
def receive(engine: "Engine", message: str, event: str | None, as_json: bool) -> None:
    """Take a message. A target acts on it and prints its reply; the orchestrator goes on.

    \b
    Example:
      stateward sync receive --event "$GITHUB_EVENT_PATH" | stateward sync reply --message -
    """
    from stateward._state import State
    from stateward.github import runtime
    from stateward.sync import Receiver, messages

    message = _text(message) or _from_event(event or os.environ.get("GITHUB_EVENT_PATH", ""))
    if messages.peek(message).kind == "reply":
        return _report(_orchestrator(engine).receive(message), as_json)
    receiver = Receiver(State(engine))
    if not (letter := receiver._answer(receiver._open(message))):
        say("Another job is at work on this request, and will answer it.")
        return show_json({"reply": "", "outcome": "", "detail": ""}) if as_json else None
    outcome = letter.body
    assert isinstance(outcome, messages.Outcome)
    say(f"{letter.header.transaction}: {outcome.verdict}. {outcome.detail}")
    runtime.set_output("reply", letter.wire)
    runtime.set_output("outcome", outcome.verdict)
    if as_json:
        show_json({"reply": letter.wire, "outcome": outcome.verdict, "detail": outcome.detail})
    else:
        show(letter.wire)


@command.command()
@message_option
@with_engine
def reply(engine: "Engine", message: str) -> None:
    """Send the reply that `receive` printed. It needs the token, and no key.

    \b
    Example:
      stateward sync reply --message "$REPLY"
    """
    from stateward.sync.broker import Broker
    from stateward.sync.network import GitHubNetwork
    from stateward.sync.receiver import send_reply

    if not message:
        raise InvalidInputError("Give the reply with --message.")
    if text := _text(message):
        send_reply(engine.config, GitHubNetwork(Broker(engine.log.clock)), text)
    say("The reply is on its way." if text else "There is no reply to send.")


@command.command()
@click.argument("id", required=False)
@as_json
@with_engine
def resume(engine: "Engine", id: str | None, as_json: bool) -> None:
    """Continue a paused transaction. With no ID, do what is due in all: run that on a schedule.

    \b
    Example:
      stateward sync resume bump-2.0
    """
    if not id:
        woken = _orchestrator(engine).resume_all()
        _pass_on(woken)
        return _list(woken, as_json, "No transaction is unfinished.")
    _report(transaction := _orchestrator(engine).resume(id), as_json)
    sys.exit(75 if transaction.status == "paused" else 0)


@command.command()
@click.argument("id")
@click.option("--reason", default="", help="Why, for the audit.")
@click.option("--undone", metavar="NAME", multiple=True, help="A target that you undid by hand.")
@dry_run_option
@as_json
@with_engine
def compensate(
    engine: "Engine", id: str, reason: str, undone: tuple[str, ...], dry_run: bool, as_json: bool
) -> None:
    """Undo a transaction, finished or not, in reverse order.

    \b
    Example:
      stateward sync compensate bump-2.0 --reason "2.0 corrupts the cache"
    """
    transaction = _orchestrator(engine).compensate(
        id, reason=reason, undone=undone, dry_run=dry_run
    )
    if not dry_run:
        _report(transaction, as_json)
        sys.exit(75 if transaction.status == "paused" else 0)
    from stateward.sync.ledger import Ledger

    saga = Ledger.read(engine, id).saga()
    rows = [
        (name, saga.plan.targets[name].repository, saga.plan.targets[name].describe()[1])
        for stage in reversed(saga.plan.stages())
        for name in reversed(stage)
        if saga.legs[name].exposed and name not in undone
    ]
    _rows(("target", "repository", "compensation"), rows, as_json)
    say(f"A dry run: nothing was changed. {len(rows)} of {len(saga.legs)} targets would be undone.")


@command.command()
@click.option("--max-lag", metavar="DURATION", help="Default: sync.alerts.lag, or 5m.")
@click.option(
    "--max-failure-rate",
    type=click.FloatRange(0, 1),
    help="Default: sync.alerts.failure_rate, or 0.2.",
)
@click.option("--issue", is_flag=True, help="Keep one issue in GITHUB_REPOSITORY up to date.")
@as_json
@with_engine
def check(
    engine: "Engine",
    max_lag: str | None,
    max_failure_rate: float | None,
    issue: bool,
    as_json: bool,
) -> None:
    """Exit with 1, and alert, if a transaction lags or is paused, or too many fail.

    \b
    Example:
      stateward sync check --issue
    """
    from contextlib import nullcontext

    from msgspec import to_builtins
    from msgspec.structs import replace

    from stateward.github.client import GitHubClient
    from stateward.sync import health, settings

    rules = settings.load(engine.config)
    limits = replace(rules.alerts, lag=max_lag or rules.alerts.lag)
    if max_failure_rate is not None:
        limits = replace(limits, failure_rate=max_failure_rate)
    found = health.measure(engine, limits)
    if as_json:
        show_json(to_builtins(found))
    else:
        show("\n".join(alert.text for alert in found.alerts) or "All is well.")
    if issue or engine.log.notifier.webhook:
        with GitHubClient.from_environment() if issue else nullcontext() as client:
            health.report(engine, found, client, rules.own if issue else "")
    sys.exit(1 if found.alerts else 0)


@command.group()
def key() -> None:
    """Make and rotate the keys that seal messages. Each command prints one secret.

    \b
    Example:
      export STATEWARD_SYNC_KEY=$(stateward sync key new)
      stateward sync key for octo/app | gh secret set STATEWARD_SYNC_TARGET_KEY -R octo/app
    """


@key.command()
def new() -> None:
    """Print a new STATEWARD_SYNC_KEY, for the orchestrator.

    \b
    Example:
      export STATEWARD_SYNC_KEY=$(stateward sync key new)
    """
    from stateward.sync import keys

    _print_secret(keys.spell([keys.new()], keys.ORCHESTRATOR))


@key.command("for")
@click.argument("repository")
def for_(repository: str) -> None:
    """Print a target's STATEWARD_SYNC_TARGET_KEY, which is derived from STATEWARD_SYNC_KEY.

    \b
    Example:
      stateward sync key for octo/app | gh secret set STATEWARD_SYNC_TARGET_KEY -R octo/app
    """
    from stateward.sync import keys, plan

    ring = keys.for_target(keys.read(keys.ORCHESTRATOR), plan.check_repository(repository))
    _print_secret(keys.spell(ring, keys.TARGET))


@key.command()
@click.option("--finish", is_flag=True, help="Drop the older keys instead.")
def rotate(finish: bool) -> None:
    """Print STATEWARD_SYNC_KEY with a new key in front. The older ones still open messages.

    \b
    Example:
      export STATEWARD_SYNC_KEY=$(stateward sync key rotate)
    """
    from stateward.sync import keys

    ring = keys.read(keys.ORCHESTRATOR)
    _print_secret(keys.spell(ring[:1] if finish else [keys.new(), *ring], keys.ORCHESTRATOR))
    say("Give each target its key first (`stateward sync key for`), and the orchestrator last.")


def _print_secret(secret: str) -> None:
    from stateward.github.runtime import mask

    mask(secret)
    show(secret)


def _orchestrator(engine: "Engine") -> "Orchestrator":
    from stateward._state import State
    from stateward.sync import Orchestrator

    return Orchestrator(State(engine))


def _text(message: str) -> str:
    from stateward.sync.messages import MAX_WIRE_CHARACTERS

    if message == "-":
        message = sys.stdin.buffer.read(2 * MAX_WIRE_CHARACTERS).decode("utf-8-sig", "replace")
    return message.strip()


def _from_event(path: str) -> str:
    from stateward.documents import parse_json, read_bytes

    match parse_json(read_bytes(path, 26_000_000), path) if path else None:
        case {"client_payload": {"message": str(text)}} | {"inputs": {"message": str(text)}}:
            return text.strip()
    raise InvalidInputError("There is no message. Give --message, or a dispatch's --event FILE.")


def _rehearsal(plan: "Plan", transaction: "Transaction", as_json: bool) -> None:
    found = {target.name: target for target in transaction.targets}
    rows = [
        (number, name, found[name].repository, found[name].sha, *plan.targets[name].describe())
        for number, stage in enumerate(plan.stages(), 1)
        for name in stage
    ]
    _rows(("stage", "target", "repository", "sha", "action", "compensation"), rows, as_json)
    for target in transaction.targets:
        if target.detail:
            say(f"{target.name}: {target.detail}")
    blind = " With no token, no repository was read." * (not transaction.targets[0].sha)
    say(f"A dry run: nothing was stored or sent.{blind}")


def _rows(columns: tuple[str, ...], rows: list[Any], as_json: bool) -> None:
    if as_json:
        return show_json([dict(zip(columns, row, strict=True)) for row in rows])
    show_table(columns, rows)


def _report(transaction: "Transaction", as_json: bool) -> None:
    from stateward.github import runtime

    _show(transaction, as_json)
    _pass_on([transaction])
    runtime.set_output("transaction", transaction.id)
    runtime.set_output("status", transaction.status)
    if runtime.in_actions() and transaction.status in ("paused", "compensated"):
        runtime.warn(f"{transaction.id} is {transaction.status}. {transaction.reason}")


def _pass_on(transactions: list["Transaction"]) -> None:
    """A job calls one workflow once, so each repository gets one message. Others wait a run."""
    from stateward.github import runtime

    calls = {
        target.repository: transaction.messages[target.name]
        for transaction in transactions
        for target in transaction.targets
        if target.name in transaction.messages
    }
    runtime.set_output("messages", json.dumps(calls))


def _show(transaction: "Transaction", as_json: bool) -> None:
    from msgspec import to_builtins

    if as_json:
        return show_json(to_builtins(transaction))
    show(f"{transaction.id} is {transaction.status}. {transaction.reason}".strip())
    rows = [(t.name, t.repository, t.status, t.detail) for t in transaction.targets]
    show_table(("target", "repository", "status", "detail"), rows)
    if transaction.remedy:
        say(transaction.remedy)


def _list(
    transactions: list["Transaction"], as_json: bool, empty: str = "There is no transaction."
) -> None:
    from msgspec import to_builtins

    from stateward.clock import iso

    if as_json:
        return show_json(to_builtins(transactions))
    rows = [(t.id, t.status, len(t.targets), iso(t.started), t.reason[:100]) for t in transactions]
    show_table(("id", "status", "targets", "started", "reason"), rows, empty)
