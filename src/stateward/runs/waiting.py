"""A call that is ahead of the record waits here for the run's other branches.

Nothing says whether another branch will ever come to a recorded call. So the wait ends when the
run has been still for as long as it first took to get there. With no other branch, there is none.
"""

from collections.abc import Callable, Hashable
from contextlib import ExitStack
from functools import partial
from math import inf
from time import monotonic
from typing import Any

from stateward.log.records import Failure, Record
from stateward.runs.branches import current_branch, other_tasks, other_threads, running_loop
from stateward.runs.calls import Call
from stateward.runs.claims import Branch
from stateward.runs.fold import RunFold
from stateward.runs.rules import RETURNED, Level, Replay
from stateward.runs.timers import Timer, covering, follow_timers

LEAST_PATIENCE = 3.0
_MOST_PATIENCE = 60.0
# For each call that waits. Otherwise a large crowd would spend all its time looking at the clock.
_PATIENCE_EACH = 0.001
_THREAD_LEAD = 0.01
_TASK_LEAD = 6
_STILL_ROUNDS = 30
_END = "\0end"


def time_to(fold: RunFold, record: Record[Any] | None) -> float:
    """How far into its attempt the record's call had ended."""
    if not record:
        return 0
    payload = record.payload
    time = payload.started + payload.seconds if hasattr(payload, "seconds") else record.header.time
    return float(time - (_beginning(fold, time) or time))


def _beginning(fold: RunFold, time: float) -> float:
    """Of the attempt that was running at that time."""
    return max((t for t in fold.beginnings if t <= time), default=0)


async def _let_tasks_run(rounds: int) -> None:
    import asyncio

    for _ in range(rounds):
        await asyncio.sleep(0)


class Waiting:
    def __init__(self, replay: Replay, updated: float) -> None:
        self._replay, self._fold = replay, replay.recorded.fold
        self._tail = max(updated - self._fold.active, 0)
        """How long a finished run went on after its last call."""
        self.opener: Branch | None = None
        """The thread or task that has opened the run."""
        self._cancels, self._sat_out = 0, -inf
        """How many calls wait to be cancelled again, and when one last did."""
        self._blocked: dict[Call, None] = {}
        self._reaching: dict[Call, bool] = {}
        """The calls that wait for other branches, and whether each goes on if they do not come."""
        self._still: dict[Call, tuple[list[tuple[int, int]], float]] = {}
        """For each long wait, how far the run had come when it last moved, and when that was."""

    def note(self, call: Call) -> None:
        """A recorded call has begun. Its time limits keep what they first had left at its end."""
        if loop := running_loop():
            follow_timers(loop)
        for timer in covering():
            if (left := self._first_left(call, timer)) is not None and left > 0:
                timer.leave(left)

    def _first_left(self, call: Call, timer: Timer) -> float | None:
        """None if the record has no times. Negative if the timer went off, or may have."""
        record = self._fold.failures.get(call.step) or self._fold.results.get(call.step)
        if not record or call.started is not None:
            return None
        outcome = record.payload
        ended = outcome.started + outcome.seconds
        attempt = _beginning(self._fold, ended)
        due = timer.recorded.setdefault(attempt, outcome.started + timer.left())
        return -1 if isinstance(outcome, Failure) and outcome.cancelled else due - ended

    def _hold_timers(self, call: Call, holds: ExitStack) -> list[Timer]:
        """Some timers are what the replay waits for, as in `asyncio.wait(tasks, timeout=1)`.

        So one is held for a call that first ended before it went off. For a new call, a limit
        is held, and any other timer only while a time-out elsewhere is sat out. Returns those that
        are held on a guess.
        """
        guessed = []
        for timer in covering():
            if (left := self._first_left(call, timer)) is None:
                holds.enter_context(timer.held(timer.left(), partial(self._since_held, timer)))
                guessed.append(timer)
            elif left >= 0:
                holds.enter_context(timer.held(left, lambda: 0))
        return guessed

    def _since_held(self, timer: Timer) -> float:
        if timer.cancels:
            return inf
        return 0 if timer.is_limit or self._cancels else monotonic() - self._sat_out

    async def for_cancellation(self, call: Call, record: Record[Any]) -> None:
        """What brought it about may be the error of a call that is itself still waiting."""
        import asyncio

        self._blocked[call], timers = None, covering()
        self._count_cancels(timers, 1)
        try:
            await asyncio.sleep(2 * time_to(self._fold, record) + 2 * LEAST_PATIENCE)
            while self._reaching:
                await asyncio.sleep(LEAST_PATIENCE)
        finally:
            del self._blocked[call]
            self._count_cancels(timers, -1)

    def _count_cancels(self, timers: list[Timer], more: int) -> None:
        self._cancels, self._sat_out = self._cancels + more, monotonic()
        for timer in timers:
            timer.cancels += more

    async def before_beginning(self, call: Call) -> None:
        await _let_tasks_run(1)
        if call.new:
            await self._for_earlier_effects(call, inf)

    async def before_ending(self, call: Call) -> None:
        if call.step in call.level.queue:
            await self._for_turn(call)
        if call.awaited and call.level.has_effect_before(inf):
            await self._for_earlier_effects(call, self._replay.recorded.place(call.step))

    async def _for_earlier_effects(self, call: Call, place: float) -> None:
        """A plain call that follows in this task cannot wait for others to reach their effects."""
        still = 0
        while still < _STILL_ROUNDS and call.level.has_effect_before(place):
            before = self._replay.claims
            await _let_tasks_run(1)
            still = still + 1 if self._replay.claims == before else 0

    async def _for_turn(self, call: Call) -> None:
        level = call.level
        if not call.ordered or (running_loop() and not call.awaited):
            return  # A plain function on an event loop would hold up the very tasks it waits for.

        def first_is_at_work() -> bool:
            first = level.by_id.get(level.ahead_of(call))
            # A thread may itself be what keeps that call's event loop from running.
            return isinstance(first, Call) and call.awaited >= first.awaited

        ahead = partial(level.ahead_of, call)
        while not await self._until(call, level, ("turn", call.step), ahead, first_is_at_work):
            if not self._has_company(call):
                return
            level.give_up_order(ahead())
        # The code that was given the last outcome gets to act on it first.
        if call.awaited and level.last_out:
            await _let_tasks_run(_TASK_LEAD)
        elif call.started is None and level.last_out not in (None, call.branch):
            returned = partial(level.notify, RETURNED, ready=lambda: not level.last_out)
            await call.wait(returned, _THREAD_LEAD)

    async def to_reach(self, call: Call, level: Level, slot: str, goes_on: bool = False) -> bool:
        """Whether other branches came to all that `level.missing(slot)` would name."""

        def another_is_at_work() -> bool:
            held = {outer for blocked in list(self._blocked) for outer in blocked.and_outer()}
            return any(other not in held for other in list(level.running))

        self._reaching[call] = goes_on
        try:
            missing = partial(level.missing, slot)
            reached = await self._until(call, level, slot, missing, another_is_at_work)
            # A branch that waits for its turn gives up at about this time, and may then get there.
            if not reached and self._blocked.keys() - self._reaching.keys():
                reached = await self._until(call, level, slot, missing, another_is_at_work)
            # So may one that is about to get its recorded error again.
            while not (reached or goes_on) and any(self._reaching.values()):
                reached = await self._until(call, level, slot, missing, another_is_at_work)
            return reached
        finally:
            del self._reaching[call]

    async def for_end(self, call: Call) -> None:
        """A finished run may have left this call's thread or task behind, and may do so again."""
        body = self._replay.body

        def ahead() -> str:
            with self._replay.lock:
                return body.missing(next(iter(body.unreached), "")) or _END

        if current_branch() is not self.opener:
            await self._until(call, body, None, ahead, lambda: False)

    async def for_others_to_stop(self, call: Call, seconds: float) -> bool:
        """Waits that long, or not at all if the run can now pause without cutting other work off.

        That is so when every other call waits too, and the run has been still for a while.
        """
        body = list(call.and_outer())[-1].level
        if not (self._has_company(call) or len(body.running) > 1):
            return True
        since = self._still.setdefault(call, ([], 0))
        held = {outer for idle in (*self._still, *self._blocked) for outer in idle.and_outer()}
        is_busy = any(other not in held for c in held for other in list(c.level.running))
        progress = [outer.level.progress() for outer in call.and_outer()]
        if is_busy or since[0] != progress:
            self._still[call] = progress, monotonic()
        elif monotonic() - since[1] >= LEAST_PATIENCE:
            return True
        await call.wait(lambda wake: False, seconds)
        return False

    async def for_lead(self, call: Call, leads: Callable[[], bool]) -> None:
        """Lets other branches go first while `leads()`, and then act on what they were given."""
        until = monotonic() + LEAST_PATIENCE
        while self._has_company(call) and monotonic() < until:
            was_leading = leads()
            await call.wait(lambda wake: False, _THREAD_LEAD)
            if not (was_leading or leads()):
                return

    async def _until(
        self,
        call: Call,
        level: Level,
        slot: Hashable,
        missing: Callable[[], str],
        busy: Callable[[], bool],
    ) -> bool:
        if not missing() or not self._has_company(call):
            return not missing()
        watch = partial(level.notify, slot, ready=lambda: not missing())
        blocks_loop = running_loop() and not call.awaited
        self._blocked[call] = None
        with ExitStack() as holds:
            holds.callback(self._blocked.pop, call)
            if call.awaited and (loop := running_loop()) and loop.get_task_factory():
                await _let_tasks_run(1)  # An eager task gets here before its maker sets a limit.
            guessed = self._hold_timers(call, holds)
            while step := missing():
                record = self._replay.recorded.record(step)
                took = self._tail if step == _END else time_to(self._fold, record)
                before = level.progress()
                crowd = len(self._blocked) * _PATIENCE_EACH
                woken = await call.wait(watch, LEAST_PATIENCE + min(took, _MOST_PATIENCE) + crowd)
                is_still = not woken and level.progress() == before
                gives_up = is_still and (blocks_loop or level.stopped or not busy())
                # The code may go on only once a limit has run out, as round a `shield`.
                if gives_up and not any(timer.let_go() for timer in reversed(guessed)):
                    return not missing()
            return True

    def _has_company(self, call: Call) -> bool:
        if call.awaited and (len(call.level.running) > 1 or other_tasks()):
            return True
        return other_threads()
