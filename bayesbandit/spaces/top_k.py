"""Any m distinct arms."""

from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from bayesbandit import random
from bayesbandit.core import Space
from bayesbandit.data import checks


class TopK(Space):
    """Pull `m` distinct arms each round. `TopK(1)` is the ordinary bandit.

    `arms` is filled in by `prepare`.
    """

    slots: int = eqx.field(static=True)
    arms: int = eqx.field(static=True)
    ordinal: ClassVar[bool] = True

    def __init__(self, m: int = 1) -> None:
        self.slots = self.arms = checks.count("m", m)

    def prepare(self, arms: int) -> "TopK":
        if self.slots > arms:
            raise ValueError(
                f"TopK({self.slots}) needs m to be at most the number of arms, {arms}."
            )
        return self.replace(arms=arms)

    def best(self, key: Array, scores: Array) -> Array:
        scores = jnp.asarray(scores)
        if scores.shape != (self.arms,):
            raise ValueError(f"scores must have shape ({self.arms},), but have {scores.shape}.")
        return random.top(key, scores, self.slots)

    def random(self, key: Array) -> Array:
        return self.best(key, jnp.zeros(self.arms))

    def best_probs(self, scores: Array) -> Array | None:
        return random.argmax_probs(scores) if self.slots == 1 else None

    def __repr__(self) -> str:
        return f"TopK({self.slots})"
