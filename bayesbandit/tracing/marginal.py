"""Sum or integrate out a latent that each row has for itself."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers

from bayesbandit import random
from bayesbandit.backend import lanes
from bayesbandit.tracing import distributions

EFFECTS = (dist.Normal, dist.LogNormal)
"""The priors of a continuous effect that can be integrated out."""

_REACH, _MOST_ZOOMS, _COARSE, _FINE, _NODES_FOR_MEAN = 12.0, 30, 13, 25, 97
_NEGLIGIBLE = 16.0  # e-folds below the integrand's peak

RowSites = Callable[[Array], dict[str, Any]]
"""A model's sites, given each row's value of the latent."""


def without(function: Callable[..., Any], latent: str, reward: str, expected: str) -> Any:
    """The function, with the site `latent` taken into the distribution of the site `reward`."""

    def model(arm: Array, **arguments: Any) -> None:
        def placeholder(site: dict[str, Any]) -> Any:
            is_wanted = site["name"] in (latent, reward) and site["value"] is None
            return distributions.plausible(site) if is_wanted else None

        hidden = handlers.block(hide=[latent, reward, expected])
        with hidden, handlers.trace() as seen, handlers.substitute(substitute_fn=placeholder):
            function(arm, **arguments)
        values = {name: site["value"] for name, site in seen.items() if site["type"] == "sample"}

        def sites(own: Array) -> dict[str, Any]:
            given = handlers.substitute(handlers.seed(function, 0), values | {latent: own})
            with lanes.TRACING, handlers.block():
                return handlers.trace(given).get_trace(arm, **arguments)

        mixture = Marginal(seen[latent]["fn"], seen[reward], sites)
        if expected in seen:
            numpyro.deterministic(expected, mixture.average(lambda own: own[expected]["value"]))
        numpyro.sample(reward, mixture, obs=arguments.get(reward))

    return model


class Marginal(dist.Distribution):
    """Each row's reward, averaged over that row's own latent."""

    def __init__(self, prior: Any, reward: dict[str, Any], sites: RowSites) -> None:
        self._prior, self._reward, self._sites = prior, reward, sites
        super().__init__(batch_shape=reward["fn"].batch_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self._reward["fn"].support

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        latent_key, reward_key = random.split(key)
        own = distributions.draw(latent_key, self._prior)
        return distributions.draw(reward_key, self._given(self._sites(own)))

    def log_prob(self, value: Array) -> Array:
        def log_likelihood(own: Array) -> Array:
            return distributions.log_prob(self._given(self._sites(own)), value)

        if self._prior.has_enumerate_support:
            values = self._prior.enumerate_support()
            terms = self._prior.log_prob(values) + jax.vmap(log_likelihood)(values)
            return jax.nn.logsumexp(terms, axis=0)
        return _integral(
            lambda z: dist.Normal().log_prob(z) + jax.vmap(log_likelihood)(self._effect(z)),
            self.batch_shape,
        )

    @property
    def mean(self) -> Array:
        return self.average(lambda sites: distributions.mean(self._given(sites)))

    def average(self, quantity: Callable[[dict[str, Any]], Array]) -> Array:
        """Of each row's `quantity`, over the latent's prior."""
        if self._prior.has_enumerate_support:
            values = self._prior.enumerate_support()
            log_weights = self._prior.log_prob(values)
        else:
            z = jnp.linspace(-_REACH, _REACH, _NODES_FOR_MEAN)[:, None]
            values, log_weights = self._effect(z), jax.nn.log_softmax(-(z**2) / 2, axis=0)
        found = jax.vmap(lambda own: quantity(self._sites(own)))(values)
        return (jnp.exp(log_weights) * found).sum(axis=0)

    def _given(self, sites: dict[str, Any]) -> Any:
        return sites[self._reward["name"]]["fn"]

    def _effect(self, z: Array) -> Array:
        """The latent's values `[nodes, N]` at standard normal scores."""
        base = distributions.unwrapped(self._prior)
        normal = jnp.broadcast_to(base.loc + base.scale * z, (len(z), *self.batch_shape))
        return jnp.exp(normal) if type(base) is dist.LogNormal else normal


def _integral(log_integrand: Callable[[Array], Array], shape: tuple[int, ...]) -> Array:
    """The log of each row's integral, by the trapezium rule, once it has zoomed in on the peak.

    Fixed nodes would miss a peak that the reward makes far narrower than the prior.
    """

    def grid(ends: Array, count: int) -> tuple[Array, Array]:
        step = (ends[1] - ends[0]) / (count - 1)
        return ends[0] + step * np.arange(count)[:, None], step

    def zoom(state: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
        ends, _, number = state
        z, step = grid(ends, _COARSE)
        heights = jax.lax.stop_gradient(jnp.nan_to_num(log_integrand(z), nan=-jnp.inf))
        counts = heights >= heights.max(axis=0) - _NEGLIGIBLE
        low, high = jnp.where(counts, z, jnp.inf).min(0), jnp.where(counts, z, -jnp.inf).max(0)
        # An outlier's peak may lie far beyond the nodes.
        below, above = jnp.where(counts[jnp.array([0, -1])], 3 * _COARSE, 1) * step
        is_sharp = ~(counts[0] | counts[-1]) & (counts.sum(axis=0) >= _COARSE // 3)
        return jnp.stack([low - below, high + above]), is_sharp.all(), number + 1

    ends = jnp.broadcast_to(jnp.array([[-_REACH], [_REACH]]), (2, *shape))
    first = ends, jnp.asarray(False), 0
    ends = jax.lax.while_loop(lambda state: ~state[1] & (state[2] < _MOST_ZOOMS), zoom, first)[0]
    z, step = grid(ends, _FINE)
    return jax.nn.logsumexp(log_integrand(z), axis=0) + jnp.log(step)
