"""Microsoft Agent Framework on Stateward: storage for a workflow's checkpoints, without pickle."""

import asyncio
import operator
import typing
from collections.abc import Callable, Iterable
from functools import reduce
from types import UnionType
from typing import Any, TypeVar

from stateward._util.clock import timestamp
from stateward._util.extras import needs
from stateward.integrations._versions import Version, Versions, VersionStreams
from stateward.state import State, engine_of

with needs("agent-framework", "The Agent Framework integration"):
    import agent_framework as framework
    from agent_framework import WorkflowCheckpoint, WorkflowCheckpointException

    from stateward.values.codec import Codec

__all__ = ["StatewardCheckpointStorage"]

T = TypeVar("T")

# Each entry of these fields is a part of its own, so that it is stored as what changed in it.
_SPLIT = ("state", "messages")
_BUILT_IN: dict[str, Any] = {
    cls.__name__: cls
    for cls in (str, int, float, bool, bytes, list, dict, tuple, set, object, type(None), Any)
}


class StatewardCheckpointStorage:
    """For `WorkflowBuilder(checkpoint_storage=...)`. Storages of different names are separate."""

    def __init__(self, state: State, name: str = "default", *, types: Iterable[type] = ()) -> None:
        """`types` are the classes with methods that a checkpoint may hold."""
        self._stream = VersionStreams(engine_of(state).log, "agent-framework").named(name)
        self._codec = _WorkflowCodec(types)

    async def save(self, checkpoint: WorkflowCheckpoint) -> str:
        fields = checkpoint.to_dict()
        parts = {
            f"{field}:{key}": self._codec.dump(value, f"{field}[{key!r}]")
            for field in _SPLIT
            for key, value in fields.pop(field).items()
        }
        parts["checkpoint"] = self._codec.dump(fields, "checkpoint")
        group, previous = (checkpoint.workflow_name,), checkpoint.previous_checkpoint_id or ""
        label = (checkpoint.timestamp, previous)

        def decide(held: Versions) -> list[Any]:
            parent = held.get(group, previous)
            return [held.put(group, checkpoint.checkpoint_id, parts, parent=parent, label=label)]

        await asyncio.to_thread(self._stream.write, decide)
        return checkpoint.checkpoint_id

    async def load(self, checkpoint_id: str) -> WorkflowCheckpoint:
        found = await self._read(lambda held: self._build(held, _with_id(held, checkpoint_id)))
        if not found:
            raise WorkflowCheckpointException(f"No checkpoint has the id {checkpoint_id!r}.")
        return found[0]

    async def list_checkpoints(self, *, workflow_name: str) -> list[WorkflowCheckpoint]:
        return await self._read(lambda held: self._build(held, _in_order(held, workflow_name)))

    async def list_checkpoint_ids(self, *, workflow_name: str) -> list[str]:
        return await self._read(lambda held: [each.key for each in _in_order(held, workflow_name)])

    async def get_latest(self, *, workflow_name: str) -> WorkflowCheckpoint | None:
        def latest(held: Versions) -> list[WorkflowCheckpoint]:
            # A checkpoint that has a successor is not the latest, whatever a runner's clock said.
            versions = _in_order(held, workflow_name)
            succeeded = {version.label[1] for version in versions}
            return self._build(held, [v for v in versions if v.key not in succeeded][-1:])

        return next(iter(await self._read(latest)), None)

    async def delete(self, checkpoint_id: str) -> bool:
        """Its data leaves the store at the next `gc`."""
        return await asyncio.to_thread(self._stream.remove, lambda h: _with_id(h, checkpoint_id))

    async def _read(self, take: Callable[[Versions], T]) -> T:
        def read() -> T:
            with self._stream.read() as held:
                return take(held)

        return await asyncio.to_thread(read)

    def _build(self, held: Versions, versions: list[Version]) -> list[WorkflowCheckpoint]:
        checkpoints = []
        for version in versions:
            parts = {name: self._codec.load(value) for name, value in held.values(version).items()}
            fields = parts.pop("checkpoint") | {field: {} for field in _SPLIT}
            for name, value in parts.items():
                field, _, key = name.partition(":")
                fields[field][key] = value
            checkpoints.append(WorkflowCheckpoint.from_dict(fields))
        return checkpoints


def _with_id(held: Versions, checkpoint_id: str) -> list[Version]:
    return [group[checkpoint_id] for group in held.groups.values() if checkpoint_id in group]


def _in_order(held: Versions, workflow_name: str) -> list[Version]:
    versions = held.groups.get((workflow_name,), {}).values()
    return sorted(versions, key=lambda version: timestamp(version.label[0]))


class _WorkflowCodec(Codec):
    """A pending request also holds the type that its answer must have."""

    holders = (
        framework.AgentResponse,
        framework.AgentResponseUpdate,
        framework.ChatResponse,
        framework.ChatResponseUpdate,
        framework.Content,
        framework.Message,
        framework.WorkflowEvent,
    )
    # The framework's own storages allow the same.
    modules = ("agent_framework.", "agent_framework_orchestrations.", "openai.types.")

    def dump_other(self, value: object) -> Any:
        origin, arguments = typing.get_origin(value), list(typing.get_args(value))
        if origin in (typing.Union, UnionType):
            return self.tagged("union", arguments)
        if origin is typing.Literal:
            return self.tagged("literal", arguments)
        if origin:
            return self.tagged("generic", [origin, arguments])
        if isinstance(value, type) and value in _BUILT_IN.values():
            return self.tagged("builtin", value.__name__)
        if isinstance(value, type) and self.holds_data(value):
            return self.tagged("class", self.name(value))
        return super().dump_other(value)

    def load_other(self, kind: str, value: Any) -> Any:
        match kind:
            case "union":
                return reduce(operator.or_, value)
            case "literal":
                return typing.Literal[tuple(value)]
            case "generic":
                return value[0][tuple(value[1])]
            case "builtin":
                return _BUILT_IN[value]
            case "class":
                return self.find(value)
        return super().load_other(kind, value)
