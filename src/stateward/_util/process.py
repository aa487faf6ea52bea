"""A command as a child process: shown live, signalled as a whole, and never left running.

The command gets a process group of its own, so that a signal reaches all of a pipeline, and only
once. That would also let it outlive a SIGKILL of this process and race with the next attempt, so
a watchdog kills the group if this process dies first.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import IO

_WATCHDOG = 'read group || exit; read finished || kill -s KILL -- "-$group"'
_PIPE_BYTES = 1024 * 1024


class Child:
    """`on_output` is called from other threads, with 1 or 2 and what was written there."""

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        on_output: Callable[[int, bytes], None],
        *,
        cwd: str | None = None,
        stdin: IO[bytes] | None = None,
    ) -> None:
        self._watchdog = None if sys.platform == "win32" else _start_watchdog()
        try:
            self._process = subprocess.Popen(
                command,
                cwd=cwd,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                bufsize=0,
                env=env,
                start_new_session=True,
            )
        except OSError:
            self._dismiss_watchdog(b"")
            raise
        if self._watchdog and self._watchdog.stdin:
            self._watchdog.stdin.write(b"%d\n" % self._process.pid)
        assert self._process.stdout and self._process.stderr
        pipes = {1: self._process.stdout, 2: self._process.stderr}
        self._pumps = [_Pump(number, pipe, on_output) for number, pipe in pipes.items()]

    def wait(self, seconds: float) -> int | None:
        """The exit status as a shell gives it, or None if the command is still running."""
        try:
            code = self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        return 128 - code if code < 0 else code

    def send(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":
                self._process.terminate()
            else:
                os.killpg(self._process.pid, number)

    def kill(self) -> None:
        if sys.platform != "win32":
            self.send(signal.SIGKILL)
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        """Waits for the last output. What a finished command left in the background may go on."""
        if self._process.returncode is None:
            self.kill()
        self._dismiss_watchdog(b"\n")
        for pump in self._pumps:
            pump.finish()

    def _dismiss_watchdog(self, farewell: bytes) -> None:
        if self._watchdog:
            self._watchdog.communicate(farewell)


def _start_watchdog() -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        ["/bin/sh", "-c", _WATCHDOG],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,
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
