"""Simulation-based calibration: where the truth ranks among a posterior's draws."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import pandas as pd
from jax import Array

from bayesbandit.backend import lanes, threefry
from bayesbandit.backend.progress import Progress
from bayesbandit.data import checks
from bayesbandit.inference.history import Columns
from bayesbandit.models.binding import Binding
from bayesbandit.models.observations import Observed
from bayesbandit.models.posterior import Posterior
from bayesbandit.tracing import Latents, ModelError, Program, axes
from bayesbandit.tracing.effects import misdrawn_sites

if TYPE_CHECKING:
    from matplotlib.axes import Axes

DRAWS = 99
_CUTS = np.arange(5, DRAWS + 1, 5)  # the ranks at which their distribution is checked
_CHANCES = _CUTS / (DRAWS + 1)
_FALSE_ALARMS = 0.05


class Calibration:
    """What `Model.check_calibration` returns.

    Attributes
    ----------
    ranks
        By replicate and quantity, how many of 99 posterior draws lie below the truth. If the
        posterior is right, every rank from 0 to 99 is equally likely.
    poor_fits
        How many of the fits would have given a `FitWarning`.
    """

    def __init__(self, ranks: pd.DataFrame, engine: str, poor_fits: int) -> None:
        self.ranks, self.engine, self.poor_fits = ranks, engine, poor_fits

    def summary(self) -> pd.DataFrame:
        """For each quantity: its `mean_rank`, which should be 49.5; how often the central 50% and
        90% intervals held the truth; and the `p_value` of even ranks.

        A right posterior has some quantity `flagged` in at most 5% of checks.
        """
        from scipy.stats import binom

        ranks, below = self.ranks, self._below
        tails = np.minimum(
            binom.cdf(below, len(ranks), _CHANCES), binom.sf(below - 1, len(ranks), _CHANCES)
        )
        p_value = np.minimum(2 * _CUTS.size * tails.min(axis=1), 1)
        columns = {
            "mean_rank": ranks.mean(),
            "coverage_50": ((ranks >= 25) & (ranks < 75)).mean(),
            "coverage_90": ((ranks >= 5) & (ranks < 95)).mean(),
            "p_value": p_value,
            "flagged": p_value < _FALSE_ALARMS / ranks.shape[1],
        }
        return pd.DataFrame(columns)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Plot how far each quantity's ranks stray from even, and the band that all should keep to.

        Draws that are too high give a hump. Draws that are too tight give a rise, then a dip.
        """
        from scipy.stats import binom

        from bayesbandit import plots

        replicates, quantities = self.ranks.shape
        band = binom.interval(1 - _FALSE_ALARMS / quantities / _CUTS.size, replicates, _CHANCES)
        excess = pd.DataFrame(self._below / replicates - _CHANCES, self.ranks.columns, _CHANCES)
        return plots.ranks(excess, np.array(band) / replicates - _CHANCES, self.summary(), ax)

    def __repr__(self) -> str:
        table = self.summary()
        flagged = list(table.index[table["flagged"]])
        verdict = f"miscalibrated in {checks.brief(flagged)}" if flagged else "nothing is flagged"
        poor = f", of which {self.poor_fits:,} were poor" if self.poor_fits else ""
        return f"Calibration of {self.engine}\n{len(self.ranks):,} fits{poor}: {verdict}\n{table}"

    @property
    def _below(self) -> np.ndarray:
        """How many ranks `[quantities, cuts]` lie below each cut."""
        return np.array([(self.ranks < cut).sum() for cut in _CUTS]).T


def check_calibration(
    binding: Binding,
    prior_for: Callable[[int], Posterior],
    arm: np.ndarray,
    x: np.ndarray | None,
    replicates: int,
    seed: int,
    progress: bool | None,
) -> Calibration:
    """Fit `prior_for(a seed)` to rewards drawn from the model at these rows, again and again."""
    program, rng = binding.program, np.random.default_rng(seed)
    program.require_proper("calibration draws each truth from the prior")
    if program.factors:
        raise ModelError(
            f"Site {program.factors[0]!r} adds a factor, scale or mask to the prior of "
            f"{program.source.name}, so no truth can be drawn from it. Write it as a distribution."
        )
    found: list[dict[str, np.ndarray]] = []
    poor_fits = 0
    bar = Progress(progress, "Calibrating", replicates, lambda: len(found))
    with lanes.settings(), closing(bar):
        for replicate in range(replicates):
            truth, data = _drawn(program, arm, x, threefry.key_words(seed, replicate))
            prior = prior_for(int(rng.integers(2**63)))
            samples, troubles = prior.draws_after(Observed.of(data))
            draws = jax.tree.map(_beside, truth, samples)
            values = jax.device_get(_quantities(program, draws, data))
            found.append({name: _rank(each[0], each[1:], rng) for name, each in values.items()})
            poor_fits += bool(troubles)
            bar.refresh()
        return Calibration(_table(binding, truth, found), prior.engine, poor_fits)


def _drawn(program: Program, arm: np.ndarray, x: Any, key: np.ndarray) -> tuple[Latents, Columns]:
    """A truth from the prior, and rewards from it."""
    truth, rewards, is_misdrawn = jax.device_get(_draw(program, arm, x, key))
    if is_misdrawn.any():
        raise ModelError(
            f"Site {program.likelihood_sites[is_misdrawn.argmax()]!r} of {program.source.name} "
            "draws rewards from another density than it fits, so it cannot be calibrated."
        )
    if not all(np.isfinite(values).all() for values in rewards.values()):
        raise ModelError(
            f"The prior of {program.source.name} is so vague that rewards drawn from it overflow. "
            "Calibrate with a tighter one."
        )
    return truth, Columns(arm, x, rewards)


@partial(lanes.jit, effort="some")
def _draw(program: Program, arm: Array, x: Array | None, key: Array) -> Any:
    latent_key, reward_key = threefry.split(threefry.wrap(key), (2,))
    truth = program.sample_prior(latent_key)
    rewards = program.by_site(program.sample_reward(reward_key, truth, arm, x))
    return truth, rewards, misdrawn_sites(program, truth, arm, x, rewards)


def _beside(truth: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """The truth, and then draws so far apart that they are nearly independent."""
    return np.concatenate([truth[None], samples[np.arange(DRAWS) * len(samples) // DRAWS]])


@partial(lanes.jit, effort="some")
def _quantities(program: Program, draws: Latents, data: Columns) -> dict[str, Array]:
    """The parameters, and the likelihood, without which even the prior would pass."""

    def of_draw(latents: Latents) -> dict[str, Array]:
        likelihood = program.log_likelihoods(latents, *data).sum()
        return axes.parameters(program, latents) | {"log_likelihood": likelihood}

    return jax.lax.map(of_draw, draws)


def _rank(truth: np.ndarray, draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Ties, as of a discrete latent, are broken at random."""
    return (draws < truth).sum(axis=0) + rng.integers((draws == truth).sum(axis=0) + 1)


def _table(binding: Binding, truth: Latents, found: list[dict[str, np.ndarray]]) -> pd.DataFrame:
    """A column for each entry of each quantity, named as in ArviZ."""
    dims, labels = axes.dimension_names(binding.program, truth)
    labels, columns = labels | {"arm": binding.labels}, {}
    for name, first in found[0].items():
        ranks = np.array([each[name] for each in found])
        for index in np.ndindex(np.shape(first)):
            named = zip(dims.get(name, ()), index, strict=True)
            entry = ", ".join(str(labels[dim][i] if dim in labels else i) for dim, i in named)
            columns[f"{name}[{entry}]" if index else name] = ranks[:, *index]
    return pd.DataFrame(columns).rename_axis(index="replicate", columns="quantity")
