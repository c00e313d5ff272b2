"""Two real searches: the NAS-Bench-Macro table, and small networks trained on digits."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

import bayesbandit as bb

LAYERS = {f"layer {number}": [0, 1, 2] for number in range(1, 9)}
TOP, CAP = 93.056, 50e6


def macro_table(folder):
    table = pd.read_csv(
        folder / "nas_bench_macro_cifar10.csv", dtype={"arch": str}, index_col="arch"
    )
    return table.assign(value=table[["acc1", "acc2", "acc3"]].mean(axis=1))


def name_of(architecture):
    return "".join(map(str, architecture.values()))


def macro_space(table, capped):
    flops = table.flops.to_dict()
    return bb.spaces.Product(LAYERS, (lambda net: flops[name_of(net)] <= CAP) if capped else None)


def evaluations_to_goal(policies, table, capped=False, rounds=200, replicates=200):
    """To the top 0.1%, or under the cap to the optimum; infinite where a run never gets there."""
    world = bb.envs.Architectures(macro_space(table, capped), table[["acc1", "acc2", "acc3"]])
    result = bb.simulate(
        policies, world, rounds=rounds, replicates=replicates, seed=0, record=rounds, progress=False
    )
    reached = result.metrics.shortfall <= (0 if capped else table.value.max() - TOP)
    return (reached.argmax("round") + 1).where(reached.any("round"), np.inf).to_pandas().T


def largest_first(table, capped):
    ranked = table[table.flops <= (CAP if capped else np.inf)].sort_values(
        "flops", ascending=False, kind="stable"
    )
    return 1 + np.argmax(ranked.value >= (ranked.value.max() - 1e-6 if capped else TOP))


NETWORKS = {
    "depth": [1, 2, 3],
    "width": [8, 16, 32, 64],
    "activation": [jax.nn.relu, jnp.tanh, jax.nn.gelu, jax.nn.sigmoid],
    "skip": [False, True],
    "rate": [1e-3, 3e-3, 1e-2, 3e-2],
}


@partial(jax.jit, static_argnames=("depth", "width", "activation", "skip"))
def accuracy(images, labels, depth, width, activation, skip, rate):
    """On the images after the first 1,200, after 150 steps of Adam on those."""
    sizes, keys = [64, *[width] * depth, 10], jax.random.split(jax.random.key(0), depth + 1)
    shapes = zip(keys, sizes, sizes[1:], strict=False)
    layers = [(jax.random.normal(key, (m, n)) / m**0.5, jnp.zeros(n)) for key, m, n in shapes]

    def logits(layers, x):
        for number, (weights, bias) in enumerate(layers[:-1]):
            x = activation(x @ weights + bias) + (x if skip and number else 0)
        return x @ layers[-1][0] + layers[-1][1]

    def loss(layers):
        return optax.softmax_cross_entropy_with_integer_labels(
            logits(layers, images[:1200]), labels[:1200]
        ).mean()

    def step(_, state):
        updates, moments = optax.adam(rate).update(jax.grad(loss)(state[0]), state[1])
        return optax.apply_updates(state[0], updates), moments

    layers = jax.lax.fori_loop(0, 150, step, (layers, optax.adam(rate).init(layers)))[0]
    return (logits(layers, images[1200:]).argmax(axis=1) == labels[1200:]).mean()


def search_digits(budget):
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    return bb.search(NETWORKS, lambda network: accuracy(images / 16, labels, **network), budget)
