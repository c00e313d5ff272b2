"""Bayesian bandits from NumPyro models, with fast simulation on JAX."""

import importlib
from types import ModuleType

from bayesbandit import beliefs, envs, estimators, models, planning, random, spaces, vbos
from bayesbandit.analysis import estimate, evaluate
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
from bayesbandit.data.logs import AnalysisWarning
from bayesbandit.designs.stopping import StopRule
from bayesbandit.experiment import Experiment, StorageError
from bayesbandit.inference import NUTS, SMC, SVI, FitWarning, Laplace
from bayesbandit.models import Model, Posterior
from bayesbandit.policies import (
    CMABNAS,
    DATS,
    IDS,
    KLUCB,
    UCB,
    VBOS,
    AdaptiveMatching,
    AdditiveThompson,
    ADeQuA,
    BayesUCB,
    BeliefPolicy,
    CentralScheduler,
    Discounted,
    EpsilonDecreasing,
    EpsilonFirst,
    EpsilonGreedy,
    Evolution,
    Exp3,
    Exp3P,
    ExploreThenCommit,
    Greedy,
    LinUCB,
    MCTopM,
    MusicalChairs,
    NaiveSampling,
    Player,
    Players,
    RandomSearch,
    RankOneThompson,
    SelfPlay,
    Thompson,
    TopTwoThompson,
    Uniform,
    WithPropensities,
)
from bayesbandit.searching import Search, search
from bayesbandit.simulation import Result, SimulationError, simulate
from bayesbandit.solvers.constraints import Constraints
from bayesbandit.tracing import ModelError
from bayesbandit.vbos import vbos_policy

__all__ = [
    "CMABNAS",
    "DATS",
    "IDS",
    "KLUCB",
    "NUTS",
    "SMC",
    "SVI",
    "UCB",
    "VBOS",
    "ADeQuA",
    "AdaptiveMatching",
    "AdditiveThompson",
    "AnalysisWarning",
    "BayesUCB",
    "Belief",
    "BeliefPolicy",
    "CentralScheduler",
    "Constraints",
    "Context",
    "Decision",
    "Discounted",
    "Environment",
    "EpsilonDecreasing",
    "EpsilonFirst",
    "EpsilonGreedy",
    "Evolution",
    "Exp3",
    "Exp3P",
    "Experiment",
    "ExploreThenCommit",
    "FitWarning",
    "Greedy",
    "Laplace",
    "LinUCB",
    "MCTopM",
    "Marginals",
    "Model",
    "ModelError",
    "MusicalChairs",
    "NaiveSampling",
    "Player",
    "Players",
    "Policy",
    "Posterior",
    "Problem",
    "RandomSearch",
    "RankOneThompson",
    "Result",
    "Rows",
    "Search",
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
    "search",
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
