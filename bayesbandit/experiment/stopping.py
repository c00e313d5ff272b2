"""Whether a live experiment has shown enough to stop."""

import math
from typing import Any, NamedTuple

import numpy as np

from bayesbandit import checks
from bayesbandit.analysis import StopRule
from bayesbandit.experiment import records
from bayesbandit.experiment.actions import best_actions
from bayesbandit.experiment.deployment import is_single
from bayesbandit.experiment.report import Report


class Recommendation(NamedTuple):
    """Whether to `stop`, for which `arm`, and why. It is true if the advice is to stop.

    Where an action has several arms, `arm` is a list.
    """

    stop: bool
    arm: Any
    reason: str

    def __bool__(self) -> bool:
        return self.stop

    def __repr__(self) -> str:
        return f"{f'Stop, and choose {self.arm!r}' if self.stop else 'Continue'}: {self.reason}"


def recommend(
    report: Report, rule: StopRule | None, max_loss: float | None, context_free: bool | None
) -> Recommendation:
    if not isinstance(rule, StopRule | None):
        raise TypeError(f"rule must be a StopRule(...), but it is {checks.brief(rule)}.")
    if max_loss is not None and rule is not None:
        raise ValueError("Give rule or max_loss, and not both.")
    active = np.flatnonzero(report.ledger.active)
    if active.size == 1:
        return Recommendation(True, report.labels[active[0]], "it is the only arm left.")
    if not len(report.rows):
        return _go_on("there are no rewards yet.")
    reasons = set() if context_free else records.dependence(report.ledger)
    if max_loss is not None:
        return _by_loss(report, checks.number("max_loss", max_loss, above=0), reasons)
    rule = _fitting(rule or StopRule(), report)
    # History may come from another time or other visitors, so it counts only if there is no other.
    is_history = report.rows["call"] == report.rows["rewarded"]
    has_choices = len(report.waiting) or not is_history.all()
    rows = report.rows[~is_history] if has_choices else report.rows
    lower, upper = (_weighted if reasons or context_free is False else _tallied)(report, rule, rows)
    leader = int(rule.leader(lower[active], upper[active]))
    left_out = " History and totals were left out." * (len(rows) < len(report.rows))
    if leader < 0:
        reason = f"no arm is yet shown to be best at the {rule.level:.4g} level."
        return _go_on(reason + left_out + _late(report))
    within = f"within {rule.margin:g} of the best" if rule.margin else "best"
    reason = f"it is shown to be {within} at the {rule.level:.4g} level.{left_out}"
    return Recommendation(True, report.labels[active[leader]], reason)


def _fitting(rule: StopRule, report: Report) -> StopRule:
    """The rule, with the bounds that the model implies."""
    deployment = report.standing.deployment
    if deployment.is_discounted:
        raise ValueError("A StopRule assumes no drift, and this policy discounts. Use max_loss=.")
    if len(deployment.sites) > 1:
        raise ValueError("A StopRule needs rewards with one part. Use max_loss=.")
    if deployment.binding and deployment.binding.program.overrides_mean:
        raise ValueError(
            "A StopRule compares mean rewards, but this model values arms by its 'expected_reward' "
            "site. Use max_loss=."
        )
    if not is_single(deployment.space):
        raise ValueError("A StopRule names one arm, but an action has several. Use max_loss=.")
    low, high = deployment.support.low, deployment.support.high
    if rule.bounds is None and rule.scale is None and math.isfinite(high - low):
        rule = rule.replace(bounds=(low, high))
    elif rule.bounds is None and rule.scale is None and not report.is_binary:
        raise ValueError(
            "For rewards other than 0 and 1, pass StopRule(bounds=(least, greatest)) or "
            "StopRule(scale=the noise's sd), or stop on the posterior with max_loss=."
        )
    rule.covers(report.rows["reward"][:, 0])
    return rule


def _settled(report: Report, rows: np.ndarray) -> np.ndarray:
    """The rows before the first pending one. A reward's delay may depend on its value, but the
    intervals hold at all times, so theirs are valid.
    """
    return rows[rows["id"] < report.waiting["id"][0]] if len(report.waiting) else rows


def _tallied(report: Report, rule: StopRule, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The settled rows' bounds, and those of all the rows with pending rewards at their worst."""
    arms = len(report.labels)

    def bounds(rows: np.ndarray, extra: Any, value: float) -> tuple[np.ndarray, np.ndarray]:
        count = np.bincount(rows["arm"], rows["count"], arms) + extra
        total = np.bincount(rows["arm"], rows["count"] * rows["reward"][:, 0], arms)
        return rule.tally_intervals(count * 1.0, total + extra * value)

    lower, upper = bounds(_settled(report, rows), 0, 0.0)
    if len(report.waiting) and rule.scale is None:
        least, greatest = rule.bounds or (0.0, 1.0)
        lower = np.maximum(lower, bounds(rows, report.pending, least)[0])
        upper = np.minimum(upper, bounds(rows, report.pending, greatest)[1])
    return lower, upper


def _weighted(report: Report, rule: StopRule, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Bounds on the arms' means over all visitors, where choices depended on the visitor."""
    if rule.scale is not None or np.isnan(rows["propensity"]).any():
        raise ValueError(
            "Choices depended on x or on available. A StopRule then needs bounded rewards and one "
            "arm a choice. Use max_loss=, or context_free=True if visitors did not differ by that."
        )
    rows, arms = _settled(report, rows), len(report.labels)
    if not len(rows):
        return np.full(arms, -np.inf), np.full(arms, np.inf)
    return rule.weighted_intervals(rows["arm"], arms, rows["reward"][:, 0], rows["propensity"])[1:]


def _by_loss(report: Report, most: float, dependence: set[str]) -> Recommendation:
    if report.lacks_zeros:
        return _go_on(f"zeros seem to be unreported.{_late(report)}")
    binding = report.standing.deployment.binding
    if dependence and (binding is None or binding.program.x_shape is None):
        return _go_on(
            "the arms met different visitors, which the posterior ignores. If that made no "
            "difference, pass context_free=True."
        )
    table, joint = report.summarised(None, 0.95)
    best: Any
    if is_single(report.standing.deployment.space):
        losses = table["expected_loss"].where(report.ledger.active).to_numpy()
        best, loss = report.labels[np.nanargmin(losses)], np.nanmin(losses)
    else:
        _, arms, loss = best_actions(report.standing.deployment.space, report.ledger.active, joint)
        best = [report.labels[arm] for arm in arms]
    if not loss <= most:
        return _go_on(f"the least expected loss is {loss:.3g}, over {most:g}.{_late(report)}")
    return Recommendation(True, best, f"its expected loss is {loss:.3g}.{_late(report)}")


def _late(report: Report) -> str:
    count = len(report.waiting)
    return f" Pending choices: {count:,}. close_pending() settles them." * (count > 0)


def _go_on(reason: str) -> Recommendation:
    return Recommendation(False, None, reason)
