"""A machine refuses a store that has vanished, was replaced or was rewound, until it is told to."""

import os
import re
import shutil
from pathlib import Path

import pytest
from support.cli import cli, cli_json
from support.git import bare, commit, git
from support.inside import engine_of
from support.settings import KEY

import stateward
from stateward import StateIntegrityError
from stateward.log.entries import Entries

URL = "sqlite:///store/state.db"


@pytest.fixture(params=["", KEY], ids=["plain", "encrypted"])
def store(request, monkeypatch):
    monkeypatch.setenv("STATE_ENCRYPTION_KEY", request.param)
    monkeypatch.setenv("STATEWARD_STORE", URL)


def save(count):
    with stateward.open() as state:
        for number in range(count):
            state.memory.put("k", number, source="s")


def elsewhere(work):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", os.path.abspath("another-machine"))
        work()


def accept(refusal):
    (command,) = re.findall("`stateward (.*?)`", refusal)
    cli(*command.split())


def vanish():
    shutil.rmtree("store")


def replace(count, compacted=False):
    vanish()
    elsewhere(lambda: (save(count), compacted and cli("gc")))


def rewind(count=0):
    vanish()
    shutil.copytree("backup", "store")
    elsewhere(lambda: save(count))


LOSSES = {
    "vanished": vanish,
    "replaced by a shorter one": lambda: replace(1),
    "replaced by a longer one": lambda: replace(9),
    "replaced by a compacted one": lambda: replace(9, compacted=True),
    "rewound": rewind,
    "rewound and written to": lambda: rewind(9),
}


@pytest.mark.parametrize("index_kept", [True, False])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_lost_store_is_refused_until_the_loss_is_accepted(store, loss, index_kept):
    save(1)
    shutil.copytree("store", "backup")
    save(2)
    LOSSES[loss]()
    for index in [] if index_kept else Path(os.environ["XDG_CACHE_HOME"]).rglob("*.db"):
        index.unlink()
    cli("state", "save", "new", "--source", "s", input="1", status=5)
    cli("verify", status=5)
    refusal = cli("state", "load", "k", status=5).stderr
    assert os.path.exists("store") == (loss != "vanished")
    accept(refusal)
    cli("state", "load", "new", status=3)
    cli("state", "save", "new", "--source", "s", input="1")
    cli("verify")


def test_a_store_that_is_put_back_needs_no_command(store):
    save(2)
    os.rename("store", "aside")
    cli("state", "load", "k", status=5)
    os.rename("aside", "store")
    assert cli_json("state", "load", "k")["generation"] == 2


def test_the_command_works_from_any_folder_and_for_one_store_only(monkeypatch):
    for name in ("a", "b"):
        with stateward.open(f"sqlite:///{name}.db", namespace="n") as state:
            state.memory.put("k", 1, source="s")
        os.remove(f"{name}.db")
    with (
        stateward.open("sqlite:///a.db", namespace="n") as state,
        pytest.raises(StateIntegrityError) as refusal,
    ):
        state.run("r").__enter__()
    with monkeypatch.context() as patch:
        os.mkdir("other")
        patch.chdir("other")
        accept(str(refusal.value))
    cli("state", "load", "k", "--store", "sqlite:///a.db", "--namespace", "n", status=3)
    other = ("--store", "sqlite:///b.db", "--namespace", "n")
    cli("state", "load", "k", *other, status=5)
    cli("accept-loss", *other)
    cli("state", "load", "k", *other, status=3)


@pytest.mark.parametrize(("given", "status"), [("", 2), ("../x", 2), ("0123456789ab", 3)])
def test_a_wrong_id_forgets_nothing(store, given, status):
    save(1)
    vanish()
    cli("accept-loss", given, status=status)
    cli("state", "load", "k", status=5)


def test_a_stream_that_never_reads_main_is_refused_too(store):
    save(1)
    vanish()
    with stateward.open() as state, pytest.raises(StateIntegrityError, match="accept-loss"):
        engine_of(state).log.stream("data/thread", Entries()).refresh()


def test_a_deleted_branch_repeats_no_effect_in_any_folder_of_the_checkout(monkeypatch):
    remote, checkout = bare("remote.git"), commit("checkout", {"src/file": ""})
    git(checkout, "remote", "add", "origin", remote)
    paid = []

    def pay():
        with stateward.open("git+origin") as state, state.run("order") as run:
            run.effect("pay", lambda idempotency_key: paid.append(idempotency_key))

    monkeypatch.chdir(checkout)
    pay()
    git(remote, "update-ref", "-d", "refs/heads/stateward")
    monkeypatch.chdir(checkout / "src")
    with pytest.raises(StateIntegrityError, match="empty or gone"):
        pay()
    assert len(paid) == 1
    assert not git(remote, "for-each-ref")
