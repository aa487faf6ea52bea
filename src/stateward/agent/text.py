"""Text on its way to a model or into the store: without secrets, measured, and marked."""

import json
import re
from typing import Any

from stateward._util.redact import redact

# Prose has about 4 bytes to a token, and code and Chinese about 3. Budgets err on the safe side.
_BYTES_PER_TOKEN = 3


def clean(text: str) -> str:
    return redact(text).encode(errors="replace").decode()


def cleaned(value: Any) -> Any:
    """Cleans each string before JSON's escapes can disguise a secret in it."""
    if isinstance(value, dict):
        return {clean(str(key)): cleaned(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [cleaned(item) for item in value]
    return clean(value) if isinstance(value, str) else value


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)


def tokens(text: str) -> int:
    """An estimate, the same for every provider."""
    return -(-len(text.encode(errors="replace")) // _BYTES_PER_TOKEN)


def shorten(text: str, limit: int) -> str:
    """Keeps the start and the end, where a log or a traceback has its point."""
    if tokens(text) <= limit:
        return text
    data, room = text.encode(), max(0, limit - 6) * _BYTES_PER_TOKEN
    start, end = data[: room * 2 // 3], data[len(data) - room // 3 :]
    return f"{start.decode(errors='ignore')}\n[... cut ...]\n{end.decode(errors='ignore')}"


def untrusted(source: str, text: str) -> str:
    """The mark helps a model. What binds it is in the tools."""
    text = re.sub(r"(?i)<(?=[\s/]{0,20}untrusted)", "&lt;", text)
    return f'<untrusted source="{source}">\n{text}\n</untrusted>'
