"""`mode: install`: gives later `run:` steps the command, and leaves their `python` as it is."""

import os
import shutil

from stateward.action.job import WorkflowJob
from stateward.errors import StatewardError


def main(job: WorkflowJob) -> int:
    if not (command := shutil.which("stateward")):
        raise StatewardError("This Python has the package, but not the command `stateward`.")
    folder = job.folder / "bin"
    folder.mkdir(exist_ok=True)
    if os.path.dirname(command) != str(folder):
        shutil.copy(command, folder)
    with open(os.environ["GITHUB_PATH"], "a", encoding="utf-8") as paths:
        paths.write(f"{folder}\n")
    return 0


def post(job: WorkflowJob) -> int:
    return 0
