"""`stateward agent run` and `estimate`."""

import json
import os
import shlex
import sys
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from stateward import config
from stateward._util.redact import redact
from stateward.cli.options import Command, as_json, run_options, with_engine
from stateward.cli.output import say, show, show_json, show_table
from stateward.cli.scripts import defined
from stateward.engine import Engine
from stateward.errors import InvalidInputError, RunPausedError
from stateward.runs.kinds import EffectKind
from stateward.upkeep.workers import EARLIER, finished_by, to_work_on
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
    agent, event = _prepare(engine, given)
    agent.dry_run = dry_run
    if run is None and series is None:
        earlier = json.loads(os.environ.get(EARLIER) or "[]")
        agent.done_before = partial(finished_by, engine.runs, numbers=earlier)
        run, series = _from_environment(earlier)
    outcome = agent.handle(event, *to_work_on(engine.runs, run, series))
    _report(outcome, as_json, dry_run)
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


def _prepare(engine: Engine, given: dict[str, Any]) -> "tuple[Agent, Event]":
    from msgspec.structs import replace

    from stateward.agent.events import read_event
    from stateward.agent.runner import Agent
    from stateward.agent.task import Settings, find_task, load_task, with_model
    from stateward.agent.tools.base import Tool

    engine.gate.adopt(engine.config.policy)  # Its tools can edit the file that has its rules.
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


def _from_environment(earlier: list[str]) -> tuple[str | None, str | None]:
    run, series = os.environ.get("STATEWARD_RUN"), os.environ.get("STATEWARD_SERIES")
    # The action's default gives way to a name by which a repeated event finds its run.
    numbers = filter(None, (os.environ.get("GITHUB_RUN_ID"), *earlier))
    if any(f"{run}-".startswith(f"gh-{number}-") for number in numbers):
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
