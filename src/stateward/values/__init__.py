"""Users' values: how they are stored, read back, compared and shown.

| Module | Job |
|---|---|
| `standard`, `objects` | What can be stored, and how each type is taken apart and put together |
| `declared`, `classes` | Which classes stored data may name |
| `packing`, `reading` | A value to JSON, and back |
| `references` | Secrets, which are stored as the names of their variables |
| `codec` | The same types in a framework's checkpoints |
| `delta`, `digests`, `showing` | Changes between values; digests of arguments; JSON for people |
| `failures`, `responses` | Exceptions, and the HTTP responses that they carry |
"""

from stateward.values.digests import fingerprint
from stateward.values.names import check_name
from stateward.values.packing import MAX_VALUE_BYTES, NULL, dumps, encode, pack
from stateward.values.reading import loads, rebuild, repack
from stateward.values.showing import as_json, to_json

__all__ = [
    "MAX_VALUE_BYTES",
    "NULL",
    "as_json",
    "check_name",
    "dumps",
    "encode",
    "fingerprint",
    "loads",
    "pack",
    "rebuild",
    "repack",
    "to_json",
]
