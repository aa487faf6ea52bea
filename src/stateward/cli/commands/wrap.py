import math
import os
import select
import shlex
import sys
from contextlib import suppress
from typing import Any

import click

from stateward._util.clock import timestamp
from stateward._util.documents import decode
from stateward._util.extras import needs
from stateward.cli.options import chosen, run_options, with_engine
from stateward.cli.output import say, say_finished, say_starting
from stateward.engine import Engine
from stateward.errors import InvalidInputError
from stateward.memory.client import default_caller
from stateward.runs.attempt import Attempt
from stateward.runs.internal import InternalRun
from stateward.runs.manager import Opening
from stateward.shell.storage import own_files
from stateward.upkeep.workers import to_work_on
from stateward.values import check_name
from stateward.wrap.agents import recognise
from stateward.wrap.environment import for_agent
from stateward.wrap.job import Job
from stateward.wrap.memory import Memory
from stateward.wrap.work import Task

_STDIN_SECONDS = 3


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("arguments", nargs=-1, metavar="-- AGENT...", type=click.UNPROCESSED)
@run_options
@click.option("--effect", multiple=True, metavar="GLOB", help="Also treat these calls as effects.")
@click.option("--repeatable", multiple=True, metavar="GLOB", help="These calls are not effects.")
@click.option("--env", multiple=True, metavar="NAME", help="Give it one of the store's variables.")
@click.option("--memory", is_flag=True, help="Offer it the store's memory, over MCP.")
@click.option("--step", metavar="NAME", help="Make it one step of a run, which then stays open.")
@click.option("--pull-request", metavar="TITLE", help="Propose its changes as a pull request.")
@with_engine
def command(
    engine: Engine, arguments: tuple[str, ...], run: str | None, series: str | None, **options: Any
) -> None:
    """Run Claude Code, Codex, Gemini or Copilot so that it can be killed and resumed.

    The same command, on any machine, goes on with the same conversation, files and commits, and
    repeats no effect. A glob is matched against a whole shell command, or a tool's name.

    \b
    Example:
      stateward wrap --run fix-42 -- claude -p 'Fix the failing tests.'
    """
    if not arguments:
        raise InvalidInputError("Give the agent's command: stateward wrap -- claude -p 'PROMPT'")
    environment, withheld = for_agent(engine.url, engine.config, options["env"])
    agent = recognise(arguments, environment)
    run, series = to_work_on(engine.runs, *chosen(run, series))
    deadline = os.environ.get("STATEWARD_DEADLINE")
    task = Task(
        agent=agent,
        pull_request=_title(options["pull_request"]),
        stdin=_standard_input(is_needed=agent.prompt is None),
        effects=options["effect"],
        repeatable=options["repeatable"],
        step="" if options["step"] is None else check_name(options["step"], "step name"),
        deadline=timestamp(deadline, "STATEWARD_DEADLINE") if deadline else None,
        spare=own_files(engine.runs),
    )
    if withheld:
        say(f"Kept from the agent, as the store uses them: {', '.join(withheld)}. See --env.")

    def again(name: str) -> str:
        if task.stdin:
            return ""  # The command line alone lacks the prompt.
        flags = [f"--{key}={it}" for key in ("effect", "repeatable", "env") for it in options[key]]
        flags += [f"--step={task.step}"] * bool(task.step)
        flags += [f"--pull-request={task.pull_request}"] * bool(task.pull_request)
        flags += ["--memory"] * options["memory"]
        words = shlex.join(["stateward", "wrap", "--run", name, *flags])
        return f"{words}{engine.options} -- {shlex.join(arguments)}"

    def prepared() -> tuple[InternalRun, Job]:
        attempt = Attempt(engine.gate, engine.runs.name_for(run, series))
        opening = Opening(name=run, series=series, command=again, share="any", attempt=attempt)
        # The job minds the deadline itself, since it must still store what the agent has done.
        opening.deadline, opening.finish = math.inf, not task.step
        handle = InternalRun(engine.runs, opening)
        return handle, Job(handle, attempt, task, say)

    engine.gate.catch_up()
    handle, job = prepared()
    if series and job.give_way():
        say(f"The open run of the series {series!r} began on another commit, and is abandoned.")
        handle, job = prepared()
    memory = _memory(engine) if options["memory"] else None
    with handle:
        if not handle.resumed:
            say_starting(handle.id)
        job.perform(memory)
    if not task.step:
        say_finished(engine, handle.id)


def _title(title: str | None) -> str:
    if title is not None and (title.strip() in ("", "--") or len(title) > 200):
        raise InvalidInputError("--pull-request needs a title of 1 to 200 characters.")
    return title or ""


def _memory(engine: Engine) -> Memory:
    with needs("mcp", "--memory"):
        from stateward.integrations.mcp.hosted import HostedMemory
    return HostedMemory(engine, default_caller())


def _standard_input(*, is_needed: bool) -> bytes:
    """Beside a prompt, a pipe that stays silent is not waited for: it may never be closed."""
    is_silent = sys.stdin.isatty()
    if not (is_silent or is_needed) and sys.platform != "win32":
        is_silent = not select.select([sys.stdin], [], [], _STDIN_SECONDS)[0]
    data = b"" if is_silent else sys.stdin.buffer.read()
    with suppress(InvalidInputError):  # No agent reads UTF-16, and no secret would be found in it.
        data = decode(data, "The prompt").encode()
    if is_needed and not data.strip():
        raise InvalidInputError("The agent has no prompt. Give one as an argument, or pipe it in.")
    return data
