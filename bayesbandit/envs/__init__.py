"""Environments to simulate against. A `Model` makes one too, with `Model.environment`."""

from bayesbandit.envs.changing import Delayed, Drifting
from bayesbandit.envs.classification import Classification
from bayesbandit.envs.games import MatrixGame
from bayesbandit.envs.linear import Linear
from bayesbandit.envs.stationary import Bernoulli, Gaussian, regret_metrics

__all__ = [
    "Bernoulli",
    "Classification",
    "Delayed",
    "Drifting",
    "Gaussian",
    "Linear",
    "MatrixGame",
    "regret_metrics",
]
