"""Logging, and the spans and metrics that are reported when OpenTelemetry is configured."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import logging

Attributes = dict[str, str | int | float | bool]

_OFF: AbstractContextManager[Any] = nullcontext()
observer: Callable[[str, Attributes], AbstractContextManager[Any]] | None = None


def logger(area: str) -> "logging.Logger":
    """`logging` is imported on first use, as most commands have nothing to say."""
    import logging

    return logging.getLogger(f"stateward.{area}")


def span(name: str, **attributes: str | int | float | bool) -> AbstractContextManager[Any]:
    """Times a `step`, `effect`, `commit`, `gate` or `model` call. An exception is its outcome."""
    return observer(name, attributes) if observer else _OFF
