"""Each server store under a dropped reply, a hang, a partition and SIGKILL of its server."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from support.proxy import Proxy
from support.servers import KINDS, use
from support.tools import wait_until

from stateward import stores
from stateward.errors import StateConflictError, StateServiceUnavailableError


@pytest.fixture(params=KINDS)
def server(request, monkeypatch):
    return use(request.param, monkeypatch)


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as proxy:
        yield proxy


def commits(store, stream="main"):
    found = []
    while page := store.load(stream, len(found), 1000).commits:
        found += page
    return found


def patiently(call):
    """Repeats a call until the store answers; a loaded machine can outlast a short time-out."""

    def attempt():
        try:
            return [call()]
        except StateServiceUnavailableError:
            return None

    return wait_until(attempt, "the store to answer")[0]


class TestClient:
    def test_a_dropped_reply_is_neither_a_conflict_nor_sent_twice(self, server, proxy):
        with closing(stores.connect(server.url(proxy.port))) as store:
            store.save("main", 0, b"first")
            proxy.drop_reply()
            with pytest.raises(StateServiceUnavailableError):
                store.save("main", 1, b"second")
            assert commits(store) == [b"first", b"second"]

    def test_a_partition_fails_every_call_until_it_heals(self, server, proxy):
        with closing(stores.connect(server.url(proxy.port))) as store:
            store.save("main", 0, b"first")
            proxy.partition()
            for call in (
                lambda: store.load("main", 0, 1),
                lambda: store.save("main", 1, b"lost"),
                lambda: store.list(""),
                lambda: store.trim("main", 1),
            ):
                with pytest.raises(StateServiceUnavailableError):
                    call()
            proxy.heal()
            assert commits(store) == [b"first"]

    def test_a_write_that_arrives_late_cannot_overwrite(self, server, proxy):
        url = server.url(proxy.port)
        direct = url.replace(f":{proxy.port}", f":{server.port}")
        with (
            closing(stores.connect(f"{url}&timeout=0.5")) as store,
            closing(stores.connect(direct)) as other,
        ):
            other.save("main", 0, b"first")
            patiently(lambda: store.trim("warm-up", 1))
            patiently(lambda: commits(store))
            proxy.hang()
            with pytest.raises(StateServiceUnavailableError):
                store.save("main", 1, b"late")
            other.save("main", 1, b"second")
            proxy.heal()
            assert patiently(lambda: commits(store)) == [b"first", b"second"]

    @pytest.mark.parametrize("server", ["postgres", "redis", "etcd"], indirect=True)
    def test_a_killed_server_keeps_all_that_it_acknowledged(self, server):
        acknowledged, done = [0] * 3, threading.Event()

        def write(store, number):
            stream, head = f"s{number}", 0
            while not done.is_set():
                try:
                    store.save(stream, head, b"%d" % head * 500)
                    head = acknowledged[number] = head + 1
                except (StateServiceUnavailableError, StateConflictError):
                    head = patiently(lambda: store.load(stream, 0, 0).head)
                    assert acknowledged[number] <= head

        with closing(stores.connect(server.url())) as store, ThreadPoolExecutor(3) as pool:
            writers = [pool.submit(write, store, number) for number in range(3)]
            try:
                wait_until(lambda: min(acknowledged) > 20, "writes")
                server.kill()
                before = max(acknowledged)
                server.start()
                wait_until(lambda: min(acknowledged) > before + 5, "writes after the restart")
            finally:
                done.set()
            for number, writer in enumerate(writers):
                writer.result()
                stored = commits(store, f"s{number}")
                assert stored == [b"%d" % head * 500 for head in range(acknowledged[number])]
