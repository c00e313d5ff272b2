"""Large studies on a GPU. Without one, there are none to run."""

from functools import partial

import jax

import bayesbandit as bb
from tests.benchmarks.live import VISITS, beta_experiment, visit_singly
from tests.benchmarks.measuring import Row, best_seconds
from tests.benchmarks.robust import robust_hierarchy
from tests.benchmarks.sizes import STUDIES, pair


def decisions_a_second(policy, world, rounds, replicates):
    options = {"rounds": rounds, "replicates": replicates, "seed": 0, "progress": False}
    (took,) = best_seconds(partial(bb.simulate, policy, world, **options), repeats=2)
    return rounds * replicates / took


def studies():
    for study in STUDIES:
        sizes = [(1000, 4096), (1000, 2**20), (10_000, 2**20)][: 2 if "linear" in study else 3]
        for rounds, replicates in sizes:
            speed = decisions_a_second(*pair(study)[:2], rounds, replicates)
            least = 2000 if (study, rounds) == ("Beta Thompson", 10_000) else None
            yield Row(f"{study}, {rounds:,} rounds x {replicates:,}", speed / 1e6, "M/s", least)


def custom_model():
    model = bb.Model(robust_hierarchy, 10)
    speed = decisions_a_second(bb.Thompson(model), model, 1000, 256)
    yield Row("SMC, 1,000 rounds x 256", 1e6 / speed, "us")


def single_calls():
    (took,) = best_seconds(partial(visit_singly, beta_experiment()), repeats=2)
    yield Row("choose and observe, beside a GPU", took / VISITS * 1e6, "us")


BENCHMARKS = [] if jax.default_backend() == "cpu" else [studies, custom_model, single_calls]
