import http.server
import json
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from pathlib import Path

import anthropic
import httpx
import msgspec
import openai
import pydantic
import pytest
import requests

from stateward import StateIntegrityError
from stateward.values import encode, repack
from stateward.values.failures import MAX_ERROR_BYTES, dump_error, load_error


def caught(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return error
    pytest.fail("It did not raise.")


def replayed(error):
    return load_error(repack(dump_error(error)))


class Bank:
    class DeclinedError(Exception):
        __slots__ = ("code",)

        def __new__(cls, code, *, card):
            return super().__new__(cls)

        def __init__(self, code, *, card):
            super().__init__(f"{card} was declined")
            self.code, self.card = code, card


class Order(pydantic.BaseModel):
    amount: int = pydantic.Field(gt=0)
    items: list[str]
    name: str = ""

    @pydantic.field_validator("name")
    @classmethod
    def known(cls, name):
        raise ValueError("nobody of that name")


@pytest.mark.parametrize(
    ("error", "attributes"),
    [
        (caught(open, "missing"), ["errno", "filename", "strerror"]),
        (caught(Path("a").rename, "b"), ["filename", "filename2"]),
        (OSError("no number"), ["errno"]),
        (KeyError((1, "a")), ["args"]),
        (caught(b"\xff".decode), ["object", "start", "reason"]),
        (caught(json.loads, "{"), ["pos", "lineno", "doc"]),
        (caught(compile, "a b", "f", "exec"), ["lineno", "text"]),
        (caught(__import__, "no_such_module"), ["name"]),
        (caught(getattr, sys, "nothing"), ["name"]),
        (caught(msgspec.json.decode, b"{"), ["args"]),
        (
            subprocess.CalledProcessError(3, ["a", Path("b")], b"out"),
            ["returncode", "cmd", "stdout"],
        ),
        (Bank.DeclinedError(51, card="visa"), ["code", "card", "args"]),
        (ValueError("bad", threading.Lock()), []),
        (caught(Order.model_validate, {"amount": 0, "name": "x"}), ["title"]),
        (caught(Order.model_validate_json, '{"amount": "x", "items": 1}'), ["title"]),
    ],
    ids=lambda each: type(each).__name__,
)
def test_an_error_comes_back_as_it_was(error, attributes):
    back = replayed(error)
    assert (type(back), str(back), repr(back)) == (type(error), str(error), repr(error))
    assert [getattr(back, name) for name in attributes] == [getattr(error, n) for n in attributes]


def test_groups_causes_and_notes_come_back():
    class LocalError(LookupError):
        pass

    inner = LocalError("inner")
    inner.__cause__ = TimeoutError("slow")
    inner.__cause__.__cause__ = inner
    inner.add_note("a note")
    back = replayed(ExceptionGroup("two", [inner, ExceptionGroup("one", [ValueError(1)])]))
    assert str(back) == "two (2 sub-exceptions)"
    (local,) = back.subgroup(LocalError).exceptions
    assert (repr(local.__cause__), local.__notes__) == ("TimeoutError('slow')", ["a note"])
    assert back.exceptions[1].exceptions[0].args == (1,)


def test_a_class_that_is_not_imported_becomes_its_nearest_base():
    class GoneError(KeyError):
        def __str__(self):
            return "its own words"

    raw = bytes(dump_error(GoneError("k"))).replace(__name__.encode(), b"this")
    back = load_error(msgspec.Raw(raw))
    assert isinstance(back, KeyError)
    assert (type(back).__name__, str(back)) == ("GoneError", "its own words")
    assert "this" not in sys.modules


def test_an_error_that_prints_what_was_not_stored_prints_the_same():
    class BusyError(Exception):
        def __str__(self):
            return f"held by {self.thread.name}"

    error = BusyError()
    error.thread = threading.current_thread()
    back = replayed(error)
    assert isinstance(back, BusyError)
    assert str(back) == str(error)
    with pytest.raises(AttributeError, match="Catch the error inside the step"):
        _ = back.thread.name


@pytest.fixture(scope="module")
def url():
    class Busy(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            body = b'{"error": {"code": "slow_down"}}'
            self.send_response(429)
            self.send_header("Retry-After", "7")
            self.send_header("Set-Cookie", "session=private-cookie")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Busy) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


ASK = {"model": "m", "max_tokens": 1, "messages": []}
KEY = {"api_key": "private-key", "max_retries": 0}


@pytest.mark.parametrize(
    "call",
    [
        lambda url: httpx.post(url, json=1, auth=("a", "private-key")).raise_for_status(),
        lambda url: requests.post(url, json=1, timeout=9).raise_for_status(),
        lambda url: openai.OpenAI(base_url=url, **KEY).chat.completions.create(**ASK),
        lambda url: anthropic.Anthropic(base_url=url, **KEY).messages.create(**ASK),
    ],
    ids=["httpx", "requests", "openai", "anthropic"],
)
def test_an_http_error_keeps_its_response_and_no_credential(url, call):
    error = caught(call, url)
    back = replayed(error)
    assert (type(back), str(back)) == (type(error), str(error))
    assert (back.response.status_code, back.response.headers["retry-after"]) == (429, "7")
    assert back.response.json() == error.response.json()
    assert (back.request.method, back.request.url) == ("POST", error.request.url)
    assert getattr(back, "status_code", 429) == 429
    assert b"private" not in bytes(dump_error(error))


def test_the_body_of_urllibs_error_can_be_read_both_times(url):
    error = caught(urllib.request.urlopen, url, b"1")
    back = replayed(error)
    assert (type(back), str(back)) == (urllib.error.HTTPError, str(error))
    assert (back.code, back.url, back.headers["retry-after"]) == (429, url, "7")
    assert json.load(back) == json.load(error) == {"error": {"code": "slow_down"}}


def test_any_error_is_stored_within_the_limit():
    class AwkwardError(Exception):
        def __str__(self):
            raise RuntimeError

    huge = subprocess.CalledProcessError(3, ["x"] * 10**4, b"\0" * 10**6, "\0" * 10**6)
    chain = ValueError()
    for _ in range(200):
        chain = ValueError(chain)
    wide = ExceptionGroup("many", [ValueError("x" * 10**4) for _ in range(300)])
    for error in (AwkwardError(), huge, chain, wide):
        assert len(dump_error(error)) <= MAX_ERROR_BYTES
        assert isinstance(replayed(error), type(error))
    assert replayed(huge).returncode == 3


class ActingError(Exception):
    def act(self, *arguments):
        Path("acted").touch()

    __new__ = __init__ = __setattr__ = __str__ = __init_subclass__ = act
    path = property(act, act)


class CleaningError(Exception):
    def __del__(self):
        Path("acted").touch()


@pytest.mark.parametrize(
    "name",
    ["os:system", "subprocess:Popen", f"{__name__}:ActingError", f"{__name__}:CleaningError"],
)
def test_a_forged_error_runs_no_code(name):
    word = ["value", "touch acted"]
    attributes = [[each, word] for each in ("path", "act", "__class__", "__dict__")]
    forged = {"classes": [name], "args": [word], "attributes": attributes}
    error = load_error(encode(forged | {"text": word, "prints": True}))
    assert isinstance(error, Exception)
    del error
    assert not Path("acted").exists()


def test_a_malformed_error_is_refused():
    with pytest.raises(StateIntegrityError, match="cannot be read"):
        load_error(encode({"classes": 1}))
