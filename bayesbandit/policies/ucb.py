"""Policies that take the best action under an upper bound on each arm."""

from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from bayesbandit.beliefs.log_odds import crossing
from bayesbandit.core import Belief, Context, Decision, Problem, Space, Support
from bayesbandit.data import checks
from bayesbandit.models import Model, conflicts
from bayesbandit.models.conflicts import Conflict, Sample
from bayesbandit.policies.learning import (
    Chooser,
    choose_best,
    required_horizon,
    required_model,
)


class UCB(Chooser):
    """The upper confidence bound `mean + scale * sqrt(c ln(t) / n)` in round t, after n pulls.

    The defaults give UCB1, which is for rewards in [0, 1].

    Parameters
    ----------
    c
        The weight of exploration.
    scale
        The rewards' range, or their subgaussian scale.
    fixed_horizon
        Use the number of rounds T in place of t. The usual choice with it is c = 4.
    model
        Use this model's posterior mean, and its posterior sd in place of `1 / sqrt(n)`.
    """

    c: float
    scale: float
    fixed_horizon: bool
    horizon: float | None = eqx.field(default=None, repr=False)
    has_default_width: bool = eqx.field(default=False, repr=False)
    randomises: ClassVar[bool] = False

    def __init__(
        self,
        c: float = 2,
        scale: float = conflicts.ONE,
        *,
        fixed_horizon: bool = False,
        model: Model | Belief | None = None,
        inference: Any = "auto",
    ) -> None:
        self.c = checks.number("c", c, least=0)
        self.scale = checks.number("scale", scale, above=0)
        self.fixed_horizon, self.model, self.inference = bool(fixed_horizon), model, inference
        self.has_default_width = isinstance(scale, conflicts.Default) and model is None

    @property
    def assumes_scale(self) -> bool:
        return bool(self.has_default_width) or super().assumes_scale

    def conflict(self, problem: Problem, sample: Sample) -> Conflict | None:
        if not self.has_default_width:
            return super().conflict(problem, sample)
        arms = conflicts.ArmTotals.of(sample)
        if not conflicts.is_noisier(arms.squares / max(self.c / 2, 1), arms.freedom):
            return None
        noise = conflicts.rounded(arms.noise)
        reason = f"their noise has an sd of about {noise:g}"
        return Conflict("UCB(scale=1)", reason, f"UCB(scale={noise:g})", is_default=True)

    def prepare(self, problem: Problem) -> Self:
        horizon = required_horizon(problem, "Fixed-horizon UCB") if self.fixed_horizon else 0
        return super().prepare(problem).replace(horizon=float(horizon))

    def act(self, key: Array, context: Context, space: Space) -> Decision:
        arms = self.belief.marginals(context)
        clock = jnp.where(self.fixed_horizon, jnp.asarray(self.horizon), context.round + 1.0)
        width = self.scale * jnp.sqrt(self.c * jnp.log(clock))
        # A posterior sd can be infinite, and the width is 0 in the first round.
        return choose_best(key, arms.mean() + jnp.where(width > 0, width * arms.sd(), 0), space)


class LinUCB(Chooser):
    """The posterior mean plus `alpha` posterior standard deviations, for a linear or any model."""

    alpha: float
    randomises: ClassVar[bool] = False

    def __init__(self, model: Model | Belief, alpha: float = 1, inference: Any = "auto") -> None:
        self.model, self.inference = required_model(model, "LinUCB"), inference
        self.alpha = checks.number("alpha", alpha, above=0)

    def act(self, key: Array, context: Context, space: Space) -> Decision:
        arms = self.belief.marginals(context)
        return choose_best(key, arms.mean() + self.alpha * arms.sd(), space)


class KLUCB(Chooser):
    """The largest q with `n KL(mean, q) <= ln t + c ln ln t`, for rewards in [0, 1].

    KL is the divergence between Bernoulli distributions.
    """

    c: float
    randomises: ClassVar[bool] = False

    def __init__(self, c: float = 0) -> None:
        self.c = checks.number("c", c, least=0)

    def prepare(self, problem: Problem) -> Self:
        problem.require_rewards(Support(0, 1), "KLUCB", "Rescale them, or use UCB(scale=...).")
        return super().prepare(problem)

    def act(self, key: Array, context: Context, space: Space) -> Decision:
        return choose_best(key, self.index(context), space)

    def index(self, context: Context) -> Array:
        """Each arm's upper bound `[K]`."""
        count, total = self.belief.tally
        log_round = jnp.log(context.round + 1.0)
        depth = log_round + self.c * jnp.log(jnp.maximum(log_round, 1))
        wins, losses = jnp.maximum(total, 1e-9), jnp.maximum(count - total, 1e-9)
        bound = jax.nn.sigmoid(jnp.log(wins / losses) + crossing(wins, losses, depth))
        return jnp.where(count > 0, bound, jnp.inf)


class BayesUCB(Chooser):
    """The posterior quantile of each arm's expected reward at level `1 - 1 / t`.

    Parameters
    ----------
    model, inference
        As for `Thompson`.
    c
        Raise the level to `1 - 1 / (t ln(t)^c)`. The first round uses the median.
    """

    c: float
    randomises: ClassVar[bool] = False

    def __init__(self, model: Model | Belief, inference: Any = "auto", *, c: float = 0) -> None:
        self.model, self.inference = required_model(model, "BayesUCB"), inference
        self.c = checks.number("c", c, least=0, most=10)

    def act(self, key: Array, context: Context, space: Space) -> Decision:
        clock = jnp.maximum(context.round + 1.0, 2)
        tail = 1 / (clock * jnp.maximum(jnp.log(clock), 1) ** self.c)
        arms = self.belief.marginals(context)
        return choose_best(
            key, arms.upper_order(tail) if space.ordinal else arms.upper(tail), space
        )
