"""Keeps a series from replaying a run whose script has ended without `--finish`.

Nobody sees a script's exit status, and such a run looks like one that was killed between two steps.
So it is resumed, unless no step was cut off and there is a sign that the script ended by itself:

- Its text has no `--finish`, or an `exit` or a condition on the way there.
- An attempt has replayed the run to its last step, and nothing came of it.

Only while there is such a sign does the run get events `series`: one under a step's name as that
begins, and one with no name when the last step is replayed. Each says which attempt it was.
"""

import os
import shlex
from typing import Any

from stateward._util.clock import iso
from stateward.github import runtime
from stateward.log.records import Event, Record
from stateward.runs.advice import Advice
from stateward.runs.attempt import Attempt
from stateward.runs.ids import path_of
from stateward.shell.caller import Caller
from stateward.shell.finishing import may_leave_open
from stateward.values import dumps

LEFT_OPEN = "left_open"
_IN_THE_ACTION = "STATEWARD_EARLIER_RUNS"  # The action finishes the run itself.
# Sooner than this, a start is more likely a retry than the series' next turn.
_RETRY_SECONDS = 3600


class Series:
    """Made before the run is opened, which uses up a person's request to try again."""

    def __init__(self, attempt: Attempt, caller: Caller) -> None:
        self._attempt, self._fold, self._caller = attempt, attempt.fold, caller
        self._ours = dumps(os.environ.get("GITHUB_RUN_ID") or caller.shell)
        # Upkeep restarts a workflow only if GitHub says that it was cut off.
        restarts = attempt.fold.restarts if runtime.in_actions() else []
        is_restarted = any(restart.header.time >= attempt.fold.heard for restart in restarts)
        self._is_retried = bool(attempt.fold.retry) or is_restarted

    @property
    def _applies(self) -> bool:
        """Whoever names the run itself, or types the command, means to replay it."""
        if not self._attempt.series or _IN_THE_ACTION in os.environ:
            return False
        return not (self._caller.origin and self._caller.is_typing)

    def beginning(self, name: str) -> None:
        is_first = not self._fold.results
        if self._applies and (self._notes() or (is_first and may_leave_open(self._caller))):
            self._note(name)

    def replaying(self, step: str, advice: Advice) -> str:
        """Returns a warning for the script's first step, if the run may have been left open."""
        if not (self._applies and (found := self._attempt.found)):
            return ""
        end = f"{advice.plain('step')} --finish --run={shlex.quote(advice.run)}"
        state, is_last = found.state, step == next(reversed(self._fold.results))
        # `apply` pauses what a read-only job has left running.
        is_left = state.status == "running" or state.reason == "interrupted"
        is_open = is_left and not self._is_retried
        is_failed = state.status == "failed"  # Also after `step check || exit 0`.
        if not self._is_retried and (
            state.reason == LEFT_OPEN or ((is_left or is_failed) and self._has_ended(is_failed))
        ):
            raise advice.pause(
                LEFT_OPEN,
                "its script seems to have ended without `--finish`, so its series would only "
                f"replay the results of {iso(state.started)}.",
                "Have the script finish its run whenever it succeeds, and finish this one:\n"
                f"  {end}\nOr, if it was cut off:\n  {advice.command('resolve', '--retry')}",
            )
        if is_last and not (is_open and self._replayed()):
            self._note("")
        elif not is_open and self._notes():
            self._note(path_of(step))
        return is_open * (
            f"Continuing the run {advice.run!r} of {iso(state.started)}. If its script was not cut "
            f"off, these results are old. It must end with:\n  {end}"
        )

    def _has_ended(self, is_failed: bool) -> bool:
        notes, fold = self._notes(), self._fold
        if not notes or fold.intents or fold.waiting():
            return False
        if self._caller.origin and bytes(notes[-1].payload.data) == bytes(self._ours):
            return False
        ended = sorted([*fold.results.values(), *fold.failures.values()], key=self._order)
        if replayed := self._replayed():
            age = self._attempt.log.clock.now() - replayed.header.time
            if age > _RETRY_SECONDS and not is_failed:
                return True
        else:
            ends = {path_of(record.step): self._order(record) for record in ended}
            names = [note.step for note in notes]
            begun = notes[names.index("") + 1 :] if "" in names else notes
            if any(ends.get(note.step, -1) < self._order(note) for note in begun):
                return False  # That step was cut off.
        return may_leave_open(self._caller, path_of(ended[-1].step), has_failed=is_failed)

    def _order(self, record: Record[Any]) -> int:
        return self._fold.order[record.salt]

    def _replayed(self) -> Record[Event] | None:
        """The note that the last step was replayed, if nothing has been done since."""
        fold, notes = self._fold, self._notes()
        if not notes or notes[-1].step:
            return None
        work = (fold.order[record.salt] for table in fold.by_call() for record in table.values())
        return notes[-1] if max(work, default=0) < fold.order[notes[-1].salt] else None

    def _notes(self) -> list[Record[Event]]:
        found = (note for (name, _), note in self._fold.notes.items() if name == "series")
        return sorted(found, key=self._order)

    def _note(self, name: str) -> None:
        self._attempt.writer.store(self._attempt.make(Event("series", self._ours), name))
