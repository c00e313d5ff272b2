import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, sample
from scipy import stats

import bayesbandit as bb
from tests.helpers import KEY, at, many, problem, rows

ANY = bb.Support()


def beta(size=4):
    return sample("p", dist.Beta(2, 3).expand([size]))


def bernoulli(probs, reward):
    sample("reward", dist.Bernoulli(probs), obs=reward)


def with_probs(function):
    def model(arm, reward=None):
        bernoulli(function(beta(), arm, reward), reward)

    return model


def plated(arm, reward=None):
    with numpyro.plate("arms", 4):
        p = sample("p", dist.Uniform(0, 1))
    with numpyro.plate("rows", len(arm)):
        bernoulli(p[arm], reward)


def separate_sites(arm, reward=None):
    p = jnp.stack([sample(f"p{i}", dist.Beta(i + 1, 2)) for i in range(4)])
    bernoulli(p[::-1][arm], reward)


def exponential_mean(arm, reward=None):
    mean = sample("mean", dist.InverseGamma(3, 2).expand([4]).to_event(1))
    sample("reward", dist.Exponential(1 / mean[arm]), obs=reward)


def poisson(arm, reward=None):
    sample("reward", dist.Poisson(sample("rate", dist.Exponential(jnp.ones(4)))[arm]), obs=reward)


def normal_gamma(arm, reward=None):
    tau = sample("tau", dist.Gamma(3, 2).expand([4]))
    mu = sample("mu", dist.Normal(1, 1 / jnp.sqrt(0.5 * tau)))
    sample("reward", dist.Normal(mu[arm], tau[arm] ** -0.5), obs=reward)


def shared_noise(arm, reward=None):
    sigma = jnp.sqrt(sample("variance", dist.InverseGamma(3, 2)))
    mu = sample("mu", dist.Normal(jnp.zeros(4), 2 * sigma))
    sample("reward", dist.Normal(mu[arm], sigma), obs=reward)


def stars(arm, reward=None):
    probs = sample("probs", dist.Dirichlet(jnp.ones(3)).expand([4]))
    numpyro.deterministic("expected_reward", probs[arm] @ jnp.array([0.0, 1, 10]))
    sample("reward", dist.Categorical(probs[arm]), obs=reward)


def priced(arm, reward=None):
    p = beta()
    numpyro.deterministic("expected_reward", (p * jnp.array([1, 2, 3, 4]))[arm])
    bernoulli(p[arm], reward)


CONJUGATE = {
    "plain": (with_probs(lambda p, arm, r: p[arm]), "Beta-Bernoulli"),
    "pairs": (with_probs(lambda p, arm, r: p[arm // 2]), "Beta-Bernoulli"),
    "one-hot": (with_probs(lambda p, arm, r: jnp.eye(4)[arm] @ p), "Beta-Bernoulli"),
    "where": (with_probs(lambda p, arm, r: jnp.where(arm == 0, p[3], p[arm])), "Beta-Bernoulli"),
    "plated": (plated, "Beta-Bernoulli"),
    "separate sites": (separate_sites, "Beta-Bernoulli"),
    "priced": (priced, "Beta-Bernoulli"),
    "exponential mean": (exponential_mean, "Gamma-Exponential"),
    "poisson": (poisson, "Gamma-Poisson"),
    "normal-gamma": (normal_gamma, "Normal-Inverse-Gamma"),
    "shared noise": (shared_noise, "Normal-Inverse-Gamma"),
    "stars": (stars, "Dirichlet-Categorical"),
}


def extra_factor(arm, reward=None):
    p = beta()
    numpyro.factor("order", jnp.where(p[0] > 0.9999, -1.0, 0.0))
    bernoulli(p[arm], reward)


def factor_when_observed(arm, reward=None):
    p = beta()
    if reward is not None:
        numpyro.factor("penalty", -p.sum())
    bernoulli(p[arm], reward)


def hyperprior(arm, reward=None):
    bernoulli(sample("p", dist.Beta(sample("a", dist.Beta(1, 1)), 3).expand([4]))[arm], reward)


def tempered(arm, reward=None):
    p = beta()
    with handlers.scale(scale=0.5):
        bernoulli(p[arm], reward)


def masked(arm, reward=None):
    p = beta()
    with handlers.mask(mask=arm != 3):
        bernoulli(p[arm], reward)


def narrow_uniform(arm, reward=None):
    bernoulli(sample("p", dist.Uniform(0, 0.5).expand([4]))[arm], reward)


def subclassed(arm, reward=None):
    class Tilted(dist.Beta):
        def log_prob(self, value):
            return super().log_prob(value) + value

    bernoulli(sample("p", Tilted(2, 3).expand([4]))[arm], reward)


def independent_variance(arm, reward=None):
    variance = sample("variance", dist.InverseGamma(3, 2).expand([4]))
    mu = sample("mu", dist.Normal(0, 1).expand([4]))
    sample("reward", dist.Normal(mu[arm], jnp.sqrt(variance[arm])), obs=reward)


def gamma_on_sd(arm, reward=None):
    sd = sample("sd", dist.InverseGamma(3, 2).expand([4]))
    sample("reward", dist.Normal(sample("mu", dist.Normal(0, sd))[arm], sd[arm]), obs=reward)


def normal_hyperprior(arm, reward=None):
    mu = sample("mu", dist.Normal(sample("centre", dist.Normal(0, 1)), 1).expand([4]))
    sample("reward", dist.Normal(mu[arm], 1), obs=reward)


def outlier_branch(arm, reward=None):
    noise = 1.0 if reward is None else jnp.where(reward > 1e3, 9.0, 1.0)
    sample(
        "reward", dist.Normal(sample("mu", dist.Normal(jnp.zeros(4), 1))[arm], noise), obs=reward
    )


NEAR = {
    "clipped": with_probs(lambda p, arm, r: jnp.clip(p[arm], 1e-9, 1 - 1e-9)),
    "rare branch": with_probs(lambda p, arm, r: jnp.where(p[arm] < 1e-7, 0.5, p[arm])),
    "rare arm": with_probs(lambda p, arm, r: jnp.where(arm == 3, 0.999 * p[arm], p[arm])),
    "late rows": with_probs(lambda p, arm, r: p[jnp.where(jnp.arange(len(arm)) > 5000, 0, arm)]),
    "worn out": with_probs(lambda p, arm, r: p[jnp.where((arm == 0).sum() > 5000, 0, arm)]),
    "long data": with_probs(lambda p, arm, r: p[arm] * (1.0 if len(arm) < 5000 else 0.5)),
    "offset": with_probs(lambda p, arm, r: p[arm] + 1e-6),
    "squared": with_probs(lambda p, arm, r: p[arm] ** 2),
    "product": with_probs(lambda p, arm, r: p[arm] * p[0]),
    "averaged": with_probs(lambda p, arm, r: (p[arm] + p[0]) / 2),
    "sorted": with_probs(lambda p, arm, r: jnp.sort(p)[arm]),
    "rounded": with_probs(lambda p, arm, r: p[arm].astype(int).astype(float)),
} | {
    f.__name__: f
    for f in (
        extra_factor,
        factor_when_observed,
        hyperprior,
        tempered,
        masked,
        narrow_uniform,
        subclassed,
        independent_variance,
        gamma_on_sd,
        normal_hyperprior,
        outlier_branch,
    )
}


@pytest.mark.parametrize("name", CONJUGATE)
def test_recognised(name):
    function, family = CONJUGATE[name]
    assert f": conjugate ({family})" in repr(bb.Model(function, 4))


@pytest.mark.parametrize("name", NEAR)
def test_near_conjugate_models_are_refused(name):
    model = bb.Model(NEAR[name], 4)
    assert "SMC (no exact update, as " in repr(model)
    with pytest.raises(bb.ModelError, match="not recognised as conjugate: "):
        bb.Thompson(model, inference="conjugate")


def posterior(name, arm, reward):
    belief = bb.Model(CONJUGATE[name][0], 4).belief(problem(4, bb.Support.of(np.array(reward))))
    return belief.reset(KEY).update(KEY, rows(arm, reward))


def test_arms_that_share_a_parameter_pool_their_data_and_their_draws():
    belief = posterior("pairs", [0, 1, 1], [1, 1, 0])
    np.testing.assert_allclose(belief.marginals(at(0)).mean(), [0.5, 0.5, 0.4, 0.4])
    draw = belief.sample(KEY, at(0))
    assert draw[0] == draw[1] != draw[2] == draw[3]


def test_priors_follow_the_models_own_indexing():
    means = posterior("separate sites", [0], [0]).marginals(at(0)).mean()
    np.testing.assert_allclose(means, [4 / 7, 3 / 5, 2 / 4, 1 / 3], rtol=1e-6)


@pytest.mark.extended
def test_expected_reward_site_ranks_the_arms():
    belief = posterior("priced", [3, 3], [1, 1])
    draws = many(lambda key: belief.sample(key, at(0)), 5000)
    assert stats.kstest(draws[:, 3] / 4, stats.beta(4, 3).cdf).pvalue > 1e-4
    assert stats.kstest(draws[:, 1] / 2, stats.beta(2, 3).cdf).pvalue > 1e-4
    np.testing.assert_allclose(belief.marginals(at(0)).mean(), [0.4, 0.8, 1.2, 16 / 7], rtol=0.13)


def test_precision_and_variance_forms_agree():
    data = rows([0, 0, 2], [1.0, 3, -1])
    ours = posterior("normal-gamma", [0, 0, 2], [1.0, 3, -1]).marginals(at(0))
    ready = bb.models.NormalInverseGamma(1, 0.5, 3, 2).belief(problem(4, ANY))
    np.testing.assert_allclose(ours.upper(0.1), ready.update(KEY, data).marginals(at(0)).upper(0.1))


def test_shared_noise_matches_bayesian_regression():
    arm, reward = np.array([0, 0, 1, 2, 2, 2]), np.array([1.0, 3, -1, 0, 5, 2])
    design = np.eye(4)[arm]
    precision = np.eye(4) / 4 + design.T @ design
    mean = np.linalg.solve(precision, design.T @ reward)
    shape, scale = 3 + 6 / 2, 2 + (reward @ reward - mean @ precision @ mean) / 2
    exact = stats.t(2 * shape, mean, np.sqrt(scale / shape / np.diag(precision)))
    arms = posterior("shared noise", arm, reward).marginals(at(0))
    np.testing.assert_allclose([arms.mean(), arms.sd()], [exact.mean(), exact.std()], rtol=1e-5)
