from typing import Any

import click

from stateward._util.clock import seconds
from stateward._util.redact import storable
from stateward.cli.options import chosen, not_empty, run_options, with_engine
from stateward.cli.output import say, show, show_json
from stateward.engine import Engine
from stateward.errors import InvalidInputError
from stateward.log.records import Approval
from stateward.runs import approvals, waits
from stateward.runs.attempt import Attempt
from stateward.runs.internal import InternalRun
from stateward.runs.manager import Opening
from stateward.runs.recorded import digest_of
from stateward.shell import outages
from stateward.shell.local import Notes
from stateward.shell.script import Kind, Script
from stateward.upkeep.workers import to_work_on

_APPROVAL = "approval"


@click.command()
@click.option("--sleep", metavar="TIME", help="For this long.")
@click.option("--for", "name", metavar="NAME", help="For a value from `stateward send`.")
@click.option("--ask", metavar="QUESTION", callback=not_empty, help="For a person's answer.")
@click.option("--approval", metavar="ACTION", callback=not_empty, help="For a person's yes.")
@click.option("--timeout", metavar="TIME", help="Then exit with 1. An approval is asked again.")
@click.option("--json", "as_json", is_flag=True, help="Print text as JSON too.")
@run_options
@with_engine
def command(
    engine: Engine,
    run: str | None,
    series: str | None,
    timeout: str | None,
    as_json: bool,
    **asked: str | None,
) -> None:
    """Wait in a script, and print the value, the answer or the approval's comment.

    A wait of a minute or more pauses the run, with exit status 75. Start the script again, or let
    `stateward resume --due` do so, and it goes on once the wait is over.

    \b
    Examples:
      stateward wait --run 42 --sleep 2h
      result=$(stateward wait --run 42 --for ci --timeout 1d)
      region=$(stateward wait --run 42 --ask 'Which region?')
      stateward wait --run 42 --approval 'Publish 1.4.0'
    """
    run, series = to_work_on(engine.runs, *chosen(run, series))
    given = [(way, text) for way, text in asked.items() if text is not None]
    if len(given) != 1:
        raise InvalidInputError("Give one of --sleep, --for, --ask and --approval.")
    if timeout is not None and asked["sleep"] is not None:
        raise InvalidInputError("A sleep has no --timeout.")
    if timeout is not None:
        seconds(timeout, "--timeout")
    way, text = given[0]
    with outages.noted(_kind(way, text)[0]):
        value = _in_run(engine, run, series, way, text, timeout)
    if asked["sleep"] is None:
        show(value) if isinstance(value, str) and not as_json else show_json(value)


def _in_run(
    engine: Engine, run: str | None, series: str | None, way: str, text: str, timeout: str | None
) -> Any:
    kind = _kind(way, text)
    length: float | None = None
    engine.gate.catch_up()
    attempt = Attempt(engine.gate, engine.runs.name_for(run, series))
    kind = attempt.fold.named(kind[0]), kind[1]
    script = Script(attempt, Notes(engine.log.namespace, attempt.name))
    # A sleep's length is often random, or worked out from the time. It is the same sleep.
    if way == "sleep" and (length := script.sleep_again(kind)) is not None:
        kind = waits.identity("sleep", length)
    script.require_going(kind)
    opening = Opening(name=run, series=series, share="script", finish=False, attempt=attempt)
    opening.process = script.caller.process
    with InternalRun(engine.runs, opening) as handle:
        turn = script.next_wait(kind)
        handle.replay.body.take_up(kind, turn.occurrence, ())
        handle.replay.body.unreached.clear()  # The script's other waits are not this one, changed.
        script.sign_wait(turn)
        with script.taking(turn):
            return _wait(handle, way, text, timeout) if length is None else handle.sleep(length)


def _kind(way: str, text: str) -> Kind:
    if way == "approval":
        return _APPROVAL, digest_of(Approval(approvals.action_of(text), 0))
    if way == "sleep":
        return waits.identity("sleep", seconds(text, "--sleep"))
    return (
        waits.identity("value", text)
        if way == "name"
        else waits.identity("question", storable(text))
    )


def _wait(run: InternalRun, way: str, text: str, timeout: str | None) -> Any:
    if way == "approval":
        say(f"Approved by {run.approval(_APPROVAL, text, expires=timeout or '7d')!r}.")
        return run.approval_comment(_APPROVAL)
    if way == "sleep":
        return run.sleep(text)
    return (run.wait_for if way == "name" else run.ask)(text, timeout=timeout)
