"""An environment whose rewards come late."""

import dataclasses
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesbandit import random
from bayesbandit.core import (
    Context,
    Cost,
    Decision,
    Environment,
    Problem,
    Rows,
    Simulable,
    as_environment,
)
from bayesbandit.data import checks

_LONGEST_DELAY = 1_000_000


class Delayed(Environment):
    """Each reward reaches the policy `delay` rounds late.

    Regret counts every round. `Result.pulls` and the log hold the rows that arrived in time.

    Parameters
    ----------
    environment
        An environment, or a model.
    delay
        With `random`, this is the mean of geometric delays, so rewards also come out of order.
    """

    environment: Environment
    waiting: Any = eqx.field(repr=False)
    """One round's rows for each round of delay. Until `reset`, an example of a decision."""
    delay: int = eqx.field(static=True)
    random: bool = eqx.field(static=True)
    row_size: int = eqx.field(static=True, default=0, repr=False)

    def __init__(
        self, environment: Environment | Simulable, delay: int, *, random: bool = False
    ) -> None:
        world = as_environment(environment)
        self.delay = checks.count("delay", delay, least=0, most=_LONGEST_DELAY)
        self.environment, self.random, self.waiting = world, bool(random), None

    def cost(self) -> Cost:
        return Cost(stored=self.row_size * self.delay)

    @property
    def measure(self) -> str:  # type: ignore[override]
        return self.environment.measure

    def problem(self) -> Problem:
        problem = self.environment.problem()
        return dataclasses.replace(problem, delayed=problem.delayed or self.delay > 0)

    def prepare(self, replicates: int, rounds: int) -> Self:
        problem = self.problem()
        example: Any = np.zeros(problem.space.slots, np.int32), np.zeros(problem.arms)
        world = self.environment.prepare(replicates, rounds)
        size = problem.space.slots * (4 + problem.arms + int(np.prod(problem.x_shape or 0)))
        return self.replace(environment=world, waiting=Decision(*example), row_size=size)

    def reset(self, key: Array, replicate: Array) -> Self:
        world = self.environment.reset(key, replicate)
        context = Context(jnp.int32(0), world.features(key, jnp.int32(0)))
        rows = jax.eval_shape(lambda: _dated(world.step(key, context, self.waiting)[1], context))
        empty = jax.tree.map(lambda one: jnp.zeros((self.delay, *one.shape), one.dtype), rows)
        return self.replace(environment=world, waiting=empty)

    def features(self, key: Array, round: Array) -> Array | None:
        return self.environment.features(key, round)

    def step(
        self, key: Array, context: Context, decision: Decision
    ) -> tuple[Self, Rows, dict[str, Array]]:
        world, rows, metrics = self.environment.step(key, context, decision)
        if self.delay == 0:
            return self.replace(environment=world), rows, metrics
        # New rows take the place of those that arrive: the oldest, or any with equal chance.
        chance = random.uniform(jax.random.fold_in(key, _LONGEST_DELAY))
        place = (chance * self.delay).astype("int32") if self.random else context.round % self.delay
        rows = _dated(rows, context)
        held = self.waiting._replace(probs=None) if rows.probs is None else self.waiting
        arrived = jax.tree.map(lambda all: lax.dynamic_index_in_dim(all, place, 0, False), held)
        held = jax.tree.map(
            lambda all, new: lax.dynamic_update_index_in_dim(all, new.astype(all.dtype), place, 0),
            held,
            rows,
        )
        held = held._replace(probs=self.waiting.probs) if rows.probs is None else held
        return self.replace(environment=world, waiting=held), arrived, metrics

    def levels(self) -> dict[str, Array]:
        return self.environment.levels()

    def expected_rewards(self) -> Array | None:
        return self.environment.expected_rewards()

    def means_in(self, round: Array) -> Array | None:
        return self.environment.means_in(round)

    def without_delay(self) -> Environment:
        return self.environment.without_delay()

    def settled_rounds(self, played: Array) -> Array:
        settled = self.environment.settled_rounds(played)
        if not (self.random and self.delay):
            return settled - self.delay
        return jnp.where(self.waiting.valid, self.waiting.round, settled).min(initial=settled)


def _dated(rows: Rows, context: Context) -> Rows:
    return (
        rows
        if rows.round is not None
        else rows._replace(round=jnp.full(rows.arm.shape, context.round))
    )
