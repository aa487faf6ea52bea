"""The files that `stateward init` writes for a task."""

from stateward.agent.task import FOLDER, TEMPLATES
from stateward.errors import InvalidInputError
from stateward.github.workflows import render

# For each choice, its tasks and its workflows.
_CHOICES = {
    "triage": (["triage"], ["triage", "learn"]),
    "review": (["review"], ["review"]),
    "patrol": (["patrol"], ["patrol"]),
    "handover": (["analyst", "executor"], ["handover"]),
}
TASKS = tuple(_CHOICES)

_PROPOSALS = """\
proposals:
  effects: [comment, label, review] # performed at once
  approve: [pull_request] # performed after /approve
"""
_CAPS = """\
agent: # Anybody can open an issue, and each costs tokens. A day is in UTC.
  daily_tokens: 1000000
  daily_tokens_per_author: 200000
"""


def files(task: str, *, action: str, public: bool, encrypt: bool) -> dict[str, str]:
    """By path. The config's part and the workflow for approvals are the same for every task."""
    if task not in _CHOICES:
        raise InvalidInputError(f"There is no task {task!r}. Choose among: {', '.join(TASKS)}.")
    tasks, workflows = _CHOICES[task]
    return {
        ".github/stateward.yml": _CAPS * public + _PROPOSALS,
        **{
            f"{FOLDER}/{name}.yml": (TEMPLATES / "tasks" / f"{name}.yml").read_text("utf-8")
            for name in tasks
        },
        **{
            f".github/workflows/stateward-{name}.yml": _workflow(name, action, public, encrypt)
            for name in (*workflows, "approvals")
        },
    }


def _workflow(name: str, action: str, public: bool, encrypt: bool) -> str:
    # A run's spending counts once it is applied, so only runs in a queue see all of it.
    each = "" if public else "-${{ github.event.number || github.event.issue.number }}"
    values = {"name": name, "action": action, "encrypt": encrypt, "each": each}
    return render(f"agent/templates/workflows/{name}.yml", values)
