import numpy as np
import pandas as pd
import pytest

import bayesbandit as bb
from tests.analysis.test_estimate import contextual, make_log


def test_open_bandit_dataset_matches_obp(data):
    log = pd.read_csv(data / "obd_men_bts.csv.gz")
    by_item = log.groupby("item_id").click
    model = (by_item.sum() + 100 * log.click.mean()) / (by_item.size() + 100)
    names = {"arm": "item_id", "reward": "click", "propensity": "propensity_score"}
    with pytest.warns(bb.AnalysisWarning, match="effective sample size is 655.7"):
        table = bb.evaluate(log, dict.fromkeys(range(34), 1 / 34), reward_model=model, **names)
    np.testing.assert_allclose(
        table.estimate, [0.0030086263, 0.0031894232, 0.0032486630], rtol=0, atol=1e-10
    )
    assert (table.overlap == "poor").all()


def balanced():
    arm = np.random.default_rng(0).permutation(np.arange(1000) % 10)
    return pd.DataFrame({"arm": arm, "reward": np.where(arm < 5, 1, -1), "propensity": 0.1})


@pytest.mark.parametrize("target", [bb.Uniform(), [0.1] * 10, np.full((1000, 10), 0.1)])
def test_the_logging_policy_gets_its_own_mean(target):
    table = bb.evaluate(balanced(), target, reward_model=[0.3] * 10)
    np.testing.assert_allclose(table.estimate, 0, atol=1e-9)
    np.testing.assert_allclose(table[["ess", "mean_weight"]], [[1000, 1]] * 3)


def test_a_sorted_log_gives_the_same_value():
    np.testing.assert_allclose(
        bb.evaluate(balanced().sort_values("arm"), bb.Uniform()).estimate, 0, atol=1e-9
    )


def test_rare_successes_are_covered():
    rng, covered = np.random.default_rng(0), []
    for _ in range(150):
        log = make_log(np.full((1000, 4), 0.25), lambda arm: (rng.random(1000) < 0.005) * 1, rng)
        covered.append(bb.evaluate(log, {0: 1}).eval("lower < 0.005 < upper"))
    assert (np.mean(covered, axis=0) > 0.95 - 3 * np.sqrt(0.05 * 0.95 / 150)).all()


def test_the_logged_arms_probabilities_give_no_doubly_robust_value():
    assert bb.evaluate(balanced(), np.full(1000, 0.1)).estimate.isna().tolist() == [
        False,
        False,
        True,
    ]


@pytest.mark.extended
def test_intervals_cover_and_contexts_help():
    tables = []
    for seed in range(200):
        log = contextual(seed, 1500)
        target = pd.DataFrame(
            {0: np.where(log.segment, 0.4, 0.8), 1: np.where(log.segment, 0.6, 0.2)}
        )
        tables.append(bb.evaluate(log, target, context="segment"))
    table = pd.concat(tables)
    covered = ((table.lower < 0.5) & (table.upper > 0.5)).groupby("estimator").mean()
    assert (abs(covered - 0.95) < 4 * np.sqrt(0.05 * 0.95 / 200)).all()
    errors = table.se.groupby("estimator").mean()
    assert errors["dr"] < 0.7 * errors["snipw"]


def test_the_default_reward_model_cannot_memorise():
    """With a context that names the row, a model fitted in sample would give a tiny error."""
    rng = np.random.default_rng(0)
    log = make_log(
        np.full((300, 2), 0.5),
        lambda arm: rng.normal(size=300),
        rng,
        visitor=[f"v{i}" for i in range(300)],
    )
    table = bb.evaluate(log, {0: 1}, context="visitor")
    assert table.se["dr"] > 0.9 * table.se["snipw"]


@pytest.mark.parametrize("target", [{0: 0.5, "new": 0.5}, {1: 1}])
def test_no_overlap_is_unidentified(target):
    rng = np.random.default_rng(0)
    log = make_log(np.tile([[0.5, 0.5], [1, 0]], (50, 1)), lambda arm: arm, rng)
    with pytest.warns(bb.AnalysisWarning, match="unidentified"):
        table = bb.evaluate(log, target)
    assert table.estimate.isna().all()
    assert (table.overlap == "unidentified").all()


@pytest.mark.extended
def test_replay_agrees_with_running_the_policy():
    world, policy = bb.envs.Bernoulli([0.3, 0.5, 0.6]), bb.Thompson(bb.models.BetaBernoulli())
    logs = bb.simulate(bb.Uniform(), world, rounds=900, replicates=150, seed=0, log=True)
    values = pd.Series(
        [bb.evaluate(logs.log(replicate=r), policy, seed=r).estimate["snipw"] for r in range(150)]
    )
    direct = bb.simulate(policy, world, rounds=300, replicates=2000, seed=1).summary().iloc[0]
    assert abs(values.mean() - (0.6 - direct.regret / 300)) < 4 * np.hypot(
        values.sem(), direct.se / 300
    )


def test_replay_with_contexts():
    rng = np.random.default_rng(0)
    segment = rng.integers(0, 2, 2000)
    log = make_log(
        np.full((2000, 2), 0.5),
        lambda arm: (arm == segment) * 1,
        rng,
        segment=np.array(["a", "b"])[segment],
    )
    assert (
        bb.evaluate(
            log, bb.Thompson(bb.models.LinearGaussian(noise=0.3)), context="segment"
        ).estimate["snipw"]
        > 0.97
    )


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (bb.UCB(), {}, "can be replayed only"),
        (np.arange(2000) % 2, {}, "get_dummies"),
        (pd.DataFrame({0: np.ones(2000)})[::-1], {}, "different orders"),
        ({0: 0.5}, {}, "must sum to 1"),
        ({0: -0.69, 1: -0.69}, {}, "between 0 and 1"),
        (np.full((7, 2), 0.5), {}, "one for each of the log's 2,000"),
        ({0: 0.5, 1: 0.5}, {"reward_model": {0: 1}}, "no entry for arm 1"),
        ({0: 1}, {"context": "segmnt"}, "Did you mean 'segment'"),
    ],
)
def test_bad_input(target, options, message):
    with pytest.raises(ValueError, match=message):
        bb.evaluate(contextual(0), target, **options)


def test_a_target_may_name_each_rows_arm():
    rng = np.random.default_rng(0)
    arm, chosen = rng.choice(["a", "b"], (2, 400))
    log = pd.DataFrame({"arm": arm, "reward": rng.normal(size=400), "propensity": 0.5})
    expected = (2 * log.reward * (arm == chosen)).mean()
    for target in (chosen, list(chosen), pd.Series(chosen, dtype="category")):
        assert bb.evaluate(log, target).estimate["ipw"] == pytest.approx(expected)
    with pytest.raises(ValueError, match="in row 1 they sum to 0"):
        bb.evaluate(log, ["a", None, *chosen[2:]])


@pytest.mark.filterwarnings("ignore::bayesbandit.AnalysisWarning")
def test_intervals_cover_when_the_log_lacks_the_heaviest_rows():
    rng, covered = np.random.default_rng(0), []
    for _ in range(100):
        is_regular = rng.random(1000) < 0.3  # they convert, and are seldom shown arm 1
        chance = np.where(is_regular, 0.001, 0.5)
        arm = (rng.random(1000) < chance).astype(int)
        reward = rng.random(1000) < np.where(is_regular, 0.9, 0.2)
        log = {"arm": arm, "reward": reward, "propensity": np.where(arm, chance, 1 - chance)}
        table = bb.evaluate(log, {1: 1})
        covered.append((table.lower <= 0.41) & (table.upper >= 0.41))
    assert np.mean(covered, axis=0).min() >= 0.93
