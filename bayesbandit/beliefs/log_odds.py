"""Tails of the log-odds of a Beta(a, b) variable, measured as an offset from its mode ln(a / b).

Beta, Gamma and Student-t quantiles and the KL-UCB index all come down to these. JAX's `betainc` is
slow in a loop, and in float32 it is far off once shapes pass a few thousand.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import gammaln, ndtri
from jax.typing import ArrayLike

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(14)
_DEPTH = 13.0  # the quadrature stops where the density has fallen by this many e-folds
_NEGLIGIBLE = 40.0
_TOLERANCE, _MOST_STEPS = 0.05, 40  # Halley's error is the cube of the one before


def deviance(a: Array, b: Array, offset: Array) -> tuple[Array, Array]:
    """The fall in log density from the mode, and its slope.

    It is also (a + b) KL(p, x), for p = a / (a + b) and x the probability at this offset.
    """
    total = a + b
    p, q = a / total, b / total
    excess = jnp.maximum(jnp.maximum(-p * offset, q * offset) - 60, 0)  # keeps exp finite
    down, up = _exp_remainder(-p * offset - excess), _exp_remainder(q * offset - excess)
    mixture = q * down + p * up - excess
    return total * (excess + jnp.log1p(mixture)), a * q * ((up - down + offset) / (1 + mixture))


def crossing(a: Array, b: Array, depth: ArrayLike, steps: int = 4) -> Array:
    """The positive offset whose deviance is `depth`, approached from above by Newton's method."""
    total = a + b
    p, q, rate = a / total, b / total, depth / total
    # Two upper bounds: a Bernstein bound on the probability, and the deviance's asymptote.
    rise = q * rate + jnp.sqrt(q * rate) * jnp.sqrt(q * rate + 2 * p)
    near = jnp.log1p(rise / p) - jnp.log1p(-jnp.minimum(rise / q, 1))
    offset = jnp.minimum(near, (rate + jnp.log1p(b / a)) / q)
    for _ in range(steps):
        offset = lax.optimization_barrier(offset)  # short loops pipeline better
        fall, slope = deviance(a, b, offset)
        offset = offset - jnp.where(slope > 0, (fall - depth) / slope, 0)
    return offset


def upper_offset(a: Array, b: Array, tail: ArrayLike) -> Array:
    """The offset that is exceeded with probability `tail`."""
    (a, b), tail = jnp.broadcast_arrays(a, b), jnp.asarray(tail, float)
    above, below, z = jnp.log(tail), jnp.log1p(-tail), -ndtri(tail)
    log_peak = _log_peak(a, b)
    lowest, highest = -crossing(b, a, -below, 0), crossing(a, b, -above, 1)  # Chernoff's bounds

    def step(state: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
        offset, _, steps = state
        right = offset > 0
        fall, slope, width = _tail(*_facing(right, a, b), jnp.abs(offset))
        error = log_peak - fall + jnp.log(width) - jnp.where(right, above, below)
        halley = 1 + jnp.clip(error * (1 - slope * width) / 2, -0.25, 0.25)
        offset = offset + jnp.where(right, error, -error) * width / halley
        return jnp.clip(offset, lowest, highest), jnp.abs(error).max(), steps + 1

    # The log of a tail is concave, so the search converges from either side.
    start = jnp.clip(rough_offset(a, b, z), lowest, highest)
    initial = (start, jnp.asarray(jnp.inf, a.dtype), 0)
    return lax.while_loop(lambda s: (s[1] > _TOLERANCE) & (s[2] < _MOST_STEPS), step, initial)[0]


def log_cdf(a: Array, b: Array, offset: Array) -> Array:
    """The log probability of an offset no larger than this."""
    right = offset > 0
    reach = crossing(*_facing(right, a, b), _NEGLIGIBLE, 1)
    fall, _, width = _tail(*_facing(right, a, b), jnp.minimum(jnp.abs(offset), reach))
    log_tail = jnp.minimum(_log_peak(a, b) - fall + jnp.log(width), -1e-6)
    return jnp.where(right, jnp.log1p(-jnp.exp(log_tail)), log_tail)


def rough_log_cdf(a: Array, b: Array, offset: Array) -> Array:
    """`log_cdf` to within 0.004 in probability, at a tenth of the cost.

    Barndorff-Nielsen's r* is poor at small shapes, so it gives the CDF at a + 1 and b + 1, from
    which this one differs by a known multiple of the density.
    """
    total, moved = a + b + 2, offset + (jnp.log1p(1 / b) - jnp.log1p(1 / a))
    curvature = jnp.sqrt((a + 1) * ((b + 1) / total))
    fall, slope = lax.optimization_barrier(deviance(a + 1, b + 1, moved))
    root = jnp.sign(moved) * jnp.sqrt(2 * fall)
    shift = jnp.log(jnp.maximum(slope / (root * curvature), 1e-30)) / root
    z = root + jnp.where(jnp.abs(root) < 0.02, (b - a) / total / (3 * curvature), shift)
    fall, slope = lax.optimization_barrier(deviance(a, b, offset))
    gap = jnp.exp(_log_peak(a, b) - fall) * ((b - a) - slope) / b / a
    return jnp.log(jnp.clip(0.5 * lax.erfc(-z * 0.5**0.5) + gap, 1e-18, 1))


def _log_peak(a: Array, b: Array) -> Array:
    """The log density at the mode."""
    errors = stirling_error(a + b) - stirling_error(a) - stirling_error(b)
    return 0.5 * jnp.log(a * (b / (a + b)) / (2 * np.pi)) + errors


def rough_offset(a: Array, b: Array, z: Array) -> Array:
    """About the offset at normal quantile z, from Barndorff-Nielsen's r*."""
    a, b = _facing(z > 0, a, b)
    root = jnp.maximum(jnp.abs(z), 0.02)
    offset = lax.optimization_barrier(crossing(a, b, root**2 / 2, 2))
    slope = lax.optimization_barrier(deviance(a, b, offset)[1])
    offset = offset - jnp.log(slope / (root * jnp.sqrt(a * (b / (a + b))))) / slope
    return jnp.where(z > 0, offset, -offset)


def _facing(right: Array, a: Array, b: Array) -> tuple[Array, Array]:
    """The left tail is the right tail with the shapes swapped."""
    return jnp.where(right, a, b), jnp.where(right, b, a)


def _tail(a: Array, b: Array, offset: Array) -> tuple[Array, Array, Array]:
    """The deviance at a positive offset, its slope, and the mass beyond over the density there."""
    fall, slope = deviance(a, b, offset)
    span = crossing(a, b, fall + _DEPTH, 1) - offset
    # Squaring crowds the nodes at the start, where tiny shapes have a sharp bend.
    root = ((_NODES + 1) / 2).reshape(-1, *[1] * a.ndim).astype(a.dtype)
    falls, _ = deviance(a, b, offset + span * root**2)
    return (
        fall,
        slope,
        span
        * (_WEIGHTS.reshape(root.shape).astype(a.dtype) * root * jnp.exp(fall - falls)).sum(axis=0),
    )


def _exp_remainder(x: Array) -> Array:
    """exp(x) - 1 - x, without cancellation near 0."""
    series = x / 9
    for order in range(8, 2, -1):
        series = (1 + series) * x * (1 / order)
    return jnp.where(jnp.abs(x) < 0.5, (1 + series) * x * x * 0.5, jnp.exp(x) - 1 - x)


def stirling_error(x: Array) -> Array:
    """The error of Stirling's formula for ln Gamma(x)."""
    direct = gammaln(x) - (x - 0.5) * jnp.log(x) + x - 0.5 * math.log(2 * math.pi)
    return jnp.where(x < 5, direct, (1 / 12 - (1 / 360 - 1 / 1260 / x / x) / x / x) / x)
