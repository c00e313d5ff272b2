"""`evaluate`: what another policy would have earned on a log's rounds."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from bayesbandit.analysis.replay import replay
from bayesbandit.analysis.spread import Quadratic, spread, two_values, usual_value
from bayesbandit.core import Policy
from bayesbandit.data import checks, labelling, logs, tables
from bayesbandit.data.features import Wanted
from bayesbandit.data.labelling import Labels
from bayesbandit.policies.learning import model_of

_POOR_SHARE, _POOR_SIZE = 0.1, 30
_RIDGE = 20.0  # in rows: how strongly an arm's reward model is drawn to the overall mean
_GROWTH = 1.25


def evaluate(
    log: Any,
    target: Any,
    level: float = 0.95,
    *,
    context: str | Sequence[str] | None = None,
    reward_model: Any = None,
    seed: int = 0,
    **columns: str,
) -> pd.DataFrame:
    """The mean reward of a target policy, by IPW, self-normalised IPW and the doubly robust method.

    Parameters
    ----------
    log, **columns
        As for `estimate`.
    target
        A dict from arm to probability; probabilities for each row, as a DataFrame with a column for
        each arm or an array `[rows, arms]`; each row's arm, where labels are text; or a policy.
        A policy that learns is replayed, which
        needs a log of uniform choices. A vector with the logged arm's probability under the target,
        for each row, gives no doubly robust value.
    context
        Columns for the default reward model, and a target policy's features. They must have been
        known before the arm was chosen. The default is those that the policy's model names.
    reward_model
        Predicted rewards, in any of the forms of `target`'s probabilities. They should not be
        fitted to the same rows. The default is a ridge regression for each arm, fitted to earlier
        rows; without adaptivity or `context`, it is the arm's mean.
    seed
        For a target policy's own randomness.

    Returns
    -------
    A DataFrame with rows `ipw`, `snipw` and `dr`. Beside `estimate`, `se`, `lower` and `upper` are
    the effective sample size `ess`, the `mean_weight` (which should be near 1), the `max_weight`,
    and `overlap`: "good", "poor" or "unidentified".
    """
    level, seed = checks.level(level), checks.count("seed", seed, least=0)
    tables.check_order(
        {"log": log, "target": _by_row(target), "reward_model": _by_row(reward_model)}
    )
    rows = logs.read(log, columns, context_free=False)
    model = model_of(target) if isinstance(target, Policy) else None
    wanted = Wanted() if model is None else model.wanted
    context = wanted.names or None if context is None else context
    x, schema = (None, None) if context is None else rows.features(context, wanted)
    outside: list[Any] = []
    if isinstance(target, Policy):
        probs = replay(rows, target, x, schema, seed)
    else:
        probs, outside = _target_probs(rows, target)
    chosen = probs if probs.ndim == 1 else _at_arm(probs, rows.arm)
    weights = chosen / rows.propensity
    if probs.ndim == 2:
        closed = rows.counts == 0 if rows.probs is None else (rows.probs == 0) | (rows.counts == 0)
        outside += [rows.labels[arm] for arm in ((probs > 0) & closed).any(axis=0).nonzero()[0]]
    size = weights.sum() ** 2 / (weights @ weights) if weights.any() else 0.0
    overlap = _overlap(weights, size, outside, rows.labels)

    values = pd.DataFrame(
        np.nan, pd.Index(["ipw", "snipw", "dr"], name="estimator"), ["estimate", "se"]
    )
    if overlap != "unidentified":
        normalised = weights @ rows.reward / weights.sum()
        scores = {
            "ipw": weights * rows.reward,
            "snipw": normalised + weights * (rows.reward - normalised) / weights.mean(),
        }
        if probs.ndim == 2:
            logged, expected = _predictions(rows, probs, x, reward_model)
            scores["dr"] = expected + weights * (rows.reward - logged)
        for name, score in scores.items():
            values.loc[name] = score.mean(), pd.Series(score).sem()
    margin = special.stdtrit(max(size - 1, 1), (1 + level) / 2) * values["se"]
    table = values.assign(lower=values["estimate"] - margin, upper=values["estimate"] + margin)
    if size:
        _allow_for_few_successes(table, rows, size, level)
    if overlap == "poor":
        _allow_for_unseen_weight(table, weights, rows.reward, level)
    table = table.assign(
        ess=size, mean_weight=weights.mean(), max_weight=weights.max(), overlap=overlap
    )
    table.attrs = {"level": level}
    return table


def _by_row(value: Any) -> Any:
    is_by_row = isinstance(value, pd.DataFrame) or (
        isinstance(value, pd.Series) and isinstance(next(iter(value), None), str)
    )
    return value if is_by_row else None


def _allow_for_few_successes(table: pd.DataFrame, log: logs.Log, size: float, level: float) -> None:
    """Widen to Wilson's interval, as a few rare events say little about their own spread."""
    if two_values(log.reward) is None and usual_value(log.reward) is None:
        return
    rewards = spread(np.zeros(log.arm.size, int), log.reward, 1)
    assert rewards.below is not None
    assert rewards.above is not None
    units = np.abs([rewards.below.slope[0], rewards.above.slope[0]])
    low, high = rewards.limits or (log.reward.min(), log.reward.max())
    mean = table["estimate"].to_numpy().clip(low, high) - rewards.origin
    variance = np.array([side.about(mean).constant for side in (rewards.below, rewards.above)])
    # About size * variance / unit^2 events are to be expected.
    few = (size * variance < _POOR_SIZE * units[:, None] ** 2).any(axis=0)
    noise = special.ndtri((1 + level) / 2) ** 2 / size
    down, up = rewards.reaches(0, mean, None, noise, Quadratic(0, 0, 0))
    floor = low if rewards.limits or low == rewards.origin else -np.inf
    ceiling = high if rewards.limits or high == rewards.origin else np.inf
    table.loc[few, "lower"] = np.minimum(table["lower"], rewards.origin + mean - down).clip(floor)
    table.loc[few, "upper"] = np.minimum(
        np.maximum(table["upper"], rewards.origin + mean + up), ceiling
    )


def _allow_for_unseen_weight(
    table: pd.DataFrame, weights: np.ndarray, reward: np.ndarray, level: float
) -> None:
    """Widen so that rows which the log happens to lack may hold any of its rewards.

    The value is `least + E[w (reward - least)]`, and also `most - E[w (most - reward)]`. Rare
    large weights only raise those two means, so their lower limits are safe.
    """

    def lower_limit(terms: np.ndarray) -> float:
        return max(
            terms.mean() - special.ndtri((1 + level) / 2) * np.sqrt(terms.var() / terms.size), 0
        )

    least, most = reward.min(), reward.max()
    table["lower"] = np.minimum(table["lower"], least + lower_limit(weights * (reward - least)))
    table["upper"] = np.maximum(table["upper"], most - lower_limit(weights * (most - reward)))


def _overlap(weights: np.ndarray, size: float, outside: list[Any], labels: Labels) -> str:
    if outside or size == 0:
        what = f"arms {checks.brief(outside)}" if outside else "arms"
        message = f"The target's value is unidentified: it chooses {what} where the log never does."
        if outside and outside[0] not in labels:
            message += f" {checks.suggestion(outside[0], labels)}"
        warnings.warn(message, logs.AnalysisWarning, 3)
        return "unidentified"
    # Weights average 1 unless the target goes where the logging policy could not.
    astray = abs(weights.mean() - 1) > 4 * weights.std() / np.sqrt(weights.size) + 0.02
    if size < min(max(_POOR_SHARE * weights.size, _POOR_SIZE), 0.9 * weights.size) or astray:
        warnings.warn(
            f"The target overlaps poorly with the log: the effective sample size is {size:,.1f} of "
            f"{weights.size:,} rows, and the weights average {weights.mean():.3g}, against an "
            "expected 1. The intervals are widened to allow for that.",
            logs.AnalysisWarning,
            3,
        )
        return "poor"
    return "good"


def _at_arm(values: np.ndarray, arm: np.ndarray) -> np.ndarray:
    return np.broadcast_to(values, (arm.size, values.shape[1]))[np.arange(arm.size), arm]


def _by_arm(
    name: str, value: Any, log: logs.Log, **limits: float
) -> tuple[np.ndarray, dict[Any, Any]]:
    """`[1, K]` or `[N, K]` with NaN for arms left out, and any entries for arms not in the log."""
    is_table = isinstance(value, pd.DataFrame)
    named = dict(value.items()) if is_table else labelling.by_label(value, log.labels)
    if named is None:
        array = np.atleast_2d(checks.array(name, value, **limits))
        if array.ndim > 2 or array.shape[1] != len(log.labels):
            raise ValueError(
                f"{name} must have a column for each of the arms "
                f"{checks.brief(list(log.labels))}, but its shape is {np.shape(value)}."
            )
        if labelling.is_named(log.labels) and np.ptp(array, axis=1).any():
            raise ValueError(
                f"{name} must name its arms. Give a dict, or a DataFrame with a column for each."
            )
        named = dict(zip(log.labels, array.T, strict=True))
    spelled = {f"p_{label}": label for label in log.labels} | {
        str(label): label for label in log.labels
    }
    entries = {}
    for label, values in named.items():
        column = np.atleast_1d(checks.array(f"{name}[{label!r}]", values, **limits))
        if column.shape not in ((1,), log.kept.shape):
            raise ValueError(
                f"{name} must have one row, or one for each of the log's {log.kept.size:,}."
            )
        entries[spelled.get(str(label), label)] = column if column.size == 1 else column[log.kept]
    ordered = [entries.pop(label, np.full(1, np.nan)) for label in log.labels]
    return np.stack(np.broadcast_arrays(*ordered), axis=1), entries


def _target_probs(log: logs.Log, target: Any) -> tuple[np.ndarray, list[Any]]:
    """Probabilities `[1 or N, K]`, or `[N]` of the logged arms; and the target's unknown arms."""
    target = {target: 1} if isinstance(target, str) else target
    is_vector = np.ndim(target) == 1 and len(target) == log.kept.size
    if is_vector and isinstance(next(iter(target)), str):
        target = pd.get_dummies(tables.column("target", target), dtype=float)
    elif is_vector and len(target) != len(log.labels):
        if np.asarray(target).dtype.kind != "f":
            raise ValueError(
                "target has one entry for each row, but not floats, so it may hold arms or "
                "probabilities. For arms, pass pd.get_dummies(target). For the logged arm's "
                "probabilities, convert to float."
            )
        return checks.array("target", target, least=0, most=1)[log.kept], []
    probs, unknown = _by_arm("target", target, log, least=0, most=1)
    probs = np.nan_to_num(probs)
    totals = probs.sum(axis=1) + sum(unknown.values())
    if (abs(totals - 1) > 1e-3).any():
        row = abs(totals - 1).argmax()
        raise ValueError(
            f"target's probabilities must sum to 1, but in row {row} they sum to {totals[row]:g}."
        )
    return probs, [label for label, values in unknown.items() if values.any()]


def _predictions(
    log: logs.Log, probs: np.ndarray, x: np.ndarray | None, given: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's predicted reward `[N]` for the logged arm, and under the target."""
    if given is None and log.mismatched().any():  # the rows' order cannot be trusted
        return (np.full(log.arm.size, log.reward.mean()),) * 2
    if given is None and x is None and _is_fixed_design(log):
        means = np.bincount(log.arm, log.reward) / log.counts
        return means[log.arm], np.broadcast_to(probs @ means, log.arm.shape)
    if given is None:
        return _from_earlier_rows(log, probs, x)
    predicted = _by_arm("reward_model", given, log)[0]
    needed = (probs > 0).any(axis=0) & np.isnan(predicted).any(axis=0)
    if needed.any():
        raise ValueError(f"reward_model has no entry for arm {log.labels[needed.argmax()]!r}.")
    predicted = np.nan_to_num(predicted)
    return _at_arm(predicted, log.arm), (probs * predicted).sum(axis=1)


def _is_fixed_design(log: logs.Log) -> bool:
    """Whether each arm had one propensity, and so many rows that its own mean is a fair model."""
    last = np.zeros(len(log.labels))
    last[log.arm] = log.propensity
    return log.counts.min() >= _POOR_SIZE and bool((last[log.arm] == log.propensity).all())


def _from_earlier_rows(
    log: logs.Log, probs: np.ndarray, x: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Ridge regressions refitted as the log grows. Later rows would leak in an adaptive log."""
    size, arms = log.arm.size, len(log.labels)
    design = np.ones((size, 1))
    if x is not None:
        design = np.c_[design, (x - x.mean(axis=0)) / np.where(x.std(axis=0) > 0, x.std(axis=0), 1)]
    width = design.shape[1]
    checks.memory("The reward model", 24.0 * arms * width**2, "Use fewer context columns.")
    gram, moment = np.zeros((arms, width, width)), np.zeros((arms, width))
    # The first row has no earlier ones, and its own reward sets the origin.
    reward = log.reward - log.reward[0]
    logged, expected, start = np.zeros(size), np.zeros(size), 0
    while start < size:
        block = slice(start, min(size, int(start * _GROWTH) + 10, start + 2**22 // arms + 1))
        overall = moment[:, 0].sum() / max(start, 1)
        pull = (moment - overall * gram[:, 0])[..., None]
        slopes = np.linalg.solve(gram + _RIDGE * np.eye(width), pull)[..., 0]
        predicted = overall + design[block] @ slopes.T
        logged[block] = _at_arm(predicted, log.arm[block])
        expected[block] = (predicted * (probs if len(probs) == 1 else probs[block])).sum(axis=1)
        for arm, index in pd.Series(log.arm[block]).groupby(log.arm[block]).indices.items():
            part = design[block][index]
            gram[arm] += part.T @ part
            moment[arm] += part.T @ reward[block][index]
        start = block.stop
    return logged + log.reward[0], expected + log.reward[0]
