"""The real Claude Code under `stateward wrap`, beyond what all four agents must pass."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest
from support.coding import CLAUDE, mcp, shell
from support.coding.contract import Relay
from support.git import git

from stateward.engine import Engine

POST = "gh pr comment 1 --body Done"
SERVER = Path(__file__).parents[1] / "support" / "coding" / "mcp_server.py"
WORK = [
    shell("echo one >> log; mkdir -p build; echo made > build/out"),
    [shell("echo two >> log; git add log; git commit -qm Two"), shell(POST), shell("mark 2")],
    shell("echo three >> log; mark 3"),
    "All done.",
]


def wrap(*flags, ours=(), prompt="Go."):
    return ["stateward", "wrap", "--run", "r", *ours, "--", *CLAUDE.command(prompt, *flags)]


def stateward(runner, *words, **options):
    return runner.run(["stateward", *words], **options).stdout


def kill_before(world, turn):
    Relay(world, wrap()).kill_before(turn)


def told(world):
    """All that the model was sent in its last request."""
    return "\n".join(text for _, text in world.model.requests[-1].messages)


def assert_whole(world, runner):
    assert (runner.checkout / "log").read_text() == "one\ntwo\nthree\n"
    assert git(runner.checkout, "log", "--format=%s").split() == ["Two", "Change"]
    assert world.effects == [POST]


def test_an_effect_that_is_reworded_after_a_kill_is_refused_once(world):
    world.model.script = [[shell(POST), shell("mark 1")]]
    world.during("mark 1", world.kill)
    world.runner().run(wrap(), status=137)
    world.model.script = [shell("gh pr comment 1 --body Finished"), shell("gh pr close 1"), "Done."]
    world.runner().run(wrap())
    assert POST in json.dumps(world.model.requests[1].body)
    refusal = world.model.requests[-1].results[0]
    assert POST in refusal
    assert "comment-1" in refusal
    assert world.effects == [POST, "gh pr close 1"]


def test_an_effect_in_doubt_that_was_not_done_is_performed(world):
    world.model.script = WORK
    world.during(POST, world.kill)
    world.runner().run(wrap(), status=137)
    (runner := world.runner()).run(wrap(), status=75)
    stateward(runner, "resolve", "r", "--not-done")
    world.effects.clear()
    runner.run(wrap())
    assert_whole(world, runner)


def test_wrap_alone_is_killed_and_goes_on_in_the_same_checkout_with_the_same_log(world):
    slow = "test -e /tmp/lock || flock /tmp/lock sh -c 'kill -9 $(cat /tmp/pid); sleep 200'"
    world.model.script = [*WORK[:2], shell(f"echo three >> log; {slow}"), "All done."]
    command = shlex.join(wrap("--output-format=stream-json", "--verbose"))
    script = f"""{command} > out & echo $! > /tmp/pid; wait
        flock -w 60 /tmp/lock true && {command} | tee out"""
    job = (runner := world.runner()).run(["sh", "-c", script])
    assert_whole(world, runner)
    assert "All done." in job.stdout
    assert (runner.checkout / "out").read_text() == job.stdout


def test_an_edit_that_the_user_made_after_the_interruption_is_not_destroyed(world):
    world.model.script = [WORK[0], shell("echo half >> log; mark 2; sleep 200")]
    world.during("mark 2", world.terminate)
    runner = world.runner()
    runner.run(wrap(), status=143)
    (runner.checkout / "log").write_text("mine\n")
    assert "'log'" in runner.run(wrap(), status=75).stderr
    assert (runner.checkout / "log").read_text() == "mine\n"


def test_a_compacted_conversation_resumes_compacted_and_the_logs_show_it_all(world):
    world.model.script = [WORK[0], shell("true"), shell("true"), *WORK[1:]]
    world.model.tokens[3] = 990_000
    kill_before(world, 5)
    world.runner().run(wrap(), status=137)
    summaries = len(world.model.asides)
    (last := world.runner()).run(wrap())
    assert world.model.asked() == [1, 2, 3, 4, 5, 5, 6]
    assert len(world.model.asides) == summaries
    assert "So far:" in told(world)
    assert_whole(world, last)
    shown = ("attempt 2", "turn#4", "calls 'Bash'", "100 in", "gh pr comment")
    for command in ("logs", "audit"):
        text = stateward(last, command, "r")
        assert [it for it in (*shown, "--body") if it in text] == list(shown)
    assert POST in stateward(last, "logs", "r", "--values")


def test_an_mcp_tool_is_an_effect_unless_it_is_marked_read_only(world):
    server = {"forum": {"command": sys.executable, "args": [str(SERVER)]}}
    command = wrap(f"--mcp-config={json.dumps({'mcpServers': server})}")
    world.model.script = [[mcp("post", text="hi"), mcp("look", text="x")], "Done."]
    world.during("mark x", world.kill)
    world.runner().run(command, status=137, env={"ENABLE_TOOL_SEARCH": "false"})
    world.runner().run(command, env={"ENABLE_TOOL_SEARCH": "false"})
    assert (world.effects, world.marks) == (["gh hi"], ["mark x", "mark x"])
    assert "comment-1" in world.model.requests[-1].results[0]


def test_the_users_own_hooks_settings_and_permissions_stay(world):
    def hook(name):
        return {"hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": name}]}]}}

    runner = world.runner()
    (runner.home / ".claude").mkdir()
    (runner.home / ".claude" / "settings.json").write_text(json.dumps(hook("mark user")))
    settings = json.dumps(hook("mark flag") | {"env": {"WORD": "kept"}})
    world.model.script = [shell(POST), shell("printenv WORD"), "Done."]
    flags = ["--settings", settings, "--output-format=stream-json", "--verbose"]
    flags += ["--allowedTools", "Bash(printenv *)"]
    job = runner.run(["stateward", "wrap", "--run=r", "claude", *flags, "-p"], input="From a pipe")
    assert job.stdout.count('"hook_started"') == 2
    assert json.loads(job.stdout.splitlines()[-1])["result"] == "<main:3> Done."
    assert "From a pipe" in told(world)
    assert sorted(world.marks) == ["mark flag", "mark user"]
    assert (world.effects, world.model.requests[-1].results[1]) == ([], "kept")
    assert not git(runner.checkout, "status", "--porcelain", "--ignored")


def test_a_version_whose_hooks_never_fire_is_refused_before_the_model_is_asked(world):
    deaf = world.shared / "deaf" / "claude"
    deaf.parent.mkdir()
    deaf.write_text('#!/bin/sh\nCLAUDE_CODE_SIMPLE=1 exec claude "$@"\n')
    deaf.chmod(0o755)
    job = world.runner().run(["stateward", "wrap", "--run=r", deaf, "-p", "Go."], status=5)
    assert "did not run Stateward's hooks" in job.stderr
    assert world.model.requests == []


@pytest.mark.parametrize("fault", ["taken over", "hook cannot reach wrap"])
def test_the_agent_is_stopped_when_an_intent_cannot_be_recorded(world, fault):
    if fault == "taken over":
        world.model.script, status = [shell("true"), shell(POST), "Done."], 4
        world.model.before(2, lambda: stateward(world.runner(), "resolve", "r", "--abandon"))
    else:
        world.model.script = [shell("rm /tmp/stateward-*/address"), shell(POST), "Done."]
        status = 143
    world.runner().run(wrap(), status=status)
    assert world.effects == []
    assert 3 not in world.model.asked()


def test_secrets_stay_out_of_the_store_and_the_key_out_of_the_agent(world):
    token, shape = 'Zq8"x-41-first-value', "ghp_" + "a1B2" * 9
    show = f"printenv API_TOKEN; printf '\\n%s%s\\n' ghp_ {shape[4:]}"
    world.model.script = [shell(show), shell(f"{POST}; {show}"), "Done."]
    kill_before(world, 3)
    world.runner().run(wrap(), status=137, env={"API_TOKEN": token})
    copy = stateward(world.runner(), "logs", "r", "--values", "--json") + stored(world)
    assert "first-value" not in copy
    assert shape not in copy
    world.runner().run(wrap(), env={"API_TOKEN": 'Zq8"x-42-second-value'})
    assert world.model.requests[-1].results[0] == 'Zq8"x-42-second-value\n\n[secret not stored]'

    key = "5f" * 16 + "a7" * 16
    look = "env; cat /proc/2/environ"  # That is `wrap`.
    world.model.script = [shell(look), "Done."]
    sealed = {"STATE_ENCRYPTION_KEY": key, "STATEWARD_STORE": f"{world.store}.sealed"}
    world.runner().run(wrap(), env=sealed)
    seen = world.model.requests[-1].results[0]
    assert "ANTHROPIC_BASE_URL" in seen
    assert "Permission denied" in seen
    assert key not in seen


def stored(world):
    import stateward

    with stateward.open(world.store) as state:
        attempt = state._engine.runs.read("r")
        records = [r.encode() for commit in attempt.stream.history() for r in commit.records]
        return repr([*records, *map(attempt.fetch, attempt.fold.attachments)])


def test_a_read_only_job_keeps_its_turns_as_proposals_and_has_no_effect(world):
    world.model.script, world.model.quota = WORK, 2
    runner = world.runner()
    stateward(runner, "state", "save", "k", "--source", "s", input="1")
    runner.run(wrap(), status=1, env={"STATEWARD_PROPOSALS": world.shared / "1.jsonl"})
    world.model.quota = None
    stateward(runner, "logs", "r", status=3)
    stateward(world.runner(), "apply", world.shared / "1.jsonl")
    (last := world.runner()).run(wrap(), env={"STATEWARD_PROPOSALS": world.shared / "2.jsonl"})
    assert world.model.asked() == [1, 2, 3, 3, 4]
    assert (last.checkout / "log").read_text() == "one\ntwo\nthree\n"
    assert world.effects == []
    assert "this job is read-only" in told(world)


def test_another_prompt_pauses_the_run(world):
    world.model.script, world.model.quota = WORK, 1
    world.runner().run(wrap(), status=1)
    world.model.quota, runner = None, world.runner()
    assert "--redo 'prompt#1'" in runner.run(wrap(prompt="Other."), status=75).stderr
    stateward(runner, "resolve", "r", "--redo", "prompt#1")
    runner.run(wrap(prompt="Other."))
    assert world.model.asked() == [1, 2, 1, 2, 3, 4]
    assert_whole(world, runner)


def test_it_can_be_a_step_of_a_script_and_go_on_with_an_earlier_steps_conversation(world):
    turn = shell(f"echo turn >> log; git add log; git commit -qm x; {POST}")
    world.model.script = [turn, "Done.", turn, shell("echo more >> log; mark 4"), "Done."]
    agent = "stateward wrap --step {0} -- claude --dangerously-skip-permissions -p {0}"
    steps = ["stateward step open --effect -- gh open", agent.format("one"), "mark between"]
    steps += [agent.format("two") + " -c", "stateward step close --effect --finish -- gh close"]
    script, run = ["sh", "-ec", "\n".join(steps)], {"STATEWARD_RUN": "r"}
    world.during("mark between", world.kill)
    world.runner().run(script, status=137, env=run)
    world.during("mark 4", Relay(world, script).once_stored("[two]/turn", world.kill))
    (last := world.runner()).run(script, status=137, env=run)
    last.run(script, env=run)
    assert world.model.asked() == [1, 2, 3, 4, 4, 5]
    assert world.effects == ["gh open", POST, POST, "gh close"]
    assert (last.checkout / "log").read_text() == "turn\nturn\nmore\n"


def test_an_effect_that_outlasts_its_time_limit_is_open_until_it_ends(world):
    slow = shell(f"{POST}; until [ -e /tmp/go ]; do sleep 0.1; done", timeout=100)
    world.model.script = [slow, shell("mark 2")]
    world.during("mark 2", world.kill)
    world.runner().run(wrap(), status=137)
    assert "in doubt" in world.runner().run(wrap(), status=75).stderr
    stateward(world.runner(), "resolve", "r", "--not-done")
    world.model.script = [slow, shell("touch /tmp/go"), "Waiting.", "Done."]
    world.runner().run(wrap())


def test_a_turn_that_pushed_is_redone_on_a_clone_of_that_with_each_result_as_it_was(world):
    push, fail = shell("git commit -qam One && git push -q"), f"{POST}; echo bad >&2; exit 3"
    world.model.script = [
        shell("echo one >> README.md"),
        [push, shell(fail), shell("mark 2")],
        "Done.",
    ]
    world.during("mark 2", world.kill)
    world.runner().run(wrap(), status=137)
    pushed = git(world.origin, "log", "--format=%H")
    (last := world.runner()).run(wrap())
    assert git(last.checkout, "log", "--format=%H") == pushed
    assert not git(last.checkout, "status", "--porcelain")
    assert world.model.requests[-1].results[2] == "Exit code 3\ncomment-1\nbad"
    assert world.effects == [POST]


def test_memory_is_offered_and_a_revocation_reaches_the_conversation(world):
    runner, command = world.runner(), wrap(ours=["--memory"], prompt="Fix the deploy.")
    stateward(runner, "state", "save", "deploy", "--source", "ada", input='"Deploys need a VPN."')
    save = mcp("__save", key="fix", value="Turned it on.", source="agent")
    world.model.script = [shell("true"), save, shell(POST), "Done."]
    loaded = {"ENABLE_TOOL_SEARCH": "false", "STATEWARD_ENCODER": "off"}
    kill_before(world, 2)
    world.runner().run(command, status=137, env=loaded)
    assert "Deploys need a VPN." in json.dumps(world.model.requests[0].body)

    def revoke():
        assert "Turned it on." in stateward(runner, "state", "load", "fix")
        stateward(runner, "source", "revoke", "ada")

    world.model.before(3, revoke)
    assert "--redo 'seen#1'" in world.runner().run(command, status=75, env=loaded).stderr
    assert world.effects == []
    stateward(runner, "state", "load", "fix", status=5)
    assert "a VPN" in stored(world)
    stateward(runner, "state", "erase", "deploy")
    assert "a VPN" not in stored(world)
    world.runner().run(command, env=loaded)
    assert "a VPN" not in json.dumps(world.model.requests[-1].body)


def test_with_no_quota_for_its_first_turn_a_run_makes_no_progress_and_can_start_again(world):
    world.model.script, world.model.quota, runner = WORK, 0, world.runner()
    for _ in range(2):
        runner.run(wrap("--session-id=11111111-1111-4111-8111-111111111111"), status=1)
    assert world.model.asked() == [1, 1]
    assert stateward(runner, "logs", "r").count("Finish step") == 1
    assert "unavailable" in stateward(runner, "runs")


def test_an_agent_whose_transcript_never_shows_its_turns_is_stopped(world):
    forgetful = world.shared / "forgetful" / "claude"
    forgetful.parent.mkdir()
    forgetful.write_text('#!/bin/sh\nexec claude --no-session-persistence "$@"\n')
    forgetful.chmod(0o755)
    world.model.script = [shell("true")] * 9
    job = world.runner().run(["stateward", "wrap", "--run=r", forgetful, *wrap()[6:]], status=5)
    assert "does not show its turns" in job.stderr
    assert world.model.asked() == [1, 2, 3, 4, 5]


def test_the_manuals_commands_work(world):
    page = (Path(__file__).parents[2] / "docs" / "wrap.md").read_text()
    start, settle = (re.search(rf"^stateward {it} .*", page, re.M)[0] for it in ("wrap", "resolve"))
    start = ["sh", "-c", f"{start} --dangerously-skip-permissions"]
    world.model.script = [shell(f"touch made; {POST}"), "Done."]
    world.during(POST, world.kill)
    world.runner().run(start, status=137)
    world.runner().run(["sh", "-c", settle])
    world.runner().run(start)
    assert world.model.requests[-1].results[0].count("#issuecomment-1\n(Stateward: what") == 1


def test_erasing_a_fact_reaches_a_prompt_that_a_script_made_of_it(world):
    world.model.script, runner = ["Done."], world.runner()
    stateward(runner, "state", "save", "task", "--source", "ada", input='"call quill"')
    text = 'stateward wrap -- claude -p "$(stateward state load task)"; true'
    runner.run(["sh", "-ec", text], env={"STATEWARD_RUN": "r"})
    assert "call quill" in stored(world)
    stateward(runner, "state", "erase", "task")
    assert "call quill" not in stored(world)


def test_a_job_that_writes_to_the_store_comes_back_to_its_own_run_and_can_be_restarted(world):
    def job(place, attempt):
        names = {"ACTIONS": "true", "RUN_ID": 5, "RUN_ATTEMPT": attempt, "JOB": "fix"}
        names["WORKFLOW_REF"] = "octo/app/.github/workflows/fix.yml@refs/heads/main"
        env = {f"GITHUB_{name}": value for name, value in names.items()}
        env["ACTIONS_ORCHESTRATION_ID"] = f"plan{attempt}.fix.{place}"
        world.runner().run(["stateward", "wrap", "--series", "n", *wrap()[4:]], env=env)

    world.model.script = [shell(POST), "All done."]
    job("eu", 1), job("us", 2), job("eu", 2)
    assert world.effects == [POST, POST]
    with Engine(world.store) as engine:
        assert engine.runs.read("n-1").fold.origin.payload.workflow == "fix.yml"
