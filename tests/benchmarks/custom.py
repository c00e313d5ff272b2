"""Models without a conjugate update, and contextual studies on real tables."""

import os
import warnings
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import bayesbandit as bb
from tests import zoo
from tests.benchmarks.measuring import Row, best_seconds, in_new_process
from tests.benchmarks.robust import nuts_refit_seconds, robust_hierarchy

ENGINES = ("smc", "nuts", "svi", "laplace")


def speed():
    model = bb.Model(robust_hierarchy, 10)

    def run():
        return bb.simulate(
            bb.Thompson(model), model, rounds=1000, replicates=32, seed=0, progress=False
        )

    refit = nuts_refit_seconds()
    (short,) = best_seconds(run, repeats=2)
    note = f"{short / 32e-3:.1f} us against {refit * 1e3:.1f} ms"
    yield Row("SMC: speed over a NUTS refit", refit / (short / 32_000), "x", least=300, note=note)


def large_fit():
    setup = """
from tests.zoo import logit_normal
rng = np.random.default_rng(0)
arm = rng.integers(0, 8, 10**6)
reward = rng.random(10**6) < 0.1 + 0.01 * arm
"""
    took, _ = in_new_process(setup, "bb.Model(logit_normal, 8).fit(arm, reward).summary()")
    yield Row("Hierarchical fit and summary, 1,000,000 rows: first call", took, "s", most=10)


def tables():
    if "BAYESBANDIT_DATA" not in os.environ:
        return
    for name, rounds, most in (("shuttle", 10_000, 1000), ("mushroom", 8124, None)):
        table = pd.read_csv(Path(os.environ["BAYESBANDIT_DATA"]) / f"{name}.csv.gz")
        world = bb.envs.Classification(
            table.drop(columns="split", errors="ignore"), "class", intercept=name == "shuttle"
        )
        policy = bb.Thompson(bb.models.LinearGaussian(noise=0.3, intercept=False))
        run = partial(
            bb.simulate, policy, world, rounds=rounds, replicates=16, seed=0, progress=False
        )
        took, (row,) = best_seconds(run, repeats=1)[0], run().summary().itertuples()
        note = f"se {row.se:.1f}; {world.problem().x_shape[0]} features; {took:.1f} s in all"
        yield Row(f"{name}: errors in {rounds:,} rounds", row.regret, "", most=most, note=note)


def long_accuracy():
    """The largest errors over the arms, for typical data and for data far in the prior's tail."""
    for name in zoo.CASES:
        for engine in ("simulation", *ENGINES):
            inference, errors = engine, []
            with warnings.catch_warnings(record=True, action="always") as caught:
                for far in (False, True):
                    model, data, reference = zoo.prepared(name, far)
                    if engine == "simulation":
                        inference = bb.SMC(256)
                    posterior = model.fit(*data.rows(slice(None)), inference=inference)
                    errors.append(zoo.errors(posterior, data, reference))
            mean, sd = np.max(errors, axis=0)
            note = f"sd off by {sd:.0%}" + "; warned" * bool(caught)
            yield Row(f"{name}, {engine}: error of the mean", mean, "sd", note=note)
        jax.clear_caches()


def long_regret():
    for model in (bb.models.BetaBernoulli(arms=10), bb.models.NormalNormal(arms=10)):
        policies = {name: bb.Thompson(model, name) for name in ("conjugate", *ENGINES)}
        with warnings.catch_warnings(action="ignore", category=bb.FitWarning):
            result = bb.simulate(
                policies, model, rounds=1000, replicates=300, seed=0, progress=False
            )
        table = result.summary("conjugate")
        for engine, row in table.drop("conjugate").iterrows():
            excess, se = 100 * row[["difference", "difference_se"]] / table.regret["conjugate"]
            limits = {"least": -10, "most": 10} if engine in ("smc", "nuts") else {}
            note = f"se {se:.1f}; poor fits in {row.poor_fit_share:.0%} of replicates"
            yield Row(
                f"{type(model).__name__}, {engine}: regret over exact",
                excess,
                "%",
                **limits,
                note=note,
            )


def long_regret_of_many_arms():
    model = bb.Model(robust_hierarchy, 100, {"arms": 100})
    policies = {"default": bb.Thompson(model), "2,048": bb.Thompson(model, bb.SMC(2048))}
    result = bb.simulate(policies, model, rounds=1000, replicates=64, seed=0, progress=False)
    table = result.summary("2,048")
    excess, se = 100 * table.loc["default", ["difference", "difference_se"]] / table.regret["2,048"]
    yield Row("100 arms: regret over 2,048 particles'", excess, "%", -10, 10, f"se {se:.1f}")


BENCHMARKS = [speed, large_fit, tables, long_accuracy, long_regret, long_regret_of_many_arms]
