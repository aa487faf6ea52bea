import enum
import json
import sys
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, ConfigDict, Field, RootModel, SecretStr

from stateward.errors import InvalidInputError
from stateward.integrations._objects import Codec

T = TypeVar("T")


class Colour(enum.StrEnum):
    RED = "red"


class Point(NamedTuple):
    x: int
    y: int = 7


@dataclass(frozen=True, slots=True)
class Parcel:
    grams: int
    labels: list = field(default_factory=list)


class Box(BaseModel, Generic[T]):
    model_config = ConfigDict(extra="allow")
    item: T = Field(alias="Item")
    note: str = "none"


VALUES = [
    {"$": "tuple", "value": [1]},
    {1: "a", (2, 3): "b", None: "c"},
    [(1, 2), {3}, frozenset({4}), deque([5], 9), OrderedDict(a=1), Counter("aab")],
    [float("nan"), float("-inf"), -0.0, 1e22, 2**70, True, Decimal("1.10"), UUID(int=5)],
    [date(2026, 3, 1), time(1, 2, tzinfo=UTC), timedelta(1, 2, 3), Path("a/b")],
    datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
    datetime(2026, 3, 1, tzinfo=timezone(timedelta(hours=2))),
    [Colour.RED, Point(1, 2), Parcel(5, [Point(3)])],
    Box[Parcel](Item=Parcel(1), more=(1,)),
    RootModel[list[int]]([1]),
]


@pytest.mark.parametrize("value", VALUES, ids=range(len(VALUES)))
def test_objects_come_back_type_for_type(value):
    stored = json.dumps(Codec().dump(value, "value"), allow_nan=False)
    assert repr(Codec().load(json.loads(stored))) == repr(value)


def test_fields_added_since_get_their_defaults():
    for value, added in ((Point(1), "y"), (Parcel(1), "labels"), (Box(Item=1), "note")):
        stored = Codec().dump(value, "value")
        del stored["fields"][added]
        assert Codec().load(stored) == value


@pytest.mark.parametrize("name", ["this:Anything", "pathlib:Path", "builtins:print"])
def test_stored_data_neither_imports_nor_calls(name):
    with pytest.raises(InvalidInputError, match="has not defined"):
        Codec().load({"$": "object", "class": name, "fields": {}})
    assert "this" not in sys.modules


def test_a_secret_is_refused_with_its_path():
    with pytest.raises(InvalidInputError, match=r"state\['a'\]\[0\]\['item'\], of type SecretStr"):
        Codec().dump({"a": [Box(Item=SecretStr("hunter2"))]}, "state")


def test_a_cycle_is_refused():
    cycle = []
    cycle.append(cycle)
    with pytest.raises(InvalidInputError, match="contains itself"):
        Codec().dump(cycle, "state")
