"""A few weighted rewards for each arm, whose likelihood is nearly that of very many."""

from collections.abc import Iterator

import numpy as np
from scipy import special

from bayesbandit.inference.history import Columns
from bayesbandit.inference.target import Target

_BINS = (48, 384)
_LEAST_SAVING = 4


def stand_ins(target: Target) -> Iterator[Target]:
    """Ever closer targets with far fewer rows, in arrays of the same size. Each needs checking."""
    program, history = target.coordinates.program, target.history
    (site, *others), filled = program.observed, int(history.filled)
    if others or site.discrete or program.x_shape is not None:
        return
    rows = np.flatnonzero(np.asarray(target.weights)[:filled] > 0)
    columns = history.columns.arm, history.columns.reward[site.name], target.weights
    every = [np.asarray(column)[rows] for column in columns]
    for bins in _BINS if rows.size else ():
        few = condensed(bins, *every)
        if _LEAST_SAVING * few[0].size > rows.size:
            return
        arm, reward, weights = (np.pad(each, (0, history.counts.size - each.size)) for each in few)
        short = history._replace(
            columns=Columns(arm, None, {site.name: reward}),
            filled=np.int32(few[0].size),
            oldest=None if history.oldest is None else np.int32(0),
        )
        yield target._replace(history=short, weights=weights)


def condensed(
    bins: int, arm: np.ndarray, reward: np.ndarray, weight: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Sort each arm's rewards into bins, and replace each by two with the same first three moments.

    Bins shrink to single rows in the tails. Zeros, which are often special, have their own.
    """
    order = np.lexsort((reward, arm))
    arm, reward, weight, sizes = arm[order], reward[order], weight[order], np.bincount(arm)
    rank, size = np.arange(arm.size) - (sizes.cumsum() - sizes)[arm], sizes[arm]
    place = special.logit((rank + 0.5) / size) / np.log(2 * size + 1)
    key = arm.astype(np.int64) * (bins + 1) + np.where(reward == 0, bins, (place + 1) * bins // 2)
    _, first, cell = np.unique(key, return_index=True, return_inverse=True)

    total = np.bincount(cell, weight)
    mean = reward[first] + np.bincount(cell, weight * (reward - reward[first][cell])) / total
    second, third = (np.bincount(cell, weight * (reward - mean[cell]) ** n) / total for n in (2, 3))
    lean = third / np.where(second > 0, 2 * second, 1)
    half_gap = np.sqrt(second + lean**2)
    upper_share = (1 - lean / np.where(half_gap > 0, half_gap, 1)) / 2
    nodes = np.r_[mean + lean - half_gap, mean + lean + half_gap]
    return np.tile(arm[first], 2), nodes, np.r_[total * (1 - upper_share), total * upper_share]
