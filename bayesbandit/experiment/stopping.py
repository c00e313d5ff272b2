"""Whether a live experiment has shown enough to stop."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from bayesbandit.core import Support
from bayesbandit.designs import verdict
from bayesbandit.designs.cells import Basis
from bayesbandit.designs.evidence import Evidence
from bayesbandit.designs.stopping import CONSTANT_RATES, StopRule
from bayesbandit.experiment.actions import best_actions
from bayesbandit.experiment.forecast import forecast
from bayesbandit.experiment.reading import Readers, ReadRows, Survey
from bayesbandit.experiment.recorder import Learner
from bayesbandit.experiment.report import Report
from bayesbandit.storage.ledger import Ledger


class Recommendation(NamedTuple):
    """Whether to `stop`, for which `arm`, and why. It is true if the advice is to stop.

    Where an action has several arms, `arm` is a list. When a `StopRule` says to continue,
    `visitors` is about how many more it would need, or None if it is too early to say.
    """

    stop: bool
    arm: Hashable | list[Hashable]
    reason: str
    visitors: float | None = None

    def __bool__(self) -> bool:
        return self.stop

    def __repr__(self) -> str:
        return f"{f'Stop, and choose {self.arm!r}' if self.stop else 'Continue'}: {self.reason}"


def at_once(ledger: Ledger, survey: Survey) -> Recommendation | None:
    """The advice, if no rule is needed to give it."""
    if (active := np.flatnonzero(ledger.active)).size == 1:
        return Recommendation(True, ledger.setup.labels[active[0]], "it is the only arm left.")
    return _go_on("there are no rewards yet.") if survey.pending == ledger.size else None


def by_rule(
    ledger: Ledger, learner: Learner, readers: Readers, rule: StopRule, context_free: bool | None
) -> Recommendation:
    survey, labels = readers.survey, ledger.setup.labels
    rule = _fitting(rule, ledger, learner, survey)
    is_deterministic = survey.has_choices and not learner.policy.randomises
    basis = _basis(ledger, survey, is_deterministic, context_free)
    question = rule.question(labels, ledger.joined(), basis, is_deterministic, ledger.active)
    if question.control >= 0 and not ledger.active[question.control]:
        raise ValueError(f"The control {rule.control!r} is retired. Use a rule without control=.")

    def read(whole: bool) -> ReadRows:
        found: list[ReadRows] = []

        def evidence_on(focus: tuple[int, ...]) -> Evidence:
            found.append(readers.read(ledger, rule, basis, focus, whole))
            return found[-1].evidence

        evidence = verdict.focused(question, evidence_on)
        return found[-1]._replace(evidence=evidence)

    # A reward's delay may depend on its value. So read up to the first pending row, and then also
    # all rows, with each pending reward at its worst.
    for whole in (False, True) if survey.pending and rule.bounds else (False,):
        progress = read(whole)
        arm, assumes_constant = verdict.judged(question, progress.evidence, progress.pending)
        if arm >= 0:
            break
    notes = _assumptions(rule, survey, assumes_constant)
    if arm >= 0:
        reason = f"{_claim(rule, arm == question.control)} at the {rule.level:.4g} level."
        return Recommendation(True, labels[arm], " ".join([reason, *notes]))
    visitors, outlook = forecast(ledger, learner, survey, question, read, assumes_constant)
    reason = f"no arm is yet shown to be best at the {rule.level:.4g} level."
    reason = " ".join([reason, *outlook, *notes]) + _late(survey.pending)
    return Recommendation(False, None, reason, visitors)


def _fitting(rule: StopRule, ledger: Ledger, learner: Learner, survey: Survey) -> StopRule:
    """The rule, with the bounds that the model or the rewards imply."""
    deployment = learner.deployment
    fitted = rule.for_problem(deployment.problem, "Use max_loss=.")
    if not deployment.space.is_single:
        raise ValueError("A StopRule names one arm, but an action has several. Use max_loss=.")
    if rule.bounds and not rule.bounds[0] <= survey.low <= survey.high <= rule.bounds[1]:
        rule.check_bounds(ledger.rows["reward"][:, 0], ledger.rows["id"])
    return fitted.for_rewards(Support(0, 1)) if survey.is_binary and survey.high == 1 else fitted


def _basis(ledger: Ledger, survey: Survey, is_deterministic: bool, context_free: Any) -> Basis:
    if context_free is None:
        context_free = not (ledger.dependence if survey.has_choices else ledger.setup.features)
    if context_free:
        return Basis.CHANCES if survey.has_choices and not is_deterministic else Basis.BATCHES
    if not survey.has_choices:
        raise ValueError(
            "History has no propensities, and its visitors differ, so nothing shows that its arms "
            "met the same kinds. If no choice depended on the visitor, pass context_free=True. "
            "Otherwise use max_loss=, with a model of the features."
        )
    return Basis.CONTEXTS


def _claim(rule: StopRule, is_control: bool) -> str:
    if is_control and rule.margin:
        return f"no arm can beat the control by {rule.margin:g}"
    best = f"within {rule.margin:g} of the best" if rule.margin else "best"
    is_challenger = rule.control is not None and not is_control and rule.margin
    return f"it is shown to be {'better than the control and ' if is_challenger else ''}{best}"


def _assumptions(rule: StopRule, survey: Survey, assumes_constant: bool) -> list[str]:
    notes = []
    if assumes_constant:
        cause = "" if rule.constant_rates else ", as the arms seldom met visitors at the same time"
        notes.append(f"This {CONSTANT_RATES}{cause}.")
    elif not survey.has_choices:
        notes.append("Arms are compared within each update(), as if it was one random split.")
    if not rule.is_exact(assumes_constant):
        notes.append("No bounds on the rewards are known, so the guarantee is asymptotic.")
    if survey.has_choices and survey.has_history:
        notes.append("History and totals were left out.")
    return notes


def by_loss(report: Report, most: float, context_free: bool | None) -> Recommendation:
    late = _late(len(report.waiting))
    if report.lacks_zeros:
        return _go_on(f"zeros seem to be unreported.{late}")
    binding = report.learner.deployment.binding
    is_confounded = report.ledger.dependence and not context_free
    if is_confounded and (binding is None or binding.program.x_shape is None):
        return _go_on(
            "the arms met different visitors, which the posterior ignores. If that made no "
            "difference, pass context_free=True."
        )
    table, joint = report.summarised(None, 0.95)
    best: Any
    if report.learner.deployment.space.is_single:
        losses = table["expected_loss"].where(report.ledger.active).to_numpy()
        best, loss = report.labels[np.nanargmin(losses)], np.nanmin(losses)
    else:
        _, arms, loss = best_actions(report.learner.deployment.space, report.ledger.active, joint)
        best = [report.labels[arm] for arm in arms]
    if not loss <= most:
        return _go_on(f"the least expected loss is {loss:.3g}, over {most:g}.{late}")
    return Recommendation(True, best, f"its expected loss is {loss:.3g}.{late}")


def _late(count: int) -> str:
    return f" Pending choices: {count:,}. close_pending() settles them." if count else ""


def _go_on(reason: str) -> Recommendation:
    return Recommendation(False, None, reason)
