"""From what a caller writes to a call: Stateward's own keywords, and the decorators."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import msgspec
from msgspec import Struct

from stateward._util.clock import Duration, seconds
from stateward.errors import InvalidInputError
from stateward.runs.calls import Call, is_async, takes_timeout
from stateward.runs.effects import Effect
from stateward.runs.reruns import step_until_saved
from stateward.runs.retry import Retry
from stateward.runs.steps import Steps
from stateward.values import check_name

Args = Sequence[Any]
Named = dict[str, Any]

UNSET: Any = msgspec.UNSET


class StepOptions(Struct):
    critical: bool = False
    retries: int | Retry = 0
    backoff: Duration | None = None
    timeout: Any = UNSET
    returns: Any = None


class EffectOptions(Struct):
    probe: Callable[..., Any] | None = None
    idempotent: bool = False
    timeout: Any = UNSET
    returns: Any = None


def step(
    steps: Steps, name: Any, function: Any, args: Args, named: Named, options: StepOptions
) -> Any:
    return steps.carry_out(*planned_step(steps, name, function, args, named, options))


def planned_step(
    steps: Steps, name: Any, function: Any, args: Args, named: Named, options: StepOptions
) -> tuple[Call, Callable[[], Any]]:
    """The call has its id from now on, though its work may begin later."""
    retry = None
    if options.retries:
        retry = options.retries if isinstance(options.retries, Retry) else Retry(options.retries)
        if retry.backoff is None:
            retry = Retry(retry.times, retry.on, options.backoff, retry.max_wait)
    call = _prepare(steps, name, function, args, named, options)
    return call, partial(step_until_saved, steps, call, retry, options.critical)


def effect(
    steps: Steps, name: Any, function: Any, args: Args, named: Named, options: EffectOptions
) -> Any:
    call = _prepare(steps, name, function, args, named, options)
    return steps.carry_out(call, Effect(steps, call, options.probe, options.idempotent).run)


def _prepare(
    steps: Steps,
    name: Any,
    function: Any,
    args: Args,
    named: Named,
    options: StepOptions | EffectOptions,
) -> Call:
    limit, its_own = None, None
    if options.timeout is not UNSET:
        declared = "timeout" not in named and takes_timeout(function, args)
        limit, its_own = _limits(options.timeout, declared)
    call = steps.prepare(name, function, args, named)
    call.timeout, call.returns = limit, options.returns
    if its_own:
        call.kwargs = {**named, **its_own}
    return call


def _limits(timeout: Any, declared: bool) -> tuple[float | None, dict[str, Any]]:
    """Stateward's time limit, and the function's own if it declares one."""
    try:
        limit = None if timeout is None else seconds(timeout, "timeout")
    except InvalidInputError:
        if isinstance(timeout, str) or not declared:
            raise
        return None, {"timeout": timeout}  # Such as an `httpx.Timeout`.
    if not declared:
        return limit, {}
    # The function gets a moment more, so that its own error and clean-up come first.
    return limit and limit + 1, {"timeout": limit if isinstance(timeout, str) else timeout}


def decorator(
    make: Callable[..., Any], steps: Callable[[str], Steps], name: Any, options: Struct
) -> Any:
    """For `@step`, `@step("name")` and `@step(retries=2)`."""

    def decorate(function: Any, name: Any) -> Any:
        if not callable(function):
            raise InvalidInputError(f"Only a function can be a step, not {type(function)}.")
        name = check_name(name or getattr(function, "__name__", ""), "step name")

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            return make(steps(name), name, function, args, kwargs, options)

        if is_async(function) and (mark := getattr(inspect, "markcoroutinefunction", None)):
            mark(call)
        return call

    return decorate(name, None) if callable(name) else partial(decorate, name=name)
