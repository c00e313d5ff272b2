"""A space in which only some arms are on offer."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from bayesbandit.core import Space
from bayesbandit.spaces.combinatorial import best_at_random


class Offered(Space):
    """The actions of `space` that use only the arms in `mask[K]`. An experiment passes this."""

    space: Space
    mask: Array
    arms: int = eqx.field(static=True)
    slots: int = eqx.field(static=True)

    def __init__(self, space: Space, mask: Any) -> None:
        self.space, self.mask, self.arms, self.slots = space, mask, space.arms, space.slots

    @property
    def ordinal(self) -> bool:  # type: ignore[override]
        return self.space.ordinal

    @property
    def available(self) -> Array:
        return self.mask

    def prepare(self, arms: int) -> "Offered":
        return Offered(self.space.prepare(arms), self.mask)

    def best(self, key: Array, scores: Array) -> Array:
        return self.space.best(key, self.masked(scores, -jnp.inf))

    def random(self, key: Array) -> Array:
        return best_at_random(self, key)

    def best_probs(self, scores: Array) -> Array | None:
        return self.space.best_probs(self.masked(scores, -jnp.inf))
