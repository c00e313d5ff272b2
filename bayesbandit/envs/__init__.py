"""Environments to simulate against. A `Model` makes one too, with `Model.environment`."""

from bayesbandit.envs.classification import Classification
from bayesbandit.envs.delayed import Delayed
from bayesbandit.envs.drifting import Drifting
from bayesbandit.envs.games import MatrixGame
from bayesbandit.envs.linear import Linear
from bayesbandit.envs.queues import Queues
from bayesbandit.envs.stationary import Bernoulli, Gaussian, regret_metrics
from bayesbandit.envs.structured import Architectures, Collisions, RankOne

__all__ = [
    "Architectures",
    "Bernoulli",
    "Classification",
    "Collisions",
    "Delayed",
    "Drifting",
    "Gaussian",
    "Linear",
    "MatrixGame",
    "Queues",
    "RankOne",
    "regret_metrics",
]
