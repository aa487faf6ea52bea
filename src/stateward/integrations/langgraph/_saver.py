"""The checkpointer. A thread is a stream, which holds two kinds of version.

- A checkpoint: in the group `checkpoints, NAMESPACE`, keyed by its id and labelled with its
  parent's. Its parts are its own fields, its metadata and each channel.
- Consecutive writes of a task: in the group `writes, NAMESPACE, CHECKPOINT`, keyed by the task and
  the first one's index, and labelled with the task's path and the channels. Each value is a part.
"""

import asyncio
import builtins
import copy
import re
from collections.abc import (
    AsyncIterator,
    Callable,
    Collection,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    PendingWrite,
    get_checkpoint_id,
    get_checkpoint_metadata,
)

from stateward.errors import InvalidInputError, StateConflictError
from stateward.integrations._versions import Group, Version, Versions, VersionStream, VersionStreams
from stateward.integrations.langgraph._codec import GraphCodec
from stateward.integrations.langgraph._edits import needed
from stateward.integrations.langgraph._nodes import NodeRuns
from stateward.integrations.langgraph._pairing import Pairing
from stateward.integrations.langgraph._sessions import session_for
from stateward.log.records import Record
from stateward.log.threads import KIND, Thread
from stateward.state import State, engine_of

_CHANNEL = "channel:"
# A `TranscriptChannel` hands over how many of the parent's messages it keeps, and the new ones.
# They are stored as a list like any other, which the channel also accepts.
_TRANSCRIPTS = ("_TranscriptWrite", "_TranscriptRef")
_TASK_IDS = re.compile(r":[^|]*")

P = ParamSpec("P")
T = TypeVar("T")


def _in_thread(
    method: Callable[Concatenate[Any, P], T],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    """The async form of a method. It is looked up by name, so that a subclass's is used."""

    async def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        bound: Callable[P, T] = getattr(self, method.__name__)
        return await asyncio.to_thread(bound, *args, **kwargs)

    return call


class StatewardSaver(BaseCheckpointSaver[int]):
    """Keeps a graph's checkpoints in `state`: `builder.compile(StatewardSaver(state))`."""

    def __init__(self, state: State, *, types: Iterable[type] = ()) -> None:
        """`types` are the classes with methods that the graph's state may hold."""
        super().__init__()
        self._threads = VersionStreams(engine_of(state).log, KIND, Thread)
        self._gate = engine_of(state).gate
        self._codec = GraphCodec(types)
        self._pairing = Pairing()
        self._nodes = NodeRuns(state, self._threads)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        def load(thread: Versions) -> CheckpointTuple | None:
            found = _find(thread, config)
            return self._tuple(thread, found) if found else None

        self._nodes.loading(config)
        return self._thread(config).look(load)

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        wanted = (config or {}).get("configurable", {})
        last = get_checkpoint_id(before) if before else None
        found = []
        for stream in [self._thread(config)] if config and "thread_id" in wanted else self._threads:
            with stream.read() as thread:
                found += [
                    (version, stream)
                    for version in _checkpoints(thread)
                    if wanted.get("checkpoint_ns") in (None, version.group[1])
                    and wanted.get("checkpoint_id") in (None, version.key)
                    and (not last or version.key < last)
                    and (not filter or self._matches(thread, version, filter))
                ]
        found.sort(key=lambda pair: pair[0].key, reverse=True)
        for version, stream in found[:limit]:
            # No lock is held while the caller has the tuple, so it may write between two.
            with stream.read(fresh=False) as thread:
                current = thread.get(version.group, version.key)
                loaded = self._tuple(thread, current) if current else None
            if loaded:
                yield loaded

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        with self._nodes.saving(config, metadata.get("source") == "input"):
            return self._put(config, checkpoint, metadata)

    def _put(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata
    ) -> RunnableConfig:
        dump, group = self._codec.dump, ("checkpoints", _namespace(config))
        own = {name: value for name, value in checkpoint.items() if name != "channel_values"}
        parts = {
            "checkpoint": dump(own, "the checkpoint"),
            "metadata": dump(get_checkpoint_metadata(config, metadata), "the metadata"),
        }
        inherited = {}
        for channel, value in checkpoint["channel_values"].items():
            if type(value).__name__ in _TRANSCRIPTS:
                inherited[_CHANNEL + channel] = getattr(value, "base", value.head)
                value = [entry.value for entry in getattr(value, "entries", ())]
            parts[_CHANNEL + channel] = dump(value, f"the channel {channel}")
        key, parent_id = checkpoint["id"], get_checkpoint_id(config) or ""

        def decide(thread: Versions) -> builtins.list[Record[Any]]:
            parent = thread.get(group, parent_id)
            whole = {p: _first(thread, parent, p, n) + parts[p] for p, n in inherited.items()}
            return [thread.put(group, key, parts | whole, parent=parent, label=(parent_id,))]

        self._pairing.write(self._thread(config), decide)
        return _config(config["configurable"]["thread_id"], group[1], key)

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        if self._nodes.end_task(task_id, dict(writes)):
            # If it stopped in its router, its output would mark it finished, with no route.
            writes = [write for write in writes if write[0] in WRITES_IDX_MAP]
        group = ("writes", _namespace(config), config["configurable"]["checkpoint_id"])
        # A write resembles the last one by the same node of the same subgraph, if any.
        writer = f"{_TASK_IDS.sub('', group[1])} {task_path}"
        dumped = [(name, self._codec.dump(value, f"the write to {name}")) for name, value in writes]

        def decide(thread: Versions) -> builtins.list[Record[Any]]:
            return [
                thread.put(
                    group,
                    f"{task_id} {index}",
                    {f"{writer} {channel}": value for channel, value in batch.items()},
                    label=(task_path, *batch),
                )
                for index, batch in _batches(thread, group, task_id, dumped).items()
            ]

        self._pairing.write_soon(self._thread(config), decide)

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        """The inherited method would ask the store again for each ancestor."""
        histories: dict[str, DeltaChannelHistory] = {name: {"writes": []} for name in channels}
        with self._thread(config).read() as thread:
            start = _find(thread, config)
            for version, lacking in _ancestors(thread, start, set(channels)) if start else ():
                for write in reversed(self._writes(thread, version, lacking)):
                    histories[write[1]]["writes"].append(write)
                for name in lacking:
                    if _CHANNEL + name in version.parts:
                        histories[name]["seed"] = self._load(thread, version, _CHANNEL + name)
        for history in histories.values():
            history["writes"].reverse()
        return histories

    def delete_thread(self, thread_id: str) -> None:
        stream = self._threads.named(str(thread_id))
        stream.clear()
        stream.purge()
        session_for(self._gate, thread_id).end()

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        runs = set(_several(run_ids, "run_ids"))

        def choose(thread: Versions) -> builtins.list[Version]:
            every = _checkpoints(thread)
            doomed = {v.id for v in every if str(self._metadata(thread, v).get("run_id")) in runs}
            for version in every:
                parent = thread.get(version.group, version.label[0])
                cut_off = version.id not in doomed and parent and parent.id in doomed
                if cut_off and self._needed_by(thread, version):
                    raise InvalidInputError(
                        f"The thread {thread.name!r} has a DeltaChannel that is rebuilt from "
                        "those runs. Prune or delete the thread instead."
                    )
            return _with_writes(thread, [version for version in every if version.id in doomed])

        for stream in self._threads if runs else ():
            if stream.remove(choose):
                stream.purge()

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        with self._threads.named(str(source_thread_id)).read() as source:
            versions = source.everything()
        self._threads.named(str(target_thread_id)).write(lambda target: target.adopt(versions))

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """`keep_latest` also keeps what a `DeltaChannel` or a stopped node still needs."""
        if strategy not in ("keep_latest", "delete"):
            raise InvalidInputError(f"The strategy is keep_latest or delete, not {strategy!r}.")

        def choose(thread: Versions) -> builtins.list[Version]:
            every = _checkpoints(thread)
            latest = [*{v.group: v for v in sorted(every, key=lambda v: v.key)}.values()]
            latest += [v for last in latest if not last.group[1] for v in needed(thread, last)]
            kept = {v.id for last in latest for v in (last, *self._needed_by(thread, last))}
            return _with_writes(thread, [version for version in every if version.id not in kept])

        for thread_id in _several(thread_ids, "thread_ids"):
            if strategy == "delete":
                self.delete_thread(thread_id)
            elif (stream := self._threads.named(thread_id)).remove(choose):
                stream.purge()

    def with_allowlist(self, extra_allowlist: Collection[tuple[str, ...]]) -> "StatewardSaver":
        clone = copy.copy(self)
        schema = {*(self._codec.schema or ()), *extra_allowlist}
        clone._codec = GraphCodec(self._codec.types, schema)
        return clone

    aget_tuple = _in_thread(get_tuple)
    aput = _in_thread(put)
    aput_writes = _in_thread(put_writes)
    aget_delta_channel_history = _in_thread(get_delta_channel_history)
    adelete_thread = _in_thread(delete_thread)
    adelete_for_runs = _in_thread(delete_for_runs)
    acopy_thread = _in_thread(copy_thread)
    aprune = _in_thread(prune)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        listing = self.list(config, filter=filter, before=before, limit=limit)
        while found := await asyncio.to_thread(partial(next, listing, None)):
            yield found

    def _thread(self, config: RunnableConfig) -> VersionStream:
        return self._threads.named(str(config["configurable"]["thread_id"]))

    def _load(self, thread: Versions, version: Version, part: str) -> Any:
        return self._codec.load(thread.filled(version, part))

    def _metadata(self, thread: Versions, version: Version) -> Any:
        return self._load(thread, version, "metadata")

    def _matches(self, thread: Versions, version: Version, filter: dict[str, Any]) -> bool:
        metadata = self._metadata(thread, version)
        return all(metadata.get(name) == value for name, value in filter.items())

    def _needed_by(self, thread: Versions, version: Version) -> builtins.list[Version]:
        deltas = self._metadata(thread, version).get("counters_since_delta_snapshot") or ()
        lacking = {name for name in deltas if _CHANNEL + name not in version.parts}
        return [ancestor for ancestor, _ in _ancestors(thread, version, lacking)]

    def _tuple(self, thread: Versions, version: Version) -> CheckpointTuple:
        checkpoint = self._load(thread, version, "checkpoint")
        checkpoint["channel_values"] = {
            part.removeprefix(_CHANNEL): self._load(thread, version, part)
            for part in version.parts
            if part.startswith(_CHANNEL)
        }
        namespace, parent = version.group[1], version.label[0]
        return CheckpointTuple(
            _config(thread.name, namespace, version.key),
            checkpoint,
            self._metadata(thread, version),
            _config(thread.name, namespace, parent) if parent else None,
            self._writes(thread, version),
        )

    def _writes(
        self, thread: Versions, checkpoint: Version, channels: Collection[str] | None = None
    ) -> builtins.list[PendingWrite]:
        """In the order in which the graph applied them: by path, task and index."""
        ordered = []
        for batch in _writes_to(thread, checkpoint):
            task, _, first = batch.key.rpartition(" ")
            path, *written = batch.label
            for part, channel in zip(batch.parts, written, strict=True):
                if channels is None or channel in channels:
                    pending = (task, channel, self._load(thread, batch, part))
                    ordered.append(((path, task, int(first)), pending))
        return [pending for _, pending in sorted(ordered, key=lambda pair: pair[0])]


def _find(thread: Versions, config: RunnableConfig) -> Version | None:
    group, wanted = ("checkpoints", _namespace(config)), get_checkpoint_id(config)
    return thread.get(group, wanted) if wanted else thread.last(group)


def _first(thread: Versions, parent: Version | None, part: str, count: int) -> list[Any]:
    """The messages that a transcript keeps of its parent's."""
    held = thread.value(parent, part) if count and parent and part in parent.parts else []
    if len(held) < count:
        raise StateConflictError(
            f"The thread {thread.name!r} was pruned or deleted while its graph ran. Run it again."
        )
    return list(held[:count])


def _batches(
    thread: Versions, group: Group, task_id: str, writes: Sequence[tuple[str, Any]]
) -> dict[int, dict[str, Any]]:
    """The writes that are still to be stored, by the index at which each batch of them starts."""
    batches: dict[int, dict[str, Any]] = {}
    first = stored = 0
    for index, (channel, value) in enumerate(writes):
        if held := thread.get(group, f"{task_id} {index}"):
            stored = index + len(held.parts)
        # A task's first result stands. Errors and interrupts, below 0, replace earlier ones.
        if channel in WRITES_IDX_MAP:
            batches[WRITES_IDX_MAP[channel]] = {channel: value}
        elif index >= stored:
            batch = batches.get(first, {})
            if first + len(batch) != index or channel in batch:
                first = index
            batches.setdefault(first, {})[channel] = value
    return batches


def _checkpoints(thread: Versions) -> list[Version]:
    return [version for version in thread.all() if version.group[0] == "checkpoints"]


def _writes_to(thread: Versions, checkpoint: Version) -> list[Version]:
    return list(thread.groups.get(("writes", checkpoint.group[1], checkpoint.key), {}).values())


def _with_writes(thread: Versions, checkpoints: list[Version]) -> list[Version]:
    return checkpoints + [write for each in checkpoints for write in _writes_to(thread, each)]


def _ancestors(
    thread: Versions, version: Version, lacking: set[str]
) -> Iterator[tuple[Version, set[str]]]:
    """Walks back until each channel has had a value. Gives the channels still without one."""
    seen = {version.key}
    while lacking and (parent := thread.get(version.group, version.label[0])):
        if parent.key in seen:
            return
        seen.add(parent.key)
        yield parent, lacking
        version, lacking = parent, {name for name in lacking if _CHANNEL + name not in parent.parts}


def _namespace(config: RunnableConfig) -> str:
    return str(config["configurable"].get("checkpoint_ns") or "")


def _config(thread_id: str, namespace: str, checkpoint_id: str) -> RunnableConfig:
    where = {"thread_id": thread_id, "checkpoint_ns": namespace, "checkpoint_id": checkpoint_id}
    return {"configurable": where}


def _several(ids: Sequence[str], what: str) -> list[str]:
    if isinstance(ids, str):
        raise InvalidInputError(f"{what} is a list of ids, not one: write [{ids!r}].")
    return [str(each) for each in ids]
