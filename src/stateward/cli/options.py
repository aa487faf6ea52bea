"""The options that commands share."""

import os
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from stateward.cli.output import suggest_with
from stateward.errors import InvalidInputError

if TYPE_CHECKING:
    from stateward.engine import Engine

Command = Callable[..., Any]

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
store_option = click.option(
    "--store", metavar="URL", help="The store. Default: STATEWARD_STORE, the config."
)
generation_option = click.option(
    "--if-generation",
    type=click.IntRange(0),
    metavar="N",
    help="Only if the key's version number is N. 0 means that it must not exist.",
)


def not_empty(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    """An unset variable, as in `--namespace "$TEAM"`, must not pass for the default."""
    if value is not None and not value.strip():
        raise click.BadParameter("it is empty. Give it a value, or leave it out.")
    return value


def _one_each(context: click.Context, option: click.Parameter, values: Any) -> Any:
    if any("," in value for value in values):
        raise click.BadParameter("it has a comma. Repeat the option for each value.")
    return values


def tag_option(help: str) -> Callable[[Command], Command]:
    return click.option("--tag", "tags", multiple=True, callback=_one_each, help=help)


def cite_option(help: str) -> Callable[[Command], Command]:
    names = ("--cite", "--cites", "cites")
    return click.option(*names, multiple=True, metavar="PATH[#L1-L9]", help=help)


def named_store(store: str | None) -> str | None:
    """`--store`, after the command's name or before it.

    An empty one, as from an unset variable, stays empty and is refused. It must not pass for the
    default store.
    """
    return click.get_current_context().find_root().params.get("store") if store is None else store


def with_engine(
    command: Command, proposals: str | None = None, load: Callable[[str | None], Any] | None = None
) -> Command:
    """Adds `--store`, `--config` and `--namespace`, and passes the open engine first.

    `load` reads the config, for a command that does so in its own way.
    """

    @store_option
    @click.option(
        "--config", metavar="FILE", callback=not_empty, help="Default: .github/stateward.yml."
    )
    @click.option(
        "--namespace",
        metavar="NAME",
        callback=not_empty,
        help="A separate state in the same store.",
    )
    @wraps(command)
    def opened(store: str | None, config: str | None, namespace: str | None, **options: Any) -> Any:
        from stateward.engine import Engine

        store = named_store(store)
        suggested = suggest_with(store, config, namespace)
        settings = load(config) if load else config
        with Engine(
            store, config=settings, namespace=namespace, proposals=proposals, options=suggested
        ) as engine:
            return command(engine, **options)

    return opened


def with_trusted_engine(command: Command) -> Command:
    """For `apply`, which writes to the store even where STATEWARD_PROPOSALS is set for all jobs."""
    return with_engine(command, proposals="")


def with_caller(command: Command) -> Command:
    """Adds `--agent` and `--session`, and passes them as `context`."""

    @click.option("--agent", envvar="STATEWARD_AGENT", default="", help="Your name in the policy.")
    @click.option("--session", envvar="STATEWARD_SESSION", default="", help="The caller's session.")
    @wraps(command)
    def called(*args: Any, agent: str, session: str, **options: Any) -> Any:
        from stateward.log.acting import acting
        from stateward.memory.types import AgentContext

        with acting(agent=agent):
            return command(*args, context=AgentContext(agent, session), **options)

    return called


def with_person(command: Command) -> Command:
    """Adds `--by`, whom the audit then names for all that the command writes."""

    @click.option(
        "--by", envvar="STATEWARD_BY", default="", metavar="NAME", help="Your name in the audit."
    )
    @wraps(command)
    def called(*args: Any, by: str, **options: Any) -> Any:
        from stateward.log.acting import acting

        with acting(person=by):
            return command(*args, **options)

    return called


def run_options(command: Command) -> Command:
    """Adds `--run` and `--series`, passed as `run` and `series`. See `chosen`."""
    series = click.option(
        "--series", metavar="NAME", help="Resume this series' unfinished run, or start its next."
    )
    return click.option("--run", metavar="ID", help="The run's id.")(series(command))


def chosen(run: str | None, series: str | None) -> tuple[str | None, str | None]:
    """With neither option, the environment decides, as the action sets it."""
    if run is None and series is None:
        run = os.environ.get("STATEWARD_RUN") or None
        series = None if run else os.environ.get("STATEWARD_SERIES") or None
    if (run is None) == (series is None):
        raise InvalidInputError("Give either --run ID or --series NAME.")
    return run, series


def in_script(command: Command) -> Command:
    """Between a script's steps, the command belongs to the run that the environment names.

    Put it below `with_engine`.
    """

    @wraps(command)
    def called(engine: "Engine", **options: Any) -> Any:
        is_named = any(os.environ.get(f"STATEWARD_{name}") for name in ("RUN", "SERIES"))
        if not is_named or engine.gate.step_file:
            return command(engine, **options)
        from stateward.shell.between import BetweenSteps
        from stateward.upkeep.workers import to_work_on

        with BetweenSteps(engine.runs, *to_work_on(engine.runs, *chosen(None, None))).active():
            return command(engine, **options)

    return called


def existing_run(command: Command) -> Command:
    """Adds the argument RUN and its stand-ins. Put it below `with_engine`; it passes `run`."""

    @click.argument("run", required=False)
    @click.option("--run", "named", metavar="ID", help="The same as RUN.")
    @click.option("--series", metavar="NAME", help="The newest run of this series.")
    @wraps(command)
    def found(
        engine: "Engine", run: str | None, named: str | None, series: str | None, **options: Any
    ) -> Any:
        if sum(given is not None for given in (run, named, series)) > 1:
            raise InvalidInputError("Name the run once: as RUN, --run or --series.")
        if series is not None:
            engine.gate.catch_up()
            run = engine.runs.name_for(None, series, new=False)
        return command(engine, run=run or named, **options)

    return found


def required(run: str | None) -> str:
    if not run:
        raise InvalidInputError("Name a run. `stateward runs` lists them.")
    return run
