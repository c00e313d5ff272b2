"""Exponential weights, for rewards that need not be stationary."""

import math
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesbandit.core import Context, Decision, Policy, Problem, Rows, Space, Support
from bayesbandit.core.component import UNPREPARED, Leaf
from bayesbandit.data import checks
from bayesbandit.designs.floors import even_probs
from bayesbandit.policies.learning import draw_from, require_single_arms


class Exp3(Policy):
    """Draw arms in proportion to `exp(-learning_rate * estimated loss)`, for rewards in [0, 1].

    A pull with probability p and reward r adds `(1 - r) / p` to its arm's estimated loss.

    Parameters
    ----------
    learning_rate
        The default is `sqrt(ln K / (t K))` in round t, which needs no horizon and keeps the regret
        under `2 sqrt(T K ln K)`.
    gamma
        A share of uniform exploration to mix in.
    """

    learning_rate: float | None
    gamma: float
    losses: Leaf = eqx.field(default=None, repr=False)
    waits_for_features: ClassVar[bool] = False

    def __init__(self, learning_rate: float | None = None, gamma: float = 0) -> None:
        given = learning_rate is not None
        self.learning_rate = (
            checks.number("learning_rate", learning_rate, above=0) if given else None
        )
        self.gamma = checks.number("gamma", gamma, least=0, most=1)

    def prepare(self, problem: Problem) -> Self:
        problem.require_rewards(Support(0, 1), "Exp3", "Rescale them, or use UCB(scale=...).")
        require_single_arms(problem, "Exp3")
        return self.replace(losses=np.zeros(problem.arms))

    def act(self, key: Array, context: Context, space: Space) -> Decision:
        rate = self.learning_rate
        if rate is None:
            rate = jnp.sqrt(math.log(space.arms) / space.arms / (context.round + 1.0))  # type: ignore[assignment]
        weighted = jax.nn.softmax(space.masked(-self.losses * rate, -jnp.inf))
        return draw_from(key, (1 - self.gamma) * weighted + self.gamma * even_probs(space))

    def update(self, key: Array, rows: Rows) -> Self:
        assert rows.probs is not None
        chance = jnp.take_along_axis(rows.probs, rows.arm[:, None], axis=1)[:, 0]
        if rows.repeats is not None:
            # For rows that it did not choose, an arm's share of them stands in.
            foreign = rows._replace(valid=rows.valid & (chance == 0))
            counts = foreign.sum_by_arm(1.0, self.losses.size)
            chance = jnp.where(chance > 0, chance, (counts / counts.sum())[rows.arm])
            rows = rows._replace(valid=rows.valid & (chance > 1e-100))  # discounted to nothing
        losses = self.losses + rows.sum_by_arm((1 - rows.reward) / chance, self.losses.size)
        return self.replace(losses=losses - losses.min())  # small numbers keep float32 precise

    def forget(self, factor: Array) -> Self:
        return self.replace(losses=factor * self.losses)


class Exp3P(Policy):
    """EXP3.P.1 (Auer et al., 2002): optimistic exponential weights, restarted as its plays double.

    Its regret bound holds with probability `1 - delta`, for rewards in [0, 1].
    """

    delta: float
    log_weights: Array = eqx.field(default=UNPREPARED, repr=False)
    epoch: Leaf = eqx.field(default=2.0, repr=False)
    plays: Leaf = eqx.field(default=0.0, repr=False)
    waits_for_features: ClassVar[bool] = False

    def __init__(self, delta: float = 0.05) -> None:
        self.delta = checks.number("delta", delta, above=0, least=0, most=1)
        self.log_weights, self.epoch, self.plays = UNPREPARED, 2.0, 0.0

    def prepare(self, problem: Problem) -> Self:
        problem.require_rewards(Support(0, 1), "Exp3P", "Rescale them, or use UCB(scale=...).")
        require_single_arms(problem, "Exp3P")
        return self.replace(log_weights=np.zeros(problem.arms))

    def act(self, key: Array, context: Context, space: Space) -> Decision:
        weighted = jax.nn.softmax(space.masked(self.log_weights, -jnp.inf))
        return draw_from(key, (1 - self._gamma) * weighted + self._gamma * even_probs(space))

    def update(self, key: Array, rows: Rows) -> Self:
        assert rows.probs is not None
        size, length = self.log_weights.size, jnp.exp2(self.epoch)
        miss = self.delta / ((self.epoch + 1) * (self.epoch + 2))
        bonus = 2 * jnp.sqrt(jnp.log(size * length / miss) / (size * length))
        gains = jnp.where(rows.arm[:, None] == jnp.arange(size), rows.reward[:, None], 0) + bonus
        known = rows.valid[:, None] & (rows.probs > 0)
        gains = jnp.where(known, rows.weights[:, None] * gains / rows.probs, 0).sum(axis=0)
        log_weights, plays = (
            self.log_weights + self._gamma / (3 * size) * gains,
            self.plays + rows.weights.sum(),
        )
        restarts = plays > length - 0.5
        return self.replace(
            log_weights=jnp.where(restarts, 0, log_weights - log_weights.max()),
            epoch=self.epoch + restarts,
            plays=jnp.where(restarts, 0, plays),
        )

    @property
    def _gamma(self) -> Array:
        size = self.log_weights.size
        return jnp.minimum(0.6, 2 * jnp.sqrt(0.6 * size * math.log(size) * jnp.exp2(-self.epoch)))
