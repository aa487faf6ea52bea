"""A run's signal handlers, and the processes that its steps fork."""

import signal
import subprocess
import sys

AT_ONCE = """
import os, signal, time, stateward

def stop_a_child():
    if not (child := os.fork()):
        time.sleep(1)
        os._exit(0)
    os.kill(child, signal.SIGTERM)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

with stateward.open() as state, state.run("r") as run:
    print(*{run.step("fork", stop_a_child) for _ in range(20)})
"""


def test_a_child_that_is_told_to_stop_as_it_is_forked_stops():
    assert int(subprocess.check_output([sys.executable, "-c", AT_ONCE])) == -signal.SIGTERM
