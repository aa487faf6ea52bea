"""Finds secrets in text that is about to be logged, stored, posted or shown to a model.

A secret is a masked value, a known token shape, or the value of a variable whose name or
randomness marks it as one (`credentials` decides). It is also found URL-quoted, escaped for JSON
or Python, and in base64.

    redact("token " + token)      # "token ***", for messages
    split("token " + token)       # ["token ", Secret(token, "API_TOKEN", "")], for data
    fill("API_TOKEN", "")         # that secret again, from today's environment

Every function sees the environment as it is at the call, and is quick while it has not changed.
"""

import json
import os
import re
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote, quote_plus, unquote

from stateward._util import credentials
from stateward.errors import StatewardError

MASK = "***"


class Secret(NamedTuple):
    text: str
    """As it stands in the text that was split."""

    variable: str | None = None
    """None if no variable can give it back: a mere shape, or a masked value that none holds."""

    form: str = ""
    """Which piece of the variable's value it is, and how it is encoded. Safe to store."""


def variables() -> Mapping[str, str]:
    """The environment variables that hold a secret. The same object until one of them changes."""
    return _known().variables


def mask(value: str) -> None:
    """Makes `value` a secret for the rest of this process."""
    if value.strip():
        _masked.add(value.strip())


def split(text: str) -> list[str | Secret]:
    """Plain parts and secrets, which joined give `text`. With no secret, that is `[text]`."""
    spans = _spans(text)
    if not spans:
        return [text]
    pieces: list[str | Secret] = []
    done = 0
    for start, secret in sorted(spans, key=lambda span: (span[0], -len(span[1].text))):
        end = start + len(secret.text)
        if start > done:
            pieces.append(text[done:start])
        if end > done:
            pieces.append(secret if start >= done else Secret(text[done:end]))
            done = end
    return [*pieces, text[done:]] if done < len(text) else pieces


def find(text: str) -> Secret | None:
    """The first secret in `text`."""
    return next((piece for piece in split(text) if isinstance(piece, Secret)), None)


def may_hold_variable(text: str) -> bool:
    """False if `split` would name no variable. Quicker, since it looks for no shapes."""
    known = _known()
    return any(map(text.__contains__, known.spellings)) or any(
        map(text.__contains__, known.in_base64)
    )


def holds_secret(data: bytes) -> bool:
    """Whether `split` finds any in the decoded data. Many times quicker than that, for files."""
    known = _known()
    groups = _finders((*known.spellings, *known.in_base64))
    likely = (literal for find, literals in groups if find(data) for literal in literals)
    return any(literal in data for literal in likely) or credentials.has_shape(data)


def fill(variable: str, form: str = "") -> str | None:
    """The text of a `Secret`, made from the variable's value now. None if it cannot be."""
    part, _, encoding = form.partition(":")
    value = credentials.parts(os.environ.get(variable, "")).get(part)
    if not value:
        return None
    if encoding.startswith("base64:"):
        before, _, after = encoding.removeprefix("base64:").partition("|")
        return b64encode(_bytes(before + value + after)).decode()
    return _ENCODINGS[encoding](value) if encoding in _ENCODINGS else None


def redact(text: str) -> str:
    """`text` with `***` for each secret. For people and models to read, never to keep as data."""
    shown = "".join(piece if isinstance(piece, str) else MASK for piece in split(text))
    # The name before a URL's password may be a credential too, such as an access key's id.
    return text if shown == text else re.sub(r"://[^\s/:@]{0,200}:\*\*\*@", f"://{MASK}@", shown)


StatewardError._conceal = redact


def bare_url(text: str) -> str:
    """For text known to be a URL, even a malformed one: drops all that could be a credential."""
    if "@" not in text and "=" not in text:
        return text
    text = re.sub(r"(://)(?:\S*@|(\S*))", r"\1\2", text)
    return re.sub(
        r"(?i)([?&][\w-]*(?:password|secret|token|key|sig)[\w-]*=)[^&\s]*", rf"\1{MASK}", text
    )


def storable(text: str) -> str:
    """A message, made safe to keep: no secrets, valid Unicode, and of a bounded length."""
    return redact(text)[:4000].encode(errors="backslashreplace").decode()


def summary(error: BaseException) -> str:
    return storable(f"{type(error).__name__}: {error}".removesuffix(": "))


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


# The names are stored, as part of `Secret.form`.
_ENCODINGS: dict[str, Callable[[str], str]] = {
    "": str,
    "url": lambda value: quote(_bytes(value), safe=""),
    "path": lambda value: quote(_bytes(value)),
    "query": lambda value: quote_plus(_bytes(value)),
    "unquoted": unquote,
    "json": lambda value: json.dumps(value)[1:-1],
    "repr": lambda value: repr(value)[1:-1],
    "shell": lambda value: value.replace("'", "'\\''"),
}
_BASE64 = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"
_LONGEST_USER = 400


class _Known(NamedTuple):
    environment: Mapping[str, object]
    masks: int
    variables: dict[str, str]
    spellings: dict[str, Secret]
    in_base64: dict[str, Secret]


_masked: set[str] = set()
_cache = _Known({}, 0, {}, {}, {})


def _known() -> _Known:
    global _cache
    # Comparing the undecoded dictionary is a hundred times quicker than reading `os.environ`.
    environment = getattr(os.environ, "_data", os.environ)
    known = _cache
    if known.environment != environment or known.masks != len(_masked):
        known = _cache = _survey(dict(environment), set(_masked), known)
    return known


def _survey(environment: Mapping[str, object], masked: set[str], old: _Known) -> _Known:
    found = {
        name: value
        for name, value in sorted(os.environ.copy().items())
        if value.strip() in masked or credentials.is_secret(name, value)
    }
    sources = [*found.items(), *((None, value) for value in masked)]
    pieces = [
        Secret(text, name, part if name else "")
        for name, value in sources
        for part, text in credentials.parts(value).items()
    ]
    spellings: dict[str, Secret] = {}
    in_base64: dict[str, Secret] = {}
    # Where two spell the same, a variable is preferred to a mask, and a whole value to a piece.
    for piece in sorted(pieces, key=lambda piece: (piece.variable is None, piece.form != "")):
        for encoding, encode in _ENCODINGS.items():
            form = f"{piece.form}:{encoding}".removesuffix(":") if piece.variable else ""
            text = encode(piece.text)
            spellings.setdefault(text, Secret(text, piece.variable, form))
        data = _bytes(piece.text)
        for shift in range(3 if len(data) >= 8 else 0):
            # Whole groups of three bytes encode the same, whatever stands before and after.
            groups = data[shift : len(data) - (len(data) - shift) % 3]
            in_base64.setdefault(b64encode(groups).decode(), piece)
    same = old.variables if found == old.variables else found
    return _Known(environment, len(masked), same, spellings, in_base64)


@lru_cache(1)
def _finders(texts: tuple[str, ...]) -> list[tuple[credentials.Finder, list[bytes]]]:
    """A finder's size is limited, so each looks for the beginnings of a few."""
    groups = ([*map(_bytes, texts[start : start + 128])] for start in range(0, len(texts), 128))
    return [(credentials.finder(each[:32] for each in group), group) for group in groups]


def _spans(text: str) -> list[tuple[int, Secret]]:
    known = _known()
    spans = []
    for spelling, secret in known.spellings.items():
        if spelling in text:
            spans += [(start, secret) for start in _places(spelling, text)]
    for middle, secret in known.in_base64.items():
        if middle in text:
            spans += [_encoded(text, at, middle, secret) for at in _places(middle, text)]
    return spans + [(start, Secret(text[start:end])) for start, end in credentials.shapes(text)]


def _places(part: str, text: str) -> Iterator[int]:
    start = text.find(part)
    while start >= 0:
        yield start
        start = text.find(part, start + len(part))


def _encoded(text: str, at: int, middle: str, secret: Secret) -> tuple[int, Secret]:
    """Widens a match to the base64 round it, which can be filled in if it is a plain login."""
    left = max(0, at - _LONGEST_USER)
    start = left + len(text[left:at].rstrip(_BASE64))
    rest = text[at + len(middle) : at + len(middle) + _LONGEST_USER]
    end = at + len(middle) + len(rest) - len(rest.lstrip(_BASE64).removeprefix("=").lstrip("="))
    whole = text[start:end]
    try:
        before, found, after = b64decode(whole).decode().partition(secret.text)
    except ValueError:
        return start, Secret(whole)
    is_login = re.fullmatch(r"([\w.@+-]*:)?\|(\n|:|:x-oauth-basic)?", f"{before}|{after}")
    if secret.variable and found and is_login and not find(before):
        return start, Secret(whole, secret.variable, f"{secret.form}:base64:{before}|{after}")
    return start, Secret(whole)
