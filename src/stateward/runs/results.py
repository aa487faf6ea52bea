"""A function's result as a run stores it, and as its caller gets it back."""

import typing
from collections.abc import Callable
from typing import Any

from msgspec import Raw

from stateward.log.records import Result
from stateward.values import NULL, as_json, dumps, encode, loads, rebuild
from stateward.values.classes import Classes
from stateward.values.declared import return_type
from stateward.values.packing import Packer, read_tree


def encode_result(value: Any, function: Callable[..., Any], returns: Any) -> tuple[Raw, bool]:
    """The stored value, and whether it holds objects. Refuses what cannot come back equal."""
    if value is None and returns is None:
        return NULL, False
    if returns and (typing.get_origin(returns) or returns) is dict and not isinstance(value, dict):
        value = loads(dumps(value))
    undeclared = returns is None and return_type(function) is Any
    packer = Packer() if undeclared else Packer(Classes(returns, function).name)
    raw = encode(packer.pack(value))
    if returns is not None and not packer.has_objects:
        rebuild(read_tree(raw), returns)
    return raw, packer.has_objects


def decode_result(result: Result, function: Callable[..., Any], returns: Any) -> Any:
    """The first call too gets what was stored, so that no replay can differ from it."""
    kinds: set[str] = set()
    tree = read_tree(result.value, kinds)
    if not (kinds or result.typed) and returns is None:
        return tree
    if result.typed and returns is None and return_type(function) is Any:
        return as_json(loads(result.value))
    # Format 1 stored an object as its bare fields, from which the annotation makes it again.
    bare = result.typed and "object" not in kinds and returns is None
    return rebuild(tree, return_type(function) if bare else returns, Classes(returns, function))
