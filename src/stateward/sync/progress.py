"""A saga's progress as records of its run. A reply writes only the pages that it changes."""

from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from stateward.runs.checkpoints import materialise
from stateward.runs.fold import RunFold
from stateward.sync.saga import Leg, Progress
from stateward.values import loads

T = TypeVar("T")

_HEAD = "saga"
_PAGE = 32
_MOST_INLINE = 500
"""A longer result gets a record of its own, or every change to its page would store it again."""


def typed(raw: Raw, kind: type[T]) -> T:
    """A stored value with no escapes in it is plain JSON, and is far quicker to read as that."""
    if b'"$' in bytes(raw):
        return msgspec.convert(loads(raw), kind)
    return msgspec.json.decode(raw, type=kind)


class Stored:
    def __init__(self, fold: RunFold) -> None:
        self._fold = fold
        self._head: object = None
        self._progress: Progress | None = None

    def updated(self) -> float:
        head = self._fold.progress.get(_HEAD)
        return head.header.time if head else 0

    def read(self) -> Progress | None:
        """The caller must not change it."""
        slots = self._fold.progress
        if _HEAD not in slots:
            # Format 1 kept the whole of it in a checkpoint.
            newest = self._fold.newest_checkpoint()
            tree = materialise(self._fold, newest.number).tree[0] if newest else None
            return msgspec.convert(tree, Progress) if tree else None
        if self._head is not slots[_HEAD]:
            progress = typed(slots[_HEAD].payload.data, Progress)
            while page := slots.get(f"legs/{len(progress.legs)}"):
                progress.legs |= typed(page.payload.data, dict[str, Leg])
            for slot, record in slots.items():
                if slot.startswith("result/"):
                    progress.legs[slot.removeprefix("result/")].result = loads(record.payload.data)
            self._head, self._progress = slots[_HEAD], progress
        return self._progress

    def copy(self) -> Progress | None:
        if not (progress := self.read()):
            return None
        return replace(progress, legs={name: replace(leg) for name, leg in progress.legs.items()})

    def changes(self, new: Progress) -> Iterator[tuple[str, Any]]:
        """The slots to write, with their values, for `new` to be what is stored."""
        old = self.read() if _HEAD in self._fold.progress else None
        if old == new:
            return
        yield _HEAD, msgspec.to_builtins(replace(new, legs={}))
        before, after = list(old.legs.items()) if old else [], list(new.legs.items())
        for start in range(0, len(after), _PAGE):
            if (legs := after[start : start + _PAGE]) == before[start : start + _PAGE]:
                continue
            page = msgspec.to_builtins(dict(legs))
            for name, leg in legs:
                if len(msgspec.json.encode(leg.result)) > _MOST_INLINE:
                    result = page[name].pop("result")
                    if not old or old.legs[name].result != result:
                        yield f"result/{name}", result
            yield f"legs/{start}", page
