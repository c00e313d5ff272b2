"""An environment whose means move."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesbandit.core import Context, Decision, Environment, Problem, Rows
from bayesbandit.core.component import UNPREPARED, Leaf
from bayesbandit.data import checks
from bayesbandit.envs.stationary import Bernoulli, Stationary, best_means

_LAST_ROUND = 10**9


class Drifting(Environment):
    """`Bernoulli` or `Gaussian` arms whose means change. Regret is against the current best.

    Parameters
    ----------
    to
        The new means, by the number of rounds after which they hold.
    base, every
        In place of `to`, a path for the first arm's mean, with an entry for `every` so many rounds.
        The last entry then stays. Bernoulli arms keep their ratios to the first arm, and Gaussian
        arms their differences from it.
    gradual
        Move in a straight line from each set of means to the next, and not all at once.

    Examples
    --------
    >>> from bayesbandit.envs import Bernoulli
    >>> swap = Drifting(Bernoulli([0.7, 0.3]), to={500: [0.3, 0.7]})
    >>> week = Drifting(Bernoulli([0.05, 0.051]), base=[0.05] * 5 + [0.08] * 2, every=10_000)
    """

    environment: Stationary
    rounds: np.ndarray
    stages: np.ndarray
    """The means `[stages, K]` from each of `rounds` after the first."""
    base: np.ndarray
    every: Leaf
    gradual: bool = eqx.field(static=True)
    description: Problem | None = eqx.field(static=True, repr=False)

    def __init__(
        self,
        environment: Any,
        to: Mapping[int, Any] | None = None,
        *,
        base: Any = None,
        every: int | None = None,
        gradual: bool = False,
    ) -> None:
        if not isinstance(environment, Stationary):
            raise TypeError(
                "environment must be envs.Bernoulli or envs.Gaussian, but it is "
                f"{checks.brief(environment)}."
            )
        if (to is None) == (base is None) or (base is None) != (every is None):
            raise TypeError("Give either to={round: means}, or both base=[...] and every=rounds.")
        self.environment, self.gradual = environment, bool(gradual)
        self.rounds = self.stages = self.base = self.every = UNPREPARED
        if to is None:
            self.base = _checked_path(base, environment)
            self.every = np.int32(checks.count("every", every, most=_LAST_ROUND))
            ends = [_moved(environment, mean) for mean in (self.base.min(), self.base.max())]
            worlds = [environment.replace(means=means) for means in ends]
        else:
            stages = _checked_stages(to, environment)
            self.rounds = np.array(sorted(stages), np.int32)
            self.stages = np.stack([stages[round].means for round in self.rounds[1:]])
            worlds = list(stages.values())
        ratio = max(world.problem().signal_to_noise for world in worlds)
        self.description = dataclasses.replace(environment.problem(), signal_to_noise=ratio)

    def problem(self) -> Problem:
        assert self.description is not None
        return self.description

    def prepare(self, replicates: int, rounds: int) -> Self:
        return self.replace(
            environment=self.environment.prepare(replicates, rounds), description=None
        )

    def reset(self, key: Array, replicate: Array) -> Self:
        return self.replace(environment=self.environment.reset(key, replicate))

    def means_in(self, round: Array) -> Array:
        if self.base is not None:
            step, last = round // self.every, len(self.base) - 1
            mean, following = (self.base[jnp.minimum(at, last)] for at in (step, step + 1))
            share = round % self.every / self.every if self.gradual else 0
            return _moved(self.environment, mean + share * (following - mean))
        stage = (self.rounds[1:] <= round).sum()
        means = jnp.where(stage == 0, self.environment.means, self.stages[stage - 1])
        if self.gradual:
            following = jnp.minimum(stage + 1, len(self.stages))
            start, end = self.rounds[stage], self.rounds[following]
            share = (round - start) / jnp.maximum(end - start, 1)
            means += jnp.where(end > start, share, 0) * (self.stages[following - 1] - means)
        return means

    def step(
        self, key: Array, context: Context, decision: Decision
    ) -> tuple[Self, Rows, dict[str, Array]]:
        means = self.means_in(context.round)
        now = self.environment.replace(means=means, best=best_means(means, self.environment.space))
        return self, *now.step(key, context, decision)[1:]


def _moved(environment: Stationary, base: Any) -> Any:
    """The means, when the first arm's is `base`."""
    means, first = environment.means, environment.means[..., :1]
    return base * (means / first) if isinstance(environment, Bernoulli) else base + (means - first)


def _checked_path(base: Any, environment: Stationary) -> np.ndarray:
    path = checks.array("base", base, **environment.limits)
    if path.ndim != 1 or not path.size:
        raise ValueError(f"base must be a list of means, but it has shape {path.shape}.")
    if isinstance(environment, Bernoulli):
        if not environment.means[..., 0].all():
            raise ValueError("With base=, the first arm's rate must be above 0.")
        if (highest := _moved(environment, path.max()).max()) > 1:
            raise ValueError(
                f"base[{path.argmax()}] is {path.max():g}, which gives the best arm a rate of "
                f"{highest:g}. Lower it, or bring the arms' rates closer."
            )
    return path


def _checked_stages(to: Any, environment: Stationary) -> dict[int, Stationary]:
    if not isinstance(to, Mapping) or not to:
        raise TypeError(
            "to must be a dict of means by round, such as {500: [0.3, 0.7]}. For a path of base "
            "rates, use base= and every=."
        )
    stages = {0: environment} | {
        checks.count("each round in to", round, most=_LAST_ROUND): environment.with_means(means)
        for round, means in to.items()
    }
    if any(stage.means.ndim > 1 for round, stage in stages.items() if round):
        raise ValueError("Each entry in to must have one mean for each arm.")
    return stages
