from contextlib import suppress
from pathlib import Path

import pytest
from langgraph.graph import START, StateGraph
from support.settings import KEY

import stateward
from stateward.integrations.langgraph import StatewardSaver

VALUE, SHAPE = "plain-words-only", "ghp_" + "a1" * 18


def in_a_run(act):
    def route(state, secret):
        with suppress(stateward.RunPausedError), state.run("r") as run:
            act(run, secret)

    return route


def graph(state, secret):
    built = StateGraph(str).add_node("same", lambda text: text).add_edge(START, "same")
    thread = {"configurable": {"thread_id": "t"}}
    built.compile(StatewardSaver(state)).invoke(f"first\n{secret}", thread)


def named_run(state, secret):
    with state.run(f"deploy {secret}"):
        pass


def in_a_scope(run, secret):
    with run.scope(secret):
        run.step("a", int)


ROUTES = {
    "key": lambda state, secret: state.memory.put(f"a/{secret}", 1, source="s"),
    "source": lambda state, secret: state.memory.put("k", 1, source=f"api {secret}"),
    "tag": lambda state, secret: state.memory.put("k", 1, source="s", tags=[secret]),
    "reason": lambda state, secret: state.memory.revoke_source("s", reason=f"leaked {secret}"),
    "run": named_run,
    "graph": graph,
    "approval": in_a_run(lambda run, secret: run.approval("go", {"with": secret})),
    "proposal": in_a_run(lambda run, secret: run.propose("say", "notify", {"text": secret})),
    "step": in_a_run(lambda run, secret: run.step(f"get {secret}", int)),
    "scope": in_a_run(in_a_scope),
    "pause": in_a_run(lambda run, secret: (_ for _ in ()).throw(run.pause(secret))),
}


@pytest.fixture(autouse=True)
def settings(isolated, monkeypatch):
    monkeypatch.setenv("GH_PAT", VALUE)
    Path("c.yml").write_text("state: {compression: none}\nnotify: {webhook: 'file:///nowhere'}")
    monkeypatch.setenv("STATEWARD_CONFIG", "c.yml")


@pytest.mark.parametrize("proposals", ["", ".stateward/proposals"])
@pytest.mark.parametrize("secret", [VALUE, SHAPE])
@pytest.mark.parametrize("route", ROUTES)
def test_no_route_leaves_a_secret_readable(route, secret, proposals):
    with stateward.open() as state:
        state.memory.put("harmless", 1, source="s")
    with stateward.open(proposals=proposals) as state:
        try:
            ROUTES[route](state, secret)
        except (stateward.InvalidInputError, stateward.EffectNotDoneError) as refusal:
            assert secret not in str(refusal)
    stored = b"".join(path.read_bytes() for path in Path(".stateward").iterdir())
    assert b"harmless" in stored and secret.encode() not in stored


@pytest.mark.parametrize("offset", [0, 999_995])
def test_an_attachment_with_a_secret_is_refused_unless_there_is_a_key(offset, monkeypatch):
    data = b"\xff" * offset + VALUE.encode()
    with stateward.open() as state, state.run("r") as run:
        with pytest.raises(stateward.InvalidInputError, match="attachment holds the value of GH_"):
            run.attach(data)
        assert run.fetch(run.attach(data[:-1])) == data[:-1]
    monkeypatch.setenv("STATE_ENCRYPTION_KEY", KEY)
    with stateward.open("sqlite:///sealed.db") as state, state.run("r") as run:
        assert run.fetch(run.attach(data)) == data


def test_a_refusal_names_the_variable_and_a_key_lifts_it(monkeypatch):
    with stateward.open() as state, pytest.raises(stateward.InvalidInputError, match="GH_PAT"):
        ROUTES["key"](state, VALUE)
    monkeypatch.setenv("STATE_ENCRYPTION_KEY", KEY)
    with stateward.open("sqlite:///sealed.db") as state:
        for route in ("key", "run", "step", "graph"):
            ROUTES[route](state, SHAPE)
        assert state.memory.get_state(f"a/{SHAPE}").value == 1


def test_a_key_that_has_become_a_secret_can_still_be_erased(monkeypatch):
    with stateward.open() as state:
        state.memory.put("opensesame", 1, source="s")
        monkeypatch.setenv("DB_PASS", "opensesame")
        state.erase("opensesame")
        assert state.memory.list_states() == []
