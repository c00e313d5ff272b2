"""`estimate`: the arms' means, and their differences, from an adaptive log."""

import warnings
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import special

from bayesbandit import checks, lanes, tables
from bayesbandit.analysis import log as logs
from bayesbandit.analysis import weights as weighting
from bayesbandit.analysis.anytime import StopRule
from bayesbandit.core import Rows
from bayesbandit.estimators import DR, Estimator, before

_NAMES = {
    "constant": "AIPW, constant weights",
    "two-point": "AIPW, two-point weights",
    "lagged": "AIPW, lagged weights",
    "equal": "AIPW, equal weights",
}
_CHUNK_CELLS = 2**15
_FEW_SALES = 30
_MOST_SHUT_OUT = 0.05  # the share of rows in which an arm may have had no chance


class _Sums(NamedTuple):
    """Sums `[K]` over the rows, for weights h, scores G, baselines b, and the control arm's h', G'.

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
    cross
        h h' times 1, G, G' and G G'.
    """

    noise: Any
    drift: Any
    pulled: Any
    earlier: Any
    cross: Any


def estimate(
    log: Any,
    level: float = 0.95,
    *,
    control: Any = None,
    weights: Literal["auto", "constant", "two-point", "lagged", "equal"] = "auto",
    decay: float = 0.7,
    anytime: bool = False,
    bounds: tuple[float, float] | None = None,
    scale: float | None = None,
    context_free: bool | None = None,
    **columns: str,
) -> pd.DataFrame:
    """Each arm's mean reward, with an interval that allows for adaptive sampling.

    Parameters
    ----------
    log
        A DataFrame in time order, with columns `arm`, `reward`, `propensity` and, where known,
        `p_<arm>` for every arm and `batch`.
    control
        An arm. If given, the result is every other arm's difference from it.
    weights, decay
        "auto" takes the most efficient weights that the log shows to be valid. `decay` is that of
        the policy's floor, for "two-point".
    anytime
        Give intervals that hold for all arms at all times, however often you look. The default
        intervals are for one look, at a time that does not depend on the results.
    bounds, scale
        What is known of the rewards beforehand, as for `StopRule`. Anytime intervals need one of
        them, unless rewards are 0 or 1.
    context_free
        True vouches that no row's probabilities depended on its own context or on which arms were
        available. By default the log must show it.
    **columns
        Other names for the columns `arm`, `reward`, `propensity` and `batch`, and another prefix as
        `probs`.

    Returns
    -------
    A DataFrame by arm, with `estimate`, `se`, `lower`, `upper`, the pulls `n` and the `method`.
    """
    rule = StopRule(level, bounds=bounds, scale=scale)
    decay = checks.number("decay", decay, least=0, most=0.999)
    if weights != "auto" and weights not in _NAMES:
        raise ValueError(f"weights is {weights!r}. {checks.suggestion(weights, ['auto', *_NAMES])}")
    rows = logs.read(log, columns, context_free, needs_propensity=not anytime)
    base = 0 if control is None else checks.position("control", control, rows.labels)
    table = _anytime(rows, rule) if anytime else _fixed_time(rows, rule, weights, decay, base)
    table.insert(4, "n", rows.counts)
    table.index = tables.arm_index(rows.labels)
    missing = table["method"][table["lower"].isna()]
    if missing.size:
        reasons = "; ".join(f"{arm!r}: {reason}" for arm, reason in missing[:5].items())
        warnings.warn(
            f"{missing.size} arm(s) have no interval. {reasons}.", logs.AnalysisWarning, 2
        )
    result = (table if control is None else _differences(table, base)).drop(columns="correlation")
    result.attrs = {"level": rule.level, "control": control}
    return result


def _anytime(log: logs.Log, rule: StopRule) -> pd.DataFrame:
    mean, lower, upper = rule.log_intervals(log)
    method = "anytime" if log.context_free else "anytime, importance-weighted"
    method += ", assuming no contexts" * (log.propensity is None)
    # A correlation of -1 makes the differences' intervals the differences of the ends.
    columns = {"estimate": mean, "se": np.nan, "lower": lower, "upper": upper}
    return pd.DataFrame(columns | {"method": method, "correlation": -1.0})


def _fixed_time(log: logs.Log, rule: StopRule, kind: str, decay: float, base: int) -> pd.DataFrame:
    kind, is_bounded = _choose_weights(log, kind), rule.covers(log.reward)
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
    origin = 0.0 if log.is_binary or log.is_mostly_zero else log.reward[0]
    estimator, sums = _accumulate(log, log.reward - origin, weights, start, base)
    with np.errstate(all="ignore"):
        table = _intervals(estimator, sums, log, rule.level, base)
    table[["estimate", "lower", "upper"]] += origin
    table[["lower", "upper"]] = table[["lower", "upper"]].clip(
        *(rule.bounds or ((0, 1) if log.is_binary else (None, None)))
    )
    table["method"] = np.where(log.counts < 2, "too few pulls", _NAMES[kind])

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
        warnings.warn(
            f"The pulls of arms {checks.brief([log.labels[a] for a in mismatched.nonzero()[0]])} "
            "contradict their propensities, so those were not used. Check that the log is whole, "
            "unrounded and in time order. If arms came or went, add a p_<arm> column for each.",
            logs.AnalysisWarning,
            3,
        )
    if lacking.any() and log.context_free and is_bounded:
        table[lacking] = _anytime(log, rule)[table.columns][lacking]
    elif lacking.any():
        fix = "give bounds= or scale=" if log.context_free else "see context_free="
        table.loc[lacking, ["estimate", "se", "lower", "upper"]] = np.nan
        table.loc[lacking, "method"] = (
            f"not identified, as it lacked a known chance in some rows; {fix}"
        )
    return table


def _choose_weights(log: logs.Log, kind: str) -> str:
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
    log: logs.Log, reward: np.ndarray, weights: np.ndarray | None, start: int, base: int
) -> tuple[Estimator, _Sums]:
    """Run the estimator over the log, in chunks of one size so that it compiles once."""
    arms = len(log.labels)
    size = max(1, _CHUNK_CELLS // arms)
    state = DR(arms), _Sums(np.zeros(arms), *(np.zeros((n, arms)) for n in (3, 3, 2, 4)))
    known = log.probs is not None
    with jax.enable_x64(True):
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
            state = _add_chunk(*state, rows, chunk, known, log.context_free, base)
        return jax.device_get(state)


@lanes.jit
def _add_chunk(
    estimator: Estimator,
    sums: _Sums,
    rows: Rows,
    weights: jax.Array,
    known: Any,
    context_free: Any,
    base: Any,
) -> tuple[Estimator, _Sums]:
    pulled, reward = rows.arm[:, None] == jnp.arange(weights.shape[1]), rows.reward[:, None]
    # With contexts, the plain mean of earlier rewards would be a biased baseline, and a noisy
    # score.
    votes = jnp.where(pulled, jnp.where(context_free, 1, 1 / rows.probs), 0)  # type: ignore[operator]
    count, total = sums.earlier[0] + before(votes), sums.earlier[1] + before(votes * reward)
    baselines = total / jnp.maximum(count, 1)
    estimator, (scores, h, p, _, _) = estimator.score(rows, weights, baselines)
    own = pulled * (h / p) ** 2
    # Without the whole vector, 1 / p is known only where the arm was pulled, and is scaled up.
    noise = jnp.where(known, h**2 / p, own)
    drift, both, other = noise * (1 - p), h * h[:, base, None], scores[:, base, None]
    added = _Sums(
        noise.sum(axis=0),
        jnp.stack([(drift * baselines**power).sum(axis=0) for power in range(3)]),
        jnp.stack([(own * factor).sum(axis=0) for factor in (1, reward, reward**2)]),
        jnp.stack([votes.sum(axis=0), (votes * reward).sum(axis=0)]),
        jnp.stack([(both * factor).sum(axis=0) for factor in (1, scores, other, scores * other)]),
    )
    return estimator, jax.tree.map(jnp.add, sums, added)


def _intervals(
    estimator: Estimator, sums: _Sums, log: logs.Log, level: float, base: int
) -> pd.DataFrame:
    """Keep each mean m whose error is small beside the variance that it would have if m were true.

    That variance counts the rows in which the arm was not pulled, which the scores' own spread
    cannot see. The usual interval is included as well.
    """
    scores, rewards = estimator.scores, estimator.rewards
    weight, count = scores.weight, rewards.weight
    mean, se = (
        np.where(count > 0, scores.mean, np.nan),
        np.sqrt(np.maximum(scores.second, 0)) / weight,
    )
    z = special.ndtri((1 + level) / 2)
    if log.is_binary:
        factor, variance = z, (0, 1, -1)  # m (1 - m)
    elif log.is_mostly_zero:
        # As for revenue: a higher mean comes from more sales, and brings more variance with it.
        sales, first, second = (
            np.bincount(log.arm, v, len(mean)) for v in (log.reward > 0, log.reward, log.reward**2)
        )
        size = np.fmax(second / first, second.sum() / first.sum() * (sales < _FEW_SALES))
        factor, variance = special.stdtrit(np.maximum(sales, 2), (1 + level) / 2), (0, size, -1)
    else:
        noise, freedom = rewards.second / (count - 1), count - 1
        if not log.context_free:
            # A few pulls in unlikely contexts can carry most of the variance.
            total, first, second = sums.pulled
            noise = np.maximum(noise, (second - 2 * mean * first) / total + mean**2)
        factor, variance = special.stdtrit(freedom, (1 + level) / 2), (noise, 0, 0)
    reach = (factor / weight) ** 2
    # (mean - m)^2 <= reach * (noise * variance(m) + sum drift (m - baseline)^2) is a quadratic in
    # m.
    a = 1 - reach * (sums.noise * variance[2] + sums.drift[0])
    b = mean + reach * (sums.noise * variance[1] / 2 - sums.drift[1])
    c = mean**2 - reach * (sums.noise * variance[0] + sums.drift[2])
    root, bounded = np.sqrt(np.maximum(b * b - a * c, 0)), (a > 0) & (count >= 2)
    lower = np.where(bounded, np.minimum((b - root) / a, mean - z * se), -np.inf)
    upper = np.where(bounded, np.maximum((b + root) / a, mean + z * se), np.inf)
    cross = sums.cross
    covariance = cross[3] - mean[base] * cross[1] - mean * cross[2] + mean * mean[base] * cross[0]
    correlation = np.clip(
        np.nan_to_num(covariance / np.sqrt(scores.second * scores.second[base])), -1, 1
    )
    se = np.where(count >= 2, se, np.nan)
    return pd.DataFrame(
        {"estimate": mean, "se": se, "lower": lower, "upper": upper, "correlation": correlation}
    )


def _differences(table: pd.DataFrame, base: int) -> pd.DataFrame:
    """Each arm less the control. Intervals are combined end by end, which keeps their asymmetry."""
    control, others = table.iloc[base], table.drop(table.index[[base]])
    correlation = np.where(control["correlation"] == -1, -1, others["correlation"])

    def combined(first: Any, second: Any) -> Any:
        with np.errstate(invalid="ignore"):
            squared = first**2 + second**2 - 2 * correlation * first * second
        return np.where(np.isinf(first + second), np.inf, np.sqrt(np.maximum(squared, 0)))

    centre = others["estimate"] - control["estimate"]
    down = combined(others["estimate"] - others["lower"], control["upper"] - control["estimate"])
    up = combined(others["upper"] - others["estimate"], control["estimate"] - control["lower"])
    apart = (correlation == -1) | centre.isna()
    return others.assign(
        estimate=centre,
        se=combined(others["se"], control["se"]),
        lower=np.where(apart, others["lower"] - control["upper"], centre - down),
        upper=np.where(apart, others["upper"] - control["lower"], centre + up),
    )
