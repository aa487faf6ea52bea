"""Runs to be audited, made as a user's code makes them."""

from contextlib import contextmanager, suppress

import stateward
from stateward.runs.frames import annotate
from support.cli import cli_json


@contextmanager
def attempt(name="order", store=None, **options):
    """One attempt, which may end in a pause or a `ValueError`."""
    with (
        stateward.open(store, **options) as state,
        suppress(stateward.RunPausedError, ValueError),
        state.run(name) as run,
    ):
        yield run


@contextmanager
def memory(**options):
    with stateward.open(**options) as state:
        yield state.memory


def model_call(said, keep=0, tokens=100):
    """The body of a step that calls a model, with the result that the agent records."""
    annotate(usage={"model": "openai:gpt-5", "input_tokens": tokens, "output_tokens": 10})
    saw = {"keep": keep, "add": [{"role": "user", "text": said}]}
    return {"saw": saw, "reply": {"role": "assistant", "text": "ok"}, "stop": "stop"}


def report(*options, run="order", **more):
    return cli_json("audit", run, *options, **more)


def told(entries):
    return [(entry["kind"], entry["step"] or entry["key"]) for entry in entries]
