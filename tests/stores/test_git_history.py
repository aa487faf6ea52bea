"""`gc`, erasure and sealing drop the branch's history, with real git."""

import os
import random
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest
from support.cli import cli, cli_json
from support.git import GitServer, bare, commit, git
from support.inside import engine_of
from support.outages import settle
from support.settings import KEY
from support.tools import has_ended, kill_alone, wait_until

import stateward
from stateward import stores
from stateward.log.entries import Table
from stateward.stores.git.mirror import Mirror

VALUE = b"made-up.person@example.com"


@pytest.fixture
def remote(monkeypatch):
    remote = bare("remote.git")
    monkeypatch.setenv("STATEWARD_STORE", f"git+file://{remote}")
    return remote


def save(key="customer", value=VALUE):
    cli("state", "save", key, "--source", "form", input=b'"%b"' % value)


def objects(repository):
    command = ["git", "-C", repository, "cat-file", "--batch-all-objects", "--batch"]
    return subprocess.run(command, capture_output=True, check=True).stdout


def cloned(url):
    git(".", "clone", "--quiet", "--mirror", url, folder := os.urandom(4).hex())
    return objects(folder)


def test_an_erased_value_is_in_no_clone_and_no_cache(remote, monkeypatch, tmp_path):
    git(commit("work", {"a.txt": "code"}), "push", remote, "main")
    code = git(remote, "rev-parse", "main")
    unreferenced = git(remote, "commit-tree", "-m", "Lost work", "main^{tree}")
    save()
    save("other", b"kept")
    git(remote, "gc", "--quiet")
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("XDG_CACHE_HOME", str(tmp_path / "other-cache"))
        other = stateward.open()
        assert other.memory.get_state("customer")
    assert VALUE in cloned(remote)

    cli("state", "erase", "customer")
    assert VALUE not in cloned(remote)  # A clone by path takes unreferenced objects too.
    with other:
        other.memory.put("later", 1, source="form")
        assert other.memory.get_state("customer") is None
    copies = list(tmp_path.rglob("stateward/git/*/*.git"))
    assert copies and not any(VALUE in objects(copy) for copy in copies)
    assert git(remote, "rev-parse", "main") == code
    git(remote, "cat-file", "-e", unreferenced)
    git(remote, "fsck", "--strict")
    assert "kept" in cli("state", "load", "other").stdout


def test_erasure_takes_what_a_refused_push_has_left_in_the_repository(remote):
    save(value=b"earlier")
    (hook := remote / "hooks/update").write_text("#!/bin/sh\nexit 1\n")
    hook.chmod(0o755)
    with stateward.open() as state, pytest.raises(stateward.StatewardError):
        state.memory.put("customer", VALUE.decode(), source="form")
    hook.unlink()
    assert VALUE in objects(remote)
    cli("state", "erase", "customer")
    assert VALUE not in objects(remote)


def test_sealing_leaves_no_plain_state_in_a_clone_over_http(remote, monkeypatch):
    with GitServer(remote.parent) as server:
        monkeypatch.setenv("STATEWARD_STORE", f"git+{server.url}/remote.git")
        save()
        monkeypatch.setenv("STATE_ENCRYPTION_KEY", KEY)
        cli("key", "seal")
        assert VALUE not in cloned(f"{server.url}/remote.git")


def test_where_force_pushes_are_refused_erasure_fails_and_gc_says_so(remote):
    save()
    git(remote, "config", "receive.denyNonFastForwards", "true")
    assert "Allow force-pushes" in cli("state", "erase", "customer", status=5).stderr
    assert "Allow force-pushes" in cli_json("gc")["notes"][0]
    git(remote, "config", "receive.denyNonFastForwards", "false")
    cli("state", "erase", "customer")
    assert VALUE not in cloned(remote)


def test_erasure_names_each_copy_of_the_store_that_has_the_value(remote):
    save("first", b"harmless")
    git(remote, "tag", "before", "stateward")
    save()
    git(remote, "tag", "--message=Backup", "backup", "stateward")
    cli("copy", f"git+{remote}", f"git+{remote}?branch=second")
    cli("state", "save", "customer", "--source=s", f"--store=git+{remote}?branch=own", input="1")
    said = " ".join(cli("state", "erase", "customer", status=5).stderr.split())
    assert "gets: refs/heads/second, refs/tags/backup." in said
    git(remote, "tag", "--delete", "backup")
    cli("state", "erase", "customer", "--store", f"git+{remote}?branch=second")
    assert VALUE not in cloned(f"file://{remote}")


def test_gc_keeps_the_history_from_which_a_damaging_edit_can_be_undone(remote):
    with stateward.open() as state, state.run("r") as run:
        run.step("one", int, 1)
    git(".", "clone", "--quiet", "--branch=stateward", remote, "edit")
    last = max(Path("edit").glob(".gh-aw/state/runs/*/*/*")).relative_to("edit")
    git(commit("edit", {last: None}), "push", "--quiet")
    save()
    cli("gc", "--older-than", "1d", status=5)
    git(remote, "merge-base", "--is-ancestor", git("edit", "rev-parse", "HEAD~"), "stateward")


def test_history_is_dropped_without_fetching_large_files(remote, monkeypatch, tmp_path):
    large = random.Random(0).randbytes(200_000)
    with closing(stores.connect(f"git+{remote}")) as store:
        store.save("blobs/a", 0, large)
        store.save("main", 0, b"1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    with closing(stores.connect(f"git+{remote}")) as store:
        store.drop_history(pytest.fail)
        assert git(remote, "rev-list", "--count", "stateward") == "1"
        assert store.load("blobs/a", 0, 1).commits == [large]


def test_a_write_that_lands_just_before_the_force_push_is_kept(remote):
    with (
        GitServer(remote.parent) as server,
        closing(stores.connect(f"git+{server.url}/remote.git")) as collector,
        closing(stores.connect(f"git+{remote}")) as writer,
    ):
        writer.save("main", 0, b"1")
        writer.save("main", 1, b"2")
        late = [b"3"]

        def write_first(handler):
            if handler.command == "POST" and "receive-pack" in handler.path and late:
                writer.save("main", 2, late.pop())

        server.before = write_first
        collector.drop_history(pytest.fail)
        writer.save("main", 3, b"4")
        assert collector.load("main", 0, 9).commits == [b"1", b"2", b"3", b"4"]
    assert git(remote, "rev-list", "--count", "stateward") == "2"


COLLECTOR = """
import sys
from stateward import stores
store = stores.connect(sys.argv[1])
while True:
    head = store.load("junk", 0, 0).head
    store.save("junk", head, b"dropped %d" % head)
    store.trim("junk", head + 1)
    print(flush=True)
    store.drop_history(sys.exit)
"""


def test_collectors_killed_beside_a_writer_lose_nothing(remote):
    dice, written, orphans = random.Random(1), [], []
    command = [sys.executable, "-c", COLLECTOR, f"git+{remote}"]
    with closing(stores.connect(f"git+{remote}")) as store:
        for _ in range(3):
            with psutil.Popen(command, stdout=subprocess.PIPE) as victim:
                try:
                    assert victim.stdout.readline()
                    for _ in range(3):
                        written.append(dice.randbytes(20))
                        # A tip can be dropped while it is being fetched, which is an outage.
                        settle(store, len(written) - 1, written[-1])
                    time.sleep(dice.uniform(0, 0.1))
                finally:
                    orphans += kill_alone(victim)
        # A push can land after its maker is dead, and a kill can come between save and trim.
        wait_until(lambda: all(map(has_ended, orphans)), "the victims' git to end")
        store.trim("junk", store.load("junk", 0, 0).head)
        store.drop_history(pytest.fail)
        assert store.load("main", 0, 99).commits == written
    git(remote, "fsck", "--strict")
    assert b"dropped " not in cloned(f"file://{remote}")


@pytest.mark.parametrize("obstacle", ["tag", "another sweep", "reflog", "killed push"])
def test_what_kept_a_dropped_commit_on_disk_does_not_keep_it_for_ever(remote, obstacle):
    value = VALUE * 2
    git(remote, "config", "core.logAllRefUpdates", str(obstacle == "reflog"))
    with closing(stores.connect(f"git+file://{remote}")) as store:
        store.save("a", 0, value)
        packs = list(remote.glob("objects/pack/*.pack"))
        store.trim("a", 1)
        if obstacle == "tag":
            git(remote, "tag", "backup", "stateward~1")
            store.drop_history(pytest.fail)
            assert value in objects(remote)
            git(remote, "tag", "--delete", "backup")
        elif obstacle == "another sweep":
            disk, push = store._mirror.disk, store._mirror.push
            store._mirror.push = lambda *a, **k: disk.sweep("refs/heads/stateward") or push(*a, **k)
        elif obstacle == "killed push":
            for left in (packs[0].with_suffix(".keep"), remote / "objects/pack/tmp_pack_x"):
                left.write_bytes(b"receive-pack 1 on host")
                os.utime(left, (0, 0))
        store.drop_history(pytest.fail)
    assert value not in objects(remote)
    assert not [*remote.glob("stateward-*"), *remote.glob("objects/pack/tmp*")]


def test_a_sweep_that_was_killed_is_finished_by_the_next(remote, monkeypatch):
    save()
    unlink, deleted = Path.unlink, []

    def die_after_some(path, **options):
        if path.is_relative_to(remote / "objects") and len(deleted) == 12:
            raise KeyboardInterrupt
        deleted.extend([path] * path.is_relative_to(remote / "objects"))
        unlink(path, **options)

    with monkeypatch.context() as dying, suppress(KeyboardInterrupt), stateward.open() as state:
        dying.setattr(Path, "unlink", die_after_some)
        state.erase("customer")
    assert len(deleted) == 12
    cli("gc")
    assert VALUE not in objects(remote)
    assert "commit" not in git(remote, "fsck", "--unreachable")


def test_a_run_from_before_the_seal_pushes_no_plain_attachment(remote, monkeypatch):
    save()
    with (
        pytest.raises(stateward.EncryptionKeyError),
        stateward.open() as state,
        state.run("open") as run,
    ):
        monkeypatch.setenv("STATE_ENCRYPTION_KEY", KEY)
        cli("key", "seal")
        run.attach(VALUE)
    assert VALUE not in cloned(remote)


@pytest.mark.parametrize("write", ["attachment", "stream"])
def test_a_push_that_a_whole_seal_overtakes_does_not_land(remote, monkeypatch, write):
    def overtaken(*arguments, **options):
        monkeypatch.setattr(Mirror, "push", push)
        monkeypatch.setenv("STATE_ENCRYPTION_KEY", KEY)
        cli("key", "seal")
        return push(*arguments, **options)

    push = Mirror.push
    with (
        pytest.raises(stateward.EncryptionKeyError, match="is encrypted"),
        stateward.open() as state,
        state.run("open") as run,
    ):
        monkeypatch.setattr(Mirror, "push", overtaken)
        if write == "attachment":
            run.attach(VALUE)
        Table(engine_of(state).log, "langgraph", "thread", "entry").put("k", VALUE.decode())
    assert VALUE not in cloned(remote)
    cli("verify")
