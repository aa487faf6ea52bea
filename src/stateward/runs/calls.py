"""One call of a user's function, be it plain or awaited.

The engine is written once, as coroutines. For a plain function none of them ever suspends, and
`drive` runs them to their end in one go. If the function turns out to return an awaitable, the
engine suspends once, and the caller is handed the rest to await.
"""

import contextvars
import inspect
import threading
from collections.abc import Callable, Coroutine, Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from stateward._util.threads import within
from stateward.errors import InvalidInputError, StepTimeoutError
from stateward.runs.branches import OWN_THREADS, current_branch
from stateward.runs.claims import Claim
from stateward.runs.rules import Level
from stateward.values.digests import fingerprint, fingerprint_call

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Executor

    from stateward.runs.frames import Frame

T = TypeVar("T")

Arguments = tuple[Sequence[Any], Mapping[str, Any]]

_WIND_DOWN = 5.0


class Call(Claim, eq=False, kw_only=True):
    frame: "Frame"
    """Where it is made."""
    level: Level
    name: str
    function: Callable[..., Any] = type(None)
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = {}
    timeout: float | None = None
    returns: Any = None
    effect: bool = False
    awaited: bool = False
    has_begun: bool = False
    replayed: bool = False
    started: float | None = None
    """When its work began, from which point an error is its own."""
    inside: "Frame | None" = None
    """The frame of its latest try."""
    task: "asyncio.Task[Any] | None" = None
    """The one that awaits an effect's function."""
    has_outcome: bool = False
    given: Arguments = ((), {})
    """What its digest was made of."""
    held: str = ""
    """Hashes of the texts and numbers in `holds`."""
    reports: list[Callable[[], None]] | None = None
    """Gathers what is to be recorded of its failure, while the code has not been told of it."""
    hand_over: Callable[[Any], bool] | None = None
    """May take the record of its result, to commit it before the code is told."""

    def describe(self) -> None:
        """Works out what rule 2 goes by."""
        opaque: list[object] = []
        function: Any = self.function
        self.given = self.args, self.kwargs
        if not (self.args or self.kwargs):
            function, self.given = _taken_apart(function)
        if any(self.given):
            self.digest = fingerprint_call(*self.given, opaque)
        if type(function) is MethodType:
            bound = [function.__self__, function.__func__]
        elif _stands_alone(function, has_arguments=bool(self.digest)):
            bound = []
        else:
            bound = [function]
        self.vague = bool(opaque or (bound and not self.digest))
        self.holds, self.branch = (*opaque, *bound), current_branch()

    def digest_now(self) -> str:
        """Its function may have changed the arguments in place."""
        with suppress(Exception):  # Another thread may be changing them too.
            return self.digest and fingerprint_call(*self.given, [])
        return self.digest

    def and_outer(self) -> Iterator["Call"]:
        call: Call | None = self
        while call:
            yield call
            call = call.frame.call

    async def invoke(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        on_switch: Callable[[], Coroutine[Any, Any, None]] | None = None,
    ) -> Any:
        """Calls the function within the time limit, and awaits what it returns if that can be."""
        limit = self.timeout
        try:
            if limit is None or (self.awaited and is_async(function)):
                value = function(*args, **kwargs)
            else:
                value = await self._in_time(limit, lambda: function(*args, **kwargs))
        except StopIteration as stop:
            raise Stopped(stop) from None
        if not hasattr(type(value), "__await__"):
            return value
        if not self.awaited:
            self.awaited = True
            await _hand_over()
            if on_switch:
                await on_switch()
        import asyncio

        if self.effect:
            self.task = asyncio.current_task()
        if limit is None:
            return await value
        try:
            async with asyncio.timeout(limit) as timer:
                return await value
        except TimeoutError:
            if timer.expired():
                raise self._late() from None
            raise

    async def _in_time(self, limit: float, work: Callable[[], Any]) -> Any:
        try:
            if self.awaited:
                return await in_thread(lambda: within(limit, work, self._late))
            return within(limit, work, self._late)
        except StopIteration as stop:
            raise Stopped(stop) from None

    def _late(self) -> StepTimeoutError:
        return StepTimeoutError(f"{self.step!r} did not finish within {self.timeout:g} s.")

    async def wait(self, watch: Callable[[Callable[[], object]], bool], seconds: float) -> bool:
        """Whether it was woken in time. `watch` takes the waker, and says if there is no need."""
        if not self.awaited:
            event = threading.Event()
            return watch(event.set) or event.wait(seconds)
        import asyncio

        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(woken.set)

        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                return watch(wake) or await woken.wait()
        return False


class Stopped(Exception):
    """Carries a function's `StopIteration`, which cannot pass through a coroutine."""


def unwrapped(error: BaseException) -> BaseException:
    return error.args[0] if type(error) is Stopped else error


def is_cancellation(error: BaseException) -> bool:
    """Of the task that awaits the call, and not merely of something that the call awaited."""
    if type(error).__name__ != "CancelledError" or isinstance(error, Exception):
        return False
    import asyncio

    with suppress(RuntimeError):
        return bool((task := asyncio.current_task()) and task.cancelling())
    return False


def drive(call: Call, engine: Coroutine[Any, Any, T]) -> Any:
    """The call's value or, if it is awaited, a coroutine for that."""
    if call.awaited:
        return engine
    context = contextvars.copy_context()
    try:
        context.run(engine.send, None)
    except StopIteration as stop:
        return stop.value
    except Stopped as stopped:
        error = unwrapped(stopped)
    else:
        return _rest(engine, context)
    raise error


@coroutine
def _hand_over() -> Generator[None, None, None]:
    yield


async def _rest(engine: Coroutine[Any, Any, T], context: contextvars.Context) -> T:
    return await _resume(engine, context)


@coroutine
def _resume(engine: Coroutine[Any, Any, T], context: contextvars.Context) -> Generator[Any, Any, T]:
    """Awaits a coroutine that has begun, in the context in which it began."""
    advance: Callable[[Any], Any] = engine.send
    given: Any = None
    while True:
        try:
            wanted = context.run(advance, given)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        try:
            advance, given = engine.send, (yield wanted)
        except BaseException as error:
            advance, given = engine.throw, error


async def off_loop(pool: "Executor", work: Callable[[], T]) -> T:
    """A write cannot be called back, so a cancellation waits to learn whether it landed."""
    import asyncio

    future = asyncio.wrap_future(pool.submit(contextvars.copy_context().run, work))
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        future.add_done_callback(lambda ended: ended.exception())  # Nobody else will ask for it.
        await asyncio.wait([future], timeout=_WIND_DOWN)
        raise


def in_thread(call: Callable[[], T]) -> "asyncio.Future[T]":
    """Not in the loop's pool, whose threads the program may have used up."""
    import asyncio
    from concurrent.futures import Future

    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(Stopped(error) if isinstance(error, StopIteration) else error)

    run = contextvars.copy_context().run
    threading.Thread(target=run, args=(work,), name=OWN_THREADS, daemon=True).start()
    return asyncio.wrap_future(future)


def is_async(function: Callable[..., Any]) -> bool:
    if type(function) is FunctionType and not function.__dict__:  # The usual case, quickly.
        return bool(function.__code__.co_flags & inspect.CO_COROUTINE)
    if isinstance(call := type(function).__call__, FunctionType):  # An object that can be called.
        return inspect.iscoroutinefunction(call)
    return inspect.iscoroutinefunction(function)


def _taken_apart(function: Any) -> tuple[Any, Arguments]:
    """What stands for a call's arguments if it has none: a partial's, or a frozen object."""
    if isinstance(function, partial):
        return function.func, (function.args, function.keywords)
    if type(function) is MethodType:
        owner = function.__self__
        opaque: list[object] = []
        # An object that can change is left out: a replay would skip the steps that change it.
        with suppress(Exception):  # Hashing runs its own code, and fails unless it is frozen.
            if hash(owner) != object.__hash__(owner) and fingerprint(owner, opaque) and not opaque:
                return function.__func__, ((owner,), {})
    return function, ((), {})


def _stands_alone(function: object, *, has_arguments: bool) -> bool:
    """Whether it works on its arguments alone, as far as can be told without looking into it."""
    if type(function) is not FunctionType:
        return isinstance(function, type)
    if function.__name__ != "<lambda>" and "<locals>" not in function.__qualname__:
        return True
    bound = function.__closure__ or function.__defaults__ or function.__kwdefaults__
    return has_arguments and not bound


def takes_timeout(function: Callable[..., Any], args: Sequence[Any]) -> bool:
    """Whether the function names a `timeout` of its own, which `args` leave open."""
    with suppress(TypeError, ValueError):
        signature = inspect.signature(function)
        declared = signature.parameters.get("timeout")
        named = declared and declared.kind in (
            declared.KEYWORD_ONLY,
            declared.POSITIONAL_OR_KEYWORD,
        )
        return bool(named and "timeout" not in signature.bind_partial(*args).arguments)
    return False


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
