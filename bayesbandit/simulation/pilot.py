"""Try a study's policies on a few random pulls, to see whether their priors suit its rewards."""

import math
import weakref
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesbandit import random
from bayesbandit.backend import lanes, threefry
from bayesbandit.core import Context, Decision, Environment, Policy, Problem, Rows, Space, Support
from bayesbandit.designs.floors import even_probs
from bayesbandit.models.conflicts import Conflict, Sample
from bayesbandit.policies.learning import assuming_scale, conflict_of

_INSTANCES = 5
_MOST_ROUNDS, _FEWEST_ROUNDS, _CELLS = 256, 16, 2**16

_suited: dict[tuple[int, ...], object] = {}
"""The studies that passed, while their parts live. A pilot takes as long as a small study."""


def check_scales(
    policies: Iterable[Policy],
    environment: Environment,
    world: Environment,
    problem: Problem,
    replicates: int,
) -> None:
    """Report a policy that most instances contradict. One alone may be a prior's rare draw.

    `world` is the `environment` as prepared.
    """
    rewards = problem.rewards
    if (
        problem.arms == 1
        or problem.players
        or isinstance(rewards, dict)
        or Support(0, 1).covers(rewards)
    ):
        return

    def pair(policy: Policy) -> tuple[int, ...]:
        return id(policy), id(environment), problem.horizon or 0, replicates

    doubtful = [p for p in policies if pair(p) not in _suited and assuming_scale(p)]
    if not doubtful:
        return
    assert problem.horizon is not None
    # With few pulls of each arm, a mild conflict counts. It is at first that a policy locks on.
    fitting = min(_CELLS // (problem.arms * math.prod(problem.x_shape or ())), 64 * problem.arms)
    rounds = np.linspace(0, problem.horizon - 1, np.clip(fitting, _FEWEST_ROUNDS, _MOST_ROUNDS))
    instances = np.linspace(0, replicates - 1, _INSTANCES).astype("int32")
    with lanes.settings():
        space = problem.space.as_arrays()
        pulls = jax.device_get(_pull(world, space, instances, rounds.astype("int32")))
    samples = [_sample(pulls, instance) for instance in range(_INSTANCES)]
    for policy in doubtful:
        found: list[Conflict] = []
        for number, sample in enumerate(samples):
            if number - len(found) > _INSTANCES // 2:
                break
            if conflict := conflict_of(policy, problem, sample):
                found.append(conflict)
        if len(found) > _INSTANCES // 2:
            found[0].report()
        else:
            _remember(pair(policy), policy, environment)


def _remember(pair: tuple[int, ...], *owners: Policy | Environment) -> None:
    _suited[pair] = [weakref.ref(owner, lambda _: _suited.pop(pair, None)) for owner in owners]


def _sample(pulls: Rows, instance: int) -> Sample:
    reward = pulls.reward[instance]
    kept = pulls.valid[instance] & (np.abs(reward) < 1e100)
    x = None if pulls.x is None else pulls.x[instance][kept]
    return Sample(np.asarray(pulls.arm[instance][kept]), reward[kept], x)


@lanes.jit
def _pull(world: Environment, space: Space, instances: Array, rounds: Array) -> Rows:
    """Rows `[instances, rounds, slots]` of random actions."""

    def pull(replicate: Array, number: Array, round: Array) -> Rows:
        instance_key, key = random.split(threefry.fold_in(threefry.seed_key(0), replicate))
        x_key, arm_key, reward_key = random.split(threefry.fold_in(key, number), 3)
        instance = world.without_delay().reset(instance_key, replicate)
        context = Context(round, instance.features(x_key, round))
        decision = Decision(space.random(arm_key), even_probs(space))
        rows = instance.step(reward_key, context, decision)[1]
        return Rows(rows.arm, rows.reward, rows.valid, rows.x)

    over_rounds = jax.vmap(pull, (None, 0, 0))
    return jax.lax.map(lambda each: over_rounds(each, jnp.arange(rounds.size), rounds), instances)
