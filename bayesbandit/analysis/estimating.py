"""`estimate`: the arms' means, or their differences from a control."""

import warnings
from typing import Any, Literal

import pandas as pd

from bayesbandit.analysis.differences import differences
from bayesbandit.analysis.means import anytime_means, chosen_weights, one_look_means
from bayesbandit.core import Support
from bayesbandit.data import checks, labelling, logs, tables
from bayesbandit.designs.stopping import StopRule

_WEIGHTS = ("auto", "constant", "two-point", "lagged", "equal")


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
    constant_rates: bool = False,
    **columns: str,
) -> pd.DataFrame:
    """Each arm's mean reward or its difference from a control, allowing for adaptive sampling.

    Compare arms with `control=`, which uses only visitors who came at the same time. The arms' own
    means may describe different times.

    Parameters
    ----------
    log
        A DataFrame in time order, with columns `arm`, `reward`, `propensity` and, where known,
        `p_<arm>` for every arm and `batch`.
    control
        An arm. If given, the result is every other arm's difference from it, and its lift.
    weights, decay
        "auto" takes the most efficient weights that the log shows to be valid. `decay` is that of
        the policy's floor, for "two-point".
    anytime
        Give intervals that hold for all arms at all times, however often you look. The default
        intervals are for one look, at a time that does not depend on the results.
    bounds, scale, constant_rates
        What is known of the rewards beforehand, as for `StopRule`.
    context_free
        True vouches that no row's probabilities depended on its own context or on which arms were
        available. By default the log must show it, which one without propensities cannot.
    **columns
        Other names for the columns `arm`, `reward`, `propensity` and `batch`, and another prefix as
        `probs`.

    Returns
    -------
    A DataFrame by arm, with `estimate`, `se`, `lower`, `upper`, the pulls `n` and the `method`.
    Differences also have `lift`, `lift_lower` and `lift_upper`. Means have `from_round` and
    `to_round`, between which lies the middle 90% of their weight.

    Examples
    --------
    >>> import bayesbandit as bb
    >>> world = bb.envs.Bernoulli({"old": 0.2, "new": 0.3})
    >>> log = bb.simulate(bb.Uniform(), world, rounds=9000, replicates=1, seed=0, log=True).log()
    >>> new = bb.estimate(log, control="old").loc["new"]
    >>> bool(new.lower < 0.1 < new.upper and new.lift_lower < 0.5 < new.lift_upper)
    True
    """
    rule = StopRule(level, bounds=bounds, scale=scale, constant_rates=constant_rates)
    decay = checks.number("decay", decay, least=0, most=0.999)
    if weights not in _WEIGHTS:
        raise ValueError(f"weights is {weights!r}. {checks.suggestion(weights, _WEIGHTS)}")
    rows = logs.read(log, columns, context_free, needs_propensity=not anytime and control is None)
    rule = rule.for_log(rows)

    def means(are_trusted: bool = True) -> pd.DataFrame:
        known = rule.for_rewards(Support(0, 1)) if rows.is_binary else rule
        if anytime or rows.propensity is None or not are_trusted:
            return anytime_means(rows, known)
        return one_look_means(rows, known, weights, decay)

    if control is None:
        table = means()
    else:
        base = labelling.position("control", control, rows.labels)
        if weights != "auto" and not anytime:
            rows = rows._replace(context_free=rows.context_free and weights != "lagged")
            chosen_weights(rows, weights)
        table = differences(rows, rule, base, None if anytime else (weights, decay), means)
    table.insert(4, "n", rows.counts)
    table.index = tables.arm_index(rows.labels)
    table = table if control is None else table.drop(table.index[[base]])
    if (missing := table["method"][table["lower"].isna()]).size:
        reasons = "; ".join(f"{arm!r}: {reason}" for arm, reason in missing[:5].items())
        warnings.warn(
            f"{missing.size} arm(s) have no interval. {reasons}.", logs.AnalysisWarning, 2
        )
    table.attrs = {"level": rule.level, "control": control}
    return table
