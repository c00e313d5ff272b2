"""What all policies that keep a belief have in common."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from bayesbandit import random
from bayesbandit.backend import lanes, threefry
from bayesbandit.beliefs import SampleMeans
from bayesbandit.core import Belief, Cost, Decision, Policy, Problem, Rows, Space
from bayesbandit.data import checks
from bayesbandit.inference import Engine
from bayesbandit.models import Model
from bayesbandit.models.conflicts import Conflict, Sample


class BeliefPolicy(Policy):
    """A policy that acts on `belief`, which it builds from `model` and keeps up to date.

    `model` is a `Model`, a `Belief`, or None for sample means. Subclasses write only `act`.
    """

    model: Model | Belief | None = eqx.field(default=None, kw_only=True)
    inference: str | Engine = eqx.field(default="auto", kw_only=True)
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

    @property
    def assumes_scale(self) -> bool:
        """Whether `conflict` can find anything."""
        return isinstance(self.model, Model) and self.model.assumes_scale

    def conflict(self, problem: Problem, sample: Sample) -> Conflict | None:
        """How rewards contradict the scale that it assumes, if they do. Ask before `prepare`."""
        assert isinstance(self.model, Model)
        return self.model.conflict(self.model.binding(problem), sample)

    def reset(self, key: Array) -> Self:
        return self.replace(belief=self.belief.reset(key))

    def update(self, key: Array, rows: Rows) -> Self:
        return self.replace(belief=self.belief.update(key, rows))

    def forget(self, factor: Array) -> Self:
        return self.replace(belief=self.belief.forget(factor))

    def learns(self, problem: Problem) -> bool:
        return True

    def diagnostics(self) -> dict[str, Array]:
        return self.belief.diagnostics()

    def _repr_fields(self) -> dict[str, str]:
        hidden = {"belief", "model"} | ({"inference"} if self.inference == "auto" else set())
        shown = {name: text for name, text in super()._repr_fields().items() if name not in hidden}
        if isinstance(self.model, Model):
            return {"": self.model.describe(self.inference)} | shown
        return shown if self.model is None else {"": repr(self.model)} | shown


class Chooser(BeliefPolicy):
    """A `BeliefPolicy` that only chooses: features and rows are its belief's business."""

    waits_for_features: ClassVar[bool] = False

    def cost(self) -> Cost:
        return Cost()


def believers(policy: Policy) -> list[BeliefPolicy]:
    """The parts of a policy that keep a belief, outermost first."""
    return [part for part in policy.parts() if isinstance(part, BeliefPolicy)]


def models_of(policy: Policy) -> list[Model]:
    """A policy's models, before it is prepared. The first is the one that summarises it."""
    return [part.model for part in believers(policy) if isinstance(part.model, Model)]


def model_of(policy: Policy) -> Model | None:
    return next(iter(models_of(policy)), None)


def with_models(policy: Policy, change: Callable[[Model], Model]) -> Policy:
    """The policy with each of its models changed."""
    return jax.tree.map(lambda leaf: change(leaf) if isinstance(leaf, Model) else leaf, policy)


def assuming_scale(policy: Policy) -> list[BeliefPolicy]:
    """The parts of a policy that rewards on another scale would mislead."""
    return [part for part in believers(policy) if part.assumes_scale]


def conflict_of(policy: Policy, problem: Problem, sample: Sample) -> Conflict | None:
    """How finite rewards contradict what a policy assumes of their scale, if they do."""
    found = (part.conflict(problem, sample) for part in assuming_scale(policy) if len(sample.arm))
    return next((conflict for conflict in found if conflict is not None), None)


def averaged(probs: Callable[[Array], Array], key: Array, count: int) -> Array:
    """The mean of noisy probabilities `[K]` over `count` keys."""
    if count == 1:
        return probs(key)
    found = lanes.vmap(lambda n: probs(threefry.fold_in(key, n)))(lanes.Lanes(jnp.arange(count)))
    return found.data.mean(axis=-1) if lanes.is_lanes(found) else found  # exact ones ignore keys


def choose_best(key: Array, scores: Array, space: Space) -> Decision:
    """The best action under scores that involve no randomness, with its probabilities."""
    return Decision(space.best(key, scores), space.best_probs(scores))


def draw_from(key: Array, probs: Array) -> Decision:
    """One arm, drawn with exactly the probabilities that the decision reports."""
    return Decision(random.categorical(key, probs)[None], probs)


def require_single_arms(problem: Problem, policy: str) -> None:
    if not problem.space.is_single:
        raise ValueError(f"{policy} pulls one arm a round. Use Thompson or UCB for other actions.")


def required_model(model: Any, policy: str) -> Any:
    if model is None:
        raise TypeError(f"{policy} needs a model, such as models.BetaBernoulli().")
    return model


def required_horizon(problem: Problem, policy: str) -> int:
    if problem.horizon is None:
        raise ValueError(f"{policy} needs to know the number of rounds. Give horizon=.")
    return problem.horizon
