"""Policies that explore for a while and then keep one action for good."""

import math
from abc import abstractmethod
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from bayesbandit.backend import threefry
from bayesbandit.core import Context, Decision, Policy, Problem, Rows, Space
from bayesbandit.core.component import UNPREPARED
from bayesbandit.data import checks
from bayesbandit.policies.learning import Chooser, choose_best, required_horizon


class _Committing(Chooser):
    """Explores, and then keeps the best sample mean.

    Commitment waits for the rewards, so with batches exploration runs to the end of one.
    """

    tie_key: Array = eqx.field(default=UNPREPARED, repr=False, kw_only=True)
    """The words of one key for all rounds, so that a tie at commitment is broken once."""

    @abstractmethod
    def _committed(self, count: Array, fewest: Array) -> Array:
        """Given the arms' counts `[K]`, and the least among those available."""

    @abstractmethod
    def _exploring_scores(self, context: Context, space: Space) -> Array: ...

    def reset(self, key: Array) -> Self:
        return self.replace(tie_key=jax.random.key_data(key))

    def update(self, key: Array, rows: Rows) -> Self:
        count = self.belief.tally.count
        # Arm by arm, so that one which is no longer offered cannot keep the question open.
        exploring = ~self._committed(count, count[rows.arm])
        return super().update(key, rows._replace(valid=rows.valid & exploring))

    def forget(self, factor: Array) -> Self:
        return Policy.forget(self, factor)

    def act(self, key: Array, context: Context, space: Space) -> Decision:
        count, means = self.belief.tally.count, self.belief.marginals(context).mean()
        committed = self._committed(count, space.masked(count, jnp.inf).min())
        scores = jnp.where(committed, means, self._exploring_scores(context, space))
        key = threefry.wrap(jnp.where(committed, self.tie_key, jax.random.key_data(key)))
        arm, probs, _ = choose_best(key, scores, space)
        if probs is None:
            return Decision(arm)
        return Decision(arm, jnp.where(committed, jnp.arange(space.arms) == arm[0], probs))


class ExploreThenCommit(_Committing):
    """Pull the arms in rotation, `m` times each, then keep the best sample mean.

    `planning.etc_pulls` suggests an `m`.
    """

    m: int
    randomises: ClassVar[bool] = False

    def __init__(self, m: int) -> None:
        self.m = checks.count("m", m, most=10**9)

    def prepare(self, problem: Problem) -> Self:
        if problem.horizon and self.m * problem.arms > problem.horizon * problem.space.slots:
            raise ValueError(
                f"ExploreThenCommit cannot pull {problem.arms} arms m={self.m} times each in "
                f"{problem.horizon} rounds. Lower m, or run more rounds."
            )
        return super().prepare(problem)

    def probs(self, key: Array, context: Context, space: Space) -> Array:
        """In place of rotation, the arms that lack pulls have even chances."""
        lacking = space.masked(self.belief.tally.count < self.m, False)
        even = lacking / jnp.maximum(lacking.sum(), 1)
        return jnp.where(lacking.any(), even, super().probs(key, context, space))

    def _committed(self, count: Array, fewest: Array) -> Array:
        return fewest >= self.m

    def _exploring_scores(self, context: Context, space: Space) -> Array:
        first = context.round % space.arms * space.slots
        return -((jnp.arange(space.arms) - first) % space.arms).astype(float)


class EpsilonFirst(_Committing):
    """Choose at random for `floor(epsilon T)` of T rounds, then keep the best sample mean.

    An arm that chance left out is pulled before the commitment. `planning.epsilon_first_pulls`
    suggests how long to explore.
    """

    epsilon: float
    budget: int = eqx.field(default=0, repr=False)

    def __init__(self, epsilon: float) -> None:
        self.epsilon = checks.number("epsilon", epsilon, least=0, most=1)

    def prepare(self, problem: Problem) -> Self:
        # Rounding first keeps 0.29 * 100 from becoming 28.
        rounds = math.floor(round(self.epsilon * required_horizon(problem, "EpsilonFirst"), 6))
        return super().prepare(problem).replace(budget=rounds * problem.space.slots)

    def _committed(self, count: Array, fewest: Array) -> Array:
        return (count.sum() >= self.budget) & (fewest > 0)

    def _exploring_scores(self, context: Context, space: Space) -> Array:
        count = self.belief.tally.count
        return ((count.sum() >= self.budget) & (count == 0)).astype(float)
