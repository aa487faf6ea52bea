"""Where code is running: in a run's own body, or in one of its steps.

A frame hears from memory what was released and written inside it.
"""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from stateward._observe import telemetry
from stateward.errors import InvalidInputError, StatewardError
from stateward.log.records import Event, Fact, Pin
from stateward.memory.children import Children, edits_in
from stateward.memory.deriving import Trail, derive
from stateward.memory.gate import Gate
from stateward.memory.own_work import Edit, OwnWork, files_of, stamp_of, version_of
from stateward.memory.scope import current
from stateward.memory.seen import InStep, Reading, Seen
from stateward.memory.session import given_to, sessions_of
from stateward.memory.writes import Batch, Change, Write
from stateward.runs.attempt import Attempt
from stateward.runs.fold import LOOKED
from stateward.runs.rules import Level, Replay

if TYPE_CHECKING:
    from stateward.runs.calls import Call
    from stateward.runs.run import Run
from stateward.values import NULL, dumps

_MOST_WATCHED = 256


class Reliance:
    """The facts that a run was given, in this attempt or in the steps that it replayed."""

    def __init__(self, attempt: Attempt, *, taints_all: bool) -> None:
        self.taints_all = taints_all
        """Whatever the run writes has read all of them, and not only seen those of other steps."""
        self.given: dict[Pin, str] = {}
        """For each fact, the first step that was given it."""
        self.inner: dict[Pin, None] = {}
        """Those of the runs that it opened outside its steps. Its effects do not wait on them."""
        self.children = Children(attempt.gate)
        self.overheard: set[Pin] = set()
        """Those that only a subprocess has read. Any step may have started it, so they are seen."""
        self.trail = Trail(attempt.gate, attempt.name, self.given)
        self.own = OwnWork.of(attempt.fold.results.values(), attempt.name)
        self.has_looked = False
        """At how another run stands."""
        self._files: dict[str, None] = {}

    def watch(self, files: Iterable[str]) -> None:
        self._files.update(dict.fromkeys(files))

    def stamps(self) -> dict[str, Any]:
        """A file that changes while a step runs counts as edited by the run."""
        if not self._files:
            return {}
        return {s: stamp_of(s) for s in list(islice(reversed(self._files), _MOST_WATCHED))}

    def edited_since(self, stamps: dict[str, Any]) -> list[Edit]:
        edits = [(name, version_of(name)) for name, was in stamps.items() if stamp_of(name) != was]
        self.own.accept(edits)
        return edits


class Frame:
    def __init__(
        self,
        attempt: Attempt,
        reliance: Reliance,
        replay: Replay,
        write_as_step: Callable[[Sequence[Write]], list[Change]],
        call: "Call | None" = None,
    ) -> None:
        self.attempt = attempt
        self.reliance = reliance
        self.call = call
        self.step = step = call.step if call else ""
        self.parent = call.frame if call else None
        self.gate: Gate = attempt.gate
        self.run_id = attempt.name
        self.own = reliance.own
        self.accepted: tuple[Edit, ...] = ()
        self.batch: Batch | None = None
        self.pins: dict[Pin, None] = {}
        self.stamps = reliance.stamps() if step else {}
        self.usage = NULL
        self.tool = False
        self.over = False
        self.failed = False
        self.outdated: tuple[str, ...] = ()
        """The keys that have changed since it read them, so that a write was refused."""
        self.run: Run | None = None
        """Set on the run's body."""
        self.outside: tuple[Frame, str] | None = None
        """Where the code that opened the run was, if that was in another run."""
        self.calls = None if call else replay.body
        """The calls made here. Most steps make none."""
        self._unnoted: list[Pin] = []
        self._staged: list[Write] = []
        self.is_own_rival = False
        """Whether a write by one of its own threads has outdated it."""
        self.changed_by_children: frozenset[str] = frozenset()
        self._heard = reliance.children.size()
        self._seen: Seen | None = None
        self._guarded: dict[str, tuple[Frame, int | None]] = {}
        """For each key whose write requires a generation, the step that read it, and which."""
        self._replay = replay
        self._write_as_step = write_as_step

    def child(self, call: "Call") -> "Frame":
        return Frame(self.attempt, self.reliance, self._replay, self._write_as_step, call)

    def level(self) -> Level:
        """For a call or a pause that is made here."""
        self.listen()
        self.note_reads()
        if not self.calls:
            assert self.call
            with self._replay.lock:
                call = self.call
                self.calls = self.calls or Level(
                    self._replay, call.inner, call.level, call.maybe_retry
                )
        return self.calls

    def body(self) -> "Frame":
        return self.parent.body() if self.parent else self

    def running_on(self, gate: Gate) -> "Frame | None":
        if not self.over and gate.shares_store(self.gate):
            return self
        if self.parent:
            return self.parent.running_on(gate)
        return self.outside[0].running_on(gate) if self.outside else None

    def open_in(self, outside: "tuple[Frame, str] | None") -> None:
        """A run that is opened in another may be handed whatever that one has had."""
        self.outside = outside
        self._unnoted += dict.fromkeys(self._nearby())
        self.note_reads()

    def _outer(self) -> "Frame | None":
        """Where this run was opened, if that was in another run of the same store."""
        outside = self.body().outside
        return outside[0].running_on(self.gate) if outside else None

    def given(self) -> Collection[Pin]:
        return [*self.reliance.given, *self._nearby()]

    def _nearby(self) -> list[Pin]:
        around = outer.given() if (outer := self._outer()) else ()
        if outer and outer.gate is not self.gate:
            self.gate.learn(around)
        return [*self.reliance.inner, *around]

    @property
    def seen(self) -> Seen:
        with self._replay.lock:  # Most steps read no fact, and threads must share one.
            self._seen = self._seen or Seen()
        return self._seen

    def reading(self, apart: Gate | None = None) -> Reading:
        whole = self.reliance.trail.found if self.gate.log.read_only else Reading()
        if not self.step:
            return whole
        steps = [frame.seen for frame in self._guarding()]
        return InStep(steps, whole, apart and weakref.ref(apart), is_thread=apart is self.gate)

    def released(self, pin: Pin, files: Sequence[str]) -> None:
        self.reliance.overheard.discard(pin)
        self._take(pin, files)

    def listen(self) -> None:
        """Takes what any subprocess has read or written since this frame began."""
        reliance = self.reliance
        if reliance.children.size() <= self._heard:
            return
        notes, end = reliance.children.since(self._heard)
        for note in notes:
            for pin in note.read:
                if is_new := pin not in reliance.given:
                    reliance.overheard.add(pin)
                if is_new or self.step:
                    self._take(pin, list(note.files))
        if self.step:
            self.wrote_apart([pin for note in notes for pin in note.wrote])
            self.accept(edits_in(notes))
            self.changed_by_children |= {key for note in notes for key in note.changed}
        self._heard = end

    def _take(self, pin: Pin, files: Sequence[str]) -> None:
        if pin not in self.pins and (pin[1] > 0 or not self.step):
            self._unnoted.append(pin)
        if not self.step:  # No result will say that the run had it.
            self.note_reads()
        self.pins[pin] = None
        if pin[1] > 0:
            self.rely([pin], self.step)
        self._watch(files)

    def note_reads(self) -> None:
        """A step's result names what it read, but its calls, pauses and attachments come first."""
        if self._unnoted:
            pins, self._unnoted = self._unnoted, []
            self.attempt.mention("released", pins, self.step)

    def wrote_apart(self, pins: Sequence[Pin]) -> None:
        self.attempt.mention_writes(pins, self.step)

    def _watch(self, files: Sequence[str]) -> None:
        self.reliance.watch(files)
        self.stamps.update({name: stamp_of(name) for name in files if name not in self.stamps})
        if files and (outer := self._outer()) and outer.step:
            outer._watch(files)

    def rely(self, pins: Sequence[Pin], step: str) -> None:
        frame: Frame | None = self
        while frame and frame.step:
            frame.pins.update(dict.fromkeys(pins))
            step, frame = frame.step, frame.parent
        for pin in pins:
            self.reliance.given.setdefault(pin, step)
        self._tell_outer(pins)

    def _tell_outer(self, pins: Sequence[Pin]) -> None:
        if (outer := self._outer()) and outer.gate is not self.gate:
            outer.gate.learn(pins)
        if outer and outer.step:  # Its replay will not open this run again.
            outer._unnoted += [pin for pin in pins if pin not in outer.pins]
            outer.rely(pins, outer.step)
        elif outer:
            outer._unnoted += [pin for pin in pins if pin not in outer.reliance.inner]
            outer.note_reads()
            outer.reliance.inner.update(dict.fromkeys(pins))
            outer._tell_outer(pins)

    def accept(self, edits: Sequence[Edit]) -> None:
        self.own.accept(edits)
        frame: Frame | None = self
        while frame and frame.step:
            frame.accepted += tuple(edits)
            frame = frame.parent
        if outer := self._outer():
            outer.accept(edits)

    def edits(self) -> tuple[Edit, ...]:
        return tuple(dict.fromkeys((*self.reliance.edited_since(self.stamps), *self.accepted)))

    def note_edits(self) -> None:
        self.reliance.edited_since(self.stamps)

    def refused(self, key: str, error: StatewardError) -> None:
        event = Event("refused", dumps({"key": key, "reason": str(error)}))
        self.attempt.writer.mention(self.attempt.make(event, self.step))

    def note_look(self) -> None:
        if not (self.reliance.has_looked or self.body().over):
            self.reliance.has_looked = True
            self.attempt.writer.mention(self.attempt.make(Event(LOOKED)))

    def write(self, writes: Sequence[Write]) -> list[Change]:
        if self.over:
            raise InvalidInputError(f"The step {self.step!r} is over, and can write no more.")
        if not self.step:
            return self._write_as_step(writes)
        for write in writes:
            if self.seen.has_missed_own_write(key := write.change.key):
                raise InvalidInputError(
                    f"{key!r} cannot be written again: the step has read it through a second "
                    "`stateward.open()`, which does not see its earlier write. Read it through "
                    "`run.memory`."
                )
        writes = self.derived(writes)
        with self.gate.main.lock:
            batch = self.batch = self.batch or Batch(self.gate)
            before = len(self._staged)
            try:
                return [self._stage(batch, write) for write in writes]
            except StatewardError:
                if len(self._staged) > before:
                    kept, self._staged, self._guarded = self._staged[:before], [], {}
                    batch = self.batch = Batch(self.gate)
                    for write in kept:
                        self._stage(batch, write)
                raise

    def _stage(self, batch: Batch, write: Write) -> Change:
        """The first write to a key that was read requires that generation, when it is committed.

        It is not checked now, since the step's code could catch the error and go on without it.
        """
        is_first = (change := write.change).key not in batch.latest
        outcome = batch.add(write)
        self._staged.append(write)
        self.seen.note_own_write(change.key)
        if (
            is_first
            and change.expected is None
            and (reader := next(self._readers(change.key), None))
        ):
            required = reader.seen.of(change.key)
            self._guarded[change.key] = reader, required
            batch.writes[-1] = write._replace(change=replace(change, expected=required))
        return outcome

    def _readers(self, key: str) -> Iterator["Frame"]:
        return (frame for frame in self._guarding() if frame.seen.of(key) is not None)

    def _guarding(self) -> Iterator["Frame"]:
        """This step and those round it whose reads guard its writes, from the inside out."""
        frame: Frame | None = self
        while frame and frame.call:
            yield frame
            # An effect cannot run again, so no guard reaches into one or out of it.
            if frame.call.effect or ((frame := frame.parent) and frame.call and frame.call.effect):
                return

    def note_conflict(self) -> None:
        """Marks each step that has read a key which another writer has changed since."""
        for key, (reader, required) in self._guarded.items():
            with self.gate.main.lock:
                now = self.gate.index.current(key)
            if required != (now.generation if now else 0):
                # If the reader has moved on, the writer was another step inside it.
                loser = reader if reader.seen.of(key) == required else self
                loser.outdated += (key,)
                loser.is_own_rival |= reader.seen.is_by_thread(key, now.generation if now else 0)

    def note_committed(self, wrote: Sequence[Pin]) -> None:
        """The steps round this one must not take its writes for another writer's."""
        writes = self.batch.writes if self.batch else []
        before = {change.key: change.expected for change, *_ in reversed(writes)}
        made = zip(writes, wrote, strict=False)
        for key, generation in {k: g * isinstance(c, Fact) for (c, *_), (k, g) in made}.items():
            for reader in self._readers(key):
                reader.seen.note_inner_write(key, before[key], generation)

    def derived(self, writes: Sequence[Write]) -> list[Write]:
        return self._derived(writes, staged=True)

    def derived_apart(self, writes: Sequence[Write]) -> list[Write]:
        return self._derived(writes, staged=False)

    def _derived(self, writes: Sequence[Write], *, staged: bool) -> list[Write]:
        self.listen()
        parents = list(self.reliance.given) if self.reliance.taints_all else []
        frame: Frame | None = self
        while frame and frame.step:
            read = (pin for pin in list(frame.pins) if pin not in self.reliance.overheard)
            parents += [pin for pin in read if (staged and frame is self) or pin[1] > 0]
            frame = frame.parent
        if parents and self.step:
            self.note_edits()
        trail, batch = self.reliance.trail, self.batch if staged else None
        around = self._nearby() + given_to(sessions_of(self.gate))
        return derive(self.gate, writes, parents, trail, self.own, batch, around=around)


def rely_on_record() -> None:
    """For a process that makes one call of a run, and so replays none of those before it."""
    frame = current.get()
    assert isinstance(frame, Frame)
    gate, fold = frame.gate, frame.attempt.fold
    for step, record in fold.results.items():
        frame.rely(record.payload.relied, step)
    if frame.reliance.given:
        gate.catch_up()
    with gate.main.lock:
        for pin in frame.reliance.given:
            frame.reliance.watch(files_of(gate.lineage.of_pin(pin).checks))


def annotate(*, usage: dict[str, Any] | None = None, tool: bool = False) -> None:
    """Says of the running step what it used (a model's tokens), or that it is a tool's call."""
    if isinstance(frame := current.get(), Frame):
        frame.usage = dumps(usage) if usage else frame.usage
        frame.tool = frame.tool or tool
        if usage:
            telemetry.used(usage)
