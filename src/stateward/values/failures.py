"""An exception as a run stores it, and as a replay raises it again."""

import sys
from contextlib import suppress
from typing import Any

from msgspec import Raw

from stateward._util.redact import storable
from stateward.errors import InvalidInputError
from stateward.values import dumps, loads


def dump_error(error: BaseException) -> Raw:
    """Never raises. What cannot be stored is left out."""
    classes = [[cls.__module__, cls.__qualname__] for cls in type(error).__mro__[:-1]]
    attributes = {name: _kept(value) for name, value in vars(error).items()}
    attributes.pop("__notes__", None)
    return dumps({"classes": classes, "args": [*map(_kept, error.args)], "attributes": attributes})


def load_error(raw: Raw) -> BaseException:
    """Imports nothing, and does not call `__init__`."""
    stored = loads(raw)
    for module, name in stored["classes"]:
        cls = getattr(sys.modules.get(module), name, None)
        if isinstance(cls, type) and issubclass(cls, BaseException):
            error = cls.__new__(cls)
            error.args = tuple(stored["args"])
            vars(error).update(stored["attributes"])
            return error
    return Exception(*stored["args"])


def _kept(value: Any) -> Any:
    with suppress(InvalidInputError):
        return storable(value) if isinstance(value, str) else loads(dumps(value))
