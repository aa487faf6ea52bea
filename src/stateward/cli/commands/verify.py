import click
from msgspec.structs import asdict

from stateward._util.wording import count
from stateward.cli.options import as_json, with_engine
from stateward.cli.output import progress, show, show_json
from stateward.engine import Engine
from stateward.upkeep.verify import verify


@click.command()
@click.option("--head", "heads", multiple=True, help="A head that was printed before.")
@as_json
@with_engine
def command(engine: Engine, heads: tuple[str, ...], as_json: bool) -> None:
    """Check every commit, and print the head.

    A chain cannot show that its end was cut off. Keep the head elsewhere, and pass it next time.

    \b
    Example:
      stateward verify --head 12:9f86d081884c7d65
    """
    with progress("Verifying commit") as tick:
        verified = verify(engine, heads, tick)
    if as_json:
        show_json({"ok": True, **asdict(verified)})
    elif verified.commits:
        show(f"Intact: {count(verified.commits, 'commit')} in {count(verified.streams, 'stream')}.")
        show(f"Head: {verified.head}")
    else:
        show("The store is empty.")
