"""How stored text and values read on the page. The templates then escape all of it."""

import re
from datetime import datetime
from typing import Any

from markupsafe import Markup
from rich.cells import cell_len, set_cell_size

from stateward._util.redact import redact
from stateward.audit.layout import cut
from stateward.values import to_json

_LONGEST = 100_000
# Controls, marks that reorder their neighbours, and halves of a character.
_HIDDEN = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)
# An indented line is a command. A line break inside its quotes belongs to a name, and starts none.
_REMEDY_LINE = re.compile(r"""  ((?:'[^']*'|"[^"]*"|.)+)|(.+)""")
_TONES = {
    name: tone
    for tone, names in {
        "good": "finished released done applied intact active allowed",
        "busy": "running applying asked undoing compensating proposed waiting reverting",
        "warning": "warning paused held unconfirmed expired denied superseded not_done "
        "moved timed_out kept approval conflict question recheck ended compensated to_undo stalled",
        "error": "error failed invalid revoked withdrawn erased in_doubt damaged stuck undo_failed "
        "cut_off rejected",
    }.items()
    for name in names.split()
}


def visible(output: Any) -> Any:
    """Every expression in a template passes through this."""
    if isinstance(output, Markup) or not isinstance(output, str):
        return output
    return _HIDDEN.sub(lambda match: f"\\u{ord(match[0]):04x}", output)


def remedy_lines(remedy: str) -> list[tuple[str, str]]:
    """Each is a command or else a sentence."""
    return _REMEDY_LINE.findall(remedy)


def tone(status: str) -> str:
    return _TONES.get(status, "plain")


def shown(value: Any) -> str:
    return bounded(to_json(value, indent=2))


def brief(value: Any) -> str:
    return cut(redact(to_json(value)), 200)


def bounded(text: object) -> str:
    """An encrypted store may hold a secret, which is masked before a cut could split it."""
    text = redact(str(text))
    if len(text) <= _LONGEST:
        return text
    return f"{text[:_LONGEST]}\n… and {len(text) - _LONGEST:,} more characters."


def fitted(text: str, columns: int) -> str:
    """For a drawing, where text cannot wrap."""
    text = visible(text)
    return text if cell_len(text) <= columns else set_cell_size(text, columns - 1) + "…"


def stamp(moment: datetime | str) -> str:
    return moment if isinstance(moment, str) else moment.strftime("%Y-%m-%dT%H:%M:%SZ")


def seconds(moment: str) -> float:
    return datetime.fromisoformat(moment).timestamp()


def span(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= size:
            return f"{seconds // size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"
