"""Each arm's mean reward, from an adaptive log."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import special

from bayesbandit.analysis import weights as weighting
from bayesbandit.analysis.spread import Quadratic, Spread, spread
from bayesbandit.backend import lanes
from bayesbandit.core import Rows
from bayesbandit.core.component import Leaf
from bayesbandit.data import logs
from bayesbandit.designs.anytime import weighted_lower_bounds
from bayesbandit.designs.cells import Basis
from bayesbandit.designs.comparing import warn_of_mismatch
from bayesbandit.designs.evidence import Evidence
from bayesbandit.designs.stopping import StopRule
from bayesbandit.designs.verdict import in_float64
from bayesbandit.designs.walking import Pulls, walk
from bayesbandit.estimators import DR, Estimator, before

_ROUNDS, _MIDDLE, _STRETCH_STEPS = ("from_round", "to_round"), np.array([0.05, 0.95]), 2000
_CHUNK_CELLS = 2**15
_MOST_SHUT_OUT = 0.05  # the share of rows in which an arm may have had no chance


class _Sums(NamedTuple):
    """Sums `[K]` over the rows, for weights h and baselines b.

    Attributes
    ----------
    noise
        h^2 / p, which multiplies the rewards' variance.
    drift
        h^2 (1 - p) / p times 1, b and b^2: the variance that a wrong baseline adds.
    pulled
        Over the arm's own pulls, w = (h / p)^2 times 1, r and r^2.
    earlier
        Over the arm's own pulls, v and v r: v is 1 / p if contexts may have mattered, and else 1.
    """

    noise: Leaf
    drift: Leaf
    pulled: Leaf
    earlier: Leaf


def anytime_means(log: logs.Log, rule: StopRule) -> pd.DataFrame:
    """Intervals that hold for all arms at all times."""
    arms, method = len(log.labels), "anytime"
    if log.context_free:
        mean, lower, upper = _plain_bounds(log, rule)
        method += "" if rule.bounds or rule.scale else ", asymptotic"
        stretch = _stretch_of_pulls(log)
    elif rule.bounds:
        mean, lower, upper = _weighted_bounds(log, rule.bounds, (1 - rule.level) / (2 * arms))
        method, stretch = "anytime, importance-weighted", _stretch(np.ones((log.arm.size, 1)))
    else:
        raise ValueError(
            "This log has extra columns or varying probabilities, and so does not show that its "
            "arms were chosen without regard to context. If they were, pass context_free=True. "
            "If not, anytime intervals need control= or bounds=."
        )
    columns = {"estimate": mean, "se": np.nan, "lower": lower, "upper": upper, "method": method}
    return pd.DataFrame(columns | stretch)


def _plain_bounds(log: logs.Log, rule: StopRule) -> tuple[np.ndarray, ...]:
    arms = len(log.labels)
    whole = Pulls(arms, Basis.BATCHES, log.arm, log.reward, np.zeros(log.arm.size))
    evidence = walk(rule.evidence(arms, [0], whole.basis), whole)
    ends = in_float64(Evidence.arm_bounds, evidence, 1 - rule.level, np.zeros(arms))
    with np.errstate(invalid="ignore"):
        return np.bincount(log.arm, log.reward, arms) / log.counts, *ends


def _weighted_bounds(log: logs.Log, bounds: tuple[float, float], miss: float) -> np.ndarray:
    """Estimates and bounds `[3, K]`, where choices may have depended on contexts."""
    low, high = bounds
    unit, results = (log.reward - low) / (high - low), np.empty((3, len(log.labels)))
    for arm in range(len(log.labels)):
        weight = (log.arm == arm) / log.propensity
        # Rewards hidden by a probability of 0 count as the worst, so the bounds still hold.
        lower, upper = (
            weighted_lower_bounds(weight * values, miss)[-1] for values in (unit, 1 - unit)
        )
        mean = (weight @ unit) / weight.sum() if weight.any() else np.nan
        # Bounds that cross can only come from wrong propensities.
        results[:, arm] = (mean, lower, 1 - upper) if lower + upper <= 1 else (mean, 0, 1)
    return low + (high - low) * results


def _stretch(weights: np.ndarray) -> dict[str, Any]:
    """The rounds between which lies the middle 90% of each column of `weights[N, K]`."""
    firsts = np.arange(0, len(weights), -(-len(weights) // _STRETCH_STEPS))
    sums = np.add.reduceat(weights, firsts).cumsum(axis=0)
    ends = firsts[(sums >= _MIDDLE[:, None, None] * sums[-1]).argmax(axis=1)] + 1
    return dict(zip(_ROUNDS, ends if weights.shape[1] > 1 else ends[:, 0], strict=True))


def _stretch_of_pulls(log: logs.Log) -> dict[str, Any]:
    rounds, counts = np.argsort(log.arm, kind="stable") + 1, log.counts
    ranks = counts.cumsum() - counts + (_MIDDLE[:, None] * counts).astype(int)
    return dict(zip(_ROUNDS, rounds.take(ranks, mode="clip") * (counts > 0), strict=True))


def one_look_means(log: logs.Log, rule: StopRule, kind: str, decay: float) -> pd.DataFrame:
    """Adaptively weighted means, or anytime intervals for the arms that often had no chance."""
    kind = chosen_weights(log, kind)
    # Forced pulls at the start had no chance in them, and only set the baselines.
    start = int((log.propensity < 1).argmax()) if len(log.labels) > 1 else 0
    weights = None
    if log.probs is not None:
        weights, probs = np.zeros(log.probs.shape), log.probs[start:]
        makers: dict[str, Any] = {
            "constant": weighting.constant,
            "lagged": weighting.lagged,
            "equal": np.ones_like,
        }
        weights[start:] = (
            weighting.two_point(probs, decay) if kind == "two-point" else makers[kind](probs)
        )
    rewards = spread(log.arm, log.reward, len(log.labels))
    estimator, sums = _accumulate(log, log.reward - rewards.origin, weights, start)
    with np.errstate(all="ignore"):
        table = _intervals(estimator, sums, log, rewards, rule.level)
    table[["estimate", "lower", "upper"]] += rewards.origin
    limits = rule.bounds or rewards.limits or (None, None)
    table[["lower", "upper"]] = table[["lower", "upper"]].clip(*limits)
    table["method"] = np.where(log.counts < 2, "too few pulls", f"AIPW, {kind} weights")
    table = table.assign(**_stretch(np.ones((log.arm.size, 1)) if weights is None else weights))

    if log.probs is None:
        shut_out = np.full(len(table), (log.propensity[start:] == 1).mean() * (len(table) > 1))
    else:
        closed = log.probs[start:] == 0
        # Without contexts, an arm that joins late has simply had a shorter experiment.
        joined = closed.argmin(axis=0) * log.context_free
        shut_out = (closed.sum(axis=0) - joined) / (len(closed) - joined)
    lacking = shut_out > (_MOST_SHUT_OUT if log.context_free else 0)
    mismatched = log.mismatched()
    lacking |= mismatched
    if mismatched.any():
        warn_of_mismatch(log, mismatched, 4)
    if lacking.any() and log.context_free:
        table[lacking] = anytime_means(log, rule)[lacking]
    elif lacking.any():
        table.loc[lacking, ["estimate", "se", "lower", "upper"]] = np.nan
        table.loc[lacking, "method"] = (
            "not identified, as it lacked a known chance in some rows; see context_free="
        )
    return table


def chosen_weights(log: logs.Log, kind: str) -> str:
    """The kind that "auto" stands for, or an error if this kind does not suit the log."""
    if kind == "auto":
        return "equal" if log.probs is None else "constant" if log.context_free else "lagged"
    if kind != "equal" and log.probs is None:
        raise ValueError(
            f"weights={kind!r} needs a column p_<arm> for every arm. Use weights='auto'."
        )
    if kind in ("constant", "two-point") and not log.context_free:
        raise ValueError(
            f"weights={kind!r} are biased if probabilities depend on a row's context, and this log "
            "does not rule that out. Use weights='auto', or pass context_free=True if they did not."
        )
    return kind


def _accumulate(
    log: logs.Log, reward: np.ndarray, weights: np.ndarray | None, start: int
) -> tuple[Estimator, _Sums]:
    """Run the estimator over the log, in chunks of one size so that it compiles once."""
    arms = len(log.labels)
    size = max(1, _CHUNK_CELLS // arms)
    state = DR(arms), _Sums(np.zeros(arms), *(np.zeros((n, arms)) for n in (3, 3, 2)))
    known = log.probs is not None
    with lanes.settings():
        for first in range(0, reward.size, size):
            index = np.arange(first, first + size)
            valid, index = index < reward.size, np.minimum(index, reward.size - 1)
            probs = log.probs[index] if known else np.repeat(log.propensity[index, None], arms, 1)
            chunk = (
                np.repeat(index[:, None] >= start, arms, 1) * 1.0
                if weights is None
                else weights[index]
            )
            columns: Any = log.arm[index].astype(np.int32), reward[index], valid, None, probs
            rows = Rows(*columns)
            state = _add_chunk(*state, rows, chunk, known, log.context_free)
        return jax.device_get(state)


@lanes.jit
def _add_chunk(
    estimator: Estimator,
    sums: _Sums,
    rows: Rows,
    weights: jax.Array,
    known: Any,
    context_free: Any,
) -> tuple[Estimator, _Sums]:
    pulled, reward = rows.arm[:, None] == jnp.arange(weights.shape[1]), rows.reward[:, None]
    # With contexts, the plain mean of earlier rewards would be a biased baseline, and a noisy
    # score.
    votes = jnp.where(pulled, jnp.where(context_free, 1, 1 / rows.probs), 0)  # type: ignore[operator]
    count, total = sums.earlier[0] + before(votes), sums.earlier[1] + before(votes * reward)
    baselines = total / jnp.maximum(count, 1)
    estimator, (_, h, p, _, _) = estimator.score(rows, weights, baselines)
    own = pulled * (h / p) ** 2
    # Without the whole vector, 1 / p is known only where the arm was pulled, and is scaled up.
    noise = jnp.where(known, h**2 / p, own)
    drift = noise * (1 - p)
    added = _Sums(
        noise.sum(axis=0),
        jnp.stack([(drift * baselines**power).sum(axis=0) for power in range(3)]),
        jnp.stack([(own * factor).sum(axis=0) for factor in (1, reward, reward**2)]),
        jnp.stack([votes.sum(axis=0), (votes * reward).sum(axis=0)]),
    )
    return estimator, jax.tree.map(jnp.add, sums, added)


def _intervals(
    estimator: Estimator, sums: _Sums, log: logs.Log, rewards: Spread, level: float
) -> pd.DataFrame:
    """The means that `rewards` keeps, and the usual interval as well.

    The variance counts the rows in which the arm was not pulled, which the scores' own spread
    cannot see.
    """
    scores, count = estimator.scores, estimator.rewards.weight
    mean = np.where(count > 0, scores.mean, np.nan)
    se = np.where(count >= 2, np.sqrt(np.maximum(scores.second, 0)) / scores.weight, np.nan)
    variance = estimator.rewards.second / (count - 1)
    if not log.context_free:  # a few pulls in unlikely contexts can carry most of it
        total, first, second = sums.pulled
        variance = np.maximum(variance, (second - 2 * mean * first) / total + mean**2)
    reach = (rewards.factor(level) / scores.weight) ** 2
    drift = Quadratic(*(reach * [[1], [-2], [1]] * sums.drift[::-1])).about(mean)
    ends = rewards.reaches(np.arange(count.size), mean, variance, reach * sums.noise, drift)
    usual = special.ndtri((1 + level) / 2) * se
    down, up = (np.where((count >= 2) & (end >= 0), np.maximum(end, usual), np.inf) for end in ends)
    centre = np.nan_to_num(mean)
    return pd.DataFrame({"estimate": mean, "se": se, "lower": centre - down, "upper": centre + up})
