"""Turns an issue's text into words, and separates its prose from code and comments."""

import re
import unicodedata
from itertools import pairwise

# An issue says what it is near the top; what follows is mostly logs.
_READ_CHARACTERS = 20_000

# Scripts that are written without spaces: Thai, kana and Han. Each character counts as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+|[?!]")
_WORD_OR_SIGN = re.compile(rf"[^\W{_UNSPACED}]+|\S")
_NOT_PROSE = re.compile(r"<!--.*?(?:-->|\Z)|```.*?(?:```|\Z)|https?://\S+", re.DOTALL)


def tidy(text: str) -> str:
    """The start of the text, in one Unicode form and with one kind of line end."""
    text = text[: 2 * _READ_CHARACTERS].replace("\r\n", "\n")[:_READ_CHARACTERS]
    return unicodedata.normalize("NFKC", text)[:_READ_CHARACTERS].strip()


def prose(body: str) -> str:
    return _NOT_PROSE.sub(" ", body)


def words(text: str, *, signs: bool = False) -> list[str]:
    return (_WORD_OR_SIGN if signs else _WORD).findall(text.lower())


def with_pairs(words: list[str]) -> list[str]:
    return words + [f"{first} {second}" for first, second in pairwise(words)]


def answers(body: str) -> list[str]:
    """The short answers of an issue form, such as `issue type=bug`, under a heading or inline."""
    lines = [line.strip() for line in prose(body).split("\n") if line.strip()]
    found = []
    for line, following in pairwise([*lines, ""]):
        if line.startswith("#") or (line.startswith("**") and line.endswith("**")):
            found.append((line, following))
        elif inline := re.match(r"([^:]{1,30}):(.+)", line):
            found.append((inline[1], inline[2]))
    tidied = ([" ".join(words(part)) for part in pair] for pair in found)
    return [f"{field}={answer}" for field, answer in tidied if 0 < len(answer) <= 30][:30]
