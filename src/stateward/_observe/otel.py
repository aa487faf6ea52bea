"""Spans and metrics, by OpenTelemetry. This is imported only once telemetry is configured.

They carry names, counts and the types of errors. A value, a key or an error's message, which may
quote either, never leaves this way.
"""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from stateward import config, errors
from stateward._util.extras import needs
from stateward._util.redact import storable

_EXPORT_SECONDS = 2
"""A collector that is down must not hold up the end of each command for long."""

_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600, 3600)
_OUTCOMES: dict[type[BaseException], str] = {
    errors.RunPausedError: "paused",
    errors.StateConflictError: "conflict",
    errors.StateSourceInvalidError: "invalid",
    errors.StateExpiredError: "expired",
    errors.StateAccessDeniedError: "denied",
    errors.StateIntegrityError: "damaged",
    errors.StateUnavailableError: "unavailable",
    KeyboardInterrupt: "interrupted",
}
_NOT_FAULTS = ("ok", "paused", "conflict", "interrupted")
_NAMES = ("run", "step", "stream")


class Settings(config.Section, frozen=True):
    enabled: bool = True
    endpoint: str = ""
    service_name: str = "stateward"


def wanted(section: Any) -> Settings | None:
    """None if telemetry is off.

    With no section, the environment named a collector, perhaps for other programs' sake.
    """
    written = {"enabled": section} if isinstance(section, bool) else section
    settings = config.section(written, Settings, "telemetry")
    if settings.endpoint and not settings.endpoint.lower().startswith(("http://", "https://")):
        raise errors.InvalidInputError(
            "telemetry: endpoint must be the URL of an OTLP/HTTP collector, such as "
            "http://localhost:4318."
        )
    foreign = section is None and _for_signal("traces", "PROTOCOL") == "grpc"
    disabled = foreign or _variable("SDK_DISABLED") == "true"
    return settings if settings.enabled and not disabled else None


def start(settings: Settings) -> "Observer":
    with needs("otel", "Telemetry"):
        return Observer(*_providers(settings))


def _providers(settings: Settings) -> tuple[Any, Any]:
    """The application's own, if it has set them up. Ours are never made the global ones."""
    from opentelemetry import metrics, trace

    theirs = trace.get_tracer_provider()
    if not settings.endpoint and not isinstance(theirs, trace.ProxyTracerProvider):
        return theirs, metrics.get_meter_provider()

    from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    def options(signal: str) -> dict[str, Any]:
        """None leaves an option to the SDK's own environment variables."""
        base = settings.endpoint.rstrip("/")
        timeout = None if _for_signal(signal, "TIMEOUT") else _EXPORT_SECONDS
        return {"endpoint": f"{base}/v1/{signal}" if base else None, "timeout": timeout}

    named = Resource.create({"service.name": settings.service_name})
    resource = named.merge(OTELResourceDetector().detect())  # The environment has the last word.
    tracers, readers, signals = TracerProvider(resource=resource), [], _signals(settings)
    if "traces" in signals:
        tracers.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(**options("traces"))))
    if "metrics" in signals:
        readers.append(PeriodicExportingMetricReader(OTLPMetricExporter(**options("metrics"))))
    return tracers, MeterProvider(readers, resource)


def _signals(settings: Settings) -> list[str]:
    """If only one has an endpoint, the other would go to the SDK's default, which nobody named."""
    both = ("traces", "metrics")
    named = [signal for signal in both if settings.endpoint or _for_signal(signal, "ENDPOINT")]
    return [signal for signal in named or both if _variable(f"{signal}_EXPORTER") != "none"]


def _for_signal(signal: str, option: str) -> str:
    return _variable(f"EXPORTER_OTLP_{signal}_{option}") or _variable(f"EXPORTER_OTLP_{option}")


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name.upper()}", "").strip().lower()


class Observer:
    def __init__(self, tracers: Any, meters: Any) -> None:
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        self.hides_names = False
        """An encrypted store hides the names of runs and steps, and so must its telemetry."""
        self._trace = trace
        self._tracer = tracers.get_tracer("stateward")
        carrier = {name: os.environ.get(name.upper(), "") for name in ("traceparent", "tracestate")}
        self._outer = TraceContextTextMapPropagator().extract(carrier)
        meter = meters.get_meter("stateward")
        self._durations = {
            name: meter.create_histogram(
                f"stateward.{name}.duration", "s", explicit_bucket_boundaries_advisory=_BUCKETS
            )
            for name in ("run", "step", "effect", "commit", "gate", "model")
        }
        self._bytes = meter.create_counter("stateward.commit.size", "By")
        self._tokens = meter.create_counter("stateward.model.tokens", "{token}")

    @contextmanager
    def span(self, name: str, given: Mapping[str, str | int]) -> Iterator[None]:
        attributes = {
            f"stateward.{key}": storable(value) if isinstance(value, str) else value
            for key, value in given.items()
            if not (self.hides_names and key in _NAMES)
        }
        inside = self._trace.get_current_span().get_span_context().is_valid
        outcome, started = "ok", time.perf_counter()
        with self._tracer.start_as_current_span(
            f"stateward.{name}",
            context=None if inside else self._outer,
            attributes=attributes,
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield
            except BaseException as error:
                if (outcome := _outcome(error)) not in _NOT_FAULTS:
                    span.set_attribute("error.type", type(error).__name__)
                    span.set_status(self._trace.StatusCode.ERROR)
                raise
            finally:
                labels = {"stateward.outcome": outcome}
                if "model" in given:
                    labels["gen_ai.request.model"] = str(attributes["stateward.model"])
                span.set_attributes(labels)
                self._durations[name].record(time.perf_counter() - started, labels)
                if "bytes" in given and outcome == "ok":
                    self._bytes.add(given["bytes"])

    def used(self, usage: Mapping[str, Any]) -> None:
        span = self._trace.get_current_span()
        model = {"gen_ai.request.model": storable(str(usage.get("model", "")))}
        span.set_attributes(model)
        for kind in ("input", "output"):
            if isinstance(tokens := usage.get(f"{kind}_tokens"), int) and tokens >= 0:
                span.set_attribute(f"gen_ai.usage.{kind}_tokens", tokens)
                self._tokens.add(tokens, {**model, "gen_ai.token.type": kind})


def _outcome(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        # By the shell's custom, a status above 128 tells of a signal.
        signalled = isinstance(error.code, int) and error.code > 128
        return "ok" if not error.code else "interrupted" if signalled else "error"
    return next((word for kind, word in _OUTCOMES.items() if isinstance(error, kind)), "error")
