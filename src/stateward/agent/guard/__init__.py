"""Guardrails that hold whatever the model says: which commands run, and which files are touched.

A refusal is a `StateAccessDeniedError`, and a malformed request an `InvalidInputError`. Both
have a message that is meant to go back to the model.
"""

from stateward.agent.guard.allowlist import Allowlist
from stateward.agent.guard.commands import CommandResult, CommandRunner
from stateward.agent.guard.workspace import Workspace, names_protected

__all__ = ["Allowlist", "CommandResult", "CommandRunner", "Workspace", "names_protected"]
