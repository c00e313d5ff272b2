"""Every row seen so far, in arrays of fixed size."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesbandit.core import Rows
from bayesbandit.core.component import Leaf
from bayesbandit.tracing import Program

LONGEST_CHUNK = 255
_VALUES_PER_ARM = 64


class Columns(NamedTuple):
    """Rows as a program takes them, with rewards by site name."""

    arm: Leaf
    x: Leaf
    reward: dict[str, Any]

    @classmethod
    def of(cls, program: Program, rows: Rows) -> "Columns":
        return cls(
            rows.arm, None if program.x_shape is None else rows.x, program.by_site(rows.reward)
        )


class History(NamedTuple):
    """The first `filled` rows of `columns`, each standing for `counts` observations.

    `recent` maps a hash of a discrete row to where that row was last put, so that identical rows
    are stored and evaluated once. A collision only stores a row twice. Rows before `oldest`
    have been discounted to nothing.
    """

    columns: Columns
    counts: Leaf
    filled: Leaf
    recent: Leaf
    oldest: Leaf = None

    @classmethod
    def empty(cls, program: Program, rows: int) -> "History":
        size = _room_for(rows)
        x = None if program.x_shape is None else np.zeros((size, *program.x_shape))
        rewards = {site.name: np.zeros(size) for site in program.observed}
        repeats = x is None and all(site.discrete for site in program.observed)
        recent = np.zeros(program.arms * _VALUES_PER_ARM, np.int32) if repeats else None
        return cls(
            Columns(np.zeros(size, np.int32), x, rewards), np.zeros(size), np.int32(0), recent
        )

    def with_room(self, rows: int) -> "History":
        """A history that can take `rows` more. Sizes double, so few are ever compiled for."""
        extra = max(0, _room_for(int(self.filled) + rows) - self.counts.size)
        columns, counts = jax.tree.map(
            lambda column: np.pad(column, [(0, extra)] + [(0, 0)] * (column.ndim - 1)),
            (self.columns, self.counts),
        )
        return self._replace(columns=columns, counts=counts)

    def add(self, columns: Columns, weights: Array) -> tuple["History", Array]:
        """The longer history, and the slot `[N]` of each row. Rows of weight 0 are left out."""
        if weights.size == 1:
            history, slot = _add_row(self, *jax.tree.map(lambda c: c[0], (columns, weights)))
            return history, slot[None]
        return _add_rows(self, columns, weights)

    def chunk(self, start: Array, size: int, weights: Array) -> tuple[Columns, Array]:
        """Rows from `start`, with their `weights`. Copies of a real row stand in for padding."""
        index = start + jnp.arange(size, dtype="int32")
        real = jnp.where(index < self.filled, index, 0)
        columns = jax.tree.map(lambda column: column[real], self.columns)
        return columns, lax.dynamic_slice_in_dim(weights, start, size)


def _room_for(rows: int) -> int:
    return 2 ** max(10, (rows - 1).bit_length()) + LONGEST_CHUNK + 1


def _add_rows(history: History, rows: Columns, weights: Array) -> tuple[History, Array]:
    number, counts, recent = jnp.arange(weights.size, dtype="int32"), weights > 0, history.recent
    twin, earlier, is_old = number, number, jnp.zeros_like(counts)
    if recent is not None:
        code = _hash(rows) % recent.size
        earlier = recent[code]
        is_old = _equals(history.columns, earlier, rows) & (earlier < history.filled)
        claims = jnp.where(counts & ~is_old, number, weights.size - 1)
        first = jnp.full_like(recent, weights.size - 1).at[code].min(claims)[code]
        twin = jnp.where(_equals(rows, first, rows) & counts[first], first, number)
    is_new = counts & ~is_old & (twin == number)
    after = history.filled + jnp.cumsum(is_new, dtype="int32")
    slots = jnp.where(is_old, earlier, (after - is_new)[twin])
    written = jnp.where(is_new, slots, history.counts.size)
    columns = jax.tree.map(
        lambda column, new: (
            jnp.asarray(column).at[written].set(new.astype(column.dtype), mode="drop")
        ),
        history.columns,
        rows,
    )
    if recent is not None:
        recent = (
            jnp.asarray(recent).at[jnp.where(is_new, code, recent.size)].max(slots, mode="drop")
        )
    total = jnp.asarray(history.counts).at[slots].add(weights.astype(history.counts.dtype))
    return History(columns, total, after[-1], recent, history.oldest), slots


def _hash(rows: Columns) -> Array:
    code = rows.arm
    for reward in rows.reward.values():
        code = code * _VALUES_PER_ARM + reward.astype("int32")
    return code


def _equals(columns: Columns, index: Array, rows: Columns) -> Array:
    same = jax.tree.map(lambda column, new: column[index] == new, columns, rows)
    return jnp.stack(jax.tree.leaves(same)).all(axis=0)


def _add_row(history: History, row: Columns, weight: Array) -> tuple[History, Array]:
    """`_add_rows` for one row, which a simulation's loop can do in place."""
    slot, recent = history.filled, history.recent
    if recent is not None:
        code = _hash(row) % recent.size
        earlier = recent[code]
        slot = jnp.where(_equals(history.columns, earlier, row) & (earlier < slot), earlier, slot)
        recent = recent.at[code].set(jnp.where(weight > 0, slot, earlier))

    def put(column: Array, value: Array) -> Array:
        return lax.dynamic_update_index_in_dim(column, value.astype(column.dtype), slot, 0)

    columns = jax.tree.map(put, history.columns, row)
    counts = put(history.counts, history.counts[slot] + weight)
    filled = history.filled + ((slot == history.filled) & (weight > 0))
    return History(columns, counts, filled, recent, history.oldest), slot
