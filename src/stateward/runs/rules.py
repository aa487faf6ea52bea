"""The rules of replay. This module does no I/O and never waits: it only keeps count.

Code is replayed by running it again, so all that its control flow can depend on must be in the
log: results, failures, and the order in which they came.

1. A failure is an outcome. A step's exception, a declined effect and a cancellation are recorded,
   and a replay raises them again. Doubt, a pause and an outage are not outcomes: the next equal
   call is the same call.                                          `is_outcome`, `Level.failed`
2. A call is matched by what it is: the step or scope round it, its name, its arguments' digest,
   and its occurrence among equal calls. Equal calls from branches that run side by side cannot be
   told apart, and are refused.                                    `Level.claim`
3. Outcomes come back in their recorded order, so a race has the same winner.
                                                                   `Level.take_turn`, `ahead_of`
4. A run that ends failed tries again, and so does a step that is retried. It releases the failure
   that its error came from, or all of them if it came from no call, but never one that an effect
   has followed.                                                   `Level.release`
5. No new effect starts while a recorded one is unreached. A changed argument pauses, and a
   finished run does no new work.                                  `Level.missing`, `is_changed`
6. A pause sticks. Every later call raises it again, and so does each step that it passed through.
                                                                   `Replay.stop`

The rules apply to one *level* at a time: the calls made directly in the run's body, or directly in
one try of a step. What is inside a step that has an outcome is never reached, and never missed.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from itertools import takewhile
from operator import itemgetter
from typing import Literal

from stateward.errors import (
    EncryptionKeyError,
    RunFencedError,
    RunPausedError,
    StateIntegrityError,
    StateUnavailableError,
)
from stateward.log.records import FailedCall
from stateward.runs.claims import Branch, Claim, Failed, is_retry, sources, tick
from stateward.runs.fold import RunFold
from stateward.runs.ids import path_of
from stateward.runs.recorded import Recorded, name_of, number_of

Kind = tuple[str, str]
"""What equal calls share: their path (the steps and scopes round them, and name) and digest."""

Share = Literal["all", "script", "any"]
"""Which of the run's calls a process makes: all of them, from the start or a checkpoint; one, as a
command of a script; or any, as it decides from the run's record by itself."""

EFFECTS, RETURNED = "\0effects", "\0returned"
"""What can be waited for, beside a path or a turn. No name holds a NUL."""

_NOT_OUTCOMES = (
    EncryptionKeyError,
    RunFencedError,
    RunPausedError,
    StateIntegrityError,
    StateUnavailableError,
)


def is_outcome(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_outcome, error.exceptions))
    return isinstance(error, Exception) and not isinstance(error, _NOT_OUTCOMES)


class AmbiguousError(Exception):
    """The call may be `step` again, or another. `why` is "branches", "retry" or "inner"."""

    def __init__(self, why: str, step: str) -> None:
        self.why, self.step = why, step


class Replay:
    """One attempt's way through the run."""

    def __init__(self, fold: RunFold, share: Share = "all", *, finished: bool = False) -> None:
        self.recorded = Recorded(fold)
        self.share = share
        self.finished = finished
        self.work = 0
        """How many calls this attempt has made, and not merely replayed."""
        self.claims = 0
        self.stopped: BaseException | None = None
        self.lock = threading.RLock()
        self.body = Level(self, "", None)

    def replays_failure(self, step: str) -> bool:
        """A script's process cannot tell how the script ended, and so applies rule 4 late."""
        return self.share == "all" or (self.share == "script" and self.recorded.is_followed(step))

    def stop(self, error: BaseException, level: "Level | None") -> None:
        if self.share == "any":
            return  # Such a caller is Stateward's own, and handles a pause itself.
        self.stopped = self.stopped or error
        while level:
            level.stopped = level.stopped or error
            level = level.parent


class Level:
    def __init__(
        self, replay: Replay, within: str, parent: "Level | None", maybe_retry: bool = False
    ) -> None:
        self.within, self.parent = within, parent
        self.stopped: BaseException | None = None
        self.counts: dict[Kind, int] = {}
        self.numbers: dict[str, int] = {}
        """For each path, the highest number in an id."""
        self.touched: set[Kind] = set()
        """The counts that have changed since the last checkpoint."""
        self.claims = 0
        self.running: dict[Claim, None] = {}
        self.by_id: dict[str, Claim] = {}
        """The same calls."""
        self.last_out: Branch | None = None
        """The branch that was given the last ordered outcome, until it makes another call."""
        self._replay, self._recorded, self._lock = replay, replay.recorded, replay.lock
        self._maybe_retry = maybe_retry
        self._latest: dict[Kind, tuple[Branch, int]] = {}
        self._tries: dict[Kind, Failed] = {}
        self._left_as: dict[Kind, str] = {}
        """The digests of failed calls, by how they left their arguments."""
        self._failures: list[Failed] = []
        """Those that no effect has followed."""
        self.branches: dict[str, Branch | None] = {}
        """Of those, and of the calls that have ended since in threads and tasks."""
        self._last_failure: Failed | None = None
        self._unfinished: set[str] = set()
        """Calls from before the checkpoint that the code may come back to, unrecognised."""
        self._ended = 0
        self._overlapping = 0
        self._waiters: dict[Hashable, list[Callable[[], object]]] = {}
        self._expect()

    def _expect(self) -> None:
        """Notes the recorded calls that lie ahead."""
        recorded, loose = self._recorded, self._recorded.fold.loose
        self.unreached: dict[str, OrderedDict[str, None]] = {}
        effects, turns = [], []
        makes_all = self._replay.share == "all"
        for step in () if self._maybe_retry else recorded.inside.get(self.within, ()):
            identity = recorded.identities[step]
            if self._is_past(step) or not recorded.exists(step):
                continue
            if makes_all and any(effect not in loose for effect in recorded.effects_in(step)):
                effects.append((step, recorded.chosen_at(step)))
            if step not in loose:
                if (path := identity[0] if identity else "") not in self.unreached:
                    self.unreached[path] = OrderedDict()
                self.unreached[path][step] = None
                if makes_all and (turn := recorded.turn(step)):
                    turns.append((turn, step))
        self.effects = OrderedDict(sorted(effects, key=itemgetter(1)))
        """The unreached calls that are effects, or have one inside, and their log places."""
        self.queue = OrderedDict.fromkeys(step for _, step in sorted(turns))

    def take_up(self, kind: Kind, occurrence: int, unreached_effects: Iterable[str]) -> None:
        """For a script's process, which is told how far the script has come before its one call."""
        recorded = self._recorded
        self.counts[kind] = occurrence - 1
        self.effects = OrderedDict.fromkeys(unreached_effects, 0)
        # A command that has only failed may be mended, as rule 4 allows a Python run.
        calls = self.unreached.get(kind[0], OrderedDict())
        for step in [s for s in calls if recorded.has_failed(s) and not recorded.is_followed(s)]:
            del calls[step]
        if not calls or occurrence > 1:
            self.unreached.pop(kind[0], None)

    def _is_past(self, step: str) -> bool:
        if step in self._unfinished:
            return False
        if identity := self._recorded.identities[step]:
            return identity[2] <= self.counts.get(identity[:2], 0)
        return number_of(step) <= self.numbers.get(path_of(step), 0)

    # Rule 2.

    def claim(self, call: Claim) -> None:
        """Gives the call its id."""
        with self._lock:
            if self._left_as:
                was = self._left_as.pop((call.path, call.digest), "")
                call.digest = was if was and (call.path, was) in self._tries else call.digest
            kind, recorded = (call.path, call.digest), self._recorded
            call.made = tick()
            if call.branch:
                self._require_in_sequence(kind, call.branch, call.made)
            earlier = self._tries.get(kind) if self._tries else None
            if earlier and not earlier.recorded:
                self._take_back(call, earlier)
            else:
                call.occurrence = self.counts[kind] = self.counts.get(kind, 0) + 1
                call.step, call.new = recorded.id_for((*kind, call.occurrence), self.within)
                call.inner = call.step
                if earlier:
                    self._share(call, earlier)
            if earlier:
                del self._tries[kind]
                if earlier is self._last_failure:
                    self._last_failure = None
            if self._maybe_retry and (call.vague or not call.digest) and recorded.exists(call.step):
                raise AmbiguousError("inner", call.step)
            if (number := number_of(call.step)) > self.numbers.get(call.path, 0):
                self.numbers[call.path] = number
            self.touched.add(kind)
            self.claims += 1
            self._replay.claims += 1
            if self.last_out is call.branch:
                self.last_out = None
                self._wake(RETURNED)
            if not call.new:
                self.reach(call.path, call.step)

    def _require_in_sequence(self, kind: Kind, branch: Branch, now: int) -> None:
        other, then = self._latest.get(kind, (branch, 0))
        if not (other is branch or branch.born > then or (other.done and branch.began(other))):
            raise AmbiguousError("branches", kind[0])
        self._latest[kind] = branch, now

    def _take_back(self, call: Claim, earlier: Failed) -> None:
        """The earlier call ended with no outcome, so this one is that call again."""
        was = earlier.claim
        sure = is_retry(call, earlier)
        if not sure and (earlier.error or self._recorded.doubts_in(was.inner)):
            raise AmbiguousError("retry", was.inner)
        call.step, call.occurrence, call.inner = was.step, was.occurrence, was.inner
        if not self._recorded.identities.get(was.step):
            self._recorded.add(was.step, (call.path, call.digest, was.occurrence), self.within)
        call.again, call.maybe_retry = was.again + 1, was.maybe_retry or not sure

    def _share(self, call: Claim, earlier: Failed) -> None:
        """Another try of a step must not do again what the failed one did inside it."""
        recorded, inner = self._recorded, earlier.claim.inner
        if inner in recorded.inside and call.step not in recorded.inside:
            sure = is_retry(call, earlier)
            if sure or any(recorded.effects_in(inner)):
                call.inner, call.maybe_retry = inner, not sure

    def adopt(self, call: Claim) -> None:
        """Takes a running call for the first unreached one of its name, whatever its arguments."""
        with self._lock:
            if (step := self.missing(call.path)) and (identity := self._recorded.identities[step]):
                # It counts as the recorded call, or a later one could be taken for that too.
                self.counts[call.path, call.digest] -= 1
                _, call.digest, call.occurrence = identity
                self.counts[identity[:2]] = call.occurrence
                self.touched.add(identity[:2])
                self.by_id[step] = self.by_id.pop(call.step)
                call.step, call.inner, call.new = step, step, False
                self.reach(call.path, step)

    def reach(self, own_path: str, step: str) -> None:
        level: Level | None = self
        while level:  # A call that was moved into a new step is still expected further out.
            for path in (own_path, ""):
                if (named := level.unreached.get(path)) and step in named:
                    del named[step]
                    if not named:
                        del level.unreached[path]
                        level._wake(path)
            if step in level.effects:
                del level.effects[step]
                if not level.effects:
                    level._wake(EFFECTS)
            level = level.parent

    # Rule 3.

    def start(self, call: Claim) -> None:
        with self._lock:
            self.running[call], self.by_id[call.step] = None, call
            self._overlapping += call.ordered
            call.seen = self._ended

    def take_turn(self, call: Claim) -> int:
        """A new outcome's place in the order. 0 if it can have had no race."""
        with self._lock:
            raced = self._overlapping > 1 or call.seen != self._ended
            if call.ordered and (raced or self.queue):
                self.queue[call.step] = None
                self.queue.move_to_end(call.step)
                self._wake_first()
            return self._recorded.next_turn() if call.ordered and (raced or call.is_aside()) else 0

    def ahead_of(self, call: Claim) -> str:
        """The call whose outcome must come back before this one's can, if there is one."""
        with self._lock:
            first = next(iter(self.queue)) if call.step in self.queue else ""
            return "" if first == call.step else first

    def give_up_order(self, first: str) -> None:
        """The code no longer makes the calls ahead of those that wait, nor any of their names."""
        with self._lock:
            here = {call.step for call in self.running} - {first}
            gone = set(map(name_of, takewhile(lambda step: step not in here, self.queue)))
            for step in [s for s in self.queue if s not in here and name_of(s) in gone]:
                del self.queue[step]
                self._wake(("turn", step))
            self._wake_first()

    def end(self, call: Claim) -> None:
        with self._lock:
            del self.running[call]
            self.by_id.pop(call.step, None)
            self._overlapping -= call.ordered
            self._ended += call.ordered
            if call.step in self.queue:
                del self.queue[call.step]
                self.last_out = call.branch
                self._wake_first()
            if self._failures and call.is_aside():
                self.branches[call.step] = call.branch
            if self._failures and any(self._recorded.effects_in(call.inner)):
                self.follow(call)

    # Rules 1 and 4.

    def failed(
        self, call: Claim, error: BaseException, *, recorded: bool, releasable: bool = False
    ) -> None:
        """A call with no outcome is `releasable` if it leaves failures on record all the same."""
        with self._lock:
            call.has_failed = True
            failure = self._tries[call.path, call.digest] = Failed(call, error, recorded, tick())
            self._last_failure = failure if recorded else None
            if recorded or releasable:
                self._failures.append(failure)
                self.branches[call.step] = call.branch

    def left(self, call: Claim, digest: str) -> None:
        """A failed call that changed its own arguments is tried again with the changed ones."""
        if digest != call.digest:
            self._left_as[call.path, digest] = call.digest

    def follow(self, effect: Claim) -> None:
        """The code may have chosen this effect because of an earlier failure in its branch."""
        place, chosen_at = self._recorded.place, self._recorded.chosen_at

        def led_to_it(failure: Failed) -> bool:
            one, other = failure.claim.branch, effect.branch
            if failure.at > effect.made:
                return False
            if not (one and other) or one is other or other.began(one):
                return True
            if other.cancelled:  # A task group cancels the others when one fails.
                return True
            # A branch may begin later in a replay than it first did, so the log must agree.
            return other.born > failure.at and chosen_at(effect.inner) > place(failure.claim.step)

        with self._lock:
            self._failures = [failure for failure in self._failures if not led_to_it(failure)]

    def release(self, error: BaseException | None, *, otherwise: str = "all") -> list[str]:
        """Returns the failed calls that are to run again, since the code ended with `error`.

        If that came from no call, `otherwise` says which: "all", or "last" for those after which
        the code made no more calls.
        """
        with self._lock:
            open_ = list(filter(self._stands, self._failures))
            known = {id(f.error): f for f in (*self._tries.values(), *self._failures)}
            culprits = list(sources(error, known, set()))
            # An error of the code's own may be raised while a long past failure is being handled.
            if id(error) in known or not {*map(id, culprits)}.isdisjoint(map(id, open_)):
                kinds = {(f.claim.path, f.claim.digest) for f in culprits}
                since = min(f.at for f in culprits)
                chosen = [
                    f
                    for f in open_
                    if (f.claim.path, f.claim.digest) in kinds  # With its earlier tries.
                    or (f.at > since and not isinstance(f.error, Exception))  # Cancelled by it.
                ]
            elif self.effects:
                chosen = []  # It stopped short of effects, and any failure may have led to those.
            else:
                last_call = max((made for _, made in self._latest.values()), default=0)
                chosen = [f for f in open_ if otherwise == "all" or f.at > last_call]
            # This attempt may have stopped short of an effect that followed in an earlier one.
            place, calls = self._recorded.place, [f.claim for f in chosen]
            latest = max(map(place, self.effects), default=-1)
            self._failures = []
            return [c.step for c in calls if max(place(c.step), place(c.inner)) > latest]

    # Rule 5.

    def has_effect_in(self, step: str) -> bool:
        return any(self._recorded.effects_in(step))

    def expect_again(self, step: str) -> bool:
        """Does so only if the call is an effect, or has one inside."""
        with self._lock:
            if has_effect := self.has_effect_in(step):
                self.effects[step] = self._recorded.chosen_at(step)
            return has_effect

    def is_changed(self, call: Claim) -> bool:
        """Whether a new call may be a recorded one of its name, with other arguments."""
        return call.new and call.path in self.unreached and not self._recorded.is_gap(call.step)

    def has_work_ahead(self) -> bool:
        """Whether an earlier attempt got further than this one has."""
        return bool(
            self.unreached or self.effects or (self.parent and self.parent.has_work_ahead())
        )

    def has_effect_before(self, place: float) -> bool:
        """Whether one that the log has before this place is unreached, here or further out."""
        with self._lock:
            if next(iter(self.effects.values()), place) < place:
                return True
        return bool(self.parent and self.parent.has_effect_before(place))

    def missing(self, slot: str) -> str:
        """A recorded call of that path that is unreached. For `EFFECTS`, one that is an effect."""
        with self._lock:
            return next(iter(self.effects if slot == EFFECTS else self.unreached.get(slot, ())), "")

    # Checkpoints.

    def mark(self) -> None:
        """A checkpoint was passed."""
        self.touched, self._last_failure = set(), None

    def tries(self) -> set[FailedCall]:
        """The failed calls that another try must know of, also after a restore."""
        return {
            (*kind, failure.claim.inner if failure.recorded else failure.claim.step)
            for kind, failure in self._tries.items()
            if not failure.recorded or failure.claim.inner in self._recorded.inside
        }

    def give_back(self) -> list[str]:
        """The failures to release if the code goes back to its checkpoint, to try again."""
        recent = [f for f in self._failures if _kind(f) in self.touched]
        self._failures = [f for f in self._failures if _kind(f) not in self.touched]
        return [f.claim.step for f in recent if self._stands(f)]

    def last_failure(self) -> str:
        """Since the checkpoint, if it is on record and no later try has come after it."""
        last = self._last_failure
        return last.claim.step if last and self._stands(last) else ""

    def _stands(self, failure: Failed) -> bool:
        return not failure.recorded or failure.claim.step in self._recorded.fold.failures

    def go_to(
        self, counts: Mapping[Kind, int], numbers: Mapping[str, int], tries: Iterable[FailedCall]
    ) -> None:
        recorded = self._recorded
        with self._lock:
            self.counts, self.numbers = dict(counts), dict(numbers)
            self._tries, self._latest = {}, {}
            recorded.reserve(numbers)
            self._unfinished = set()
            for path, digest, step in tries:
                identity = recorded.identities.get(step)
                if not identity or identity[1] != digest:
                    self._unfinished.add(step)
                if not identity or identity[1] == digest:
                    occurrence = (
                        identity[2] if identity else self.counts.setdefault((path, digest), 1)
                    )
                    was = Claim(path, digest, None, step=step, occurrence=occurrence, inner=step)
                    self._tries[path, digest] = Failed(was, None, recorded.has_failed(step), 0)
            self.mark()
            self._expect()

    # For those who wait.

    def progress(self) -> tuple[int, int]:
        return self.claims, self._ended

    def notify(self, slot: Hashable, wake: Callable[[], object], ready: Callable[[], bool]) -> bool:
        """Returns `ready()`. If that is false, calls `wake` when `slot` next changes."""
        with self._lock:
            if not (answer := ready()):
                self._waiters.setdefault(slot, []).append(wake)
            return answer

    def _wake_first(self) -> None:
        if self.queue:
            self._wake(("turn", next(iter(self.queue))))

    def _wake(self, slot: Hashable) -> None:
        for wake in self._waiters.pop(slot, ()):
            wake()


def _kind(failure: Failed) -> Kind:
    return failure.claim.path, failure.claim.digest
