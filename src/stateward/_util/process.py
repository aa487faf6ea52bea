"""Runs a command in a process group of its own, so that a signal reaches all of a pipeline, once.

Such a group would outlive a SIGKILL of this process and race with the next attempt, so `Child`
has a watchdog that kills the group if this process dies first.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO, Any

_WATCHDOG = 'read group || exit; read finished || kill -s KILL -- "-$group"'
_PIPE_BYTES = 1024 * 1024


class Group(subprocess.Popen[bytes]):
    def __init__(self, command: Sequence[str], **options: Any) -> None:
        super().__init__(command, start_new_session=True, **options)

    def status(self, seconds: float | None = None) -> int | None:
        """The exit status as a shell gives it, or None if the command is still running."""
        try:
            code = self.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        return 128 - code if code < 0 else code

    def send(self, number: int) -> bool:
        """Returns whether any of the group was left. Windows can only end its first process."""
        # Of a group that has just ended, macOS says that it is not permitted.
        with suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":
                self.terminate()
            else:
                os.killpg(self.pid, number)
                return True
        return False

    def kill(self) -> None:
        """Ends the command, and what it left in the background."""
        self.send(getattr(signal, "SIGKILL", signal.SIGTERM))
        self.wait()


class Child(Group):
    """`on_output` is called from other threads, with 1 or 2 and what was written there."""

    def __init__(
        self, command: Sequence[str], on_output: Callable[[int, bytes], None], **options: Any
    ) -> None:
        self._watchdog = None if sys.platform == "win32" else _start_watchdog()
        try:
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            super().__init__(command, bufsize=0, **pipes | options)
        except OSError:
            self._dismiss_watchdog(b"")
            raise
        if self._watchdog and self._watchdog.stdin:
            self._watchdog.stdin.write(b"%d\n" % self.pid)
        outputs = enumerate((self.stdout, self.stderr), 1)
        self._pumps = [_Pump(number, pipe, on_output) for number, pipe in outputs if pipe]

    def close(self) -> None:
        """Waits for the last output. What a finished command left in the background may go on."""
        if self.returncode is None:
            self.kill()
        self._dismiss_watchdog(b"\n")
        for pump in self._pumps:
            pump.finish()

    def _dismiss_watchdog(self, farewell: bytes) -> None:
        if self._watchdog:
            self._watchdog.communicate(farewell)


def _start_watchdog() -> Group:
    return Group(
        ["/bin/sh", "-c", _WATCHDOG],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        bufsize=0,
    )


class _Pump(threading.Thread):
    def __init__(self, number: int, pipe: IO[bytes], sink: Callable[[int, bytes], None]) -> None:
        super().__init__(daemon=True)
        self._number, self._pipe, self._sink = number, pipe, sink
        self._passed = 0
        self._is_passing = self._is_finished = False
        self._error: OSError | None = None
        self.start()

    def run(self) -> None:
        with self._pipe:
            while (data := self._pipe.read(65536)) and not self._is_finished:
                self._is_passing = True
                try:
                    self._sink(self._number, data)
                except OSError as error:
                    self._error = error
                self._passed += len(data)
                self._is_passing = False

    def finish(self) -> None:
        """A process in the background may hold the pipe open for ever, so the end of the pipe is
        awaited only briefly, or while a slow reader holds up what the command itself wrote."""
        limit = self._passed + _PIPE_BYTES
        self.join(1)
        while self.is_alive() and self._is_passing and self._passed < limit:
            self.join(1)
        self._is_finished = True
        if self._error:
            raise self._error
