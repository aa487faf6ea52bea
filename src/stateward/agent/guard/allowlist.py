"""Decides which commands may run, by comparing argument lists. No shell ever reads them."""

import re
import shlex
from collections.abc import Sequence
from fnmatch import fnmatchcase

from stateward.agent.guard.workspace import Workspace
from stateward.errors import InvalidInputError, StateAccessDeniedError

_MORE = "..."
_MAX_CHARACTERS = 32_000
_SHELL_SYNTAX = re.compile(r"[|&;]+|\d?[<>]+(&\d)?")


class Allowlist:
    """Each rule is a command line, such as `pytest -q tests/* ...`.

    A plain word matches only itself. A word with `*` matches one argument, and a final `...` any
    number more. Neither stands for an option, since many harmless programs have one that runs
    another program: an option passes only if a rule spells out its dash, as in `--maxfail=*`.
    """

    def __init__(self, rules: Sequence[str]) -> None:
        self._rules = [_words(rule) for rule in rules]
        self.words = [word for rule in self._rules for word in rule]
        self._shown = "; ".join(rules) or "none"

    def check(self, arguments: Sequence[str], workspace: Workspace) -> None:
        if sum(len(word) or 1 for word in arguments) > _MAX_CHARACTERS:
            raise InvalidInputError(f"A command may have at most {_MAX_CHARACTERS:,} characters.")
        if not arguments or re.search(r"[\x00\ud800-\udfff]", "".join(arguments)):
            raise InvalidInputError("A command must name a program, and be text without NUL.")
        refusal = None
        for rule in self._rules:
            if (chosen := _match(rule, arguments)) is not None:
                try:
                    for argument in chosen:
                        _check_paths(argument, workspace)
                except StateAccessDeniedError as error:
                    refusal = error  # a later rule may spell that path out
                else:
                    return
        raise refusal or StateAccessDeniedError(
            f"The command {shlex.join(arguments)[:200]!r} is not allowed. Allowed: "
            f"{self._shown}. `*` and `...` do not stand for options."
        )


def _words(rule: str) -> list[str]:
    try:
        words = shlex.split(rule)
    except ValueError as error:
        raise InvalidInputError(f"The rule {rule!r} is malformed: {error}.") from error
    if not words or "*" in words[0] or words[0] == _MORE or _MORE in words[:-1]:
        raise InvalidInputError(f"The rule {rule!r} must name its program, with any `...` last.")
    if sign := next(filter(_SHELL_SYNTAX.fullmatch, words), None):
        raise InvalidInputError(f"There is no shell, so {sign!r} does not work in {rule!r}.")
    return words


def _match(rule: list[str], arguments: Sequence[str]) -> list[str] | None:
    """The arguments that the rule left to the caller's choice, or None if it does not match."""
    if rule[-1] == _MORE:
        rule = rule[:-1] + ["*"] * (len(arguments) - len(rule) + 1)
    if len(rule) != len(arguments):
        return None
    chosen = []
    for word, argument in zip(rule, arguments, strict=True):
        if "*" in word:
            # `@file` makes many programs read more options from that file.
            if argument.startswith(("-", "@")) and argument[0] != word[0]:
                return None
            if not fnmatchcase(argument, re.sub(r"[\[?]", r"[\g<0>]", word)):
                return None
            chosen.append(argument)
        elif word != argument:
            return None
    return chosen


def _check_paths(argument: str, workspace: Workspace) -> None:
    """Any chosen argument may be a path, or hold one: `--file=PATH`, `-fPATH`, `HEAD:PATH`."""
    readings = {argument, argument.partition("=")[2], argument.partition(":")[2]}
    if re.match(r"-\w", argument):
        readings.add(argument[2:])
    for reading in readings:
        try:
            workspace.resolve(reading)
        except InvalidInputError as error:
            # Free text, such as a long message, may be no path that the system could open.
            if not isinstance(error.__cause__, OSError):
                raise
