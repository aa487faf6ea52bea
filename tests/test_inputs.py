"""What users type means what they meant, or is refused with its cause."""

import io
import json
from pathlib import Path

import pytest
from support.cli import cli
from support.settings import configure

import stateward
from stateward import InvalidInputError, config
from stateward._util.clock import seconds
from stateward._util.documents import parse_json, parse_yaml
from stateward.agent.task import load_task
from stateward.agent.tools.files import lines
from stateward.cli.commands.wrap import _standard_input
from stateward.memory import policy
from stateward.sync import Plan, settings

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]


def saved(name, text, encoding="utf-8"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(("\ufeff" * (encoding == "utf-16-be") + text).encode(encoding))
    return name


def target(text):
    indented = text.replace("\n", "\n    ")
    plan = f"targets:\n  a:\n    repository: o/a\n    {indented}\n"
    return Plan.read(saved("plan.yml", plan)).checked().targets["a"]


def rules(text):
    return policy.parse(parse_yaml(f"rules: [{text}]", "the file")).rules


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("encryption:\n    kms_key: ${{ secrets.KEY }}", "line 3, uses .* only a workflow file"),
        ("namespace: team-${{github.repository}}", "only a workflow file"),
        ("namespace: ${TEAM:-all}", "nothing can fill in"),
        ("namespace: team-$GITHUB_REPOSITORY", "name a variable"),
        ("namespace: '%TEAM%'", "name a variable"),
        ("namespace: $(whoami)", "name a variable"),
        ("namespace: {{ team }}", "Quote it"),
        ("encryption: {kms_key: $STATE_ENCRYPTION_KEY}", "name a variable"),
        ("encryption: {kms_key: secrets.KEY}", "would become the key"),
        ("encryption: {kms_key: STATE_ENCRYPTION_KEY}", "would become the key"),
        ("encryption: {enabled: }", "`enabled` has no value"),
        ("engine:\xa0git\n  namespace: a", "no-break space"),
        ("engine:\xa0git", "no-break space"),
        ("engine:", "`engine` has no value"),
        ("external: {type: redis, namespace: }", "`namespace` has no value"),
        ("engine: git\n  external: {url: 'git+file:///x'}", "two stores"),
        ("engine: sqlite\n  external: {type: redis}", "two stores"),
        ("checkpoint_interval: 1M", "minutes or months"),
    ],
)
def test_a_config_is_refused_with_its_cause(text, why):
    configure(f"state_persistence:\n  {text}\n")
    with pytest.raises(InvalidInputError, match=why):
        config.load()


@pytest.mark.parametrize("name", ["NO", "on", "2.10", "2.1", "1e3", "007", "2026-03-01", "="])
def test_where_text_is_wanted_it_is_as_typed(name):
    configure(f"state_persistence:\n  namespace: {name}\n  encryption: {{enabled: No}}\nstate:\n")
    loaded = config.load().state_persistence
    assert (loaded.namespace, type(loaded.namespace)) == (name, str)
    assert loaded.encryption.enabled is False


def test_a_commands_own_variables_and_an_escape_stay_text():
    configure("sync: {commands: {a: {run: 'sh -c \"echo $HOME $${PATH}\"'}}}")
    assert settings.load(config.load()).commands["a"].run == 'sh -c "echo $HOME ${PATH}"'


@pytest.mark.parametrize("text", ["targets: service-*", "targets: o/*.git", "branches: main, v*"])
def test_sync_settings_that_match_nothing_are_refused(text):
    configure(f"sync:\n  {text}")
    with pytest.raises(InvalidInputError, match=r"matches no repository|no brackets"):
        settings.load(config.load())


def test_two_configs_are_refused():
    configure("state: {}")
    saved(".github/stateward.yaml", "policy: {}")
    with pytest.raises(InvalidInputError, match="Keep only one"):
        config.load()


@pytest.mark.parametrize("spelling", ["6 M", "1m15d", "1m30m"])
def test_an_m_that_may_be_months_is_refused(spelling):
    with pytest.raises(InvalidInputError):
        seconds(spelling)
    assert seconds("1H30M") == seconds("PT90M") == 5400


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("state: {version: 2.10}", '"2.10" for the text, or 2.1 for the number'),
        ("state: [NO]", '"NO" for the text, or false'),
        ("state: {sha: 1234e56}", "two ways"),
        ("state: 0.12345678901234567891", "two ways"),
        ("commit:\n  message: m\n  files:\n    a.py:", "'a.py' has nothing after it"),
        ("commit:\n  message: Fix #12\n  generate: g", "line 5, YAML takes the #"),
        ("needs: b, c", "no brackets"),
        ("on_moved:", "has no value"),
    ],
)
def test_a_plan_is_refused_with_its_cause(text, why):
    with pytest.raises(InvalidInputError, match=why):
        target(text)


def test_a_plan_keeps_what_was_typed():
    read = target(
        "commit: {message: 2.10, files: {VERSION: 2.10, 3.10: no, empty: '', gone: null}}\n"
        "state: {on: '2.10', small: 0.00001, whole: 3.0, wide: 1.5e+3, ok: true, none: }"
    )
    assert read.commit.message == "2.10"
    assert read.commit.files == {"VERSION": "2.10", "3.10": "no", "empty": "", "gone": None}
    assert json.dumps(read.state) == (
        '{"on": "2.10", "small": 1e-05, "whole": 3.0, "wide": 1500.0, "ok": true, "none": null}'
    )


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("{keys: 'a:*, b:*'}", "no brackets"),
        ("{keys: ['a:*,b:*']}", "several"),
        ("{keys: 'a:* b:*'}", "several"),
        ("{keys: 'a:[0-9]*'}", "syntax"),
        ("{keys: 'a:{id}'}", "syntax"),
        ("{keys: 'a:.*'}", "syntax"),
        ("{keys: 'a|b'}", "syntax"),
        ("{keys: a, readers: ['*', '!intern']}", "syntax"),
        ("{keys: 'order:'}", "add \\*"),
        ("{keys: ''}", "empty"),
        ("{keys: [], tags: t}", "matches nothing"),
        ("{tags: 'pii*'}", "not patterns"),
        ("{keys: a, tier: }", "`tier` has no value"),
        ("{keys: a, tier: null}", "empty `tier`"),
        ("{keys: , tags: t}", "empty `keys`"),
        ("{keys: a, tier: degradable, default: no}", "two ways"),
        ("{keys: a, quota: {max_keys: 1.000}}", "two ways"),
        ("{keys: a, rate: {limit: 1, per: 0}}", "above 0"),
        ("{keys: a, schema: {enum: [yes, no]}}", "two ways"),
        ("{keys: a, schema: {items: {maxlength: 3}}}", "Write `maxLength`"),
        ("{keys: '*', tier: critical}, {keys: 'pay:*', readers: b}", "rule 1 matches first"),
    ],
)
def test_a_rule_that_would_guard_nothing_is_refused(text, why):
    with pytest.raises(InvalidInputError, match=why):
        rules(text)


def test_unusual_rules_that_mean_one_thing_are_kept():
    first, second = rules(
        "{keys: ['items[0]', 'conf.*', 'my notes/*'], readers: 'dependabot[bot]', ttl: 1.50},"
        "{keys: '*', schema: {maximum: 2.50, title: t, properties: {maxlength: {}}}, writers: no}"
    )
    assert all(first.covers(key, ()) for key in ("items[0]", "conf.a", "my notes/b"))
    assert (second.schema["maximum"], second.writers, seconds(first.ttl)) == (2.5, ["no"], 1.5)


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("instructions: List ${HOME}.", "not filled in there"),
        ("instructions: Read ${{ github.event.issue.body }}", "only a workflow file"),
        ("instructions: x\nreply: See ${HOME}", "not filled in there"),
        ("instructions: x\nevents: [issue]", "Choose among"),
        ("instructions: x\nevents: [issues.created]", "opened"),
        ("instructions: x\nevents: [push.main]", "push alone"),
        ("instructions: x\ntools: read_file, comment", "no brackets"),
        ("instructions: x\nmemory: {read: 'notes:*'}", "leave the \\* out"),
    ],
)
def test_a_task_is_refused_with_its_cause(text, why):
    with pytest.raises(InvalidInputError, match=why):
        load_task(saved("task.yml", text))


def test_a_tasks_settings_take_variables_and_its_instructions_stay_text(monkeypatch):
    monkeypatch.setenv("MODEL", "a:b")
    text = "instructions: $HOME $${HOME} ${a.b}\nmodel: ${MODEL}\nevents: repository_dispatch.x"
    task = load_task(saved("task.yml", text))
    assert (task.instructions, task.model) == ("$HOME ${HOME} ${a.b}", "a:b")


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_file_from_windows_reads_like_any_other(encoding):
    saved("memory/a.md", "Zoë\r\nb\r\n", encoding)
    saved("memory/b.json", '"Zoë"\r\n', encoding)
    saved(".github/stateward.yml", "# Zoë\r\nstate: {}\r\n", encoding)
    cli("import", "memory", "--source", "s")
    cli("state", "save", "c", "memory/b.json", "--source", "s")
    loaded = [json.loads(cli("state", "load", key).stdout) for key in ("a.md", "b.json", "c")]
    assert loaded == ["Zoë\nb\n", "Zoë", "Zoë"]
    assert list(lines(Path("memory/a.md"))) == ["Zoë", "b"]
    before = Path(".github/stateward.yml").read_bytes()
    cli("init", "--action", "o/s@v1")
    assert Path(".github/stateward.yml").read_bytes().startswith(before)
    assert config.load().state_persistence.engine == "git"


def test_a_file_that_is_not_text_is_imported_whole():
    Path("a.bin").write_bytes(data := b"\xff\xfe\0\0\r\0\n\0")
    assert "kept as bytes" in cli("import", "a.bin", "--source", "s").stderr
    with stateward.open() as state:
        assert state.memory.get_state("a.bin").value == data


@pytest.mark.parametrize("number", ["0.12345678901234567891", "9007199254740993.0", "1e-400"])
def test_a_decimal_is_not_rounded(number):
    save = ("state", "save", "k", "--source", "s")
    assert "would be rounded" in cli(*save, input=f"[{number}]", status=2).stderr
    cli(*save, input="[19.90, 1E3, 0.30000000000000004]")
    assert json.loads(cli("state", "load", "k").stdout) == [19.9, 1000, 0.1 + 0.2]


@pytest.mark.parametrize(
    "flag",
    [("--tag", "a,b"), ("--namespace", ""), ("--config", ""), ("--ttl", ""), ("--ttl", "1M")],
)
def test_a_flag_that_would_be_misread_saves_nothing(flag):
    cli("state", "save", "k", "--source", "s", *flag, input="1", status=2)
    cli("state", "load", "k", status=3)


def test_a_skip_that_names_no_proposed_key_applies_nothing():
    with stateward.open(proposals="proposals.jsonl") as state:
        state.memory.put("a", 1, source="s")
    assert "'a,b'" in cli("apply", "proposals.jsonl", "--skip", "a,b", status=2).stderr
    cli("state", "load", "a", status=3)


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (" \r\n", "it is empty"),
        ("```json\n{}\n```", "line 1 has a Markdown fence"),
        ('{\n// why\n"a": 1}', "line 2 has a comment"),
        ("[1,\n]", "comma"),
        ('"Zo\udceb"', "not UTF-8"),
    ],
)
def test_json_is_refused_with_its_cause(text, why):
    with pytest.raises(InvalidInputError, match=why):
        parse_json(text, "--result")


def test_an_empty_plan_or_task_is_called_that():
    for read in (Plan.read, load_task):
        with pytest.raises(InvalidInputError, match="is empty"):
            read(saved("a.yml", "# To do.\n"))


def test_json_in_an_argument_may_bring_its_files_mark():
    assert parse_json('\ufeff{"name": "Zoë"}\r', "--result") == {"name": "Zoë"}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_piped_prompt_reaches_the_agent_as_utf_8(encoding, monkeypatch):
    data = Path(saved("prompt.md", "Fix the café.", encoding)).read_bytes()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert _standard_input(is_needed=True) == "Fix the café.".encode()


def test_a_key_from_a_file_with_a_mark_is_the_same_key(monkeypatch):
    key = "dGhpcyBpcyBhIG1hZGUtdXAga2V5IQ=="
    monkeypatch.setenv("STATE_ENCRYPTION_KEY", f"\ufeff{key}\r\n")
    with monkeypatch.context() as marked:
        marked.setattr(config.Config, "keys", lambda self: [f"\ufeff{key}"])
        with stateward.open("sqlite:///marked.db") as state:
            state.memory.put("a", 1, source="s")
    with stateward.open("sqlite:///marked.db") as old, stateward.open() as new:
        old.memory.put("b", 2, source="s")
        new.memory.put("a", old.memory.get_state("a").value, source="s")
    monkeypatch.setenv("STATE_ENCRYPTION_KEY", key)
    with stateward.open() as state:
        assert state.memory.get_state("a").value == 1
