"""Policies that follow the best mean, or explore by choosing at random."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from bayesbandit import random
from bayesbandit.core import Belief, Context, Cost, Decision, Policy, Space
from bayesbandit.data import checks
from bayesbandit.models import Model
from bayesbandit.policies.learning import Chooser, choose_best


class Uniform(Policy):
    """A random action in every round: the even split of an A/B test."""

    waits_for_features: ClassVar[bool] = False

    def cost(self) -> Cost:
        return Cost()

    def act(self, key: Array, context: Context, space: Space) -> Decision:
        return Decision(space.random(key), space.best_probs(jnp.zeros(space.arms)))


class Greedy(Chooser):
    """Follow the best sample mean, untried arms first; with `model`, the best posterior mean."""

    randomises: ClassVar[bool] = False

    def __init__(self, model: Model | Belief | None = None, inference: Any = "auto") -> None:
        self.model, self.inference = model, inference

    def act(self, key: Array, context: Context, space: Space) -> Decision:
        return choose_best(key, self.belief.marginals(context).mean(), space)


class EpsilonGreedy(Chooser):
    """A random action with probability `epsilon`, and otherwise that of `Greedy(model)`."""

    epsilon: float

    def __init__(
        self, epsilon: float, *, model: Model | Belief | None = None, inference: Any = "auto"
    ) -> None:
        self.epsilon = checks.number("epsilon", epsilon, least=0, most=1)
        self.model, self.inference = model, inference

    def act(self, key: Array, context: Context, space: Space) -> Decision:
        return mix(key, self.epsilon, self.belief.marginals(context).mean(), space)


class EpsilonDecreasing(Chooser):
    """`EpsilonGreedy` with `epsilon = min(1, epsilon0 ln(t) / t)` in round t.

    It explores about `epsilon0 ln(T)^2 / 2` times in T rounds, so `epsilon0` may exceed 1.
    """

    epsilon0: float

    def __init__(
        self, epsilon0: float, *, model: Model | Belief | None = None, inference: Any = "auto"
    ) -> None:
        self.epsilon0 = checks.number("epsilon0", epsilon0, least=0)
        self.model, self.inference = model, inference

    def act(self, key: Array, context: Context, space: Space) -> Decision:
        clock = context.round + 1.0
        epsilon = jnp.minimum(self.epsilon0 * jnp.log(clock) / clock, 1)
        return mix(key, epsilon, self.belief.marginals(context).mean(), space)


def mix(key: Array, epsilon: ArrayLike, scores: Array, space: Space) -> Decision:
    """A random action with probability `epsilon`, and otherwise the best."""
    coin_key, arm_key = random.split(key)
    explore = random.uniform(coin_key) < epsilon
    arm = jnp.where(explore, space.random(arm_key), space.best(arm_key, scores))
    even, greedy = space.best_probs(jnp.zeros(space.arms)), space.best_probs(scores)
    if even is None or greedy is None:
        return Decision(arm)
    return Decision(arm, epsilon * even + (1 - epsilon) * greedy)
