"""Bayesian bandits from NumPyro models, with fast simulation on JAX."""

from bayesbandit import beliefs, envs, models, planning, random, spaces
from bayesbandit.core import (
    Belief,
    Context,
    Decision,
    Environment,
    Marginals,
    Policy,
    Problem,
    Rows,
    Space,
    Support,
)
from bayesbandit.models import Model
from bayesbandit.policies import (
    KLUCB,
    UCB,
    BayesUCB,
    BeliefPolicy,
    EpsilonDecreasing,
    EpsilonFirst,
    EpsilonGreedy,
    Exp3,
    ExploreThenCommit,
    Greedy,
    Thompson,
    Uniform,
)
from bayesbandit.simulation import Result, SimulationError, simulate
from bayesbandit.tracing import ModelError

__all__ = [
    "KLUCB",
    "UCB",
    "BayesUCB",
    "Belief",
    "BeliefPolicy",
    "Context",
    "Decision",
    "Environment",
    "EpsilonDecreasing",
    "EpsilonFirst",
    "EpsilonGreedy",
    "Exp3",
    "ExploreThenCommit",
    "Greedy",
    "Marginals",
    "Model",
    "ModelError",
    "Policy",
    "Problem",
    "Result",
    "Rows",
    "SimulationError",
    "Space",
    "Support",
    "Thompson",
    "Uniform",
    "beliefs",
    "envs",
    "models",
    "planning",
    "random",
    "simulate",
    "spaces",
]
