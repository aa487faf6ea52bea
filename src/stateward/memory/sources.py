"""How a source stands now."""

from msgspec.structs import replace

from stateward.errors import StateNotFoundError
from stateward.log.records import Source
from stateward.memory.gate import Gate


def source_now(gate: Gate, name: str) -> Source:
    """It has expired once its time has passed, whether or not `gc` has recorded that."""
    with gate.main.lock:
        source = gate.index.source(name)
        if not source and not gate.index.under(name):
            raise StateNotFoundError(f"There is no source {name!r}.")
    source = source or Source(name, "active")
    due = source.expires_at and source.expires_at <= gate.log.clock.now()
    return replace(source, status="expired") if due and source.status == "active" else source
