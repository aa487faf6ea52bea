"""Which classes a type annotation, or a function, names."""

import dis
import inspect
import sys
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

from stateward.values.objects import holds_data, is_model

_ONLY_CONTAINERS = ("builtins", "collections", "collections.abc", "types", "typing")
_SCALARS = (str, int, float, bool, bytes, type(None))


def classes_in(annotation: Any) -> set[type]:
    """`object` is among them if the annotation leaves something open, as `Any` and `list` do."""
    found: set[type] = set()
    waiting, seen = [annotation], {}
    while waiting:
        each = waiting.pop()
        if id(each) not in seen:
            seen[id(each)] = each
            waiting += _inside(each, found)
    return found


def _inside(annotation: Any, found: set[type]) -> list[Any]:
    origin, arguments = typing.get_origin(annotation), list(typing.get_args(annotation))
    if annotation is None or annotation is ... or any(annotation is cls for cls in _SCALARS):
        return []
    if origin is typing.Annotated:
        return arguments[:1]
    if origin is typing.Literal:
        return [type(argument) for argument in arguments]
    if origin and arguments:
        return arguments if origin.__module__ in _ONLY_CONTAINERS else [origin, *arguments]
    if not isinstance(annotation, type):
        # A NewType, an alias, or a TypeVar with a bound.
        inner = (getattr(annotation, a, None) for a in ("__supertype__", "__value__", "__bound__"))
        return [next(filter(None, inner), object)]
    if issubclass(annotation, dict) and hasattr(annotation, "__total__"):
        return _field_types(annotation)
    is_open = annotation.__module__ in _ONLY_CONTAINERS or vars(annotation).get("_is_protocol")
    found.add(object if is_open and not holds_data(annotation) else annotation)
    return list(getattr(annotation, "__pydantic_generic_metadata__", {}).get("args", ()))


@lru_cache(2048)
def classes_in_fields(cls: type) -> frozenset[type]:
    return frozenset(found for hint in _field_types(cls) for found in classes_in(hint))


def _field_types(cls: Any) -> list[Any]:
    hints = [
        _resolved(hint, getattr(sys.modules.get(base.__module__), "__dict__", {}), vars(base))
        for base in cls.__mro__
        if not base.__module__.startswith("pydantic.")
        for hint in _annotations(base).values()
    ]
    hints = [hint for hint in hints if typing.get_origin(hint) is not typing.ClassVar]
    if is_model(cls):
        hints += [info.annotation for info in cls.__pydantic_fields__.values()]
        hints += [Any] * (cls.model_config.get("extra") == "allow")
    return hints or [Any]


def return_type(function: Callable[..., Any]) -> Any:
    """`Any` if there is no annotation, or it names what exists only for a type checker."""
    inner = _innermost(function)
    if isinstance(inner, type):
        return inner
    hint = _annotations(inner).get("return", Any)
    hint = _resolved(hint, getattr(inner, "__globals__", {}), _closure(inner))
    if hint is typing.Self and (owner := getattr(inner, "__self__", None)) is not None:
        return owner if isinstance(owner, type) else type(owner)
    return hint


def classes_used_by(function: Callable[..., Any]) -> set[type]:
    """Those that its code names, and those that the functions it names say they return."""
    inner = _innermost(function)
    if not (code := getattr(inner, "__code__", None)):
        return set()
    names = {name for each in _nested(code) for name in each.co_names}
    used = [inner.__globals__.get(name) for name in names] + list(_closure(inner).values())
    # For `shop.Order(...)` and `self.fetch(...)`.
    owners = [*used, getattr(inner, "__self__", None)]
    used += [
        inspect.getattr_static(owner, name, None)
        for owner in owners
        if owner is not None
        for name in names
    ]
    found: set[type] = set()
    for each in used:
        if type(each) in (classmethod, staticmethod):
            each = each.__func__
        if type(each) is FunctionType or issubclass(type(each), type):
            found |= classes_in(return_type(each))
    return found - {object}


def is_made_by(function: Callable[..., Any], cls: type) -> bool:
    """Whether the class exists only once the function has run, which on a replay it does not."""
    inner = _innermost(function)
    if not (code := getattr(inner, "__code__", None)):
        return False
    if cls.__qualname__.startswith(f"{code.co_qualname}.<locals>."):
        return True
    package = cls.__module__.partition(".")[0]
    return package in _imports(code) and not any(
        str(getattr(each, "__name__" if inspect.ismodule(each) else "__module__", "")).startswith(
            package
        )
        for each in list(inner.__globals__.values())
        if inspect.ismodule(each) or isinstance(each, type | FunctionType)
    )


@lru_cache(256)
def _imports(code: CodeType) -> set[str]:
    return {
        instruction.argval.partition(".")[0]
        for each in _nested(code)
        for instruction in dis.get_instructions(each)
        if instruction.opname == "IMPORT_NAME"
    }


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _innermost(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    if isinstance(function, type):
        return function
    if inspect.ismethod(function) and not hasattr(function, "__wrapped__"):
        return function
    function = inspect.unwrap(function)
    return function if inspect.isroutine(function) or not callable(function) else function.__call__


def _closure(function: Any) -> dict[str, Any]:
    held = {}
    for index, cell in enumerate(getattr(function, "__closure__", None) or ()):
        with suppress(ValueError):  # The variable has no value yet.
            held[function.__code__.co_freevars[index]] = cell.cell_contents
    return held


def _annotations(owner: Any) -> dict[str, Any]:
    try:
        return inspect.get_annotations(owner)
    except (NameError, TypeError):
        return {}


def _resolved(hint: Any, module: dict[str, Any], local: Any) -> Any:
    if type(hint) is type:
        return hint
    try:
        holder = SimpleNamespace(__annotations__={"hint": hint})
        classes = {name: each for name, each in local.items() if issubclass(type(each), type)}
        return typing.get_type_hints(holder, module, classes)["hint"]
    except (NameError, TypeError, AttributeError, SyntaxError):
        return Any
