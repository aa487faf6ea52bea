"""The test of `stateward copy` that every store passes: `there_and_back(url)`, on an empty one."""

import random
from contextlib import closing

import stateward
from stateward import stores
from support.cli import cli_json

HOME, BACK = "sqlite:///home.db", "sqlite:///back.db"


def there_and_back(url):
    """Moves in with a snapshot, a tail and a sharded commit, works there, and moves out."""
    with closing(stores.connect(url)) as store:
        large = random.Random(0).randbytes(min(store.guarantees.max_commit_bytes, 1_000_000) + 1)
    with stateward.open(HOME) as state:
        state.memory.put("old", "compacted", source="test")
        with state.run("order") as run:
            run.step("step", str, "recorded")
        state.gc(older_than=0)
        state.memory.put("large", large, source="test")
        head = state.verify().head
    assert cli_json("copy", HOME, url)["heads"] == {"main": head}
    assert cli_json("copy", HOME, url)["commits"] == 0
    with stateward.open(url) as state:
        state.memory.put("new", "written there", source="test")
        head = state.verify().head
    assert cli_json("copy", url, BACK)["heads"] == {"main": head}
    with stateward.open(BACK) as state:
        facts = {fact.key: fact.value for fact in state.memory.list_states("")}
        assert facts == {"old": "compacted", "large": large, "new": "written there"}
        with state.run("order") as run:
            assert run.step("step", int, "recorded") == "recorded"
