import os
import shlex
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import click

from stateward._util.wording import count
from stateward.cli.options import chosen, named_store, run_options, with_engine
from stateward.cli.output import say, say_finished, say_starting, show_json
from stateward.cli.scripts import load_script, report_failure
from stateward.engine import Engine
from stateward.errors import InvalidInputError, StatewardError
from stateward.runs.calls import is_async
from stateward.runs.internal import InternalRun
from stateward.runs.kinds import EffectKind
from stateward.runs.lease import AUTOMATIC
from stateward.runs.manager import Opening
from stateward.runs.run import Run
from stateward.runs.signals import Terminated
from stateward.upkeep.workers import to_work_on


@click.command()
@click.argument("file")
@click.argument("args", nargs=-1)
@run_options
@click.option(
    "--resume-from",
    metavar="POINTER",
    help="latest, start, a step's name, checkpoint:N, or run:ID for another run's checkpoint.",
)
@click.option("--json", "as_json", is_flag=True, help="End by printing the run's status as JSON.")
@with_engine
def command(
    engine: Engine,
    file: str,
    args: tuple[str, ...],
    run: str | None,
    series: str | None,
    resume_from: str | None,
    as_json: bool,
) -> None:
    """Call main(run) in a Python file. The same command resumes it.

    ARGS reach the file as sys.argv[1:] and as run.args.

    \b
    Example:
      stateward run examples/patrol.py --series patrol -- ~/src/project
    """
    run, series = to_work_on(engine.runs, *chosen(run, series))
    if run and os.environ.get(AUTOMATIC) == run:
        from stateward.upkeep.due import misfit

        if why := misfit(engine.runs.row(run), file, args):
            raise InvalidInputError(why)
    sys.argv, Engine.lent = [file, *args], engine
    _share(file)
    script = load_script(file)
    if not callable(main := getattr(script, "main", None)):
        raise InvalidInputError(f"{file} has no function main(run).")
    for kind in vars(script).values():
        if isinstance(kind, EffectKind):
            engine.kinds.register(kind)

    def again(name: str) -> str:
        tail = f" -- {shlex.join(args)}" if args else ""
        path = os.path.join(".", file) if file.startswith("-") else file
        return f"stateward run {shlex.quote(path)} --run {shlex.quote(name)}{engine.options}{tail}"

    opening = Opening(name=run, series=series, resume_from=resume_from, args=args, command=again)
    handle = InternalRun(engine.runs, opening)
    try:
        _call(main, handle)
    except BaseException as error:
        if isinstance(error, StatewardError) or not hasattr(handle, "id"):
            raise
        if status := _exit_status(error):
            interrupted = isinstance(error, KeyboardInterrupt | Terminated)
            say(
                f"The run {handle.id!r} {'was interrupted' if interrupted else 'failed'}, with its "
                f"finished steps kept. To continue:\n  {again(handle.id)}"
            )
            sys.exit(status)
    finally:
        if as_json and hasattr(handle, "id"):
            _report(engine, handle)
    say_finished(engine, handle.id)


def _share(file: str) -> None:
    """Lets the processes that the script starts import it, and open the same store."""
    context = click.get_current_context()
    config = context.params["config"]
    variables = {
        "STATEWARD_SCRIPT": os.path.abspath(file),
        "STATEWARD_STORE": named_store(context.params["store"]),
        "STATEWARD_CONFIG": config and os.path.abspath(config),
        "STATEWARD_NAMESPACE": context.params["namespace"],
    }
    for name, value in variables.items():
        if value:
            context.call_on_close(partial(_restore, name, os.environ.get(name)))
            os.environ[name] = value
    sys.path.append(os.path.join(os.path.dirname(os.path.dirname(__file__)), "spawned"))


def _restore(name: str, value: str | None) -> None:
    os.environ.pop(name, None)
    os.environ.update({} if value is None else {name: value})


def _exit_status(error: BaseException) -> int:
    """What Python would exit with, after printing what Python would print."""
    if isinstance(error, KeyboardInterrupt):
        return 130
    if not isinstance(error, SystemExit):
        report_failure(error)
    elif isinstance(error.code, int | None):
        return error.code or 0
    else:
        say(str(error.code))
    return 1


def _call(main: Callable[[Run], Any], run: InternalRun) -> None:
    async def call_async() -> None:
        async with run:
            _announce(run)
            _keep(run, await main(run))

    if is_async(main):
        import asyncio

        return asyncio.run(call_async())
    with run:
        _announce(run)
        _keep(run, main(run))


def _keep(run: InternalRun, result: Any) -> None:
    if result is not None:
        run.set_result(result)


def _announce(run: InternalRun) -> None:
    if run.resumed:
        saved = count(len(run.attempt.fold.results), "step")
        say(f"Resuming the run {run.id!r}, with {saved} saved.")
    else:
        say_starting(run.id)


def _report(engine: Engine, run: InternalRun) -> None:
    from stateward.audit.model import plain
    from stateward.audit.summary import summary_of

    if row := engine.run_row(run.id):
        standing = plain(summary_of(engine, row))
        show_json({**standing, "resumed": run.resumed, "head": str(engine.main.head())})
