"""Rules for choosing arms."""

from bayesbandit.policies.committing import EpsilonFirst, ExploreThenCommit
from bayesbandit.policies.epsilon import EpsilonDecreasing, EpsilonGreedy, Uniform
from bayesbandit.policies.exp3 import Exp3
from bayesbandit.policies.index import KLUCB, UCB, BayesUCB, Greedy, LinUCB, Thompson
from bayesbandit.policies.learning import BeliefPolicy

__all__ = [
    "KLUCB",
    "UCB",
    "BayesUCB",
    "BeliefPolicy",
    "EpsilonDecreasing",
    "EpsilonFirst",
    "EpsilonGreedy",
    "Exp3",
    "ExploreThenCommit",
    "Greedy",
    "LinUCB",
    "Thompson",
    "Uniform",
]
