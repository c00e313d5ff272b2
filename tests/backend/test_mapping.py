"""`lanes.vmap` must agree with `jax.vmap`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from bayesbandit.backend import lanes

TABLE = np.arange(30.0) ** 2


def key(index):
    return jax.random.fold_in(jax.random.key(3), index)


# Each takes a vector [4], a matrix [3, 4] and an index in 0..2.
FUNCTIONS = {
    "broadcasts": lambda v, m, i: (v[:, None] * m.T + i, jnp.where(i > 0, v, m), jnp.clip(m, v, 1)),
    "reductions": lambda v, m, i: (
        m.sum(0),
        m.max(),
        (m * v).argmax(1),
        (v > 0).any(),
        m.cumsum(1),
    ),
    "shapes": lambda v, m, i: (
        jnp.concatenate([m, v[None]])[::-1, 1::2].reshape(-1),
        jnp.stack([v, m[0]], -1),
        jnp.split(m, 2, axis=1),
        jnp.pad(v, 1),
        tuple(m),
    ),
    "lookups": lambda v, m, i: (
        v[i],
        v[i - 2],
        v[i + 9],
        m[i],
        m[i, i],
        m[:, i],
        v[jnp.array([i, 0, -1])],
        jnp.asarray(TABLE)[i * 9],
        jnp.take(v, jnp.array([i, 9]), mode="fill", fill_value=-1),
        m[jnp.array([i, 1])],
        m[:, jnp.array([i, 1])],
    ),
    "scatters": lambda v, m, i: (
        v.at[i].add(1),
        m.at[i].set(v),
        v.at[jnp.array([i, i, 3, 9])].add(m[0]),
        m.at[jnp.array([i, 0, -1])].add(m),
        v.at[jnp.array([i])].add(m[0, :1]),
        v.at[jnp.array([i - 1, i + 2])].add(m[0, :2], mode="drop", wrap_negative_indices=False),
        v.at[jnp.array([i + 2])].add(1, mode="clip"),
    ),
    "algebra": lambda v, m, i: (
        m @ v,
        v @ v,
        m @ m.T,
        jnp.einsum("ij,ij->i", m, m),
        jnp.outer(v, v),
        jnp.linalg.cholesky(m @ m.T + jnp.eye(3)),
        jnp.sort(v),
    ),
    "gradient": lambda v, m, i: jax.grad(
        lambda v: jax.nn.softplus(m @ v)[i] + jax.nn.relu(v).sum()
    )(v),
    "gradient of a lookup": lambda v, m, i: jax.grad(
        lambda m: (m.T[jnp.array([i, 0, i])] ** 2 * v[:3]).sum()
    )(m),
    "factorisations": lambda v, m, i: (
        jnp.linalg.solve(m @ m.T + jnp.eye(3), v[:3]),
        jnp.linalg.eigvalsh(jnp.stack([m @ m.T, m[:, :3].T @ m[:, :3]])),
    ),
    "cond": lambda v, m, i: (
        lax.cond(v[0] > 0, lambda: (v * 2, 1), lambda: (m[0], 2)),
        lax.switch(i, [jnp.sin, jnp.cos, jnp.ones_like], v),
    ),
    "while": lambda v, m, i: lax.while_loop(
        lambda c: c[0] < i + 1,
        lambda c: (c[0] + 1, c[1] + c[2], c[2] * v),
        (0, jnp.zeros(4), jnp.ones(4)),
    ),
    "scan": lambda v, m, i: lax.scan(
        lambda c, row: ((c[1] + i, c[0] + row * v), c[0].sum()),
        (jnp.zeros(4),) * 2,
        m,
        reverse=True,
    ),
    "random": lambda v, m, i: (
        jax.random.normal(jax.random.split(key(i), 3)[2], (2, 3)),
        jax.random.gamma(key(i), jnp.abs(v) + 1),
        jax.random.randint(key(i), (), 0, 9),
    ),
    "nested": lambda v, m, i: lanes.vmap(lambda column: (column * v[i]).sum())(lanes.Lanes(m)).data,
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.extended
def test_agrees_with_jax_vmap(name):
    rng, function = np.random.default_rng(0), FUNCTIONS[name]
    arguments = rng.normal(size=(4, 5)), rng.normal(size=(3, 4, 5)), np.array([0, 2, 1, 1, 0])
    choices = list(itertools.product([True, False], repeat=3))[:-1]

    @jax.jit
    def both(arguments):
        results = []
        for mapped in choices:
            given = [a if m else a[..., 0] for a, m in zip(arguments, mapped, strict=True)]
            ours = lanes.vmap(function)(
                *(lanes.Lanes(a) if m else a for a, m in zip(given, mapped, strict=True))
            )
            ours = [lanes.spread(x, 5).data for x in jax.tree.leaves(ours, is_leaf=lanes.is_lanes)]
            theirs = jax.vmap(function, [-1 if m else None for m in mapped], -1)(*given)
            results += zip(ours, jax.tree.leaves(theirs), strict=True)
        return results

    for ours, theirs in both(arguments):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def test_results_that_do_not_vary_stay_shared():
    varying, shared = lanes.vmap(lambda a, b: (a + b, b * 2))(lanes.Lanes(jnp.ones(3)), 1.0)
    assert lanes.is_lanes(varying)
    assert not lanes.is_lanes(shared)


def test_a_long_maximum_finds_every_entry():
    def largest(place):
        return lanes.vmap(jnp.max)(jnp.where(jnp.arange(300) == place, place, -1))

    assert lax.map(largest, jnp.arange(300)).tolist() == list(range(300))


def test_lapack_never_gets_a_batch():
    def solve(matrices, vector):
        return jnp.linalg.solve(matrices[0], vector), jnp.linalg.cholesky(matrices)

    arguments = lanes.Lanes(jnp.ones((2, 3, 3, 64))), jnp.ones(3)
    program = jax.jit(lanes.vmap(solve)).trace(*arguments).lower().as_text()
    calls = [line for line in program.splitlines() if "custom_call @lapack" in line]
    assert len(calls) >= 3 or jax.default_backend() != "cpu"
    assert not [call for call in calls if "x3x3x" in call]
