import jax
import jax.numpy as jnp
import numpy as np

import bayesbandit as bb
from bayesbandit.backend import lanes

BINARY = bb.Support(0, 1, integer=True)
KEY = jax.random.key(0)


def problem(arms, rewards=BINARY, slots=1, horizon=1000, **more):
    space = bb.spaces.TopK(slots).prepare(arms)
    return bb.Problem(tuple(range(arms)), space, rewards, horizon=horizon, **more)


def rows(arm, reward, valid=None, **more):
    valid = np.ones(len(arm), bool) if valid is None else valid
    return bb.Rows(
        jnp.asarray(arm, "int32"), jnp.asarray(reward, float), jnp.asarray(valid), **more
    )


def at(round, x=None):
    return bb.Context(jnp.asarray(round, "int32"), x)


def many(function, count, seed=0):
    """`function(key)` for many keys."""
    keys = jax.random.split(jax.random.key(seed), count)
    return jax.device_get(lanes.jit(jax.vmap(function))(keys))


def assert_frequencies(draws, probs):
    probs = np.asarray(probs, float)
    seen = np.bincount(np.ravel(draws), minlength=probs.size) / np.size(draws)
    assert (abs(seen - probs) <= 4.5 * np.sqrt(probs * (1 - probs) / np.size(draws)) + 1e-7).all()


def assert_regret(result, expected):
    """`expected` maps policies to (mean, standard error). Allows four combined errors."""
    table = result.summary()
    for name, (mean, se) in expected.items():
        row = table.loc[[name]].iloc[0]
        assert abs(row.regret - mean) <= 4 * np.hypot(row.se, se), (name, row.regret, row.se)
