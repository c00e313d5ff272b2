"""The four headline studies at every size, against Numba and other libraries."""

import gc
from functools import partial

import jax
import numpy as np
import psutil

import bayesbandit as bb
from tests.benchmarks import baselines, rivals
from tests.benchmarks.measuring import Row, best_seconds, seconds
from tests.benchmarks.robust import robust_hierarchy

STUDIES = ("Beta Thompson", "UCB1", "Gaussian Thompson", "linear Thompson")
ARMS = (2, 37, 1000, 10_000)


def pair(study, arms=10, dim=rivals.DIM):
    """Our policy and environment, and the Numba loop."""
    means, models = rivals.means_of(arms), bb.models
    if study == "linear Thompson":
        loop = partial(baselines.linear_thompson, arms, dim)
        return bb.Thompson(models.LinearGaussian()), bb.envs.Linear(arms, dim), loop
    if study == "Gaussian Thompson":
        loop = partial(baselines.gaussian_thompson, means)
        return bb.Thompson(models.NormalNormal()), bb.envs.Gaussian(means), loop
    if study == "UCB1":
        return bb.UCB(), bb.envs.Bernoulli(means), partial(baselines.ucb1, means)
    loop = partial(baselines.beta_thompson, means)
    return bb.Thompson(models.BetaBernoulli()), bb.envs.Bernoulli(means), loop


def ours(policy, world, rounds, replicates, **options):
    """Seconds for a decision, warm."""
    options |= {"replicates": replicates, "seed": 0, "progress": False}
    bb.simulate(policy, world, rounds=max(2, options.get("batch", 1)), **options)
    run = partial(bb.simulate, policy, world, rounds=rounds, **options)
    first = seconds(run)
    repeats = min(8, max(int(1.5 / first), first < 10))  # other rounds may need other buffers
    return min([first, *(seconds(run) for _ in range(repeats))]) / rounds / replicates


def against_numba(name, study, rounds, replicates, least=None, **shape):
    policy, world, loop = pair(study, **shape)
    mine, rng = ours(policy, world, rounds, replicates), np.random.default_rng(0)
    # Its time for a decision does not depend on the replicates, so a second's worth is enough.
    loop(2, 1, rng)
    once = seconds(partial(loop, rounds, 1, rng))
    few = min(replicates, int(0.3 / once))
    theirs = best_seconds(partial(loop, rounds, few, rng), repeats=2)[0] / few if few else once
    note = f"{mine * 1e9:,.1f} ns; {rounds:,} rounds x {replicates:,}"
    return Row(f"{study}, {name}: over Numba", theirs / rounds / mine, "x", least, note=note)


def arms():
    """Ten rounds for each arm, and replicates enough for a second or more."""
    for size, replicates in zip(ARMS, (32_768, 4096, 256, 8), strict=True):
        for study in STUDIES:
            fewer = max(2, replicates // 16) if study == "linear Thompson" else replicates
            yield against_numba(f"{size:,} arms", study, max(1000, 10 * size), fewer, 1, arms=size)


def replicates():
    for size, rounds in ((1, 10**6), (7, 100_000), (1000, 1000), (100_000, 100)):
        for study in STUDIES:
            yield against_numba(f"{size:,} replicates", study, rounds, size)


def features():
    for dim, size in ((5, 2048), (30, 256), (200, 8)):
        yield against_numba(f"{dim} features", "linear Thompson", 1000, size, dim=dim)


def batches():
    for batch in (1, 100, 10_000):
        for study in STUDIES:
            for size in (1, 256):
                spent = ours(*pair(study)[:2], 10_000 * (10 if size == 1 else 1), size, batch=batch)
                yield Row(f"{study}, batches of {batch:,} x {size}: a decision", spent * 1e9, "ns")


def libraries():
    """One replicate. Slow libraries play fewer rounds, less their time to set up."""
    cases = [(10, 100), (2, 1000), *((size, max(10_000, 10 * size)) for size in (2, 10, *ARMS[1:]))]
    for size, rounds in cases:
        for study in STUDIES:
            mine, theirs = ours(*pair(study, size)[:2], rounds, 1), {}
            # The last two are many times slower already at 1,000 arms.
            for library in rivals.LIBRARIES[: 2 if size > 1000 else None]:
                if (setting_up := library(study, size, 1)) is None:
                    continue
                (start,), few = best_seconds(setting_up, repeats=1), 1
                while True:
                    few = min(4 * few, rounds)
                    spent = seconds(library(study, size, few))
                    if few == rounds or spent > 0.15 + 3 * start:
                        break
                theirs[library.__name__] = spent / few if few == rounds else (spent - start) / few
            note = ", ".join(f"{name} {spent * 1e6:,.1f}" for name, spent in theirs.items())
            yield Row(
                f"{study}, {size:,} arms, {rounds:,} rounds: over the fastest",
                min(theirs.values()) / mine,
                "x",
                least=2 if rounds > 100 else None,
                note=f"{mine * 1e6:,.2f} us; {note}",
            )


def scaling():
    def hierarchy(arms):
        model = bb.Model(robust_hierarchy, arms, {"arms": arms})
        return bb.Thompson(model), model

    cases = [(study, lambda k, s=study: pair(s, k)[:2], 2048, 12) for study in STUDIES]
    for name, build, size, most in [*cases, ("SMC", hierarchy, 8, 15)]:
        base = ours(*build(10), 1000, size)
        for what, arms, rounds, count in (
            ("rounds", 10, 10_000, size),
            ("replicates", 10, 1000, 10 * size),
            ("arms", 100, 1000, size),
        ):
            ratio = ours(*build(arms), rounds, count) * rounds * count / (base * 1000 * size)
            yield Row(f"{name}: time for ten times the {what}", ratio, "x", most=most)


def repeated_calls():
    def call(number):
        policy = bb.Thompson(bb.models.BetaBernoulli(1 + number / 100))
        world = bb.envs.Bernoulli(np.random.default_rng(number).random(10))
        bb.simulate(policy, world, rounds=100, replicates=64, seed=number).summary()

    def megabytes():
        gc.collect()
        return psutil.Process().memory_info().rss / 1e6

    def listen(event, duration, **details):
        compiled.append(event.endswith("backend_compile_duration"))

    for number in range(20):
        call(number)
    compiled, before = [], megabytes()
    jax.monitoring.register_event_duration_secs_listener(listen)
    spent = seconds(lambda: [call(number) for number in range(20, 220)])
    jax.monitoring.unregister_event_duration_listener(listen)
    yield Row("200 calls with new numbers: compilations", sum(compiled), "", most=0)
    yield Row("200 calls with new numbers: growth", megabytes() - before, "MB", most=5)
    yield Row("200 calls with new numbers: a call", spent * 5, "ms")


BENCHMARKS = [arms, replicates, features, batches, libraries, scaling, repeated_calls]
