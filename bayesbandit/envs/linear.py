"""Rewards that are linear in random features."""

import math
from typing import Any, Self

import equinox as eqx
from jax import Array

from bayesbandit import random
from bayesbandit.core import Context, Decision, Environment, Problem, Rows, Space
from bayesbandit.core.component import Leaf
from bayesbandit.data import checks, labelling
from bayesbandit.data.labelling import Labels
from bayesbandit.envs.stationary import best_means, prepared_space, regret_metrics

_LARGE_MEAN = 4.0  # means are about standard normal


class Linear(Environment):
    """Each round, every arm gets fresh N(0, I / dim) features x, and pays x . weights plus noise.

    The weights are drawn from N(0, I) for each replicate, and shared by the arms.

    Parameters
    ----------
    arms
        The number of arms, or their labels.
    dim
        The number of features.
    sd
        The standard deviation of the noise.
    """

    sd: float
    space: Space
    weights: Leaf = eqx.field(repr=False)
    dim: int = eqx.field(static=True)
    labels: Labels = eqx.field(static=True)

    def __init__(self, arms: Any, dim: int, sd: float = 1.0, *, space: Space | None = None) -> None:
        self.labels, self.dim = labelling.labels(arms), checks.count("dim", dim, most=100_000)
        self.sd = checks.number("sd", sd, least=0)
        self.space, self.weights = prepared_space(space, self.labels), None

    def problem(self) -> Problem:
        ratio = _LARGE_MEAN / self.sd if self.sd else math.inf
        return Problem(self.labels, self.space, signal_to_noise=ratio, x_shape=(self.dim,))

    def prepare(self, replicates: int, rounds: int) -> Self:
        return self.replace(labels=())

    def reset(self, key: Array, replicate: Array) -> Self:
        return self.replace(weights=random.normal(key, (self.dim,)))

    def features(self, key: Array, round: Array) -> Array:
        return random.normal(key, (self.space.arms, self.dim)) * self.dim**-0.5

    def step(
        self, key: Array, context: Context, decision: Decision
    ) -> tuple[Self, Rows, dict[str, Array]]:
        means = (self.weights * context.x).sum(axis=1)
        reward = means[decision.arm] + self.sd * random.normal(key, decision.arm.shape)
        metrics = regret_metrics(means, decision.arm, best_means(means, self.space))
        return self, Rows.answering(context, decision, reward), metrics
