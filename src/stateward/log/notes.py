"""A record in a few words, for commit messages and logs. Values never appear."""

from typing import Any

from stateward._util.wording import count
from stateward.log import records as kinds
from stateward.log.commit import Commit
from stateward.log.records import Record
from stateward.stores.protocol import Note

_MOST_LINES = 50


def left_undone(result: kinds.Result) -> str:
    """`skipped` or `rejected`, for an effect that has a result only so that its run can go on."""
    if result.settled_by not in ("", "probe") and not result.occurrence:  # Format 1 has no field.
        return result.undone or "rejected" * (bytes(result.value)[:12] == b'{"rejected":')
    return result.undone


def describe(record: Record[Any]) -> str:
    step = record.step.removesuffix("#1")
    match record.payload:
        case kinds.Fact(key, generation, source=source):
            return f"Save {key!r}, generation {generation}, from {source!r}"
        case kinds.Withdrawal(key, generation, cause):
            return f"Mark {key!r}, generation {generation}, {cause}"
        case kinds.Source(name, status, reason=reason):
            return f"Source {name!r} is {status}" + (f": {reason!r}" if reason else "")
        case kinds.RunState(status=status, reason=reason):
            return f"Run {record.run!r} is {status}" + (f" ({reason})" if reason else "")
        case kinds.Attempt(epoch, upkeep):
            return "Begin work on the run's record" if upkeep else f"Begin attempt {epoch}"
        case kinds.Result() as result if how := left_undone(result):
            return f"Effect {step!r} was not done: it was {how}"
        case kinds.Result(effect=effect, settled_by=by):
            settled = f", according to {by!r}" if by else ""
            return f"Finish {'effect' if effect else 'step'} {step!r}{settled}"
        case kinds.Failure(effect=effect, cancelled=cancelled, settled_by=by):
            what = "was cancelled" if cancelled else "was not done" if effect else "failed"
            settled = f", according to {by!r}" if by else ""
            return f"{'Effect' if effect else 'Step'} {step!r} {what}{settled}"
        case kinds.Call(path=path):
            return f"{step!r} is now {path!r}" if path else f"Begin {step!r}"
        case kinds.Patch(name, applied):
            return f"Take the {'new' if applied else 'old'} way at {name!r}"
        case kinds.Forget(failures=failures) if failures:
            return f"Release {count(len(failures), 'failure')}, to be tried again"
        case kinds.Forget(reason, (), (), "", loose=loose) if loose and not step:
            return f"Pass by {count(len(loose), 'call')}: {reason}"
        case kinds.Forget(reason, (), (), by) if step:
            return f"{step!r} is {reason}" + (f", according to {by!r}" if by else "")
        case kinds.Checkpoint(number=number):
            return f"Checkpoint {number}"
        case kinds.Intent(stopped=stopped):
            return f"Effect {step!r} is in doubt" if stopped else f"Begin effect {step!r}"
        case kinds.Forget(reason, steps, checkpoints, by):
            counts = f"{count(len(steps), 'step')} and {count(len(checkpoints), 'checkpoint')}"
            return f"Forget {counts}: {reason}" + (f", according to {by!r}" if by else "")
        case kinds.Proposal(kind):
            return f"Propose {step!r} ({kind!r})"
        case kinds.Approval(answer=answer, wait=wait) if wait != "approval":
            words = {"": "Begin the wait {!r}", "ended": "End the wait {!r}"}
            return words.get(answer, "The wait {!r} timed out").format(step)
        case kinds.Sent(name, _, by):
            return f"{by!r} sends {name!r}" if name else f"{by!r} answers {step!r}"
        case kinds.Restart(why, by):
            return f"{by!r} asks for another attempt" if by else f"Start the run again: {why}"
        case kinds.Output():
            return "Keep the run's result"
        case kinds.Approval(answer=answer, by=by):
            return f"{step!r} is {answer} by {by!r}" if answer else f"Ask approval of {step!r}"
        case kinds.Snapshot(through):
            return f"Compact through position {through}"
        case kinds.Governed(required):
            return "Facts are under a policy" if required else "The policy was removed"
        case kinds.Event(name):
            return f"Event {name!r}"
    return {
        "origin": "Note which workflow continues the run",
        "genesis": "Create the store",
        "keys": "Add an encryption key",
        "applied": "Apply proposals",
        "attachment": "Attach data",
        "piece": "Store part of a large value",
        "sighting": "Note the facts that a writer had seen",
    }[record.kind]


def note_for(commit: Commit, *, sealed: bool) -> Note:
    header = commit.header
    place = f"{header.stream} at position {header.position}"
    if sealed:
        return Note(f"Update encrypted state\n\n{place}")
    signed = f"{place}, by {header.actor}"
    # An effect that is in doubt is told of by its intent.
    told = [record for record in commit.records if not getattr(record.payload, "doubt", False)]
    told = [record for record in told if record.kind not in ("piece", "sighting")]
    lines = [describe(record) for record in (told or commit.records)[:_MOST_LINES]]
    more = len(told or commit.records) - 1
    subject = lines[0][:120] + (f" (and {more} more)" if more else "")
    changed = {}
    for record in commit.records:
        if record.run:
            changed["run"] = record.run
        match record.payload:
            case kinds.RunState(status=status):
                changed["status"] = status
            case kinds.Result():
                changed["step"] = record.step
            case kinds.Checkpoint(number=number):
                changed["checkpoint"] = str(number)
    return Note("\n".join([subject, "", *(lines if more else []), signed]), **changed)
