"""Policies for queues that share servers."""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesbandit import random
from bayesbandit.backend import threefry
from bayesbandit.beliefs import Tally
from bayesbandit.core import Context, Cost, Decision, Policy, Problem, Rows, Space
from bayesbandit.core.component import UNPREPARED, Leaf
from bayesbandit.data import checks
from bayesbandit.envs.queues import FRESH, LENGTH, VIEW
from bayesbandit.policies.pairing import round_robin
from bayesbandit.policies.players import Player
from bayesbandit.solvers import scheduling

_FIRST_PLAN, _REPLAN_GROWTH = 100, 1.05
_MOST_SERVERS = 20


def _require_queues(problem: Problem, policy: str) -> None:
    if problem.x_names != VIEW:
        raise ValueError(f"{policy} is for envs.Queues.")


class CentralScheduler(Policy):
    """Knows the servers' rates, and gives the k-th longest queue the k-th fastest server."""

    service: Leaf

    def __init__(self, service: Any) -> None:
        self.service = checks.array("service", service, least=0, most=1)

    def prepare(self, problem: Problem) -> Self:
        _require_queues(problem, "CentralScheduler")
        if problem.space.slots < problem.players:
            raise ValueError("CentralScheduler sees all the queues. Use it without Players.")
        if self.service.shape != (problem.arms,):
            raise ValueError(f"service must have one rate for each of the {problem.arms} servers.")
        return self

    def act(self, key: Array, context: Context, space: Space) -> Decision:
        assert context.x is not None
        queue_key, server_key = random.split(key)
        queues = random.top(queue_key, context.x[:, LENGTH], space.slots)
        servers = space.best(server_key, self.service)
        return Decision(
            jnp.where(queues == jnp.arange(space.slots)[:, None], servers, 0).sum(axis=1)
        )


class _Plan(NamedTuple):
    """What the shared stream says of a round."""

    probes_servers: Array
    probes_queues: Array
    server: Array
    partner: Array
    level: Array


class ADeQuA(Player):
    """Queues that cooperate without talking, after ADeQuA (Sentenac, Boursier and Perchet, 2021).

    They know their own numbers, and share a random stream. In round t, with probability
    `(N + K) t ** -decay`, they all explore: either the servers' rates, without collisions, or each
    other's arrival rates, by colliding in pairs. Otherwise each follows its own estimate of the
    dominant mapping. The backlog is large at first, and drains once exploration is rare.
    """

    decay: float
    number: Array = eqx.field(repr=False)
    shared: Array = eqx.field(repr=False)
    servers: Tally = eqx.field(repr=False)
    partners: Tally = eqx.field(repr=False)
    arrivals: Leaf = eqx.field(repr=False)
    due: Leaf = eqx.field(repr=False)
    schedule: Any = eqx.field(repr=False)
    """This queue's server in each permutation, and where each one's share of (0, 1) ends."""

    def __init__(self, decay: float = 0.25) -> None:
        self.decay = checks.number("decay", decay, above=0, least=0, most=1)
        self.number = self.shared = self.servers = self.partners = self.schedule = UNPREPARED
        self.arrivals, self.due = 0.0, float(_FIRST_PLAN)

    def cost(self) -> Cost:
        return Cost(needs_float64=True)

    def prepare(self, problem: Problem) -> Self:
        _require_queues(problem, "ADeQuA")
        checks.count("the number of servers for ADeQuA", problem.arms, most=_MOST_SERVERS)
        tallies = {"servers": Tally.empty(problem.arms), "partners": Tally.empty(problem.players)}
        return super().prepare(problem).replace(**tallies)

    def seated(self, number: Array, shared: Array) -> Self:
        size = self.servers.count.size
        turns = np.arange(size * size - 2 * size + 2, dtype=np.int32)
        schedule = (turns + number) % size, jnp.asarray((turns + 1) / size)
        return self.replace(number=number, shared=jax.random.key_data(shared), schedule=schedule)

    def act(self, key: Array, context: Context, space: Space) -> Decision:
        plan, (servers, ends) = self._plan(context.round), self.schedule
        usual = servers[(ends[:-1] <= plan.level).sum()]
        arm = jnp.where(plan.probes_servers | plan.probes_queues, plan.server, usual)
        return Decision(arm, option=plan.probes_queues)

    def update(self, key: Array, rows: Rows) -> Self:
        assert rows.round is not None
        assert rows.x is not None
        one = rows.arm.size == 1
        plan = (
            jax.tree.map(lambda v: v[None], self._plan(rows.round[0]))
            if one
            else lax.map(self._plan, rows.round)
        )
        sent = rows._replace(reward=rows.reward["reward"])
        policy = self.replace(
            servers=self.servers.add(sent._replace(valid=rows.valid & plan.probes_servers)),
            partners=self.partners.add(
                sent._replace(arm=plan.partner, valid=rows.valid & plan.probes_queues)
            ),
            arrivals=self.arrivals + (rows.weights * rows.x[:, FRESH]).sum(),
        )
        rounds = rows.round.max() + 1.0
        schedule = lax.cond(
            rounds >= self.due, lambda: policy._scheduled(rounds), lambda: self.schedule
        )
        return policy.replace(
            schedule=schedule, due=jnp.where(rounds >= self.due, _REPLAN_GROWTH * rounds, self.due)
        )

    def rates(self, rounds: Any) -> tuple[Array, Array]:
        """This queue's estimates of the arrival rates `[N]` and the service rates `[K]`."""
        # A fresh packet clears at the servers' mean rate, less half the times its partner sends.
        typical = self.servers.total.sum() / jnp.maximum(self.servers.count.sum(), 1)
        others = jnp.clip(2 - 2 * self.partners.mean / jnp.maximum(typical, 1e-12), 0, 1)
        own = jnp.arange(others.size) == self.number
        return jnp.where(own, self.arrivals / rounds, others), self.servers.mean

    def _scheduled(self, rounds: Array) -> tuple[Array, Array]:
        size = self.servers.count.size
        costs = random.uniform(
            jax.random.fold_in(threefry.wrap(self.shared), 2**32 - 1), (size, size)
        )
        shares = scheduling.dominant_mapping(*self.rates(rounds))
        permutations, weights = scheduling.birkhoff(
            jnp.where(jnp.isnan(shares), 1 / size, shares), costs
        )
        own = jnp.where(jnp.arange(size) == self.number, permutations, 0).sum(axis=1, dtype="int32")
        return own, weights.cumsum()

    def _plan(self, round: Array) -> _Plan:
        queues, size = self.partners.count.size, self.servers.count.size
        key = jax.random.fold_in(threefry.wrap(self.shared), round)
        coin, kind, level, turn = jnp.unstack(random.uniform(key, (4,)))
        explores = coin < (queues + size) * (round + 1.0) ** -self.decay
        on_servers, offset = kind < size / (queues + size), (level * size).astype("int32")
        seats = queues + queues % 2  # with an odd number, one queue meets nobody
        rest = (turn * (seats - 1)).astype("int32")
        partner = round_robin(self.number, seats, rest)
        distance = (self.number - rest) % (seats - 1)
        match = jnp.where(self.number == seats - 1, 0, jnp.minimum(distance, seats - 1 - distance))
        server = (offset + jnp.where(on_servers, self.number, match)) % size
        return _Plan(explores & on_servers, explores & ~on_servers, server, partner, level)
