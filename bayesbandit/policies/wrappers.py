"""Policies made from other policies."""

import math
from functools import partial
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from bayesbandit import random
from bayesbandit.backend import threefry
from bayesbandit.core import Context, Cost, Decision, Policy, Problem, Rows, Space
from bayesbandit.core.component import UNPREPARED
from bayesbandit.data import checks
from bayesbandit.designs.floors import even_probs, floored, restricted
from bayesbandit.policies.learning import averaged, draw_from, require_single_arms
from bayesbandit.spaces import Minimax

_REPEATS, _FEW_ARMS = 16, 64


class Wrapper(Policy):
    """Passes everything on to `policy`."""

    policy: Policy
    waits_for_features: ClassVar[bool] = False

    def __check_init__(self) -> None:
        if not isinstance(self.policy, Policy):
            raise TypeError(
                f"policy must be a policy such as UCB(), but it is {checks.brief(self.policy)}."
            )

    def cost(self) -> Cost:
        return Cost()

    def prepare(self, problem: Problem) -> Self:
        return self.replace(policy=self.policy.prepare(problem))

    def reset(self, key: Array) -> Self:
        return self.replace(policy=self.policy.reset(key))

    def act(self, key: Array, context: Context, space: Space) -> Decision:
        return self.policy.act(key, context, space)

    def update(self, key: Array, rows: Rows) -> Self:
        return self.replace(policy=self.policy.update(key, rows))

    def forget(self, factor: Array) -> Self:
        return self.replace(policy=self.policy.forget(factor))

    def learns(self, problem: Problem) -> bool:
        return self.policy.learns(problem)

    def diagnostics(self) -> dict[str, Array]:
        return self.policy.diagnostics()

    @property
    def randomises(self) -> bool:  # type: ignore[override]
        return self.policy.randomises

    def _repr_fields(self) -> dict[str, str]:
        shown = super()._repr_fields()
        return {"": shown.pop("policy")} | shown


class Discounted(Wrapper):
    """Forget old rewards, for arms that drift: one from `age` rounds ago weighs `discount ** age`.

    The prior keeps its full weight. Age runs from the round in which the arm was chosen, however
    late its reward came, and counts every arm's rounds. About `1 / (1 - discount)` are remembered.
    """

    discount: float
    rate: float = eqx.field(repr=False)
    now: int | Array = eqx.field(repr=False)
    has_memory: bool = eqx.field(static=True, default=True, repr=False)
    """False for a policy that learns nothing, and so has nothing to forget."""

    def __init__(self, policy: Policy, discount: float) -> None:
        self.discount = checks.number("discount", discount, above=0, least=0, most=1)
        self.policy, self.rate, self.now = policy, -math.log(self.discount), 0

    def cost(self) -> Cost:
        return Cost(needs_float64=bool(0 < self.rate < 1e-4))

    @property
    def sets_own_floor(self) -> bool:  # type: ignore[override]
        return self.policy.sets_own_floor

    def prepare(self, problem: Problem) -> Self:
        prepared = super().prepare(problem)
        inner = next(part for part in prepared.parts() if not isinstance(part, Wrapper))
        return prepared.replace(has_memory=isinstance(inner, Policy) and inner.learns(problem))

    def reset(self, key: Array) -> Self:
        return super().reset(key).forget(jnp.ones(()))

    def forget(self, factor: Array) -> Self:
        return super().forget(factor) if self.has_memory else self

    def probs(self, key: Array, context: Context, space: Space) -> Array:
        return probs_of(self.policy, key, context, space)

    def update(self, key: Array, rows: Rows) -> Self:
        assert rows.round is not None
        now = jnp.maximum(self.now, jnp.where(rows.valid, rows.round, 0).max())
        weights = rows.weights * jnp.exp(-self.rate * jnp.maximum(now - rows.round, 0))
        if rows.span is not None:
            mean = jnp.expm1(-self.rate * rows.span) / (rows.span * jnp.expm1(-self.rate))
            weights *= jnp.where((rows.span > 1) & (self.rate > 0), mean, 1)
        # The factor stays positive, so that no belief is left with nothing to scale.
        factor = jnp.maximum(jnp.exp(-self.rate * (now - self.now)), 1e-30)
        policy = self.forget(factor).policy.update(key, rows._replace(repeats=weights))
        return self.replace(policy=policy, now=now)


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
    seen: float | Array = eqx.field(repr=False)
    key: Array = eqx.field(repr=False)
    """The words of the key behind any sampled probabilities, so that a batch shares them."""
    repeats: int = eqx.field(static=True, default=1, repr=False)
    """How many times to find sampled probabilities, whose noise a whole batch shares."""
    sets_own_floor: ClassVar[bool] = True

    def __init__(self, policy: Policy, floor: float = 1.0, decay: float = 0.7) -> None:
        self.policy, self.seen, self.key = policy, 0.0, UNPREPARED
        self.floor = checks.number("floor", floor, least=0, most=1)
        self.decay = checks.number("decay", decay, least=0, most=1)

    def cost(self) -> Cost:
        return Cost(work=64)

    @property
    def randomises(self) -> bool:  # type: ignore[override]
        return bool(self.policy.randomises or self.floor > 0)

    def prepare(self, problem: Problem) -> Self:
        require_single_arms(problem, "WithPropensities")
        if self.floor and self.policy.sets_own_floor:
            raise ValueError(
                f"{type(self.policy).__name__} already logs its probabilities, and a floor would "
                "override its own limits on them. Use it without WithPropensities."
            )
        is_shared = problem.live and problem.x_shape is None and problem.arms <= _FEW_ARMS
        return super().prepare(problem).replace(repeats=_REPEATS if is_shared else 1)

    def learns(self, problem: Problem) -> bool:
        return True  # its floor decays

    def reset(self, key: Array) -> Self:
        inner_key, own_key = random.split(key)
        return super().reset(inner_key).replace(key=jax.random.key_data(own_key))

    def act(self, key: Array, context: Context, space: Space) -> Decision:
        find = partial(probs_of, self.policy, context=context, space=space)
        probs = averaged(find, threefry.wrap(self.key), self.repeats)
        floor = self.floor * (self.seen + 1) ** -self.decay * even_probs(space)
        return draw_from(key, floored(restricted(probs, space), floor))

    def update(self, key: Array, rows: Rows) -> Self:
        inner_key, own_key = random.split(key)
        updated = super().update(inner_key, rows)
        return updated.replace(
            seen=self.seen + rows.weights.sum(), key=jax.random.key_data(own_key)
        )


def probs_of(policy: Policy, key: Array, context: Context, space: Space) -> Array:
    """`policy.probs`, even if the policy keeps a field of that name."""
    method = policy.probs if callable(policy.probs) else partial(Policy.probs, policy)
    return method(key, context, space)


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
            probs = probs_of(self.policy, side_key, context, space.replace(side=side))
            strategies.append(probs.reshape(space.rows, space.columns).sum(axis=int(side == "row")))
        return draw_from(draw_key, jnp.outer(strategies[0], strategies[1]).ravel())
