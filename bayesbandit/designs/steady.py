"""Stand-ins for the arms' probabilities, where those may have depended on the visitor.

A weight that knew the visitor would change what is estimated, so these use earlier rows only.
"""

from typing import NamedTuple

import numpy as np

from bayesbandit.core.component import Leaf
from bayesbandit.data.propensities import ABSENT_AFTER
from bayesbandit.designs.walking import Chances

_LEAST_PROBABILITY = 1e-100


class Inverses(NamedTuple):
    """Sums `[K]` of 1 / p and 1 / p^2 over some `rows`, in which row t weighs t^3."""

    rows: int = 0
    first: Leaf = 0.0
    second: Leaf = 0.0

    @property
    def steady(self) -> np.ndarray:
        """E[1 / p] / E[1 / p^2], which is near the least p, so that few rows weigh much."""
        return self.first / np.maximum(self.second, _LEAST_PROBABILITY)


class Lagged:
    """Chances for single rows, which must be asked for in their order.

    Parameters
    ----------
    offered
        Gives the rows' probabilities, and which arms were in the experiment.
    """

    def __init__(self, offered: Chances, earlier: Inverses | None = None) -> None:
        self._offered = offered
        self._earlier = self.inverses = earlier or Inverses()

    def __call__(self, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (probs, is_open), past = self._offered(at), self.inverses if at[0] else self._earlier
        inverse = (probs > 0) / np.maximum(probs, _LEAST_PROBABILITY)
        terms, sums = (past.rows + 1.0 + np.arange(at.size)[:, None]) ** 3, []
        for start in past[1:]:
            terms = terms * inverse
            sums.append(np.r_[np.broadcast_to(start, probs[:1].shape), terms].cumsum(axis=0))
        self.inverses = Inverses(past.rows + at.size, *(each[-1].copy() for each in sums))
        return probs, is_open * Inverses(0, *(each[:-1] for each in sums)).steady


def carried(arm: np.ndarray, arms: int, own: np.ndarray) -> Chances:
    """Each arm's latest propensity stands for its probability, until it is long overdue."""
    size = arm.size
    keys = np.sort(arm * size + np.arange(size))
    # Row -1 stands for an arm that has not been pulled.
    propensity = np.r_[own, 0]
    absent_from = np.r_[np.arange(size) + ABSENT_AFTER / own, 0]

    def chances(at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        first_keys = np.arange(arms) * size
        found = keys.searchsorted(first_keys + at[0]) - 1
        latest = np.full((at.size, arms), -1)
        latest[0] = np.where(found >= 0, np.maximum(keys[found] - first_keys, -1), -1)
        latest[np.arange(1, at.size), arm[at[:-1]]] = at[:-1]
        latest = np.maximum.accumulate(latest, axis=0)
        steady = np.where(at[:, None] <= absent_from[latest], propensity[latest], 0)
        probs = steady.copy()
        probs[np.arange(at.size), arm[at]] = own[at]
        return probs, steady

    return chances
