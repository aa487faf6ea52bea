"""Tells when LangChain tries work again within one run of a node: `with_retry`, or a tool's call.

Each try is put in the config that it is run with, which LangChain hands on to threads and tasks. A
callback could say when one begins too, but would slow every node of every graph.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from langchain_core.runnables.config import RunnableConfig, patch_config, var_child_runnable_config
from langchain_core.runnables.retry import RunnableRetry

from stateward.errors import InvalidInputError
from stateward.runs.tries import Try

_KEY, _CALL = "__stateward_tries", "__pregel_call"


class Round(Try):
    """One try, with what its graph needs to know at the next."""

    def __init__(
        self, before: "Round | None", subgraphs: int | None, on_task: Callable[[], object] = bool
    ) -> None:
        super().__init__(before)
        self.on_task = on_task
        self.subgraphs = subgraphs
        """How many its node had begun by then. None outside any node."""
        self.is_first_to_begin: bool = before.is_first_to_begin if before else not subgraphs


Begin = Callable[[RunnableConfig, Any], Round | None]


def rounds_in(config: RunnableConfig | None) -> tuple[Round, ...]:
    return tuple((config or {}).get("configurable", {}).get(_KEY, ()))


def _within(config: RunnableConfig, one: Round | None) -> RunnableConfig:
    if not one:
        return config
    added: dict[str, Any] = {_KEY: (*rounds_in(config), one)}
    if inner := config.get("configurable", {}).get(_CALL):

        def call_task(*args: Any, **kwargs: Any) -> Any:
            one.on_task()
            return inner(*args, **kwargs)

        added[_CALL], vars(call_task)["inner"] = call_task, inner
    return patch_config(config, configurable=added)


def require_no_repeat(config: RunnableConfig) -> None:
    """For a graph's input. Once that is saved, the thread could not go on where it failed."""
    if not config["configurable"].get("checkpoint_ns") and any(
        one.follows_effect and one.subgraphs is None for one in rounds_in(config)
    ):
        raise InvalidInputError(
            "A retry has given the graph its input again, which would repeat its effects. "
            "Retry with the input None, which goes on where the graph failed."
        )


def follow_retries(begin: Begin) -> None:
    """`begin` is given the try before, if there was one."""
    config_for_try = RunnableRetry._patch_config

    def patched(config: RunnableConfig, run_manager: Any, retry_state: Any) -> RunnableConfig:
        one = vars(run_manager)[_KEY] = begin(config, vars(run_manager).get(_KEY))
        config = _within(config_for_try(config, run_manager, retry_state), one)
        # Not every runnable makes its config the current one. A batch has no context of its own.
        callbacks = (var_child_runnable_config.get() or {}).get("callbacks")
        if getattr(callbacks, "parent_run_id", None) == run_manager.run_id:
            var_child_runnable_config.set(config)
        return config

    RunnableRetry._patch_config = staticmethod(patched)  # type: ignore[method-assign]


@cache
def follow_tools(module: Any, begin: Begin) -> None:
    """`begin` is given the id of the tool's call."""
    prepare = module._prep_run_args

    def prepared(*args: Any, **kwargs: Any) -> Any:
        given, named = prepare(*args, **kwargs)
        if call_id := named["tool_call_id"]:
            named["config"] = _within(named["config"], begin(named["config"], call_id))
        return given, named

    module._prep_run_args = prepared
