"""What a report does not have, so that nobody takes its silence for an all-clear."""

from collections import Counter
from collections.abc import Iterator

from stateward._util.wording import count
from stateward.audit.entries import Filter, moment
from stateward.audit.model import Report, Story

_MOST_NAMED = 5


def scope(only: Filter) -> str:
    """The filter, as its options."""
    times = {"since": only.since, "until": only.until}
    given = {name: moment(time) for name, time in times.items() if time is not None}
    given |= {"actor": only.actor, "key": only.key, "source": only.source}
    return " ".join(f"--{name} {value!r}" for name, value in given.items() if value)


def of_run(report: Report, *, values: bool, thinned: bool) -> Iterator[str]:
    yield from _of_timeline(report)
    if thinned:
        yield "The steps that `gc` has dropped from this run, with their time and tokens."
    elif any(attempt.partial for attempt in report.attempts):
        yield "Redone or erased steps that the store has dropped, with their time and tokens."
    if not values:
        yield "Results and arguments. --values adds those that you may read."
    yield "What others did to its facts. `audit --key KEY` tells one fact's story."


def of_store(report: Report) -> Iterator[str]:
    yield from _of_timeline(report)
    if missing := Counter(report.counts) - Counter(run.status for run in report.runs):
        kinds = ", ".join(f"{number:,} {status}" for status, number in sorted(missing.items()))
        yield f"{count(missing.total(), 'other run')}: {kinds}. `stateward runs` lists them."
    if (more := report.transaction_count - len(report.transactions)) > 0:
        yield f"{count(more, 'other transaction')}. `audit sync:ID` shows one."
    yield "Each run's steps, effects and reads. `audit RUN` and `logs --all` have them."
    yield "Facts' values, and their verdicts today. `audit --key KEY` tells one fact's story."


def of_story(story: Story, *, values: bool) -> Iterator[str]:
    yield from _earlier(story.omitted)
    if names := story.unread_runs:
        named = ", ".join(map(repr, names[:_MOST_NAMED])) + ", ..." * (len(names) > _MOST_NAMED)
        yield f"Some reads by {count(len(names), 'run')} that lost steps or are damaged: {named}."
    yield (
        "Reads outside a run, which are recorded only under the tier `critical`, and reads by a "
        "step that died before it was committed."
    )
    yield "Withheld values." if values else "Its values. --values adds those that you may read."
    yield "All that does not concern this fact. `audit` without --key covers the store."


def _earlier(omitted: int) -> Iterator[str]:
    if omitted:
        yield f"The timeline's first {count(omitted, 'entry', 'entries')}. --limit 0 shows all."


def _of_timeline(report: Report) -> Iterator[str]:
    if report.filter:
        yield f"Entries of the timeline that do not match {report.filter}."
    yield from _earlier(report.omitted)
    if report.chain.verdict == "damaged":
        yield "Whatever comes after the damage."
