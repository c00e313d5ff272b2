"""Fits that are large or awkward, each as a function, its arms and its rows."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from numpyro import deterministic, sample

from tests.benchmarks.robust import robust_hierarchy
from tests.zoo import logit_normal

POSITIVE = ("spread", "gap", "noise", "half", "hill", "precision", "scale", "tau")


class Job(NamedTuple):
    function: Any
    arms: int
    arm: np.ndarray
    reward: Any
    x: Any = None
    weight: Any = None


def ratings(arm, reward=None, arms=4885):
    spread, gap = sample("spread", dist.HalfNormal(1)), sample("gap", dist.LogNormal(0, 1))
    quality = sample(
        "quality", dist.Normal(sample("centre", dist.Normal(0, 2)), spread).expand([arms])
    )
    scores = dist.OrderedLogistic(quality[arm], jnp.stack([0 * gap, gap]))
    deterministic("expected_reward", 1 + scores.probs @ jnp.arange(3.0))
    sample("reward", scores, obs=reward)


def captions(folder):
    votes = pd.read_csv(folder / "caption_contest_559.csv.gz").iloc[:, 1:].to_numpy()
    arm, score = np.nonzero(votes)
    return Job(ratings, len(votes), arm, score, weight=votes[arm, score])


def hurdle(arm, x, bought=None, amount=None):
    def line(name, centre):
        base = sample(name, dist.Normal(centre, 2).expand([3]))
        return base[arm] + x @ sample(f"{name} slopes", dist.Normal(0, 0.5).expand([18]))

    buying, size = dist.Bernoulli(logits=line("odds", -4)), line("size", 4)
    basket = dist.LogNormal(size, sample("noise", dist.HalfNormal(1)))
    deterministic("expected_reward", buying.mean * basket.mean)
    sample("amount", basket.mask(sample("bought", buying, obs=bought) == 1), obs=amount)


def purchases(folder=None, rows=64_000):
    rng = np.random.default_rng(0)
    arm, x = rng.integers(3, size=rows), rng.normal(size=(rows, 18)) + rng.normal(size=(rows, 1))
    x[:, 2:] = x[:, 2:] > 1
    bought = rng.logistic(size=rows) < -5.2 + 0.3 * arm + 0.2 * x[:, 0]
    amount = np.where(bought, rng.lognormal(4.4 + 0.1 * x[:, 1], 0.8), 1)
    return Job(hurdle, 3, arm, {"bought": bought * 1, "amount": amount}, x)


def emax(arm, reward=None):
    dose = jnp.array([0.0, 5, 10, 25, 50, 100])[arm]
    base, top = sample("base", dist.Normal(0, 10)), sample("top", dist.Normal(0, 10))
    half, hill = sample("half", dist.LogNormal(3, 1)), sample("hill", dist.LogNormal(0, 0.3))
    share = 1 / (1 + (half / (dose + 1e-6)) ** hill)
    noise = sample("precision", dist.Gamma(0.001, 0.001)) ** -0.5
    sample("reward", dist.Normal(base + top * share, noise), obs=reward)


def doses(folder=None):
    arm, dose = np.arange(300) % 6, np.array([0.0, 5, 10, 25, 50, 100])
    return Job(emax, 6, arm, np.random.default_rng(0).normal(1 + 4 * (dose / (dose + 15))[arm], 2))


def walk(arm, reward=None):
    steps = dist.GaussianRandomWalk(sample("scale", dist.HalfNormal(0.5)), 8)
    logits = sample("level", dist.Normal(-2, 1)) + sample("walk", steps)
    sample("reward", dist.Bernoulli(logits=logits[arm]), obs=reward)


def prices(folder=None):
    arm = np.arange(800) % 8
    return Job(walk, 8, arm, 1 * (np.random.default_rng(0).random(800) < 0.2 - 0.01 * arm))


def outliers(folder=None, rows=100_000):
    rng = np.random.default_rng(0)
    arm = rng.integers(10, size=rows)
    return Job(robust_hierarchy, 10, arm, 0.1 * arm + rng.standard_t(4, rows))


def batting(folder):
    table = pd.read_csv(folder / "batting_al_2006.csv")
    counts = np.c_[table.at_bats - table.hits, table.hits]
    arm, hit = np.nonzero(counts)
    return Job(
        partial(logit_normal, arms=len(table)), len(table), arm, hit, weight=counts[arm, hit]
    )
