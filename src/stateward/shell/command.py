"""A shell command as a step: its result is what it printed, and the files that it left."""

import os
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import dropwhile
from pathlib import Path
from typing import Any

from msgspec import Raw, Struct, json
from msgspec.structs import replace

from stateward._util.redact import mask
from stateward.errors import StatewardError
from stateward.log.records import Record, Result
from stateward.runs import jobs
from stateward.runs.attempt import Attempt
from stateward.runs.frames import rely_on_record
from stateward.runs.ids import path_of
from stateward.runs.internal import InternalRun
from stateward.runs.signals import Terminated
from stateward.shell import commits, reads
from stateward.shell.execution import (
    CommandFailedError,
    CommandNotStartedError,
    Execution,
    environment,
    show,
)
from stateward.shell.files import NotRestoredError
from stateward.shell.identity import identity, unseen_inputs
from stateward.shell.outcome import Outcome, Playback
from stateward.shell.paths import Paths
from stateward.shell.recording import STDOUT, Recording
from stateward.shell.script import Script, Turn
from stateward.shell.secrets import Masks, as_bytes, recognise
from stateward.shell.series import Series
from stateward.shell.storage import Storage, is_foreign
from stateward.values import fingerprint

_PROBE_SECONDS = 300
# A stored error cuts long text short, so a failure's output goes to an attachment sooner.
_INLINE_WITH_FAILURE = 500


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
        run: InternalRun,
        attempt: Attempt,
        command: Command,
        spare: Sequence[str],
        say: Callable[[str], None],
    ) -> None:
        command = replace(command, name=attempt.fold.named(command.name))
        self._run, self._attempt, self._command, self._say = run, attempt, command, say
        jobs.require_own(attempt, command.name)
        self._storage = Storage(run, attempt)
        notes = self._storage.notes
        self._paths = Paths(self._storage, command.paths, spare, say)
        self._masks = Masks(notes.file_for("masks"))
        self._learn_masks()
        self._identity = self._identify()
        self._kind = command.name, _digest(self._identity)
        self._script = Script(attempt, notes)
        self._script.require_going(self._kind)
        self._series = Series(attempt, self._script.caller)
        self._pin = commits.Pin(attempt, Path.cwd())
        self._unfinished = notes.file_for("unfinished", command.name, os.getcwd())
        self._killed = notes.file_for("killed", str(self._pin.folder))
        self._turn = Turn(self._kind, 1, "", command.effect)
        self._has_run = False

    def give_way(self) -> bool:
        """For a series. In mid-script, a new run would go on without the steps before this one."""
        if self._command.effect or self._script.is_under_way(self._kind) or self._was_killed():
            return False
        return commits.give_way(self._attempt, self._pin)

    def perform(self) -> None:
        recorded = self._run.replay.recorded
        turn = self._turn = self._script.next_turn(self._kind, self._command.effect, recorded)
        with self._script.taking(turn):
            inputs, named = unseen_inputs(), (self._command.arguments, self._command.paths)
            inputs.note_files(*named)
            self._script.require_same_inputs(turn, inputs, self._run.advice)
            self._hold_commit()
            self._resume()
            rely_on_record()
            self._take_turn(turn)
            inputs.note_files(*named)  # The command may have changed them itself.
            turn.inputs, turn.worked = Raw(json.encode(inputs)), time.time() * self._has_run
        self._storage.notes.remove(self._unfinished)

    def _take_turn(self, turn: Turn) -> None:
        run, command, fold = self._run, self._command, self._attempt.fold
        replay, call = self._run.replay, (*turn.kind, turn.occurrence)
        step = replay.recorded.find(call)
        is_new = step not in fold.results and (step not in fold.intents or step in fold.failures)
        is_new_effect = command.effect and is_new
        unreached = self._script.unreached_effects(replay.recorded) if is_new_effect else []
        replay.body.take_up(turn.kind, turn.occurrence, unreached)
        if step not in fold.results:
            jobs.sign(self._attempt, command.name)
        if not step:
            self._script.sign(command.name)
        elif step in fold.results:
            warning = self._series.replaying(step, run.advice)
            if warning and self._script.caller.origin and not self._script.is_under_way(None):
                self._say(warning)
        try:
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
        except CommandFailedError as error:
            if self._has_run or step not in fold.failures:
                raise
            raise self._fail_again(step, error) from error
        if not self._has_run:
            self._replay(replay.recorded.find(call), Outcome.of(value))

    # What it depends on.

    def _identify(self) -> str:
        """Format 1 knew a command by its words and paths alone."""
        earlier = fingerprint([list(self._command.arguments), self._paths.names])
        digest, tables = _digest(earlier), self._attempt.fold.by_call()
        digests = (getattr(r.payload, "arguments", "") for table in tables for r in table.values())
        if digest in digests or any(earlier == it for _, it, _ in self._storage.progress()):
            return earlier
        return identity(self._command.arguments, self._paths.names)

    def _learn_masks(self) -> None:
        for record in self._attempt.fold.results.values():
            if b'"masked"' in bytes(record.payload.value):
                for name in Outcome.within(record.payload.value).masked:
                    mask(os.environ.get(name, ""))
        recognise(as_bytes("\0".join([*os.environ.values(), *self._command.arguments])))

    def _hold_commit(self) -> None:
        pin = self._pin
        is_replay = any(path_of(s) == self._kind[0] for s in self._attempt.fold.results)
        if pin.has_moved(is_replay=is_replay):
            by_script = self._script.is_under_way(self._kind) and pin.was_committed_here()
            if by_script or self._was_killed():
                pin.follow()
        pin.hold(self._run.advice, is_replay=is_replay)
        if self._killed.exists():
            self._attempt.writer.flush()
            self._storage.notes.remove(self._killed)

    def _was_killed(self) -> bool:
        """Whether a command came to this commit, and was killed before that could be recorded."""
        return (
            bool(self._pin.head) and self._killed.exists() and self._pin.moved_before(self._killed)
        )

    # Running.

    def _execute(self, identity: str, idempotency_key: str = "") -> dict[str, Any]:
        self._has_run = True
        self._series.beginning(self._command.name)
        paths, before, step = self._paths, self._pin.head, self._run.current_step
        try:
            if paths.names:
                paths.begin(self._unfinished)
        except StatewardError as error:
            raise CommandNotStartedError(str(error), error.exit_status) from error
        with Recording() as recording, reads.watching(self._storage, step) as more:
            try:
                self._start(recording.add, environment(idempotency_key) | more)
            except CommandFailedError as error:
                error.tries = self._turn.tries
                error.outcome = self._outcome(recording, _INLINE_WITH_FAILURE).stored()
                raise
            outcome = self._outcome(recording)
        outcome.commit, outcome.moved = self._pin.head, self._pin.head != before
        if paths.names:
            outcome.paths, outcome.files = paths.names, paths.save()
        return outcome.stored()

    def _start(self, record: Callable[[int, bytes], None], env: dict[str, str]) -> None:
        def on_output(stream: int, data: bytes) -> None:
            self._show(stream, data)
            record(stream, data)

        command, step = self._command, self._run.current_step
        save = partial(self._paths.save_progress, self._identity, step)
        execution = Execution(command.arguments, on_output, command.every, save)
        status = execution.run(env, str(self._killed))
        self._masks.finish()
        with suppress(StatewardError):  # The command may have removed the checkout.
            self._pin.follow()
        if execution.signals:
            # A command may well exit with 0 when it is asked to stop, and yet be unfinished.
            self._say(f"The step {command.name!r} was interrupted, and is not done.")
            raise Terminated(status or 128 + execution.signals[0])
        if status:
            doubt = " It may have had its effect." * (command.effect and not command.idempotent)
            raise CommandFailedError(
                f"The step {command.name!r} exited with {status}.{doubt}", status
            )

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

    def _outcome(self, recording: Recording, *inline: int) -> Outcome:
        short, long = recording.store(self._storage, *inline)
        return Outcome(version=2, output=short, long_output=long, masked=self._masks.variables())

    def _show(self, stream: int, data: bytes) -> None:
        self._masks.listen(stream, data)
        show(stream, data)

    # Replaying.

    def _resume(self) -> None:
        for record, command, files in self._storage.progress():
            if command == self._identity and self._paths.names:
                self._say(f"Restoring what the step {self._command.name!r} had done so far.")
                self._storage.read.update(reads.behind(record))
                with self._storage.replaying(record) as terms:
                    return self._paths.resume(files, terms)

    def _replay(self, step: str, outcome: Outcome) -> None:
        command = self._command
        with self._storage.replaying(self._attempt.fold.results[step]) as terms:
            playback = Playback(outcome, self._storage, terms.foreign)
            if playback.lacks_secret and not (command.effect or self._paths.names):
                self._say(f"The step {command.name!r} runs again: {playback.hindrance}")
                return self._start(lambda stream, data: None, environment(""))
            if playback.hindrance and not terms.partly:
                raise NotRestoredError(playback.hindrance)
            if outcome.files:
                self._paths.restore(outcome.files, terms)
            if outcome.moved and not (terms.partly or self._run.replay.finished):
                self._require_commit(step, outcome.commit)
        self._say(f"The step {command.name!r} is already done. Replaying it.")
        if self._paths.names and not outcome.files:
            self._say("It was settled without its files, so there are none to restore.")
        self._play(playback)

    def _require_commit(self, step: str, commit: str) -> None:
        """Without what the command committed, the next steps would work on older code."""
        pin, results = self._pin, self._attempt.fold.results
        if not commit or pin.includes(commit):
            return
        later = dropwhile(lambda other: other != step, results)
        if not (pin.head and any(_commit_of(results[s]) == pin.head for s in later)):
            raise NotRestoredError(
                f"it left the commit {commit[:12]!r} checked out, and this checkout is not on it."
            )

    def _fail_again(self, step: str, error: CommandFailedError) -> CommandFailedError:
        """The error's attributes come from the store, and may be a read-only job's."""
        stored, record = vars(error), self._attempt.fold.failures[step]
        status, tries = (
            number if type(number := stored.get(name)) is int and number > 0 else 1
            for name in ("exit_status", "tries")
        )
        self._turn.recorded_tries = tries
        outcome = Outcome.of(stored.get("outcome"))
        self._play(Playback(outcome, self._storage, is_foreign(self._attempt, record)))
        redo = self._run.advice.command("resolve", "--redo", step)
        return CommandFailedError(
            f"The step {self._command.name!r} exited with {status} before, and an effect followed, "
            f"so that is replayed. To try it again:\n  {redo}",
            status % 256 or 1,
        )

    def _play(self, playback: Playback) -> None:
        if playback.hindrance:
            self._say(f"Part of its output is left out: {playback.hindrance}")
        playback.play(self._show)
        self._masks.finish()


def _digest(identity: str) -> str:
    """As the run knows a call whose one argument is `identity`."""
    return fingerprint([(identity,), {}])


def _commit_of(record: Record[Result]) -> str:
    return Outcome.within(record.payload.value).commit
