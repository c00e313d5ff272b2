"""Totals of rewards, and the weighted rows that have the same likelihood."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpyro.distributions as dist

from bayesbandit.core import Support
from bayesbandit.data import labelling, tables
from bayesbandit.data.labelling import Labels
from bayesbandit.models.binding import Binding

_COUNT = Support(0, 1e15, integer=True)
_POOLED_FROM = 8  # rows for each arm
_LINEAR_IN_COUNTS = (
    dist.BernoulliProbs,
    dist.BernoulliLogits,
    dist.Poisson,
    dist.BinomialProbs,
    dist.BinomialLogits,
)


def in_order(given: dict[str, Any], arm: np.ndarray, labels: Labels) -> dict[str, Any]:
    """The totals, with any that are a dict by label in the order of the rows' arms."""
    by_arm = {name: values for name, values in given.items() if isinstance(values, Mapping)}
    listed = tuple(labels[position] for position in arm) if by_arm else ()
    return given | {name: labelling.aligned(name, v, listed) for name, v in by_arm.items()}


def check_one_part(sites: Sequence[str]) -> None:
    if len(sites) > 1:
        raise ValueError("Totals cannot stand for rewards with several parts. Give single rows.")


def read(given: dict[str, Any], support: Support) -> dict[str, np.ndarray]:
    """The `count`, `reward` and `variance` of new rows, and which given `row` each comes from."""
    tables.check_lengths(given)
    if given.keys() == {"trials", "successes"}:
        trials, wins = (
            tables.numbers(name, given[name], _COUNT) for name in ("trials", "successes")
        )
        if (wins > trials).any():
            bad = (wins > trials).argmax()
            raise ValueError(
                f"successes must be at most trials, but row {bad} has {wins[bad]:g} of "
                f"{trials[bad]:g}."
            )
        if not support.contains(np.array([0.0, 1.0])).all():
            raise ValueError(
                f"Rewards must be {support}, so give count= and mean=, not successes=."
            )
        count, row = np.c_[wins, trials - wins].ravel(), np.arange(trials.size).repeat(2)
        mean, variance = np.tile([1.0, 0.0], trials.size), np.zeros(count.size)
    elif given.keys() in ({"count", "mean"}, {"count", "mean", "variance"}):
        count = tables.numbers("count", given["count"], _COUNT)
        mean = tables.numbers("mean", given["mean"], Support(support.low, support.high), count > 0)
        # The sum of whole numbers is whole, if the mean was not rounded to under two decimals.
        if (
            support.integer
            and (bad := abs(count * mean - np.rint(count * mean)) > 0.005 * count).any()
        ):
            raise ValueError(
                f"Rewards are {support}, so {count[bad][0]:g} of them cannot have the mean "
                f"{mean[bad][0]:g} in row {bad.argmax()}. Correct it."
            )
        variance, row = np.full(count.size, np.nan), np.arange(count.size)
        if "variance" in given:
            variance = tables.numbers("variance", given["variance"], Support(0), count > 1)
        # A variance of 0 says that every reward was the mean.
        variance = np.where(count == 1, 0, variance)
        variance[(variance == 0) & ~support.contains(mean)] = np.nan
    else:
        raise TypeError(
            "Give rewards, or trials= and successes=, or count=, mean= and variance=, but "
            f"the call was given {' and '.join(given) or 'none of them'}."
        )
    columns = {"count": count, "reward": mean[:, None], "variance": variance, "row": row}
    return {name: values[count > 0] for name, values in columns.items()}


def pooled(rows: np.ndarray, binding: Binding | None) -> np.ndarray:
    """Many Normal rewards as each arm's totals, so that refits do not slow down with them."""
    if binding is None or binding.program.x_shape is not None or binding.program.has_masks:
        return rows
    is_single = rows["count"] == 1
    _, first, arm, count = np.unique(rows["arm"][is_single], True, True, True)
    if count.sum() <= _POOLED_FROM * count.size or binding.likelihood is not dist.Normal:
        return rows
    totals, reward = rows[is_single][first], rows["reward"][is_single, 0]
    mean = np.bincount(arm, reward) / count
    totals["count"], totals["reward"][:, 0] = count, mean
    totals["variance"] = np.bincount(arm, (reward - mean[arm]) ** 2) / np.maximum(count - 1, 1)
    return np.concatenate([rows[~is_single], totals])


def as_pulls(rows: np.ndarray, binding: Binding | None) -> np.ndarray:
    """Replace each row of a count, mean and variance by two with the same sufficient statistics."""
    if not rows["variance"].any():
        return rows
    spread = rows["variance"] != 0
    low, high = rows[spread], rows[spread]
    count, mean = rows["count"][spread], rows["reward"][spread, 0]
    likelihood = dist.Normal if binding is None else binding.likelihood
    share: Any = 0.5
    if likelihood in _LINEAR_IN_COUNTS:
        low["reward"][:, 0], high["reward"][:, 0] = np.floor(mean), np.ceil(mean)
        share = mean - np.floor(mean)
    elif likelihood is dist.Normal and not (binding and binding.has_known_noise):
        if np.isnan(low["variance"]).any():
            raise ValueError("These totals need variance=, since the noise is to be estimated.")
        sd = np.sqrt(low["variance"] * (1 - 1 / count))
        low["reward"][:, 0], high["reward"][:, 0] = mean - sd, mean + sd
    elif likelihood not in (dist.Normal, dist.Exponential):
        raise ValueError(
            "A count, mean and variance do not determine this model's likelihood. They do for "
            "Normal, Poisson, Exponential, Bernoulli and Binomial rewards. Give single rows."
        )
    low["count"], high["count"] = count * (1 - share), count * share
    pulls = np.concatenate([rows[~spread], low, high])
    pulls = pulls[pulls["count"] > 0]
    return pulls[pulls["id"].argsort(kind="stable")]
