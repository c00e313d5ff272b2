"""Several players, each of whom picks an arm."""

from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from bayesbandit import random
from bayesbandit.core import Space
from bayesbandit.data import checks


class Seats(Space):
    """Slot i is player i's arm. Players may pick the same one, though the best action does not."""

    slots: int = eqx.field(static=True)
    arms: int = eqx.field(static=True)
    ordinal: ClassVar[bool] = False

    def __init__(self, players: int) -> None:
        self.slots = self.arms = checks.count("players", players)

    def prepare(self, arms: int) -> "Seats":
        if self.slots > arms:
            raise ValueError(
                f"There are {self.slots} players but only {arms} arms. Use fewer players, or add "
                "arms, whose means may be 0."
            )
        return self.replace(arms=arms)

    def best(self, key: Array, scores: Array) -> Array:
        return random.top(key, jnp.asarray(scores), self.slots)

    def random(self, key: Array) -> Array:
        return (random.uniform(key, (self.slots,)) * self.arms).astype("int32")
