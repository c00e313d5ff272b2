"""What all policies that keep a belief have in common."""

from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from bayesbandit import checks, random
from bayesbandit.beliefs import SampleMeans
from bayesbandit.core import Belief, Decision, Policy, Problem, Rows, Space
from bayesbandit.models import Model


class BeliefPolicy(Policy):
    """A policy that acts on `belief`, which it builds from `model` and keeps up to date.

    `model` is a `Model`, a `Belief`, or None for sample means. Subclasses write only `act`.
    """

    model: Model | Belief | None = eqx.field(default=None, kw_only=True)
    inference: Any = eqx.field(default="auto", kw_only=True)
    belief: Any = eqx.field(default=None, kw_only=True)

    def __check_init__(self) -> None:
        if isinstance(self.model, Model):
            self.model.check_inference(self.inference)
        elif not isinstance(self.model, Belief | None):
            hint = (
                "Call it" if isinstance(self.model, type) else "Wrap a function as Model(fn, arms)"
            )
            raise TypeError(f"model must be a Model, but it is {checks.brief(self.model)}. {hint}.")

    def prepare(self, problem: Problem) -> Self:
        if isinstance(self.model, Model):
            belief = self.model.belief(problem, self.inference)
        else:
            belief = (SampleMeans() if self.model is None else self.model).prepare(problem)
        # Without the model, policies that differ only in their priors share one compilation.
        return self.replace(model=None, inference=None, belief=belief)

    def reset(self, key: Array) -> Self:
        return self.replace(belief=self.belief.reset(key))

    def update(self, key: Array, rows: Rows) -> Self:
        return self.replace(belief=self.belief.update(key, rows))

    def forget(self, factor: Array) -> Self:
        return self.replace(belief=self.belief.forget(factor))

    @property
    def needs_probs(self) -> bool:
        return type(self).update is not BeliefPolicy.update

    def diagnostics(self) -> dict[str, Array]:
        return self.belief.diagnostics()

    def _repr_fields(self) -> dict[str, str]:
        hidden = {"belief", "model"} | ({"inference"} if self.inference == "auto" else set())
        shown = {name: text for name, text in super()._repr_fields().items() if name not in hidden}
        if isinstance(self.model, Model):
            return {"": self.model.describe(self.inference)} | shown
        return shown if self.model is None else {"": repr(self.model)} | shown


def choose_best(key: Array, scores: Array, space: Space) -> Decision:
    """The best action under scores that involve no randomness, with its probabilities."""
    return Decision(space.best(key, scores), space.best_probs(scores))


def draw_from(key: Array, probs: Array) -> Decision:
    """One arm, drawn with exactly the probabilities that the decision reports."""
    return Decision(random.categorical(key, probs)[None], probs)


def even_probs(space: Space) -> Array:
    """The same probability `[K]` for every available arm."""
    offered = space.masked(jnp.ones(space.arms), 0)
    return offered / (space.arms if space.available is None else offered.sum())


def require_single_arms(problem: Problem, policy: str) -> None:
    if problem.space.slots > 1 or not problem.space.ordinal:
        raise ValueError(f"{policy} pulls one arm a round. Use Thompson or UCB for other actions.")


def required_model(model: Any, policy: str) -> Any:
    if model is None:
        raise TypeError(f"{policy} needs a model, such as models.BetaBernoulli().")
    return model


def required_horizon(problem: Problem, policy: str) -> int:
    if problem.horizon is None:
        raise ValueError(f"{policy} needs to know the number of rounds. Give horizon=.")
    return problem.horizon
