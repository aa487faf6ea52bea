"""Reads the text, YAML and JSON that users write, with one set of limits and messages."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TextIO, TypeVar

import msgspec
import webencodings

from stateward.errors import InvalidInputError

T = TypeVar("T")

MAX_YAML_BYTES = 1_000_000
_MAX_NESTING = 100
_MAX_NODES = 200_000  # Aliases let a small file stand for a huge one.
_NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?"
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def read_bytes(path: str | os.PathLike[str], limit: int) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InvalidInputError(f"Cannot read {os.fspath(path)}: {error.strerror}.") from error
    if len(data) > limit:
        raise InvalidInputError(f"{os.fspath(path)} is over the limit of {limit:,} bytes.")
    return data


def decode(data: bytes | str, where: str) -> str:
    """UTF-8, or what a byte order mark says."""
    try:
        return data if isinstance(data, str) else webencodings.decode(data, "utf-8", "strict")[0]
    except UnicodeError:
        raise InvalidInputError(f"{where} is not UTF-8 text. Save it as that.") from None


def open_text(path: str | os.PathLike[str]) -> TextIO:
    """As `decode`, for a file of any size. What cannot be decoded is replaced."""
    with open(path, "rb") as file:
        marked = webencodings.decode(file.read(3), "utf-8")[1].name.startswith("utf-16")
    return open(path, encoding="utf-16" if marked else "utf-8-sig", errors="replace", newline="\n")


def parse_json(data: bytes | str, where: str) -> Any:
    """Refuses a repeated key, where other readers would silently keep one of the two."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise ValueError(f"the key {key!r} appears twice")
            found[key] = value
        return found

    text = decode(data, where)
    try:
        return json.loads(text, object_pairs_hook=unique)
    except RecursionError:
        raise InvalidInputError(f"{where} is nested too deeply.") from None
    except ValueError as error:
        raise InvalidInputError(f"{where} is not valid JSON: {error}.") from error


def read_yaml(path: str | os.PathLike[str], *, expand: bool = False) -> Any:
    return parse_yaml(read_bytes(path, MAX_YAML_BYTES), os.fspath(path), expand=expand)


def parse_yaml(data: bytes | str, where: str, *, expand: bool = False) -> Any:
    """With `expand`, `${NAME}` comes from the environment, and `$${` is `${`."""
    return load_yaml(decode(data, where), where, expand=expand)[0]


def load_yaml(text: str, where: str, *, expand: bool = False) -> tuple[Any, Any]:
    """The value, by YAML 1.2, and its tree of nodes, which know their places in the text."""
    from ruamel.yaml import YAML, composer, error

    loader = YAML(typ="safe", pure=True)
    loader.max_depth, loader.composer.warn_double_anchors = _MAX_NESTING, False
    try:
        root = loader.compose(text)
        for node in _nodes(root):
            _prepare(node, where, expand)
        return root and loader.constructor.construct_document(root), root
    except InvalidInputError:
        raise
    except (RecursionError, composer.MaxDepthExceededError):
        raise InvalidInputError(f"{where} is nested too deeply.") from None
    except error.MarkedYAMLError as failure:
        # The library's own message quotes the line, which may hold a secret.
        line = failure.problem_mark.line + 1 if failure.problem_mark else "?"
        raise InvalidInputError(f"{where}, line {line}: {failure.problem}.") from None
    except (error.YAMLError, ValueError, TypeError, LookupError, AssertionError) as failure:
        raise InvalidInputError(f"{where} is not valid YAML: {failure}.") from failure


def _nodes(root: Any) -> list[Any]:
    """The limit counts a part each time that an alias names it, and long text as many values."""
    budget, waiting, found = _MAX_NODES, [root] if root else [], set()
    while waiting:
        found.add(node := waiting.pop())
        if node.id == "scalar":
            budget -= len(node.value) // 100
        else:
            parts = node.value if node.id == "sequence" else [n for p in node.value for n in p]
            budget -= len(parts)
            waiting += parts
        if budget < 0:
            raise ValueError(f"it stands for more than {_MAX_NODES:,} values")
    return sorted(found, key=lambda node: node.start_mark.index)


def _prepare(node: Any, where: str, expand: bool) -> None:
    if node.id == "mapping":
        seen = set()
        for key in (key for key, _ in node.value if key.id == "scalar"):
            if key.value in seen:
                line = key.start_mark.line + 1
                raise ValueError(f"the key {key.value!r} is repeated on line {line}")
            seen.add(key.value)
    elif node.id == "scalar":
        # Joins an escaped pair of surrogates, as JSON writes an emoji, and refuses a half.
        text = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
        node.value = _expand(text, where) if expand else text
        # A date stays text, and so does a number that JSON would not spell so, such as 0123.
        if node.tag.endswith((":int", ":float", ":timestamp")) and not re.fullmatch(_NUMBER, text):
            node.tag = "tag:yaml.org,2002:str"


def convert(raw: Any, kind: type[T], where: str) -> T:
    """Checks parsed YAML against a type, in any letter case and with `-` for `_` in its keys."""
    import msgspec.inspect

    try:
        return msgspec.convert(_tidy(raw, msgspec.inspect.type_info(kind)), kind, strict=False)
    except (msgspec.ValidationError, InvalidInputError, UnicodeError) as error:
        problem = str(error).replace("Object contains unknown field", "unknown key")
        raise InvalidInputError(f"{where}: {problem.replace('`$.', '`')}") from error


def _tidy(raw: Any, info: Any) -> Any:
    kinds = msgspec.inspect
    if isinstance(info, kinds.Metadata):
        return _tidy(raw, info.type)
    if isinstance(info, kinds.UnionType):
        only = sum(not isinstance(option, kinds.NoneType) for option in info.types) == 1
        for option in info.types:
            if only or isinstance(raw, dict | list) or isinstance(option, kinds.LiteralType):
                raw = _tidy(raw, option)
    elif isinstance(info, kinds.LiteralType) and isinstance(raw, str):
        return _choice(raw, info.values)
    elif isinstance(info, kinds.BoolType) and isinstance(raw, str):
        return _SWITCHES.get(raw.strip().lower(), raw)
    elif isinstance(info, kinds.StrType) and type(raw) is int:
        return str(raw)
    elif isinstance(info, kinds.IntType | kinds.FloatType) and isinstance(raw, str):
        with suppress(ValueError):  # Where a number is wanted, 1_000, 010 and .5 are plain.
            return int(raw) if isinstance(info, kinds.IntType) else float(raw)
    elif isinstance(info, kinds.ListType) and isinstance(raw, list | str):
        return [_tidy(item, info.item_type) for item in ([raw] if isinstance(raw, str) else raw)]
    elif isinstance(info, kinds.DictType) and isinstance(raw, dict):
        return {key: _tidy(value, info.value_type) for key, value in raw.items()}
    elif isinstance(info, kinds.StructType) and isinstance(raw, dict):
        return _tidy_section(raw, {field.encode_name: field.type for field in info.fields})
    return raw


def _choice(raw: str, choices: Sequence[Any]) -> str | bool:
    spelled = raw.strip().lower()
    for each in (spelled, spelled.replace("-", "_")):
        if each in (*choices, *_SWITCHES):  # The setting may also be a switch.
            return each if each in choices else _SWITCHES[each]
    raise InvalidInputError(f"{raw[:100]!r} is not one of {', '.join(map(str, choices))}")


def setting_name(key: Any) -> str:
    return str(key).strip().lower().replace("-", "_")


def _tidy_section(raw: dict[Any, Any], fields: dict[str, Any]) -> dict[Any, Any]:
    """A key with nothing after it counts as absent, unless null is a value that it can have."""
    tidy = {}
    for key, value in raw.items():
        name = setting_name(key)
        if name not in fields:
            tidy[key] = value
        elif name in tidy:
            raise InvalidInputError(f"the key {name!r} appears twice")
        elif value is not None or isinstance(fields[name], msgspec.inspect.AnyType):
            try:
                tidy[name] = _tidy(value, fields[name])
            except InvalidInputError as error:
                raise InvalidInputError(f"{name}: {error}") from None
    return tidy


def _expand(text: str, where: str) -> str:
    def value(match: re.Match[str]) -> str:
        if not match[1]:
            return "${"
        if not (found := os.environ.get(match[1])):
            raise InvalidInputError(f"{where} uses ${{{match[1]}}}, which is not set or is empty.")
        return found

    return re.sub(r"\$\$\{|\$\{(\w+)\}", value, text)
