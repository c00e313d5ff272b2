"""One side of a zero-sum matrix game."""

from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from bayesbandit import random
from bayesbandit.core import Cost, Cumulants, Decision, Space
from bayesbandit.solvers.saddle import game_strategies


class Minimax(Space):
    """The arms are a payoff matrix's cells, row by row, and the best action is a mixed strategy.

    A player chooses only a row or a column, so its probabilities are spread evenly along the other.

    Attributes
    ----------
    side
        "row" maximises the payoff and "column" minimises it. "both" is for `SelfPlay`.
    """

    rows: int = eqx.field(static=True)
    columns: int = eqx.field(static=True)
    side: str = eqx.field(static=True, default="row")
    slots: int = eqx.field(static=True, default=1, init=False)
    arms: int = eqx.field(static=True, default=0, init=False)
    ordinal: ClassVar[bool] = False

    def cost(self) -> Cost:
        return Cost(needs_float64=True)

    def prepare(self, arms: int) -> "Minimax":
        if arms != self.rows * self.columns:
            raise ValueError(
                f"A {self.rows} x {self.columns} game needs an arm for each cell, not {arms}."
            )
        return self.replace(arms=arms)

    def best(self, key: Array, scores: Array) -> Array:
        return self.decide(key, scores).arm

    def random(self, key: Array) -> Array:
        return random.argmax(key, jnp.zeros(self.arms))[None]

    def decide(self, key: Array, scores: Array) -> Decision:
        probs = self.best_probs(scores)
        return Decision(random.categorical(key, probs)[None], probs)

    def best_probs(self, scores: Array) -> Array:
        # A cell that must be tried first is worth a little more than any other to both sides.
        untried, seen = scores == jnp.inf, jnp.where(scores == jnp.inf, 0, scores)
        sign = 1 if self.side == "row" else -1
        return self._solve(jnp.where(untried, sign * (2 * jnp.abs(seen).max() + 1), scores), None)

    def optimistic_probs(self, cells: Cumulants) -> Array:
        """The VBOS strategy, treating the cells as independent and Gaussian."""
        return self._solve(cells.mean, cells.sd.reshape(self.rows, self.columns))

    def _solve(self, payoffs: Array, sd: Array | None) -> Array:
        if self.side == "both":
            raise ValueError("In a game with self_play=True, wrap the policy as SelfPlay(policy).")
        payoffs = payoffs.reshape(self.rows, self.columns)
        if self.side == "row":
            strategy = game_strategies(payoffs, sd)[0][:, None] / self.columns
        else:
            strategy = game_strategies(-payoffs.T, None if sd is None else sd.T)[0] / self.rows
        return jnp.broadcast_to(strategy, payoffs.shape).ravel()
