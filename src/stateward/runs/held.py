"""A loop whose items are not among its calls' arguments, and come in another order on a replay.

In `run.effect("close", lambda idempotency_key: close(issue))` every turn is an equal call, so
rule 2 matches them by order, and one issue could get another's result. What a lambda or an object
holds cannot be compared outright: much of it, such as a client's counters, differs in every
attempt. So each call stores a short hash of each text and number that it holds. On a replay, only
those that change from one call to the next are compared, since they are the loop's item. The
first call has none before it, so there it is the variables of the `for` loops round it.
"""

import re
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date
from enum import Enum
from functools import lru_cache
from itertools import chain, count, islice, takewhile, zip_longest
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from stateward._util.credentials import names_a_secret
from stateward.runs import loops
from stateward.runs.accepting import is_accepted
from stateward.runs.advice import Advice
from stateward.runs.attempt import Attempt
from stateward.runs.calls import Call
from stateward.runs.rules import Kind, Replay
from stateward.values import fingerprint

_MOST_VALUES, _MOST_FIELDS = 16, 12
_WIDTH = 6
"""Of a hash, in hex digits."""
_UNITS = (1, 10**3, 10**6, 10**9)
"""How many to the second a clock may count."""
_NAMING = ("id", "key", "name", "number")
_LONG_TEXT = 20_000
_HAS_NO_FIELDS = (type(None), bool, float, bytes, str)
_TEMPORARY = re.compile(
    r"([/\\])(?:tmp|((?:[tT]e?mp|_temp|T)[/\\][\w.-]{0,40}?[-_.])(?!\d{8}))[a-z0-9_]{8}\b"
)
"""The random part of a name that `tempfile` made."""


class _Value(NamedTuple):
    hash: str
    number: int | None
    is_empty: bool
    is_now: bool


Values = dict[str, tuple[_Value, object, bool]]
"""By name: the value, its owner's weak reference or id, and whether it is a variable."""


class _Turn(NamedTuple):
    """It keeps nothing of the program's alive, which may be large."""

    step: str
    occurrence: int
    values: Values
    work: int
    """How much new work had been done by then."""


class Held:
    def __init__(self, attempt: Attempt, advice: Advice, replay: Replay) -> None:
        self._attempt, self._advice, self._replay = attempt, advice, replay
        self.opened_in: loops.Stack | None = None
        """A loop round the run itself, such as a worker's, says nothing of the run's calls."""
        self._last: dict[Kind, _Turn] = {}
        """The latest replayed call of each kind."""
        self._harmless: dict[str, tuple[str, str]] = {}
        """By path, the last difference from the record that was in no loop's item."""
        self._of_kind: dict[Kind, set[str]] = {}
        self._objects: dict[str, tuple[object, Values]] = {}
        self._plain: dict[str, tuple[object, _Value]] = {}

    def note(self, call: Call) -> None:
        """Pauses if this call shows that it, or the one before it, is not the recorded one."""
        values, kind = self._values(call), (call.path, call.digest)
        call.held = "".join([value.hash for value, _, _ in values.values()])
        last = self._last.pop(kind, None)
        turn = _Turn(call.step, call.occurrence, values, self._replay.work)
        if self._recorded(call.step):
            self._last[kind] = turn
        if last and last.step != call.step:
            item = [name for name in values if name in last.values and _is_item(name, last, turn)]
            self._require_same(kind, last, item)
            self._require_same(kind, turn, item)
        elif self.opened_in is not None and (was := self._held(call.step)) not in ("", call.held):
            if self._harmless.get(call.path) == (was, call.held):
                return
            is_only = not self._replay.recorded.find((*kind, 2))
            for variables in loops.items(self.opened_in):
                item = _looped(call, values, variables)
                # No other turn will show which of an object's fields are the same for every item.
                telling = [n for n in item if is_only and n.rpartition(".")[2] in _NAMING]
                self._require_same(kind, turn, telling or item)
            self._harmless[call.path] = was, call.held

    def require_none_cut_short(self) -> None:
        """For the run's end. A loop that had one turn this time shows its item only by the log."""
        fold = self._attempt.fold
        for kind, turn in list(self._last.items()) if self._replay.share == "all" else ():
            steps = turn.step, self._replay.recorded.find((*kind, 2))
            if turn.occurrence > 1 or steps[1] in fold.loose or not all(map(self._recorded, steps)):
                continue
            # From one attempt to the next, much else differs.
            first, second = ((fold.results.get(s) or fold.intents[s]).header.time for s in steps)
            if not any(first < began <= second for began in fold.beginnings):
                hashes = zip(turn.values, *map(self._recorded, steps), strict=False)
                moved = (name for name, one, other in hashes if one != other)
                self._require_same(kind, turn, [n for n in moved if not turn.values[n][0].is_now])

    def _values(self, call: Call) -> Values:
        plain: Values = {}
        objects: list[Values] = []
        for held in call.holds:
            is_function = type(held) is FunctionType
            for name, value in _parts(held):
                if is_function and _is_plain(name, value):
                    plain[name] = self._value(name, value), weakref.ref(held), True
                elif fields := self._inside(name, value, 2):
                    objects.append(fields)
        # A field of each in turn, or large settings would leave no room for the item.
        inner = chain.from_iterable(zip_longest(*map(dict.items, objects)))
        return dict(islice(chain(plain.items(), filter(None, inner)), _MOST_VALUES))

    def _inside(self, name: str, owner: object, depth: int) -> Values:
        """Fields count only when their object is another, so each is looked into once."""
        if issubclass(type(owner), _HAS_NO_FIELDS):
            return {}
        try:
            target: object = weakref.ref(owner)
        except TypeError:
            target = owner
        if (known := self._objects.get(name)) and known[0] is target:
            return known[1]
        fields, mark = _fields(name, owner), id(owner) if target is owner else target
        plain = [field for field in fields if _is_plain(*field)]
        values: Values = {n: (self._value(n, value), mark, False) for n, value in plain}
        for field in fields if depth > 1 else ():
            if field[0] not in values:
                values |= self._inside(*field, depth - 1)
        if values or target is not owner:
            self._objects[name] = target, values
        return values

    def _value(self, name: str, value: Any) -> _Value:
        known = self._plain.get(name)
        if not known or known[0] is not value:
            known = self._plain[name] = value, _described(name, value)
        return known[1]

    def _require_same(self, kind: Kind, turn: _Turn, names: list[str]) -> None:
        if not (recorded := self._recorded(turn.step)):
            return
        item = {name: turn.values[name][0] for name in names}
        other = {name: value.hash for name, value in item.items() if value.hash not in recorded}
        # A random id differs too, but then the item itself is still the same.
        counts = (turn.occurrence - 1, turn.occurrence)
        is_known = any(name not in other and item[name].number not in counts for name in item)
        if not other or (is_known and self._all_recorded(kind).isdisjoint(other.values())):
            return
        first = self._replay.recorded.find((*kind, 1)) or turn.step
        since = self._replay.recorded.record(first)
        if since and is_accepted(self._attempt, first, since):
            return
        what = (
            f"the calls of {kind[0]!r} can only be matched by their order, and {turn.step!r} "
            f"was recorded for another `{next(iter(other))}`."
        )
        how = (
            "Give the loop its items in their first order. To keep that order, get them from a "
            "step. Or, if that value is no item, but differs in every attempt:\n  "
            + self._advice.command("resolve", "--accept", first)
        )
        raise self._advice.pause("changed", what, how)

    def _all_recorded(self, kind: Kind) -> set[str]:
        if kind not in self._of_kind:
            steps = takewhile(bool, (self._replay.recorded.find((*kind, n)) for n in count(1)))
            self._of_kind[kind] = set(chain.from_iterable(map(self._recorded, steps)))
        return self._of_kind[kind]

    def _held(self, step: str) -> str:
        fold = self._attempt.fold
        record = fold.results.get(step) or fold.intents.get(step)
        return record.payload.held if record else ""

    def _recorded(self, step: str) -> list[str]:
        held = self._held(step)
        return [held[at : at + _WIDTH] for at in range(0, len(held), _WIDTH)]


def _looped(call: Call, values: Values, variables: dict[str, object]) -> list[str]:
    """The names of the values that are, or are in, these variables of a loop."""
    roots = {
        name
        for name, value in chain.from_iterable(map(_parts, call.holds))
        for own, item in variables.items()
        # Equal small numbers are one object, wherever they come from.
        if value is item and (name == own or type(item) is not int)
    }
    return [n for n, it in values.items() if n.partition(".")[0] in roots and not it[0].is_now]


def _is_item(name: str, before: _Turn, turn: _Turn) -> bool:
    """Whether the loop changed the value, and not the clock or a step, which a replay skips."""
    (was, was_in, _), (now, now_in, is_variable) = before.values[name], turn.values[name]
    if was.hash == now.hash or (was.is_now and now.is_now):
        return False
    is_another = was_in != now_in if type(was_in) is int else was_in is not now_in
    if not is_variable:
        return is_another
    # A total that steps add to stays at nothing while they are replayed.
    return before.work == turn.work or (is_another and not was.is_empty)


def _described(name: str, value: Any) -> _Value:
    kind, now = type(value), time.time()
    if issubclass(kind, int):
        number = int.__int__(value)
        is_now = number > 10**9 and any(abs(number // unit - int(now)) < 3600 for unit in _UNITS)
        return _Value(fingerprint([name, number])[:_WIDTH], number, not number, is_now)
    text = str.__str__(value) if issubclass(kind, str) else str(value)
    if len(text) > _LONG_TEXT:
        return _Value(fingerprint([name, text])[:_WIDTH], None, False, False)
    moments = (at(now - ago) for at in (time.gmtime, time.localtime) for ago in (0, 60))
    is_now = ":" in text and any(time.strftime("%H:%M", moment) in text for moment in moments)
    digest = fingerprint([name, _TEMPORARY.sub(r"\1\2", text)])
    return _Value(digest[:_WIDTH], None, not text, is_now)


def _is_plain(name: str, value: Any) -> bool:
    kind = type(value)
    is_plain = issubclass(kind, (str, int, Enum, PurePath)) or kind.__name__ == "UUID"
    return (is_plain or kind is date) and kind is not bool and not _names_a_secret(name)


@lru_cache(1024)
def _names_a_secret(name: str) -> bool:
    """A plain `key` is far more often a loop's item, as of a dict or a bucket."""
    return names_a_secret(re.sub(r"(^|\.)key\b", "", name))


def _fields(name: str, value: object) -> list[tuple[str, Any]]:
    with suppress(Exception):  # Another thread may be changing it.
        return [(f"{name}.{key}", part) for key, part in islice(_items(value), _MOST_FIELDS)]
    return []


def _parts(held: object) -> Iterable[tuple[str, Any]]:
    return _variables(held) if type(held) is FunctionType else [(type(held).__name__, held)]


def _variables(function: Any) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            yield name, cell.cell_contents
    parameters = reversed(code.co_varnames[: code.co_argcount])
    yield from zip(parameters, reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    names = function.__globals__
    yield from ((name, names[name]) for name in code.co_names if name in names)


def _items(value: Any) -> Iterator[tuple[Any, Any]]:
    """It runs none of the object's own code, which for a lazy proxy could do anything."""
    kind = type(value)
    if issubclass(kind, tuple):
        yield from enumerate(tuple.__iter__(value))
    elif kind is list:  # Its first item tells one batch from another.
        yield from ((0, first) for first in value[:1] if _is_plain("", first))
    elif issubclass(kind, dict):
        yield from ((key, part) for key, part in dict.items(value) if type(key) in (str, int))
    elif not issubclass(kind, type | ModuleType):
        with suppress(AttributeError):
            yield from dict.items(object.__getattribute__(value, "__dict__"))
        for name in vars(kind).get("__slots__", ()):
            with suppress(AttributeError):
                yield name, object.__getattribute__(value, name)
