"""Saddle points by a primal-dual interior-point method: games, and VBOS under constraints.

These need float64.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from bayesbandit.core import Cumulants
from bayesbandit.solvers import simplex

_MOST_STEPS = 200
_GAP, _RESIDUAL = 1e-10, 1e-7
_FAILURE = 1e-4
_LEEWAY = 1e-8  # gives constraints that leave no freedom an interior


class _Iterate(NamedTuple):
    """The primal and dual variables of the interior-point method."""

    point: Array
    slack: Array
    multipliers: Array
    error: Array
    steps: Array


def game_strategies(mean: Array, sd: Array | None = None) -> tuple[Array, Array]:
    """The row player's mixed strategy `[R]` and the column player's `[C]`, in a zero-sum game.

    With `sd`, the row player is optimistic about each row as VBOS is about an arm, and the result
    is the saddle point of sum_i p_i ((mean l)_i + sqrt(-2 ln p_i) |sd_i * l|).
    """
    rows, columns = mean.shape
    scale = mean.max() - mean.min() + (0 if sd is None else sd.max())
    scale = jnp.where(scale > 0, scale, 1)
    mean = (mean - mean.max()) / scale

    def field(point: Array) -> Array:
        p, mix = point[:rows], point[rows:]
        values, prices = mean @ mix, p @ mean
        if sd is not None and rows > 1:
            variance = (sd / scale) ** 2
            spread = jnp.sqrt(variance @ mix**2 + 1e-30)
            bonus = jnp.sqrt(2 * _costs(p))
            values += spread * (bonus - 1 / bonus)
            prices += mix * ((p * bonus / spread) @ variance)
        return jnp.concatenate([-values, prices])

    sides = jnp.repeat(
        jnp.eye(2), jnp.array([rows, columns]), axis=1, total_repeat_length=rows + columns
    )
    point = equilibrium(field, sides, (sides / sides.sum(axis=1, keepdims=True)).sum(axis=0))
    return point[:rows] / point[:rows].sum(), point[rows:] / point[rows:].sum()


def constrained_maximiser(arms: Cumulants, matrix: Array, limits: Array) -> Array:
    """The VBOS probabilities `[K]` among those with `matrix @ p <= limits`."""
    size = arms.mean.size
    if size == 1:
        return simplex.maximiser(arms)
    arms = simplex.standardised(arms)
    scale = 1 - arms.mean.min()

    def field(point: Array) -> Array:
        p, prices = point[:size], point[size:]
        values = simplex.marginal_values(_costs(p), arms) / scale
        return jnp.concatenate([prices @ matrix - values, limits + _LEEWAY - matrix @ p])

    on_simplex = jnp.arange(size + limits.size) < size
    probs = equilibrium(field, on_simplex[None] * 1.0, jnp.where(on_simplex, 1 / size, 1.0))[:size]
    probs = jnp.where(probs < 3 * _LEEWAY, 0, probs)
    return probs / probs.sum()


def _costs(probs: Array) -> Array:
    """-ln p. Near 1 it comes from the other entries, which keep their digits."""
    most = probs > 0.5
    rest = jnp.minimum(jnp.where(most, 0, probs).sum(), 0.5)
    return jnp.where(most & (most.sum() == 1), -jnp.log1p(-rest), -jnp.log(probs))


def equilibrium(field: Callable[[Array], Array], sums: Array, start: Array) -> Array:
    """The point v >= 0 with `sums @ v = 1` where no allowed move goes against a monotone `field`.

    It is NaN if the search fails.
    """
    size, groups = start.size, len(sums)

    def step(it: _Iterate) -> _Iterate:
        residual = field(it.point) + it.multipliers @ sums - it.slack
        gap = (it.point * it.slack).mean()
        # Steep entries are judged by how far they would move, not by the size of their residual.
        jacobian = jax.jacfwd(field)(it.point)
        misfit = jnp.abs(residual / (1 + jnp.abs(jnp.diag(jacobian)))).max()
        aim = jnp.maximum(jnp.clip(0.1 * misfit * gap**0.5, 0.15 * gap, 0.8 * gap), _GAP / 3)
        system = jnp.block(
            [
                [jacobian + jnp.diag(it.slack / it.point), sums.T],
                [sums, jnp.zeros((groups, groups))],
            ]
        )
        wanted = jnp.concatenate([aim / it.point - it.slack - residual, 1 - sums @ it.point])
        move, shift = jnp.split(jnp.linalg.solve(system, wanted), [size])
        slack_move = (aim - it.slack * (it.point + move)) / it.point
        shrink = jnp.maximum((-move / it.point).max(), (-slack_move / it.slack).max())
        length = 0.9 / jnp.maximum(shrink, 0.9)
        error = jnp.maximum(misfit, gap * (_RESIDUAL / _GAP))
        moved = (
            it.point + length * move,
            it.slack + length * slack_move,
            it.multipliers + length * shift,
        )
        kept = jax.tree.map(lambda old, new: jnp.where(error <= _RESIDUAL, old, new), it[:3], moved)
        return _Iterate(*kept, error, it.steps + 1)  # type: ignore[call-arg]

    first = _Iterate(start, jnp.ones(size), jnp.zeros(groups), jnp.ones(()), jnp.int32(0))
    last = lax.while_loop(lambda it: (it.error > _RESIDUAL) & (it.steps < _MOST_STEPS), step, first)
    return jnp.where(last.error < _FAILURE, last.point, jnp.nan)
