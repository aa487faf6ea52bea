"""Checkpoints: each stores only its change from the one before."""

import os
import threading
from typing import Any

import msgspec
from msgspec import Struct, field

from stateward.errors import StateIntegrityError
from stateward.log.records import Checkpoint, FailedCall, Pin
from stateward.runs.advice import SEED
from stateward.runs.fold import RunFold
from stateward.runs.steps import Steps
from stateward.values import encode
from stateward.values.delta import clone, diff, patch


class Position(Struct):
    """A checkpoint and all those under it, added up."""

    id: str = ""
    tree: Any = None
    """`[value, managed fields]`. Nobody outside this module holds any part of it."""
    counters: dict[str, int] = field(default_factory=dict)
    relied: dict[Pin, int] = field(default_factory=dict)
    """For each fact, the first checkpoint that depends on it."""
    failed: set[FailedCall] = field(default_factory=set)

    def advance(self, checkpoint: Checkpoint, delta: Any) -> None:
        self.id, self.tree = checkpoint.id, patch(self.tree, delta)
        if type(self.tree) is not list or len(self.tree) != 2 or type(self.tree[1]) is not dict:
            raise StateIntegrityError(f"Checkpoint {checkpoint.number} is malformed.")
        self.counters.update(checkpoint.counters)
        self.failed ^= set(checkpoint.failed)
        for pin in checkpoint.relied:
            self.relied.setdefault(pin, checkpoint.number)

    def whole(self, number: int) -> Checkpoint:
        """The same checkpoint, needing no base."""
        delta = encode(diff(None, self.tree, -1), limited=False)
        counters, failed = tuple(self.counters.items()), tuple(sorted(self.failed))
        return Checkpoint(self.id, number, delta, "", counters, tuple(self.relied), failed)


def materialise(fold: RunFold, number: int) -> Position:
    chain = [fold.checkpoints[number].payload]
    while chain[-1].base:
        under = fold.checkpoints.get(chain[-1].number - 1)
        if not under or under.payload.id != chain[-1].base:
            raise StateIntegrityError(f"The base of checkpoint {chain[-1].number} is missing.")
        chain.append(under.payload)
    position = Position()
    for checkpoint in reversed(chain):
        position.advance(checkpoint, msgspec.json.decode(checkpoint.delta))
    return position


class Checkpoints:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._attempt = steps.attempt
        self._number = 0
        self._position = Position()
        self._given = 0
        self._unsure = False
        self._start: tuple[dict[str, int], set[FailedCall]] | None = None
        self._lock = threading.Lock()

    def save(self, value: Any, managed: dict[str, Any], critical: bool) -> None:
        body = self._steps.body.ids
        with self._lock:
            number, newest = self._number + 1, self._attempt.fold.newest_checkpoint()
            # One that failed may have landed. It is no replay, and this one replaces it whole.
            if not newest or number > newest.number or self._unsure:
                base = Position()
                if newest and newest.number == self._number and not self._unsure:
                    base = self._at(newest)
                # The value is diffed apart, so that an error names its path and not the wrapper's.
                old = base.tree or [None, None]
                parts = [diff(old[0], value), diff(old[1], managed)]
                delta: list[Any] = ["list", [["edit", at, part] for at, part in enumerate(parts)]]
                if not base.id:
                    delta = ["set", [part[1] if part[0] == "set" else None for part in parts]]
                names = body.touched if base.id else body.counters
                counters = tuple((name, body.counters[name]) for name in list(names))
                given = list(self._steps.reliance.given)[self._given if base.id else 0 :]
                relied = tuple(pin for pin in given if pin not in base.relied)
                failed = tuple(sorted(base.failed ^ body.failures()))
                checkpoint = Checkpoint(
                    os.urandom(8).hex(), number, encode(delta), base.id, counters, relied, failed
                )
                self._unsure = True
                self._attempt.record(self._attempt.make(checkpoint), critical=critical)
                self._unsure = False
                base.advance(checkpoint, delta)
                self._position, self._given = base, len(self._steps.reliance.given)
                body.touched.clear()
                if critical and self._attempt.log.journal:
                    self._attempt.log.journal.wait_until_uploaded()
            self._number = number

    def skip_to_newest(self) -> None:
        """For a caller that is not replayed: its next checkpoint comes after all that there are."""
        newest = self._attempt.fold.newest_checkpoint()
        self._number = newest.number if newest else 0

    def restore(self) -> tuple[Any, dict[str, Any]] | None:
        steps, ids = self._steps, self._steps.body.ids
        with self._lock:
            newest = self._attempt.fold.newest_checkpoint()
            # Until the run has a checkpoint of its own, a loop goes back to its first `restore`.
            self._start = self._start or (dict(ids.counters), ids.failures())
            if not (newest and newest.number):
                ids.count_from(*self._start)
                ids.touched.update(ids.counters)
            if not newest:
                return None
            position = self._at(newest)
            if pointers := self._pointers(position):
                steps.require_standing(pointers, strong=False)
                for pin, pointer in pointers.items():
                    steps.reliance.given.setdefault(pin, pointer)
            if newest.number:
                ids.count_from(position.counters, position.failed)
            self._number, self._unsure = newest.number, False
            value, managed = clone(position.tree)
            return value, managed

    def _at(self, checkpoint: Checkpoint) -> Position:
        if self._position.id != checkpoint.id:
            self._position = materialise(self._attempt.fold, checkpoint.number)
        return self._position

    def _pointers(self, position: Position) -> dict[Pin, str]:
        """Where to redo from if a fact has fallen: the step that read it, if a step did."""
        pointers = {
            pin: f"checkpoint:{number - 1}"
            if number - 1 in self._attempt.fold.checkpoints
            else "start"
            for pin, number in position.relied.items()
        }
        for step, record in reversed(self._attempt.fold.results.items()) if pointers else ():
            pointers.update((pin, step) for pin in record.payload.relied if pin in pointers)
        if seed := self._attempt.fold.checkpoints.get(0):
            pointers.update((pin, SEED) for pin in seed.payload.relied if pin in pointers)
        return pointers
