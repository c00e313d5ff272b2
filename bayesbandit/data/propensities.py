"""What a log shows about how its arms were chosen."""

from typing import Any

import numpy as np
import pandas as pd

ABSENT_AFTER = 5.0
"""An arm with no pull in this many times the rows that its last propensity implies has left."""

_STRETCHES = 16
_SURPRISE = 18.0  # the log odds against a false alarm on one arm and stretch
_SLOW_CHANGE = 0.25  # in log probability, from one row to the next


def shows_no_context(batch: Any, arm: np.ndarray, propensity: Any, probs: Any, bare: bool) -> bool:
    """Whether the log is evidence that no row's probabilities depended on its own context.

    Batches whose rows share their probabilities are. So are batches of one row, if the
    probabilities change slowly and the log is `bare` of columns that could be contexts.
    """
    values = propensity[:, None] if probs is None else probs
    codes = np.zeros(arm.size, np.int64) if batch is None else batch
    if probs is None:
        codes = pd.factorize(codes * (arm.max() + 1) + arm)[0]
    example = np.zeros(codes.max() + 1, np.int64)
    example[codes] = np.arange(arm.size)
    peer = example[codes]
    if not all(np.allclose(column, column[peer], rtol=1e-5, atol=0) for column in values.T):
        return False
    if example.size <= arm.size / 2:
        return True
    if batch is None or probs is None or not bare or arm.size < 2:
        return False
    changes = np.abs(np.diff(np.log(np.maximum(probs, 1e-12)), axis=0)).max(axis=1)
    return bool(np.quantile(changes, 0.9) < _SLOW_CHANGE)


def mismatched(
    arm: np.ndarray, arms: int, propensity: np.ndarray, probs: Any, allow_absence: bool = False
) -> np.ndarray:
    """Which arms `[K]` had far more or fewer pulls than their probabilities allow, at some time.

    That happens if rows were sorted or removed, if an arm was not always on offer, or if the
    propensities are wrong. The limits are Bernstein's. With `allow_absence`, the times when an arm
    was long overdue do not count.
    """
    edges = np.unique(np.linspace(0, arm.size, _STRETCHES + 1).astype(int))
    stretch = np.repeat(np.arange(edges.size - 1), np.diff(edges))

    def by_stretch(values: Any) -> np.ndarray:
        return np.bincount(stretch * arms + arm, values, (edges.size - 1) * arms).reshape(-1, arms)

    if probs is None:
        # In units of the arm's least logged propensity, each pull's weight 1 / p is at most 1.
        least = np.ones(arms)
        np.minimum.at(least, arm, propensity)
        seen, expected = by_stretch(least[arm] / propensity), np.diff(edges)[:, None] * least
        if allow_absence:
            waited, next_weight = _waits(arm, propensity)
            seen, expected = by_stretch(least[arm] * next_weight), by_stretch(least[arm] * waited)
    else:
        seen, expected = by_stretch(None), np.add.reduceat(probs, edges[:-1])
    flagged = np.zeros(arms, bool)
    for first in range(edges.size - 1):
        excess, mean = (
            np.cumsum((seen - expected)[first:], axis=0),
            np.cumsum(expected[first:], axis=0),
        )
        limit = np.sqrt(2 * _SURPRISE * mean)
        flagged |= ((excess < -limit) | (excess > limit + _SURPRISE)).any(axis=0)
    return flagged


def _waits(arm: np.ndarray, propensity: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """After each row: the rows until its arm was next pulled or given up, and that pull's 1 / p."""
    order = np.argsort(arm, kind="stable")
    following = np.empty(arm.size, np.int64)
    following[order] = np.where(np.diff(arm[order], append=-1) == 0, np.roll(order, -1), arm.size)
    gap, patience = following - np.arange(arm.size), np.floor(ABSENT_AFTER / propensity)
    weight = np.r_[1 / propensity, 0][following]
    return np.minimum(gap, patience), np.where(gap <= patience, weight, 0)
