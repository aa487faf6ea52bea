"""A loop whose item is not an argument never gives one item another's result."""

import gc
import tempfile
import uuid
import weakref
from dataclasses import dataclass
from datetime import UTC, date, datetime
from pathlib import Path
from time import time_ns

import pytest
from support.world import follow

from stateward import RunPausedError


@dataclass
class Order:
    name: str
    sent: list

    def ship(self, idempotency_key):
        self.sent.append(self.name)


class Parcel:
    __slots__ = ("label",)

    def __init__(self, name):
        self.label = {"to": name}


def closure(run, items, sent):
    for item in items:
        run.effect("ship", lambda idempotency_key: sent.append(item))  # noqa: B023


def one_function(run, items, sent):
    def ship(idempotency_key):
        sent.append(item)

    for item in items:  # noqa: B007
        run.effect("ship", ship)


def default_beside_a_count(run, items, sent):
    for at, item in enumerate(items):
        run.effect("ship", lambda idempotency_key, at=at, item=item: sent.insert(at, item))


def dict_beside_an_argument(run, items, sent):
    for row in ({"id": item, "state": "open"} for item in items):
        run.effect("ship", lambda how, idempotency_key: sent.append(row["id"]), "by air")  # noqa: B023


def method(run, items, sent):
    for item in items:
        run.effect("ship", Order(item, sent).ship)


def opaque_argument(run, items, sent):
    for item in items:
        run.effect("ship", lambda p, idempotency_key: sent.append(p.label["to"]), Parcel(item))


def keys(run, items, sent):
    for key in items:
        run.effect("ship", lambda idempotency_key: sent.append(key))  # noqa: B023


def batches(run, items, sent):
    for batch in map(list, items):
        run.effect("ship", lambda idempotency_key: sent.extend(batch))  # noqa: B023


def days(run, items, sent):
    for day in (date.fromordinal(ord(item)) for item in items):
        run.effect("ship", lambda idempotency_key: sent.append(chr(day.toordinal())))  # noqa: B023


def beside_large_settings(run, items, sent):
    config = {f"host{n}": {"port": n, "tries": 3} for n in range(10)}
    for row in ({"id": item} for item in items):
        run.effect("ship", lambda idempotency_key: config and sent.append(row["id"]))  # noqa: B023


def files_in_a_new_folder(run, items, sent):
    folder = f"/tmp/build-x{uuid.uuid4().hex[:7]}"
    for file in (Path(folder, item) for item in items):
        run.effect("ship", lambda idempotency_key: sent.append(file.name))  # noqa: B023


@pytest.mark.parametrize(("done", "again"), [("a", "bac"), ("ab", "bac"), ("a", "bc"), ("ab", "c")])
@pytest.mark.parametrize(
    "loop",
    [
        closure,
        one_function,
        default_beside_a_count,
        dict_beside_an_argument,
        method,
        opaque_argument,
        keys,
        batches,
        days,
        beside_large_settings,
        files_in_a_new_folder,
    ],
)
def test_a_loop_in_another_order_pauses(state, cut_off, loop, done, again):
    sent = []
    cut_off(lambda run: loop(run, done, sent))
    with pytest.raises(RunPausedError, match="matched by their order"), state.run("r") as run:
        loop(run, again, sent)
    assert sent == list(done)
    with state.run("r") as run:
        loop(run, "abc", sent)
    assert sent == list("abc")


def test_what_differs_in_every_attempt_is_no_change(state, cut_off):
    class Client:
        def __init__(self):
            self.session, self.requests = uuid.uuid4().hex, 0

        def get(self, *_):
            self.requests += 1
            return self.requests

    def program(run, items):
        client, total = Client(), 0

        def add():
            nonlocal total
            total += 1

        for item in items:
            request = uuid.uuid4().hex
            run.step("look", client.get)
            run.step("get", lambda: client.get(item, request))  # noqa: B023
            run.step("add", add)
            run.step("other", lambda: (add(), client.get(total)))

    cut_off(lambda run: program(run, "ab"))
    with state.run("r") as run:
        program(run, "abcd")
    assert state.runs.get("r").status == "finished"


@pytest.mark.parametrize("new", [tempfile.mktemp, time_ns, lambda: f"At {datetime.now(UTC)}"])
def test_a_temporary_name_or_the_time_is_no_item(state, cut_off, new):
    def program(run, turns):
        for value in [new() for _ in range(turns)]:
            run.step("poll", lambda: bool(value))  # noqa: B023

    cut_off(lambda run: program(run, 2))
    with state.run("r") as run:
        program(run, 3)
    assert state.runs.get("r").status == "finished"


def test_a_client_that_the_items_share_is_no_item(state, cut_off):
    class Job:
        def __init__(self, name, client):
            self.name, self.client = name, client

        def call(self):
            self.client["requests"] += 1

    def program(run, items, last=""):
        client = {"requests": 0}
        for job in (Job(item, client) for item in items):
            run.step("fetch", job.call)
            if job.name != last:
                run.step("store", job.call)
        return client["requests"]

    cut_off(lambda run: program(run, "ab", last="b"))
    with state.run("r") as run:
        assert program(run, "abc") == 3


def test_nothing_that_a_call_held_is_kept_alive(state, cut_off):
    def program(run):
        parcels = [Order(name, []) for name in "ab"]
        alive = list(map(weakref.ref, parcels))
        for at in range(2):
            run.effect("ship", parcels[at].ship)
        return alive

    cut_off(program)
    with state.run("r") as run:
        alive = program(run)
        gc.collect()
        assert [ref() for ref in alive] == [None, None]


def test_what_differs_between_two_recorded_attempts_is_no_item(state):
    def program(run, turns):
        session = uuid.uuid4().hex
        for _ in range(turns):
            run.step("poll", lambda: len(session))

    for turns in (1, 2):
        with pytest.raises(RunPausedError), state.run("r") as run:
            program(run, turns)
            raise run.pause("later")
    with state.run("r") as run:
        program(run, 1)
    assert state.runs.get("r").status == "finished"


def test_a_person_can_say_that_the_items_are_the_same(state, cut_off):
    def program(run, count):
        closure(run, [uuid.uuid4().hex for _ in range(count)], sent)

    sent = []
    cut_off(lambda run: program(run, 2))
    with pytest.raises(RunPausedError) as pause, state.run("r") as run:
        program(run, 3)
    follow(pause.value, "--accept")
    with state.run("r") as run:
        program(run, 3)
    assert len(sent) == 3


def through_a_helper(run, items, sent):
    def ship(name):
        run.effect("ship", lambda idempotency_key: sent.append(name))

    [ship(item) for item in items]


def objects(run, items, sent):
    for order in [Order(item, sent) for item in items]:
        run.effect("ship", order.ship)


def numbers(run, items, sent):
    for number, _ in zip(map(ord, items), items, strict=True):
        run.effect("ship", lambda idempotency_key: sent.append(chr(number)))  # noqa: B023


@pytest.mark.parametrize(
    "loop",
    [closure, default_beside_a_count, dict_beside_an_argument, through_a_helper, objects, numbers],
)
def test_a_loop_that_had_one_turn_pauses_at_another_first_item(state, cut_off, loop):
    sent = []
    cut_off(lambda run: loop(run, "a", sent))
    with pytest.raises(RunPausedError, match="matched by their order"), state.run("r") as run:
        loop(run, "b", sent)
        sent.append("went on")
    with state.run("r") as run:
        loop(run, "ab", sent)
    assert sent == list("ab")


def test_a_loop_round_the_run_or_before_the_call_has_no_item_of_it(state):
    sent = []
    for delivery in ("first", "second"):
        with state.run("r") as run:
            for name in ["x", uuid.uuid4().hex]:
                name.upper()
            run.effect("ship", lambda idempotency_key: sent.append((delivery, len(name))))  # noqa: B023
    assert sent == [("first", 32)]
