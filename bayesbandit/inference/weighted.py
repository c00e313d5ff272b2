"""Posteriors that are a set of weighted points in a model's latent space."""

from abc import abstractmethod
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from bayesbandit import random
from bayesbandit.backend.lanes import over_keys, over_particles
from bayesbandit.core import Belief, Component, Context, Cost, Draws, Joint, Rows
from bayesbandit.core.component import Leaf
from bayesbandit.inference.engine import Cloud
from bayesbandit.inference.history import Columns
from bayesbandit.inference.target import weighted_likelihood
from bayesbandit.tracing import Latents, ModelError, Program
from bayesbandit.tracing.distributions import plausible
from bayesbandit.tracing.program import log_density

_STRAY_SHARE = 0.01  # of the weight may fall on NaN, from overflow in a vague prior's tails


class WeightedDraws(Belief):
    """A belief that is a `cloud` of weighted values of a model's latents.

    `broken` says, by site name, whether that site's density has stopped being a number.
    """

    program: eqx.AbstractVar[Program]
    cloud: eqx.AbstractVar[Cloud]
    broken: eqx.AbstractVar[dict[str, Array]]

    def cost(self) -> Cost:
        return Cost(width=self.cloud.log_weights.size, draws=self.cloud.log_weights.size)

    @abstractmethod
    def latents_at(self, position: Array) -> Latents: ...

    def latents(self, key: Array) -> Latents:
        """One draw of the model's latents."""
        return self.latents_at(self.cloud.positions[:, self.cloud.pick(random.uniform(key))])

    def sample(self, key: Array, context: Context) -> Array:
        return self.program.expected_reward(self.latents(key), context.x)

    def joint(self, key: Array | None, context: Context) -> Joint:
        def expected(position: Array) -> Array:
            return self.program.expected_reward(self.latents_at(position), context.x)

        return Joint(over_particles(expected, self.cloud.positions), self.cloud.weights)

    def marginals(self, context: Context) -> Draws:
        return Draws(*self.joint(None, context), complete=not self.cost().is_iterative)

    def many_draws(self, key: Array, context: Context, count: int) -> Joint:
        return self.joint(key, context)

    def parameter_draws(self, key: Array, count: int) -> tuple[Latents, Array]:
        return over_keys(self.latents, key, count), jnp.full(count, 1 / count)

    @property
    def _is_broken(self) -> Array:
        return jnp.stack([*self.broken.values()]).any()

    def _likelihoods(self, columns: Columns, weights: Array) -> Array:
        """The rows' log likelihood, by site and draw."""
        return over_particles(
            lambda p: weighted_likelihood(self.program, self.latents_at(p), columns, weights),
            self.cloud.positions,
        )

    def _noting_faults(self, sites: tuple[str, ...], terms: Array) -> tuple[Self, Array]:
        """This belief with any broken sites marked, and each draw's total of `terms`."""
        terms = jnp.where(terms == jnp.inf, jnp.nan, terms)
        gain = terms[0] if len(terms) == 1 else terms.sum(axis=0)
        gain = jnp.where(jnp.isnan(gain), -jnp.inf, gain)
        found = broken_sites(terms, self.cloud.weights)
        if len(terms) > 1:  # sites can rule out every draw between them
            hopeless = (self.cloud.log_weights + gain).max() == -jnp.inf
            found = found.at[0].set(found[0] | (hopeless & ~found.any()))
        marked = {
            name: self.broken[name] | (found[i] & ~self._is_broken) for i, name in enumerate(sites)
        }
        return self.replace(broken=self.broken | marked), gain


def broken_sites(terms: Array, weights: Array) -> Array:
    """For log densities `[sites, P]`, which sites give NaN too often, or rule out every draw."""
    stray = jnp.where(jnp.isnan(terms), weights, 0).sum(axis=1)
    return (stray > _STRAY_SHARE) | ~((terms > -jnp.inf) & (weights > 0)).any(axis=1)


def faded(evidence: Array, factor: Array) -> Array:
    """The change in log weights when `evidence` is discounted. What is ruled out stays so."""
    return jnp.where(jnp.isfinite(evidence), (factor - 1) * evidence, 0)


def broken_densities(component: Component) -> dict[str, Array]:
    """By site name, whether a density that some belief in `component` holds has broken."""
    beliefs = (part for part in component.parts() if isinstance(part, WeightedDraws))
    return {site: flag.any() for belief in beliefs for site, flag in belief.broken.items()}


def check_densities(broken: dict[str, Array], where: str = "") -> None:
    """Raise if `broken_densities` found any."""
    for site, flags in broken.items():
        if flags.any():
            raise ModelError(
                f"The model's density is not finite at site {site!r}{where}: it is NaN, or the "
                "data are impossible at every draw. Check that the site's parameters are valid for "
                "all values of the latents, and that it can produce these rewards."
            )


class Hypotheses(WeightedDraws):
    """Bayes' rule on one latent with finitely many values."""

    program: Program
    cloud: Cloud
    broken: dict[str, Leaf]
    log_prior: Array

    def __init__(self, program: Program) -> None:
        self.program = program
        self.cloud = jax.device_get(_enumerate(program))
        self.broken = dict.fromkeys(program.likelihood_sites, False)
        self.log_prior = self.cloud.log_weights

    def latents_at(self, position: Array) -> Latents:
        (site,) = self.program.latents
        return {site.name: position.reshape(site.shape)}

    def update(self, key: Array, rows: Rows) -> Self:
        terms = self._likelihoods(Columns.of(self.program, rows), rows.weights)
        belief, gain = self._noting_faults(self.program.likelihood_sites, terms)
        return belief.replace(cloud=self.cloud.reweighted(gain))

    def forget(self, factor: Array) -> Self:
        return self.replace(
            cloud=self.cloud.reweighted(faded(self.cloud.log_weights - self.log_prior, factor))
        )


def _enumerate(program: Program) -> Cloud:
    (site,) = program.latents
    prior = program.run_prior(plausible)[site.name]["fn"]
    values = jnp.asarray(prior.enumerate_support(), "int32").reshape(1, -1)

    def log_prior(value: Array) -> Array:
        sites = program.run_prior(lambda _: value.reshape(site.shape))
        return sum(
            (log_density(sites[n]).sum() for n in dict.fromkeys((site.name, *program.factors))),
            jnp.zeros(()),
        )

    return Cloud.even(values).reweighted(jax.vmap(log_prior, 1)(values))
