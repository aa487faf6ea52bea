"""Names the install command when an optional dependency is missing."""

from collections.abc import Iterator
from contextlib import contextmanager

from stateward.errors import InvalidInputError


@contextmanager
def needs(extra: str, purpose: str) -> Iterator[None]:
    """Wraps the imports of an extra: `with needs("redis", "The Redis store"): import redis`."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").startswith("stateward"):
            raise
        raise InvalidInputError(
            f"{purpose} needs the package {error.name!r}. Install Stateward with the extra "
            f'{extra!r}: pip install ".[{extra}]" in its checkout, or '
            f'pip install "stateward[{extra}] @ git+URL".'
        ) from error
