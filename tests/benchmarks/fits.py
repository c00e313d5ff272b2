"""The default `fit` against NumPyro's NUTS, each in a new process, with compiling counted."""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import numpyro
from numpyro import diagnostics, handlers
from numpyro.infer import NUTS
from scipy import special, stats

import bayesbandit as bb
from tests import large
from tests.benchmarks.measuring import Row, in_new_process, seconds

JOBS = ("captions", "purchases", "doses", "prices", "batting", "outliers")
WARMUP, STRETCH, ENOUGH, PATIENCE = 300, 50, 400, 240


def job(name):
    return getattr(large, name)(Path(os.environ.get("BAYESBANDIT_DATA", "")))


def ours(job):
    posterior = bb.Model(job.function, job.arms).fit(job.arm, job.reward, job.x, weight=job.weight)
    return posterior.samples


def rival(job):
    """Two chains side by side until every latent has a bulk effective sample size of 400.

    Returns their draws and their seconds, less those spent on checking.
    """
    began, rewards = time.perf_counter(), job.reward
    given = rewards if isinstance(rewards, dict) else {"reward": rewards}
    arguments = given | {"arm": job.arm} | ({} if job.x is None else {"x": job.x})

    def model(**arguments):
        with handlers.block(hide=[*given] * (job.weight is not None)), handlers.trace() as sites:
            job.function(**arguments)
        if job.weight is not None:
            with handlers.scale(scale=job.weight):
                numpyro.sample("counted", sites["reward"]["fn"], obs=arguments["reward"])

    kernel = NUTS(model)
    states = [kernel.init(jax.random.key(n), WARMUP, None, (), arguments) for n in range(2)]

    def stretch(state):
        def step(state, _):
            state = kernel.sample(state, (), arguments)
            return state, state.z

        return jax.lax.scan(step, state, length=STRETCH)

    compiled, draws, checking = jax.jit(stretch).lower(states[0]).compile(), [], 0.0
    with ThreadPoolExecutor(2) as pool:
        while time.perf_counter() - began - checking < PATIENCE:
            states, new = zip(*pool.map(lambda s: jax.device_get(compiled(s)), states), strict=True)
            draws.append(jax.tree.map(lambda *chains: np.stack(chains), *new))
            if kept := draws[WARMUP // STRETCH :]:
                paused = time.perf_counter()
                free = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *kept)
                is_enough = min(map(least_bulk_size, free.values())) >= ENOUGH
                checking += time.perf_counter() - paused
                if is_enough:
                    return free, time.perf_counter() - began - checking
    return None, PATIENCE


def least_bulk_size(draws):
    halves = draws.reshape(2 * len(draws), draws.shape[1] // 2, -1)
    flat = halves.reshape(-1, halves.shape[-1])
    scores = special.ndtri((stats.rankdata(flat, axis=0) - 0.5) / len(flat))
    sizes = diagnostics.effective_sample_size(scores.reshape(halves.shape))
    return sizes[sizes > 0].min(initial=np.inf)


def save(side, name, path):
    """Save the seconds, and each latent's mean and sd in unconstrained coordinates."""
    own = job(name)
    if side == "rival":
        draws, took = rival(own)
        draws = {k: v.reshape(-1, *v.shape[2:]) for k, v in (draws or {}).items()}
    else:
        began, draws = time.perf_counter(), ours(own)
        took = time.perf_counter() - began
        draws = {k: np.log(v) if k in large.POSITIVE else v for k, v in draws.items()}
    moments = [[v.mean(0).ravel(), v.std(0).ravel()] for _, v in sorted(draws.items())]
    np.savez(path, took=took, moments=np.hstack(moments or [[[], []]]))


def measured(side, name):
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/fit.npz"
        in_new_process(
            "", f"fits.save({side!r}, {name!r}, {path!r})", 1, "tests.benchmarks.fits as fits"
        )
        with np.load(path) as found:
            return float(found["took"]), found["moments"]


def against_nuts():
    ratios = []
    for name in JOBS if "BAYESBANDIT_DATA" in os.environ else ():
        (mine, own), (theirs, other) = (measured(side, name) for side in ("ours", "rival"))
        accuracy = "unfinished"
        if other.size:
            gap, widths = np.abs(own[0] - other[0]) / other[1], np.abs(own[1] / other[1] - 1)
            accuracy = f"apart by {gap.max():.2f} sd and {widths.max():.0%}"
        note = f"{mine:.1f} s against {theirs:.1f}; {accuracy}"
        ratios.append(theirs / mine)
        yield Row(f"{name}: speed over NumPyro's NUTS", ratios[-1], "x", least=1, note=note)
    if ratios:
        yield Row("geometric mean", stats.gmean(ratios), "x", least=2)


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


BENCHMARKS = [against_nuts, live_captions]
