"""Takes secrets out of text that is about to be logged, stored, posted or shown to a model."""

import os
import re

MASK = "***"

_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|WEBHOOK|(^|_)KEYS?($|_)", re.IGNORECASE)
_HARMLESS_NAME = re.compile(r"_(FILE|PATH|DIR|SOCK|ID)$|TOKENIZERS|_TOKENS$", re.IGNORECASE)
_SHORTEST = 8  # Masking a shorter value would shred ordinary words.
_SHAPES = (
    r"\b(?:gh[pousr]_|github_pat_)[\w.-]{20,}"
    r"|\bsk-[\w-]{20,}"
    r"|\bxox[abprs]-[\w-]{10,}"
    r"|\b(?:AKIA|ASIA)[A-Z0-9]{16}\b"
    r"|(?<![\w-])eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]{10,}"
    r"|(?<=hooks\.slack\.com/)[\w/]{20,}"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[\w\s+/=:,\\]*(?:-----END [A-Z ]{0,20}KEY-----)?"
    r"|(?<=://)[^\s/:@]{0,200}:[^\s/@]{1,500}(?=@)"
)


def secrets() -> list[str]:
    """The values of environment variables whose names say that they are secret, longest first."""
    values = {
        part.strip()
        for name, value in os.environ.items()
        if _SECRET_NAME.search(name) and not _HARMLESS_NAME.search(name)
        for part in (value, *value.split(","))
    }
    return sorted((value for value in values if len(value) >= _SHORTEST), key=len, reverse=True)


def redact(text: str, known: list[str] | None = None) -> str:
    """Masks this process's secrets, and whatever has the shape of a well-known credential.

    For many texts, pass `secrets()` as `known`, to search the environment only once.
    """
    for secret in secrets() if known is None else known:
        text = text.replace(secret, MASK)
    return re.sub(_SHAPES, MASK, text)


def storable(text: str) -> str:
    """A message, made safe to keep: no secrets, valid Unicode, and of a bounded length."""
    return redact(text)[:4000].encode(errors="backslashreplace").decode()


def summary(error: BaseException) -> str:
    return storable(f"{type(error).__name__}: {error}".removesuffix(": "))
