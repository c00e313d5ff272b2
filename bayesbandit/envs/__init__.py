"""Environments to simulate against. A `Model` makes one too, with `Model.environment`."""

from bayesbandit.envs.stationary import Bernoulli, Gaussian, regret_metrics

__all__ = ["Bernoulli", "Gaussian", "regret_metrics"]
