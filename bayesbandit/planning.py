"""Bounds and sample sizes for planning. `means` is `[K]`, or `[..., K]` for many instances."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from bayesbandit.data import checks, labelling

__all__ = [
    "epsilon_first_pulls",
    "etc_pulls",
    "etc_regret_bound",
    "lai_robbins",
    "ucb_regret_bound",
]


def lai_robbins(means: ArrayLike, sd: ArrayLike | None = None) -> Any:
    """The constant C in the asymptotic lower bound C ln T on regret.

    C is the sum over suboptimal arms of gap / KL(arm, the same arm with the best mean). Arms are
    Bernoulli, or Gaussian if `sd` is given. Regret at a finite T can lie below C ln T.

    Examples
    --------
    >>> round(lai_robbins([0.9, 0.8]), 4)
    2.2521
    """
    means, gaps = _gaps(means, **({"least": 0, "most": 1} if sd is None else {}))
    with np.errstate(divide="ignore", invalid="ignore"):
        if sd is None:
            best = means.max(axis=-1, keepdims=True)
            divergence = special.kl_div(means, best) + special.kl_div(1 - means, 1 - best)
        else:
            divergence = gaps**2 / (2 * checks.array("sd", sd, least=0) ** 2)
        return _total(gaps, gaps / divergence)


def epsilon_first_pulls(arms: int, alpha: float, delta: float) -> int:
    """Pulls of each arm that put the leader within `alpha` of the best, with chance 1 - `delta`.

    For rewards in [0, 1], Hoeffding's inequality gives ceil(2 ln(2K / delta) / alpha^2).

    Examples
    --------
    >>> epsilon_first_pulls(arms=4, alpha=0.1, delta=0.05)
    1016
    """
    arms = checks.count("arms", arms)
    alpha = checks.number("alpha", alpha, above=0)
    delta = checks.number("delta", delta, above=0, least=0, most=1)
    return math.ceil(2 * math.log(2 * arms / delta) / alpha**2)


def etc_pulls(gap: float, rounds: int, scale: float = 1.0) -> int:
    """The m that about minimises explore-then-commit's regret bound on two arms.

    With d = gap / scale for `scale`-subgaussian noise, it is ceil(4 ln(T d^2 / 4) / d^2), and at
    least 1.

    Examples
    --------
    >>> etc_pulls(gap=0.2, rounds=1000)
    231
    """
    squared = (checks.number("gap", gap, above=0) / checks.number("scale", scale, above=0)) ** 2
    rounds = checks.count("rounds", rounds, least=2)
    return max(1, math.ceil(4 / squared * math.log(rounds * squared / 4)))


def etc_regret_bound(means: ArrayLike, rounds: int, m: int, scale: float = 1.0) -> Any:
    """An upper bound on the regret of `ExploreThenCommit(m)` under `scale`-subgaussian noise.

    It is the sum over arms of gap (m + (T - mK) exp(-m gap^2 / (4 scale^2))).
    """
    means, gaps = _gaps(means)
    rounds, arms = checks.count("rounds", rounds), means.shape[-1]
    m = checks.count("m", m, most=rounds // arms)
    wrong = np.exp(-m * (gaps / checks.number("scale", scale, above=0)) ** 2 / 4)
    return _total(gaps, gaps * (m + (rounds - m * arms) * wrong))


def ucb_regret_bound(
    means: ArrayLike, rounds: int, scale: float = 1.0, fixed_horizon: bool = False
) -> Any:
    """An upper bound on the regret of UCB.

    For `UCB(2, scale)`, with rewards in an interval of length `scale`, it is the sum over
    suboptimal arms of 8 scale^2 ln T / gap + (1 + pi^2 / 3) gap. For `UCB(4, scale,
    fixed_horizon=True)`, with `scale`-subgaussian noise, the terms are 16 scale^2 ln T / gap + 3
    gap.
    """
    _, gaps = _gaps(means)
    growth = checks.number("scale", scale, above=0) ** 2 * math.log(checks.count("rounds", rounds))
    slope, start = (16, 3) if fixed_horizon else (8, 1 + math.pi**2 / 3)
    with np.errstate(divide="ignore", invalid="ignore"):
        return _total(gaps, slope * growth / gaps + start * gaps)


def _gaps(means: ArrayLike, **limits: float) -> tuple[np.ndarray, np.ndarray]:
    values = checks.array("means", labelling.aligned("means", means, ()), **limits)
    if values.ndim == 0 or values.size == 0:
        raise ValueError(f"means must list one mean for each arm, but it is {checks.brief(means)}.")
    return values, values.max(axis=-1, keepdims=True) - values


def _total(gaps: np.ndarray, terms: np.ndarray) -> Any:
    total = np.where(gaps > 0, terms, 0).sum(axis=-1)
    return total if total.ndim else float(total)
