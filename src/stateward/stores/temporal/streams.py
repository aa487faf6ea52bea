"""The store's four operations, as calls to Temporal.

Temporal's own listing lags behind writes, so names are kept in a stream of their own, the
directory. A name is entered before the commit that makes its stream non-empty, and struck out
after the trim that empties it. A crash in between leaves a name too many, never one too few.
"""

import asyncio
import os
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct, msgpack
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import (
    Client,
    WithStartWorkflowOperation,
    WorkflowExecutionStatus,
    WorkflowUpdateFailedError,
)
from temporalio.common import WorkflowIDConflictPolicy, WorkflowIDReusePolicy
from temporalio.exceptions import ApplicationError, WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from stateward.errors import StateIntegrityError
from stateward.stores.protocol import Page, head_moved
from stateward.stores.temporal import workflows
from stateward.stores.temporal.settings import Settings
from stateward.stores.temporal.workflows import Append, Commits, State, Stream, Trim

_DIRECTORY = ".directory"
_CACHED_STREAMS = 32
_PARALLEL_READS = 16
_ALIVE = (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW)


class _Entry(Struct, frozen=True, array_like=True):
    stream: str
    position: int
    trimmed: bool


class Streams:
    """`progress` is called after each answer in a long operation, to extend its deadline."""

    def __init__(self, client: Client, settings: Settings, progress: Callable[[], None]) -> None:
        self._client = client
        self._settings = settings
        self._progress = progress
        self._cache: dict[str, tuple[tuple[str, int], State]] = {}
        self._directory_read = 0
        self._entered: dict[str, int] = {}
        self._struck: dict[str, int] = {}

    async def save(self, stream: str, expected: int, data: bytes) -> None:
        token = os.urandom(8)
        refusal = workflows.UNLISTED
        if expected:
            refusal = await self._change(stream, Append(data, expected, token, False), create=False)
        if refusal == workflows.UNLISTED:
            await self._record(_Entry(stream, expected + 1, trimmed=False))
            refusal = await self._change(stream, Append(data, expected, token, True), create=True)
        if refusal:
            raise head_moved(stream, expected)

    async def load(self, stream: str, after: int, limit: int) -> Page:
        while True:
            state = await self._state(stream)
            start = max(after, state.floor)
            if start >= state.head or not limit:
                return Page(state.floor, state.head, [])
            held: Commits | None = Commits(state.sealed, state.tail)
            if start < state.sealed:
                held = await self._segment(stream, state.segments, start)
            if held and held.after <= start:
                return Page(state.floor, state.head, held.commits[start - held.after :][:limit])
            if (await self._state(stream)).floor == state.floor:
                raise StateIntegrityError(
                    f"Temporal has lost the commits of {stream} after position {start}: a "
                    "StatewardSegment workflow was deleted. Restore the store from a copy."
                )

    async def names(self, prefix: str) -> list[str]:
        while True:
            after = self._directory_read
            page = await self.load(_DIRECTORY, after, 1000)
            for data in page.commits:
                entry = msgpack.decode(data, type=_Entry)
                table = self._struck if entry.trimmed else self._entered
                table[entry.stream] = max(table.get(entry.stream, 0), entry.position)
            self._directory_read = max(self._directory_read, after + len(page.commits))
            self._progress()
            if self._directory_read >= page.head:
                break
        candidates = sorted(
            name
            for name, position in self._entered.items()
            if name.startswith(prefix) and position > self._struck.get(name, 0)
        )
        names = []
        for first in range(0, len(candidates), _PARALLEL_READS):
            batch = candidates[first : first + _PARALLEL_READS]
            states = await asyncio.gather(*map(self._state, batch))
            names += [name for name, s in zip(batch, states, strict=True) if s.head > s.floor]
            self._progress()
        return names

    async def trim(self, stream: str, through: int) -> None:
        await self._change(stream, Trim(through), create=True)
        state = await self._state(stream)
        if state.head == state.floor:
            await self._record(_Entry(stream, state.floor, trimmed=True))

    def _id(self, stream: str) -> str:
        return f"stateward:{self._settings.repository}:{stream}"

    async def _record(self, entry: _Entry) -> None:
        change = Append(msgpack.encode(entry), None, os.urandom(8), True)
        await self._change(_DIRECTORY, change, create=True)

    async def _change(self, stream: str, change: Append | Trim, *, create: bool) -> str:
        """Returns why the stream refused the change, or nothing."""
        request, name = msgpack.encode(change), self._id(stream)
        try:
            if not create:
                await self._client.get_workflow_handle(name).execute_update(Stream.change, request)
                return ""
            start = WithStartWorkflowOperation(
                Stream.run,
                msgpack.encode(State()),
                id=name,
                task_queue=self._settings.task_queue,
                task_timeout=workflows.TASK_TIMEOUT,
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
            )
            try:
                await self._client.execute_update_with_start_workflow(
                    Stream.change, request, start_workflow_operation=start
                )
            except BaseException:
                # The start holds the same error, which asyncio would log as never retrieved.
                with suppress(Exception):
                    await asyncio.wait_for(start.workflow_handle(), 0.01)
                raise
        except WorkflowUpdateFailedError as error:
            refusal = error.cause.type if isinstance(error.cause, ApplicationError) else None
            if refusal not in (workflows.CONFLICT, workflows.UNLISTED):
                raise
            return refusal
        except WorkflowAlreadyStartedError as error:
            raise _ended(name) from error
        except RPCError as error:
            if not _no_such_workflow(error) or (await self._state(stream)).head:
                raise
            return workflows.CONFLICT
        return ""

    async def _state(self, stream: str) -> State:
        name = self._id(stream)
        try:
            found = await self._client.get_workflow_handle(name).describe()
        except RPCError as error:
            if _no_such_workflow(error):
                return State()
            raise
        if found.status not in _ALIVE:
            raise _ended(name)
        version = (found.run_id, found.history_length)
        if (cached := self._cache.get(stream)) and cached[0] == version:
            return cached[1]
        handle = self._client.get_workflow_handle(name, run_id=found.run_id)
        state = _replay([event async for event in handle.fetch_history_events()])
        self._cache[stream] = (version, state)
        if len(self._cache) > _CACHED_STREAMS:
            del self._cache[next(iter(self._cache))]
        return state

    async def _segment(self, stream: str, segments: list[int], after: int) -> Commits | None:
        last = segments[bisect_right(segments, after)]
        handle = self._client.get_workflow_handle(workflows.segment_id(self._id(stream), last))
        try:
            first = await anext(handle.fetch_history_events(page_size=1))
        except RPCError as error:
            if _no_such_workflow(error):
                return None
            raise
        stored = first.workflow_execution_started_event_attributes.input.payloads[0]
        return msgpack.decode(stored.data, type=Commits)


def _replay(history: list[HistoryEvent]) -> State:
    start = history[0].workflow_execution_started_event_attributes
    state = msgpack.decode(start.input.payloads[0].data, type=State)
    # After a reset, a request is recorded when it is admitted, and not again when it is accepted.
    admitted = {}
    for event in history:
        if event.HasField("workflow_execution_update_admitted_event_attributes"):
            request = event.workflow_execution_update_admitted_event_attributes.request
            admitted[request.meta.update_id] = request
        elif event.HasField("workflow_execution_update_accepted_event_attributes"):
            accepted = event.workflow_execution_update_accepted_event_attributes
            request = admitted.get(accepted.protocol_instance_id, accepted.accepted_request)
            state.apply(workflows.read_change(request.input.args.payloads[0].data))
    return state


def no_such_namespace(error: RPCError) -> bool:
    return any("NamespaceNotFound" in detail.type_url for detail in error.grpc_status.details)


def _no_such_workflow(error: RPCError) -> bool:
    return error.status == RPCStatusCode.NOT_FOUND and not no_such_namespace(error)


def _ended(workflow_id: str) -> StateIntegrityError:
    return StateIntegrityError(
        f"The Temporal workflow {workflow_id} holds state, but was terminated or cancelled. Before "
        "the namespace's retention removes it, bring it back with: temporal workflow reset "
        f"--workflow-id {workflow_id} --type LastWorkflowTask --reason restore"
    )
