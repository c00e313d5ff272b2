"""The distributions that an arm's expected reward can have."""

from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri
from jax.typing import ArrayLike

from bayesbandit.beliefs import log_odds
from bayesbandit.core import Cumulants, Marginals

_NODES = 64
_LONGEST_NETWORK = 64


class Continuous(Marginals):
    """Marginals with a CDF. It takes values on the scale of `upper_order`."""

    @abstractmethod
    def _rough_quantiles(self, z: Array, coarse: bool) -> Array:
        """About the quantiles `[G, K]` at the normal quantiles `z[G, 1]`."""

    @abstractmethod
    def _log_cdf(self, value: Array, coarse: bool) -> Array: ...

    def best_probs(self, nodes: int | None = None, available: Array | None = None) -> Array:
        """Each arm's probability of being the largest of those `available`, if independent.

        Half the nodes lie at the largest of the arms' quantiles, which follow the widest contender.
        The others are those of the arm with the highest floor, which is often far narrower.
        The maximum's mass between two nodes is shared in proportion to the rise in each log CDF.
        """
        nodes = nodes or _NODES
        reach = 3.0 + min(2.0, nodes / 64)
        z = jnp.asarray(np.linspace(-reach, reach + 1, nodes // 2)[:, None], float)
        quantiles = _where(available, self._rough_quantiles(z, nodes <= _NODES), -jnp.inf)
        is_surest = jnp.arange(quantiles.shape[1]) == quantiles[0].argmax()
        widest, surest = (
            jax.lax.cummax(values.max(axis=1))
            for values in (quantiles, jnp.where(is_surest, quantiles, -jnp.inf))
        )
        between = (surest + jnp.concatenate([surest[1:], surest[-1:]])) / 2
        below = self._log_cdf(_merged(widest, between)[:, None], nodes <= _NODES)
        below = _where(available, below, 0)
        rise = jnp.maximum(jnp.concatenate([below[1:], 0 * below[:1]]) - below, 0)
        total = rise.sum(axis=1, keepdims=True)
        mass = -jnp.exp(below.sum(axis=1, keepdims=True) + total) * jnp.expm1(-total)
        probs = (rise * jnp.where(total == 0, 0, mass / total)).sum(axis=0)
        return jnp.minimum(probs / probs.sum(), 1)  # XLA divides by multiplying, which can round up


class Normal(Continuous):
    """`Normal(loc, scale)`."""

    loc: Array
    scale: Array

    def mean(self) -> Array:
        return self.loc

    def sd(self) -> Array:
        return self.scale

    def upper(self, tail: ArrayLike) -> Array:
        return self.loc - self.scale * ndtri(jnp.asarray(tail, float))

    def best_probs(self, nodes: int | None = None, available: Array | None = None) -> Array:
        # Around 0, and with some spread, even arms that are known exactly can share a tie.
        loc = self.loc - _where(available, self.loc, -jnp.inf).max()
        return Continuous.best_probs(Normal(loc, jnp.maximum(self.scale, 1e-18)), nodes, available)

    def _rough_quantiles(self, z: Array, coarse: bool) -> Array:
        return self.loc + self.scale * z

    def _log_cdf(self, value: Array, coarse: bool) -> Array:
        z = jnp.minimum((value - self.loc) / self.scale, 10)
        return jnp.log(1 - 0.5 * jax.lax.erfc(z * 0.5**0.5))


class _OfLogOdds(Continuous):
    """A rising function of the offset of a Beta variable's log-odds from their mode."""

    @abstractmethod
    def _shapes(self) -> tuple[Array, Array]: ...

    @abstractmethod
    def _centre(self) -> Array:
        """The order at an offset of 0."""

    def _order(self, offset: Array) -> Array:
        return self._centre() + offset

    def _offset(self, order: Array) -> Array:
        return order - self._centre()

    def upper_order(self, tail: ArrayLike) -> Array:
        return self._order(log_odds.upper_offset(*self._shapes(), tail))

    def _rough_quantiles(self, z: Array, coarse: bool) -> Array:
        return self._order(self._on_grid(log_odds.rough_offset, z, coarse))

    def _log_cdf(self, value: Array, coarse: bool) -> Array:
        function = log_odds.rough_log_cdf if coarse else log_odds.log_cdf
        return self._on_grid(function, self._offset(value), coarse)

    def _on_grid(self, function: Callable[..., Array], grid: Array, coarse: bool) -> Array:
        """A coarse grid's error dwarfs that of float32, in which logarithms are far faster."""
        dtype = jnp.float32 if coarse else grid.dtype
        a, b = (shape.astype(dtype)[:, None] for shape in self._shapes())
        # The grid is the longer axis, and only the last one is vectorised.
        nodes = jax.lax.optimization_barrier(grid.T.astype(dtype))
        return jax.lax.optimization_barrier(function(a, b, nodes)).T.astype(grid.dtype)


class Beta(_OfLogOdds):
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

    def cumulants(self) -> Cumulants:
        """The Gamma CGF with a Beta's first three cumulants is an upper bound on the Beta's."""
        total, sd = self.alpha + self.beta, self.sd()
        return Cumulants(
            self.mean(),
            sd,
            2 * self.width * ((self.beta - self.alpha) / total) / ((total + 2) * sd),
        )

    def _shapes(self) -> tuple[Array, Array]:
        return self.alpha, self.beta

    def _centre(self) -> Array:
        return jnp.log(self.alpha / self.beta)


class Gamma(_OfLogOdds):
    """`Gamma(shape, rate)`."""

    shape: Array
    rate: Array

    def mean(self) -> Array:
        return self.shape / self.rate

    def sd(self) -> Array:
        return jnp.sqrt(self.shape) / self.rate

    def upper(self, tail: ArrayLike) -> Array:
        return jnp.exp(self.upper_order(tail))

    def cumulants(self) -> Cumulants:
        return Cumulants(self.mean(), self.sd(), 2 / jnp.sqrt(self.shape))

    def _shapes(self) -> tuple[Array, Array]:
        return self.shape, _boundless(self.shape)

    def _centre(self) -> Array:
        return jnp.log(self.mean())


class InverseGamma(_OfLogOdds):
    """`InverseGamma(shape, scale)`. Its mean is infinite for shapes up to 1, and its sd up to 2."""

    shape: Array
    scale: Array

    def mean(self) -> Array:
        return self.scale / jnp.maximum(self.shape - 1, 0)

    def sd(self) -> Array:
        return self.mean() / jnp.sqrt(jnp.maximum(self.shape - 2, 0))

    def upper(self, tail: ArrayLike) -> Array:
        return jnp.exp(self.upper_order(tail))

    def cumulants(self) -> Cumulants:
        """It has no CGF. These are its cumulants to first order in 1 / shape, and always finite."""
        widening = 1 + 1 / self.shape
        mean = self.scale / self.shape * widening
        return Cumulants(mean, mean * widening / jnp.sqrt(self.shape), 4 / jnp.sqrt(self.shape))

    def _shapes(self) -> tuple[Array, Array]:
        return _boundless(self.shape), self.shape

    def _centre(self) -> Array:
        return jnp.log(self.scale / self.shape)


class StudentT(_OfLogOdds):
    """`loc + scale * t(df)`. `mean` is the centre even for df <= 1; `sd` is infinite up to 2."""

    df: Array
    loc: Array
    scale: Array

    def mean(self) -> Array:
        return self.loc

    def sd(self) -> Array:
        return self.scale * jnp.sqrt(self.df / jnp.maximum(self.df - 2, 0))

    def upper(self, tail: ArrayLike) -> Array:
        return self.upper_order(tail)

    def cumulants(self) -> Cumulants:
        """It has no CGF. This Gaussian has its sd to first order in 1 / df, and stays finite."""
        return Cumulants(self.loc, self.scale * (1 + 1 / self.df))

    def _shapes(self) -> tuple[Array, Array]:
        return self.df / 2, self.df / 2

    def _centre(self) -> Array:
        return self.loc

    def _order(self, offset: Array) -> Array:
        return self.loc + self.scale * jnp.sqrt(self.df) * jnp.sinh(offset / 2)

    def _rough_quantiles(self, z: Array, coarse: bool) -> Array:
        largest = float(jnp.finfo(z.dtype).max) ** 0.4  # a vague prior's quantiles overflow
        return jnp.clip(super()._rough_quantiles(z, coarse), -largest, largest)

    def _offset(self, order: Array) -> Array:
        return 2 * jnp.arcsinh((order - self.loc) / (self.scale * jnp.sqrt(self.df)))


class MatchedBeta(Beta):
    """A Beta that stands in for another distribution with the same mean, variance and range."""

    has_exact_quantiles: ClassVar[bool] = False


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

    def cumulants(self) -> Cumulants:
        return jax.tree.map(lambda values: values[self.group], self.groups.cumulants())


def _where(available: Array | None, values: Array, fill: float) -> Array:
    return values if available is None else jnp.where(available, values, fill)


def _merged(first: Array, second: Array) -> Array:
    """Two rising sequences as one. Few entries are merged by a network, which vectorises."""
    size = first.size
    if size & (size - 1) or size > _LONGEST_NETWORK:
        return jnp.sort(jnp.concatenate([first, second]))
    values = jnp.concatenate([first, second[::-1]])
    while size:
        low, high = jnp.unstack(values.reshape(-1, 2, size), axis=1)
        values = jnp.stack([jnp.minimum(low, high), jnp.maximum(low, high)], axis=1).ravel()
        values, size = jax.lax.optimization_barrier(values), size // 2
    return values


def _boundless(shape: Array) -> Array:
    """A second Beta shape so large that the odds are a Gamma variable."""
    return 1e12 * jnp.maximum(shape, 1)
