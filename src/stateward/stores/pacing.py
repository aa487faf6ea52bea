"""A token bucket, for stores whose back end rations writes."""

from msgspec import Struct


class Allowance(Struct):
    """Holds up to `burst` uses, and regains one every `interval` seconds."""

    burst: int
    used: float = 0
    at: float = 0

    def left(self, now: float, interval: float) -> bool:
        return self._used(now, interval) <= self.burst - 1

    def take(self, now: float, interval: float) -> bool:
        """Uses one, if one is left."""
        if allowed := self.left(now, interval):
            self.used, self.at = self._used(now, interval) + 1, now
        return allowed

    def _used(self, now: float, interval: float) -> float:
        return max(0, self.used - max(0, now - self.at) / interval)
