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
from tests.benchmarks.measuring import Row, best_seconds, in_new_process
from tests.benchmarks.sizes import STUDIES, pair

MEANS = np.linspace(0.1, 0.9, 10)
ROUNDS, REPLICATES = 1000, 4096
TARGETS = dict(zip(STUDIES, (5, 4, 3, 3), strict=True))
BETA = "bb.Thompson(bb.models.BetaBernoulli()), bb.envs.Bernoulli(np.linspace(0.1, 0.9, 10))"


def call(rounds, replicates):
    return f"bb.simulate({BETA}, rounds={rounds}, replicates={replicates}, seed=0, progress=False)"


def speed():
    nanoseconds = 1e9 / (ROUNDS * REPLICATES)
    for name, target in TARGETS.items():
        policy, world, loop = pair(name)

        def run(workers=None, study=(policy, world)):
            options = {"rounds": ROUNDS, "replicates": REPLICATES, "workers": workers}
            return bb.simulate(*study, **options, seed=0, progress=False).summary().regret.item()

        rival = partial(loop, ROUNDS, REPLICATES, np.random.default_rng(0))
        ours, one_core, theirs = best_seconds(run, partial(run, 1), rival, repeats=4)
        note = (
            f"{ours * nanoseconds:.1f} ns against {theirs * nanoseconds:.1f}; one core "
            f"{theirs / one_core:.1f}x; regret {run():.1f} against {rival():.1f}"
        )
        yield Row(f"{name}: speed over Numba", theirs / ours, "x", least=target, note=note)


def memory():
    took, peak = in_new_process("", call(100_000, 10_000))
    yield Row(
        "100,000 rounds x 10,000 replicates: peak memory", peak, "GB", most=1, note=f"{took:.0f} s"
    )


def interrupt():
    main = threading.main_thread().ident
    threading.Timer(5, signal.pthread_kill, (main, signal.SIGINT)).start()
    sent = time.perf_counter() + 5
    try:
        eval(call(10**7, REPLICATES))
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


BENCHMARKS = [speed, memory, interrupt, headlines]
