"""Policies made from other policies."""

from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from bayesbandit import checks, random, threefry
from bayesbandit.core import Context, Decision, Policy, Problem, Rows, Space
from bayesbandit.policies.learning import draw_from, require_single_arms
from bayesbandit.spaces import Minimax


class Wrapper(Policy):
    """Passes everything on to `policy`."""

    policy: Policy

    def __check_init__(self) -> None:
        if not isinstance(self.policy, Policy):
            raise TypeError(
                f"policy must be a policy such as UCB(), but it is {checks.brief(self.policy)}."
            )

    def prepare(self, problem: Problem) -> Self:
        return self.replace(policy=self.policy.prepare(problem))

    def reset(self, key: Array) -> Self:
        return self.replace(policy=self.policy.reset(key))

    def act(self, key: Array, context: Context, space: Space) -> Decision:
        return self.policy.act(key, context, space)

    def update(self, key: Array, rows: Rows) -> Self:
        return self.replace(policy=self.policy.update(key, rows))

    def diagnostics(self) -> dict[str, Array]:
        return self.policy.diagnostics()


class WithPropensities(Wrapper):
    """Find a policy's probabilities, put a floor under them, and draw the arm from the result.

    The log's propensities are then exact by construction, as `estimate` and `evaluate` need.

    Parameters
    ----------
    floor, decay
        After n rewards, every arm has probability at least `floor * (n + 1) ** -decay / K`. A floor
        that does not decay costs regret in every round.
    """

    floor: float
    decay: float
    seen: Any = eqx.field(repr=False)
    key: Any = eqx.field(repr=False)
    """The words of the key behind any sampled probabilities, so that a batch shares them."""
    work: ClassVar[int] = 64
    sets_own_floor: ClassVar[bool] = True

    def __init__(self, policy: Policy, floor: float = 1.0, decay: float = 0.7) -> None:
        self.policy, self.seen, self.key = policy, 0.0, None
        self.floor = checks.number("floor", floor, least=0, most=1)
        self.decay = checks.number("decay", decay, least=0, most=1)

    def prepare(self, problem: Problem) -> Self:
        require_single_arms(problem, "WithPropensities")
        if self.floor and self.policy.sets_own_floor:
            raise ValueError(
                f"{type(self.policy).__name__} already logs its probabilities, and a floor would "
                "override its own limits on them. Use it without WithPropensities."
            )
        return super().prepare(problem)

    def reset(self, key: Array) -> Self:
        inner_key, own_key = random.split(key)
        return super().reset(inner_key).replace(key=jax.random.key_data(own_key))

    def act(self, key: Array, context: Context, space: Space) -> Decision:
        probs = self.policy.probs(threefry.wrap(self.key), context, space)
        return draw_from(
            key, floored(probs, self.floor * (self.seen + 1) ** -self.decay / space.arms)
        )

    def update(self, key: Array, rows: Rows) -> Self:
        inner_key, own_key = random.split(key)
        updated = super().update(inner_key, rows)
        return updated.replace(
            seen=self.seen + rows.weights.sum(), key=jax.random.key_data(own_key)
        )


def floored(probs: Array, floor: Array) -> Array:
    """Raise `probs` to `floor`, at the cost of the others in proportion to their excess."""
    excess = jnp.maximum(probs - floor, 0)
    spare = jnp.maximum(1 - probs.size * floor, 0)
    return floor + spare * excess / jnp.where(excess.sum() == 0, 1, excess.sum())


class SelfPlay(Wrapper):
    """Play both sides of `envs.MatrixGame(..., self_play=True)`, each with its own randomness."""

    def prepare(self, problem: Problem) -> Self:
        if not isinstance(problem.space, Minimax) or problem.space.side != "both":
            raise ValueError("SelfPlay needs envs.MatrixGame(..., self_play=True).")
        return super().prepare(problem)

    def act(self, key: Array, context: Context, space: Space) -> Decision:
        assert isinstance(space, Minimax)
        *side_keys, draw_key = random.split(key, 3)
        strategies = []
        for side, side_key in zip(("row", "column"), side_keys, strict=True):
            probs = self.policy.probs(side_key, context, space.replace(side=side))
            strategies.append(probs.reshape(space.rows, space.columns).sum(axis=int(side == "row")))
        return draw_from(draw_key, jnp.outer(strategies[0], strategies[1]).ravel())
