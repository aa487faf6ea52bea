"""Saves a run's recent steps as soon as the job is cancelled.

Actions sends SIGINT, then SIGTERM 7.5 s later, then kills. The flush gets a thread of its own,
because the main one may go on waiting for its workers for longer than that.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_DEFAULTS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


class Terminated(SystemExit):
    """SIGTERM, as an exception, so that the run is closed on the way out."""


class _Handler:
    def __init__(self, flush: Callable[[], None]) -> None:
        self._flush = flush

    def __call__(self, number: int, frame: Any) -> None:
        threading.Thread(target=self._flush, daemon=True).start()
        raise KeyboardInterrupt if number == signal.SIGINT else Terminated(128 + number)


def _restore_defaults(only: _Handler | None = None) -> None:
    for number, usual in _DEFAULTS.items():
        if isinstance(found := signal.getsignal(number), _Handler) and only in (None, found):
            signal.signal(number, usual)


if sys.platform != "win32":
    _forking = threading.local()

    def _hold_back() -> None:
        """Python drops a handled signal that reaches a child just after the fork.

        A pool that ends quickly would then wait for ever for the worker that it had told to stop.
        """
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _DEFAULTS)

    def _let_through() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)

    os.register_at_fork(after_in_child=_restore_defaults)
    os.register_at_fork(
        before=_hold_back, after_in_parent=_let_through, after_in_child=_let_through
    )


@contextmanager
def flushing_on_signal(flush: Callable[[], None]) -> Iterator[None]:
    """Leaves alone a signal that the program handles itself."""
    handler = _Handler(flush)
    if threading.current_thread() is threading.main_thread():
        for number, usual in _DEFAULTS.items():
            if signal.getsignal(number) == usual:
                signal.signal(number, handler)
    try:
        yield
    finally:
        _restore_defaults(handler)
