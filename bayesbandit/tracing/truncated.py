"""A truncated Normal, computed in logs. NumPyro's is NaN once the kept mass underflows."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import log_ndtr, ndtri
from jax.scipy.stats import norm

from bayesbandit import random

_FAMILIES = (
    dist.LeftTruncatedDistribution,
    dist.RightTruncatedDistribution,
    dist.TwoSidedTruncatedDistribution,
)
_DEEP = -30.0  # the log tail beyond which Newton's method takes over from `ndtri`


class TruncatedNormal(NamedTuple):
    """`loc + scale * z`, for a standard normal z between `near` and `far`, which may be None.

    `scale` has the sign that puts the kept mass on the right, where tails are precise.
    """

    loc: Array
    scale: Array
    near: Array
    far: Array | None
    bounds: tuple[Array | None, Array | None]

    @classmethod
    def of(cls, distribution: Any) -> "TruncatedNormal | None":
        """None for any other distribution."""
        if type(distribution) not in _FAMILIES or type(distribution.base_dist) is not dist.Normal:
            return None
        loc, scale = distribution.base_dist.loc, distribution.base_dist.scale
        low, high = (getattr(distribution, end, None) for end in ("low", "high"))
        if low is None or high is None:
            scale = scale if high is None else -scale
            return cls(
                loc, scale, ((low if high is None else high) - loc) / scale, None, (low, high)
            )
        is_left = low + high < 2 * loc
        scale = jnp.where(is_left, -scale, scale)
        near, far = jnp.where(is_left, high, low), jnp.where(is_left, low, high)
        # An end may be infinite, which would make gradients NaN.
        near, far = (
            jnp.clip(end - loc, -1e9 * abs(scale), 1e9 * abs(scale)) for end in (near, far)
        )
        return cls(loc, scale, near / scale, far / scale, (low, high))

    def log_prob(self, value: Array) -> Array:
        """For a value within the bounds."""
        z = (value - self.loc) / self.scale
        return norm.logpdf(z) - jnp.log(jnp.abs(self.scale)) - self._log_mass()

    def mean(self) -> Array:
        z = jnp.exp(norm.logpdf(self.near) - self._log_mass())
        if self.far is not None:
            z -= jnp.exp(norm.logpdf(self.far) - self._log_mass())
        return self._value(z)

    def draw(self, key: Array, shape: tuple[int, ...]) -> Array:
        level = random.uniform(key, shape)
        log_tail = jnp.log(level) + log_ndtr(-self.near)
        if self.far is not None:
            log_tail = jnp.logaddexp(log_tail, jnp.log1p(-level) + log_ndtr(-self.far))
        deep = jnp.sqrt(-2 * jnp.minimum(log_tail, _DEEP))
        for _ in range(3):
            deep += (log_ndtr(-deep) - jnp.minimum(log_tail, _DEEP)) / (deep + 1 / deep)
        return self._value(jnp.where(log_tail < _DEEP, deep, -ndtri(jnp.exp(log_tail))))

    def _value(self, z: Array) -> Array:
        """Rounding must not take it past a bound."""
        return jnp.clip(self.loc + self.scale * z, *self.bounds)

    def _log_mass(self) -> Array:
        beyond = log_ndtr(-self.near)
        return (
            beyond
            if self.far is None
            else beyond + jnp.log(-jnp.expm1(log_ndtr(-self.far) - beyond))
        )
