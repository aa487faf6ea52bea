"""Each target gives bytes to one of our parsers, which may refuse them only with our own errors.

A checksum would stop nearly every mutation at the door, so targets mend theirs first.
"""

import io
import os
import struct
import tempfile
import zlib
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from pathlib import Path

import msgspec
from simulation.store import Store
from support.clock import FakeClock
from support.inside import engine_of

import stateward
from stateward import StatewardError, config, values
from stateward._util import documents
from stateward.engine import Engine
from stateward.log import archive, archive_file, commit, copy
from stateward.memory import policy
from stateward.proposals.apply import Application
from stateward.proposals.checks import Rules
from stateward.sync import keys, messages, settings
from stateward.sync.plan import Commit, Target

_KEY = bytes(32)
_CONFIG = b"""
state_persistence:
  engine: external
  external: {type: redis, url: "redis://localhost", namespace: "team"}
  checkpoint_interval: "10m"
  encryption: {enabled: false}
state: {retention_steps: 5, compression: "gzip", read_timeout: 2}
proposals: {effects: ["comment"], max_effects: 3}
sync: {repository: "octo/hub", targets: ["octo/*"]}
"""
_POLICY = b"""
max_staleness: "2s"
templates: {"short": &short {ttl: "1h", readers: ["a*"]}}
rules:
  - {keys: ["order:*"], template: "short", quota: {max_keys: 5}, rate: {limit: 9, per: "1m"}}
  - {tags: ["x"], conflict: "priority", priority: ["s"], schema: {type: "object"}}
  - {<<: *short, keys: "*", tier: "degradable", default: [1], strong_window: 5}
"""


@dataclass
class Note:
    text: str


def _open(store, proposals=""):
    plain = config.Config(state=config.StateSettings(retention_steps=1, compression="none"))
    state = stateward.State(Engine(store, config=plain, proposals=proposals, clock=FakeClock()))
    state.register_kind(stateward.EffectKind("note", Note, lambda note, idempotency_key: 1))
    return state


def _work(state):
    """Writes most kinds of record."""
    memory = state.memory
    memory.put("a", {"n": [1, 2.5, b"x"]}, source="s", ttl="1h", tags=["t"])
    memory.put("gone", 1, source="bad", derived_from=["a"])
    memory.delete("gone")
    memory.revoke_source("bad", reason="wrong")
    memory.expire_source("s", ttl="2h")
    with suppress(stateward.RunPausedError), state.run(series="r") as run:
        run.step("read", lambda: memory.put("b", memory.get_state("a").value, source="s").key)
        run.attach(b"large")
        run.checkpoint({"turns": ["one"]})
        run.propose("post", "note", {"text": "hello"})
        run.checkpoint({"turns": ["one", "two"]})
        run.approval("ship", {"to": "production"})


def _use(store):
    """What a later job does. A fact may be withheld, but the store must serve."""
    with _open(store) as state:
        for key in ("a", "b"):
            with suppress(stateward.StateRefusedError, stateward.StateNotFoundError):
                state.memory.explain(key)
                state.memory.release_state_for_use(key)
        state.memory.list_states()
        state.memory.put("later", 1, source="a source of its own")
        state.gc(older_than=0)
        state.verify()


@cache
def _filled():
    with _open(store := Store()) as state:
        _work(state)
    return store


def frames(data):
    header_line, _, rest = data.partition(b"\n")
    rest = rest.partition(b" ")[2]
    store = Store()
    store.commits["meta"] = _filled().commits["meta"][:]
    store.save("main", 0, b"%b\n%b %b" % (header_line, commit._checksum(header_line, rest), rest))
    with suppress(StatewardError), _open(store) as state:
        state.memory.list_states()
        state.memory.history("a")


def _frame_samples():
    header_line, _, body = _filled().commits["main"][0].split(b"\n", 2)
    return [commit.frame(header_line, body, codec, None) for codec in ("none", "gzip", "zstd")]


def snapshots(data):
    with suppress(StatewardError):
        list(archive.merged("main", [[data], [data]]))


def _snapshot_samples():
    parts = [data.split(b"\n", 2) for data in _filled().commits["main"][:3]]
    return [b"".join(header_line + b"\n" + body for header_line, _, body in parts)]


def proposals(data):
    """Whatever `apply` accepts, it must leave a store that works."""
    with _open(store := Store()) as state:
        rules, caller = Rules(effects=["note"]), stateward.AgentContext()
        for _ in range(2):
            Application(engine_of(state).runs, rules, caller).apply(data, "file")
    _use(store)


def _proposal_samples():
    with tempfile.TemporaryDirectory() as folder:
        with _open(Store(), path := os.path.join(folder, "p.jsonl")) as state:
            _work(state)
        return [Path(path).read_bytes()]


def sync_messages(data):
    """The header, the content and the body, on a line each. A peer with the key sent them."""
    front, content, body = [*data.split(b"\n", 2), b"", b""][:3]
    with suppress(StatewardError):
        messages.open_(data.decode(errors="surrogateescape"), [_KEY])
    with suppress(StatewardError):
        header = messages.decode(front, messages.Header)
        wire = messages.close(header, messages.decode(content, messages.Content), _KEY)
        messages.open_(wire, [_KEY])
    for kind in (messages.Order, messages.Outcome):
        with suppress(StatewardError):
            messages.decode(body, kind)


def _message_samples():
    key, label = keys.identifier(_KEY), messages.Label("i", "t0", "request", 1, 1)
    header = messages.Header("request", "octo/hub", "octo/t0", "x", "workflow_dispatch", 1, 2, key)
    target = Target("octo/t0", commit=Commit("Bump", files={"version": "2"}))
    content = messages.Content(label)
    bodies = [messages.Order(target, 1, "", {}), messages.Outcome("applied", "Done.", {"sha": "1"})]
    opened = [b"\n".join(map(msgspec.json.encode, (header, content, body))) for body in bodies]
    return [*opened, messages.close(header, content, _KEY).encode()]


def configs(data):
    with suppress(StatewardError):
        parsed = config.parse(documents.parse_yaml(data, "file", expand=True), "file")
        for read in (parsed.store_url, parsed.namespace, parsed.keys, parsed.compression):
            read()
        config.section(parsed.proposals, Rules, "proposals")
        settings.load(parsed)


def policies(data):
    with suppress(StatewardError):
        parsed = policy.parse(documents.parse_yaml(data, "file"))
        for key, tags in (("order:1", []), ("other", ["x"]), ("other", [])):
            parsed.rule_for(key, tags).check_value(key, {"n": 1})


def json_values(data):
    try:
        stored = values.dumps(value := documents.parse_json(data, "file"))
    except StatewardError:
        return
    assert repr(values.loads(stored)) == repr(value)


def archives(data):
    mended, at = bytearray(data), len(archive_file._FIRST_LINE)
    with suppress(struct.error):
        while True:
            _, name_bytes, _, data_bytes = archive_file._FRAME.unpack_from(mended, at)
            end = at + archive_file._FRAME.size + name_bytes + data_bytes
            struct.pack_into(">I", mended, end, zlib.crc32(mended[at:end]))
            at = end + 4
    with suppress(StatewardError):
        source = archive_file.ArchiveFile("file", io.BytesIO(mended))
        source._scan()
        copy.check(source)
        copy.copy(source, Store())


def _archive_samples():
    with _open(store := Store()) as state, tempfile.TemporaryDirectory() as folder:
        state.memory.put("a", sha256().hexdigest(), source="s")
        state.gc(older_than=0)
        with archive_file.writing(path := os.path.join(folder, "archive")) as target:
            copy.copy(store, target)
        return [Path(path).read_bytes()]


TARGETS = {
    "commits": (frames, _frame_samples),
    "snapshots": (snapshots, _snapshot_samples),
    "proposals": (proposals, _proposal_samples),
    "messages": (sync_messages, _message_samples),
    "config": (configs, lambda: [_CONFIG]),
    "policy": (policies, lambda: [_POLICY]),
    "json": (json_values, lambda: [b'{"a": [1, -0.0, 1e22, "\\ud800", null], "b": {"$int": "1"}}']),
    "archives": (archives, _archive_samples),
}
"""By name: the target, and what makes its sound samples."""
