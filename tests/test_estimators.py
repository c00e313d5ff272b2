import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bayesbandit import estimators
from tests.helpers import rows


def by_the_formula(arm, reward, probs, weights, robust=True):
    """The estimates, and each row's share of their errors."""
    scores = np.zeros(probs.shape)
    for t in range(len(arm)):
        for a in range(probs.shape[1]):
            earlier = reward[:t][arm[:t] == a]
            baseline = earlier.mean() if robust and earlier.size else 0
            scores[t, a] = baseline + (arm[t] == a) * (reward[t] - baseline) / probs[t, a]
    mean = np.average(scores, axis=0, weights=weights)
    return mean, weights * (scores - mean) / weights.sum(axis=0)


def test_fixture():
    moments = estimators.Moments.empty(1).add(
        jnp.array([[2.0], [1], [-1]]), jnp.sqrt(jnp.array([[0.5], [0.25], [0.25]]))
    )
    found = jnp.concatenate([moments.mean, moments.variance(1), moments.variance()])
    np.testing.assert_allclose(found, [0.828427, 0.867966, 0.524820], atol=1e-6)


@pytest.mark.parametrize(
    ("make", "power", "robust"),
    [(estimators.IPW, 0, False), (estimators.DR, 0, True), (estimators.ADR, 0.5, True)],
)
@given(seed=st.integers(0, 10**6), size=st.sampled_from([1, 4, 12]))
def test_running_sums_equal_the_formula(make, power, robust, seed, size):
    rng = np.random.default_rng(seed)
    arm, reward, probs = rng.integers(0, 3, 12), rng.normal(size=12), rng.dirichlet([2] * 3, 12)
    estimator, update = make(3), jax.jit(estimators.Estimator.update)
    for part in np.arange(12).reshape(-1, size):
        estimator = update(estimator, rows(arm[part], reward[part], probs=probs[part]))
    estimator = update(estimator, rows([0], [np.nan], [False], probs=np.zeros((1, 3))))
    mean, errors = by_the_formula(arm, reward, probs, probs**power, robust)
    np.testing.assert_allclose(
        [estimator.mean, estimator.variance], [mean, (errors**2).sum(axis=0)], rtol=1e-3, atol=1e-5
    )


def test_variance_survives_an_offset(float64):
    values, moments = (
        1e9 + np.random.default_rng(0).normal(size=(50, 1, 1)),
        estimators.Moments.empty(1),
    )
    for value in values:
        moments = moments.add(value, np.ones((1, 1)))
    assert moments.variance().item() == pytest.approx(values.var() / 50, rel=1e-5)
