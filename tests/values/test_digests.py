import argparse
import collections
import dataclasses
import enum
import os
import re
import threading
from datetime import date
from functools import partial
from pathlib import Path
from types import MappingProxyType, SimpleNamespace

import attrs
import numpy as np
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stateward.values import fingerprint
from stateward.values.digests import fingerprint_call


@attrs.define
class Seat:
    row: int

    def book(self): ...


class Open(pydantic.BaseModel, extra="allow"):
    pass


class Client:
    def send(self): ...


@pytest.mark.parametrize(
    "make",
    [
        lambda n: collections.deque([n]),
        lambda n: collections.UserList([n]),
        lambda n: collections.ChainMap({"a": n}),
        lambda n: MappingProxyType({"a": n}),
        lambda n: {n: 0}.keys(),
        lambda n: {"a": n}.values(),
        lambda n: {"a": [n]}.items(),
        lambda n: SimpleNamespace(a=n),
        lambda n: argparse.Namespace(a=n),
        lambda n: np.arange(5000) == 2500 + n,
        lambda n: np.zeros((n, 2 // n)),
        lambda n: np.array([{"a": n}], dtype=object),
        lambda n: np.int32(n),
        lambda n: memoryview(bytes([n])),
        lambda n: re.compile(str(n)),
        lambda n: n * 1j,
        lambda n: pydantic.HttpUrl(f"https://a.example/{n}"),
        lambda n: Open(more=n),
        Seat,
        lambda n: Seat(n).book,
        lambda n: partial(print, end=n),
    ],
)
def test_data_counts_by_its_content(make):
    assert fingerprint(make(1)) == fingerprint(make(1)) != fingerprint(make(2))


def test_other_objects_count_by_their_type_and_are_collected():
    loop = SimpleNamespace()
    loop.me = loop
    lock, opaque = threading.Lock(), []
    others = [Client(), Client().send, os.environ, iter([1]), loop]
    digest = fingerprint([*others, SimpleNamespace(lock=lock)], opaque)
    assert [*map(id, opaque)] == [*map(id, [*others, lock])]
    others[:2] = Client(), Client().send
    assert digest == fingerprint([*others, SimpleNamespace(lock=threading.Lock())])


def test_a_secret_counts_by_its_variables_name(monkeypatch):
    def digest(variable, token):
        with monkeypatch.context() as patched:
            patched.setenv(variable, token)
            return fingerprint([token, {"Authorization": f"Bearer {token}"}, token.encode()])

    first = digest("API_TOKEN", "made-up-1f3a")
    assert first == digest("API_TOKEN", 'made-"up"-é77c') != digest("BOT_TOKEN", "made-up-1f3a")
    assert digest("MODEL", "made-up-1f3a") != digest("MODEL", "made-up-77c0")


def test_the_digests_of_format_1_still_hold():
    row = dataclasses.make_dataclass("Row", ["a"])
    colour = enum.Enum("Colour", "RED")
    value = [1, True, 1.0, "é", b"1", (1,), {1}, {"b": 1, 2: None}, Path("a"), date(2026, 1, 1)]
    assert (
        fingerprint([value, row(1), colour.RED, range(3), Client().send])
        == "4cdc5719ec7758bc3de35c496adf932b"
    )


@given(st.lists(st.integers() | st.text() | st.booleans(), max_size=4))
def test_the_short_cut_for_a_calls_arguments_gives_the_same_digest(args):
    assert fingerprint_call(tuple(args), {}, []) == fingerprint([tuple(args), {}])
