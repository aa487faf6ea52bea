"""The tools that a task can name."""

import copy
from collections.abc import Iterable

from stateward.agent.task import Task
from stateward.agent.tools import files, github, memory
from stateward.agent.tools.base import Tool
from stateward.errors import InvalidInputError

BUILT_IN = {
    each.name: each
    for module in (files, github, memory)
    for each in vars(module).values()
    if isinstance(each, Tool)
}


def tools_for(task: Task, own: Iterable[Tool] = ()) -> list[Tool]:
    """Only those that the task lists. No other is described to the model, or can be called."""
    known = BUILT_IN | {each.name: each for each in own}
    if unknown := [name for name in task.tools if name not in known]:
        raise InvalidInputError(
            f"The task {task.name!r} lists the tool {unknown[0]!r}. There are: {', '.join(known)}."
        )
    chosen = [copy.copy(known[name]) for name in dict.fromkeys(task.tools)]
    for each in chosen:
        if each.function is files.shell.function:
            each.description += f" Only these are allowed: {'; '.join(task.shell.allow)}"
        each.definition = {**each.definition, "description": each.description}
    return chosen
