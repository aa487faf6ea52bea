import json
import os
import random
import shutil
import sqlite3
import zlib
from contextlib import closing

import jsonschema
import pytest
from support.cli import cli, cli_json
from support.faulty import Faulty
from support.inside import engine_of
from support.schemas import envelope_schema
from support.settings import KEY, configure
from support.tools import ROOT

import stateward
from stateward import StateIntegrityError
from stateward.log import commit
from stateward.memory.policy import json_schema

DB = ".stateward/state.db"


def sql(query, *arguments):
    with closing(sqlite3.connect(DB)) as db, db:
        return db.execute(query, arguments).fetchall()


def stored(position, stream="main"):
    return sql("SELECT data FROM commits WHERE (stream, position) = (?, ?)", stream, position)[0][0]


def overwrite(position, data, stream="main"):
    sql("UPDATE commits SET data = ? WHERE (stream, position) = (?, ?)", data, stream, position)


def drop(position, stream="main"):
    sql("DELETE FROM commits WHERE (stream, position) = (?, ?)", stream, position)


def forget_cache():
    shutil.rmtree(os.environ["XDG_CACHE_HOME"])


def fill():
    with stateward.open() as state:
        for number in range(5):
            state.memory.put(f"k{number}", "value " * 400, source="s")


@pytest.mark.parametrize("key", ["", KEY])
@pytest.mark.parametrize("position", [3, 5])
def test_any_flipped_byte_is_refused_with_its_position(key, position, monkeypatch):
    monkeypatch.setenv("STATE_ENCRYPTION_KEY", key)
    fill()
    whole = stored(position)
    for at in [*range(0, len(whole), 17), len(whole) - 1]:
        overwrite(position, whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        assert f"main is damaged at position {position}" in cli("verify", status=5).stderr
    forget_cache()
    assert f"position {position}" in cli("state", "load", "k0", status=5).stderr


def test_a_dropped_commit_is_refused_with_its_position():
    fill()
    drop(3)
    assert "position 3" in cli("verify", status=5).stderr


def test_swapped_commits_are_refused_with_their_position():
    fill()
    second, third = stored(2), stored(3)
    overwrite(2, third)
    overwrite(3, second)
    assert "position 2" in cli("verify", status=5).stderr


def test_a_missing_tail_shows_against_a_remembered_head():
    fill()
    head = cli_json("verify")["head"]
    cli("verify", "--head", head.upper()[:20])
    drop(5)
    assert "position 5" in cli("verify", "--head", head, status=5).stderr
    assert "accept-loss" in cli("state", "load", "k0", status=5).stderr
    forget_cache()
    cli("state", "save", "other", "--source", "s", input="1")
    assert "position 5" in cli("verify", "--head", head, status=5).stderr


def test_main_remembers_the_head_of_each_run():
    with stateward.open() as state, state.run("r") as run:
        run.effect("charge", lambda idempotency_key: 1)
    [(stream,)] = sql("SELECT DISTINCT stream FROM commits WHERE stream LIKE 'runs/%'")
    drop(3, stream)
    drop(2, stream)
    cli("verify", status=5)
    with stateward.open() as state, pytest.raises(StateIntegrityError, match="position 2"):
        state.run("r").__enter__()


def test_after_damage_the_handle_refuses_further_work():
    fill()
    forget_cache()
    with stateward.open() as reader:
        whole = stored(2)
        overwrite(2, b"damaged")
        with pytest.raises(StateIntegrityError):
            reader.memory.get_state("k0")
        overwrite(2, whole)
        with pytest.raises(StateIntegrityError):
            reader.memory.put("k", 1, source="s")


def test_a_damaged_index_costs_only_time():
    fill()
    with stateward.open() as state:
        path = engine_of(state).index_path()
    assert os.stat(path).st_mode & 0o077 == 0
    with open(path, "r+b") as file:
        file.write(b"rubbish" * 100)
    assert cli_json("state", "load", "k4")["generation"] == 1


def reframed(position, change_header=lambda header: header, body=None):
    _, line, original = commit.unframe(stored(position), lambda header: None)
    changed = change_header(json.loads(line))
    if body:
        changed["digests"] = [commit.digest(body)]
    return commit.frame(
        json.dumps(changed).encode(), body + b"\n" if body else original, "none", None
    )


def test_a_newer_format_and_an_unknown_kind_say_to_upgrade():
    fill()
    whole = stored(5)
    overwrite(5, reframed(5, lambda header: {"format": 99}))
    assert "format 99" in cli("verify", status=5).stderr
    overwrite(5, whole)
    record = {"state_type": "new", "workflow_run_id": "", "step_id": "", "payload": {}, "salt": ""}
    overwrite(5, reframed(5, body=json.dumps(record).encode()))
    assert "'new' is unknown; upgrade" in cli("verify", status=5).stderr


@pytest.mark.parametrize("codec", ["gzip", "zstd"])
def test_a_compression_bomb_is_refused(codec):
    bomb = commit.compress(bytes(2_000_000), codec)
    assert len(commit.decompress(bomb, codec)) == 2_000_000
    with pytest.raises(ValueError, match="expands past"):
        commit.decompress(bomb, codec, 1_000_000)


def test_a_bomb_that_lies_about_its_size_is_refused():
    bomb = zlib.compress(bytes(2_000_000), wbits=31)[:-4] + (10).to_bytes(4, "little")
    with pytest.raises(ValueError, match="size"):
        commit.decompress(bomb, "gzip")


@pytest.mark.parametrize(
    ("setting", "codec"), [("gzip", b"gzip"), ("ZSTD", b"zstd"), ("false", b"none")]
)
def test_compression_is_a_setting_and_any_store_reads_all(setting, codec):
    configure(f"state: {{compression: {setting}}}")
    fill()
    assert stored(1).split(b"\n")[1].endswith(codec)
    configure("")
    assert cli_json("verify")["commits"] == 6


@pytest.mark.parametrize(("limit", "size"), [(10**9, 11_000_000), (1000, 5000)])
def test_a_large_commit_is_sharded_and_its_shards_are_freed(limit, size):
    store, value = Faulty(DB, max_commit_bytes=limit), random.Random(1).randbytes(size)
    with stateward.open(store) as state:
        state.memory.put("big", value, source="s")
    assert max(size for (size,) in sql("SELECT length(data) FROM commits")) <= min(limit, 10**7)
    with stateward.open(store) as state:
        assert state.memory.get_state("big").value == value
        state.erase("big")
        assert state.verify().commits
    assert sql("SELECT sum(length(data)) FROM commits")[0][0] < 5000


def test_a_missing_shard_is_damage():
    with stateward.open(Faulty(DB, max_commit_bytes=1000)) as state:
        state.memory.put("big", random.Random(1).randbytes(5000), source="s")
    sql("DELETE FROM commits WHERE stream LIKE 'shards/%-2'")
    assert "shards is missing" in cli("verify", status=5).stderr


def test_namespaces_are_apart():
    cli("state", "save", "k", "--source", "s", "--namespace", "Team", input="1")
    for other in ((), ("--namespace", "team")):
        cli("state", "load", "k", *other, status=3)
    assert cli("state", "load", "k", "--namespace", "Team").stdout == "1\n"


def test_stored_records_fit_the_published_schema():
    schema = json.loads((ROOT / "docs/schemas/record.json").read_text())
    assert schema == json.loads(json.dumps(envelope_schema()))
    with stateward.open() as state:
        with state.run("r") as run:
            run.step("s", lambda: state.memory.put("k", b"v", source="s", ttl=9).key)
            run.effect("e", lambda idempotency_key: [1])
            run.checkpoint({"a": 1})
        log = engine_of(state).log
        streams = [log.stream(name, stateward.log.fold.Fold()) for name in log.streams()]
        records = [json.loads(line) for s in streams for c in s.history() for line in c.lines]
    assert {"agent_context", "partial_result", "tool_output"} <= {r["state_type"] for r in records}
    validator = jsonschema.Draft202012Validator(schema)
    assert all(map(validator.is_valid, records))
    assert not validator.is_valid({**records[0], "payload": {}})


def test_the_published_policy_schema_is_current():
    assert json.loads((ROOT / "docs/schemas/policy.json").read_text()) == json_schema()
