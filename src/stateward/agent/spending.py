"""The caps on a day's tokens, over all runs and for each person who sets one off.

The tally is a stream of its own. As facts it would enter the lineage of all that a run writes.
"""

import os
from typing import Any

import msgspec

from stateward._util.clock import iso
from stateward.agent.task import Settings
from stateward.engine import Engine
from stateward.log.backend import stream_name
from stateward.log.entries import Entries
from stateward.log.records import Event, Forget, Record
from stateward.values import dumps


class _Charge(msgspec.Struct):
    author: str
    tokens: int


class Spending:
    def __init__(self, engine: Engine, settings: Settings, author: str) -> None:
        self._settings, self._author, self._clock = settings, author.casefold(), engine.log.clock
        self._capped = bool(settings.daily_tokens or settings.daily_tokens_per_author)
        name = stream_name("data/agent", "spending", readable=not engine.log.sealed)
        self._stream = engine.log.stream(name, Entries())

    def refusal(self, tokens: int) -> str | None:
        if not self._capped:
            return None
        self._stream.refresh()
        today = self._today()
        charges = [
            msgspec.json.decode(record.payload.data, type=_Charge)
            for name, record in self._stream.fold.entries.items()
            if name.startswith(today)
        ]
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
        def decide() -> list[Record[Any]]:
            today = self._today()
            old = tuple(name for name in self._stream.fold.entries if name < today)
            event = Event("spent", dumps(_Charge(self._author, tokens)))
            charge = Record(event, step=f"{today}:{os.urandom(6).hex()}")
            return [Record(Forget("a new day", old)), charge] if old else [charge]

        if self._capped:
            self._stream.append(decide)

    def _today(self) -> str:
        return iso(self._clock.now())[:10]
