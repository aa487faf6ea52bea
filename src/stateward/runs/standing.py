"""How a run stands now, worked out from its log. Every list, page and report asks here.

What an attempt stored as it paused may since have been settled, so it is repeated only where
nothing has happened to the run since.
"""

from collections.abc import Iterator
from hashlib import sha256
from itertools import islice
from typing import Any, Literal

from msgspec import Struct

from stateward._util.clock import iso
from stateward.errors import ApprovalRejectedError, RunPausedError
from stateward.log.records import Actor, Approval, Intent, Record
from stateward.memory.index import RunRow
from stateward.runs import approvals, holders, waits
from stateward.runs.advice import Advice, try_of
from stateward.runs.disclosure import LEFT_OUT, Disclosure, without_words
from stateward.runs.fold import RunFold
from stateward.runs.ids import TRANSACTIONS, path_of
from stateward.runs.retention import ENDED
from stateward.values import NULL, loads

ROUTINE = ("interrupted", "deadline", "proposed", "waiting")
"""The reasons for a pause that needs nobody."""

CTRL_C = "The run was interrupted with Ctrl-C."

BACKOFF = (0, 120, 1800)
"""The seconds from each restart to the next, while none has made progress. Then they stop."""

WAITS = ("waiting", "question", "approval")
RETRIED = ("unavailable", "interrupted")
_RUNNING = {
    "alive": "is at work",
    "gone": "was cut off",
    "unknown": "has recorded no end: it is still at work, or it was killed",
}
_MAKE_SURE = "Make sure that it is not at work: starting it again would take it over."

Action = Literal["approve", "reject", "answer", "done", "not-done", "retry", "abandon"]
NeedKind = Literal[
    "approval", "question", "in_doubt", "expired", "stuck", "transaction", "failed", "paused"
]

ACTIONS: dict[NeedKind, tuple[Action, ...]] = {
    "approval": ("approve", "reject", "abandon"),
    "question": ("answer", "abandon"),
    "in_doubt": ("done", "not-done", "abandon"),
    "expired": ("retry", "abandon"),
    "stuck": ("retry", "abandon"),
    "transaction": (),  # Only its orchestrator can move it.
    "failed": ("retry", "abandon"),
    "paused": ("retry", "abandon"),
}


class Need(Struct, kw_only=True):
    """Something that only a person can settle."""

    kind: NeedKind
    id: str
    """Differs for each request, each try of an effect and each attempt that stops."""
    cause: str
    since: float
    commands: list[str]
    """Each of these settles it, one way or another."""
    step: str = ""
    expires_at: float = 0
    arguments: str = ""
    key: str = ""
    """With `arguments`, what to look up for an effect in doubt."""
    record: Record[Any] | None = None
    """The request or the intent, unless it is withheld."""
    withheld: str = ""
    """Why what it holds may not be shown."""
    useless: tuple[Action, ...] = ()

    @property
    def actions(self) -> tuple[Action, ...]:
        """The ways to settle it."""
        unseen = ("approve", "answer") if self.withheld else ()
        return tuple(
            action for action in ACTIONS[self.kind] if action not in (*unseen, *self.useless)
        )


class Standing(Struct, kw_only=True):
    row: RunRow
    status: str
    reason: str
    message: str
    remedy: str = ""
    steps: int
    active: float
    """When it ended, or else when anything was last recorded of it."""
    holder: holders.Life | Literal[""] = ""
    """Only a running run has one."""
    needs: list[Need] = []
    waiting_for: list[str] = []
    """The names of the values and approvals, the questions, and `sleep`."""
    due: str = ""
    """Why `resume --due` would start it now."""
    due_at: float = 0
    """Or when it will, if nothing comes sooner."""


def standing_of(
    row: RunRow,
    fold: RunFold,
    advice: Advice,
    now: float,
    observer: Actor,
    ask: holders.AskGitHub | None,
    disclosure: Disclosure,
    hindrance: RunPausedError | None,
) -> Standing:
    """`hindrance` is what another attempt would pause for, before it had recorded anything."""
    state = row.state
    found = Standing(
        row=row,
        status=state.status,
        reason=state.reason,
        message=without_words(row.name, state) if disclosure.hides_last(state) else state.message,
        steps=state.steps if state.status in ENDED else fold.steps,
        active=row.updated if state.status in ENDED else max(row.updated, fold.active),
    )
    if state.status not in ENDED:
        _Reading(found, fold, advice, now, observer, disclosure).fill_in(ask, hindrance)
    return found


class _Reading:
    def __init__(
        self,
        found: Standing,
        fold: RunFold,
        advice: Advice,
        now: float,
        observer: Actor,
        disclosure: Disclosure,
    ) -> None:
        self._withheld = disclosure.withheld
        self._found, self._fold, self._advice = found, fold, advice
        self._state, self._now, self._observer = found.row.state, now, observer
        self._passed = waits.passed_by(fold)
        self._waits = [r for r in fold.waiting() if r.step not in self._passed]
        self._open = [r for r in self._waits if not waits.is_over(fold, r, now)]

    def fill_in(self, ask: holders.AskGitHub | None, hindrance: RunPausedError | None) -> None:
        found, state = self._found, self._state
        if state.status == "running":
            silent = self._now - max(found.row.updated, self._fold.heard)
            found.holder = holders.life(state.holder, found.row.actor, self._observer, silent, ask)
            if any(holders.is_at_work(r.payload) for r in self._fold.intents.values()):
                found.holder = "alive"
        if hindrance and found.holder in ("", "gone") and not self._is_tried_by_workflow():
            self._hold_back(hindrance)
            return
        found.waiting_for = [self._name(record) for record in self._open]
        found.needs = [*self._doubts(), *self._requests()]
        cause = self._cause_to_go_on()
        if cause:
            self._schedule(cause)
        elif ends := [r.payload.expires_at for r in self._open if r.payload.wait != "approval"]:
            found.due_at = min(filter(None, ends), default=0) * (state.reason in WAITS)
        self._word(cause)
        # An erasure may have taken the wait at whose end the run would have gone on.
        is_erased = state.erasures and state.worker
        is_stranded = is_erased and state.reason == "waiting" and not self._waits
        if cause or state.status == "running" or (state.reason in ROUTINE and not is_stranded):
            return
        if state.series.startswith(TRANSACTIONS) and state.reason != "approval":
            found.needs.append(self._of_run("transaction"))
        elif not found.needs:
            found.needs = [self._of_run("failed" if state.status == "failed" else "paused")]

    def _is_tried_by_workflow(self) -> bool:
        """Its next job takes up the proposals again, and their cause may have been mended."""
        return bool(self._fold.origin and (self._fold.retry or self._found.holder))

    def _hold_back(self, hindrance: RunPausedError) -> None:
        """No answer would help, nor would starting it anywhere else, so neither is offered."""
        found = self._found
        is_told = found.reason == hindrance.reason and LEFT_OUT not in found.message
        found.message = found.message if is_told else hindrance.message
        found.reason, found.remedy = hindrance.reason, hindrance.remedy
        need = self._of_run("paused")
        if not self._fold.origin:
            need.useless, need.commands = ("retry",), need.commands[1:]
        found.needs = [*self._doubts(), need]

    # What it needs.

    def _doubts(self) -> Iterator[Need]:
        for record in filter(self._is_in_doubt, self._fold.intents.values()):
            intent, withheld = record.payload, self._withheld(record)
            why = "It began, and has no result."
            if intent.stopped:
                why = f"It failed. {LEFT_OUT}" if withheld else f"It failed with {intent.stopped}"
            if self._found.holder != "gone" and not holders.is_dead(record, self._observer):
                why += " Its process cannot be seen from here, and may still be performing it."
            yield Need(
                kind="in_doubt",
                id=try_of(intent),
                cause=f"The effect {record.step!r} is in doubt. {why}",
                since=record.header.time,
                commands=self._advice.answers(record),
                step=record.step,
                arguments="" if withheld else intent.shown,
                key=intent.key,
                record=None if withheld else record,
                withheld=withheld,
            )

    def _is_in_doubt(self, record: Record[Intent]) -> bool:
        if holders.is_at_work(record.payload):
            return False
        if self._state.reason == "unavailable" and record.step in self._fold.proposals:
            return False  # Its service was down. The next `apply` asks it, or safely repeats it.
        holder = self._found.holder
        if holder == "alive":  # It may try the effect again, or is performing it now.
            return False
        is_late = holder != "unknown" or record.payload.deadline <= self._now
        return is_late or holders.is_dead(record, self._observer)

    def _requests(self) -> Iterator[Need]:
        for record in self._open:
            request = record.payload
            if request.wait not in ("approval", "question"):
                continue
            need = Need(
                kind="approval",
                id=approvals.approval_id(record),
                cause=f"{record.step!r} needs approval by {iso(request.expires_at)}.",
                since=record.header.time,
                commands=approvals.commands(self._advice, record),
                step=record.step,
                expires_at=request.expires_at,
                withheld=self._withheld(record),
            )
            need.record = None if need.withheld else record
            if request.wait == "question" and need.withheld:
                need.kind, need.cause = "question", f"It asks a question. {LEFT_OUT}"
                need.commands = [self._advice.command("resolve", "--abandon")]
            elif request.wait == "question":
                need.kind, need.cause = "question", f"It asks {loads(request.action)!r}."
            elif request.expires_at <= self._now:
                need.kind, need.commands = "expired", self._ways_out()
                need.cause = (
                    f"The request to approve {record.step!r} expired at "
                    f"{iso(request.expires_at)}. Another attempt asks again."
                )
            elif need.withheld:
                need.cause += (
                    f" What it asks is withheld, and so cannot be approved. {need.withheld}"
                )
                need.commands = [line for line in need.commands if "--reject" in line]
            if not (need.kind == "expired" and self._fold.retry):
                yield need

    def _of_run(self, kind: NeedKind, cause: str = "") -> Need:
        row, restarts = self._found.row, [record.salt for record in self._fold.restarts]
        about = f"{row.name} {row.state.epoch} {row.updated} {restarts}"
        return Need(
            kind=kind,
            id=sha256(about.encode()).hexdigest()[:8],
            cause=cause or self._found.message,
            since=self._found.active,
            commands=self._ways_out() if ACTIONS[kind] else [],
        )

    def _ways_out(self) -> list[str]:
        return [self._advice.command("resolve", way) for way in ("--retry", "--abandon")]

    # Whether it can go on.

    def _cause_to_go_on(self) -> str:
        found, state = self._found, self._state
        if found.holder == "alive":
            return ""
        if retry := self._fold.retry:
            return f"{retry.payload.by!r} asked for another attempt"
        if state.status == "running":
            return "its holder is gone" if found.holder == "gone" else ""
        # As after a kill, an effect's probe may settle its doubt with nobody's help.
        if state.reason in RETRIED and state.message != CTRL_C:
            return "it was interrupted" if state.reason == "interrupted" else "a service was down"
        if any(need.kind == "in_doubt" for need in found.needs):
            return ""
        if state.reason == "redo":
            return "its work is to be done again"
        over = [record for record in self._waits if record not in self._open]
        if over and state.reason in WAITS:
            sent = waits.arrived(self._fold, over[0])
            return (
                f"{sent.payload.by!r} has sent what it waits for" if sent else "its time has come"
            )
        return next(self._settlements(), "")

    def _settlements(self) -> Iterator[str]:
        """What people have said that no attempt has heard yet."""
        fold, paused_at = self._fold, self._state.head[0]
        for step, record in fold.approvals.items():
            request, is_new = record.payload, record.header.position > paused_at
            # A read-only job's pause reaches the store late, perhaps after the answer.
            is_unused = request.answer == "approved" and not (request.used or step in self._passed)
            is_news = is_new or (is_unused and self._state.reason == "approval")
            if request.answer in ("approved", "rejected") and is_news:
                yield f"{request.by!r} has {request.answer} {step!r}"
        for step, result in fold.results.items():
            if result.payload.settled_by and result.header.position > paused_at:
                how = result.payload.undone or "done"
                yield f"{result.payload.settled_by!r} has settled {step!r} as {how}"
        for trace in fold.traces:
            if trace.payload.by and trace.header.position > paused_at:
                yield f"{trace.payload.by!r} has settled {trace.step!r} as {trace.payload.reason}"
        for (name, what), note in fold.notes.items():
            if name == "accepted" and note.header.position > paused_at:
                yield f"{what!r} has been accepted"

    def _schedule(self, cause: str) -> None:
        found, fold = self._found, self._fold
        tries = len(fold.restarts)
        last = fold.restarts[-1] if tries else None
        at = last.header.time + BACKOFF[min(tries, len(BACKOFF) - 1)] if last else 0
        if tries < len(BACKOFF):
            found.due, found.due_at = (cause, 0) if at <= self._now else ("", at)
        elif last and (at <= self._now or found.row.updated > last.header.time):
            why = f"It was started {tries} times, because {cause}, and made no progress."
            is_settled = self._state.reason in (*WAITS, "in_doubt")
            then = "" if is_settled else found.message
            found.needs.append(self._of_run("stuck", f"{why} {then}".strip()))

    # In words.

    def _word(self, cause: str) -> None:
        found, state, advice = self._found, self._state, self._advice
        subject = f"The run {found.row.name!r}"
        stands = f"{subject} {_RUNNING.get(found.holder, f'is {state.status}')}."
        if found.holder == "gone" and self._may_be_left_open():
            stands = f"{subject} was cut off, or its script has ended without `--finish`."
        found.remedy = state.remedy or advice.resume()
        if found.holder:
            found.message = stands
            found.remedy = advice.resume(_MAKE_SURE if found.holder == "unknown" else "")
        first = found.needs[0] if found.needs else None
        is_waiting = found.holder or state.reason in (*WAITS, "in_doubt")
        if first and (is_waiting or first.kind == "stuck"):
            self._word_need(first, stands)
        elif rejection := self._rejection():
            self._word_rejection(rejection, stands)
        elif found.holder == "alive":
            found.remedy = ""  # Starting it again would take it over.
        elif found.holder:
            found.message += self._news()
        elif cause and state.reason not in (*RETRIED, "redo"):
            found.message, found.remedy = f"{subject} can go on: {cause}.", advice.resume()
        elif self._open and state.reason in WAITS:
            found.message = f"{subject} is paused: {waits.describe(self._open[0].payload)}"
            found.remedy = advice.resume(approvals.how_to_end(advice, self._open[0]))
        elif state.status == "failed":
            self._word_failure(first)

    def _may_be_left_open(self) -> bool:
        """Nobody sees a script's exit status."""
        return not self._fold.intents and any(name == "script" for name, _ in self._fold.notes)

    def _name(self, wait: Record[Approval]) -> str:
        kind = wait.payload.wait
        if kind == "approval":
            return path_of(wait.step)
        if kind == "question" and self._withheld(wait):
            return "a question"
        return kind if kind == "sleep" else str(loads(wait.payload.action))

    def _news(self) -> str:
        return "".join(f" Since then, {said}." for said in islice(self._settlements(), 1))

    def _word_failure(self, need: Need | None) -> None:
        found, advice = self._found, self._advice
        if news := self._news():
            found.message = found.message.removesuffix(".") + f".{news}"
        if need:
            what = "is in doubt" if need.kind == "in_doubt" else "waits for a person"
            found.remedy = advice.resume(f"{need.step!r} {what}. {_ways(need)}")
        elif not news and (step := self._settled_without_result()):
            got = f"The code got None from {step!r}, which was settled without a result."
            found.remedy = advice.resume(f"{got} {advice.give_result(step)}")

    def _word_need(self, need: Need, stands: str) -> None:
        found, state = self._found, self._state
        if (
            state.reason == "in_doubt"
            and need.id in state.remedy
            and found.message == state.message
        ):
            return  # An attempt says more of a doubt, such as what its probe answered.
        found.message = f"{stands} {need.cause}"
        ask = _ways(need)
        found.remedy = ask if found.holder == "alive" else self._advice.resume(ask)

    def _rejection(self) -> Record[Approval] | None:
        """The one that the run has ended on, or has yet to hear."""
        state = self._state
        has_ended_it = state.status == "failed" and ApprovalRejectedError.__name__ in state.message
        is_unheard = state.reason == "approval" and not state.series.startswith(TRANSACTIONS)
        for record in reversed(self._fold.approvals.values()):
            is_new = is_unheard and record.header.position > state.head[0]
            # `apply` leaves a rejected proposal out, and goes on.
            is_new &= record.step.rpartition("/")[0] not in self._fold.proposals
            if record.payload.answer == "rejected" and (has_ended_it or is_new):
                return record
        return None

    def _word_rejection(self, record: Record[Approval], stands: str) -> None:
        found, advice = self._found, self._advice
        found.remedy = (
            "A rejection holds for every attempt. To give the run up, so that a new one can ask:\n"
            f"  {advice.command('resolve', '--abandon')}"
        )
        if found.status != "failed":
            found.message = f"{stands} {record.payload.by!r} has rejected {record.step!r}."
            found.remedy += "\nIf its code handles a rejection, start it again instead."

    def _settled_without_result(self) -> str:
        results = reversed(self._fold.results.items())
        by_hand = ((s, r) for s, r in results if r.payload.settled_by not in ("", "probe"))
        return next((step for step, record in by_hand if record.payload.value == NULL), "")


def _ways(need: Need) -> str:
    choices = "".join(f"\n  {command}" for command in need.commands)
    return f"Settle it with{' one of' * (len(need.commands) > 1)}:{choices}"
