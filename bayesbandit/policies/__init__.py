"""Rules for choosing arms."""

from bayesbandit.policies.architectures import (
    CMABNAS,
    AdditiveThompson,
    Evolution,
    NaiveSampling,
    RandomSearch,
)
from bayesbandit.policies.committing import EpsilonFirst, ExploreThenCommit
from bayesbandit.policies.dats import DATS
from bayesbandit.policies.exp3 import Exp3, Exp3P
from bayesbandit.policies.greedy import EpsilonDecreasing, EpsilonGreedy, Greedy, Uniform
from bayesbandit.policies.information import IDS, TopTwoThompson
from bayesbandit.policies.learning import BeliefPolicy
from bayesbandit.policies.pairing import AdaptiveMatching, RankOneThompson
from bayesbandit.policies.players import MCTopM, MusicalChairs, Player, Players
from bayesbandit.policies.queueing import ADeQuA, CentralScheduler
from bayesbandit.policies.thompson import Thompson
from bayesbandit.policies.ucb import KLUCB, UCB, BayesUCB, LinUCB
from bayesbandit.policies.vbos import VBOS
from bayesbandit.policies.wrappers import Discounted, SelfPlay, WithPropensities

__all__ = [
    "CMABNAS",
    "DATS",
    "IDS",
    "KLUCB",
    "UCB",
    "VBOS",
    "ADeQuA",
    "AdaptiveMatching",
    "AdditiveThompson",
    "BayesUCB",
    "BeliefPolicy",
    "CentralScheduler",
    "Discounted",
    "EpsilonDecreasing",
    "EpsilonFirst",
    "EpsilonGreedy",
    "Evolution",
    "Exp3",
    "Exp3P",
    "ExploreThenCommit",
    "Greedy",
    "LinUCB",
    "MCTopM",
    "MusicalChairs",
    "NaiveSampling",
    "Player",
    "Players",
    "RandomSearch",
    "RankOneThompson",
    "SelfPlay",
    "Thompson",
    "TopTwoThompson",
    "Uniform",
    "WithPropensities",
]
