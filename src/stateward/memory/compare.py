"""The difference between two versions of a fact, both of which the gate has released."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from stateward.errors import StateNotFoundError, StateRefusedError
from stateward.memory.types import Finding
from stateward.values import to_json


class Comparison(Struct):
    key: str
    old: int
    new: int
    lines: list[str]
    """A unified diff."""


def compare(history: Sequence[Finding], key: str, old: int, new: int) -> Comparison:
    versions = {found.generation: found for found in history if found.status != "deleted"}
    if (old, new) == (0, 1):
        raise StateNotFoundError(f"{key!r} has no generation before its first to compare with.")
    for generation in (new, old):
        if generation not in versions:
            raise StateNotFoundError(f"{key!r} has no generation {generation} to compare.")
        if versions[generation].status != "released":
            raise StateRefusedError(versions[generation].reason)
    import difflib

    was, now = _lines(versions[old].value), _lines(versions[new].value)
    lines = difflib.unified_diff(was, now, f"generation {old}", f"generation {new}", lineterm="")
    return Comparison(key, old, new, list(lines))


def _lines(value: Any) -> list[str]:
    return (value if isinstance(value, str) else to_json(value, indent=2)).split("\n")
