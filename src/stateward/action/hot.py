"""Carries the hot tier, the local copy of the store, between runs in the Actions cache."""

import os
import shutil
import tarfile
from contextlib import suppress
from pathlib import Path

from stateward.action.job import WorkflowJob
from stateward.cli.output import say
from stateward.github import cache
from stateward.shell import local


def place(job: WorkflowJob) -> Path:
    """A folder of the job's own, so that nothing else on a shared runner is uploaded."""
    os.environ["XDG_CACHE_HOME"] = str(job.folder / "hot")
    return job.folder / "hot" / "stateward"


def restore(job: WorkflowJob) -> None:
    folder, archive = place(job), job.folder / "hot.tar"
    if folder.exists():
        return
    if not (key := cache.restore(archive, _key(job), [_prefix(job)])):
        return say("The cache has no local copy of the store. Reading the store itself.")
    try:
        folder.mkdir(0o700, parents=True)
        with tarfile.open(archive) as packed:
            packed.extractall(folder, filter="data")
        say(f"Restored the local copy of the store from the cache entry {key}.")
    except (tarfile.TarError, OSError, TypeError) as error:  # TypeError: no filters before 3.11.4
        say(f"The cached copy of the store cannot be used ({error}). Reading the store itself.")
        shutil.rmtree(folder, ignore_errors=True)


def save(job: WorkflowJob) -> None:
    shutil.rmtree(place(job) / local.FOLDER, ignore_errors=True)  # It is about this runner alone.
    with suppress(OSError):
        cache.save(shutil.make_archive(str(job.folder / "hot"), "tar", place(job)), _key(job))


def _prefix(job: WorkflowJob) -> str:
    return f"stateward-hot-{os.environ.get('GITHUB_JOB', '')}-{job.label}."


def _key(job: WorkflowJob) -> str:
    return f"{_prefix(job)}{job.number}.{os.environ.get('GITHUB_RUN_ATTEMPT', '1')}"
