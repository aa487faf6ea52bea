"""The real SDK and exporter, in real processes, against a collector on loopback."""

import logging
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from support.cli import cli, process
from support.settings import configure

import stateward
from stateward._observe import otel

JOB = """
import contextlib
import stateward
from stateward._observe import telemetry
from stateward.runs.frames import annotate

def think():
    with telemetry.span("model", model="openai:gpt-5"):
        annotate(usage={"model": "openai:gpt-5", "input_tokens": 120, "output_tokens": 8})

def leak():
    raise ValueError("the card is 4111-private")

def main(run):
    run.memory.put("private-key", "private-value", source="crm")
    run.step("think", think, timeout=60)
    run.step("look", lambda: run.memory.release_state_for_use("private-key").value)
    run.effect("charge", lambda idempotency_key: "done")
    run.memory.revoke_source("crm")
    with contextlib.suppress(stateward.StateSourceInvalidError):
        run.memory.release_state_for_use("private-key")
    with contextlib.suppress(ValueError):
        run.step("leak", leak)
    raise run.pause("enough")
"""


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies, self.status = {"/v1/traces": [], "/v1/metrics": []}, 200

    def spans(self, name):
        requests = map(ExportTraceServiceRequest.FromString, self.bodies["/v1/traces"])
        scopes = [s for request in requests for r in request.resource_spans for s in r.scope_spans]
        return [span for scope in scopes for span in scope.spans if span.name == name]

    def points(self, name):
        [resource] = ExportMetricsServiceRequest.FromString(
            self.bodies["/v1/metrics"][-1]
        ).resource_metrics
        [metric] = [m for scope in resource.scope_metrics for m in scope.metrics if m.name == name]
        return getattr(metric, metric.WhichOneof("data")).data_points

    def everything(self):
        return b"".join(body for bodies in self.bodies.values() for body in bodies)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.bodies[self.path].append(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(self.server.status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass


def attributes(item):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in item.attributes}


@pytest.fixture
def collector():
    with Collector() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        Path("job.py").write_text(JOB)
        yield server
        server.shutdown()


def run_job(**environment):
    environment = os.environ | {"OTEL_EXPORTER_OTLP_TIMEOUT": "30"} | environment
    return process("run", "job.py", "--run", "order-1", status=75, env=environment)


def python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_a_run_is_one_trace_with_its_metrics(collector):
    configure(f"telemetry:\n  endpoint: {collector.url}/\n")
    parent = {"TRACEPARENT": f"00-{'ab' * 16}-{'cd' * 8}-01", "TRACESTATE": "shop=7"}
    run_job(OTEL_RESOURCE_ATTRIBUTES="service.name=till", **parent)

    [run], [model] = collector.spans("stateward.run"), collector.spans("stateward.model")
    assert attributes(run) == {"stateward.run": "order-1", "stateward.outcome": "paused"}
    assert (run.trace_id.hex(), run.parent_span_id.hex()) == ("ab" * 16, "cd" * 8)
    assert run.trace_state == "shop=7"
    [sent] = ExportTraceServiceRequest.FromString(collector.bodies["/v1/traces"][0]).resource_spans
    assert attributes(sent.resource)["service.name"] == "till"
    steps = {attributes(s)["stateward.step"]: s for s in collector.spans("stateward.step")}
    [effect] = collector.spans("stateward.effect")
    assert {span.parent_span_id for span in (*steps.values(), effect)} == {run.span_id}
    assert model.parent_span_id == steps["think#1"].span_id
    assert attributes(model)["gen_ai.usage.input_tokens"] == 120
    assert attributes(steps["leak#1"])["error.type"] == "ValueError"
    assert (run.status.code, steps["leak#1"].status.code) == (0, 2)

    def counted(name, label, field):
        return {attributes(p)[label]: getattr(p, field) for p in collector.points(name)}

    outcome = "stateward.outcome"
    assert counted("stateward.gate.duration", outcome, "count") == {"ok": 1, "invalid": 1}
    assert counted("stateward.step.duration", outcome, "count") == {"ok": 2, "error": 1}
    tokens = counted("stateward.model.tokens", "gen_ai.token.type", "as_int")
    assert tokens == {"input": 120, "output": 8}
    commits = collector.spans("stateward.commit")
    assert f"Intact: {len(commits)} commits" in cli("verify", "--config", os.devnull).stdout
    [size] = collector.points("stateward.commit.size")
    assert size.as_int == sum(attributes(commit)["stateward.bytes"] for commit in commits)
    assert b"private" not in collector.everything()


def test_an_encrypted_store_sends_no_names(collector):
    run_job(OTEL_EXPORTER_OTLP_ENDPOINT=collector.url, STATE_ENCRYPTION_KEY="A" * 43 + "=")
    assert len(collector.spans("stateward.step")) == 3
    assert b"think" not in collector.everything()
    assert b"order-1" not in collector.everything()


def test_a_failing_collector_does_not_fail_the_run(collector):
    collector.status = 503
    done = run_job(OTEL_EXPORTER_OTLP_ENDPOINT=collector.url, OTEL_EXPORTER_OTLP_TIMEOUT="")
    assert "is paused: enough" in done.stderr
    assert "Traceback" not in done.stderr


WORK = """
import sys, stateward
with stateward.open() as state, state.run("r") as run:
    run.step("work", int)
"""
LOADED = WORK + "print([name for name in sys.modules if 'otel' in name or 'opentelemetry' in name])"


def test_when_it_is_off_nothing_is_imported():
    assert python(LOADED) == "[]"


@pytest.mark.parametrize("off", ["telemetry: false", "telemetry: {enabled: no}", ""])
def test_it_can_be_turned_off_whatever_the_environment_names(collector, off):
    configure(off)
    disabled = {} if off else {"OTEL_SDK_DISABLED": "TRUE"}
    loaded = python(LOADED, OTEL_EXPORTER_OTLP_ENDPOINT=collector.url, **disabled)
    assert "opentelemetry" not in loaded
    assert not collector.everything()


@pytest.mark.parametrize("signal", ["", "TRACES_"])
def test_a_collector_for_other_programs_over_grpc_is_left_alone(signal, collector):
    prefix = f"OTEL_EXPORTER_OTLP_{signal}"
    environment = {f"{prefix}ENDPOINT": collector.url, f"{prefix}PROTOCOL": "grpc"}
    assert "opentelemetry" not in python(LOADED, **environment)


@pytest.mark.parametrize(
    ("endpoint", "environment", "sent"),
    [
        ("", {}, ["traces", "metrics"]),
        ("", {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "http://a"}, ["traces"]),
        ("http://a", {"OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": "http://b"}, ["traces", "metrics"]),
        ("http://a", {"OTEL_TRACES_EXPORTER": "None"}, ["metrics"]),
    ],
)
def test_only_the_signals_that_were_asked_for_are_sent(monkeypatch, endpoint, environment, sent):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert otel._signals(otel.Settings(endpoint=endpoint)) == sent


def test_an_application_keeps_its_own_provider():
    configure("telemetry: true")
    setup = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
provider, kept = TracerProvider(), InMemorySpanExporter()
provider.add_span_processor(SimpleSpanProcessor(kept))
trace.set_tracer_provider(provider)
"""
    names = python(setup + WORK + "print(sorted({s.name for s in kept.get_finished_spans()}))")
    assert names == "['stateward.commit', 'stateward.run', 'stateward.step']"


def test_a_missing_extra_is_an_error_only_if_the_config_asks(collector, monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    cli("runs")
    configure("telemetry: true")
    assert "'otel'" in cli("runs", status=2).stderr


@pytest.mark.parametrize("setting", ["endpoint: localhost", "end_point: x"])
def test_a_wrong_setting_is_named(setting):
    configure(f"telemetry:\n  {setting}\n")
    assert setting.partition(":")[0] in cli("runs", status=2).stderr


def test_an_alert_goes_to_standard_logging(caplog):
    caplog.set_level(logging.INFO, "stateward")
    with (
        pytest.raises(stateward.RunPausedError),
        stateward.open() as state,
        state.run("r") as run,
    ):
        run.approval("ship")
    [alert] = [record for record in caplog.records if record.name == "stateward.alerts"]
    assert "stateward approve r --id" in alert.getMessage()
