"""How many more visitors a stopping rule needs, or what stands in its way."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from bayesbandit.data import checks
from bayesbandit.designs import verdict
from bayesbandit.designs.cells import Basis
from bayesbandit.designs.evidence import Evidence
from bayesbandit.designs.stopping import LEAST_USEFUL_OVERLAP
from bayesbandit.designs.verdict import Question
from bayesbandit.experiment.reading import ReadRows, Survey
from bayesbandit.experiment.recorder import Learner
from bayesbandit.storage.ledger import Ledger

_STARVED = 3  # times the visitors that an even split would need
_TIED = 100  # times the visitors so far


class _Facts(NamedTuple):
    """By arm `[K]`: its rewards, whether they show a scale, and whether it met the other arms."""

    rewards: Array
    has_scale: Array
    has_met: Array
    togetherness: Array


def forecast(
    ledger: Ledger,
    learner: Learner,
    survey: Survey,
    question: Question,
    read: Callable[[bool], ReadRows],
    assumes_constant: bool,
) -> tuple[float | None, list[str]]:
    """The visitors, if they can be told, and sentences. `read(whole)` gives the evidence."""
    progress, unread = read(False), ledger.size - survey.settled
    if progress.evidence.bounded and 0 < survey.pending < np.sqrt(ledger.size) / 10:
        progress, unread = read(True), 0  # so few hardly count, even at their worst
    elif unread > max(survey.settled, 2 * survey.pending):
        return None, [f"The last {unread:,} rows wait on earlier ones that have no reward."]
    facts = verdict.in_float64(_facts, progress.evidence, progress.pending, ledger.active)
    if (obstacle := _obstacle(ledger, progress, facts, assumes_constant)) is not None:
        return None, [obstacle]

    shares, even_shares = (
        _shares(ledger, learner, progress, facts),
        ledger.active / ledger.active.sum(),
    )
    now, even = (
        verdict.visitors_needed(question, progress.evidence, split, progress.pending)
        for split in (shares, even_shares)
    )
    if (more := _rounded(max(now - unread, 0))) == 0:
        return more, ["The rewards that are still pending may be enough."]
    sentences = []
    if np.isfinite(more):
        sentences.append(
            f"If the estimates are right, it would take about {more:,.0f} more visitors at the "
            "present allocation."
        )
    if now > _STARVED * even and (shares < even_shares / 2).any():
        sentences.append(
            "The policy is starving the rivals: an even split would take about "
            f"{_rounded(even):,.0f}."
        )
    if progress.evidence.basis is Basis.CONTEXTS and "available" in ledger.dependence:
        sentences.append(
            "What an arm would have earned from visitors who were not offered it is unknown. If "
            "the offers had nothing to do with who they were, pass context_free=True."
        )
    elif even > _TIED * progress.evidence.earlier.rows:
        fix = "A wider margin" if question.margin else "A rule with a margin"
        sentences.append(f"The leading arms look tied. {fix} would stop sooner.")
    return more, sentences


def _facts(evidence: Evidence, pending: Array, active: Array) -> _Facts:
    count = evidence.earlier.totals.count
    is_rival = active[evidence.focus, None] & (count[evidence.focus, None] > 0)
    is_rival &= evidence.focus[:, None] != np.arange(active.size)
    has_met = ((evidence.sums.weight > 0) | ~is_rival).all(axis=0)
    return _Facts(count, evidence.has_scale, has_met, evidence.togetherness(pending))


def _obstacle(
    ledger: Ledger, progress: ReadRows, facts: _Facts, assumes_constant: bool
) -> str | None:
    def listed(is_listed: np.ndarray) -> str:
        arms = np.flatnonzero(ledger.active & is_listed)
        return checks.brief([ledger.setup.labels[arm] for arm in arms]) if arms.size else ""

    if arms := listed(np.asarray(facts.rewards < 2)):
        return f"It is too early to say when it will be: {arms} have too few rewards."
    if arms := listed(~np.asarray(facts.has_scale)):
        return (
            f"The rewards of {arms} have not yet varied enough to show how large they can be. If "
            "you know that, give the rule bounds= or scale=."
        )
    is_apart = facts.togetherness < LEAST_USEFUL_OVERLAP or listed(~np.asarray(facts.has_met))
    if progress.evidence.basis is Basis.BATCHES and is_apart and not assumes_constant:
        return (
            "Arms are compared only in batches that hold both, and some seldom shared one. Give "
            "all arms' totals in each call, or vouch with StopRule(constant_rates=True)."
        )
    return None


def _shares(ledger: Ledger, learner: Learner, progress: ReadRows, facts: _Facts) -> np.ndarray:
    """The arms' shares `[K]` of the next visitors, as far as they count as evidence."""
    if progress.inverses is not None:
        return progress.inverses.steady
    if progress.evidence.basis is Basis.CHANCES and ledger.setup.features is None:
        return learner.deployment.probs(learner.state, ledger.active[None], None)[0]
    counts = np.asarray(facts.rewards) * ledger.active
    return counts / counts.sum()


def _rounded(visitors: float) -> float:
    return float(np.ceil(float(f"{visitors:.2g}")))
