import shlex
from typing import Any

import click

from stateward._util.clock import seconds
from stateward.cli.options import chosen, run_options, with_engine
from stateward.cli.output import say, say_finished, say_starting
from stateward.engine import Engine
from stateward.errors import InvalidInputError
from stateward.runs.attempt import Attempt
from stateward.runs.internal import InternalRun
from stateward.runs.manager import Opening
from stateward.shell import outages
from stateward.shell.caller import Caller
from stateward.shell.command import Command, CommandStep
from stateward.shell.local import Notes
from stateward.shell.script import Script
from stateward.shell.storage import own_files
from stateward.upkeep.workers import to_work_on
from stateward.values import check_name


class _Step(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Splits at `--` first, or a forgotten NAME would be filled in from the command."""
        end = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:end])
        ctx.params["arguments"] = args[end + 1 :]
        return rest


@click.command(cls=_Step)
@click.argument("names", nargs=-1, metavar="NAME -- COMMAND...")
@run_options
@click.option("--path", "paths", multiple=True, metavar="PATH", help="Save it. Can be repeated.")
@click.option("--every", metavar="TIME", help="Also save the paths this often, and if it fails.")
@click.option("--effect", is_flag=True, help="It changes the outside world.")
@click.option("--idempotent", is_flag=True, help="The effect is safe to repeat.")
@click.option("--probe", metavar="SHELL", help="Exits with 0 if the effect was done, 1 if not.")
@click.option("--finish", is_flag=True, help="End the run, after the step if there is one.")
@with_engine
def command(
    engine: Engine, run: str | None, series: str | None, finish: bool, **options: Any
) -> None:
    """Run a command once. When the run is resumed, print its output and restore its paths.

    Only exit status 0 counts as done, and any other is passed on. Restoring makes a path as it
    was saved. If that would lose newer work, the run pauses instead.

    \b
    Examples:
      stateward step build --run 42 --path dist -- npm run build
      stateward step agent --run 42 --path src --every 5m -- ./agent.sh
      stateward step publish --run 42 --effect --finish -- npm publish
    """
    run, series = to_work_on(engine.runs, *chosen(run, series))
    if finish and not any(options.values()):
        return _finish(engine, run, series)
    step = _checked(**options)

    def again(name: str) -> str:
        if (origin := Caller().origin) and origin.name:
            return ""  # This one command would go on without the script's other steps.
        flags = [word for path in step.paths for word in ("--path", path)]
        flags += [f"--{key}={options[key]}" for key in ("every", "probe") if options[key]]
        flags += [f"--{key}" for key in ("effect", "idempotent") if options[key]]
        words = ["stateward", "step", step.name, "--run", name, *flags, *["--finish"] * finish]
        return f"{shlex.join(words)}{engine.options} -- {shlex.join(step.arguments)}"

    def prepared() -> tuple[InternalRun, CommandStep]:
        attempt = Attempt(engine.gate, engine.runs.name_for(run, series))
        opening = Opening(
            name=run, series=series, command=again, share="script", finish=finish, attempt=attempt
        )
        opening.process = Caller().process or None
        handle = InternalRun(engine.runs, opening)
        return handle, CommandStep(handle, attempt, step, spare, say)

    spare = own_files(engine.runs) if step.paths else []
    with outages.noted(step.name):
        engine.gate.catch_up()
        handle, work = prepared()
        if series and work.give_way():
            say(f"The open run of the series {series!r} began on another commit, and is abandoned.")
            handle, work = prepared()
        with handle:
            if not handle.resumed:
                say_starting(handle.id)
            work.perform()
    if finish:
        say_finished(engine, handle.id)


def _checked(names: tuple[str, ...], every: str | None, **options: Any) -> Command:
    if len(names) != 1 or not options["arguments"]:
        raise InvalidInputError(
            "Give one name, then --, then the command: stateward step build --run ID -- make"
        )
    interval = None if every is None else seconds(every, "--every")
    step = Command(name=check_name(names[0], "step name"), every=interval, **options)
    if interval is not None and not (interval and step.paths):
        raise InvalidInputError("--every needs a time above 0, and a --path to save.")
    if (step.idempotent or step.probe is not None) and not step.effect:
        raise InvalidInputError("--idempotent and --probe describe an effect. Add --effect.")
    if step.probe is not None and not step.probe.strip():
        raise InvalidInputError("--probe is empty, and so would always say that it was done.")
    return step


def _finish(engine: Engine, run: str | None, series: str | None) -> None:
    engine.gate.catch_up()
    attempt = engine.runs.read(engine.runs.name_for(run, series, new=False))
    name = attempt.name
    Script(attempt, Notes(engine.log.namespace, name)).require_going()
    opening = Opening(name=name, share="script", process=Caller().process or None)
    with InternalRun(engine.runs, opening):
        pass
    say_finished(engine, name)
