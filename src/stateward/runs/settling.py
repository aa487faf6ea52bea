"""What a person says of a run's calls: `stateward resolve`.

An answer settles one try of an effect that is in doubt, once. Only a correction changes it.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from stateward.errors import InvalidInputError, StateConflictError, StateNotFoundError
from stateward.log.records import Call, Failure, Forget, Intent, Record, Result
from stateward.runs import holders
from stateward.runs.advice import try_of
from stateward.runs.attempt import Attempt
from stateward.runs.effects import keeping_key
from stateward.runs.fold import ANSWERED_NOT_DONE
from stateward.runs.ids import path_of
from stateward.runs.recorded import Recorded
from stateward.runs.results import secrets_of
from stateward.runs.rewind import find_step
from stateward.values import check_name, dumps


class Settling:
    """Each method returns the id of the call that it was about."""

    def __init__(self, attempt: Attempt, by: str, is_alive: Callable[[], bool]) -> None:
        """`is_alive` says whether the run's holder is known to be."""
        self._attempt, self._fold, self._by = attempt, attempt.fold, by
        self._is_alive = is_alive

    def answer(self, step: str = "", *, done: bool, result: Any = None, try_: str = "") -> str:
        """Says whether an effect in doubt was done. `try_` is the try that the person looked at."""
        value = dumps(result, secrets_of(self._attempt.log))

        def decide() -> list[Record[Any]]:
            fold = self._fold
            doubted = [s for s in fold.intents if not step or step in (s, path_of(s))]
            if len(doubted) > 1:
                raise InvalidInputError(
                    f"Several effects are in doubt. Choose with --step: {doubted}"
                )
            if not doubted:
                if done and not try_ and (lacking := self._lacking_result(step)):
                    return self._done(lacking, value)
                return self._not_in_doubt(step, asks_for_another_try=not (done or try_))
            intent = fold.intents[doubted[0]]
            if try_ and try_ != try_of(intent.payload):
                raise StateConflictError(
                    f"{intent.step!r} has been begun again since the try {try_}, which this answer "
                    "is about. Nothing was changed. Look again: `stateward logs` shows the run."
                )
            self._require_stopped(intent, done)
            return self._done(intent, value) if done else self._not_done(intent)

        return self._commit(decide)

    def _require_stopped(self, record: Record[Intent], done: bool) -> None:
        intent, fold = record.payload, self._fold
        if holders.is_at_work(intent):
            raise StateConflictError(
                f"{record.step!r} is not in doubt: process {intent.process} on this machine is "
                "still performing it. Wait for it, or end that process."
            )
        is_holders = fold.attempt and fold.order[fold.attempt.salt] < fold.order[record.salt]
        is_unseen = not intent.stopped and intent.machine != holders.machine()
        if not done and is_holders and is_unseen and self._is_alive():
            raise StateConflictError(
                f"{record.step!r} may yet be done: the run seems to be at work on another machine. "
                "If it was killed, start it again first, or answer in five minutes."
            )

    def correct(self, step: str, *, done: bool, result: Any = None) -> str:
        """Replaces a mistaken answer, an effect's result, or a failure that would be replayed."""
        value = dumps(result, secrets_of(self._attempt.log))

        def decide() -> list[Record[Any]]:
            failed = not done and step in self._fold.failures
            target = step if failed else self._effect(step)
            if target in self._fold.intents:
                raise StateConflictError(f"{target!r} is in doubt. Answer without --correct.")
            record = Recorded(self._fold).record(target)
            assert record
            return self._done(record, value) if done else self._anew(target)

        return self._commit(decide)

    def skip(self, step: str) -> str:
        """The code no longer makes this call, so nothing need wait for it."""

        def decide() -> list[Record[Any]]:
            recorded = Recorded(self._fold)
            target = find_step(self._attempt, step, recorded.identities)
            loose = tuple(dict.fromkeys([target, *recorded.effects_in(target)]))
            return [self._attempt.make(Forget("skipped", by=self._by, loose=loose), target)]

        return self._commit(decide)

    def rename(self, step: str, path: str, arguments: str = "") -> str:
        """The code now makes this call under another name, or with other `arguments`.

        A new name alone holds for every call of the old name, as in a loop.
        """
        check_name(path, "step name")
        digest, _, occurrence = arguments.rpartition(":")
        if arguments and not (occurrence.isdecimal() and int(occurrence[:18]) > 0):
            raise InvalidInputError("--arguments takes what the pause printed, such as 3fa1:1.")

        def decide() -> list[Record[Any]]:
            recorded = Recorded(self._fold)
            target = find_step(self._attempt, step, recorded.identities)
            old = recorded.identities[target] or (path_of(target), "", 1)
            if arguments:
                moves = {target: (path, digest, int(occurrence[:18]))}
            else:
                moved = _renaming(old[0], path)
                others = {s: i for s, i in recorded.identities.items() if i and moved(i[0])}
                moves = {s: (moved(i[0]), *i[1:]) for s, i in {target: old, **others}.items()}
                # One that had done nothing may have been made again under the new name.
                taken = set(recorded.identities.values())
                for other in others.keys() - {target}:
                    if moves[other] in taken and not any(recorded.effects_in(other)):
                        del moves[other]
            new = set(moves.values())
            displaced = [s for s, i in recorded.identities.items() if i in new and s not in moves]
            if clash := [s for s in displaced if any(recorded.effects_in(s))]:
                raise StateConflictError(f"{path!r} is recorded already, as {clash[0]!r}.")
            note = Forget(f"renamed to {path!r}", by=self._by, loose=tuple(displaced))
            return [self._attempt.make(note, target), *map(self._bind, moves, moves.values())]

        return self._commit(decide)

    def _bind(self, step: str, identity: tuple[str, str, int]) -> Record[Call]:
        known = self._fold.calls.get(step)
        call = Call(*identity[1:], path=identity[0], key=known.payload.key if known else "")
        return self._attempt.make(call, step)

    def _not_in_doubt(self, step: str, asks_for_another_try: bool) -> list[Record[Any]]:
        if not step:
            raise StateNotFoundError(f"The run {self._attempt.name!r} has no effect in doubt.")
        target, fold = self._effect(step), self._fold
        decline = fold.declined().get(target)
        if asks_for_another_try and decline and not decline.payload.settled_by:
            return self._anew(target)
        was = "done" if target in fold.results else "not done"
        raise StateConflictError(
            f"{target!r} is not in doubt: it was {was}. "
            "Nothing was changed. If that is a mistake, say what happened with --correct."
        )

    def _lacking_result(self, step: str) -> Record[Result] | None:
        record = self._fold.results.get(self._effect(step)) if step else None
        return record if record and (record.payload.erased or record.payload.refused) else None

    def _effect(self, step: str) -> str:
        fold = self._fold
        keyed = [s for s, record in fold.calls.items() if record.payload.key]
        done = [s for s, record in fold.results.items() if record.payload.effect]
        return find_step(self._attempt, step, [*keyed, *fold.declined(), *done, *fold.intents])

    def _done(self, record: Record[Any], value: Any) -> list[Record[Any]]:
        was, attempt = record.payload, self._attempt
        identity = Recorded(self._fold).identities[record.step]
        settled = Result(
            was.arguments,
            value,
            attempt.log.clock.now(),
            effect=True,
            settled_by=self._by,
            occurrence=identity[2] if identity else 0,
            awaited=was.awaited,
        )
        return [attempt.make(settled, record.step, "tool_output")]

    def _not_done(self, intent: Record[Intent]) -> list[Record[Any]]:
        attempt, step = self._attempt, intent.step
        forget = Forget(ANSWERED_NOT_DONE, (step,), by=self._by, loose=(step,))
        records: list[Record[Any]] = [attempt.make(forget, step), keeping_key(attempt, intent)]
        # If the code was given an error and went another way, a replay must be given it too.
        if seen := self._fold.failures.get(step):
            records.append(attempt.make(replace(seen.payload, settled_by=self._by), step))
        elif intent.payload.stopped:
            unknown = Failure(intent.payload.arguments, summary=intent.payload.stopped, effect=True)
            seen_by = replace(unknown, doubt=True, occurrence=intent.payload.occurrence)
            records.append(attempt.make(replace(seen_by, settled_by=self._by), step))
        return records

    def _anew(self, step: str) -> list[Record[Any]]:
        """What the run did after it may have depended on it, and so need not be reached."""
        recorded, attempt = Recorded(self._fold), self._attempt
        place = recorded.place(step)
        later = tuple(s for s in recorded.identities if recorded.place(s) >= place)
        failure = self._fold.failures.get(step)
        is_plain = failure and not failure.payload.effect
        reason = "to be tried again" if is_plain else ANSWERED_NOT_DONE
        forget = attempt.make(Forget(reason, (step,), by=self._by, loose=later), step)
        known = self._fold.calls.get(step)
        if not known:
            return [forget]
        # A receiver would answer the old key with the old outcome.
        key = known.payload.key and os.urandom(16).hex()
        return [forget, attempt.make(replace(known.payload, key=key), step)]

    def _commit(self, decide: Callable[[], Sequence[Record[Any]]]) -> str:
        commit = self._attempt.stream.append(decide)
        assert commit
        return commit.records[0].step


def _renaming(old: str, new: str) -> Callable[[str], str]:
    """Gives a path its new ending, in whatever step or scope. Any other path becomes empty."""
    slashes = (at + 1 for at, letter in enumerate(old) if letter == "/")
    shared = max((end for end in slashes if old[:end] == new[:end]), default=0)
    was, now = old[shared:], new[shared:]
    return lambda path: path.removesuffix(was) + now if f"/{path}".endswith(f"/{was}") else ""
