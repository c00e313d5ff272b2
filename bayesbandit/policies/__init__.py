"""Rules for choosing arms."""

from bayesbandit.policies.committing import EpsilonFirst, ExploreThenCommit
from bayesbandit.policies.dats import DATS
from bayesbandit.policies.epsilon import EpsilonDecreasing, EpsilonGreedy, Uniform
from bayesbandit.policies.exp3 import Exp3
from bayesbandit.policies.index import KLUCB, UCB, BayesUCB, Greedy, LinUCB, Thompson
from bayesbandit.policies.information import IDS, TopTwoThompson
from bayesbandit.policies.learning import BeliefPolicy
from bayesbandit.policies.optimistic import VBOS
from bayesbandit.policies.wrappers import Discounted, SelfPlay, WithPropensities

__all__ = [
    "DATS",
    "IDS",
    "KLUCB",
    "UCB",
    "VBOS",
    "BayesUCB",
    "BeliefPolicy",
    "Discounted",
    "EpsilonDecreasing",
    "EpsilonFirst",
    "EpsilonGreedy",
    "Exp3",
    "ExploreThenCommit",
    "Greedy",
    "LinUCB",
    "SelfPlay",
    "Thompson",
    "TopTwoThompson",
    "Uniform",
    "WithPropensities",
]
