"""Variational Bayesian optimistic sampling."""

from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from bayesbandit.core import Belief, Context, Cost, Cumulants, Decision, Problem, Space
from bayesbandit.models import Model
from bayesbandit.policies.learning import (
    Chooser,
    draw_from,
    require_single_arms,
    required_model,
)
from bayesbandit.solvers import saddle, simplex
from bayesbandit.solvers.constraints import Constraints
from bayesbandit.spaces import Minimax


class VBOS(Chooser):
    """Draw from the p that maximises sum_i p_i (mean_i + I_i(-ln p_i)).

    I_i is the inverse rate function of arm i's posterior (O'Donoghue and Lattimore, 2021). It
    explores more than Thompson sampling, but knows its probabilities exactly, can obey constraints,
    and is sound in zero-sum games.

    Parameters
    ----------
    model, inference
        As for `Thompson`.
    constraints
        Limits that every round's probabilities must meet.
    """

    constraints: Constraints | None
    inequalities: tuple[Array, Array] | None = eqx.field(repr=False)

    def __init__(
        self,
        model: Model | Belief,
        inference: Any = "auto",
        *,
        constraints: Constraints | None = None,
    ) -> None:
        if not isinstance(constraints, Constraints | None):
            raise TypeError(f"constraints must be a Constraints(...), but it is {constraints!r}.")
        self.model, self.inference = required_model(model, "VBOS"), inference
        self.constraints, self.inequalities = constraints, None

    def cost(self) -> Cost:
        return Cost(needs_float64=self.inequalities is not None)

    @property
    def sets_own_floor(self) -> bool:  # type: ignore[override]
        return self.constraints is not None or self.inequalities is not None

    def prepare(self, problem: Problem) -> Self:
        if not isinstance(problem.space, Minimax):
            require_single_arms(problem, "VBOS")
        elif self.constraints is not None:
            raise ValueError("VBOS takes no constraints in a game.")
        inequalities = self.constraints and self.constraints.inequalities(problem.labels)
        return super().prepare(problem).replace(constraints=None, inequalities=inequalities)

    def act(self, key: Array, context: Context, space: Space) -> Decision:
        arms = self.belief.marginals(context).cumulants()
        if isinstance(space, Minimax):
            return draw_from(key, space.optimistic_probs(arms))
        if space.available is not None:
            arms = _sunk(arms, space)
        if self.inequalities is None:
            return draw_from(key, simplex.maximiser(arms))
        matrix, limits = self.inequalities
        if space.available is not None:
            # An arm that is not on offer gets nothing, and so is owed no least share.
            owed = (matrix <= 0).all(axis=1) & ((matrix != 0) & space.available).any(axis=1)
            limits = jnp.append(jnp.where(owed, limits, jnp.maximum(limits, 0)), 0)
            matrix = jnp.concatenate([matrix, 1.0 * ~space.available[None]])
        return draw_from(key, saddle.constrained_maximiser(arms, matrix, limits))


def _sunk(arms: Cumulants, space: Space) -> Cumulants:
    """Make the arms that are not available plainly worse than all that are."""
    spread = space.masked(arms.sd, 0).max()
    floor = space.masked(arms.mean, jnp.inf).min() - 10 * spread
    return Cumulants(
        space.masked(arms.mean, floor),
        space.masked(arms.sd, 0.1 * spread),
        None if arms.skewness is None else space.masked(arms.skewness, 0),
    )
