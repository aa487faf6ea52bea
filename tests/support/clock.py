from stateward import Clock


class FakeClock(Clock):
    """Sleeping takes no time. `skew` moves the wall clock alone, as a wrong one does."""

    def __init__(self, now=1_800_000_000.0):
        self.elapsed, self.skew = 0.0, now

    def now(self):
        return self.skew + self.elapsed

    def monotonic(self):
        return self.elapsed

    def sleep(self, seconds):
        self.elapsed += seconds
