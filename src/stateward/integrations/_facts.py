"""What the frameworks' memories share: keys made of several names, and a search by words."""

import re
from urllib.parse import unquote


def join_key(*names: str) -> str:
    """Stays readable, so that a policy's patterns and `stateward state list` can name it."""
    return ":".join(name.replace("%", "%25").replace(":", "%3A") for name in names)


def split_key(key: str) -> list[str]:
    return [unquote(name) for name in key.split(":")]


def relevance(query: str, value: object) -> float:
    """The share of the query's words that the value's text has, whatever their case."""
    wanted = _words(query)
    return len(wanted & _words(value)) / len(wanted) if wanted else 0


def _words(value: object) -> set[str]:
    if isinstance(value, dict):
        return _words([*value, *value.values()])
    if isinstance(value, list):
        return set().union(*map(_words, value))
    return set() if isinstance(value, bytes) else set(re.findall(r"\w+", str(value).casefold()))
