"""The VBOS problem: maximise sum_i p_i (mean_i + I_i(-ln p_i)) over the simplex.

I is the inverse of an arm's rate function. Each arm's cumulant generating function (CGF) is taken
to be that of a Gamma variable with its mean, sd and skewness, which is Gaussian at skewness 0. At
the optimum, arms' marginal values are equal, so the problem is one scalar root.

Below, an arm's `bonus` is I / sd, and its `cost` is -ln p.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from bayesbandit.core import Cumulants

_MOST_STEPS = 200


class _Bracket(NamedTuple):
    """The state of the search for the multiplier at which the probabilities sum to 1."""

    value: Array
    low: Array
    high: Array
    error: Array
    stride: Array
    steps: Array


def maximiser(arms: Cumulants) -> Array:
    """The VBOS probabilities `[K]`."""
    size, limits = arms.mean.size, jnp.finfo(arms.mean.dtype)
    if size == 1:
        return jnp.where(jnp.isnan(arms.mean + arms.sd), jnp.nan, 1)
    arms = standardised(arms)
    arms = arms._replace(sd=jnp.maximum(arms.sd, limits.eps**2))
    index = jnp.arange(size)
    leads = index == jnp.where(arms.mean == 0, index, 0).max()
    tolerance = 30 * limits.eps

    def probs_at(value: Array) -> tuple[Array, Array, Array]:
        """Probabilities at a common marginal value, their costs, and how fast they fall."""
        bonus = _bonus_at((value - arms.mean) / arms.sd + _tilt(arms))
        cost, slope = _cost(bonus, arms)
        probs = jnp.exp(-cost)
        return probs, cost, jnp.where(probs > 0, probs * slope / ((1 + bonus**-2) * arms.sd), 0)

    def step(search: _Bracket) -> _Bracket:
        # The others' total must equal what the leader leaves. Their logs are nearly linear.
        probs, cost, fall = probs_at(search.value)
        others, others_fall = (jnp.where(leads, 0, values).sum() for values in (probs, fall))
        left = -jnp.expm1(-jnp.where(leads, cost, 0).sum())
        low = jnp.where(others > left, search.value, search.low)
        high = jnp.where(others > left, search.high, search.value)
        move = jnp.log(others / left) / (
            others_fall / others + jnp.where(leads, fall, 0).sum() / left
        )
        newton, error = search.value + move, jnp.abs(others - left)
        sound = (newton > low) & (newton < high) & (jnp.abs(move) < 0.7 * search.stride)
        value = jnp.where(
            error <= tolerance, search.value, jnp.where(sound, newton, (low + high) / 2)
        )
        stride = jnp.where(sound, jnp.maximum(jnp.abs(move), search.stride / 2), high - low)
        return _Bracket(value, low, high, error, stride, search.steps + 1)

    def is_open(search: _Bracket) -> Array:
        resolution = 2 * limits.eps * (jnp.abs(search.low) + jnp.abs(search.high) + limits.eps)
        unsolved = (search.error > tolerance) & (search.high - search.low > resolution)
        return unsolved & (search.steps < _MOST_STEPS)

    # Two arms have a half or more at `low`, and all have 1 / K or less at `high`.
    halves = _value_at(_bonus_bounds(math.log(2), arms)[0], arms)
    low = jnp.minimum(*(jnp.where(part, halves, -jnp.inf).max() for part in (leads, ~leads)))
    high = _value_at(_bonus_bounds(math.log(size), arms)[1], arms).max()
    low, high = low - 4 * limits.eps * jnp.abs(low), high + 4 * limits.eps * jnp.abs(high)
    one = jnp.ones_like(low)
    found = lax.while_loop(
        is_open, step, _Bracket((low + high) / 2, low, high, one, high - low, jnp.int32(0))
    )
    # An arm with no uncertainty makes the total jump across 1, and takes what the others leave.
    more, fewer = (
        probs_at(jnp.where(found.error <= tolerance, found.value, end))[0]
        for end in (found.low, found.high)
    )
    jump = (more - fewer).sum()
    probs = fewer + jnp.where(jump > 0, jnp.clip((1 - fewer.sum()) / jump, 0, 1), 0) * (
        more - fewer
    )
    return probs / probs.sum()


def standardised(arms: Cumulants) -> Cumulants:
    """The same problem with its best mean at 0 and its largest sd, or else its widest gap, at 1."""
    mean = arms.mean - arms.mean.max()
    scale = jnp.where(arms.sd.max() > 0, arms.sd.max(), jnp.where(mean.min() < 0, -mean.min(), 1))
    return arms._replace(mean=mean / scale, sd=arms.sd / scale)


def objective(probs: Array, arms: Cumulants) -> Array:
    """The optimism map G at `probs`."""
    inside = (probs > 0) & (probs < 1)
    bonus = _bonus_for(-jnp.log(jnp.where(inside, probs, 0.5)), arms)
    return (probs * (arms.mean + jnp.where(inside, arms.sd * bonus, 0))).sum()


def marginal_values(cost: Array, arms: Cumulants) -> Array:
    """The gradient of G at probabilities `exp(-cost)`."""
    return _value_at(_bonus_for(cost, arms), arms)


def _tilt(arms: Cumulants) -> Any:
    return 0.0 if arms.skewness is None else arms.skewness / 2


def _value_at(bonus: Any, arms: Cumulants) -> Array:
    return arms.mean + arms.sd * (bonus - 1 / bonus - _tilt(arms))


def _bonus_at(z: Array) -> Array:
    """The positive solution of bonus - 1 / bonus = z."""
    larger = (jnp.abs(z) + jnp.sqrt(z * z + 4)) / 2
    return jnp.where(z > 0, larger, 1 / larger)


def _cost(bonus: Array, arms: Cumulants) -> tuple[Array, Array]:
    """The rate function at a bonus, and its slope."""
    if arms.skewness is None:
        return bonus * bonus / 2, bonus
    x = jnp.maximum(_tilt(arms) * bonus, -1)  # at -1, a left-skewed arm reaches its upper end
    far = jnp.abs(x) > 0.03
    safe = jnp.where(far, x, 1)
    series = 1 / 2 - x * (1 / 3 - x * (1 / 4 - x * (1 / 5 - x * (1 / 6 - x / 7))))
    return bonus * bonus * jnp.where(far, (1 - jnp.log1p(safe) / safe) / safe, series), bonus / (
        1 + x
    )


def _bonus_bounds(cost: Any, arms: Cumulants) -> tuple[Any, Any]:
    gaussian = (2 * cost) ** 0.5
    if arms.skewness is None:
        return gaussian, gaussian
    tilt = _tilt(arms)
    return gaussian / (1 - jnp.minimum(tilt, 0) * gaussian), gaussian + jnp.maximum(tilt, 0) * cost


def _bonus_for(cost: Array, arms: Cumulants) -> Array:
    """The inverse of `_cost`, by Newton's method from above."""
    bonus = _bonus_bounds(cost, arms)[1]
    if arms.skewness is None:
        return bonus
    left = jnp.maximum(-_tilt(arms), 1e-12)
    ceiling = -jnp.expm1(-jnp.minimum(1 + left**2 * cost, 14)) / left

    def improve(_: int, bonus: Array) -> Array:
        reached, slope = _cost(bonus, arms)
        return jnp.minimum(bonus - (reached - cost) / slope, ceiling)

    return lax.fori_loop(0, 8, improve, jnp.minimum(bonus, ceiling))
