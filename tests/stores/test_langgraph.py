import sqlite3
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from support.copying import there_and_back
from support.outages import eventually, settle
from support.proxy import Proxy
from support.resume import kill_and_resume
from support.servers import shared
from support.tools import wait_until

import stateward
from stateward import stores
from stateward.errors import (
    InvalidInputError,
    StateAccessDeniedError,
    StateIntegrityError,
    StateServiceUnavailableError,
)
from stateward.stores.contract import StoreContract

URL = "langgraph+sqlite:///checkpoints.db"


class TestOnSqlite(StoreContract):
    @pytest.fixture
    def connect(self):
        return lambda: stores.connect(URL)


@pytest.fixture
def store():
    with closing(stores.connect(URL)) as store:
        yield store


def test_it_shares_a_database_with_graphs(store):
    with SqliteSaver.from_conn_string("checkpoints.db") as saver:
        builder = StateGraph(int).add_node("double", lambda n: 2 * n).add_edge(START, "double")
        graph, thread = builder.compile(saver), {"configurable": {"thread_id": "main"}}
        graph.invoke(21, thread)
        store.save("main", 0, b"first")
        store.trim("main", 1)
        store.save("main", 1, b"second")
        assert graph.get_state(thread).values == 42
    assert store.list("") == ["main"]
    assert store.load("main", 0, 9).commits == [b"second"]


def test_reading_creates_nothing(store):
    assert store.load("main", 0, 1).head == 0
    assert not Path("checkpoints.db").exists()


def test_a_writer_that_dies_before_its_claim_leaves_the_position_free(store, monkeypatch):
    store.save("main", 0, b"first")
    put_writes = SqliteSaver.put_writes

    def fail_the_claim(self, config, *rest):
        if config["configurable"]["thread_id"] == "stateward:main":
            raise sqlite3.OperationalError("disk I/O error")
        put_writes(self, config, *rest)

    with monkeypatch.context() as patch, pytest.raises(StateServiceUnavailableError):
        patch.setattr(SqliteSaver, "put_writes", fail_the_claim)
        store.save("main", 1, b"lost")
    assert store.load("main", 0, 0).head == 1
    store.save("main", 1, b"second")
    assert store.load("main", 0, 9).commits == [b"first", b"second"]


def test_a_trim_that_was_cut_short_is_finished_by_the_next(store, monkeypatch):
    for expected in range(105):
        store.save("main", expected, b"commit %d" % expected)

    def fail(self, thread):
        raise sqlite3.OperationalError("disk I/O error")

    with monkeypatch.context() as patch, pytest.raises(StateServiceUnavailableError):
        patch.setattr(SqliteSaver, "delete_thread", fail)
        store.trim("main", 103)
    store.trim("main", 104)
    with closing(sqlite3.connect("checkpoints.db")) as db:
        kept = db.execute("SELECT value FROM writes WHERE type = 'bytes'").fetchall()
    assert kept == [(b"commit 104",)]


def test_a_commit_that_was_pruned_from_outside_is_reported(store):
    store.save("main", 0, b"first")
    with closing(sqlite3.connect("checkpoints.db")) as db, db:
        db.execute("DELETE FROM checkpoints WHERE thread_id LIKE 'stateward:main:%'")
    with pytest.raises(StateIntegrityError, match="deleted or pruned"):
        store.load("main", 0, 1)


def test_a_saver_whose_last_write_wins_is_refused(store, monkeypatch):
    put_writes = SqliteSaver.put_writes

    def replace(self, config, *rest):
        thread = config["configurable"]["thread_id"]
        self.conn.execute("DELETE FROM writes WHERE thread_id = ?", (thread,))
        put_writes(self, config, *rest)

    monkeypatch.setattr(SqliteSaver, "put_writes", replace)
    with pytest.raises(StateIntegrityError, match="racing writers would lose"):
        store.save("main", 0, b"first")


@pytest.mark.parametrize(
    "url", ["langgraph:", "langgraph+https://me:hunter2@localhost", "langgraph+sqlite:///:memory:"]
)
def test_a_bad_url_is_explained(url):
    with pytest.raises(InvalidInputError, match=r"langgraph\+postgresql://") as refusal:
        stores.connect(url)
    assert "hunter2" not in str(refusal.value)


@pytest.fixture
def postgres():
    return shared("postgres")


@pytest.fixture
def on_postgres(postgres):
    name = f"t{uuid.uuid4().hex}"
    postgres.sql(f"CREATE SCHEMA {name}")
    return lambda port=None: f"langgraph+{postgres.dsn(port)}?options=-csearch_path%3D{name}"


class TestOnPostgres(StoreContract):
    @pytest.fixture
    def connect(self, on_postgres):
        return lambda: stores.connect(on_postgres())


def test_whichever_reply_is_lost_a_commit_lands_once(postgres, on_postgres):
    with Proxy(postgres.port) as proxy, closing(stores.connect(on_postgres(proxy.port))) as store:
        commits = [b"first"]
        store.save("main", 0, b"first")
        while proxy.dropped == len(commits) - 1:
            proxy.drop_reply(skip=proxy.dropped)
            commits.append(b"%d" % len(commits))
            settle(store, len(commits) - 1, commits[-1])
        proxy.heal()
        assert proxy.dropped > 5
        assert store.load("main", 0, 100).commits == commits


@pytest.mark.parametrize("fault", [Proxy.hang, Proxy.partition])
def test_calls_fail_closed_and_the_client_recovers(postgres, on_postgres, fault):
    with Proxy(postgres.port) as proxy:
        store = stores.connect(f"{on_postgres(proxy.port)}&timeout=1")
        settle(store, 0, b"first")
        fault(proxy)
        with pytest.raises(StateServiceUnavailableError):
            store.save("main", 1, b"second")
        with pytest.raises(StateServiceUnavailableError):
            store.load("main", 0, 1)
        proxy.heal()
        settle(store, 1, b"second")
        assert eventually(lambda: store.load("main", 0, 9)).commits == [b"first", b"second"]
        store.close()


def test_the_server_is_killed_amid_writes(postgres, on_postgres):
    commits, written = [b"%d" % n for n in range(30)], []
    with closing(stores.connect(on_postgres())) as store, ThreadPoolExecutor() as pool:
        writer = pool.submit(
            lambda: [written.append(settle(store, *pair)) for pair in enumerate(commits)]
        )
        wait_until(lambda: len(written) >= 3, "some writes")
        postgres.kill()
        postgres.start()
        writer.result()
        assert eventually(lambda: store.load("main", 0, 100)).commits == commits


def test_a_wrong_password_is_refused_and_not_repeated(on_postgres):
    store = stores.connect(on_postgres().replace("postgres@", "nobody:hunter2@"))
    with pytest.raises(StateAccessDeniedError) as refusal:
        store.load("main", 0, 1)
    assert "hunter2" not in str(refusal.value)


def test_a_killed_run_resumes_on_sqlite():
    kill_and_resume(URL)


def test_a_killed_run_resumes_on_postgres(on_postgres):
    kill_and_resume(on_postgres())


def test_copy_moves_a_store_in_and_out(on_postgres):
    there_and_back(on_postgres())


def test_a_missing_database_is_not_waited_for(postgres):
    with pytest.raises(InvalidInputError, match="the database must exist"):
        stores.connect(f"langgraph+{postgres.dsn(database='absent')}").load("main", 0, 1)


def test_the_documented_config_works(store):
    Path("stateward.yml").write_text(
        "state_persistence:\n  engine: external\n"
        "  external: {type: langgraph, url: 'sqlite:///checkpoints.db'}\n"
    )
    with stateward.open(config="stateward.yml") as state:
        state.memory.put("key", 1, source="test")
    assert "main" in store.list("")
