"""All of a store's runs: opening one, listing them, and what people settle from outside."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

from msgspec import Struct

from stateward._observe import telemetry
from stateward._util.clock import timestamp
from stateward._util.redact import storable
from stateward.config import Config
from stateward.errors import (
    InvalidInputError,
    StateAccessDeniedError,
    StateConflictError,
    StateNotFoundError,
)
from stateward.log.acting import only_if
from stateward.log.records import Approval, Event, Record, Restart, Sent, WaitKind
from stateward.memory.client import GovernedStateClient, default_caller
from stateward.memory.gate import Gate
from stateward.memory.index import RunRow
from stateward.memory.types import AgentContext
from stateward.runs import approvals, jobs, origins, rewind, unapplied, waits
from stateward.runs.advice import Advice
from stateward.runs.attempt import Attempt
from stateward.runs.disclosure import Disclosure, Purpose
from stateward.runs.fold import RunFold
from stateward.runs.glances import Glances, with_history
from stateward.runs.holders import AskGitHub
from stateward.runs.ids import first_id, path_of
from stateward.runs.kinds import EffectKind
from stateward.runs.lease import require_runnable
from stateward.runs.results import secrets_of
from stateward.runs.retention import ENDED
from stateward.runs.rules import Replay, Share
from stateward.runs.settling import Settling
from stateward.runs.standing import Standing, standing_of
from stateward.runs.steps import Steps
from stateward.values import check_name, dumps


class Opening(Struct, kw_only=True):
    """How to open a run. Exactly one of `name` and `series` is given."""

    name: str | None = None
    series: str | None = None
    resume_from: str | None = None
    deadline: float | None = None
    lineage: Literal["step", "run"] = "step"
    args: Sequence[str] = ()
    command: Callable[[str], str] | None = None
    """Given the run's id, the command line that continues it."""
    share: Share = "all"
    """A script's commands carry on their job's attempt, rather than each begin one."""
    of_job: bool = True
    """False if starting this workflow job again would not continue the run."""
    finish: bool = True
    """False leaves the run open at a normal exit."""
    process: int | None = None
    """The process whose end leaves the run without a holder. By default this one, if `finish`."""
    attempt: Attempt | None = None
    """The run, if the caller has read it already."""


class Runs:
    url: str
    config: Config
    """With `url`, it says which files and variables are the store's, to keep them from an agent."""

    def __init__(
        self,
        gate: Gate,
        memory: GovernedStateClient,
        kinds: Callable[[str], EffectKind],
        interval: float = 0,
        resume_from: str = "",
        archive: "Callable[[], AbstractContextManager[Runs]] | None" = None,
    ) -> None:
        self.gate = gate
        self.memory = memory
        self.kinds = kinds
        self.options = ""
        """What a suggested command needs in order to reach this store."""
        self.ask_github: AskGitHub | None = None
        """Without it, a holder in another workflow run is known only by its heartbeat."""
        self._interval = interval
        self._resume_from = resume_from
        self._archive = archive
        self.glances = Glances(gate)

    def begin(self, opening: Opening) -> Steps:
        if (opening.name is None) == (opening.series is None):
            raise InvalidInputError(
                "Name either a run or a series, as in --run ID or --series NAME."
            )
        self.gate.catch_up()
        name = self.name_for(opening.name, opening.series)
        attempt = opening.attempt or Attempt(self.gate, name, interval=self._interval)
        attempt.series = opening.series or ""
        attempt.command = storable(opening.command(name)) if opening.command else ""
        usual = os.getpid() if opening.finish else 0
        attempt.lease.keep(usual if opening.process is None else opening.process)
        step = "" if opening.share == "script" else None
        if opening.of_job:
            jobs.require_own(attempt, step)
            attempt.origin = origins.here(attempt)
        found = attempt.found
        if found:
            require_runnable(name, found.state)
        else:
            telemetry.logger("runs").info("Nothing is saved for the run %r. Starting it.", name)
        rewinding = self._rewinding(attempt, opening.resume_from)
        advice, journal = self.advice(attempt), attempt.log.journal
        pause = unapplied.cut_off(
            attempt.main, attempt.fold, advice, journal.in_order() if journal else ()
        )
        if attempt.writer.trusted and not rewinding:
            pause = pause or unapplied.hindrance(attempt.main, attempt.fold, advice)
        if pause:
            raise pause
        finished = bool(found and found.state.status == "finished" and not rewinding)
        if rewinding:
            rewinding()  # A wrong pointer is refused before any running attempt is fenced.
            attempt.lease.take()
            attempt.writer.commit(rewinding)
        elif not finished and not (
            attempt.lease.join() if opening.share == "script" else attempt.lease.postpone()
        ):
            attempt.lease.take()
        if opening.of_job and not finished:
            jobs.sign(attempt, step)
        deadline = opening.deadline
        if deadline is None and (written := os.environ.get("STATEWARD_DEADLINE")):
            deadline = timestamp(written, "STATEWARD_DEADLINE")
        replay = Replay(attempt.fold, opening.share, finished=finished and opening.share != "any")
        return Steps(attempt, advice, replay, deadline, opening.lineage == "run")

    def steps(self, attempt: Attempt) -> Steps:
        """For a caller that has taken the lease, and performs what the run's record asks for."""
        return Steps(attempt, self.advice(attempt), Replay(attempt.fold, "any"))

    def advice(self, attempt: Attempt) -> Advice:
        command = attempt.command or (attempt.found.state.command if attempt.found else "")
        return Advice(attempt.name, self.options, command)

    def how_to_resume(self, name: str) -> str:
        """Reads only `main`, as this process last saw it."""
        with self.gate.main.lock:
            row = self.gate.index.run(name)
        return Advice(name, self.options, row.state.command if row else "").resume()

    def name_for(self, name: str | None, series: str | None, *, new: bool = True) -> str:
        """A series stands for its unfinished run, or else a new one; without `new`, its newest."""
        if series is None:
            return check_name(name, "run id")
        with self.gate.main.lock:
            index = self.gate.index
            newest = index.newest_of(check_name(series, "series"))
            if newest and not (new and newest.state.status in ENDED):
                return newest.name
            if not new:
                raise StateNotFoundError(f"There is no series {series!r}.")
            last = newest.name.rpartition("-")[2] if newest else ""
            number = int(last) + 1 if last.isdecimal() else 1
            while index.run(f"{series}-{number}"):
                number += 1
        return check_name(f"{series}-{number}", "run id")

    def _rewinding(
        self, attempt: Attempt, asked: str | None
    ) -> Callable[[], list[Record[Any]]] | None:
        pointer = (asked or os.environ.get("STATEWARD_RESUME_FROM") or self._resume_from).strip()
        if pointer.lower() in ("", "latest"):
            return None
        if origin := rewind.parse_seed(pointer):
            if attempt.fold.checkpoints or attempt.fold.results:
                return None  # It was seeded by its first attempt.
            records = self._seed(attempt, *origin)
            return lambda: records
        if not asked and not attempt.fold.results:
            return None  # A setting applies to every run, new ones too.
        return lambda: rewind.redo(attempt, pointer, str(attempt.log.actor))

    def _seed(self, attempt: Attempt, other: str, number: int | None) -> list[Record[Any]]:
        try:
            return rewind.seed(attempt, self.read(other), number)
        except StateNotFoundError:
            if not self._archive:
                raise
        with self._archive() as archive:
            return rewind.seed(attempt, archive.read(other), number)

    def finished(self, attempt: Attempt) -> None:
        """Copies the run to the archive, if there is one."""
        if not self._archive or not attempt.writer.trusted:
            return
        keep = attempt.fold.judge()
        with self._archive() as archive:
            archive.gate.catch_up()
            copy = Attempt(archive.gate, attempt.name)
            copy.series, copy.command = attempt.series, attempt.command
            copy.lease.take(upkeep=True)
            for ref, record in attempt.fold.attachments.items():
                if ref not in copy.fold.attachments:
                    copy.writer.attach(attempt.fetch(ref), record.step, ref)
            for commit in attempt.stream.history():
                for record in commit.records:
                    if record.kind not in ("attempt", "attachment") and keep(record) == "live":
                        copy.writer.mention(record)
            copy.lease.close("finished")

    # From outside.

    def rows(
        self, *, status: str = "", series: str = "", limit: int = -1, offset: int = 0
    ) -> list[RunRow]:
        self.gate.catch_up()
        with self.gate.main.lock:
            return self.gate.index.runs(status=status, series=series, limit=limit, offset=offset)

    def row(self, name: str) -> RunRow:
        self.gate.catch_up()
        with self.gate.main.lock:
            if row := self.gate.index.run(check_name(name, "run id")):
                return row
        raise StateNotFoundError(f"There is no run {name!r}. `stateward runs` lists them.")

    def read(self, name: str) -> Attempt:
        """The run as it stands, without touching it."""
        return Attempt(self.gate, self.row(name).name)

    def settle(self, name: str, by: str = "") -> Settling:
        """For what a person says of the run's calls."""
        attempt, by = self._for_operator(name, by, "Settling a call")
        row = attempt.found
        assert row
        return Settling(attempt, by, lambda: self.standing(row, attempt.fold).holder == "alive")

    def answer(
        self,
        name: str,
        request: str = "",
        *,
        approved: bool,
        by: str = "",
        comment: str = "",
        context: AgentContext | None = None,
    ) -> Record[Approval]:
        attempt, by = self._for_operator(name, by, "An answer to an approval")
        require_open(attempt, "abandoned")
        with self._if_shown(attempt, "approval", request, context) if approved else nullcontext():
            return approvals.answer(attempt, request, approved, by, storable(comment))

    def send(self, name: str, what: str, value: Any, *, by: str = "") -> None:
        """The value is kept until a wait for `what` takes it."""
        attempt, by = self._for_operator(name, by, "Sending a value")
        require_open(attempt, *ENDED)
        sent = Sent(check_name(what, "value's name"), dumps(value, secrets_of(attempt.log)), by)
        attempt.stream.append(lambda: [attempt.make(sent)])

    def reply(
        self,
        name: str,
        answer: Any,
        request: str = "",
        *,
        by: str = "",
        context: AgentContext | None = None,
    ) -> str:
        """Answers a question, and returns it. `request` can be left out if only one is open."""
        attempt, by = self._for_operator(name, by, "An answer to a question")
        require_open(attempt, *ENDED)
        with self._if_shown(attempt, "question", request, context):
            return waits.reply(attempt, request, dumps(answer, secrets_of(attempt.log)), by)

    def _if_shown(
        self, attempt: Attempt, wait: WaitKind, request: str, context: AgentContext | None
    ) -> AbstractContextManager[None]:
        """Refuses an answer to what is withheld, since nobody can agree to what they cannot see."""
        row, fold = attempt.found, with_history(attempt).fold
        assert row

        def check() -> None:
            shown = self.disclosure(row, fold, "request", context)
            for record in fold.waiting():
                names = ("", approvals.approval_id(record), record.step, path_of(record.step))
                is_meant = record.payload.wait == wait and request in names
                if is_meant and (why := shown.withheld(record)):
                    redo = self.advice(attempt).command("resolve", "--redo", "start")
                    raise StateAccessDeniedError(
                        f"What the run {row.name!r} asks is withheld, so nothing was done. {why}\n"
                        "If the fact is kept to some readers, answer as one of them, with --agent. "
                        f"If it is no longer valid, have the run work it out again:\n  {redo}"
                    )

        return only_if(attempt.stream.name, check)

    def retry(self, name: str, *, by: str = "") -> None:
        """Makes the run due, so that `resume --due` starts it."""
        attempt, by = self._for_operator(name, by, "Asking for another attempt")
        require_open(attempt, *ENDED)
        attempt.stream.append(lambda: [attempt.make(Restart("a person asked for it", by))])

    def standing(
        self,
        row: RunRow,
        fold: RunFold | None = None,
        context: AgentContext | None = None,
        purpose: Purpose = "words",
    ) -> Standing:
        """How the run stands now. Without its `fold`, a run that has not ended is read."""
        if fold is None:
            fold = RunFold() if row.state.status in ENDED else self.glances.fold(row)
        advice = Advice(row.name, self.options, row.state.command)
        log, shown = self.gate.log, self.disclosure(row, fold, purpose, context)
        main, now = self.gate.main, log.clock.now()
        held = unapplied.cut_off(main, fold, advice) or unapplied.hindrance(main, fold, advice)
        return standing_of(row, fold, advice, now, log.actor, self.ask_github, shown, held)

    def disclosure(
        self, row: RunRow, fold: RunFold, purpose: Purpose, context: AgentContext | None
    ) -> Disclosure:
        """Without a `context`, the caller is whoever the environment names."""
        return Disclosure(self.gate, context or default_caller(), fold, row.actor, purpose)

    def redo(self, name: str, pointer: str, *, by: str = "") -> None:
        attempt, by = self.read(name), storable(by or str(self.gate.log.actor))
        rewind.redo(attempt, pointer, by)
        attempt.lease.take(reason="redo")
        attempt.writer.commit(lambda: rewind.redo(attempt, pointer, by))
        message = f"The run {name!r} will work again from {pointer!r}."
        attempt.lease.close("paused", "redo", message, self.advice(attempt).resume())

    def accept(self, name: str, what: str, *, by: str = "") -> str:
        """Lets the run go on with another commit, or with a step that cannot be wholly replayed."""
        attempt, by = self._for_operator(name, by, "Accepting")
        steps = [*attempt.fold.results, *attempt.fold.progress]
        if re.fullmatch("[0-9a-fA-F]{7,64}", what) and first_id(what) not in steps:
            what = what.lower()
        else:
            what = rewind.find_step(attempt, what, steps)
        attempt.stream.append(lambda: [attempt.make(Event("accepted", dumps({"by": by})), what)])
        return what

    def reopen(self, name: str, *, by: str = "") -> None:
        """Lets a finished run do new work."""
        attempt, by = self._for_operator(name, by, "Reopening a run")
        if attempt.found and attempt.found.state.status != "finished":
            raise StateConflictError(f"The run {name!r} has not finished, so it is not reopened.")
        attempt.lease.take(reason="reopened")
        attempt.lease.close(
            "paused", "reopened", f"Reopened by {by}.", self.advice(attempt).resume()
        )

    def abandon(self, name: str, *, by: str = "") -> None:
        """Ends a run for good, so that its series can start a new one."""
        attempt, by = self._for_operator(name, by, "Abandoning a run")
        attempt.lease.take(upkeep=True)
        attempt.lease.close("abandoned", "abandoned", f"Abandoned by {by}.")

    def _for_operator(self, name: str, by: str, what: str) -> tuple[Attempt, str]:
        self.gate.log.require_writable(what)
        return self.read(name), storable(by or str(self.gate.log.actor))


def require_open(attempt: Attempt, *ended: str) -> None:
    if attempt.found and (status := attempt.found.state.status) in ended:
        raise StateConflictError(f"The run {attempt.name!r} is {status}. Nothing was changed.")
