"""Calling users' functions: time-outs, and coroutines on the same engine as plain functions.

The engine is synchronous. For a coroutine function it runs in a thread of its own, and hands the
coroutine back to the caller's event loop.
"""

import contextvars
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from types import CoroutineType, FunctionType
from typing import TYPE_CHECKING, Any, TypeVar

from stateward._util.threads import within
from stateward.errors import InvalidInputError, StepTimeoutError

if TYPE_CHECKING:
    import asyncio
    import concurrent.futures

T = TypeVar("T")

_WIND_DOWN = 5.0


class Caller:
    def __init__(self, step: str, timeout: float | None) -> None:
        self._step = step
        self._timeout = timeout
        self._loop: asyncio.AbstractEventLoop | None = None
        self._running: concurrent.futures.Future[Any] | None = None
        self._cancelled = False

    def call(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if self._timeout is None:
            return self._call(function, args, kwargs)
        return within(self._timeout, lambda: self._call(function, args, kwargs), self._late)

    def _call(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        value = function(*args, **kwargs)
        if not isinstance(value, CoroutineType):
            return value
        if not self._loop:
            value.close()
            raise InvalidInputError(
                f"The function of {self._step!r} returned a coroutine. Pass the `async def` "
                "function itself, with its arguments after it, and await the step."
            )
        import asyncio
        import concurrent.futures

        self._running = asyncio.run_coroutine_threadsafe(value, self._loop)
        if self._cancelled:
            self._running.cancel()
        try:
            return self._running.result()
        except concurrent.futures.CancelledError:
            raise asyncio.CancelledError from None

    def _late(self) -> StepTimeoutError:
        if self._running:
            self._running.cancel()
        return StepTimeoutError(f"{self._step!r} did not finish within {self._timeout:g} s.")

    async def off_loop(self, engine: Callable[[], T]) -> T:
        import asyncio

        self._loop = asyncio.get_running_loop()
        work = in_thread(engine)
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:
            self._cancelled = True
            if self._running:
                self._running.cancel()
            work.add_done_callback(lambda ended: ended.exception())  # Nobody else will ask for it.
            # Another try should find on record how this one ended.
            await asyncio.wait([work], timeout=_WIND_DOWN)
            raise


def in_thread(call: Callable[[], T]) -> "asyncio.Future[T]":
    """Not in the loop's pool: steps inside steps would use up its threads and wait for ever."""
    import asyncio
    from concurrent.futures import Future

    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    return asyncio.wrap_future(future)


def is_async(function: Callable[..., Any]) -> bool:
    if type(function) is FunctionType and not function.__dict__:  # The usual case, quickly.
        return bool(function.__code__.co_flags & inspect.CO_COROUTINE)
    if isinstance(call := type(function).__call__, FunctionType):  # An object that can be called.
        return inspect.iscoroutinefunction(call)
    return inspect.iscoroutinefunction(function)


def fitting(
    what: str,
    function: Callable[..., Any],
    offers: Sequence[tuple[Sequence[Any], Mapping[str, Any]]],
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """The first of these arguments that the function takes.

    Found out before an intent is written, a wrong signature leaves nothing in doubt.
    """
    try:
        signature = inspect.signature(function)
    except ValueError:
        return offers[0]
    except TypeError as error:
        raise InvalidInputError(f"{what} must be a function: {error}.") from error
    problems = []
    for args, kwargs in offers:
        try:
            signature.bind(*args, **kwargs)
            return args, kwargs
        except TypeError as error:
            problems.append(error)
    raise InvalidInputError(
        f"{what} is called with the effect's arguments and `idempotency_key`, but {problems[0]}."
    )
