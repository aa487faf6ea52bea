import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from support.clock import patient_until

from stateward import ApprovalNeededError, RunPausedError
from stateward.runs import approvals
from stateward.state import engine_of


def ask(run, action):
    """As a framework's adapter does."""
    return approvals.ask(run._steps, "deploy", action, 3600, awaited=True, is_aside=True)


def asked(state):
    return list(engine_of(state).runs.read("r").fold.waiting())


def paused(state, program):
    async def main():
        async with state.run("r") as run:
            await program(run)

    with pytest.raises(ApprovalNeededError):
        asyncio.run(main())
    return state.runs.get("r")


@pytest.mark.parametrize("first", [0, 1])
def test_an_approved_thread_goes_on_while_another_waits(state, monkeypatch, first):
    def deploy(run, region):
        with run.scope(region):
            run.approval("deploy")
            run.effect("ship", lambda idempotency_key: shipped.append(region))

    def attempt():
        with state.run("r") as run, ThreadPoolExecutor() as pool:
            for future in [pool.submit(deploy, run, region) for region in regions]:
                future.result()

    shipped, regions = [], ["eu", "us"]
    for done, region in enumerate((regions[first], regions[1 - first])):
        patient_until(monkeypatch, lambda n=done: (len(shipped), len(asked(state))) == (n, 2 - n))
        with pytest.raises(ApprovalNeededError):
            attempt()
        assert shipped == [regions[first]] * done
        state.runs.get("r").approve(f"[{region}]/deploy")
    attempt()
    assert sorted(shipped) == regions


def test_a_pause_in_one_task_leaves_no_effect_of_another_in_doubt(state, steady_tasks):
    async def ship(idempotency_key):
        await asyncio.sleep(30)

    async def program(run):
        async def late():
            await asyncio.sleep(5)
            run.approval("deploy")

        await asyncio.gather(run.effect("ship", ship), late())

    assert [need.kind for need in paused(state, program).needs] == ["approval"]


def test_a_time_limit_does_not_get_the_code_past_an_approval(state, steady_tasks):
    async def program(run):
        async def limited():
            with suppress(TimeoutError):
                await asyncio.wait_for(ask(run, "eu"), 5)
            run.step("fall back", pytest.fail)

        await asyncio.gather(run.step("build", asyncio.sleep, 30), limited())

    paused(state, program)


def test_a_yes_that_comes_while_others_work_needs_no_pause(state, steady_tasks):
    async def build():
        await asyncio.sleep(5)
        state.runs.get("r").approve(by="ann")

    async def main():
        async with state.run("r") as run:
            return await asyncio.gather(run.step("build", build), ask(run, "eu"))

    assert asyncio.run(main()) == [None, "ann"]


def test_a_sleep_beside_an_approval_does_not_hide_it(state, steady_tasks):
    async def program(run):
        async def late():
            await asyncio.sleep(1)
            await ask(run, "eu")

        await asyncio.gather(run.sleep("2h"), late())

    assert paused(state, program).needs[0].kind == "approval"


@pytest.mark.parametrize("in_a_group", [True, False])
def test_nor_does_one_that_has_the_other_tasks_cancelled(state, steady_tasks, in_a_group):
    async def ship(idempotency_key):
        with suppress(TimeoutError):
            async with asyncio.timeout(10):
                await asyncio.Event().wait()
        await asyncio.sleep(20)
        done.append("shipped")

    async def ships():
        await run.effect("ship", ship)
        await asyncio.sleep(1)
        done.append("went on")

    async def late():
        await asyncio.sleep(5)
        run.approval("deploy")

    async def main():
        if not in_a_group:
            await asyncio.gather(ships(), late())
        async with asyncio.TaskGroup() as group:
            group.create_task(ships())
            group.create_task(late())

    done = []
    with pytest.raises(ApprovalNeededError), state.run("r") as run:
        asyncio.run(main())
    assert steady_tasks.elapsed < 40
    assert (done, [need.kind for need in state.runs.get("r").needs]) == (["shipped"], ["approval"])


@pytest.mark.parametrize("in_a_group", [True, False])
def test_nor_does_a_pause_of_another_kind(state, steady_tasks, in_a_group):
    async def late(run):
        await asyncio.sleep(5)
        raise run.pause("The quota is used up.")

    async def main():
        async with state.run("r") as run:
            both = run.effect("ship", lambda idempotency_key: asyncio.sleep(30)), late(run)
            if not in_a_group:
                await asyncio.gather(*both)
            async with asyncio.TaskGroup() as group:
                for work in both:
                    group.create_task(work)

    with pytest.raises(RunPausedError, match="quota"):
        asyncio.run(main())
    assert list(engine_of(state).runs.read("r").fold.results) == ["ship#1"]
