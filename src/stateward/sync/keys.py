"""The orchestrator holds one key. Each target holds a key derived from it, for that target alone.

A secret is a comma-separated ring: the first key seals, and all of them open.
"""

import os
import re

from stateward.errors import EncryptionKeyError
from stateward.log.keys import KEY_BYTES, derive

ORCHESTRATOR = "STATEWARD_SYNC_KEY"
TARGET = "STATEWARD_SYNC_TARGET_KEY"

_PREFIXES = {ORCHESTRATOR: "swo_", TARGET: "swt_"}


def new() -> bytes:
    return os.urandom(KEY_BYTES)


def for_target(ring: list[bytes], repository: str) -> list[bytes]:
    return [derive(key, f"sync target {repository}") for key in ring]


def identifier(key: bytes) -> str:
    return derive(key, "sync key id")[:8].hex()


def spell(ring: list[bytes], variable: str) -> str:
    return ",".join(_PREFIXES[variable] + key.hex() for key in ring)


def read(variable: str, text: str = "") -> list[bytes]:
    """Parses `text`, or else the variable. No message quotes either."""
    parts = re.findall(r"[^\s,\ufeff]+", (text or os.environ.get(variable, "")).lower())
    prefix = _PREFIXES[variable]
    if parts and all(re.fullmatch(f"{prefix}[0-9a-f]{{{2 * KEY_BYTES}}}", p) for p in parts):
        return [bytes.fromhex(part.removeprefix(prefix)) for part in parts]
    command = "new" if variable == ORCHESTRATOR else "for OWNER/NAME"
    raise EncryptionKeyError(
        f"{variable} is {'not a key of the right kind' if parts else 'not set'}. It takes the "
        f"output of `stateward sync key {command}`, which starts with {prefix}."
    )
