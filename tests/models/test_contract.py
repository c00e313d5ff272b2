import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import sample

import bayesbandit as bb
from tests.helpers import at, problem


def mu(size=3):
    return sample("mu", dist.Normal(0, 1).expand([size]))


def observe(loc, reward):
    sample("reward", dist.Normal(loc, 1), obs=reward)


BROKEN = {
    "site named 'reward'": lambda arm, reward=None: sample("y", dist.Normal(mu()[arm])),
    "argument reward=None": lambda arm: sample("reward", dist.Normal(mu()[arm])),
    "indexes past the end": lambda arm, reward=None: observe(mu(2)[arm], reward),
    "past the end of an array": lambda arm, reward=None: observe(mu()[arm + 1], reward),
    "depends on the number of rows": lambda arm, reward=None: observe(mu(len(arm)), reward),
    "one number for each row": lambda arm, reward=None: observe(mu()[arm][:, None], reward),
    "Index its parameters by arm": lambda arm, reward=None: observe(mu()[0], reward),
    "changes with the other rows": lambda arm, reward=None: observe(jnp.cumsum(mu()[arm]), reward),
    "priors must not depend": lambda arm, reward=None: observe(
        sample("mu", dist.Normal(0 if reward is None else reward.mean(), 1).expand([3]))[arm],
        reward,
    ),
    "must observe its argument unchanged": lambda arm, reward=None: observe(mu()[arm], None),
    "transform the distribution": lambda arm, reward=None: observe(
        mu()[arm], None if reward is None else jnp.sqrt(reward)
    ),
    "jnp.where": lambda arm, reward=None: observe(mu()[arm] if arm[0] else 0, reward),
    "expected_reward": lambda arm, reward=None: sample(
        "reward", dist.Cauchy(mu()[arm]), obs=reward
    ),
    "Index it by arm": lambda arm, reward=None: observe(
        numpyro.deterministic("expected_reward", mu())[arm], reward
    ),
    "cannot be called with params": lambda arm, reward: observe(mu()[arm], reward),
}


@pytest.mark.parametrize("message", BROKEN)
def test_broken_models_are_refused_with_the_fix(message):
    with pytest.raises(bb.ModelError, match=message):
        bb.Model(BROKEN[message], 3)


def scaled(arm, reward=None, scale=1.0):
    observe(sample("mu", dist.Normal(0, scale).expand([3]))[arm], reward)


def prior_sd(model):
    return model.belief(problem(3, bb.Support())).marginals(at(0)).sd()


def test_impossible_hyperparameters():
    with pytest.raises(bb.ModelError, match="the scale of site 'mu'"):
        bb.Model(scaled, 3, {"scale": -1.0})


@pytest.mark.extended
def test_new_params_compile_nothing(compilations):
    def study(model):
        return bb.simulate(bb.Thompson(model), model, rounds=20, replicates=4, seed=0).regret

    model = bb.Model(scaled, 3, {"scale": 1.0})
    first = study(model)
    with compilations() as seen:
        wider = model.with_params(scale=5.0)
        second = study(wider)
    assert not seen
    assert not first.equals(second)
    np.testing.assert_allclose([prior_sd(model), prior_sd(wider)], [[1] * 3, [5] * 3], rtol=1e-6)


def test_a_rebuilt_model_is_never_stale():
    scale = np.ones(3)

    def function(arm, reward=None):
        scaled(arm, reward, scale)

    before = bb.Model(function, 3)
    scale[:] = 2
    np.testing.assert_allclose(
        [prior_sd(before), prior_sd(bb.Model(function, 3))], [[1] * 3, [2] * 3]
    )


PRICES, GROUPS = np.array([1.0, 2, 3]), np.array([0, 1, 1])


def revenue(p, arm, prices):
    numpyro.deterministic("expected_reward", prices[arm] * p[GROUPS][arm])


def with_globals(arm, reward=None, settings=types.SimpleNamespace(prices=PRICES)):  # noqa: B008
    p = sample("p", dist.Beta(PRICES, 1))
    revenue(p, arm, np.sqrt(settings.prices))
    sample("reward", dist.Bernoulli(p[GROUPS[arm]]), obs=reward)


@pytest.mark.parametrize("function", [with_globals, functools.partial(with_globals)])
@pytest.mark.extended
def test_captured_numpy_arrays_work_in_both_precisions(function):
    users_own = jax.jit(lambda x: x[GROUPS] * PRICES)
    users_own(jnp.ones(3))
    model = bb.Model(function, 3)
    narrow, wide = (
        bb.simulate(bb.Thompson(model), model, rounds=30, replicates=8, seed=0, precision=p).regret
        for p in ("auto", "float64")
    )
    np.testing.assert_allclose(narrow, wide, atol=1e-4)
    assert jax.jit(lambda x: x[GROUPS] + PRICES)(jnp.ones(3)).dtype == np.float32


@pytest.mark.parametrize(
    ("arms", "message"),
    [
        (0, "at least 1"),
        ([], "at least 1"),
        (2.5, "whole number"),
        ("abc", "a count or a list"),
        (["a", "b", "a"], "'a' appears twice"),
        (["a", np.nan, "b"], "one label is nan"),
        (10**12, "at most 1,000,000"),
    ],
)
def test_bad_arms(arms, message):
    with pytest.raises((ValueError, TypeError), match=message):
        bb.Model(scaled, arms)


@pytest.mark.parametrize(
    "alpha",
    [[1, 3], {"b": 3, "a": 1}, pd.Series({"b": 3, "a": 1}), pd.Series([1, 3], index=[7, 9])],
)
def test_per_arm_priors(alpha):
    named = bb.envs.Bernoulli({"a": 0.1, "b": 0.2}).problem()
    means = bb.models.BetaBernoulli(alpha).belief(named).marginals(at(0)).mean()
    np.testing.assert_allclose(means, [0.5, 0.75])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: bb.models.BetaBernoulli(0), "alpha must be above 0"),
        (lambda: bb.models.NormalNormal(sd=[1, np.nan]), r"sd\[1\] is nan"),
        (lambda: bb.models.BetaBernoulli([1, 2], arms=3), r"shape \(3,\) for 3 arms"),
        (lambda: bb.models.BetaBernoulli({"Bold": 1}, arms=["bold"]), "Did you mean 'bold'"),
        (lambda: bb.models.DirichletCategorical([1, 1, 2]), "distinct"),
        (lambda: bb.models.BetaBernoulli().environment(), "needs arms="),
        (
            lambda: bb.models.BetaBernoulli(arms=2).environment({"rat": [0, 1]}),
            "Did you mean 'rate'",
        ),
        (lambda: bb.models.BetaBernoulli(arms=2).environment({"rate": [0.5]}), "the site's shape"),
        (lambda: bb.models.BetaBernoulli(arms=2).environment({"rate": [0.5, 2]}), "rules out"),
        (lambda: bb.Thompson(bb.models.BetaBernoulli(), "conjugat"), "Did you mean 'conjugate'"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_later_edits_to_settings_do_not_reach_a_model():
    settings = {"scale": 1.0}

    def function(arm, reward=None, extra=None):
        scaled(arm, reward, settings["scale"] * extra["scale"])

    first = bb.Model(function, 3, {"extra": settings})
    settings["scale"] = 3.0
    models = [first, first.with_params(extra=settings), bb.Model(function, 3, {"extra": settings})]
    np.testing.assert_allclose([prior_sd(model)[0] for model in models], [1, 3, 9], rtol=1e-6)


@pytest.mark.parametrize("labels", [["a", "b", "c"], [9, 19, 29]])
def test_labelled_values_follow_their_labels(labels):
    series = pd.Series([3.0, 2, 1], labels[::-1])
    model = bb.Model(scaled, labels, {"scale": series})
    np.testing.assert_allclose(prior_sd(model), [1, 2, 3], rtol=1e-6)
    np.testing.assert_allclose(
        prior_sd(bb.models.NormalNormal(sd=series, arms=labels)), [1, 2, 3], rtol=1e-6
    )
    for truth in (series, series.to_dict()):
        assert model.environment({"mu": truth}).latents["mu"].tolist() == [1, 2, 3]


def test_a_list_of_mixed_numbers_is_an_array():
    np.testing.assert_allclose(
        prior_sd(bb.Model(scaled, 3, {"scale": [1, 2.5, 3]})), [1, 2.5, 3], rtol=1e-6
    )


def test_a_misspelt_expected_reward_is_refused():
    def function(arm, reward=None):
        observe(numpyro.deterministic("expected_rewards", mu()[arm]), reward)

    with pytest.raises(bb.ModelError, match="would be ignored"):
        bb.Model(function, 3)


def test_a_latent_may_be_a_power():
    def model(arm, reward=None):
        hill = numpyro.sample("hill", dist.LogNormal())
        numpyro.sample("reward", dist.Normal((arm + 1.0) ** hill, 1), obs=reward)

    assert "SMC" in repr(bb.Model(model, 3))
