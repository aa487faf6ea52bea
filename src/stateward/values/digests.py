"""A digest of a call's arguments, which is the same in every process.

Data counts by its content. Anything else, such as a client or a lock, counts by its type. A secret
counts by its variable's name, since each job has a token of its own. The digests are stored, so the
outline of a value must never change.
"""

import array
import json
import os
import re
from collections.abc import Mapping, Sequence, Set, ValuesView
from datetime import date, time, timedelta, tzinfo
from functools import partial
from hashlib import sha256
from pathlib import PurePath
from types import MethodType, SimpleNamespace
from typing import Any

from stateward._util import redact
from stateward.errors import InvalidInputError
from stateward.values.packing import MAX_NESTING
from stateward.values.references import Secrets, as_text

_OUTLINES = json.JSONEncoder(check_circular=False)
_FLAT = frozenset({int, str})
_quoted = json.encoder.encode_basestring_ascii
_VARIABLES = Secrets(keeps_others=True)
_BY_TEXT = ("datetime", "decimal", "fractions", "ipaddress", "pathlib", "uuid")
_TEXTS = (date, time, timedelta, tzinfo, PurePath, complex, slice)
# By the package and the name of a class or one of its bases, so that none has to be imported.
_LIBRARIES: dict[tuple[str, str], Any] = {
    ("argparse", "Namespace"): vars,
    ("collections", "UserString"): str,
    ("httpx", "URL"): str,
    ("httpx2", "URL"): str,
    ("numpy", "MaskedArray"): lambda masked: masked.tolist(),
    ("numpy", "dtype"): str,
    ("pandas", "DataFrame"): lambda f: [f.columns, f.index, [c.array for _, c in f.items()]],
    ("pandas", "Series"): lambda series: [series.name, series.index, series.array],
    ("pandas", "Index"): lambda index: [index.names, str(index.dtype), index.to_numpy()],
    ("pandas", "ExtensionArray"): lambda column: [str(column.dtype), column.to_numpy()],
    ("pandas", "Interval"): str,
    ("pandas", "NAType"): str,
    ("pandas", "Period"): str,
    ("polars", "DataFrame"): lambda frame: frame.get_columns(),
    ("polars", "Series"): lambda series: [series.name, str(series.dtype), series.to_list()],
    ("pyarrow", "Array"): lambda column: column.to_pylist(),
    ("pyarrow", "ChunkedArray"): lambda column: column.to_pylist(),
    ("pyarrow", "_Tabular"): lambda table: [table.column_names, table.columns],
    ("pydantic", "_BaseUrl"): str,
    ("scipy", "_spbase"): lambda m: [m.shape, m.nonzero(), m.tocoo().data],
    ("torch", "Tensor"): lambda tensor: tensor.tolist(),
}


class _TooDeepError(Exception):
    pass


class _Within(list[object]):
    """Collects the opaque objects inside an object that may refer back to itself."""


def fingerprint(arguments: Any, opaque: list[object] | None = None) -> str:
    """`opaque` collects the objects that counted only by their type."""
    try:
        outline = _outline(arguments, 0, [] if opaque is None else opaque)
    except _TooDeepError:
        raise InvalidInputError(
            "The arguments are nested too deeply, or hold themselves."
        ) from None
    if redact.may_hold_variable(text := _OUTLINES.encode(outline)):
        text = _OUTLINES.encode(_by_name(outline))
    return sha256(text.encode()).hexdigest()[:32]


def fingerprint_call(args: Sequence[Any], kwargs: Mapping[str, Any], opaque: list[object]) -> str:
    """`fingerprint([args, kwargs])`. For a few numbers and texts it writes the outline directly."""
    if not kwargs and args and _FLAT.issuperset(kinds := set(map(type, args))):
        parts = [f'["int", "{a:#x}"]' if type(a) is int else _quoted(a) for a in args]
        text = f'["list", ["list", {", ".join(parts)}], ["dict"]]'
        if str not in kinds or not redact.may_hold_variable(text):
            return sha256(text.encode()).hexdigest()[:32]
    return fingerprint([args, kwargs], opaque)


def _by_name(outline: Any) -> Any:
    if isinstance(outline, list):
        return [_by_name(item) for item in outline]
    parts = _VARIABLES.hide(outline) if isinstance(outline, str) else None
    return ["secret", *parts] if parts else outline


def _outline(value: Any, depth: int, opaque: list[object]) -> Any:
    if value is None or isinstance(value, (str, bool, float)):
        return value
    if isinstance(value, int):
        return ["int", hex(value)]
    if depth > MAX_NESTING + 5:
        raise _TooDeepError
    if isinstance(value, (list, tuple)):
        return ["list", *[_outline(item, depth + 1, opaque) for item in value]]
    if isinstance(value, dict):
        if not value:
            return ["dict"]
        pairs = (
            [_outline(k, depth + 1, opaque), _outline(v, depth + 1, opaque)]
            for k, v in value.items()
        )
        return ["dict", *sorted(pairs, key=lambda pair: repr(pair[0]))]
    if isinstance(value, set | frozenset):
        return ["set", *sorted((_outline(item, depth + 1, opaque) for item in value), key=repr)]
    if isinstance(value, bytes | bytearray):
        if redact.may_hold_variable(text := as_text(bytes(value))) and _VARIABLES.hide(text):
            return ["bytes", _by_name(text)]
        return ["bytes", sha256(value).hexdigest()]
    kind = type(value)
    for marker in ("__dataclass_fields__", "__pydantic_fields__", "__struct_fields__"):
        if (names := getattr(kind, marker, None)) is not None:
            fields = {name: getattr(value, name, None) for name in names}
            extra = getattr(value, "__pydantic_extra__", None)
            return _outline(extra | fields if extra else fields, depth, opaque)
    if kind.__module__.partition(".")[0] in _BY_TEXT or kind is range or hasattr(value, "_name_"):
        return ["text", str(value)]
    return _other(value, depth, opaque)


def _other(value: Any, depth: int, opaque: list[object]) -> Any:
    if (content := _content(value)) is not None:
        within = _Within()
        try:
            outline = ["data", _outline(content, depth + 1, within)]
        except _TooDeepError:
            if type(opaque) is _Within:
                raise
        else:
            # A client's method is no more data than the client.
            if not (type(value) is MethodType and within and within[0] is value.__self__):
                opaque += within
                return outline
    opaque.append(value)
    return ["object", type(value).__name__]


def _content(value: Any) -> Any:
    """Simpler data that says the same, or None if the value is not data."""
    cls = type(value)
    for base in cls.__mro__:
        if content := _LIBRARIES.get((base.__module__.partition(".")[0], base.__name__)):
            return content(value)
    if cls.__module__.partition(".")[0] == "numpy" and hasattr(cls, "tobytes"):
        is_flat = not (value.dtype.hasobject or value.dtype.names)
        data = sha256(value.tobytes()).hexdigest() if is_flat else value.tolist()
        return [str(value.dtype), value.shape, data]
    if hasattr(cls, "__attrs_attrs__"):
        return {field.name: getattr(value, field.name, None) for field in cls.__attrs_attrs__}
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if cls is MethodType:
        return [value.__self__, getattr(value, "__name__", "")]
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    if isinstance(value, _TEXTS):
        return str(value)
    if isinstance(value, memoryview | array.array):
        return value.tobytes()
    # Every job has another environment.
    if isinstance(value, Mapping) and cls is not type(os.environ):
        return dict(value)
    if isinstance(value, Sequence | Set | ValuesView):
        return _unordered(value) if isinstance(value, Set) else list(value)
    return None


def _unordered(members: Set[Any]) -> list[Any]:
    try:
        return [frozenset(members)]
    except TypeError:  # The items of a dict that holds lists.
        return list(members)
