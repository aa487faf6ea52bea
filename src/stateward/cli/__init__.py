"""The command line.

`stateward NAME` is the attribute `command` of the module `commands/NAME.py`, which alone is
imported. So a command pays for no other's start-up.
"""

import os
import sys
from importlib import import_module
from typing import Any

import click

from stateward.cli.output import say
from stateward.errors import StatewardError

_FOLDER = os.path.join(os.path.dirname(__file__), "commands")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        files = (name for name in os.listdir(_FOLDER) if not name.startswith("_"))
        return sorted(name[:-3].replace("_", "-") for name in files if name.endswith(".py"))

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in self.list_commands(ctx):
            return None
        module = import_module(f"{__name__}.commands.{name.replace('-', '_')}")
        command: click.Command = module.command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except StatewardError as error:
            say(str(error))
            ctx.exit(error.exit_status)
        except KeyboardInterrupt:
            say("Interrupted. What was saved is kept.")
            ctx.exit(130)
        except OSError as error:
            if isinstance(error, BrokenPipeError):
                raise
            say(f"{error.filename or 'Error'}: {error.strerror or error}.")
            ctx.exit(1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--store", metavar="URL", help="The store, for whichever command follows.")
@click.version_option(package_name="stateward")
def root(store: str | None) -> None:
    """Durable, governed state for AI agents in GitHub Actions.

    \b
    Example:
      echo '"ok"' | stateward state save order:1:risk --source risk_check_9
      stateward state load order:1:risk

    \b
    Exit status: 0 done, 1 failed, 2 bad usage or input, 3 not found, 4 conflict,
    5 refused, 75 paused or unavailable.
    """


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(encoding="utf-8", errors="backslashreplace")
    root(prog_name="stateward")
