"""A shell command as a step: its result is what it printed, and the files that it left."""

import os
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

from msgspec import Struct

from stateward._util.redact import mask
from stateward.errors import StatewardError
from stateward.log.records import Record
from stateward.runs.attempt import Attempt
from stateward.runs.run import Run
from stateward.runs.signals import Terminated
from stateward.shell.execution import (
    CommandFailedError,
    CommandNotStartedError,
    Execution,
    environment,
    show,
)
from stateward.shell.files import NotRestoredError
from stateward.shell.identity import identity
from stateward.shell.local import Notes
from stateward.shell.outcome import Outcome, Playback
from stateward.shell.paths import Paths
from stateward.shell.recording import STDOUT, Recording
from stateward.shell.secrets import Masks, as_bytes, recognise
from stateward.shell.storage import Storage
from stateward.values import fingerprint, loads

_PROBE_SECONDS = 300


class Command(Struct, kw_only=True):
    name: str
    arguments: Sequence[str]
    paths: Sequence[str] = ()
    every: float | None = None
    effect: bool = False
    idempotent: bool = False
    probe: str | None = None


class CommandStep:
    """Made before the run is opened, so that a wrong path is refused with nothing written."""

    def __init__(
        self,
        run: Run,
        attempt: Attempt,
        command: Command,
        spare: Sequence[str],
        say: Callable[[str], None],
    ) -> None:
        self._run, self._attempt, self._command, self._say = run, attempt, command, say
        self._storage = Storage(run)
        notes = self._notes = Notes(attempt.log.namespace, attempt.name)
        self._paths = Paths(self._storage, notes, command.paths, spare, say)
        self._masks = Masks(notes.file_for("masks"))
        self._learn_masks()
        self._note = notes.file_for("unfinished", command.name, os.getcwd())
        self._has_run = False

    def perform(self) -> None:
        run, command = self._run, self._command
        self._resume()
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
            self._replay(Outcome.of(value))
        self._notes.remove(self._note)

    @cached_property
    def _identity(self) -> str:
        """Format 1 knew a command by its words and paths alone."""
        earlier = fingerprint([list(self._command.arguments), self._paths.names])
        if self._recorded(earlier) or any(earlier == it for _, it, _ in self._storage.progress()):
            return earlier
        return identity(self._command.arguments, self._paths.names)

    def _recorded(self, identity: str) -> Record[Any] | None:
        fold, digest = self._attempt.fold, fingerprint([(identity,), {}])
        for table in (fold.results, fold.intents, fold.failures, fold.calls):
            for step, record in table.items():
                if (step.rpartition("#")[0], record.payload.arguments) == (
                    self._command.name,
                    digest,
                ):
                    return record
        return None

    def _learn_masks(self) -> None:
        for record in self._attempt.fold.results.values():
            if b'"masked"' in bytes(record.payload.value):
                for name in Outcome.of(loads(record.payload.value)).masked:
                    mask(os.environ.get(name, ""))
        recognise(as_bytes("\0".join([*os.environ.values(), *self._command.arguments])))

    # Running.

    def _execute(self, identity: str, idempotency_key: str = "") -> dict[str, Any]:
        self._has_run = True
        paths = self._paths
        try:
            if paths.names:
                paths.begin(self._note)
        except StatewardError as error:
            raise CommandNotStartedError(str(error), error.exit_status) from error
        with Recording() as recording:
            self._start(recording.add, idempotency_key)
            outcome = self._outcome(recording)
        if paths.names:
            outcome.paths, outcome.files = paths.names, paths.save()
        return outcome.stored()

    def _start(self, record: Callable[[int, bytes], None], key: str = "") -> None:
        def on_output(stream: int, data: bytes) -> None:
            self._show(stream, data)
            record(stream, data)

        command, step = self._command, self._run._steps.frame().step
        save = partial(self._paths.save_progress, self._identity, step)
        execution = Execution(command.arguments, on_output, command.every, save)
        status = execution.run(key)
        self._masks.finish()
        if execution.signals:
            # A command may well exit with 0 when it is asked to stop, and yet be unfinished.
            self._say(f"The step {command.name!r} was interrupted, and is not done.")
            raise Terminated(status or 128 + execution.signals[0])
        if status:
            doubt = command.effect and not command.idempotent
            what = "It may have had its effect" if doubt else "It runs again next time"
            message = f"The step {command.name!r} exited with {status}. {what}."
            raise CommandFailedError(message, status)

    def _probe(self, idempotency_key: str) -> dict[str, Any] | None:
        assert self._command.probe
        with Recording() as recording:
            answer = subprocess.run(
                self._command.probe,
                shell=True,
                env=environment(idempotency_key),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                timeout=_PROBE_SECONDS,
                check=False,
            )
            if answer.returncode == 1:
                return None
            if answer.returncode:
                raise CommandFailedError(f"exit status {answer.returncode}", answer.returncode)
            self._masks.listen(STDOUT, answer.stdout + b"\n")
            recording.add(STDOUT, answer.stdout)
            return self._outcome(recording).stored()

    def _outcome(self, recording: Recording) -> Outcome:
        short, long = recording.store(self._storage)
        return Outcome(version=2, output=short, long_output=long, masked=self._masks.variables())

    def _show(self, stream: int, data: bytes) -> None:
        self._masks.listen(stream, data)
        show(stream, data)

    # Replaying.

    def _resume(self) -> None:
        for record, command, files in self._storage.progress():
            if command == self._identity and self._paths.names:
                self._say(f"Restoring what the step {self._command.name!r} had done so far.")
                with self._pausing(record.step):
                    self._paths.resume(
                        files, foreign=self._storage.is_foreign(record), partly=False
                    )
                return

    def _replay(self, outcome: Outcome) -> None:
        command, record = self._command, self._recorded(self._identity)
        assert record
        foreign = self._storage.is_foreign(record)
        playback = Playback(outcome, self._storage, foreign)
        if playback.lacks_secret and not (command.effect or self._paths.names):
            self._say(f"The step {command.name!r} runs again: {playback.hindrance}")
            return self._start(lambda stream, data: None)
        with self._pausing(record.step):
            if playback.hindrance:
                raise NotRestoredError(playback.hindrance)
            if outcome.files:
                self._paths.restore(outcome.files, foreign=foreign, partly=False)
        self._say(f"The step {command.name!r} is already done. Replaying it.")
        if self._paths.names and not outcome.files:
            self._say("It was settled without its files, so there are none to restore.")
        playback.play(self._show)
        self._masks.finish()

    @contextmanager
    def _pausing(self, step: str) -> Iterator[None]:
        try:
            yield
        except NotRestoredError as error:
            raise self._storage.cannot_replay(step, str(error)) from error
