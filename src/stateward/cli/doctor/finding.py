from typing import Literal

from msgspec import Struct


class Finding(Struct, frozen=True):
    level: Literal["ok", "warning", "problem"]
    subject: str
    message: str
    fix: str = ""
    """The line to add or to run, where the message does not have it already."""
