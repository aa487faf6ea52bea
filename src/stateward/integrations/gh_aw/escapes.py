"""Text that gh-aw's sanitiser leaves alone, and that its threat detection can still read.

The sanitiser rewrites mentions, URLs, tags, entities, templates and look-alike letters, and its
rules change between releases. So this keeps only what no rule can begin with, and writes anything
else as `~` and two hex digits for each of its UTF-8 bytes. Words, and JSON's shape, stay legible.
"""

import re
import unicodedata

_KEPT = re.compile(
    r"""
      (?<!www)\.
    | [A-Za-z0-9,;'"()_+*!?=}\]-]
    | (?<=.)[ ](?=.)     # the ends are trimmed
    | (?<=["]):          # elsewhere it can end a URL's scheme
    | (?<=[a-z0-9])/     # two begin a URL, and one at the start is a command
    | \{(?=")
    | \\(?=[nt"])
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
# Scripts with no letter that passes for a Latin one.
_SCRIPTS = ("CJK UNIFIED", "HIRAGANA", "KATAKANA", "HANGUL SYLLABLE", "ARABIC", "HEBREW", "THAI")


def escape(text: str) -> str:
    return "".join(
        char
        if _KEPT.match(text, at) or _is_stable(char)
        else "".join(f"~{byte:02x}" for byte in char.encode())
        for at, char in enumerate(text)
    )


def unescape(text: str) -> bytes:
    data = text.encode(errors="replace")
    return re.sub(rb"~([0-9a-f]{2})", lambda found: bytes.fromhex(found[1].decode()), data)


def hides_letters(text: str) -> bool:
    """Whether `escape` would make words of it illegible, as it does with Cyrillic and Greek."""
    return any(not char.isascii() and char.isalpha() and not _is_stable(char) for char in text)


def _is_stable(char: str) -> bool:
    if char.isascii() or not char.isalpha() or not unicodedata.is_normalized("NFKC", char):
        return False
    return "À" <= char <= "ÿ" or unicodedata.name(char, "").startswith(_SCRIPTS)
