import click

from stateward.cli.agent_learn import classify, learn


@click.group(commands=[learn, classify])
def command() -> None:
    """Triage issues by what the repository's history teaches.

    \b
    Example:
      stateward agent learn history.json
      stateward agent classify new.json --json
    """
