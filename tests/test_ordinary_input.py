"""Input as users really have it, at each entry point."""

import io
from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pandas as pd
import pytest
from scipy import integrate, stats

import bayesbandit as bb
from bayesbandit.beliefs import marginals
from tests.running import beta


def test_columns_that_do_not_line_up_are_refused():
    table = pd.DataFrame({"arm": [0, 1] * 5, "reward": [0, 1] * 5})
    model, live = bb.models.BetaBernoulli(arms=2), beta(2)
    ids = live.choose(10).id
    for call, first in ((model.fit, table.arm), (live.update, table.arm), (live.observe, ids * 1)):
        with pytest.raises(ValueError, match="different indexes"):
            call(first[1:], table.reward[:-1])
    live.observe(ids[::-1].reset_index(drop=True), table.reward[::-1])  # indexed by the ids
    assert live.log().reward.tolist() == table.reward.tolist()


def test_a_masked_feature_is_missing():
    x = np.ma.masked_greater([[1.0], [999.0]], 100)
    with pytest.raises(ValueError, match=r"x\[1, 0\] is nan"):
        bb.models.LinearGaussian(arms=2).fit([0, 1], [0, 1], x)


@pytest.mark.parametrize("arms", [[10.0, 20.0], [0.5, 2.0], ["01", "02"], [-1, 7]], ids=str)
def test_numeric_labels_keep_their_spelling(arms):
    live = beta(arms)
    live.observe(live.choose(200).id, np.arange(200) % 3 == 0)
    saved = pd.read_csv(io.StringIO(live.log().to_csv(index=False)))
    assert bb.estimate(saved).index.tolist() == bb.estimate(live.log()).index.tolist() == arms
    assert bb.estimate(saved, control=arms[0]).equals(bb.estimate(live.log(), control=arms[0]))


def test_decimals_and_arrow_text():
    live = bb.Experiment(bb.UCB(), 2, seed=0)
    live.observe(live.choose().id, Decimal("19.99"))
    live.update([0], [Decimal("0.5")])
    assert live.log().reward.tolist() == [19.99, 0.5]
    text = "colour,kind\n" + "red,a\nblue,b\n" * 5
    problems = [
        bb.envs.Classification(pd.read_csv(io.StringIO(text), **options), "kind").problem()
        for options in ({}, {"dtype_backend": "pyarrow"})
    ]
    assert problems[0].x_names == problems[1].x_names


@pytest.mark.extended
@pytest.mark.parametrize("vague", [0.01, 0.001])
def test_a_textbook_vague_prior(vague):
    model = bb.models.NormalInverseGamma(alpha=vague, beta=vague)
    live = bb.Experiment(bb.WithPropensities(bb.Thompson(model), floor=0), 2, seed=0)
    assert live.choose().propensity == pytest.approx(0.5)
    live.update([0] * 9, np.arange(9))
    best = stats.t.cdf(live.summary()["mean"][0], 2 * vague)
    assert live.probabilities()[0] == pytest.approx(best, abs=0.005)


class Fixed(bb.Policy):
    probs: jax.Array

    def act(self, key, context, space):
        return bb.Decision(bb.random.categorical(key, self.probs), self.probs)

    def diagnostics(self):
        return {"winner": self.probs.argmax()}


def test_a_policy_may_use_our_names():
    policy, world = Fixed(jnp.array([0.25, 0.75])), bb.envs.Bernoulli([0.5, 0.5])
    size = {"rounds": 5, "replicates": 2, "seed": 0}
    assert (bb.simulate(policy, world, **size).diagnostics.winner == 1).all()
    live = bb.Experiment(bb.WithPropensities(policy, floor=0), 2, seed=0)
    assert live.probabilities().tolist() == [0.25, 0.75]
    with pytest.raises(ValueError, match="Rename the policy's diagnostic"):
        bb.simulate(policy, world, **size, stop=bb.StopRule())


@pytest.mark.extended
def test_a_summary_of_many_arms():
    arms = 20_000
    table = bb.Experiment(bb.Thompson(bb.models.NormalNormal()), arms, seed=0).summary()
    highest = integrate.quad(lambda z: -np.expm1(arms * stats.norm.logcdf(z)), 0, 9)[0]
    np.testing.assert_allclose(table.expected_loss, highest, atol=0.06)
    np.testing.assert_allclose(table.prob_best, 1 / arms)


def test_search_options_stay_as_given():
    options = {"size": [1, 1.0, None, 3], "optimizer": [optax.adam(1e-3), optax.adam(1e-2)]}
    run = bb.Search(options, bb.RandomSearch())
    trials = run.ask(8)
    for table in (run.log(), run.space.table()):
        assert {*map(repr, table["size"])} == {"1", "1.0", "None", "3"}
    assert run.log().optimizer.tolist() == [trial.architecture["optimizer"] for trial in trials]
    with pytest.raises(ValueError, match="twice"):
        bb.spaces.Product({"optimizer": options["optimizer"][:1] * 2})


@pytest.mark.parametrize("make", [optax.constant_schedule, optax.adam])
def test_a_search_notices_that_its_options_changed(make, tmp_path):
    def opened(*rates):
        return bb.Search({"rate": [*map(make, rates)]}, bb.RandomSearch(), path=tmp_path / "s.db")

    opened(0.1, 0.2).ask()
    assert len(opened(0.1, 0.2).pending()) == 1
    for rates in ((0.2, 0.1), (0.1, 0.3)):
        with pytest.raises(ValueError, match="had other settings"):
            opened(*rates)


@pytest.mark.extended
def test_labels_that_look_like_positions_are_labels():
    arms, by_arm = [2, 0, 1], pd.Series([10.0, 20, 30])
    prior = bb.models.BetaBernoulli(by_arm, 10)
    for model in (prior, prior.with_params(beta=10)):
        live = bb.Experiment(bb.Thompson(model), arms, seed=0)
        np.testing.assert_allclose(live.summary()["mean"][[0, 1, 2]], [1 / 2, 2 / 3, 3 / 4])
    assert live.probabilities(available=by_arm > 25)[2] == 1
    assert bb.envs.Gaussian(by_arm, by_arm, arms=arms).sd.tolist() == [30, 10, 20]
    for means in (by_arm, by_arm.to_frame().T):
        assert np.ravel(bb.envs.Gaussian(means, arms=arms).means).tolist() == [30, 10, 20]
    assert bb.envs.Gaussian(by_arm, arms=[1, 2, 3]).means.tolist() == [10, 20, 30]
    stars = pd.DataFrame([[1, 3], [3, 1]], index=["b", "a"])
    model = bb.models.DirichletCategorical([0, 1], stars, arms=["a", "b"])
    np.testing.assert_allclose(model.fit([], []).summary()["mean"], [0.25, 0.75])


class Confident(bb.Belief):
    alpha: jax.Array
    beta: jax.Array

    def update(self, key, rows):
        wins, count = rows.sum_by_arm(rows.reward, 2), rows.sum_by_arm(1, 2)
        return self.replace(alpha=self.alpha + wins, beta=self.beta + count - wins)

    def sample(self, key, context):
        return jax.random.beta(key, self.alpha, self.beta)

    def marginals(self, context):
        return marginals.Beta(self.alpha, self.beta)


@pytest.mark.extended
def test_a_summary_is_of_the_users_own_belief():
    live = bb.Experiment(bb.Thompson(Confident(np.full(2, 500.0), np.ones(2))), 2, seed=0)
    live.update([1], [0])
    np.testing.assert_allclose(live.summary()["mean"], [500 / 501, 500 / 502])
    with pytest.raises(ValueError, match="belief of your own"):
        live.to_arviz()


@pytest.mark.parametrize(
    ("policy", "successes"),
    [
        (bb.IDS(bb.models.BetaBernoulli()), [10, 10, 10]),
        (bb.IDS(bb.models.BetaBernoulli([1, 1.001, 1.002])), [10, 10, 10]),
        (bb.Thompson(bb.models.DirichletCategorical([0, 1, 2])), [10, 10, 10]),
    ],
    ids=["IDS", "IDS with near ties", "sampled Thompson"],
)
@pytest.mark.extended
def test_equal_arms_share_a_batch_equally(policy, successes):
    live = bb.Experiment(policy, 3, seed=0)
    live.update([0, 1, 2], trials=100, successes=successes)
    assert live.choose(3000).arm.value_counts().between(800, 1200).all()
    assert abs(live.probabilities() - 1 / 3).max() < (0.06 if "1.001" in repr(policy) else 0.02)


def trials(arm, x, reward=None):
    rate = numpyro.sample("rate", dist.Beta(1, 1).expand([2]))
    numpyro.sample("reward", dist.Binomial(x[:, 0], rate[arm]), obs=reward)


def vector(arm, reward=None):
    mean = numpyro.sample("mean", dist.Normal().expand([2, 3]))
    numpyro.sample("reward", dist.MultivariateNormal(mean[arm], np.eye(3)), obs=reward)


@pytest.mark.extended
def test_errors_give_the_row_and_the_real_fix():
    rows, model = ([0, 1, 1], [13, 12, 1], [[20], [10], [10]]), bb.Model(trials, 2)
    for learn in (model.fit, bb.Experiment(bb.Thompson(model), seed=0).update):
        with pytest.raises(ValueError, match="12 in row 1, where the model allows only 0 to 10"):
            learn(*rows)
    with pytest.raises(ValueError, match=r"is text.*Name it"):
        model.fit([0], [1], {"region": ["north"]})
    with pytest.raises(bb.ModelError, match=r"several parts. Add numpyro.deterministic"):
        bb.Model(vector, 2)
    with pytest.raises(ValueError, match="a column of its own"):
        bb.models.NormalNormal(arms=2).fit([0, 1], [[1, 2], [2, 3]])
    with pytest.raises(ValueError, match="several parts, add a column"):
        bb.estimate({"arm": [0, 1], "bought": [0, 1], "amount": [0, 9], "propensity": [0.5, 0.5]})


def test_totals_by_label():
    live, by_arm = beta([2, 0, 1]), {0: 10, 1: 20, 2: 30}
    with pytest.raises(ValueError, match="indexed by arm"):
        live.update([2, 0, 1], trials=100, successes=pd.Series(by_arm))
    live.update([2, 0, 1], trials=98, successes=by_arm)
    np.testing.assert_allclose(live.summary()["mean"], [0.31, 0.11, 0.21])
