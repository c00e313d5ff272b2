"""Thompson sampling on the four-arm headline tests of the Upworthy Research Archive."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from scipy import optimize, stats

import bayesbandit as bb


def clicks(arm, reward=None, alpha=1.0, beta=1.0):
    rate = numpyro.sample("rate", dist.Beta(alpha, beta).expand([4]))
    numpyro.sample("reward", dist.Bernoulli(rate[arm]), obs=reward)


def fitted_prior(tests):
    """The Beta prior of largest marginal likelihood."""

    def loss(log_shapes):
        return -stats.betabinom.logpmf(tests.clicks, tests.impressions, *np.exp(log_shapes)).mean()

    alpha, beta = np.exp(optimize.minimize(loss, [0, 4], method="Nelder-Mead").x)
    return {"alpha": alpha, "beta": beta}


def study(folder, seed=0):
    tests = pd.read_csv(folder / "upworthy_exploratory.csv.gz")
    tests = tests.query("suspect_randomization == 0").sort_values(["test_id", "arm"])
    has_four = tests.groupby("test_id").arm.transform("size") == 4
    rates = (tests.clicks / tests.impressions)[has_four].to_numpy().reshape(-1, 4)
    assert len(rates) == 1655
    flat = bb.Model(clicks, 4)
    policies = {
        "even split": bb.Uniform(),
        "Beta(1, 1)": bb.Thompson(flat),
        "fitted prior": bb.Thompson(flat.with_params(**fitted_prior(tests[~has_four]))),
    }
    environment = bb.envs.Bernoulli(rates)
    return bb.simulate(policies, environment, rounds=10_000, replicates=1655, batch=100, seed=seed)
