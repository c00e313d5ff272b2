"""Action spaces, which turn scores into the arms to pull."""

from bayesbandit.spaces.minimax import Minimax
from bayesbandit.spaces.offered import Offered
from bayesbandit.spaces.top_k import TopK

__all__ = ["Minimax", "Offered", "TopK"]
