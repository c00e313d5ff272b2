"""What the engines have in common: each refreshes a cloud of weighted draws."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from bayesbandit import random
from bayesbandit.backend.lanes import over_particles
from bayesbandit.core import Component
from bayesbandit.data import checks
from bayesbandit.inference.target import Target
from bayesbandit.tracing.coordinates import Coordinates, Frame

MOST_DRAWS = 1_000_000


class FitWarning(UserWarning):
    """An approximate posterior may be wrong, even after extra work."""


class Cloud(NamedTuple):
    """Unconstrained `positions[D, P]`, with `log_weights[P]` whose largest is 0."""

    positions: Array
    log_weights: Array

    @classmethod
    def even(cls, positions: Array) -> "Cloud":
        return cls(positions, jnp.zeros(positions.shape[-1]))

    def reweighted(self, gain: Array) -> "Cloud":
        log_weights = self.log_weights + gain
        return Cloud(self.positions, log_weights - log_weights.max())

    @property
    def weights(self) -> Array:
        weights = jnp.exp(self.log_weights)
        return weights / weights.sum()

    @property
    def effective_share(self) -> Array:
        """The effective sample size, over the number of draws."""
        weights = jnp.exp(self.log_weights)
        return weights.sum() ** 2 / ((weights * weights).sum() * weights.size)

    def pick(self, levels: Array) -> Array:
        """The indices of the draws at the given quantiles of the weights."""
        below = jnp.cumsum(jnp.exp(self.log_weights))
        method = "compare_all" if levels.ndim == 0 else "scan"
        return jnp.searchsorted(below[:-1], levels * below[-1], method=method)

    def resampled(self, key: Array) -> Array:
        """Indices `[P]` by systematic resampling."""
        size = self.log_weights.size
        return self.pick((jnp.arange(size) + random.uniform(key)) / size)


class Unabsorbed(NamedTuple):
    """What a cloud does not yet reflect.

    `target` holds the new rows alone, and `gain[P]` is their log likelihood at each draw.
    `demanded` asks for a refresh even where the weights would do.
    """

    target: Target
    gain: Array
    demanded: Array


class Fit(NamedTuple):
    """A refreshed cloud, the engine's next state, and whether each of its `troubles` remains."""

    cloud: Cloud
    state: Any
    troubles: dict[str, Array]


class Refit(NamedTuple):
    """A refit as a loop, which either compiled code or Python can drive.

    It takes a `step` from the `first` state while that `is_unfinished`. `progress` is a guess at
    the share that is done.
    """

    first: Any
    is_unfinished: Callable[[Any], Array]
    step: Callable[[Any], Any]
    result: Callable[[Any], Fit]
    progress: Callable[[Any], Array]

    def run(self) -> Fit:
        return self.result(jax.lax.while_loop(self.is_unfinished, self.step, self.first))


class Engine(Component):
    """A way to refresh a cloud once new rows have thinned its effective sample size."""

    draws: eqx.AbstractVar[int | None]
    refit_below: eqx.AbstractVar[float]
    refit_every: eqx.AbstractVar[int | None]
    troubles: eqx.AbstractClassVar[dict[str, str]]
    """What can go wrong, with advice for each."""
    benefits_from_instalments: ClassVar[bool] = False

    @abstractmethod
    def sized(self, dimension: int, thorough: bool) -> Self:
        """Fill in the default sizes: `thorough` for a fit to report, otherwise for a simulation."""

    @abstractmethod
    def start(self, coordinates: Coordinates, key: Array, cloud: Cloud) -> Any:
        """The engine's first state, given draws from the prior."""

    @abstractmethod
    def refit(
        self, key: Array, state: Any, target: Target, cloud: Cloud, news: Unabsorbed
    ) -> Refit:
        """How to draw from `target`, given a cloud that reflects all of it but the `news`."""

    def statistics(self, state: Any) -> dict[str, Array]:
        """Sampler statistics `[P]` for the last refit's draws, under ArviZ's names."""
        return {}

    def count_chains(self) -> int:
        """How many chains to present the draws as. Only separate runs can vouch for each other."""
        return 1


def checked_draws(name: str, value: Any) -> int | None:
    return None if value is None else checks.count(name, value, least=16, most=MOST_DRAWS)


def checked_schedule(refit_below: Any, refit_every: Any) -> tuple[float, int | None]:
    share = checks.number("refit_below", refit_below, above=0, least=0, most=1)
    return share, None if refit_every is None else checks.count("refit_every", refit_every)


def non_centred(coordinates: Coordinates, positions: Array) -> Array:
    """Plain positions `[D, P]` in non-centred coordinates."""
    frame = Frame.non_centred(coordinates.size)
    return over_particles(lambda position: coordinates.at(position, frame).framed, positions)


def centred(coordinates: Coordinates, framed: Array) -> Array:
    """The reverse of `non_centred`."""
    frame = Frame.non_centred(coordinates.size)
    return over_particles(lambda vector: coordinates.at_framed(vector, frame).position, framed)


def robust_spread(positions: Array) -> tuple[Array, Array]:
    """A centre and a scale `[D]` that heavy tails do not disturb."""
    low, middle, high = jnp.nanquantile(positions, jnp.array([0.16, 0.5, 0.84]), axis=1)
    return middle, jnp.where(high > low, (high - low) / 2, 1)


def likeliest(cloud: Cloud, news: Unabsorbed, count: int) -> Array:
    """The indices of the draws that the news favours most, from which to start a search."""
    return jax.lax.top_k(cloud.log_weights + news.gain, count)[1]
