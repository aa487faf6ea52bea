import click

from stateward._util.clock import seconds
from stateward.audit.cost.forecast import blocks, forecast
from stateward.audit.model import plain
from stateward.cli.options import as_json, with_engine
from stateward.cli.output import show_json
from stateward.cli.reporting import show_blocks
from stateward.engine import Engine
from stateward.errors import InvalidInputError


@click.command()
@click.option("--series", default="", metavar="NAME", help="Go by the runs of this series alone.")
@click.option("--assume", is_flag=True, help="Go by no recorded run.")
@click.option("--runs", metavar="N", help="In a month.")
@click.option("--month", metavar="N", help="Price the Nth month, as storage adds up. Default: 1.")
@click.option("--jobs", metavar="N", help="Jobs in a run: 1 if it never resumes.")
@click.option("--steps", metavar="N", help="Plain steps and checkpoints in a run.")
@click.option("--effects", metavar="N", help="In a run.")
@click.option("--writes", metavar="N", help="Steps that save facts, in a run.")
@click.option("--step-time", metavar="DURATION", help="Of each step.")
@click.option("--step-bytes", metavar="N", help="What each step stores, once compressed.")
@click.option("--model", metavar="PROVIDER:NAME", help="The model to price the tokens for.")
@click.option("--input-tokens", metavar="N", help="In a run.")
@click.option("--output-tokens", metavar="N", help="In a run.")
@click.option("--runner", help="linux, linux_1_core, linux_arm64, windows, macos or free.")
@click.option("--interval", metavar="DURATION", help="Default: the config's checkpoint_interval.")
@as_json
@with_engine
def command(
    engine: Engine,
    series: str,
    assume: bool,
    interval: str | None,
    as_json: bool,
    **workload: str | None,
) -> None:
    """Estimate a month's storage, requests, runner minutes and tokens on each engine.

    It goes by the last 30 days' runs. An option, or the config's `cost` section, overrides them.

    \b
    Example:
      stateward cost --series nightly
      stateward cost --assume --runs 600 --steps 200 --step-time 5s --interval 1m
    """
    if assume and series:
        raise InvalidInputError("Choose either --assume or --series.")
    month = forecast(
        engine,
        {name: value for name, value in workload.items() if value is not None},
        series=series,
        interval=None if interval is None else seconds(interval, "--interval"),
        from_runs=not assume,
    )
    if as_json:
        return show_json(plain(month))
    show_blocks(blocks(month))
