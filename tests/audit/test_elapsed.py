import threading

from support.audited import attempt, report
from support.clock import FakeClock

from stateward.audit.cost.recorded import measure
from stateward.audit.elapsed import Elapsed
from stateward.engine import Engine


def test_each_second_counts_once():
    elapsed = Elapsed()
    spans = [(10, 2), (20, 2), (11, 2), (0, 1), (20, 2), (5, 20), (1, 4)]
    assert [elapsed.add(*span) for span in spans] == [2, 2, 1, 1, 0, 15, 4]


def test_steps_that_ran_side_by_side_save_and_cost_their_time_once():
    clock = FakeClock()
    together = threading.Barrier(4, lambda: clock.sleep(60))
    for is_last in (False, True):
        with attempt(clock=clock) as run:
            run.map("review", lambda item: together.wait(), range(4), limit=4)
            run.step("issue #7", lambda: clock.sleep(10))
            if not is_last:
                raise ValueError

    assert report()["saved"]["seconds"] == 70
    with Engine(clock=clock) as engine:
        workload = measure(engine).workload
    assert workload["steps"] * workload["step_time"] == 70
