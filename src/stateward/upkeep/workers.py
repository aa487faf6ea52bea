"""Which workflow runs have worked on a run. Its row names only the last."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress

import msgspec

from stateward.github import runtime
from stateward.log import records as kinds
from stateward.log.log import Log
from stateward.memory.index import RunRow
from stateward.runs.attempt import Attempt
from stateward.runs.ending import replay_mark
from stateward.runs.jobs import is_of_other_jobs
from stateward.runs.manager import Runs
from stateward.runs.origins import is_dispatched_for
from stateward.runs.recorded import Recorded
from stateward.runs.retention import ENDED

EARLIER = "STATEWARD_EARLIER_RUNS"
"""As JSON, the workflow runs whose work this one, a restart or re-run, carries on."""

PROPOSED = kinds.Actor()
"""A proposal has no actor until it is applied."""

_RECENT, _MOST_READ = 1000, 5
_LONGEST_QUEUED = 86400


class _Sender(msgspec.Struct):
    """Who dispatched this workflow run. A job's token is a `Bot`."""

    login: str = ""
    type: str = ""


def has_worked(runs: Runs, number: str, since: float) -> bool:
    """Whether the workflow run, which began no earlier than `since`, has written to any run."""
    rows = [row for row in runs.rows(limit=_RECENT) if row.updated >= since]
    if any(row.actor.run == number for row in rows):
        return True
    return any(number in _workers(runs, row) for row in rows)


def finished_by(runs: Runs, series: str, numbers: Collection[str]) -> str:
    """The series' last run that this job finished in one of these workflow runs.

    An empty number stands for the proposals in this job's file.
    """
    return next((row.name for row in _finished_by(runs, series, numbers)), "")


def _finished_by(runs: Runs, series: str, numbers: Collection[str]) -> Iterator[RunRow]:
    rows = runs.rows(series=series, limit=_RECENT) if numbers else []
    rows.sort(key=lambda row: -row.state.started)
    if rows and rows[0].state.status not in ENDED and runs.read(rows[0].name).fold.restarts:
        return  # The series has a later run, which is being restarted too.
    finished = (row for row in rows if row.state.status == "finished" and not row.state.thinned)
    for at, row in enumerate(finished):
        is_theirs = row.actor.run in numbers and (row.actor.run or row.actor == PROPOSED)
        # The row names only the workflow run that finished it.
        has_part = is_theirs or (at < _MOST_READ and _workers(runs, row).intersection(numbers))
        if has_part and not is_of_other_jobs(runs.read(row.name)):
            yield row


def to_work_on(runs: Runs, run: str | None, series: str | None) -> tuple[str | None, str | None]:
    """The run or the series, except that a job that is started again comes back to its run."""
    name = series and run is None and runs.gate.log.actor.run and _done_before(runs, series)
    return (name, None) if name else (run, series)


def _done_before(runs: Runs, series: str) -> str:
    """`finished_by`, for a command that names its series itself in a re-run or a restart.

    One job may go through several runs of a series, and comes back to each once and in order. But
    not every runner tells the jobs of a matrix apart, so an open run goes first if it has only made
    the same calls.
    """
    ours = runs.gate.log.actor
    numbers = [ours.run] if ours.attempt not in ("", "1") else []
    if os.environ.get("GITHUB_EVENT_NAME") == "workflow_dispatch":
        given = runtime.event().get("inputs")
        named = str(given.get("run-id") or "").strip() if isinstance(given, dict) else ""
        numbers += [n for each in continued_here(runs, ours.run, named).values() for n in each]

    def is_this_attempts(row: RunRow) -> bool:
        return row.actor == PROPOSED or (row.actor.run, row.actor.attempt) == (
            ours.run,
            ours.attempt,
        )

    rows = _finished_by(runs, series, numbers)
    done = [row for row in rows if not is_this_attempts(row)]
    names = (row.name for row in reversed(done) if row.actor.run == done[0].actor.run)
    if not (name := next((name for name in names if not replay_mark(runs, name).exists()), "")):
        return ""
    newest = runs.row(runs.name_for(None, series, new=False))
    if newest.state.status in ENDED or is_of_other_jobs(runs.read(newest.name)):
        return name
    if newest.actor.run not in numbers and _workers(runs, newest).isdisjoint(numbers):
        return name
    is_ours = is_this_attempts(newest) or _calls(runs, newest.name) <= _calls(runs, name)
    return "" if is_ours else name


def _calls(runs: Runs, name: str) -> set[object]:
    return set(Recorded(runs.read(name).fold).identities.values())


def _workers(runs: Runs, row: RunRow) -> set[str]:
    actors = (commit.header.actor for commit in runs.read(row.name).stream.history())
    return {actor.run for actor in actors} - {""}


def continued_here(runs: Runs, number: str, named: str) -> dict[str, list[str]]:
    """The runs that this workflow run was dispatched to continue, each with its earlier ones.

    `named` is the run that the dispatch names. It counts whoever sent that, also once it has ended.
    """
    found, own = {}, ("", runs.gate.log.actor.workflow)
    sender, rows = _sender(), runs.rows(limit=_RECENT)
    overtaken = _just_ended(rows, runs.gate.log) if sender.type == "Bot" else ()
    for row in rows:
        is_named = row.name == named
        is_awaited = is_named or row.actor.run == number or row.name in overtaken
        if row.state.status in ENDED and not is_awaited:
            continue
        if row.state.status == "failed" and row.actor.workflow not in own:
            continue  # These pile up, and each would have to be read.
        attempt = runs.read(row.name)
        if is_dispatched_for(attempt) or (is_named and row.actor.workflow in own):
            earlier, is_restarted = _history(attempt, number, sender)
            if is_restarted or is_named:
                found[row.name] = earlier
    return found


def _history(attempt: Attempt, number: str, sender: _Sender) -> tuple[list[str], bool]:
    """The run's earlier workflow runs, and whether a restart from this sender is outstanding."""
    earlier, is_restarted = [], False
    for commit in attempt.stream.history():
        actor = commit.header.actor
        # A start by a person or a schedule may get to the run before the restart that is queued.
        is_other_start = sender.type == "Bot" and not actor.user.endswith("[bot]")
        is_other_start &= actor.workflow == attempt.log.actor.workflow
        for payload in (record.payload for record in commit.records):
            if isinstance(payload, kinds.Restart):
                is_by_hand = sender.type == "User" and sender.login != payload.sender
                is_restarted = not (payload.by or is_by_hand)
            elif isinstance(payload, kinds.Attempt) and actor.run not in ("", number):
                earlier.append(actor.run)
                is_restarted &= is_other_start
    return earlier, is_restarted


def _just_ended(rows: list[RunRow], log: Log) -> set[str]:
    """The last run of each of this workflow's series, if its restart could still be queued."""
    last = {row.state.series: row for row in reversed(rows) if row.state.series}
    ours = (row for row in last.values() if row.actor.workflow == log.actor.workflow)
    since = log.clock.now() - _LONGEST_QUEUED
    return {row.name for row in ours if row.state.status in ENDED and row.updated > since}


def _sender() -> _Sender:
    with suppress(msgspec.ValidationError):
        return msgspec.convert(runtime.event().get("sender"), _Sender)
    return _Sender()
