"""Saves a run's recent steps as soon as the job is cancelled.

Actions sends SIGINT, then SIGTERM 7.5 s later, then kills. The flush gets a thread of its own,
because the main one may go on waiting for its workers for longer than that.
"""

import signal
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


@contextmanager
def flushing_on_signal(flush: Callable[[], None]) -> Iterator[None]:
    """Leaves alone a signal that the program handles itself."""

    def handle(number: int, frame: Any) -> None:
        threading.Thread(target=flush, daemon=True).start()
        raise KeyboardInterrupt if number == signal.SIGINT else Terminated(128 + number)

    ours = []
    if threading.current_thread() is threading.main_thread():
        ours = [number for number, usual in _DEFAULTS.items() if signal.getsignal(number) == usual]
    for number in ours:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number in ours:
            if signal.getsignal(number) is handle:
                signal.signal(number, _DEFAULTS[number])
