"""The HTTP requests and responses that errors carry, as plain data and back.

What a handler branches on is kept: the status, the headers, the body and the URL. A request's own
headers and body, and the cookies that a response sets, are credentials more often than not, and are
left out. The libraries are taken from `sys.modules`: nothing is imported.
"""

import io
import sys
from collections.abc import Iterable
from typing import Any

from stateward._util.redact import bare_url

MAX_BODY_BYTES = 64_000

_CREDENTIALS = ("authorization", "cookie", "proxy-authorization", "set-cookie")


def split(value: Any) -> dict[str, Any] | None:
    cls = type(value)
    library = cls.__module__.partition(".")[0]
    is_httpx = library in ("httpx", "httpx2")
    if (is_httpx or library == "requests") and cls.__name__ in ("Request", "PreparedRequest"):
        return {"library": library, "method": value.method, "url": bare_url(str(value.url))}
    if (is_httpx or library == "requests") and cls.__name__ == "Response":
        held = vars(value)
        return {
            "library": library,
            "status": value.status_code,
            "reason": value.reason_phrase if is_httpx else value.reason,
            "headers": _headers(value.headers.multi_items() if is_httpx else value.headers.items()),
            # A body that was not read yet is the caller's to read.
            "body": (held.get("_content") or b"")[:MAX_BODY_BYTES],
            "url": bare_url(held.get("url") or ""),
            "encoding": value.encoding,
            "request": split(held.get("_request" if is_httpx else "request")),
        }
    if (cls.__module__, cls.__name__) in (
        ("http.client", "HTTPMessage"),
        ("email.message", "Message"),
    ):
        return {"library": "http.client", "headers": _headers(value.items())}
    return None


def _headers(pairs: Iterable[tuple[str, Any]]) -> list[list[str]]:
    return [[name, str(value)] for name, value in pairs if name.lower() not in _CREDENTIALS]


def join(parts: dict[str, Any]) -> Any:
    match parts["library"]:
        case "httpx" | "httpx2" as name:
            return _httpx(sys.modules[name], parts)
        case "requests":
            return _requests(sys.modules["requests"], parts)
    message = sys.modules["http.client"].HTTPMessage()
    for name, value in parts["headers"]:
        message[name] = value
    return message


def _httpx(httpx: Any, parts: dict[str, Any]) -> Any:
    if "status" not in parts:
        return httpx.Request(parts["method"], parts["url"])
    response = httpx.Response(
        parts["status"],
        content=parts["body"],
        request=parts["request"] and _httpx(httpx, parts["request"]),
        extensions={"reason_phrase": parts["reason"].encode()},
    )
    # Given to the constructor, `content-encoding` would have the body decompressed once more.
    response.headers = httpx.Headers([(k.encode(), v.encode()) for k, v in parts["headers"]])
    return response


def _requests(requests: Any, parts: dict[str, Any]) -> Any:
    if "status" not in parts:
        request = requests.PreparedRequest()
        request.method, request.url, request.headers = parts["method"], parts["url"], {}
        return request
    response = requests.Response()
    response.status_code, response.reason = parts["status"], parts["reason"]
    response.url, response.encoding = parts["url"], parts["encoding"]
    response.raw = io.BytesIO(parts["body"])
    response.headers.update(parts["headers"])
    response.request = parts["request"] and _requests(requests, parts["request"])
    return response


def is_urllib_error(cls: type) -> bool:
    """Such an error is its own response, and a file from which the body is read."""
    module = sys.modules.get("urllib.error")
    return module is not None and issubclass(cls, module.HTTPError)


def take_body(error: Any) -> bytes:
    """Reads a short body, and leaves it in the error to be read again."""
    file = error.fp
    if isinstance(file, io.BytesIO):
        return file.getvalue()[file.tell() :][:MAX_BODY_BYTES]
    # A body of unknown length may never end.
    if not 0 < (getattr(file, "length", None) or 0) <= MAX_BODY_BYTES:
        return b""
    give_body(error, body := bytes(file.read()))
    return body


def give_body(error: Any, body: bytes) -> None:
    error.fp = io.BytesIO(body)
    response = sys.modules["urllib.response"].addinfourl
    response.__init__(error, error.fp, error.hdrs, error.filename, error.code)
