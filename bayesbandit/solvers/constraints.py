"""Linear constraints on the probabilities of choosing each arm."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesbandit.data import checks, labelling
from bayesbandit.data.labelling import Labels


@dataclass(frozen=True, kw_only=True)
class Constraints:
    """Limits on a round's probabilities p.

    Parameters
    ----------
    min_share, max_share
        One number, one for each arm, or a dict by label that may leave arms out.
    cost, budget
        Require `cost @ p <= budget`. `cost` is `[K]` or a dict by label. For several constraints it
        is `[m, K]`, with `budget` `[m]`.
    """

    min_share: Any = 0.0
    max_share: Any = 1.0
    cost: Any = None
    budget: Any = None

    def __post_init__(self) -> None:
        if (self.cost is None) != (self.budget is None):
            raise ValueError("cost and budget go together. Give both, or neither.")

    def inequalities(self, labels: Labels) -> tuple[np.ndarray, np.ndarray]:
        """A and b such that the constraints are `A @ p <= b`, with each row scaled to about 1."""
        size = len(labels)
        least = self._shares("min_share", self.min_share, 0.0, labels)
        most = self._shares("max_share", self.max_share, 1.0, labels)
        checks.memory(f"Constraints on {size:,} arms", 300.0 * size**2, "Use fewer arms.")
        matrix = np.r_[-np.eye(size)[least > 0], np.eye(size)[most < 1]]
        limits = np.r_[-least[least > 0], most[most < 1]]
        if self.cost is not None:
            cost = np.atleast_2d(checks.array("cost", labelling.aligned("cost", self.cost, labels)))
            budget = np.atleast_1d(checks.array("budget", self.budget))
            if cost.shape != (budget.size, size) or budget.ndim > 1:
                raise ValueError(
                    f"cost must have one entry for each of the {size} arms and one row for each "
                    f"budget, but cost has shape {cost.shape} and budget {budget.shape}."
                )
            excess = cost - budget[:, None]  # the same constraint, since p sums to 1
            excess = excess[excess.max(axis=1) > 0]
            matrix = np.r_[matrix, excess / np.abs(excess).max(axis=1, keepdims=True)]
            limits = np.r_[limits, np.zeros(len(excess))]
        _check_feasible(matrix, limits)
        return matrix, limits

    @staticmethod
    def _shares(name: str, value: Any, default: float, labels: Labels) -> np.ndarray:
        if (named := labelling.by_label(value, labels)) is not None:
            value = labelling.aligned(name, dict.fromkeys(labels, default) | dict(named), labels)
        shares = checks.array(name, value, least=0, most=1)
        if shares.shape not in ((), (len(labels),)):
            raise ValueError(
                f"{name} must be one number, or one for each of the {len(labels)} arms."
            )
        return np.broadcast_to(shares, len(labels))


def _check_feasible(matrix: np.ndarray, limits: np.ndarray) -> None:
    from scipy.optimize import linprog

    ones = np.ones((1, matrix.shape[1]))
    if limits.size and not linprog(0 * ones[0], matrix, limits, ones, [1]).success:
        raise ValueError(
            "No probabilities meet these constraints. Lower min_share, or raise max_share or "
            "budget."
        )
