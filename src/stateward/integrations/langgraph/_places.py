"""Where a task stands in its graph, for work that a node starts itself.

LangGraph numbers a node's calls of `@task`, and of subgraphs, as they come. It counts on when it
retries the node, so the same work gets another number, and so another id.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from inspect import getclosurevars, isfunction
from itertools import takewhile
from typing import Any

_HANDLER = "node_error_handler"


@dataclass
class Place:
    path: str
    """The name and the task id of each node down to the one that the work belongs to."""
    metadata: Mapping[str, Any]
    checkpoints: dict[str, str]
    """Those of the node's graph and of each graph round it, by namespace."""
    below: str
    """The way on from that node to a `@task` or an error handler, as in `/send:0`."""
    callers: list[str]
    """The ids of the tasks on that way."""
    may_be_retried: bool
    """Whether one of those has a retry policy."""
    is_forked: bool
    """Whether its graph has just gone on from a checkpoint that was named."""


def _loops(settings: Mapping[str, Any]) -> Iterator[tuple[Any, Mapping[str, Any]]]:
    """What runs the task's graph and each graph round it, with the settings of its task."""
    while call := settings.get("__pregel_call"):
        while isfunction(call):  # A node's time limit wraps it, and so does a try.
            call = vars(call).get("inner") or getclosurevars(call).nonlocals["call"]
        yield (loop := call.keywords["schedule_task"].__self__), settings
        settings = loop.config["configurable"] if loop.is_nested else {}


def saved_task(settings: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """A subgraph with `checkpointer=False` is part of the task that runs it."""
    found = None
    for loop, own in reversed([*_loops(settings)]):
        if loop.checkpointer is None and found:
            break
        found = own if loop.checkpointer is not None else None
    return found


def unsaved(settings: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    """The nodes of such subgraphs that the code is in: the path of each, and which try it is at."""
    saved = saved_task(settings)
    for _, own in takewhile(lambda it: it[1] is not saved, _loops(settings)):
        info = own["__pregel_runtime"].execution_info
        yield info.checkpoint_ns, info.node_attempt


def places_of(settings: Mapping[str, Any]) -> list[Place]:
    """The task's own, and then that of each task whose subgraph it is in."""
    return [_place(loop, own) for loop, own in _loops(settings)]


def _place(loop: Any, settings: Mapping[str, Any]) -> Place:
    task, below, callers = loop.tasks[settings["__pregel_task_id"]], "", []
    while (is_handler := task.path[-2] == _HANDLER) or isinstance(task.path[1], tuple):
        below = f"/{task.name}" + ("" if is_handler else f":{task.path[2]}") + below
        origin = task.path[:-2] if is_handler else task.path[1]
        callers.append(task := next(it for it in list(loop.tasks.values()) if it.path == origin))
    node = task.config["configurable"]
    # The caller of a `@task` is listed too, with the checkpoint of its graph.
    outermost = {key: namespace for namespace, key in reversed(node["checkpoint_map"].items())}
    return Place(
        node["checkpoint_ns"],
        task.config["metadata"],
        {namespace: key for key, namespace in reversed(outermost.items())},
        below,
        [it.id for it in callers],
        any(it.retry_policy for it in callers),
        loop.checkpoint_metadata.get("source") == "fork",
    )


class Retries:
    """The subgraphs that nodes have begun while they, or a part of them, were tried again."""

    def __init__(self) -> None:
        self._begun: dict[tuple[str, int, int], list[str]] = {}
        self._loads: Counter[str] = Counter()
        self._rounds: Counter[str] = Counter()
        """By a node's path, how often a part of it that began a subgraph has been tried again."""
        self._partial: set[str] = set()
        """The nodes that may have other subgraphs too, which are counted with that part's."""

    def count(self, path: str) -> int:
        """Goes up whenever that node begins a subgraph."""
        return self._loads[path]

    def note_round(self, path: str, is_alone: bool) -> None:
        self._rounds[path] += 1
        if not is_alone:
            self._partial.add(path)

    def note(self, settings: Mapping[str, Any]) -> None:
        """Is told whenever a graph loads its checkpoint."""
        caller = getattr(settings.get("__pregel_runtime"), "execution_info", None)
        namespace = settings.get("checkpoint_ns", "")
        if not (caller and namespace):
            return
        self._loads[caller.checkpoint_ns] += 1
        tries = caller.node_attempt, self._rounds[caller.checkpoint_ns]
        if tries > (1, 0):
            begun = self._begun.setdefault((caller.checkpoint_ns, *tries), [])
            begun += [namespace] * (namespace not in begun)

    def first_names(self, namespace: str) -> dict[str, str]:
        """For that subgraph and those round it: the namespaces that the first try gave them.

        It is empty for one with `checkpointer=True`, whose namespace outlasts the node, and where
        only a part of the node was tried again.
        """
        found = {}
        for (caller, *_), begun in self._begun.copy().items():
            for number, own in enumerate(begun):
                base = re.sub(r"\|\d+$", "", own)
                first = base + f"|{number}" * bool(number)
                if own != first and f"{namespace}|".startswith(f"{own}|"):
                    found[own] = first if base == caller and caller not in self._partial else ""
        return found

    def forget(self, task_id: str) -> None:
        for key in [key for key in self._begun.copy() if task_id in key[0]]:
            self._begun.pop(key, None)
        for path in [path for path in self._loads.copy() if task_id in path]:
            del self._loads[path], self._rounds[path]
            self._partial.discard(path)
