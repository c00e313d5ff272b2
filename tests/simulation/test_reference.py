"""Regret against exact formulas, and against figures from independent simulations."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayesbandit as bb
from tests import upworthy
from tests.helpers import assert_regret

THOMPSON = bb.Thompson(bb.models.BetaBernoulli())
SIZE = {"rounds": 1000, "replicates": 4000, "seed": 0}


@pytest.mark.parametrize(
    ("gap", "ucb"), [(0.1, 31.3), (0.2, 38.5), (0.3, 37.1), (0.4, 34.3), (0.5, 31.2), (1, 21.0)]
)
def test_explore_then_commit_formula(gap, ucb):
    policies = {m: bb.ExploreThenCommit(m) for m in (25, 50, 75, 100)}
    study = bb.simulate(
        policies | {"UCB": bb.UCB(4, fixed_horizon=True)}, bb.envs.Gaussian([0, -gap]), **SIZE
    )
    expected = {"UCB": (ucb, 0.2 if gap < 1 else 0.1)}
    for m in policies:
        wrong, loss = stats.norm.cdf(-gap * np.sqrt(m / 2)), (1000 - 2 * m) * gap
        expected[m] = (m * gap + loss * wrong, 0)
        # A rare wrong commitment may never occur, so the error comes from the formula.
        se = loss * np.sqrt(wrong * (1 - wrong) / 4000)
        assert abs(study.regret.sel(policy=m, round=1000).mean() - expected[m][0]) <= 4 * se + 1e-4
    assert_regret(study, {"UCB": expected["UCB"]})


@pytest.mark.parametrize(
    ("rounds", "expected"),
    [
        (100, [(5.86, 0.05), (6.81, 0.03), (7.65, 0.02), (8.29, 0.02), (5.66, 0.08), (10, 0)]),
        (1000, [(18.05, 0.21), (33.91, 0.15), (46.11, 0.13), (58.60, 0.11), (26.3, 0.4), (100, 0)]),
    ],
)
@pytest.mark.extended
def test_three_arm_table(rounds, expected):
    policies = [
        THOMPSON,
        bb.UCB(1),
        bb.UCB(),
        bb.UCB(4, fixed_horizon=True),
        bb.EpsilonGreedy(0.1),
        bb.Uniform(),
    ]
    study = bb.simulate(
        dict(enumerate(policies)), bb.envs.Bernoulli([0.7, 0.6, 0.5]), **SIZE | {"rounds": rounds}
    )
    assert_regret(study, dict(enumerate(expected)))


@pytest.mark.extended
def test_greedy():
    assert_regret(
        bb.simulate(bb.Greedy(), bb.envs.Bernoulli([0.6, 0.5]), **SIZE), {"Greedy": (36.2, 0.5)}
    )
    policies = {"TS": THOMPSON, "greedy": bb.Greedy(bb.models.BetaBernoulli())}
    study = bb.simulate(policies, bb.envs.Bernoulli([0.9, 0.8, 0.7]), **SIZE)
    assert_regret(study, {"TS": (11.1, 0.15), "greedy": (72.6, 1.2)})


@pytest.mark.extended
def test_ten_bernoulli_arms():
    model = bb.models.BetaBernoulli(arms=10)
    study = bb.simulate(
        {"TS": THOMPSON, "UCB1": bb.UCB(), "Bayes": bb.BayesUCB(model)}, model, **SIZE
    )
    assert_regret(study, {"TS": (28.0, 0.2), "UCB1": (131.0, 0.3), "Bayes": (24.0, 0.7)})


@pytest.mark.extended
def test_ten_gaussian_arms():
    model = bb.models.NormalNormal(arms=10)
    study = bb.simulate({"TS": bb.Thompson(model), "Bayes": bb.BayesUCB(model)}, model, **SIZE)
    assert_regret(study, {"TS": (68.4, 0.5), "Bayes": (63.8, 0.5)})


@pytest.mark.extended
def test_top_three_of_nine():
    environment = bb.envs.Bernoulli(np.arange(1, 10) / 10, space=bb.spaces.TopK(3))
    study = bb.simulate(
        {"TS": THOMPSON, "UCB": bb.UCB(1.5)}, environment, rounds=5000, replicates=64, seed=0
    )
    assert_regret(study, {"TS": (57, 2), "UCB": (194, 2)})
    assert (study.pulls.sum("arm") == 15_000).all()


@pytest.mark.extended
def test_a_large_offset_changes_nothing():
    def regret(offset):
        policies = {
            "known noise": bb.Thompson(bb.models.NormalNormal(offset)),
            "unknown noise": bb.Thompson(bb.models.NormalInverseGamma(offset)),
            "UCB": bb.UCB(),
        }
        environment = bb.envs.Gaussian(offset + np.array([0, 0.1, 0.5]))
        return (
            bb.simulate(policies, environment, rounds=1000, replicates=256, seed=0).summary().regret
        )

    pd.testing.assert_series_equal(regret(1e6), regret(0), rtol=0.005)


def test_counts_stay_exact_past_float32():
    class Counting(bb.BeliefPolicy):
        def act(self, key, context, space):
            # Arm 1 is pulled if the count ever differs from the number of earlier batches' rounds.
            seen = context.round - context.round % 4097
            return bb.Decision((self.belief.tally.count[0].astype(int) != seen).astype(int))

    rounds = 2**24 + 50_001
    study = bb.simulate(
        Counting(), bb.envs.Bernoulli([0.4, 0.5]), rounds=rounds, replicates=1, batch=4097, seed=0
    )
    assert study.pulls.values.ravel().tolist() == [rounds, 0]
    assert study.summary().regret.item() == pytest.approx(0.1 * rounds, rel=1e-9)


def test_regret_sums_do_not_drift_in_float32():
    study = bb.simulate(
        bb.Uniform(), bb.envs.Bernoulli([0.25, 0.35]), rounds=10**6, replicates=1, seed=0
    )
    assert study.precision == "float32"
    assert study.summary().regret.item() == pytest.approx(
        0.1 * study.pulls.sel(arm=0).item(), rel=1e-6
    )


@pytest.mark.extended
def test_upworthy_headlines(data):
    table = upworthy.study(data).summary()
    assert table.regret["Beta(1, 1)"] == pytest.approx(18.5, abs=1.2)
    assert table.regret["even split"] == pytest.approx(39.6, abs=0.15)
