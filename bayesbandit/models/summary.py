"""A belief as a table by arm."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from bayesbandit import checks, lanes, tables, threefry
from bayesbandit.beliefs.exact import Revalued
from bayesbandit.beliefs.marginals import Continuous, Draws
from bayesbandit.beliefs.weighted import WeightedDraws
from bayesbandit.core import Belief, Context, Joint

FEWEST_DRAWS = 4000
_MOST_DRAWS, _CELLS = 2**18, 2**23
_COMPARED_DRAWS = 2**15


def summary(
    belief: Belief,
    key: np.ndarray,
    x: Any,
    labels: checks.Labels,
    level: float,
    *,
    control: Any = None,
    available: np.ndarray | None = None,
    rough: bool = False,
) -> pd.DataFrame:
    """The columns of `Posterior.summary` but `n`. Only arms that are `available` can be best."""
    tail = (1 - checks.level(level)) / 2
    base = None if control is None else checks.position("control", control, labels)
    width = max(len(labels), belief.width)
    count = FEWEST_DRAWS if rough else int(np.clip(_CELLS // width, FEWEST_DRAWS, _MOST_DRAWS))
    with jax.enable_x64(True):
        columns, joint = jax.device_get(
            lanes.jit(_summarise, static=(5,))(belief, key, x, available, tail, count)
        )
    names = ["mean", "sd", "lower", "upper", "prob_best", "expected_loss"]
    table = pd.DataFrame(dict(zip(names, columns, strict=True)), tables.arm_index(labels))
    return table if base is None else table.assign(**_against(joint, columns[0], base, tail))


def _against(joint: Any, means: np.ndarray, base: int, tail: float) -> dict[str, np.ndarray]:
    """Each arm's difference from the control, and that as a share of the control's mean."""
    draws, weights = joint.draws, joint.weights
    chance = (draws > draws[base]) @ weights
    if not np.ptp(weights):
        draws, weights = draws[:, :_COMPARED_DRAWS], weights[:_COMPARED_DRAWS]

    def interval(values: np.ndarray) -> np.ndarray:
        return np.quantile(values, [tail, 0.5, 1 - tail], 1, weights=weights, method="inverted_cdf")

    gaps = draws - draws[base]
    lower, _, upper = interval(gaps)
    # A ratio means nothing if the control's mean may be 0 or less.
    is_positive = (draws[base] > 0) @ weights > (1 - tail / 10) * weights.sum()
    lift = interval(gaps / np.maximum(draws[base], 1e-300)) if is_positive else [np.nan] * 3
    return {
        "prob_better": chance,
        "difference": means - means[base],
        "difference_lower": lower,
        "difference_upper": upper,
        "lift": lift[1],
        "lift_lower": lift[0],
        "lift_upper": lift[2],
    }


def _summarise(
    belief: Belief, key: jax.Array, x: Any, available: Any, tail: Any, count: int
) -> tuple[Any, Joint]:
    key, context = threefry.wrap(key), Context(jnp.int32(0), x)
    if isinstance(belief, WeightedDraws):
        sampled = belief.marginals(context)
    else:
        draws = lanes.over_keys(lambda key: belief.sample(key, context), key, count)
        sampled = Draws(draws, jnp.full(count, 1 / count))
    is_exact = not isinstance(belief, WeightedDraws | Revalued)
    arms = belief.marginals(context) if is_exact else sampled
    quantiles = arms if arms.has_exact_quantiles else sampled
    joint = Joint(sampled.draws, sampled.weights)
    contest = joint.among(available)
    if isinstance(arms, Continuous) and belief.has_independent_arms():
        nodes = 2 * int(np.clip(_CELLS // (32 * len(joint.draws)), 32, 1024))
        best = arms.best_probs(nodes, available)
    else:
        best = contest.wins().sum(axis=1)
    losses = jnp.maximum(contest.draws.max(axis=0) - joint.draws, 0)
    columns = (
        arms.mean(),
        arms.sd(),
        *jax.vmap(quantiles.upper)(jnp.array([1 - tail, tail])),
        best,
        (losses * joint.weights).sum(axis=1),
    )
    return columns, joint
