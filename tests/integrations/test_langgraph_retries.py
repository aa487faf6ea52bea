"""What LangChain tries again within one run of a node."""

import asyncio
import operator
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, TypedDict

import pytest
from langchain_core.runnables import Runnable, RunnableLambda, RunnableParallel
from langgraph.func import task
from langgraph.graph import START, StateGraph
from langgraph.types import RetryPolicy
from support.killing import STORE, attempt, did, trace

import stateward
from stateward.integrations.langgraph import StatewardSaver

THREAD = {"configurable": {"thread_id": "order"}}


class Order(TypedDict):
    log: Annotated[list, operator.add]


@pytest.fixture
def state():
    with stateward.open(STORE) as state:
        yield state


@stateward.effect
def post(text, idempotency_key):
    did(text)
    return text


def flaky(value, times=1):
    did(f"try {value}")
    if len(trace(f"try {value}")) <= times:
        raise ConnectionError
    return value


def send(text):
    return flaky(post(text))


def again(work):
    work = work if isinstance(work, Runnable) else RunnableLambda(work)
    return work.with_retry(wait_exponential_jitter=False)


def one(node, saver=None, **settings):
    builder = StateGraph(Order).add_node("only", node, **settings)
    return builder.add_edge(START, "only").compile(saver)


def go_on(state, work):
    graph = one(lambda order: {"log": [work()]}, StatewardSaver(state))
    return graph.invoke(None if graph.get_state(THREAD).tasks else {"log": []}, THREAD)["log"][0]


def effects():
    return [line for line in trace() if not line.startswith("try")]


class Own(Runnable):
    def invoke(self, input, config=None):
        return send(input)


def in_an_unsaved_subgraph(text):
    policy = RetryPolicy(initial_interval=0, jitter=False)
    inner = one(lambda order: {"log": [send(text)]}, False, retry_policy=policy)
    return inner.invoke({"log": []})["log"][0]


def in_a_plain_thread(text):
    with ThreadPoolExecutor() as pool:
        return flaky(
            pool.submit(stateward.current_run().effect, "own", post.__wrapped__, text).result()
        )


WAYS = {
    "function": again(send).invoke,
    "chain": again(RunnableLambda(lambda it: post(it)) | flaky).invoke,
    "own class": again(Own()).invoke,
    "in a step": again(stateward.step(send)).invoke,
    "round a step": again(lambda it: stateward.step(flaky)(post(it))).invoke,
    "by a step": stateward.step("outer")(again(send).invoke),
    "twice over": again(lambda it: flaky(again(send).invoke(it), 2)).invoke,
    "batch": lambda it: again(send).batch([it])[0],
    "plain thread": again(in_a_plain_thread).invoke,
    "unsaved subgraph": in_an_unsaved_subgraph,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_retry_repeats_no_effect_and_leaves_equal_ones_outside_it_alone(state, way):
    assert go_on(state, lambda: [post("a"), WAYS[way]("a"), post("a")]) == ["a"] * 3
    assert effects() == ["a"] * 3
    assert [run.status for run in state.runs.list()] == ["finished"]


@pytest.mark.parametrize("way", ["function", "in a step", "round a step", "twice over"])
def test_nor_after_a_kill(way):
    def job(state):
        return go_on(state, lambda: [WAYS[way]("a"), did("try on"), post("a")])

    assert attempt(job, "after try on") == "killed"
    assert (attempt(job), effects()) == (["a", None, "a"], ["a", "a"])


def test_only_the_failed_item_of_a_batch_is_tried_again(state):
    def work(text):
        return [post(text), post(text), flaky(text, text == "b"), post(text.upper())][-1]

    assert go_on(state, lambda: again(work).batch([*"abc"])) == [*"ABC"]
    assert sorted(effects()) == [*"ABCaabbcc"]


def test_an_effect_that_a_failed_try_left_running_is_not_begun_again(state):
    @stateward.effect
    async def slow(text, idempotency_key):
        did(text)
        while len(trace("try a")) < 2:
            await asyncio.sleep(0.01)
        return text

    async def acts(text):
        return await slow(text)

    async def fails(text):
        while not trace(text):
            await asyncio.sleep(0.01)
        return flaky(text)

    async def node(order):
        return {"log": [await again(RunnableParallel(x=acts, y=fails)).ainvoke("a")]}

    ended = asyncio.run(one(node, StatewardSaver(state)).ainvoke({"log": []}, THREAD))
    assert (ended["log"], effects()) == ([{"x": "a", "y": "a"}], ["a"])


def test_a_retry_that_comes_to_another_effect_pauses(state):
    drafts = iter("abc")
    with pytest.raises(stateward.RunPausedError, match="other arguments"):
        go_on(state, lambda: again(lambda _: send(next(drafts))).invoke(0))
    assert effects() == ["a"]


@pytest.mark.parametrize("inner", ["subgraph", "task"])
def test_a_retry_round_work_with_a_run_of_its_own_stops_until_the_graph_is_resumed(state, inner):
    def work(text):
        if inner == "task":
            return task(send)(text).result()
        return one(lambda order: {"log": [send(text)]}).invoke({"log": []})["log"][0]

    with pytest.raises(stateward.StatewardError, match="esume the graph"):
        go_on(state, lambda: again(work).invoke("a"))
    assert (go_on(state, lambda: again(work).invoke("a")), effects()) == ("a", ["a"])


def test_a_retry_between_subgraphs_stops_neither(state):
    inner = one(lambda order: {"log": [post("a")]})
    go_on(state, lambda: [each.invoke({"log": []}) for each in (inner, again(flaky), inner)])
    assert effects() == ["a", "a"]


def test_a_retry_round_the_whole_graph_may_only_resume_it(state):
    graph = one(lambda order: {"log": [flaky(post("a"), 2), post("b")]}, StatewardSaver(state))
    with pytest.raises(stateward.InvalidInputError, match="its input again"):
        again(graph).invoke({"log": []}, THREAD)
    assert (again(graph).invoke(None, THREAD), effects()) == ({"log": ["a", "b"]}, ["a", "b"])


def test_a_node_whose_tries_all_failed_has_them_all_again(state):
    work = again(lambda it: stateward.step(flaky)(post(it), 5)).invoke
    with pytest.raises(ConnectionError):
        go_on(state, lambda: work("a"))
    assert (go_on(state, lambda: work("a")), effects()) == ("a", ["a"])


def test_a_node_can_itself_be_a_retry(state):
    graph = one(again(lambda order: {"log": [send("a")]}), StatewardSaver(state))
    assert (graph.invoke({"log": []}, THREAD), effects()) == ({"log": ["a"]}, ["a"])


def test_a_retry_makes_anew_only_the_steps_that_no_effect_has_followed(state):
    answers = iter(["title", "garbled", "nonsense", "7"])
    ask = stateward.step("ask")(lambda about: next(answers))
    assert go_on(state, lambda: again(lambda _: int(ask(post(ask(""))))).invoke(0)) == 7
    assert effects() == ["title"]


def test_equal_effects_of_tasks_are_both_done_if_no_retry_is_round_them(state):
    retried = task(lambda it: again(send).invoke(it))

    def work():
        return [again(flaky).invoke("b"), retried("a").result(), retried("a").result()]

    assert (go_on(state, work), effects()) == ([*"baa"], ["a", "a"])


def test_a_nodes_loop_that_comes_to_another_first_item_pauses(state):
    def work():
        for item in [it for it in "ab" if it not in effects()]:
            stateward.current_run().effect("own", lambda idempotency_key: did(item))  # noqa: B023
            flaky("on")

    with pytest.raises(ConnectionError):
        go_on(state, work)
    with pytest.raises(stateward.RunPausedError, match="matched by their order"):
        go_on(state, work)
