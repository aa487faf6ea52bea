"""Runs the command line, in this process for speed or in a real one to be killed."""

import json
import subprocess
import sys

from click.testing import CliRunner

from stateward.cli import root

STATEWARD = [sys.executable, "-m", "stateward"]


def cli(*arguments, status=0, input=None):
    """Any exception that escapes, which a user would see as a traceback, fails the test."""
    result = CliRunner().invoke(root, list(map(str, arguments)), input, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def cli_json(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout)


def process(*arguments, status=0, **options):
    done = subprocess.run(
        [*STATEWARD, *map(str, arguments)], capture_output=True, text=True, check=False, **options
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done
