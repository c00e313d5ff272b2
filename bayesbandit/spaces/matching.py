"""Actions that pair items up. Each possible pair is an arm."""

import itertools
import math
from abc import abstractmethod
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from bayesbandit import random
from bayesbandit.core import Cost
from bayesbandit.data import checks, labelling
from bayesbandit.data.labelling import Labels
from bayesbandit.solvers import paths, scheduling
from bayesbandit.spaces.combinatorial import Combinatorial, by_solver, edge_list

MOST_PAIRED = 24
"""The most items for the exact oracle of `Pairs`, whose work grows as 1.62 to that power."""

_MOST_MOVES = 2500  # beyond this, the Hungarian method is faster


class Pairing(Combinatorial):
    """What `Matching` and `Pairs` have in common.

    Attributes
    ----------
    ends
        The two items `[2, K]` of each pair. `Matching` numbers its rows first, then its columns.
    """

    ends: np.ndarray = eqx.field(repr=False)
    layers: Any = eqx.field(repr=False)
    sides: tuple[Labels, Labels] = eqx.field(static=True, repr=False)
    items: int = eqx.field(static=True)
    one: bool = eqx.field(static=True)
    rank_one: bool = eqx.field(static=True)

    def _set(
        self, members: Any, ends: Any, items: int, pairs: int, one: bool, rank_one: bool
    ) -> None:
        self.members, self.ends = tuple(members), np.array(ends, np.int32).T
        self.items, self.one, self.rank_one = items, bool(one), bool(rank_one)
        self.slots, self.arms = 1 if one else pairs, len(self.members)
        self.position = self.layers = None

    @property
    def ordinal(self) -> bool:  # type: ignore[override]
        return self.one

    def cost(self) -> Cost:
        return Cost(work=paths.count_moves(self.layers) // self.arms + 1)

    def _in_order(self, matrix: np.ndarray, axes: Any) -> np.ndarray:
        """A matrix, with any labels on its `axes` in the order of the items."""
        if axes is None:
            return matrix
        rows, columns = (
            labelling.aligned(f"means.{name}", pd.Series(range(len(labels)), labels), side)
            for name, labels, side in zip(("index", "columns"), axes, self.sides, strict=True)
        )
        return matrix[np.ix_(rows, columns)]

    def arm_ends(self) -> np.ndarray:
        """`ends` in the arms' order."""
        return self.ends if self.position is None else self.ends[:, np.argsort(self.position)]

    def best_probs(self, scores: Array) -> Array | None:
        return random.argmax_probs(scores) if self.one else None

    def _best(self, key: Array, scores: Array) -> Array:
        if self.one:
            return random.argmax(key, scores)[None]
        return self._sort_and_pair(key, scores) if self.rank_one else self._exact(key, scores)

    @abstractmethod
    def _sort_and_pair(self, key: Array, scores: Array) -> Array:
        """If scores are products u_i u_j >= 0, an item's total score rises with its u."""

    @abstractmethod
    def _exact(self, key: Array, scores: Array) -> Array: ...


class Matching(Pairing):
    """Give each row its own column, or the reverse if columns are fewer. Arms run row by row.

    Parameters
    ----------
    rows, columns
        Counts or labels.
    one
        Choose one pair a round, and not a whole matching.
    rank_one
        Take the scores to be products u_i v_j >= 0, and pair equal ranks.
    """

    shape: tuple[int, int] = eqx.field(static=True)

    def __init__(
        self, rows: Any, columns: Any, *, one: bool = False, rank_one: bool = False
    ) -> None:
        sides = self.sides = labelling.labels(rows), labelling.labels(columns)
        height, width = self.shape = len(sides[0]), len(sides[1])
        checks.count("rows times columns", height * width, most=labelling.MOST_ARMS)
        ends = list(itertools.product(range(height), range(height, height + width)))
        self._set(itertools.product(*sides), ends, height + width, min(self.shape), one, rank_one)
        long = max(self.shape)
        moves = sum(math.comb(long, used) * (long - used) for used in range(min(self.slots, 20)))
        if not (one or rank_one) and moves <= _MOST_MOVES and self.items < 63:
            # The shorter side must come first, as each of its items is paired.
            flipped = [(column - height, row + width) for row, column in ends]
            edges = tuple(ends if height <= width else flipped)
            self.layers = paths.matching_layers(edges, self.items, self.slots)

    def flattened(self, values: np.ndarray, axes: Any = None) -> np.ndarray:
        if values.ndim < 2 or (values.shape[-1] == self.arms and values.shape != self.shape):
            return values
        if values.shape[-2:] != self.shape:
            raise ValueError(
                f"means must have the shape {self.shape} of the rows and columns, but it has "
                f"{values.shape}. Transpose it if need be."
            )
        return self._in_order(values, axes).reshape(*values.shape[:-2], -1)

    def for_masks(self) -> "Matching":
        return self.replace(rank_one=False)

    def __repr__(self) -> str:
        return f"Matching({self.shape[0]} x {self.shape[1]}{', one=True' * self.one})"

    def random(self, key: Array) -> Array:
        return Combinatorial.random(self.replace(rank_one=True), key)

    def _sort_and_pair(self, key: Array, scores: Array) -> Array:
        grid = scores.reshape(self.shape)
        rows, columns = (
            random.top(side_key, grid.sum(axis=axis), self.slots)
            for side_key, axis in zip(random.split(key), (1, 0), strict=True)
        )
        return jnp.where((rows < 0) | (columns < 0), random.NO_ARM, rows * self.shape[1] + columns)

    def _exact(self, key: Array, scores: Array) -> Array:
        if self.layers is not None:
            return paths.longest(key, scores, self.layers)

        def solve(weights: Array) -> Array:
            rows, columns = scheduling.assignment(weights.reshape(self.shape))
            return rows * self.shape[1] + columns

        # All matchings have one size, so a shift changes nothing, and small weights round less.
        return by_solver(key, scores - scores.max(), self.slots, solve)


class Pairs(Pairing):
    """Split all the items into pairs. Arms are the pairs (0, 1), (0, 2), ..., (1, 2), and so on.

    Finding the best split is exact, and limited to 24 items.

    Parameters
    ----------
    items
        A count or labels.
    edges
        The pairs that are allowed, if not all are. They are then the arms.
    one
        Choose one pair a round, and not a whole split.
    rank_one
        Take the scores to be products u_i u_j >= 0, and pair neighbours in rank. That has no limit.
    """

    is_complete: bool = eqx.field(static=True)

    def __init__(
        self, items: Any, edges: Any = None, *, one: bool = False, rank_one: bool = False
    ) -> None:
        names = labelling.labels(items)
        self.sides = names, names
        count = checks.count("the number of items", len(names), least=2, most=1400)
        if count % 2 and not one:
            raise ValueError(
                f"{count} items cannot all be paired. Add a dummy item, or remove one."
            )
        pairs = list(itertools.combinations(names, 2)) if edges is None else edge_list(edges)
        number = {name: index for index, name in enumerate(names)}
        if unknown := [item for pair in pairs for item in pair if item not in number]:
            raise ValueError(
                f"edges has {unknown[0]!r}, which is not an item. "
                f"{checks.suggestion(unknown[0], names)}"
            )
        ends = [(min(number[a], number[b]), max(number[a], number[b])) for a, b in pairs]
        if len(set(ends)) < len(ends) or any(low == high for low, high in ends):
            raise ValueError("edges must join two different items, and list each pair once.")
        if rank_one and edges is not None:
            raise ValueError("rank_one pairs neighbours in rank, so it cannot take edges=.")
        self._set(pairs, ends, count, count // 2, one, rank_one)
        self.is_complete = edges is None
        if not (one or rank_one) and count <= MOST_PAIRED:
            self.layers = paths.matching_layers(tuple(ends), count, self.slots)
            if self.layers is None:
                raise ValueError("These edges cannot pair all the items. Allow more pairs.")

    def for_masks(self) -> "Pairs":
        if not self.rank_one or self.one or self.items > MOST_PAIRED:
            return self
        ends = tuple(map(tuple, self.ends.T.tolist()))
        return self.replace(
            rank_one=False, layers=paths.matching_layers(ends, self.items, self.slots)
        )

    def __repr__(self) -> str:
        return f"Pairs({self.items} items, {self.arms} pairs{', one=True' * self.one})"

    def flattened(self, values: np.ndarray, axes: Any = None) -> np.ndarray:
        if values.shape[-2:] != (self.items,) * 2 or self.items == self.arms:
            return values
        values = self._in_order(values, axes)
        upper, lower = values[..., *self.ends], values[..., *self.ends[::-1]]
        if lower.any() and not np.allclose(upper, lower):
            raise ValueError(
                "A matrix of pairs must be symmetric, or have zeros under its diagonal."
            )
        return upper

    def random(self, key: Array) -> Array:
        return Combinatorial.random(self.replace(rank_one=self.is_complete), key)

    def pair(self, first: Any, second: Any) -> Any:
        """The member that joins two items, where all pairs are allowed."""
        low, high = jnp.minimum(first, second), jnp.maximum(first, second)
        return low * (2 * self.items - low - 3) // 2 + high - 1

    def matrix(self, values: Array) -> Array:
        """Members' `values` as a symmetric matrix with a diagonal of zeros."""
        items = jnp.arange(self.items, dtype="int32")
        return jnp.where(items[:, None] == items, 0, values[self.pair(items[:, None], items)])

    def _sort_and_pair(self, key: Array, scores: Array) -> Array:
        ranked = random.top(key, self.matrix(scores).sum(axis=1), self.items)
        return jnp.where(ranked[1::2] < 0, random.NO_ARM, self.pair(ranked[::2], ranked[1::2]))

    def _exact(self, key: Array, scores: Array) -> Array:
        if self.layers is None:
            raise ValueError(
                f"The exact oracle of Pairs takes at most {MOST_PAIRED} items, not {self.items}. "
                "Use rank_one=True or RankOneThompson if scores are products, or spaces.Oracle."
            )
        return paths.longest(key, scores, self.layers)
