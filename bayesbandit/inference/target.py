"""The posterior density that every engine works on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesbandit.backend.staging import Stages, stage
from bayesbandit.core.component import Leaf
from bayesbandit.inference.history import LONGEST_CHUNK, Columns, History
from bayesbandit.tracing import Latents, Program
from bayesbandit.tracing.coordinates import Coordinates, Frame, Point

CLOUD_CHUNK = 31  # rows evaluated at once for many particles


def weighted_likelihood(
    program: Program, latents: Latents, columns: Columns, weights: Array
) -> Array:
    """The log likelihood of some rows, for each of the program's `likelihood_sites`."""
    terms = jnp.where(weights != 0, weights * program.log_likelihoods(latents, *columns), 0)
    return terms[:, 0] if weights.size == 1 else terms.sum(axis=1)


class Target(NamedTuple):
    """The prior, times each row's likelihood to the power `weights`.

    The factors in the prior are raised to `factor_weight`, since drawing from it ignores them.
    """

    coordinates: Coordinates
    history: History
    weights: Leaf
    factor_weight: Array

    def padded(self, chunk: int) -> "Target":
        """The same density, with room for a `chunk` that is longer than `LONGEST_CHUNK`."""
        return self._replace(weights=np.pad(self.weights, (0, chunk)))

    def evidence(self, position: Array, first_row: Any = 0) -> Array:
        """The log of all that multiplies the prior, by site: the likelihood's, then the factors."""
        point = self.coordinates.at(position)
        stages = self._stages(point.latents, self._chunk)
        shared = stages.start(point.latents)
        total = jnp.zeros(len(self.coordinates.program.likelihood_sites))
        total = self._sum(lambda rows: stages.finish(*shared, rows), total, self._chunk, first_row)
        return jnp.concatenate([total, self._factors(point)])

    def value_and_grad(
        self, framed: Array, frame: Frame, chunk: int | None = None
    ) -> tuple[Array, Array]:
        """The log density in a frame's coordinates. Few particles want a longer `chunk` of rows."""

        def prior(framed: Array) -> tuple[Latents, Array]:
            point = self.coordinates.at_framed(framed, frame)
            return point.latents, point.log_priors.sum() + self._factors(point).sum()

        return self._with_likelihood(prior, framed, chunk or self._chunk)

    def log_density(self, framed: Array, frame: Frame, chunk: int | None = None) -> Array:
        """The same value, in a form that `jax.grad` can differentiate once."""
        fixed = lax.stop_gradient(framed)
        value, gradient = self.value_and_grad(fixed, frame, chunk)
        return value + (jnp.where(jnp.isfinite(gradient), gradient, 0) * (framed - fixed)).sum()

    def likelihood_gradient(self, position: Array) -> Array:
        def no_prior(position: Array) -> tuple[Latents, Array]:
            return self.coordinates.at(position).latents, jnp.zeros(())

        return self._with_likelihood(no_prior, position, self._chunk)[1]

    @property
    def _chunk(self) -> int:
        """Each chunk adds to a whole gradient, so it should be about as long as that is."""
        return min(max(CLOUD_CHUNK, self.coordinates.size + 1), LONGEST_CHUNK)

    def _with_likelihood(
        self, prior: Callable[[Array], tuple[Latents, Array]], vector: Array, chunk: int
    ) -> tuple[Array, Array]:
        """Differentiate by hand around the loop over rows, whose length is not known in advance."""
        (latents, log_prior), pull_prior = jax.vjp(prior, vector)
        stages = self._stages(latents, chunk)
        smooth, pull_start, others = jax.vjp(stages.start, latents, has_aux=True)

        def of_chunk(rows: Any) -> Any:
            return jax.value_and_grad(lambda s: stages.finish(s, others, rows).sum())(smooth)

        zeros = jax.tree.map(jnp.zeros_like, (log_prior, smooth))
        value, gradient = self._sum(of_chunk, zeros, chunk, 0)
        return log_prior + value, pull_prior((*pull_start(gradient), jnp.ones_like(log_prior)))[0]

    def _stages(self, latents: Latents, chunk: int) -> Stages:
        def likelihood(latents: Latents, rows: tuple[Columns, Array]) -> Array:
            return weighted_likelihood(self.coordinates.program, latents, *rows)

        return stage(likelihood, latents, self.history.chunk(jnp.int32(0), chunk, self.weights))

    def _sum(self, of_chunk: Callable[[Any], Any], zeros: Any, chunk: int, first_row: Any) -> Any:
        def add(state: tuple[Array, Any]) -> tuple[Array, Any]:
            start, total = state
            part = of_chunk(self.history.chunk(start, chunk, self.weights))
            return start + chunk, jax.tree.map(jnp.add, total, part)

        start = jnp.asarray(first_row, "int32")
        if self.history.oldest is not None:
            start = jnp.maximum(start, self.history.oldest)
        return lax.while_loop(lambda state: state[0] < self.history.filled, add, (start, zeros))[1]

    def _factors(self, point: Point) -> Array:
        return jnp.where(self.factor_weight > 0, self.factor_weight * point.log_factors, 0)
