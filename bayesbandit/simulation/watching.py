"""A stopping rule that watches a replicate, and notes when it would first have stopped."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesbandit.core import Component, Environment, Policy, Problem, Rows, Support
from bayesbandit.core.component import Leaf
from bayesbandit.data import checks
from bayesbandit.designs.cells import (
    Basis,
    Cells,
    Totals,
    chosen,
    quotient,
    stretch_length,
    stretch_of,
    stretch_start,
)
from bayesbandit.designs.evidence import Evidence
from bayesbandit.designs.stopping import StopRule
from bayesbandit.designs.verdict import MOST_IN_FOCUS, Question
from bayesbandit.estimators import total

_CANDIDATES = 4  # in focus, among many arms


class Finding(NamedTuple):
    """The verdict of one look, and how far the arm that it names truly led its rivals."""

    winner: Leaf
    winner_lead: Leaf
    control_lead: Leaf
    assumes_constant_rates: Leaf
    round: Leaf


class Watch(Component):
    """A stopping rule in one replicate.

    It reads rows as they are chosen, and stops once the rewards of those that decide have come.

    Attributes
    ----------
    turns
        Among many arms: how often each `[K]` has come into focus. Its evidence then starts afresh.
    finding
        That of the first look that named an arm, or else of the latest.
    """

    question: Question
    evidence: Evidence
    turns: Leaf
    finding: Finding = Finding(np.int32(-1), 0.0, 0.0, False, np.int32(0))
    stop_round: Leaf = np.int32(0)
    has_stopped: bool | Array = False

    def update(self, rows: Rows, environment: Environment, first: Array, last: Array) -> Self:
        """Look after the `rows` of the rounds from `first` to `last`, in their order."""
        surcharge: Any = 0.0
        if self.turns is not None:  # the n-th turn gets 1 / (n (n + 1)) of its pairs' shares
            turn = self.turns[self.evidence.focus]
            surcharge = jnp.log(turn * (turn + 1.0))
        watch = self.replace(evidence=self._read(rows, first, last))
        winner, assumes_constant = self.question.review(watch.evidence, 0.0, surcharge)
        leads = self._true_leads(environment.means_in(last - 1), winner)
        latest = Finding(winner, *leads, assumes_constant, last)
        finding = chosen(self.finding.winner >= 0, self.finding, latest)
        has_come = environment.settled_rounds(last) >= finding.round
        return (watch if self.turns is None else watch._refocused()).replace(
            finding=finding,
            stop_round=jnp.where(self.has_stopped, self.stop_round, last),
            has_stopped=(finding.winner >= 0) & has_come,
        )

    def diagnostics(self) -> dict[str, Any]:
        found = self.finding._replace(winner=jnp.where(self.has_stopped, self.finding.winner, -1))
        shown = {name: value for name, value in found._asdict().items() if name != "round"}
        by_batch = jnp.asarray(self.evidence.basis is Basis.BATCHES)
        return shown | {"stop_round": self.stop_round, "within_batches": by_batch}

    def _read(self, rows: Rows, first: Array, last: Array) -> Evidence:
        size, arms = rows.arm.size, self.question.active.size
        if self.evidence.basis is Basis.BATCHES or size == 1:
            closes = stretch_of(last, arms) > stretch_of(first, arms)
            return self.evidence.add(self._cells(rows), closes)
        width = min(size, stretch_length(arms))

        def add(stretch: Array, evidence: Evidence) -> Evidence:
            start, end = stretch_start(stretch, arms), stretch_start(stretch + 1, arms)
            offset = jnp.clip(start - first, 0, size - width)
            part = jax.tree.map(
                lambda column: lax.dynamic_slice_in_dim(column, offset, width), rows
            )
            rounds = first + offset + jnp.arange(width, dtype="int32")
            inside = (rounds >= start) & (rounds < end)
            cells = self._cells(part._replace(valid=part.valid & inside))
            return evidence.add(cells, end <= last)

        stretches = stretch_of(first, arms), stretch_of(last - 1, arms) + 1
        return lax.fori_loop(*stretches, add, self.evidence)

    def _cells(self, rows: Rows) -> Cells:
        """The rows as one piece."""
        arms, size = self.question.active.size, total(rows.weights)
        if self.evidence.basis is not Basis.BATCHES:
            assert rows.probs is not None
            probs = jnp.where(rows.valid[:, None], rows.probs, 1).min(axis=0)
            if rows.arm.size > 1:  # count each row as if it was drawn with the least probabilities
                own = jnp.take_along_axis(rows.probs, rows.arm[:, None], axis=1)[:, 0]
                rows = rows._replace(repeats=quotient(probs[rows.arm], own))
        count = rows.sum_by_arm(1.0, arms)
        mean = quotient(rows.sum_by_arm(rows.reward, arms), count)
        squares = rows.sum_by_arm((rows.reward - mean[rows.arm]) ** 2, arms)
        if self.evidence.basis is Basis.BATCHES:
            probs = quotient(count, size)
        extremes = None
        if self.evidence.needs_extremes:
            is_own = rows.valid[:, None] & (rows.arm[:, None] == jnp.arange(arms))
            both = jnp.stack([rows.reward, -rows.reward])[..., None]
            extremes = jnp.where(is_own, both, -jnp.inf).max(axis=1)
        cells = Cells(size, extremes, Totals(count, mean, squares), None, probs, probs)
        return jax.tree.map(lambda values: values[None], cells)

    def _true_leads(self, means: Array | None, winner: Array) -> tuple[Array, Array]:
        if means is None:
            raise ValueError("stop= needs an environment whose arms have known expected rewards.")
        arms = jnp.arange(means.size)

        def best(among: Array) -> Array:
            return jnp.where(among, means, means.min()).max()

        own = best(arms == winner)
        return own - best(arms != winner), own - best(arms == self.question.control)

    def _refocused(self) -> Self:
        """If the leader is out of focus, it takes the place of the weakest arm there."""
        ranks, focus = self.evidence.ranks(), self.evidence.focus
        leader = ranks.argmax().astype(focus.dtype)
        weakest = jnp.where(focus == self.question.control, jnp.inf, ranks[focus]).argmin()
        enters = (focus != leader).all()
        is_taken = enters & (jnp.arange(focus.size) == weakest)
        closed, open = jax.tree.map(
            lambda sums: jnp.where(is_taken[:, None], 0, sums),
            (self.evidence.closed, self.evidence.open),
        )
        focus = jnp.where(is_taken, leader, focus)
        return self.replace(
            evidence=self.evidence.replace(focus=focus, closed=closed, open=open),
            turns=self.turns + (enters & (jnp.arange(ranks.size) == leader)),
        )


class Watches(NamedTuple):
    """A watch for rows that carry probabilities, and one for rows that do not."""

    with_probs: Watch
    without: Watch

    def for_rows(self, rows: Rows) -> Watch:
        return self.without if rows.probs is None else self.with_probs


def fitted_rule(rule: Any, problem: Problem) -> StopRule:
    """The rule with the environment's bounds, or an error if it does not suit the problem."""
    if not isinstance(rule, StopRule):
        raise TypeError(f"stop must be a StopRule(...), but it is {checks.brief(rule)}.")
    if problem.x_shape is not None or problem.arms < 2:
        raise ValueError("stop= needs an environment with two or more arms, and no features.")
    fitted = rule.for_problem(problem, "Simulate without stop=.")
    if rule.bounds is not None:
        problem.require_rewards(Support(*rule.bounds), "The stopping rule", "Widen its bounds.")
    return fitted


def watches(rule: StopRule, policy: Policy, problem: Problem) -> Watches:
    arms, is_deterministic = problem.arms, not policy.randomises

    def watch(basis: Basis) -> Watch:
        never_meet = basis is Basis.BATCHES and problem.batch * problem.space.slots == 1
        own = rule.replace(constant_rates=rule.constant_rates or never_meet)
        question = own.question(problem.labels, np.zeros(arms), basis, is_deterministic)
        focus, turns = np.arange(1 if own.constant_rates else arms), None
        if focus.size > MOST_IN_FOCUS:
            focus = (max(question.control, 0) + focus[:_CANDIDATES]) % arms
            turns = np.isin(np.arange(arms), focus).astype(np.int32)
        return Watch(question, own.evidence(arms, focus, basis), turns).as_arrays()

    without = watch(Basis.BATCHES)
    is_drawn = problem.space.slots == 1 and not is_deterministic
    return Watches(watch(Basis.CHANCES) if is_drawn else without, without)
