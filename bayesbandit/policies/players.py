"""Several players who cannot talk to each other."""

import dataclasses
import math
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesbandit import random
from bayesbandit.beliefs import Tally
from bayesbandit.core import Belief, Context, Decision, Policy, Problem, Rows, Space, Support
from bayesbandit.core.component import UNPREPARED, Leaf
from bayesbandit.data import checks
from bayesbandit.models import Model
from bayesbandit.policies.thompson import Thompson
from bayesbandit.policies.ucb import KLUCB
from bayesbandit.policies.wrappers import Wrapper
from bayesbandit.spaces import Seats, TopK


class Player(Policy):
    """A policy for one of several players, to be wrapped in `Players`.

    Its rewards are a dict of all the feedback that it gets, and `context.x` is its own view.
    """

    feedback: ClassVar[tuple[str, ...]] = ()
    """The parts of the feedback that it needs."""

    def prepare(self, problem: Problem) -> Self:
        name = type(self).__name__
        if isinstance(problem.space, Seats) or not isinstance(problem.rewards, dict):
            raise ValueError(
                f"{name} is one player of several. Use Players({name}(...)), in envs.Collisions "
                "or envs.Queues."
            )
        if not problem.rewards.keys() >= set(self.feedback):
            kind = "sensing" if "draw" in self.feedback else "collision"
            raise ValueError(f"{name} needs envs.Collisions(..., feedback={kind!r}).")
        if problem.delayed and "collided" in self.feedback:
            raise ValueError(f"{name} must learn of its collisions at once. Remove the delay.")
        return self

    def seated(self, number: Array, shared: Array) -> Self:
        """Learn which player this is, and a key that all share, before `reset`."""
        return self


class Players(Wrapper):
    """Give each player a copy of `policy`, with its own randomness and only its own feedback.

    An ordinary policy plays selfishly, on the rewards that it actually receives.
    """

    count: int = eqx.field(static=True, default=0, repr=False, kw_only=True)

    def prepare(self, problem: Problem) -> Self:
        if not isinstance(problem.space, Seats) or not isinstance(problem.rewards, dict):
            raise ValueError("Players needs envs.Collisions or envs.Queues.")
        own = dataclasses.replace(
            problem, space=TopK(1).prepare(problem.arms), players=problem.space.slots
        )
        if not isinstance(self.policy, Player):
            own = dataclasses.replace(own, rewards=problem.rewards["reward"]).with_schema(None)
        return super().prepare(own).replace(count=own.players)

    def reset(self, key: Array) -> Self:
        own_key, shared = random.split(key)

        def reset(number: Array) -> Policy:
            policy = (
                self.policy.seated(number, shared)
                if isinstance(self.policy, Player)
                else self.policy
            )
            return policy.reset(jax.random.fold_in(own_key, number))

        return self.replace(policy=lax.map(reset, self._numbers))

    def act(self, key: Array, context: Context, space: Space) -> Decision:
        alone = TopK(1).prepare(space.arms)

        def act(seat: tuple[Array, Policy, Any]) -> Decision:
            number, policy, view = seat
            decision = policy.act(
                jax.random.fold_in(key, number), Context(context.round, view), alone
            )
            return decision._replace(arm=jnp.reshape(decision.arm, ()).astype("int32"))

        views = context.x if isinstance(self.policy, Player) else None
        return lax.map(act, (self._numbers, self.policy, views))

    def update(self, key: Array, rows: Rows) -> Self:
        if not isinstance(self.policy, Player):
            rows = rows._replace(reward=rows.reward["reward"], x=None)
        own = jax.tree.map(lambda c: c.reshape(-1, self.count, *c.shape[1:]).swapaxes(0, 1), rows)

        def update(seat: tuple[Array, Policy, Rows]) -> Policy:
            return seat[1].update(jax.random.fold_in(key, seat[0]), seat[2])

        return self.replace(policy=lax.map(update, (self._numbers, self.policy, own)))

    def diagnostics(self) -> dict[str, Array]:
        found = (
            lax.map(lambda policy: policy.diagnostics(), self.policy)
            if jax.tree.leaves(self.policy)
            else {}
        )
        return {name: values.sum(axis=0) for name, values in found.items()}

    @property
    def _numbers(self) -> Array:
        return jnp.arange(self.count, dtype="int32")


def _last(rows: Rows) -> tuple[Array, Array, Array]:
    """Whether there is a valid row, and the last one's arm and collision."""
    if rows.arm.size == 1:
        return rows.valid[0], rows.arm[0], rows.reward["collided"][0] > 0
    index = jnp.where(rows.valid, jnp.arange(rows.arm.size), 0).max()
    return rows.valid[index], rows.arm[index], rows.reward["collided"][index] > 0


class MusicalChairs(Player):
    """Play at random for `explore` rounds, then sit on a good arm (Rosenski et al., 2016).

    It estimates the number of players from its collisions, draws among that many best arms until
    it has one to itself, and stays there for good.
    """

    explore: int
    tally: Tally = eqx.field(default=UNPREPARED, repr=False)
    played: float | Array = eqx.field(default=0.0, repr=False)
    seat: Leaf = eqx.field(default=-1, repr=False)
    feedback: ClassVar[tuple[str, ...]] = ("collided",)

    def __init__(self, explore: int) -> None:
        self.explore = checks.count("explore", explore, most=10**9)
        self.tally, self.played, self.seat = UNPREPARED, 0.0, np.int32(-1)

    def prepare(self, problem: Problem) -> Self:
        return super().prepare(problem).replace(tally=Tally.empty(problem.arms))

    def act(self, key: Array, context: Context, space: Space) -> Decision:
        tie_key, arm_key = random.split(key)
        alone = self.tally.count.sum() / jnp.maximum(self.played, 1)
        others = jnp.round(jnp.log(alone) / math.log1p(-1 / max(space.arms, 2)))
        players = jnp.where(
            self.played < self.explore, space.arms, jnp.minimum(1 + others, space.arms)
        )
        place = (random.uniform(arm_key) * players).astype("int32")
        arm = random.top(tie_key, self.tally.mean, space.arms)[place]
        return Decision(jnp.where(self.seat >= 0, self.seat, arm))

    def update(self, key: Array, rows: Rows) -> Self:
        exploring, (played, arm, collided) = self.played < self.explore, _last(rows)
        clear = rows.valid & exploring & (rows.reward["collided"] == 0)
        return self.replace(
            tally=self.tally.add(rows._replace(reward=rows.reward["reward"], valid=clear)),
            played=self.played + exploring * rows.weights.sum(),
            seat=jnp.where((self.seat < 0) & ~exploring & played & ~collided, arm, self.seat),
        )


class MCTopM(Player):
    """Keep to the M arms with the highest indices, and move rarely (Besson and Kaufmann, 2018).

    It knows the number of players M, and senses an arm's draw even in a collision.

    Parameters
    ----------
    model
        Use posterior draws as the indices, in place of KL-UCB's.
    """

    learner: KLUCB | Thompson
    players: int = eqx.field(static=True, repr=False)
    arm: Array = eqx.field(repr=False)
    is_seated: Leaf = eqx.field(repr=False)
    index: Array = eqx.field(repr=False)
    feedback: ClassVar[tuple[str, ...]] = ("collided", "draw")

    def __init__(self, model: Model | Belief | None = None) -> None:
        self.learner = KLUCB() if model is None else Thompson(model)
        self.players, self.arm, self.is_seated, self.index = 0, UNPREPARED, False, UNPREPARED

    def prepare(self, problem: Problem) -> Self:
        prepared = super().prepare(problem)
        draws: Support = problem.rewards["draw"]  # type: ignore[index]
        learner = self.learner.prepare(dataclasses.replace(problem, rewards=draws))
        return prepared.replace(
            learner=learner, players=problem.players, index=np.zeros(problem.arms)
        )

    def reset(self, key: Array) -> Self:
        arm_key, learner_key = random.split(key)
        return self.replace(
            arm=random.argmax(arm_key, self.index), learner=self.learner.reset(learner_key)
        )

    def act(self, key: Array, context: Context, space: Space) -> Decision:
        return Decision(self.arm)

    def update(self, key: Array, rows: Rows) -> Self:
        learner_key, draw_key, tie_key, move_key = random.split(key, 4)
        learner = self.learner.update(learner_key, rows._replace(reward=rows.reward["draw"]))
        context = Context(rows.round.max() + 1)  # type: ignore[union-attr]
        index = (
            learner.index(context)
            if isinstance(learner, KLUCB)
            else learner.belief.sample(draw_key, context)
        )
        arms = jnp.arange(index.size)
        top = (random.top(tie_key, index, self.players)[:, None] == arms).any(axis=0)
        played, arm, collided = _last(rows)
        collided &= played & (arm == self.arm)
        is_out = ~top[self.arm]
        passed = top & (self.index <= self.index[self.arm])
        targets = jnp.where(is_out & passed.any(), passed, top)
        moves = is_out | (collided & ~self.is_seated)
        return self.replace(
            learner=learner,
            index=index,
            arm=jnp.where(moves, random.argmax(move_key, 1.0 * targets), self.arm),
            is_seated=~moves & (played | self.is_seated),
        )

    def diagnostics(self) -> dict[str, Array]:
        return self.learner.diagnostics()
