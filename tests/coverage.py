"""How often intervals cover the true means, over many logs of Thompson sampling."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from numpyro import sample

import bayesbandit as bb

MEANS = {
    ("Gaussian", "tied"): [1, 1, 1],
    ("Gaussian", "close"): [0.9, 1, 1.1],
    ("Gaussian", "separated"): [0, 1, 2],
    ("2% Bernoulli", "tied"): [0.02, 0.02, 0.02],
    ("2% Bernoulli", "close"): [0.018, 0.02, 0.022],
    ("2% Bernoulli", "separated"): [0.005, 0.02, 0.05],
}
SCENARIOS = [(*key, contexts) for key, contexts in itertools.product(MEANS, (False, True))]


def world(arm, x=None, reward=None, binary=False):
    mean = (sample("weights", dist.Normal(0, 1).expand([3, 2]))[arm] * x).sum(axis=1)
    sample("reward", dist.Bernoulli(mean) if binary else dist.Normal(mean, 1), obs=reward)


def context(key):
    return jnp.array([1, jax.random.uniform(key, minval=-1)])


def logs(family, spacing, contexts, replicates, seed=0):
    """The true means, and an iterator over logs. With contexts, the best arm depends on them."""
    means, binary = np.array(MEANS[family, spacing], float), family != "Gaussian"
    if contexts:
        slopes = np.array([1, 0, -1]) * (0.8 * means if binary else 0.5)
        truth = {"weights": np.c_[means, slopes]}
        environment = bb.Model(world, 3, {"binary": binary}).environment(truth, context=context)
        model = bb.models.LinearGaussian(0.05, 0.14) if binary else bb.models.LinearGaussian()
    else:
        environment = bb.envs.Bernoulli(means) if binary else bb.envs.Gaussian(means)
        model = bb.models.BetaBernoulli() if binary else bb.models.NormalNormal()
    size = {"rounds": 5000, "batch": 20} if binary else {"rounds": 2000, "batch": 1}
    policy = bb.WithPropensities(bb.Thompson(model))
    result = bb.simulate(
        policy, environment, **size, replicates=replicates, seed=seed, log=True, progress=False
    )
    return means, (result.log(replicate=replicate) for replicate in range(replicates))


def measure(family, spacing, contexts, replicates):
    """A row for each log and arm."""
    means, runs = logs(family, spacing, contexts, replicates)
    rows = []
    for log in runs:
        table = bb.estimate(log)
        count = np.bincount(log.arm, minlength=3).clip(2)
        naive = np.bincount(log.arm, log.reward, 3) / count
        naive_se = np.sqrt(
            np.bincount(log.arm, (log.reward - naive[log.arm]) ** 2, 3) / (count - 1) / count
        )
        columns = {
            "arm": table.index,
            "n": table.n,
            "covered": (table.lower <= means) & (means <= table.upper),
            "plain_covered": abs(table.estimate - means) <= 1.96 * table.se,
            "naive_covered": abs(naive - means) <= 1.96 * naive_se,
            "width": table.upper - table.lower,
            "plain_width": 3.92 * table.se,
            "naive_width": 3.92 * naive_se,
        }
        rows.append(np.array([*columns.values()], float).T)
    return pd.DataFrame(np.concatenate(rows), columns=list(columns))


def least_coverage(table, column="covered"):
    return table.groupby("arm")[column].mean().min()


def width_ratio(table):
    """The median width over plain ADR's, among the arms with over 200 pulls."""
    often = table[table.n > 200]
    return (often.width / often.plain_width).median()
