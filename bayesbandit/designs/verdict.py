"""What evidence decides, and how many more visitors it would take to decide."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesbandit.backend import lanes
from bayesbandit.core import Component
from bayesbandit.core.component import Leaf
from bayesbandit.designs.cells import pair_weight, quotient
from bayesbandit.designs.evidence import Evidence, Sums

MOST_IN_FOCUS = 12
"""With up to this many arms, every pair is followed."""
MOST_VISITORS = 1e15

# Shares of the error rate: for the arms that start together, for later ones, and for lifts.
_FOUNDERS, _NEWCOMERS, LIFTS = 0.8, 0.19, 0.01
_FOUNDING_ROWS = 20  # for each arm already there
_LEADERS_TRIED, _BISECTIONS = 3, 12


def depths(joined: np.ndarray, miss: float, active: np.ndarray) -> np.ndarray:
    """-ln of the share of `miss` `[K]` for a lead between an arm and any that joined no later.

    `joined[K]` is the row at which each arm first had a chance. A wrong winner must lead the best
    of the arms that started with it, and that comparison has half of its share. The other half
    covers its other rivals, in case the best is retired. Retiring an arm frees nothing.
    """
    order, earlier = np.argsort(joined, kind="stable"), np.arange(joined.size)
    is_late = np.logical_or.accumulate((joined[order] > _FOUNDING_ROWS * earlier) & (earlier >= 2))
    founders, turn = np.count_nonzero(~is_late), is_late.cumsum()
    rivals = 1 if active[order[:founders]].all() else founders - 2
    founding_parts = founders if founders <= 2 else 2.0 * founders * rivals
    late_parts = 2.0 * earlier * turn * (turn + 1)
    parts = np.where(is_late, late_parts / _NEWCOMERS, founding_parts / _FOUNDERS)
    return np.log(parts / miss)[order.argsort()]


class Verdict(NamedTuple):
    """The arm that is named, or -1; and whether that rests on the arms' rates being constant."""

    arm: Leaf
    assumes_constant: Leaf


class Question(Component):
    """A stopping rule, made ready for some arms.

    Attributes
    ----------
    control
        An arm, or -1.
    depths, active
        By arm `[K]`: see `depths`; and whether it is still a candidate and a rival.
    least_overlap
        Rates are assumed to be constant if the arms met no more than this share as often as they
        would have in one batch. None if they always meet.
    """

    margin: float
    miss: float
    control: Leaf
    depths: Leaf
    active: Leaf
    least_overlap: float | None = eqx.field(static=True)

    def pair_depths(self, focus: Array) -> Array:
        return jnp.maximum(self.depths[focus, None], self.depths)

    def review(self, evidence: Evidence, pending: Any = 0.0, surcharge: Any = 0.0) -> Verdict:
        """`pending[K]` counts the rewards that have not come. `surcharge[C]` adds to the depths."""
        if self.least_overlap == np.inf:
            return Verdict(self._by_means(evidence, pending), jnp.asarray(True))
        focus, depth = evidence.focus, self.pair_depths(evidence.focus)
        shown = evidence.shows_lead(self._least_leads(), depth + jnp.reshape(surcharge, (-1, 1)))
        sums = evidence.sums
        leads = jnp.where(
            self.active & (sums.weight > 0), quotient(sums.gain, sums.weight), jnp.inf
        )
        is_self = focus[:, None] == jnp.arange(self.active.size)
        arm = self._named(focus, shown, jnp.where(is_self, jnp.inf, leads).min(axis=1))
        if self.least_overlap is None:
            return Verdict(arm, jnp.asarray(False))
        is_apart = evidence.togetherness(pending) <= self.least_overlap
        return Verdict(jnp.where(is_apart, self._by_means(evidence, pending), arm), is_apart)

    def visitors_needed(self, evidence: Evidence, shares: Array, pending: Any) -> Array:
        """How many more would decide, if split by `shares[K]` and if the estimates are right."""

        def decides(log_visitors: Array) -> Array:
            later = evidence.projected(jnp.exp(log_visitors), shares)
            return self.review(later, pending).arm >= 0

        def bisect(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (ends[0] + ends[1]) / 2
            enough = decides(middle)
            return jnp.where(enough, ends[0], middle), jnp.where(enough, middle, ends[1])

        most = jnp.log(MOST_VISITORS)
        enough = lax.fori_loop(0, _BISECTIONS, bisect, (jnp.zeros(()), most))[1]
        return jnp.where(enough < most, jnp.exp(enough), jnp.inf)

    def _least_leads(self) -> Array:
        """The lead `[K]` that a winner needs over each arm. The control must really be beaten."""
        return jnp.where(jnp.arange(self.active.size) == self.control, 0, -self.margin)

    def _by_means(self, evidence: Evidence, pending: Any) -> Array:
        lower, upper = evidence.arm_bounds(self.miss, pending)
        leader = jnp.where(self.active, lower, -jnp.inf).argmax()
        focus = jnp.stack([leader, jnp.where(self.control < 0, leader, self.control)])
        return self._named(focus, lower[focus, None] - upper > self._least_leads(), lower[focus])

    def _named(self, focus: Array, shown: Array, merit: Array) -> Array:
        """Of the arms that are `shown[C, K]` to lead all others: the control, or else the best."""
        is_rival = self.active & (focus[:, None] != jnp.arange(self.active.size))
        wins = self.active[focus] & (shown | ~is_rival).all(axis=1)
        merit = jnp.where(focus == self.control, jnp.inf, merit)
        best = focus[jnp.where(wins, merit, -jnp.inf).argmax()]
        return jnp.where(wins.any(), best, -1).astype("int32")


def focused(question: Question, read: Callable[[tuple[int, ...]], Evidence]) -> Evidence:
    """The evidence on every pair or, among many arms, on the leader's and the control's.

    Every arm has its share of the error rate, so the leader may be chosen after the event.
    """
    arms, active = question.active.size, question.active
    if arms <= MOST_IN_FOCUS:
        return read(tuple(range(arms)))
    anchor = max(int(question.control), 0)
    anchored = read((anchor, anchor))
    leader = int(np.flatnonzero(active)[in_float64(Evidence.ranks, anchored)[active].argmax()])
    if not anchored.basis.has_contexts:
        # Among close arms the leader often changes, and each new one would read all the rows.
        sketch, has_close_rival = in_float64(_sketched, question, anchored, np.int32(leader))
        if has_close_rival:
            return sketch
    for _ in range(_LEADERS_TRIED):
        evidence = read((leader, anchor))
        sums = jax.tree.map(lambda a, b: (a + b)[0], evidence.closed, evidence.open)
        leads = np.where(active, sums.gain / np.sqrt(sums.squares + 1e-300), np.inf)
        if leads.min() > -2:  # no rival is clearly ahead of it
            break
        leader = int(leads.argmin())
    return evidence


def _sketched(question: Question, evidence: Evidence, leader: Array) -> tuple[Evidence, Array]:
    """Evidence whose first row is a guess at the leader's, from each arm's own rewards; and whether
    some rival is within a standard error there. If so, it can forecast but never name the leader.
    """
    (count, _, squares), offsets = evidence.earlier.closed, evidence.earlier.offsets
    weight = pair_weight(count[leader], count)
    gain, squares = (
        weight * (offsets[leader] - offsets),
        weight * quotient(squares.sum(), count.sum()),
    )
    guess = Sums(weight, gain, squares, 0, squares / 2, squares, weight, 0)
    sums = Sums._make(
        None if kept is None else kept.at[0].set(guessed)
        for kept, guessed in zip(evidence.sums, guess, strict=True)
    )
    is_close = gain + weight * question.margin / evidence.width < jnp.sqrt(squares)
    is_rival = question.active & (jnp.arange(count.size) != leader)
    focus, nothing = evidence.focus.at[0].set(leader), jax.tree.map(jnp.zeros_like, sums)
    return evidence.replace(focus=focus, closed=sums, open=nothing), (is_close & is_rival).any()


def judged(question: Question, evidence: Evidence, pending: np.ndarray) -> Verdict:
    arm, assumes_constant = in_float64(Question.review, question, evidence, pending)
    return Verdict(int(arm), bool(assumes_constant))


def visitors_needed(
    question: Question, evidence: Evidence, shares: np.ndarray, pending: np.ndarray
) -> float:
    return float(in_float64(Question.visitors_needed, question, evidence, shares, pending))


def in_float64(function: Callable[..., Any], *arguments: Any) -> Any:
    with lanes.settings():
        return jax.device_get(lanes.jit(function)(*arguments))
