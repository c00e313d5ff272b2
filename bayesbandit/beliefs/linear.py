"""The exact posterior of a linear-Gaussian model."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax

from bayesbandit import random
from bayesbandit.beliefs import marginals
from bayesbandit.beliefs.conjugate import Conjugate
from bayesbandit.core import Context, Cost, Rows
from bayesbandit.core.component import Leaf
from bayesbandit.data import checks
from bayesbandit.tracing.coordinates import Coordinates, Frame
from bayesbandit.tracing.linearity import mean_and_noise, slopes


class LinearGaussianBelief(Conjugate):
    """A square-root information filter on weights that are standard normal under the prior.

    The weights fall in G independent blocks of d: one block if arms share them, and one for each
    arm if not. For each, `factor` is `[R | b]`, with R triangular, the precision R'R and the mean
    R^-1 b. Reflections update it, so unlike a covariance it cannot become indefinite.
    """

    coordinates: Coordinates
    factor: Leaf
    """`[d, G, d + 1]`: the rows of every block's factor."""
    blocks: np.ndarray | None
    """The weights' indices `[G, d]`, or None where they are simply in order."""
    shape: tuple[int, int] = eqx.field(static=True)

    def __init__(self, coordinates: Coordinates, blocks: np.ndarray) -> None:
        groups, size = self.shape = blocks.shape
        checks.memory(
            f"A linear model with {size:,} dependent weights",
            32.0 * groups * size * size,
            "Use fewer features, or weights that arms do not share.",
        )
        self.coordinates = coordinates
        self.blocks = (
            None if np.array_equal(blocks.ravel(), np.arange(coordinates.size)) else blocks
        )
        self.factor = np.repeat(np.eye(size, size + 1)[:, None], groups, axis=1)

    def cost(self) -> Cost:
        return Cost(width=self.shape[0] * (self.shape[1] + 1))

    def update(self, key: Array, rows: Rows) -> Self:
        offset, noise, features = self._linearised(rows.arm, rows.x)
        residual = jnp.broadcast_to((rows.reward - offset)[:, None, None], (*features.shape[:2], 1))
        scale = (jnp.sqrt(rows.weights) / noise)[:, None, None]
        data = jnp.concatenate([features, residual], -1) * scale
        return self._folded(jnp.where(rows.valid[:, None, None], data, 0))

    def forget(self, factor: Array) -> Self:
        # Scaling shrinks the prior too, so rows that stand for it make up the loss.
        size = self.shape[1]
        prior = jnp.broadcast_to(jnp.eye(size, size + 1)[:, None], self.factor.shape)
        faded = self.replace(factor=jnp.sqrt(factor) * self.factor)
        return faded._folded(jnp.sqrt(1 - factor) * prior)

    def _folded(self, data: Array) -> Self:
        def reflect(data: Array, indexed: tuple[Array, Array]) -> tuple[Array, Array]:
            """Fold one column of the data `[N, G, d + 1]` into one row of the factor."""
            index, row = indexed
            pivot, column = _column(row, index), _column(data, index)
            norm = jnp.sqrt(pivot**2 + _over_rows(column**2))
            updated = (pivot * row + _over_rows(column * data)) / norm
            updated = jnp.where(jnp.arange(row.shape[-1]) < index, 0, updated)
            return data - column * ((row + updated) / (pivot + norm)), updated

        return self.replace(factor=lax.scan(reflect, data, (self._indices, self.factor))[1])

    def parameters(self, key: Array) -> dict[str, Array]:
        return self._latents(self._solved(random.normal(key, self.shape[::-1])))

    def likelihood(self, parameters: dict[str, Array], rows: Rows) -> dist.Distribution:
        position = self.coordinates.at_latents(parameters).position
        weights = self.coordinates.at(position, Frame.non_centred(self.coordinates.size)).framed
        offset, noise, features = self._linearised(rows.arm, rows.x)
        terms = (features * self._in_blocks(weights)).sum(axis=-1)
        # An update is right only for a row that reads one block.
        read = jnp.take_along_axis(terms, jnp.abs(terms).argmax(axis=1, keepdims=True), axis=1)
        return dist.Normal(offset + read[:, 0], noise)

    def sample(self, key: Array, context: Context) -> Array:
        return self.coordinates.program.expected_reward(self.parameters(key), context.x)

    def marginals(self, context: Context) -> marginals.Normal:
        program = self.coordinates.program
        mean = program.expected_reward(
            self._latents(self._solved(jnp.zeros(self.shape[::-1]))), context.x
        )
        features = self._linearised(jnp.arange(program.arms, dtype="int32"), context.x)[2]

        def eliminate(rest: Array, indexed: tuple[Array, Array]) -> tuple[Array, Array]:
            index, row = indexed
            solved = _column(rest, index) / _column(row, index)
            return rest - solved * row[:, :-1], (solved**2).sum(axis=(1, 2))

        variance = lax.scan(eliminate, features, (self._indices, self.factor))[1].sum(axis=0)
        return marginals.Normal(mean, jnp.sqrt(variance))

    @property
    def _indices(self) -> Array:
        return jnp.arange(self.shape[1], dtype="int32")

    def _solved(self, noise: Array) -> Array:
        """R^-1 (b + noise) as `[G, d]`, by back-substitution."""

        def substitute(weights: Array, indexed: tuple[Array, Array, Array]) -> tuple[Array, None]:
            index, row, shift = indexed
            known = (row[:, :-1] * weights).sum(axis=1, keepdims=True)
            value = (row[:, -1:] + shift[:, None] - known) / _column(row, index)
            return jnp.where(self._indices == index, value, weights), None

        rows = (self._indices, self.factor, noise)
        return lax.scan(substitute, jnp.zeros(self.shape), rows, reverse=True)[0]

    def _latents(self, weights: Array) -> dict[str, Array]:
        size, weights = self.coordinates.size, weights.ravel()
        if self.blocks is not None:
            weights = weights[jnp.argsort(self.blocks.ravel())[:size]]
        return self.coordinates.at_framed(weights, Frame.non_centred(size)).latents

    def _in_blocks(self, vector: Array) -> Array:
        """An entry for each weight, as `[G, d]`."""
        vector = vector if self.blocks is None else jnp.append(vector, 0)[self.blocks]
        return vector.reshape(self.shape)

    def _linearised(self, arm: Array, x: Array | None) -> tuple[Array, Array, Array]:
        """Each row's mean at zero weights `[N]`, its noise `[N]`, and its features `[N, G, d]`."""

        def of_row(arm: Array, x: Array | None) -> tuple[Array, Array, Array]:
            zeros = jnp.zeros(self.coordinates.size)
            (offset,), (noise,) = mean_and_noise(self.coordinates, zeros, arm, x)
            return offset, noise, self._in_blocks(slopes(self.coordinates, arm, x))

        return jax.vmap(of_row)(arm[:, None], None if x is None else x[:, None])


def _column(array: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(array, index, array.ndim - 1)


def _over_rows(array: Array) -> Array:
    return array[0] if len(array) == 1 else array.sum(axis=0)
