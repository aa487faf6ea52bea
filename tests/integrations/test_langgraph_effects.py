import asyncio
import operator
import time
from contextlib import nullcontext, suppress
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, RetryPolicy, Send, interrupt
from support.killing import STORE, attempt, did, resolve, trace

import stateward
from stateward.integrations.langgraph import StatewardSaver
from stateward.testing import crash_at_every_step

THREAD = {"configurable": {"thread_id": "order"}}


class Order(TypedDict):
    log: Annotated[list, operator.add]


@stateward.effect
def post(text, idempotency_key):
    did(text)
    return f"{text} sent"


@stateward.effect
async def post_later(text, idempotency_key):
    did(text)
    return f"{text} sent"


def chain(saver, *nodes, **settings):
    builder, last = StateGraph(Order), START
    for number, node in enumerate(nodes):
        builder.add_node(f"n{number}", node, **settings).add_edge(last, last := f"n{number}")
    return builder.compile(saver)


def confirm(order):
    return {"log": [post("asked"), interrupt("Sure?"), post("confirmed")]}


def remind(order):
    return {"log": [post("reminder"), post("reminder")]}


def go_on(graph, **settings):
    """From wherever the thread stands to its end."""
    while (now := graph.get_state(THREAD)).tasks or not now.values:
        given = Command(resume="yes") if now.interrupts else None if now.tasks else {"log": []}
        graph.invoke(given, THREAD, **settings)
    return now.values["log"]


def statuses(state):
    return sorted(run.status for run in state.runs.list())


@pytest.fixture
def state():
    with stateward.open(STORE) as state:
        yield state


@pytest.mark.parametrize("in_a_run", [False, True])
def test_an_effect_round_an_interrupt_and_in_later_nodes(state, in_a_run):
    graph = chain(StatewardSaver(state), confirm, remind, remind)
    with state.run("job") if in_a_run else nullcontext():
        graph.invoke({"log": []}, THREAD)
        assert "paused" in statuses(state)
        assert go_on(graph)[:3] == ["asked sent", "yes", "confirmed sent"]
    assert trace() == ["asked", "confirmed", *["reminder"] * 4]
    assert statuses(state) == ["finished"] * (3 + in_a_run)


def test_killed_at_every_boundary(tmp_path, monkeypatch):
    def job(state):
        return go_on(chain(StatewardSaver(state), lambda order: {"log": ["begun"]}, confirm))

    for number in range(1, 100):
        (tmp_path / str(number)).mkdir()
        monkeypatch.chdir(tmp_path / str(number))
        if attempt(job, number) != "killed":
            break
        if (outcome := attempt(job)) == "paused: in_doubt":
            with stateward.open(STORE) as state:
                (run,) = state.runs.list(status="paused")
                name, (need,) = run.id, run.needs
            text = {"post#1": "asked", "post#2": "confirmed"}[need.step]
            done = ["--done", "--result", f'"{text} sent"']
            resolve(*(done if text in trace() else ["--not-done"]), run=name)
            outcome = attempt(job)
        assert outcome == ["begun", "asked sent", "yes", "confirmed sent"], number
        assert trace() == ["asked", "confirmed"], number
    assert 10 < number < 99


class SlowSaver(StatewardSaver):
    def put(self, config, checkpoint, metadata, versions):
        time.sleep(0.05)
        saved = super().put(config, checkpoint, metadata, versions)
        did(f"saved {metadata['step']}")
        return saved


def test_an_effect_waits_for_its_checkpoint(state):
    async def node(order):
        return {"log": [await post_later("later"), interrupt("Sure?")]}

    async def both(graph):
        await graph.ainvoke({"log": []}, THREAD)
        await graph.ainvoke(Command(resume="yes"), THREAD)

    asyncio.run(both(chain(SlowSaver(state), remind, node)))
    assert trace().index("reminder") > trace().index("saved -1")
    assert trace().index("later") > trace().index("saved 0") and trace("later") == ["later"]


def test_what_could_repeat_an_effect_is_refused(state):
    async def blocks(order):
        post("never")

    with pytest.raises(stateward.InvalidInputError, match='durability="sync"'):
        chain(StatewardSaver(state), remind).invoke({"log": []}, THREAD, durability="exit")
    graph = chain(StatewardSaver(state), blocks)
    with pytest.raises(stateward.InvalidInputError, match='durability="sync"'):
        asyncio.run(graph.ainvoke({"log": []}, THREAD))
    assert trace() == []
    asyncio.run(graph.ainvoke(None, THREAD, durability="sync"))
    assert trace() == ["never"]


def test_a_retried_node_repeats_no_effect(state):
    @stateward.step
    def fetch():
        did("fetch")
        if len(trace("fetch")) < 3:
            raise ConnectionError

    def node(order):
        post("first")
        fetch()

    policy = RetryPolicy(initial_interval=0, jitter=False, max_attempts=2)
    graph = chain(StatewardSaver(state), node, retry_policy=policy)
    with pytest.raises(ConnectionError):
        graph.invoke({"log": []}, THREAD)
    assert statuses(state) == ["failed"]
    graph.invoke(None, THREAD)
    assert trace() == ["first", "fetch", "fetch", "fetch"] and statuses(state) == ["finished"]


@pytest.mark.parametrize("durability", ["sync", "async"])
def test_a_node_cannot_swallow_a_pause(state, durability):
    def node(order):
        with suppress(Exception):
            stateward.current_run().approval("deploy")
            post("deployed")

    graph = chain(StatewardSaver(state), node, remind)
    with pytest.raises(stateward.RunPausedError):
        graph.invoke({"log": []}, THREAD, durability=durability)
    assert trace() == [] and graph.get_state(THREAD).next == ("n0",)
    (run,) = [run for run in state.runs.list() if "n0" in run.id]
    run.approve()
    graph.invoke(None, THREAD, durability=durability)
    assert trace() == ["deployed", "reminder", "reminder"]


def test_subgraphs_side_by_side(state):
    builder = StateGraph(Order).add_node("inner", chain(None, confirm))
    builder.add_conditional_edges(START, lambda order: [Send("inner", order)] * 3)
    graph = builder.compile(StatewardSaver(state))
    waiting = graph.invoke({"log": []}, THREAD)["__interrupt__"]
    graph.invoke(Command(resume={each.id: "yes" for each in waiting}), THREAD)
    assert trace() == ["asked"] * 3 + ["confirmed"] * 3 and statuses(state) == ["finished"] * 3


def test_the_functional_api_and_a_thread_that_begins_anew(state):
    saver = StatewardSaver(state)
    flow = entrypoint(checkpointer=saver)(confirm)
    for _ in range(2):
        flow.invoke({}, THREAD)
        flow.invoke(Command(resume="yes"), THREAD)
        saver.delete_thread("order")
    assert trace() == ["asked", "confirmed"] * 2


def test_a_run_that_a_node_opens_is_the_current_one(state):
    def node(order):
        with state.run("once"):
            post("welcome")

    graph = chain(StatewardSaver(state), node, node)
    graph.invoke({"log": []}, THREAD)
    assert trace() == ["welcome"]


def test_an_edit_of_the_state_at_an_interrupt_repeats_no_effect(state):
    graph = chain(StatewardSaver(state), lambda order: {"log": []}, confirm)
    graph.invoke({"log": []}, THREAD)
    stopped = graph.get_state(THREAD).config
    for note in "ab":
        graph.update_state(THREAD, {"log": [note]}, as_node="n0")
        graph.invoke(None, THREAD)
    assert go_on(graph) == ["a", "b", "asked sent", "yes", "confirmed sent"]
    assert (trace(), statuses(state)) == (["asked", "confirmed"], ["finished"])
    graph.invoke(None, graph.update_state(stopped, {"log": ["other"]}, as_node="n0"))
    assert trace("asked") == ["asked"] * 2


def begin(order):
    return {"log": []}


def fanning(saver, node):
    builder = StateGraph(Order).add_node("n0", begin).add_node("n1", node).add_edge(START, "n0")
    builder.add_conditional_edges(
        "n0", lambda order: [Send("n1", {"log": [name]}) for name in sorted(order["log"])]
    )
    return builder.compile(saver)


@pytest.mark.parametrize("nested", [False, True])
def test_an_edit_after_a_kill_repeats_no_effect(nested):
    def node(order):
        sent = post("asked")
        did("middle")
        return {"log": [sent, post("confirmed")]}

    def job(state):
        inner = chain(None, remind, node) if nested else node
        graph = chain(StatewardSaver(state), begin, inner)
        if graph.get_state(THREAD).tasks:
            graph.update_state(THREAD, {"log": ["edited"]})
        return go_on(graph)

    assert [attempt(job, "after middle") for _ in range(2)] == ["killed"] * 2
    assert attempt(job)[-2:] == ["asked sent", "confirmed sent"]
    once = [*["reminder"] * 2 * nested, "asked", "middle", "middle", "middle", "confirmed"]
    assert trace() == once


@pytest.mark.parametrize("nested", [False, True])
def test_an_edit_keeps_each_send_with_its_run(state, nested):
    def node(order):
        post(name := order["log"][0])
        if name == "c":
            interrupt("Sure?")

    graph = fanning(StatewardSaver(state), chain(None, node) if nested else node)
    graph.invoke({"log": ["b", "c"]}, THREAD)
    graph.update_state(THREAD, {"log": ["a"]}, as_node="n0")
    go_on(graph)
    assert sorted(trace()) == ["a", "b", "c"]


def test_an_edit_that_reroutes_a_subgraph_and_a_prune_repeat_no_effect(state):
    inner = StateGraph(Order).add_node(begin).add_node(remind).add_node(confirm)
    inner.add_conditional_edges(START, lambda order: "begin" if order["log"] else "remind")
    inner.add_edge("begin", "remind").add_edge("remind", "confirm")
    graph = chain(saver := StatewardSaver(state), begin, inner.compile())
    graph.invoke({"log": []}, THREAD)
    graph.update_state(THREAD, {"log": ["edited"]})
    saver.prune(["order"])
    go_on(graph)
    assert trace() == ["reminder", "reminder", "asked", "confirmed"]


@task
def sending(text):
    return post(text)


@task
def passing_on(text):
    return sending(text).result()


@pytest.mark.parametrize("nested", [False, True])
def test_an_edit_round_tasks_repeats_no_effect(state, nested):
    def node(order):
        sent = [sending("a"), sending("a"), passing_on("b")]
        return {"log": [*(it.result() for it in sent), interrupt("Sure?"), sending("c").result()]}

    graph = chain(StatewardSaver(state), begin, chain(None, node) if nested else node)
    graph.invoke({"log": []}, THREAD)
    graph.update_state(THREAD, {"log": ["edited"]})
    assert go_on(graph)[-5:] == ["a sent", "a sent", "b sent", "yes", "c sent"]
    assert (sorted(trace()), statuses(state)) == (["a", "a", "b", "c"], ["finished"] * 4)


def test_an_edit_that_renumbers_tasks_pauses(state):
    def node(order):
        sent = [sending(name) for name in sorted(order["log"])]
        return {"log": [*(it.result() for it in reversed(sent)), interrupt("Sure?")]}

    graph = chain(StatewardSaver(state), begin, node)
    graph.invoke({"log": ["b"]}, THREAD)
    graph.update_state(THREAD, {"log": ["a"]})
    with pytest.raises(stateward.RunPausedError):
        go_on(graph)
    assert trace() == ["b"]


def failing(*tries):
    def node(order):
        did("try")
        if len(trace("try")) in tries:
            raise ConnectionError

    return node


AGAIN = RetryPolicy(initial_interval=0, jitter=False, max_attempts=2, retry_on=ConnectionError)


def test_a_retry_round_a_task_pauses_until_the_graph_is_resumed(state):
    def node(order):
        sending("a").result()
        failing(1)(order)
        return {"log": [sending("a").result()]}

    graph = chain(StatewardSaver(state), node, retry_policy=AGAIN)
    for _ in range(2):
        with pytest.raises(stateward.RunPausedError, match="an equal 'post'"):
            go_on(graph)
    (first,) = state.runs.list(status="finished")
    resolve("--accept", "post#1", run=first.id)
    assert (go_on(graph), trace("a")) == (["a sent"], ["a", "a"])


def test_a_retry_round_a_subgraph_repeats_no_effect():
    def job(state):
        inner = chain(None, remind, failing(1), confirm)
        return go_on(chain(StatewardSaver(state), inner, retry_policy=AGAIN))

    assert attempt(job)[-3:] == ["asked sent", "yes", "confirmed sent"]
    assert [it for it in trace() if it != "try"] == ["reminder", "reminder", "asked", "confirmed"]


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_retry_round_a_nested_or_kept_subgraph_stops_before_an_effect(state, is_kept):
    inner = chain(is_kept or None, remind, failing(1))
    inner = inner if is_kept else chain(None, inner)
    graph = chain(StatewardSaver(state), inner, retry_policy=AGAIN)
    with pytest.raises(stateward.InvalidInputError, match="its subgraph anew"):
        go_on(graph)
    assert (go_on(graph), trace("reminder")) == (["reminder sent"] * 2, ["reminder"] * 2)


def test_an_edit_round_an_error_handler_repeats_no_effect(state):
    builder = StateGraph(Order).add_node(begin).add_edge(START, "begin").add_edge("begin", "n1")
    builder.add_node("n1", failing(1, 2, 3), error_handler=confirm)
    graph = builder.compile(StatewardSaver(state))
    graph.invoke({"log": []}, THREAD)
    graph.update_state(THREAD, {"log": ["edited"]}, as_node="begin")
    graph.invoke(None, THREAD)
    assert trace() == ["try", "asked", "try"]


def test_a_retry_round_a_tasks_subgraph_pauses(state):
    inner = task(lambda order: chain(None, remind).invoke(order))

    def node(order):
        inner(order).result()
        failing(1)(order)

    with pytest.raises(stateward.RunPausedError, match="an equal 'post'"):
        go_on(chain(StatewardSaver(state), node, retry_policy=AGAIN))
    assert trace("reminder") == ["reminder"] * 2


def test_a_subgraph_without_checkpoints_is_part_of_its_node(state):
    def node(order):
        chain(False, remind, chain(None, remind)).invoke(order)
        interrupt("Sure?")

    go_on(chain(StatewardSaver(state), node))
    assert (trace(), statuses(state)) == (["reminder"] * 4, ["finished"])


@pytest.mark.parametrize("kind", ["plain", "awaited", "kept"])
def test_going_on_from_the_newest_checkpoint_by_its_id_repeats_no_effect(state, kind):
    async def node(order):
        await post_later("asked")
        interrupt("Sure?")

    awaited = kind == "awaited"
    nodes = {"plain": confirm, "awaited": node, "kept": chain(True, confirm)}
    graph = chain(SlowSaver(state), nodes[kind])
    start = (lambda *given: asyncio.run(graph.ainvoke(*given))) if awaited else graph.invoke
    start({"log": []}, THREAD)
    start(None, graph.get_state(THREAD).config)
    assert trace("asked") == ["asked"]


def test_time_travel_is_new_work(state):
    graph = chain(StatewardSaver(state), lambda order: {"log": [post("hello")]})
    graph.invoke({"log": []}, THREAD)
    (before,) = [past for past in graph.get_state_history(THREAD) if past.next == ("n0",)]
    assert graph.invoke(None, before.config) == {"log": ["hello sent"]}
    assert trace() == ["hello"] * 2


def test_a_graph_can_be_put_through_crash_at_every_step():
    def notify(order):
        return {"log": [post("the same")]}

    def job(run):
        with stateward.open() as state:
            return go_on(chain(StatewardSaver(state), notify, notify), durability="sync")

    report = crash_at_every_step(job, effects=trace)
    assert (report.result, report.in_doubt) == (["the same sent"] * 2, ["post#1"])


@pytest.mark.parametrize("texts", ["a", "ab"])
def test_a_tool_that_is_tried_again_in_its_node_repeats_no_effect(state, texts):
    @tool(description="Sends it.")
    def send(text: str) -> str:
        sent = post(text)
        if text == "a" and not trace("failed"):
            did("failed")
            raise ConnectionError
        return sent

    def twice(request, execute):
        with suppress(ConnectionError):
            return execute(request)
        return execute(request)

    builder = StateGraph(MessagesState).add_node(ToolNode([send], wrap_tool_call=twice))
    graph = builder.add_edge(START, "tools").compile(StatewardSaver(state))
    calls = [{"name": "send", "args": {"text": it}, "id": it} for it in texts[::-1]]
    given, thread = {"messages": [AIMessage("", tool_calls=calls)]}, THREAD | {"max_concurrency": 1}
    assert graph.invoke(given, thread)["messages"][-1].content == "a sent"
    assert trace() == [*texts[::-1], "failed"]
    assert statuses(state) == ["finished"]
