"""The interface of beliefs."""

from abc import abstractmethod
from typing import ClassVar, Self

import jax.numpy as jnp
from jax import Array

from bayesbandit.backend import lanes, threefry
from bayesbandit.core.component import Component
from bayesbandit.core.marginals import Draws, Marginals
from bayesbandit.core.problem import Problem
from bayesbandit.core.records import Context, Joint, Rows

JOINT_DRAWS = 256
"""How many draws stand in for a distribution that has no closed form."""


class Belief(Component):
    """What is known about the arms' expected rewards. `update` and `sample` are all it needs."""

    is_posterior: ClassVar[bool] = True
    """False if its draws are fit to choose by, but not to summarise an experiment."""
    waits_for_features: ClassVar[bool] = True
    """As for `Policy`."""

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

    def marginals(self, context: Context) -> Marginals:
        """Each arm's distribution on its own. The default is that of some draws."""
        return Draws(*self.joint(threefry.fold_in(threefry.seed_key(0), context.round), context))

    def has_independent_arms(self) -> bool:
        """Whether the marginals are the whole distribution."""
        return False

    def joint(self, key: Array, context: Context) -> Joint:
        """Many joint draws of the expected rewards."""
        return self.many_draws(key, context, JOINT_DRAWS)

    def many_draws(self, key: Array, context: Context, count: int) -> Joint:
        """`count` joint draws; or all of them, for a belief that is a set of draws."""
        draws = lanes.over_keys(lambda key: self.sample(key, context), key, count)
        return Joint(draws, jnp.full(count, 1 / count))

    def parameter_draws(self, key: Array, count: int) -> tuple[dict[str, Array], Array]:
        """For a model's belief: its parameters, with the draws last, and the draws' weights."""
        raise TypeError(f"{type(self).__name__} has no parameters to draw.")

    def best_probs(self, key: Array, context: Context, available: Array | None = None) -> Array:
        """Each arm's probability `[K]` of being the best of those `available`."""
        if self.has_independent_arms():
            exact = self.marginals(context).best_probs(available=available)
            if exact is not None:
                return exact
        return self.joint(key, context).among(available).wins().sum(axis=1)

    def diagnostics(self) -> dict[str, Array]:
        """Counts of the refits so far, and of what went wrong in them."""
        return {}
