"""Weights `[N, K]` on doubly robust scores. Each is known before its row's arm is drawn."""

import numpy as np


def constant(probs: np.ndarray) -> np.ndarray:
    """sqrt(p), which gives every row's score the same variance (Hadad et al., 2021)."""
    return np.sqrt(probs)


def two_point(probs: np.ndarray, decay: float) -> np.ndarray:
    """Weights that expect an arm's probability either to stay or to fall as t^-decay."""
    size = len(probs)
    time = np.arange(1, size + 1)[:, None]
    falling = (1 - decay) / ((1 - decay) + size * (time / size) ** decay - time)
    share = np.clip(probs / (size - time + 1) + (1 - probs) * falling, 0, 1)
    left = np.cumprod(np.r_[np.ones((1, probs.shape[1])), 1 - share[:-1]], axis=0)
    return np.sqrt(share * left * probs)


def lagged(probs: np.ndarray) -> np.ndarray:
    """(mean of 1 / p over the last quarter of the earlier rows)^(-1/2).

    These cannot depend on the row's own context (after Zhan et al., 2021).
    """
    last = np.arange(len(probs) - 1)
    width, weights = last // 4 + 1, np.full(probs.shape, probs.shape[1] ** -0.5, order="F")
    for arm, column in enumerate(probs.T):  # one at a time, to stay in the cache
        sums = np.r_[0, np.cumsum(1 / np.maximum(column, 1e-9))]
        weights[1:, arm] = np.sqrt(width / (sums[1:-1] - sums[last + 1 - width]))
    return weights
