"""Engines against exact posteriors, and what they do when they cannot succeed."""

import functools
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from numpyro import sample
from numpyro.infer import autoguide
from scipy import stats

import bayesbandit as bb
from tests import zoo
from tests.helpers import assert_regret

ENGINES = ["smc", "nuts", "svi", "laplace"]
RNG = np.random.default_rng(0)
ARM = RNG.choice(3, 60, p=[0.05, 0.25, 0.7])
REWARD = RNG.normal(ARM, 1)
LOGISTIC = bb.models.Logistic(sd=2, per_arm=False, arms=1)
FIVE_ROWS = [0] * 5, [1, 1, 0, 0, 1], np.array([[1, 2, -1, 0.5, 1.5]]).T


def assert_matches(table, mean, sd, tolerance=0.12):
    assert (abs(table["mean"] - mean) < tolerance * sd).all(), (table, mean, sd)
    assert (abs(table["sd"] / sd - 1) < tolerance).all(), (table, mean, sd)


def pooled(arm, reward=None):
    mu = sample("mu", dist.Normal(sample("centre", dist.Normal(0, 1)), 0.5).expand([3]))
    sample("reward", dist.Normal(mu[arm], 1), obs=reward)


POOLED = bb.Model(pooled, 3)


def exact_pooled(arm, reward):
    design = np.eye(3)[arm]
    covariance = np.linalg.inv(np.linalg.inv(1 + 0.25 * np.eye(3)) + design.T @ design)
    return covariance @ design.T @ reward, covariance


@pytest.mark.parametrize(
    "engine",
    [pytest.param(e, marks=[pytest.mark.extended] * (e in ("nuts", "svi"))) for e in ENGINES],
)
@pytest.mark.extended
def test_a_gaussian_hierarchy(engine):
    """In one batch, in two, and with data 30 prior sds away. Arms are drawn jointly."""
    for shift, cut in [(0, 60), (0, 35), (30, 60)]:
        reward = REWARD + shift
        posterior = POOLED.fit(ARM[:cut], reward[:cut], inference=engine).update(
            ARM[cut:], reward[cut:]
        )
        mean, covariance = exact_pooled(ARM, reward)
        sd = np.sqrt(np.diag(covariance))
        assert_matches(posterior.summary(), mean, sd)
        np.testing.assert_allclose(
            posterior.expected_rewards().corr(), covariance / np.outer(sd, sd), atol=0.1
        )


@pytest.mark.parametrize(
    ("engine", "mean", "sd"), [("auto", 1.7228, 1.0533), ("laplace", 1.3904, 0.9687)]
)
@pytest.mark.extended
def test_logistic_regression(engine, mean, sd):
    weights = LOGISTIC.fit(*FIVE_ROWS, inference=engine).samples["weights"]
    assert weights.mean() == pytest.approx(mean, abs=0.09)
    assert weights.std() == pytest.approx(sd, abs=0.07)


def own_guide(arm, reward=None):
    loc = numpyro.param("loc", jnp.zeros(2))
    scale = numpyro.param("scale", jnp.ones(2), constraint=dist.constraints.positive)
    sample("rate", dist.LogNormal(loc, scale))


def counts(arm, reward=None):
    sample("reward", dist.Poisson(sample("rate", dist.Gamma(20, 1).expand([2]))[arm]), obs=reward)


@pytest.mark.parametrize(
    "engine",
    [
        bb.SVI(own_guide),
        bb.SVI(
            functools.partial(autoguide.AutoNormal, init_scale=1), optax.adamw(0.02, weight_decay=0)
        ),
    ],
)
@pytest.mark.extended
def test_guides(engine):
    exact = stats.gamma([20 + 41, 20], scale=[1 / 3, 1])
    table = bb.Model(counts, 2).fit([0, 0], [11, 30], inference=engine).summary()
    assert_matches(table, exact.mean(), exact.std())


@pytest.mark.extended
def test_a_factor_shapes_the_prior_and_the_posterior():
    def tilted(arm, reward=None):
        mu = sample("mu", dist.Normal(0, 1).expand([2]))
        numpyro.factor("history", dist.Normal(mu[0], 0.1).log_prob(3.0))
        sample("reward", dist.Normal(mu[arm], 1), obs=reward)
        numpyro.factor("again", dist.Normal(mu[arm], 1).log_prob(1.0))

    prior = bb.Model(tilted, 2).fit([], [])
    assert_matches(prior.summary(), np.array([300 / 101, 0]), np.array([101, 1]) ** -0.5)
    assert_matches(
        prior.update([1], [5]).summary(), np.array([300 / 101, 2]), np.array([101, 3]) ** -0.5
    )


@pytest.mark.extended
def test_skewed_revenue_and_padding_that_the_likelihood_forbids():
    def revenue(arm, reward=None):
        mu, sd = sample("mu", dist.Normal(0, 3).expand([1])), sample("sd", dist.HalfNormal(2))
        sample("reward", dist.LogNormal(mu[arm], sd), obs=reward)

    reward = np.random.default_rng(0).lognormal(0, 1.2, 1000)
    mu, sd = np.meshgrid(np.linspace(-0.3, 0.3, 121), np.linspace(1, 1.4, 121))
    density = (
        stats.norm.logpdf(np.log(reward)[:, None, None], mu, sd).sum(0) - mu**2 / 18 - sd**2 / 8
    )
    mass, value = np.exp(density - density.max()), np.exp(mu + sd**2 / 2)
    mean = np.average(value, weights=mass)
    table = bb.Model(revenue, 1).fit(np.zeros(1000, int), reward).summary()
    assert_matches(table, mean, np.sqrt(np.average((value - mean) ** 2, weights=mass)))


@pytest.mark.extended
def test_unscaled_data_are_not_explained_away_as_noise():
    def unscaled(arm, reward=None):
        mean, sd = sample("mean", dist.Normal(0, 10).expand([3])), sample("sd", dist.HalfCauchy(5))
        sample("reward", dist.Normal(mean[arm], sd), obs=reward)

    arm, reward = np.arange(150) % 3, 150 + np.random.default_rng(0).normal(size=150)
    means = np.bincount(arm, reward) / 50
    error = np.std(reward - means[arm], ddof=3) / np.sqrt(50)
    assert_matches(
        bb.Model(unscaled, 3).fit(arm, reward).summary(), means * (1 - error**2 / 100), error
    )


@pytest.mark.extended
def test_identical_rows_are_stored_once_and_counted():
    model = bb.models.BetaBernoulli(0.2, 0.3, arms=3)
    arm = np.arange(300_000) % 2
    reward = np.random.default_rng(0).random(arm.size) < 0.01 * arm
    posterior = model.fit(arm, reward, inference="smc").update(arm[:9], reward[:9])
    assert posterior._belief.history.filled == 3
    exact = model.fit(np.r_[arm, arm[:9]], np.r_[reward, reward[:9]]).summary()
    assert_matches(posterior.summary()[1:], exact["mean"][1:], exact["sd"][1:])
    assert (
        stats.kstest(posterior.samples["rate"][:, 0], stats.beta(0.2, 150_005.3).cdf).statistic
        < 0.06
    )


@pytest.mark.extended
def test_growing_data_compiles_rarely(compilations):
    posterior, rng = POOLED.fit([0], [0.0]), np.random.default_rng(0)
    with compilations() as seen:
        for _ in range(100):
            posterior = posterior.update(rng.integers(0, 3, 15), rng.normal(size=15))
    # Chains take over at 1,000 rows, and the history doubles at 1,024.
    assert max(Counter(seen).values()) <= 2
    mean, covariance = exact_pooled(posterior.data.arm, posterior.data.reward["reward"])
    assert_matches(posterior.summary(), mean, np.sqrt(np.diag(covariance)))


@pytest.mark.filterwarnings("ignore::bayesbandit.FitWarning")
@pytest.mark.parametrize(
    "engine", [pytest.param(e, marks=[pytest.mark.extended] * (e != "smc")) for e in ENGINES]
)
@pytest.mark.extended
def test_regret_is_near_the_exact_posteriors(engine):
    model = bb.models.NormalNormal(arms=3)
    policies = {"exact": bb.Thompson(model), engine: bb.Thompson(model, engine)}
    result = bb.simulate(policies, model, rounds=50, replicates=200, seed=0, progress=False)
    row = result.summary("exact").loc[engine]
    assert abs(row.difference) < 4 * row.difference_se < 0.35 * row.regret
    assert (result.diagnostics.refits.sel(policy=engine) > 0).all()
    assert (result.diagnostics.refits.sel(policy="exact") == 0).all()


@pytest.mark.extended
def test_a_fixed_schedule_and_batches():
    policy = bb.Thompson(POOLED, bb.Laplace(refit_every=100))
    result = bb.simulate(policy, POOLED, rounds=430, batch=50, replicates=3, seed=0, progress=False)
    assert result.diagnostics.refits.values.tolist() == [[4] * 3]


@pytest.mark.extended
def test_several_observed_sites_in_a_simulation():
    model = zoo.model_of("hurdle-lognormal")
    policies = {"TS": bb.Thompson(model), "uniform": bb.Uniform()}
    result = bb.simulate(
        policies,
        model.environment({"sd": 0.5, "spend_tau": 0.5}),
        rounds=1000,
        replicates=16,
        batch=40,
        seed=0,
        log=True,
        progress=False,
    )
    row = result.summary("uniform").loc["TS"]
    assert row.difference < -4 * row.difference_se
    assert {"bought", "amount"} <= set(result.log("TS"))
    with pytest.raises(ValueError, match="needs one number as the reward"):
        bb.simulate(bb.UCB(), model, rounds=9, replicates=1, seed=0)


def hypotheses(arm, reward=None):
    world = sample("world", dist.Categorical(jnp.array([0.5, 0.3, 0.2, 0])))
    rates = jnp.array([[0.1, 0.5], [0.6, 0.5], [1.0, 0.2], [0.5, 0.5]])
    sample("reward", dist.Bernoulli(rates[world, arm]), obs=reward)


@pytest.mark.extended
def test_hypotheses_follow_bayes_rule():
    model = bb.Model(hypotheses, 2)
    assert "exact (finite hypotheses)" in repr(model)
    mass = np.array([0.5 * 0.1**2 * 0.9 * 0.5, 0.3 * 0.6**2 * 0.4 * 0.5])
    mass /= mass.sum()
    table = model.fit([0, 0, 0, 1], [1, 1, 0, 1]).summary()
    np.testing.assert_allclose(table["mean"], [mass @ [0.1, 0.6], 0.5])
    np.testing.assert_allclose(table["prob_best"], mass[::-1])
    result = bb.simulate(bb.Thompson(model), model, rounds=1, replicates=4000, seed=0)
    assert_regret(result, {"Thompson": (0.5 * 0.4 * 0.5 + (0.3 * 0.1 + 0.2 * 0.8) * 0.5, 0)})


def test_endless_discrete_latents_say_what_to_write():
    def counted(arm, reward=None):
        kind = sample("kind", dist.Poisson(2.0).expand([2]))
        sample("reward", dist.Normal(kind[arm], 1), obs=reward)

    with pytest.raises(bb.ModelError, match=r"'kind'.*dist.Categorical"):
        bb.Model(counted, 2)


@pytest.mark.extended
def test_a_density_that_is_not_finite_names_its_site():
    def careless(arm, reward=None):
        sd = sample("sd", dist.Normal(0, 1).expand([2]))
        sample("reward", dist.Normal(0, sd[arm]), obs=reward)

    model = bb.Model(careless, 2)
    with pytest.raises(bb.ModelError, match="not finite at site 'reward'"):
        model.fit([0], [1.0])
    with pytest.raises(bb.ModelError, match="not finite at site 'reward' in replicate 0"):
        bb.simulate(bb.Thompson(model), bb.envs.Gaussian([0, 1]), rounds=9, replicates=1, seed=0)


def test_a_broken_prior_names_its_site():
    def careless(arm, reward=None):
        mu = sample("mu", dist.Normal(0, sample("sd", dist.Normal(0, 1))).expand([2]))
        sample("reward", dist.Normal(mu[arm], 1), obs=reward)

    with pytest.raises(bb.ModelError, match="not finite at site 'mu'"):
        bb.Model(careless, 2).fit([0], [1.0])


@pytest.mark.extended
def test_an_unconverged_elbo_is_reported():
    engine = bb.SVI(max_steps=25)
    with pytest.warns(bb.FitWarning, match="ELBO was still rising"):
        assert POOLED.fit(ARM, REWARD + 30, inference=engine).diagnostics["unconverged"] == 1


@pytest.mark.extended
def test_poor_fits_are_counted_by_replicate():
    policy = bb.Thompson(POOLED, bb.SVI(max_steps=25, refit_every=10))
    with pytest.warns(bb.FitWarning, match="poor fits in 2 of 2 replicates"):
        result = bb.simulate(policy, POOLED, rounds=30, replicates=2, seed=0, progress=False)
    assert result.diagnostics.poor_fits.values.tolist() == [[3, 3]]
    assert result.summary().poor_fit_share.item() == 1


@pytest.mark.extended
def test_divergences_are_reported():
    def walled(arm, reward=None):
        mu = sample("mu", dist.Normal(0, 1).expand([1]))
        sample("reward", dist.Normal(jnp.where(mu[arm] > 0, 1e3, 0), 1), obs=reward)

    with pytest.warns(bb.FitWarning, match="divergent"):
        bb.Model(walled, 1).fit([0], [0.0], inference=bb.NUTS(200, 50, 1))


@pytest.mark.extended
def test_particles_that_cannot_mix_are_reported():
    def squared(arm, reward=None):
        sample(
            "reward",
            dist.Normal(sample("mu", dist.Normal(0, 3).expand([1]))[arm] ** 2, 0.01),
            obs=reward,
        )

    with pytest.warns(bb.FitWarning, match="did not mix"):
        bb.Model(squared, 1).fit([0], [16.0], inference=bb.SMC(64)).summary()


@pytest.mark.extended
def test_laplace_says_when_the_posterior_is_not_gaussian():
    case = zoo.CASES["Student-t"]
    with pytest.warns(bb.FitWarning, match="far from Gaussian"):
        zoo.model_of("Student-t").fit(*zoo.make_data(case, False)[:2], inference="laplace")


@pytest.mark.extended
def test_engines_run_with_replicates_in_lanes():
    """Users can map a belief over replicates themselves."""
    belief = POOLED.belief(POOLED.environment().problem(), bb.SMC(128))
    rows = bb.Rows(ARM[:20].astype("int32"), REWARD[:20], np.ones(20, bool))

    def mean(belief, key):
        return belief.reset(key).update(key, rows).marginals(bb.Context(0)).mean()

    means = jax.jit(jax.vmap(mean, (None, 0)))(belief, jax.random.split(jax.random.key(0), 30))
    np.testing.assert_allclose(means.mean(0), exact_pooled(ARM[:20], REWARD[:20])[0], atol=0.04)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: bb.SMC(3), "particles must be a whole number of at least 16"),
        (lambda: bb.NUTS(refit_below=0), "refit_below must be above 0"),
        (lambda: bb.SVI(autoguide.AutoNormal(pooled)), "an autoguide class"),
        (lambda: bb.SVI(optimizer=0.01), "from Optax"),
        (lambda: bb.Thompson(POOLED, "mcmc"), "inference must be"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()
