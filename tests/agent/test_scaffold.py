import pytest
import yaml
from support.act import lint
from support.agents import write

from stateward import config
from stateward.agent import scaffold
from stateward.agent.task import Settings, load_task
from stateward.agent.tools import tools_for
from stateward.proposals.checks import Rules

ACTION = "octo/stateward@" + "a" * 40


@pytest.mark.parametrize("public", [False, True])
def test_the_files_load_and_pass_the_linters(public):
    files = {}
    for task in scaffold.TASKS:
        files |= scaffold.files(task, action=ACTION, public=public)
    write(files)
    workflows = [path for path in files if "/workflows/" in path]
    lint(*workflows)
    for path in files:
        if "/stateward/" in path:
            task = load_task(path)
            assert [tool.name for tool in tools_for(task)] == task.tools
    settings = config.load()
    assert config.section(settings.proposals, Rules, "").approve == ["pull_request"]
    assert bool(config.section(settings.agent, Settings, "").daily_tokens_per_author) == public
    for job in (job for path in workflows for job in yaml.safe_load(files[path])["jobs"].values()):
        variables = [step.get("env", {}) for step in job["steps"] if step["uses"] == ACTION]
        assert all(("STATE_ENCRYPTION_KEY" in names) == public for names in variables)
        has_model = any("MODEL_API_KEY" in names for names in variables)
        assert has_model != ("write" in job["permissions"].values())
