"""Structured problems at 256 replicates against plain loops, and the real searches."""

import os
from functools import partial
from pathlib import Path

import numpy as np

import bayesbandit as bb
from tests import architectures
from tests.benchmarks import structured_loops as loops
from tests.benchmarks.measuring import Row, best_seconds, seconds

REPLICATES, LOOPED = 256, 4
THOMPSON, NINE = bb.Thompson(bb.models.BetaBernoulli()), np.arange(1, 10) / 10
QUALITIES = np.array([0.5, 0.9, 0.3, 0.7, 0.3, 0.9, 0.7, 0.5])
HARD = bb.envs.Queues([5 / 16] * 4, [1, 3 / 16, 3 / 16, 3 / 16])


def families():
    rng = np.random.default_rng(0)
    layers = bb.spaces.Product(architectures.LAYERS)
    scores = layers.totals(rng.normal(size=24))[:, None] + rng.normal(size=(layers.size, 3))
    yield (
        "top 3 of 9",
        THOMPSON,
        bb.envs.Bernoulli(NINE, space=bb.spaces.TopK(3)),
        partial(loops.top_three, NINE),
        5000,
        10,
    )
    for size in (5, 8, 12):
        means = rng.random((size, size))
        world = bb.envs.Bernoulli(means, space=bb.spaces.Matching(size, size))
        yield f"{size} x {size} matching", THOMPSON, world, partial(loops.bipartite, means), 1000, 3
    yield (
        "rank-one matching",
        bb.RankOneThompson(),
        bb.envs.RankOne(QUALITIES),
        partial(loops.rank_one, QUALITIES),
        2000,
        10,
    )
    yield (
        "three selfish players",
        bb.Players(THOMPSON),
        bb.envs.Collisions(NINE, 3, feedback="reward"),
        partial(loops.selfish_players, NINE),
        5000,
        10,
    )
    yield (
        "four selfish queues",
        bb.Players(bb.Exp3P()),
        HARD,
        partial(loops.selfish_queues, HARD.arrivals, HARD.service),
        5000,
        10,
    )
    yield (
        "architecture search",
        bb.AdditiveThompson(),
        bb.envs.Architectures(layers, scores),
        partial(loops.additive_search, scores),
        100,
        10,
    )


def speed():
    for name, policy, world, loop, rounds, target in families():
        run = partial(
            bb.simulate, policy, world, rounds=rounds, replicates=REPLICATES, seed=0, progress=False
        )

        def rival(loop=loop, rounds=rounds):
            return np.mean([loop(rounds, np.random.default_rng(seed)) for seed in range(LOOPED)])

        ours, theirs = np.array(best_seconds(run, rival, repeats=2)) / [REPLICATES, LOOPED] / rounds
        note = f"{ours * 1e6:.2f} us against {theirs * 1e6:.0f}; "
        note += f"result {run().summary().iloc[0, 0]:.3g} against {rival():.3g}"
        yield Row(f"{name}: speed over NumPy", theirs / ours, "x", least=target, note=note)


def queues():
    for name, policy, limit in (
        ("ADeQuA", bb.ADeQuA(), {"most": 50}),
        ("EXP3.P", bb.Exp3P(), {"least": 15_000}),
    ):
        found = []
        run = partial(
            bb.simulate,
            bb.Players(policy),
            HARD,
            rounds=10**6,
            replicates=8,
            seed=0,
            progress=False,
        )
        spent = seconds(lambda found=found, run=run: found.append(run()))
        yield Row(f"{name}: 1e6 rounds x 8, with compiling", spent, "s", most=60)
        yield Row(f"{name}: median backlog", found[0].summary()["median"].item(), "", **limit)


def nas_bench_macro():
    if "BAYESBANDIT_DATA" not in os.environ:
        return
    table = architectures.macro_table(Path(os.environ["BAYESBANDIT_DATA"]))
    methods = [
        bb.AdditiveThompson(),
        bb.CMABNAS(),
        bb.NaiveSampling(),
        bb.Evolution(),
        bb.RandomSearch(),
    ]
    for capped, goal in (False, "top 0.1%"), (True, "capped optimum"):
        counts = architectures.evaluations_to_goal(
            {type(m).__name__: m for m in methods}, table, capped, 1200
        )
        for name, median in counts.median().items():
            most = 45 if name == "AdditiveThompson" and not capped else None
            yield Row(f"{name}: median to the {goal}", median, "trials", most=most)
        yield Row(
            f"largest first: to the {goal}", architectures.largest_first(table, capped), "trials"
        )
    space, scores = (
        architectures.macro_space(table, False),
        table[["acc1", "acc2", "acc3"]].to_numpy(),
    )

    def evaluations(seed):
        run, rng = bb.Search(space, seed=seed), np.random.default_rng(seed)
        while (
            scores[row := int(architectures.name_of((trial := run.ask()).architecture), 3)].mean()
            < architectures.TOP
        ):
            run.tell(trial, rng.choice(scores[row]))
        return trial.id + 1

    yield Row(
        "Search, by ask and tell: median to the top 0.1%",
        np.median([*map(evaluations, range(200))]),
        "trials",
        most=45,
    )


def searches():
    found = []
    spent = seconds(lambda: found.append(architectures.search_digits(40)))
    yield Row(
        "40 networks on digits", spent, "s", most=180, note=f"accuracy {found[0].best.score:.3f}"
    )
    for name, sizes in ("6,561", [3] * 8), ("4e19", [105, 231, 406, 630] * 2):
        space = {str(slot): range(size) for slot, size in enumerate(sizes)}
        (spent,) = best_seconds(
            partial(bb.search, space, lambda net: sum(net.values()), 100), repeats=1
        )
        yield Row(f"search of {name} architectures: a trial", spent * 10, "ms")


BENCHMARKS = [speed, queues, nas_bench_macro, searches]
