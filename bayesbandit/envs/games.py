"""A zero-sum game whose payoffs must be learned."""

from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from bayesbandit import random
from bayesbandit.core import Context, Decision, Environment, Problem, Rows
from bayesbandit.core.component import UNPREPARED, Leaf
from bayesbandit.data import checks
from bayesbandit.solvers.saddle import game_strategies
from bayesbandit.spaces import Minimax

_MOST_MOVES = 1000
_INDIFFERENCE = 1e-7  # as a share of the payoffs' range, which is about the solver's accuracy


class MatrixGame(Environment):
    """The policy picks a row and an opponent a column. Both see the cell's payoff, with noise.

    The arms are the cells, row by row. Regret is the game's value less the expected payoff. The
    metric "gap" is how much both players could gain by switching to best responses.

    Parameters
    ----------
    payoffs
        The row player's `[rows, columns]`, or `[replicates, rows, columns]` for one game each.
    sd
        The standard deviation of the noise.
    self_play
        By default, the opponent knows the payoffs and the policy's mixed strategy, and responds
        best. With this, it is a copy of the policy, which must be wrapped as `SelfPlay(policy)`.
    """

    payoffs: Leaf
    sd: float
    value: Array
    space: Minimax
    self_play: bool = eqx.field(static=True)

    def __init__(self, payoffs: Any, sd: float = 1.0, *, self_play: bool = False) -> None:
        self.payoffs, self.sd = checks.array("payoffs", payoffs), checks.number("sd", sd, least=0)
        if self.payoffs.ndim not in (2, 3):
            raise ValueError(f"payoffs must be a matrix, but its shape is {self.payoffs.shape}.")
        shape = self.payoffs.shape[-2:]
        rows, columns = (checks.count("each side of payoffs", n, most=_MOST_MOVES) for n in shape)
        self.space = Minimax(rows, columns, "both" if self_play else "row").prepare(rows * columns)
        self.self_play, self.value = bool(self_play), UNPREPARED

    def problem(self) -> Problem:
        return Problem(tuple(range(self.space.arms)), self.space)

    def prepare(self, replicates: int, rounds: int) -> Self:
        if self.payoffs.ndim == 3:
            checks.one_for_each_replicate("payoffs", self.payoffs, replicates)
        return self

    def reset(self, key: Array, replicate: Array) -> Self:
        payoffs = self.payoffs[replicate] if self.payoffs.ndim == 3 else self.payoffs
        rows, columns = game_strategies(payoffs)
        return self.replace(payoffs=payoffs, value=rows @ payoffs @ columns)

    def step(
        self, key: Array, context: Context, decision: Decision
    ) -> tuple[Self, Rows, dict[str, Array]]:
        if decision.probs is None:
            raise TypeError("In a game, a policy must give its probabilities. Use space.decide.")
        tie_key, noise_key = random.split(key)
        joint, width = decision.probs.reshape(self.payoffs.shape), self.space.columns
        rows, columns = joint.sum(axis=1), joint.sum(axis=0)
        against = rows @ self.payoffs
        if not self.self_play:
            best = against <= against.min() + _INDIFFERENCE * jnp.ptp(self.payoffs)
            column, columns = random.argmax(tie_key, best * 1.0), best / best.sum()
            decision = Decision(
                decision.arm // width * width + column, jnp.outer(rows, columns).ravel()
            )
        reward = self.payoffs.ravel()[decision.arm] + self.sd * random.normal(noise_key, (1,))
        metrics = {
            "regret": self.value - against @ columns,
            "gap": (self.payoffs @ columns).max() - against.min(),
        }
        return self, Rows.answering(context, decision, reward), metrics
