"""Samplers without rejection loops, and an argmax that breaks ties at random.

Every draw is a fixed function of one Threefry block, so vectorised draws never wait for each
other, and a key gives the same draws, up to rounding, in float32 and in float64.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from bayesbandit.backend.threefry import words

__all__ = [
    "NO_ARM",
    "argmax",
    "argmax_probs",
    "binomial",
    "categorical",
    "log_gamma",
    "logit_beta",
    "normal",
    "poisson",
    "priorities",
    "split",
    "top",
    "uniform",
]

NO_ARM = -1
"""What `argmax` returns when a score is NaN, or when all are minus infinity."""

# Least-squares fits to SciPy's quantiles, written out so that every machine has the same digits.
# `python -m tests.quantile_fits` makes them.
_NORMAL_SPAN = 21.0
# fmt: off
_NORMAL_TERMS = (  # of z / (1 - 2p), in -log(4p(1 - p)) / _NORMAL_SPAN
    1.25330971365, 6.89170089302, 7.10810617467, -27.5244821903, -85.5441771569, 729.417646721,
    -2117.5106136, 3379.17722907, -3047.84185085, 1241.70814785, 196.166226087, -380.808485276,
    103.769540682,
)
_GAMMA_TERMS = (  # of log(G / a), in z / sqrt(a); a row for each power of 1 / a
    (0.0, 1.0, -0.166645600954, 0.0278283218512, -0.00386272660958, 0.000179228327625,
     0.000117589357778, -2.64054854281e-05, -1.11011886409e-06, 7.6944282211e-07,
     -2.60912198712e-08, -9.61831458187e-09, 8.29755619309e-10),
    (-0.33329819371, 0.138824012849, -0.0363945807842, 0.00621607941855, 0.000347626869309,
     -0.000373683919428, 2.40564803382e-05, 1.0562087177e-05, -1.30984134615e-06),
    (-0.0362822368582, 0.0154818651118, -0.00205011427885, -0.00180755198663, 0.000446131375307,
     -3.41548941853e-05),
    (0.00306694758337, -0.00320176568947, 0.00175276022492),
)
# fmt: on
_SMALL_RATE, _SMALL_RATE_TERMS = 12.0, 44
_MOST_PASSES = 32  # passes of argmax vectorise, and a sort does not
_MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)


def split(key: Array, count: int = 2) -> tuple[Array, ...]:
    """The keys that `jax.random.split` gives, made one by one, which compiles to faster code."""
    return tuple(jax.random.fold_in(key, index) for index in range(count))


def uniform(key: Array, shape: tuple[int, ...] = ()) -> Array:
    """Draw from the open interval (0, 1), resolving probabilities down to 1e-19."""
    high, low = words(key, shape)
    draw = (high.astype(float) + (low.astype(float) + 0.5) * 2.0**-32) * 2.0**-32
    return jnp.minimum(draw, 1 - jnp.finfo(draw.dtype).epsneg)


def normal(key: Array, shape: tuple[int, ...] = ()) -> Array:
    """Draw standard normals, with a CDF error under 1e-6 and tails that end at 6.3."""
    draws = _normal_from(words(key, (math.prod(shape),))[0])
    # Only the last axis is vectorised, so XLA must not push the shape back into the sampler.
    return (lax.optimization_barrier(draws) if shape[1:] else draws).reshape(shape)


def log_gamma(key: Array, shape: Array, smallest: ArrayLike | None = None) -> Array:
    """Draw log(G / shape) for G ~ Gamma(shape, 1), with a CDF error under 1e-5.

    Unlike G itself, this neither underflows at tiny shapes nor loses its spread at huge ones.

    Parameters
    ----------
    smallest
        A lower bound on `shape`. One that replicates share lets them all skip the extra work that
        shapes under 1 need.
    """
    raised = jnp.where(shape < 1, shape + 1, shape)
    draw = _log_gamma_from(words(key, shape.shape)[0], raised)
    return lax.cond(
        jnp.min(shape if smallest is None else smallest) < 1,
        lambda: draw + _lowering(jax.random.fold_in(key, 0), shape),
        lambda: draw,
    )


def logit_beta(key: Array, alpha: Array, beta: Array, smallest: ArrayLike | None = None) -> Array:
    """Draw the log-odds of Beta(alpha, beta), which stay distinct where the draws round to 0 or 1.

    `smallest` is a lower bound on both shapes, as in `log_gamma`.
    """
    alpha, beta = jnp.broadcast_arrays(alpha, beta)
    wins, losses = (
        _log_gamma_from(word, jnp.where(shape < 1, shape + 1, shape))
        for word, shape in zip(words(key, alpha.shape), (alpha, beta), strict=True)
    )
    draw = jnp.log(alpha / beta) + (wins - losses)

    def lowered() -> Array:
        first, second = split(key)
        return draw + (_lowering(first, alpha) - _lowering(second, beta))

    smallest = jnp.minimum(alpha, beta) if smallest is None else smallest
    return lax.cond(jnp.min(smallest) < 1, lowered, lambda: draw)


def poisson(key: Array, rate: Array) -> Array:
    """Draw Poisson counts, as floats, by inverting the CDF to within 1e-4 at any rate."""
    word = words(key, rate.shape)[0]
    small = jnp.minimum(rate, _SMALL_RATE)
    count = _inverted(word, jnp.exp(-small), lambda k: small * (1 / k))
    # Large rates: the Cornish-Fisher expansion of the quantile.
    z, root = _normal_from(word), jnp.sqrt(jnp.maximum(rate, _SMALL_RATE))
    skew = (
        _polynomial([1 / 3, 1 / 6], z * z)
        - z * _polynomial([1 / 36, 1 / 72], z * z) / root
        + _polynomial([-8 / 405, 7 / 810, 1 / 270], z * z) / root**2
    )
    return jnp.where(rate < _SMALL_RATE, count, jnp.maximum(jnp.floor(rate + root * z + skew), 0))


def binomial(key: Array, trials: Array, chance: Array) -> Array:
    """Draw binomial counts, as floats, by inverting the CDF to within 5e-4."""
    trials, chance = jnp.broadcast_arrays(trials, chance)
    word, rare = words(key, trials.shape)[0], jnp.minimum(chance, 1 - chance)
    mean, odds = trials * rare, rare / (1 - rare)
    first = jnp.exp(trials * jnp.log1p(-rare))
    count = _inverted(word, first, lambda k: odds * (trials + (1 - k)) * (1 / k))
    z, spread = _normal_from(word), mean * (1 - rare)
    root = jnp.sqrt(jnp.maximum(spread, 1))
    skew = (2 + 2 * rare + (1 - 2 * rare) * z * z) / 6
    bend = z * (2 - 14 * rare * (1 - rare) + (1 + 2 * rare * (1 - rare)) * z * z) / (72 * root)
    large = jnp.floor(mean + root * z + skew - bend)
    count = jnp.clip(jnp.where(mean < _SMALL_RATE, count, large), 0, trials)
    return jnp.where(chance > 0.5, trials - count, count)


def _inverted(word: Array, mass: Array, ratio: Callable[[int], Array]) -> Array:
    """Invert a CDF whose first term is `mass`, and whose term k is `ratio(k)` times the last."""
    target = (word.astype(float) + 0.5) * 2.0**-32
    below, count = mass, jnp.zeros_like(mass)
    for k in range(1, _SMALL_RATE_TERMS):
        mass = mass * ratio(k)
        # Once the sum stops growing, rounding alone would keep it under the target.
        count, below = count + ((below < target) & (below + mass > below)), below + mass
    return count


def categorical(key: Array, probs: Array) -> Array:
    """Draw an index from `probs[K]`, or give `NO_ARM` if any is negative or NaN."""
    waits = -jnp.log(uniform(key, probs.shape))
    return argmax(jax.random.fold_in(key, 0), jnp.log(probs / waits))


def priorities(key: Array, size: int) -> Array:
    """Distinct random words `[size]`, by which to break ties."""
    return _priorities(_salt(key), size)


def argmax(key: Array, scores: Array) -> Array:
    """The index of the largest of `scores[K]`, drawn uniformly among ties.

    Plus infinity means "try this first" and minus infinity "never". The result is `NO_ARM` if any
    score is NaN or if none is above minus infinity.
    """
    ranks = _ranks(scores)
    top, salt = ranks.max(), _salt(key)
    winner = jnp.where(ranks == top, _priorities(salt, scores.size), 0).max()
    index = (_unscramble(winner) ^ salt).astype(np.int32)
    infinity = np.array(np.inf, f"f{ranks.dtype.itemsize}").view(ranks.dtype)
    index = jnp.where((top > -infinity) & (top <= infinity), index, np.int32(NO_ARM))
    return lax.optimization_barrier(index)  # or each of its many users would recompute it


def argmax_probs(scores: Array) -> Array:
    """The probabilities `[K]` of `argmax`."""
    tied = (scores == scores.max()).astype(float)
    return tied / tied.sum()


def top(key: Array, scores: Array, count: int) -> Array:
    """The indices of the `count` largest scores, largest first, with the rules of `argmax`."""
    if count == 1:
        return argmax(key, scores)[None]
    if count > _MOST_PASSES:
        # NaN sorts last, so it is among the chosen if there is one.
        chosen = jnp.lexsort((priorities(key, scores.size), scores))[::-1][:count]
        return jnp.where(scores[chosen] > -jnp.inf, chosen, NO_ARM).astype("int32")

    def take(left: Array, _: None) -> tuple[Array, Array]:
        index = argmax(key, left)
        return jnp.where(lax.iota(np.int32, left.size) == index, -jnp.inf, left), index

    return lax.scan(take, scores.astype(jnp.result_type(scores, float)), length=count)[1]


def _ranks(scores: Array) -> Array:
    """Integers ordered as the scores are, with NaN above all: their maximum vectorises."""
    scores = scores.astype(jnp.result_type(scores, float))
    bits = lax.bitcast_convert_type(scores, np.dtype(f"i{scores.dtype.itemsize}"))
    magnitude = bits & jnp.iinfo(bits.dtype).max
    return jnp.where(scores < 0, -magnitude, magnitude)


def _salt(key: Array) -> Array:
    """A key's own words are random enough to be scrambled further."""
    data = jax.random.key_data(key)
    return data[0] ^ data[1]


def _priorities(salt: Array, size: int) -> Array:
    """MurmurHash3's finaliser. It is one-to-one, so the top priority gives back its index."""
    word = lax.iota(np.uint32, size) ^ salt
    word = (word ^ (word >> 16)) * np.uint32(_MULTIPLIERS[0])
    word = (word ^ (word >> 13)) * np.uint32(_MULTIPLIERS[1])
    return word ^ (word >> 16)


def _unscramble(word: Array) -> Array:
    first, second = (np.uint32(pow(multiplier, -1, 2**32)) for multiplier in _MULTIPLIERS)
    word = (word ^ (word >> 16)) * second
    word = (word ^ (word >> 13) ^ (word >> 26)) * first
    return word ^ (word >> 16)


def _normal_from(word: Array) -> Array:
    """The normal quantile at (word + 1/2) / 2^32."""
    upper = word >= np.uint32(2**31)
    tail = (jnp.where(upper, ~word, word).astype(np.int32).astype(float) + 0.5) * 2.0**-32
    depth = jnp.log(4 * tail * (1 - tail)) * (-1 / _NORMAL_SPAN)
    size = (1 - 2 * tail) * _polynomial(_NORMAL_TERMS, depth)
    return jnp.where(upper, size, -size)


def _log_gamma_from(word: Array, shape: Array) -> Array:
    """The quantile of log(G / shape) at (word + 1/2) / 2^32, for shapes of at least 1."""
    spread = lax.rsqrt(shape)
    leading = _normal_from(word) * spread
    return _polynomial([_polynomial(row, leading) for row in _GAMMA_TERMS], spread * spread)


def _lowering(key: Array, shape: Array) -> Array:
    """Turn a draw at shape + 1 into one at a shape under 1: G(a) = G(a + 1) U^(1/a)."""
    change = jnp.log(uniform(key, shape.shape)) / shape + jnp.log1p(1 / shape)
    return jnp.where(shape < 1, change, 0)


def _polynomial(coefficients: Sequence[Any], x: Array) -> Array:
    """Estrin's scheme, whose short chains of dependent steps run faster than Horner's one."""
    terms = list(coefficients)
    while len(terms) > 1:
        pairs = [low + high * x for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return terms[0]
