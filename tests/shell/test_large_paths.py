"""Large paths through a read-only job, night after night."""

import os
import random
import shutil
import tracemalloc
from pathlib import Path

import pytest
from support.cli import cli
from support.steps import KEY

from stateward.engine import Engine
from stateward.log import journal

pytestmark = pytest.mark.usefixtures("store")


def install(monkeypatch, *options, series=("--series", "n")):
    Path("../proposals").unlink(missing_ok=True)
    with monkeypatch.context() as job:
        job.setenv("STATEWARD_PROPOSALS", "../proposals")
        cli("step", "install", *series, "--path", "modules", *options, "--", "true")


def write(files, size):
    data = {str(n): random.Random(n).randbytes(size) for n in range(files)}
    Path("modules").mkdir(exist_ok=True)
    for name, content in data.items():
        Path("modules", name).write_bytes(content)
    return data


def stored():
    return sum(path.stat().st_size for path in Path("../store").iterdir())


def test_apply_holds_only_a_little_of_the_files_at_a_time(monkeypatch):
    monkeypatch.setenv("STATE_ENCRYPTION_KEY", KEY)
    monkeypatch.setattr(journal, "MAX_BYTES", 10_000_000)
    monkeypatch.setattr("stateward.shell.files.chunks._PACK_BYTES", 500_000)
    write(20, 1_000_000)
    install(monkeypatch)
    tracemalloc.start()
    try:
        cli("apply", "../proposals")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10_000_000 < stored()


def test_a_series_stores_unchanged_files_once_and_gc_keeps_what_it_shares(monkeypatch):
    Path("stateward.yml").write_text("state: {retention_steps: 1}")
    sizes = []
    for night in range(3):
        data = write(20, 200_000)
        install(monkeypatch)
        cli("apply", "../proposals")
        if night < 2:
            cli("step", "more", "--series", "n", "--finish", "--", "true")
        sizes.append(stored())
    assert sizes[2] < 1.05 * sizes[0]
    cli("gc", "--older-than", "0s", "--config", "stateward.yml")
    shutil.rmtree("modules")
    install(monkeypatch)
    assert {name: Path("modules", name).read_bytes() for name in os.listdir("modules")} == data
    cli("verify")
    cli("step", "more", "--series", "n", "--finish", "--", "true")
    cli("gc", "--older-than", "0s", "--config", "stateward.yml")
    with Engine() as engine:
        assert not engine.runs.read("n-1").fold.attachments
