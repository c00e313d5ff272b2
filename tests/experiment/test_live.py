import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest

import bayesbandit as bb
from tests import zoo
from tests.helpers import assert_frequencies
from tests.running import ARMS, BETA, beta, clicks, outcome, play, rewards_of

M = bb.models


@pytest.mark.extended
def test_a_batch_equals_single_choices_and_looking_changes_nothing(figures):
    first, second = play(beta(), 3), play(beta(), 3)
    second.summary(control="a"), second.probabilities(), second.recommend(), repr(second)
    second.plot("history")
    singly = pd.DataFrame([second.choose() for _ in range(50)])
    assert first.choose(50).equals(singly)


def test_the_logged_probabilities_are_floored_and_drawn_from():
    live = beta()
    live.update(ARMS, trials=[100, 100, 100], successes=[10, 45, 50])
    probs, visits = live.probabilities(), live.choose(200_000)
    assert probs["a"] == pytest.approx(301**-0.7 / 3)
    assert visits.propensity.equals(visits.arm.map(probs).rename("propensity"))
    assert_frequencies(visits.arm.map(ARMS.index), probs)


def test_each_visitor_has_their_own_arms():
    live = beta()
    live.update(ARMS, trials=[1000, 30, 30], successes=[990, 10, 14])
    offers = [["b", "c"], ["a"], ["a", "c"]] * 20_000
    visits = live.choose(len(offers), available=offers)
    for offer, part in zip(offers, (visits[i::3] for i in range(3)), strict=False):
        assert_frequencies(part.arm.map(ARMS.index), live.probabilities(available=offer))
    draws = np.random.default_rng(0).beta([11, 15], [21, 17], (10**6, 2))
    expected = (draws[:, 0] > draws[:, 1]).mean()
    assert live.probabilities(available=["b", "c"])["b"] == pytest.approx(expected, abs=0.006)
    assert live.log().attrs["context_free"] is False


@pytest.mark.parametrize(
    "offer",
    [
        {"c", "b"},
        ("b", "c"),
        pd.Series(["b", "c"]),
        pl.Series(["c", "b"]),
        [False, True, True],
        np.array([[False, True, True]] * 2),
        [[False, True, True]] * 2,
        {"c": True, "a": False, "b": 1},
        pd.Series({"c": True, "a": False, "b": True}),
        pd.DataFrame({"c": [1, 1], "a": [0, 0], "b": [True, True]}),
        pl.DataFrame({"c": [1, 1], "a": [0, 0], "b": [True, True]}),
    ],
)
def test_forms_of_available(offer):
    assert beta().choose(2, available=offer).equals(beta().choose(2, available=["b", "c"]))


@pytest.mark.parametrize(
    "form",
    [
        list,
        tuple,
        np.array,
        jnp.array,
        pl.Series,
        lambda v: pl.Series(v).cast(pl.UInt8),
        lambda v: pd.Series(v, index=list("wxyz")),
        lambda v: pd.Series(v, dtype="Int64"),
        lambda v: pd.Series(v, dtype="category"),
        lambda v: pd.Series(v, dtype=float),
        lambda v: [str(x) for x in v],
    ],
)
def test_forms_of_ids_and_rewards(form):
    live = beta()
    live.choose(5)
    live.observe(form([4, 0, 2, 1]), form([1, 0, 0, 1]))
    np.testing.assert_array_equal(live.log().reward, [0, 1, 0, np.nan, 1])


@pytest.mark.parametrize(
    "arms", [pd.Categorical(["ж", "甲"]), pl.Series(["ж", "甲"], dtype=pl.Categorical)]
)
def test_forms_of_history(arms):
    live = beta(["甲", "ж"])
    live.update(arms, pd.Series([True, False], dtype="boolean"))
    assert live.summary()["mean"].to_dict() == pytest.approx({"甲": 1 / 3, "ж": 2 / 3})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e: e.observe([10, 99], [1, 1]), "99 in row 1, which this experiment has not"),
        (lambda e: e.observe([10, 0], [1, 1]), "0 in row 1, which already has"),
        (lambda e: e.observe([10, 11, 10], 1), "10 in row 2, which an earlier row"),
        (lambda e: e.observe([10, -1], 1), "row 1 has -1"),
        (lambda e: e.observe([10.5], 1), "row 0 has 10.5"),
        (lambda e: e.observe([True, False], 1), "Select with them"),
        (lambda e: e.observe([10, 11], [1]), "lengths differ"),
        (lambda e: e.observe([10, 11], [1, "no"]), "row 1 has 'no'"),
        (lambda e: e.observe([10, 11], pl.Series([1, None])), "row 1 has nan"),
        (lambda e: e.observe([10, 11], np.ma.array([1, 0], mask=[0, 1])), "row 1 has nan"),
        (lambda e: e.observe([10, 11], pd.array([True, None])), "row 1 has <NA>"),
        (lambda e: e.observe(pd.Series([10, 11]), pd.Series([1, 0], [1, 0])), "different orders"),
        (lambda e: e.observe([10, 11], pd.Series([1, 0], pd.Index([11, 10], name="id"))), "orders"),
        (lambda e: e.update(["a"], trials=[3], successes=[4]), "row 0 has 4 of 3"),
        (lambda e: e.observe([10, 11], pd.Series([1, 0], [11, 10])), "indexed by id"),
        (lambda e: e.update(["b", "a"], pd.Series({"a": 1, "b": 0})), "indexed by arm"),
        (lambda e: e.update([1, 2], [1, 1]), "not one of the arms"),
        (lambda e: e.update("a", count=3, mean=0.5), "cannot have the mean"),
        (lambda e: e.close_pending("7D"), "older_than="),
        (lambda e: e.update(["a"], trials=[3.5], successes=[1]), "whole numbers"),
        (lambda e: e.update(["a"], count=[3], mean=[1.2]), "row 0 has 1.2"),
        (lambda e: e.update(["a"], trials=[3]), "given trials"),
        (lambda e: e.update(["a"], [1], trials=[3], successes=[1]), "and rewards"),
        (lambda e: e.update(["a"], [1], x=[[1.0]]), "earlier rows have none"),
        (lambda e: e.choose(available=["A"]), "Did you mean 'a'"),
        (lambda e: e.choose(available=[1, 0, 1]), "not an arm"),
        (lambda e: e.choose(available=[True, False]), "each of the 3 arms"),
        (lambda e: e.choose(3, available=[["a"], ["b"]]), "2 rows"),
        (lambda e: e.choose(-1), "n must be"),
        (lambda e: e.choose(10**9), "Lower n"),
        (lambda e: e.close_pending(2), "0 or 1"),
        (lambda e: e.close_pending(older_than=7), "unit"),
        (lambda e: e.remove_arm("bb"), "Did you mean 'b'"),
        (lambda e: e.add_arm("d", prior={"alpah": 1}), "Did you mean 'alpha'"),
        (lambda e: e.add_arm("d", prior={"alpha": -1}), "above 0"),
        (lambda e: e.refit(M.BetaBernoulli(arms=["b", "a", "c"])), "must start with"),
        (lambda e: e.refit(M.GammaExponential()), "cannot take the rewards so far"),
        (lambda e: e.refit(bb.DATS()), "horizon="),
        (lambda e: e.summary(control="z"), "not an arm"),
    ],
)
def test_mistakes_are_named_and_change_nothing(call, message):
    live = play(beta(), 2)
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        call(live)
    assert live.log().drop(columns="time").equals(play(beta(), 2).log().drop(columns="time"))
    assert live.choose(9).equals(play(beta(), 2).choose(9))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: bb.Experiment(BETA, ARMS, seed=0), r"Thompson\(model\)"),
        (lambda: bb.Experiment(bb.UCB(), seed=0), "arms is needed"),
        (lambda: bb.Experiment(bb.EpsilonFirst(0.1), 3, seed=0), "horizon="),
        (lambda: bb.Experiment(bb.Discounted(bb.DATS(), 0.9), 3, seed=0, horizon=9), "discounted"),
        (lambda: beta([1, "1"]), "look alike"),
        (lambda: bb.Experiment(bb.Exp3(), 2, seed=0).update([0], [1.5]), "from 0 to 1"),
        (lambda: bb.Experiment(bb.UCB(), 2, seed=0).update([0], [1e200]), "at most 1e"),
    ],
)
def test_bad_set_ups(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


@pytest.mark.extended
def test_closing_removes_the_bias_of_reporting_only_conversions():
    live = beta()
    visits = live.choose(3000)
    live.observe(visits.id[rewards_of(visits)], 1)
    with pytest.warns(bb.AnalysisWarning, match="close_pending"):
        live.summary()
    assert not live.recommend()
    assert not live.recommend(max_loss=0.01)
    with pytest.raises(ValueError, match="close_pending"):
        bb.estimate(live.log())
    assumed = bb.estimate(live.log(pending=0))
    assert live.close_pending(older_than="1h") == 0
    time.sleep(0.3)
    recent = live.choose()
    assert live.close_pending(older_than="0.3s") == (~rewards_of(visits)).sum()
    assert live.pending().id.tolist() == [recent.id]
    summary = live.summary()
    assert (abs(summary["mean"] - [0.2, 0.4, 0.6]) < 4 * summary.sd).all()
    assert bb.estimate(live.log(pending="drop")).equals(assumed)
    assert live.recommend().arm == "c"
    with pytest.raises(ValueError, match="has closed"):
        live.observe(visits.id[~rewards_of(visits)], 1)


@pytest.mark.extended
def test_the_log_is_ready_for_analysis():
    live = beta()
    live.update(ARMS, [0, 1, 1])
    play(live, 10, 100).add_arm("d")
    play(live, 10, 100)
    with pytest.warns(bb.AnalysisWarning, match="3 rows have no id"):
        table = bb.estimate(live.log(pending="drop"))
    assert table.n.sum() == 1900
    assert (table.lower < [0.2, 0.4, 0.6, 0.8]).all()
    assert (table.upper > [0.2, 0.4, 0.6, 0.8]).all()
    assert table.method["d"] == "AIPW, constant weights"
    simulated = bb.simulate(
        live.policy,
        bb.envs.Bernoulli([0.5] * 4, arms=live.arms),
        rounds=9,
        replicates=1,
        seed=0,
        log=True,
    )
    assert list(live.log().columns) == ["id", "time", *simulated.log().columns]


def normal_hierarchy(arm, reward=None):
    mu = numpyro.sample("mu", dist.StudentT(3, 0, 3).expand([3]))
    numpyro.sample(
        "reward", dist.Normal(mu[arm], numpyro.sample("sd", dist.HalfNormal(2))), obs=reward
    )


@pytest.mark.parametrize(
    ("policy", "draw"),
    [
        (bb.Thompson(M.NormalInverseGamma()), lambda r: r.normal(2, 3, 60)),
        (bb.Thompson(M.NormalNormal()), lambda r: r.normal(2, 3, 60)),
        (bb.Thompson(M.GammaPoisson()), lambda r: r.poisson(2, 60)),
        (bb.Thompson(M.GammaExponential()), lambda r: r.exponential(2, 60)),
        (bb.Thompson(BETA), lambda r: r.random(60) < 0.4),
        (bb.DATS(), lambda r: r.normal(2, 3, 60)),
        pytest.param(
            bb.Thompson(bb.Model(normal_hierarchy, ARMS)),
            lambda r: r.normal(2, 3, 60),
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.extended
def test_totals_equal_their_rows(policy, draw):
    rows = pd.DataFrame(
        {"arm": ["a"] * 40 + ["b"] * 19 + ["c"], "reward": draw(np.random.default_rng(0))}
    )
    totals = rows.groupby("arm").reward.agg(["count", "mean", "var"])
    single, summed = (bb.Experiment(policy, ARMS, seed=0, horizon=99) for _ in range(2))
    single.update(rows.arm, rows.reward)
    summed.update(totals.index, count=totals["count"], mean=totals["mean"], variance=totals["var"])
    first, second = (live.summary()[["n", "mean", "sd"]] for live in (single, summed))
    tolerance = 0.15 if single.posterior().engine.startswith("SMC") else 1e-9
    assert (abs(first - second).max(axis=1) <= tolerance * first.sd).all()
    np.testing.assert_allclose(
        single.probabilities(), summed.probabilities(), atol=tolerance + 1e-5
    )
    assert summed.totals()["count"].tolist() == [40, 19, 1]


def test_totals_that_are_not_sufficient_are_refused():
    with pytest.raises(ValueError, match="variance="):
        bb.Experiment(bb.UCB(), 2, seed=0).update([0], count=[5], mean=[0.3])
    live = bb.Experiment(bb.Thompson(M.DirichletCategorical([1, 2, 5])), 2, seed=0)
    with pytest.raises(ValueError, match="do not determine"):
        live.update([0], count=[5], mean=[2.2], variance=[1.0])


@pytest.mark.extended
def test_contexts_are_matched_by_name_and_learned():
    rng = np.random.default_rng(0)
    live = bb.Experiment(bb.Thompson(M.LinearGaussian(noise=0.1)), ["up", "down"], seed=0)
    assert live.probabilities({"one": 1, "age": 0.5}).tolist() == [0.5, 0.5]
    x = pd.DataFrame({"one": True, "age": rng.normal(size=200)}, index=range(500, 700))
    visits = live.choose(200, x)
    live.observe(visits.id, x.age.where(visits.arm == "up", -x.age))
    for form in (
        {"age": 2, "one": 1},
        pd.Series({"age": 2, "one": 1}),
        pl.DataFrame({"age": [2], "one": [1]}),
        [1, 2],
    ):
        assert live.probabilities(form)["up"] > 0.98
    visits = live.choose(x=x[["age", "one"]])
    assert ((visits.arm == "up") == (x.age > 0)).mean() > 0.93
    assert live.summary({"one": 1, "age": -1})["mean"].tolist() == pytest.approx([-1, 1], abs=0.01)
    assert live.log().age[200:].tolist() == x.age.tolist()
    assert live.log().attrs["context_free"] is False
    assert "400" not in repr(live)
    for call, message in [
        (lambda: live.choose(), "Pass x="),
        (lambda: live.choose(x=np.ones((2, 2))), "a row for each visitor"),
        (lambda: live.choose(2, {"one": 1, "Age": [1, 2]}), "differs in"),
        (lambda: live.choose(2, {"one": 1, "age": [1, np.nan]}), "row 1 has nan"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.extended
def test_arms_with_features_of_their_own():
    live, rng = (
        bb.Experiment(bb.LinUCB(M.LinearGaussian(noise=0.1)), ARMS, seed=0),
        np.random.default_rng(0),
    )
    old = rng.normal(size=(50, 2))
    live.update(["a"] * 50, old @ [1, -1], old)
    x = rng.normal(size=(100, 3, 2))
    visits = live.choose(100, x)
    position = visits.arm.map(ARMS.index)
    assert (position == (x @ [1, -1]).argmax(axis=1)).mean() > 0.85
    np.testing.assert_array_equal(live.log()[["x0", "x1"]][50:], x[np.arange(100), position])
    by_arm = pd.DataFrame([[3, 0], [0, 0], [0, 3]], ["c", "a", "b"])
    assert live.probabilities(by_arm).idxmax() == "c"


class Softmax(bb.Policy):
    """It knows nothing of availability."""

    total: jax.Array | None = None

    def prepare(self, problem):
        return self.replace(total=jnp.zeros(problem.arms))

    def act(self, key, context, space):
        probs = jax.nn.softmax(self.total)
        return bb.Decision(bb.random.categorical(key, probs), probs)

    def update(self, key, rows):
        return self.replace(total=self.total + rows.sum_by_arm(rows.reward, self.total.size))


def test_a_users_own_policy():
    live = bb.Experiment(bb.WithPropensities(Softmax(), floor=0), ARMS, seed=0)
    live.update(ARMS, [0, 1, 5])
    live.remove_arm("c")
    np.testing.assert_allclose(live.probabilities(), np.array([1, np.e, 0]) / (1 + np.e))


@pytest.mark.extended
def test_vbos_constraints_hold_live():
    limits = bb.Constraints(min_share={"a": 0.2, "b": 0.1}, max_share={"c": 0.6})
    live = bb.Experiment(bb.VBOS(BETA, constraints=limits), ARMS, seed=0)
    live.update(ARMS, trials=1000, successes=[100, 200, 900])
    np.testing.assert_allclose(live.probabilities(), [0.2, 0.2, 0.6], atol=1e-5)
    live.remove_arm("a")
    np.testing.assert_allclose(live.probabilities(), [0, 0.4, 0.6], atol=1e-5)
    with pytest.raises(ArithmeticError, match="constraints"):
        live.choose(available=["c"])


@pytest.mark.extended
def test_several_arms_at_once():
    live = bb.Experiment(bb.Thompson(BETA), 50, seed=0, space=bb.spaces.TopK(3))
    for _ in range(6):
        visits = live.choose(100, available=range(1, 50))
        live.observe(visits.id, visits.arm < 4)
    assert visits.groupby("visitor").arm.nunique().tolist() == [3] * 100
    assert sorted(live.choose(available=range(1, 50)).arm) == [1, 2, 3]
    assert live.log()["round"].max() == 600
    with pytest.raises(ArithmeticError, match="available"):
        live.choose(available=[1, 2])


@pytest.mark.extended
def test_batch_sizes_compile_rarely(compilations):
    live = bb.Experiment(bb.Thompson(M.LinearGaussian()), 2, seed=0)
    with compilations() as seen:
        for size in range(1, 64):
            live.observe(live.choose(size, np.ones((size, 2))).id, 0.5)
    assert seen.count("jit(update)") <= 4
    assert seen.count("jit(choose)") <= 4


@pytest.mark.extended
def test_a_batch_shares_one_vector():
    live = beta(5000)
    live.choose(1000), live.choose()
    assert live._recorder.ledger.vectors.shape == (1, 5000)


@pytest.mark.extended
def test_a_custom_model_takes_a_larger_one():
    live = play(bb.Experiment(bb.Thompson(bb.Model(clicks, ARMS)), seed=0), 4, 16)
    with pytest.raises(ValueError, match=r"model=\.\.\."):
        live.add_arm("d")
    larger = bb.Model(clicks, [*ARMS, "d"], {"arms": 4})
    live.add_arm("d", model=larger)
    log = live.log().dropna()
    summary, fitted = live.summary(), larger.fit(log.arm, log.reward).summary()
    assert (abs(summary["mean"] - fitted["mean"]) < 0.15 * fitted.sd).all()
    assert live.to_arviz().observed_data["reward"].size == 48


@pytest.mark.slow
def test_rewards_with_several_parts(tmp_path):
    def opened():
        return bb.Experiment(
            bb.Thompson(zoo.model_of("hurdle-lognormal")), seed=0, path=tmp_path / "a"
        )

    live = opened()
    live.choose(6)
    live.observe([0, 1], pd.DataFrame({"amount": [None, 2.5], "bought": [0, 1]}))
    live.observe(2, {"bought": 1, "amount": 3.0})
    assert live.close_pending() == 3
    np.testing.assert_array_equal(live.log().amount, [np.nan, 2.5, 3, *[np.nan] * 3])
    for one, other in zip(outcome(opened()), outcome(live), strict=True):
        assert one.equals(other)


def test_a_named_update_counts_once():
    live = beta()
    live.update("a", trials=5, successes=1, name="Monday")
    with pytest.raises(ValueError, match="already recorded"):
        live.update("a", trials=5, successes=1, name="Monday")
    assert live.totals()["count"].sum() == 5


def test_a_refit_checks_totals_too():
    live = bb.Experiment(bb.Thompson(M.NormalNormal()), 2, seed=0)
    live.update([0, 1], count=100, mean=[5.5, -2], variance=1)
    with pytest.raises(ValueError, match="cannot take"):
        live.refit(BETA)


def test_commitment_outlasts_a_retired_arm():
    live = bb.Experiment(bb.ExploreThenCommit(10), ARMS, seed=0)
    live.remove_arm("c")
    live.update(["a", "b"], trials=10, successes=[6, 5])
    live.update("a", trials=50, successes=0)
    assert live.probabilities().idxmax() == "a"


@pytest.mark.extended
def test_dats_gives_a_late_arm_an_even_share():
    live = play(bb.Experiment(bb.DATS(), ARMS, seed=0, horizon=1000), 4, 50)
    live.add_arm("d")
    assert live.probabilities()["d"] == pytest.approx(0.25)


def test_exp3_survives_rows_discounted_to_nothing():
    live = bb.Experiment(bb.Discounted(bb.Exp3(), 0.9), ["a", "b"], seed=0)
    live.update(["a"] * 8000 + ["b"] * 8000, np.arange(16000) % 2)
    assert np.isfinite(live.probabilities()).all()


def test_an_interrupted_call_is_kept_whole(monkeypatch):
    live = play(beta(), 1)
    ledger, put_rows = live._recorder.ledger, live._recorder.ledger.put_rows

    def interrupted(rows):
        monkeypatch.setattr(ledger, "put_rows", put_rows)
        raise KeyboardInterrupt

    monkeypatch.setattr(ledger, "put_rows", interrupted)
    with pytest.raises(KeyboardInterrupt):
        play(live, 1)
    unbroken = play(beta(), 1)
    unbroken.choose(10)
    assert outcome(play(live, 2))[0].equals(outcome(play(unbroken, 2))[0])
