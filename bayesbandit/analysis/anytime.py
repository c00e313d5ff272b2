"""Intervals that hold at all times at once, and the stopping rule that follows from them."""

import math
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln

from bayesbandit import checks, lanes
from bayesbandit.analysis import log as logs
from bayesbandit.beliefs import Tally
from bayesbandit.beliefs.log_odds import crossing, stirling_error
from bayesbandit.core import Component, Policy, Problem, Rows, Support
from bayesbandit.policies.wrappers import Wrapper

_BETS = 0.6 * 0.4 ** np.arange(10)
_TIGHTEST_AT = 1000  # pulls, for the normal mixture


class StopRule(Component):
    """Stop once one arm's interval lies above all the others'. It may be checked after every row.

    The intervals hold for all arms and all times together, so the chance of ever naming a wrong arm
    is at most `1 - level`, under any policy. Arms must be stationary.

    Parameters
    ----------
    margin
        Name an arm once it is shown to be less than this below the best. Tied arms then stop too.
    bounds
        The least and greatest possible reward. Rewards of 0 or 1 need neither this nor `scale`.
    scale
        The noise's subgaussian scale, such as a Gaussian's sd. It must be known beforehand: an
        estimate from the same data would void the guarantee.
    """

    level: float
    margin: float
    bounds: tuple[float, float] | None
    scale: float | None

    def __init__(
        self,
        level: float = 0.95,
        margin: float = 0.0,
        *,
        bounds: tuple[float, float] | None = None,
        scale: float | None = None,
    ) -> None:
        self.level, self.margin = checks.level(level), checks.number("margin", margin, least=0)
        self.scale = None if scale is None else checks.number("scale", scale, above=0)
        ends = None if bounds is None else checks.array("bounds", bounds)
        if ends is not None and (ends.shape != (2,) or ends[0] >= ends[1] or scale is not None):
            raise ValueError("bounds must be (least, greatest), and cannot be given with scale.")
        self.bounds = None if ends is None else (float(ends[0]), float(ends[1]))

    def winner(self, log: Any, context_free: bool | None = None, **columns: str) -> Any:
        """The best arm's label if the log shows it, or else None. Options are `estimate`'s."""
        rows = logs.read(log, columns, context_free, needs_propensity=False)
        lower, upper = self.log_intervals(rows)[1:]
        position = int(self.leader(lower, upper))
        return None if position < 0 or len(rows.labels) < 2 else rows.labels[position]

    def intervals(self, tally: Tally) -> tuple[Array, Array]:
        """Lower and upper bounds on the means of context-free arms, which lie on the last axis."""
        count, miss = tally.count, (1 - self.level) / tally.count.shape[-1]
        if self.scale is not None:
            radius = self.scale * normal_mixture_radius(count, miss)
            return tally.mean - radius, tally.mean + radius
        low, high = self.bounds or (0.0, 1.0)
        wins = jnp.clip((tally.total - low * count) / (high - low), 0, count)
        above = _bernoulli_upper(wins, count - wins, miss)
        below = _bernoulli_upper(count - wins, wins, miss)
        return high - (high - low) * below, low + (high - low) * above

    def tally_intervals(
        self, count: np.ndarray, total: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """`intervals` in float64, from each arm's number of rewards and their sum."""
        with jax.enable_x64(True):
            return jax.device_get(lanes.jit(StopRule.intervals)(self, Tally(count, total)))

    def covers(self, rewards: np.ndarray) -> bool:
        """Whether the rule knows enough about these rewards to bound their means."""
        if self.bounds is None:
            return self.scale is not None or bool(np.isin(rewards, (0, 1)).all())
        outside = (rewards < self.bounds[0]) | (rewards > self.bounds[1])
        if outside.any():
            raise ValueError(
                f"Row {outside.argmax()} has a reward of {rewards[outside.argmax()]:g}, outside "
                f"bounds={self.bounds}. Give bounds that hold for every possible reward."
            )
        return True

    def log_intervals(self, log: logs.Log) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each arm's estimate, and its lower and upper bound, at the end of a log."""
        if not self.covers(log.reward):
            raise ValueError(_NEEDS_RANGE)
        arms = len(log.labels)
        if log.context_free:
            count, total = log.counts * 1.0, np.bincount(log.arm, log.reward, arms)
            lower, upper = self.tally_intervals(count, total)
            return np.where(count > 0, total / np.maximum(count, 1), np.nan), lower, upper
        if log.propensity is None or self.scale is not None:
            raise ValueError(
                "This log has extra columns or varying probabilities, and so does not show that "
                "its arms were chosen without regard to context. Then anytime intervals need "
                "propensities and bounded rewards. If they were, pass context_free=True."
            )
        return self.weighted_intervals(log.arm, arms, log.reward, log.propensity)

    def weighted_intervals(
        self, pulled: np.ndarray, arms: int, reward: np.ndarray, propensity: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Estimates and bounds for bounded rewards, where choices may have depended on contexts."""
        low, high = self.bounds or (0.0, 1.0)
        unit, miss = (reward - low) / (high - low), (1 - self.level) / (2 * arms)
        results = np.empty((3, arms))
        for arm in range(arms):
            weight = (pulled == arm) / propensity
            # Rewards hidden by a probability of 0 count as the worst, so the bounds still hold.
            lower, upper = (
                weighted_lower_bounds(weight * values, miss)[-1] for values in (unit, 1 - unit)
            )
            mean = (weight @ unit) / weight.sum() if weight.any() else np.nan
            # Bounds that cross can only come from wrong propensities.
            results[:, arm] = (mean, lower, 1 - upper) if lower + upper <= 1 else (mean, 0, 1)
        return tuple(low + (high - low) * results)

    def leader(self, lower: Any, upper: Any) -> Any:
        """The arm that is shown best, or -1."""
        xp = jnp if isinstance(lower, jax.Array) else np
        leader = lower.argmax()
        rivals = xp.where(xp.arange(lower.size) == leader, -np.inf, upper).max()
        return xp.where(lower.max() + self.margin > rivals, leader, -1)


_NEEDS_RANGE = (
    "Anytime intervals on rewards other than 0 and 1 need bounds=(least, greatest), or scale= for "
    "the noise's known subgaussian scale."
)


class Watched(Wrapper):
    """A policy that plays on as usual, and notes when `rule` would first have stopped it."""

    rule: StopRule
    tally: Any = None
    stop_round: Any = 0
    winner: Any = -1
    slots: int = eqx.field(static=True, default=1)

    def prepare(self, problem: Problem) -> Self:
        if problem.x_shape is not None or problem.arms < 2:
            raise ValueError("stop= needs an environment with two or more arms, and no features.")
        if problem.revalued:
            raise ValueError(
                "stop= compares mean rewards, but this model values arms by its 'expected_reward' "
                "site. Simulate without stop=."
            )
        rewards, rule = problem.require_one_reward("A stopping rule"), self.rule
        if rule.bounds is not None:
            problem.require_rewards(Support(*rule.bounds), "The stopping rule", "Widen its bounds.")
        elif rule.scale is None:
            if not math.isfinite(rewards.high - rewards.low):
                raise ValueError(_NEEDS_RANGE)
            rule = rule.replace(bounds=(rewards.low, rewards.high))
        empty = Tally.empty(problem.arms)
        return super().prepare(problem).replace(rule=rule, tally=empty, slots=problem.space.slots)

    def update(self, key: Array, rows: Rows) -> Self:
        tally = self.tally.add(rows)
        leader = self.rule.leader(*self.rule.intervals(tally)).astype("int32")
        stopped = self.winner >= 0
        rounds = (tally.count.sum() / self.slots).astype("int32")
        return (
            super()
            .update(key, rows)
            .replace(
                tally=tally,
                winner=jnp.where(stopped, self.winner, leader),
                stop_round=jnp.where(stopped, self.stop_round, rounds),
            )
        )

    def diagnostics(self) -> dict[str, Array]:
        return super().diagnostics() | {"winner": self.winner, "stop_round": self.stop_round}


def watched(policy: Policy, rule: StopRule | None) -> Policy:
    if not isinstance(rule, StopRule | None):
        raise TypeError(f"stop must be a StopRule(...), but it is {checks.brief(rule)}.")
    return policy if rule is None else Watched(policy, rule)


def normal_mixture_radius(count: Array, miss: Any, prior_count: Any = None) -> Array:
    """Robbins's bound on a mean's error, for 1-subgaussian noise. It is infinite without data."""
    depth = -2 * jnp.log(miss)
    prior_count = _TIGHTEST_AT / (depth + jnp.log1p(depth)) if prior_count is None else prior_count
    return jnp.sqrt((count + prior_count) * (jnp.log1p(count / prior_count) + depth)) / count


def _bernoulli_upper(wins: Array, losses: Array, miss: Any) -> Array:
    """The largest mean that a Beta(1/2, 1/2) mixture of likelihood ratios has not ruled out.

    A Bernoulli likelihood ratio is convex in the reward, so this holds for any rewards in [0, 1].
    """
    wins, losses = jnp.maximum(wins, 1e-9), jnp.maximum(losses, 1e-9)

    def remainder(x: Array, shift: float) -> Array:
        """ln Gamma(x + shift) - x ln x + x, whose large terms cancel by hand."""
        large = x * jnp.log1p(shift / x) + (shift - 0.5) * jnp.log(x + shift) - shift
        return large + 0.5 * np.log(2 * np.pi) + stirling_error(x + shift)

    # How far the mixture's likelihood falls short of the maximum.
    shortfall = remainder(wins + losses, 1) - remainder(wins, 0.5) - remainder(losses, 0.5)
    depth = shortfall + 2 * gammaln(0.5) - jnp.log(miss)
    return jax.nn.sigmoid(jnp.log(wins / losses) + crossing(wins, losses, depth))


def weighted_lower_bounds(values: np.ndarray, miss: float) -> np.ndarray:
    """Lower bounds `[N]` that all hold, but with chance `miss`, on a mean in [0, 1].

    `values` are importance-weighted rewards: not negative, and with that mean given the past. Each
    bet gives an empirical Bernstein sequence (Waudby-Smith et al., 2022), and they share `miss`.
    Small bets suit long logs and large weights.
    """
    time, totals = np.arange(1, values.size + 1), np.cumsum(values)
    squares = np.cumsum((values - np.r_[0.5, np.minimum(totals / time, 1)[:-1]]) ** 2)
    least_penalty = np.full(values.size, np.inf)
    for bet in _BETS:
        penalty = ((-np.log1p(-bet) - bet) * squares + np.log(_BETS.size / miss)) / bet
        least_penalty = np.minimum(least_penalty, penalty)
    return np.maximum(0, (totals - least_penalty) / time)
