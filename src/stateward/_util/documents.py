"""Reads the text, YAML and JSON that users write, with one set of limits and messages."""

import json
import os
import re
import sys
from collections.abc import Callable, Collection
from typing import Any, TextIO

import webencodings

from stateward.errors import InvalidInputError

MAX_YAML_BYTES = 1_000_000
_MAX_NESTING = 100
_MAX_NODES = 200_000  # Aliases let a small file stand for a huge one.
_NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?"
# As shells, Windows and templates spell one. Text with a space may be a command's own.
_OTHER_VARIABLE = r"(?=\S*\$[A-Z][A-Z0-9_]{2})\S+|\$env:\w+|%\w+%|\$\(.*\)|\{\{.*\}\}"
_ISSUE_NUMBER = re.compile(r"[ \t]+#\d")
# Files that were joined with `cat` each bring their byte order mark.
_NOT_SPACE = re.compile("[^ \t\r\n\ufeff]")
_TEXT = "tag:yaml.org,2002:str"

SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Unquoted(str):
    """YAML whose meaning depends on the type that is wanted: `NO`, `2.10`, or nothing at all."""


class Cut(str):
    """Text such as `Fix #12`, of which YAML keeps only `Fix`."""

    line: int


def is_blank(value: Any) -> bool:
    return isinstance(value, Unquoted) and not value


def exact(number: str) -> float:
    """Raises `ValueError` for a decimal that a float cannot give back."""
    if repr(value := float(number)) == number:
        return value
    from decimal import Decimal

    if len(number.lower().partition("e")[2]) > 9 or Decimal(number) != Decimal(repr(value)):
        raise ValueError(f"{number[:60]} would be rounded to {value!r}. Quote it to keep it whole")
    return value


def read_bytes(path: str | os.PathLike[str], limit: int) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InvalidInputError(f"Cannot read {os.fspath(path)}: {error.strerror}.") from error
    if len(data) > limit:
        raise InvalidInputError(f"{os.fspath(path)} is over the limit of {limit:,} bytes.")
    return data


def read_input(file: str, limit: int) -> tuple[bytes, str]:
    """The file, or for `-` standard input, and its name for messages."""
    if file != "-":
        return read_bytes(file, limit), file
    if len(data := sys.stdin.buffer.read(limit + 1)) > limit:
        raise InvalidInputError(f"The input is over the limit of {limit:,} bytes.")
    return data, "Standard input"


def decode(data: bytes | str, where: str) -> str:
    """UTF-8, or what a byte order mark says. Text may be a file's, as from `"$(cat FILE)"`."""
    try:
        data = data.encode() if isinstance(data, str) else data
        return str(webencodings.decode(data, "utf-8", "strict")[0])
    except UnicodeError:
        raise InvalidInputError(f"{where} is not UTF-8 text. Save it as that.") from None


def open_text(path: str | os.PathLike[str]) -> TextIO:
    """As `decode`, for a file of any size. What cannot be decoded is replaced."""
    with open(path, "rb") as file:
        marked = webencodings.decode(file.read(3), "utf-8")[1].name.startswith("utf-16")
    return open(path, encoding="utf-16" if marked else "utf-8-sig", errors="replace", newline="\n")


def parse_json(data: bytes | str, where: str) -> Any:
    """Refuses a repeated key and a decimal that would be rounded, which lose data silently."""
    return _parse(data, where, json.JSONDecoder.decode)


def parse_json_sequence(data: bytes | str, where: str) -> list[Any]:
    """One value, or lists and objects one after another: JSON lines, or the pages of an export."""

    def each(decoder: json.JSONDecoder, text: str) -> list[Any]:
        values, at = [], len(text) - len(text.lstrip(" \t\r\n"))
        while True:
            value, end = decoder.raw_decode(text, at)
            values.append(value)
            if not (more := _NOT_SPACE.search(text, end)):
                return values
            if more[0] not in "[{" or not isinstance(value, list | dict):
                raise json.JSONDecodeError("Extra data", text, more.start())
            at = more.start()

    values: list[Any] = _parse(data, where, each)
    return values


def _parse(data: bytes | str, where: str, read: Callable[[json.JSONDecoder, str], Any]) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise ValueError(f"the key {key!r} appears twice")
            found[key] = value
        return found

    def refuse(word: str) -> None:
        raise ValueError(f"{word} is not JSON")

    text = decode(data, where)
    decoder = json.JSONDecoder(object_pairs_hook=unique, parse_float=exact, parse_constant=refuse)
    try:
        return read(decoder, text)
    except RecursionError:
        raise InvalidInputError(f"{where} is nested too deeply.") from None
    except json.JSONDecodeError as error:
        raise InvalidInputError(f"{where} is not valid JSON: {_cause(error)}.") from error
    except ValueError as error:
        raise InvalidInputError(f"{where}: {error}.") from error


def _cause(error: json.JSONDecodeError) -> str:
    """Python's own words for the commonest slips are only "Expecting value"."""
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    line = f"line {error.lineno}"
    if not (before or after):
        return "it is empty"
    if after.startswith("```"):
        return f"{line} has a Markdown fence. Remove it"
    if after.startswith(("//", "/*", "#")):
        return f"{line} has a comment. Remove it"
    if before.endswith(",") and after.startswith(("]", "}")):
        return f"a comma comes last before the {after[0]} on {line}. Remove it"
    return str(error)


def read_json(file: str, limit: int) -> Any:
    return parse_json(*read_input(file, limit))


def read_yaml(path: str | os.PathLike[str], **options: Any) -> Any:
    return parse_yaml(read_bytes(path, MAX_YAML_BYTES), os.fspath(path), **options)


def parse_yaml(data: bytes | str, where: str, **options: Any) -> Any:
    return load_yaml(decode(data, where), where, **options)[0]


def load_yaml(
    text: str, where: str, *, expand: bool = False, prose: Collection[str] = ()
) -> tuple[Any, Any]:
    """The value, by YAML 1.2, and its tree of nodes, which know their places in the text.

    With `expand`, `${NAME}` comes from the environment, and `$${` is `${`. `prose` names the
    top-level keys in which a variable is refused.
    """
    from ruamel.yaml import YAML, composer, error

    loader = YAML(typ="safe", pure=True)
    loader.max_depth, loader.composer.warn_double_anchors = _MAX_NESTING, False
    try:
        root = loader.compose(text)
        if not root or (root.id == "scalar" and not root.value):
            return None, None
        pairs = root.value if root.id == "mapping" else ()
        prosaic = [v for k, v in pairs if k.id == "scalar" and setting_name(k.value) in prose]
        keys: set[Any] = set()
        for node in _nodes(root):
            if node.id == "mapping":
                keys.update(_unique_keys(node))
            elif node.id == "scalar":
                # Joins an escaped pair of surrogates, as JSON writes an emoji, and refuses a half.
                node.value = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
                if not node.style and re.match(r"[\w-]+:\xa0", node.value):
                    raise error.MarkedYAMLError(None, None, "expected a space", node.start_mark)
                if node not in keys:
                    _keep_spelling(node, text)
                    if expand and re.search(r"\$|^[%{]", node.value):
                        place = f"{where}, line {node.start_mark.line + 1},"
                        node.value = _expand(node.value, place, node in prosaic)
        return loader.constructor.construct_document(root), root
    except InvalidInputError:
        raise
    except (RecursionError, composer.MaxDepthExceededError):
        raise InvalidInputError(f"{where} is nested too deeply.") from None
    except error.MarkedYAMLError as failure:
        # The library's own message quotes the line, which may hold a secret.
        line = failure.problem_mark.line + 1 if failure.problem_mark else "?"
        hint = " The file has a no-break space, which YAML takes for a letter." * ("\xa0" in text)
        raise InvalidInputError(f"{where}, line {line}: {failure.problem}.{hint}") from None
    except (error.YAMLError, ValueError, TypeError, LookupError, AssertionError) as failure:
        raise InvalidInputError(f"{where} is not valid YAML: {failure}.") from failure


def _nodes(root: Any) -> list[Any]:
    """The limit counts a part each time that an alias names it, and long text as many values."""
    budget, waiting, found = _MAX_NODES, [root], set()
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
    return sorted(found, key=lambda node: (node.start_mark.index, node.id == "scalar"))


def _unique_keys(mapping: Any) -> list[Any]:
    """A key is always text. The library's own check would quote the values, and any secret."""
    found: dict[str, Any] = {}
    for key, _ in mapping.value:
        line = key.start_mark.line + 1
        if key.id != "scalar":
            raise ValueError(f"line {line} has brackets or braces where a key belongs. Quote it")
        if key.value in found:
            raise ValueError(f"the key {key.value!r} is repeated on line {line}")
        if not key.tag.endswith(":merge"):
            key.tag = _TEXT
        found[key.value] = key
    return list(found.values())


def _keep_spelling(node: Any, document: str) -> None:
    """Leaves as text whatever would not be printed again as it was typed."""
    text, kind = node.value, node.tag.rpartition(":")[2]
    if node.style or kind not in ("str", "int", "float", "null", "timestamp", "value", "merge"):
        return
    if kind == "str" and "$" not in text and _ISSUE_NUMBER.match(document, node.end_mark.index):
        node.value = Cut(text)
        node.value.line = node.start_mark.line + 1
    elif re.fullmatch(_NUMBER, text) and kind != "str":
        if json.dumps(json.loads(text)) == text:
            return
        node.value = Unquoted(text)
    elif not text or text.lower() in SWITCHES:
        node.value = Unquoted(text)
    elif kind == "null":
        return
    node.tag = _TEXT


def _expand(text: str, where: str, prose: bool) -> str:
    """Prose goes to a model or into a comment, so it takes nothing from the environment."""

    def value(match: re.Match[str]) -> str:
        name = match[1]
        if match[0] == "$${" or (prose and match[0] == "${"):
            return "${"
        if not name:
            problem = (
                "${{ }}, which only a workflow file" if match[0] == "${{" else "a ${ that nothing"
            )
            problem += " can fill in." + " Write ${NAME} for a variable." * (not prose)
        elif prose:
            problem = (
                f"${{{name}}}, but variables are not filled in there. Pass values with --input."
            )
        elif not os.environ.get(name):
            problem = f"${{{name}}}, which is not set or is empty."
        else:
            return os.environ[name]
        raise InvalidInputError(f"{where} uses {problem} For the text itself, begin with $${{.")

    if not prose and re.fullmatch(_OTHER_VARIABLE, text):
        raise InvalidInputError(f"{where} seems to name a variable. Write it as ${{NAME}}.")
    return re.sub(r"\$\$\{|\$\{(\w+)\}|\$\{\{?", value, text)


def setting_name(key: Any) -> str:
    return str(key).strip().lower().replace("-", "_")
