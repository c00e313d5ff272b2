"""Whether a live experiment has shown enough to stop."""

import math
from typing import Any, NamedTuple

import numpy as np

from bayesbandit import checks
from bayesbandit.analysis import StopRule
from bayesbandit.analysis import log as logs
from bayesbandit.experiment import records
from bayesbandit.experiment.report import Report


class Recommendation(NamedTuple):
    """Whether to `stop`, for which `arm`, and why. It is true if the advice is to stop."""

    stop: bool
    arm: Any
    reason: str

    def __bool__(self) -> bool:
        return self.stop

    def __repr__(self) -> str:
        return f"{f'Stop, and choose {self.arm!r}' if self.stop else 'Continue'}: {self.reason}"


def recommend(report: Report, rule: StopRule | None, max_loss: float | None) -> Recommendation:
    if not isinstance(rule, StopRule | None):
        raise TypeError(f"rule must be a StopRule(...), but it is {checks.brief(rule)}.")
    if max_loss is not None and rule is not None:
        raise ValueError("Give rule or max_loss, and not both.")
    if max_loss is not None:
        return _by_loss(report, checks.number("max_loss", max_loss, above=0))
    if not len(report.rows):
        return _go_on("there are no rewards yet.")
    deployment, rule = report.standing.deployment, rule or StopRule()
    if deployment.is_discounted or len(deployment.sites) > 1:
        raise ValueError(
            "A StopRule needs one reward a row, from arms that do not drift. Use max_loss=."
        )
    low, high = deployment.support.low, deployment.support.high
    if rule.bounds is None and rule.scale is None and math.isfinite(high - low):
        rule = rule.replace(bounds=(low, high))
    elif rule.bounds is None and rule.scale is None and not report.is_binary:
        raise ValueError(
            "For rewards other than 0 and 1, pass StopRule(bounds=(least, greatest)) or "
            "StopRule(scale=the noise's sd), or stop on the posterior with max_loss=."
        )
    rule.covers(report.rows["reward"][:, 0])
    lower, upper = _intervals(report, rule)
    active = np.flatnonzero(report.ledger.active)
    leader = int(rule.leader(lower[active], upper[active]))
    late = _late(report)
    if leader < 0:
        return _go_on(f"no arm is yet shown to be best at the {rule.level:.4g} level.{late}")
    within = f"within {rule.margin:g} of the best" if rule.margin else "best"
    reason = f"it is shown to be {within} at the {rule.level:.4g} level."
    return Recommendation(True, report.labels[active[leader]], reason)


def _intervals(report: Report, rule: StopRule) -> tuple[np.ndarray, np.ndarray]:
    """Bounds that hold however the delay of a reward depends on its value.

    They hold at all times at once, so those before the first pending row count. So do those of all
    the rows, with the pending rewards at their worst.
    """
    ledger, rows, waiting, arms = report.ledger, report.rows, report.waiting, len(report.labels)
    first = waiting["id"][0] if len(waiting) else ledger.size
    if not records.is_context_free(ledger, report.standing):
        table = records.log(ledger, report.standing, "keep", False, False)
        table = table[table["id"] < first]
        lower, upper = np.full(arms, -np.inf), np.full(arms, np.inf)
        if len(table):
            log = logs.read(table, {}, records.is_context_free(ledger, report.standing))
            # Arms without pulls must share the chance of a miss too.
            log = log._replace(labels=report.labels, arm=ledger.rows["arm"][table["id"]])
            lower, upper = rule.log_intervals(log)[1:]
        return lower, upper

    def bounds(rows: np.ndarray, extra: Any, value: float) -> tuple[np.ndarray, np.ndarray]:
        count = np.bincount(rows["arm"], rows["count"], arms) + extra
        total = np.bincount(rows["arm"], rows["count"] * rows["reward"][:, 0], arms)
        return rule.tally_intervals(count * 1.0, total + extra * value)

    lower, upper = bounds(rows[rows["id"] < first], 0, 0.0)
    if len(waiting) and rule.scale is None:
        least, greatest = rule.bounds or (0.0, 1.0)
        lower = np.maximum(lower, bounds(rows, report.pending, least)[0])
        upper = np.minimum(upper, bounds(rows, report.pending, greatest)[1])
    return lower, upper


def _by_loss(report: Report, most: float) -> Recommendation:
    if not len(report.rows) or report.lacks_zeros:
        return _go_on(f"there are no rewards{' of 0' * report.lacks_zeros} yet.{_late(report)}")
    losses = report.table(None, 0.95)["expected_loss"].where(report.ledger.active).to_numpy()
    best = int(np.nanargmin(losses))
    if losses[best] > most:
        return _go_on(
            f"the least expected loss is {losses[best]:.3g}, over {most:g}.{_late(report)}"
        )
    reason = f"its expected loss is {losses[best]:.3g}.{_late(report)}"
    return Recommendation(True, report.labels[best], reason)


def _late(report: Report) -> str:
    count = len(report.waiting)
    return f" Pending choices: {count:,}. close_pending() settles them." * (count > 0)


def _go_on(reason: str) -> Recommendation:
    return Recommendation(False, None, reason)
