import pytest
from support.faulty import Faulty

import stateward
from stateward import StateRefusedError

URL = "sqlite:///faulty.db"


def test_the_slower_of_two_collectors_does_not_let_a_thinned_run_start_again():
    with stateward.open(URL) as state, state.run("r") as run:
        for _ in range(6):
            run.step("step", int)
    store = Faulty(local=True)

    def overtake(method, stream, landed):
        if method == "save":
            store.heal()
            with stateward.open(URL) as other:
                other.gc(older_than=0)

    store.fault = overtake
    with stateward.open(store) as state:
        state.gc(older_than=0)
        with pytest.raises(StateRefusedError, match="thinned"), state.run("r"):
            pass
