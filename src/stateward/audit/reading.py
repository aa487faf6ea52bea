"""What `main` has said of a run."""

from typing import Any

import msgspec
from msgspec.structs import replace

from stateward.log.log import MAIN
from stateward.log.records import Actor, Record, decode_record
from stateward.memory.gate import Gate


def trail(gate: Gate, run: str) -> list[Record[Any]]:
    """All that `main` has ever said of one run: its changes of status, and the gate's events."""
    query = "SELECT position, time, actor, record FROM trail WHERE run = ? ORDER BY rowid"
    with gate.main.lock:
        rows, cursor = gate.index.db.rows(query, (run,)), gate.index.cursor()
        # An index that began at a snapshot has, of the time before, only each run's last state.
        if not cursor.complete and rows and rows[0][0] <= cursor.compacted:
            gate.main.backfill()
            rows = gate.index.db.rows(query, (run,))
    records = []
    for position, time, actor, line in rows:
        record, who = decode_record(line), msgspec.json.decode(actor, type=Actor)
        record.header = replace(record.header, stream=MAIN, position=position, time=time, actor=who)
        records.append(record)
    return records
