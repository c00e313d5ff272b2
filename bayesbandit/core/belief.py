"""The interface of beliefs."""

from abc import abstractmethod
from typing import ClassVar, Self

import jax.numpy as jnp
from jax import Array

from bayesbandit.backend import lanes
from bayesbandit.core.component import Component
from bayesbandit.core.marginals import Marginals
from bayesbandit.core.problem import Problem
from bayesbandit.core.records import Context, Joint, Rows

JOINT_DRAWS = 256
"""How many draws stand in for a distribution that has no closed form."""


class Belief(Component):
    """What is known about the arms' expected rewards."""

    iterative: ClassVar[bool] = False
    """Whether an update can take a long time, which depends on the data. Replicates then run one
    at a time, so that none waits for another."""
    is_posterior: ClassVar[bool] = True
    """False if its draws are fit to choose by, but not to summarise an experiment."""

    @property
    def width(self) -> int:
        """About how many numbers one row's update involves. This sizes large updates."""
        return 1

    def prepare(self, problem: Problem) -> "Belief":
        """Check the problem and size the state for it."""
        return self

    def reset(self, key: Array) -> Self:
        """Draw whatever differs between replicates at the start."""
        return self

    @abstractmethod
    def update(self, key: Array, rows: Rows) -> Self:
        """Learn from a batch of rows."""

    def forget(self, factor: Array) -> Self:
        """Multiply the weight of all rows so far by `factor`. An `update` follows."""
        raise TypeError(f"{type(self).__name__} cannot be discounted, as it has no forget method.")

    @abstractmethod
    def sample(self, key: Array, context: Context) -> Array:
        """One joint draw of the expected rewards `[K]`."""

    def sample_order(self, key: Array, context: Context) -> Array:
        """An increasing function of `sample`, for families whose draws round into ties."""
        return self.sample(key, context)

    @abstractmethod
    def marginals(self, context: Context) -> Marginals:
        """Each arm's distribution on its own."""

    def has_independent_arms(self) -> bool:
        """Whether the marginals are the whole distribution."""
        return False

    def joint(self, key: Array, context: Context) -> Joint:
        """Many joint draws of the expected rewards."""
        draws = lanes.over_keys(lambda key: self.sample(key, context), key, JOINT_DRAWS)
        return Joint(draws, jnp.full(JOINT_DRAWS, 1 / JOINT_DRAWS))

    def best_probs(self, key: Array, context: Context, available: Array | None = None) -> Array:
        """Each arm's probability `[K]` of being the best of those `available`."""
        if self.has_independent_arms():
            return self.marginals(context).best_probs(available=available)  # type: ignore[attr-defined]
        return self.joint(key, context).among(available).wins().sum(axis=1)

    def diagnostics(self) -> dict[str, Array]:
        """Counts of the refits so far, and of what went wrong in them."""
        return {}
