"""Fit a conjugate family to the shape of a user's model."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesbandit import threefry
from bayesbandit.beliefs import marginals
from bayesbandit.beliefs.conjugate import FAMILIES, Conjugate
from bayesbandit.core import Belief, Context, Marginals, Rows
from bayesbandit.tracing import Conjugacy, Program
from bayesbandit.tracing.conjugacy import Place, assemble

_MARGINAL_DRAWS = 256


def exact_belief(program: Program, proof: Conjugacy) -> Belief:
    """The prior of a conjugate model. It holds the model only if it must run it."""
    belief = FAMILIES[proof.family](**proof.prior)
    if proof.group is not None:
        belief = Grouped(belief, proof.group)
    return Revalued(belief, program, proof.places) if program.overrides_mean else belief


class Grouped(Conjugate):
    """Arms that share the parameters of group `group[k]`."""

    groups: Conjugate
    group: Array | np.ndarray

    def update(self, key: Array, rows: Rows) -> Self:
        regrouped = rows._replace(arm=jnp.asarray(self.group)[rows.arm])
        return self.replace(groups=self.groups.update(key, regrouped))

    def sample(self, key: Array, context: Context) -> Array:
        return self.groups.sample(key, context)[self.group]

    def sample_order(self, key: Array, context: Context) -> Array:
        return self.groups.sample_order(key, context)[self.group]

    def marginals(self, context: Context) -> Marginals:
        return marginals.Indexed(self.groups.marginals(context), jnp.asarray(self.group))

    def parameters(self, key: Array) -> dict[str, Array]:
        return self.groups.parameters(key)


class Revalued(Belief):
    """An exact posterior whose arms are worth what the model's "expected_reward" site says."""

    posterior: Conjugate
    program: Program
    places: tuple[Place, ...] = eqx.field(static=True)

    def update(self, key: Array, rows: Rows) -> Self:
        return self.replace(posterior=self.posterior.update(key, rows))

    def sample(self, key: Array, context: Context) -> Array:
        latents = assemble(self.places, self.posterior.parameters(key))
        return self.program.expected_reward(latents, context.x)

    def marginals(self, context: Context) -> Marginals:
        keys = jax.random.split(
            jax.random.fold_in(threefry.seed_key(0), context.round), _MARGINAL_DRAWS
        )
        draws = jax.vmap(self.sample, (0, None), out_axes=1)(keys, context)
        return marginals.Draws(draws, jnp.full(_MARGINAL_DRAWS, 1 / _MARGINAL_DRAWS))
