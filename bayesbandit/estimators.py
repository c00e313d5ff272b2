"""Running estimates of the arms' means from adaptively chosen rows, in constant memory.

Every row gives every arm a score, `baseline + 1[pulled] (reward - baseline) / p`, and an estimate
is a weighted mean of its arm's scores. All of it can be jitted. Rows must carry `probs`.

Examples
--------
>>> import jax.numpy as jnp
>>> rows = Rows(jnp.array([0, 1]), jnp.array([1.0, 3.0]), jnp.array([True, True]),
...             probs=jnp.full((2, 2), 0.5))
>>> IPW(arms=2).update(rows).mean.tolist()
[1.0, 3.0]
"""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesbandit.core import Component, Rows
from bayesbandit.data import checks

__all__ = ["ADR", "DR", "IPW", "Estimator", "Moments"]


def total(values: Array) -> Array:
    """The sum over the first axis, at no cost where that has one entry."""
    return values[0] if len(values) == 1 else values.sum(axis=0)


class Moments(NamedTuple):
    """A weighted mean, with what its variance needs.

    For values G with weights h, these are the sums of h, h^2, h^2 (G - mean) and h^2 (G - mean)^2.
    Keeping them about the running mean avoids cancellation.
    """

    mean: Array
    weight: Array
    squares: Array
    first: Array
    second: Array

    @classmethod
    def empty(cls, size: int) -> "Moments":
        return cls(*np.zeros((5, size)))

    def add(self, values: Array, weights: Array, repeats: Any = 1) -> "Moments":
        """Take in `values[N, K]` with `weights[N, K]`, each row `repeats[N, 1]` times."""
        repeated = repeats * weights
        weight = self.weight + total(repeated)
        shift = total(repeated * (values - self.mean)) / jnp.where(weight > 0, weight, 1)
        deviations = weights * (values - (self.mean + shift))
        return Moments(
            self.mean + shift,
            weight,
            self.squares + total(repeated * weights),
            self.first - shift * self.squares + total(repeated * deviations),
            self.second
            - shift * (2 * self.first - shift * self.squares)
            + total(repeats * deviations**2),
        )

    def variance(self, extra: Any = 0.0) -> Array:
        """sum h^2 ((G - mean)^2 + extra) / (sum h)^2, which is NaN before any weight."""
        return (jnp.maximum(self.second, 0) + extra * self.squares) / self.weight**2


class Scored(NamedTuple):
    """For each row and arm `[N, K]`, as things stood before the row.

    `probs` is 1 where `weights` is 0, so that it is safe to divide by.
    """

    scores: Array
    weights: Array
    probs: Array
    baselines: Array
    counts: Array


class Estimator(Component):
    """Weights are `p ** power`. The baseline is the arm's earlier mean, or 0 if not `robust`.

    Attributes
    ----------
    clip
        Probabilities are raised to at least this, in scores and in weights.
    warm_up
        An arm is not scored until it has this many rewards.
    scores, rewards
        The `Moments` of each arm's scores, and of its raw rewards.
    """

    scores: Moments
    rewards: Moments
    clip: float
    warm_up: float
    power: float = eqx.field(static=True)
    robust: bool = eqx.field(static=True)

    def __init__(
        self, arms: int, power: float, robust: bool, clip: float = 0.0, warm_up: int = 0
    ) -> None:
        self.scores = self.rewards = Moments.empty(checks.count("arms", arms))
        self.power, self.robust = power, robust
        self.clip = checks.number("clip", clip, least=0, most=1)
        self.warm_up = float(checks.count("warm_up", warm_up, least=0))

    @property
    def mean(self) -> Array:
        """The estimates `[K]`."""
        return self.scores.mean

    @property
    def variance(self) -> Array:
        """Their estimated variances `[K]`."""
        return self.scores.variance()

    def update(self, rows: Rows) -> Self:
        """Take in rows, in the order in which their arms were chosen."""
        return self.score(rows)[0]

    def score(
        self, rows: Rows, weights: Array | None = None, baselines: Array | None = None
    ) -> tuple[Self, Scored]:
        """`update` and the rows' scores, with any other `weights` and `baselines` `[N, K]`."""
        if rows.probs is None:
            raise ValueError("An estimator needs rows with all their probs.")
        repeats = 1 if rows.repeats is None else rows.repeats[:, None]
        valid, centre = rows.valid[:, None], self.rewards.mean
        pulled = (valid & (rows.arm[:, None] == jnp.arange(centre.size))).astype(float)
        reward = jnp.where(valid, rows.reward[:, None], 0)
        counts = self.rewards.weight + before(repeats * pulled)
        if baselines is None:
            earlier = centre + before(repeats * pulled * (reward - centre)) / jnp.maximum(counts, 1)
            baselines = earlier if self.robust else jnp.zeros_like(earlier)
        probs = jnp.maximum(rows.probs, self.clip)
        # A row that no policy chose has only zeros, and informs only the baselines.
        chosen = rows.probs.max(axis=1, keepdims=True) > 0 if rows.repeats is not None else True
        counted = valid & chosen & (probs > 0) & (counts >= self.warm_up)
        probs = jnp.where(counted, probs, 1)
        weights = jnp.where(counted, probs**self.power if weights is None else weights, 0)
        scores = baselines + pulled * (reward - baselines) / probs
        updated = self.replace(
            scores=self.scores.add(scores, weights),
            rewards=self.rewards.add(reward, pulled, repeats),
        )
        return updated, Scored(scores, weights, probs, baselines, counts)


def before(values: Array) -> Array:
    """Sums over the earlier rows."""
    return jnp.zeros_like(values) if len(values) == 1 else jnp.cumsum(values, axis=0) - values


def IPW(arms: int, **options: Any) -> Estimator:
    """Inverse propensity weighting: unbiased, but sensitive to the rewards' origin."""
    return Estimator(arms, power=0, robust=False, **options)


def DR(arms: int, **options: Any) -> Estimator:
    """Doubly robust scores with equal weights: unbiased, but heavy-tailed where p is small."""
    return Estimator(arms, power=0, robust=True, **options)


def ADR(arms: int, **options: Any) -> Estimator:
    """Doubly robust scores with weights sqrt(p), which must not depend on the row's context."""
    return Estimator(arms, power=0.5, robust=True, **options)
