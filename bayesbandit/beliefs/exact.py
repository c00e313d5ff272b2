"""Fit a conjugate family to the shape of a user's model."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from bayesbandit.backend import threefry
from bayesbandit.beliefs import conjugate, linear, marginals
from bayesbandit.beliefs.conjugate import Conjugate
from bayesbandit.core import Belief, Context, Draws, Marginals, Rows
from bayesbandit.core.component import UNPREPARED
from bayesbandit.tracing import Conjugacy, Program
from bayesbandit.tracing.conjugacy import Place, assemble

_FAMILIES: dict[str, Any] = {
    "Beta-Bernoulli": conjugate.BetaBernoulliBelief,
    "Gamma-Poisson": conjugate.GammaPoissonBelief,
    "Gamma-Exponential": conjugate.GammaExponentialBelief,
    "Normal-Normal": conjugate.NormalNormalBelief,
    "Normal-Inverse-Gamma": conjugate.NormalInverseGammaBelief,
    "Dirichlet-Categorical": conjugate.DirichletCategoricalBelief,
    "linear-Gaussian": linear.LinearGaussianBelief,
}


def exact_belief(program: Program, proof: Conjugacy) -> Belief:
    """The prior of a conjugate model. It holds the model only if it must run it."""
    belief = _FAMILIES[proof.family](**proof.prior)
    if proof.group is not None:
        belief = Grouped(belief, proof.group)
    return Revalued(belief, program, proof.places) if program.overrides_mean else belief


class Grouped(Conjugate):
    """Arms that share the parameters of group `group[k]`."""

    groups: Conjugate
    group: Array | np.ndarray

    def update(self, key: Array, rows: Rows) -> Self:
        return self.replace(groups=self.groups.update(key, self._regrouped(rows)))

    def forget(self, factor: Array) -> Self:
        return self.replace(groups=self.groups.forget(factor))

    def sample(self, key: Array, context: Context) -> Array:
        return self.groups.sample(key, context)[self.group]

    def sample_order(self, key: Array, context: Context) -> Array:
        return self.groups.sample_order(key, context)[self.group]

    def marginals(self, context: Context) -> Marginals:
        return marginals.Indexed(self.groups.marginals(context), jnp.asarray(self.group))

    def parameters(self, key: Array) -> dict[str, Array]:
        return self.groups.parameters(key)

    def likelihood(self, parameters: dict[str, Array], rows: Rows) -> dist.Distribution:
        return self.groups.likelihood(parameters, self._regrouped(rows))

    def _regrouped(self, rows: Rows) -> Rows:
        return rows._replace(arm=jnp.asarray(self.group)[rows.arm])


class Revalued(Conjugate):
    """An exact posterior whose arms are worth what the model's "expected_reward" site says."""

    posterior: Conjugate
    program: Program
    places: tuple[Place, ...] = eqx.field(static=True)

    key: Array = UNPREPARED
    """The words of the key from which `marginals` draws."""

    def reset(self, key: Array) -> Self:
        return self.replace(key=jax.random.key_data(key))

    def update(self, key: Array, rows: Rows) -> Self:
        return self.replace(posterior=self.posterior.update(key, rows))

    def forget(self, factor: Array) -> Self:
        return self.replace(posterior=self.posterior.forget(factor))

    def parameters(self, key: Array) -> dict[str, Array]:
        return self.posterior.parameters(key)

    def likelihood(self, parameters: dict[str, Array], rows: Rows) -> dist.Distribution:
        return self.posterior.likelihood(parameters, rows)

    def sample(self, key: Array, context: Context) -> Array:
        latents = assemble(self.places, self.posterior.parameters(key))
        return self.program.expected_reward(latents, context.x)

    def marginals(self, context: Context) -> Marginals:
        key = jax.random.fold_in(threefry.wrap(self.key), context.round)
        return Draws(*self.joint(key, context))
