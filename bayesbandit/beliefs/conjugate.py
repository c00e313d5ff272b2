"""Exact posteriors for arms with parameters of their own.

Each keeps its prior apart from the data's statistics, so that counts stay whole numbers.
"""

from abc import abstractmethod
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax

from bayesbandit import random
from bayesbandit.backend import lanes
from bayesbandit.beliefs import marginals
from bayesbandit.beliefs.sample_means import Tally
from bayesbandit.core import Belief, Context, Rows
from bayesbandit.core.component import Leaf
from bayesbandit.tracing.distributions import Valued


class Conjugate(Belief):
    """An exact posterior that can also draw its own parameters."""

    @abstractmethod
    def parameters(self, key: Array) -> dict[str, Array]:
        """One draw of the parameters, by the roles that `find_conjugacy` gives them."""

    def parameter_draws(self, key: Array, count: int) -> tuple[dict[str, Array], Array]:
        return lanes.over_keys(self.parameters, key, count), jnp.full(count, 1 / count)

    @abstractmethod
    def likelihood(self, parameters: dict[str, Array], rows: Rows) -> dist.Distribution:
        """The distribution of the rows' rewards that `update` assumes."""


class _Tallied(Conjugate):
    """A family whose sufficient statistics are the count and the sum."""

    tally: eqx.AbstractVar[Tally]

    def has_independent_arms(self) -> bool:
        return True

    def update(self, key: Array, rows: Rows) -> Self:
        return self.replace(tally=self.tally.add(rows))

    def forget(self, factor: Array) -> Self:
        return self.replace(tally=self.tally.scaled(factor))


class _ShapeAndRate(_Tallied):
    """A family whose prior has the two parameters `alpha` and `beta`."""

    alpha: Array
    beta: Array
    tally: Tally

    def __init__(self, alpha: Any, beta: Any) -> None:
        self.alpha, self.beta, self.tally = alpha, beta, Tally.empty(alpha.size)


class BetaBernoulliBelief(_ShapeAndRate):
    """`Beta(alpha + successes, beta + failures)` for each arm."""

    def marginals(self, context: Context | None = None) -> marginals.Beta:
        count, wins = self.tally
        return marginals.Beta(self.alpha + wins, self.beta + jnp.maximum(count - wins, 0))

    def sample_order(self, key: Array, context: Context | None = None) -> Array:
        arms = self.marginals()
        return random.logit_beta(key, arms.alpha, arms.beta, jnp.minimum(self.alpha, self.beta))

    def sample(self, key: Array, context: Context | None = None) -> Array:
        return jax.nn.sigmoid(self.sample_order(key))

    def parameters(self, key: Array) -> dict[str, Array]:
        return {"probability": self.sample(key)}

    def likelihood(self, parameters: dict[str, Array], rows: Rows) -> dist.Distribution:
        return dist.Bernoulli(parameters["probability"][rows.arm])


class GammaPoissonBelief(_ShapeAndRate):
    """`Gamma(alpha + total, beta + count)` for each arm."""

    def marginals(self, context: Context | None = None) -> marginals.Gamma:
        return marginals.Gamma(self.alpha + self.tally.total, self.beta + self.tally.count)

    def sample_order(self, key: Array, context: Context | None = None) -> Array:
        arms = self.marginals()
        return jnp.log(arms.mean()) + random.log_gamma(key, arms.shape, self.alpha)

    def sample(self, key: Array, context: Context | None = None) -> Array:
        return jnp.exp(self.sample_order(key))

    def parameters(self, key: Array) -> dict[str, Array]:
        return {"rate": self.sample(key)}

    def likelihood(self, parameters: dict[str, Array], rows: Rows) -> dist.Distribution:
        return dist.Poisson(parameters["rate"][rows.arm])


class GammaExponentialBelief(_ShapeAndRate):
    """The Gamma posterior is on the rate, and the expected reward is its reciprocal."""

    def marginals(self, context: Context | None = None) -> marginals.InverseGamma:
        return marginals.InverseGamma(self.alpha + self.tally.count, self.beta + self.tally.total)

    def sample_order(self, key: Array, context: Context | None = None) -> Array:
        arms = self.marginals()
        return jnp.log(arms.scale / arms.shape) - random.log_gamma(key, arms.shape, self.alpha)

    def sample(self, key: Array, context: Context | None = None) -> Array:
        return jnp.exp(self.sample_order(key))

    def parameters(self, key: Array) -> dict[str, Array]:
        return {"rate": jnp.exp(-self.sample_order(key))}

    def likelihood(self, parameters: dict[str, Array], rows: Rows) -> dist.Distribution:
        return dist.Exponential(parameters["rate"][rows.arm])


class NormalNormalBelief(_Tallied):
    """A Normal mean under known noise. The prior is worth `kappa = (noise / sd) ** 2` rewards."""

    mean: Array
    kappa: Array
    noise: Array
    tally: Tally

    def __init__(self, mean: Any, sd: Any, noise: Any) -> None:
        self.mean, self.kappa, self.noise = mean, (noise / sd) ** 2, noise
        self.tally = Tally.empty(mean.size)

    def marginals(self, context: Context | None = None) -> marginals.Normal:
        spread = lax.rsqrt(self.kappa + self.tally.count)
        loc = self.mean + (self.tally.total - self.tally.count * self.mean) * spread * spread
        return marginals.Normal(loc, self.noise * spread)

    def sample(self, key: Array, context: Context | None = None) -> Array:
        arms = self.marginals()
        return arms.loc + arms.scale * random.normal(key, arms.loc.shape)

    def parameters(self, key: Array) -> dict[str, Array]:
        return {"mean": self.sample(key)}

    def likelihood(self, parameters: dict[str, Array], rows: Rows) -> dist.Distribution:
        return dist.Normal(parameters["mean"][rows.arm], self.noise[rows.arm])


class NormalInverseGammaBelief(Conjugate):
    """Normal means and variances, both unknown.

    Arm k has the noise variance of group `noise_group[k]`, or its own if that is None.
    """

    mean: Array
    kappa: Array
    alpha: Array
    beta: Array
    noise_group: Array | None
    tally: Tally
    squares: Leaf
    """Each arm's sum of squared deviations from its sample mean."""

    def __init__(
        self, mean: Any, kappa: Any, alpha: Any, beta: Any, noise_group: Any = None
    ) -> None:
        self.mean, self.kappa, self.alpha, self.beta = mean, kappa, alpha, beta
        self.noise_group = noise_group
        self.tally, self.squares = Tally.empty(mean.size), np.zeros(mean.size)

    def update(self, key: Array, rows: Rows) -> Self:
        # Deviations from the new mean: sums of raw squares would cancel.
        tally = self.tally.add(rows)
        moved = self.tally.count * (tally.mean - self.tally.mean) ** 2
        fresh = rows.sum_by_arm((rows.reward - tally.mean[rows.arm]) ** 2, self.mean.size)
        return self.replace(tally=tally, squares=self.squares + (moved + fresh))

    def forget(self, factor: Array) -> Self:
        return self.replace(tally=self.tally.scaled(factor), squares=factor * self.squares)

    def marginals(self, context: Context | None = None) -> marginals.StudentT:
        loc, kappa, alpha, beta = self._posterior()
        scale = jnp.sqrt(self._by_arm(beta / alpha) / kappa)
        return marginals.StudentT(2 * self._by_arm(alpha), loc, scale)

    def sample(self, key: Array, context: Context | None = None) -> Array:
        return self.parameters(key)["mean"]

    def parameters(self, key: Array) -> dict[str, Array]:
        loc, kappa, alpha, beta = self._posterior()
        noise_key, mean_key = random.split(key)
        log_precision = jnp.log(alpha / beta) + random.log_gamma(noise_key, alpha, self.alpha)
        # Vague priors draw variances that overflow, and the arm must still get a finite score.
        log_sd = jnp.minimum(-log_precision / 2, np.log(jnp.finfo(loc.dtype).max) / 2)
        spread = self._by_arm(jnp.exp(log_sd)) * lax.rsqrt(kappa)
        mean = loc + spread * random.normal(mean_key, loc.shape)
        return {"mean": mean, "precision": jnp.exp(-2 * log_sd)}

    def likelihood(self, parameters: dict[str, Array], rows: Rows) -> dist.Distribution:
        noise = self._by_arm(lax.rsqrt(parameters["precision"]))
        return dist.Normal(parameters["mean"][rows.arm], noise[rows.arm])

    def has_independent_arms(self) -> bool:
        return self.noise_group is None

    def _posterior(self) -> tuple[Array, Array, Array, Array]:
        count = self.tally.count
        kappa, surprise = self.kappa + count, self.tally.mean - self.mean
        squares = self.squares + self.kappa * count / kappa * surprise**2
        loc = self.mean + count / kappa * surprise
        return loc, kappa, self.alpha + self._pool(count) / 2, self.beta + self._pool(squares) / 2

    def _pool(self, values: Array) -> Array:
        if self.noise_group is None:
            return values
        return Rows(self.noise_group, None, jnp.ones(values.size, bool)).sum_by_arm(
            values, self.alpha.size
        )

    def _by_arm(self, values: Array) -> Array:
        return values if self.noise_group is None else jnp.asarray(values)[self.noise_group]


class DirichletCategoricalBelief(Conjugate):
    """A reward is one of `values[C]`, and `alpha` and `counts` are `[K, C]`."""

    alpha: Array
    values: Array
    counts: Leaf

    def __init__(self, alpha: Any, values: Any) -> None:
        self.alpha, self.values, self.counts = alpha, values, np.zeros(alpha.shape)

    def update(self, key: Array, rows: Rows) -> Self:
        category = jnp.abs(rows.reward[:, None] - self.values).argmin(axis=1)
        cells = rows._replace(arm=rows.arm * self.values.size + category.astype("int32"))
        added = cells.sum_by_arm(1.0, self.counts.size).reshape(self.counts.shape)
        return self.replace(counts=self.counts + added)

    def forget(self, factor: Array) -> Self:
        return self.replace(counts=factor * self.counts)

    def marginals(self, context: Context | None = None) -> marginals.Beta:
        """A Beta with the exact mean and variance, which is exact itself for two values."""
        alpha = self.alpha + self.counts
        total = alpha.sum(axis=1)
        low, width = self.values.min(), self.values.max() - self.values.min()
        probs, unit = alpha / total[:, None], (self.values - low) / width
        mean, rest = (probs * unit).sum(axis=1), (probs * (1 - unit)).sum(axis=1)
        spread = (probs * (unit - mean[:, None]) ** 2).sum(axis=1)
        size = total + (total + 1) * (probs * unit * (1 - unit)).sum(axis=1) / spread
        return marginals.MatchedBeta(size * mean, size * rest, low, width)

    def sample(self, key: Array, context: Context | None = None) -> Array:
        return (self.parameters(key)["probs"] * self.values).sum(axis=1)

    def parameters(self, key: Array) -> dict[str, Array]:
        alpha = self.alpha + self.counts
        return {"probs": jax.nn.softmax(jnp.log(alpha) + random.log_gamma(key, alpha, self.alpha))}

    def likelihood(self, parameters: dict[str, Array], rows: Rows) -> dist.Distribution:
        return Valued(parameters["probs"][rows.arm], self.values)
