"""Each arm's difference from a control, and its lift, among visitors who came at the same time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jax import Array

from bayesbandit.analysis import paired
from bayesbandit.backend import lanes
from bayesbandit.data import logs
from bayesbandit.designs import comparing, verdict, walking
from bayesbandit.designs.cells import Basis, Cells
from bayesbandit.designs.evidence import Evidence
from bayesbandit.designs.stopping import CONSTANT_RATES, StopRule

_COLUMNS = ["estimate", "se", "lower", "upper", "lift", "lift_lower", "lift_upper", "method"]


def differences(
    log: logs.Log,
    rule: StopRule,
    control: int,
    weights: tuple[str, float] | None,
    means: Callable[[bool], pd.DataFrame],
) -> pd.DataFrame:
    """A row for each arm. `weights` are a kind and its decay, or None for anytime intervals.

    Arms that never met the control are compared by `means(whether propensities can be used)`.
    """
    arms = len(log.labels)
    if rule.constant_rates:
        return _apart(means(True), control)
    if (design := comparing.design(log)) is None:
        unknown = {"method": "not identified, as its propensities are wrong"}
        return pd.DataFrame(dict.fromkeys(_COLUMNS, np.nan) | unknown, range(arms))
    pulls, base = design.pulls, np.arange(arms) == control
    with np.errstate(all="ignore"):
        if weights is None:
            table, met = _anytime(design, rule, control, log.labels)
        else:
            table, met = paired.one_look(paired.reweighted(pulls, control, *weights), rule, control)
    if design.is_deterministic:
        question = rule.question(log.labels, design.joined, pulls.basis, True)
        evidence = walking.walk(rule.evidence(arms, [control], pulls.basis), pulls)
        met &= not verdict.judged(question, evidence, np.zeros(arms)).assumes_constant
    if (unmet := ~met & ~base).any() and log.context_free:
        table[unmet] = _apart(means(pulls.basis is Basis.CHANCES), control)[unmet]
    elif unmet.any():
        table.loc[unmet, _COLUMNS[:-1]] = np.nan
        table.loc[unmet, "method"] = "not identified, as it never met the control"
    return table


def _anytime(
    design: comparing.Design, rule: StopRule, control: int, labels: Any
) -> tuple[pd.DataFrame, np.ndarray]:
    pulls = design.pulls
    question = rule.question(labels, design.joined, pulls.basis, False)
    depth = np.maximum(question.depths[control], question.depths)[None]
    own_depth = depth + np.log(2 / verdict.LIFTS)

    start = rule.evidence(pulls.arms, [control], pulls.basis)
    plain = None
    if rule.bounds and pulls.basis is Basis.PROPENSITY:  # the bounds' sums have no baselines
        plain = rule.replace(bounds=None).evidence(pulls.arms, [control], pulls.basis)
    both = _BothWays(start, start.replace(low=-(start.low + start.width)), plain)
    with lanes.settings():
        found = _control_leads(walking.walk(both, pulls), depth, own_depth)
    lead, lower, least_base, most_base, gap, base = np.array(found)[:, 0]
    upper, method = -lead, f"anytime, {rule.method(pulls.basis, False)}"
    if rule.bounds:
        lower, upper = (
            end.clip(-np.ptp(rule.bounds), np.ptp(rule.bounds)) for end in (lower, upper)
        )
    gap = (-gap).clip(lower, upper)
    columns = {"estimate": gap, "se": np.nan, "lower": lower, "upper": upper}
    is_never_negative = (rule.bounds[0] if rule.bounds else pulls.reward.min()) >= 0
    table = _with_lifts(columns, base, least_base, -most_base, is_never_negative).assign(
        method=method
    )
    return table, ~np.isnan(gap) | (np.bincount(pulls.arm, minlength=pulls.arms) == 0)


class _BothWays(NamedTuple):
    """The control's evidence on the rewards and on their negatives, which bound either side."""

    rewards: Evidence
    negatives: Evidence
    plain: Evidence | None

    @property
    def needs_extremes(self) -> bool:
        return (self.plain or self.rewards).needs_extremes

    def add(self, cells: Cells, closes: Array) -> "_BothWays":
        extremes = None if cells.extremes is None else cells.extremes[:, ::-1]
        negated = cells._replace(seen=cells.seen._replace(mean=-cells.seen.mean), extremes=extremes)
        plain = None if self.plain is None else self.plain.add(cells, closes)
        return _BothWays(
            self.rewards.add(cells, closes), self.negatives.add(negated, closes), plain
        )


@lanes.jit
def _control_leads(both: _BothWays, depth: Array, own_depth: Array) -> tuple[Array, ...]:
    """Least leads and least means of the control, each both ways; then estimates of the two."""
    ways = both.rewards, both.negatives
    leads = [way.width * way.sums.gain / way.sums.weight for way in both if way]
    means = [way.low + way.width * way.sums.own / way.sums.weight for way in both if way]
    return (
        *(way.least_leads(depth) for way in ways),
        *(way.least_own_means(own_depth) for way in ways),
        *(each[2] if both.plain else (each[0] - each[1]) / 2 for each in (leads, means)),
    )


def _apart(means: pd.DataFrame, control: int) -> pd.DataFrame:
    """Differences between whole means. Intervals for one look are combined end by end."""
    mean, se, lower, upper = means[_COLUMNS[:4]].to_numpy(float).T
    gap, is_one_look = mean - mean[control], ~np.isnan(se + se[control])
    with np.errstate(all="ignore"):
        below = np.hypot(mean - lower, upper[control] - mean[control])
        above = np.hypot(upper - mean, mean[control] - lower[control])
        columns = {
            "estimate": gap,
            "se": np.hypot(se, se[control]),
            "lower": np.where(is_one_look, gap - below, lower - upper[control]),
            "upper": np.where(is_one_look, gap + above, upper - lower[control]),
        }
        table = _with_lifts(columns, mean[control], lower[control], upper[control])
    methods = means["method"].where(~np.isnan(se[control]) | np.isnan(se), means["method"][control])
    return table.assign(method=methods + f", {CONSTANT_RATES}")


def _with_lifts(
    columns: dict[str, Any], base: Any, least: Any, most: Any, is_never_negative: bool = False
) -> pd.DataFrame:
    """Add the differences over the control's mean, which lies from `least` to `most`."""
    lower, upper = columns["lower"], columns["upper"]
    is_positive, floor = least > 0, -np.inf
    if is_never_negative:
        is_positive, least, floor = base > 0, np.maximum(least, 0), -1.0
    lifts = {
        "lift": columns["estimate"] / np.clip(base, least, most),
        "lift_lower": lower / np.where(lower < 0, least, most),
        "lift_upper": upper / np.where(upper < 0, most, least),
    }
    shown = {name: np.where(is_positive, v.clip(floor), np.nan) for name, v in lifts.items()}
    return pd.DataFrame(columns | shown)
