"""A function's result as a run stores it, and as its caller gets it back."""

from collections.abc import Callable
from typing import Any

from msgspec import Raw

from stateward.errors import InvalidInputError, StateIntegrityError
from stateward.log.log import Log
from stateward.log.records import Result
from stateward.values import NULL, dumps, encode, loads, rebuild
from stateward.values.classes import Classes
from stateward.values.declared import classes_in, return_type
from stateward.values.objects import holds_data
from stateward.values.packing import Packer, read_tree
from stateward.values.reading import convert
from stateward.values.references import MissingSecretError, Secrets


def secrets_of(log: Log) -> Secrets:
    return Secrets(keeps_others=log.sealed, read_only=log.read_only)


def unreadable(error: Exception) -> str:
    """The reason for which a run pauses at a stored value that it cannot give back."""
    return "secret" if isinstance(error, MissingSecretError) else "changed"


def encode_result(
    value: Any, function: Callable[..., Any], returns: Any, secrets: Secrets | None = None
) -> tuple[Raw, bool]:
    """The stored value, and whether it holds objects. Refuses what cannot come back equal."""
    if value is None and returns is None:
        return NULL, False
    if returns is dict:
        value = loads(dumps(value))
    packer = Packer(Classes(returns, function).name, secrets=secrets)
    raw = encode(packer.pack(value))
    if packer.has_objects or returns is not None:
        # A result that is stored and cannot be read would stop every later attempt too.
        try:
            rebuild(read_tree(raw), returns, Classes(returns, function), secrets)
        except StateIntegrityError as error:
            raise InvalidInputError(
                f"Cannot store value: it could not be rebuilt ({error.__cause__}). Return the "
                "data that you need from it."
            ) from error
    return raw, packer.has_objects


def decode_result(
    result: Result, function: Callable[..., Any], returns: Any, secrets: Secrets | None = None
) -> Any:
    """The first call too gets what was stored, so that no replay can differ from it."""
    if result.value is NULL and returns is None:
        return None
    kinds: set[str] = set()
    tree = read_tree(result.value, kinds)
    if returns is None and tree is not None and result.settled_by not in ("", "probe"):
        return _as_annotated(loads(result.value, secrets), function)
    if not (kinds or result.typed) and returns is None:
        return tree
    # Format 1 stored an object as its bare fields, from which the annotation makes it again.
    bare = result.typed and "object" not in kinds and returns is None
    declared = return_type(function) if bare else returns
    return rebuild(tree, declared, Classes(returns, function), secrets)


def _as_annotated(answer: Any, function: Callable[..., Any]) -> Any:
    """A person's answer is JSON, and the code expects what the function would have returned."""
    declared = return_type(function)
    classes = classes_in(declared) - {object}
    try:
        return convert(answer, declared) if classes else answer
    except InvalidInputError:
        if any(map(holds_data, classes)):
            raise
        return answer  # No JSON can stand for such a class, so another answer would not help.
