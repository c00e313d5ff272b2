"""Policies that weigh what a pull would reveal about the best arm."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import log_ndtr

from bayesbandit import random
from bayesbandit.core import Belief, Context, Cost, Cumulants, Decision, Joint, Problem, Space
from bayesbandit.core.belief import JOINT_DRAWS
from bayesbandit.data import checks
from bayesbandit.models import Model
from bayesbandit.policies.learning import (
    Chooser,
    averaged,
    draw_from,
    require_single_arms,
    required_model,
)

_RESOLVED = 0.01  # the least chance of a challenger that draws and quadrature resolve
_MOST_REPEATS, _REPEATED_PAIRS = 16, 2**16


class TopTwoThompson(Chooser):
    """For finding the best arm, not for earning: Thompson sampling's choice, or its challenger.

    With probability `beta` it takes the arm that wins one posterior draw. Otherwise it takes the
    first other arm to win a later draw (Russo, 2016). These probabilities are computed, so nothing
    is redrawn. Once challengers hold under 1%, they are weighed by a normal approximation.
    """

    beta: float

    def __init__(self, model: Model | Belief, beta: float = 0.5, inference: Any = "auto") -> None:
        self.model, self.inference = required_model(model, "TopTwoThompson"), inference
        self.beta = checks.number("beta", beta, least=0, most=1)

    def cost(self) -> Cost:
        return Cost(work=64)

    def prepare(self, problem: Problem) -> Self:
        require_single_arms(problem, "TopTwoThompson")
        checks.count("the number of arms for TopTwoThompson", problem.arms, least=2)
        return super().prepare(problem)

    def act(self, key: Array, context: Context, space: Space) -> Decision:
        best_key, draw_key = random.split(key)
        best = self.belief.best_probs(best_key, context, space.available)
        arms = self.belief.marginals(context).cumulants()
        second = _second_choice(best, _challengers(best, arms, space))
        return draw_from(draw_key, self.beta * best + (1 - self.beta) * second)


def _second_choice(best: Array, challengers: Array) -> Array:
    """P(the second choice is j) = sum over i != j of p_i p_j / (1 - p_i), with p = `best`.

    The leader's term is `p_leader * challengers_j`, which stays precise as `p_leader` nears 1.
    """
    rest = jnp.where(jnp.arange(best.size) == best.argmax(), 0, best)
    odds = rest / (1 - rest)
    return best.max() * challengers + best * (odds.sum() - odds)


def _challengers(best: Array, arms: Cumulants, space: Space) -> Array:
    """Each arm's chance of being best, given that the leader is not: p_j / (1 - p_leader).

    Where that is too rare to resolve, it is taken in proportion to Phi(-gap_j / sd(gap_j)).
    """
    is_leader = jnp.arange(best.size) == best.argmax()
    gap = jnp.where(is_leader, arms.mean, 0).sum() - arms.mean
    variance = jnp.where(is_leader, arms.sd**2, 0).sum() + arms.sd**2
    z = jnp.clip(gap / jnp.sqrt(variance + jnp.finfo(gap.dtype).tiny), -1e6, 1e6)
    # A leader that is the only arm on offer is its own challenger.
    by_tails = jax.nn.softmax(space.masked(jnp.where(is_leader, -1e30, log_ndtr(-z)), -jnp.inf))
    rest = jnp.where(is_leader, 0, best)
    return jnp.where(rest.sum() < _RESOLVED, by_tails, rest / jnp.maximum(rest.sum(), _RESOLVED))


class IDS(Chooser):
    """Variance-based information-directed sampling (Russo and Van Roy, 2018).

    It minimises (expected regret)^2 / information over mixtures of two arms. An arm's information
    is the variance of its expected reward given which arm is best. Both come from posterior draws.
    """

    repeats: int = eqx.field(static=True, default=1, repr=False)
    """How many sets of draws `probs` averages over, as many choices may share its answer."""

    def __init__(self, model: Model | Belief, inference: Any = "auto") -> None:
        self.model, self.inference = required_model(model, "IDS"), inference

    def cost(self) -> Cost:
        return Cost(work=JOINT_DRAWS)

    def prepare(self, problem: Problem) -> Self:
        require_single_arms(problem, "IDS")
        checks.count("the number of arms for IDS", problem.arms, most=2000)
        wanted = _MOST_REPEATS if problem.live else min(problem.batch, _MOST_REPEATS)
        repeats = max(1, min(wanted, _REPEATED_PAIRS // problem.arms**2))
        return super().prepare(problem).replace(repeats=repeats)

    def act(self, key: Array, context: Context, space: Space) -> Decision:
        joint_key, tie_key, draw_key = random.split(key, 3)
        joint = self.belief.joint(joint_key, context)
        return draw_from(draw_key, self._mixture(tie_key, joint, space))

    def probs(self, key: Array, context: Context, space: Space) -> Array:
        """One set of draws favours one or two arms, even among equals, so this averages many."""
        if self.repeats == 1:
            return super().probs(key, context, space)

        def of_fresh_draws(key: Array) -> Array:
            joint_key, tie_key = random.split(key)
            return self._mixture(tie_key, Belief.joint(self.belief, joint_key, context), space)

        probs = averaged(of_fresh_draws, key, self.repeats)
        if not self.belief.has_independent_arms():
            return probs
        mean, sd = self.belief.marginals(context).cumulants()[:2]
        is_twin = (mean == mean[:, None]) & (sd == sd[:, None]) & space.masked(sd == sd, False)
        return space.masked((is_twin * probs).sum(axis=1) / is_twin.sum(axis=1), 0)

    def _mixture(self, key: Array, joint: Joint, space: Space) -> Array:
        offered = joint.among(space.available)
        regret, information = _expected_regret(joint, offered), _information(joint, offered)
        if space.available is not None:
            regret = space.masked(regret, 2 * space.masked(regret, 0).max() + 1)
        return least_ratio(key, regret, space.masked(information, 0))


def _expected_regret(joint: Joint, offered: Joint) -> Array:
    """E[max_j mu_j - mu_k], where j runs over the arms on offer."""
    return ((offered.draws.max(axis=0) - joint.draws) * joint.weights).sum(axis=1)


def _information(joint: Joint, offered: Joint) -> Array:
    """Var(E[mu_k | best arm]) = sum over j of p_j (E[mu_k | j is best] - E[mu_k])^2."""
    wins = offered.wins()
    centred = joint.draws - (joint.draws * joint.weights).sum(axis=1, keepdims=True)
    chance = wins.sum(axis=1)
    return ((centred @ wins.T) ** 2 / jnp.where(chance > 0, chance, 1)).sum(axis=1)


def least_ratio(key: Array, regret: Array, information: Array) -> Array:
    """The probabilities `[K]` that minimise (p . regret)^2 / (p . information)."""
    scale = jnp.where(regret.max() > 0, regret.max(), 1)
    regret, information = regret / scale, information / scale / scale
    more_regret, more_information = regret[:, None] - regret, information[:, None] - information
    # The ratio is convex along the line from arm j to arm i, and is least at this share of i.
    share = regret / more_regret - 2 * information / more_information
    share = jnp.where((more_regret > 0) & (more_information > 0), jnp.clip(share, 0, 1), 0)
    mixed = regret + share * more_regret
    ratio = jnp.where(mixed == 0, 0, mixed**2 / (information + share * more_information + 1e-30))
    pair = random.argmax(key, -ratio.ravel())
    first, second = (jnp.arange(regret.size) == arm for arm in divmod(pair, regret.size))
    chosen = jnp.where(pair < 0, jnp.nan, share.ravel()[pair])
    return chosen * first + (1 - chosen) * second
