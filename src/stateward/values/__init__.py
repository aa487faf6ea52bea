"""Users' values: JSON plus bytes, which come out as they went in, type for type.

What JSON, or its readers, would alter is *packed* into an object with one key that starts with
`$`. Stored data never names code: a dataclass or model is stored as its fields, and rebuilt only
as the type that the caller declares.
"""

import binascii
import json
import math
from hashlib import sha256
from typing import Any

import msgspec
from msgspec import Raw

from stateward.errors import InvalidInputError, StateIntegrityError

MAX_VALUE_BYTES = 64_000_000
MAX_NESTING = 100
MAX_NAME_BYTES = 1024

NULL = Raw(b"null")


class _UnstorableError(Exception):
    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.path: list[str | int] = []


def check_name(name: object, what: str) -> str:
    """Keys, sources, run ids and step names are any text within a length."""
    if not isinstance(name, str) or not name:
        raise InvalidInputError(f"A {what} must be text that is not empty, not {name!r}.")
    if not _encodable(name) or "\0" in name:
        raise InvalidInputError(f"The {what} {name[:80]!r} holds NUL or is not valid Unicode.")
    if len(name.encode()) > MAX_NAME_BYTES:
        raise InvalidInputError(f"The {what} {name[:40]!r}... is over {MAX_NAME_BYTES} bytes.")
    return name


def dumps(value: Any, models: list[type] | None = None) -> Raw:
    """`models` collects the types that were stored as their fields."""
    return encode(pack(value, 0, models))


def loads(raw: Raw) -> Any:
    try:
        plain = msgspec.json.decode(raw)
        return unpack(plain) if b'"$' in bytes(raw) else plain
    except (ValueError, TypeError, RecursionError, msgspec.DecodeError) as error:
        raise StateIntegrityError(f"A stored value cannot be read: {error}.") from error


def encode(packed: Any, *, limited: bool = True) -> Raw:
    data = msgspec.json.encode(packed)
    if limited and len(data) > MAX_VALUE_BYTES:
        raise InvalidInputError(
            f"The value takes {len(data):,} bytes, over the limit of {MAX_VALUE_BYTES:,}. Keep "
            "large data in files, and save those with `stateward step --path`."
        )
    return Raw(data)


def pack(value: Any, depth: int = 0, models: list[type] | None = None) -> Any:
    try:
        return _pack(value, depth, False, [] if models is None else models)
    except _UnstorableError as error:
        path = "".join(f"[{part!r}]" for part in error.path[::-1][:12])
        raise InvalidInputError(
            f"Cannot store value{path}: {error.problem}. A value is made of None, bool, int, "
            "finite float, str, bytes, list, dict with str keys, dataclasses and pydantic models."
        ) from None


def _pack(value: Any, depth: int, declared: bool, models: list[type]) -> Any:
    kind = type(value)
    if kind is str:
        return value if _encodable(value) else {"$text": _base64(_utf8(value))}
    if value is None or kind is bool:
        return value
    if kind is int:
        return value if -(2**63) <= value < 2**63 else {"$int": hex(value)}
    if kind is float:
        if math.isfinite(value):
            return value
        raise _UnstorableError(f"it is {value}")
    if kind is bytes:
        return {"$bytes": _base64(value)}
    if depth >= MAX_NESTING:
        raise _UnstorableError(f"it is nested more than {MAX_NESTING} deep, or holds itself")
    # Inside a model, the declared type brings a tuple back.
    if kind is not dict and kind is not list and not (declared and kind is tuple):
        models.append(kind)
        return _pack(fields(value), depth, True, models)
    packed: dict[Any, Any] = {}
    for key, item in value.items() if kind is dict else enumerate(value):
        if kind is dict and type(key) is not str:
            raise _UnstorableError(f"its key {key!r} is not a str")
        try:
            packed[key] = _pack(item, depth + 1, declared, models)
        except _UnstorableError as error:
            error.path.append(key)
            raise
    if kind is not dict:
        return list(packed.values())
    if all(map(_encodable, packed)) and not _tag(packed):
        return packed
    return {"$dict": [[pack(key), item] for key, item in packed.items()]}


def is_model(value: Any) -> bool:
    kind = type(value)
    markers = ("__dataclass_fields__", "__pydantic_fields__", "__struct_fields__")
    return any(hasattr(kind, marker) for marker in markers)


def fields(model: Any) -> Any:
    if not is_model(model):
        raise _UnstorableError(f"its type is {type(model).__name__}")
    try:
        return msgspec.to_builtins(model, builtin_types=(bytes,), str_keys=True, enc_hook=_dump)
    except (TypeError, ValueError, RecursionError) as error:
        raise _UnstorableError(str(error)) from error


def _dump(model: Any) -> Any:
    if not hasattr(model, "model_dump"):
        raise TypeError(f"it holds a {type(model).__name__}")
    return model.model_dump(round_trip=True, by_alias=True)


def unpack(packed: Any) -> Any:
    if type(packed) is list:
        return [unpack(item) for item in packed]
    if type(packed) is not dict:
        return packed
    match _tag(packed):
        case "":
            return {key: unpack(item) for key, item in packed.items()}
        case "$bytes":
            return binascii.a2b_base64(packed["$bytes"])
        case "$text":
            return binascii.a2b_base64(packed["$text"]).decode(errors="surrogatepass")
        case "$int":
            return int(packed["$int"], 16)
        case "$dict":
            return {unpack(key): unpack(item) for key, item in packed["$dict"]}
        case other:
            raise ValueError(f"unknown tag {other!r}")


def rebuild(value: Any, declared: Any) -> Any:
    """Turns stored fields back into the type that the caller declares."""
    try:
        return msgspec.convert(
            value,
            declared,
            builtin_types=(bytes,),
            str_keys=True,
            dec_hook=lambda model, stored: model.model_validate(stored),
        )
    except (msgspec.ValidationError, TypeError, AttributeError) as error:
        raise InvalidInputError(f"The stored value does not fit {declared!r}: {error}") from error


def fingerprint(arguments: Any, opaque: list[object] | None = None) -> str:
    """A digest that is the same in every process.

    A client or a lock counts only by its type. `opaque` collects such objects.
    """
    try:
        text = _OUTLINES.encode(_outline(arguments, 0, [] if opaque is None else opaque))
    except _UnstorableError:
        raise InvalidInputError(
            "The arguments are nested too deeply, or hold themselves."
        ) from None
    return sha256(text.encode()).hexdigest()[:32]


_OUTLINES = json.JSONEncoder(check_circular=False)
_BY_TEXT = ("datetime", "decimal", "fractions", "ipaddress", "pathlib", "uuid")


def _outline(value: Any, depth: int, opaque: list[object]) -> Any:
    if value is None or isinstance(value, (str, bool, float)):
        return value
    if isinstance(value, int):
        return ["int", hex(value)]
    if depth > MAX_NESTING + 5:
        raise _UnstorableError("")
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
        return ["bytes", sha256(value).hexdigest()]
    kind = type(value)
    for marker in ("__dataclass_fields__", "__pydantic_fields__", "__struct_fields__"):
        if (names := getattr(kind, marker, None)) is not None:
            return _outline({name: getattr(value, name, None) for name in names}, depth, opaque)
    if kind.__module__.partition(".")[0] in _BY_TEXT or kind is range or hasattr(value, "_name_"):
        return ["text", str(value)]
    opaque.append(value)
    return ["object", kind.__name__]


def to_json(value: Any, indent: int | None = None) -> str:
    """Ordinary JSON, for people and other programs. Bytes appear as `{"$bytes": base64}`."""
    text = json.dumps(value, indent=indent, ensure_ascii=False, default=_shown)
    return text.encode(errors="backslashreplace").decode()


def _shown(value: Any) -> Any:
    if isinstance(value, Raw):
        return loads(value)
    if isinstance(value, bytes):
        return pack(value)
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    return msgspec.to_builtins(value, builtin_types=(bytes,))


def _tag(packed: dict[str, Any]) -> str:
    if len(packed) == 1 and (key := next(iter(packed))).startswith("$"):
        return key
    return ""


def _encodable(text: str) -> bool:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return False
    return True


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _base64(data: bytes) -> str:
    return binascii.b2a_base64(data, newline=False).decode()
