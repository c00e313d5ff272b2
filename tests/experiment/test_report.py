import io

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import bayesbandit as bb
from tests.running import ARMS, BETA, beta, play, rewards_of


@pytest.mark.extended
def test_survey_experiments_replayed_as_totals(data):
    for _, study in pd.read_csv(data / "ocg2021_study1_batches.csv").groupby("topic"):
        live = beta(study.arm.unique())
        for _, batch in study.groupby("batch"):
            live.update(batch.arm, trials=batch.trials, successes=batch.successes)
            best = live.summary().prob_best[batch.arm]
            np.testing.assert_allclose(best, batch.prob_best_after, atol=0.002)


def test_a_billion_trials_an_arm():
    live, n, wins = beta(["a", "b"]), 10**9, np.array([300_000_000, 300_020_000])
    live.update(["a", "b"], trials=n, successes=wins)
    summary, sd = live.summary(control="a"), np.sqrt(0.21 / n)
    z = 2e-5 / (sd * 2**0.5)
    assert summary.n.tolist() == [n, n]
    np.testing.assert_allclose(summary.sd, sd, rtol=1e-4)
    np.testing.assert_allclose(summary.upper, wins / n + 1.959964 * sd, atol=sd / 100)
    assert summary.prob_best["b"] == pytest.approx(stats.norm.cdf(z), abs=1e-3)
    assert live.probabilities()["b"] == pytest.approx(stats.norm.cdf(z), abs=5e-3)
    loss = sd * 2**0.5 * (stats.norm.pdf(z) - z * stats.norm.sf(z))
    assert summary.expected_loss["b"] == pytest.approx(loss, rel=0.03)
    assert summary.lift["b"] == pytest.approx(2e-5 / 0.3, rel=0.03)


@pytest.mark.parametrize(
    "policy", [bb.UCB(), bb.Thompson(bb.models.NormalInverseGamma(1e9, 0.01))], ids=repr
)
@pytest.mark.parametrize("as_totals", [False, True])
def test_rewards_of_a_billion_give_or_take_one(policy, as_totals):
    noise = np.random.default_rng(0).normal([0, 0.02], 1, (4000, 2))
    live = bb.Experiment(policy, 2, seed=0)
    for day in np.split(noise, 4):
        if as_totals:
            live.update([0, 1], count=1000, mean=1e9 + day.mean(0), variance=day.var(0, ddof=1))
        else:
            live.update([0, 1] * 1000, 1e9 + day.ravel())
    summary, se = live.summary(), stats.sem(noise)
    np.testing.assert_allclose(summary["mean"] - 1e9, noise.mean(0), atol=1e-4)
    np.testing.assert_allclose(summary.sd, se, rtol=1e-3)
    best = stats.norm.cdf(np.diff(noise.mean(0))[0] / np.hypot(*se))
    assert summary.prob_best[1] == pytest.approx(best, abs=2e-3)


def test_lift_over_a_control_and_retired_arms():
    live = beta()
    live.update(ARMS, trials=[100, 100, 100], successes=[20, 30, 90])
    live.remove_arm("c")
    a, b = np.random.default_rng(0).beta([21, 31], [81, 71], (10**6, 2)).T
    summary = live.summary(control="a")
    row = summary.loc["b"]
    assert summary.prob_best.tolist() == pytest.approx(
        [(a > b).mean(), (b > a).mean(), 0], abs=2e-3
    )
    assert row.prob_better == pytest.approx((b > a).mean(), abs=3e-3)
    assert row.expected_loss == pytest.approx(np.maximum(a - b, 0).mean(), rel=0.05)
    levels = [0.025, 0.5, 0.975]
    lifts, gaps = np.quantile(b / a - 1, levels), np.quantile(b - a, levels)
    assert [row.lift_lower, row.lift, row.lift_upper] == pytest.approx(lifts, abs=0.03)
    assert [row.difference_lower, row.difference, row.difference_upper] == pytest.approx(
        gaps, abs=4e-3
    )


def test_there_is_no_lift_over_a_mean_near_zero():
    posterior = bb.models.NormalNormal(arms=2).fit([0, 1], [0.1, 2])
    assert posterior.summary(control=0).lift.isna().all()


@pytest.mark.extended
def test_recommendations():
    live = beta()
    assert not live.recommend()
    assert not play(live, 3).recommend()
    while not (advice := live.recommend()):
        play(live, 1, 200)
    assert repr(advice).startswith("Stop, and choose 'c'")
    assert bb.StopRule().winner(live.log(pending="drop")) == "c"
    assert live.recommend(max_loss=1e-3).arm == "c"
    live.remove_arm("c")
    assert live.recommend(max_loss=1).arm == "b"

    other = bb.Experiment(bb.UCB(), 2, seed=0)
    other.update([0, 1], count=500, mean=[2.5, 3.5], variance=1)
    assert (other.recommend().arm, "asymptotic" in other.recommend().reason) == (1, True)
    assert other.recommend(bb.StopRule(scale=1)).arm == 1


def test_slow_failures_do_not_stop_a_test_of_equal_arms():
    live = bb.Experiment(bb.Uniform(), ["a", "b"], seed=0)
    visits = live.choose(4000)
    visits["reward"] = visits.id % 2
    prompt = visits[(visits.arm == "a") | (visits.reward == 1)]
    live.observe(prompt.id, prompt.reward)
    assert live.summary().prob_best["b"] > 0.999
    assert not live.recommend()


def test_a_recommendation_allows_for_who_was_offered_what():
    live = bb.Experiment(bb.Uniform(), ARMS, seed=0)
    # Keen visitors are never offered "a", which is just as good.
    keen, others = live.choose(3000, available=["b"]), live.choose(3000, available=["a", "b"])
    live.observe(keen.id, 1), live.observe(others.id, others.id % 5 == 0)
    live.remove_arm("c")
    assert not live.recommend()


@pytest.mark.extended
def test_labels_stay_text(figures):
    arms = ["<script>alert(1)</script>", "$5 or $x^$", "_hidden"]
    live = beta(arms)
    live.observe(live.choose(300).id, np.arange(300) % 2)
    page = live._repr_html_()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    for what in ("posterior", "allocation", "history"):
        ax = live.plot(what)
        ax.figure.savefig(io.BytesIO())
        texts = ax.get_legend().get_texts() if ax.get_legend() else ax.get_yticklabels()
        assert {text.get_text().replace("\\", "") for text in texts} == set(arms)


def test_plots_show_the_data(figures):
    live = beta()
    for wins in ([1, 2, 3], [4, 9, 9]):
        live.update(ARMS, trials=[50, 30, 20], successes=wins)
    lines = live.plot("history").lines
    np.testing.assert_allclose(lines[0].get_xydata(), [[100, 2 / 52], [200, 6 / 102]])
    tops = [patch.get_data().values[-1] for patch in live.plot("allocation").patches]
    assert tops == pytest.approx([0.5, 0.8, 1])
    assert live.to_arviz().posterior["rate"].mean(("chain", "draw")).values == pytest.approx(
        live.summary()["mean"].values, abs=0.005
    )


@pytest.mark.parametrize(
    ("written", "read", "message"),
    [
        ({}, {}, None),
        ({"sep": ";", "decimal": ","}, {"sep": ";", "decimal": ","}, None),
        ({"sep": ";", "decimal": ","}, {"sep": ";"}, "decimal=','"),
        ({"sep": ";"}, {}, "separator"),
    ],
)
def test_a_saved_log_gives_the_same_estimate_or_names_the_cause(written, read, message):
    live = bb.Experiment(bb.Thompson(BETA), ARMS, seed=0)
    for _ in range(5):
        visits = live.choose(100)
        live.observe(visits.id, rewards_of(visits))
    lines = live.log().to_csv(index=False, **written).splitlines()
    lines.insert(200, written.get("sep", ",") * 8)
    table = pd.read_csv(io.StringIO("\n".join(lines)), **read)
    if message is None:
        pd.testing.assert_frame_equal(bb.estimate(table), bb.estimate(live.log()))
        return
    with pytest.raises(ValueError, match=message):
        bb.estimate(table)


def test_history_is_no_evidence_beside_live_choices():
    live = bb.Experiment(bb.Uniform(), ["a", "b"], seed=0)
    live.update("a", trials=50_000, successes=1000)
    visits = live.choose(3000)
    live.observe(visits.id, visits.id % 10 == 0)
    assert not live.recommend()
    assert "left out" in live.recommend().reason


def test_unreported_zeros_are_noticed_after_the_first_day():
    live = beta()
    for closes in (True, False):
        visits = live.choose(1000)
        live.observe(visits.id[rewards_of(visits)], 1)
        if closes:
            live.close_pending()
    assert "unreported" in live.recommend(max_loss=1).reason


@pytest.mark.extended
def test_a_summary_averages_over_the_visitors():
    def curved(arm, x=None, reward=None):
        slope = numpyro.sample("slope", dist.Normal(0, 5).expand([2]))
        numpyro.sample("reward", dist.Normal(slope[arm] * x[:, 0] ** 2, 0.1), obs=reward)

    x = np.random.default_rng(0).normal(size=(400, 1))
    live = bb.Experiment(bb.Thompson(bb.Model(curved, 2)), seed=0)
    visits = live.choose(400, x)
    live.observe(visits.id, (1 + visits.arm) * x[:, 0] ** 2)
    np.testing.assert_allclose(live.summary()["mean"], np.array([1, 2]) * (x**2).mean(), atol=1e-3)
    assert live.summary(x[:5])["mean"][0] == pytest.approx((x[:5] ** 2).mean(), abs=1e-3)


def test_a_saved_log_keeps_what_an_analysis_must_know():
    live = beta(["a", "b"])
    for offer in [None, ["a"]] * 3:
        visits = live.choose(200, available=offer)
        live.observe(visits.id, (visits.id % 3 == 0) & (offer is None))
    saved = pd.read_csv(io.StringIO(live.log().to_csv(index=False)))
    with pytest.warns(bb.AnalysisWarning, match="not identified"):
        assert np.isnan(bb.estimate(saved).estimate["b"])
    assert not live.recommend(max_loss=1)
    for muddled in (saved[::-1], pd.concat([saved, saved.tail(9)])):
        with pytest.raises(ValueError, match="repeated or out of order"):
            bb.estimate(muddled)


def test_choices_are_unrelated_to_numpys_stream_for_the_same_seed():
    arms = bb.Experiment(bb.Uniform(), 2, seed=42).choose(4000).arm
    assert abs(np.corrcoef(arms, np.random.default_rng(42).random(4000))[0, 1]) < 4 / 4000**0.5


@pytest.mark.extended
def test_a_stopping_rule_refuses_arms_that_are_not_worth_their_mean_reward():
    def sales(arm, reward=None):
        rate = numpyro.sample("rate", dist.Beta(1, 1).expand([2]))[arm]
        numpyro.deterministic("expected_reward", (1 + 9 * arm) * rate)
        numpyro.sample("reward", dist.Bernoulli(rate), obs=reward)

    model = bb.Model(sales, 2)
    live = bb.Experiment(bb.Thompson(model), seed=0)
    live.update([0, 1], trials=[1000, 1000], successes=[500, 200])
    assert live.recommend(max_loss=0.01).arm == 1
    with pytest.raises(ValueError, match="Use max_loss"):
        live.recommend()
    with pytest.raises(ValueError, match="values arms by"):
        bb.simulate(bb.Uniform(), model, rounds=9, replicates=1, seed=0, stop=bb.StopRule())


@pytest.mark.extended
def test_actions_of_several_arms_are_judged_whole():
    space, wins = bb.spaces.Matching(["a", "b"], ["x", "y"]), np.array([18, 14, 14, 6])
    live = bb.Experiment(bb.Thompson(BETA), seed=0, space=space)
    live.update(pd.Series(space.labels), trials=[20] * 4, successes=wins)
    draws = np.random.default_rng(0).beta(1 + wins, 21 - wins, (10**6, 4))
    lead = draws @ [-1, 1, 1, -1]
    crossed = (lead > 0).mean()
    expected = [1 - crossed, crossed, crossed, 1 - crossed]
    np.testing.assert_allclose(live.summary().prob_best, expected, atol=4 * 0.5 / 4096**0.5)
    loss = np.maximum(-lead, 0).mean()
    assert live.recommend(max_loss=1.25 * loss).arm == [("a", "y"), ("b", "x")]
    assert not live.recommend(max_loss=0.75 * loss)
    with pytest.raises(ValueError, match="an action has several"):
        live.recommend()


@pytest.mark.extended
def test_pooled_normal_rewards_give_the_exact_posterior():
    model, rng = bb.models.NormalInverseGamma(arms=3), np.random.default_rng(0)
    arms = np.r_[rng.integers(2, size=400), 2]
    rewards = rng.normal(arms, 1 + 2 * arms)
    live = bb.Experiment(bb.Thompson(model, "smc"), seed=0)
    live.update(arms, rewards)
    ours, exact = live.summary(), model.fit(arms, rewards).summary()
    assert ours.n.equals(exact.n)
    assert (abs(ours["mean"] - exact["mean"]) < 0.15 * exact.sd)[:2].all()
    np.testing.assert_allclose(ours.sd[:2], exact.sd[:2], rtol=0.1)
