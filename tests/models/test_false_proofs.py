import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample

import bayesbandit as bb
from tests.models import random_models


def weekend(weight):
    def model(arm, x=None, reward=None):
        mu, b = sample("mu", dist.Normal(0, 2).expand([3])), sample("b", dist.Normal(0, 2))
        sample("reward", dist.Normal(mu[arm] + weight(b, x[:, 0]), 1), obs=reward)

    return model


@pytest.mark.parametrize(
    "term",
    [
        lambda b, day: b * (day % 7 >= 5),
        lambda b, day: jax.lax.stop_gradient(b) * (day >= 5),
        lambda b, day: random_models.misleading(b) * (day >= 5),
        lambda b, day: jax.numpy.where(day >= 5, b * (day - 4) / (day - 4), 0),
    ],
    ids=["indicator", "stop_gradient", "custom derivative", "NaN in the other branch"],
)
def test_a_shared_weight_gives_the_least_squares_posterior(term):
    rng = np.random.default_rng(0)
    arm, day = rng.integers(3, size=600), rng.integers(7, size=600)
    design = np.c_[np.eye(3)[arm], day >= 5]
    reward = rng.normal(design @ [0, 0.2, 0.4, 3])
    covariance = np.linalg.inv(design.T @ design + np.eye(4) / 4)
    table = bb.Model(weekend(term), 3).fit(arm, reward, day[:, None], "conjugate").summary([0])
    np.testing.assert_allclose(table["mean"], (covariance @ design.T @ reward)[:3], atol=1e-9)
    np.testing.assert_allclose(table.sd, np.diag(covariance)[:3] ** 0.5)


@pytest.mark.parametrize(
    ("mean", "is_exact"),
    [
        (lambda mu: jax.numpy.sqrt(mu**2), False),
        (lambda mu: (mu * mu) ** 0.5, False),
        (lambda mu: jax.numpy.sqrt(mu) ** 2, False),
        (lambda mu: 2 * mu.astype("bfloat16").astype(float), False),
        (lambda mu: mu**1.0, True),
        (lambda mu: 1 / (1 / mu), True),
    ],
)
def test_a_proof_holds_for_negative_means_too(mean, is_exact):
    def model(arm, reward=None):
        mu = sample("mu", dist.Normal(0, 2).expand([3]))
        sample("reward", dist.Normal(mean(mu[arm]), 1), obs=reward)

    assert ("conjugate (" in repr(bb.Model(model, 3))) == is_exact


@pytest.mark.parametrize(
    "seeds",
    [
        pytest.param(range(40), marks=pytest.mark.extended),
        *(pytest.param(range(n, n + 250), marks=pytest.mark.slow) for n in range(0, 5000, 250)),
    ],
    ids=str,
)
def test_whatever_is_called_exact_agrees_with_the_density(seeds):
    exact = 0
    for seed in seeds:
        text = random_models.source(seed)
        is_exact, error = random_models.check(text, seed)
        assert error < 1e-5, text
        exact += is_exact
        if seed % 25 == 24:
            jax.clear_caches()
    assert exact > len(seeds) / 4
