"""Keeps a forked child away from what belongs to its parent.

A child has copies of its parent's sockets, locks and unsaved records. Two processes on one socket
take each other's replies, and two that save the same records damage a run. So in the child, each
object that holds such things refuses every use, and is never closed.
"""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import cache
from typing import Any, NoReturn, Protocol
from weakref import WeakValueDictionary

from stateward.errors import InvalidInputError

_ADVICE = (
    "In the other process, call stateward.open() for a handle of its own. To record its work in "
    "a run, return the result to the parent's step."
)


class Quiescent(Protocol):
    def at_rest(self) -> AbstractContextManager[object]:
        """Until the block ends, it holds nothing that would do harm by merely being inherited."""


def confine(*things: object) -> None:
    """Only this process may use them."""
    _confined.update({id(thing): thing for thing in things if thing is not None})


def inherited(thing: object) -> bool:
    return vars(type(thing)).get("__getattribute__") is _refuse


def has_inherited() -> bool:
    """Whether this process was forked from one that had opened a store."""
    return bool(_kept)


def rest_at_forks(thing: Quiescent) -> None:
    _resting[id(thing)] = thing


def in_child(reset: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


def refuse_pickling(thing: object) -> NoReturn:
    raise TypeError(f"An open store or run cannot be sent to another process. {_ADVICE}")


def _refuse(thing: object, name: str) -> Any:
    if name == "close":
        return lambda: None
    if name.startswith("__"):
        return object.__getattribute__(thing, name)
    raise InvalidInputError(f"This store or run belongs to the parent process. {_ADVICE}")


@cache
def _refusing(kind: type) -> type:
    """Changing an object's class in the child spares the parent a check in every call."""
    return type(kind.__name__, (kind,), {"__slots__": (), "__getattribute__": _refuse})


_confined: WeakValueDictionary[int, Any] = WeakValueDictionary()
_resting: WeakValueDictionary[int, Quiescent] = WeakValueDictionary()
_kept: list[object] = []
_forking = threading.Lock()
_rest = ExitStack()


def _before() -> None:
    _forking.acquire()
    _rest.callback(_forking.release)
    for reference in _resting.valuerefs():
        if thing := reference():
            _rest.enter_context(thing.at_rest())


def _after() -> None:
    _rest.pop_all().close()


def _disown() -> None:
    _after()
    # Kept, because freeing a connection would say goodbye to the server on the parent's behalf.
    _kept.extend(things := list(_confined.values()))
    _confined.clear()
    for thing in things:
        _resting.pop(id(thing), None)
        thing.__class__ = _refusing(thing.__class__)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_disown)
