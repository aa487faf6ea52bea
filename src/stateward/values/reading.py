"""Makes values of stored trees, with the user's classes or without them."""

from collections import namedtuple
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Raw

from stateward.errors import InvalidInputError, StateIntegrityError, StatewardError
from stateward.values import objects, references
from stateward.values.classes import Classes, in_module, is_inert
from stateward.values.packing import MAX_VALUE_BYTES, Tagged, dumps, read_tree, too_large
from stateward.values.references import REFERENCES, Secrets
from stateward.values.standard import KINDS, MALFORMED


class MisfitError(StateIntegrityError):
    """A stored object does not fit its class, which may have changed since."""


class _Member(dict[str, Any]):
    """The fields of an object that is in a set, or is a key."""

    __hash__ = object.__hash__  # type: ignore[assignment]


class Reader:
    """Without `classes`, an object is read as its fields. Without `secrets`, each is masked."""

    def __init__(self, classes: Classes | None = None, secrets: Secrets | None = None) -> None:
        self._secrets = secrets
        self._classes = classes
        self.kinds: set[str] = set()
        """Those that it has read."""

    def read(self, tree: Any) -> Any:
        """The value shares no container with the tree."""
        try:
            return self._read(tree, False)
        except StatewardError:
            raise
        except MALFORMED as error:
            raise misfit(error) from error

    def _read(self, tree: Any, hashed: bool) -> Any:
        cls = type(tree)
        if cls is list:
            return [self._read(item, hashed) for item in tree]
        if cls is dict:
            return {key: self._read(item, hashed) for key, item in tree.items()}
        if cls is not Tagged:
            return tree
        kind, body = tree.kind, tree.body
        if kind in REFERENCES:
            return references.join(kind, body, self._secrets)
        self.kinds.add(kind)
        if kind == "object":
            return self._object(body, self._classes) if self._classes else self._view(body, hashed)
        if kind == "dict":
            return {self._read(key, True): self._read(item, False) for key, item in body}
        return KINDS[kind].join(self._read(body, hashed or kind in ("set", "frozenset")))

    def _object(self, parts: dict[str, Any], classes: Classes) -> Any:
        try:
            cls = classes.find(parts["class"])
        except InvalidInputError:
            if not (parts.get("tuple") and classes.is_open):
                raise
            cls = _named_tuple(parts["class"], *parts["fields"])
        return objects.join(cls, self._read(parts, False))

    def _view(self, parts: dict[str, Any], hashed: bool) -> Any:
        """An enum's member or a named tuple has no form as a dict, so it is itself if it can be."""
        cls = in_module(parts["class"])
        if "value" in parts:
            value = self._read(parts["value"], hashed)
            if cls and issubclass(cls, Enum):
                with suppress(ValueError):
                    return cls(value)
            return value
        fields = self._read(parts["fields"], hashed) | self._read(parts.get("extra", {}), hashed)
        if parts.get("tuple"):
            if not (cls and getattr(cls, "_fields", ()) == tuple(fields) and is_inert(cls)):
                cls = _named_tuple(parts["class"], *fields)
            return tuple.__new__(cls, fields.values())
        if parts.get("root") and not hashed:
            return fields["root"]
        return _Member(fields) if hashed else fields


@lru_cache(256)
def _named_tuple(name: str, *fields: str) -> Any:
    # `namedtuple` accepts only identifiers, so no stored text becomes code.
    return namedtuple(name.replace(":", ".").rpartition(".")[2], fields, rename=True)


def loads(raw: Raw, secrets: Secrets | None = None) -> Any:
    """Needs none of the user's classes: a dataclass or a model is read as a dict of its fields."""
    kinds: set[str] = set()
    tree = read_tree(raw, kinds)
    return Reader(None, secrets).read(tree) if kinds else tree


def repack(raw: Raw) -> Raw:
    """Checks a value that a read-only job packed, and marks its references as that job's."""
    if len(raw) > MAX_VALUE_BYTES:
        raise too_large()
    kinds: set[str] = set()
    checked = dumps(tree := read_tree(raw, kinds))
    if kinds:
        Reader().read(tree)  # A malformed one would stop every report that shows it.
    return references.distrusted(checked) if references.may_refer(checked) else checked


def rebuild(
    tree: Any, declared: Any, classes: Classes | None = None, secrets: Secrets | None = None
) -> Any:
    """The value with its objects. Plain data is converted, if a type is `declared`."""
    classes = classes or Classes(declared)
    reader = Reader(classes, secrets)
    value = reader.read(tree)
    if declared is None or "object" in reader.kinds:
        return value
    if reader.kinds and not any(map(objects.holds_data, classes.reachable)):
        return value
    return convert(value, declared)


def convert(value: Any, declared: Any) -> Any:
    """Checks plain data against a type, and makes that type of it. Validators run."""
    try:
        return msgspec.convert(
            value, declared, builtin_types=(bytes,), str_keys=True, dec_hook=_validated
        )
    except msgspec.ValidationError as error:
        raise InvalidInputError(f"The stored value does not fit {declared!r}: {error}") from error
    except (TypeError, NameError):
        # msgspec has no rule for this type, such as a union of dataclasses, so nothing can be made.
        return value


def _validated(cls: Any, value: Any) -> Any:
    return cls.model_validate(value) if objects.is_model(cls) else value


def misfit(error: Exception) -> MisfitError:
    return MisfitError(
        f"A stored value does not fit its type ({type(error).__name__}: {error!s:.200}). "
        "Restore the class as it was, or delete that state and start it again."
    )
