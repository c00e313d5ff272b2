import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample

import bayesbandit as bb
from tests.helpers import KEY, assert_regret, at, many, problem, rows

RNG = np.random.default_rng(0)
ARM, X, REWARD = (
    RNG.integers(0, 3, 40),
    RNG.normal(size=(40, 2)) @ [[1, 0.9], [0, 0.5]],
    RNG.normal(size=40),
)
AT = RNG.normal(size=(3, 2))
COVARIANCE = np.array([[1, 0.8, 0], [0.8, 2, 0.3], [0, 0.3, 1]])


def regression(score, prior=None, noise=lambda arm, x: 0.5):
    def model(arm, x=None, reward=None):
        w = sample("w", prior or dist.Normal(1, 2).expand([6]))
        sample("reward", dist.Normal(score(w, arm, x), noise(arm, x)), obs=reward)

    return model


# A score, and the shape of the independent blocks that it should be split into.
SCORES = {
    "shared": (lambda w, arm, x: x @ w[:2] + w[2 + arm] - 3 * w[5] + 1, (1, 6)),
    "per arm": (lambda w, arm, x: (w.reshape(3, 2)[arm] * x).sum(1), (3, 2)),
    "transposed": (lambda w, arm, x: (w.reshape(2, 3).T[arm] * jnp.sin(x)).sum(1), (3, 2)),
    "uneven": (
        lambda w, arm, x: w[jnp.minimum(arm, 1)] + w[2 + jnp.minimum(arm, 1)] * x[:, 0],
        (4, 2),
    ),
    "rare feature": (lambda w, arm, x: w[arm] + w[5] * jnp.maximum(x[:, 0] - 1.5, 0), (3, 4)),
    "rare branch": (lambda w, arm, x: jnp.where(x[:, 0] > 1.5, w[0] + w[1], w[arm]), (1, 6)),
}


def exact(score, mean, covariance, noise):
    def design(arm, x):
        offset = np.asarray(score(np.zeros(mean.size), arm, x), float)
        return np.stack([score(unit, arm, x) - offset for unit in np.eye(mean.size)], 1), offset

    (seen, offset), (new, shift) = design(ARM, X), design(np.arange(3), AT)
    precision = np.linalg.inv(covariance) + seen.T @ (seen / noise[:, None] ** 2)
    centre = np.linalg.solve(
        precision, np.linalg.solve(covariance, mean) + seen.T @ ((REWARD - offset) / noise**2)
    )
    return new @ centre + shift, new @ np.linalg.solve(precision, new.T)


def belief_of(model, x_shape=(2,), arms=3):
    return model.belief(problem(arms, bb.Support(), x_shape=x_shape))


@pytest.mark.parametrize("name", SCORES)
@pytest.mark.extended
def test_updates_equal_ridge_regression(name):
    score, blocks = SCORES[name]
    belief = belief_of(bb.Model(regression(score, noise=lambda arm, x: 0.5 + arm), 3))
    assert belief.shape == blocks
    update = jax.jit(lambda belief, data: belief.update(KEY, data))
    for row in range(10):
        belief = update(belief, rows(ARM[[row]], REWARD[[row]], x=X[[row]]))
    late = np.arange(40) >= 10
    belief = update(belief, rows(ARM, np.where(late, REWARD, np.nan), late, x=X))
    mean, covariance = exact(score, np.ones(6), 4 * np.eye(6), 0.5 + ARM)
    arms = jax.jit(lambda belief: belief.marginals(at(0, AT)))(belief)
    np.testing.assert_allclose(
        [arms.mean(), arms.sd() ** 2], [mean, np.diag(covariance)], rtol=2e-3, atol=1e-5
    )
    draws = many(lambda key: belief.sample(key, at(0, AT)), 20_000)
    scale = np.sqrt(np.outer(*[np.diag(covariance)] * 2))
    assert (abs(np.cov(draws.T) - covariance) < 4.5 * np.sqrt(2 / 20_000) * scale).all()


@pytest.mark.extended
def test_a_correlated_prior():
    def score(w, arm, x):
        return w[arm]

    model = bb.Model(regression(score, dist.MultivariateNormal(np.ones(3), COVARIANCE)), 3)
    posterior = model.fit(ARM, REWARD, X)
    assert "linear-Gaussian" in posterior.engine
    mean, covariance = exact(score, np.ones(3), COVARIANCE, np.full(40, 0.5))
    table = posterior.summary(AT)
    np.testing.assert_allclose(
        [table["mean"], table["sd"] ** 2], [mean, np.diag(covariance)], rtol=1e-5
    )


@pytest.mark.parametrize(
    "function",
    [
        regression(lambda w, arm, x: jnp.clip(x @ w[:2], -1e6, 1e6)),
        regression(lambda w, arm, x: x[:, 0] * w[arm] * w[5]),
        regression(lambda w, arm, x: x @ w[:2], dist.Laplace(0, 1).expand([6])),
    ],
)
def test_nearly_linear_models_are_refused(function):
    with pytest.raises(bb.ModelError, match="not recognised as conjugate"):
        bb.Model(function, 3).fit(ARM, REWARD, X, inference="conjugate")


@pytest.mark.extended
def test_large_collinear_features_in_float32():
    belief, x = belief_of(bb.models.LinearGaussian(), arms=2), np.array([[10_000.0, 10_001]])
    update = jax.jit(lambda belief: belief.update(KEY, rows([0], [1], x=x)))
    for _ in range(100):
        belief = update(belief)
    new = np.array([[1.0, -1], [1, 0]])
    variance = np.diag(new @ np.linalg.solve(np.eye(2) + 100 * x.T @ x, new.T))
    np.testing.assert_allclose(belief.marginals(at(0, new)).sd() ** 2, variance, rtol=1e-3)


@pytest.mark.extended
def test_regret_matches_an_independent_simulation():
    def unit_vectors(key):
        x = jax.random.normal(key, (10, 5))
        return x / jnp.linalg.norm(x, axis=1, keepdims=True)

    model = bb.models.LinearGaussian(noise=0.5, arms=10)
    policies = {"TS": bb.Thompson(model), "UCB": bb.LinUCB(model), "greedy": bb.Greedy(model)}
    result = bb.simulate(
        policies, model.environment(context=unit_vectors), rounds=1000, replicates=400, seed=0
    )
    assert_regret(result, {"TS": (18.8, 0.4), "UCB": (11.8, 0.3), "greedy": (12.1, 0.3)})


def test_mistakes():
    shared = bb.models.LinearGaussian(per_arm=False, arms=2)
    with pytest.raises(ValueError, match="per_arm=True"):
        shared.environment(context=lambda key: jnp.ones(3))
    with pytest.raises(ValueError, match="needs features x"):
        bb.simulate(bb.Thompson(shared), bb.envs.Gaussian([0, 1]), rounds=1, replicates=1, seed=0)
    with pytest.raises(ValueError, match="sd must be above 0"):
        bb.models.LinearGaussian(sd=0)
