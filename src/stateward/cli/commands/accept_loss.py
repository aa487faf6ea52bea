import click

from stateward.cli.options import with_engine
from stateward.cli.output import say
from stateward.engine import Engine
from stateward.memory import local


@click.command()
@click.argument("store_id", metavar="[ID]", required=False)
@with_engine
def command(engine: Engine, store_id: str | None) -> None:
    """Go on with a store that was deleted, replaced or rewound.

    This machine forgets what it saw there before. The store itself is not changed. Effects that
    the store no longer records can be performed again.

    ID is in the message that refused the store. Without it, the usual store is meant.

    \b
    Example:
      stateward accept-loss 3f9a12bc77d0
      stateward accept-loss --store sqlite:///state.db
    """
    index = engine.index_path()
    engine.close()  # Windows cannot remove an open file.
    if store_id is not None or index:
        local.forget(local.short_id(index) if store_id is None else store_id)
    say("This machine has forgotten what the store held before, and takes it as it is now.")
