"""Notice rewards that lie far outside what a ready-made model's hyperparameters allow.

Each check compares a statistic with its exact distribution under the prior, and proposes
hyperparameters on the rewards' own scale.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import special

from bayesbandit.core.component import Leaf
from bayesbandit.data import checks
from bayesbandit.inference import FitWarning
from bayesbandit.tracing import ModelError

# The prior's tail beyond any one arm, times the number of arms; beyond most arms, while they have
# few rewards to outweigh it; and a heavy tail beyond every arm.
_FAR_FOR_ONE, _FAR_FOR_MOST, _FAR_FOR_ALL, _FEW = 1e-9, 5e-5, 5e-3, 100
_CERTAIN = 1e-6
_NOISIER, _FINER = 2, 100  # times the noise that was assumed
_FEWEST_FINE_ROWS, _FEWEST_FOR_NOISE = 30, 5
_MOST_GROUPS, _MOST_CELLS = 32, 2**20


class Default(int):
    """A hyperparameter that the user left alone."""


ZERO, ONE = Default(0), Default(1)


class Sample(NamedTuple):
    """Rows `[N]`, each the mean of `count` rewards whose sample `variance` may be NaN."""

    arm: np.ndarray
    reward: np.ndarray
    x: Any = None
    count: Leaf = 1.0
    variance: np.ndarray | float = 0.0


class Misfit(NamedTuple):
    """What is amiss, which hyperparameters are to blame, and better values for all of them."""

    reason: str
    blamed: set[str]
    better: dict[str, float]


class Conflict(NamedTuple):
    """A model or policy as it was `written`, why the rewards contradict it, and a `better` call."""

    written: str
    reason: str
    better: str
    is_default: bool

    def report(self, template: str = "{}.") -> None:
        """Raise if a default is to blame, and otherwise warn. `template` shows where to use it."""
        facts = f"{self.written} does not suit these rewards: {self.reason}."
        advice = template.format(self.better)
        if self.is_default:
            raise ModelError(f"{facts} Its defaults are for rewards of about 1. Write {advice}")
        checks.warn(f"{facts} If that is not meant, write {advice}", FitWarning)


class Schedule(NamedTuple):
    """When to look at all the rewards again, so that looking costs little for each.

    It is due once they have doubled in number or in size.
    """

    seen: float = 0
    largest: float = 0
    is_due: bool = False
    seen_then: float = 0
    largest_then: float = 0

    def after(self, rewards: np.ndarray, count: float) -> "Schedule":
        seen, largest = self.seen + count, max(self.largest, np.abs(rewards).max(initial=0))
        has_grown = seen >= 2 * self.seen_then or largest > 2 * self.largest_then
        return self._replace(seen=seen, largest=largest, is_due=self.is_due or has_grown)

    def done(self) -> "Schedule":
        return Schedule(self.seen, self.largest, False, self.seen, self.largest)


class ArmTotals(NamedTuple):
    """For each arm that has rewards: its index, their number and mean, and their squared
    deviations with the degrees of freedom of those.
    """

    arm: np.ndarray
    size: np.ndarray
    mean: np.ndarray
    squares: np.ndarray
    freedom: np.ndarray

    @classmethod
    def of(cls, sample: Sample) -> "ArmTotals":
        arm, reward = sample.arm, sample.reward
        count = np.broadcast_to(sample.count, arm.shape)
        size = np.bincount(arm, count)
        mean = np.bincount(arm, count * reward) / np.where(size > 0, size, 1)
        is_known = np.isfinite(sample.variance)
        within = np.where(is_known, sample.variance, 0) * (count - 1)
        squares = np.bincount(arm, count * (reward - mean[arm]) ** 2 + within)
        freedom = np.maximum(np.bincount(arm, 1 + is_known * (count - 1)) - 1, 0)
        seen = np.flatnonzero(size)
        return cls(seen, size[seen], mean[seen], squares[seen], freedom[seen])

    @property
    def centre(self) -> float:
        return float(np.average(self.mean, weights=self.size))

    @property
    def between(self) -> float:
        """The furthest that an arm's mean lies from the centre."""
        return float(np.abs(self.mean - self.centre).max())

    @property
    def noise(self) -> float:
        """The pooled sd; or the rewards' size, while that is unknown."""
        pooled = np.sqrt(self.squares.sum() / max(self.freedom.sum(), 1))
        return float(pooled or max(self.between, abs(self.centre)) or 1)

    def is_finer_than(self, noise: Any) -> bool:
        """Whether the rewards vary, but by so little that they would teach nearly nothing."""
        size = self.size.sum()
        variance = (self.squares.sum() + self.size @ (self.mean - self.centre) ** 2) / size
        varies = variance > 1e-20 * self.centre**2 and self.freedom.sum() >= _FEWEST_FINE_ROWS
        return bool(varies and variance < (np.min(noise) / _FINER) ** 2)

    def describe(self, tails: np.ndarray) -> str:
        furthest = self.mean[tails.argmin()]
        return f"an arm's average is {furthest:.3g}, which the prior all but rules out"

    @property
    def caveat(self) -> str:
        if self.squares.sum() > 0 and self.freedom.sum() >= _FEWEST_FOR_NOISE:
            return ""
        return " (they do not yet show their noise, so check the guess at it below)"


def is_noisier(squares: Any, freedom: Any) -> bool:
    """Whether squared deviations, in units of the assumed noise, show it to be far too small."""
    squares, freedom = np.append(squares, np.sum(squares)), np.append(freedom, np.sum(freedom))
    tails = special.chdtrc(freedom[freedom > 0], squares[freedom > 0] / _NOISIER**2)
    return bool((tails * tails.size < _CERTAIN).any())


def rounded(value: float, scale: float | None = None) -> float:
    """To the second digit of `scale`, which is the value itself by default."""
    return round(float(value), 1 - int(np.floor(np.log10(scale or abs(value) or 1))))


def normal_normal(sample: Sample, mean: Any, sd: Any, noise: Any) -> Misfit | None:
    arms = ArmTotals.of(sample)
    mean, sd, noise = (values[arms.arm] for values in (mean, sd, noise))
    spread = rounded(max(arms.noise, 2 * arms.between))
    better = {"mean": rounded(arms.centre, spread), "sd": spread, "noise": rounded(arms.noise)}
    errors = np.maximum(noise**2, arms.squares / np.maximum(arms.freedom, 1)) / arms.size
    tails = special.ndtr(-np.abs(arms.mean - mean) / np.sqrt(sd**2 + errors))
    is_noise_wrong = is_noisier(arms.squares / noise**2, arms.freedom) or arms.is_finer_than(noise)
    location = arms.describe(tails) + arms.caveat if _is_far(tails, arms.size) else None
    return _finding(location, {"mean", "sd"}, is_noise_wrong and arms.noise, {"noise"}, better)


def normal_inverse_gamma(
    sample: Sample, mean: Any, kappa: Any, alpha: Any, beta: Any
) -> Misfit | None:
    arms = ArmTotals.of(sample)
    mean, kappa, alpha, beta = (values[arms.arm] for values in (mean, kappa, alpha, beta))
    better = {
        "mean": rounded(arms.centre, arms.noise),
        "kappa": rounded((arms.noise / max(arms.noise, 2 * arms.between)) ** 2),
        "alpha": 1.0,
        "beta": rounded(arms.noise**2 * alpha.mean()),
    }
    scale = np.sqrt(beta / alpha * (1 / kappa + 1 / arms.size))
    tails = special.stdtr(2 * alpha, -np.abs(arms.mean - mean) / scale)
    freedom = np.maximum(arms.freedom, 1)
    noise_tails = special.fdtrc(freedom, 2 * alpha, arms.squares / freedom * alpha / beta)
    least_noise = np.sqrt(beta / (alpha + 1))  # the prior's mode
    is_noise_wrong = _is_far(noise_tails, arms.size, is_heavy=True) or arms.is_finer_than(
        least_noise
    )
    location = (
        arms.describe(tails) + arms.caveat if _is_far(tails, arms.size, is_heavy=True) else None
    )
    # Both tails widen with beta, and kappa alone is seldom the cause.
    return _finding(location, {"mean", "beta"}, is_noise_wrong and arms.noise, {"beta"}, better)


def gamma_poisson(sample: Sample, alpha: Any, beta: Any) -> Misfit | None:
    arms = ArmTotals.of(sample)
    alpha, beta, total = alpha[arms.arm], beta[arms.arm], arms.size * arms.mean
    # The total is negative binomial. A prior that peaks at 0 allows any low rate.
    chance = beta / (beta + arms.size)
    below = np.where(alpha > 1, special.betainc(alpha, total + 1, chance), 1)
    above = np.where(total > 0, special.betainc(np.maximum(total, 1e-9), alpha, 1 - chance), 1)
    if not _is_far(tails := np.minimum(below, above), arms.size):
        return None
    better = {"alpha": 1.0, "beta": rounded(1 / max(arms.mean.max(), 1 / arms.size.sum()))}
    return Misfit(arms.describe(tails), {"alpha", "beta"}, better)


def gamma_exponential(sample: Sample, alpha: Any, beta: Any) -> Misfit | None:
    arms = ArmTotals.of(sample)
    alpha, beta, total = alpha[arms.arm], beta[arms.arm], arms.size * arms.mean
    # total / (total + beta) is Beta(size, alpha). Only its upper tail is heavy.
    below = np.where(total > 0, special.betainc(arms.size, alpha, total / (total + beta)), 1)
    above = special.betainc(alpha, arms.size, beta / (total + beta))
    if not (_is_far(below, arms.size) or _is_far(above, arms.size, is_heavy=True)):
        return None
    better = {"alpha": 1.0, "beta": rounded(arms.mean[arms.mean > 0].min())}
    return Misfit(arms.describe(np.minimum(below, above)), {"alpha", "beta"}, better)


def linear_gaussian(sample: Sample, sd: Any, noise: Any, intercept_sd: Any = None) -> Misfit | None:
    fit, arms = _Regressed.of(sample, sd, intercept_sd), ArmTotals.of(sample)
    has_residuals = fit.freedom and fit.squares > 1e-20 * (sample.reward**2).sum()
    found = np.sqrt(fit.squares / fit.freedom) if has_residuals else None
    is_noise_wrong = is_noisier(fit.squares / noise**2, fit.freedom) or arms.is_finer_than(noise)
    better_noise = found or (noise if fit.freedom else np.sqrt(np.mean(sample.reward**2)))
    better = {"sd": fit.better_sd(found or noise, sd), "noise": rounded(better_noise)}
    location = fit.reason(max(noise, found or 0))
    return _finding(location, {"sd"}, is_noise_wrong and better_noise, {"noise"}, better)


def logistic(sample: Sample, sd: Any, intercept_sd: Any = None) -> Misfit | None:
    """The linear check, on one step of Newton's method from the overall rate."""
    count = np.broadcast_to(sample.count, sample.arm.shape)
    rate = (count @ sample.reward + 1) / (count.sum() + 2)
    noise = 1 / np.sqrt(rate * (1 - rate))
    working = special.logit(rate) + (sample.reward - rate) * noise**2
    fit = _Regressed.of(sample._replace(reward=working), sd, intercept_sd)
    # Rare successes are far from Normal, so the noise is taken to be twice as large.
    return _finding(fit.reason(2 * noise), {"sd"}, False, set(), {"sd": fit.better_sd(noise, sd)})


class _Regressed(NamedTuple):
    """The rewards along the design's principal directions, and what is left over.

    Under the prior, each of `parts` is Normal with variance `gains ** 2 + noise ** 2`.
    """

    parts: np.ndarray
    gains: np.ndarray
    sizes: np.ndarray
    squares: float
    freedom: float

    @classmethod
    def of(cls, sample: Sample, sd: np.ndarray, intercept_sd: Any) -> "_Regressed":
        count = np.broadcast_to(sample.count, sample.arm.shape)
        group = sample.arm if sd.ndim == 2 else np.zeros_like(sample.arm)
        sd = np.atleast_2d(sd) if intercept_sd is None else np.c_[np.atleast_2d(sd), intercept_sd]
        sizes, most = np.bincount(group), max(_MOST_CELLS // sd.size, 4 * sd.shape[1])
        parts, gains, counted, squares, freedom = [], [], [], 0.0, 0.0
        for chosen in np.argsort(-sizes)[: min(_MOST_GROUPS, np.count_nonzero(sizes))]:
            rows = np.flatnonzero(group == chosen)[:: -(-sizes[chosen] // most)]
            x, root = sample.x[rows].reshape(rows.size, -1), np.sqrt(count[rows])
            x = x if intercept_sd is None else np.c_[x, np.ones(rows.size)]
            directions, gain, _ = np.linalg.svd(root[:, None] * x * sd[chosen], full_matrices=False)
            is_real = gain > 1e-12 * gain.max()
            directions, reward = directions[:, is_real], root * sample.reward[rows]
            parts.append(reward @ directions)
            gains.append(gain[is_real])
            counted.append(np.full(is_real.sum(), count[rows].sum()))
            squares += ((reward - directions @ parts[-1]) ** 2).sum()
            freedom += rows.size - is_real.sum()
            within = np.broadcast_to(sample.variance, count.shape)[rows] * (count[rows] - 1)
            squares += np.nansum(within)
            freedom += np.isfinite(within) @ (count[rows] - 1)
        return cls(
            np.concatenate(parts),
            np.concatenate(gains),
            np.concatenate(counted),
            squares,
            max(freedom, 0),
        )

    def reason(self, noise: float) -> str | None:
        tails = special.ndtr(-np.abs(self.parts) / np.hypot(self.gains, noise))
        is_far = _is_far(tails, self.sizes)
        return "they need weights that the prior all but rules out" if is_far else None

    def better_sd(self, noise: float, sd: np.ndarray) -> float:
        """The largest weight that the rewards clearly need, or one whose prior is worth one row."""
        needed = (np.abs(self.parts) - 4 * noise) / self.gains
        worth_a_row = np.median(noise * np.sqrt(self.sizes) / self.gains) if self.gains.size else 1
        return rounded(sd.max() * needed.max(initial=worth_a_row))


def _is_far(tails: np.ndarray, sizes: np.ndarray, is_heavy: bool = False) -> bool:
    """Whether arms with this many rewards lie far out in the prior's `tails`."""
    is_one_far = (tails * tails.size < _FAR_FOR_ONE).any()
    are_most_far = 2 * np.count_nonzero((tails < _FAR_FOR_MOST) & (sizes < _FEW)) > tails.size
    are_all_far = is_heavy and tails.size > 1 and (tails < _FAR_FOR_ALL).all()
    return bool(is_one_far or are_most_far or are_all_far)


def _finding(
    location: str | None,
    locators: set[str],
    noise: float,
    scalers: set[str],
    better: dict[str, float],
) -> Misfit | None:
    """From the reason why the rewards' location is amiss, and their sd if that is."""
    reasons, blamed = [], set()
    if location:
        reasons.append(location)
        blamed |= locators
    if noise:
        reasons.append(f"their noise has an sd of about {rounded(noise):g}")
        blamed |= scalers
    return Misfit(", and ".join(reasons), blamed, better) if reasons else None
