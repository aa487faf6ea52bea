"""The caps on a day's tokens, over all runs and for each person who sets one off.

The tally is a stream of its own. As facts it would enter the lineage of all that a run writes.
"""

import os

import msgspec

from stateward._util.clock import iso
from stateward.agent.task import Settings
from stateward.engine import Engine
from stateward.log.entries import Table


class _Charge(msgspec.Struct):
    author: str
    tokens: int


class Spending:
    def __init__(self, engine: Engine, settings: Settings, author: str) -> None:
        self._settings, self._author, self._clock = settings, author.casefold(), engine.log.clock
        self._capped = bool(settings.daily_tokens or settings.daily_tokens_per_author)
        self._table = Table(engine.log, "agent", "spending", "spent")

    def refusal(self, tokens: int) -> str | None:
        if not self._capped:
            return None
        today, every = self._today(), self._table.read().items()
        charges = [msgspec.convert(each, _Charge) for key, each in every if key.startswith(today)]
        caps = {"daily_tokens": (self._settings.daily_tokens, charges)}
        if self._author:
            theirs = [charge for charge in charges if charge.author == self._author]
            caps["daily_tokens_per_author"] = self._settings.daily_tokens_per_author, theirs
        for setting, (cap, counted) in caps.items():
            if cap and (spent := sum(charge.tokens for charge in counted)) + tokens > cap:
                return (
                    f"its next call would pass `agent.{setting}`, with {spent:,} of {cap:,} spent "
                    "today. Raise it, or continue after midnight UTC."
                )
        return None

    def charge(self, tokens: int) -> None:
        if self._capped:
            today = self._today()
            self._table.put(f"{today}:{os.urandom(6).hex()}", _Charge(self._author, tokens))
            self._table.remove(lambda key: key < today, "a new day")

    def _today(self) -> str:
        return iso(self._clock.now())[:10]
