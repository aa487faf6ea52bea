"""Steps and effects in a graph's nodes.

LangGraph runs a node again from its start after a kill, an interrupt or an error, under the same
task id. So each task that makes a call has a run, named after that id, and each time that the node
is run is an attempt of it. The run begins with the first call, and ends when the saver is told how
the task did. Editing the state of a graph that has stopped in a node gives that node a new id, and
it then goes on with the run that it had. The run of a `@task` is named after its node's.

What is tried again within a node, as by `with_retry` or a tool's middleware, stays in that attempt.
It is given its earlier calls again (`_retrying.py`).

A run that has paused is kept until its thread is next loaded, so that nothing round its node, such
as an error handler or the node that called its subgraph, can go on as after an error.
"""

import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from operator import methodcaller
from typing import Any

from langchain_core.runnables.config import RunnableConfig, var_child_runnable_config
from langgraph.checkpoint.base import get_checkpoint_id

from stateward.errors import (
    InvalidInputError,
    RunPausedError,
    StateNotFoundError,
    StateUnavailableError,
    StatewardError,
)
from stateward.integrations._versions import VersionStreams
from stateward.integrations.langgraph._edits import earlier_ids, id_in_retries
from stateward.integrations.langgraph._places import Retries, places_of, saved_task, unsaved
from stateward.integrations.langgraph._retrying import (
    Round,
    follow_retries,
    follow_tools,
    require_no_repeat,
    rounds_in,
)
from stateward.log.records import Record
from stateward.runs import loops
from stateward.runs.accepting import is_accepted
from stateward.runs.attempt import Attempt
from stateward.runs.branches import running_loop
from stateward.runs.calls import Call, in_thread
from stateward.runs.internal import InternalRun
from stateward.runs.manager import Opening, Runs
from stateward.runs.run import find_hosts
from stateward.state import State, engine_of

_SAVING_SECONDS = 120
_USE_SYNC = 'Run the graph with durability="sync".'
_HANDLED = "__error_source_node__"
_NUMBERS = re.compile(r":\d+(?=/|$)")

Effects = dict[tuple[str, str, str], set[str]]
"""The runs that may have an effect, by the names of its `@task` and its own, and its digest."""


@dataclass
class _Task:
    """One time that a node is run."""

    nodes: "NodeRuns"
    path: str
    """The name and the task id of each node down to this one, through any subgraphs."""
    turn: tuple[int, int]
    """Differs each time: LangGraph makes a new scratchpad, or else counts a retry."""
    settings: Mapping[str, Any] = field(compare=False)

    def run(self) -> InternalRun:
        return self.nodes.run_of(self)


@dataclass
class _Tries:
    """What a `_Task` may try again."""

    task: _Task
    tools: dict[str, Round] = field(default_factory=dict)
    """The latest try of each tool's call."""
    nodes: dict[tuple[str, int], Round] = field(default_factory=dict)
    """Those of the nodes in subgraphs without checkpoints, by path and number."""
    rounds: list[Round] = field(default_factory=list)
    has_tasks: bool = False
    """Whether a try has called a `@task`, which the next would give another number."""


class _NodeRun:
    def __init__(self, task: _Task, state: State, threads: VersionStreams) -> None:
        settings = task.settings
        self.task, places = task, places_of(settings)
        self.place = places[0]
        may_repeat = task.nodes.has_tasks_in_rounds
        self._retriable = next(
            (it for it in reversed(places) if it.may_be_retried or may_repeat(it.callers)), None
        )
        self._failure: StatewardError | None = None
        self._awaited: dict[str, str] = dict(self.place.checkpoints)
        self._durability = settings.get("__pregel_durability", "async")
        if self._durability == "exit":
            raise InvalidInputError(
                f'With durability="exit", a killed graph would repeat its effects. {_USE_SYNC}'
            )
        self._thread_id = str(settings["thread_id"])
        self._thread = threads.named(self._thread_id)
        if any(place.is_forked for place in places):  # Its run's name depends on that checkpoint.
            for seconds in self._waits():
                if self._are_saved(only=[it for it in places if it.is_forked][-1].checkpoints):
                    break
                time.sleep(seconds)
        self._runs = runs = engine_of(state).runs
        self._namespace = self.place.path.rpartition("|")[0]
        self._retried = task.nodes.retries.first_names(self._namespace)
        self.run = InternalRun(runs, Opening(name=self._name(runs), resume_from="latest"))
        self.run.begin_hosted(self._before_work, self._rounds)
        if self.run.resumed:
            self.run.steps.held.opened_in = loops.stack("langgraph.")
        self._is_open, self._lock = True, threading.Lock()
        self._replay = self.run.replay

    @property
    def pause(self) -> RunPausedError | None:
        stopped = self._replay.stopped
        return stopped if isinstance(stopped, RunPausedError) else None

    def is_left_over(self, thread_id: str) -> bool:
        return self._thread_id == thread_id and not self._is_open

    def is_beneath(self, task: _Task) -> bool:
        """Whether that other task may have caught its error. Two `@task`s are side by side."""
        place = places_of(task.settings)[0]
        is_inside = f"{self.place.path}|".startswith(f"{place.path}|")
        is_own = self.task.path == task.path and self.place.below == place.below
        return is_inside and not (is_own or (place.below and self.place.below))

    def _name(self, runs: Runs) -> str:
        place, first = self.place, self._retried.get(self._namespace) or self._namespace
        node, _, own = place.path.rpartition("|")[2].rpartition(":")
        ids = self._thread.look(partial(earlier_ids, place, first))
        self._may_have_moved = bool(self._retriable or (place.below and ids))
        ids += [id_in_retries(place, first)] * bool(first) + [own] * (first == self._namespace)
        self._node_runs = [f"{self._thread_id}/{node}:{task}" for task in ids]
        for name in self._node_runs[:-1]:
            with suppress(StateNotFoundError):
                return runs.row(name + place.below).name
        return self._node_runs[-1] + place.below

    def end(self, writes: Mapping[str, Any]) -> None:
        """Raises, each time, if the node swallowed a pause or left an effect in doubt."""
        with self._lock:
            if self._is_open:
                self._is_open, error = False, writes.get("__error__")
                if "__interrupt__" in writes:
                    why = f"The run {self.run.id!r} is paused: its node waits at an interrupt."
                    how = f"To continue, resume the graph's thread {self._thread_id!r}."
                    error = RunPausedError(why, reason="waiting", remedy=how)
                try:
                    self.run.end_hosted(error)
                except StatewardError as failure:
                    self._failure = failure
        if self._failure:
            raise self._failure

    async def _before_work(self, call: Call) -> None:
        if call.effect and any(
            namespace != self._namespace or not first for namespace, first in self._retried.items()
        ):
            raise InvalidInputError(
                f"{call.name!r} could be repeated: a retry has begun its subgraph anew. "
                "Resume the graph, and it goes on where it failed. "
                "Give the retry policy to the inner nodes instead."
            )
        await self._wait_for_checkpoints(call)
        if call.effect and call.new and self._may_have_moved:
            await self.run.steps.blocking(call, partial(self._require_first, call))

    def _rounds(self) -> list[Round]:
        config = var_child_runnable_config.get() or {}
        if not config:  # A plain thread is not told which try has started it.
            return self.task.nodes.open_rounds(self.task)
        nodes = unsaved(config.get("configurable", {}))
        return [*rounds_in(config), *(self.task.nodes.round_of(self.task, *it) for it in nodes)]

    def _require_first(self, call: Call) -> None:
        """A `@task` is known only by its number, which an edit or a retry can change."""
        work, outer = _NUMBERS.sub("", self.place.below), self._retriable or self.place
        with self.task.nodes.effects_below(outer.path, self._recorded_effects) as known:
            others = known.setdefault((work, call.name, call.digest), set())
            others.add(self.run.id)
            names = sorted(others - {self.run.id})
        for other in map(self._runs.read, names):
            for step, effect, record in _effects_of(other):
                if effect == (call.name, call.digest) and not is_accepted(other, step, record):
                    again = self._runs.advice(other).command("resolve", "--accept", step)
                    raise self.run.advice.pause(
                        "changed",
                        f"the run {other.name!r} has begun an equal {call.name!r}. It may be "
                        "this same task, from before its node was retried or the state was edited.",
                        "After a retry, resume the graph. After an edit, put the tasks back in "
                        f"their order. Or, to have it done again:\n  {again}",
                    )

    def _recorded_effects(self) -> Effects:
        found: Effects = {}
        for row in self._runs.rows():
            for name in filter(row.name.startswith, self._node_runs):
                work = _NUMBERS.sub("", row.name.removeprefix(name))
                for _, effect, _ in _effects_of(self._runs.read(row.name)):
                    found.setdefault((work, *effect), set()).add(row.name)
        return found

    async def _wait_for_checkpoints(self, call: Call) -> None:
        """A task's id comes from its checkpoint, which LangGraph may still be saving."""
        if running_loop() and not call.awaited and self._durability != "sync":
            raise InvalidInputError(
                f"{call.name!r} is a plain function in an async node, so it cannot wait for the "
                f"graph's checkpoint to be saved. {_USE_SYNC} Or make it an `async def`."
            )
        for seconds in self._waits():
            if not self._awaited or (
                await in_thread(self._are_saved) if call.awaited else self._are_saved()
            ):
                return
            await call.wait(lambda wake: False, seconds)

    def _waits(self) -> Iterator[float]:
        until, wait = time.monotonic() + _SAVING_SECONDS, 0.002
        while True:
            yield (wait := min(2 * wait, 1))
            if error := self.task.nodes.unsaved.get(self._thread_id):
                raise error
            if time.monotonic() > until:
                raise StateUnavailableError(f"The graph's checkpoint is not saved. {_USE_SYNC}")

    def _are_saved(self, only: Mapping[str, str] | None = None) -> bool:
        for namespace, wanted in list(self._awaited.items()):
            newest = self._thread.look(methodcaller("last", ("checkpoints", namespace)))
            if newest and newest.key >= wanted:
                self._awaited.pop(namespace, None)
        return self._awaited.keys().isdisjoint(only) if only else not self._awaited


class NodeRuns:
    """Those of one saver."""

    def __init__(self, state: State, threads: VersionStreams) -> None:
        self._state, self._threads = state, threads
        self.unsaved: dict[str, Exception] = {}
        """Why a thread's checkpoint was not saved. No later one is, until it is loaded again."""
        self.retries = Retries()
        self._open: dict[str, _NodeRun] = {}
        self._effects: dict[str, Effects] = {}
        self._tries: dict[str, _Tries] = {}
        self._lock = threading.Lock()

    def loading(self, config: RunnableConfig) -> None:
        self.unsaved.pop(thread_id := str(config["configurable"]["thread_id"]), None)
        if not config["configurable"].get("checkpoint_ns"):
            for run in (it for it in self._paused() if it.is_left_over(thread_id)):
                self._open.pop(run.task.path, None)
        self.retries.note(config["configurable"])
        if tools := sys.modules.get("langchain_core.tools.base"):
            follow_tools(tools, _begin_tool)

    def _paused(self) -> list[_NodeRun]:
        return [run for run in self._open.copy().values() if run.pause]

    def _tries_of(self, task: _Task) -> _Tries:
        known = self._tries.setdefault(task.path, _Tries(task))
        if known.task != task:
            known = self._tries[task.path] = _Tries(task)
        return known

    def has_tasks_in_rounds(self, task_ids: list[str]) -> bool:
        known = self._tries.copy().items()
        return any(it.has_tasks and path.endswith(tuple(task_ids)) for path, it in known)

    def begin_round(self, task: _Task, before: Round | None, is_alone: bool = False) -> Round:
        begun = self.retries.count(task.path)
        if before and before.subgraphs != begun:
            self.retries.note_round(task.path, is_alone)
        tries = self._tries_of(task)
        tries.rounds.append(one := Round(before, begun, partial(setattr, tries, "has_tasks", True)))
        return one

    def open_rounds(self, task: _Task) -> list[Round]:
        """With those that have ended well, which is not told. They are never tried again."""
        tries = self._tries.get(task.path)
        rounds = tries.rounds if tries and tries.task == task else []
        return [it for it in rounds if not it.is_over]

    def begin_tool(self, task: _Task, call_id: str) -> Round:
        with self._lock:
            tools = self._tries_of(task).tools
            before = tools.get(call_id)
            is_alone = len(tools) == 1 and bool(before and before.is_first_to_begin)
            tools[call_id] = self.begin_round(task, before, is_alone)
            return tools[call_id]

    def round_of(self, task: _Task, path: str, number: int) -> Round:
        with self._lock:
            nodes = self._tries_of(task).nodes
            if (path, number) not in nodes:
                earlier = (nodes.get((path, n)) for n in range(number, 0, -1))
                nodes[path, number] = Round(next(filter(None, earlier), None), 0)
            return nodes[path, number]

    @contextmanager
    def effects_below(self, path: str, load: Callable[[], Effects]) -> Iterator[Effects]:
        with self._lock:
            if path not in self._effects:
                self._effects[path] = load()
            yield self._effects[path]

    def run_of(self, task: _Task) -> InternalRun:
        _require_going([run for run in self._paused() if run.is_beneath(task)])
        with self._lock:
            known = self._open.get(task.path)
            if not known or known.task != task:
                if known:
                    with suppress(StatewardError):
                        known.end({"__error__": RuntimeError("The node is tried again.")})
                known = self._open[task.path] = _NodeRun(task, self._state, self._threads)
            return known.run

    def end_task(self, task_id: str, writes: Mapping[str, Any]) -> bool:
        """With those of its subgraph, of which one that returns to its parent writes nothing.

        Returns whether it has failed with a run, and so must be run again.
        """
        if writes.keys() == {"__resume__"}:  # That is written before the node is run.
            return False
        self.retries.forget(task_id)
        if not (self._open or self._effects or self._tries):
            return False
        for kept in (self._effects, self._tries):
            for path in [path for path in kept.copy() if task_id in path]:
                kept.pop(path, None)
        runs = [run for path, run in self._open.copy().items() if task_id in path]
        # A `@task` may outlast its caller, and has writes of its own.
        self._end([run for run in runs if task_id not in run.place.callers], writes)
        has_failed = "__error__" in writes and _HANDLED not in writes
        if not (has_failed or "__interrupt__" in writes):
            _require_going(runs)
        return has_failed and bool(runs)

    @contextmanager
    def saving(self, config: RunnableConfig, is_input: bool) -> Iterator[None]:
        """A checkpoint may be saved before its parent's writes, and must not pass a pause."""
        parent, runs = get_checkpoint_id(config), self._open.copy().values()
        try:
            if passed := [r for r in runs if parent in r.task.settings["checkpoint_map"].values()]:
                self._end(passed, {})
                _require_going(passed)
            if is_input:
                require_no_repeat(config)
            yield
        except Exception as error:
            self.unsaved[str(config["configurable"]["thread_id"])] = error
            raise

    def _end(self, runs: list[_NodeRun], writes: Mapping[str, Any]) -> None:
        with ExitStack() as endings:  # So that all end, even if one raises.
            for run in runs:
                endings.callback(self._end_one, run, writes)

    def _end_one(self, run: _NodeRun, writes: Mapping[str, Any]) -> None:
        run.end(writes)
        with self._lock:
            if self._open.get(run.task.path) is run and not run.pause:
                del self._open[run.task.path]


def _require_going(runs: list[_NodeRun]) -> None:
    for pause in filter(None, (run.pause for run in runs)):
        raise pause


def _effects_of(run: Attempt) -> Iterator[tuple[str, tuple[str, str], Record[Any]]]:
    records: dict[str, Record[Any]] = {**run.fold.intents, **run.fold.results}
    for step, record in records.items():
        if run.fold.is_effect(step):
            name = step.rpartition("/")[2].rpartition("#")[0]
            yield step, (name, record.payload.arguments), record


def _current_task(config: RunnableConfig | None = None) -> _Task | None:
    config = config or var_child_runnable_config.get() or {}
    settings: Any = config.get("configurable", {})
    nodes = getattr(settings.get("__pregel_checkpointer"), "_nodes", None)
    if not isinstance(nodes, NodeRuns) or "__pregel_task_id" not in settings:
        return None
    if not (settings := saved_task(settings)):
        return None
    info = settings["__pregel_runtime"].execution_info
    turn = id(settings["__pregel_scratchpad"]), info.node_attempt
    return _Task(nodes, info.checkpoint_ns, turn, settings)


def _begin_retry(config: RunnableConfig, before: Round | None) -> Round:
    task = _current_task(config)
    if task and before:  # Such a retry is often for a better answer from a step.
        before.drop_last_steps()
    return task.nodes.begin_round(task, before) if task else Round(before, None)


def _begin_tool(config: RunnableConfig, call_id: str) -> Round | None:
    task = _current_task(config)
    return task.nodes.begin_tool(task, call_id) if task else None


find_hosts.append(_current_task)
follow_retries(_begin_retry)
