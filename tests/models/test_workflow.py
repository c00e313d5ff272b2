"""Prior densities for sensitivity checks, and simulation-based calibration."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import sample
from scipy import stats

import bayesbandit as bb
from bayesbandit.models import Calibration
from tests.models.test_posterior import az
from tests.models.test_whole_models import normal, tempered

pytestmark = pytest.mark.extended
ARM = np.arange(12) % 3


def pooled(arm, reward=None):
    tau = sample("tau", dist.HalfNormal(2))
    mu = sample("mu", dist.Normal(0, tau).expand([3]))
    sample("reward", dist.Normal(mu[arm], 3), obs=reward)


POOLED = bb.Model(pooled, ["a", "b", "c"])


def test_log_prior_is_each_sites_density():
    data = POOLED.fit(ARM, ARM - 1.0).to_arviz()
    tau, mu = (data["posterior"][name].to_numpy() for name in ("tau", "mu"))
    np.testing.assert_allclose(data["log_prior"]["tau"], stats.halfnorm.logpdf(tau, scale=2))
    np.testing.assert_allclose(
        data["log_prior"]["mu"].sel(arm="b"), stats.norm.logpdf(mu[..., 1], 0, tau)
    )


def test_arviz_finds_a_prior_that_fights_the_data():
    model = bb.Model(normal(), 3)
    data = model.fit([0] + [1] * 400, [4.0] + [0.0] * 400).to_arviz()
    sensitivity = az.psense(data) if hasattr(az, "psense") else az.psens(data)
    assert sensitivity["mu"][0] > 0.1
    assert sensitivity["mu"][1] < 0.05


def test_a_right_engine_passes_and_a_wrong_one_is_flagged(figures):
    right = POOLED.check_calibration(ARM, inference=bb.SMC(512), replicates=100, progress=False)
    assert {"tau", "mu[b]", "expected_reward[c]", "log_likelihood"} <= set(right.ranks)
    assert not right.summary().flagged.any()
    wrong = POOLED.check_calibration(ARM, inference="laplace", progress=False)
    assert wrong.summary().flagged["tau"]
    assert "miscalibrated in" in repr(wrong)
    assert "tau" in [text.get_text() for text in wrong.plot().get_legend().get_texts()]


def test_a_posterior_that_ignores_the_data_is_flagged(monkeypatch):
    model = bb.Model(normal(), 3)
    assert not model.check_calibration(ARM, progress=False).summary().flagged.any()
    monkeypatch.setattr(bb.Posterior, "draws_after", lambda prior, _: (prior.samples, []))
    flagged = model.check_calibration(ARM, progress=False).summary().flagged
    assert flagged.index[flagged].tolist() == ["log_likelihood"]


def test_ties_and_features():
    def best(arm, region, reward=None):
        winner = sample("winner", dist.Categorical(jnp.ones(3) / 3))
        sample("reward", dist.Bernoulli(0.3 + 0.2 * region * (arm == winner)), obs=reward)

    x = {"region": ["north", "west"] * 6}
    assert not bb.Model(best, 3).check_calibration(ARM, x, progress=False).summary().flagged.any()


def test_even_ranks_are_seldom_flagged():
    rng = np.random.default_rng(0)
    checks = (Calibration(pd.DataFrame(rng.integers(100, size=(60, 5))), "", 0) for _ in range(300))
    assert np.mean([check.summary().flagged.any() for check in checks]) < 0.05


def test_what_cannot_be_drawn_is_refused():
    def penalised(arm, reward=None):
        mu = sample("mu", dist.Normal().expand([3]))
        numpyro.factor("penalty", -(mu**2).sum())
        sample("reward", dist.Normal(mu[arm]), obs=reward)

    for function, message in (penalised, "'penalty' adds a factor"), (tempered, "another density"):
        with pytest.raises(bb.ModelError, match=message):
            bb.Model(function, 3).check_calibration(ARM)
