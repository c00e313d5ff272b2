"""Experiments in worlds whose rates move, and how often their conclusions are wrong."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd

import bayesbandit as bb
from bayesbandit import random

DAYS = 28
SHAPES = {
    "flat": np.ones(DAYS),
    "rise of 10%": np.linspace(1, 1.1, DAYS),
    "doubling": np.linspace(1, 2, DAYS),
    "fall by half": np.linspace(1, 0.5, DAYS),
    "step": np.where(np.arange(DAYS) < 10, 1, 1.5),
    "weekly": np.where(np.arange(DAYS) % 7 < 5, 1, 1.4),
}
BASKET = np.exp(0.5)
# The base rate, and the model that a policy would use.
REWARDS = {
    "binary": (0.05, bb.models.BetaBernoulli()),
    "Normal": (500.0, bb.models.NormalNormal(500, 200, 200)),
    "revenue": (0.01, bb.models.NormalNormal(0, 1, 0.3)),
}
POLICIES = {
    "even": lambda model: bb.Uniform(),
    "Thompson": lambda model: bb.WithPropensities(bb.Thompson(model)),
    "top-two": lambda model: bb.WithPropensities(bb.TopTwoThompson(model)),
}
_LOGGED_ROWS = 45_000_000


class Revenue(bb.Environment):
    """Each sale of a Bernoulli world brings a lognormal basket, times its arm's price."""

    sales: bb.Environment
    prices: Any

    def problem(self):
        problem = self.sales.problem()
        return bb.Problem(problem.labels, problem.space, bb.Support(0), signal_to_noise=1)

    def prepare(self, replicates, rounds):
        return self.replace(sales=self.sales.prepare(replicates, rounds))

    def reset(self, key, replicate):
        return self.replace(sales=self.sales.reset(key, replicate))

    def means_in(self, round):
        return BASKET * self.prices * self.sales.means_in(round)

    def step(self, key, context, decision):
        sale_key, basket_key = random.split(key)
        _, rows, metrics = self.sales.step(sale_key, context, decision)
        basket = self.prices[rows.arm] * jnp.exp(random.normal(basket_key, rows.arm.shape))
        return self, rows._replace(reward=rows.reward * basket), metrics


class BySegment(bb.Policy):
    """Fixed shares `[2, K]` for each segment, or for all visitors if there are no features."""

    shares: Any
    work: ClassVar[int] = 4

    def act(self, key, context, space):
        probs = self.shares if context.x is None else context.x[0] @ self.shares
        return bb.Decision(random.categorical(key, probs)[None], probs)


def world(rewards, path, lifts=(1, 1, 1), visitors=10_000):
    """The first arm's rate follows `path`, and the arms start at `lifts` times it."""
    start = path[0] * np.array(lifts)
    arms = bb.envs.Gaussian(start, 200) if rewards == "Normal" else bb.envs.Bernoulli(start)
    drifting = bb.envs.Drifting(arms, base=path, every=visitors)
    return Revenue(drifting, np.ones(len(lifts))) if rewards == "revenue" else drifting


def logs(policy, environment, rounds, batch, runs, seed=0):
    """An iterator over logs, which holds only some at a time."""
    at_once = min(runs, max(1, _LOGGED_ROWS // rounds))
    for part, first in enumerate(range(0, runs, at_once)):
        size = {"rounds": rounds, "batch": batch, "replicates": at_once, "progress": False}
        result = bb.simulate(policy, environment, **size, seed=1000 * seed + part, log=True)
        yield from (result.log(replicate=i) for i in range(min(at_once, runs - first)))


class Coverage(NamedTuple):
    """The least coverage of any arm's difference and lift, and the median width over naive."""

    difference: float
    lift: float
    width: float


def coverage(runs, truth=0.0, lift=0.0, **options):
    """Of `estimate(control=0)`. An interval that is missing counts as a miss, but not a lift."""
    found = []
    for log in runs:
        table, reward = bb.estimate(log, control=0, **options), log.reward.to_numpy()
        count = np.bincount(log.arm).clip(2)
        mean = np.bincount(log.arm, reward) / count
        variance = np.bincount(log.arm, (reward - mean[log.arm]) ** 2) / (count - 1) / count
        naive = 3.92 * np.sqrt(variance[table.index] + variance[0]).clip(1e-12)
        covers = (table.lower <= truth) & (truth <= table.upper)
        misses_lift = (table.lift_lower > lift) | (lift > table.lift_upper)
        found.append([covers, ~misses_lift, (table.upper - table.lower) / naive])
    covers, covers_lift, widths = np.array(found, float).transpose(1, 0, 2)
    return Coverage(covers.mean(0).min(), covers_lift.mean(0).min(), np.median(widths))


def wrong_winners(policy, environment, rounds, batch, runs, seed=0):
    size = {"rounds": rounds, "batch": batch, "replicates": runs, "progress": False}
    result = bb.simulate(policy, environment, **size, seed=seed, stop=bb.StopRule())
    return result.stopping().wrong.item()


def asos_paths(data):
    """The control's conversion rate in each step, by experiment, where that is plausible."""
    table = pd.read_csv(data / "asos_experiments.csv.gz", dtype={"experiment_id": str})
    paths = {}
    for name, rows in table[table.metric_id == 1].groupby("experiment_id"):
        rows = rows[rows.variant_id == rows.variant_id.min()].sort_values("time_since_start")
        rows = rows.drop_duplicates("count_c")
        rates = ((rows.count_c * rows.mean_c).diff() / rows.count_c.diff()).dropna()
        if len(rates) >= 10 and rates.between(0.005, 0.95).all():
            paths[name] = rates.to_numpy()
    return paths
