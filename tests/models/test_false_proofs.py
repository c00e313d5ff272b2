import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample

import bayesbandit as bb
from bayesbandit.experiment import recorder
from bayesbandit.tracing import linearity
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
@pytest.mark.extended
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


@pytest.fixture
def mistaken(monkeypatch):
    """A model whose proof wrongly gives each arm a block of weights, though all read `b`."""
    monkeypatch.setattr(linearity, "independent_blocks", lambda *_: np.arange(4)[:, None])
    return bb.Model(weekend(lambda b, day: b * (day >= 5)), 3)


@pytest.mark.extended
def test_rows_that_contradict_a_proof_are_fitted_without_it(mistaken):
    rng = np.random.default_rng(0)
    arm, day = rng.integers(3, size=600), np.sort(rng.integers(7, size=(600, 1)), axis=0)
    design = np.c_[np.eye(3)[arm], day >= 5]
    reward = rng.normal(design @ [0, 0.2, 0.4, 3])
    right = np.linalg.solve(design.T @ design + np.eye(4) / 4, design.T @ reward)[:3]
    weekdays = mistaken.fit(arm[:300], reward[:300], day[:300])
    posterior = weekdays.update(arm[300:], reward[300:], day[300:])
    assert weekdays.engine.startswith("conjugate")
    assert posterior.engine.startswith("SMC (no exact update, as its density on the rows")
    live = bb.Experiment(bb.Thompson(mistaken), seed=0)
    live.update(arm, reward, day)
    for source in (posterior, live):
        np.testing.assert_allclose(source.summary([0])["mean"], right, atol=0.015)
    with pytest.raises(bb.ModelError, match="its density on the rows"):
        mistaken.fit(arm, reward, day, "conjugate")


@pytest.mark.extended
def test_an_edit_that_no_probe_notices_leaves_no_stale_posterior(tmp_path, monkeypatch):
    def opened(holiday):
        model = bb.Model(weekend(lambda b, day: b * (day == holiday)), 3)
        return bb.Experiment(bb.Thompson(model), seed=0, path=tmp_path / "a.db"), model

    monkeypatch.setattr(recorder, "_CHECKPOINT_SECONDS", -1)
    arm, day = np.arange(70) % 3, np.arange(70)[:, None] % 7
    rows = arm, 3.0 * (day[:, 0] == 6), day
    opened(5)[0].update(*rows)
    live, edited = opened(6)
    np.testing.assert_allclose(live.summary([6])["mean"], edited.fit(*rows).summary([6])["mean"])
