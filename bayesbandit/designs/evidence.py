"""Running evidence on differences between arms, from visitors who came at the same time.

For arms a and b with probabilities p, a row gives the term

    X = w (1[arm = a] / p_a - 1[arm = b] / p_b) (reward - m).

The weight w and the baseline m are fixed before the arm is drawn. So the mean of X is w times the
difference between the arms at that moment, however their rates move. Each of C arms in focus is
compared with all K arms.
"""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesbandit.core import Component
from bayesbandit.core.component import Leaf
from bayesbandit.designs import anytime
from bayesbandit.designs.cells import Basis, Cells, Earlier, Totals, chosen, pair_weight, quotient
from bayesbandit.estimators import total

_OWN_BASELINE_FROM = 100  # rewards in a cell


class Sums(NamedTuple):
    """Sums `[C, K]` over the rows. Those that the kind of reward does not need are None.

    Attributes
    ----------
    weight, gain, squares
        Of w, X and X^2.
    own
        Of the part of X whose mean is w times the mean of the arm in focus.
    risk
        For bounded rewards: of X^2 times the most that the row could have lost.
    shuffled, units, hidden
        For others: what `squares` would be on average if the pair's rows swapped arms at random,
        and if every reward were 1 from its baseline; and of w where either arm had no chance.
    """

    weight: Leaf
    gain: Leaf
    squares: Leaf
    own: Leaf
    risk: Leaf = None
    shuffled: Leaf = None
    units: Leaf = None
    hidden: Leaf = None


class Evidence(Component):
    """All that a stopping rule needs of the rows so far, in constant memory.

    Attributes
    ----------
    focus
        The arms `[C]` whose leads are followed.
    low, width
        Rewards are held as `(reward - low) / width`, which is in [0, 1] if they are `bounded`.
    scale
        The noise's known scale, or 0.
    closed, open
        The sums before the present stretch, and in it. Apart, they lose less to rounding.
    extremes
        For unbounded rewards, as in `Cells`.
    overlap
        The expected number of rows whose arm differs from that of another row of their piece.
    """

    focus: Leaf
    low: float
    width: float
    scale: float
    earlier: Earlier
    closed: Sums
    open: Sums
    extremes: Leaf
    overlap: Leaf
    basis: Basis = eqx.field(static=True)
    bounded: bool = eqx.field(static=True)

    def __init__(
        self,
        arms: int,
        focus: Any,
        basis: Basis,
        bounds: tuple[float, float] | None,
        scale: float | None,
    ) -> None:
        self.focus, self.basis, self.bounded = np.array(focus, np.int32), basis, bounds is not None
        low, high = bounds or (0.0, 1.0)
        self.low, self.width, self.scale = map(np.float64, (low, high - low, scale or 0))
        zeros = np.zeros((len(focus), arms))
        needed = ["risk"] if self.bounded else ["shuffled", "units", "hidden"]
        self.closed = self.open = Sums(zeros, zeros, zeros, zeros, **dict.fromkeys(needed, zeros))
        self.earlier, self.overlap = Earlier.empty(arms), np.zeros(())
        self.extremes = None if self.bounded else np.full((2, arms), -np.inf)

    @property
    def sums(self) -> Sums:
        return jax.tree.map(jnp.add, self.closed, self.open)

    @property
    def needs_extremes(self) -> bool:
        return not self.bounded

    @property
    def events(self) -> Array:
        return anytime.events(self.earlier.totals, self.extremes)

    @property
    def has_scale(self) -> Array:
        """Whether enough is known of how far each arm's rewards `[K]` can range."""
        if self.bounded:
            return jnp.ones(self.earlier.offsets.size, bool)
        return (self.scale > 0) | (self.events >= anytime.FEWEST_EVENTS)

    def add(self, cells: Cells, closes: Array) -> Self:
        """Take in some pieces of a stretch, and whether they end it."""
        count, mean, squares = cells.seen
        seen = Totals(count, (mean - self.low) / self.width, squares / self.width**2)
        cells = cells._replace(seen=seen)
        sums = jax.tree.map(jnp.add, self.open, cells.total(self._terms))
        mixing = cells.probs.sum(axis=1) ** 2 - (cells.probs**2).sum(axis=1)
        return self.replace(
            earlier=self.earlier.add(cells, closes),
            closed=chosen(closes, jax.tree.map(jnp.add, self.closed, sums), self.closed),
            open=chosen(closes, jax.tree.map(jnp.zeros_like, sums), sums),
            extremes=None if self.bounded else jnp.maximum(self.extremes, cells.extremes.max(0)),
            overlap=self.overlap + total(cells.size * mixing),
        )

    def shows_lead(self, least: Array, depth: Array) -> Array:
        """Whether each lead `[C, K]` is shown to be over `least`, at the level exp(-depth)."""
        sums = self.sums
        unit, squares, risk, is_known = self._spread(sums)
        gain = (sums.gain - sums.weight * least / self.width) / unit
        return is_known & anytime.has_evidence(gain, squares, risk, depth)

    def least_leads(self, depth: Array) -> Array:
        """The greatest `least` `[C, K]` that `shows_lead`."""
        bound = self._lower_bound(self.sums.gain, depth)
        return self.width * (jnp.maximum(bound, -1) if self.bounded else bound)

    def least_own_means(self, depth: Array) -> Array:
        """Lower bounds `[C, K]` on the means of the arms in focus, weighted as for each pair."""
        return self.low + self.width * self._lower_bound(self.sums.own, depth)

    def arm_bounds(self, miss: Any, pending: Any) -> tuple[Array, Array]:
        """Bounds `[K]` that hold together on constant means, whatever `pending[K]` rewards are."""
        totals, miss = self.earlier.totals, miss / self.earlier.offsets.size
        if self.bounded:
            lower = anytime.bounded_means(totals.merged(Totals(pending, 0, 0)), miss)[0]
            upper = anytime.bounded_means(totals.merged(Totals(pending, 1, 0)), miss)[1]
        else:
            lower, upper = anytime.unbounded_means(totals, miss, self.scale, self.events)
        return self.low + self.width * lower, self.low + self.width * upper

    def togetherness(self, pending: Any) -> Array:
        """How often the arms met, as a share of how often they would have in a single batch."""
        count = self.earlier.totals.count + pending
        mixed = quotient((count * (count.sum() - count)).sum(), count.sum())
        return jnp.where(mixed > 0, quotient(self.overlap, mixed), 1)

    def ranks(self) -> Array:
        """A cautious guess `[K]` at how good each arm is, to choose which to focus on."""
        count, _, squares = self.earlier.closed
        error = jnp.sqrt(quotient(quotient(squares.sum(), count.sum()), count))
        return jnp.where(count > 0, self.earlier.offsets - 2 * error, -jnp.inf)

    def projected(self, visitors: Array, shares: Array) -> Self:
        """The evidence after more visitors, split by `shares[K]`, if they are like those so far."""
        sums, totals = self.sums, self.earlier.totals
        growth = 1 + quotient(visitors * pair_weight(shares[self.focus, None], shares), sums.weight)
        count = totals.count + visitors * shares * (totals.count > 0)
        earlier = self.earlier._replace(
            closed=Totals(count, totals.mean, totals.squares * quotient(count, totals.count)),
            open=jax.tree.map(jnp.zeros_like, totals),
        )
        return self.replace(
            earlier=earlier,
            closed=jax.tree.map(lambda values: growth * values, sums),
            open=jax.tree.map(jnp.zeros_like, sums),
        )

    def _terms(self, cells: Cells) -> Sums:
        """One piece's part `[C, K]` of the sums."""

        def sides(values: Any) -> tuple[Any, Any]:
            return (
                jax.tree.map(lambda v: v[self.focus, None], values),
                jax.tree.map(lambda v: v[None], values),
            )

        (own, rival), (own_prob, rival_prob) = sides(cells.seen), sides(cells.probs)
        if (
            self.bounded and cells.pending is not None
        ):  # a pending reward counts as the worst for the arm in focus
            own_pending, rival_pending = sides(cells.pending)
            own = own.merged(Totals(own_pending, 0, 0))
            rival = rival.merged(Totals(rival_pending, 1, 0))
        own_steady, rival_steady = sides(cells.steady)
        weight, history = pair_weight(own_steady, rival_steady), self.earlier.closed.count
        own_baseline, rival_baseline = sides(self.earlier.baselines)
        # The rarer arm's rows weigh more, so the best shared baseline is nearer to its own.
        share = quotient(own_steady, own_steady + rival_steady)
        baseline = own_baseline + share * (rival_baseline - own_baseline)
        if self.basis is Basis.BATCHES:
            first = 0.5 if self.bounded else own.merged(rival).mean
            baseline = jnp.where(history.sum() > 0, baseline, first)
        else:
            weight = jnp.where(self.earlier.rows > 0, weight, 0)  # the first row has no baseline
        own_centre, rival_centre = self._centres(baseline, weight, own_prob, rival_prob)

        own_ratio, rival_ratio = quotient(weight, own_prob), quotient(weight, rival_prob)
        own_history, rival_history = sides(history)
        own_spread = self._squared_errors(own, own_centre, own_history)
        rival_spread = self._squared_errors(rival, rival_centre, rival_history)
        own_squares, rival_squares = own_ratio**2 * own_spread, rival_ratio**2 * rival_spread
        own_gain = own_ratio * own.count * (own.mean - own_centre)
        rival_gain = rival_ratio * rival.count * (rival.mean - rival_centre)
        weight *= cells.size
        sums = Sums(
            weight,
            weight * (own_centre - rival_centre) + own_gain - rival_gain,
            own_squares + rival_squares,
            weight * own_centre + own_gain,
        )
        if not self.bounded:
            return sums._replace(
                shuffled=own_ratio * rival_ratio * (own_spread + rival_spread),
                units=own_ratio**2 * own.count + rival_ratio**2 * rival.count,
                hidden=jnp.where((own_prob > 0) & (rival_prob > 0), 0, weight),
            )
        own_loss, rival_loss = own_ratio, rival_ratio
        if self.basis is not Basis.BATCHES:
            own_loss, rival_loss = own_ratio * own_centre, rival_ratio * (1 - rival_centre)
        return sums._replace(risk=own_loss * own_squares + rival_loss * rival_squares)

    def _centres(
        self, baseline: Array, weight: Array, own_prob: Array, rival_prob: Array
    ) -> tuple[Array, Array]:
        """Each side's baseline, moved where that is needed to keep a row from losing over 1.

        A reward that a probability of 0 hides then counts as the worst.
        """
        if not self.bounded:
            return baseline, baseline
        if self.basis is Basis.PROPENSITY:  # the other arm's probability may be as small as any
            return jnp.zeros_like(baseline), jnp.ones_like(baseline)
        baseline = jnp.clip(baseline, 0, 1)
        if self.basis is not Basis.CONTEXTS:
            return baseline, baseline
        return (
            jnp.minimum(baseline, quotient(own_prob, weight)),
            jnp.maximum(baseline, 1 - quotient(rival_prob, weight)),
        )

    def _squared_errors(self, cell: Totals, baseline: Array, history: Array) -> Array:
        """The sum of the rewards' squared distances from their baselines.

        In a large batch, a reward's baseline is the mean of those before it in its cell. Totals do
        not give their order, so this is the mean over all orders, which bounds the mean wealth.
        """
        if self.basis is not Basis.BATCHES:
            return cell.about(baseline)
        others = jnp.maximum(cell.count - 1, 1)
        # 1 + ln n is at least 1 + 1/2 + ... + 1/n.
        running = cell.squares * (1 + (2 + jnp.log(others)) / others) + (cell.mean - baseline) ** 2
        is_large = cell.count > jnp.minimum(history, _OWN_BASELINE_FROM)
        return jnp.where(is_large, running, cell.about(baseline))

    def _spread(self, sums: Sums) -> tuple[Any, Array, Array, Array]:
        """The unit of a stake; `squares` and `risk` in that unit; and whether they can be used."""
        if self.bounded:
            return 1, sums.squares, sums.risk, sums.weight > 0
        # A rare arm may not yet have met the large rewards that its rival shows to be possible.
        squares = jnp.maximum(jnp.maximum(sums.squares, sums.shuffled), self.scale**2 * sums.units)
        has_scale = self.has_scale
        is_known = has_scale[self.focus, None] & has_scale & (squares > 0) & (sums.hidden == 0)
        sd = jnp.where(is_known, jnp.sqrt(quotient(squares, sums.units)), 1)
        return sd, sums.units, jnp.zeros_like(squares), is_known

    def _lower_bound(self, gain: Array, depth: Array) -> Array:
        sums = self.sums
        unit, squares, risk, is_known = self._spread(sums)
        least = quotient(gain - unit * anytime.needed_gain(squares, risk, depth), sums.weight)
        return jnp.where(is_known, least, -jnp.inf)
