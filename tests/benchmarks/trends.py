"""Conclusions under moving rates: how often they are wrong, how soon they come, and their cost."""

import os
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import bayesbandit as bb
from tests import trends
from tests.benchmarks.measuring import Row, seconds
from tests.trends import DAYS, POLICIES, REWARDS, SHAPES

RUNS, DAILY, LIVE_DAILY = 1000, 1000, 3000
BETA = bb.models.BetaBernoulli()


def visitors():
    top_two = POLICIES["top-two"](BETA)
    cases = {
        "10% against 11%": (bb.Uniform(), bb.envs.Bernoulli([0.1, 0.11]), 2000, 50_000),
        "5%, 6%, 8%": (bb.TopTwoThompson(BETA), bb.envs.Bernoulli([0.05, 0.06, 0.08]), 500, 14_000),
        "5%, 6%, 8%, with a floor": (top_two, bb.envs.Bernoulli([0.05, 0.06, 0.08]), 500, 14_000),
        "Normal, 0.1 sd apart": (bb.Uniform(), bb.envs.Gaussian([500, 520], 200), 100, 5000),
        "30% against 50%": (bb.Uniform(), bb.envs.Bernoulli([0.3, 0.5]), 20, None),
        "Revenue, 1% and 1.3%": (
            bb.Uniform(),
            trends.world("revenue", [0.01], (1, 1.3)),
            2000,
            None,
        ),
        "29 at 30%, one at 50%": (top_two, bb.envs.Bernoulli([0.3] * 29 + [0.5]), 200, None),
    }
    for name, (policy, world, batch, most) in cases.items():
        size = {"rounds": 120 * batch, "batch": batch, "replicates": RUNS, "progress": False}
        row = bb.simulate(policy, world, **size, seed=0, stop=bb.StopRule()).stopping().iloc[0]
        yield Row(f"{name}: median visitors", row.median_round, "", most=most)


def recommending():
    rng = np.random.default_rng(0)
    for arms in (3, 1000):
        live, times = bb.Experiment(bb.Thompson(BETA), arms, seed=0), []
        late = live.choose(10_000)[1:]  # the first reward never comes
        for _ in range(100):
            early, late = late, live.choose(10_000)
            live.observe(early.id, rng.random(len(early)) < 0.1)
            times.append(seconds(live.recommend))
        early, last = np.mean(times[5:25]), np.mean(times[-20:])
        note = f"{1000 * last:.0f} ms against {1000 * early:.0f}"
        name = f"recommend, {arms:,} arms: cost at 1,000,000 rows over 150,000"
        yield Row(name, last / early, "x", most=2, note=note)


def _judged(name, wrong, found, is_flat_split=False):
    yield Row(f"{name}: false winners", 100 * wrong, "%", most=5)
    note = f"lift {100 * found.lift:.1f}; width over naive {found.width:.2f}"
    yield Row(f"{name}: coverage", 100 * found.difference, "%", 93, note=note)
    if is_flat_split:
        yield Row(f"{name}: width over naive", found.width, "x", most=1.1)


def long_real_paths():
    if "BAYESBANDIT_DATA" not in os.environ:
        return
    paths = trends.asos_paths(Path(os.environ["BAYESBANDIT_DATA"]))
    each, longest = -(-RUNS // len(paths)), max(map(len, paths.values()))
    for way, step in (("forwards", 1), ("backwards", -1)):
        for name, make in POLICIES.items():
            runs = [
                (
                    make(BETA),
                    trends.world("binary", np.resize(path[::step], longest)),
                    10_000 * path.size,
                    10_000,
                    each,
                    seed,
                )
                for seed, path in enumerate(paths.values())
            ]
            wrong = np.mean([trends.wrong_winners(*run) for run in runs])
            found = trends.coverage(log for run in runs for log in trends.logs(*run))
            yield from _judged(f"ASOS {way}, {name}", wrong, found)
    for name, make in POLICIES.items():
        for lifts in ((1, 1.02), (1.02, 1)):
            world = trends.world("binary", paths["4509ec"], lifts)
            wrong = trends.wrong_winners(
                make(BETA), world, 10_000 * paths["4509ec"].size, 10_000, RUNS
            )
            yield Row(f"4509ec, {lifts}, {name}: worse arm named", 100 * wrong, "%", most=5)


def long_shapes():
    for rewards, (base, model) in REWARDS.items():
        for shape, path in SHAPES.items():
            for name, make in POLICIES.items():
                run = make(model), trends.world(rewards, base * path, visitors=DAILY), DAYS * DAILY
                wrong = trends.wrong_winners(*run, DAILY, RUNS)
                found = trends.coverage(trends.logs(*run, DAILY, RUNS))
                is_flat_split = (shape, name) == ("flat", "even")
                yield from _judged(f"{rewards}, {shape}, {name}", wrong, found, is_flat_split)


def long_unequal_arms():
    fixed = trends.BySegment(np.array([0.9, 0.1]))
    policies = {"90:10": fixed} | {name: make(BETA) for name, make in POLICIES.items()}
    for name, policy in policies.items():
        for rates in ((0.01, 0.03), (0.03, 0.01)):
            logs = trends.logs(policy, bb.envs.Bernoulli(rates), 5000, 250, RUNS)
            found = trends.coverage(logs, rates[1] - rates[0], rates[1] / rates[0] - 1)
            note = f"lift {100 * found.lift:.1f}"
            yield Row(f"{rates}, {name}: coverage", 100 * found.difference, "%", 93, note=note)
    for name, make in POLICIES.items():
        world, model = bb.envs.Gaussian([500, 520], [50, 400]), REWARDS["Normal"][1]
        found = trends.coverage(trends.logs(make(model), world, 5000, 250, RUNS), 20, 0.04)
        yield Row(f"Normal, sds 50 and 400, {name}: coverage", 100 * found.difference, "%", 93)


def _live_runs(name, policy, day, arms=3, truth=0.0, days=7):
    """`day(live, number, rng)` serves one day. Tied arms, or the first is best."""
    wrong = []

    def runs():
        for seed in range(RUNS):
            live, rng = bb.Experiment(policy, arms, seed=seed), np.random.default_rng(seed)
            named = set()
            for number in range(days):
                day(live, number, rng)
                named.add(live.recommend().arm)
            wrong.append(bool(named - {None, 0 if truth else None}))
            yield live.log()

    found = trends.coverage(runs(), truth, truth / 0.15)
    yield from _judged(name, np.mean(wrong), found)


def long_retiring():
    def day(live, number, rng):
        if number in (1, 3, 5):  # the worst-looking of five tied arms goes
            live.remove_arm(
                live.log(probs=False).groupby("arm").reward.mean().reindex(live.arms).idxmin()
            )
        visits = live.choose(LIVE_DAILY)
        live.observe(visits.id, rng.random(LIVE_DAILY) < 0.05 * (1 + number / 6))

    for name, make in POLICIES.items():
        yield from _live_runs(f"Retiring, doubling, {name}", make(BETA), day, 5)


def long_contexts():
    def day(effects, live, number, rng, in_turns=False):
        if in_turns:  # top-two is slow on many rows of features, so segments come 150 at a time
            segment = np.arange(LIVE_DAILY) // 150 % 2
            visits = pd.concat([live.choose(150, np.eye(2)[each]) for each in segment[::150]])
        else:
            segment = rng.integers(2, size=LIVE_DAILY)
            visits = live.choose(LIVE_DAILY, np.eye(2)[segment])
        rate = 0.1 * (1 + number / 6) + np.array(effects)[visits.arm, segment]
        live.observe(visits.id, rng.random(LIVE_DAILY) < rate)

    uneven = trends.BySegment(np.array([[0.5, 0.5], [0.95, 0.05]]))
    policy = bb.WithPropensities(uneven, floor=0)
    misleading = partial(day, [[0, 0], [0.02, -0.04]])
    yield from _live_runs("Two segments, +2 and -4 points", policy, misleading, 2, -0.01)
    effects, model = [[0, 0], [0.03, -0.03], [-0.03, 0.03]], bb.models.LinearGaussian(0.3, 0.35)
    for name, make in POLICIES.items():
        tied = partial(day, effects, in_turns=name == "top-two")
        yield from _live_runs(f"Segments, doubling, {name}", make(model), tied)


def long_other_logs():
    base, model = REWARDS["binary"]
    for shape in ("doubling", "fall by half"):
        world = trends.world("binary", base * SHAPES[shape], visitors=DAILY)
        for name, make in POLICIES.items():
            logs = trends.logs(make(model), world, DAYS * DAILY, DAILY, RUNS)
            with warnings.catch_warnings(action="ignore", category=bb.AnalysisWarning):
                found = trends.coverage(log[["arm", "reward", "propensity"]] for log in logs)
            yield Row(
                f"Only propensity, {shape}, {name}: coverage", 100 * found.difference, "%", 93
            )
        run = bb.Thompson(model), world, DAYS * DAILY, DAILY, RUNS
        found = trends.coverage(trends.logs(*run))
        yield from _judged(f"No propensities, {shape}, Thompson", trends.wrong_winners(*run), found)
        world = trends.world("binary", 4 * base * SHAPES[shape], visitors=200)
        run = POLICIES["Thompson"](model), world, DAYS * 200, 1, RUNS
        found = trends.coverage(trends.logs(*run))
        yield from _judged(f"One at a time, {shape}, Thompson", trends.wrong_winners(*run), found)


BENCHMARKS = [
    visitors,
    recommending,
    long_real_paths,
    long_shapes,
    long_unequal_arms,
    long_retiring,
    long_contexts,
    long_other_logs,
]
