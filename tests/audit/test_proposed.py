"""What is said of a read-only job's work that `apply` has held back, or left undone."""

from contextlib import suppress
from pathlib import Path

import pytest
from support.audited import model_call
from support.cli import cli, cli_json
from support.page import visiting, write_config
from support.upkeep import place  # noqa: F401

import stateward

KINDS = """
import stateward
POST = stateward.EffectKind("post", dict, lambda result, idempotency_key: result)
"""


@pytest.mark.parametrize(
    ("result", "rejected", "status"),
    [
        ({"skipped": "the logo, which was too large"}, False, "done"),
        ({"sent": 1}, True, "not_done"),
        ({"rejected": "by the bank"}, False, "done"),
    ],
)
def test_whether_an_effect_was_done_is_not_guessed_from_its_result(result, rejected, status):
    Path("kinds.py").write_text(KINDS)
    write_config(f"proposals: {{{'approve' if rejected else 'effects'}: [post]}}")
    with stateward.open(proposals="p") as state, state.run("r") as run:
        run.propose("post", "post", result)
    if rejected:
        cli("apply", "p", "--kinds=kinds.py", status=75)
        cli("approve", "r", "--reject")
    cli("apply", "p", "--kinds=kinds.py")

    assert [effect["status"] for effect in cli_json("audit", "r")["effects"]] == [status]
    with visiting() as page:
        assert ("Finish effect" in page.get("/run", id="r")) == (status == "done")


@pytest.mark.parametrize("answer", [(), ("--reject",)])
def test_settling_a_proposal_lets_the_run_go_on_and_is_no_resuming(answer):
    Path("kinds.py").write_text(KINDS)
    write_config("proposals: {approve: [post]}")
    with stateward.open(proposals="p") as state, state.run("r") as run:
        run.step("model", model_call, "hi")
        run.propose("post", "post", {})
    cli("apply", "p", "--kinds=kinds.py", status=75)
    cli("approve", "r", *answer)
    [run] = cli_json("runs")
    assert "can go on" in run["message"] and "--abandon" not in run["remedy"]
    cli("apply", "p", "--kinds=kinds.py")

    found = cli_json("audit", "r")
    assert (found["run"]["status"], found["saved"]["input_tokens"]) == ("finished", 0)


def count(name, then=lambda run: None):
    def add():
        found = run.memory.get_state("count")
        run.memory.put("count", [*(found.value if found else ()), name], source=name)

    with (
        suppress(stateward.RunPausedError),
        stateward.open(proposals=f"{name}.jsonl") as state,
        state.run(name) as run,
    ):
        run.step("add", add)
        run.step("later", int)
        then(run)


def refused(then=lambda run: None):
    count("first"), count("r", then)
    cli("apply", "first.jsonl")
    cli("apply", "r.jsonl", status=4)


@pytest.mark.parametrize("is_revoked", [False, True])
def test_facts_that_land_after_their_steps_are_judged_as_they_landed(is_revoked):
    refused(lambda run: run.approval("go", 1))
    assert "was not applied" in cli("approve", "r", status=5).stderr
    cli("apply", "r.jsonl", "--overwrite", "count")
    [fact] = cli_json("audit", "r")["facts"]
    assert (fact["key"], fact["generation"], fact["use"]) == ("count", 2, "wrote")
    if is_revoked:
        cli("source", "revoke", "r")
    cli("approve", "r", status=5 * is_revoked)


@pytest.mark.parametrize("asked", [(), ("--retry",), ("--redo", "later")])
def test_a_run_that_counts_on_refused_facts_is_listed_until_that_is_mended(place, asked):  # noqa: F811
    refused(lambda run: run.ask("Why?"))
    if asked:
        cli("resolve", "r", *asked)
    place.upkeep()
    [listed] = cli_json("runs", "--status", "paused")
    assert (listed["reason"], listed["needs"], listed["due"]) == ("refused", ["paused"], "")
    assert "--overwrite KEY" in place.issue["body"] and "/retry" not in place.issue["body"]
    with visiting() as page:
        assert "facts were refused" in page.get("/run", id="r")

    cli("resolve", "r", "--redo", "start")
    place.upkeep()
    assert place.issue["state"] == "closed"
    assert cli("resume", "--due", "--dry-run").stdout.startswith("r: ")
