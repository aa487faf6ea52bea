"""`stateward agent run`, `estimate` and `approvals`."""

import os
import shlex
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import click

from stateward import config
from stateward._util.redact import redact
from stateward.cli.options import Command, as_json, run_options, with_engine
from stateward.cli.output import say, show, show_json, show_table
from stateward.cli.scripts import defined
from stateward.engine import Engine
from stateward.errors import InvalidInputError, RunPausedError, StatewardError
from stateward.proposals.kinds.repository import Repository
from stateward.runs.kinds import EffectKind
from stateward.values import to_json

if TYPE_CHECKING:
    from stateward.agent.events import Event
    from stateward.agent.runner import Agent, Outcome

_event = click.option("--event", metavar="FILE", help="A payload. Default: GITHUB_EVENT_PATH.")
_LIMITS = {"max_steps": 1, "token_budget": 1, "max_repeats": 2}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _task_options(command: Command) -> Command:
    options = [
        click.argument("task"),
        _event,
        click.option("--input", "inputs", multiple=True, metavar="NAME=VALUE", help="As by hand."),
        click.option("--workspace", default=".", metavar="FOLDER", help="The files to work on."),
        click.option("--model", default="", metavar="PROVIDER:NAME", help="Instead of the task's."),
        click.option("--base-url", default="", metavar="URL", help="Where the model is served."),
        *(
            click.option(_flag(name), type=click.IntRange(least), help="Instead of the task's.")
            for name, least in _LIMITS.items()
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.command()
@_task_options
@run_options
@click.option("--dry-run", is_flag=True, help="Call the model, but change nothing.")
@as_json
@with_engine
def run(
    engine: Engine,
    run: str | None,
    series: str | None,
    dry_run: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Run a task on an event. The same command resumes it.

    TASK is a file, the name of one in .github/stateward, or a built-in task: triage, review,
    patrol, analyst or executor.

    \b
    Example:
      stateward agent run triage --event issue.json --dry-run
      stateward agent run review --input number=12 --model anthropic:claude-haiku-4-5
    """
    from stateward.agent import approvals
    from stateward.agent.runner import started

    agent, event = _prepare(engine, given)
    agent.dry_run, trusted = dry_run, not (dry_run or engine.log.read_only)
    if run is None and series is None:
        run, series = _from_environment()
    if trusted and approvals.is_answer(event):
        with Repository() as repository:
            answer = approvals.Approvals(engine, repository).answer(event)
        say(answer.message)
        start = started(engine.runs.read(answer.run)) if answer.run else None
        if not start or start.task != agent.task.name:
            return
        run, series = answer.run, None
    outcome = agent.handle(event, run, series)
    _report(outcome, as_json, dry_run)
    if trusted and outcome.reason == "approval":
        try:
            with Repository() as repository:
                _announced(approvals.Approvals(engine, repository).announce(outcome.run))
        except StatewardError as error:
            say(f"The request was not posted. {error}")
    if outcome.status == "paused":
        sys.exit(RunPausedError.exit_status)


@click.command()
@_task_options
@as_json
@with_engine
def estimate(engine: Engine, as_json: bool, **given: Any) -> None:
    """Say what a run would take in tokens and dollars, without calling the model.

    \b
    Example:
      stateward agent estimate triage --event issue.json --model anthropic:claude-haiku-4-5
    """
    from stateward.agent.estimate import estimate
    from stateward.audit.cost.settings import Settings

    prices = config.section(engine.config.cost, Settings, "cost").prices
    found = estimate(*_prepare(engine, given), prices.tokens)
    if as_json or found.note:
        return show_json(found) if as_json else show(found.note)
    rows = [
        (name, s.calls, s.input_tokens, s.output_tokens, "unknown" if s.usd is None else s.usd)
        for name, s in (("first call", found.first_call), ("at most", found.at_most))
    ]
    show_table(("", "calls", "input", "output", "usd"), rows)


@click.command()
@_event
@click.option("--kinds", metavar="FILE.py", help="Register the EffectKinds that this file defines.")
@with_engine
def approvals(engine: Engine, event: str | None, kinds: str | None) -> None:
    """Take an event's /approve or /reject, perform what is approved, and post what still waits.

    It is for a trusted job, and covers every run in the store.

    \b
    Example:
      stateward agent approvals --event comment.json
    """
    from stateward.agent.approvals import Approvals, is_answer
    from stateward.agent.events import read_event

    for kind in defined([kinds], EffectKind):
        engine.kinds.register(kind)
    trigger, status = read_event(event), 0
    with Repository() as repository:
        desk = Approvals(engine, repository)
        answer = desk.answer(trigger) if is_answer(trigger) else None
        if answer:
            show(answer.message)
        for name in desk.paused():
            workflow = desk.workflow_of(name)
            lines, failed = desk.perform(name)
            if answer and answer.run == name:
                lines += filter(None, [desk.dispatch(name, workflow)])
                desk.reply(trigger, "\n\n".join([answer.message, *lines]), "outcome")
            for line in lines:
                show(line)
            _announced(desk.announce(name))
            status = status or failed
    sys.exit(status)


def _prepare(engine: Engine, given: dict[str, Any]) -> "tuple[Agent, Event]":
    from msgspec.structs import replace

    from stateward.agent.events import read_event
    from stateward.agent.runner import Agent
    from stateward.agent.task import Settings, find_task, load_task, with_model
    from stateward.agent.tools.base import Tool

    settings = config.section(engine.config.agent, Settings, "agent")
    task = with_model(load_task(given["task"]), settings, given["model"], given["base_url"])
    task = replace(task, **{name: given[name] for name in _LIMITS if given[name]})
    if wrong := [pair for pair in given["inputs"] if "=" not in pair]:
        raise InvalidInputError(f"Write --input as NAME=VALUE, not {wrong[0]!r}.")
    event = read_event(given["event"], dict(pair.split("=", 1) for pair in given["inputs"]))

    def again(name: str) -> str:
        kept = [key for key in ("workspace", "model", "base_url") if given[key] not in ("", ".")]
        flags = [part for key in kept for part in (_flag(key), given[key])]
        words = ["stateward", "agent", "run", given["task"], "--run", name, *flags]
        return redact(shlex.join(words)) + engine.options

    own = defined(task.tool_files, Tool, EffectKind)
    files = [str(find_task(given["task"])), *task.tool_files]
    return Agent(engine, task, own, given["workspace"], command=again, files=files), event


def _from_environment() -> tuple[str | None, str | None]:
    run, series = os.environ.get("STATEWARD_RUN"), os.environ.get("STATEWARD_SERIES")
    # The action's default gives way to a name by which a repeated event finds its run.
    if run and run.startswith(f"gh-{os.environ.get('GITHUB_RUN_ID')}"):
        run = None
    return run or None, None if run else series or None


def _report(outcome: "Outcome", as_json: bool, dry_run: bool) -> None:
    if as_json:
        return show_json(outcome)
    if outcome.status != "finished":
        return say(
            f"Skipped: {outcome.message}" if outcome.status == "skipped" else outcome.message
        )
    show(outcome.message)
    for each in outcome.proposed:
        verb = "Would do" if dry_run else "Proposed"
        show(f"{verb}: {each['kind']} {to_json(each['arguments'])[:2000]}")
    run = "The dry run changed nothing" if dry_run else f"The run {outcome.run!r} is finished"
    say(f"{run}. Model calls: {outcome.model_calls}. Tokens: {outcome.tokens:,}.")


def _announced(addresses: Iterable[str]) -> None:
    for address in addresses:
        say(f"A request waits at {address}")
