import io

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import bayesbandit as bb
from bayesbandit.analysis import weights
from tests import trends
from tests.analysis.test_estimate import drifting, make_log


def baselines_row_by_row(arm, reward, arms):
    """Each row's baselines `[N, K]`, which are NaN for arms without an earlier stretch."""
    level, offsets, count, found = 0.0, np.zeros(arms), np.zeros(arms), []
    edges = [1, 2, 4, 8, 16, 32, 64, 128, *range(256, len(arm), 256)]
    for arms_in, rewards_in in zip(np.split(arm, edges), np.split(reward, edges), strict=True):
        found += [np.where(count > 0, level + offsets, np.nan)] * len(arms_in)
        new = np.bincount(arms_in, minlength=arms)
        surprise = np.bincount(arms_in, rewards_in, arms) / new.clip(1) - level - offsets
        precision = count * new / (count + new).clip(1)
        memory = min(count.sum(), 256)
        shift = precision @ surprise / (precision.sum() + memory) if memory else rewards_in.mean()
        offsets += new / (count + new).clip(1) * (surprise - shift)
        level, count = level + shift, count + new
    return np.array(found)


@pytest.mark.parametrize("kind", ["constant", "two-point", "equal", "lagged"])
def test_differences_equal_the_formula(kind):
    log = drifting(900)
    arm, reward, probs = log.arm.to_numpy(), log.reward.to_numpy(), log.filter(like="p_").to_numpy()
    baselines, steady = baselines_row_by_row(arm, reward, 3), probs
    if kind == "lagged":
        recency = np.tril(np.ones((900, 900)), -1) * np.arange(1, 901) ** 3
        recency[0, 0] = 1  # the first row has no baselines, and so no weight
        steady = (recency @ (1 / probs)) / (recency @ probs**-2)
    pair = 1 / (1 / steady + 1 / steady[:, [1]])
    h = {"two-point": weights.two_point(pair, 0.7), "equal": pair**0}.get(kind, pair**0.5)
    h = np.where(np.isnan(baselines + baselines[:, [1]]), 0, h)
    errors = np.nan_to_num(np.eye(3)[arm] * (reward[:, None] - baselines) / probs)
    scores = np.nan_to_num(baselines) + errors
    own, base = (np.average(each, 0, h) for each in (scores, scores[:, [1] * 3]))
    se = np.linalg.norm(h * (errors - errors[:, [1]]), axis=0) / h.sum(axis=0)
    table = bb.estimate(log, weights=kind, control=1)
    expected = np.c_[own - base, se, own / base - 1][[0, 2]]
    np.testing.assert_allclose(table[["estimate", "se", "lift"]], expected)
    assert ((table.upper - table.lower) / (3.92 * table.se)).between(0.99, 1.25).all()


def one_batch(*rewards):
    arm = np.repeat(range(len(rewards)), [*map(len, rewards)])
    return pd.DataFrame({"arm": arm, "reward": np.concatenate(rewards), "batch": 0})


def test_one_batch_of_clicks_gives_newcombes_interval():
    """Newcombe (1998), example (a): 56/70 against 48/80 gives 0.0524 to 0.3339."""
    log = one_batch(np.arange(80) < 48, np.arange(70) < 56)
    row = bb.estimate(log, control=0, context_free=True).loc[1]
    assert (row.estimate, row.lower) == pytest.approx((0.2, 0.0524), abs=5e-5)
    usual = 0.2 + 1.959964 * np.sqrt(0.16 / 69 + 0.24 / 79)
    assert (row.upper, row.method) == (pytest.approx(max(0.3339, usual)), "within batches")


@pytest.mark.parametrize("mean", [520, 3, -40])
def test_one_batch_of_normal_rewards_gives_welchs_and_fiellers_intervals(mean):
    noise = stats.norm.ppf(np.arange(0.5, 2000) / 2000)
    base, other = 500 + 300 * noise, mean + 900 * noise
    row = bb.estimate(one_batch(base, other), control=0, context_free=True).loc[1]
    welch = stats.ttest_ind(other, base, equal_var=False).confidence_interval()
    np.testing.assert_allclose([row.lower, row.upper], welch, atol=0.01)

    def excess(lift):
        error = np.hypot(stats.sem(other), (1 + lift) * stats.sem(base))
        return abs(mean - (1 + lift) * 500) - stats.t.ppf(0.975, 1999) * error

    fieller = [optimize.brentq(excess, row.lift, end) for end in (-9, 9)]
    np.testing.assert_allclose([row.lift_lower, row.lift_upper], fieller, atol=1e-6)
    assert np.isnan(bb.estimate(one_batch(noise, other), control=0, context_free=True).lift[1])


def staged(shares, levels, seed=0, size=4000):
    """Normal rewards, with arm k better by k / 10, and a level and shares for each stage."""
    rng, stage = np.random.default_rng(seed), np.repeat(range(len(levels)), size)
    level = np.array(levels)[stage]
    return make_log(
        np.array(shares)[stage], lambda arm: rng.normal(level + arm / 10), rng, batch=stage
    )


VIEWS = {
    "whole": lambda log: log,
    "contexts": lambda log: log.drop(columns="batch"),
    "batches": lambda log: log[["arm", "reward", "propensity", "batch"]],
    "propensity": lambda log: log[["arm", "reward", "propensity"]],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("anytime", [False, True])
@pytest.mark.extended
def test_arms_that_join_and_leave_meet_only_their_own_times(view, anytime):
    shares = [[0.5, 0.5, 0], [0.2, 0.4, 0.4], [0.6, 0, 0.4], [0.2, 0, 0.8]]
    log = VIEWS[view](staged(shares, [1e9, 1e9 + 1, 1e9 + 2, 1e9 + 4]))
    table = bb.estimate(log, control=0, anytime=anytime)
    assert (abs(table.estimate - [0.1, 0.2]) < 0.1).all()
    assert (table.lower.between(-0.2, [0.1, 0.2]) & table.upper.between([0.1, 0.2], 0.5)).all()
    assert not table.method.str.contains("constant").any()
    assert anytime or table.method.str.contains("widened").tolist() == [True, False]
    assert not anytime or table.method.str.contains("asymptotic").all()


@pytest.mark.extended
def test_arms_that_never_met_say_what_they_assume():
    log = staged([[0.5, 0.5, 0], [0, 0.5, 0.5]], [0, 0])
    for anytime in (False, True):
        table = bb.estimate(log, control=0, anytime=anytime)
        assert table.method.str.contains("assumes constant rates").tolist() == [False, True]
        assert table.lower[2] < 0.2 < table.upper[2] < 0.45
        with pytest.warns(bb.AnalysisWarning, match="never met"):
            assert np.isnan(
                bb.estimate(log, control=0, anytime=anytime, context_free=False).lower[2]
            )
    means, plain = bb.estimate(log), bb.estimate(log, control=1, constant_rates=True)
    assert plain.estimate[2] == means.estimate[2] - means.estimate[1]


def two_segments(seed, size=40_000):
    """Arm 1 is better by 0.02 where it is often pulled, and worse by 0.04 elsewhere."""
    rng = np.random.default_rng(seed)
    first = rng.random(size) < 0.5
    probs, lead = np.where(first[:, None], [0.5, 0.5], [0.95, 0.05]), np.where(first, 0.02, -0.04)
    return make_log(probs, lambda arm: (rng.random(size) < 0.1 + arm * lead) * 1, rng, first=first)


@pytest.mark.parametrize("columns", [slice(None), ["arm", "reward", "propensity"]])
@pytest.mark.extended
def test_every_kind_of_visitor_counts_alike(columns):
    log = two_segments(0, 200_000).loc[:, columns]
    row = bb.estimate(log, control=0).loc[1]
    assert abs(row.estimate + 0.01) < 4 * row.se < 0.01
    row = bb.estimate(log, control=0, anytime=True).loc[1]
    assert -0.025 < row.lower < -0.01 < row.upper < 0.005
    assert row.lift_lower < -0.1 < row.lift_upper < 0.1
    assert bb.StopRule().winner(log) != 1


@pytest.mark.extended
def test_visitors_that_an_arm_could_not_meet():
    rng = np.random.default_rng(0)
    is_hidden = rng.random(20_000) < 0.1
    probs = np.where(is_hidden[:, None], [1, 0], [0.5, 0.5])
    log = make_log(probs, lambda arm: (rng.random(20_000) < 0.2 + 0.3 * arm) * 1, rng)
    with pytest.warns(bb.AnalysisWarning, match="no chance for some visitors"):
        assert np.isnan(bb.estimate(log, control=0).lower[1])
    # Their rewards under arm 1 could all be 0, or all be 1.
    row = bb.estimate(log, control=0, anytime=True).loc[1]
    assert 0.2 < row.lower < 0.25 < 0.35 < row.upper < 0.4
    assert bb.StopRule().winner(log) == 1
    assert bb.StopRule().winner(log.assign(reward=5 * log.reward)) is None


@pytest.mark.extended
def test_a_log_without_propensities_must_be_vouched_for():
    log = two_segments(0, 2000)[["arm", "reward"]]
    live = bb.Experiment(bb.Uniform(), 2, seed=0)
    live.update(log.arm, log.reward)
    for each in (log, log.assign(batch=0), live.log()):
        for analyse in (bb.StopRule().winner, lambda log: bb.estimate(log, anytime=True)):
            with pytest.raises(ValueError, match="context_free=True"):
                analyse(each)
        with pytest.raises(ValueError, match="context_free=True"):
            bb.estimate(each, control=0)
    assert "constant rates" in bb.estimate(log, control=0, context_free=True).method[1]
    with pytest.warns(bb.AnalysisWarning, match="assumes constant rates"):
        assert bb.StopRule().winner(log.assign(reward=log.arm), context_free=True) == 1


def test_a_saved_log_gives_the_same_differences():
    log = staged([[0.5, 0.5, 0], [0.2, 0.4, 0.4]], [5, 6], size=500)
    saved = pd.read_csv(
        io.StringIO(log.assign(batch="day " + log.batch.astype(str)).to_csv(index=False))
    )
    pd.testing.assert_frame_equal(bb.estimate(saved, control=0), bb.estimate(log, control=0))


@pytest.mark.extended
def test_a_rare_arm_with_another_variance_is_covered():
    rng = np.random.default_rng(0)
    probs, rates = np.tile([0.9, 0.1], (3000, 1)), np.array([0.01, 0.03])
    logs = (make_log(probs, lambda arm: rng.random(3000) < rates[arm], rng) for _ in range(300))
    found = trends.coverage(logs, truth=0.02, lift=2)
    assert min(found.difference, found.lift) > 0.95 - 3 * np.sqrt(0.05 * 0.95 / 300)


@pytest.mark.extended
@pytest.mark.parametrize("rewards", trends.REWARDS)
def test_a_trend_does_not_separate_tied_arms(rewards):
    """The benchmarks in `trends` hold every case to 93% over 1,000 logs."""
    base, model = trends.REWARDS[rewards]
    world = trends.world(rewards, base * trends.SHAPES["doubling"], visitors=500)
    logs = trends.logs(trends.POLICIES["Thompson"](model), world, 14_000, 500, 200)
    assert trends.coverage(logs).difference > 0.95 - 3 * np.sqrt(0.05 * 0.95 / 200)
