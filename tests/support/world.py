"""A stand-in for what a program changes, and for the person who follows a pause's advice."""

import re
import shlex

from support.cli import cli


class World(list):
    """What was done. A name in `down` fails."""

    def __init__(self, *down):
        self.down, self.keys = set(down), []

    def act(self, what, idempotency_key):
        self.append(what)
        self.keys.append(idempotency_key)
        return what

    async def act_later(self, what, idempotency_key):
        return self.act(what, idempotency_key)

    def ask(self, what):
        if what in self.down:
            raise ConnectionError(f"{what} is down")
        return what


def remedy(message, flag):
    """The words of the first `stateward resolve` in the message that has this flag."""
    offered = map(shlex.split, re.findall(r"^ +stateward (resolve .*)$", str(message), re.M))
    return next(words for words in offered if flag in words)


def follow(message, flag, *more, **options):
    return cli(*remedy(message, flag), *more, **options)
