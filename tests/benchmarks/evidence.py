"""VBOS, DATS and the analysis of logs."""

import itertools
from functools import partial

import numpy as np
import pandas as pd

import bayesbandit as bb
from bayesbandit.core import Cumulants
from bayesbandit.vbos import solve_with_cvxpy
from tests import coverage
from tests.benchmarks import baselines
from tests.benchmarks.conjugate import MEANS
from tests.benchmarks.measuring import Row, best_seconds, seconds


def study(policy, environment, rounds=1000, replicates=2048):
    size = {"rounds": rounds, "replicates": replicates}
    return partial(bb.simulate, policy, environment, **size, seed=0, progress=False)


def speed():
    rng, beta = np.random.default_rng(0), bb.models.BetaBernoulli()
    clicks, gaussian = bb.envs.Bernoulli(MEANS), bb.envs.Gaussian(MEANS)
    problems = [Cumulants(rng.normal(MEANS, 0.2), rng.uniform(0.05, 0.5, 10)) for _ in range(50)]
    cvxpy = np.median([solve_with_cvxpy(arms, None, tolerance=1e-8)[1] for arms in problems])
    jobs = (
        partial(baselines.beta_thompson, MEANS, 1000, 2048, rng),
        study(bb.VBOS(bb.models.NormalNormal()), gaussian),
        study(bb.VBOS(beta), clicks),
        study(bb.DATS(), gaussian),
    )
    numba, normal_vbos, *others = np.array(best_seconds(*jobs, repeats=3)) / 2_048_000
    note = f"{normal_vbos * 1e9:.0f} ns against {cvxpy * 1e6:.0f} us"
    yield Row("Gaussian VBOS: speed over CVXPY's solver", cvxpy / normal_vbos, "x", 2000, note=note)
    for name, took in zip(("Beta VBOS", "DATS"), others, strict=True):
        note = f"{took * 1e9:.0f} ns against {numba * 1e9:.0f}"
        yield Row(f"{name}: cost in Numba Thompson decisions", took / numba, "x", most=5, note=note)


def large_log():
    rng = np.random.default_rng(0)
    probs = np.repeat(rng.dirichlet([5] * 10, 1000), 1000, axis=0)
    arm = (rng.random((10**6, 1)) > probs.cumsum(axis=1)).sum(axis=1)
    columns = {"arm": arm, "reward": rng.normal(arm), "propensity": probs[np.arange(10**6), arm]}
    log = pd.DataFrame(columns | {f"p_{k}": p for k, p in enumerate(probs.T)})
    log["batch"] = log.index // 1000
    first, warm = (seconds(partial(bb.estimate, log)) for _ in range(2))
    yield Row("estimate, 1,000,000 rows: first call", first, "s", most=2, note=f"warm {warm:.1f} s")
    views = {
        "batches": log,
        "contexts": log.drop(columns="batch"),
        "only propensity": log[["arm", "reward", "propensity"]],
    }
    kinds = {"means": {}, "control": {"control": 0}, "anytime": {"control": 0, "anytime": True}}
    for (view, rows), (kind, options) in itertools.product(views.items(), kinds.items()):
        took = best_seconds(partial(bb.estimate, rows, **options), repeats=2)[0]
        yield Row(f"estimate, 1,000,000 rows, {view}, {kind}: warm", took, "s", most=1)
    yield Row("evaluate, 1,000,000 rows", seconds(partial(bb.evaluate, log, [0.1] * 10)), "s")


def long_regret():
    model = bb.models.NormalNormal(sd=100, noise=0.64)
    policies = {
        "Thompson": bb.Thompson(model),
        "DATS()": bb.DATS(),
        "DATS(c=1)": bb.DATS(c=1),
        "TS-DR": bb.DATS(estimator="dr"),
        "TS-IPW": bb.DATS(estimator="ipw"),
        "DATS(0, clip=0.001)": bb.DATS(0, clip=0.001),
    }
    result = study(
        policies, bb.envs.Gaussian([0, -0.05, 0.15, 0.02, 0.28, 0.2], 0.64), 10_000, 1000
    )()
    for name, row in result.summary().iterrows():
        lost = result.diagnostics.removed.sel(policy=name, arm=4).mean().item()
        yield Row(
            f"Six arms, {name}: regret",
            row.regret,
            "",
            note=f"se {row.se:.1f}; best arm removed in {lost:.1%}",
        )
    model = bb.models.BetaBernoulli(arms=10)
    policies = {policy.__name__: policy(model) for policy in (bb.Thompson, bb.IDS, bb.VBOS)}
    policies["Thompson with propensities"] = bb.WithPropensities(policies["Thompson"])
    for name, row in study(policies, model, 1000, 1000)().summary().iterrows():
        most = 21 if name == "IDS" else None
        yield Row(f"Ten arms, {name}: regret", row.regret, "", most=most, note=f"se {row.se:.1f}")


def long_coverage():
    for family, spacing, contexts in coverage.SCENARIOS:
        table = coverage.measure(family, spacing, contexts, 2000)
        ours, plain, naive = (
            100 * coverage.least_coverage(table, f"{kind}covered")
            for kind in ("", "plain_", "naive_")
        )
        name, often = f"{family}, {spacing}{', contexts' * contexts}", table[table.n > 200]
        yield Row(
            f"{name}: least coverage", ours, "%", 93, note=f"plain {plain:.1f}; naive {naive:.1f}"
        )
        note = f"over naive {(often.width / often.naive_width).median():.2f}"
        yield Row(
            f"{name}: width over plain",
            coverage.width_ratio(table),
            "x",
            most=None if contexts else 1.25,
            note=note,
        )


BENCHMARKS = [speed, large_log, long_regret, long_coverage]
