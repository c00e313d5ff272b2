"""Limits on the arms' shares."""

import jax.numpy as jnp
from jax import Array

from bayesbandit.core import Space


def even_probs(space: Space) -> Array:
    """The same probability `[K]` for every available arm."""
    offered = space.masked(jnp.ones(space.arms), 0)
    return offered / (space.arms if space.available is None else offered.sum())


def restricted(probs: Array, space: Space) -> Array:
    """`probs` given that the arm is available, for a policy that did not allow for that itself."""
    if space.available is None:
        return probs
    kept = space.masked(probs, 0)
    return jnp.where(kept.sum() == 0, even_probs(space), kept / kept.sum())


def floored(probs: Array, floor: Array) -> Array:
    """Raise `probs` to `floor[K]`, at the cost of the others in proportion to their excess."""
    excess = jnp.maximum(probs - floor, 0)
    spare = jnp.maximum(1 - jnp.broadcast_to(floor, probs.shape).sum(), 0)
    return floor + spare * excess / jnp.where(excess.sum() == 0, 1, excess.sum())
