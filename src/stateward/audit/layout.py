"""A report as a list of blocks, which the terminal, Markdown and HTML each draw in their way.

Blocks hold plain text. Escaping is the job of whatever draws them, and is done to all of it.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct

from stateward._util.redact import redact
from stateward._util.wording import author, count
from stateward.audit.entries import how_it_stands, label
from stateward.audit.model import (
    Chain,
    Entry,
    Level,
    Report,
    Saved,
    Story,
    Transfer,
    VersionSummary,
)
from stateward.values import to_json

_LONGEST_VALUE = 2000


class Heading(Struct):
    text: str
    top: bool = False


class Text(Struct):
    text: str
    level: Level = "info"


class Code(Struct):
    text: str


class Table(Struct):
    columns: Sequence[str]
    rows: list[Sequence[object]]
    levels: Sequence[Level] = ()


class Arrow(NamedTuple):
    time: str
    source: str
    target: str
    name: str
    label: str
    kind: str
    """`request` or `reply`; or `ignored`, for a message that its receiver did not act on."""


class Diagram(Struct):
    arrows: list[Arrow]


Block = Heading | Text | Code | Table | Diagram

_LEVELS: dict[str, Level] = {
    "failed": "error",
    "in_doubt": "error",
    "damaged": "error",
    **dict.fromkeys(("paused", "superseded", "not_done", "held", "unconfirmed"), "warning"),
    **dict.fromkeys(("invalid", "expired", "denied", "compensated"), "warning"),
    **dict.fromkeys(("revoked", "withdrawn", "erased", "ended", "recheck"), "warning"),
}


def blocks(report: Report) -> list[Block]:
    """In the order of a reader's questions: where it stopped, what to type, what it did."""
    rest = [_waiting(report), _work(report), _others(report)]
    timeline = _timeline(report.timeline, report.omitted, of_run=bool(report.run))
    if report.story:
        parts = [_story(report, report.story)]
    elif report.run:
        parts = [_run(report), *rest, timeline]
    elif report.filter:  # What was asked for comes first.
        parts = [_store(report), timeline, _stopped(report), *rest]
    else:
        parts = [_store(report), _stopped(report), *rest, timeline]
    left_out: list[Block] = [Heading("Left out")] if report.left_out else []
    left_out += map(Text, report.left_out)
    return [_masked(block) for part in (*parts, left_out) for block in part]


def _masked(block: Block) -> Block:
    if isinstance(block, Table):
        block.rows = [[redact(str(cell)) for cell in row] for row in block.rows]
    elif isinstance(block, Diagram):
        block.arrows = [Arrow(*(redact(text) for text in arrow)) for arrow in block.arrows]
    else:
        block.text = redact(block.text)
    return block


def _run(report: Report) -> Iterator[Block]:
    run = report.run
    assert run
    yield Heading(f"Run {run.id}: {_because(run.status, run.reason)}", top=True)
    if run.message:
        yield Text(run.message, _level(run.status))
    for each in report.transactions:  # Its run finishes also when all was undone.
        if each.status and not run.message:
            yield Text(f"Transaction {each.id}: {each.status}.", _level(each.status))
    if run.remedy:
        yield Code(run.remedy)
    attempts = sum(attempt.outcome != "upkeep" for attempt in report.attempts)
    yield Text(
        f"{count(run.steps, 'step')} in {count(attempts, 'attempt')}, from {run.started_at} to "
        f"{run.updated_at}." + f" Resuming saved {_saved(report.saved)}." * bool(report.saved.steps)
    )
    yield _chain(report.chain)


def _store(report: Report) -> Iterator[Block]:
    yield Heading("Stateward audit", top=True)
    counts = ", ".join(f"{number:,} {status}" for status, number in sorted(report.counts.items()))
    if counts or report.chain.verdict != "damaged":
        yield Text(f"Runs: {counts or 'none'}.")
    yield _chain(report.chain)
    if report.filter:
        yield Text(f"The timeline is filtered by {report.filter}. The other sections are not.")


def _stopped(report: Report) -> Iterator[Block]:
    stopped = [
        r for r in report.runs if r.status != "abandoned" and r.message and r.holder != "alive"
    ]
    if stopped:
        yield Heading("Stopped runs")
    for run in stopped:
        yield Text(how_it_stands(run.id, run.status, run.message), _level(run.status))
        if run.remedy:
            yield Code(run.remedy)


def _story(report: Report, story: Story) -> Iterator[Block]:
    today = story.today
    yield Heading(f"Fact {story.key}: {today.verdict}", top=True)
    released = f"Generation {today.generation}, from {today.source!r}, can be read today."
    gone = f"It was {today.verdict}" + f": {today.reason}" * bool(today.reason) + "."
    yield Text(gone if today.removal else today.reason or released, _level(today.verdict))
    yield Text(f"This report is filtered by {report.filter}.")
    yield _chain(report.chain)
    for item in report.waiting:
        if item.key == story.key:
            yield Code("\n".join(item.commands))
    yield from _versions("Writes", story.versions)
    yield from _section(
        "Read by",
        ("generation", "time", "run", "step", "by", "effects afterwards"),
        [
            (r.generation, r.time, r.run, r.step, author(r.agent, r.actor), ", ".join(r.effects))
            for r in story.readers
        ],
    )
    if not story.readers:
        yield from (Heading("Read by"), Text("No read is on record."))
    yield from _versions("Derived from it", story.derived)
    if not story.derived:
        yield from (Heading("Derived from it"), Text("Nothing."))
    yield from _versions("What it depends on", story.rests_on)
    yield from _timeline(story.timeline, story.omitted, of_run=False)


def _versions(title: str, versions: list[VersionSummary]) -> Iterator[Block]:
    rows: list[Sequence[object]] = [
        (
            v.key,
            "" if v.removal else f"{v.generation} ({'current' if v.current else 'past'})",
            v.time,
            author(v.agent, v.actor) + f", in the run {v.run}" * bool(v.run),
            ", citing ".join(filter(None, (v.source, ", ".join(v.cites)))),
            v.verdict,
            v.reason if v.value is None else f"= {cut(redact(to_json(v.value)), _LONGEST_VALUE)}",
        )
        for v in versions
    ]
    columns = ("key", "generation", "time", "by", "source", "today", "detail")
    yield from _section(title, columns, rows, [version.verdict for version in versions])


def _chain(chain: Chain) -> Text:
    if chain.verdict == "damaged":
        return Text(f"Chain: DAMAGED. {chain.problem}", "error")
    what = "this run" if chain.scope == "run" else "the store"
    checked = f"intact, {count(chain.commits, 'commit')} of {what} checked"
    return Text(
        f"Chain: {checked if chain.verdict == 'intact' else 'not checked'}. Head: {chain.head}"
    )


def _waiting(report: Report) -> Iterator[Block]:
    if report.waiting:
        yield Heading("Waiting for a person")
    for item in report.waiting:
        yield Text(f"{item.run}: " * (not report.run and bool(item.run)) + item.summary, "warning")
        if item.idempotency_key:
            called = f" It was called with {item.arguments}." * bool(item.arguments)
            yield Text(f"Its idempotency key is {item.idempotency_key}.{called}")
        if item.withheld:
            yield Text(f"Its action is withheld. {item.withheld}")
        elif item.value is not None and item.kind != "question":
            yield Code(to_json(item.value, indent=2))
        if item.commands:
            yield Code("\n".join(item.commands))


def _work(report: Report) -> Iterator[Block]:
    yield from _section(
        "Attempts",
        ("attempt", "started", "outcome", "steps", "saved by resuming", "by"),
        [
            (
                a.number,
                a.started_at,
                _because(a.outcome, a.reason),
                f"{a.steps} or more" if a.partial else a.steps,
                _saved(a.saved) if a.saved.steps else "",
                a.actor,
            )
            for a in report.attempts
        ],
        [attempt.outcome for attempt in report.attempts],
    )
    yield from _section(
        "Effects",
        ("effect", "status", "time", "settled by"),
        [(e.step, e.status.replace("_", " "), e.time, e.settled_by) for e in report.effects],
        [effect.status for effect in report.effects],
    )
    yield from _section(
        "Facts",
        ("key", "generation", "use", "source", "today", "why"),
        [(f.key, f.generation, f.use, f.source, f.status, f.reason) for f in report.facts],
        [fact.status for fact in report.facts],
    )
    yield from _section(
        "Models",
        ("model", "calls", "input tokens", "output tokens"),
        [(m.model, m.calls, f"{m.input_tokens:,}", f"{m.output_tokens:,}") for m in report.models],
    )


def _others(report: Report) -> Iterator[Block]:
    yield from _section(
        "Runs",
        ("run", "status", "reason", "steps", "attempt", "changed"),
        [
            (r.id, r.status, r.reason or r.holder, r.steps, r.attempt, r.updated_at)
            for r in report.runs
        ],
        [run.status for run in report.runs],
    )
    yield from _section(
        "gh-aw runs",
        ("id", "workflow", "conclusion", "engine", "tokens", "turns", "safe outputs", "runs"),
        [
            (
                w.id,
                w.workflow,
                w.conclusion,
                f"{w.engine} {w.model}".strip(),
                f"{w.tokens:,}",
                w.turns,
                ", ".join(f"{number} {kind}" for kind, number in w.safe_outputs.items()),
                ", ".join(w.runs),
            )
            for w in report.workflow_runs
        ],
    )
    for each in report.transactions:
        yield Heading(f"Transaction {each.id}" + f": {each.status}" * bool(each.status))
        if each.reason:
            yield Text(each.reason)
        if each.cause != each.reason and each.cause:
            yield Text(f"It turned back because of this: {each.cause}")
        if each.targets:
            rows: list[Sequence[object]] = [
                (t.name, t.repository, t.status + ", still to undo" * t.to_undo, t.detail)
                for t in each.targets
            ]
            yield Table(("target", "repository", "status", "detail"), rows)
        if each.transfers:
            yield Diagram([_arrow(transfer) for transfer in each.transfers])


def _arrow(sent: Transfer) -> Arrow:
    kind = "ignored" if sent.note else sent.kind
    return Arrow(sent.time, sent.source, sent.target, sent.name, label(sent), kind)


def _timeline(entries: list[Entry], omitted: int, *, of_run: bool) -> Iterator[Block]:
    yield Heading("Timeline")
    if omitted:
        yield Text(f"Earlier entries left out: {omitted:,}. --limit 0 shows all.")
    if not entries:
        yield Text("No entries.")
        return
    rows: list[Sequence[object]] = [
        (e.time, e.attempt if of_run else author(e.agent, e.actor), e.kind, told(e))
        for e in entries
    ]
    columns = ("time", "attempt" if of_run else "by", "kind", "what happened")
    yield Table(columns, rows, [entry.level for entry in entries])


def _section(
    title: str, columns: Sequence[str], rows: list[Sequence[object]], statuses: Sequence[str] = ()
) -> Iterator[Block]:
    if rows:
        yield Heading(title)
        yield Table(columns, rows, [_level(status) for status in statuses])


def _because(status: str, reason: str) -> str:
    return status if reason in ("", status) else f"{status} ({reason})"


def _level(status: str) -> Level:
    return _LEVELS.get(status, "info")


def told(entry: Entry) -> str:
    costs = [duration(entry.seconds)] if entry.seconds >= 0.01 else []
    if entry.model:
        costs.append(f"{entry.model}: {entry.input_tokens:,} in, {entry.output_tokens:,} out")
    text = entry.summary + f" ({'; '.join(costs)})" * bool(costs)
    if entry.withheld:
        return f"{text}. Its value is withheld. {entry.withheld}"
    if entry.value is None:
        return text
    # A secret that was cut in two would no longer be recognised.
    return f"{text} = {cut(redact(to_json(entry.value)), _LONGEST_VALUE)}"


def cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."


def _saved(saved: Saved) -> str:
    tokens = saved.input_tokens + saved.output_tokens
    parts = [count(saved.steps, "step"), duration(saved.seconds)]
    return ", ".join(parts + [count(tokens, "token")] * bool(tokens))


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds:.2f} s"
