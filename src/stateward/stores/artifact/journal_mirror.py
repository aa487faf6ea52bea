"""Mirrors a file that grows at its end to artifacts, so that it outlives its runner."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import closing
from itertools import chain
from pathlib import Path

from stateward._util.clock import Clock
from stateward.github.artifacts import Artifacts
from stateward.github.cache import replace_file
from stateward.stores.artifact.copies import Copies
from stateward.stores.artifact.scope import Scope

_KEEP = 5


class JournalMirror:
    """`name` tells journals apart: jobs that write at the same time need different ones.

    A copy holds the file as it was, perhaps with a last record that was still being written. It
    comes from this workflow and branch, but from whatever code ran there: treat it as input.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        name: str = "",
        *,
        environment: Mapping[str, str] = os.environ,
        clock: Clock | None = None,
    ) -> None:
        self.path = Path(path)
        scope = Scope.of_job(environment, "journal", name)
        self._copies = Copies(scope, dict(environment), clock or Clock(), keep=_KEEP)
        self._scratch, self._key = self._copies.scratch, f"mirrored {self._copies.key}"

    def push(self) -> str | None:
        """Uploads the file if it changed, and returns the artifact's name."""
        self._copies.require_writable()
        with self._scratch.locked():
            try:
                data = self.path.read_bytes()
            except FileNotFoundError:
                return None
            sha256 = hashlib.sha256(data).digest()
            if sha256 == self._scratch.get(self._key, bytes):
                return None
            run = self._copies.this_run()
            sequence = self._copies.reserve(run.copies[0].sequence if run.copies else 0)
            name = self._copies.write(run, sequence, None, data)
            self._scratch.put(self._key, sha256)
            return name

    def restore(self, *, other_runs: bool = True, max_bytes: int = 200_000_000) -> str | None:
        """Replaces the file with this run's newest whole copy, or else the latest other run's.

        Returns the artifact's name. If there is none, the file is left as it is.
        """
        with self._scratch.locked():
            earlier = self._copies.other_runs(lambda marker: False) if other_runs else ()
            for run in chain([self._copies.this_run()], earlier):
                for copy in run.copies:
                    if whole := self._copies.read(run, copy, max_bytes):
                        replace_file(self.path, whole[1])
                        return copy.name
        return None

    def pace(self) -> float:
        """0 while the job's budget allows a `push`; else the seconds between uploads."""
        return self._scratch.pace()

    def close(self) -> None:
        self._copies.close()


def journals_of_this_run(
    environment: Mapping[str, str] = os.environ, max_bytes: int = 200_000_000
) -> Iterator[tuple[str, bytes]]:
    """The newest whole copy that each job left, with its artifact's name, the oldest first.

    Jobs that wrote under one name at the same time are all here, so none is lost.
    """
    scope = Scope.of_job(environment, "journal", "")
    with closing(Artifacts(environment)) as service:
        listed = service.list()
    pattern = re.compile(rf".*-{scope.run}-journal-([a-z0-9_-]{{1,50}})\.\d+\.\d+\.\w+\.json")
    for name in sorted({found[1] for found in map(pattern.fullmatch, listed) if found}):
        named = Scope.of_job(environment, "journal", name)
        with closing(Copies(named, dict(environment), Clock(), keep=1)) as copies:
            run = copies.this_run()
            newest: dict[str, tuple[str, bytes]] = {}
            for copy in run.copies:
                if copy.writer not in newest and (whole := copies.read(run, copy, max_bytes)):
                    newest[copy.writer] = copy.name, whole[1]
        yield from reversed(newest.values())
