import random
import signal
import struct
import subprocess
import tracemalloc
import zlib
from contextlib import closing
from itertools import count, pairwise
from pathlib import Path

import pytest
from support.cli import STATEWARD, cli, cli_json
from support.proxy import Proxy
from support.servers import KINDS, use
from support.tools import wait_until

import stateward
from stateward import stores
from stateward.errors import StateUnavailableError
from stateward.log import archive_file
from stateward.log.copy import copy
from stateward.stores.sqlite import SqliteStore

A, B, FILE = "sqlite:///a.db", "sqlite:///b.db", "backup.stateward"
KEY = "dGhpcyBpcyBub3QgYSByZWFsIGtleSwgb25seSBhIHRlc3Q="


def put(url, key, value=1, **options):
    with stateward.open(url, **options) as state:
        state.memory.put(key, value, source="test")


def get(url, key, **options):
    with stateward.open(url, **options) as state:
        return state.memory.release_state_for_use(key).value


def verified(url, **options):
    with stateward.open(url, **options) as state:
        return state.verify()


def gc(url):
    with stateward.open(url) as state:
        state.gc(older_than=0)


def fill(url=A):
    """Snapshots, blobs, a tail after them, a run and a second namespace."""
    with stateward.open(url) as state:
        state.memory.put("old", "compacted", source="test")
        with state.run("订单/1") as run:
            run.step("step", str, "recorded")
        state.gc(older_than=0)
        state.memory.put("new", "in the tail", source="test")
    put(url, "old", "another namespace", namespace="team")


def assert_same(one, other):
    for namespace in ("", "team"):
        assert verified(one, namespace=namespace) == verified(other, namespace=namespace)


def test_a_store_travels_through_every_kind_and_keeps_its_heads(monkeypatch):
    large = random.Random(0).randbytes(2_500_000)  # Over etcd's limit, so it is sharded there.
    fill()
    put(A, "large", large)
    subprocess.run(["git", "init", "--quiet", "--bare", "state.git"], check=True)
    servers = [use(kind, monkeypatch).url() for kind in KINDS]
    route = [A, *servers, FILE, f"git+file://{Path('state.git').absolute()}", B]
    heads = [cli_json("copy", source, target)["heads"] for source, target in pairwise(route)]
    assert all(each == heads[0] for each in heads)
    assert heads[0]["main"] == verified(A).head
    assert_same(A, B)
    assert (get(B, "large"), get(B, "old", namespace="team")) == (large, "another namespace")
    with stateward.open(B) as state, state.run("订单/1") as run:
        assert run.step("step", pytest.fail, "recorded") == "recorded"


@pytest.mark.parametrize("target", [B, FILE])
def test_a_second_copy_sends_only_what_is_new(target):
    fill()
    assert cli_json("copy", A, target)["commits"] > 5
    assert cli_json("copy", A, target)["commits"] == 0
    put(A, "later")
    assert cli_json("copy", A, target)["commits"] == 1


def test_a_sealed_store_needs_its_key_only_to_follow_a_compaction(monkeypatch):
    monkeypatch.setenv("STATE_ENCRYPTION_KEY", KEY)
    put(A, "first", "plain words")
    with monkeypatch.context() as keyless:
        keyless.delenv("STATE_ENCRYPTION_KEY")
        cli("copy", A, FILE)
        cli("copy", FILE, B)
    assert b"plain words" not in Path(FILE).read_bytes()
    put(A, "second")
    gc(A)
    with monkeypatch.context() as keyless:
        keyless.delenv("STATE_ENCRYPTION_KEY")
        assert "STATE_ENCRYPTION_KEY" in cli("copy", A, B, status=5).stderr
    cli("copy", A, B)
    assert (verified(B), get(B, "first")) == (verified(A), "plain words")


def test_an_erased_value_leaves_the_copies_too():
    Path("stateward.yml").write_text("state: {compression: none}")
    put(A, "secret", "hunter2", config="stateward.yml")
    for target in (FILE, B):
        cli("copy", A, target)
    assert b"hunter2" in Path(FILE).read_bytes()
    with stateward.open(A, config="stateward.yml") as state:
        state.erase("secret")
    cli("copy", A, FILE)
    cli("copy", FILE, B)
    assert verified(A) == verified(B)
    assert b"hunter2" not in Path(FILE).read_bytes() + Path("b.db").read_bytes()
    assert [path.name for path in Path().glob("backup*")] == [FILE]


@pytest.mark.parametrize("target", [B, FILE])
def test_a_target_with_another_store_is_left_alone(target):
    fill()
    put("sqlite:///c.db", "theirs")
    before = cli_json("copy", "sqlite:///c.db", target)["heads"]
    assert "another store" in cli("copy", A, target, status=4).stderr
    assert cli_json("copy", target, "sqlite:///d.db")["heads"] == before
    assert not list(Path().glob("*.partial"))


@pytest.mark.parametrize("writes", [0, 1, 3])
@pytest.mark.parametrize("compacted", [False, True])
def test_a_target_with_commits_of_its_own_keeps_them(writes, compacted):
    put(A, "shared")
    cli("copy", A, B)
    put(B, "only in the target")
    for number in range(writes):
        put(A, f"key {number}")
    if compacted:
        gc(A)
    before = verified(B)
    assert "would lose them" in cli("copy", A, B, status=4).stderr
    assert verified(B) == before


class Dies(SqliteStore):
    """Fails for good at its nth write."""

    def __init__(self, path, writes):
        super().__init__(path)
        self.writes = iter(range(writes))

    def save(self, *arguments):
        self.survive()
        super().save(*arguments)

    def trim(self, *arguments):
        self.survive()
        super().trim(*arguments)

    def survive(self):
        if next(self.writes, None) is None:
            raise KeyboardInterrupt


def test_it_resumes_from_every_write():
    fill()
    for writes in count():
        with closing(stores.connect(A)) as source, closing(Dies(f"{writes}.db", writes)) as target:
            try:
                copy(source, target)
                break
            except KeyboardInterrupt:
                cli("copy", A, f"sqlite:///{writes}.db")
        assert_same(A, f"sqlite:///{writes}.db")
    assert writes > 10


def test_it_resumes_after_sigkill(monkeypatch):
    server = use("redis", monkeypatch)
    with stateward.open(A) as state:
        for number in range(90):
            state.memory.put(f"key {number}", number, source="test")
    with Proxy(server.port) as proxy:
        proxy.hang_after(45)
        process = subprocess.Popen([*STATEWARD, "copy", A, server.url(proxy.port, "killed")])
        wait_until(lambda: proxy.round_trips >= 45, "a third of the commits")
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert 0 < cli_json("copy", A, server.url(name="killed"))["commits"] < 75
    assert verified(A) == verified(server.url(name="killed"))


def test_an_archive_resumes_from_wherever_it_was_cut():
    fill()
    total = cli_json("copy", A, FILE)["commits"]
    whole = Path(FILE).read_bytes()
    for cut in (0, *range(20, len(whole), len(whole) // 12), len(whole)):
        Path(FILE).unlink()
        Path(f"{FILE}.partial").write_bytes(whole[:cut])
        copied = cli_json("copy", A, FILE)["commits"]
        assert Path(FILE).read_bytes() == whole
        assert copied < total or cut < len(whole) / 2


def test_writes_and_compaction_during_a_copy_are_caught_up():
    fill()
    events = [lambda: gc(A), lambda: put(A, "meanwhile")]
    with closing(stores.connect(A)) as source, closing(stores.connect(B)) as target:
        copy(source, target, progress=lambda report: events and events.pop()())
        assert_same(A, B)
        put(A, "restless")
        with pytest.raises(StateUnavailableError, match="Stop its writers"):
            copy(source, target, progress=lambda report: put(A, "restless"))


def test_memory_does_not_grow_with_the_store(monkeypatch):
    monkeypatch.setattr("stateward.stores.sqlite.PAGE_BYTES", 200_000)
    with stateward.open(A) as state, state.run("large") as run:
        for number in range(80):
            run.step("step", lambda seed: random.Random(seed).randbytes(100_000), number)
    tracemalloc.start()
    with closing(stores.connect(A)) as source, archive_file.writing(FILE) as target:
        copied = copy(source, target).bytes
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < copied / 3


def test_any_damage_to_an_archive_is_refused_before_a_write():
    fill()
    cli("copy", A, FILE)
    whole, chance = Path(FILE).read_bytes(), random.Random(0)
    damaged = [whole + b"\n", whole[:-1], whole[:-21]]
    for at in chance.sample(range(20, len(whole)), 40):
        damaged += [whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]]
    for content in damaged:
        Path(FILE).write_bytes(content)
        assert "is damaged at byte" in cli("copy", FILE, B, status=5).stderr
    assert not Path("b.db").exists()


def frame(kind, name, position, data=b"", size=None):
    body = struct.pack(">cBQI", kind, len(name), position, size or len(data)) + name + data
    return body + zlib.crc32(body).to_bytes(4)


@pytest.mark.parametrize(
    "extra",
    [
        frame(b"S", b"../../outside", 1, b"x"),
        frame(b"S", b"runs/x", 1, size=2**32 - 1),
        frame(b"S", b"runs/x", 5, b"x"),
        frame(b"S", b"runs/x", 1, b"not a commit"),
        frame(b"S", b"runs/x", 1, b"shards 0123456789abcdef 99999\n"),
        frame(b"T", b"main", 2**63),
        frame(b"T", b"main", 1),
        frame(b"?", b"main", 2),
    ],
    ids=range(8),
)
def test_a_crafted_archive_is_refused_before_a_write(extra):
    put(A, "key")
    cli("copy", A, FILE)
    body = Path(FILE).read_bytes()[: -len(frame(b"E", b"end", 0))] + extra
    Path(FILE).write_bytes(body + frame(b"E", b"end", len(body)))
    assert "damaged" in cli("copy", FILE, B, status=5).stderr
    assert not Path("b.db").exists()


@pytest.mark.parametrize(
    ("source", "target", "status", "cause"),
    [
        (B, FILE, 3, "nothing to copy"),
        ("absent", B, 3, "neither a store URL"),
        ("a.db", B, 2, "sqlite:///a.db"),
        (A, "b.db", 2, "sqlite:///b.db"),
        ("notes.txt", B, 2, "not a Stateward archive"),
        (A, "notes.txt", 2, "not a Stateward archive"),
        (".", B, 2, "not a regular file"),
        (A, "absent/backup", 2, "No such file"),
        (A, "", 2, "names no file"),
        (A, "postgress://u:hunter2@localhost/x", 2, "not a store URL"),
    ],
)
def test_a_wrong_argument_is_explained_and_changes_nothing(source, target, status, cause):
    put(A, "key")
    Path("notes.txt").write_text("mine")
    message = cli("copy", source, target, status=status).stderr
    assert cause in message
    assert "hunter2" not in message
    assert {path.name for path in Path().iterdir() if "a.db" not in path.name} == {"notes.txt"}
    assert Path("notes.txt").read_text() == "mine"


def test_a_read_only_job_may_export_but_not_write_to_a_store(monkeypatch):
    put(A, "key")
    monkeypatch.setenv("STATEWARD_PROPOSALS", "proposals.jsonl")
    cli("copy", A, FILE)
    assert "read-only" in cli("copy", A, B, status=5).stderr
