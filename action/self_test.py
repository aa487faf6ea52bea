"""The run that .github/workflows/self-test.yml kills, resumes, pauses and continues."""

import os
import signal

KILLED = os.environ["GITHUB_JOB"] == "killed"


def early(number):
    assert KILLED, "a step that was saved ran again"
    return number


def main(run):
    saved = [run.step("early", early, number, critical=True) for number in (1, 2)]
    if KILLED:
        os.kill(os.getpid(), signal.SIGKILL)
    run.memory.put(f"total/{run.id}", run.step("late", sum, saved), source=run.id)
