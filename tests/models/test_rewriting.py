"""The densities, means and draws of rewritten models, against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import sample
from numpyro.distributions import transforms
from numpyro.infer.reparam import CircularReparam
from scipy import special, stats

import bayesbandit as bb
from bayesbandit.backend import lanes
from bayesbandit.tracing import distributions
from tests import idioms

extended = pytest.mark.extended
MU = np.array([-1.0, 0.5, 2])


def measured(function, reward, **latents):
    """The rows' log densities, and the arms' expected rewards."""
    program, latents = bb.Model(function, 3).bound((0, 1, 2), None).program, {"mu": MU} | latents

    def measure(program, latents, reward):
        densities = program.log_likelihoods(latents, jnp.arange(len(reward)) % 3, None, reward)
        return densities[0], program.expected_reward(latents)

    with lanes.settings():
        return jax.device_get(lanes.jit(measure, effort="none")(program, latents, np.array(reward)))


def observing(transform, family=dist.Normal):
    return lambda arm, y=None: sample("obs", family(idioms.means()[arm], 0.7), obs=transform(y))


@pytest.mark.parametrize(
    ("transform", "exact"),
    [
        (jnp.log1p, stats.lognorm(0.7, -1, np.exp(MU))),
        (
            lambda y: 3 - jnp.log10(y / 500),
            stats.lognorm(0.7 * np.log(10), 0, 500 * 10 ** (3 - MU)),
        ),
        (lambda y: -(2 * y + 5), stats.norm((-MU - 5) / 2, 0.35)),
    ],
    ids=["log1p", "log10", "affine"],
)
def test_a_reward_seen_through_a_transform(transform, exact):
    densities, means = measured(observing(transform), [0.1, 2.0, 900])
    np.testing.assert_allclose(densities, exact.logpdf([0.1, 2, 900]))
    np.testing.assert_allclose(means, exact.mean())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (observing(lambda y: y if y is None else jnp.sqrt(y)), "logarithms and constants"),
        (observing(lambda y: (y - y.mean()) / y.std()), "logarithms and constants"),
        (observing(jnp.sqrt), "logarithms and constants"),
        (observing(jnp.log, dist.Cauchy), "must say what an arm is worth"),
        (observing(jnp.log, dist.Laplace), "must say what an arm is worth"),
    ],
)
def test_transforms_that_cannot_be_undone_or_may_have_no_mean(function, message):
    with pytest.raises(bb.ModelError, match=message):
        bb.Model(function, 3)


@pytest.mark.parametrize(
    ("base", "transform", "exact", "function"),
    [
        (dist.Normal, transforms.SigmoidTransform, stats.norm, special.expit),
        (dist.Logistic, transforms.SigmoidTransform, stats.logistic, special.expit),
        (dist.Normal, transforms.SoftplusTransform, stats.norm, lambda v: np.logaddexp(0, v)),
    ],
)
def test_the_mean_of_a_transformed_distribution(base, transform, exact, function, float64):
    found = distributions.mean(dist.TransformedDistribution(base(jnp.asarray(MU), 4), transform()))
    np.testing.assert_allclose(found, [exact(mu, 4).expect(function) for mu in MU], rtol=1e-5)


@extended
@pytest.mark.parametrize("sd", [0.01, 1.0, 3.0])
def test_an_effect_is_integrated_out_however_narrow_its_peak(sd):
    counts = np.array([0, 1, 7, 30, 400, 30_000]) if sd > 0.1 else np.array([0, 9, 9000])

    def exact(count, mu):
        z = np.linspace(-12, 12 if sd > 0.1 else 200, 2_000_001)
        logs = stats.norm.logpdf(z) + stats.poisson.logpmf(count, np.exp(2 + mu + sd * z))
        return special.logsumexp(logs) + np.log(z[1] - z[0])

    densities = measured(idioms.effect_for_each_row, counts, sd=sd)[0]
    np.testing.assert_allclose(densities, [*map(exact, counts, [*MU, *MU])], atol=1e-4)


def with_effect(prior, family):
    def model(arm, reward=None):
        effect = sample("effect", prior.expand(arm.shape))
        sample("reward", family(idioms.means()[arm] + effect), obs=reward)

    return model


def test_the_mean_and_density_of_effects_and_mixtures():
    means = measured(with_effect(dist.Normal(0, 2), lambda v: dist.Poisson(jnp.exp(v))), [1])[1]
    np.testing.assert_allclose(means, np.exp(MU + 2))
    densities, means = measured(with_effect(dist.Binomial(2, 0.3), dist.Normal), [0.0, 1, -5])
    parts = stats.norm.pdf(np.array([0, 1, -5]) - MU - np.arange(3)[:, None])
    np.testing.assert_allclose(
        densities, np.log(stats.binom.pmf(range(3), 2, 0.3) @ parts), rtol=1e-6
    )
    np.testing.assert_allclose(means, MU + 0.6, rtol=1e-6)
    for prior, family in (dist.Gamma(2), dist.Normal), (dist.Normal(), dist.Cauchy):
        with pytest.raises(bb.ModelError, match="cannot be integrated out"):
            bb.Model(with_effect(prior, family), 3)
    with pytest.raises(bb.ModelError, match="values of other rows"):
        bb.Model(with_effect(dist.Bernoulli(0.5), lambda v: dist.Normal(jnp.roll(v, 1))), 3)


def drawn(function, truth, context=None):
    world = bb.Model(function, 3).environment(truth, context=context)
    return bb.simulate(bb.Uniform(), world, rounds=6000, replicates=1, seed=0, log=True).log()


@extended
def test_a_world_censors_where_its_model_does():
    log = drawn(idioms.right_censored, {"mu": np.zeros(3), "shape": 1.0}, {"day": [2, 7]})
    for day, rows in log.groupby("day"):
        assert rows.reward.max() == 10 - day
        chance, share = np.exp(-(10 - day) / 5), (rows.reward == 10 - day).mean()
        assert share == pytest.approx(
            chance, abs=4 * stats.bernoulli.std(chance) / len(rows) ** 0.5
        )
    log = drawn(idioms.tobit, {"mu": np.ones(3)})
    assert log.reward.min() == 0
    assert (log.reward == 0).mean() == pytest.approx(stats.norm.cdf(-1), abs=0.02)


@extended
def test_vectors_in_any_form_and_one_that_is_impossible():
    model = bb.Model(idioms.dirichlet_multinomial, 3)
    votes = np.array([[1, 2, 3, 4], [10, 0, 0, 0]])
    table = model.fit([0, 1], votes).summary()
    for form in votes.tolist(), pd.DataFrame(votes, columns=list("abcd")), pd.Series([*votes]):
        assert model.fit([0, 1], form).summary().equals(table)
    with pytest.raises(ValueError, match=r"\[9.0, 0.0, 0.0, 0.0\] in row 1"):
        model.fit([0, 1], [votes[0], [9, 0, 0, 0]])
    with pytest.raises(ValueError, match="must have 4 entries, but has 3"):
        model.fit([0, 1], votes[:, :3])
    with pytest.raises(ValueError, match="keep one order"):
        model.fit([0, 1], pd.DataFrame(votes, columns=list("bacd")))
    live = bb.Experiment(bb.Thompson(model), seed=0)
    live.choose(3)
    assert live.close_pending([10, 0, 0, 0]) == 3
    assert live.log()["votes[0]"].tolist() == [10] * 3


@extended
def test_a_flat_prior_needs_rows_that_make_it_proper():
    model, reward = bb.Model(idioms.flat_prior, 3), np.random.default_rng(0).normal(-900, 30, 60)
    table = model.fit(np.arange(60) % 3, reward).summary()
    rows = reward.reshape(20, 3)
    exact = stats.t(56, rows.mean(0), np.sqrt(rows.var(0).sum() / 56))
    np.testing.assert_allclose((table["mean"] - exact.mean()) / exact.std(), 0, atol=0.1)
    np.testing.assert_allclose(table.sd, exact.std(), rtol=0.1)
    with pytest.raises(bb.ModelError, match="do not seem to make its posterior proper"):
        model.fit(np.arange(60) % 2, reward)
    with pytest.raises(bb.ModelError, match="no rows yet"):
        model.prior_predictive()
    with pytest.raises(bb.ModelError, match="only inference='auto'"):
        model.fit([0], [1.0], inference="smc")


@extended
@pytest.mark.parametrize("rows", [60, 1500], ids=["SMC", "HMC"])
def test_discrete_latents_against_enumeration(rows):
    def model(arm, reward=None):
        level = sample("level", dist.DiscreteUniform(3, 7))
        is_real = sample("real", dist.Bernoulli(0.3).expand([3]))
        numpyro.sample(
            "reward", dist.Normal(level + (is_real * idioms.means())[arm], 9), obs=reward
        )

    arm, reward = np.arange(rows) % 3, np.random.default_rng(0).normal(5.5, 9, rows)
    means, level, real = (
        reward.reshape(-1, 3).mean(0),
        np.arange(3, 8)[:, None],
        np.arange(2)[:, None, None],
    )
    terms = stats.norm.pdf(means, level, np.sqrt(real + 243 / rows)) * stats.bernoulli.pmf(
        real, 0.3
    )
    chances = terms.sum(0).prod(1) / terms.sum(0).prod(1).sum()
    draws = bb.Model(model, 3).fit(arm, reward).samples
    np.testing.assert_allclose((draws["level"] == level).mean(1), chances, atol=0.06)
    np.testing.assert_allclose(
        draws["real"].mean(0), chances @ (terms[1] / terms.sum(0)), atol=0.06
    )
    with pytest.raises(bb.ModelError, match="NUTS cannot move"):
        bb.Model(model, 3).fit(arm, reward, inference="nuts")


def test_an_unwrapped_angle_has_no_prior_to_draw_from():
    unwrapped = numpyro.handlers.reparam(idioms.angles, {"heading": CircularReparam()})
    with pytest.raises(bb.ModelError, match=r"'heading_unwrapped' .* improper prior"):
        bb.Model(lambda arm, reward=None: unwrapped(arm, reward), 3).environment()


def test_a_count_may_be_shifted_and_an_affine_normal_stays_conjugate():
    def visits(arm, y=None, scale=1):
        sample("obs", dist.Poisson(jnp.exp(idioms.means())[arm]), obs=(y - 1) * scale)

    densities, means = measured(visits, [1, 2, 9])
    np.testing.assert_allclose(densities, stats.poisson.logpmf([0, 1, 8], np.exp(MU)))
    np.testing.assert_allclose(means, np.exp(MU) + 1)
    assert (
        str(bb.Model(visits, 3).bound((0, 1, 2), None).checked.supports["y"])
        == "whole numbers from 1 up"
    )
    with pytest.raises(bb.ModelError, match="may only add a whole number"):
        bb.Model(visits, 3, {"scale": 2})
    assert "conjugate" in repr(bb.Model(observing(lambda y: (y - 500) / 40), 3))


@extended
def test_an_outlier_draws_its_effect_far_out():
    model = bb.Model(with_effect(dist.Normal(), lambda level: dist.Normal(level, 0.1)), 3)
    table = model.fit([0] * 20, [30.0] + [0.0] * 19).summary()
    np.testing.assert_allclose(
        table.loc[0, ["mean", "sd"]], [30 / 21.01, (1.01 / 21.01) ** 0.5], atol=0.02
    )


@extended
def test_censoring_of_a_logarithm():
    def survival(arm, y=None):
        logs = dist.Normal(idioms.worth(idioms.means()[arm]), 1)
        sample("obs", dist.RightCensoredDistribution(logs, y >= 2.0), obs=jnp.log(y))

    exact = stats.lognorm(1, 0, np.exp(MU))
    expected = [exact.logpdf(1)[0], *exact.logsf(2)[1:]]
    np.testing.assert_allclose(measured(survival, [1.0, 2, 2])[0], expected, rtol=1e-6)
    log = drawn(survival, {"mu": np.zeros(3)})
    assert (log.reward == 2).mean() == pytest.approx(stats.lognorm.sf(2, 1), abs=0.025)
