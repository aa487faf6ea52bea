"""What a model saw at each of a run's calls to it.

A call is a step whose result holds `saw`, `reply` and `stop`. So that storage grows only with the
conversation, `saw` is a change to the previous call of the same name: of that call's messages and
its reply, `keep` the first so many, then `add` these. It has `tools` only when they changed.
"""

from typing import Any

import msgspec
from msgspec import Struct

from stateward.runs.fold import RunFold
from stateward.runs.ids import path_of
from stateward.values import NULL, loads

Message = dict[str, Any]


class Saw(Struct, omit_defaults=True):
    keep: int
    add: list[Message]
    tools: list[dict[str, Any]] | None = None


class Exchange(Struct):
    saw: Saw
    reply: Message
    stop: str


def transcript(fold: RunFold, step: str | None = None) -> list[dict[str, Any]]:
    """Every call as plain JSON, or only that of `step`.

    A call is not `complete` if retention or erasure has taken an earlier one that it builds on.
    """
    calls = []
    threads: dict[str, tuple[int, list[Message], list[Any], bool]] = {}
    for name, record in fold.results.items():
        result = record.payload
        if result.usage == NULL:
            continue
        try:
            exchange = msgspec.convert(loads(result.value), Exchange)
            usage = msgspec.convert(loads(result.usage), dict[str, Any])
            thread, number = path_of(name), int(name.rpartition("#")[2])
        except (msgspec.ValidationError, ValueError):
            continue  # Any step may report its usage.
        saw = exchange.saw
        last, messages, tools, whole = threads.get(thread, (0, [], [], True))
        whole = not saw.keep or (whole and last == number - 1)
        messages = [*messages[: saw.keep], *saw.add]
        tools = tools if saw.tools is None else saw.tools
        threads[thread] = number, [*messages, exchange.reply], tools, whole
        if step in (None, name):
            call = {"step": name, "model": usage.get("model", ""), "usage": usage}
            seen = {"complete": whole, "tools": tools, "new": len(saw.add), "messages": messages}
            calls.append({**call, **seen, "reply": exchange.reply, "stop": exchange.stop})
    return calls
