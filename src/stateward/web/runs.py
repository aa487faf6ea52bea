"""Runs: the list, one run's story, its conversation, and one step's outcome."""

from datetime import UTC, date, datetime, time
from typing import Any, get_args

from flask import Blueprint, render_template, request
from flask.typing import ResponseReturnValue

from stateward._util.documents import parse_json
from stateward.audit.attempts import total
from stateward.audit.run import RunAudit
from stateward.audit.summary import search, summaries, summary_of
from stateward.audit.work import Turn, Work
from stateward.errors import InvalidInputError, StateNotFoundError, StatewardError
from stateward.log.notes import left_undone
from stateward.log.records import Result, RunStatus
from stateward.runs.retention import ENDED
from stateward.values import NULL, loads
from stateward.web import actions, paging, transactions
from stateward.web.site import Notice, argument, http_status, site
from stateward.web.timeline import chapters

pages = Blueprint("runs", __name__)

_DAY = 86400


@pages.get("/")
def index() -> str:
    engine, since, until = site().engine, _day("since"), _day("until")
    page = paging.fetched(
        lambda start, limit: search(
            engine,
            text=argument("q").strip(),
            status=argument("status"),
            series=argument("series"),
            since=since,
            until=None if until is None else until + _DAY,
            offset=start,
            limit=limit,
        )
    )
    page = page._replace(rows=summaries(engine, page.rows, site().caller))
    return render_template("runs.html", page=page, statuses=get_args(RunStatus))


def _day(name: str) -> float | None:
    if not (written := argument(name).strip()):
        return None
    try:
        return datetime.combine(date.fromisoformat(written), time(), UTC).timestamp()
    except ValueError:
        raise InvalidInputError(f"{written[:40]!r} is not a day, such as 2026-03-31.") from None


@pages.get("/run")
def run() -> str:
    audit = _audit()
    attempts, entries, transaction = audit.attempts(), audit.timeline(), audit.transaction()
    # What is withheld, or was not done, is what a reader is looking for.
    facts = sorted(audit.facts(), key=lambda fact: fact.status in ("released", "deleted"))
    effects = sorted(audit.effects(), key=lambda effect: effect.status == "done")
    timeline = paging.sliced(entries[::-1], size=100)
    return _render(
        "run.html",
        audit,
        outcome=audit.outcome,
        lacks_result=lambda step: _is_correctable(audit, step, only_empty=True),
        chain=audit.chain(),
        waiting=audit.waiting(),
        attempt_count=sum(attempt.outcome != "upkeep" for attempt in attempts),
        at_least="at least " * any(attempt.partial for attempt in attempts),
        saved=total(attempt.saved for attempt in attempts),
        models=audit.models(),
        effects=paging.sliced(effects, "effects", 10),
        facts=paging.sliced(facts, "facts", 10),
        transaction=transaction,
        without_key=transactions.without_key,
        timeline=timeline,
        chapters=list(chapters(attempts, entries, timeline.rows[::-1])),
        printed=_last_words(audit),
    )


def _last_words(audit: RunAudit) -> str:
    """The end of the output of the command on which the run has failed."""
    state = audit.row.state
    named = (
        r for step, r in audit.failures.items() if state.message.startswith(f"{step!r} failed")
    )
    failure = next(named, None) if state.status == "failed" else None
    printed = failure and Work(site().engine, audit).printed(failure)
    return "\n".join((printed or "").rstrip().split("\n")[-20:])


@pages.get("/transcript")
def transcript() -> str:
    audit = _audit()
    work = Work(site().engine, audit)
    page = paging.sliced(work.conversation(), size=20)
    diffs = {part.step: work.diff(part) for part in page.rows if isinstance(part, Turn)}
    return _render("transcript.html", audit, page=page, diffs=diffs)


@pages.get("/step")
def step(problem: str = "") -> str:
    audit, name = _audit(), argument("step")
    if not (record := audit.outcome(name)):
        raise StateNotFoundError(f"The run {audit.name!r} has no outcome for the step {name!r}.")
    work, withheld, outcome = Work(site().engine, audit), audit.withheld(record), record.payload
    is_result = isinstance(outcome, Result)
    return _render(
        "step.html",
        audit,
        step=name,
        outcome=outcome,
        is_result=is_result,
        undone=left_undone(outcome) if isinstance(outcome, Result) else "",
        withheld=withheld,
        value=loads(outcome.value) if isinstance(outcome, Result) and not withheld else None,
        printed=work.printed(record),
        calls=audit.transcript(name),
        diff=next((work.diff(turn) for turn in work.turns() if turn.step == name), None),
        seen=actions.version(record.salt) if _is_correctable(audit, name) else "",
        problem=problem,
    )


@pages.post("/step")
def give_result() -> ResponseReturnValue:
    runs, name, effect = site().engine.runs, argument("id"), argument("step")

    def look() -> str:
        audit = _audit()
        return audit.fold.results[effect].salt if _is_correctable(audit, effect) else ""

    def do() -> Notice:
        result = parse_json(request.form.get("result", ""), "The result")
        runs.settle(name, site().by).correct(effect, done=True, result=result)
        said = f"In the run {name!r}: {effect!r} now has that result, and is not performed again."
        return Notice(said, runs.standing(runs.row(name)).remedy)

    refusal = f"{effect!r} has changed since it was shown. Nothing was done."
    try:
        said = actions.perform(look, do, refusal, runs.row(name).state.stream)
    except StatewardError as error:
        return step(str(error)), http_status(error)
    return actions.then(said, ".step", id=name, step=effect)


def _is_correctable(audit: RunAudit, step: str, *, only_empty: bool = False) -> bool:
    """Whether a person gave the step its result, and the run can still use another."""
    if audit.row.state.status in ENDED or not (record := audit.fold.results.get(step)):
        return False
    is_by_hand = record.payload.settled_by not in ("", "probe") and not left_undone(record.payload)
    return is_by_hand and (record.payload.value == NULL or not only_empty)


def _audit() -> RunAudit:
    return site().audit(argument("id"))


def _render(template: str, audit: RunAudit, **values: Any) -> str:
    run = summary_of(site().engine, audit.row, audit.fold, site().caller)
    return render_template(template, run=run, **values)
