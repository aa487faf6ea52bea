"""Scripted models: one in this process, and a server that speaks OpenAI's and Anthropic's wire.

A script is a list of replies, chosen by how many the conversation holds already, or a function of
the messages. A reply is text, `call(...)`, a list of calls, or a `Cut` or a `Fault`.
"""

import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from stateward._util.conversion import convert
from stateward.agent.events import Event
from stateward.agent.model import Completion
from stateward.agent.runner import Agent
from stateward.agent.task import Task
from support.inside import engine_of


def call(tool, raw=None, /, **arguments):
    return {"name": tool, "arguments": arguments if raw is None else raw}


@dataclass
class Cut:
    reply: object
    stop: str = "length"


@dataclass
class Fault:
    status: int = 500
    headers: dict = field(default_factory=dict)
    hang: bool = False
    body: object = None


def _next(script, messages):
    turn = sum(m.get("role") == "assistant" or m.get("type") == "function_call" for m in messages)
    reply = script(messages) if callable(script) else script[turn]
    cut = isinstance(reply, Cut) and reply.stop
    reply = reply.reply if cut else reply
    if isinstance(reply, str):
        return reply, [], cut
    calls = reply if isinstance(reply, list) else [reply]
    return "", [{"id": f"call_{turn}_{n}", **each} for n, each in enumerate(calls)], cut


class ScriptedModel:
    name = "openai:gpt-4o-mini"

    def __init__(self, script):
        self.script, self.seen = script, []

    def complete(self, messages, tools):
        self.seen.append((list(messages), list(tools)))
        text, calls, cut = _next(self.script, messages)
        reply = {"role": "assistant", "text": text, "calls": calls}
        return Completion(reply, cut or "stop")

    def results(self):
        """Of the tools, as the last call saw them."""
        return [json.loads(m["text"]) for m in self.seen[-1][0] if m["role"] == "tool"]


def task(**settings):
    return convert({"name": "chore", "instructions": "Do it.", **settings}, Task, "the task")


def scripted_run(state, name, script=None, **settings):
    """A finished run of an agent, by default with two turns and a tool."""
    model = ScriptedModel(script or [call("remember", key="seen", value="yes"), "All is well."])
    chore = task(**{"tools": ["remember"], **settings})
    return Agent(engine_of(state), chore, model=model).handle(Event(), name)


class ModelServer:
    """`faults` are served first, one to a request. `requests` has each one's path and JSON."""

    def __init__(self, script=(), faults=()):
        self.script, self.faults, self.requests = script, list(faults), []
        self.thinks, self.over = False, threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.model = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def options(self, model="openai:gpt-4o-mini"):
        return ["--model", model, "--base-url", self.url]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.over.set()
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        model, size = self.server.model, int(self.headers["content-length"])
        body = json.loads(self.rfile.read(size))
        key = self.headers["x-api-key"] or self.headers["authorization"]
        model.requests.append({"path": self.path, "key": key, **body})
        if model.faults:
            fault = model.faults.pop(0)
            if fault.hang:
                return model.over.wait()
            error = {"type": "error", "error": {"type": "api_error", "message": "No."}}
            return self._send(fault.status, fault.body or error, fault.headers)
        text, calls, cut = _next(model.script, body.get("messages") or body["input"])
        if self.path.endswith("/responses"):
            return self._send(200, _responses(text, calls, cut, size // 4))
        if "/chat/completions" in self.path:
            return self._send(200, _openai(text, calls, cut, size // 4))
        message = _anthropic(text, calls, cut, size // 4, model.thinks)
        return self._send(200, message)

    def _send(self, status, body, headers=None):
        data = json.dumps(body).encode()
        self.send_response(status)
        headers = {
            "content-type": "application/json",
            "content-length": len(data),
            **(headers or {}),
        }
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass


def _openai(text, calls, cut, tokens):
    def function(each):
        written = each["arguments"]
        written = written if isinstance(written, str) else json.dumps(written)
        return {"name": each["name"], "arguments": written}

    wire = [{"id": c["id"], "type": "function", "function": function(c)} for c in calls]
    message = {"role": "assistant", "content": text or None, "tool_calls": wire or None}
    stop = cut or ("tool_calls" if calls else "stop")
    return {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 1,
        "model": "gpt-4o-mini",
        "choices": [{"index": 0, "message": message, "finish_reason": stop}],
        "usage": {"prompt_tokens": tokens, "completion_tokens": 30, "total_tokens": tokens + 30},
    }


def _responses(text, calls, cut, tokens):
    said = [{"type": "output_text", "text": text, "annotations": []}]
    output = [{"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "signed"}]
    output += [{"type": "message", "id": "msg_1", "role": "assistant", "content": said}] * bool(
        text
    )
    output += [
        {"type": "function_call", "id": "fc_1", "call_id": c["id"], "name": c["name"]}
        | {"arguments": json.dumps(c["arguments"])}
        for c in calls
    ]
    return {
        "id": "resp_1",
        "object": "response",
        "created_at": 1,
        "model": "gpt-5-mini",
        "status": "incomplete" if cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
        "output": output,
        "usage": {"input_tokens": tokens, "output_tokens": 30, "total_tokens": tokens + 30},
    }


def _anthropic(text, calls, cut, tokens, thinks):
    content = [{"type": "thinking", "thinking": "Hm.", "signature": "signed"}] if thinks else []
    content += [{"type": "text", "text": text}] if text else []
    content += [
        {"type": "tool_use", "id": c["id"], "name": c["name"], "input": c["arguments"]}
        for c in calls
    ]
    return {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": "claude-haiku-4-5",
        "content": content,
        "stop_reason": "max_tokens" if cut else "tool_use" if calls else "end_turn",
        "stop_sequence": None,
        "usage": {"input_tokens": tokens, "output_tokens": 30},
    }
