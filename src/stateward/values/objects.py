"""Turns the objects in a framework's state into plain values, and back.

Frameworks keep messages, dataclasses and the like, and hand them to a store without their types.
What is not plain becomes `{"$": kind, ...}`, so that the change between two states stays small.

A read-only job can propose any state, which a job with more rights then loads. So loading imports
nothing, and fills in a class that the program has already defined, without its `__init__`. That is
not enough for a class with methods: a forged model client or tool would act on the forger's fields.
Such a class must be declared by the caller, or be among the framework's own messages. One without
methods can do no more than a dict.
"""

import dataclasses
import marshal
import math
import re
import sys
import weakref
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from pathlib import Path
from types import MemberDescriptorType
from typing import Any, Generic
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import BaseModel, RootModel

from stateward.errors import InvalidInputError, StateIntegrityError, StatewardError

_PLAIN = frozenset({str, int, bool, type(None), bytes})

# Kind: the type, how to take it apart, and how to put it together. The kinds are stored.
_STANDARD: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "float": (float, repr, float),
    "dict": (dict, lambda d: [list(item) for item in d.items()], dict),
    "tuple": (tuple, list, tuple),
    "set": (set, list, set),
    "frozenset": (frozenset, list, frozenset),
    "bytearray": (bytearray, bytes, lambda data: bytearray(memoryview(data))),
    "deque": (deque, lambda d: [list(d), d.maxlen], lambda parts: deque(*parts)),
    "ordered": (OrderedDict, dict, OrderedDict),
    "counter": (Counter, dict, Counter),
    "decimal": (Decimal, str, Decimal),
    "uuid": (UUID, str, UUID),
    "path": (type(Path()), Path.as_posix, Path),
    "date": (date, date.isoformat, date.fromisoformat),
    "time": (
        time,
        lambda t: [t.replace(tzinfo=None).isoformat(), t.tzinfo, t.fold],
        lambda p: time.fromisoformat(p[0]).replace(tzinfo=p[1], fold=p[2]),
    ),
    "datetime": (
        datetime,
        lambda t: [t.date(), t.timetz()],
        lambda parts: datetime.combine(*parts),
    ),
    "timedelta": (
        timedelta,
        lambda t: [t.days, t.seconds, t.microseconds],
        lambda p: timedelta(*p),
    ),
    "timezone": (timezone, lambda zone: zone.utcoffset(None), timezone),
    "zone": (ZoneInfo, lambda zone: zone.key, ZoneInfo),
}
_KINDS = {cls: kind for kind, (cls, _, _) in _STANDARD.items()}

# What the dataclass, named tuple and pydantic machinery adds to a class, and how it is shown.
_HARMLESS = re.compile(
    "__(init|repr|str|eq|lt|le|gt|ge|hash|setattr|delattr|[gs]etstate|getnewargs|replace|dict"
    "|weakref|signature|annotate_func|pydantic_.+)__|_replace|_asdict"
)
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)
_MACHINERY = (*BaseModel.__mro__, RootModel, Generic, tuple)


class UnstorableError(Exception):
    """Gathers the path to the value as it passes up through the containers."""

    def __init__(self, cls: type, *, undeclared: bool = False) -> None:
        self.type = cls.__qualname__
        self.undeclared = undeclared
        self.path = ""


class Codec:
    holders: tuple[type, ...] = ()
    """A framework's own classes that only hold data, though they are no dataclasses."""

    modules: tuple[str, ...] = ()
    """How the names of the modules start whose classes for data need no declaring."""

    def __init__(self, types: Iterable[type] = ()) -> None:
        self.types = tuple(types) if isinstance(types, Iterable) else (None,)
        if isinstance(types, type) or not all(isinstance(each, type) for each in self.types):
            raise InvalidInputError("types is a list of classes, such as types=[Order].")
        self._holders: set[type] = set()
        self._classes: dict[str, type] = {}
        self._models: dict[int, tuple[bytes, Any]] = {}

    def dump(self, value: object, what: str) -> Any:
        """Returns a copy, which must not be changed. `what` names the value in errors."""
        try:
            return self._dump(value)
        except UnstorableError as error:
            remedy = (
                self.how_to_declare(error.type)
                if error.undeclared
                else "Keep it out of the state, or make it a dataclass, a pydantic model or plain "
                "data."
            )
            raise InvalidInputError(
                f"Cannot store {what}{error.path}, of type {error.type}. {remedy}"
            ) from None
        except RecursionError:
            raise InvalidInputError(
                f"Cannot store {what}: it contains itself, or is nested too deeply."
            ) from None

    def load(self, stored: Any) -> Any:
        try:
            return self._load(stored)
        except StatewardError:
            raise
        except _MALFORMED as error:
            raise StateIntegrityError(
                f"A stored value does not fit its type ({type(error).__name__}: {error!s:.200}). "
                "Restore the class as it was, or delete that state and start it again."
            ) from error

    def _load(self, stored: Any) -> Any:
        if type(stored) is list:
            return [item if type(item) in _PLAIN else self._load(item) for item in stored]
        if type(stored) is not dict:
            return stored
        loaded = {k: v if type(v) in _PLAIN else self._load(v) for k, v in stored.items()}
        kind = loaded.get("$")
        if kind is None:
            return loaded
        if kind == "object":
            return self._build(self.find(loaded["class"]), loaded)
        if kind in _STANDARD:
            return _STANDARD[kind][2](loaded["value"])
        return self.load_other(kind, loaded["value"])

    def dump_other(self, value: object) -> Any:
        """For a framework's codec to extend, with `tagged` or with a value that stands in."""
        raise UnstorableError(type(value))

    def load_other(self, kind: str, value: Any) -> Any:
        raise StateIntegrityError(f"A stored value is of the unknown kind {kind!r}. Upgrade.")

    def tagged(self, kind: str, value: object) -> dict[str, Any]:
        return {"$": kind, "value": self._dump(value)}

    def holds_data(self, cls: type) -> bool:
        return (
            issubclass(cls, (BaseModel, Enum, *self.holders))
            or dataclasses.is_dataclass(cls)
            or (issubclass(cls, tuple) and hasattr(cls, "_fields"))
        )

    def trusts(self, cls: type) -> bool:
        """Whether a class for data may be rebuilt from whatever a writer has stored."""
        return self.declared(cls) or issubclass(cls, Enum) or not _has_methods(cls)

    def declared(self, cls: type) -> bool:
        return issubclass(cls, self.types) or cls.__module__.startswith(self.modules)

    def how_to_declare(self, name: str) -> str:
        return f"A class with methods is rebuilt only if it is declared: pass types=[{name}]."

    def name(self, cls: type) -> str:
        """Refuses at the write what the next job would refuse to load."""
        name = f"{cls.__module__}:{cls.__qualname__}"
        if self._classes.get(name) is not cls:
            if not self.trusts(cls):
                raise UnstorableError(cls, undeclared=True)
            self._classes[name] = cls
        return name

    def find(self, name: str) -> type:
        if name not in self._classes:
            cls = _defined(name)
            if cls is None or not self.holds_data(cls):
                raise InvalidInputError(
                    f"The stored state holds a {name}, which this program has not defined as a "
                    "class for data. Import its module first: Stateward never imports what stored "
                    "data names."
                )
            if not self.trusts(cls):
                raise InvalidInputError(
                    f"The stored state holds a {name}. {self.how_to_declare(cls.__qualname__)} "
                    "If this program stores no such thing, the state was forged: delete it."
                )
            self._classes[name] = cls
        return self._classes[name]

    def _dump(self, value: Any) -> Any:
        cls = type(value)
        if cls in _PLAIN or (cls is float and math.isfinite(value)):
            return value
        if cls is list:
            if _PLAIN.issuperset(map(type, value)):
                return value.copy()
            return list(self._dump_items(enumerate(value)).values())
        if cls is dict and "$" not in value and {str}.issuperset(map(type, value)):
            return self._dump_items(value.items())
        if cls in _KINDS:
            return self.tagged(_KINDS[cls], _STANDARD[_KINDS[cls]][1](value))
        if cls in self._holders or self.holds_data(cls):
            is_model = BaseModel in cls.__mro__
            return self._dump_model(value) if is_model else self._dump_object(value)
        if cls.__name__ == "TzInfo" and cls.__module__.startswith("pydantic"):
            return self._dump(timezone(value.utcoffset(None)))
        return self.dump_other(value)

    def _dump_model(self, model: BaseModel) -> Any:
        """A message that has not changed gives the same copy again, which a diff skips at once."""
        held = (model.__dict__, model.__pydantic_extra__, tuple(model.__pydantic_fields_set__))
        try:
            # Never stored or loaded: it is only the quickest comparison that tells 1 from True.
            fingerprint = marshal.dumps(held, 2)
        except ValueError:
            return self._dump_object(model)
        known = self._models.get(id(model))
        if known and known[0] == fingerprint:
            return known[1]
        if not known:
            weakref.finalize(model, self._models.pop, id(model), None)
        dumped = self._dump_object(model)
        self._models[id(model)] = (fingerprint, dumped)
        return dumped

    def _dump_object(self, value: object) -> Any:
        self._holders.add(type(value))
        return {"$": "object", "class": self.name(type(value))} | self._parts(value)

    def _dump_items(self, items: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
        dumped = {}
        for key, item in items:
            try:
                dumped[key] = item if type(item) in _PLAIN else self._dump(item)
            except UnstorableError as error:
                error.path = f"[{key!r}]{error.path}"
                raise
        return dumped

    def _parts(self, value: Any) -> dict[str, Any]:
        if isinstance(value, Enum):
            return {"value": self._dump(value.value)}
        if isinstance(value, BaseModel):
            declared, held = type(value).__pydantic_fields__, value.__dict__
            fields = {k: held[k] for k, f in declared.items() if k in held and not f.exclude}
            return {
                "fields": self._dump(fields | (value.__pydantic_extra__ or {})),
                "set": sorted(value.model_fields_set),
            }
        if isinstance(value, tuple):
            return {"fields": self._dump(dict(zip(value._fields, value, strict=True)))}  # type: ignore[attr-defined]
        if dataclasses.is_dataclass(value):
            names = [f.name for f in dataclasses.fields(value) if hasattr(value, f.name)]
            return {"fields": self._dump({name: getattr(value, name) for name in names})}
        state = value.__getstate__() or {}
        if isinstance(state, tuple):
            state = (state[0] or {}) | state[1]
        return {"fields": self._dump(state)}

    def _build(self, cls: Any, parts: Mapping[str, Any]) -> Any:
        if issubclass(cls, Enum):
            return cls(parts["value"])
        fields = parts["fields"]
        if issubclass(cls, BaseModel):
            return _model(cls, fields, set(parts["set"]))
        if issubclass(cls, tuple):
            known = cls._field_defaults | fields
            return tuple.__new__(cls, [known[name] for name in cls._fields])
        built = object.__new__(cls)
        if dataclasses.is_dataclass(cls):
            kept = {f.name: fields[f.name] for f in dataclasses.fields(cls) if f.name in fields}
            fields = _defaults(cls, kept) | kept
        elif any(name.startswith("__") or callable(getattr(cls, name, None)) for name in fields):
            raise ValueError(f"a field of {cls.__qualname__} would replace one of its methods")
        elif hasattr(cls, "__setstate__"):
            built.__setstate__(fields)
            return built
        for name, value in fields.items():
            object.__setattr__(built, name, value)
        return built


def _model(cls: type[BaseModel], fields: dict[str, Any], given: set[str]) -> BaseModel:
    """Fields that were added since get their defaults. Validators ran when it was first made."""
    if cls.__pydantic_root_model__:
        return cls.model_construct(root=fields["root"])
    return cls.model_construct(given, **fields)


def _defaults(cls: Any, present: Mapping[str, Any]) -> dict[str, Any]:
    """For the fields that a dataclass has gained since it was stored."""
    return {
        f.name: f.default if f.default_factory is dataclasses.MISSING else f.default_factory()
        for f in dataclasses.fields(cls)
        if f.name not in present
        and not (f.default is dataclasses.MISSING and f.default_factory is dataclasses.MISSING)
    }


def _has_methods(cls: type) -> bool:
    """Counts properties too, but not class methods, which never see an instance's fields."""
    return any(
        hasattr(type(member), "__get__")
        and not isinstance(member, classmethod | staticmethod | MemberDescriptorType)
        and not (_HARMLESS.fullmatch(name) or name in vars(base).get("_fields", ()))
        for base in cls.__mro__
        if base not in _MACHINERY
        for name, member in vars(base).items()
    )


def _defined(name: str) -> type | None:
    module, _, qualname = name.partition(":")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(qualname)
    if isinstance(found, type):
        return found
    # Nested, local and generic classes have no name in their module.
    found, seen = None, set()
    waiting: list[type] = [object]
    while waiting:
        subclasses: list[type] = type.__subclasses__(waiting.pop())
        for cls in subclasses:
            if id(cls) not in seen:
                seen.add(id(cls))
                waiting.append(cls)
                if cls.__qualname__ == qualname and cls.__module__ == module:
                    found = cls
    return found
