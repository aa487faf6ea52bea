"""The fold of a `data/` stream, in which an integration keeps records of its own."""

from collections.abc import Callable
from typing import Any

from stateward.log.fold import Fold, Keep
from stateward.log.records import Event, Forget, Record


class Entries(Fold):
    """Events by the name in their `step`. A later one replaces an earlier; `Forget` removes."""

    def reset(self) -> None:
        super().reset()
        self.entries: dict[str, Record[Event]] = {}

    def apply(self, record: Record[Any]) -> None:
        match record.payload:
            case Event():
                self.entries[record.step] = record
            case Forget(steps=names):
                for name in names:
                    self.entries.pop(name, None)
            case _:
                super().apply(record)

    def judge(self) -> Callable[[Record[Any]], Keep]:
        live = {record.salt for record in self.entries.values()}
        return lambda record: "live" if record.salt in live else "drop"
