"""A shell command as a step: its result is what it printed, and the files that it left."""

import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

import msgspec
from msgspec import Struct

from stateward._util.process import Child
from stateward.errors import EffectNotDoneError, StateConflictError, StatewardError
from stateward.log.records import Event
from stateward.runs.run import Run
from stateward.runs.signals import Terminated
from stateward.shell.files import Snapshots
from stateward.shell.recording import Recording, as_bytes, as_text, played
from stateward.values import dumps, fingerprint, loads

_STOPPING = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 1.0
_PROBE_SECONDS = 300
_MOST_REUSED = 8


class Command(Struct, kw_only=True):
    name: str
    arguments: Sequence[str]
    paths: Sequence[str] = ()
    every: float | None = None
    effect: bool = False
    idempotent: bool = False
    probe: str | None = None


class Outcome(Struct, kw_only=True, omit_defaults=True):
    """The step's result. This is a stored format."""

    output: list[tuple[int, str]] = []
    long_output: list[str] = []
    github_output: str = ""
    paths: list[str] = []
    files: str = ""


class CommandFailedError(StatewardError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.exit_status = status


class CommandNotStartedError(CommandFailedError, EffectNotDoneError):
    pass


class CommandStep:
    """Made before the run is opened, so that a wrong path is refused with nothing written."""

    def __init__(
        self, run: Run, command: Command, spare: Sequence[str], say: Callable[[str], None]
    ) -> None:
        self._run, self._command, self._say = run, command, say
        self._snapshots = Snapshots(run, spare=spare)
        self._paths = self._snapshots.names(command.paths)
        self._identity = fingerprint([list(command.arguments), self._paths])
        self._has_run = False
        self._signals: list[int] = []
        self._child: Child | None = None
        self._progress = ""

    def perform(self) -> None:
        run, command = self._run, self._command
        if command.effect:
            probe = self._probe if command.probe else None
            value = run.effect(
                command.name,
                self._execute,
                self._identity,
                probe=probe,
                idempotent=command.idempotent,
            )
        else:
            value = run.step(command.name, self._execute, self._identity, critical=True)
        if not self._has_run:
            self._replay(_outcome(value))

    def _replay(self, outcome: Outcome) -> None:
        self._say(f"The step {self._command.name!r} is already done. Replaying it.")
        if outcome.files:
            self._snapshots.restore(outcome.files, self._paths)
        elif self._paths:
            self._say("It was settled without its files, so there are none to restore.")
        for stream, data in played(outcome.output, outcome.long_output, self._run):
            _show(stream, data)
        if outcome.github_output and (path := os.environ.get("GITHUB_OUTPUT")):
            with open(path, "ab") as file:
                file.write(as_bytes(outcome.github_output))

    def _execute(self, identity: str, idempotency_key: str = "") -> dict[str, Any]:
        self._has_run = True
        try:
            self._prepare_files()
        except StatewardError as error:
            raise CommandNotStartedError(str(error), error.exit_status) from error
        earlier_outputs = len(_github_output())
        with tempfile.TemporaryFile() as spool:
            recording = Recording(spool)
            with self._forwarding_signals():
                status = self._supervise(recording, idempotency_key)
            name = self._command.name
            if self._signals:
                # A command may well exit with 0 when it is asked to stop, and yet be unfinished.
                self._say(f"The step {name!r} was interrupted, and is not done.")
                raise Terminated(status or 128 + self._signals[0])
            if status:
                doubt = self._command.effect and not self._command.idempotent
                what = "It may have had its effect" if doubt else "It runs again next time"
                raise CommandFailedError(f"The step {name!r} exited with {status}. {what}.", status)
            output, long_output = recording.store(self._run)
        outcome = Outcome(
            output=output,
            long_output=long_output,
            github_output=recording.masked(as_text(_github_output()[earlier_outputs:])),
            paths=self._paths,
            files=self._save_files() if self._paths else "",
        )
        if recording.has_masked:
            self._say("The output held secrets. A replay will print *** in their place.")
        return _stored(outcome)

    def _supervise(self, recording: Recording, key: str) -> int:
        def on_output(stream: int, data: bytes) -> None:
            _show(stream, data)
            recording.add(stream, data)

        arguments, every = self._command.arguments, self._command.every
        try:
            child = self._child = Child(arguments, on_output, env=_environment(key))
        except OSError as error:
            raise CommandNotStartedError(
                f"Cannot run {arguments[0]!r}: {error.strerror}. For pipes and other shell syntax, "
                "write -- sh -c 'COMMAND'.",
                127 if isinstance(error, FileNotFoundError) else 126,
            ) from error
        with closing(child):
            for number in self._signals:  # These came while it was starting.
                child.send(number)
            due, heard = time.monotonic() + (every or math.inf), 0
            while (status := child.status(_POLL_SECONDS)) is None:
                if every and len(self._signals) > heard:
                    # A command that ignores the signal must not use up the time that is left.
                    heard, due = len(self._signals), min(due, time.monotonic() + _GRACE_SECONDS)
                if every and time.monotonic() >= due:
                    self._save_progress()
                    due = time.monotonic() + every
            if every and self._signals:
                self._save_progress()
        return status

    @contextmanager
    def _forwarding_signals(self) -> Iterator[None]:
        def forward(number: int, frame: object) -> None:
            if signal.Signals(number).name in _STOPPING:
                self._signals.append(number)
            if self._child:
                self._child.send(number)

        names = (*_STOPPING, "SIGUSR1", "SIGUSR2")
        numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
        # What nohup made this process ignore, the command ignores too.
        heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
        before = {number: signal.signal(number, forward) for number in heeded}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _probe(self, idempotency_key: str) -> dict[str, Any] | None:
        assert self._command.probe
        answer = subprocess.run(
            self._command.probe,
            shell=True,
            env=_environment(idempotency_key),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            timeout=_PROBE_SECONDS,
            check=False,
        )
        if answer.returncode == 1:
            return None
        if answer.returncode:
            raise CommandFailedError(f"exit status {answer.returncode}", answer.returncode)
        with tempfile.TemporaryFile() as spool:
            recording = Recording(spool)
            recording.add(1, answer.stdout)
            output, long_output = recording.store(self._run)
        return _stored(Outcome(output=output, long_output=long_output))

    # Files.

    def _prepare_files(self) -> None:
        """Learns which chunks the run has, and puts back what an earlier attempt had done."""
        if not self._paths:
            return
        steps = self._run._steps
        results = [record.payload.value for record in steps.attempt.fold.results.values()]
        outcomes = (_outcome(loads(raw)) for raw in reversed(results) if b'"files"' in bytes(raw))
        newest: dict[tuple[str, ...], str] = {}
        for outcome in outcomes:
            if outcome.files in steps.attempt.fold.attachments:
                newest.setdefault(tuple(outcome.paths), outcome.files)
        for paths in sorted(newest, key=set(self._paths).isdisjoint)[:_MOST_REUSED]:
            self._snapshots.reuse(newest[paths])
        if record := steps.attempt.fold.progress.get(steps.frame().step):
            progress = loads(record.payload.data)
            if isinstance(progress, dict) and progress.get("command") == self._identity:
                self._progress = str(progress.get("files"))
                self._say(f"Restoring what the step {self._command.name!r} had done so far.")
                self._snapshots.restore(self._progress, self._paths)

    def _save_files(self) -> str:
        for path in self._paths:
            if not os.path.lexists(path):
                self._say(f"{path} does not exist. A replay will remove it if it does then.")
        return self._snapshots.save(self._paths)

    def _save_progress(self) -> None:
        steps = self._run._steps
        try:
            files = self._snapshots.save(self._paths)
            if files != self._progress:
                event = Event("progress", dumps({"command": self._identity, "files": files}))
                steps.attempt.record(steps.attempt.make(event, steps.frame().step), critical=True)
                self._progress = files
        except StateConflictError:
            raise
        except StatewardError as error:
            self._say(f"The command's progress was not saved this time. {error}")


def _stored(outcome: Outcome) -> dict[str, Any]:
    fields = msgspec.structs.asdict(outcome) | {"output": [list(pair) for pair in outcome.output]}
    return {name: value for name, value in fields.items() if value}


def _outcome(value: Any) -> Outcome:
    """Whoever settles an effect by hand may give it any result. Text stands for its output."""
    if isinstance(value, str):
        return Outcome(output=[(1, value.removesuffix("\n") + "\n")])
    try:
        return msgspec.convert(value, Outcome)
    except msgspec.ValidationError:
        return Outcome()


def _environment(key: str) -> dict[str, str]:
    """The command may be an agent, whose tools must not see the encryption key."""
    withheld = ("STATE_ENCRYPTION_", "STATEWARD_IDEMPOTENCY_KEY")
    env = {name: value for name, value in os.environ.items() if not name.startswith(withheld)}
    return env | {"STATEWARD_IDEMPOTENCY_KEY": key} if key else env


def _github_output() -> bytes:
    with suppress(FileNotFoundError), open(os.environ.get("GITHUB_OUTPUT", ""), "rb") as file:
        return file.read()
    return b""


def _show(stream: int, data: bytes) -> None:
    file = sys.stdout if stream == 1 else sys.stderr
    try:
        file.buffer.write(data)
        file.buffer.flush()
    except BrokenPipeError:  # The reader has gone, as `head` does. The step still runs to its end.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), file.fileno())
