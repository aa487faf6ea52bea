"""Saves a run's recent steps as soon as the job is cancelled.

Actions sends SIGINT, then SIGTERM 7.5 s later, then kills. The flush gets a thread of its own,
because the main one may go on waiting for its workers for longer than that.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from stateward._util import forks

_DEFAULTS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


class Terminated(SystemExit):
    """SIGTERM, as an exception, so that the run is closed on the way out."""


class _Handler:
    def __init__(self, flush: Callable[[], None]) -> None:
        self._flush, self._process = flush, os.getpid()

    def __call__(self, number: int, frame: Any) -> None:
        if os.getpid() != self._process:  # A child was signalled in the moment after the fork.
            _restore_defaults()
            return signal.raise_signal(number)
        threading.Thread(target=self._flush, daemon=True).start()
        raise KeyboardInterrupt if number == signal.SIGINT else Terminated(128 + number)


def _restore_defaults(only: _Handler | None = None) -> None:
    for number, usual in _DEFAULTS.items():
        if isinstance(found := signal.getsignal(number), _Handler) and only in (None, found):
            signal.signal(number, usual)


forks.in_child(_restore_defaults)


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
