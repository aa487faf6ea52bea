"""The two workflows that keep streams in Temporal.

A stream is one workflow that never ends, so the namespace's retention, which counts from a
workflow's end, never applies. A write is an update, and its validator is the condition: Temporal
runs one at a time, and records only those that pass.

A stream holds just its newest commits. When they near the limits on a payload or a history, it
moves them to a segment, a workflow that only waits with them as its input, and continues as new.

Readers need no worker. They fetch the history and replay `State.apply` over its input and updates.

Open workflows replay this code for ever: a change to the commands that it issues, or to the
limits below, needs `workflow.patched`.
"""

import asyncio
from datetime import timedelta

from msgspec import Struct, msgpack
from temporalio import workflow
from temporalio.client import Client
from temporalio.exceptions import ApplicationError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

# Ten updates may travel in one task, and gRPC takes 4 MiB. Temporal warns of payloads over 512 KiB.
MAX_COMMIT_BYTES = 400_000
_SEGMENT_BYTES = 450_000
_SEGMENT_COMMITS = 64
_TOKENS = 512

# How long a write waits when the worker that took it died. Other jobs' workers die often.
TASK_TIMEOUT = timedelta(seconds=5)
_STICKY_TIMEOUT = timedelta(seconds=1)

CONFLICT = "Conflict"
UNLISTED = "Unlisted"


class Append(Struct, frozen=True, tag=True):
    data: bytes
    expected: int | None
    """None appends whatever the head is."""

    token: bytes
    """Tells a repeated request from a rival. Temporal forgets update ids at continue-as-new."""

    listed: bool
    """The writer has entered the stream in the directory, which an empty stream insists on."""


class Trim(Struct, frozen=True, tag=True):
    through: int


class Commits(Struct, frozen=True):
    after: int
    commits: list[bytes]


class State(Struct):
    floor: int = 0
    head: int = 0
    segments: list[int] = []
    """The last position in each segment, which also names it."""

    tail: list[bytes] = []
    """The commits between the last segment and the head."""

    tokens: list[bytes] = []

    @property
    def sealed(self) -> int:
        return self.head - len(self.tail)

    def apply(self, change: Append | Trim) -> None:
        if isinstance(change, Trim):
            del self.tail[: max(0, change.through - self.sealed)]
            self.floor = max(self.floor, change.through)
            self.head = max(self.head, change.through)
            self.segments = [last for last in self.segments if last > self.floor]
        elif change.token not in self.tokens:
            self.head += 1
            self.tail.append(change.data)
            self.tokens = [*self.tokens[1 - _TOKENS :], change.token]


def read_change(request: bytes) -> Append | Trim:
    change: Append | Trim = msgpack.decode(request, type=Append | Trim)
    return change


def segment_id(stream_id: str, last: int) -> str:
    return f"{stream_id}@{last}"


@workflow.defn(name="StatewardStream")
class Stream:
    @workflow.init
    def __init__(self, state: bytes) -> None:
        self._state = msgpack.decode(state, type=State)
        self._floor_at_start = self._state.floor
        self._segments = list(self._state.segments)

    @workflow.run
    async def run(self, state: bytes) -> None:
        # A trim also ends the run, so that retention removes the history that held the commits.
        await workflow.wait_condition(
            lambda: (
                self._is_full()
                or self._state.floor > self._floor_at_start
                or workflow.info().is_continue_as_new_suggested()
            )
        )
        # Updates go on arriving at each await, so both conditions are checked until they hold.
        trimmed = self._floor_at_start
        while self._is_full() or trimmed < self._state.floor:
            if self._is_full():
                await self._seal()
            else:
                trimmed = self._state.floor
                await self._trim_segments(trimmed)
        workflow.continue_as_new(msgpack.encode(self._state))

    @workflow.update
    def change(self, request: bytes) -> None:
        self._state.apply(read_change(request))

    @change.validator
    def _check(self, request: bytes) -> None:
        change, state = read_change(request), self._state
        if isinstance(change, Trim) or change.token in state.tokens:
            return
        if change.expected not in (None, state.head):
            raise ApplicationError(f"the head is {state.head}", type=CONFLICT)
        if state.head == state.floor and not change.listed:
            raise ApplicationError("the stream is empty", type=UNLISTED)

    def _is_full(self) -> bool:
        tail = self._state.tail
        return len(tail) >= _SEGMENT_COMMITS or sum(map(len, tail)) > _SEGMENT_BYTES

    async def _seal(self) -> None:
        state = self._state
        commits = state.tail[:_SEGMENT_COMMITS]
        while len(commits) > 1 and sum(map(len, commits)) > _SEGMENT_BYTES:
            commits.pop()
        segment = Commits(state.sealed, commits)
        last = segment.after + len(commits)
        del state.tail[: len(commits)]
        state.segments.append(last)
        self._segments.append(last)
        await workflow.start_child_workflow(
            Segment.run,
            msgpack.encode(segment),
            id=segment_id(workflow.info().workflow_id, last),
            task_timeout=TASK_TIMEOUT,
            parent_close_policy=workflow.ParentClosePolicy.ABANDON,
        )

    async def _trim_segments(self, floor: int) -> None:
        whole = sum(last <= floor for last in self._segments)
        # The first segment that stays may hold some trimmed commits too.
        touched, self._segments = self._segments[: whole + 1], self._segments[whole:]
        for last in touched:
            handle = workflow.get_external_workflow_handle(
                segment_id(workflow.info().workflow_id, last)
            )
            # A segment that someone has ended by hand must not take the stream with it.
            await asyncio.gather(handle.signal(Segment.trim, floor), return_exceptions=True)


@workflow.defn(name="StatewardSegment")
class Segment:
    def __init__(self) -> None:
        self._floor = 0

    @workflow.run
    async def run(self, stored: bytes) -> None:
        segment = msgpack.decode(stored, type=Commits)
        await workflow.wait_condition(lambda: self._floor > segment.after)
        if rest := segment.commits[self._floor - segment.after :]:
            workflow.continue_as_new(msgpack.encode(Commits(self._floor, rest)))

    @workflow.signal
    def trim(self, floor: int) -> None:
        self._floor = max(self._floor, floor)


def make_worker(client: Client, task_queue: str) -> Worker:
    return Worker(
        client,
        task_queue=task_queue,
        workflows=[Stream, Segment],
        # The sandbox would import this module again for each workflow, and it has no global state.
        workflow_runner=UnsandboxedWorkflowRunner(),
        max_cached_workflows=100,
        max_concurrent_workflow_tasks=20,
        sticky_queue_schedule_to_start_timeout=_STICKY_TIMEOUT,
        # The default is a checksum of every loaded module, which takes seconds.
        build_id="stateward",
    )
