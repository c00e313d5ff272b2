"""Conjugate studies through `simulate`, against hand-written Numba."""

import os
import signal
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np

import bayesbandit as bb
from tests import upworthy
from tests.benchmarks import baselines
from tests.benchmarks.measuring import Row, best_seconds, in_new_process

MEANS = np.linspace(0.1, 0.9, 10)
ROUNDS, REPLICATES = 1000, 4096
BERNOULLI, GAUSSIAN = (f"bb.envs.{e}(np.linspace(0.1, 0.9, 10))" for e in ("Bernoulli", "Gaussian"))
# Written as source, so that a new process can time the first call.
STUDIES = {
    "Beta Thompson": f"bb.Thompson(bb.models.BetaBernoulli()), {BERNOULLI}",
    "UCB1": f"bb.UCB(), {BERNOULLI}",
    "Gaussian Thompson": f"bb.Thompson(bb.models.NormalNormal()), {GAUSSIAN}",
    "linear Thompson": "bb.Thompson(bb.models.LinearGaussian()), bb.envs.Linear(10, 10)",
    "Normal-Inverse-Gamma Thompson": f"bb.Thompson(bb.models.NormalInverseGamma()), {GAUSSIAN}",
    "Gamma-Poisson Thompson": "bb.Thompson(m := bb.models.GammaPoisson(arms=10)), m",
    "EpsilonGreedy": f"bb.EpsilonGreedy(0.1), {BERNOULLI}",
    "ExploreThenCommit": f"bb.ExploreThenCommit(20), {BERNOULLI}",
    "Exp3": f"bb.Exp3(), {BERNOULLI}",
    "KLUCB": f"bb.KLUCB(), {BERNOULLI}",
    "BayesUCB": f"bb.BayesUCB(bb.models.BetaBernoulli()), {BERNOULLI}",
}
RIVALS = {
    "Beta Thompson": (partial(baselines.beta_thompson, MEANS), 3),
    "UCB1": (partial(baselines.ucb1, MEANS), 3),
    "Gaussian Thompson": (partial(baselines.gaussian_thompson, MEANS), 1.5),
    "linear Thompson": (partial(baselines.linear_thompson, 10, 10), None),
}


def call(study, rounds=ROUNDS, replicates=REPLICATES):
    return f"bb.simulate({study}, rounds={rounds}, replicates={replicates}, seed=0, progress=False)"


def speed():
    nanoseconds = 1e9 / (ROUNDS * REPLICATES)
    for name, study in STUDIES.items():
        run = partial(
            bb.simulate, *eval(study), rounds=ROUNDS, replicates=REPLICATES, seed=0, progress=False
        )
        if name not in RIVALS:
            yield Row(f"{name}: a decision", best_seconds(run, repeats=2)[0] * nanoseconds, "ns")
            continue
        loop, target = RIVALS[name]
        rival = partial(loop, ROUNDS, REPLICATES, np.random.default_rng(0))
        ours, one_core, theirs = best_seconds(run, partial(run, workers=1), rival)
        note = (
            f"{ours * nanoseconds:.1f} ns against {theirs * nanoseconds:.1f}; one core "
            f"{theirs / one_core:.1f}x; regret {run().summary().regret.item():.1f} against "
            f"{rival():.1f}"
        )
        yield Row(f"{name}: speed over Numba", theirs / ours, "x", least=target, note=note)


def first_call():
    for name, study in STUDIES.items():
        yield Row(f"{name}: first call", in_new_process("", call(study))[0], "s", most=5)


def memory():
    took, peak = in_new_process("", call(STUDIES["Beta Thompson"], 100_000, 10_000))
    yield Row(
        "100,000 rounds x 10,000 replicates: peak memory", peak, "GB", most=1, note=f"{took:.0f} s"
    )


def interrupt():
    main = threading.main_thread().ident
    threading.Timer(5, signal.pthread_kill, (main, signal.SIGINT)).start()
    sent = time.perf_counter() + 5
    try:
        eval(call(STUDIES["Beta Thompson"], 10**7))
    except KeyboardInterrupt:
        for thread in threading.enumerate():
            if thread.name.startswith("bayesbandit"):
                thread.join()
        yield Row("Ctrl-C until the threads stop", time.perf_counter() - sent, "s", most=1)


def headlines():
    if "BAYESBANDIT_DATA" in os.environ:
        folder = Path(os.environ["BAYESBANDIT_DATA"])
        for name, row in upworthy.study(folder).summary("Beta(1, 1)").iterrows():
            note = f"se {row.se:.2f}; paired {row.difference:.2f} +- {row.difference_se:.2f}"
            yield Row(f"Upworthy, {name}: loss a test", row.regret, "clicks", note=note)
        yield Row(
            "Upworthy: three policies, warm",
            best_seconds(lambda: upworthy.study(folder), repeats=1)[0],
            "s",
        )


BENCHMARKS = [speed, first_call, memory, interrupt, headlines]
