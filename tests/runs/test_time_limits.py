"""A program's own time limits, while a replay sits out a time-out or a sleep in another task."""

import asyncio
import gc
import time
from contextlib import suppress

import pytest
from simulation.programs.outside import SkippingLoop

import stateward
from stateward._util.clock import Clock
from stateward.runs.timers import Timer


@pytest.fixture
def attempt(state, steady_tasks, monkeypatch):
    """Runs the tasks side by side and leaves the run open. Gives their results and the time."""

    async def main(tasks):
        await asyncio.sleep(100)
        began, ends = steady_tasks.elapsed, None
        with suppress(stateward.ApprovalNeededError):
            async with state.run("r") as run:
                ends = await asyncio.gather(*(task(run) for task in tasks))
                run.approval("stop here")
        return ends, steady_tasks.elapsed - began

    today = time.time()
    monkeypatch.setattr(Clock, "now", lambda _: today + steady_tasks.elapsed)
    return lambda *tasks: asyncio.run(main(tasks))


def nap(run, name, seconds):
    return run.step(name, asyncio.sleep, seconds, name)


async def times_out(run):
    with suppress(TimeoutError):
        async with asyncio.timeout(10):
            await nap(run, "slow", 99)
    await nap(run, "instead", 0)


async def sleeps(run):
    await asyncio.sleep(10)
    await nap(run, "rested", 0.5)


async def in_one_task(first, second):
    async with asyncio.timeout(6):
        return [await first(), await second()]


async def gathered(first, second):
    async with asyncio.timeout(6):
        return await asyncio.gather(first(), second())


async def gathered_before_the_limit(first, second):
    return await asyncio.wait_for(asyncio.gather(first(), second()), 6)


async def in_a_task_group(first, second):
    async with asyncio.timeout(6), asyncio.TaskGroup() as group:
        tasks = [group.create_task(first()), group.create_task(second())]
    return [task.result() for task in tasks]


async def waited_for(first, second):
    tasks = [asyncio.create_task(first()), asyncio.create_task(second())]
    await asyncio.wait(tasks, timeout=6)
    return [task.result() for task in tasks]


LIMITS = [in_one_task, gathered, gathered_before_the_limit, in_a_task_group, waited_for]


@pytest.mark.parametrize("other", [times_out, sleeps])
@pytest.mark.parametrize("limit", LIMITS)
def test_calls_that_ended_in_time_do_so_again(attempt, limit, other):
    async def limited(run):
        await nap(run, "before", 8)
        return await limit(lambda: nap(run, "a", 1), lambda: nap(run, "b", 4))

    assert [attempt(other, limited)[0] for _ in range(3)] == [[None, ["a", "b"]]] * 3


@pytest.mark.parametrize("limit", LIMITS)
def test_new_calls_do_not_lose_their_time_to_a_recorded_time_out(attempt, limit):
    async def send(idempotency_key):
        await asyncio.sleep(1)
        sent.append("mail")
        return "sent"

    async def limited(run):
        await nap(run, "before", 8)
        if run.resumed:
            return await limit(lambda: nap(run, "a", 1), lambda: run.effect("send", send))

    sent = []
    assert [attempt(times_out, limited)[0][1] for _ in range(2)] == [None, ["a", "sent"]]
    assert sent == ["mail"]


def test_so_on_a_loop_whose_call_at_calls_call_later_as_uvloops_does(attempt, monkeypatch):
    def call_later(loop, delay, *args, call_at=SkippingLoop.call_at, **how):
        return call_at(loop, loop.time() + delay, *args, **how)

    def call_at(loop, when, *args, **how):
        return loop.call_later(when - loop.time(), *args, **how)

    async def limited(run):
        await nap(run, "before", 8)
        return await waited_for(lambda: nap(run, "a", 1), lambda: nap(run, "b", 4))

    monkeypatch.setattr(SkippingLoop, "call_later", call_later)
    monkeypatch.setattr(SkippingLoop, "call_at", call_at)
    monkeypatch.delattr(asyncio.TimerHandle, "when")  # It has none for a short delay.
    assert [attempt(times_out, limited)[0][1] for _ in range(2)] == [["a", "b"]] * 2


@pytest.mark.skipif(not hasattr(asyncio, "eager_task_factory"), reason="needs Python 3.12")
@pytest.mark.parametrize("limit", LIMITS)
def test_so_with_eager_tasks(attempt, limit):
    async def limited(run):
        asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
        await nap(run, "before", 8)
        return await limit(lambda: nap(run, "a", 1), lambda: nap(run, "b", 4))

    assert [attempt(times_out, limited)[0][1] for _ in range(2)] == [["a", "b"]] * 2


def test_a_resumed_run_that_polls_keeps_no_old_timers(attempt):
    async def polls(run):
        await nap(run, "before", 0)
        for _ in range(100):
            await asyncio.sleep(1)
        gc.collect()
        return sum(type(it) is Timer for it in gc.get_objects())

    attempt(polls)
    assert attempt(polls)[0][0] < 5


def test_a_crowd_of_calls_under_one_limit_does_not_cost_its_square(attempt, monkeypatch):
    async def crowd(run):
        await nap(run, "before", 0)
        async with asyncio.timeout(999):
            await asyncio.gather(*(nap(run, f"call {n}", 200 - n) for n in range(200)))

    def time(loop, time=SkippingLoop.time):
        looks.append(None)
        return time(loop)

    attempt(crowd)
    looks = []
    monkeypatch.setattr(SkippingLoop, "time", time)
    attempt(crowd)
    assert len(looks) < 200 * 50


def test_a_limit_that_was_held_runs_out_as_soon_after_as_it_first_did(attempt):
    async def limited(run):
        await nap(run, "before", 8)
        got = []
        with suppress(TimeoutError):
            async with asyncio.timeout(6):
                got.append(await nap(run, "in time", 5))
                got.append(await nap(run, "too late", 99))
        return got

    assert attempt(times_out, limited)[0] == [None, ["in time"]]
    assert attempt(times_out, limited) == ([None, ["in time"]], pytest.approx(11, abs=0.2))


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_timer_that_the_replay_waits_for_is_not_held(attempt, is_recorded):
    async def hedged(run):
        seconds = [3 if is_recorded or not run.resumed else 0.1]
        slow = asyncio.create_task(run.step("slow", lambda: asyncio.sleep(seconds[0], "slow")))
        done, _ = await asyncio.wait([slow], timeout=1)
        spare = None if done else await nap(run, "spare", 1)
        if not (is_recorded or run.resumed):
            return spare, run.approval("as if it were killed")
        return spare, await slow

    attempt(hedged)
    assert attempt(hedged) == ([("spare", "slow")], pytest.approx(1, abs=0.2))


def test_a_replay_that_is_interrupted_waits_for_no_turn(attempt, steady_tasks):
    async def interrupts(run):
        if run.resumed:
            await asyncio.sleep(1)
            for task in asyncio.all_tasks():
                task.cancel()

    tasks = times_out, lambda run: nap(run, "other", 11), interrupts
    attempt(*tasks)
    began = steady_tasks.elapsed + 100
    with pytest.raises(asyncio.CancelledError):
        attempt(*tasks)
    assert steady_tasks.elapsed - began < 2


@pytest.mark.parametrize("limit", LIMITS[:-1])
def test_nor_does_a_new_call_lose_its_time_to_a_sleep_elsewhere(attempt, limit):
    async def send(idempotency_key):
        return await asyncio.sleep(1, "sent")

    async def limited(run):
        await nap(run, "before", 8)
        if run.resumed:
            return await limit(lambda: nap(run, "a", 1), lambda: run.effect("send", send))

    assert [attempt(sleeps, limited)[0][1] for _ in range(2)] == [None, ["a", "sent"]]


def test_a_limit_that_cancels_no_call_runs_out_again(attempt):
    async def hedged(run):
        seconds = 0.1 if run.resumed else 3
        slow = asyncio.create_task(run.step("slow", lambda: asyncio.sleep(seconds, "slow")))
        try:
            return await asyncio.wait_for(asyncio.shield(slow), 1)
        except TimeoutError:
            spare = await nap(run, "spare", 1)
        return spare, await slow if run.resumed else run.approval("as if it were killed")

    attempt(hedged)
    assert attempt(hedged)[0] == [("spare", "slow")]


@pytest.mark.parametrize("kind", ["step", "sleep", "value"])
def test_a_finished_run_replays_though_it_left_a_task_behind(state, attempt, kind):
    async def main(waits_for_it):
        async def behind():
            while True:
                if kind == "step":
                    await nap(run, "poll", 4)
                else:
                    await asyncio.sleep(11 - 2 * run.resumed)
                    await (run.sleep(30) if kind == "sleep" else run.wait_for("stop"))

        async with state.run("r") as run:
            task = asyncio.create_task(behind())
            await asyncio.sleep(9.5)
            result = await nap(run, "work", 0.5)
            await asyncio.sleep(0.5)
            return await task if waits_for_it else result

    assert [asyncio.run(main(False)) for _ in range(2)] == ["work"] * 2
    with pytest.raises(stateward.RunPausedError, match="finished"):
        asyncio.run(main(True))


def test_so_it_does_with_the_losers_of_a_race_left_running(state, attempt):
    async def main():
        async with state.run("r") as run:
            for winner in asyncio.as_completed([nap(run, f"{n} s", n) for n in (20, 1, 10)]):
                return await winner

    assert [asyncio.run(main()) for _ in range(2)] == ["1 s"] * 2


def test_a_time_limit_hides_no_new_work_in_a_finished_run(state, attempt):
    async def main(count):
        async def limited(number):
            with suppress(TimeoutError):
                return await asyncio.wait_for(nap(run, f"call {number}", 0), 1)

        async with state.run("r") as run:
            await asyncio.gather(*map(limited, range(count)))

    asyncio.run(main(2))
    with pytest.raises(stateward.RunPausedError, match="'call 2' was not part of it"):
        asyncio.run(main(3))
