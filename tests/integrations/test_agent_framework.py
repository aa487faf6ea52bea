import asyncio
import threading
from dataclasses import dataclass

import pytest
from agent_framework import (
    Agent,
    AgentExecutorResponse,
    BaseChatClient,
    ChatResponse,
    Executor,
    Message,
    WorkflowBuilder,
    WorkflowCheckpoint,
    WorkflowCheckpointException,
    WorkflowContext,
    handler,
    response_handler,
)

import stateward
from stateward.integrations.agent_framework import StatewardCheckpointStorage


@pytest.fixture
def storage(request):
    """Each call opens the store anew, as the next job would."""

    def storage():
        state = stateward.open("sqlite:///state.db")
        request.addfinalizer(state.close)
        return StatewardCheckpointStorage(state)

    return storage


class ScriptedClient(BaseChatClient):
    def __init__(self, heard):
        super().__init__()
        self.heard = heard

    async def _inner_get_response(self, *, messages, **rest):
        self.heard.append([message.text for message in messages])
        return ChatResponse(messages=[Message("assistant", [f"draft {len(self.heard)}"])])


@dataclass
class Review:
    draft: AgentExecutorResponse


class Reviewer(Executor):
    @handler
    async def ask(self, draft: AgentExecutorResponse, ctx: WorkflowContext) -> None:
        await ctx.request_info(Review(draft), list[str])

    @response_handler
    async def answered(
        self, review: Review, notes: list[str], ctx: WorkflowContext[str, str]
    ) -> None:
        if notes:
            await ctx.send_message(notes[0])
        else:
            await ctx.yield_output(review.draft.agent_response.text)


def test_an_agents_workflow_waits_for_a_person_across_three_jobs(storage):
    heard = []

    async def job(notes=None):
        checkpoints = storage()
        writer, reviewer = Agent(ScriptedClient(heard), name="writer"), Reviewer("reviewer")
        builder = WorkflowBuilder(
            name="essay", start_executor=writer, checkpoint_storage=checkpoints
        )
        workflow = builder.add_edge(writer, reviewer).add_edge(reviewer, writer).build()
        latest = await checkpoints.get_latest(workflow_name="essay")
        if latest is None:
            return await workflow.run("write")
        [request] = latest.pending_request_info_events
        return await workflow.run(checkpoint_id=latest.checkpoint_id, responses={request: notes})

    asyncio.run(job())
    asyncio.run(job(["shorter"]))
    assert asyncio.run(job([])).get_outputs() == ["draft 2"]
    assert heard == [["write"], ["write", "draft 1", "shorter"]]


def test_checkpoints_are_listed_loaded_and_deleted(storage):
    first = WorkflowCheckpoint("a", "hash", state={"seen": {1, 2}})
    second = WorkflowCheckpoint("a", "hash", state={"seen": {1, 2}, "n": 2**64})
    second.previous_checkpoint_id = first.checkpoint_id
    other = WorkflowCheckpoint("b", "hash")

    async def use():
        for checkpoint in (first, second, other):
            assert await storage().save(checkpoint) == checkpoint.checkpoint_id
        assert await storage().list_checkpoints(workflow_name="a") == [first, second]
        assert await storage().load(other.checkpoint_id) == other
        assert await storage().delete(first.checkpoint_id) is True
        assert await storage().delete(first.checkpoint_id) is False
        assert await storage().list_checkpoint_ids(workflow_name="a") == [second.checkpoint_id]
        assert await storage().get_latest(workflow_name="a") == second
        assert await storage().get_latest(workflow_name="c") is None
        with pytest.raises(WorkflowCheckpointException, match=first.checkpoint_id):
            await storage().load(first.checkpoint_id)

    asyncio.run(use())


def test_what_only_pickle_could_keep_is_refused(storage):
    checkpoint = WorkflowCheckpoint("a", "hash", state={"guard": threading.Event()})
    with pytest.raises(stateward.InvalidInputError, match=r"\['guard'\]: its type is Event"):
        asyncio.run(storage().save(checkpoint))
    assert asyncio.run(storage().list_checkpoint_ids(workflow_name="a")) == []
