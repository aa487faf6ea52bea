"""Waits for a call no longer than a deadline, although Python cannot stop a thread."""

import contextvars
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def within(
    seconds: float,
    call: Callable[[], T],
    late: Callable[[], Exception],
    excused: threading.Event | None = None,
) -> T:
    """Returns `call()`, or raises `late()` and leaves the call to end by itself.

    A call that has set `excused` in time is waited for.
    """
    results: list[T] = []
    errors: list[BaseException] = []

    def work() -> None:
        try:
            results.append(call())
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True)
    thread.start()
    thread.join(min(max(seconds, 0), threading.TIMEOUT_MAX))
    if excused and excused.is_set():
        thread.join()
    if results:
        return results[0]
    raise errors[0] if errors else late()
