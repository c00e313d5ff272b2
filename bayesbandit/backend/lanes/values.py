"""Arrays that have one value for each lane."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Lanes(NamedTuple):
    """An array with one value for each lane, along its last axis. Other arrays are shared."""

    data: Any


def is_lanes(value: Any) -> bool:
    return isinstance(value, Lanes)


def spread(value: Any, lanes: int) -> Lanes:
    """Give each lane its own copy of a shared value."""
    if is_lanes(value):
        return value
    return Lanes(lax.broadcast_in_dim(value, (*jnp.shape(value), lanes), range(jnp.ndim(value))))


def one_lane(tree: Any) -> Any:
    """The shapes and types that one lane sees."""

    def seen(leaf: Any) -> jax.ShapeDtypeStruct:
        aval = jax.typeof(leaf.data if is_lanes(leaf) else leaf)
        shape = aval.shape[:-1] if is_lanes(leaf) else aval.shape
        return jax.ShapeDtypeStruct(shape, aval.dtype, weak_type=aval.weak_type)

    return jax.tree.map(seen, tree, is_leaf=is_lanes)


def count_lanes(values: Sequence[Any]) -> Any:
    """The number of lanes, or None if all the values are shared."""
    return next((value.data.shape[-1] for value in values if is_lanes(value)), None)
