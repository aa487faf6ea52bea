from dataclasses import dataclass
from datetime import date
from enum import StrEnum
from pathlib import Path

import pytest
from pydantic import BaseModel, SecretStr
from pydantic_ai import BinaryContent, FunctionToolset, ToolReturn
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.toolsets import DynamicToolset
from support.killing import trace
from support.models import call
from support.pydantic_agents import durable, here, scripted


class Customer(BaseModel):
    name: str
    born: date | None = None

    def anonymous(self):
        return Customer(name="someone")


@dataclass
class Login:
    password: SecretStr


class Tier(StrEnum):
    GOLD = "gold"


ADA = Customer(name="Ada", born=date(1815, 12, 10))


def find() -> Customer:
    return ADA


def find_all():
    return {1: (Customer(name="Ada"), BinaryContent(b"\xff", media_type="image/png"))}


def find_more() -> ToolReturn:
    return ToolReturn([Customer(name="Ada")], content="See.", metadata={"on": date(2020, 1, 2)})


def tier() -> Tier:
    return Tier.GOLD


def given_to_a_hook(tool, toolset=None):
    class Look(AbstractCapability):
        async def after_tool_execute(self, ctx, *, result, **_):
            results.append(result)
            return result

    results = []
    tools, toolsets = ([], [toolset]) if toolset else ([tool], [])
    agent = durable(
        scripted([call(tool.__name__)]), *tools, capabilities=[Look()], toolsets=toolsets
    )
    assert here(agent) == here(agent)
    assert len(trace("ask")) == 2
    return results


@pytest.mark.parametrize("tool", [find, find_all, find_more, tier])
def test_a_hook_gets_what_the_tool_returned_also_in_a_replay(tool):
    results = given_to_a_hook(tool)
    assert results == [tool()] * 2 and {type(result) for result in results} == {type(tool())}


@pytest.mark.parametrize("per_run_step", [True, False])
def test_so_with_a_tool_of_a_dynamic_toolset(per_run_step):
    toolset = DynamicToolset(lambda ctx: FunctionToolset([find]), per_run_step=per_run_step)
    assert given_to_a_hook(find, toolset) == [ADA] * 2


def test_what_a_step_could_not_return_comes_as_json():
    def log_in() -> Login:
        return Login(SecretStr("hunter2"))

    assert given_to_a_hook(log_in) == [{"password": "**********"}] * 2


def test_a_class_that_only_the_tool_imports_comes_as_json(monkeypatch):
    def late():
        import late_module

        return late_module.Row(1)

    Path("late_module.py").write_text("import dataclasses as d\n@d.dataclass\nclass Row: n: int")
    monkeypatch.syspath_prepend(Path.cwd())
    assert given_to_a_hook(late) == [{"n": 1}] * 2
