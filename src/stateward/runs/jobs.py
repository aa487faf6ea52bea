"""Which of a workflow's jobs have worked on a run.

A commit's actor does not say: the jobs of a matrix have one name, and proposals are stored as the
apply job's. So a run that jobs could share by mistake holds an event `job` for each.
"""

import os
from contextlib import suppress

import msgspec
from msgspec import Struct

from stateward._util.decoding import UNDECODABLE
from stateward.errors import InvalidInputError
from stateward.log.records import Event
from stateward.runs.attempt import Attempt
from stateward.runs.lease import AUTOMATIC
from stateward.values import dumps, fingerprint

MATRIX = "STATEWARD_MATRIX"
"""From the action, a digest of the job's matrix values."""

_ALL = "*"


class _Job(Struct):
    """This is a stored format."""

    name: str = ""
    label: str = ""
    """STATEWARD_JOB."""
    matrix: str = ""
    """A digest of its matrix values, from the action, and of the job that called it."""
    place: str = ""
    """A digest of the runner's id for it, which holds the same less exactly."""
    run: str = ""
    made: str = ""
    """A digest of the name of a shell step that it made, `_ALL`, or empty if it may only replay."""

    def differs_from(self, other: "_Job") -> bool:
        """What only one of the two knows does not count, since a step may lack a variable."""
        pairs = (self.label, other.label), (self.matrix, other.matrix), (self.place, other.place)
        return self.name != other.name or next((a != b for a, b in pairs if a and b), False)


def _here() -> _Job:
    names = "GITHUB_JOB", "STATEWARD_JOB", MATRIX, "ACTIONS_ORCHESTRATION_ID", "GITHUB_RUN_ID"
    name, label, matrix, orchestration, run = (os.environ.get(name, "") for name in names)
    # That is PLAN.JOB.VALUES, or PLAN.JOB.__default. Each attempt has another plan. Long values are
    # cut short and numbered in order, so in another workflow run they may stand for another job.
    place = orchestration.partition(".")[2]
    matrix = matrix and fingerprint([matrix, place.rpartition(".")[0].removesuffix(name)])
    is_plain = place in ("", f"{name}.__default")
    return _Job(name, label, matrix, "" if is_plain else fingerprint(place), run)


def _jobs_of(attempt: Attempt) -> list[_Job]:
    jobs = []
    for (name, _), note in attempt.fold.notes.items():
        if name == "job":
            with suppress(*UNDECODABLE):
                jobs.append(msgspec.json.decode(note.payload.data, type=_Job))
    return jobs


def _series_of(attempt: Attempt) -> str:
    return attempt.series or (attempt.found.state.series if attempt.found else "")


def _calls(step: str | None) -> str:
    return _ALL if step is None else step and fingerprint(step)


def sign(attempt: Attempt, step: str | None = None) -> None:
    """Stores, with the run's next write, that this job works on it.

    A script names each `step` that it makes, and gives an empty name when it opens the run.
    """
    ours = _here()
    ours.made = _calls(step)
    could_be_shared = ours.matrix or ours.place or (_series_of(attempt) and not step)
    if ours.run and could_be_shared and ours not in _jobs_of(attempt):
        about = fingerprint([ours.name, ours.label, ours.matrix, ours.place, ours.made])
        attempt.writer.owe(attempt.make(Event("job", dumps(msgspec.structs.asdict(ours))), about))


def is_of_other_jobs(attempt: Attempt) -> bool:
    jobs = _jobs_of(attempt)
    return bool(jobs) and all(map(_here().differs_from, jobs))


def require_own(attempt: Attempt, step: str | None = None) -> None:
    """The jobs of a matrix make the same calls, so each would take another's work for its own.

    Their scripts may add steps of other names to a named run.
    """
    ours, calls = _here(), _calls(step)
    if (ours.label and not _series_of(attempt)) or os.environ.get(AUTOMATIC):
        return
    for theirs in _jobs_of(attempt):
        is_beside = theirs.made and theirs.name == ours.name and theirs.differs_from(ours)
        overlaps = calls == _ALL or theirs.made in (_ALL, calls)
        if is_beside and (overlaps or _series_of(attempt)):
            raise InvalidInputError(
                f"The run {attempt.name!r} has the work of another job of this matrix or called "
                "workflow, which a replay would take for this job's. Give each job its own series "
                "or run id, or the action a `name`. If they are meant to share a run id, give each "
                "its own STATEWARD_JOB."
            )
