"""What a type checker sees of `step`, `effect` and `map`.

A type cannot say "the function's parameters, and these keywords too". So a call without options is
checked exactly, and one with options by its positional arguments.
"""

# mypy: disable-error-code="overload-cannot-match"

from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import (
    Any,
    Concatenate,
    Literal,
    ParamSpec,
    Protocol,
    TypeAlias,
    TypedDict,
    TypeVar,
    TypeVarTuple,
    Unpack,
    overload,
)

from stateward._util.clock import Duration
from stateward.runs.retry import Retry

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
T = TypeVar("T")
P = ParamSpec("P")
Ts = TypeVarTuple("Ts")
In = TypeVar("In", contravariant=True)
In2 = TypeVar("In2", contravariant=True)
In3 = TypeVar("In3", contravariant=True)
Out = TypeVar("Out", covariant=True)

_From1: TypeAlias = Callable[Concatenate[A, ...], T]
_From2: TypeAlias = Callable[Concatenate[A, B, ...], T]
_From3: TypeAlias = Callable[Concatenate[A, B, C, ...], T]
_Later: TypeAlias = Coroutine[Any, Any, T]

class _StepOptions(TypedDict, total=False):
    retries: int | Retry
    timeout: Any
    critical: bool
    backoff: Duration

class _DecoratorOptions(_StepOptions, total=False):
    returns: Any

class _EffectOptions(TypedDict, total=False):
    probe: Callable[..., Any] | None
    idempotent: bool
    timeout: Any
    returns: Any

class _Keeps(Protocol):
    def __call__(self, function: Callable[P, T], /) -> Callable[P, T]: ...

class StepDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[P, T], /, **options: Unpack[_DecoratorOptions]
    ) -> Callable[P, T]: ...
    @overload
    def __call__(self, name: str = ..., /, **options: Unpack[_DecoratorOptions]) -> _Keeps: ...

class StepMethod(Protocol):
    @overload
    def __call__(
        self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    def __call__(
        self,
        name: str,
        function: Callable[[*Ts], T],
        /,
        *args: *Ts,
        **options: Unpack[_StepOptions],
    ) -> T: ...
    @overload
    def __call__(
        self,
        name: str,
        function: Callable[[*Ts], Any],
        /,
        *args: *Ts,
        returns: Any,
        **options: Unpack[_StepOptions],
    ) -> Any: ...
    @overload
    def __call__(
        self, function: Callable[P, T], /, **options: Unpack[_DecoratorOptions]
    ) -> Callable[P, T]: ...
    @overload
    def __call__(self, name: str, /, **options: Unpack[_DecoratorOptions]) -> _Keeps: ...
    # An option beside the function's own keywords. Each is named, or wrong keywords would pass.
    @overload
    def __call__(
        self, name: str, function: Callable[..., T], /, *, retries: int | Retry, **kwargs: Any
    ) -> T: ...
    @overload
    def __call__(
        self, name: str, function: _From1[A, T], a: A, /, *, retries: int | Retry, **kwargs: Any
    ) -> T: ...
    @overload
    def __call__(
        self, name: str, function: Callable[..., T], /, *, timeout: Any, **kwargs: Any
    ) -> T: ...
    @overload
    def __call__(
        self, name: str, function: _From1[A, T], a: A, /, *, timeout: Any, **kwargs: Any
    ) -> T: ...
    @overload
    def __call__(
        self, name: str, function: Callable[..., T], /, *, critical: bool, **kwargs: Any
    ) -> T: ...
    @overload
    def __call__(
        self, name: str, function: _From1[A, T], a: A, /, *, critical: bool, **kwargs: Any
    ) -> T: ...
    @overload
    def __call__(
        self, name: str, function: Callable[..., T], /, *, backoff: Duration, **kwargs: Any
    ) -> T: ...
    @overload
    def __call__(
        self, name: str, function: _From1[A, T], a: A, /, *, backoff: Duration, **kwargs: Any
    ) -> T: ...
    @overload
    def __call__(
        self, name: str, function: Callable[..., Any], /, *, returns: Any, **kwargs: Any
    ) -> Any: ...
    @overload
    def __call__(
        self, name: str, function: _From1[A, Any], a: A, /, *, returns: Any, **kwargs: Any
    ) -> Any: ...

class EffectMethod(Protocol):
    @overload
    def __call__(self, name: str, function: Callable[..., T], /, **kwargs: Any) -> T: ...
    @overload
    def __call__(self, name: str, function: _From1[A, T], a: A, /, **kwargs: Any) -> T: ...
    @overload
    def __call__(self, name: str, function: _From2[A, B, T], a: A, b: B, /, **kwargs: Any) -> T: ...
    @overload
    def __call__(
        self,
        name: str,
        function: _From3[A, B, C, T],
        a: A,
        b: B,
        c: C,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> T: ...

class _Keyed1(Protocol[In, Out]):
    def __call__(self, a: In, /, *, idempotency_key: str) -> Out: ...

class _Keyed2(Protocol[In, In2, Out]):
    def __call__(self, a: In, b: In2, /, *, idempotency_key: str) -> Out: ...

class _Keyed3(Protocol[In, In2, In3, Out]):
    def __call__(self, a: In, b: In2, c: In3, /, *, idempotency_key: str) -> Out: ...

class _Effect(Protocol[In, *Ts, Out]):
    """The function without its `idempotency_key`."""

    @overload
    def __call__(self, first: In, /, *rest: *Ts) -> Out: ...
    @overload
    def __call__(self, first: In, /, **kwargs: Any) -> Out: ...
    @overload
    def __call__(self, /, **kwargs: Any) -> Out: ...
    def __get__(self, instance: object, owner: type | None = ...) -> Callable[..., Out]: ...

class _MakesEffect(Protocol):
    @overload
    def __call__(self, function: _Keyed3[A, B, C, T], /) -> _Effect[A, B, C, T]: ...
    @overload
    def __call__(self, function: _Keyed2[A, B, T], /) -> _Effect[A, B, T]: ...
    @overload
    def __call__(self, function: _Keyed1[A, T], /) -> _Effect[A, T]: ...
    @overload
    def __call__(self, function: Callable[..., T], /) -> Callable[..., T]: ...

class EffectDecorator(Protocol):
    @overload
    def __call__(self, function: _Keyed3[A, B, C, T], /) -> _Effect[A, B, C, T]: ...
    @overload
    def __call__(self, function: _Keyed2[A, B, T], /) -> _Effect[A, B, T]: ...
    @overload
    def __call__(self, function: _Keyed1[A, T], /) -> _Effect[A, T]: ...
    @overload
    def __call__(self, function: Callable[..., T], /) -> Callable[..., T]: ...
    @overload
    def __call__(self, name: str = ..., /, **options: Unpack[_EffectOptions]) -> _MakesEffect: ...

class MapMethod(Protocol):
    @overload
    def __call__(
        self,
        name: str,
        function: _From1[A, Awaitable[T]],
        items: Iterable[A],
        /,
        *,
        return_exceptions: Literal[False] = ...,
        **kwargs: Any,
    ) -> _Later[list[T]]: ...
    @overload
    def __call__(
        self,
        name: str,
        function: _From1[A, Awaitable[T]],
        items: Iterable[A],
        /,
        *,
        return_exceptions: bool,
        **kwargs: Any,
    ) -> _Later[list[T | Exception]]: ...
    @overload
    def __call__(
        self,
        name: str,
        function: _From1[A, T],
        items: Iterable[A],
        /,
        *,
        return_exceptions: Literal[False] = ...,
        **kwargs: Any,
    ) -> list[T]: ...
    @overload
    def __call__(
        self,
        name: str,
        function: _From1[A, T],
        items: Iterable[A],
        /,
        *,
        return_exceptions: bool,
        **kwargs: Any,
    ) -> list[T | Exception]: ...
