"""Where code is running: in a run's own body, or in one of its steps.

A frame hears from memory what was released and written inside it.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from stateward._observe import telemetry
from stateward.errors import InvalidInputError, StatewardError
from stateward.log.records import Event, Fact, Pin
from stateward.memory.gate import Gate
from stateward.memory.scope import current
from stateward.memory.seen import Seen
from stateward.memory.types import AgentContext
from stateward.memory.writes import Batch, Change, Write
from stateward.runs.attempt import Attempt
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
        """Whatever the run writes derives from all of them, not only from its step's."""
        self.given: dict[Pin, str] = {}
        """For each fact, the first step that was given it."""
        self.edits: dict[str, set[str]] = {}
        self._gate = attempt.gate
        self._files: dict[str, None] = {}
        for record in attempt.fold.results.values():
            self.accept(record.payload.edits)

    def accept(self, edits: Iterable[tuple[str, str]]) -> None:
        for source, version in edits:
            self.edits.setdefault(source, set()).add(version)

    def watch(self, sources: Iterable[str]) -> list[str]:
        files = [source for source in sources if source.startswith("file:")]
        self._files.update(dict.fromkeys(files))
        return files

    def stamps(self) -> dict[str, Any]:
        """A file that changes while a step runs counts as edited by the run."""
        if not self._files:
            return {}
        return {s: _stamp(s) for s in list(islice(reversed(self._files), _MOST_WATCHED))}

    def edited_since(self, stamps: dict[str, Any]) -> tuple[tuple[str, str], ...]:
        changed = [source for source, stamp in stamps.items() if _stamp(source) != stamp]
        edits = tuple((s, self._gate.ask(s) or "") for s in changed)
        self.accept(edits)
        return edits


def _stamp(source: str) -> Any:
    try:
        status = os.stat(source.removeprefix("file:"))
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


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
        self.edits = reliance.edits
        self.batch: Batch | None = None
        self.pins: dict[Pin, None] = {}
        self.stamps = reliance.stamps() if step else {}
        self.usage = NULL
        self.tool = False
        self.over = False
        self.failed = False
        self.outdated = False
        """A key that it read has changed, and a write was refused for that."""
        self.run: Run | None = None
        """Set on the run's body."""
        self.outside: tuple[Frame, str] | None = None
        """Where the code that opened the run was, if that was in another run."""
        self.calls = None if call else replay.body
        """The calls made here. Most steps make none."""
        self._staged: list[Write] = []
        self._guarded: dict[str, tuple[Frame, int | None]] = {}
        """For each key whose write requires a generation, the step that read it, and which."""
        self._replay = replay
        self._write_as_step = write_as_step

    def child(self, call: "Call") -> "Frame":
        return Frame(self.attempt, self.reliance, self._replay, self._write_as_step, call)

    def level(self) -> Level:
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

    @cached_property
    def seen(self) -> Seen:
        return Seen()

    def released(self, pin: Pin, sources: Sequence[str]) -> None:
        if not self.step and pin not in self.pins:  # No result will say that the run had it.
            event = Event("released", dumps({"key": pin[0], "generation": pin[1]}))
            self.attempt.writer.mention(self.attempt.make(event))
        self.pins[pin] = None
        if pin[1] > 0:
            self.rely([pin], self.step)
        for source in self.reliance.watch(sources):
            self.stamps.setdefault(source, _stamp(source))

    def rely(self, pins: Sequence[Pin], step: str) -> None:
        frame: Frame | None = self
        while frame and frame.step:
            frame.pins.update(dict.fromkeys(pins))
            step, frame = frame.step, frame.parent
        for pin in pins:
            self.reliance.given.setdefault(pin, step)

    def note_edits(self) -> None:
        self.reliance.edited_since(self.stamps)

    def refused(self, key: str, error: StatewardError) -> None:
        event = Event("refused", dumps({"key": key, "reason": str(error)}))
        self.attempt.writer.mention(self.attempt.make(event, self.step))

    def write(self, writes: Sequence[Write]) -> list[Change]:
        if self.over:
            raise InvalidInputError(f"The step {self.step!r} is over, and can write no more.")
        if not self.step:
            return self._write_as_step(writes)
        with self.gate.main.lock:
            batch = self.batch = self.batch or Batch(self.gate)
            before = len(self._staged)
            try:
                return [self._stage(batch, *write) for write in self.derived(writes)]
            except StatewardError:
                if len(self._staged) > before:
                    kept, self._staged, self._guarded = self._staged[:before], [], {}
                    batch = self.batch = Batch(self.gate)
                    for write in kept:
                        self._stage(batch, *write)
                raise

    def _stage(self, batch: Batch, change: Change, context: AgentContext) -> Change:
        """The first write to a key that was read requires that generation, when it is committed.

        It is not checked now, since the step's code could catch the error and go on without it.
        """
        is_first = change.key not in batch.latest
        outcome = batch.add(change, context)
        self._staged.append((change, context))
        if (
            is_first
            and change.expected is None
            and (reader := next(self._readers(change.key), None))
        ):
            required = reader.seen.of(change.key)
            self._guarded[change.key] = reader, required
            batch.writes[-1] = replace(change, expected=required), context
        return outcome

    def _readers(self, key: str) -> Iterator["Frame"]:
        """This step and those round it that have read the key, from the inside out."""
        frame: Frame | None = self
        while frame and frame.call:
            if frame.seen.of(key) is not None:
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
                (reader if reader.seen.of(key) == required else self).outdated = True

    def note_committed(self, wrote: Sequence[Pin]) -> None:
        """The steps round this one must not take its writes for another writer's."""
        writes = self.batch.writes if self.batch else []
        before = {change.key: change.expected for change, _ in reversed(writes)}
        made = zip(writes, wrote, strict=False)
        for key, generation in {k: g * isinstance(c, Fact) for (c, _), (k, g) in made}.items():
            for reader in self._readers(key):
                if reader.seen.of(key) == before[key]:
                    reader.seen.generations[key] = generation

    def derived(self, writes: Sequence[Write]) -> list[Write]:
        parents = list(self.reliance.given) if self.reliance.taints_all else []
        frame: Frame | None = self
        while frame and frame.step:
            parents += [pin for pin in frame.pins if frame is self or pin[1] > 0]
            frame = frame.parent
        return [
            (replace(change, parents=(*change.parents, *parents)), context)
            if isinstance(change, Fact)
            else (change, context)
            for change, context in writes
        ]


def annotate(*, usage: dict[str, Any] | None = None, tool: bool = False) -> None:
    """Says of the running step what it used (a model's tokens), or that it is a tool's call."""
    if isinstance(frame := current.get(), Frame):
        frame.usage = dumps(usage) if usage else frame.usage
        frame.tool = frame.tool or tool
        if usage:
            telemetry.used(usage)
