import json
import os
import sqlite3
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import pytest
from support.cli import cli, cli_json
from support.faulty import Faulty
from support.inside import engine_of
from support.settings import KEY, OTHER_KEY, configure, on_disk

import stateward
from stateward import EncryptionKeyError
from stateward.log import commit
from stateward.log.entries import Table
from stateward.upkeep.seal import seal
from stateward.upkeep.streams import rewrite

SECRETS = (b"secret-key", b"secret-value", b"secret-step", b"secret-file")


@pytest.fixture
def use(monkeypatch):
    configure("state: {compression: none}\nstate_persistence: {checkpoint_interval: 1h}")

    def use(key, old=""):
        monkeypatch.setenv("STATE_ENCRYPTION_KEY", key)
        monkeypatch.setenv("STATE_ENCRYPTION_OLD_KEYS", old)

    return use


def work(check=lambda: None):
    with stateward.open() as state, state.run("r") as run:
        state.memory.put("secret-key", "secret-value", source="s")
        ref = run.step("secret-step", run.attach, b"secret-file")
        run.checkpoint("secret-value")
        check()
        return run.fetch(ref), run.restore(), state.memory.get_state("secret-key").value


def leaked():
    everything = on_disk(".stateward", os.environ["XDG_CACHE_HOME"])
    return [secret for secret in SECRETS if secret in everything]


def test_nothing_readable_reaches_the_store_or_the_cache(use):
    use(KEY)
    seen = []
    assert work(lambda: seen.extend(leaked())) == (b"secret-file", "secret-value", "secret-value")
    cli("gc", "--older-than=0")
    assert seen == leaked() == []


def test_who_wrote_is_sealed_on_a_branch_and_known_with_the_key(use, monkeypatch, tmp_path):
    def git(*arguments):
        command = ["git", "--git-dir", tmp_path / "hub.git", *arguments]
        return subprocess.run(command, check=True, capture_output=True).stdout

    use(KEY)
    git("init", "--bare")
    monkeypatch.setenv("STATEWARD_STORE", f"git+{(tmp_path / 'hub.git').as_uri()}")
    names = {"USER": "ops-7", "STATEWARD_BY": "lovelace", "GITHUB_WORKFLOW": "payroll"}
    for variable, name in names.items():
        monkeypatch.setenv(variable, name)
    cli("state", "save", "k", "--source", "s", "--agent", "risk-bot", input="1")
    stored = git("cat-file", "--batch-all-objects", "--batch")
    cli("gc", "--older-than=0")
    stored += git("cat-file", "--batch-all-objects", "--batch")
    assert [name for name in (*names.values(), "risk-bot") if name.encode() in stored] == []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cold"))
    for command in (["state", "explain", "k"], ["logs", "--key", "k"]):
        assert "risk-bot, lovelace via ops-7 (payroll)" in cli(*command).stdout


@pytest.mark.parametrize(("key", "why"), [("", "Set STATE_ENCRYPTION_KEY"), (OTHER_KEY, "another")])
def test_a_missing_or_wrong_key_is_refused_and_nothing_is_written(use, key, why):
    use(KEY)
    work()
    head = cli_json("verify")["head"]
    use(key)
    for command in (
        ["state", "load", "secret-key"],
        ["state", "save", "k", "--source", "s"],
        ["runs"],
        ["gc"],
        ["verify"],
    ):
        assert why in cli(*command, input="1", status=5).stderr
    use(KEY)
    assert cli_json("verify")["head"] == head


def test_rotation_keeps_old_data_readable_and_shuts_out_the_old_key(use):
    use(KEY)
    work()
    use(OTHER_KEY, KEY)
    with stateward.open() as running:
        assert running.memory.get_state("secret-key").value == "secret-value"
        cli("key", "rotate")
        use(OTHER_KEY)
        cli("state", "save", "new", "--source", "s", input="1")
        assert running.memory.release_state_for_use("new").value == 1
    assert work() == (b"secret-file", "secret-value", "secret-value")
    cli("verify")
    use(KEY)
    cli("state", "load", "new", status=5)


def test_a_plain_store_is_refused_until_it_is_sealed(use):
    work()
    assert leaked() == list(SECRETS)
    plain = stateward.open()
    plain.memory.put("early", 1, source="s")
    use(KEY)
    assert "stateward key seal" in cli("state", "load", "secret-key", status=5).stderr
    cli("key", "seal")
    with pytest.raises(EncryptionKeyError):
        plain.memory.put("late", 1, source="s")
    plain.close()
    assert leaked() == []
    assert work() == (b"secret-file", "secret-value", "secret-value")
    cli("verify")


@pytest.mark.parametrize("keep_key_id", [True, False])
def test_a_commit_forged_without_the_key_is_refused(use, keep_key_id):
    use(KEY)
    cli("state", "save", "k", "--source", "s", input="1")
    with closing(sqlite3.connect(".stateward/state.db")) as db, db:
        [(data,)] = db.execute("SELECT data FROM commits WHERE stream = 'main'")
        header = json.loads(data.partition(b"\n")[0])
        fact = {"key": "k", "generation": 1, "value": 666, "source": "s"}
        record = {"state_type": "fact", "workflow_run_id": "", "step_id": "", "salt": ""}
        line = json.dumps({**record, "payload": fact}).encode()
        header |= {"digests": [commit.digest(line)], "key": header["key"] * keep_key_id}
        forged = commit.frame(json.dumps(header).encode(), line + b"\n", "none", None)
        db.execute("UPDATE commits SET data = ? WHERE stream = 'main'", (forged,))
    assert ("MAC" if keep_key_id else "not encrypted") in cli("state", "load", "k", status=5).stderr


def test_a_signature_is_made_and_checked(use):
    use(KEY)
    with stateward.open() as state:
        assert state.memory.put("k", 111, source="s").metadata.signature
        engine_of(state).main.fold.db.rows(
            "UPDATE versions SET fact = replace(fact, ':111,', ':666,')"
        )
        with pytest.raises(stateward.StateIntegrityError, match="signature"):
            state.memory.get_state("k")


def test_a_weak_or_absent_key_is_a_clear_error(use):
    use("hunter2")
    assert "openssl rand" in cli("runs", status=2).stderr
    use("")
    configure("state_persistence: {encryption: {enabled: true}}")
    assert "no key" in cli("runs", status=2).stderr


def test_a_change_of_keys_reaches_the_archive_and_tells_of_other_namespaces(use):
    configure("state_persistence: {archive: 'sqlite:///archive/runs.db'}")
    with stateward.open() as state, state.run("old") as run:
        run.checkpoint("secret-value")
    cli("state", "save", "k", "--source", "s", "--namespace", "team", input="1")
    use(KEY)
    assert "1 other namespace" in cli("key", "seal").stderr
    assert b"secret-value" not in on_disk("archive")
    assert "other namespace" not in cli("key", "seal", "--namespace", "team").stderr
    use(OTHER_KEY, KEY)
    said = cli("key", "rotate").stderr
    assert "1 other namespace" in said and "no longer needed" not in said
    assert "no longer needed" in cli("key", "rotate", "--namespace", "team").stderr
    use(OTHER_KEY)
    with stateward.open("sqlite:///archive/runs.db") as archive:
        assert archive.runs.get("old").checkpoint() == "secret-value"


def test_a_handle_from_before_the_seal_begins_no_plain_stream(use):
    with stateward.open() as server:
        server.memory.put("k", 1, source="s")
        use(KEY)
        cli("key", "seal")
        with pytest.raises(EncryptionKeyError, match="is encrypted"):
            Table(engine_of(server).log, "langgraph", "thread", "entry").put("k", "secret-value")
    assert not leaked()
    cli("verify")


def test_a_run_from_before_the_seal_leaves_no_plain_attachment(use):
    with pytest.raises(EncryptionKeyError), stateward.open() as state, state.run("r") as run:
        use(KEY)
        cli("key", "seal")
        run.attach(b"secret-file")
    assert b"secret-file" not in on_disk(".stateward")


def test_a_handle_that_has_the_new_key_writes_with_it_once_the_store_is_rotated(use):
    use(KEY)
    work()
    use(OTHER_KEY, old=KEY)
    with stateward.open() as state, state.run("open") as run:
        run.step("before", int, critical=True)
        old = set((log := engine_of(state).log).codec.keyring.keys)
        blobs = set(log.backend.list("blobs/"))
        cli("key", "rotate")
        ref = run.attach(b"after")
        run.step("after", lambda: run.memory.put("k", ref, source="s").key)
        (blob,) = set(log.backend.list("blobs/")) - blobs
        pages = [log.backend.load(name, 0, 100) for name in (blob, "main")]
    assert old.isdisjoint(commit.envelope(page.commits[-1])[0].key for page in pages)


@pytest.mark.parametrize("write", ["fact", "attachment", "stream"])
def test_what_a_plain_writer_stores_during_the_seal_is_sealed_too(use, write):
    def race(method, stream, landed):
        is_sealing = method == "save" and not landed and not stream.startswith("blobs/")
        if is_sealing and (stream, at := store.real.load(stream, 0, 0).floor) not in raced:
            raced.add((stream, at))
            with suppress(EncryptionKeyError):
                stored.append(writes[write](f"k{len(stored)}"))

    def begin_stream(name):
        """Its writer found no key before the seal began."""
        log.require_key = lambda: None
        if len(stored) == 1:
            Table(log, "langgraph", name, "entry").put("k", "secret-value")

    stored, raced, store = [], set(), Faulty("state.db")
    with (
        suppress(EncryptionKeyError),
        stateward.open("sqlite:///state.db") as plain,
        plain.run("r") as run,
    ):
        log = engine_of(plain).log
        run.step("first", int, critical=True)
        writes = {
            "fact": lambda key: plain.memory.put(key, "secret-value", source="s").key,
            "attachment": lambda key: run.step(key, run.attach, b"secret-file", critical=True),
            "stream": begin_stream,
        }
        use(KEY)
        store.fault = race
        with stateward.open(store) as state:
            seal(engine_of(state))
    store.close()
    assert stored
    assert b"secret-" not in on_disk(*Path().glob("state.db*"))
    cli("verify", "--store", "sqlite:///state.db")
    with stateward.open("sqlite:///state.db") as state:
        assert len(state.memory.list_states()) == len(stored) * (write == "fact")


def test_a_plain_compaction_that_a_seal_overtakes_leaves_no_blob(use):
    def race(method, stream, landed):
        if method == "save" and stream.startswith("blobs/"):
            store.heal()
            use(KEY)
            cli("key", "seal", "--store", "sqlite:///state.db")

    with closing(store := Faulty("state.db")), stateward.open(store) as state:
        state.memory.put("k", 1, source="s")
        store.fault = race
        with pytest.raises(EncryptionKeyError):
            rewrite(engine_of(state).log, "main")
    cli("verify", "--store", "sqlite:///state.db")


def test_a_handle_from_before_the_seal_does_not_begin_main(use):
    with stateward.open() as server:
        Table(engine_of(server).log, "langgraph", "thread", "entry").put("k", 1)
        use(KEY)
        cli("key", "seal")
        with pytest.raises(EncryptionKeyError, match="is encrypted"):
            server.memory.put("k", "secret-value", source="s")
    assert not leaked()


def test_a_run_that_was_begun_only_in_main_stores_no_plain_step_after_the_seal(use):
    def race(method, stream, landed):
        if (method, stream, landed) == ("save", "main", True):
            store.heal()
            use(KEY)
            cli("key", "seal", "--store", "sqlite:///state.db")

    with closing(store := Faulty("state.db")), stateward.open(store) as state:
        store.fault = race
        with pytest.raises(EncryptionKeyError), state.run("r") as run:
            run.step("secret-step", int, critical=True)
    assert b"secret-" not in on_disk(*Path().glob("state.db*"))
    cli("verify", "--store", "sqlite:///state.db")
