"""The workload, as the store's recent runs show it."""

from collections import Counter
from typing import Any

import msgspec
from msgspec import Struct, field

from stateward.audit.cost import engines
from stateward.audit.cost.settings import Workload
from stateward.audit.elapsed import Elapsed
from stateward.audit.entries import Usage, parsed
from stateward.audit.model import ModelUse
from stateward.audit.reading import trail
from stateward.engine import Engine
from stateward.log import records as kinds
from stateward.log.codec import WORTH_COMPRESSING, WORTH_COMPRESSING_ON_DISK
from stateward.log.commit import compress
from stateward.log.records import Record
from stateward.log.tail import Tail
from stateward.memory.index import RunRow

_DAY = 86400
_SAMPLE = 50
_DIGEST_BYTES = 67


class Recorded(Struct):
    sampled: int
    workload: dict[str, float]
    """Those fields of a `Workload` that can be measured."""
    models: list[ModelUse] = field(default_factory=list)
    """Summed over the sample."""
    more_on_disk: float = 0
    """The bytes that a run takes more on SQLite, which leaves small commits uncompressed."""


def measure(engine: Engine, series: str = "") -> Recorded | None:
    """Counts the runs begun in the last 30 days, and reads the newest of those."""
    now, every = engine.log.clock.now(), engine.runs.rows(series=series)
    if not (rows := [row for row in every if row.state.started >= now - 30 * _DAY]):
        return None
    # A store that is younger than a month stands for one at the same rate.
    days = min(30, max(1, (now - min(row.state.started for row in every)) / _DAY))
    # An unfinished run has done only part of its work, and a thinned one has kept only part.
    finished = [row for row in rows if row.state.status == "finished"]
    sample = ([row for row in finished if not row.state.thinned] or finished or rows)[:_SAMPLE]
    tally = _Tally(engine)
    for row in sample:
        tally.add_run(row)
    counts = tally.counts
    each = {name: counts[name] / len(sample) for name in ("jobs", "steps", "effects", "writes")}
    each["jobs"] = max(1, each["jobs"])
    units = max(1, counts["steps"] + counts["effects"] + counts["writes"])
    overhead = engines.records(msgspec.convert(each, Workload)) * engines.RECORD_BYTES * len(sample)
    workload = {
        "runs": len(rows) * 30 / days,
        **each,
        "step_time": tally.seconds / units,
        "step_bytes": max(0, tally.bytes - overhead) / units,
    }
    rounded = {name: round(amount, 3) for name, amount in workload.items()}
    return Recorded(len(sample), rounded, list(tally.models.values()), tally.more / len(sample))


class _Tally:
    def __init__(self, engine: Engine) -> None:
        self.counts: Counter[str] = Counter()
        self.seconds, self.bytes, self.more = 0.0, 0, 0
        self.models: dict[str, ModelUse] = {}
        self._engine = engine

    def add_run(self, row: RunRow) -> None:
        for record in trail(self._engine.gate, row.name):
            self._weigh(record)
        seen: set[tuple[str, float]] = set()
        elapsed = Elapsed()
        for commit in Tail(self._engine.log, row.state.stream).commits():
            for record in commit.records:
                self._weigh(record)
                match payload := record.payload:
                    case kinds.Attempt(upkeep=False):
                        self.counts["jobs"] += 1
                    case kinds.Checkpoint():
                        self.counts["steps"] += 1
                    case kinds.Attachment(blob=kinds.Blob(name)):
                        stored = self._engine.log.backend.load(name, 0, 1).commits
                        self.bytes += sum(map(len, stored))
                    case kinds.Result() if (record.step, payload.started) not in seen:
                        seen.add((record.step, payload.started))
                        self.seconds += elapsed.add(payload.started, payload.seconds)
                        self._add_result(record)

    def _add_result(self, record: Record[kinds.Result]) -> None:
        result, main = record.payload, self._engine.main
        self.counts["effects" if result.effect else "writes" if result.wrote else "steps"] += 1
        if result.wrote:
            self._weigh(record)  # `main` has it too.
        for pin in result.wrote:
            with main.lock:
                version = main.fold.version(*pin)
            if version and version.fact:
                self._weigh(Record(version.fact, record.run, record.step))
        if (usage := parsed(result.usage, Usage)) and usage.model:
            usage.add_to(self.models)

    def _weigh(self, record: Record[Any]) -> None:
        line = record.encode()
        size = len(line)
        if size > WORTH_COMPRESSING:
            size = min(size, len(compress(line, self._engine.config.compression())))
        self.bytes += size + _DIGEST_BYTES
        self.more += (len(line) - size) * (len(line) < WORTH_COMPRESSING_ON_DISK)
