"""Run a policy along a log, letting it learn only from the rows where it agrees."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesbandit import random
from bayesbandit.backend import lanes, threefry
from bayesbandit.core import Context, Policy, Problem, Rows, Space, Support
from bayesbandit.data import checks
from bayesbandit.data.logs import Log
from bayesbandit.data.schema import Schema
from bayesbandit.inference.weighted import broken_densities, check_densities
from bayesbandit.models import observations
from bayesbandit.models.conflicts import Sample
from bayesbandit.policies.learning import conflict_of, models_of
from bayesbandit.spaces import TopK


def replay(
    log: Log, policy: Policy, x: np.ndarray | None, schema: Schema | None, seed: int
) -> np.ndarray:
    """The policy's probabilities `[N, K]` in each row; its choice, where it does not know them.

    On a log of uniform choices, the rows that it keeps are distributed as a run of its own would
    be, of about N / K rounds (Li et al., 2011).
    """
    size, arms = log.arm.size, len(log.labels)
    checks.memory("The target's probabilities", 24.0 * size * arms, "Use fewer rows.")
    whole = bool((log.reward % 1 == 0).all())
    values = np.unique(log.reward)
    rewards = Support.of(values) if values.size <= 100 else Support(values[0], values[-1], whole)
    space = TopK(1).prepare(arms)
    problem = Problem(log.labels, space, rewards, horizon=max(1, size // arms), most_rows=size)
    problem = problem.with_schema(schema)
    with lanes.settings():
        prepared = policy.prepare(problem).as_arrays()
        _check_uniform(log, policy, prepared.learns(problem))
        for model in models_of(policy):
            observations.check_indices(
                model.binding(problem).program, log.arm, x, np.flatnonzero(log.kept)
            )
        if conflict := conflict_of(policy, problem, Sample(log.arm, log.reward, x)):
            conflict.report()
        rows = log.arm.astype(np.int32), log.reward, x
        probs, broken = jax.device_get(_run(prepared, space, rows, threefry.seed_key(seed)))
    check_densities(broken)
    if not (abs(probs.sum(axis=1) - 1) < 1e-4).all():
        raise ArithmeticError(f"{type(policy).__name__} chose no valid arm: a score was NaN.")
    return probs


def _check_uniform(log: Log, policy: Policy, learns: bool) -> None:
    arms = len(log.labels)
    if learns and not np.allclose(
        log.propensity, 1 / arms, rtol=0.02, atol=min(0.005, 0.1 / arms) + 1e-9
    ):
        raise ValueError(
            f"{type(policy).__name__} learns, so it can be replayed only on a log in which each "
            f"of the {arms} arms always had probability 1/{arms}. Give fixed probabilities as the "
            "target."
        )


@lanes.jit
def _run(policy: Policy, space: Space, rows: Any, key: Array) -> tuple[Array, dict[str, Array]]:
    def step(state: tuple[Policy, Array, Array], row: Any) -> tuple[Any, Array]:
        (policy, round, key), (arm, reward, x) = state, row
        key, act_key, update_key = random.split(key, 3)
        context = Context(round, None if x is None else jnp.broadcast_to(x, (space.arms, *x.shape)))
        decision = policy.act(act_key, context, space)
        decision = decision._replace(arm=jnp.atleast_1d(decision.arm).astype("int32"))
        agrees = decision.arm == arm
        seen = Rows.answering(context, decision, reward[None])._replace(valid=agrees)
        chosen = (jnp.arange(space.arms) == decision.arm[0]).astype(float)
        probs = chosen if decision.probs is None else decision.probs
        return (policy.update(update_key, seen), round + agrees[0], key), probs

    def run(policy: Policy, rows: Any, key: Array) -> Any:
        reset_key, run_key = random.split(key)
        (policy, _, _), probs = lax.scan(
            step, (policy.reset(reset_key), jnp.int32(0), run_key), rows
        )
        return probs, broken_densities(policy)

    return lanes.vmap(run)(policy, rows, key)
