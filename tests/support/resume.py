"""The kill-and-resume test that every store passes: `kill_and_resume(url)`, on an empty store.

Each attempt is a new process with an empty cache, as on a new runner. It inherits the test's
environment, with `environment(attempt)` on top for a store that needs a new job each time.
This file is also that process: `resume.py URL WHERE_TO_DIE`.
"""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

RUN_IDS = ["../夜间 run/1", "../夜间 RUN/1"]
KEYS = ["a/b", "A/B", "a", "../..", " two  words ", "状态:1"]
VALUE = {
    "nul": "a\x00b",
    "surrogate": "a\ud800b",
    "numbers": [2**64, -(10**40), 1e22, 1.0, -0.0, True],
    "bytes": bytes(range(256)),
    "order": {"z": None, "a": [], "": {}},
}


def kill_and_resume(url, environment=lambda attempt: {}):
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace")

        def attempt(number, dies_in):
            trace.write_text("")
            own = {"XDG_CACHE_HOME": f"{folder}/cache-{number}", "TRACE": str(trace)}
            process = subprocess.run(
                [sys.executable, "-P", __file__, url, dies_in],
                env=os.environ | own | environment(number),
                capture_output=True,
                text=True,
            )
            assert process.returncode == (-signal.SIGKILL if dies_in else 0), process.stderr
            return trace.read_text().splitlines()

        assert attempt(1, "think") == ["gather", "think"]
        # The step that was cut short runs again; the effect is then killed after it has acted.
        assert attempt(2, "charge") == ["think", "charge"]
        assert attempt(3, "") == ["probe", "report", "twin", "checked"]


def _work(url, dies_in):
    import stateward

    trace = Path(os.environ["TRACE"])
    receipt = trace.with_name("receipt")

    def did(name, result=None):
        with trace.open("a") as file:
            print(name, file=file)
        if name == dies_in:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    def gather():
        for key in KEYS:
            state.memory.put(key, [key, VALUE], source="来源/../1", if_generation=0)
        return did("gather", VALUE)

    def charge(idempotency_key):
        receipt.write_text(idempotency_key)
        return did("charge", "charged")

    def probe(idempotency_key):
        if not receipt.exists():  # A store that cannot arbitrate asks before the first try too.
            return None
        assert receipt.read_text() == idempotency_key
        return did("probe", "charged")

    with stateward.open(url) as state:
        with state.run(RUN_IDS[0]) as run:
            # repr tells 1.0 from 1, and one order of keys from another.
            assert repr(run.step("收集/..", gather)) == repr(VALUE)
            run.checkpoint([VALUE])
            assert run.step("think", did, "think", 2**70) == 2**70
            assert run.effect("charge", charge, probe=probe) == "charged"
            run.step("report", did, "report")
        with state.run(RUN_IDS[1]) as run:
            assert run.restore() is None
            assert run.step("收集/..", did, "twin", "its own") == "its own"
        for key in KEYS:
            assert repr(state.memory.release_state_for_use(key).value) == repr([key, VALUE])
    did("checked")


if __name__ == "__main__":
    _work(*sys.argv[1:])
