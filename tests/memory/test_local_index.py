"""What the local index keeps, and how it is checked, rebuilt and passed over."""

import os
import random
import subprocess
import tempfile
from pathlib import Path

import pytest
from support.cli import STATEWARD, cli, cli_json
from support.git import bare
from support.inside import engine_of
from support.settings import KEY, configure

import stateward
from stateward import GovernedState, StateMetadata
from stateward.stores.sqlite import SqliteStore

SECRET = "the-plain-value"
FACTS = {"long": "text " * 2000} | {f"k{number}": f"{SECRET} {number}" for number in range(60)}
PAGE = 4096
STALE = stateward.ReadPolicy(timeout_ms=50, allow_stale=True)


def holders(folder):
    return [p.name for p in folder.rglob("*") if p.is_file() and SECRET.encode() in p.read_bytes()]


@pytest.fixture
def elsewhere(monkeypatch, tmp_path):
    """Opens the store as another machine, whose cache is `cache`."""

    def opened():
        with monkeypatch.context() as patch:
            patch.setenv("XDG_CACHE_HOME", str(opened.cache))
            return stateward.open()

    opened.cache = tmp_path / "another-machine"
    cli("state", "save", "k", "--source", "s", input=f'"{SECRET}"')
    return opened


def test_an_erased_value_leaves_it_at_the_next_read(elsewhere):
    with elsewhere() as reader:
        reader.memory.release_state_for_use("k")
        assert holders(elsewhere.cache)
        cli("state", "erase", "k")
        with pytest.raises(stateward.StateNotFoundError):
            reader.memory.release_state_for_use("k")
        assert not holders(elsewhere.cache)


def test_it_goes_once_the_store_is_sealed(elsewhere, monkeypatch):
    with elsewhere() as reader:
        reader.memory.release_state_for_use("k")
    assert holders(elsewhere.cache)
    monkeypatch.setenv("STATE_ENCRYPTION_KEY", KEY)
    cli("key", "seal")
    monkeypatch.setenv("XDG_CACHE_HOME", str(elsewhere.cache))
    cli("state", "load", "k")
    assert not holders(elsewhere.cache)


def test_one_that_cannot_be_written_is_passed_over(elsewhere, monkeypatch):
    elsewhere().close()
    # Root may write to any file, so the answer is given for it.
    monkeypatch.setattr(os, "access", lambda path, mode: "index" not in Path(path).parts)
    with elsewhere() as reader:
        assert reader.memory.release_state_for_use("k").value == SECRET
    assert not holders(elsewhere.cache)


@pytest.fixture(params=["", KEY], ids=["plain", "encrypted"])
def index(request, monkeypatch):
    """The index of a store with a revoked fact, and with enough others to fill several pages."""
    monkeypatch.setenv("STATE_ENCRYPTION_KEY", request.param)
    with stateward.open() as state:
        state.memory.put_states(
            GovernedState(key, value, StateMetadata("s")) for key, value in FACTS.items()
        )
        state.memory.put("risk", "ok", source="withdrawn")
        state.memory.revoke_source("withdrawn")
        return Path(engine_of(state).index_path())


def check_answers():
    with stateward.open() as state:
        with pytest.raises(stateward.StateSourceInvalidError):
            state.memory.release_state_for_use("risk")
        assert {fact.key: fact.value for fact in state.memory.list_states()} == FACTS
        assert len(state.memory.list_states(source="s")) == len(FACTS)


def test_damage_to_any_page_changes_no_answer(index):
    whole, chance = index.read_bytes(), random.Random(1)
    header = [16, 18, 20, 28, 47, 63]
    for at in [*header, *(page + chance.randrange(PAGE) for page in range(0, len(whole), PAGE))]:
        index.write_bytes(whole[:at] + bytes([whole[at] ^ 8]) + whole[at + 1 :])
        check_answers()
    for page in range(0, len(whole), PAGE):
        index.write_bytes(whole[:page] + bytes(PAGE) + whole[page + PAGE :])
        check_answers()
    index.write_bytes(whole[: len(whole) // 2])
    check_answers()
    assert index.stat().st_size >= len(whole)


def damage_every_page_but_the_cursors(index):
    whole = bytearray(index.read_bytes())
    whole[2 * PAGE + 99 :: PAGE] = bytes(byte ^ 1 for byte in whole[2 * PAGE + 99 :: PAGE])
    index.write_bytes(whole)


@pytest.mark.parametrize("proposals", ["", "proposals.jsonl"])
def test_a_write_that_meets_damage_lands_once(index, proposals):
    damage_every_page_but_the_cursors(index)
    with stateward.open(proposals=proposals) as state:
        assert state.memory.put("k1", 1, source="s").metadata.generation_id == 2
        assert len(state.memory.history("k1")) == 2


def test_an_index_that_cannot_be_rebuilt_reports_no_key_as_absent(index, monkeypatch):
    damage_every_page_but_the_cursors(index)
    load = SqliteStore.load

    def only_the_end(store, stream, after, limit):
        if stream == "main" and not after:
            raise stateward.StateServiceUnavailableError("The store is down.")
        return load(store, stream, after, limit)

    with stateward.open() as state:
        engine_of(state).log.backend.patience = 0
        with monkeypatch.context() as patch:
            patch.setattr(SqliteStore, "load", only_the_end)
            for _ in range(2):
                with pytest.raises(stateward.StateServiceUnavailableError):
                    state.memory.get_state("k1")
        assert state.memory.get_state("k1").value == FACTS["k1"]


def down(*arguments):
    raise stateward.StateServiceUnavailableError("The store is down.")


@pytest.mark.parametrize("proposals", ["", "proposals.jsonl"])
def test_in_an_outage_a_new_process_has_the_last_known_value(index, proposals, monkeypatch):
    monkeypatch.setattr(SqliteStore, "load", down)
    with stateward.open(proposals=proposals) as state:
        fact = state.memory.get_state("k1", STALE)
        assert (fact.value, fact.metadata.is_stale) == (FACTS["k1"], True)
        with pytest.raises(stateward.StateSourceInvalidError):
            state.memory.get_state("risk", STALE)


def test_an_outage_releases_nothing_from_an_index_older_than_the_remembered_head(monkeypatch):
    cli("state", "save", "k", "--source", "s", input="1")
    (index,) = Path(os.environ["XDG_CACHE_HOME"]).rglob("*.db")
    older = index.read_bytes()
    cli("source", "revoke", "s")
    index.write_bytes(older)
    monkeypatch.setattr(SqliteStore, "load", down)
    with stateward.open() as state, pytest.raises(stateward.StateServiceUnavailableError):
        state.memory.get_state("k", STALE)


@pytest.mark.parametrize("proposals", ["", "proposals.jsonl"])
def test_work_goes_on_when_it_can_grow_no_more(index, proposals):
    with stateward.open(proposals=proposals) as state:
        state.memory.get_state("k1")
        engine_of(state).main.fold.db.rows("PRAGMA max_page_count = 1")  # As on a full disk.
        assert state.memory.put("new", "x" * 50_000, source="s").metadata.generation_id == 1
        assert state.memory.get_state("new").value == "x" * 50_000
        assert not index.exists()
        state.memory.delete("new")
    check_answers()


def test_a_read_only_job_leaves_no_copy_and_no_proposal_in_the_cache(index):
    with stateward.open(proposals="proposals.jsonl") as state:
        state.memory.put("proposed", 1, source="s")
        assert state.memory.get_state("proposed").value == 1
        assert all(".head" in name or index.name in name for name in os.listdir(index.parent))
        check_answers()


def test_a_new_process_reads_only_the_newest_commit(index, monkeypatch):
    load, asked = SqliteStore.load, []

    def noting(store, stream, after, limit):
        asked.extend([after] * (stream == "main"))
        return load(store, stream, after, limit)

    monkeypatch.setattr(SqliteStore, "load", noting)
    cli("state", "load", "k1")
    assert asked == [2]
    assert (SECRET.encode() in index.read_bytes()) == (not os.environ["STATE_ENCRYPTION_KEY"])


def test_processes_that_start_together_share_one_index(index):
    index.unlink()
    command = [*STATEWARD, "state", "save", "k1", "--source", "s"]
    savers = [subprocess.Popen(command, stdin=subprocess.PIPE) for _ in range(3)]
    for saver in savers:
        saver.stdin.write(b"1")
        saver.stdin.close()
    assert [saver.wait() for saver in savers] == [0, 0, 0]
    made = index.stat()
    assert cli_json("state", "load", "k1")["generation"] == 4
    assert os.path.samestat(made, index.stat())


def test_without_a_cache_steps_that_would_wait_for_an_interval_are_stored_at_once(monkeypatch):
    Path("a-file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("a-file"))
    configure("state_persistence: {checkpoint_interval: 10m}")
    with stateward.open() as state, state.run("r") as run:
        run.step("first", int)
        assert "Finish step 'first'" in cli("logs", "r").stdout


def test_without_a_cache_a_git_store_works_and_leaves_nothing_behind(monkeypatch, tmp_path):
    Path("a-file").touch()
    Path("temporary").mkdir()
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("a-file"))
    monkeypatch.setenv("STATEWARD_STORE", f"git+file://{bare('remote.git')}")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    cli("state", "save", "k", "--source", "s", input="1")
    assert cli_json("state", "load", "k")["value"] == 1
    os.rmdir("temporary")
    assert "XDG_CACHE_HOME" in cli("state", "load", "k", status=5).stderr


def test_one_in_an_earlier_layout_is_removed(index):
    earlier = index.with_name(index.name.partition(".")[0] + ".2.db")
    index.rename(earlier)
    check_answers()
    assert not earlier.exists()
