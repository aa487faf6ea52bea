"""A value as JSON, so that it comes back equal, type for type.

What JSON, or its readers, would alter is *packed* into an object with one key that starts with `$`.
Unpacking gives a *tree*: JSON and bytes, with a `Tagged` for every other value. A tree needs none
of the user's classes, so any job can check it, compare it and store it again without loss.
"""

import binascii
import math
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Raw, Struct

from stateward._util.decoding import UNDECODABLE
from stateward.errors import InvalidInputError, StateIntegrityError
from stateward.values import objects, standard
from stateward.values.classes import name_of
from stateward.values.names import encodable
from stateward.values.references import REFERENCES, Secrets, as_text
from stateward.values.standard import MALFORMED, UnstorableError

MAX_VALUE_BYTES = 64_000_000
MAX_NESTING = 100

NULL = Raw(b"null")

TWO_LEVELS = ("object", "dict", "deque", "defaultdict")
"""The kinds whose body is nested one level deeper than the value."""

_TOO_DEEP = f"it is nested more than {MAX_NESTING} deep, or holds itself."


class Tagged(Struct, frozen=True):
    kind: str
    """One of `standard.KINDS`, `object`, or a reference to a secret."""
    body: Any


class Packer:
    """Packs one value, or the parts of one change. Shares what needs no packing with the value."""

    def __init__(
        self,
        name: Callable[[type], str] = name_of,
        room: float = MAX_VALUE_BYTES,
        secrets: Secrets | None = None,
    ) -> None:
        """With `secrets`, each is packed as a reference."""
        self.name = name
        self.secrets = secrets
        self.room = room
        """Counts down by no more than the JSON takes, so a huge value is refused before that."""
        self.has_objects = False
        self._texts: list[str] = []
        self._hiding: Secrets | None = None

    def pack(self, value: Any, depth: int = 0) -> Any:
        room = self.room
        packed = self._checked(value, depth)
        # One search of all the text is much quicker than one of each, and seldom finds anything.
        if self.secrets and self._texts and self.secrets.may_be_in(self.text()):
            self.room, self._hiding = room, self.secrets
            try:
                return self._checked(value, depth)
            finally:
                self._hiding = None
        return packed

    def text(self) -> str:
        """All that was in the value packed last."""
        return "\0".join(self._texts)

    def _checked(self, value: Any, depth: int) -> Any:
        self._texts.clear()
        try:
            packed = self._pack(value, depth)
        except UnstorableError as error:
            raise InvalidInputError(error.describe("value")) from None
        except RecursionError:
            raise InvalidInputError(f"Cannot store value: {_TOO_DEEP}") from None
        if self.room < 0:
            raise too_large()
        return packed

    def tree(self, value: Any, depth: int = 0) -> Any:
        """For comparing, so it uses none of the room: a checkpoint may outgrow one change."""
        room, self.room = self.room, max(self.room, 4 * MAX_VALUE_BYTES)
        try:
            return unpack(self._checked(value, depth))
        finally:
            self.room = room

    def _pack(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is str:
            self.room -= len(value)
            self._texts.append(value)
            if self._hiding and (parts := self._hiding.hide(value)):
                return _reference(parts)
            if value.isascii() or self.room < 0 or encodable(value):
                return value
            return {"$text": _base64(value.encode(errors="surrogatepass"))}
        if value is None or kind is bool:
            return value
        if kind is int:
            self.room -= value.bit_length() >> 2
            return value if -(2**63) <= value < 2**63 else {"$int": hex(value)}
        if kind is float and math.isfinite(value):
            self.room -= 2
            return value
        if kind is bytes:
            self.room -= len(value)
            if self.room < 0:
                raise too_large()
            self._texts.append(as_text(value))
            parts = self._hiding.hide(value) if self._hiding else None
            return _reference(parts) if parts else {"$bytes": _base64(value)}
        if depth >= MAX_NESTING:
            raise UnstorableError(_TOO_DEEP)
        if kind is not list and not (kind is dict and (not value or self._has_plain_keys(value))):
            return self._tagged(value, depth)
        self.room -= 2 * len(value)
        packed = value
        for key, item in value.items() if kind is dict else enumerate(value):
            if self.room < 0:
                raise too_large()
            # Most items are short words or small numbers, and a call for each doubles the time.
            if type(item) is str and item.isascii() and not self._hiding:
                self.room -= len(item)
                self._texts.append(item)
                continue
            if item is None or (type(item) is int and -100_000 < item < 100_000):
                continue
            try:
                if (changed := self._pack(item, depth + 1)) is not item:
                    packed = value.copy() if packed is value else packed
                    packed[key] = changed
            except UnstorableError as error:
                error.path.append(key)
                raise
        return packed

    def _has_plain_keys(self, value: dict[Any, Any]) -> bool:
        for key in value:
            if type(key) is not str:
                return False
        keys = "\0".join(value)
        if not (keys.isascii() or encodable(keys)) or (keys[:1] == "$" and len(value) == 1):
            return False
        if self._hiding and self._hiding.hide(keys):
            return False
        self._texts.append(keys)
        self.room -= len(keys)
        return True

    def _tagged(self, value: Any, depth: int) -> dict[str, Any]:
        kind, body = self._split(value)
        if kind in REFERENCES:
            return {f"${kind}": pack(body)}
        self.room -= len(kind)
        self.has_objects |= kind == "object"
        inner = kind in TWO_LEVELS
        try:
            return {f"${kind}": self._pack(body, depth - inner)}
        except UnstorableError as error:
            if inner and len(error.path) > 1:
                outer = error.path.pop()
                if kind == "dict":
                    error.path[-1] = body[outer][0]
            raise

    def _split(self, value: Any) -> tuple[str, Any]:
        cls = type(value)
        if cls is Tagged:
            return value.kind, value.body
        if found := standard.split(value):
            return found
        if objects.holds_data(cls):
            return "object", {"class": self.name(cls)} | objects.split(value)
        raise unknown_type(cls)


def _reference(parts: list[Any]) -> dict[str, Any]:
    return {"$secret": pack(parts)}


def unknown_type(cls: type) -> UnstorableError:
    bases = (dict, list, set, frozenset, tuple, str, bytes, int, float)
    if base := next((base.__name__ for base in bases if issubclass(cls, base)), None):
        advice = f"It would come back as a plain {base}. If that will do, store {base}(...) of it."
    elif hasattr(cls, "tolist"):
        advice = "Store its tolist()."
    elif hasattr(cls, "__next__") or hasattr(cls, "__anext__") or cls is range:
        advice = "Store a list of its items."
    else:
        advice = "Store the data that you need from it, or make it a dataclass or a pydantic model."
    return UnstorableError(f"its type is {cls.__qualname__}. {advice}")


def dumps(value: Any, secrets: Secrets | None = None) -> Raw:
    return encode(Packer(secrets=secrets).pack(value))


def refuse_secrets(raw: Raw, what: str, advice: str, secrets: Secrets) -> None:
    """For a value that others read, who could not fill in a reference."""
    # Escapes and tags can hide a secret, and JSON's punctuation can fake one. Most data has none.
    text = bytes(raw).decode()
    if "\\" not in text and '"$' not in text and not secrets.may_be_in(text):
        return
    packer = Packer()
    packer.pack(read_tree(raw))
    if secrets.may_be_in(text := packer.text()) and (parts := secrets.hide(text)):
        named = next((part[0] for part in parts if type(part) is list and part[0]), "")
        held = f"the secret {named}" if named else "what looks like a credential"
        raise InvalidInputError(f"{what} holds {held}. {advice}")


def pack(value: Any) -> Any:
    return Packer().pack(value)


def encode(packed: Any, *, limited: bool = True) -> Raw:
    data = msgspec.json.encode(packed)
    if limited and len(data) > MAX_VALUE_BYTES:
        raise too_large()
    return Raw(data)


def read_tree(raw: Raw, kinds: set[str] | None = None) -> Any:
    """`kinds` collects those of its `Tagged` nodes."""
    try:
        plain = msgspec.json.decode(raw)
        return unpack(plain, kinds) if b'"$' in bytes(raw) else plain
    except (*MALFORMED, *UNDECODABLE) as error:
        raise StateIntegrityError(f"A stored value cannot be read: {error}.") from error


def unpack(packed: Any, kinds: set[str] | None = None) -> Any:
    if type(packed) is list:
        return [unpack(item, kinds) for item in packed]
    if type(packed) is not dict:
        return packed
    if len(packed) != 1 or not (tag := next(iter(packed))).startswith("$"):
        return {key: unpack(item, kinds) for key, item in packed.items()}
    kind, body = tag[1:], unpack(packed[tag], kinds)
    if kind == "bytes":
        return binascii.a2b_base64(body)
    if kind == "text":
        return binascii.a2b_base64(body).decode(errors="surrogatepass")
    if kind == "int":
        return int(body, 16)
    if kind == "dict" and all(type(key) is str for key, _ in body):
        return dict(body)
    if kind not in standard.KINDS and kind not in ("object", *REFERENCES):
        raise ValueError(f"unknown tag {tag!r}")
    if kinds is not None:
        kinds.add(kind)
    return Tagged(kind, body)


def too_large() -> InvalidInputError:
    return InvalidInputError(
        f"The value is over the limit of {MAX_VALUE_BYTES:,} bytes. Keep large data in files, and "
        "save those with `stateward step --path`."
    )


def _base64(data: bytes) -> str:
    return binascii.b2a_base64(data, newline=False).decode()
