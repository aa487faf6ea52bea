import sys
from datetime import timedelta

import pytest
from support.settings import KEY, configure

import stateward
from stateward import InvalidInputError, config
from stateward._util.clock import seconds, timestamp

EXAMPLE = """\
state_persistence:
  engine: external
  external:
    type: temporal
    task_queue: gh-aw-projects
    namespace: "${GITHUB_REPOSITORY}"
  checkpoint_interval: 10m
  encryption:
    enabled: true
    kms_key: "${STATE_ENCRYPTION_KEY}"
state:
  retention_steps: 5
  compression: gzip
"""


@pytest.mark.parametrize(
    "saved",
    [
        EXAMPLE,
        ("\n" + EXAMPLE).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        EXAMPLE.encode("utf-16"),
        EXAMPLE.replace("engine: external", "Engine: EXTERNAL").replace("gzip", "GZip"),
        EXAMPLE.replace("checkpoint_interval: 10m", "checkpoint-interval: 10 Minutes"),
        EXAMPLE.replace("10m", "PT10M").replace("true", "Yes").replace(": 5", ': "5"'),
        EXAMPLE.replace("type: temporal", "Type: Temporal"),
    ],
    ids=range(7),
)
def test_the_example_as_people_save_it(saved, monkeypatch):
    monkeypatch.setenv("GITHUB_REPOSITORY", "owner/repo")
    monkeypatch.setenv("STATE_ENCRYPTION_KEY", KEY)
    configure(saved)
    loaded = config.load()
    assert loaded.store_url() == "temporal://?task_queue=gh-aw-projects&namespace=owner%2Frepo"
    assert (loaded.checkpoint_interval(), loaded.keys(), loaded.namespace()) == (600, [KEY], "")
    assert (loaded.compression(), loaded.state.retention_steps) == ("gzip", 5)
    assert KEY not in repr(loaded)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (EXAMPLE, "GITHUB_REPOSITORY"),
        ("state: {retention_step: 5}", "retention_step`"),
        ("state: {retention_steps: 0}", "at least 1"),
        ("state: {compression: rar}", "state: compression: 'rar' is not one of gzip, none, zstd"),
        ("state: {}\nstate: {}", "repeated on line 2"),
        ("state: {}\nState: {}", "twice"),
        ("state_persistence: {checkpoint_interval: soon}", "soon"),
        ("state_persistence: {checkpoint_interval: 1:30}", "'1:30' is not a duration"),
        ("state:\n\tcompression: gzip", "line 2"),
        ("!!python/object/apply:os.getpid []", "constructor"),
        ("- a list", "Expected `object`"),
        (b"\xff\xff\xff", "not UTF-8"),
        ("[" * 5000, "nested"),
        (BOMB, "more than"),
        ("#" * 1_000_001, "limit"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_mistake_is_named(text, why):
    configure(text)
    with pytest.raises(InvalidInputError, match=why):
        config.load()


def test_the_environment_then_the_nearest_config_then_the_default(monkeypatch, tmp_path):
    assert config.load().store_url() == "sqlite:///.stateward/state.db"
    configure("state_persistence: {engine: git}")
    (tmp_path / "a/b").mkdir(parents=True)
    monkeypatch.chdir("a/b")
    assert config.load().store_url() == "git+origin"
    (tmp_path / "a/.git").mkdir()
    assert config.find() is None
    monkeypatch.setenv("STATEWARD_STORE", "redis://host")
    assert config.load().store_url() == "redis://host"


@pytest.mark.parametrize(
    "spelling",
    [5400, "5400", "90m", "1h30m", "1.5 Hours", "1h, 30 min", "PT1H30M", timedelta(minutes=90)],
)
def test_durations(spelling):
    assert seconds(spelling) == 5400


@pytest.mark.parametrize("spelling", ["", "1 month", "-1h", "P1M", float("nan"), True, "1h later"])
def test_what_is_no_duration(spelling):
    with pytest.raises(InvalidInputError):
        seconds(spelling)


@pytest.mark.parametrize(
    "spelling",
    [
        "2026-03-01",
        "2026/3/1",
        "2026-03-01t00:00z",
        "2026-03-01 01:00+01:00",
        "2026-03-01 00:00 UTC",
    ],
)
def test_times(spelling):
    assert timestamp(spelling) == 1772323200


def test_zstd_without_its_extra_is_refused_before_any_work(monkeypatch):
    monkeypatch.setitem(sys.modules, "zstandard", None)
    configure("state: {compression: zstd}")
    with pytest.raises(InvalidInputError, match=r"stateward\[zstd\]"):
        stateward.open()


def test_a_path_in_place_of_a_url_is_told_the_url(tmp_path):
    with pytest.raises(InvalidInputError) as refusal:
        stateward.open(tmp_path / "state.db")
    assert f"sqlite:///{tmp_path}/state.db" in str(refusal.value)
