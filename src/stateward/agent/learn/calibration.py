"""Turns scores into confidence, and finds how much confidence deserves to be called sure.

Everything here is fitted on held-out scores: each issue's come from a model that never saw it.
"""

from typing import Self

import msgspec
import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from stateward.agent.learn.features import Array

# Sure answers should be 90% right on new issues. A threshold chosen to give just that on the
# history would miss half of the time, so the calibrated curve must promise a little more.
_SEEN = 0.90
_PROMISED = 0.915
_LEAST_CONFIDENCE = 0.7
_LEAST_EVIDENCE = 10


class Calibration(msgspec.Struct, frozen=True):
    slope: float
    intercept: float
    threshold: float | None  # None: the history does not justify being sure of anything

    @classmethod
    def fit(cls, leads: Array, right: Array) -> Self:
        """Platt scaling, from the lead of each best label and whether that label was right."""
        hits, misses = right.sum(), (~right).sum()
        # Softened targets keep a short history without a mistake from claiming certainty.
        target = np.where(right, (hits + 1) / (hits + 2), 1 / (misses + 2))
        # Such a history has no close calls either. One imagined tie, which is a toss-up, keeps
        # the curve from being flat, and so as confident of a tie as of a clear case.
        points, target = np.append(leads, 0), np.append(target, 0.5)

        def loss(line: Array) -> float:
            odds = line[0] * points + line[1]
            return float((np.logaddexp(0, odds) - target * odds).sum())

        slope, intercept = minimize(loss, [3.0, 0.0], bounds=[(0, 50), (-20, 20)]).x
        order = np.argsort(-leads, kind="stable")
        confidence = expit(slope * leads[order] + intercept)
        taken = np.arange(1, len(leads) + 1)
        good = right[order].cumsum() >= _SEEN * taken
        good &= confidence.cumsum() >= _PROMISED * taken
        good &= (confidence >= _LEAST_CONFIDENCE) & (taken >= _LEAST_EVIDENCE)
        threshold = float(confidence[good].min()) if good.any() else None
        return cls(float(slope), float(intercept), threshold)

    def confidence(self, leads: Array) -> Array:
        return np.asarray(expit(self.slope * leads + self.intercept))

    def sure(self, leads: Array) -> Array:
        threshold = np.inf if self.threshold is None else self.threshold
        return (self.confidence(leads) >= threshold) & (leads > 0)


def choose(scores: Array, companions: list[list[int]], allowed: Array) -> tuple[Array, Array]:
    """The best allowed label in each row, and its lead over the best of its rivals.

    Labels that often go together, such as `bug` and `area: ui`, are not rivals: a high score
    for one casts no doubt on the other. A label that is not allowed can still be a rival.
    """
    rivals = ~np.eye(len(companions), dtype=bool)
    for label, others in enumerate(companions):
        rivals[label, others] = False
    best = np.where(allowed, scores, -np.inf).argmax(axis=1)
    own = scores[np.arange(len(scores)), best]
    # With or without rivals, the label also competes with its own absence.
    rival = np.where(rivals[best], scores, 0).max(axis=1)
    return best, own - np.where(rivals[best].any(axis=1), rival, 1 - own)
