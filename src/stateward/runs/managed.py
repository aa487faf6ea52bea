"""Fields of a user's object that checkpoints save, and `restore` brings back."""

import re
import typing
from collections.abc import Callable, Iterator
from types import GenericAlias
from typing import Any

from msgspec import Struct

from stateward.errors import InvalidInputError, StateExpiredError, StateSourceInvalidError
from stateward.memory.client import GovernedStateClient, release_before
from stateward.memory.types import GovernedState
from stateward.runs.steps import Steps
from stateward.values import dumps, rebuild
from stateward.values.classes import Classes
from stateward.values.packing import read_tree


class Managed(Struct, frozen=True):
    """Marks a field: `total: Annotated[int, Managed()]`.

    With a `key`, the field is a fact, and comes back only through the gate. With a `source` too,
    a checkpoint writes the fact when the field has changed. Both may name the object's attributes,
    as in `order:{id}:risk`.
    """

    key: str = ""
    source: str = ""


class ManagedObjects:
    def __init__(self, memory: GovernedStateClient, steps: Steps) -> None:
        self._memory = memory
        self._steps = steps
        self._objects: dict[str, Any] = {}
        self._written: dict[str, bytes] = {}

    def add(self, target: Any, name: str) -> None:
        if name in self._objects or not list(_fields(target)):
            problem = "is managed already" if name in self._objects else "has no Managed field"
            raise InvalidInputError(f"{name!r} {problem}.")
        self._objects[name] = target

    def collect(self) -> dict[str, Any]:
        """The plain fields. A fact's value stays out of checkpoints; only its key is noted."""
        saved: dict[str, Any] = {}
        for name, target in self._objects.items():
            fields = saved[name] = {}
            for field, _, mark in _fields(target):
                value = getattr(target, field, None)
                if not mark.key:
                    fields[field] = value
                elif value is not None:
                    key = fields[field] = _fill(mark.key, target)
                    if mark.source and self._written.get(key) != bytes(dumps(value)):
                        self._memory.put(key, value, source=_fill(mark.source, target))
                        self._written[key] = bytes(dumps(value))
        return saved

    def names(self) -> Callable[[type], str]:
        """Names a class for a checkpoint, if the fields' annotations reach it."""
        kinds = tuple(kind for target in self._objects.values() for _, kind, _ in _fields(target))
        return Classes(GenericAlias(tuple, kinds)).name

    def restore(self, saved: dict[str, Any]) -> None:
        """Sets all of the fields or, if a fact is withheld, none."""
        settings = []
        for name, target in self._objects.items():
            for field, kind, mark in _fields(target):
                if field in saved.get(name, ()):
                    value = saved[name][field]
                    if mark.key:
                        value = self._release(name, field, value, kind)
                    elif value is not None:
                        value = rebuild(value, kind, secrets=self._steps.secrets)
                    settings.append((target, field, value))
        for target, field, value in settings:
            setattr(target, field, value)

    def _release(self, name: str, field: str, key: str, kind: Any) -> Any:
        try:
            state = self._as_checkpointed(key)
        except (StateSourceInvalidError, StateExpiredError) as error:
            what = f"{name}.{field} cannot be restored. {error}"
            raise self._steps.advice.redo("fact_fallen", what, "start") from error
        # The released value has an object's fields only. A rule's default has no stored version.
        version = self._steps.attempt.gate.version_at((key, state.metadata.generation_id))
        raw = version.fact.value if version and version.fact else dumps(state.value)
        value = None if state.value is None else rebuild(read_tree(raw), kind)
        self._written[key] = bytes(dumps(value))
        return value

    def _as_checkpointed(self, key: str) -> GovernedState:
        """A checkpoint writes its facts first. If it went no further, they are ahead of it."""
        attempt, name = self._steps.attempt, f"put:{key}"
        following = f"{name}#{self._steps.replay.body.numbers.get(name, 0) + 1}"
        if not (ahead := attempt.fold.results.get(following)) or not ahead.payload.wrote:
            return self._memory.release_state_for_use(key)
        return release_before(self._memory, ahead.payload.wrote[0])


def _fields(target: Any) -> Iterator[tuple[str, Any, Managed]]:
    for field, hint in typing.get_type_hints(type(target), include_extras=True).items():
        for mark in getattr(hint, "__metadata__", ()):
            if mark is Managed or isinstance(mark, Managed):
                yield field, hint.__origin__, mark if isinstance(mark, Managed) else Managed()


def _fill(template: str, target: Any) -> str:
    try:
        return re.sub(r"\{(\w+)\}", lambda match: str(getattr(target, match[1])), template)
    except AttributeError as error:
        raise InvalidInputError(f"{template!r} cannot be filled in: {error}.") from error
