"""The chance of being among the best arms."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from scipy import stats

import bayesbandit as bb

pytestmark = pytest.mark.extended
LABELS, WINS = list("abcde"), np.array([3, 9, 5, 5, 7])


def test_against_brute_force_in_a_fit_and_live(figures):
    draws = np.random.default_rng(0).beta(1 + WINS, 21 - WINS, (400_000, 5))
    posterior = bb.models.BetaBernoulli(arms=LABELS).fit(LABELS, trials=20, successes=WINS)
    table = posterior.summary(top=2)
    assert table.index[[0, 1, 4]].tolist() == ["b", "e", "a"]
    exact = (stats.rankdata(-draws, axis=1) <= 2).mean(axis=0)
    np.testing.assert_allclose(table.prob_top[LABELS], exact, atol=0.005)
    assert [label.get_text() for label in posterior.plot(top=2).get_yticklabels()] == [*table.index]

    live = bb.Experiment(bb.Thompson(bb.models.BetaBernoulli()), LABELS, seed=0)
    live.update(LABELS, trials=20, successes=WINS)
    live.remove_arm("b")
    exact = (stats.rankdata(-draws[:, [0, 2, 3, 4]], axis=1) <= 2).mean(axis=0)
    np.testing.assert_allclose(live.summary(top=2).prob_top[list("acdeb")], [*exact, 0], atol=0.005)
    with pytest.raises(ValueError, match="top must be at most 5"):
        posterior.summary(top=6)


def test_arms_that_tie_share_the_last_places():
    def model(arm, reward=None):
        mu = sample("mu", dist.Normal(jnp.array([9.0, 0, -9]), 0.1))
        sample("reward", dist.Normal(mu[jnp.array([0, 1, 1, 1, 2])[arm]], 1), obs=reward)

    table = bb.Model(model, 5).fit([0], [9.0]).summary(top=3)
    np.testing.assert_allclose(table.prob_top.sort_index(), [1, 2 / 3, 2 / 3, 2 / 3, 0])


def test_thousands_of_arms():
    counts = np.random.default_rng(0).integers(30, size=(3000, 2))
    model = bb.models.DirichletCategorical([0, 1], arms=3000)
    posterior = model.fit(np.arange(6000) // 2, np.arange(6000) % 2, weight=counts.ravel())
    table, exact = posterior.summary(top=100), stats.beta(*(1 + counts.T[::-1]))
    assert table.prob_top.sum() == pytest.approx(100)
    tails = exact.cdf(table.lower.sort_index()), exact.sf(table.upper.sort_index())
    np.testing.assert_allclose(np.mean(tails, axis=1), 0.025, atol=0.0006)
