"""Pauses, each with the exact command that continues the run."""

import shlex

from stateward.errors import RunPausedError

SEED = "run:"
"""Stands for a pointer where the work was another run's, which no redo of this one can reach."""


class Advice:
    """`options` name the store, if the caller had to. `command` runs the run again."""

    def __init__(self, run: str, options: str, command: str) -> None:
        self.run = run
        self._options = options
        self._command = command

    def command(self, verb: str, *arguments: str) -> str:
        if self.run.startswith("-"):
            arguments = (f"--run={self.run}", *arguments)
        else:
            arguments = (self.run, *arguments)
        return shlex.join(["stateward", verb, *arguments]) + self._options

    def resume(self, first: str = "") -> str:
        verb = f"{first}\nThen" if first else "To"
        if self._command:
            return f"{verb} continue{' with' if first else ''}:\n  {self._command}"
        return (
            f"{verb} continue{' by starting' if first else ', start'} the run {self.run!r} again."
        )

    def pause(self, reason: str, message: str, first: str = "") -> RunPausedError:
        message = f"The run {self.run!r} is paused: {message}"
        return RunPausedError(message, reason=reason, remedy=self.resume(first))

    def redo(self, reason: str, message: str, pointer: str) -> RunPausedError:
        redo = self.command("resolve", "--redo", pointer)
        how = f"To do the work again from there (finished effects are not repeated):\n  {redo}"
        return self.pause(reason, message, how)

    def start_anew(self, reason: str, message: str) -> RunPausedError:
        abandon = self.command("resolve", "--abandon")
        remedy = f"Give it up, and start a new run without that checkpoint:\n  {abandon}"
        message = f"The run {self.run!r} is paused: {message}"
        return RunPausedError(message, reason=reason, remedy=remedy)

    def in_doubt(self, step: str, why: str) -> RunPausedError:
        done, undone = (
            self.command("resolve", "--step", step, f) for f in ("--done", "--not-done")
        )
        return self.pause(
            "in_doubt",
            f"the effect {step!r} is in doubt. {why}",
            f"Find out whether it happened, and say so with one of:\n  {done}\n  {undone}",
        )
