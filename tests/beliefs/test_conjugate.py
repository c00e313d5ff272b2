"""Posteriors against Bayes' rule on a grid, with SciPy's densities."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import bayesbandit as bb
from bayesbandit import models
from tests.helpers import KEY, at, many, problem, rows

UNIT, POSITIVE, REAL = (
    np.linspace(0, 1, 4001)[1:-1],
    np.geomspace(1e-3, 60, 4000),
    np.linspace(-12, 12, 1201),
)
MU, VARIANCE = np.meshgrid(REAL, POSITIVE[::8])
FIRST, SECOND = np.meshgrid((np.arange(600) + 0.5) / 600, (np.arange(600) + 0.5) / 600)
PROBS = np.stack([FIRST, (1 - FIRST) * SECOND, (1 - FIRST) * (1 - SECOND)])

# The model, rewards, the grid's prior mass, its likelihood and its expected reward.
CASES = {
    "beta": (
        models.BetaBernoulli(2, 3),
        [1, 0, 1, 1],
        stats.beta.pdf(UNIT, 2, 3),
        lambda r: stats.bernoulli.pmf(r, UNIT),
        UNIT,
    ),
    "poisson": (
        models.GammaPoisson(2, 3),
        [4, 0, 7],
        stats.gamma.pdf(POSITIVE, 2, scale=1 / 3) * POSITIVE,
        lambda r: stats.poisson.pmf(r, POSITIVE),
        POSITIVE,
    ),
    "exponential": (
        models.GammaExponential(3, 2),
        [0.5, 4, 2, 1, 3, 2],
        stats.gamma.pdf(POSITIVE, 3, scale=1 / 2) * POSITIVE,
        lambda r: stats.expon.pdf(r, scale=1 / POSITIVE),
        1 / POSITIVE,
    ),
    "normal": (
        models.NormalNormal(1, 2, 3),
        [0.5, -4, 2],
        stats.norm.pdf(REAL, 1, 2),
        lambda r: stats.norm.pdf(r, REAL, 3),
        REAL,
    ),
    "normal-inverse-gamma": (
        models.NormalInverseGamma(1, 0.5, 3, 2),
        [0.5, -2, 2, 0, 1],
        stats.invgamma.pdf(VARIANCE, 3, scale=2)
        * VARIANCE
        * stats.norm.pdf(MU, 1, np.sqrt(VARIANCE / 0.5)),
        lambda r: stats.norm.pdf(r, MU, np.sqrt(VARIANCE)),
        MU,
    ),
    "dirichlet": (
        models.DirichletCategorical([5, 0, 1.5], [1, 2, 3]),
        [5, 5, 1.5, 0],
        PROBS[1] * PROBS[2] ** 2 * (1 - FIRST),
        lambda r: PROBS[[5, 0, 1.5].index(r)],
        5 * PROBS[0] + 1.5 * PROBS[2],
    ),
}


def prior(model, rewards, arms=2):
    return model.belief(problem(arms, bb.Support.of(np.array(rewards, float))))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.extended
def test_posterior_matches_the_grid(name):
    model, rewards, mass, likelihood, value = CASES[name]
    mass = mass * np.prod([likelihood(reward) for reward in rewards], axis=0)
    mass = mass / mass.sum()
    mean = (mass * value).sum()
    sd = np.sqrt((mass * (value - mean) ** 2).sum())
    belief = prior(model, rewards).update(KEY, rows([1] * len(rewards), rewards))
    arms = belief.marginals(at(0))
    np.testing.assert_allclose([arms.mean()[1], arms.sd()[1]], [mean, sd], rtol=2e-3)
    assert mass[value > arms.upper(0.1)[1]].sum() == pytest.approx(0.1, abs=0.006)
    draws = many(lambda key: belief.sample(key, at(0))[1], 40_000)
    for level in (0.02, 0.25, 0.5, 0.75, 0.98):
        below = mass[value <= np.quantile(draws, level)].sum()
        assert (
            abs(below - level)
            < 4 * np.sqrt(level * (1 - level) / draws.size) + mass.max() * 2 + 0.004
        )


@pytest.mark.parametrize("name", CASES)
@given(order=st.permutations(range(8)), cut=st.sampled_from([1, 4]))
def test_batches_order_and_padding_do_not_matter(name, order, cut):
    model, rewards = CASES[name][:2]
    arm, reward = np.array([0, 1, 1, 0, 1, 1, 1, 0]), np.resize(rewards, 8).astype(float)
    whole = pieces = prior(model, rewards)
    whole = whole.update(KEY, rows(arm, reward))
    for part in np.split(np.array(order), [cut]):
        padded = rows(
            np.r_[arm[part], 1], np.r_[reward[part], np.nan], np.arange(part.size + 1) < part.size
        )
        pieces = pieces.update(KEY, padded)
    for one, other in zip(jax.tree.leaves(whole), jax.tree.leaves(pieces), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-5, atol=1e-6)


def test_long_batches_match_numpy():
    rng = np.random.default_rng(0)
    arm, reward, valid = rng.integers(0, 50, 5000), rng.integers(0, 2, 5000), rng.random(5000) < 0.8
    tally = prior(models.BetaBernoulli(), [0, 1], 50).update(KEY, rows(arm, reward, valid)).tally
    assert (tally.count == np.bincount(arm, valid)).all()
    assert (tally.total == np.bincount(arm, reward * valid)).all()


def test_variance_survives_a_large_offset(float64):
    rewards = 1e9 + np.random.default_rng(0).normal(size=200)
    belief = prior(models.NormalInverseGamma(1e9), rewards)
    for part in rewards.reshape(20, 10):
        belief = belief.update(KEY, rows([0] * 10, part))
    assert belief.squares[0] == pytest.approx(200 * rewards.var(), rel=1e-5)


def test_exponential_arms_rank_by_mean_and_not_by_rate():
    rewards = np.random.default_rng(0).exponential(np.repeat([10, 1], 200))
    belief = prior(models.GammaExponential(), rewards).update(
        KEY, rows(np.repeat([0, 1], 200), rewards)
    )
    assert (many(lambda key: belief.sample_order(key, at(0)).argmax(), 500) == 0).all()


@pytest.mark.parametrize("arms", [2, 300])
def test_flags_are_counted_by_arm(arms):
    seen = rows([0, 0, 1, 0, 0], [1, 1, 1, 0, 1], valid=[True] * 4 + [False])
    assert seen.sum_by_arm(seen.reward > 0, arms).tolist() == [2, 1, *[0] * (arms - 2)]
