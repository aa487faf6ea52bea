"""How long steps took together, when some ran inside or beside others."""

from bisect import bisect_left, bisect_right


class Elapsed:
    def __init__(self) -> None:
        self._starts: list[float] = []
        self._ends: list[float] = []
        """Of the stretches in which any step ran. They are in order, and none touches the next."""

    def add(self, start: float, seconds: float) -> float:
        """Returns how much of that time no earlier step has taken up."""
        starts, ends, end = self._starts, self._ends, start + max(seconds, 0)
        met = slice(bisect_left(ends, start), bisect_right(starts, end))
        start, end = min([start, *starts[met]]), max([end, *ends[met]])
        new = end - start - sum(b - a for a, b in zip(starts[met], ends[met], strict=True))
        starts[met], ends[met] = [start], [end]
        return new
