"""Differences from a control at one look: weighted means of scores, with a pair's own weights."""

from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from scipy import special

from bayesbandit.analysis import weights as weighting
from bayesbandit.analysis.spread import Quadratic, spread
from bayesbandit.core import Component
from bayesbandit.core.component import Leaf
from bayesbandit.designs import anytime, comparing, walking
from bayesbandit.designs.cells import Basis, Cells, Earlier, pair_weight, quotient
from bayesbandit.designs.stopping import StopRule
from bayesbandit.designs.walking import Pulls

_MOST_APART = 0.05  # the share of a pair's later rows in which one arm may have had no chance
_HIDDEN = "not identified, as one arm had no chance for some visitors; see context_free="


class _Side(NamedTuple):
    """Sums `[K]` over the rows, for one arm of each pair, with baseline b and probability p.

    Attributes
    ----------
    scores, baselines
        Of h (b + 1[pulled] (reward - b) / p), and of h b.
    noise, drift
        Of h^2 / p, which multiplies the rewards' variance; and of h^2 (1 - p) / p, which
        multiplies a baseline's squared error.
    pulls, errors, weighted_pulls, weighted_errors
        Over the arm's pulls: of 1 and (reward - b)^2; and of those times (h / p)^2.
    """

    scores: Leaf
    baselines: Leaf
    noise: Leaf
    drift: Leaf
    pulls: Leaf
    errors: Leaf
    weighted_pulls: Leaf
    weighted_errors: Leaf


class _Pairs(NamedTuple):
    """Sums `[K]` over the rows, for each arm and the control, with h = (1/p + 1/p')^(-1/2).

    Attributes
    ----------
    weight, hidden
        Of h, and of h where either arm had no chance.
    together, since
        The rows in which both had a chance, and all rows since the first of those.
    """

    weight: Leaf
    hidden: Leaf
    together: Leaf
    since: Leaf
    arm: _Side
    control: _Side


class _Comparison(Component):
    """Weighted means of doubly robust scores. A pair shares its weights, so a trend cancels."""

    control: Leaf
    earlier: Earlier
    sums: _Pairs
    basis: Basis = eqx.field(static=True)
    needs_extremes: ClassVar[bool] = False

    def __init__(self, arms: int, control: int, basis: Basis) -> None:
        self.control, self.earlier, self.basis = np.int32(control), Earlier.empty(arms), basis
        side = _Side(*np.zeros((len(_Side._fields), arms)))
        self.sums = _Pairs._make([*np.zeros((4, arms)), side, side])

    def add(self, cells: Cells, closes: Array) -> Self:
        added = cells.total(self._terms)
        since = jnp.where(self.sums.together > 0, added.since, added.together)
        sums = jax.tree.map(jnp.add, self.sums, added._replace(since=since))
        return self.replace(earlier=self.earlier.add(cells, closes), sums=sums)

    def _terms(self, cells: Cells) -> _Pairs:
        """One piece's part of the sums."""
        baselines, has_history = self.earlier.baselines, self.earlier.closed.count > 0
        columns = cells.seen, cells.probs, baselines, has_history
        of_control = jax.tree.map(lambda values: values[self.control], columns)
        size, h = cells.size, jnp.sqrt(pair_weight(cells.steady, cells.steady[self.control]))
        together = size * (h > 0)
        if self.basis is not Basis.BATCHES:  # an arm's first rewards only set its baseline
            h = jnp.where(has_history & has_history[self.control], h, 0)

        def side(seen: Any, probs: Array, baseline: Array, has_history: Array) -> _Side:
            pulls, errors = seen.count, seen.about(baseline)
            ratio = quotient(h, probs)
            drift = size * h * ratio * (1 - probs)
            if self.basis is Basis.BATCHES:  # baselines cancel, and a cell shows its own spread
                pulls = jnp.where(has_history | (pulls > 1), pulls, 0)
                errors = jnp.where(pulls > 1, quotient(pulls * seen.squares, pulls - 1), errors)
                errors, drift = jnp.where(pulls > 0, errors, 0), jnp.zeros_like(drift)
            return _Side(
                size * h * baseline + ratio * seen.count * (seen.mean - baseline),
                size * h * baseline,
                size * h * ratio,
                drift,
                jnp.where(h > 0, pulls, 0),
                jnp.where(h > 0, errors, 0),
                ratio**2 * pulls,
                ratio**2 * errors,
            )

        hidden = jnp.where((cells.probs > 0) & (cells.probs[self.control] > 0), 0, size * h)
        return _Pairs(size * h, hidden, together, size, side(*columns), side(*of_control))


def reweighted(pulls: Pulls, control: int, kind: str, decay: float) -> Pulls:
    """The pulls, with stand-in probabilities that give each pair the weights of this kind."""
    if (chances := pulls.chances) is None or kind not in ("equal", "two-point"):
        return pulls
    probs, steady = chances(np.arange(pulls.arm.size))
    squared: Any = 1 / (1 / steady + 1 / steady[:, [control]])
    squared = np.sign(squared) if kind == "equal" else weighting.two_point(squared, decay) ** 2
    squared[:, control] = np.inf
    return pulls._replace(chances=lambda at: (probs[at], squared[at]))


def one_look(pulls: Pulls, rule: StopRule, control: int) -> tuple[pd.DataFrame, np.ndarray]:
    """A row for each arm, and whether it ever met the control."""
    rewards = spread(pulls.arm, pulls.reward, pulls.arms)
    centred = pulls._replace(reward=pulls.reward - rewards.origin)
    sums = walking.walk(_Comparison(pulls.arms, control, pulls.basis), centred).sums
    z, weight = special.ndtri((1 + rule.level) / 2), sums.weight

    # An arm may have left because of its results, which only a bound for all times allows for.
    has_gaps = sums.together < (1 - _MOST_APART) * sums.since
    always = anytime.normal_mixture_radius(sums.together, 1 - rule.level, xp=np)
    widening = np.where(has_gaps, always * np.sqrt(sums.together) / z, 1)

    def side(sums: _Side, arms: np.ndarray) -> tuple[np.ndarray, ...]:
        mean = sums.scores / weight
        reach = (widening * rewards.factor(rule.level)[arms] / weight) ** 2
        variance, noise = sums.errors / sums.pulls, sums.noise
        if pulls.basis.has_contexts:  # a few pulls in unlikely contexts can carry most of it
            variance = np.maximum(variance, sums.weighted_errors / sums.weighted_pulls)
            noise = np.maximum(noise, sums.weighted_pulls)
        drift = Quadratic(0, 0, reach * sums.drift).about(mean - sums.baselines / weight)
        ends = rewards.reaches(arms, mean, variance, reach * noise, drift)
        is_bounded = (sums.pulls >= 2) | ((rewards.limits is not None) & (weight > 0))
        return mean, *(np.where(is_bounded & (end >= 0), end, np.inf) for end in ends)

    mean, down, up = side(sums.arm, np.arange(pulls.arms))
    base, base_down, base_up = side(sums.control, np.full(pulls.arms, control))
    se = np.sqrt(sums.arm.weighted_errors + sums.control.weighted_errors) / weight
    # The two sides' errors are uncorrelated. The interval also holds estimate +- z se.
    below, above = np.hypot(down, base_up), np.hypot(up, base_down)
    lower_scale, upper_scale = (np.fmax(1, widening * z * se / end) for end in (below, above))
    gap, (low, high) = mean - base, rule.bounds or rewards.limits or (-np.inf, np.inf)
    level, base_level = mean + rewards.origin, base + rewards.origin
    is_positive = base_level > np.maximum(upper_scale, lower_scale) * base_down
    least = _ratio(level, base_level, -lower_scale * down, lower_scale, base_up, base_down)
    most = _ratio(level, base_level, upper_scale * up, upper_scale, base_down, base_up)
    method = comparing.METHODS[pulls.basis]
    table = pd.DataFrame(
        {
            "estimate": gap,
            "se": se,
            "lower": np.fmax(gap - lower_scale * below, low - high),
            "upper": np.fmin(gap + upper_scale * above, high - low),
            "lift": np.where(is_positive, gap / base_level, np.nan),
            "lift_lower": np.where(
                is_positive, least.clip(0 if pulls.reward.min() >= 0 else -np.inf) - 1, np.nan
            ),
            "lift_upper": np.where(is_positive, most - 1, np.nan),
            "method": np.where(
                has_gaps, f"{method}, widened as the arms were at times apart", method
            ),
        }
    )
    table.loc[np.isinf(below + above), "method"] = "too few pulls"
    table.loc[sums.hidden > 0] = [np.nan] * 7 + [_HIDDEN]
    return table, sums.together > 0


def _ratio(top: Any, bottom: Any, reach: Any, scale: Any, opposite: Any, alike: Any) -> np.ndarray:
    """Fieller's bound on top / bottom, on the side of the top's signed `reach`.

    It solves (top - R bottom)^2 = reach^2 + (R e)^2. The bottom's reach e is in the `opposite`
    direction if R is positive, and `alike` otherwise.
    """
    error = scale * np.where(top + reach > 0, opposite, alike)
    root = np.copysign(np.sqrt((top * error) ** 2 + (bottom**2 - error**2) * reach**2), reach)
    # Two forms of one root. The first stays finite towards 0, even if the bottom may be 0.
    inward = (top**2 - reach**2) / (top * bottom - root)
    bound = np.where(top * reach < 0, inward, (top * bottom + root) / (bottom**2 - error**2))
    return np.where(np.isfinite(bound), bound, np.copysign(np.inf, reach))
