"""Rows as totals by arm, and the baselines that earlier rows give to later ones.

A piece is a run of rows that shared their probabilities, and a cell is one arm's part of it.
A stretch is a run of rows that share their baselines. Shapes: R pieces, K arms.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesbandit.backend import lanes
from bayesbandit.core.component import Leaf
from bayesbandit.estimators import total

_STRETCH = 256
_ARMS_FOR_A_ROW = 16  # beyond 4,096 arms stretches grow, so that a row's cost does not


class Basis(enum.Enum):
    """What makes two arms' visitors comparable."""

    CHANCES = "every arm's probability, which was the same for any visitor"
    CONTEXTS = "every arm's probability, which may have depended on the visitor"
    PROPENSITY = "the chosen arm's probability alone, which may have depended on the visitor"
    BATCHES = "the arms' counts in batches, within which visitors were split at random"

    @property
    def has_contexts(self) -> bool:
        return self in (Basis.CONTEXTS, Basis.PROPENSITY)


def stretch_length(arms: int) -> int:
    return max(_STRETCH, 1 << (arms // _ARMS_FOR_A_ROW).bit_length())


def stretch_of(row: Any, arms: int) -> Any:
    """Rows count from 0. Stretches start at rows 0, 1, 2, 4, 8 and so on, until they are long."""
    length = stretch_length(arms)
    return row // length + sum(row >= 2**bit for bit in range(length.bit_length() - 1))


def stretch_start(stretch: Array, arms: int) -> Array:
    length = stretch_length(arms)
    short = length.bit_length() - 1
    return jnp.where(stretch > short, (stretch - short) * length, (1 << stretch) // 2)


def quotient(top: Any, bottom: Any) -> Array:
    """`top / bottom`, or 0 where `bottom` is 0."""
    return jnp.where(bottom > 0, top / jnp.where(bottom > 0, bottom, 1), 0)


def pair_weight(first: Array, second: Array) -> Array:
    """1 / (1 / p + 1 / p'): how much a row says about the difference between two arms."""
    return 1 / (1 / first + 1 / second)


class Totals(NamedTuple):
    """The number of rewards, their mean, and the sum of their squared distances from it."""

    count: Leaf
    mean: Leaf
    squares: Leaf

    @classmethod
    def empty(cls, arms: int) -> "Totals":
        return cls(*np.zeros((3, arms)))

    def about(self, centre: Any) -> Array:
        """The sum of the rewards' squared distances from `centre`."""
        return self.squares + self.count * (self.mean - centre) ** 2

    def merged(self, other: "Totals") -> "Totals":
        count = self.count + other.count
        mean = self.mean + quotient(other.count, count) * (other.mean - self.mean)
        return Totals(count, mean, self.about(mean) + other.about(mean))

    def pooled(self) -> "Totals":
        """The totals over the first axis."""
        count = total(self.count)
        mean = total(quotient(self.count, count) * self.mean)
        return Totals(count, mean, total(self.about(mean)))


class Cells(NamedTuple):
    """Some pieces of one stretch. A piece of size 0 is padding.

    Attributes
    ----------
    size
        The number of rows `[R]`.
    extremes
        The greatest reward and the greatest of their negatives `[R, 2, K]`, or None.
    seen, pending
        The rewards that have come `[R, K]`, and the number that have not, or None.
    probs
        The arms' probabilities `[R, K]`.
    steady
        Stand-ins for them that were fixed before the visitor was seen, for weights to rest on.
    """

    size: Leaf
    extremes: Leaf
    seen: Totals
    pending: Leaf
    probs: Leaf
    steady: Leaf

    def total(self, function: Callable[["Cells"], Any]) -> Any:
        """The sum of `function` over the pieces, each of which it gets without the first axis."""
        if self.size.size == 1:
            return function(jax.tree.map(lambda values: values[0], self))
        pieces = jax.tree.map(lambda values: lanes.Lanes(jnp.moveaxis(values, 0, -1)), self)
        return jax.tree.map(
            lambda each: lanes.spread(each, self.size.size).data.sum(axis=-1),
            lanes.vmap(function)(pieces),
            is_leaf=lanes.is_lanes,
        )


class Earlier(NamedTuple):
    """What the rows so far say. An arm's baseline is the recent `level` plus its own offset.

    Attributes
    ----------
    closed, open
        The arms' totals `[K]` before the present stretch, and in it.
    rows
        Their number, pending ones included.
    """

    level: Leaf
    offsets: Leaf
    closed: Totals
    open: Totals
    rows: Leaf

    @classmethod
    def empty(cls, arms: int) -> "Earlier":
        zero, totals = np.zeros(()), Totals.empty(arms)
        return cls(zero, np.zeros(arms), totals, totals, zero)

    @property
    def baselines(self) -> Array:
        return self.level + self.offsets

    @property
    def totals(self) -> Totals:
        return self.closed.merged(self.open)

    def add(self, cells: Cells, closes: Array) -> Self:
        """Take in cells, and renew the baselines if they end the stretch."""
        added = self._replace(
            open=self.open.merged(cells.seen.pooled()),
            rows=self.rows + total(cells.size),
        )
        return chosen(closes, added._renewed(), added)

    def _renewed(self) -> Self:
        old, new = self.closed.count, self.open.count
        surprise = self.open.mean - self.baselines
        # An arm shows how the level moved only as far as both its old and new means are known.
        precision = quotient(old * new, old + new)
        memory = jnp.minimum(old.sum(), _STRETCH)
        shift = quotient((precision * surprise).sum(), precision.sum() + memory)
        shift = jnp.where(memory > 0, shift, self.open.pooled().mean - self.level)
        return self._replace(
            level=self.level + shift,
            offsets=self.offsets + quotient(new, old + new) * (surprise - shift),
            closed=self.totals,
            open=jax.tree.map(jnp.zeros_like, self.open),
        )


def chosen(condition: Array, if_true: Any, if_false: Any) -> Any:
    """`jnp.where` for pytrees."""
    return jax.tree.map(
        lambda yes, no: yes if yes is no else jnp.where(condition, yes, no), if_true, if_false
    )
