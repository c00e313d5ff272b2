"""Variational Bayesian optimistic sampling (O'Donoghue and Lattimore, 2021), for Gaussians.

`mean` and `sd` describe each arm's expected reward. All of this runs in float64.
"""

import math
from typing import Any, Literal

import jax
import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from bayesbandit.backend import lanes
from bayesbandit.core import Cumulants
from bayesbandit.data import checks, labelling
from bayesbandit.data.labelling import Labels
from bayesbandit.solvers import saddle, simplex
from bayesbandit.solvers.constraints import Constraints

__all__ = ["expected_maximum", "game", "is_optimistic", "optimism", "regret_bound", "vbos_policy"]


def vbos_policy(
    mean: ArrayLike,
    sd: ArrayLike,
    solver: Literal["jax", "cvxpy"] = "jax",
    constraints: Constraints | None = None,
) -> np.ndarray:
    """The probabilities p that maximise `optimism`, within any `constraints`.

    Examples
    --------
    >>> vbos_policy([0.5, 0], [1, 1]).round(4).tolist()
    [0.5846, 0.4154]
    """
    arms, labels = _checked(mean, sd)
    if solver not in ("jax", "cvxpy"):
        raise ValueError(f"solver must be 'jax' or 'cvxpy', but it is {solver!r}.")
    inequalities = None if constraints is None else constraints.inequalities(labels)
    if solver == "cvxpy":
        return solve_with_cvxpy(arms, inequalities)[0]
    if inequalities is None:
        return _call(simplex.maximiser, arms)
    return _call(saddle.constrained_maximiser, arms, *inequalities)


def optimism(probs: ArrayLike, mean: ArrayLike, sd: ArrayLike) -> float:
    """The optimism map, G(p) = sum_i p_i (mean_i + sd_i sqrt(-2 ln p_i))."""
    arms, labels = _checked(mean, sd)
    probs = checks.array("probs", labelling.aligned("probs", probs, labels), least=0, most=1)
    if probs.shape != arms.mean.shape or abs(probs.sum() - 1) > 1e-4:
        raise ValueError(f"probs must be {len(labels)} numbers that sum to 1.")
    return float(_call(simplex.objective, probs / probs.sum(), arms))


def expected_maximum(mean: ArrayLike, sd: ArrayLike) -> float:
    """The expectation of the best arm's expected reward, for independent arms."""
    arms, _ = _checked(mean, sd)
    centre, spread = np.asarray(arms.mean)[:, None], np.asarray(arms.sd)[:, None]
    # Panels end at the arms' quantiles, so the integrand is smooth within each.
    low = (centre - 9 * spread).max()
    edges = np.unique(np.maximum(centre + spread * np.linspace(-9, 9, 13), low))
    edges = np.unique(np.r_[edges[:: 1 + edges.size // 1000], edges[-1]])
    nodes, weights = np.polynomial.legendre.leggauss(12)
    half, total = np.diff(edges) / 2, 0.0
    for node, weight in zip(nodes, weights, strict=True):
        with np.errstate(divide="ignore"):
            below = special.ndtr((edges[:-1] + half * (1 + node) - centre) / spread).prod(axis=0)
        total += weight * (half * (1 - below)).sum()
    return float(low + total)


def is_optimistic(probs: ArrayLike, mean: ArrayLike, sd: ArrayLike) -> bool:
    """Whether `optimism(probs)` reaches `expected_maximum`, as it does for Thompson sampling."""
    value, best = optimism(probs, mean, sd), expected_maximum(mean, sd)
    return value >= best - 1e-12 * abs(best)


def regret_bound(arms: int, rounds: int, noise: float = 1.0) -> float:
    """`noise * sqrt(2 K T ln K (1 + ln T))`, which bounds any optimistic policy's Bayes regret.

    It holds for Gaussian noise of that sd, and independent Gaussian priors that are no wider.
    """
    arms, rounds = checks.count("arms", arms), checks.count("rounds", rounds)
    noise = checks.number("noise", noise, above=0)
    return noise * math.sqrt(2 * arms * rounds * math.log(arms) * (1 + math.log(rounds)))


def game(mean: ArrayLike, sd: ArrayLike = 0.0) -> tuple[np.ndarray, np.ndarray, float]:
    """VBOS for the row player of a zero-sum game whose payoffs have these means and sds.

    Returns
    -------
    The row strategy, the column strategy and the optimistic value at the saddle point. With `sd=0`
    they are the game's equilibrium and value.
    """
    payoffs, spread = checks.array("mean", mean), checks.array("sd", sd, least=0)
    if payoffs.ndim != 2 or payoffs.size == 0 or spread.shape not in ((), payoffs.shape):
        raise ValueError("mean must be a matrix, and sd one number or a matrix of the same shape.")
    spread = spread * np.ones(payoffs.shape)
    rows, columns = _call(saddle.game_strategies, payoffs, spread)
    return rows, columns, optimism(rows, payoffs @ columns, np.sqrt(spread**2 @ columns**2))


def solve_with_cvxpy(
    arms: Cumulants, inequalities: Any, tolerance: float = 1e-10
) -> tuple[np.ndarray, float]:
    """The maximiser, and the seconds that the solver itself took."""
    import cvxpy as cp

    mean, sd = _call(simplex.standardised, arms)[:2]
    probs, bonus, entropy = (cp.Variable(mean.size) for _ in range(3))
    # bonus^2 <= p * (-2 p ln p) is a rotated cone, which makes the objective one that CVXPY
    # accepts.
    conditions = [
        cp.sum(probs) == 1,
        entropy <= 2 * cp.entr(probs),
        cp.SOC(probs + entropy, cp.vstack([2 * bonus, probs - entropy]), axis=0),
    ]
    if inequalities is not None and inequalities[1].size:
        conditions.append(inequalities[0] @ probs <= inequalities[1])
    problem = cp.Problem(cp.Maximize(mean @ probs + sd @ bonus), conditions)
    problem.solve(cp.CLARABEL, tol_gap_abs=tolerance, tol_gap_rel=tolerance, tol_feas=tolerance)
    if probs.value is None:
        raise ArithmeticError(f"CVXPY ended with status {problem.status!r}. Try solver='jax'.")
    found = np.maximum(probs.value, 0)
    return found / found.sum(), problem.solver_stats.solve_time or 0.0


def _checked(mean: Any, sd: Any) -> tuple[Cumulants, Labels]:
    named = labelling.by_label(mean)
    centre: Any = checks.array("mean", labelling.aligned("mean", mean, ()))
    if centre.ndim != 1 or centre.size == 0:
        raise ValueError(
            f"mean must list one number for each arm, but its shape is {centre.shape}."
        )
    labels = labelling.labels(centre.size if named is None else list(named))
    spread = checks.array("sd", labelling.aligned("sd", sd, labels), least=0)
    if spread.shape not in ((), centre.shape):
        raise ValueError(f"sd must be one number, or one for each of the {centre.size} arms.")
    return Cumulants(centre, spread * np.ones(centre.size)), labels


def _call(function: Any, *arguments: Any) -> Any:
    with lanes.settings():
        result = jax.tree.map(np.array, lanes.jit(function)(*arguments))
    if any(np.isnan(part).any() for part in jax.tree.leaves(result)):
        raise ArithmeticError("The solver did not converge. Try solver='cvxpy'.")
    return result
