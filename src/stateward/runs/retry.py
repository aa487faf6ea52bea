"""When a step that has failed is tried again, and after how long."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import Struct

from stateward._util.clock import Duration, jitter, seconds
from stateward.errors import InvalidInputError, StatewardError, StepTimeoutError
from stateward.runs.rules import is_outcome

Errors = type[BaseException] | tuple[type[BaseException], ...] | Callable[[Any], bool]

_LONGEST_BACKOFF = 60


class Retry(Struct, frozen=True):
    """`retries=Retry(3, on=RateLimitError)` tries a step up to three more times, for that error.

    `on` is a class, a tuple of them, or a function that is given the error. If the error carries
    a `Retry-After` header, the wait is at least that long. One over `max_wait` ends the tries.
    """

    times: int
    on: Errors | None = None
    backoff: Duration | None = None
    max_wait: Duration = "10m"

    def __post_init__(self) -> None:
        if type(self.times) is not int or self.times < 0:
            raise InvalidInputError(f"retries must be a whole number from 0, not {self.times!r}.")
        classes = self.on if isinstance(self.on, tuple) else [self.on] * isinstance(self.on, type)
        are_errors = all(isinstance(c, type) and issubclass(c, BaseException) for c in classes)
        if not are_errors or not (self.on is None or classes or callable(self.on)):
            raise InvalidInputError("on= takes an exception class, a tuple of them, or a function.")
        seconds(self.max_wait, "max_wait")
        seconds(self.backoff or 0, "backoff")

    def wait_after(self, error: BaseException, failures: int, now: float) -> float | None:
        """None if the step is not to be tried again."""
        if failures >= self.times or not is_outcome(error) or not self._covers(error):
            return None
        if (asked := _retry_after(error, now)) > seconds(self.max_wait):
            return None
        first = 0.5 if self.backoff is None else seconds(self.backoff)
        return max(asked, jitter(failures, first, _LONGEST_BACKOFF))

    def _covers(self, error: BaseException) -> bool:
        if self.on is None:  # Stateward's own verdicts would only be given again.
            return not isinstance(error, StatewardError) or isinstance(error, StepTimeoutError)
        if isinstance(self.on, type | tuple):
            return isinstance(error, self.on)
        return bool(self.on(error))


def _retry_after(error: BaseException, now: float) -> float:
    """httpx, requests and the model SDKs keep a `response`; urllib and aiohttp the `headers`."""
    found = getattr(getattr(error, "response", None), "headers", None)
    with suppress(AttributeError, TypeError, ValueError):
        headers = {k.lower(): v for k, v in (found or getattr(error, "headers", {})).items()}
        if "retry-after-ms" in headers:
            return max(0, float(headers["retry-after-ms"]) / 1000)
        asked = str(headers.get("retry-after") or getattr(error, "retry_after", 0)).strip()
        if asked[:1].isdecimal():
            return float(asked)
        from email.utils import mktime_tz, parsedate_tz

        return max(0, mktime_tz(date) - now) if (date := parsedate_tz(asked)) else 0
    return 0
