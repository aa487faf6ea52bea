from typing import TYPE_CHECKING

import click

from stateward._util.documents import parse_json
from stateward.cli.options import existing_run, required, with_engine
from stateward.cli.output import say, say_written
from stateward.errors import InvalidInputError

if TYPE_CHECKING:
    from stateward.engine import Engine


@click.command()
@click.option("--step", default="", help="The effect, if several are in doubt.")
@click.option("--done", is_flag=True, help="The effect happened.")
@click.option("--result", metavar="JSON", help="With --done: what it returned.")
@click.option("--not-done", is_flag=True, help="It did not, so the run may perform it.")
@click.option("--redo", metavar="POINTER", help="Work again from a step, checkpoint:N or start.")
@click.option("--abandon", is_flag=True, help="End the run for good.")
@click.option("--fork", metavar="NAME", help="Choose this side of a forked artifact history.")
@click.option("--by", default="", metavar="NAME", help="Who says so. Default: the current user.")
@with_engine
@existing_run
def command(
    engine: "Engine",
    run: str | None,
    step: str,
    done: bool,
    result: str | None,
    not_done: bool,
    redo: str | None,
    abandon: bool,
    fork: str | None,
    by: str,
) -> None:
    """Settle what a paused run cannot: an effect in doubt, or work to do again.

    \b
    Example:
      stateward resolve order-1 --done --result '{"charge": "ch_81"}'
      stateward resolve order-1 --redo risk_check
    """
    if sum(map(bool, (done, not_done, redo, abandon, fork))) != 1:
        raise InvalidInputError(
            "Choose one of --done, --not-done, --redo, --abandon and --fork. "
            "`stateward logs RUN` shows where the run stopped."
        )
    if (result is not None and not done) or (step and not (done or not_done)):
        raise InvalidInputError("--result goes with --done, and --step with --done or --not-done.")
    if fork:
        return _choose_fork(engine, fork)
    run, runs = required(run), engine.runs
    if abandon:
        runs.abandon(run, by=by)
        return say(f"Abandoned the run {run!r}.")
    if redo:
        runs.redo(run, redo, by=by)
        say_written(engine, f"The run {run!r} will work again from {redo!r}.")
    else:
        value = None if result is None else parse_json(result, "--result")
        settled = runs.resolve(run, step, done=done, result=value, by=by)
        say(f"Recorded that {settled!r} was {'done' if done else 'not done'}.")
    say(runs.advice(runs.read(run)).resume())


def _choose_fork(engine: "Engine", name: str) -> None:
    from stateward.memory.database import discard

    engine.log.require_writable("Choosing a history")
    if not (choose := getattr(engine.log.backend.store, "choose_fork", None)):
        raise InvalidInputError("This store cannot fork: it lets only one writer win.")
    choose(name)
    discard(engine.index_path())  # It may have followed the other side.
    say(f"The history now goes on from {name!r}.")
