"""Map a function over particles or draws, with plain arrays in and out."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from bayesbandit.backend import threefry
from bayesbandit.backend.lanes.mapping import vmap
from bayesbandit.backend.lanes.values import Lanes, is_lanes, spread

_BLOCK = 256


def over_particles(function: Callable[[Array], Any], positions: Array) -> Any:
    """Apply `function` to each column of `positions`. Results have the particles last."""
    size = positions.shape[-1]
    if size > _BLOCK and size % _BLOCK == 0:  # blocks keep the work in the cache
        blocks = jnp.moveaxis(positions.reshape(*positions.shape[:-1], -1, _BLOCK), -2, 0)
        results = lax.map(lambda block: over_particles(function, block), blocks)
        return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -2).reshape(*x.shape[1:-1], size), results)
    results = vmap(function)(Lanes(positions))
    return jax.tree.map(lambda x: spread(x, size).data, results, is_leaf=is_lanes)


def over_keys(function: Callable[[Array], Any], key: Array, count: int) -> Any:
    """Apply `function` to `count` new keys. Results have the draws last."""
    return over_particles(lambda index: function(threefry.fold_in(key, index)), jnp.arange(count))
