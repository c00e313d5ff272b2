"""A target's density and gradient, estimated without bias from a few of its rows."""

import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from bayesbandit import random
from bayesbandit.backend.lanes import over_particles
from bayesbandit.inference.history import LONGEST_CHUNK
from bayesbandit.inference.target import Target
from bayesbandit.tracing.coordinates import Frame

_BATCH, _LEAST_ROOM = 1020, 2**14

Densities = Callable[[Array, Array], tuple[Array, Array]]
"""Given a key and points `[D, P]`, their log densities and gradients."""


def estimator(target: Target, frame: Frame, centre: Callable[[], Array]) -> Densities:
    """Exact for few rows. For many, a minibatch's error is measured at a `centre()` of the points,
    and taken off. Otherwise it would be many posterior sds.
    """

    def exactly(own: Target, points: Array) -> tuple[Array, Array]:
        return over_particles(lambda point: own.value_and_grad(point, frame), points)

    if target.weights.size < _LEAST_ROOM:
        return lambda key, points: exactly(target, points)
    anchor = centre()
    height, slope = target.value_and_grad(anchor, frame, LONGEST_CHUNK)

    def estimated(key: Array, points: Array) -> tuple[Array, Array]:
        few = _subsampled(key, target)
        own_height, own_slope = few.value_and_grad(anchor, frame, LONGEST_CHUNK)
        (values, gradients), error = exactly(few, points), own_slope - slope
        values = values - (own_height - height) - error @ (points - anchor[:, None])
        return values, gradients - error[:, None]

    return estimated


def _subsampled(key: Array, target: Target) -> Target:
    """One random row from each stretch of them, or all of them if they are few."""
    history, slot = target.history, jnp.arange(_BATCH + LONGEST_CHUNK, dtype="int32")
    first = 0 if history.oldest is None else history.oldest
    rows = history.filled - first
    stride = jnp.maximum(-(-rows // _BATCH), 1)
    index = first + slot * stride + (stride * random.uniform(key, slot.shape)).astype("int32")
    is_real = index < history.filled
    take = operator.itemgetter(jnp.where(is_real, index, first))
    few = history._replace(
        columns=jax.tree.map(take, history.columns), filled=-(-rows // stride), oldest=None
    )
    return target._replace(
        history=few, weights=jnp.where(is_real, stride * take(target.weights), 0)
    )
