import warnings

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import sample
from scipy import integrate, stats

import bayesbandit as bb
from tests import zoo

with warnings.catch_warnings(action="ignore"):
    import arviz as az

LABELS = ["control", "$hort$", "bold"]
BETA = bb.models.BetaBernoulli(arms=LABELS)
ARM, REWARD = ["bold", "control", "bold", "bold"], [1, 0, 0, 1]


def group(data, name):
    return data[name].to_dataset() if hasattr(data[name], "to_dataset") else data[name]


@pytest.mark.extended
def test_summary_matches_scipy():
    table, exact = BETA.fit(ARM, REWARD).summary(level=0.9), stats.beta([1, 1, 3], [2, 1, 2])
    assert table.index.tolist() == LABELS
    assert table.n.tolist() == [1, 0, 3]
    expected = [exact.mean(), exact.std(), *exact.interval(0.9)]
    np.testing.assert_allclose(table[["mean", "sd", "lower", "upper"]].T, expected, rtol=1e-4)
    best = integrate.quad_vec(lambda x: exact.pdf(x) * exact.cdf(x).prod() / exact.cdf(x), 0, 1)[0]
    top = integrate.quad(lambda x: 1 - exact.cdf(x).prod(), 0, 1)[0]
    np.testing.assert_allclose(
        table[["prob_best", "expected_loss"]].T, [best, top - exact.mean()], atol=0.004
    )


@pytest.mark.parametrize(
    ("arm", "reward"),
    [
        (np.array(ARM), np.array(REWARD, bool)),
        ([2, 0, 2, 2], ["1", "0", "0", "1"]),
        (jnp.array([2, 0, 2, 2]), jnp.array(REWARD)),
        (pd.Series(ARM, list("wxyz"), "category"), pd.Series(REWARD, list("wxyz"), "Int64")),
        (pd.Categorical(ARM), pd.array(REWARD, "boolean")),
    ],
)
def test_input_as_people_have_it(arm, reward):
    pd.testing.assert_frame_equal(BETA.fit(arm, reward).summary(), BETA.fit(ARM, REWARD).summary())


@pytest.mark.parametrize(
    ("arm", "reward", "message"),
    [
        (["bold", "Contrl"], [1, 0], "'Contrl' in row 1.*Did you mean 'control'"),
        (["bold", None], [1, 0], "in row 1"),
        ([0, 3], [1, 0], "3 in row 1"),
        (["bold"] * 3, [1, np.nan, 0], "row 1 has nan"),
        (["bold"] * 3, [1, 0, np.inf], "row 2 has inf"),
        (["bold"], [2], "0 or 1, but row 0 has 2"),
        (["bold"], ["yes"], "row 0 has 'yes'"),
        (["bold"] * 2, [1], "lengths differ"),
        (["bold"], np.ones((1, 1)), "one entry for each row"),
        (pd.Series(ARM), pd.Series(REWARD)[::-1], "different orders"),
    ],
)
def test_bad_rows_are_named_and_change_nothing(arm, reward, message):
    posterior = BETA.fit(ARM, REWARD)
    before = posterior.summary()
    with pytest.raises(ValueError, match=message):
        posterior.update(arm, reward)
    pd.testing.assert_frame_equal(posterior.summary(), before)


@pytest.mark.extended
def test_large_offsets_keep_their_digits():
    reward = 1e9 + np.random.default_rng(0).normal(size=10_000)
    table = bb.models.NormalInverseGamma(1e9, arms=1).fit([0] * 10_000, reward).summary()
    assert table["mean"].item() - 1e9 == pytest.approx(reward.mean() - 1e9, abs=1e-4)
    assert table["sd"].item() == pytest.approx(stats.sem(reward), rel=1e-3)


def test_features_are_matched_by_name():
    x = pd.DataFrame({"age": [1.0, 2, 3], "one": 1})
    model = bb.models.LinearGaussian(per_arm=True, arms=2)
    whole = model.fit([0, 1, 0], [1, 2, 4], x).summary([5, 1])
    parts = model.fit([0], [1], x[:1]).update([1, 0], [2, 4], x[1:][["one", "age"]])
    pd.testing.assert_frame_equal(
        parts.summary({"one": 1, "age": 5}).iloc[:, :5], whole.iloc[:, :5]
    )
    with pytest.raises(ValueError, match="differs in 'age'"):
        parts.update([0], [1], x[:1][["one"]])
    with pytest.raises(ValueError, match=r"x\['age'\] must be finite numbers, but row 0 has nan"):
        parts.update([0], [1], {"age": [np.nan], "one": [1]})
    with pytest.raises(ValueError, match="needs features"):
        parts.summary()


@pytest.mark.extended
def test_a_model_can_index_by_its_features():
    def segments(arm, x=None, reward=None):
        mu = sample("mu", dist.Normal(0, 1).expand([2, 3]))
        sample("reward", dist.Normal(mu[arm, x], 1), obs=reward)

    posterior = bb.Model(segments, 2).fit([0, 1], [4, 6], [2, 1])
    np.testing.assert_allclose(posterior.summary(2)["mean"], [2, 0], atol=1e-9)
    with pytest.raises(ValueError, match="past the end"):
        posterior.update([0], [1], [3])


@pytest.mark.extended
def test_a_support_that_depends_on_the_features_is_no_fixed_limit():
    def totals(arm, x=None, reward=None):
        rate = sample("rate", dist.Beta(1, 1).expand([2]))
        sample("reward", dist.Binomial(x.astype(int), rate[arm]), obs=reward)

    table = bb.Model(totals, 2).fit([0, 1], [30, 9], [48, 98]).summary(1)
    np.testing.assert_allclose(table["mean"], [0.62, 0.1], atol=0.01)


@pytest.mark.extended
def test_a_masked_site_may_be_blank():
    model = zoo.model_of("hurdle-lognormal")
    table = pd.DataFrame({"bought": [1, 0, 0], "amount": [20, 0, np.nan]})
    assert model.fit([0, 1, 2], table).summary().n.tolist() == [1, 1, 1, 0]
    with pytest.raises(ValueError, match="amount must be numbers above 0, but row 1 has 0"):
        model.fit([0, 1, 2], table.assign(bought=1))


def labelled(arm, reward=None):
    weights = sample("weights", dist.Normal(0, 1).expand([3]))
    rate = numpyro.deterministic(
        "rate", jnp.exp(weights.sum() / 3 + sample("z", dist.Normal(0, 1).expand([3])))
    )
    numpyro.deterministic("by_row", rate[arm])
    sample("reward", dist.Poisson(rate[arm]), obs=reward)


@pytest.mark.parametrize("engine", ["smc", bb.NUTS(400, 100, 2)])
@pytest.mark.extended
def test_to_arviz(engine):
    data = bb.Model(labelled, LABELS).fit(ARM, [3, 0, 5, 4], inference=engine).to_arviz()
    posterior = group(data, "posterior")
    assert {name: array.dims[2:] for name, array in posterior.items()} == {
        "weights": ("weights_dim_0",),
        "z": ("arm",),
        "rate": ("arm",),
        "expected_reward": ("arm",),
    }
    assert posterior.arm.values.tolist() == LABELS
    assert group(data, "observed_data").reward.values.tolist() == [3, 0, 5, 4]
    rate = posterior.rate.sel(arm=ARM).values
    np.testing.assert_allclose(
        group(data, "log_likelihood").reward, stats.poisson.logpmf([3, 0, 5, 4], rate)
    )
    residuals = (group(data, "posterior_predictive").reward.values - rate) / np.sqrt(rate)
    assert abs(residuals.mean()) < 4 / np.sqrt(residuals.size)
    statistics = group(data, "sample_stats")
    priors = sum(stats.norm.logpdf(posterior[name]).sum(-1) for name in ("weights", "z"))
    np.testing.assert_allclose(
        statistics.lp, priors + group(data, "log_likelihood").reward.sum("row")
    )
    assert ("diverging" in statistics) == (engine != "smc")
    with warnings.catch_warnings(action="ignore"):
        r_hat = az.summary(data, var_names=["rate"], round_to="none").r_hat
    assert r_hat.isna().all() if engine == "smc" else r_hat.max() < 1.05


def test_arviz_can_plot_and_compare_an_exact_posterior(figures):
    data = BETA.fit(["bold", "control"] * 30, [1, 0, 0, 0] * 15).to_arviz()
    with warnings.catch_warnings(action="ignore"):
        az.plot_forest(data, var_names=["rate"])
        loo = az.loo(data)
    exact = 30 * np.log(15 / 31) + 30 * np.log(30 / 31)
    assert (loo.elpd if hasattr(loo, "elpd") else loo.elpd_loo) == pytest.approx(exact, abs=0.3)


def test_prior_predictive():
    data = bb.models.GammaPoisson([2, 50], 2).prior_predictive()
    assert (
        stats.kstest(
            group(data, "prior").rate.values[0, :, 0], stats.gamma(2, scale=0.5).cdf
        ).pvalue
        > 1e-4
    )
    rewards = group(data, "prior_predictive").reward.values[0]
    assert (abs(rewards.mean(0) - [1, 25]) < 4 * stats.sem(rewards)).all()


def test_plot(figures):
    posterior = BETA.fit(ARM, REWARD)
    ax = posterior.plot()
    ax.figure.canvas.draw()
    assert [label.get_text().replace("\\", "") for label in ax.get_yticklabels()] == LABELS
    np.testing.assert_allclose(ax.lines[0].get_xdata(), posterior.summary()["mean"])


@pytest.mark.extended
def test_a_conjugate_model_under_an_engine_has_draws_and_averages_over_visitors():
    x = pd.DataFrame({"age": np.linspace(-1, 2, 40)})
    model, rows = bb.models.LinearGaussian(arms=2), (np.arange(40) % 2, x.age / 2, x)
    exact, fitted = (model.fit(*rows, inference) for inference in ("conjugate", "laplace"))
    np.testing.assert_allclose(fitted.summary(x)["mean"], exact.summary(x)["mean"], atol=0.03)
    np.testing.assert_allclose(
        fitted.samples["weights"].mean(0), exact.samples["weights"].mean(0), atol=0.03
    )
