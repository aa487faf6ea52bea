"""The one table of standard types that can be stored, beyond JSON and bytes.

Each kind has a *body*: a simpler value, from which an equal one is put together again. The kinds'
names and bodies are part of the stored format. A body may be forged, so no kind is much larger than
its body: that is why `range` is not here.
"""

import ipaddress
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any, NamedTuple
from uuid import UUID

MALFORMED = (
    ArithmeticError,
    AttributeError,
    LookupError,
    OSError,
    RecursionError,
    TypeError,
    ValueError,
)
"""What putting a value together raises when its body is wrong."""


class UnstorableError(Exception):
    """Gathers the path to the value as it passes up through the containers."""

    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.path: list[object] = []

    def describe(self, what: str) -> str:
        path = "".join(f"[{part!r:.60}]" for part in self.path[::-1][:12])
        return f"Cannot store {what}{path}: {self.problem}"


class Kind(NamedTuple):
    type: type | str
    """A class, or the name of one that takes too long to import for every command."""
    split: Callable[[Any], Any]
    join: Callable[[Any], Any]


_FACTORIES: dict[str | None, Any] = {None: None} | {
    cls.__name__: cls
    for cls in (list, dict, set, tuple, int, float, str, bool, Decimal, Counter, OrderedDict, deque)
}


def _split_defaultdict(value: defaultdict[Any, Any]) -> list[Any]:
    for name, factory in _FACTORIES.items():
        if factory is value.default_factory:
            return [name, dict(value)]
    raise UnstorableError(
        "it is a defaultdict whose factory is not a built-in type. Store dict(...) of it."
    )


def _split_datetime(value: datetime) -> Any:
    zone = value.tzinfo
    is_offset = _is_pydantics(zone) or (type(zone) is timezone and _is_unnamed(zone))
    if value.fold or not (zone is None or is_offset):
        return [value.date(), value.timetz()]
    return value.isoformat()


def _join_datetime(body: Any) -> datetime:
    return datetime.fromisoformat(body) if type(body) is str else datetime.combine(*body)


def _is_pydantics(zone: object) -> bool:
    """Its fixed offsets have a class of their own, and equal the standard library's."""
    return type(zone).__name__ == "TzInfo" and type(zone).__module__.startswith("pydantic")


def _is_unnamed(zone: timezone) -> bool:
    return zone.tzname(None) == timezone(zone.utcoffset(None)).tzname(None)


def _split_timezone(zone: timezone) -> Any:
    offset = zone.utcoffset(None)
    return offset if _is_unnamed(zone) else [offset, zone.tzname(None)]


def _split_zone(zone: Any) -> Any:
    if not zone.key:
        raise UnstorableError("its time zone has no name. Convert it with astimezone(UTC).")
    return zone.key


def _join_zone(key: str) -> Any:
    from zoneinfo import ZoneInfo

    return ZoneInfo(key)


def _join_fraction(body: list[int]) -> Any:
    from fractions import Fraction

    return Fraction(body[0], body[1])


def _members(value: set[Any]) -> list[Any]:
    # Sorted, so that equal sets are stored as the same bytes in every process.
    return sorted(value, key=_order)


def _order(member: object) -> str:
    return repr(sorted(map(_order, member)) if isinstance(member, frozenset) else member)


KINDS: dict[str, Kind] = {
    "float": Kind(float, repr, float),
    "complex": Kind(complex, repr, complex),
    "decimal": Kind(Decimal, str, Decimal),
    "fraction": Kind("fractions.Fraction", lambda f: [*f.as_integer_ratio()], _join_fraction),
    "bytearray": Kind(bytearray, bytes, lambda body: bytearray(memoryview(body))),
    "dict": Kind(dict, lambda d: [list(item) for item in d.items()], dict),
    "tuple": Kind(tuple, list, tuple),
    "set": Kind(set, _members, set),
    "frozenset": Kind(frozenset, _members, frozenset),
    "deque": Kind(deque, lambda d: [list(d), d.maxlen], lambda body: deque(*body)),
    "ordered": Kind(OrderedDict, dict, OrderedDict),
    "counter": Kind(Counter, dict, Counter),
    "defaultdict": Kind(
        defaultdict, _split_defaultdict, lambda body: defaultdict(_FACTORIES[body[0]], body[1])
    ),
    "namespace": Kind(SimpleNamespace, vars, lambda body: SimpleNamespace(**body)),
    "uuid": Kind(UUID, str, UUID),
    "path": Kind(type(Path()), Path.as_posix, Path),
    "posixpath": Kind(PurePosixPath, str, PurePosixPath),
    "windowspath": Kind(PureWindowsPath, str, PureWindowsPath),
    "date": Kind(date, date.isoformat, date.fromisoformat),
    "time": Kind(
        time,
        lambda t: [t.replace(tzinfo=None).isoformat(), t.tzinfo, t.fold],
        lambda body: time.fromisoformat(body[0]).replace(tzinfo=body[1], fold=body[2]),
    ),
    "datetime": Kind(datetime, _split_datetime, _join_datetime),
    "timedelta": Kind(
        timedelta, lambda t: [t.days, t.seconds, t.microseconds], lambda body: timedelta(*body)
    ),
    "timezone": Kind(
        timezone, _split_timezone, lambda b: timezone(*b) if type(b) is list else timezone(b)
    ),
    "zone": Kind("zoneinfo.ZoneInfo", _split_zone, _join_zone),
} | {
    cls.__name__.lower(): Kind(cls, str, cls)
    for cls in (
        ipaddress.IPv4Address,
        ipaddress.IPv4Interface,
        ipaddress.IPv4Network,
        ipaddress.IPv6Address,
        ipaddress.IPv6Interface,
        ipaddress.IPv6Network,
    )
}
_NAMES = {kind.type: name for name, kind in KINDS.items()}


def split(value: Any) -> tuple[str, Any] | None:
    """The value's kind and body, if its type is exactly one of the table's."""
    cls = type(value)
    if name := _NAMES.get(cls) or _NAMES.get(f"{cls.__module__}.{cls.__name__}"):
        return name, KINDS[name].split(value)
    if _is_pydantics(value):
        return "timezone", value.utcoffset(None)
    return None
