"""The agent: its loop, tools, guardrails, and what it learns. `tool` and `Job` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stateward.agent.job import Job
    from stateward.agent.tools.base import tool

__all__ = ["Job", "tool"]

_MODULES = {"Job": "job", "tool": "tools.base"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
