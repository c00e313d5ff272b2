"""Try a study's policies on a few random pulls, to see whether their priors suit its rewards."""

import math
import weakref
from collections.abc import Iterable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesbandit.backend import lanes, threefry
from bayesbandit.core import Context, Decision, Environment, Policy, Problem, Rows, Space, Support
from bayesbandit.designs.floors import even_probs
from bayesbandit.envs.generative import Generative
from bayesbandit.models.conflicts import Conflict, Sample
from bayesbandit.policies.learning import assuming_scale, conflict_of, models_of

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
    doubtful = [policy for policy in doubtful if not _is_own_prior(policy, environment, problem)]
    if not doubtful:
        return
    assert problem.horizon is not None
    # With few pulls of each arm, a mild conflict counts. It is at first that a policy locks on.
    fitting = min(_CELLS // (problem.arms * math.prod(problem.x_shape or ())), 64 * problem.arms)
    count = int(np.clip(fitting, _FEWEST_ROUNDS, _MOST_ROUNDS))
    # Each instance stays at one time, so that drift is not taken for noise.
    rounds = np.linspace(0, problem.horizon - 1, _INSTANCES).astype("int32")
    instances = np.linspace(0, replicates - 1, _INSTANCES).astype("int32")
    with lanes.settings():
        space = problem.space.as_arrays()
        words = np.random.default_rng(0).integers(
            2**32, size=(_INSTANCES, count, 4, 2), dtype="uint32"
        )
        pull = lanes.jit(_pull, effort="none")
        pulls = jax.device_get(pull(world, space, instances, rounds, words))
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


def _is_own_prior(policy: Policy, environment: Environment, problem: Problem) -> bool:
    """Whether the world is drawn from the policy's very prior, which it cannot contradict."""
    if not isinstance(environment, Generative) or environment.latents:
        return False
    return any(model.binding(problem).program is environment.program for model in models_of(policy))


def _remember(pair: tuple[int, ...], *owners: Policy | Environment) -> None:
    _suited[pair] = [weakref.ref(owner, lambda _: _suited.pop(pair, None)) for owner in owners]


def _sample(pulls: Rows, instance: int) -> Sample:
    reward = pulls.reward[instance]
    kept = pulls.valid[instance] & (np.abs(reward) < 1e100)
    x = None if pulls.x is None else pulls.x[instance][kept]
    return Sample(np.asarray(pulls.arm[instance][kept]), reward[kept], x)


def _pull(world: Environment, space: Space, instances: Array, rounds: Array, words: Array) -> Rows:
    """Rows `[instances, pulls, slots]` of arms in turn, or of random actions.

    The keys' `words` are `[instances, pulls, 4, 2]`. Making them here would double the compiling.
    """

    def pull(instance: Environment, round: Array, number: Array, words: Array) -> Rows:
        _, x_key, arm_key, reward_key = threefry.wrap(words)
        context = Context(round, instance.features(x_key, round))
        arm = (number % space.arms)[None] if space.is_single else space.random(arm_key)
        rows = instance.step(reward_key, context, Decision(arm, even_probs(space)))[1]
        return Rows(rows.arm, rows.reward, rows.valid, rows.x)

    def of_instance(replicate: Array, round: Array, words: Array) -> Rows:
        instance = world.without_delay().reset(threefry.wrap(words[0, 0]), replicate)
        stride = max(1, space.arms // len(words))
        numbers = stride * jnp.arange(len(words), dtype="int32")
        return jax.vmap(partial(pull, instance, round))(numbers, words)

    return jax.vmap(of_instance)(instances, rounds, words)
