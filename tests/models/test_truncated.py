import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from scipy import stats

import bayesbandit as bb
from bayesbandit.tracing import distributions


@pytest.mark.parametrize("loc", [-120.0, -9.0, 0.5, 9.0, 120.0])
@pytest.mark.parametrize(("low", "high"), [(0, None), (None, 0), (0, 1), (0, np.inf)])
def test_against_scipy_far_into_the_tails(loc, low, high, float64):
    ends = (-np.inf if low is None else low, np.inf if high is None else high)
    reference = stats.truncnorm(*((end - loc) / 2 for end in ends), loc, 2)
    ours = dist.TruncatedNormal(loc, 2.0, low=low, high=high)
    values = reference.ppf([0.1, 0.5, 0.9])
    np.testing.assert_allclose(
        distributions.log_prob(ours, values), reference.logpdf(values), atol=1e-6
    )
    assert distributions.mean(ours) == pytest.approx(reference.mean(), rel=1e-4)
    draws = distributions.draw(jax.random.key(0), ours.expand([4000]))
    assert stats.kstest(draws, reference.cdf).pvalue > 1e-3


@pytest.mark.extended
def test_it_serves_as_its_own_environment():
    def spend(arm, reward=None):
        loc = sample("loc", dist.Normal(0, 2).expand([3]))
        scale = sample("scale", dist.LogNormal(-1, 1))
        sample("reward", dist.TruncatedNormal(loc[arm], scale, low=0), obs=reward)

    model = bb.Model(spend, 3)
    policies = {"Thompson": bb.Thompson(model), "uniform": bb.Uniform()}
    regret = bb.simulate(policies, model, rounds=50, replicates=20, seed=0).summary().regret
    assert regret["Thompson"] < regret["uniform"] / 3


class Overflowing(bb.Policy):
    def act(self, key, context, space):
        weights = jnp.exp(jnp.array([100.0, 101.0]) + 0 * context.round)
        return bb.Decision(space.best(key, weights / weights.sum()))


@pytest.mark.extended
def test_a_study_that_leaves_float32s_range_is_played_in_float64(tmp_path):
    for folder in (None, tmp_path, tmp_path):
        world = bb.envs.Bernoulli([0.2, 0.7])
        result = bb.simulate(
            Overflowing(), world, rounds=9, replicates=4, seed=0, checkpoint=folder
        )
        assert (result.precision, result.summary().regret.item()) == ("float64", 0)
