"""The distributions that an arm's expected reward can have."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri
from jax.typing import ArrayLike

from bayesbandit.beliefs.log_odds import upper_offset
from bayesbandit.core import Marginals

_TAIL_DRAWS = 10


class Normal(Marginals):
    loc: Array
    scale: Array

    def mean(self) -> Array:
        return self.loc

    def sd(self) -> Array:
        return self.scale

    def upper(self, tail: ArrayLike) -> Array:
        return self.loc - self.scale * ndtri(jnp.asarray(tail, float))


class Beta(Marginals):
    """`low + width * Beta(alpha, beta)`."""

    alpha: Array
    beta: Array
    low: Array | float = 0.0
    width: Array | float = 1.0

    def mean(self) -> Array:
        return self.low + self.width * (self.alpha / (self.alpha + self.beta))

    def sd(self) -> Array:
        total = self.alpha + self.beta
        return self.width * jnp.sqrt(self.alpha / total * (self.beta / total) / (total + 1))

    def upper(self, tail: ArrayLike) -> Array:
        return self.low + self.width * jax.nn.sigmoid(self.upper_order(tail))

    def upper_order(self, tail: ArrayLike) -> Array:
        return jnp.log(self.alpha / self.beta) + upper_offset(self.alpha, self.beta, tail)


class Gamma(Marginals):
    shape: Array
    rate: Array

    def mean(self) -> Array:
        return self.shape / self.rate

    def sd(self) -> Array:
        return jnp.sqrt(self.shape) / self.rate

    def upper(self, tail: ArrayLike) -> Array:
        return jnp.exp(self.upper_order(tail))

    def upper_order(self, tail: ArrayLike) -> Array:
        return jnp.log(self.mean()) + upper_offset(self.shape, _boundless(self.shape), tail)


class InverseGamma(Marginals):
    """The mean is infinite for shapes up to 1, and the sd for shapes up to 2."""

    shape: Array
    scale: Array

    def mean(self) -> Array:
        return self.scale / jnp.maximum(self.shape - 1, 0)

    def sd(self) -> Array:
        return self.mean() / jnp.sqrt(jnp.maximum(self.shape - 2, 0))

    def upper(self, tail: ArrayLike) -> Array:
        return jnp.exp(self.upper_order(tail))

    def upper_order(self, tail: ArrayLike) -> Array:
        offset = upper_offset(_boundless(self.shape), self.shape, tail)
        return jnp.log(self.scale / self.shape) + offset


class StudentT(Marginals):
    """`mean` is the centre even where df <= 1. The sd is infinite for df <= 2."""

    df: Array
    loc: Array
    scale: Array

    def mean(self) -> Array:
        return self.loc

    def sd(self) -> Array:
        return self.scale * jnp.sqrt(self.df / jnp.maximum(self.df - 2, 0))

    def upper(self, tail: ArrayLike) -> Array:
        # t = sqrt(df) sinh(y / 2), where y is the log-odds of Beta(df / 2, df / 2).
        offset = upper_offset(self.df / 2, self.df / 2, tail)
        return self.loc + self.scale * jnp.sqrt(self.df) * jnp.sinh(offset / 2)


class MatchedBeta(Beta):
    """A Beta that stands in for another distribution with the same mean, variance and range."""

    has_exact_quantiles: ClassVar[bool] = False


class Draws(Marginals):
    """Weighted draws `[K, S]`, with weights `[S]` that sum to 1.

    Beyond the last few draws, a tail is continued as a Gaussian's would be, unless the draws are
    `complete`: every value that is possible.
    """

    draws: Array
    weights: Array
    complete: bool = eqx.field(static=True, default=False)

    def mean(self) -> Array:
        return (self.draws * self.weights).sum(axis=-1)

    def sd(self) -> Array:
        return jnp.sqrt(((self.draws - self.mean()[:, None]) ** 2 * self.weights).sum(axis=-1))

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
        edge = jnp.minimum(_TAIL_DRAWS * (self.weights**2).sum(), 0.25)
        inner, median = jnp.clip(tail, edge, 1 - edge), at(0.5)
        stretch = jnp.where(inner == tail, 1, ndtri(tail) / ndtri(inner))
        return median + (at(inner) - median) * stretch


class Indexed(Marginals):
    """Arm k has the distribution of group `group[k]`."""

    groups: Marginals
    group: Array

    @property
    def has_exact_quantiles(self) -> bool:  # type: ignore[override]
        return self.groups.has_exact_quantiles

    def mean(self) -> Array:
        return self.groups.mean()[self.group]

    def sd(self) -> Array:
        return self.groups.sd()[self.group]

    def upper(self, tail: ArrayLike) -> Array:
        return self.groups.upper(tail)[self.group]

    def upper_order(self, tail: ArrayLike) -> Array:
        return self.groups.upper_order(tail)[self.group]


def _boundless(shape: Array) -> Array:
    """A second Beta shape so large that the odds are a Gamma variable."""
    return 1e12 * jnp.maximum(shape, 1)
