"""How the variance of rewards would change with their mean, and the intervals that follow.

A few rare events say little about their own variance. So an interval keeps each mean m whose error
is small beside the variance that it would have if m were true, as Wilson's does. Nothing here
depends on the rewards' sign, origin or unit.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import special

from bayesbandit.core.component import UNPREPARED, Leaf

_BORROWED_EVENTS = 300
_ROWS_TO_SHOW_TWO_VALUES = 10


class Quadratic(NamedTuple):
    """constant + slope m + curve m^2."""

    constant: Leaf
    slope: Leaf
    curve: Leaf

    def about(self, centre: Any) -> "Quadratic":
        """The same function, of m - centre."""
        value = self.constant + centre * (self.slope + centre * self.curve)
        return Quadratic(value, self.slope + 2 * centre * self.curve, self.curve)


class Spread(NamedTuple):
    """What a log shows of each arm's rewards, as measured from `origin`.

    Attributes
    ----------
    limits
        The rewards' two values, if they have only two.
    below, above
        If they have two values or one usual one: the variance `[K]`, for means under and over the
        estimate. Otherwise None.
    skew
        For other rewards, how fast the variance grows with the mean `[K]`.
    freedom
        The degrees of freedom `[K]` of the variance.
    """

    origin: float
    freedom: np.ndarray
    limits: tuple[float, float] | None = None
    below: Quadratic | None = None
    above: Quadratic | None = None
    skew: np.ndarray = UNPREPARED

    def factor(self, level: float) -> np.ndarray:
        """Student's quantile `[K]` for a two-sided interval."""
        return special.stdtrit(self.freedom, (1 + level) / 2)

    def reaches(
        self, arms: Any, mean: Any, variance: Any, noise: Any, drift: Quadratic
    ) -> tuple[np.ndarray, np.ndarray]:
        """How far below and above `mean` lie the m with (m - mean)^2 = noise var(m) + drift.

        `drift` is a function of m - mean. `variance` is as measured, for rewards of many values.
        """

        def reach(own: Quadratic | None, sign: int) -> np.ndarray:
            if own is None:
                near = Quadratic(variance, self.skew[arms], 0)
            else:
                near = Quadratic(*(part[arms] for part in own)).about(mean)
            a = 1 - noise * near.curve - drift.curve
            b = sign * (noise * near.slope + drift.slope) / 2
            c = noise * near.constant + drift.constant
            return np.where(a > 0, (b + np.sqrt(np.maximum(b * b + a * c, 0))) / a, np.inf).clip(0)

        return reach(self.below, -1), reach(self.above, 1)


def spread(arm: np.ndarray, reward: np.ndarray, arms: int) -> Spread:
    count, usual = np.bincount(arm, minlength=arms), usual_value(reward)
    if (limits := two_values(reward)) is not None:
        origin = float(reward[0]) if usual is None else usual
        variance = Quadratic(*np.outer([0, sum(limits) - 2 * origin, -1], np.ones(arms)))
        return Spread(origin, np.full(arms, np.inf), limits, variance, variance)
    if usual is None:
        origin = float(reward[0])
        means = np.bincount(arm, reward - origin, arms) / np.maximum(count, 1)
        errors = reward - origin - means[arm]
        sizes = np.bincount(arm, abs(errors), arms)
        # Exact for two values, and 0 for symmetric noise.
        skew = 2 * np.bincount(arm, errors * abs(errors), arms) / np.where(sizes > 0, sizes, 1)
        return Spread(origin, count - 1.0, skew=skew)

    # As for revenue: another mean comes from more or fewer events of the sizes that were seen.
    is_event = reward != usual
    arm, events = arm[is_event], reward[is_event] - usual
    (up, up_mean), (down, down_mean) = (_events(arm, sign * events, count) for sign in (1, -1))
    curve = -np.ones(arms)
    rising = Quadratic((up + down) * down_mean, up, curve)
    falling = Quadratic((up + down) * up_mean, -down, curve)
    freedom = np.maximum(np.bincount(arm, minlength=arms), 2.0) if events.size else curve * np.nan
    below, above = falling if down.any() else rising, rising if up.any() else falling
    return Spread(usual, freedom, None, below, above)


def two_values(reward: np.ndarray) -> tuple[float, float] | None:
    """The least and greatest reward, if there seem to be no others."""
    if ((reward == 0) | (reward == 1)).all():
        return 0.0, 1.0
    low, high = float(reward.min()), float(reward.max())
    is_shown = low < high and reward.size >= _ROWS_TO_SHOW_TWO_VALUES
    return (low, high) if is_shown and ((reward == low) | (reward == high)).all() else None


def usual_value(reward: np.ndarray) -> float | None:
    """The value of most rewards, if there is one."""
    middle = float(np.partition(reward, reward.size // 2)[reward.size // 2])
    return middle if 2 * np.count_nonzero(reward == middle) > reward.size else None


def _events(
    arm: np.ndarray, events: np.ndarray, count: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For the positive events: each arm's sum of squares over their sum, and its mean of them.

    An arm that has missed the largest events looks both poor and quiet, so it borrows from all.
    """
    events = np.maximum(events, 0)
    number, first, second = (
        np.bincount(arm, v, count.size) for v in (events > 0, events, events**2)
    )
    size = second / np.where(first > 0, first, 1)
    pooled = second.sum() / first.sum() if first.any() else 0
    shared = size + (pooled - size) * _BORROWED_EVENTS / (number + _BORROWED_EVENTS)
    return np.maximum(size, shared), first / np.maximum(count, 1)
