"""Reads the YAML and JSON that users write, with one set of limits and messages."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from stateward.errors import InvalidInputError

T = TypeVar("T")

MAX_YAML_BYTES = 1_000_000
_MAX_NESTING = 100
_MAX_NODES = 200_000  # Aliases let a small file stand for a huge one.
_NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?"


def read_bytes(path: str | os.PathLike[str], limit: int) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InvalidInputError(f"Cannot read {os.fspath(path)}: {error.strerror}.") from error
    if len(data) > limit:
        raise InvalidInputError(f"{os.fspath(path)} is over the limit of {limit:,} bytes.")
    return data


def parse_json(data: bytes | str, where: str) -> Any:
    """Refuses a repeated key, where other readers would silently keep one of the two."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise ValueError(f"the key {key!r} appears twice")
            found[key] = value
        return found

    try:
        return json.loads(data, object_pairs_hook=unique)
    except RecursionError:
        raise InvalidInputError(f"{where} is nested too deeply.") from None
    except ValueError as error:
        raise InvalidInputError(f"{where} is not valid JSON: {error}.") from error


def read_yaml(path: str | os.PathLike[str], *, expand: bool = False) -> Any:
    return parse_yaml(read_bytes(path, MAX_YAML_BYTES), os.fspath(path), expand=expand)


def parse_yaml(data: bytes | str, where: str, *, expand: bool = False) -> Any:
    """Dates stay text. With `expand`, `${NAME}` comes from the environment, and `$${` is `${`."""
    import yaml

    class Loader(yaml.SafeLoader):
        def fetch_flow_collection_start(self, token: Any) -> None:
            if self.flow_level >= _MAX_NESTING:  # The scanner's cost is the square of this.
                raise RecursionError
            super().fetch_flow_collection_start(token)

        def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
            node = super().compose_mapping_node(anchor)
            seen = set()
            for key, _ in node.value:
                if isinstance(key, yaml.ScalarNode):
                    if key.value in seen:
                        line = key.start_mark.line + 1
                        raise ValueError(f"the key {key.value!r} is repeated on line {line}")
                    seen.add(key.value)
            return node

        def construct_document(self, node: yaml.Node) -> Any:
            _require_small(node)
            return super().construct_document(node)

    def as_typed(loader: Loader, node: yaml.ScalarNode) -> str:
        return loader.construct_scalar(node)

    def number(loader: Loader, node: yaml.ScalarNode) -> Any:
        """Only as JSON spells one. YAML would read 0123 in base 8, and 1:30 in base 60."""
        text = as_typed(loader, node)
        return json.loads(text) if re.fullmatch(_NUMBER, text) else text

    Loader.add_constructor("tag:yaml.org,2002:timestamp", as_typed)
    Loader.add_constructor("tag:yaml.org,2002:int", number)
    Loader.add_constructor("tag:yaml.org,2002:float", number)

    def walk(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: walk(value) for key, value in node.items()}
        if isinstance(node, list):
            return [walk(item) for item in node]
        if isinstance(node, str):
            # Joins an escaped pair of surrogates, as JSON writes an emoji, and refuses a half.
            node = node.encode("utf-16", "surrogatepass").decode("utf-16")
        return _expand(node, where) if expand and isinstance(node, str) else node

    try:
        return walk(yaml.load(data, Loader))
    except InvalidInputError:
        raise
    except RecursionError:
        raise InvalidInputError(f"{where} is nested too deeply.") from None
    except yaml.MarkedYAMLError as error:
        # The library's own message quotes the line, which may hold a secret.
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise InvalidInputError(f"{where}, line {line}: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, AttributeError, LookupError) as error:
        raise InvalidInputError(f"{where} is not valid YAML: {error}.") from error


def _require_small(root: Any) -> None:
    """Counts a part each time that an alias names it, and long text as many values."""
    budget, waiting = _MAX_NODES, [root]
    while waiting:
        node = waiting.pop()
        if node.id == "scalar":
            budget -= len(node.value) // 100
            # The cost of reading one is the square of its length.
            if node.tag.endswith((":int", ":float")) and len(node.value) > 200:
                raise ValueError(f"the number on line {node.start_mark.line + 1} is too long")
        else:
            parts = node.value if node.id == "sequence" else [n for p in node.value for n in p]
            budget -= len(parts)
            waiting += parts
        if budget < 0:
            raise ValueError(f"it stands for more than {_MAX_NODES:,} values")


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


def _choice(raw: str, choices: Sequence[Any]) -> str:
    spelled = raw.strip().lower()
    for each in (spelled, spelled.replace("-", "_")):
        if each in (*choices, "true", "false"):  # The setting may also be a switch.
            return each
    raise InvalidInputError(f"{raw[:100]!r} is not one of {', '.join(map(str, choices))}")


def _tidy_section(raw: dict[Any, Any], fields: dict[str, Any]) -> dict[Any, Any]:
    """A key with nothing after it counts as absent, unless null is a value that it can have."""
    tidy = {}
    for key, value in raw.items():
        name = str(key).strip().lower().replace("-", "_")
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
