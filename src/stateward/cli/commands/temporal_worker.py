import signal

import click

from stateward._util.extras import needs
from stateward.cli.options import named_store, store_option
from stateward.cli.output import say
from stateward.errors import InvalidInputError


@click.command()
@store_option
@click.option("--config", metavar="FILE", help="Default: .github/stateward.yml.")
def command(store: str | None, config: str | None) -> None:
    """Serve a Temporal store's writes until stopped.

    A job that writes runs a worker of its own, unless its store URL has worker=external. This one
    serves every repository on its task queue, and can be killed at any moment.

    \b
    Example:
      stateward temporal-worker --store 'temporal://localhost?task_queue=gh-aw-projects'
    """
    from stateward import config as settings
    from stateward import stores

    # It opens no log, so it needs no encryption key.
    store = named_store(store)
    url = (settings.load(config).store_url() if store is None else store).strip()
    if not url.lower().startswith("temporal:"):
        raise InvalidInputError(
            f"The store is {stores.redact(url)!r}, which needs no worker. Name a Temporal store, "
            "as in --store temporal://localhost."
        )
    with needs("temporal", "The Temporal worker"):
        from stateward.stores import temporal

    worker = temporal.connect(url)
    where = f"the task queue {worker.settings.task_queue} of {worker.settings}"
    # A service manager stops it so. Shutting down hands its streams to other workers at once.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        worker.serve(ready=lambda: say(f"Serving {where}. Stop with Ctrl-C."))
    except KeyboardInterrupt:
        say("Stopping.")
    finally:
        worker.close()
