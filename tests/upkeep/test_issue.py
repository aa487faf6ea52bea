"""The standing issue, against the strict fake of GitHub."""

import re
from contextlib import suppress
from pathlib import Path

import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt
from support.cli import cli, cli_json
from support.fake_github import Reply
from support.webhook import Webhook

import stateward
from stateward.cli import root
from stateward.upkeep.issue import commands


def deploy(run):
    return run.approval("deploy", {"to": "production"})


def charge(run):
    def pay(amount, *, idempotency_key):
        with open("charges", "a") as charges:
            charges.write(f"{idempotency_key}\n")
        raise TimeoutError

    with suppress(TimeoutError):
        Path("result").write_text(repr(run.effect("charge", pay, 4200)))


def fail(run):
    run.step("divide", lambda: 1 / 0)


def go_on(place, name, main):
    [run] = place.actions.queued()
    assert run.inputs == {"run-id": name}
    place.work(name, main, run=run)


def test_an_idle_round_opens_no_issue_and_writes_nothing(place):
    place.upkeep()
    assert not Path("state.db").exists() or not cli_json("verify")["commits"]
    place.work("a", lambda run: None)
    assert "gc dropped" in place.upkeep().stderr
    before, asked = cli_json("verify")["commits"], len(place.github.requests)
    assert not place.upkeep().output
    assert cli_json("verify")["commits"] == before and len(place.github.requests) - asked == 3
    assert not place.github.issues.issues["octo/app"]
    place.ahead = 8 * 86400
    assert "gc dropped" in place.upkeep().stderr


def test_a_doubt_is_listed_with_what_to_look_up_and_settled_by_one_comment(place):
    place.work("order", charge)
    place.upkeep()
    place.upkeep()
    [key], [id], [announced] = (
        Path("charges").read_text().split(),
        place.ids(),
        place.github.issues.comments,
    )
    for shown in (place.issue["body"], announced["body"]):
        assert all(part in shown for part in ("order", "4200", key, f"/done {id}", "/not-done"))
    assert announced["body"].endswith("@octo") and not place.sent()

    assert "is recorded" in place.answer(f'/done {id} {{"charge": "ch_1"}}')

    go_on(place, "order", charge)
    assert Path("result").read_text() == "{'charge': 'ch_1'}"
    assert (place.status("order"), place.issue["state"]) == ("finished", "closed")
    assert Path("charges").read_text().split() == [key] and key not in place.shown()
    assert re.search(r"'charge', according to 'ann'", cli("logs", "order").stdout)


def test_no_old_edited_or_repeated_comment_settles_a_later_try(place):
    place.work("order", charge)
    place.upkeep()
    [first] = place.ids()
    early = place.say("Looking into it")
    place.answer("/not-done")
    go_on(place, "order", charge)
    late = place.say("/not-done")  # Before the second try is announced.
    place.upkeep()
    [second] = place.ids()
    assert second != first and place.issue["state"] == "open"
    assert "nothing was done" in place.answer(f"/not-done {first}")
    edited = place.say("Hello")
    for comment in place.github.issues.comments:
        if comment["id"] in (early["id"], late["id"], edited["id"]):
            comment.update(body=f"/not-done {second}", updated_at="2999-01-01T00:00:00Z")
    place.upkeep()
    assert "It was edited" in place.github.issues.comments[-1]["body"]
    assert place.ids() == [second] and len(place.sent()) == 1


@pytest.mark.parametrize("method", ["GET", "POST", "PATCH"])
def test_a_round_that_is_cut_off_anywhere_repeats_nothing(place, method):
    def interrupted():
        for skip in range(12):
            place.github.fail(method, "/issues", Reply(422, "Cut off"), skip=skip, after=True)
            result = CliRunner().invoke(root, ["upkeep"], catch_exceptions=False)
            place.github.heal()
            if not result.exit_code:
                return
        raise AssertionError(result.output)

    place.work("order", charge)
    interrupted()
    assert len(place.github.issues.issues["octo/app"]) == len(place.github.issues.comments) == 1
    place.say("/not-done")
    interrupted()
    go_on(place, "order", charge)
    interrupted()
    assert len(place.sent()) == 1 and len(place.ids()) == 1
    assert len(place.github.issues.comments) == 4


def test_only_people_with_write_access_are_obeyed(place):
    place.work("a", deploy)
    place.upkeep()
    assert place.answer("/approve", by="stranger") == place.answer("/approve", by="x[bot]") == ""
    forged = place.github.issues.comments[0]["body"].partition("\n")[0]
    place.say(re.sub(r"keys=\w+", f"keys=answer{next(place.github.ids) + 2}", forged), "stranger")
    assert not place.sent()
    place.say("\r\n/Approve\r\nLooks good\r\n\r\nOn Monday, a bot wrote:\r\n> /reject")
    place.upkeep()
    seen = []
    go_on(place, "a", lambda run: seen.extend([deploy(run), run.approval_comment("deploy")]))
    assert seen == ["ann", "Looks good"]


def test_each_of_the_other_commands(place):
    seen = []

    def rejected(run):
        with pytest.raises(stateward.errors.ApprovalRejectedError, match="too late"):
            deploy(run)

    def ask(run):
        seen.append(run.ask("Which region?"))

    for name, main in (("a", deploy), ("b", deploy), ("q", ask), ("f", fail), ("g", fail)):
        place.work(name, main, ending=("failure",))
    place.upkeep()
    assert len(place.ids()) == 5
    assert "Several entries" in place.answer("/approve")
    place.work("elsewhere", lambda run: None)
    for wrong in ("/approve elsewhere", "/abandon h", "/approve 0123abcd", "/done f", "/answer q"):
        assert "nothing was done" in place.answer(wrong)
    assert not place.sent()
    for text, name, main in (
        ("/reject `a` too late", "a", rejected),
        ("/answer eu-west-1", "q", ask),
        ("/retry f", "f", lambda run: None),
    ):
        assert "is recorded" in place.answer(text)
        go_on(place, name, main)
        assert place.status(name) == "finished"
    place.answer("/abandon g")
    assert seen == ["eu-west-1"] and "Abandoned by ann" in cli("logs", "g").stdout
    place.ahead = 8 * 86400
    assert "nothing was done" in place.answer("/approve b")
    assert "has expired" in place.issue["body"] and len(place.ids()) == 1


def test_a_request_leaves_the_issue_once_it_is_withheld_and_is_not_approved(place):
    cli("state", "save", "target", "--source", "crm", input='"quartz-7731"')
    place.work("a", lambda run: run.approval("go", run.memory.get_state("target").value))
    place.upkeep()
    assert "quartz-7731" in place.shown()
    cli("source", "revoke", "crm")
    assert "nothing was done" in place.answer("/approve")
    assert "quartz-7731" not in place.shown() and "/approve " not in place.issue["body"]
    assert "is recorded" in place.answer("/reject")


def test_a_public_repository_shows_nothing_that_the_key_hides(place, monkeypatch):
    monkeypatch.setenv("STATE_ENCRYPTION_KEY", "k" * 44)
    place.github.issues.about["private"] = False
    place.work("hush-1", charge)
    place.work("hush-2", lambda run: run.approval("hush-name", "hush-action"))
    place.work("hush-3", lambda run: run.ask("hush-question"))
    place.upkeep()
    doubt = place.ids()[2]
    assert "nothing was done" in place.answer(f"/done {doubt} not JSON")
    key = Path("charges").read_text().strip()
    assert not re.search(rf"hush|charge|\b4200\b|{key}", place.shown())
    listed = place.upkeep("--list").stdout
    assert all(part in listed for part in (f"{doubt}  hush-1", "4200", "hush-action"))


@pytest.mark.parametrize("may_be_public", [False, True])
def test_a_public_repository_shows_a_store_with_no_key_only_if_told_to(place, may_be_public):
    if may_be_public:
        Path(".github").mkdir(exist_ok=True)
        Path(".github/stateward.yml").write_text(
            "state_persistence: {encryption: {enabled: false}}"
        )
    place.github.issues.about["private"] = False
    place.work("r", charge)
    place.upkeep()
    assert bool(re.search(r"\b4200\b", place.shown())) == may_be_public


def test_text_from_a_run_stays_text(place):
    text = "```\n@everyone ![x](http://x/) <img>\u202e\n/approve ` ``"
    place.work("a `@b", lambda run: run.approval("x", {"to": text}))
    place.work("q", lambda run: run.ask(text + "x" * 3000))
    place.upkeep()

    for each in (place.issue, *place.github.issues.comments):
        html = MarkdownIt().render(each["body"].partition("\n")[2])
        outside = re.sub(r"(?s)<code.*?</code>", "", html).replace("@octo", "")
        assert not re.search("@|<img|http://x", outside) and "\u202e" not in html


def test_the_issue_is_reopened_or_replaced_and_its_list_is_bounded(place):
    for number in range(22):
        place.work(f"f{number}", fail)
    place.work("a", deploy)
    place.upkeep()
    assert len(place.ids()) == 20 and "3 more runs" in place.issue["body"]
    assert place.issue["body"].index("approval") < place.issue["body"].index("Failed")
    place.issue["state"] = "closed"
    place.upkeep()
    assert place.issue["state"] == "open"
    for number, change in enumerate([{"state": "deleted"}, {"comments": 2400}], 2):
        place.issue.update(change)
        place.upkeep()
        assert (place.issue["number"], len(place.ids())) == (number, 20)


def test_it_mentions_whom_the_config_names_and_tells_the_webhook_once(place):
    with Webhook() as webhook:
        config = f"notify: {{mention: ['@bea', 'x y'], webhook: '{webhook.url}'}}"
        Path(".github/stateward.yml").write_text(config)
        place.work("f", fail)
        place.upkeep()
        place.upkeep()
    assert place.github.issues.comments[0]["body"].endswith("\n@bea")
    assert [body["event"] for body in webhook.bodies] == ["needs_person"]


def test_with_no_issues_the_job_is_red_and_runs_still_go_on(place):
    place.github.issues.about["has_issues"] = False
    place.work("a", deploy)
    place.work("b", lambda run: run.sleep("1h"))
    place.ahead = 3600
    assert "Could not update the issue" in place.upkeep(status=3).stderr
    assert place.sent() == [{"run-id": "b"}]


@pytest.mark.parametrize(
    ("body", "parsed"),
    [
        ("`/done 1234abcd`", ("done", "1234abcd")),
        ("\ufeff /NOT DONE ", ("not-done", "")),
        ("/not_done\u00a01234abcd", ("not-done", "1234abcd")),
        ("/answer a\r\nb", ("answer", "a\nb")),
        ("/done-ish", None),
        ("> /approve", None),
        ("Do not /approve", None),
    ],
)
def test_a_command_is_read_as_people_type_it(body, parsed):
    assert commands.parse(body) == parsed


def test_a_request_that_expires_while_it_is_listed_takes_a_retry(place):
    place.work("r", lambda run: run.approval("go", 1, expires="1d"))
    place.upkeep()
    place.ahead = 2 * 86400
    place.upkeep()

    assert "/approve" not in place.shown()
    assert "is recorded" in place.answer(f"/retry {place.ids()[0]}")
    assert len(place.sent()) == 1
