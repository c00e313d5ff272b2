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
from bayesbandit.inference.weighted import density_error
from bayesbandit.models.conflicts import Sample
from bayesbandit.policies.learning import conflict_of
from bayesbandit.spaces import TopK


def replay(log: Log, policy: Policy, x: Any, names: Any, seed: int) -> np.ndarray:
    """The policy's probabilities `[N, K]` in each row; its choice, where it does not know them.

    On a log of uniform choices, the rows that it keeps are distributed as a run of its own would
    be, of about N / K rounds (Li et al., 2011).
    """
    size, arms = log.arm.size, len(log.labels)
    learns = type(policy).update is not Policy.update
    if learns and not np.allclose(
        log.propensity, 1 / arms, rtol=0.02, atol=min(0.005, 0.1 / arms) + 1e-9
    ):
        raise ValueError(
            f"{type(policy).__name__} learns, so it can be replayed only on a log in which each "
            f"of the {arms} arms always had probability 1/{arms}. Give fixed probabilities as the "
            "target."
        )
    checks.memory("The target's probabilities", 24.0 * size * arms, "Use fewer rows.")
    whole = bool((log.reward % 1 == 0).all())
    values = np.unique(log.reward)
    rewards = Support.of(values) if values.size <= 100 else Support(values[0], values[-1], whole)
    space, shape = TopK(1).prepare(arms), None if x is None else x.shape[1:]
    problem = Problem(
        log.labels,
        space,
        rewards,
        x_shape=shape,
        x_per_arm=False,
        x_names=names,
        horizon=max(1, size // arms),
        most_rows=size,
    )
    with lanes.settings():
        prepared = policy.prepare(problem).as_arrays()
        if conflict := conflict_of(policy, problem, Sample(log.arm, log.reward, x)):
            conflict.report()
        rows = log.arm.astype(np.int32), log.reward, x
        probs, diagnostics = jax.device_get(_run(prepared, space, rows, threefry.seed_key(seed)))
    if (error := density_error(diagnostics)) is not None:
        raise error
    if not (abs(probs.sum(axis=1) - 1) < 1e-4).all():
        raise ArithmeticError(f"{type(policy).__name__} chose no valid arm: a score was NaN.")
    return probs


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
        return probs, policy.diagnostics()

    return lanes.vmap(run)(policy, rows, key)
