"""Code that a framework tries again within one attempt, though it is no step.

Equal calls are counted in order, so a second try would perform the first one's effects anew. Here
it is given the very same calls instead, as a replay would be, apart from those that failed. And by
rule 5 it begins no new effect while one of an earlier try's is unreached.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from stateward.errors import InvalidInputError
from stateward.runs.calls import Call
from stateward.runs.recorded import Recorded
from stateward.runs.rules import Level


class Try:
    def __init__(self, before: Try | None = None) -> None:
        self.is_over = False
        self.follows_effect = False
        self._earlier: list[Call] = []
        """The calls of the tries before this one, each once."""
        self._made: dict[tuple[Level, str], Call] = {}
        if before:
            before.is_over = True
            calls = {(call.level, call.step): call for call in before._earlier} | before._made
            self._earlier = list(calls.values())
        self._left: dict[tuple[Level, str, str], deque[Call]] = {}
        for call in self._earlier:
            self._left.setdefault((call.level, call.path, call.digest), deque()).append(call)
            self.follows_effect |= call.level.expect_again(call.inner)

    def drop_last_steps(self) -> None:
        """Has the next try make anew the finished steps that no effect has followed."""
        for key, call in reversed(list(self._made.items())):
            if call.effect or call.level.has_effect_in(call.inner):
                break
            if call.has_outcome:
                del self._made[key]

    def same_as(self, call: Call) -> Call | None:
        left = self._left.get((call.level, call.path, call.digest))
        while left and (left[0].has_failed or (call.level, left[0].step) in self._made):
            left.popleft()
        return left[0] if left else None

    def note(self, call: Call) -> None:
        outer = call.frame.call
        if not (outer and self._is_own(outer)):  # A step looks after the calls inside it.
            self._made[call.level, call.step] = call

    def _is_own(self, call: Call) -> bool:
        return any((each.level, each.step) in self._made for each in call.and_outer())


def claim(call: Call, tries: Sequence[Try], recorded: Recorded) -> None:
    """Gives the call its id. `tries` are all those that it is made in."""
    if any(each.is_over for each in tries):
        raise InvalidInputError(
            f"{call.name!r} comes from a try that has failed. A thread or task that it left "
            "running can make no more calls."
        )
    found = filter(None, (each.same_as(call) for each in tries))
    if was := min(found, key=lambda it: it.occurrence, default=None):
        call.step, call.occurrence, call.inner = was.step, was.occurrence, was.inner
        call.made = was.made  # So that it does not count as following the failures since.
        call.new = was.new and not recorded.exists(was.step)
    else:
        call.level.claim(call)
    call.level.reach(call.path, call.inner)
    for each in tries:
        each.note(call)
