"""The default `fit` against NumPyro and BlackJAX, each in a new process, with compiling counted."""

import os
import tempfile
import time
from functools import cache
from pathlib import Path

import numpy as np
from scipy import stats

import bayesbandit as bb
from tests import large
from tests.benchmarks import samplers
from tests.benchmarks.measuring import Row, in_new_process, seconds

JOBS = ("captions", "purchases", "doses", "prices", "batting", "outliers")


def job(name):
    return getattr(large, name)(Path(os.environ.get("BAYESBANDIT_DATA", "")))


def ours(job):
    began = time.perf_counter()
    model = bb.Model(job.function, job.arms)
    draws = model.fit(job.arm, job.reward, job.x, weight=job.weight).samples
    took = time.perf_counter() - began
    return {k: np.log(v) if k in large.POSITIVE else v for k, v in draws.items()}, took


def save(sampler, name, path):
    """Save the seconds, and each latent's mean and sd in unconstrained coordinates."""
    draws, took = (ours if sampler == "ours" else getattr(samplers, sampler))(job(name))
    moments = [[v.mean(0).ravel(), v.std(0).ravel()] for _, v in sorted((draws or {}).items())]
    np.savez(path, took=took, moments=np.hstack(moments or [[[], []]]))


@cache
def measured(side, name):
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/fit.npz"
        in_new_process(
            "", f"fits.save({side!r}, {name!r}, {path!r})", 1, "tests.benchmarks.fits as fits"
        )
        with np.load(path) as found:
            return float(found["took"]), found["moments"]


def against(sampler, name, least=None):
    (mine, own), (theirs, other) = (measured(side, name) for side in ("ours", sampler))
    accuracy = "unfinished"
    if other.size:
        gap, widths = np.abs(own[0] - other[0]) / other[1], np.abs(own[1] / other[1] - 1)
        accuracy = f"apart by {gap.max():.2f} sd and {widths.max():.0%}"
    note = f"{mine:.1f} s against {theirs:.1f}; {accuracy}"
    return Row(f"{name}: speed over {sampler}", theirs / mine, "x", least, note=note)


def against_nuts():
    if "BAYESBANDIT_DATA" in os.environ:
        rows = [against("nuts", name, least=1) for name in JOBS]
        yield from rows
        yield Row("geometric mean", stats.gmean([row.value for row in rows]), "x", least=2)


def long_blackjax():
    for name in ("prices", "batting", "captions") if "BAYESBANDIT_DATA" in os.environ else ():
        for sampler in ("chees", "mclmc", "smc")[: 2 if name == "captions" else 3]:
            yield against(sampler, name)


def live_captions():
    if "BAYESBANDIT_DATA" not in os.environ:
        return
    votes, rng = job("captions"), np.random.default_rng(0)
    live = bb.Experiment(bb.Thompson(bb.Model(votes.function, votes.arms)), seed=0)
    live.update(votes.arm, count=votes.weight, mean=votes.reward, variance=0)
    shares = np.ones((votes.arms, 3))
    shares[votes.arm, votes.reward] += votes.weight
    below = (shares / shares.sum(axis=1, keepdims=True)).cumsum(axis=1)
    shown = [live.choose(5000)]

    def day():
        visits = shown.pop()
        live.observe(visits.id, (rng.random((5000, 1)) > below[visits.arm]).sum(axis=1))
        shown.append(live.choose(5000))

    days = [seconds(day) for _ in range(4)]
    yield Row("Captions: 5,000 votes and 5,000 choices, warm", max(days[1:]), "s", most=10)


BENCHMARKS = [against_nuts, live_captions, long_blackjax]
