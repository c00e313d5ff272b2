"""Spaces: which sets of arms may be pulled together, and how to find the best one."""

from bayesbandit.spaces.combinatorial import Listed, Oracle, Partition, Path
from bayesbandit.spaces.matching import Matching, Pairs
from bayesbandit.spaces.minimax import Minimax
from bayesbandit.spaces.offered import Offered
from bayesbandit.spaces.product import Product
from bayesbandit.spaces.seats import Seats
from bayesbandit.spaces.top_k import TopK

__all__ = [
    "Listed",
    "Matching",
    "Minimax",
    "Offered",
    "Oracle",
    "Pairs",
    "Partition",
    "Path",
    "Product",
    "Seats",
    "TopK",
]
