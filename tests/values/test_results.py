import collections
import dataclasses
import enum
import functools
import ipaddress
import json
import subprocess
import sys
import threading
import typing
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
import pytest
from support.cli import cli

import stateward
from stateward import InvalidInputError, StateIntegrityError
from stateward.log.records import Result
from stateward.runs.results import decode_result, encode_result
from stateward.values import dumps, encode, loads, rebuild, repack, to_json
from stateward.values.delta import diff, patch

T = typing.TypeVar("T")


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Point(typing.NamedTuple):
    x: int
    y: int = 7


@dataclasses.dataclass(frozen=True, slots=True)
class Parcel:
    grams: int


@dataclasses.dataclass
class Total:
    cents: int

    def __post_init__(self):
        self.cents *= 100
        self.label = f"{self.cents} cents"


class Line(msgspec.Struct, frozen=True, rename="camel", tag=True):
    unit_price: int
    note: str | msgspec.UnsetType = msgspec.UNSET
    parts: list = []

    def __post_init__(self):
        msgspec.structs.force_setattr(self, "unit_price", self.unit_price * 2)


@attrs.define
class Seat:
    row: int = attrs.field(converter=lambda row: row + 1)


class Price(pydantic.BaseModel, extra="allow"):
    cents: int = pydantic.Field(alias="dollars")
    note: str = pydantic.Field("", exclude=True)
    link: pydantic.HttpUrl | None = None
    at: datetime | None = None
    _seen: int = 0

    @pydantic.field_validator("cents")
    @classmethod
    def from_dollars(cls, dollars):
        return dollars * 100


class Box(pydantic.BaseModel, typing.Generic[T]):
    item: T


class Shape(pydantic.BaseModel):
    def area(self):
        return 0


class Square(Shape):
    side: int


@dataclasses.dataclass
class Drawing:
    shapes: "list[Shape]"


@dataclasses.dataclass
class Workspace:
    path: str

    def __del__(self):
        Path(self.path).touch()


def price():
    made = Price(dollars=5, note="n", link="https://a.example/b", at="2026-01-01T00:00Z", more=(1,))
    made._seen = 3
    return made


VALUES = [
    ((), (1, [2]), {3, "a"}, frozenset({(4,)}), bytearray(b"a")),
    {1: "a", "1": "b", (2, 3): {None: 1}, Parcel(1): {Parcel(2)}},
    [float("inf"), 1j, Decimal("1.10"), Fraction(1, 3), UUID(int=5), ipaddress.ip_network("::/0")],
    [Path("a/b"), PurePosixPath("c"), date(2026, 3, 1), timedelta(1, 2, 3)],
    [datetime(2026, 1, 1), datetime(2026, 1, 1, tzinfo=UTC)],
    datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
    datetime(2026, 3, 1, tzinfo=timezone(timedelta(hours=2), "EET")),
    [collections.deque([5], 9), collections.OrderedDict(b=1, a=2), collections.Counter("aab")],
    [collections.defaultdict(list, a=[1]), SimpleNamespace(a=(1,)), {"$tuple": [1]}],
    [Access.READ | Access.WRITE, Point(1), Total(2), Line(3), Seat(4)],
    [Box[Parcel](item=Parcel(1)), Box(item={"at": date(2026, 1, 1)})],
    pydantic.RootModel[list[int]]([1]),
    price(),
]


def replayed(function, returns=None):
    raw, typed = encode_result(function(), function, returns)
    # What `apply` passes on, without the classes, is the same.
    assert repack(raw) == raw
    return decode_result(Result("", raw, 0, typed=typed), function, returns)


def returning(value):
    return functools.partial(lambda box: box[0], [value])


@pytest.mark.parametrize("value", VALUES, ids=range(len(VALUES)))
def test_a_value_comes_back_equal_from_a_result_and_a_checkpoint(value):
    tree = patch(None, msgspec.json.decode(encode(diff(None, value))))
    assert diff(tree, value) == ["same"]
    for back in replayed(returning(value)), rebuild(tree, None):
        assert back == value
        assert dumps(back) == dumps(value)
    json.loads(to_json(loads(dumps(value))), parse_constant=pytest.fail)


def test_what_validators_left_behind_is_kept():
    back = replayed(price)
    assert (back.cents, back._seen, back.note, back.more) == (500, 3, "n", (1,))
    assert replayed(lambda: Price(dollars=1)).model_dump(exclude_unset=True) == {"cents": 100}
    assert replayed(lambda: Total(1)).label == "100 cents"


def test_a_class_with_methods_must_be_reachable_from_the_declared_type():
    square = Square(side=2)

    def draw() -> "dict[str, Drawing | None]":
        return {"a": Drawing([square])}

    assert replayed(draw) == draw()
    assert replayed(returning([square]), list[Shape]) == [square]
    assert replayed(lambda: Square(side=2)) == square
    assert replayed(lambda: draw()) == draw()
    with pytest.raises(InvalidInputError, match=r"value\[0\].*pass returns=Square"):
        replayed(returning([square]))


def test_a_class_that_a_replay_would_not_have_is_refused():
    def local():
        return dataclasses.make_dataclass("Row", ["a"])(1)

    def imported():
        from pstats import FunctionProfile

        return FunctionProfile("", 0, 0, 0, 0, "", 0)

    with pytest.raises(InvalidInputError, match="Row is not part of the declared type"):
        replayed(local)
    with pytest.raises(InvalidInputError, match="imported inside the function"):
        replayed(imported)
    assert replayed(lambda: collections.namedtuple("Row", "a b")(1, 2)).b == 2


def test_an_attribute_that_cannot_be_stored_is_refused():
    total = Total(1)
    total.lock = threading.Lock()
    with pytest.raises(InvalidInputError, match=r"value\['lock'\]: its type is lock"):
        replayed(returning(total))


def stored(name, returns, **fields):
    raw = encode({"$object": {"class": name, "fields": fields}})
    return decode_result(Result("", raw, 0, typed=True), returning(None), returns)


@pytest.mark.parametrize(
    ("name", "returns"),
    [
        ("this:Anything", None),
        ("pathlib:Path", Path),
        (f"{__name__}:Workspace", None),
        (f"{__name__}:Workspace", Box),
        (f"{__name__}:Parcel", Total),
    ],
)
def test_a_forged_result_names_no_class_of_its_own(name, returns):
    with pytest.raises(InvalidInputError, match="not part of the declared type"):
        stored(name, returns, path="acted")
    assert "this" not in sys.modules
    assert not Path("acted").exists()


@pytest.mark.parametrize(
    "packed",
    [
        {"$date": 5},
        {"$zone": "Europe"},
        {"$object": {}},
        {"$set": [[1]]},
        {"$secret": 1},
        {"$x": 1},
    ],
    ids=str,
)
def test_a_malformed_value_is_not_passed_on(packed):
    with pytest.raises(StateIntegrityError):
        repack(encode(packed))


def test_a_class_may_move_and_gain_a_default():
    assert stored("__main__:Point", Point, x=1) == Point(1, 7)
    with pytest.raises(StateIntegrityError, match=r"Point\.x was not stored"):
        stored("__main__:Point", Point, y=1)


def test_returns_converts_between_fields_and_objects():
    assert replayed(lambda: [{"grams": 1}], list[Parcel]) == [Parcel(1)]
    assert replayed(lambda: Square(side=1), dict) == {"side": 1}
    with pytest.raises(InvalidInputError, match="does not fit"):
        encode_result({"kilos": 1}, returning(None), Parcel)


def test_a_result_of_format_1_is_rebuilt_from_the_annotation():
    def weigh() -> list[Parcel]: ...

    assert decode_result(Result("", dumps([{"grams": 1}]), 0, typed=True), weigh, None) == [
        Parcel(1)
    ]


def test_a_reader_without_the_classes_gets_the_fields():
    raw = bytes(dumps([Total(1), Line(1), Point(1), Access.READ])).replace(b"test_results", b"gone")
    shown = loads(msgspec.Raw(raw))
    assert shown == [{"cents": 100}, {"type": "Line", "unitPrice": 2, "parts": []}, (1, 7), 1]
    assert shown[2].y == 7


def test_a_fact_holds_the_same_types():
    value = {1: (date(2026, 1, 1), {Access.READ}), 2: Point(1)}
    with stateward.open("sqlite:///state.db") as state:
        state.memory.put("k", value, source="s")
        assert repr(state.memory.release_state_for_use("k").value) == repr(value)


def test_a_change_to_a_list_of_models_is_small():
    turns = [Box(item=f"{n} " * 500) for n in range(50)]
    tree = patch(None, diff(None, Box(item=turns)))
    turns[-1].item += "more"
    turns = [*turns, Box(item="next")]
    for value in (Box(item=turns), Box(item=[*turns[3:-2], turns[-1]])):
        delta = encode(diff(tree, value))
        assert len(delta) < 400
        assert rebuild(patch(tree, msgspec.json.decode(delta)), Box) == value


def test_pydantic_is_not_imported_for_other_values():
    program = """
import dataclasses, sys, stateward
Row = dataclasses.make_dataclass("Row", ["a"])
with stateward.open("sqlite:///state.db") as state, state.run("r") as run:
    assert run.step("row", lambda a: Row({a}), 1) == Row({1})
assert "pydantic" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@dataclasses.dataclass
class Basket:
    total: typing.Annotated[Total | None, stateward.Managed()] = None
    shape: typing.Annotated[Shape | None, stateward.Managed(key="shape", source="s")] = None


def test_a_run_restores_objects_through_a_read_only_job_and_apply():
    drawing = Drawing([Square(side=1)])
    with (
        stateward.open("sqlite:///state.db", proposals="p") as state,
        pytest.raises(stateward.RunPausedError),
        state.run("r") as run,
    ):
        run.step("price", price)
        run.manage(Basket(Total(1), Square(side=2)))
        run.checkpoint(drawing)
        raise run.pause("later")
    cli("apply", "p", "--store", "sqlite:///state.db", status=0)
    assert '"cents": 500' in cli("logs", "r", "--values", "--store", "sqlite:///state.db").stdout
    with stateward.open("sqlite:///state.db") as state, state.run("r") as run:
        assert run.step("price", price) == price()
        basket = run.manage(Basket())
        assert run.restore(Drawing) == drawing
        assert basket == Basket(Total(1), Square(side=2))


def test_a_checkpoint_that_restore_would_not_rebuild_is_refused():
    with stateward.open("sqlite:///state.db") as state, state.run("r") as run:
        run.restore()
        with pytest.raises(InvalidInputError, match=r"restore\(Square\)"):
            run.checkpoint([Square(side=1)])
        run.checkpoint([Parcel(1)])
        assert run.restore() == [Parcel(1)]


def test_a_result_whose_class_is_gone_pauses_the_replay():
    with stateward.open("sqlite:///state.db") as state:
        with pytest.raises(stateward.RunPausedError), state.run("r") as run:
            run.step("s", lambda: Parcel(1))
            raise run.pause("later")
        with pytest.raises(stateward.RunPausedError, match="Old = New"), state.run("r") as run:
            run.step("s", lambda: Total(1), returns=Total)


def test_a_scripts_classes_are_the_same_however_it_is_started():
    Path("job.py").write_text("""
import dataclasses, stateward
class Shape: ...
@dataclasses.dataclass
class Square(Shape):
    side: int
class TooSmallError(Exception): ...
def measure():
    raise TooSmallError(Square(1))
def main(run):
    assert run.step("draw", lambda: Square(1), returns=Shape) == Square(1)
    try:
        run.step("measure", measure)
    except TooSmallError as error:
        assert error.args == (Square(1),)
        run.step("after", lambda: None)
if __name__ == "__main__":
    with stateward.open("sqlite:///state.db") as state, state.run("r") as run:
        main(run)
        raise run.pause("later")
""")
    assert (
        b"later"
        in subprocess.run([sys.executable, "job.py"], capture_output=True, check=False).stderr
    )
    again = ["-m", "stateward", "run", "job.py", "--run", "r", "--store", "sqlite:///state.db"]
    subprocess.run([sys.executable, *again], check=True)
