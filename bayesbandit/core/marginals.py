"""The interface of an arm's own distribution."""

from abc import abstractmethod
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri
from jax.typing import ArrayLike

from bayesbandit.core.component import Component
from bayesbandit.core.records import Cumulants, Joint

TAIL_DRAWS = 10


class Marginals(Component):
    """The distribution of each arm's expected reward, one arm at a time."""

    has_exact_quantiles: ClassVar[bool] = True

    @abstractmethod
    def mean(self) -> Array:
        """The means `[K]`."""

    @abstractmethod
    def sd(self) -> Array:
        """The standard deviations `[K]`."""

    @abstractmethod
    def upper(self, tail: ArrayLike) -> Array:
        """The values `[K]` that are exceeded with probability `tail`."""

    def upper_order(self, tail: ArrayLike) -> Array:
        """An increasing function of `upper`, for families whose quantiles round into ties."""
        return self.upper(tail)

    def cumulants(self) -> Cumulants:
        """The CGFs, or finite stand-ins for them. The default is Gaussian."""
        return Cumulants(self.mean(), self.sd())

    def best_probs(self, nodes: int | None = None, available: Array | None = None) -> Array | None:
        """Each arm's chance of being best if arms are independent, or None if that takes draws."""
        return None

    def refined(self, joint: Joint) -> "Marginals":
        """These marginals or, if they rest on a few draws, those of the many in `joint`."""
        return self


class Draws(Marginals):
    """Weighted draws `[K, S]`, with weights `[S]` that sum to 1.

    Beyond the last few draws, a tail is continued as a Gaussian's would be, unless the draws are
    `complete`: every value that is possible.
    """

    draws: Array
    weights: Array
    complete: bool = eqx.field(static=True, default=False)

    @property
    def has_exact_quantiles(self) -> bool:  # type: ignore[override]
        return self.complete

    def mean(self) -> Array:
        return (self.draws * self.weights).sum(axis=-1)

    def sd(self) -> Array:
        return jnp.sqrt(((self.draws - self.mean()[:, None]) ** 2 * self.weights).sum(axis=-1))

    def cumulants(self) -> Cumulants:
        mean, sd = self.mean(), self.sd()
        standard = (self.draws - mean[:, None]) / jnp.where(sd > 0, sd, 1)[:, None]
        return Cumulants(mean, sd, (standard**3 * self.weights).sum(axis=-1))

    def upper(self, tail: ArrayLike) -> Array:
        tail = jnp.asarray(tail, float)
        weights = jnp.broadcast_to(self.weights, self.draws.shape)
        falling, weights = jax.lax.sort((-self.draws, weights), num_keys=1)
        beyond = jnp.cumsum(weights, axis=-1)

        def at(tail: ArrayLike) -> Array:
            index = (beyond[:, :-1] <= tail).sum(axis=-1, keepdims=True)
            return -jnp.take_along_axis(falling, index, axis=-1)[:, 0]

        if self.complete:
            return at(tail)
        edge = jnp.minimum(TAIL_DRAWS * (self.weights**2).sum(), 0.25)
        inner, median = jnp.clip(tail, edge, 1 - edge), at(0.5)
        stretch = jnp.where(inner == tail, 1, ndtri(tail) / ndtri(inner))
        return median + (at(inner) - median) * stretch

    def refined(self, joint: Joint) -> "Draws":
        return self.replace(draws=joint.draws, weights=joint.weights)
