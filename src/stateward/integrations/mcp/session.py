"""The tools, for a client that is not trusted.

The session remembers what the client was given. A revocation of any of that reaches its later
writes, so a fact cannot be laundered. Each write requires the generation that was read,
so a parallel write is not lost.
A run is opened only for checkpoints, or when it is named: parallel jobs that only use memory
then have nothing to fight over.
"""

import os
from collections import ChainMap
from itertools import islice
from typing import Annotated, Any

from msgspec import Meta, Struct

from stateward.engine import Engine
from stateward.errors import (
    RunPausedError,
    StateAccessDeniedError,
    StateConflictError,
    StateExpiredError,
    StateNotFoundError,
    StateSourceInvalidError,
    StatewardError,
)
from stateward.log.records import Pin
from stateward.memory import session
from stateward.memory.client import finder
from stateward.memory.recheck import Rechecker
from stateward.memory.search.briefing import brief
from stateward.memory.survey import Survey
from stateward.memory.types import AgentContext, Finding, GovernedState, StateMetadata
from stateward.memory.validators import outside_workspace
from stateward.runs.exposure import exposure_of
from stateward.runs.glances import with_history
from stateward.runs.internal import InternalRun
from stateward.runs.manager import Opening
from stateward.values import check_name, to_json

_LISTED = ("released", "held", "unconfirmed")
_LONGEST_HIT = 2000
_MOST_CLIENTS = 1000

Value = str | int | float | bool | list[Any] | dict[str, Any] | None
Generation = Annotated[int, Meta(ge=0, description="By default, the generation that you loaded.")]
_Source = Annotated[
    str,
    Meta(
        description="Where the value came from. With file:PATH, github-issue:OWNER/REPO#N or "
        "github-pr:OWNER/REPO#N it is withheld once that changes. By default, this run."
    ),
]
_Cites = Annotated[
    list[str],
    Meta(
        description="The files, folders or lines that it is about, such as src/app.py#L10-L24, "
        "from the repository's top. It is withheld once they change."
    ),
]


class Call(Struct, forbid_unknown_fields=True):
    """A tool's arguments. The name and docstring of each subclass are what the model reads."""


class Save(Call):
    """Remember a value for later runs. To replace a key's value, load it first."""

    key: str
    value: Value
    source: _Source = ""
    ttl: Annotated[str, Meta(description="When to forget it, such as 12h or 30d.")] = ""
    tags: list[str] = []
    cites: _Cites = []
    derived_from: Annotated[
        list[str],
        Meta(description="Keys that it was worked out from. It is withheld once they change."),
    ] = []
    if_generation: Generation | None = None


class Load(Call):
    """Read a remembered value. One that has expired or lost its source is refused."""

    key: str


class Delete(Call):
    """Forget a key that you have loaded."""

    key: str
    if_generation: Generation | None = None


class Recheck(Call):
    """Show values that are withheld because something changed, with a diff. They are unverified:
    for each, `confirm` it, `save` a correction, or `delete` it."""

    key: str = ""
    prefix: str = ""
    limit: Annotated[int, Meta(ge=1, le=100)] = 10


class Confirm(Call):
    """Say that a value which you have rechecked still holds. Give `cites` only to cite anew."""

    key: str
    cites: _Cites = []
    if_generation: Generation | None = None


class Withdraw(Call):
    """Forget a value that was never true. All that was saved after loading it is withheld for good,
    and if you have loaded it, you can save no more. For one that is only outdated, use `delete`."""

    key: str
    reason: str = ""


class Search(Call):
    """Find the remembered values that fit a question or some words, the best first."""

    query: str
    prefix: str = ""
    limit: Annotated[int, Meta(ge=1, le=50)] = 5


class Brief(Call):
    """Get the notes that matter most for your task, or for the files that you will work on."""

    task: str = ""
    files: list[str] = []
    budget: Annotated[int, Meta(ge=100, le=100_000, description="In tokens.")] = 2000
    prefix: str = ""


class List(Call):
    """List the remembered keys, without their values. For more, pass `next` as `after`."""

    prefix: str = ""
    after: str = ""
    limit: Annotated[int, Meta(ge=1, le=1000)] = 200
    all: Annotated[bool, Meta(description="Withheld keys too, each with its status.")] = False


class Explain(Call):
    """Say where a key's value came from, and why it is or is not released."""

    key: str


class Checkpoint(Call):
    """Save how far you are, so that an interrupted task can go on. Set `done` when it is over."""

    value: Value = None
    done: bool = False


class Resume(Call):
    """Get the last checkpoint of an interrupted task, if there is one. Call this first."""


CALLS = {kind.__name__.lower(): kind for kind in Call.__subclasses__()}


class Session:
    """Give at most one of `run` and `series`. Make one call at a time."""

    def __init__(
        self, engine: Engine, caller: AgentContext, run: str | None, series: str | None
    ) -> None:
        self._engine, self._memory = engine, engine.memory
        self._named, self._series = run, None if run else series or "mcp"
        check_name(run or self._series, "run id or series")
        self._caller = AgentContext(caller.agent, caller.session or run or "")
        self._session = session.Session(engine.gate, run or "")
        self._given, self._recorded = self._session.seen, 0
        self._generations: dict[str, int] = {}
        self._clients: dict[str, dict[str, int]] = {}
        """The generations that each has loaded. The one that called last comes last."""
        self._loaded_by_any: dict[str, int] = {}
        self._run: InternalRun | None = None
        self._recalled = False
        job = [os.environ.get(name) for name in ("GITHUB_REPOSITORY", "GITHUB_RUN_ID")]
        self._source = f"github-run:{job[0]}/{job[1]}" if all(job) else f"mcp:{run or _random()}"

    @property
    def seen(self) -> dict[Pin, None]:
        return self._given

    def take_written(self) -> list[Pin]:
        """What the client has saved since this was last called."""
        written, self._session.written = self._session.written, []
        return written

    def turn_to(self, client: str) -> None:
        """One client's load is no leave for another to write. One with no id has loaded nothing.

        Lineage stays shared, since some clients connect anew for each call.
        """
        self._generations = self._clients.pop(client, {})
        if client:
            self._clients[client] = self._generations
        if len(self._clients) > _MOST_CLIENTS:
            del self._clients[next(iter(self._clients))]

    def call(self, call: Call) -> dict[str, Any]:
        self._recall()
        loaded = dict(self._generations)
        with self._session.active():
            result: dict[str, Any] = getattr(self, f"_{type(call).__name__.lower()}")(call)
        try:
            self._record()
        except StatewardError:
            # The client gets the error instead, so it has seen none of them.
            for pin in list(self._given)[self._recorded :]:
                del self._given[pin]
            self._generations.clear()
            self._generations.update(loaded)
            raise
        self._loaded_by_any.update(self._generations.items() - loaded.items())
        return result

    def close(self) -> None:
        self._leave(finish=False)

    def _save(self, call: Save) -> dict[str, Any]:
        loaded = ChainMap(self._generations, self._loaded_by_any)
        parents = [
            GovernedState(key, None, StateMetadata("", loaded.get(key, 0)))
            for key in call.derived_from
        ]
        expected = self._expected(call.key, call.if_generation)
        try:
            state = self._memory.put(
                call.key,
                call.value,
                source=_allowed(call.source or self._source),
                ttl=call.ttl or None,
                tags=call.tags,
                derived_from=parents,
                cites=call.cites,
                if_generation=expected,
                context=self._caller,
            )
        except StateConflictError as error:
            how = "The tool `load` reads it, and gives the generation to pass as `if_generation`."
            raise StateConflictError(f"{error} {how}") from error
        generation = self._generations[call.key] = state.metadata.generation_id
        saved = {"key": call.key, "generation": generation, "source": state.metadata.source_id}
        other = self._memory.repeated(call.key, call.value, context=self._caller)
        return saved | ({"nearly_repeats": other} if other else {})

    def _load(self, call: Load) -> dict[str, Any]:
        key, gate = check_name(call.key, "key"), self._engine.gate
        gate.catch_up()
        with gate.main.lock:
            seen = gate.index.current(key)
        try:
            state = self._memory.release_state_for_use(key, self._caller)
        except StateNotFoundError:
            self._generations[key] = 0
            return {"key": key, "found": False}
        except (StateExpiredError, StateSourceInvalidError):
            # It has been told that the value is void, and so may replace that one.
            self._generations[key] = seen.generation if seen else 0
            raise
        about = state.metadata
        self._generations[key] = about.generation_id
        found = {"key": key, "found": True, "value": state.value, "stale": about.is_stale}
        found |= {"cites": about.cites} if about.cites else {}
        return found | {"generation": about.generation_id, "source": about.source_id}

    def _delete(self, call: Delete) -> dict[str, Any]:
        expected = self._expected(call.key, call.if_generation)
        self._memory.delete(call.key, if_generation=expected, context=self._caller)
        self._generations[call.key] = 0
        return {"key": call.key, "deleted": True}

    def _recheck(self, call: Recheck) -> dict[str, Any]:
        rechecker = Rechecker(self._engine.gate, self._caller)
        if call.key:
            found = rechecker.one(check_name(call.key, "key"))
        else:
            prefix = call.prefix and check_name(call.prefix, "prefix")
            found = list(islice(rechecker.all(prefix), call.limit))
        self._generations.update((each.key, each.generation) for each in found)
        return {"needs_recheck": found}

    def _confirm(self, call: Confirm) -> dict[str, Any]:
        key, expected = call.key, self._generations.get(call.key)
        expected = expected if call.if_generation is None else call.if_generation
        about = self._memory.confirm(
            key, cites=call.cites or None, if_generation=expected, context=self._caller
        ).metadata
        self._generations[key] = about.generation_id
        return {"key": key, "generation": about.generation_id, "cites": about.cites}

    def _withdraw(self, call: Withdraw) -> dict[str, Any]:
        self._memory.withdraw(call.key, reason=call.reason, context=self._caller)
        self._generations[call.key] = 0
        return {"key": call.key, "withdrawn": True}

    def _list(self, call: List) -> dict[str, Any]:
        for text in filter(None, (call.prefix, call.after)):
            check_name(text, "key")
        findings = Survey(self._engine.gate, self._caller).findings(call.prefix, after=call.after)
        wanted = (f for f in findings if f.status in _LISTED or (call.all and f.status != "denied"))
        page = list(islice(wanted, call.limit + 1))
        more = {"next": page[call.limit - 1].key} if page[call.limit :] else {}
        return {"keys": [_listed(finding) for finding in page[: call.limit]], **more}

    def _search(self, call: Search) -> dict[str, Any]:
        found = self._memory.search(
            call.query, prefix=call.prefix, limit=call.limit, context=self._caller
        )
        hits = []
        for hit in found:
            about, is_short = hit.metadata, len(to_json(hit.value)) <= _LONGEST_HIT
            if is_short:  # To replace a long one, the client must load the rest of it.
                self._generations[hit.key] = about.generation_id
            shown = {"value": hit.value} if is_short else {"excerpt": hit.excerpt}
            shown |= {"source": about.source_id} | ({"cites": about.cites} if about.cites else {})
            hits.append({"key": hit.key, "score": round(hit.score, 3), **shown})
        return {"hits": hits}

    def _brief(self, call: Brief) -> dict[str, Any]:
        found = finder(self._memory, self._caller, call.prefix)
        return {"briefing": brief(found, call.task, call.files, call.budget)}

    def _explain(self, call: Explain) -> dict[str, Any]:
        found = self._memory.explain(call.key, self._caller)
        if found.fact.status == "denied":
            raise StateAccessDeniedError(found.fact.reason)
        lineage = [_described(parent) for parent in found.lineage if parent.status != "denied"]
        return {**_described(found.fact), "rule": found.rule, "derived_from": lineage}

    def _checkpoint(self, call: Checkpoint) -> dict[str, Any]:
        run = self._open()
        run.attempt.mention_writes(self.take_written())
        run.add_checkpoint(call.value, self._given)
        if call.done:
            self._leave(finish=True)
        return {"run": run.id, "done": call.done}

    def _resume(self, call: Resume) -> dict[str, Any]:
        engine = self._engine
        engine.gate.catch_up()
        name = self._run.id if self._run else engine.runs.name_for(self._named, self._series)
        attempt = with_history(engine.runs.read(name)) if engine.run_row(name) else None
        if not (attempt and attempt.found and attempt.fold.checkpoints):
            return {"resumed": False}
        shown = engine.runs.disclosure(attempt.found, attempt.fold, "result", self._caller)
        had = [(shown.finding(span.pin), span.written) for span in exposure_of(attempt.fold).spans]
        # Clients with other rights can share a series, and this one must not take their task over.
        for found, is_written in had:
            if found.status == "denied" and not (is_written and found.agent == self._caller.agent):
                raise StateAccessDeniedError(f"The task is another agent's. {found.reason}")
        run = self._open()
        try:
            value = run.restore()
            for found, is_written in had:
                if is_written and found.cause in ("revoked", "withdrawn", "erased"):
                    raise StateSourceInvalidError(found.reason)
        except (RunPausedError, StateSourceInvalidError) as error:
            if self._series:  # Or it would stand in the way of every later job.
                self._leave(finish=True)
            why = error.message if isinstance(error, RunPausedError) else str(error)
            raise StateSourceInvalidError(f"{why} Start the task afresh.") from error
        self._given.update(dict.fromkeys(run.given))
        return {"resumed": True, "run": run.id, "value": value}

    def _expected(self, key: str, asked: int | None) -> int:
        return self._generations.get(key, 0) if asked is None else asked

    def _record(self) -> None:
        """Before a named run's client gets a value, so that a restart sheds no lineage."""
        if self._named and (pins := list(self._given)[self._recorded :]):
            run = self._open()

            def load() -> None:
                for pin in pins:
                    run.rely_on(pin)

            run.step(f"load {_random()}", load, critical=True)
            self._recorded += len(pins)

    def _recall(self) -> None:
        if self._named and not self._recalled:
            try:
                results = self._engine.runs.read(self._named).fold.results.values()
                self._given.update((pin, None) for r in results for pin in r.payload.relied)
            except StateNotFoundError:
                pass
            self._recalled, self._recorded = True, len(self._given)

    def _open(self) -> InternalRun:
        if not self._run:
            opening = Opening(
                name=self._named, series=self._series, finish=False, lineage="run", share="any"
            )
            opening.of_job = False
            run = InternalRun(self._engine.runs, opening)
            run.begin()  # Not `with`: the calls come on many threads, outside any one scope.
            self._run = run
        return self._run

    def _leave(self, *, finish: bool) -> None:
        if run := self._run:
            self._run = None
            run.end(finish=finish)


def _allowed(source: str) -> str:
    """A live source is asked by this process now, and by every reader later."""
    if check_name(source, "source").startswith("etag:"):
        raise StateAccessDeniedError("An etag: source cannot be set through MCP.")
    if outside_workspace(source):
        raise StateAccessDeniedError(f"The source {source!r} is outside the workspace.")
    return source


def _listed(finding: Finding) -> dict[str, Any]:
    status = {} if finding.status == "released" else {"status": finding.status}
    return {"key": finding.key, **status} | ({"recheck": True} if finding.recheck else {})


def _described(finding: Finding) -> dict[str, Any]:
    names: tuple[str, ...] = (
        "key",
        "generation",
        "status",
        "reason",
        "source",
        "created_at",
        "expires_at",
        "tags",
    )
    names += ("cites", "recheck", "withheld_by", "dependence", "reached_by")
    return {name: value for name in names if (value := getattr(finding, name))}


def _random() -> str:
    return os.urandom(6).hex()
