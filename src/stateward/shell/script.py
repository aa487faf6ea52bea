"""The rules of replay for a script, each of whose steps is a process of its own.

A Python run counts its calls in memory. A script's attempt keeps a list of them on this machine,
and each step works out from it which call it is:

- A step that failed is the same call again, until an effect has followed the failure. From then on
  the failure is part of the run's path: it is replayed, and the next try is a new call.
- A step that succeeded is the same call again, except in the body of a retry loop.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from stateward._util.decoding import UNDECODABLE
from stateward.errors import InvalidInputError, RunPausedError
from stateward.log.records import Event, Forget, Record, Result
from stateward.runs import jobs
from stateward.runs.advice import Advice
from stateward.runs.attempt import Attempt
from stateward.runs.ids import path_of
from stateward.runs.lease import AUTOMATIC
from stateward.runs.recorded import Recorded
from stateward.runs.standing import WAITS
from stateward.shell import between, outages
from stateward.shell.caller import Caller, Origin
from stateward.shell.identity import Inputs
from stateward.shell.local import Notes
from stateward.values import dumps, loads

Kind = tuple[str, str]
"""A step's name, and the digest of its command."""

Stage = Literal["begun", "done", "failed", "paused"]

_LEAST_PATIENCE, _MOST_PATIENCE = 0.5, 15


class Turn(Struct):
    """One call that this attempt of the script has made."""

    kind: Kind
    occurrence: int
    shell: str
    effect: bool
    stage: Stage = "begun"
    tries: int = 1
    """How often in a row this attempt has made the call."""
    recorded_tries: int = 0
    """How often in a row the attempt that recorded its failure did."""
    reason: str = ""
    position: int = 0
    """Why it paused, and how long the run's stream was by then."""
    is_afresh: bool = False
    """Whether a person had just asked for another attempt."""
    worked: float = 0
    """When its command ended, unless it was replayed."""
    inputs: Raw = Raw(b"{}")
    """`Inputs`, which only a repeated call decodes."""


class Script:
    def __init__(self, attempt: Attempt, notes: Notes) -> None:
        self._attempt, self._notes = attempt, notes
        self.caller = Caller()
        self._is_afresh = bool(attempt.fold.retry)  # Opening the run uses that request up.

    @contextmanager
    def taking(self, turn: Turn) -> Iterator[None]:
        turn.is_afresh = self._is_afresh
        self._note(turn, "begun")
        between.mention_to(self._attempt)
        try:
            yield
        except RunPausedError as pause:
            turn.reason, turn.position = pause.reason, self._attempt.stream.head().position
            self._note(turn, "paused")
            raise
        except BaseException:
            self._note(turn, "failed")
            raise
        self._note(turn, "done")

    def _note(self, turn: Turn, stage: Stage) -> None:
        turn.stage = stage
        for file in filter(None, {self._own_file(), self._file(self.caller.outermost)}):
            with suppress(OSError), file.open("ab", buffering=0) as opened:
                opened.write(msgspec.json.encode(turn) + b"\n")

    def require_going(self, kind: Kind | None = None) -> None:
        """Rule 6. To an `if` or `||`, a step that paused looks like one that failed.

        So the script can do nothing new until it has come back to that step.
        """
        self._require_own_run()
        attempt, last = self._attempt, {turn.kind: turn for turn in self._ended()}
        missed, own = outages.missed(self.caller), last.get(kind) if kind else None
        if kind and kind[0] in missed:
            outages.forget(self.caller, kind[0])
            missed = []  # Any others are those of steps that run beside it.
        reasons = [turn.reason for turn in last.values() if self._still_pauses(turn)]
        reasons += ["unavailable"] * bool(missed)
        is_new = not own or (own.effect and own.stage == "failed")
        if not (reasons and is_new) or self.caller.is_typing:
            return
        state = attempt.found and attempt.found.state
        if state and (state.status, state.reason) == ("paused", reasons[0]):
            raise RunPausedError(state.message, reason=state.reason, remedy=state.remedy)
        why = f"its script has gone past a step that paused ({reasons[0]})."
        pause = Advice(attempt.name, "", "").pause(reasons[0], why)
        holder = state.holder.process if state and state.holder else 0
        if holder in (0, self.caller.process) and attempt.lease.join():
            attempt.lease.close("paused", pause.reason, pause.message, pause.remedy)
        raise pause

    def _still_pauses(self, turn: Turn) -> bool:
        """The answer to a wait changes nothing here, since the script has not heard it."""
        if turn.stage != "paused" or turn.reason == "finished":
            return False
        since = (r for r in self._attempt.fold.records if r.header.position > turn.position)
        return turn.reason in WAITS or not any(map(_is_resolution, since))

    def _require_own_run(self) -> None:
        """`resume` starts one command for every due run. It must not work under another's id."""
        attempt, fold, ours = self._attempt, self._attempt.fold, self.caller.origin
        if not (ours and attempt.found and fold.restarts and os.getenv(AUTOMATIC) == attempt.name):
            return
        if attempt.found.updated > fold.restarts[-1].header.time:
            return  # The command has begun its work, and may go on in another script.

        def may_be_ours(theirs: Origin) -> bool:
            are_files = all(each.name and each.arguments for each in (ours, theirs))
            return not are_files or replace(theirs, attempt=ours.attempt) == ours

        scripts, command = self._scripts(), attempt.found.state.command
        is_python = any(fold.by_call()) and not command.startswith("stateward step")
        if not any(map(may_be_ours, scripts)) and (scripts or is_python):
            raise InvalidInputError(
                f"The run {attempt.name!r} is left alone: it was started by another job, or with "
                "other arguments."
            )

    def is_under_way(self, kind: Kind | None) -> bool:
        """Whether this attempt has made other steps, and comes to this one for the first time."""
        made = [turn.kind for turn in self._ended()]
        return bool(made) and kind not in made and not self.caller.is_typing

    def next_turn(self, kind: Kind, effect: bool, recorded: Recorded) -> Turn:
        turns, turn = self._ended(), Turn(kind, 1, self.caller.shell, effect)
        if (at := _last(turns, kind)) is None:
            return turn
        last, turn.occurrence = turns[at], turns[at].occurrence
        if last.stage == "done":
            turn.occurrence += last.shell == turn.shell and _is_in_retry_loop(turns, at)
            return turn
        step = recorded.find((*kind, last.occurrence))
        stays = step and recorded.has_failed(step) and recorded.is_followed(step)
        is_spent = last.tries >= last.recorded_tries or any(t.effect for t in turns[at + 1 :])
        if stays and is_spent:
            turn.occurrence += 1
        else:
            turn.tries = last.tries + 1
        return turn

    def require_same_inputs(self, turn: Turn, ours: Inputs, advice: Advice) -> None:
        """A loop that hands each item to one step would replay the first item for all the others.

        The loop may be in a program that calls this script. If that calls it again after a failure,
        or after it stopped short, it is more likely a retry.
        """
        turns = [*_read(self._file(self.caller.outermost)), turn]
        last = {(t.kind, t.shell): t.stage for t in turns}
        worked = max(t.worked for t in turns)
        call, is_retry = (turn.kind, turn.occurrence, "done"), False
        for other in reversed(turns):
            is_own = bool(turn.shell) and other.shell == turn.shell
            if (other.kind, other.occurrence, other.stage) == call and (is_own or not is_retry):
                closely = other.shell == turn.shell and not is_retry
                theirs = msgspec.json.decode(other.inputs, type=Inputs)
                change = ours.change_from(theirs, closely=closely, effect=turn.effect)
                if closely and is_own:
                    change = change or ours.move_from(theirs) or ours.edit_from(theirs, 0)
                # What a later step wrote to the file is no new item: a new start replays both.
                if change := change or ours.edit_from(theirs, worked):
                    found, retry = self._attempt.found, advice.command("resolve", "--retry")
                    is_open = not (found and found.state.status == "finished")
                    raise advice.pause(
                        "changed",
                        f"its script has come to the step {turn.kind[0]!r} again with {change}, "
                        "which a replay would ignore.",
                        f'In a loop, give each time its own name, as in "{turn.kind[0]} $item".'
                        + f" If this was only a retry:\n  {retry}" * is_open,
                    )
            if other.is_afresh and other.stage == "begun":
                return
            is_aside = not is_own and other.kind != turn.kind
            has_stopped = is_aside and last[other.kind, other.shell] != "done"
            is_retry = is_retry or has_stopped or other.stage == "failed"

    def next_wait(self, kind: Kind) -> Turn:
        """Each wait of a script is a new one, since a loop that waits means to do so each time."""
        made = [t for t in self._ended() if t.kind == kind and t.stage != "paused"]
        return Turn(kind, 1 if self.caller.is_typing else len(made) + 1, self.caller.shell, False)

    def sleep_again(self, kind: Kind) -> float | None:
        """The length of the sleep that an earlier attempt began here, if that was another."""
        fold, ours = self._attempt.fold, self.caller.origin
        if not ours or self.caller.is_typing:
            return None
        recorded = Recorded(fold)
        made = {(*t.kind, t.occurrence) for t in self._ended() if t.stage != "paused"}
        if recorded.find((*kind, self.next_wait(kind).occurrence)):
            return None
        for step, record in fold.approvals.items():
            identity = recorded.identities[step]
            if identity and record.payload.wait == "sleep" and identity not in made:
                theirs = self._origin(_label(*identity))
                if theirs and theirs != ours and replace(theirs, attempt=ours.attempt) == ours:
                    return float(loads(record.payload.action))
        return None

    def sign_wait(self, turn: Turn) -> None:
        jobs.sign(self._attempt, _label(*turn.kind, turn.occurrence))
        self.sign(_label(*turn.kind, turn.occurrence))

    def sign(self, name: str) -> None:
        """Stores, with the run's next write, that this script makes the step."""
        if origin := self.caller.origin:
            event = Event("script", dumps(msgspec.structs.asdict(origin)))
            is_first = not any(what == "script" for what, _ in self._attempt.fold.notes)
            self._attempt.writer.owe(self._attempt.make(event, name))
            if is_first and self.caller.process:  # Killed in this step, it is still this script's.
                self._attempt.writer.flush()

    def unreached_effects(self, recorded: Recorded) -> list[str]:
        """Those of an earlier attempt of this script. Waits for its steps that run side by side."""
        began = time.monotonic()
        while missing := self._unreached(recorded):
            patience = _MOST_PATIENCE if self.caller.has_company() else _LEAST_PATIENCE
            if time.monotonic() - began > patience:
                return self._unreached(recorded)
            time.sleep(0.1)
        return missing

    def _unreached(self, recorded: Recorded) -> list[str]:
        if not (ours := self.caller.origin):
            return []
        fold, reached = self._attempt.fold, {(*t.kind, t.occurrence) for t in self._turns()}
        origins = {step: self._origin(path_of(step)) for step in recorded.inside.get("", ())}
        shared = {origins[s] for s in origins if recorded.identities[s] in reached}

        def is_earlier_attempt(theirs: Origin | None) -> bool:
            if not theirs or theirs.name != ours.name or theirs.attempt == ours.attempt:
                return False
            return theirs.arguments == ours.arguments or theirs in shared

        return [
            step
            for step, origin in origins.items()
            if fold.is_effect(step) and step not in fold.loose and is_earlier_attempt(origin)
            if recorded.identities[step] not in reached
        ]

    def _scripts(self) -> list[Origin]:
        names = [name for what, name in self._attempt.fold.notes if what == "script"]
        return list(filter(None, map(self._origin, names)))

    def _origin(self, name: str) -> Origin | None:
        if record := self._attempt.fold.notes.get(("script", name)):
            with suppress(*UNDECODABLE):
                return msgspec.json.decode(record.payload.data, type=Origin)
        return None

    def _ended(self) -> list[Turn]:
        return [turn for turn in self._turns() if turn.stage != "begun"]

    def _turns(self) -> list[Turn]:
        return _read(self._own_file())

    def _own_file(self) -> Path | None:
        return self._file(self.caller.start) if self.caller.origin else None

    def _file(self, script: str) -> Path | None:
        if not (script and (row := self._attempt.row())):
            return None
        return self._notes.file_for("turns", script, repr(row.state.started))


def _read(file: Path | None) -> list[Turn]:
    with suppress(OSError, *UNDECODABLE):
        if file:
            return msgspec.json.Decoder(Turn).decode_lines(file.read_bytes())
    return []


def rename_turns(attempt: Attempt) -> None:
    """Takes the names that were erased from the run out of this machine's notes."""
    for file in Notes(attempt.log.namespace, attempt.name).folder.glob("*.turns"):
        with suppress(OSError, *UNDECODABLE):
            turns = msgspec.json.Decoder(Turn).decode_lines(file.read_bytes())
            for turn in turns:
                turn.kind = attempt.fold.named(turn.kind[0]), turn.kind[1]
            file.write_bytes(msgspec.json.Encoder().encode_lines(turns))


def _is_resolution(record: Record[Any]) -> bool:
    match record.payload:
        case Forget(by=by) | Result(settled_by=by):
            return by not in ("", "probe")
        case Event("accepted"):
            return True
    return False


def _label(name: str, digest: str, occurrence: int) -> str:
    """All waits of a kind have one name, whichever script makes them."""
    return f"{name} {digest} {occurrence}"


def _last(turns: list[Turn], kind: Kind) -> int | None:
    return next((at for at in reversed(range(len(turns))) if turns[at].kind == kind), None)


def _is_in_retry_loop(turns: list[Turn], at: int) -> bool:
    """Whether the call came after a step's failure, and that step alone has failed again since.

    So `until check; do restart; done` restarts each time, while `until publish && verify` publishes
    once.
    """
    since = {turn.kind for turn in turns[at + 1 :] if turn.stage != "done"}
    if len(since) != 1 or not turns[at].shell:
        return False
    condition = since.pop()
    tries = (_last(turns[:at], condition), _last(turns, condition))
    return all(place is not None and turns[place].stage == "failed" for place in tries)
