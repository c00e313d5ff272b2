"""Exponential weights, for rewards that need not be stationary."""

import math
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesbandit import checks
from bayesbandit.core import Context, Decision, Policy, Problem, Rows, Space, Support
from bayesbandit.policies.learning import draw_from, even_probs, require_single_arms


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
    losses: Any = eqx.field(default=None, repr=False)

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
        losses = self.losses + rows.sum_by_arm((1 - rows.reward) / chance, self.losses.size)
        return self.replace(losses=losses - losses.min())  # small numbers keep float32 precise

    def forget(self, factor: Array) -> Self:
        return self.replace(losses=factor * self.losses)
