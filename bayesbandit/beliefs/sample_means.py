"""Counts and sums of rewards, and the belief that needs nothing more."""

from typing import ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesbandit import random
from bayesbandit.beliefs import marginals
from bayesbandit.core import Belief, Context, Problem, Rows
from bayesbandit.core.component import Leaf


class Tally(NamedTuple):
    """Each arm's number of rewards and their sum.

    Both are floats. A simulation turns to float64 before float32 would stop counting exactly.
    """

    count: Leaf
    total: Leaf

    @classmethod
    def empty(cls, arms: int) -> "Tally":
        return cls(np.zeros(arms), np.zeros(arms))

    def add(self, rows: Rows) -> "Tally":
        return Tally(rows.added_to(self.count, 1.0), rows.added_to(self.total, rows.reward))

    def scaled(self, factor: Array) -> "Tally":
        return Tally(factor * self.count, factor * self.total)

    @property
    def mean(self) -> Array:
        """The sample means, and 0 for arms without data."""
        return self.total / jnp.where(self.count > 0, self.count, 1)


class SampleMeans(Belief):
    """Each arm's sample mean, with standard error `scale / sqrt(n)`.

    An arm without data has mean plus infinity, so that it is tried first.
    """

    scale: float = 1.0
    tally: Tally = Tally(None, None)
    waits_for_features: ClassVar[bool] = False
    is_posterior: ClassVar[bool] = False

    def prepare(self, problem: Problem) -> Self:
        problem.require_one_reward("A policy that uses sample means")
        return self.replace(tally=Tally.empty(problem.arms))

    def update(self, key: Array, rows: Rows) -> Self:
        return self.replace(tally=self.tally.add(rows))

    def forget(self, factor: Array) -> Self:
        return self.replace(tally=self.tally.scaled(factor))

    def sample(self, key: Array, context: Context) -> Array:
        arms = self.marginals(context)
        return arms.loc + arms.scale * random.normal(key, arms.loc.shape)

    def marginals(self, context: Context) -> marginals.Normal:
        count = self.tally.count
        mean = jnp.where(count > 0, self.tally.mean, jnp.inf)
        return marginals.Normal(mean, self.scale / jnp.sqrt(jnp.where(count > 0, count, 1)))
