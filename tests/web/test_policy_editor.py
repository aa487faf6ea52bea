import os
from pathlib import Path

import pytest
from support.cli import cli, cli_json
from support.page import CONFIG, furnish, visiting, write_config

SECTION = CONFIG[CONFIG.index("policy:") : CONFIG.index("\n# Alerts")]
ADDED = "    - keys: order:* # new: Zoë\n      readers: [billing]\n"
FILE = Path(".github/stateward.yml")


def submit(visitor, text, status=200, action="save", version=None):
    version = version or visitor.get("/policy").field("version")
    sent = text.replace("\n", "\r\n")  # As a browser sends it.
    return visitor.post("/policy", status, text=sent, version=version, action=action)


@pytest.mark.parametrize(
    "saved_as",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: f"---\n{text}...\n".encode(),
        lambda text: text[text.index("policy:") :].encode("utf-8-sig"),
    ],
)
def test_saving_changes_only_the_edited_lines(saved_as):
    write_config(saved_as(CONFIG)).chmod(0o640)
    with visiting() as visitor:
        page = visitor.get("/policy")
        assert SECTION in page.text.replace("\r", "")
        assert "retention_steps" not in page.html and "Alerts" not in page.html
        submit(visitor, SECTION + ADDED)
    assert FILE.read_bytes() == saved_as(CONFIG.replace(SECTION, SECTION + ADDED))
    assert (FILE.stat().st_mode & 0o777, os.listdir(FILE.parent)) == (0o640, [FILE.name])


@pytest.mark.parametrize("before", [None, "", "# Empty so far.", "state:\n  retention_steps: 2"])
def test_a_first_policy_is_added_at_the_end(before):
    if before is not None:
        write_config(before)
    with visiting() as visitor:
        submit(visitor, SECTION)
    assert FILE.read_text() == (f"{before}\n" if before else "") + SECTION


def test_a_preview_names_each_reader_that_is_affected_and_saves_nothing():
    furnish()
    with visiting() as visitor:
        page = submit(visitor, SECTION.replace("[payroll]", "[audit]"), action="preview")
        assert "1 of 7 facts would change verdict" in page
        assert "payroll:adapayrollreleaseddenied payroll:adaauditdeniedreleased" in repr(page)
        page = submit(visitor, SECTION.replace("conflict: hold", "ttl: 1h"), action="preview")
        assert "0 of 7 facts would change verdict. Another 1 " in page
    assert FILE.read_text() == CONFIG


def test_a_saved_policy_binds_the_page_and_the_command_line_and_is_audited():
    furnish()
    with visiting() as visitor:
        assert "2 x road" in visitor.get("/fact", key="order:1042:label")
        submit(visitor, SECTION + ADDED)
        assert "2 x road" not in visitor.get("/fact", key="order:1042:label")
    assert any("policy_saved" in entry["summary"] for entry in cli_json("audit")["timeline"])
    cli("state", "load", "order:1042:label", status=5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("policy:\n  rules:\n\t- keys: a\n", "line 7"),
        ("policy:\n  rules:\n    - keys: a\n      raeders: [b]\n", "unknown key `raeders`"),
        ("policy:\n  rules:\n    - tier: critical\n", "needs `keys` or `tags`"),
        ("policy:\n  rules:\n    - keys: ${NOT_SET}\n", "NOT_SET"),
        ("policy:\nagent: {}\n", "Only the `policy:` section"),
        ("policy: {}\n" + "#" * 1_000_000, "over 1,000,000 bytes"),
    ],
    ids=lambda text: text[-20:],
)
def test_an_invalid_policy_is_not_saved_and_not_lost(text, message):
    write_config()
    with visiting() as visitor:
        page = submit(visitor, text, 400)
    assert message in page and text in page.text.replace("\r", "")
    assert FILE.read_text() == CONFIG


def test_an_edit_made_elsewhere_is_not_overwritten():
    write_config()
    with visiting() as visitor:
        version = visitor.get("/policy").field("version")
        write_config(theirs := CONFIG.replace("[payroll]", "[hr]"))
        assert "changed elsewhere" in submit(visitor, SECTION + ADDED, 409, version=version)
        assert FILE.read_text() == theirs
        write_config(theirs := CONFIG.replace("steps: 5", "steps: 9"))
        submit(visitor, SECTION + ADDED, version=version)
        assert FILE.read_text() == theirs.replace(SECTION, SECTION + ADDED)


def test_a_broken_policy_denies_until_it_is_mended_in_the_editor():
    furnish()
    with visiting() as visitor:
        write_config(CONFIG.replace("conflict:", "conflcit:"))
        assert "The policy is invalid" in visitor.get("/fact", 403, key="payroll:ada")
        assert "conflcit" in visitor.get("/policy")
        assert "7 of 7 facts" in submit(visitor, SECTION, action="preview")
        submit(visitor, SECTION)
        visitor.get("/facts")


def test_a_config_that_is_broken_or_gone_lifts_no_rule():
    furnish()
    with visiting() as visitor:
        write_config("policy: [")
        assert "stateward.yml, line 1" in visitor.get("/fact", 400, key="payroll:ada")
        FILE.unlink()
        assert "Cannot read" in visitor.get("/fact", 400, key="payroll:ada")
