"""Features drawn by a user's function."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from bayesbandit.backend import threefry
from bayesbandit.core import Component
from bayesbandit.data import checks
from bayesbandit.tracing import Source
from bayesbandit.tracing.captured import with_own_arrays


class Contexts(Component):
    """`function(key)` gives `[K, ...]` with a row for each arm, or one row that all arms share.

    A vector is always one row.
    """

    source: Source = eqx.field(static=True)
    arms: int = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True)
    per_arm: bool = eqx.field(static=True)

    def __init__(self, function: Callable[[Array], Any], arms: int) -> None:
        if not callable(function):
            raise TypeError(
                "context must be a function of a key, such as lambda key: jax.random.normal(key, "
                f"(5,)), but it is {checks.brief(function)}."
            )
        self.source, self.arms = Source(with_own_arrays(function, snapshot=True), {}), arms
        source = self.source
        shape = jax.eval_shape(lambda key: _call(source, key), threefry.seed_key(0)).shape
        self.per_arm = len(shape) > 1 and shape[0] == arms
        self.shape = shape[self.per_arm :]

    def draw(self, key: Array) -> Array:
        """Each arm's features `[K, ...]`."""
        return jnp.broadcast_to(_call(self.source, key), (self.arms, *self.shape))


def _call(source: Source, key: Array) -> Array:
    return jnp.asarray(with_own_arrays(source.function)(key)).astype(float)
