"""Feed a log's rows to a running sum, as cells."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import jax
import numpy as np
from jax import lax

from bayesbandit.backend import lanes
from bayesbandit.core.component import Leaf
from bayesbandit.designs.cells import Basis, Cells, Totals, stretch_of


class RunningSum(Protocol):
    """A pytree. Its cells hold the rewards' extremes only if it needs them."""

    @property
    def needs_extremes(self) -> bool: ...

    def add(self, cells: Cells, closes: jax.Array) -> Self: ...


Running = TypeVar("Running", bound=RunningSum)
Chances = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

_CELLS_IN_A_CALL, _MOST_STEPS, _MOST_PIECES = 2**16, 64, 256
_FEW_PIECES = 4  # for each stretch


class Pulls(NamedTuple):
    """N rows in the order of their choices.

    Attributes
    ----------
    reward
        NaN while it is pending.
    group
        Neighbours with the same number shared their probabilities or, without those, their batch.
    chances
        The cells' `probs` and `steady` `[n, K]` at some rows. `Basis.BATCHES` needs none.
    count, variance
        For rows that are totals, with `reward` as their mean.
    """

    arms: int
    basis: Basis
    arm: np.ndarray
    reward: np.ndarray
    group: np.ndarray
    chances: Chances | None = None
    count: Leaf = None
    variance: np.ndarray | None = None


def walk(running: Running, pulls: Pulls, position: int = 0) -> Running:
    """`running.add` every stretch of rows, in float64. The result holds NumPy arrays.

    `position` rows came before these.
    """
    if not pulls.arm.size:
        return running
    count = np.ones(pulls.arm.size) if pulls.count is None else pulls.count
    edges = position + np.r_[0, count.cumsum()].astype(np.int64)
    starts = _piece_starts(pulls, edges)
    stretch = stretch_of(edges[starts], pulls.arms)
    width, step, slot = _layout(stretch[:-1], pulls.arms)
    steps = int(np.clip(_CELLS_IN_A_CALL // (width * pulls.arms), 1, _MOST_STEPS))
    closes = np.zeros(-(-(step[-1] + 1) // steps) * steps, bool)
    closes[step[stretch[1:] > stretch[:-1]]] = True

    with lanes.settings():
        for first in range(0, closes.size, steps):
            low, high = step.searchsorted([first, first + steps])
            places = (step[low:high] - first) * width + slot[low:high]
            cells = _cells(
                pulls, count, starts[low : high + 1], places, (steps, width), running.needs_extremes
            )
            used = np.int64(step[high - 1] - first + 1)
            running = _add_steps(running, cells, closes[first : first + steps], used)
        return jax.device_get(running)


def _piece_starts(pulls: Pulls, edges: np.ndarray) -> np.ndarray:
    """The first row of every piece, and then the number of rows."""
    is_first = np.r_[True, pulls.group[1:] != pulls.group[:-1], True]
    if pulls.basis.has_contexts:
        is_first[:] = True
    elif pulls.basis is Basis.CHANCES:
        stretch = stretch_of(edges, pulls.arms)
        is_first[1:] |= stretch[1:] > stretch[:-1]
    return np.flatnonzero(is_first)


def _layout(stretch: np.ndarray, arms: int) -> tuple[int, np.ndarray, np.ndarray]:
    """How many pieces a step holds, and each piece's step and slot. No step spans two stretches."""
    firsts = np.flatnonzero(np.diff(stretch, prepend=-1))
    width = int(np.clip(_CELLS_IN_A_CALL // arms, 1, _MOST_PIECES))
    width = 1 if stretch.size <= _FEW_PIECES * firsts.size else width
    slot = (np.arange(stretch.size) - firsts.repeat(np.diff(firsts, append=stretch.size))) % width
    return width, np.cumsum(slot == 0) - 1, slot


def _cells(
    pulls: Pulls,
    count: np.ndarray,
    starts: np.ndarray,
    places: np.ndarray,
    shape: tuple[int, int],
    has_extremes: bool,
) -> Cells:
    """The pieces between `starts`, at their `places` in arrays of this leading shape."""
    rows, pieces, arms = slice(starts[0], starts[-1]), shape[0] * shape[1], pulls.arms
    piece = places.repeat(np.diff(starts))
    cell, count, is_pending = (
        piece * arms + pulls.arm[rows],
        count[rows],
        np.isnan(pulls.reward[rows]),
    )
    reward, seen = np.where(is_pending, 0, pulls.reward[rows]), count * ~is_pending

    def by_cell(values: np.ndarray) -> np.ndarray:
        return np.bincount(cell, values, pieces * arms).reshape(*shape, arms)

    size, number = np.bincount(piece, count, pieces).reshape(shape), by_cell(seen)
    mean = by_cell(reward * seen / np.maximum(number.ravel()[cell], 1))
    within = 0 if pulls.variance is None else (count - 1) * pulls.variance[rows]
    totals = Totals(number, mean, by_cell(seen * (reward - mean.ravel()[cell]) ** 2 + within))
    pending = by_cell(count * is_pending)
    if pulls.basis is Basis.BATCHES:
        probs = steady = (number + pending) / np.maximum(size, 1)[..., None]
    else:
        assert pulls.chances is not None
        probs, steady = np.zeros((2, *shape, arms))
        probs.reshape(-1, arms)[places], steady.reshape(-1, arms)[places] = pulls.chances(
            starts[:-1]
        )
    extremes = None
    if has_extremes:  # totals are taken to reach one sd either way
        reach = 0 if pulls.variance is None else np.sqrt(pulls.variance[rows])
        extremes = np.full((*shape, 2, arms), -np.inf)
        for side, values in enumerate((reward + reach, reach - reward)):
            np.maximum.at(extremes.ravel(), cell + (piece + side) * arms, values)
    return Cells(size, extremes, totals, pending, probs, steady)


@lanes.jit
def _add_steps(running: Any, cells: Cells, closes: jax.Array, steps: jax.Array) -> Any:
    def add(step: jax.Array, running: Any) -> Any:
        return running.add(jax.tree.map(lambda values: values[step], cells), closes[step])

    return lax.fori_loop(0, steps, add, running)
