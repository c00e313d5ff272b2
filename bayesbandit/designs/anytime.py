"""Bounds that hold at all times at once: on a sum of bets, and on an arm's mean."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln

from bayesbandit.beliefs.log_odds import crossing, stirling_error
from bayesbandit.designs.cells import Totals, quotient

FEWEST_EVENTS = 3.5
"""An arm's unbounded rewards show nothing of their scale before this many `events`."""

_LARGEST_STAKE, _STAKE_RATIO, _STAKES = 0.85, 0.64, 28
_LIKELY_STAKE = 0.05  # the best stake is about the relative lift
_NEWTON_STEPS = 4

_WEIGHTED_STAKES = 0.6 * 0.4 ** np.arange(10)
_TIGHTEST_AT = 1000  # pulls, for the normal mixture
_BORROWED_EVENTS = 5


def _bets(squares: Array, risk: Array, depth: Array) -> tuple[np.ndarray, Array]:
    """The stakes, and on a last axis what each must win for its share to reach exp(depth)."""
    stakes = _LARGEST_STAKE * _STAKE_RATIO ** np.arange(_STAKES)
    prior = np.minimum(1, np.sqrt(stakes / _LIKELY_STAKE))
    costs = stakes**2 / 2 * squares[..., None] - np.log(prior / prior.sum()) + depth[..., None]
    return stakes, costs + (-np.log1p(-stakes) - stakes - stakes**2 / 2) * risk[..., None]


def has_evidence(gain: Array, squares: Array, risk: Array, depth: Array) -> Array:
    """Whether the mean wealth of some bets has reached exp(depth).

    A stake s on terms X >= -c has wealth prod(1 + s X). For c <= 1, its logarithm is at least
    s gain - s^2 squares / 2 - (-ln(1 - s) - s - s^2 / 2) risk, where `gain`, `squares` and `risk`
    are the sums of X, X^2 and c X^2.
    """
    stakes, costs = _bets(squares, risk, depth)
    return jnp.exp(jnp.minimum(stakes * gain[..., None] - costs, 1)).sum(axis=-1) >= 1


def needed_gain(squares: Array, risk: Array, depth: Array) -> Array:
    """The least gain that `has_evidence`. Newton's method approaches it from above."""
    stakes, costs = _bets(squares, risk, depth)
    gain = (costs / stakes).min(axis=-1)
    for _ in range(_NEWTON_STEPS):
        wealth = jnp.exp(stakes * gain[..., None] - costs)
        whole = wealth.sum(axis=-1)
        gain -= jnp.log(whole) * whole / (stakes * wealth).sum(axis=-1)
    return gain


def bounded_means(totals: Totals, miss: Any) -> tuple[Array, Array]:
    """Lower and upper bounds `[K]` on constant means of rewards in [0, 1], each at level `miss`."""
    wins = jnp.clip(totals.mean, 0, 1) * totals.count
    losses = totals.count - wins
    return 1 - _bernoulli_upper(losses, wins, miss), _bernoulli_upper(wins, losses, miss)


def events(totals: Totals, extremes: Array) -> Array:
    """How many of its rarer extreme would give each arm `[K]` its mean, if the rest were the other.

    For revenue, that is the takings over the largest sale. For Normal rewards it is half the rows.
    """
    high, low = (
        jnp.where(totals.count > 0, extremes[0], 0),
        jnp.where(totals.count > 0, -extremes[1], 0),
    )
    return totals.count * quotient(jnp.minimum(totals.mean - low, high - totals.mean), high - low)


def unbounded_means(totals: Totals, miss: Any, scale: Any, events: Array) -> tuple[Array, Array]:
    """The same for any rewards. If `scale` is 0 it is estimated, and the bounds are asymptotic."""
    count, rows = totals.count, totals.count.sum()
    # A few sales say little of an arm's spread, so each borrows some more from all.
    borrowed = _BORROWED_EVENTS * quotient(rows, events.sum())
    pooled = quotient(totals.squares.sum(), (count - 1).clip(0).sum())
    own = quotient(totals.squares, count - 1)
    variance = jnp.maximum(own, quotient(totals.squares + borrowed * pooled, count + borrowed))
    is_known = (scale > 0) | (events >= FEWEST_EVENTS)
    sd = jnp.where(scale > 0, scale, jnp.sqrt(variance))
    radius = jnp.where(is_known & (count > 0), sd * normal_mixture_radius(count, miss), jnp.inf)
    return totals.mean - radius, totals.mean + radius


def normal_mixture_radius(count: Any, miss: Any, prior_count: Any = None, xp: Any = jnp) -> Any:
    """Robbins's bound on a mean's error, for 1-subgaussian noise. It is infinite without data."""
    depth = -2 * xp.log(miss)
    prior_count = _TIGHTEST_AT / (depth + xp.log1p(depth)) if prior_count is None else prior_count
    return xp.sqrt((count + prior_count) * (xp.log1p(count / prior_count) + depth)) / count


def _bernoulli_upper(wins: Array, losses: Array, miss: Any) -> Array:
    """The largest mean that a Beta(1/2, 1/2) mixture of likelihood ratios has not ruled out.

    A Bernoulli likelihood ratio is convex in the reward, so this holds for any rewards in [0, 1].
    """
    wins, losses = jnp.maximum(wins, 1e-9), jnp.maximum(losses, 1e-9)

    def remainder(x: Array, shift: float) -> Array:
        """ln Gamma(x + shift) - x ln x + x, whose large terms cancel by hand."""
        large = x * jnp.log1p(shift / x) + (shift - 0.5) * jnp.log(x + shift) - shift
        return large + 0.5 * np.log(2 * np.pi) + stirling_error(x + shift)

    # How far the mixture's likelihood falls short of the maximum.
    shortfall = remainder(wins + losses, 1) - remainder(wins, 0.5) - remainder(losses, 0.5)
    depth = shortfall + 2 * gammaln(0.5) - jnp.log(miss)
    return jax.nn.sigmoid(jnp.log(wins / losses) + crossing(wins, losses, depth))


def weighted_lower_bounds(values: np.ndarray, miss: float) -> np.ndarray:
    """Lower bounds `[N]` that all hold, but with chance `miss`, on a mean in [0, 1].

    `values` are importance-weighted rewards: not negative, and with that mean given the past. Each
    stake gives an empirical Bernstein sequence (Waudby-Smith et al., 2022), and they share `miss`.
    Small stakes suit long logs and large weights.
    """
    time, totals = np.arange(1, values.size + 1), np.cumsum(values)
    squares = np.cumsum((values - np.r_[0.5, np.minimum(totals / time, 1)[:-1]]) ** 2)
    least_penalty = np.full(values.size, np.inf)
    for stake in _WEIGHTED_STAKES:
        penalty = (-np.log1p(-stake) - stake) * squares + np.log(_WEIGHTED_STAKES.size / miss)
        least_penalty = np.minimum(least_penalty, penalty / stake)
    return np.maximum(0, (totals - least_penalty) / time)
