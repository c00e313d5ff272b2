"""What a posterior says of actions that have several arms."""

import jax
import numpy as np

from bayesbandit.backend import lanes, threefry
from bayesbandit.core import EMPTY, Joint, Space
from bayesbandit.spaces import Offered, Pairs

_MOST_DRAWS = 4096


def best_actions(
    space: Space, active: np.ndarray, joint: Joint
) -> tuple[np.ndarray, np.ndarray, float]:
    """Each arm's probability of being in the best action, the action with the best mean, and its
    expected loss. That is infinite if the `active` arms make no action.
    """
    if isinstance(space, Pairs) and space.layers is None:
        space = space.replace(rank_one=True)  # as its policy must have assumed
    draws, weights = (np.asarray(part) for part in joint)
    means = draws @ weights
    if not np.ptp(weights):
        draws, weights = draws[:, :_MOST_DRAWS], weights[:_MOST_DRAWS]
    weights = weights / weights.sum()
    with lanes.settings():
        arms, own = jax.device_get(_solve(Offered(space.as_arrays(), active), draws, means))
    chances = np.bincount(np.maximum(arms, 0).ravel(), ((arms >= 0) * weights).ravel(), active.size)
    best = np.where(arms >= 0, np.take_along_axis(draws, arms.clip(0), axis=0), 0).sum(axis=0)
    own = np.sort(own[own != EMPTY])
    loss = np.maximum(best - draws[own].sum(axis=0), 0) @ weights if own.min() >= 0 else np.inf
    return np.minimum(chances, 1), own, float(loss)


@lanes.jit
def _solve(space: Space, draws: jax.Array, means: jax.Array) -> tuple[jax.Array, jax.Array]:
    key = threefry.seed_key(0)
    return lanes.over_particles(lambda one: space.best(key, one), draws), space.best(key, means)
