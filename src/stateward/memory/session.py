"""What a caller has been given, where no run in this process keeps count.

That is an MCP client, a framework's agent, a thread that a run started, a second handle on the
run's store, or a process that a step started, which tells the step through a file (see `children`).

They nest, as when a shell step's command is an MCP server. Each hears of every read. The innermost
says what a write rests on, and what the others were given counts as seen.
"""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any

from stateward.log.records import Pin, Record
from stateward.memory.children import Note, StepFile, edits_in, parent_files
from stateward.memory.deriving import Trail, derive, link_to
from stateward.memory.gate import Gate
from stateward.memory.own_work import Edit, OwnWork, version_of
from stateward.memory.scope import Scope, current, scope_of, started_in
from stateward.memory.seen import Reading, missed
from stateward.memory.writes import Batch, Link, Write


class Session:
    """All that it is given counts as seen by its later writes."""

    run = ""

    def __init__(self, gate: Gate, name: str = "") -> None:
        self.gate = gate
        self.seen: dict[Pin, None] = {}
        self.read: list[Pin] = []
        """Those that count as read in the same step, and not only as seen."""
        self.written: list[Pin] = []
        self.trail = Trail(gate, name, self.seen)

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def released(self, pin: Pin, files: Sequence[str]) -> None:
        self.seen[pin] = None

    def wrote(self, pins: Sequence[Pin]) -> None:
        self.written += pins

    def accept(self, edits: Sequence[Edit]) -> None:
        """Only a step has reads that an edit could stand in the way of."""

    def versions(self, name: str) -> list[str]:
        """As in `OwnWork`, for the run that it belongs to."""
        return []

    def given(self) -> Collection[Pin]:
        return self.seen

    def store(self) -> None:
        """Leaves what it has seen under its name, as a write does."""
        self._append(self.trail.last())

    def end(self) -> None:
        """The next session of this name begins with nothing seen."""
        self.gate.catch_up()
        if self.trail.stored()[1]:
            self._append(link_to((), None, self.trail.owner))

    def _append(self, link: Link | None) -> None:
        def decide() -> list[Record[Any]]:
            (batch := Batch(self.gate)).add_seen(link)
            return list(map(Record, batch.changes))

        self.gate.main.append(decide)

    def derive(self, writes: Sequence[Write], around: Collection[Pin]) -> list[Write]:
        return derive(self.gate, writes, self.read, self.trail, around=around)


class _Beside(Session):
    """A thread or a second handle. It may outlive the step, so its writes do not wait for that."""

    def __init__(self, gate: Gate, scope: Scope) -> None:
        super().__init__(gate)
        self._scope, self.run = scope, scope.run_id

    def released(self, pin: Pin, files: Sequence[str]) -> None:
        if self._scope.gate is not self.gate:
            self._scope.gate.learn([pin])
        self._scope.released(pin, files)

    def accept(self, edits: Sequence[Edit]) -> None:
        self._scope.accept(edits)

    def wrote(self, pins: Sequence[Pin]) -> None:
        self._scope.wrote_apart(pins)

    def versions(self, name: str) -> list[str]:
        return self._scope.own.versions(name)

    def given(self) -> Collection[Pin]:
        return self._scope.given()

    def derive(self, writes: Sequence[Write], around: Collection[Pin]) -> list[Write]:
        if self._scope.gate is not self.gate:
            self._scope.gate.catch_up()
            self.gate.catch_up()
        return self._scope.derived_apart(writes)


class _InChild(Session):
    """It tells the steps that may have started this process."""

    def __init__(self, gate: Gate, files: Sequence[StepFile]) -> None:
        super().__init__(gate)
        self._files = files

    def released(self, pin: Pin, files: Sequence[str]) -> None:
        self._tell(read=[pin], files={name: version_of(name) for name in files})

    def accept(self, edits: Sequence[Edit]) -> None:
        self._tell(edits=list(edits))

    def wrote(self, pins: Sequence[Pin]) -> None:
        self._tell(wrote=list(pins))

    def _tell(self, **said: Any) -> None:
        for file in self._files:
            file.add(**said)


class _InShellStep(_InChild):
    def __init__(self, gate: Gate, path: str) -> None:
        self._file = StepFile(path, gate)
        super().__init__(gate, [self._file])

    def versions(self, name: str) -> list[str]:
        edits = (edit for note in self._file.notes() for edit in (*note.showings, *note.edits))
        return [version for each, version in edits if each == name]

    def given(self) -> Collection[Pin]:
        return _given_in(self._file.notes())

    def derive(self, writes: Sequence[Write], around: Collection[Pin]) -> list[Write]:
        notes = self._file.notes()
        self.run = next((note.run for note in notes), "")
        read = [pin for note in notes for pin in note.read]
        trail = Trail(self.gate, self.run, _given_in(notes))
        own = OwnWork(self.run, edits_in(notes))
        return derive(self.gate, writes, read, trail, own, around=around)


class _ShellReading(Reading):
    """A process goes by its own last read, or else by that of the commands before it."""

    def __init__(self, gate: Gate) -> None:
        self._gate, self._file = gate, StepFile(gate.step_file, gate)

    def note(self, key: str, generation: int) -> None:
        self.note_write(key, generation)
        if not generation and self._gate.log.read_only:
            self._gate.main.append(lambda: [Record(missed(key))])

    def note_write(self, key: str, generation: int) -> None:
        self._file.add(found=(key, generation), process=os.getpid())

    def note_listing(self, prefix: str) -> None:
        self._file.add(listed=prefix)

    def last(self, key: str) -> int | None:
        found = {n.process: n.found[1] for n in self._notes if n.found and n.found[0] == key}
        if found:
            newest = next(n for n in reversed(self._notes) if n.found and n.found[0] == key)
            return found.get(os.getpid(), found[newest.process])
        listed = tuple(note.listed for note in self._notes if note.listed is not None)
        return 0 if key.startswith(listed) else None

    @cached_property
    def _notes(self) -> list[Note]:
        return self._file.notes()


def _given_in(notes: Sequence[Note]) -> dict[Pin, None]:
    return {pin: None for note in notes for pin in (*note.earlier, *note.read)}


_current: ContextVar[Session | None] = ContextVar("stateward_session", default=None)


def sessions_of(gate: Gate) -> list[Session]:
    """The innermost comes first."""
    found = [session] if (session := _current.get()) and session.gate is gate else []
    if not scope_of(gate) and (scope := _around(gate)):
        found.append(_Beside(gate, scope))
    if gate.step_file:
        found.append(_InShellStep(gate, gate.step_file))
    if files := parent_files(gate):
        found.append(_InChild(gate, files))
    return found


def _around(gate: Gate) -> Scope | None:
    scope = current.get() or started_in.get()
    return scope.running_on(gate) if scope else None


def seen_through(gate: Gate) -> Reading:
    """Where a read is noted, so that a write to that key loses no other writer's update."""
    if scope := scope_of(gate):
        return scope.reading()
    if scope := _around(gate):
        return scope.reading(gate)
    return _ShellReading(gate) if gate.step_file else Reading()


def given_to(sessions: Iterable[Session]) -> list[Pin]:
    return [pin for session in sessions for pin in list(session.given())]
