"""What we need to know about NumPyro's distributions, and one that it lacks."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import biject_to, constraints

from bayesbandit import random
from bayesbandit.tracing import transformed
from bayesbandit.tracing.truncated import TruncatedNormal


class _Listed(constraints.Constraint):
    """The constraint of being one of some values."""

    is_discrete = True

    def __init__(self, values: Array) -> None:
        self.values = values

    def __call__(self, value: Array) -> Array:
        return (jnp.asarray(value)[..., None] == self.values).any(axis=-1)

    def feasible_like(self, prototype: Array) -> Array:
        return jnp.broadcast_to(self.values[0], jnp.shape(prototype))

    def tree_flatten(self) -> Any:
        return (self.values,), (("values",), {})


class Valued(dist.Distribution):
    """One of `values[C]`, drawn with `probs[..., C]`."""

    arg_constraints: ClassVar = {"probs": constraints.simplex, "values": constraints.real_vector}

    def __init__(self, probs: Array, values: Array) -> None:
        self.probs, self.values = probs, jnp.asarray(values)
        super().__init__(batch_shape=probs.shape[:-1], validate_args=False)

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> Any:
        return _Listed(self.values)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.values[_category(key, self.probs, (*sample_shape, *self.batch_shape))]

    def log_prob(self, value: Array) -> Array:
        return jnp.log((self.probs * (jnp.asarray(value)[..., None] == self.values)).sum(axis=-1))

    @property
    def mean(self) -> Array:
        return (self.probs * self.values).sum(axis=-1)

    @property
    def variance(self) -> Array:
        return (self.probs * (self.values - self.mean[..., None]) ** 2).sum(axis=-1)


def unwrapped(distribution: Any, masks: bool = False) -> Any:
    """The distribution under `expand` and `to_event`, and under `mask` if asked."""
    wrappers = [dist.ExpandedDistribution, dist.Independent] + [dist.MaskedDistribution] * masks
    while type(distribution) in wrappers:
        distribution = distribution.base_dist
    return distribution


def mask(distribution: Any) -> Any:
    """Which entries count in the density, after any masks."""
    outer = unwrapped(distribution)
    return outer._mask & mask(outer.base_dist) if type(outer) is dist.MaskedDistribution else True


def log_prob(distribution: Any, value: Array) -> Array:
    """NumPyro rules out values beyond a bound only while its validation is on. This always does."""
    base = unwrapped(distribution, masks=True)
    if not distribution.event_dim and (truncated := TruncatedNormal.of(base)):
        density = jnp.where(base.support(value), truncated.log_prob(value), -jnp.inf)
        density = jnp.where(mask(distribution), density, 0)
        return density + jnp.zeros(distribution.batch_shape)
    density = distribution.log_prob(value)
    bounds = [getattr(base.support, end, 0) for end in ("lower_bound", "upper_bound")]
    if base._validate_args or all(isinstance(bound, int | float) for bound in bounds):
        return density
    is_inside = base.support(value) | jnp.logical_not(mask(distribution))
    events = tuple(range(jnp.ndim(density), is_inside.ndim))
    return jnp.where(is_inside.all(axis=events), density, -jnp.inf)


def base_support(distribution: Any) -> Any:
    """The constraint on a distribution's values, without `to_event`."""
    support = distribution.support
    while type(support) is type(constraints.independent(constraints.real, 1)):
        support = support.base_constraint
    return support


def site_shape(site: dict[str, Any]) -> tuple[int, ...]:
    return tuple(site["fn"].shape(site["kwargs"].get("sample_shape", ())))


def plausible(site: dict[str, Any], noise: Callable[..., Array] = jnp.zeros) -> Array:
    """A value in a site's support, found without its sampler, and moved by `noise(shape)`."""
    support, shape = base_support(site["fn"]), site_shape(site)
    if not support.is_discrete:
        transform = biject_to(support)
        return transform(noise(transform.inverse_shape(shape)))
    lowest = support.feasible_like(jnp.zeros(shape, "int32"))
    lowest = lowest if hasattr(support, "values") else jnp.asarray(lowest).astype("int32")
    if support.event_dim:
        return lowest
    return jnp.where((noise(shape) > 0) & support(lowest + 1), lowest + 1, lowest)


def mean(distribution: Any) -> Array:
    """The mean. Raises NotImplementedError where there is none, or only that of a label."""
    base = unwrapped(distribution, masks=True)
    if isinstance(base, dist.CategoricalProbs | dist.CategoricalLogits | dist.Cauchy):
        raise NotImplementedError
    if type(base) is dist.TransformedDistribution:
        inner = unwrapped(base.base_dist)
        if isinstance(inner, dist.Cauchy):
            raise NotImplementedError
        found = transformed.mean(inner, base.transforms, base.support)
    else:
        found = truncated.mean() if (truncated := TruncatedNormal.of(base)) else base.mean
    return jnp.broadcast_to(found, distribution.shape()).astype(float)


def draw(key: Array, distribution: Any) -> Array:
    """Sample as `distribution.sample` does, but without loops for the common families."""
    base = unwrapped(distribution, masks=True)
    if truncated := TruncatedNormal.of(base):
        return truncated.draw(key, distribution.shape())
    if isinstance(base, dist.BinomialProbs | dist.BinomialLogits | dist.BetaBinomial):
        whole = copy.copy(base)  # NumPyro draws only from a whole number of trials, typed as one
        whole.total_count = jnp.asarray(base.total_count).astype(int)
        return whole.expand(distribution.shape()).sample(key)
    if type(base) is dist.ImproperUniform:  # only somewhere for a sampler to start
        return plausible({"fn": distribution, "kwargs": {}}, partial(random.normal, key))
    sampler = _SAMPLERS.get(type(base))
    return distribution.sample(key) if sampler is None else sampler(key, base, distribution.shape())


def _category(key: Array, probs: Array, shape: tuple[int, ...]) -> Array:
    below = jnp.cumsum(probs, axis=-1)
    return (below[..., :-1] < random.uniform(key, shape)[..., None] * below[..., -1:]).sum(axis=-1)


def _gamma(key: Array, shape: Array, size: tuple[int, ...]) -> Array:
    ratio = jnp.exp(random.log_gamma(key, jnp.broadcast_to(shape, size).astype(float), shape))
    return jnp.maximum(shape * ratio, jnp.finfo(ratio.dtype).tiny)


def _student(key: Array, base: Any, shape: tuple[int, ...]) -> Array:
    normal_key, gamma_key = random.split(key)
    precision = _gamma(gamma_key, base.df / 2, shape) / (base.df / 2)
    return base.loc + base.scale * random.normal(normal_key, shape) / jnp.sqrt(precision)


def _gamma_poisson(key: Array, base: Any, shape: tuple[int, ...]) -> Array:
    count_key, gamma_key = random.split(key)
    return random.poisson(count_key, _gamma(gamma_key, base.concentration, shape) / base.rate)


def _beta(key: Array, base: Any, shape: tuple[int, ...]) -> Array:
    shapes = (
        jnp.broadcast_to(c, shape).astype(float) for c in (base.concentration1, base.concentration0)
    )
    return _inside_unit(jax.nn.sigmoid(random.logit_beta(key, *shapes)))


def _dirichlet(key: Array, base: Any, shape: tuple[int, ...]) -> Array:
    alpha = jnp.broadcast_to(base.concentration, shape).astype(float)
    return _inside_unit(jax.nn.softmax(jnp.log(alpha) + random.log_gamma(key, alpha)))


def _inside_unit(values: Array) -> Array:
    limits = jnp.finfo(values.dtype)
    return jnp.clip(values, limits.tiny, 1 - limits.eps)


def _bernoulli(key: Array, base: Any, shape: tuple[int, ...]) -> Array:
    return (random.uniform(key, shape) < base.probs).astype("int32")


_SAMPLERS: dict[type, Callable[[Array, Any, tuple[int, ...]], Array]] = {
    dist.BernoulliProbs: _bernoulli,
    dist.BernoulliLogits: _bernoulli,
    dist.Beta: _beta,
    dist.Dirichlet: _dirichlet,
    dist.Gamma: lambda key, d, shape: _gamma(key, d.concentration, shape) / d.rate,
    dist.HalfNormal: lambda key, d, shape: d.scale * jnp.abs(random.normal(key, shape)),
    dist.InverseGamma: lambda key, d, shape: d.rate / _gamma(key, d.concentration, shape),
    dist.CategoricalProbs: lambda key, d, shape: _category(key, d.probs, shape),
    dist.Exponential: lambda key, d, shape: -jnp.log(random.uniform(key, shape)) / d.rate,
    dist.GammaPoisson: _gamma_poisson,
    dist.LogNormal: lambda key, d, shape: jnp.exp(d.loc + d.scale * random.normal(key, shape)),
    dist.NegativeBinomial2: _gamma_poisson,
    dist.Normal: lambda key, d, shape: d.loc + d.scale * random.normal(key, shape),
    dist.Poisson: lambda key, d, shape: random.poisson(key, jnp.broadcast_to(d.rate, shape)),
    dist.StudentT: _student,
}
