"""HTTP as every GitHub service needs it: bounded waits, careful retries, no leaked token.

A request is sent again only when that is certainly harmless: it never left this machine, a rate
limit refused it, or the caller calls it idempotent. Messages show no query string, because signed
URLs keep their secret there.
"""

import logging
from collections.abc import Collection, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any

import httpx

from stateward._util.clock import Clock, jitter
from stateward._util.connections import http_client
from stateward.errors import (
    InvalidInputError,
    StateAccessDeniedError,
    StateConflictError,
    StateNotFoundError,
    StateServiceUnavailableError,
    StatewardError,
)

_ATTEMPTS = 4
_MAX_REDIRECTS = 5
_MAX_REPLY_BYTES = 100_000_000
_MAX_REFUSAL_BYTES = 1_000_000
_SIGNATURES = {"sig", "signature", "x-amz-signature"}
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)
_ERRORS: dict[int, type[StatewardError]] = {
    401: StateAccessDeniedError,
    403: StateAccessDeniedError,
    404: StateNotFoundError,
    409: StateConflictError,
    410: StateNotFoundError,
}
REFUSALS = (InvalidInputError, StateAccessDeniedError, StateConflictError, StateNotFoundError)
"""After one of these, the request has certainly changed nothing."""


class RateLimitedError(StateServiceUnavailableError):
    """A rate limit outlasts the caller's patience. The request certainly changed nothing."""

    def __init__(self, message: str, *, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Transport:
    """A connection pool. `max_wait` bounds the seconds that one call waits out rate limits."""

    def __init__(self, clock: Clock, *, timeout: float = 30, max_wait: float = 200) -> None:
        self._clock = clock
        self._max_wait = max_wait
        logging.getLogger("httpx").addFilter(_hide_signatures)
        self._http = http_client(timeout)

    def send(
        self,
        method: str,
        url: str | httpx.URL,
        *,
        token: str = "",
        headers: Mapping[str, str] | None = None,
        json: Any = None,
        content: bytes | None = None,
        idempotent: bool = False,
        allow: Collection[int] = (),
        max_bytes: int = _MAX_REPLY_BYTES,
    ) -> httpx.Response:
        """Returns a reply that succeeded or whose status is in `allow`; else raises."""
        try:
            request = self._http.build_request(
                method, url, headers=headers, json=json, content=content
            )
        except (ValueError, httpx.InvalidURL) as error:
            raise InvalidInputError(
                f"A {method} request cannot be sent: its address or text is malformed "
                f"({type(error).__name__})."
            ) from error
        if token:
            request.headers["Authorization"] = _bearer(token)
        moved = False
        for _ in range(_MAX_REDIRECTS):
            response = self._persist(request, idempotent or method == "GET", max_bytes)
            if response.is_success or response.status_code in allow:
                return response
            moved = moved or response.status_code in (301, 308)
            if method != "GET" or not response.has_redirect_location:
                break
            # A new request, so that no header follows: the target's URL carries its own signature.
            request = self._http.build_request(
                method, request.url.join(response.headers["location"])
            )
        raise refusal(response, moved=moved)

    def close(self) -> None:
        self._http.close()

    def _persist(self, request: httpx.Request, idempotent: bool, max_bytes: int) -> httpx.Response:
        patience = self._max_wait
        attempt = 0
        while True:
            attempt += 1
            last = attempt == _ATTEMPTS
            wait = jitter(attempt, 0.5, 8)
            try:
                response = self._once(request, max_bytes)
            except httpx.RequestError as error:
                if last or not (idempotent or isinstance(error, _NEVER_SENT)):
                    raise StateServiceUnavailableError(
                        f"{_describe(request)} got no answer ({type(error).__name__})."
                    ) from error
            else:
                if _is_rate_limit(response):
                    wait = self._asked_wait(response) or 30.0 * 2**attempt
                    if last or wait > patience:
                        raise RateLimitedError(
                            f"GitHub's rate limit refused {_describe(request)}. "
                            f"Try again in {wait:.0f} seconds.",
                            retry_after=wait,
                        )
                elif _is_outage(response) and idempotent:
                    wait = self._asked_wait(response) or wait
                    if last or wait > patience:
                        return response
                else:
                    return response
            patience -= wait
            self._clock.sleep(wait)

    def _once(self, request: httpx.Request, max_bytes: int) -> httpx.Response:
        response = self._http.send(request, stream=True)
        body = bytearray()
        try:
            for chunk in response.iter_bytes():
                body += chunk
                if len(body) > max_bytes and response.is_success:
                    raise InvalidInputError(
                        f"{_describe(request)} answered with more than {max_bytes:,} bytes."
                    )
                if len(body) > _MAX_REFUSAL_BYTES and not response.is_success:
                    break
        finally:
            response.close()
        response.headers.pop("content-encoding", None)  # `body` is decoded already
        return httpx.Response(
            response.status_code, headers=response.headers, content=bytes(body), request=request
        )

    def _asked_wait(self, response: httpx.Response) -> float | None:
        after = response.headers.get("retry-after", "")
        reset = response.headers.get("x-ratelimit-reset", "")
        if after.isdecimal():
            return max(1.0, float(after))
        if date := parsedate_tz(after):
            return max(1.0, mktime_tz(date) - self._clock.now())
        if response.headers.get("x-ratelimit-remaining") == "0" and reset.isdecimal():
            return max(0.0, int(reset) - self._clock.now()) + 1
        return None


def body_of(response: httpx.Response) -> Any:
    """The reply's JSON, or None if it has no body. A read that lost its body is no empty list."""
    read = response.request.method == "GET" and response.status_code == 200
    try:
        return response.json() if response.content or read else None
    except ValueError as error:
        raise StateServiceUnavailableError(
            f"{_describe(response.request)} did not answer with JSON. Is that GitHub's API?"
        ) from error


def refusal(response: httpx.Response, *, moved: bool = False) -> StatewardError:
    """The error for a reply that did not succeed."""
    message = f"{_describe(response.request)} answered {response.status_code}{_reason(response)}."
    if _is_outage(response):
        return StateServiceUnavailableError(message)
    if moved or response.is_redirect:
        message += " If the repository was renamed, use its new name."
    needed = response.headers.get("x-accepted-github-permissions")
    if needed and response.status_code in (403, 404):
        message += f" The token needs the permission `{needed.replace('=', ': ')}`."
    return _ERRORS.get(response.status_code, InvalidInputError)(message)


def _reason(response: httpx.Response) -> str:
    # Only JSON is quoted: a blob store's XML errors repeat the signature that it was sent.
    try:
        body = response.json()
    except ValueError:
        return ""
    if not isinstance(body, dict):
        return ""
    text = " ".join(str(body[key]) for key in ("message", "msg", "errors") if body.get(key))
    if token := response.request.headers.get("authorization", "").removeprefix("Bearer "):
        text = text.replace(token, "***")
    return ": " + " ".join(text.split())[:400].rstrip(".") if text else ""


def _is_outage(response: httpx.Response) -> bool:
    if response.status_code == 403:  # A proxy before the artifact service says so now and then.
        return "Error from intermediary" in response.text
    return response.is_server_error or response.status_code == 408


def _is_rate_limit(response: httpx.Response) -> bool:
    if response.status_code == 422:  # The limit on what notifies people, such as pull requests.
        return "was submitted too quickly" in response.text
    return response.status_code == 429 or (
        response.status_code == 403
        and (
            "retry-after" in response.headers
            or response.headers.get("x-ratelimit-remaining") == "0"
            or "rate limit" in response.text.lower()
        )
    )


def _describe(request: httpx.Request) -> str:
    return f"{request.method} {request.url.host}{request.url.path}"


def _hide_signatures(record: logging.LogRecord) -> bool:
    """httpx logs every URL at the level INFO, and a signed one lets its reader write the blob."""
    if isinstance(record.args, tuple):
        record.args = tuple(
            url.copy_with(query=None)
            if isinstance(url, httpx.URL) and _SIGNATURES & {*map(str.lower, url.params)}
            else url
            for url in record.args
        )
    return True


def _bearer(token: str) -> str:
    # The HTTP library would quote an illegal header, token and all, in its own error.
    if not (token.isascii() and token.isprintable()):
        raise InvalidInputError("The GitHub token holds a line break or another stray character.")
    return f"Bearer {token}"
