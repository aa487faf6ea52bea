"""A function's result as a run stores it, and as its caller gets it back."""

import typing
from collections.abc import Callable
from typing import Any

from msgspec import Raw

from stateward.log.records import Result
from stateward.values import dumps, loads, rebuild


def encode_result(value: Any, function: Callable[..., Any], returns: Any) -> tuple[Raw, bool]:
    """The stored value, and whether it holds objects. Refuses what cannot come back equal."""
    models: list[type] = []
    return dumps(value, models), bool(models)


def decode_result(result: Result, function: Callable[..., Any], returns: Any) -> Any:
    """The first call too gets what was stored, so that no replay can differ from it."""
    value = loads(result.value)
    declared = returns or (result.typed and _return_type(function))
    return rebuild(value, declared) if declared else value


def _return_type(function: Callable[..., Any]) -> Any:
    if isinstance(function, type):
        return function
    try:
        return typing.get_type_hints(getattr(function, "func", function)).get("return")
    except (NameError, TypeError):
        return None
