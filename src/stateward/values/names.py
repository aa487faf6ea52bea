"""Keys, sources, run ids and step names are any text within a length."""

from stateward.errors import InvalidInputError

MAX_NAME_BYTES = 1024


def check_name(name: object, what: str) -> str:
    if not isinstance(name, str) or not name:
        raise InvalidInputError(f"A {what} must be text that is not empty, not {name!r}.")
    if not encodable(name) or "\0" in name:
        raise InvalidInputError(f"The {what} {name[:80]!r} holds NUL or is not valid Unicode.")
    if len(name.encode()) > MAX_NAME_BYTES:
        raise InvalidInputError(f"The {what} {name[:40]!r}... is over {MAX_NAME_BYTES} bytes.")
    return name


def encodable(text: str) -> bool:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return False
    return True
