"""A space in which only some arms are on offer."""

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from bayesbandit import random
from bayesbandit.core import Space


class Offered(Space):
    """The actions of `space` that use only the arms in `mask[K]`. An experiment passes this."""

    space: Space
    mask: Array
    arms: int = eqx.field(static=True)
    slots: int = eqx.field(static=True)

    def __init__(self, space: Space, mask: Array) -> None:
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
        score_key, tie_key = random.split(key)
        return self.best(tie_key, random.normal(score_key, (self.arms,)))

    def best_probs(self, scores: Array) -> Array | None:
        return self.space.best_probs(self.masked(scores, -jnp.inf))
