"""Logging, and the spans and metrics that are reported when OpenTelemetry is configured."""

import os
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from stateward.errors import InvalidInputError

if TYPE_CHECKING:
    import logging

    from stateward._observe.otel import Observer

_OFF: AbstractContextManager[Any] = nullcontext()
_ENDPOINTS = [f"OTEL_EXPORTER_OTLP_{signal}ENDPOINT" for signal in ("", "TRACES_", "METRICS_")]

observer: "Observer | None" = None
_starting = threading.Lock()


def logger(area: str) -> "logging.Logger":
    """`logging` is imported on first use, as most commands have nothing to say."""
    import logging

    found = logging.getLogger(f"stateward.{area}")
    found.addFilter(_without_secrets)
    return found


def _without_secrets(record: "logging.LogRecord") -> bool:
    from stateward._util.redact import redact

    if (safe := redact(message := record.getMessage())) != message:
        record.msg, record.args = safe, ()
    return True


def configure(section: Any, *, sealed: bool) -> None:
    """For the whole process. With no sign that telemetry is wanted, nothing is imported."""
    global observer
    if not (observer or section is not None or any(map(os.environ.get, _ENDPOINTS))):
        return
    from stateward._observe import otel

    settings = otel.wanted(section)
    with _starting:
        try:
            if settings and not observer:
                observer = otel.start(settings)
        except InvalidInputError as error:
            if section is not None:
                raise
            logger("telemetry").info("%s", error)
        if observer and sealed:
            observer.hides_names = True


def span(name: str, **attributes: str | int) -> AbstractContextManager[Any]:
    """Times a `run`, `step`, `effect`, `commit`, `gate` or `model`. An exception is its outcome."""
    return observer.span(name, attributes) if observer else _OFF


def used(usage: Mapping[str, Any]) -> None:
    """Counts a model's tokens, and notes them on the span that is open."""
    if observer:
        observer.used(usage)
