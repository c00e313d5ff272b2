"""`StopRule`."""

import math
import warnings
from collections.abc import Hashable
from typing import Any, Self

import equinox as eqx
import numpy as np

from bayesbandit.core import Component, Problem, Support
from bayesbandit.data import checks, labelling, logs
from bayesbandit.data.labelling import Labels
from bayesbandit.designs import comparing, verdict, walking
from bayesbandit.designs.cells import Basis
from bayesbandit.designs.evidence import Evidence
from bayesbandit.designs.verdict import Question

CONSTANT_RATES = "assumes constant rates"
# Separate intervals need about four times the visitors, so they win below this much overlap.
LEAST_USEFUL_OVERLAP = 0.25


class StopRule(Component):
    """Stop once one arm is shown to lead all others. It may be checked after every row.

    Arms are compared on visitors who came at the same time, so a trend that they share does no
    harm. Under any policy, the chance of ever naming an arm that is never better than some rival is
    at most `1 - level`. That is exact for bounded rewards, and asymptotic for others.

    Parameters
    ----------
    margin
        Name an arm once it is shown to be less than this below the best. Tied arms then stop too.
    control
        The arm to keep by default. It is named once no other can beat it by `margin`, and another
        only when shown to be better than it.
    bounds
        The least and greatest possible reward. Rewards of 0 or 1 need none.
    scale
        For unbounded rewards, the noise's sd if it is known. No smaller sd is then estimated.
    constant_rates
        Vouch that no arm's mean changes, and compare the arms' means over all their visitors.

    Examples
    --------
    >>> import bayesbandit as bb
    >>> world = bb.envs.Bernoulli({"old": 0.3, "new": 0.5})
    >>> log = bb.simulate(bb.Uniform(), world, rounds=1000, replicates=1, seed=0, log=True).log()
    >>> bb.StopRule().winner(log)
    'new'
    """

    level: float
    margin: float
    control: Hashable = eqx.field(static=True)
    bounds: tuple[float, float] | None
    scale: float | None
    constant_rates: bool

    def __init__(
        self,
        level: float = 0.95,
        margin: float = 0.0,
        *,
        control: Hashable = None,
        bounds: tuple[float, float] | None = None,
        scale: float | None = None,
        constant_rates: bool = False,
    ) -> None:
        self.level, self.margin = checks.level(level), checks.number("margin", margin, least=0)
        self.scale = None if scale is None else checks.number("scale", scale, above=0)
        ends = None if bounds is None else checks.array("bounds", bounds)
        if ends is not None and (ends.shape != (2,) or ends[0] >= ends[1] or scale is not None):
            raise ValueError("bounds must be (least, greatest), and cannot be given with scale.")
        self.bounds = None if ends is None else (float(ends[0]), float(ends[1]))
        if not isinstance(control, Hashable):
            raise TypeError(f"control must be an arm's label, but it is {checks.brief(control)}.")
        self.control, self.constant_rates = control, bool(constant_rates)

    def winner(self, log: Any, context_free: bool | None = None, **columns: str) -> Any:
        """The best of the log's arms if the log shows which, or else None.

        Options are `estimate`'s. It warns if it names an arm that never met the others, since it
        must then assume constant rates.
        """
        rows = logs.read(log, columns, context_free, needs_propensity=False)
        rule, design = self.for_log(rows), comparing.design(rows, self.constant_rates)
        if design is None or len(rows.labels) < 2:
            return None
        pulls = design.pulls
        question = rule.question(rows.labels, design.joined, pulls.basis, design.is_deterministic)
        evidence = verdict.focused(
            question,
            lambda focus: walking.walk(rule.evidence(pulls.arms, focus, pulls.basis), pulls),
        )
        arm, assumes_constant = verdict.judged(question, evidence, np.zeros(pulls.arms))
        if arm >= 0 and assumes_constant and not self.constant_rates:
            warnings.warn(
                f"The arms seldom or never met visitors at the same time, so this {CONSTANT_RATES}."
                " If they are, say so with StopRule(constant_rates=True).",
                logs.AnalysisWarning,
                2,
            )
        return None if arm < 0 else rows.labels[arm]

    def for_problem(self, problem: Problem, instead: str) -> Self:
        """This rule with the bounds of a problem's rewards, or an error if it cannot judge them.

        `instead` says what else the caller can do.
        """
        if isinstance(problem.rewards, dict):
            raise ValueError(f"A StopRule needs rewards with one part. {instead}")
        if problem.revalued:
            raise ValueError(
                "A StopRule compares mean rewards, but this model values arms by its "
                f"'expected_reward' site. {instead}"
            )
        return self.for_rewards(problem.rewards)

    def for_rewards(self, support: Support) -> Self:
        """This rule, with the bounds of `support` if it has none and no scale of its own."""
        if self.bounds is None and self.scale is None and math.isfinite(support.high - support.low):
            high = support.high if support.high > support.low else support.low + 1
            return self.replace(bounds=(float(support.low), float(high)))
        return self

    def for_log(self, log: logs.Log) -> Self:
        """This rule for a log's rewards, which are taken to be binary if they show a 0 or a 1."""
        self.check_bounds(log.reward, np.flatnonzero(log.kept))
        return self.for_rewards(Support(0, 1)) if log.is_binary and log.reward.any() else self

    def check_bounds(self, rewards: np.ndarray, rows: np.ndarray) -> None:
        low, high = self.bounds or (-np.inf, np.inf)
        if (outside := (rewards < low) | (rewards > high)).any():
            raise ValueError(
                f"Row {rows[outside.argmax()]} has a reward of {rewards[outside.argmax()]:g}, "
                f"outside bounds={self.bounds}. Give bounds that hold for every possible reward."
            )

    def evidence(self, arms: int, focus: Any, basis: Basis) -> Evidence:
        """The evidence before any row."""
        return Evidence(arms, focus, basis, self.bounds, self.scale)

    def question(
        self,
        labels: Labels,
        joined: np.ndarray,
        basis: Basis,
        is_deterministic: bool,
        active: np.ndarray | None = None,
    ) -> Question:
        """The rule for arms that `joined` at these rows, and are `active` unless said not to be."""
        control = (
            -1 if self.control is None else labelling.position("control", self.control, labels)
        )
        least_overlap = None
        if self.constant_rates and basis.has_contexts:
            raise ValueError(
                "constant_rates=True compares the arms' plain means, which is fair only if no "
                "choice depended on the visitor. If none did, pass context_free=True."
            )
        if self.constant_rates:
            least_overlap = np.inf
        elif basis is Basis.BATCHES:
            least_overlap = LEAST_USEFUL_OVERLAP if is_deterministic else 0.0
        miss, active = 1 - self.level, np.ones(len(labels), bool) if active is None else active
        depths = verdict.depths(joined, miss, active)
        return Question(self.margin, miss, np.int32(control), depths, active, least_overlap)

    def is_exact(self, assumes_constant: bool) -> bool:
        """Whether the guarantee holds for any number of rows, and not only for many."""
        return self.bounds is not None or (assumes_constant and self.scale is not None)

    def method(self, basis: Basis, assumes_constant: bool) -> str:
        """How arms were compared, and how far that is guaranteed."""
        how = CONSTANT_RATES if assumes_constant else comparing.METHODS[basis]
        return how if self.is_exact(assumes_constant) else f"{how}, asymptotic"

    def _repr_fields(self) -> dict[str, str]:
        return {name: text for name, text in super()._repr_fields().items() if text != "False"}
