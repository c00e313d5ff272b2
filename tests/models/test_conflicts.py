"""A default prior must not contradict the rewards in silence."""

import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bayesbandit as bb
from bayesbandit.models import conflicts
from bayesbandit.models.conflicts import Sample

M = bb.models
RNG = np.random.default_rng(0)
ARM = np.arange(600) % 3
MEANS = np.array([500.0, 520, 550])
REVENUE = RNG.normal(MEANS[ARM], 200)
X = RNG.normal(size=(600, 1))
CASES = {
    "NormalNormal": (M.NormalNormal, REVENUE, None),
    "noise alone": (M.NormalNormal, RNG.normal(0, 5, 600), None),
    "losses": (M.NormalNormal, RNG.normal(-MEANS[ARM] / 50), None),
    "tiny": (M.NormalNormal, REVENUE / 1e6, None),
    "NormalInverseGamma": (M.NormalInverseGamma, REVENUE / 10, None),
    "GammaPoisson": (M.GammaPoisson, RNG.poisson(MEANS[ARM]), None),
    "long waits": (M.GammaExponential, RNG.exponential(MEANS[ARM]), None),
    "short waits": (M.GammaExponential, RNG.exponential(MEANS[ARM]) / 1e6, None),
    "LinearGaussian": (M.LinearGaussian, REVENUE, X),
    "large features hide the noise": (M.LinearGaussian, REVENUE - 520, X * 1000),
}


def suggested(error):
    return eval(re.search(r"[Ww]rite (\w+\(.*?\))[.,]", str(error))[1], vars(M) | vars(bb))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.extended
def test_a_fit_is_refused_and_the_call_that_it_shows_is_right(case):
    model, reward, x = CASES[case]
    with pytest.raises(bb.ModelError, match="does not suit these rewards") as refusal:
        model(arms=3).fit(ARM, reward, x)
    table = suggested(refusal.value).fit(ARM, reward, x).summary(None if x is None else [0])
    plain = pd.Series(reward).groupby(ARM).agg(["mean", "sem"])
    assert (abs(table["mean"] - plain["mean"]) < 0.5 * plain["sem"]).all()
    np.testing.assert_allclose(table.sd, plain["sem"], rtol=0.25)


@pytest.mark.extended
def test_features_too_small_for_a_logistic_prior():
    x = np.tile(X, (5, 1))
    clicks = RNG.random(3000) < 1 / (1 + np.exp(-2 * x[:, 0]))
    with pytest.raises(bb.ModelError, match="need weights") as refusal:
        M.Logistic(arms=1).fit([0] * 3000, clicks, x / 1000, "laplace")
    weights = suggested(refusal.value).fit([0] * 3000, clicks, x / 1000, "laplace").samples
    assert weights["weights"].mean() == pytest.approx(2000, rel=0.15)


def test_a_chosen_prior_gets_a_warning_and_its_own_posterior():
    with pytest.warns(bb.FitWarning, match="If that is not meant") as caught:
        posterior = M.NormalNormal(0, 1, 200, arms=3).fit(ARM, REVENUE)
    assert caught[0].filename == __file__
    assert posterior.summary()["mean"][0] == pytest.approx(REVENUE[::3].sum() / (200**2 + 200))


def test_defaults_stay_defaults_in_a_changed_model():
    with pytest.raises(bb.ModelError, match=r"noise=2\d0"):
        M.NormalNormal(arms=3).with_params(mean=500, sd=100).fit(ARM, REVENUE)


@pytest.mark.extended
@pytest.mark.parametrize("model", [M.NormalNormal, M.NormalInverseGamma])
def test_an_experiment_keeps_every_reward_and_stops_deciding(model, tmp_path):
    def opened(model):
        return bb.Experiment(bb.Thompson(model), ["a", "b"], seed=0, path=tmp_path / "a.db")

    live = opened(model())
    live.add_arm("c")
    visits = live.choose(600)
    live.observe(visits.id, REVENUE)
    for experiment in (live, opened(model())):
        for call in (experiment.choose, experiment.probabilities, experiment.summary):
            with pytest.raises(bb.ModelError, match="refit") as refusal:
                call()
    np.testing.assert_array_equal(live.log().reward, REVENUE)
    live.refit(suggested(refusal.value))
    assert live.summary().sd.between(10, 20).all()
    assert live.choose().id == 600


def test_a_first_sale_after_many_zeros_is_noticed_at_once():
    live = bb.Experiment(bb.Thompson(M.NormalNormal()), 2, seed=0)
    live.observe(live.choose(1000).id, 0)
    live.observe(live.choose().id, 500)
    with pytest.raises(bb.ModelError, match="noise"):
        live.choose()


def test_totals_are_checked_and_a_chosen_prior_warns_once():
    live = bb.Experiment(bb.Thompson(M.NormalNormal(500, 100, 1)), 2, seed=0)
    with pytest.warns(bb.FitWarning, match="sd of about 200"):
        live.update([0, 1], count=50, mean=[500, 520], variance=200**2)
    live.update([0, 1], count=500, mean=[500, 520], variance=200**2)
    assert live.summary().n.tolist() == [550, 550]


@pytest.mark.extended
@pytest.mark.parametrize(
    "policy",
    [
        bb.Thompson(M.NormalNormal()),
        bb.Discounted(bb.Thompson(M.NormalInverseGamma()), 0.999),
        bb.UCB(),
    ],
)
def test_a_study_is_refused_before_it_runs(policy):
    world = bb.envs.Delayed(bb.envs.Gaussian(MEANS, 200), 5)
    with pytest.raises(bb.ModelError) as refusal:
        bb.simulate(policy, world, rounds=10**9, replicates=1000, seed=0)
    better = suggested(refusal.value)
    better = better if isinstance(better, bb.Policy) else bb.Thompson(better)
    result = bb.simulate(better, world, rounds=3000, replicates=100, seed=0)
    assert result.summary().regret.item() < 0.6 * 3000 * (MEANS.max() - MEANS.mean())


def test_a_replay_is_refused():
    log = pd.DataFrame({"arm": ARM, "reward": REVENUE, "propensity": 1 / 3})
    with pytest.raises(bb.ModelError, match="does not suit"):
        bb.evaluate(log, bb.Thompson(M.NormalNormal()))


@given(st.integers(0, 2**32), st.integers(1, 30), st.integers(1, 300))
def test_rewards_from_the_prior_are_no_conflict(seed, arms, rows):
    rng = np.random.default_rng(seed)
    arm, one, x = rng.integers(arms, size=rows), np.ones(arms), rng.normal(0, 30, (rows, 3))
    mean, rate = rng.normal(size=arms), rng.gamma(1, size=arms)
    slopes, noise = (rng.normal(size=(arms, 3))[arm] * x).sum(axis=1), rate[arm] ** -0.5
    linear = Sample(arm, rng.normal(mean[arm] + slopes), x)
    assert not conflicts.normal_normal(Sample(arm, rng.normal(mean[arm])), 0 * one, one, one)
    assert not conflicts.gamma_poisson(Sample(arm, rng.poisson(rate[arm])), one, one)
    assert not conflicts.gamma_exponential(Sample(arm, rng.exponential(1 / rate[arm])), one, one)
    assert not conflicts.linear_gaussian(linear, np.ones((arms, 3)), 1.0, one)
    unknown = Sample(arm, noise * rng.normal(mean[arm]))
    assert not conflicts.normal_inverse_gamma(unknown, 0 * one, one, one, one)


def test_the_call_that_is_shown_claims_no_more_than_the_rewards_do():
    live = bb.Experiment(bb.Thompson(M.NormalNormal()), 2, seed=0)
    live.update([0, 1], count=1000, mean=[500, 501])
    with pytest.raises(bb.ModelError, match=r"check the guess.*noise=500"):
        live.summary()
    side = ARM % 2
    reward = REVENUE - MEANS[ARM] + 50 * X[:, 0] * side
    with pytest.raises(bb.ModelError) as refusal:
        M.LinearGaussian(arms=2).fit(side, reward, X)
    slope = suggested(refusal.value).fit(side, reward, X).samples["weights"][:, 1].mean()
    assert slope == pytest.approx(np.polyfit(X[side == 1, 0], reward[side == 1], 1)[0], rel=0.05)


def test_drift_is_not_noise_and_a_few_arms_may_be_large():
    jump = bb.envs.Drifting(bb.envs.Gaussian([0, 1]), to={100: [6, 5]})
    for policy, world in [
        (bb.UCB(), jump),
        (bb.Thompson(M.NormalNormal()), bb.envs.Gaussian([1, 2, 3, 4, 5])),
    ]:
        assert bb.simulate(policy, world, rounds=200, replicates=2, seed=0).pulls.sum() == 400
