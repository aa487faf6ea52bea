"""`sync check`: what is late or failing, told once by webhook and kept up to date in one issue."""

from msgspec import Struct

from stateward._util.clock import iso, seconds, to_milliseconds
from stateward._util.wording import count
from stateward.engine import Engine
from stateward.errors import StateNotFoundError
from stateward.github.client import GitHubClient
from stateward.github.runtime import code
from stateward.log.entries import Table
from stateward.sync import settings
from stateward.sync.ledger import Ledger

_TITLE = "Cross-repository transactions need attention"
_MARKER = "<!-- stateward sync check -->"
_MOST_LISTED = 50


class Alert(Struct, frozen=True):
    kind: str
    transaction: str
    text: str


class Health(Struct, frozen=True):
    lag: float
    """The longest that any message has now gone unanswered, in seconds."""
    failure_rate: float
    ended: int
    alerts: list[Alert]


def measure(engine: Engine, lag: str | None = None, failure_rate: float | None = None) -> Health:
    """The limits default to the settings. A compensated or paused transaction is a failure."""
    now, limits, alerts = engine.log.clock.now(), settings.load(engine.config).alerts, []
    most = seconds(lag or limits.lag, "The lag")
    tolerated = limits.failure_rate if failure_rate is None else failure_rate
    worst, ended, failed = 0.0, 0, 0
    for ledger in Ledger.each(engine, now - seconds(limits.window)):
        found = ledger.transaction()
        if found.status == "paused":
            alerts.append(Alert("paused", found.id, f"{found.id} is paused. {found.reason}"))
        if found.status in ("applied", "compensated", "paused"):
            ended, failed = ended + 1, failed + (found.status != "applied")
            continue
        waits = [(t.waiting_since, t.repository) for t in found.targets if t.waiting_since]
        since, whom = min(waits, default=(found.updated, "`stateward sync resume`"))
        worst = max(worst, now - since)
        if now - since > most:
            text = f"{found.id} has waited for {whom} since {iso(since)}."
            alerts.append(Alert("lag", found.id, text))
    if (rate := failed / (ended or 1)) > tolerated:
        recent = count(ended, "recent transaction")
        text = f"{failed} of {recent} failed: over {tolerated:.0%}."
        alerts.append(Alert("failure_rate", "", text))
    return Health(to_milliseconds(worst), rate, ended, alerts)


def report(engine: Engine, health: Health, *, issue: bool) -> None:
    """What was last said is kept in the store, so that nothing is said twice."""
    if not (issue or engine.log.notifier.webhook):
        return
    engine.log.require_writable("An alert")
    table = Table(engine.log, "sync", "check", "sync check")
    said = table.read()
    alerts = health.alerts[:_MOST_LISTED]
    current, told = [f"{a.kind} {a.transaction}" for a in health.alerts], said.get("webhook", [])
    if set(current) != set(told):
        fresh = set(current) - set(told)
        if not fresh or engine.log.notifier.alert("sync", "\n".join(a.text for a in alerts)):
            table.put("webhook", current)
    body = "".join(f"- {code(alert.text[:1000])}\n" for alert in alerts)
    number, posted = said.get("issue", [0, ""])
    if issue:
        # Made even when all is well, so that a missing token shows before an alert needs it.
        with GitHubClient.from_environment() as client:
            if body != posted:
                own = settings.load(engine.config).own
                table.put("issue", [_post(client, own, number, body), body])


def _post(client: GitHubClient, repository: str, number: int, body: str) -> int:
    issues = f"/repos/{repository}/issues"
    advice = "`stateward sync status ID` says what to do." if body else "All is well again."
    fields = {"title": _TITLE, "body": f"{body}\n{advice}\n\n{_MARKER}"}
    if not number:
        # A job may have been killed between opening the issue and noting its number.
        marked = (i for i in client.paginate(issues) if _MARKER in (i["body"] or ""))
        number = next((i["number"] for i in marked if not i.get("pull_request")), 0)
    if number:
        try:
            state = "open" if body else "closed"
            client.patch(f"{issues}/{number}", {**fields, "state": state}, idempotent=True)
            return number
        except StateNotFoundError:
            pass  # Someone deleted it.
    return int(client.post(issues, fields)["number"]) if body else 0
