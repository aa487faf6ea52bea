"""`stateward.open`, and the handle that it returns."""

import os
from collections.abc import Iterable
from contextlib import chdir
from datetime import datetime
from typing import TYPE_CHECKING, Literal, Self

from stateward._util import forks
from stateward._util.clock import Clock, Duration, seconds, timestamp
from stateward._util.suggestions import pasteable, store_options
from stateward.engine import Engine
from stateward.errors import InvalidInputError, StatewardError
from stateward.memory import children
from stateward.memory.client import GovernedStateClient
from stateward.stores.protocol import StateStoreClient

if TYPE_CHECKING:
    from stateward.runs.handles import RunList
    from stateward.runs.kinds import EffectKind
    from stateward.runs.run import Run
    from stateward.upkeep.gc import Collected
    from stateward.upkeep.verify import Verified


class State:
    """One store. It can be shared between threads. In a forked child, it connects anew."""

    def __init__(self, engine: Engine) -> None:
        self._opened = engine
        self._again = engine.again if engine.url else None
        self._folder = engine.folder
        self._kinds: list[EffectKind] = []
        children.name_file()

    @property
    def _engine(self) -> Engine:
        if self._again and forks.inherited(self._opened):
            with chdir(self._folder):
                engine = self._again()
            for kind in self._kinds:
                engine.kinds.register(kind)
            self._opened = engine
        return self._opened

    @property
    def memory(self) -> GovernedStateClient:
        return self._engine.memory

    @property
    def runs(self) -> "RunList":
        """For looking at runs and answering them. Unlike `run`, it takes none over."""
        from stateward.runs.handles import RunList

        return RunList(self._engine.runs)

    def run(
        self,
        run_id: str | None = None,
        *,
        series: str | None = None,
        resume_from: str | None = None,
        deadline: datetime | str | None = None,
        lineage: Literal["step", "run"] = "step",
    ) -> "Run":
        """Starts or resumes a run, when entered with `with` or `async with`.

        Past the time `deadline`, it pauses before its next step. With `lineage="run"`, what it
        writes derives from every fact that it was given, as suits an agent.
        """
        from stateward.runs.manager import Opening
        from stateward.runs.run import Run
        from stateward.upkeep.workers import to_work_on

        if lineage not in ("step", "run"):
            raise InvalidInputError(f"lineage must be 'step' or 'run', not {lineage!r}.")
        run_id, series = to_work_on(self._engine.runs, run_id, series)
        opening = Opening(name=run_id, series=series, resume_from=resume_from, lineage=lineage)
        opening.deadline = None if deadline is None else timestamp(deadline, "deadline")
        return Run(self._engine.runs, opening)

    def register_kind(self, kind: "EffectKind") -> None:
        """Lets `run.propose` and `apply` perform effects of this kind."""
        self._engine.kinds.register(kind)
        self._kinds.append(kind)

    def verify(self, heads: Iterable[str] = ()) -> "Verified":
        """Checks every commit. Each of `heads`, as returned before, must still be in the chain."""
        from stateward.upkeep.verify import verify

        return verify(self._engine, [heads] if isinstance(heads, str) else heads)

    def gc(self, *, older_than: Duration = "30d") -> "Collected":
        """Records expiry, applies retention to runs that are at least that old, and compacts."""
        from stateward.upkeep.gc import gc

        return gc(self._engine, seconds(older_than, "older_than"))

    def erase(self, key: str) -> None:
        """Removes every value that the key has had, and what runs recorded after seeing one."""
        from stateward.upkeep.erase import erase

        erase(self._engine, key)

    def close(self) -> None:
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._opened is not Engine.lent and not forks.inherited(self._opened):
            if isinstance(error, StatewardError) and len(error.args) == 1:
                error.args = (pasteable(str(error.args[0]), self._opened.options),)
            self._opened.__exit__(kind, error, traceback)


def engine_of(state: State) -> Engine:
    """For Stateward's own packages, to which a user passes the handle."""
    return state._engine


def open(
    store: str | StateStoreClient | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    namespace: str | None = None,
    proposals: str | os.PathLike[str] | None = None,
    clock: Clock | None = None,
) -> State:
    """Opens a store by its URL. Whatever is not given comes from the environment, then the config.

    With `proposals`, a file's path, the store is only read, and writes go to that file.
    """
    lent = Engine.lent
    if lent and store in (None, lent.url) and not (config or namespace or proposals or clock):
        return State(lent)
    options = store_options(store, config, namespace)
    engine = Engine(
        store, config=config, namespace=namespace, proposals=proposals, clock=clock, options=options
    )
    return State(engine)
