"""Where a run keeps its commands' files and long output."""

from collections.abc import Iterator
from typing import Any

from stateward.errors import RunPausedError
from stateward.log.records import Applied, Record
from stateward.runs.attempt import Attempt
from stateward.runs.run import Run
from stateward.values import loads


class Storage:
    def __init__(self, run: Run) -> None:
        self._run = run

    @property
    def attempt(self) -> Attempt:
        return self._run._steps.attempt

    @property
    def sealed(self) -> bool:
        return self.attempt.log.sealed

    def attach(self, data: bytes) -> str:
        return self._run.attach(data)

    def fetch(self, reference: str) -> bytes:
        return self._run.fetch(reference)

    def snapshots(self) -> Iterator[str]:
        """A snapshot is the last that its step attaches. A redo takes no attachment away."""
        yield from (files for _, _, files in self.progress())
        last = {record.step: ref for ref, record in self.attempt.fold.attachments.items()}
        yield from reversed(last.values())

    def progress(self) -> Iterator[tuple[Record[Any], str, str]]:
        """For each unfinished command that has saved files: its record, identity and snapshot."""
        for record in reversed(self.attempt.fold.progress.values()):
            match loads(record.payload.data):
                case {"command": str(identity), "files": str(files)}:
                    yield record, identity, files

    def result_holding(self, reference: str) -> Record[Any]:
        results = self.attempt.fold.results.values()
        return next(r for r in results if f'"{reference}"'.encode() in bytes(r.payload.value))

    def cannot_replay(self, step: str, why: str) -> RunPausedError:
        return self._run._steps.advice.redo(
            "not_restored", f"{step!r} cannot be replayed: {why}", step
        )

    def is_foreign(self, record: Record[Any]) -> bool:
        """Whether this job is trusted, and the record came from a read-only one."""
        attempt = self.attempt
        if attempt.log.journal or not attempt.fold._applied:
            return False
        # `apply` commits a job's records together with a note of what it took.
        return any(
            record.salt in {each.salt for each in commit.records}
            for commit in attempt.stream.history()
            if any(isinstance(each.payload, Applied) for each in commit.records)
        )
