"""A step that reads a key and writes it loses no other writer's update."""

import asyncio
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from support.cli import STATEWARD, cli, cli_json
from support.clock import FakeClock
from support.settings import KEY

import stateward
from stateward import StateConflictError, StateSourceInvalidError


@pytest.fixture
def state():
    with stateward.open(clock=FakeClock()) as state:
        yield state


@pytest.fixture
def rival():
    """Another writer, which adds its name to the list the first few times that it is called."""
    with stateward.open() as other:

        def write(times=1):
            write.calls += 1
            if write.calls <= times:
                other.memory.put("seen", [*get(other.memory), "rival"], source="s")

        write.calls = 0
        yield write


def get(memory):
    return found.value if (found := memory.get_state("seen")) else []


READS = {
    "get": get,
    "list": lambda memory: [item for fact in memory.list_states("se") for item in fact.value],
    "history": lambda memory: [item for old in memory.history("seen")[-1:] for item in old.value],
}


@pytest.mark.parametrize("before", [[], ["first"]], ids=["missing", "present"])
@pytest.mark.parametrize("read", READS)
def test_the_step_runs_again_on_what_the_other_wrote(state, rival, read, before):
    def note():
        seen = READS[read](state.memory)
        rival()
        state.memory.put("seen", [*seen, "mine"], source="s")
        state.memory.put("seen", [*get(state.memory), "again"], source="s")
        return seen

    if before:
        state.memory.put("seen", before, source="s")
    for _ in ("first attempt", "replay"):
        with state.run("r") as run:
            assert run.step("note", note) == [*before, "rival"]
    assert get(state.memory) == [*before, "rival", "mine", "again"]
    assert rival.calls == 2


def test_a_deletion_takes_nothing_that_the_step_has_not_seen(state, rival):
    def drain():
        seen = get(state.memory)
        rival()
        state.memory.delete("seen")
        return seen

    state.memory.put("seen", ["first"], source="s")
    with state.run("r") as run:
        assert run.step("drain", drain) == ["first", "rival"]


def test_a_key_that_is_only_read_or_only_written_makes_no_step_run_again(state, rival):
    def copy():
        seen = get(state.memory)
        rival(2)
        state.memory.put("copy", seen, source="s")

    def overwrite():
        rival(2)
        state.memory.put("seen", [], source="s")

    with state.run("r") as run:
        run.step("copy", copy)
        run.step("overwrite", overwrite)
    assert (rival.calls, get(state.memory)) == (2, [])


def test_a_withheld_fact_can_be_worked_out_afresh(state):
    def refresh():
        with suppress(StateSourceInvalidError):
            get(state.memory)
        assert not state.memory.list_states()
        state.memory.put("seen", ["new"], source="s")

    state.memory.put("seen", ["old"], source="bad")
    state.memory.revoke_source("bad")
    with state.run("r") as run:
        run.step("refresh", refresh)
    assert get(state.memory) == ["new"]


def test_steps_side_by_side_lose_no_count():
    async def add(number):
        found = state.memory.get_state("count")
        await asyncio.sleep(0)
        state.memory.put("count", (found.value if found else 0) + 1, source="s")
        return number

    async def main():
        async with state.run("r") as run:
            return await asyncio.gather(*(run.step("add", add, number) for number in range(12)))

    with stateward.open() as state:
        assert asyncio.run(main()) == asyncio.run(main()) == list(range(12))
        assert state.memory.get_state("count").value == 12


@pytest.mark.parametrize("rivals", [0, 1])
def test_a_read_guards_the_writes_of_the_steps_inside(state, rival, rivals):
    def write(value):
        state.memory.put("seen", value, source="s")

    def outer():
        seen = get(state.memory)
        rival(rivals)
        run.step("inner", write, [*seen, "inner"])
        write([*seen, "inner", "outer"])

    with state.run("r") as run:
        run.step("outer", outer)
    assert get(state.memory) == ["rival"] * rivals + ["inner", "outer"]
    assert rival.calls == 1 + rivals


def test_steps_inside_a_reader_are_no_rivals_to_each_other():
    async def write(number):
        state.memory.put("seen", [number], source="s")
        await asyncio.sleep(0)

    async def outer(run):
        get(state.memory)
        await asyncio.gather(*(run.step("write", write, number) for number in range(3)))

    async def main():
        async with state.run("r") as run:
            await run.step("outer", outer, run)

    with stateward.open() as state:
        asyncio.run(main())
        assert sorted(old.value for old in state.memory.history("seen")) == [[0], [1], [2]]


def test_a_step_that_always_loses_gives_up(state, rival):
    def note():
        seen = get(state.memory)
        rival(1000)
        state.memory.put("seen", [*seen, "mine"], source="s")

    with pytest.raises(StateConflictError), state.run("r") as run:
        run.step("note", note)
    assert get(state.memory) == ["rival"] * 51


def test_an_effect_is_not_run_again(state, rival):
    def pay(idempotency_key):
        seen = get(state.memory)
        rival()
        state.memory.put("seen", [*seen, "mine"], source="s")

    with pytest.raises(StateConflictError), state.run("r") as run:
        run.effect("pay", pay)
    with state.run("r") as run:
        run.effect("pay", pay)
    assert (rival.calls, get(state.memory)) == (1, ["rival"])


def propose(name, reset=False):
    with stateward.open(proposals=name) as state, state.run(name) as run:
        if reset:
            state.memory.put("seen", [], source="s")
        run.step(
            "note", lambda: state.memory.put("seen", [*get(state.memory), name], source="s").key
        )


def test_apply_refuses_the_second_of_two_jobs_that_read_the_same():
    propose("a")
    propose("b")
    cli("apply", "a")
    assert "'seen' was expected to not exist" in cli("apply", "b", status=4).output
    assert cli_json("state", "load", "seen")["value"] == ["a"]


@pytest.mark.parametrize("before", [[], ["first"]], ids=["missing", "present"])
@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("rival_at", ["never", "between", "after"])
def test_apply_guards_a_write_by_what_an_earlier_step_read(rival, rival_at, read, before):
    def save(value):
        job.memory.put("seen", value, source="s")

    if before:
        cli("state", "save", "seen", "--source", "s", input=json.dumps(before))
    with stateward.open(proposals="p") as job, job.run("r") as run:
        seen = run.step("load", lambda: READS[read](job.memory))
        rival(rival_at == "between")
        job.memory.get_state("other")
        run.step("save", save, [*seen, "mine"])
        save([*seen, "mine", "again"])
    rival(2 * (rival_at == "after"))
    cli("apply", "p", status=0 if rival_at == "never" else 4)
    added = ["mine", "again"] if rival_at == "never" else ["rival"]
    assert cli_json("state", "load", "seen")["value"] == [*before, *added]


@pytest.mark.parametrize("first", ["nothing", "save", "delete"])
@pytest.mark.parametrize("rivals", [0, 1])
def test_a_replayed_read_guards_a_later_job_but_not_against_its_own_run(rival, rivals, first):
    def job(file):
        with suppress(stateward.RunPausedError), stateward.open(proposals=file) as state:  # noqa: SIM117
            with state.run("r") as run:
                seen = run.step("load", lambda: get(state.memory))
                if first == "save":
                    state.memory.put("seen", [*seen, "early"], source="s")
                elif first == "delete":
                    state.memory.delete("seen")
                if file == "a":
                    raise stateward.RunPausedError("Enough for today.", reason="interrupted")
                state.memory.put("seen", [*seen, "mine"], source="s")

    cli("state", "save", "seen", "--source", "s", input='["first"]')
    job("a")
    cli("apply", "a")
    rival(rivals)
    job("b")
    cli("apply", "b", status=4 * rivals)
    assert cli_json("state", "load", "seen")["value"][-1] == ["mine", "rival"][rivals]


@pytest.mark.parametrize("before", ["not exist", "be at generation 1"])
def test_apply_guards_a_shell_steps_save_by_what_an_earlier_one_loaded(rival, monkeypatch, before):
    if before != "not exist":
        cli("state", "save", "seen", "--source", "s", input="[]")
    with monkeypatch.context() as job:
        job.setenv("STATEWARD_PROPOSALS", str(Path("p").resolve()))
        load = "stateward state load seen || echo []"
        save = "echo [1] | stateward state save seen --source s"
        for name, command in {"load": load, "save": save}.items():
            cli("step", name, "--run", "r", "--", "sh", "-c", command)
    cli("apply", "p", "--dry-run")
    rival()
    assert f"'seen' was expected to {before}" in cli("apply", "p", status=4).output


def test_two_runs_of_one_job_are_rivals():
    with stateward.open(proposals="p") as job, job.run("a") as run:
        seen = run.step("load", lambda: get(job.memory))
        with stateward.open(proposals="p") as second, second.run("b"):
            second.memory.put("seen", ["b"], source="s")
        job.memory.put("seen", [*seen, "a"], source="s")
    assert "'seen' was expected to not exist" in cli("apply", "p", status=4).output


def test_a_job_can_bring_back_a_past_version():
    with stateward.open() as state:
        for value in ("good", "bad"):
            state.memory.put("seen", [value], source="s")
        first = state.memory.history("seen")[0].position
    with stateward.open(proposals="p") as job, job.run("r") as run:
        good = run.step("load", lambda: job.memory.get_state("seen", at=first).value)
        job.memory.put("seen", good, source="s")
    cli("apply", "p")
    assert cli_json("state", "load", "seen")["value"] == ["good"]


def test_apply_takes_a_write_that_builds_on_the_jobs_own():
    propose("a")
    propose("b", reset=True)
    cli("apply", "a")
    cli("apply", "b")
    assert cli_json("state", "load", "seen")["value"] == ["b"]


@pytest.mark.parametrize("before", [[], ["first"]], ids=["missing", "present"])
@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("way", ["handle", "thread"])
def test_a_write_that_does_not_wait_for_the_step_is_refused(state, rival, way, read, before):
    def add(memory):
        seen = READS[read](memory)
        rival()
        with pytest.raises(StateConflictError):
            memory.put("seen", [*seen, "mine"], source="s")
        memory.put("seen", seen := [*READS[read](memory), "mine"], source="s")
        memory.put("seen", [*seen, "again"], source="s")

    def note():
        with stateward.open() as second, ThreadPoolExecutor(1) as pool:
            add(second.memory) if way == "handle" else pool.submit(add, state.memory).result()

    if before:
        state.memory.put("seen", before, source="s")
    with state.run("r") as run:
        run.step("note", note)
    assert get(state.memory) == [*before, "rival", "mine", "again"]


@pytest.mark.parametrize("before", [[], ["first"]], ids=["missing", "present"])
@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("way", ["handle", "thread"])
@pytest.mark.parametrize("apart", ["read", "write"])
def test_a_read_through_one_handle_guards_a_write_through_another(
    state, rival, apart, way, read, before
):
    def through(what, work):
        if what != apart:
            return work(state.memory)
        with stateward.open() as second, ThreadPoolExecutor(1) as pool:
            if way == "handle":
                return work(second.memory)
            return pool.submit(work, state.memory).result()

    def add():
        seen = through("read", READS[read])
        rival()
        through("write", lambda memory: memory.put("seen", [*seen, "mine"], source="s"))

    def note():
        if apart == "write":
            with pytest.raises(StateConflictError):
                add()
        add()

    if before:
        state.memory.put("seen", before, source="s")
    with state.run("r") as run:
        run.step("note", note)
    assert get(state.memory) == [*before, "rival", "mine"]


def test_a_step_cannot_lose_its_own_write_by_reading_through_a_second_handle(state):
    def add_twice():
        with stateward.open() as second:
            state.memory.put("seen", [*get(second.memory), "a"], source="s")
            with pytest.raises(stateward.InvalidInputError, match="does not see"):
                state.memory.put("seen", [*get(second.memory), "b"], source="s")
            state.memory.put("seen", [*get(state.memory), "b"], source="s")

    with state.run("r") as run:
        run.step("add", add_twice)
    assert get(state.memory) == ["a", "b"]


def add_to(memory, item):
    memory.put("seen", [*get(memory), item], source="s")


@pytest.mark.parametrize("before", [[], ["first"]], ids=["missing", "present"])
@pytest.mark.parametrize("read", READS)
def test_a_step_builds_on_what_its_own_threads_wrote(state, read, before):
    def note():
        READS[read](state.memory)
        for item in "ab":
            with ThreadPoolExecutor(1) as pool:
                pool.submit(add_to, state.memory, item).result()
            run.step("inner", add_to, state.memory, item.upper())
        add_to(state.memory, "mine")

    if before:
        state.memory.put("seen", before, source="s")
    with state.run("r") as run:
        run.step("note", note)
    assert get(state.memory) == [*before, *"aAbB", "mine"]


@pytest.mark.parametrize("read", READS)
def test_threads_that_only_write_are_no_rivals_to_each_other(state, read):
    def note():
        READS[read](state.memory)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda n: state.memory.put("seen", [n], source="s"), range(12)))

    with state.run("r") as run:
        run.step("note", note)
    assert len(state.memory.history("seen")) == 12


def test_a_step_that_would_undo_its_own_threads_write_gives_up_soon(state):
    def note():
        seen = get(state.memory)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(add_to, state.memory, "thread").result()
        state.memory.put("seen", [*seen, "mine"], source="s")

    with pytest.raises(StateConflictError), state.run("r") as run:
        run.step("note", note)
    assert get(state.memory) == ["thread"] * 2


def test_a_shell_steps_save_requires_what_its_earlier_command_loaded(state, monkeypatch):
    def save(value, status=0):
        cli("state", "save", "seen", "--source", "s", input=value, status=status)

    state.memory.put("seen", [], source="s")
    Path("reads").touch()
    monkeypatch.setenv("STATEWARD_STEP_READS", "reads")
    cli("state", "load", "seen")
    state.memory.put("seen", ["rival"], source="s")
    save('["mine"]', status=4)
    cli("state", "load", "seen")
    save('["rival", "mine"]')
    save('["rival", "mine", "again"]')


def test_listing_again_shows_a_second_handle_that_a_key_is_gone(state):
    def note():
        with stateward.open() as second:
            READS["list"](second.memory)
            cli("state", "delete", "seen")
            second.memory.put("seen", [*READS["list"](second.memory), "mine"], source="s")

    state.memory.put("seen", ["first"], source="s")
    with state.run("r") as run:
        run.step("note", note)
    assert get(state.memory) == ["mine"]


def test_a_step_that_would_undo_its_own_subprocess_write_gives_up_soon(state, caplog):
    def note():
        seen = get(state.memory)
        assert len(seen) < 2
        save = [*STATEWARD, "state", "save", "seen", "--source", "s"]
        subprocess.run(save, input=json.dumps([*seen, "child"]), text=True, check=True, timeout=120)
        state.memory.put("seen", [*seen, "mine"], source="s")

    with pytest.raises(StateConflictError), state.run("r") as run:
        run.step("note", note)
    assert get(state.memory) == ["child"] * 2
    assert "a step of its own" in caplog.text


def test_a_subprocess_that_writes_another_key_does_not_make_a_step_give_up(state, rival):
    def note():
        seen = get(state.memory)
        if len(seen) == 1:
            save = [*STATEWARD, "state", "save", "other", "--source", "s"]
            subprocess.run(save, input=b"1", check=True, timeout=120)
        rival(3)
        state.memory.put("seen", [*seen, "mine"], source="s")

    with state.run("r") as run:
        run.step("note", note)
    assert get(state.memory) == ["rival"] * 3 + ["mine"]


@pytest.mark.parametrize("job", ["read-only", "encrypted"])
def test_a_shell_steps_save_is_guarded_before_its_process_has_read_the_store(job, monkeypatch):
    monkeypatch.setenv("STATE_ENCRYPTION_KEY", KEY * (job == "encrypted"))
    with stateward.open() as rival:
        rival.memory.put("seen", [], source="s")
        Path("reads").touch()
        monkeypatch.setenv("STATEWARD_STEP_READS", "reads")
        monkeypatch.setenv("STATEWARD_PROPOSALS", "p" * (job == "read-only"))
        cli("state", "load", "seen")
        rival.memory.put("seen", ["rival"], source="s")
    cli("state", "save", "seen", "--source", "s", input='["mine"]', status=4)
