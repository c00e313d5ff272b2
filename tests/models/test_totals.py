"""Totals and weighted rows give the posterior of the rows that they stand for."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import sample

import bayesbandit as bb

M, LABELS = bb.models, ["a", "b", "c"]
BETA = M.BetaBernoulli(arms=LABELS)
RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"arm": RNG.choice(LABELS, 60), "day": RNG.integers(3, size=60)})
ROWS["revenue"], ROWS["visits"] = RNG.normal(500 + 9 * ROWS.day, 20), RNG.poisson(3, 60)
ROWS["click"] = ROWS.visits > 3


def assert_same(first, second, x=None):
    pd.testing.assert_frame_equal(first.summary(x), second.summary(x), rtol=1e-6)


def test_trials_and_successes_in_any_form():
    whole, table = BETA.fit(ROWS.arm, ROWS.click), ROWS.groupby("arm").click.agg(["size", "sum"])
    assert_same(BETA.fit(table.index, trials=table["size"], successes=table["sum"]), whole)
    by_label = {"trials": table["size"].to_dict(), "successes": table["sum"].to_dict()}
    assert_same(BETA.fit(LABELS[::-1], **by_label), whole)
    counts = ROWS.value_counts(["arm", "click"]).reset_index()
    assert_same(BETA.fit(counts.arm, counts.click, weight=counts["count"]), whole)


def test_fractions_zeros_and_billions():
    table = BETA.fit(["a", "a", "b"], [1, 0, 1], weight=[0.5, 2.25, 0]).summary()
    np.testing.assert_allclose(table[["n", "mean"]].T, [[2.75, 0, 0], [1.5 / 4.75, 0.5, 0.5]])
    large = BETA.fit(["c"], trials=10**9, successes=10**8).update(["c"], [1], weight=3).summary()
    assert large.n["c"] == 10**9 + 3
    assert large["mean"]["c"] == pytest.approx((10**8 + 4) / (10**9 + 5), rel=1e-12)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("model", "column"),
    [
        (M.NormalInverseGamma(500, 0.1, 2, 400, arms=LABELS), "revenue"),
        (M.GammaPoisson(3, 1, arms=LABELS), "visits"),
        (M.LinearGaussian(500, 20, arms=LABELS), "revenue"),
    ],
    ids=["Normal", "Poisson", "regression"],
)
def test_count_mean_and_variance(model, column):
    table = ROWS.groupby(["arm", "day"])[column].agg(["count", "mean", "var"]).reset_index()
    x, rows_x, at = (table[["day"]], ROWS[["day"]], {"day": 1})
    if not model.takes_features:
        x = rows_x = at = None
    totals = model.fit(
        table.arm, x=x, count=table["count"], mean=table["mean"], variance=table["var"]
    )
    assert_same(totals, model.fit(ROWS.arm, ROWS[column], rows_x), at)


@pytest.mark.extended
def test_weights_reach_an_approximate_engine_and_arviz():
    def clicks(arm, reward=None):
        rate = sample("rate", dist.Beta(1, 1).expand([2]))
        sample("reward", dist.Bernoulli(rate[arm]), obs=reward)

    model = bb.Model(clicks, 2)
    posterior = model.fit([0, 1], trials=[40, 8], successes=[10, 6], inference="smc")
    np.testing.assert_allclose(posterior.summary()["mean"], [11 / 42, 0.7], atol=0.015)
    observed = posterior.to_arviz()["observed_data"]["reward"]
    assert (observed.size, observed.sum()) == (48, 16)
    assert not hasattr(posterior.update([0], [1], weight=0.5).to_arviz(), "log_likelihood")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"reward": [1, 0], "weight": [1, -1]}, "weight must be .* row 1"),
        ({"reward": [1, 0], "weight": [1, None]}, "weight must be .* row 1"),
        ({"reward": [1, 0], "weight": [1, 2, 3]}, "lengths differ"),
        ({"trials": [5, 5], "successes": [1, 6]}, "row 1 has 6 of 5"),
        ({"trials": 5, "successes": pd.Series({"b": 1, "a": 2})}, "indexed by arm"),
        ({"reward": [1, 0], "trials": [5, 5]}, "given reward and trials"),
        ({}, "none of them"),
    ],
)
def test_bad_totals(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        BETA.fit(["a", "b"], **given)


def test_totals_are_held_against_a_default_prior():
    with pytest.raises(bb.ModelError, match="does not suit"):
        M.NormalNormal(arms=2).fit([0, 1], count=900, mean=[500, 510], variance=400)
