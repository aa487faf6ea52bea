"""The config, and the workflow for a command of the user's own."""

import json

from stateward.errors import InvalidInputError
from stateward.github.workflows import render
from stateward.stores import extra_for, redact

CONFIG = ".github/stateward.yml"
_SCRIPT = ".github/stateward/job.py"

_STARTER = '''\
"""If its job is killed or reaches its deadline, the next one goes on after the last step."""


def count(text):
    return len(text.split())


def main(run):
    words = run.step("count", count, "Replace this with work worth keeping.")
    run.memory.put("job/words", words, source=run.id)
'''


def persistence(store: str, *, encrypt: bool) -> str:
    if redact(store) != store:
        raise InvalidInputError(
            "That store URL has a credential in it, and the config is committed. Leave --store "
            "out, and set STATEWARD_STORE from a secret in the workflow."
        )
    lines = ["state_persistence:"]
    if store:
        lines += ["  engine: external", "  external:", f"    url: {json.dumps(store)}"]
    else:
        lines += ["  engine: git # the branch `stateward` of this repository"]
    enabled = "true # with the secret STATE_ENCRYPTION_KEY" if encrypt else "false"
    lines += ["  encryption:", f"    enabled: {enabled}"]
    return "\n".join(lines) + "\n"


def sync_extras(store: str) -> str:
    """The extras that a transaction's workflows install."""
    if store.lower().startswith("artifact:"):
        raise InvalidInputError(
            "A transaction needs a store that decides between writers, which artifacts cannot. "
            "Leave --store out, or name a server."
        )
    return ",".join(filter(None, ("sync", store and extra_for(store))))


def job(command: str, store: str, *, action: str, encrypt: bool) -> dict[str, str]:
    if "${{" in command:
        raise InvalidInputError(
            "--run has a ${{ }} expression, whose text the shell would run. Use a variable, and "
            "set it under the step's `env:`."
        )
    values = {
        "action": action,
        "encrypt": encrypt,
        "runs_agent": "agent run" in command,
        "run": json.dumps(command, ensure_ascii=False) if command else f"stateward run {_SCRIPT}",
        "extra": store and extra_for(store),
        "on_git": not store or store.lower().startswith("git+"),
        "on_issues": store.lower().startswith("github-"),
    }
    files = {".github/workflows/stateward-job.yml": render("cli/init/job.yml", values)}
    return files if command else files | {_SCRIPT: _STARTER}
