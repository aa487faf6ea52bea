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
from pydantic import BaseModel, ConfigDict, Field, RootModel, SecretStr, field_validator

from stateward.errors import InvalidInputError, StateIntegrityError
from stateward.values.codec import Codec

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

    @field_validator("note")
    @classmethod
    def stripped(cls, note):
        return note.strip()


@dataclass
class Workspace:
    path: str

    def __del__(self):
        Path(self.path).touch()


class Client(BaseModel):
    path: str

    def model_post_init(self, context):
        Path(self.path).touch()


class Heir(Client):
    pass


class Lazy(NamedTuple):
    path: str

    @property
    def content(self):
        Path(self.path).touch()


class Holder:
    def text(self):
        return "its own"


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


def stored_as(cls, **fields):
    name = f"{cls.__module__}:{cls.__qualname__}"
    return {"$": "object", "class": name, "fields": fields, "set": []}


@pytest.mark.parametrize("cls", [Workspace, Client, Heir, Lazy])
def test_a_class_with_methods_is_rebuilt_only_if_it_is_declared(cls):
    remedy = rf"types=\[{cls.__name__}\]"
    with pytest.raises(InvalidInputError, match=remedy):
        Codec().load(stored_as(cls, path="acted"))
    assert not Path("acted").exists()
    path = str(Path("declared").absolute())
    value = Codec([cls]).load(stored_as(cls, path=path))
    assert (type(value), value.path) == (cls, path)
    with pytest.raises(InvalidInputError, match=rf"state\[0\].*{remedy}"):
        Codec().dump([value], "state")


@pytest.mark.parametrize("types", [Parcel, Colour, ["Parcel"], [list[Parcel]]])
def test_types_must_be_a_list_of_classes(types):
    with pytest.raises(InvalidInputError, match="list of classes"):
        Codec(types)


def test_a_stored_field_cannot_replace_a_method():
    assert Codec().load(stored_as(Parcel, grams=1, __eq__=1, removed=2)) == Parcel(1)
    codec = Codec([Holder])
    codec.holders = (Holder,)
    for name in ("text", "__dict__"):
        with pytest.raises(StateIntegrityError, match="replace one of its methods"):
            codec.load(stored_as(Holder, **{name: {"text": 1}}))


@pytest.mark.parametrize(
    "stored",
    [
        {"$": []},
        {"$": "object"},
        {"$": "object", "class": 1},
        {"$": "decimal", "value": "one"},
        {"$": "zone", "value": "../../etc/passwd"},
        {"$": "timedelta", "value": [10**30]},
        stored_as(Point),
        stored_as(Colour) | {"value": "blue"},
    ],
    ids=str,
)
def test_a_malformed_value_is_refused(stored):
    with pytest.raises(StateIntegrityError, match="does not fit"):
        Codec().load(stored)


def test_a_secret_is_refused_with_its_path():
    with pytest.raises(InvalidInputError, match=r"state\['a'\]\[0\]\['item'\]: .* is SecretStr"):
        Codec().dump({"a": [Box(Item=SecretStr("hunter2"))]}, "state")


def test_a_cycle_is_refused():
    cycle = []
    cycle.append(cycle)
    with pytest.raises(InvalidInputError, match="contains itself"):
        Codec().dump(cycle, "state")
