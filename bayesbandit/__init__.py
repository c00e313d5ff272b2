"""Bayesian bandits from NumPyro models, with fast simulation on JAX."""

import importlib
from types import ModuleType

from bayesbandit import beliefs, envs, estimators, models, planning, random, spaces, vbos
from bayesbandit.analysis import AnalysisWarning, StopRule, estimate, evaluate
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
from bayesbandit.experiment import Experiment, StorageError
from bayesbandit.inference import NUTS, SMC, SVI, FitWarning, Laplace
from bayesbandit.models import Model, Posterior
from bayesbandit.policies import (
    DATS,
    IDS,
    KLUCB,
    UCB,
    VBOS,
    BayesUCB,
    BeliefPolicy,
    Discounted,
    EpsilonDecreasing,
    EpsilonFirst,
    EpsilonGreedy,
    Exp3,
    ExploreThenCommit,
    Greedy,
    LinUCB,
    SelfPlay,
    Thompson,
    TopTwoThompson,
    Uniform,
    WithPropensities,
)
from bayesbandit.simulation import Result, SimulationError, simulate
from bayesbandit.solvers.constraints import Constraints
from bayesbandit.tracing import ModelError
from bayesbandit.vbos import vbos_policy

__all__ = [
    "DATS",
    "IDS",
    "KLUCB",
    "NUTS",
    "SMC",
    "SVI",
    "UCB",
    "VBOS",
    "AnalysisWarning",
    "BayesUCB",
    "Belief",
    "BeliefPolicy",
    "Constraints",
    "Context",
    "Decision",
    "Discounted",
    "Environment",
    "EpsilonDecreasing",
    "EpsilonFirst",
    "EpsilonGreedy",
    "Exp3",
    "Experiment",
    "ExploreThenCommit",
    "FitWarning",
    "Greedy",
    "Laplace",
    "LinUCB",
    "Marginals",
    "Model",
    "ModelError",
    "Policy",
    "Posterior",
    "Problem",
    "Result",
    "Rows",
    "SelfPlay",
    "SimulationError",
    "Space",
    "StopRule",
    "StorageError",
    "Support",
    "Thompson",
    "TopTwoThompson",
    "Uniform",
    "WithPropensities",
    "beliefs",
    "envs",
    "estimate",
    "estimators",
    "evaluate",
    "models",
    "planning",
    "random",
    "simulate",
    "spaces",
    "vbos",
    "vbos_policy",
]


def __getattr__(name: str) -> ModuleType:
    """`plots` loads Matplotlib, so it is imported on first use."""
    if name == "plots":
        return importlib.import_module("bayesbandit.plots")
    raise AttributeError(f"module 'bayesbandit' has no attribute {name!r}")
