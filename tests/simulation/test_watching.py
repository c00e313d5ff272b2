import numpy as np
import pytest

import bayesbandit as bb
from tests import trends

BETA, COINS = bb.models.BetaBernoulli(), bb.envs.Bernoulli([0.3, 0.5])


def watch(policy, world, rule=None, **options):
    options = {"rounds": 2000, "replicates": 300, "batch": 50, "progress": False} | options
    return bb.simulate(policy, world, seed=0, stop=rule or bb.StopRule(), **options)


def outcome(*arguments, **options):
    return watch(*arguments, **options).stopping().iloc[0]


@pytest.mark.extended
def test_rules_stop_rightly():
    apart = outcome(bb.Uniform(), COINS)
    assert (apart.power > 0.95, apart.wrong, apart.method) == (True, 0, "concurrent")
    assert apart.median_round <= 400
    even = bb.envs.Bernoulli([0.5, 0.5])
    tied = outcome(bb.Uniform(), even)
    assert (tied.power, tied.median_round) == (0, np.inf)
    assert tied.wrong <= 0.05
    assert outcome(bb.Uniform(), even, bb.StopRule(margin=0.2)).power > 0.95
    kept = outcome(bb.Uniform(), even, bb.StopRule(margin=0.2, control=1))
    assert kept.power == kept.futility > 0.95
    beaten = outcome(bb.Uniform(), COINS, bb.StopRule(margin=0.1, control=0))
    assert (beaten.power > 0.95, beaten.futility) == (True, 0)


@pytest.mark.parametrize(
    ("policy", "world", "batch"),
    [
        (bb.TopTwoThompson(BETA), bb.envs.Bernoulli([0.3, 0.35, 0.45]), 300),
        (bb.Uniform(), bb.envs.Gaussian([-1e6, -1e6 + 0.4]), 1),
        pytest.param(bb.Thompson(BETA), COINS, 600, marks=pytest.mark.extended),
        pytest.param(bb.UCB(), bb.envs.Bernoulli([0.2, 0.6]), 1, marks=pytest.mark.extended),
    ],
)
@pytest.mark.filterwarnings("ignore:.*assumes constant rates")
@pytest.mark.extended
def test_a_simulation_stops_where_its_log_does(policy, world, batch):
    result = watch(policy, world, rounds=4800, replicates=6, batch=batch, log=True)
    stopped = np.flatnonzero(result.diagnostics.winner[0] >= 0)
    assert stopped.size >= 3
    for replicate in stopped:
        log, found = result.log(replicate=replicate), result.diagnostics.isel(replicate=replicate)
        ends = int(found.stop_round.item()) - np.array([batch, 0])
        winners = [bb.StopRule().winner(log[:end]) if end else None for end in ends]
        assert winners == [None, found.winner.item()]


@pytest.mark.extended
def test_a_shared_trend_names_no_winner_unless_rates_are_assumed_constant():
    world = bb.envs.Drifting(
        bb.envs.Bernoulli([0.1] * 3), base=np.linspace(0.1, 0.8, 20), every=200
    )
    policies = {
        "TS": bb.Thompson(BETA),
        "logged": trends.POLICIES["Thompson"](BETA),
        "UCB": bb.UCB(),
    }
    table = watch(policies, world, rounds=4000, batch=200).stopping()
    assert table.method.tolist() == ["within batches", "concurrent", "assumes constant rates"]
    assert table.wrong["UCB"] > 0.5 > 0.05 > table.wrong.drop("UCB").max()


@pytest.mark.parametrize("random", [False, True])
@pytest.mark.extended
def test_a_rule_waits_for_the_rewards_that_decide(random):
    prompt = watch(bb.Uniform(), COINS).diagnostics
    late = watch(bb.Uniform(), bb.envs.Delayed(COINS, 100, random=random)).diagnostics
    wait = (late.stop_round - prompt.stop_round).where(late.winner >= 0).to_numpy()
    # The last of many geometric delays ends about ln(100) + 0.58 means later.
    assert np.nanmean(wait) == (pytest.approx(100 * 5.18 + 25, rel=0.05) if random else 100)


@pytest.mark.extended
def test_probabilities_that_change_within_a_batch():
    world = bb.envs.Drifting(bb.envs.Bernoulli([0.1, 0.1]), base=[0.1, 0.9] * 10, every=100)
    assert outcome(bb.EpsilonDecreasing(50), world, batch=200).wrong <= 0.05


@pytest.mark.extended
def test_the_best_of_many_arms_comes_into_focus():
    rates = np.where(np.arange(40) == 29, 0.8, 0.2)
    found = outcome(bb.Uniform(), bb.envs.Bernoulli(rates), rounds=8000, replicates=32, batch=200)
    assert found.power == 1
    tied = outcome(
        bb.Uniform(), bb.envs.Bernoulli([0.5] * 40), rounds=8000, replicates=32, batch=200
    )
    assert tied.wrong == 0


@pytest.mark.extended
def test_rare_sales_do_not_mislead_a_margin():
    """Arm 0 is exactly the margin behind, and a scale from a sale or two would be far too small."""
    world = trends.world("revenue", [0.005], lifts=(1, 2))
    rule = bb.StopRule(margin=0.0049 * trends.BASKET)
    assert outcome(bb.Uniform(), world, rule, rounds=20_000, replicates=1000).wrong <= 0.05


@pytest.mark.extended
def test_rare_large_sales_are_waited_for():
    """Plans of 10 and 240 earn the same."""
    world = trends.Revenue(bb.envs.Bernoulli([0.1, 1 / 240]), np.array([10.0, 240]))
    assert outcome(bb.Uniform(), world, rounds=20_000, batch=200, replicates=1000).wrong <= 0.05


@pytest.mark.parametrize(
    ("world", "rule", "message"),
    [
        (COINS, bb.StopRule(control="old"), "not an arm"),
        (COINS, "soon", "must be a StopRule"),
        (bb.envs.Gaussian([0, 1]), bb.StopRule(bounds=(0, 1)), "Widen"),
        (bb.envs.Linear(3, 2), bb.StopRule(), "no features"),
    ],
)
def test_mistakes(world, rule, message):
    with pytest.raises((TypeError, ValueError), match=message):
        watch(bb.Uniform(), world, rule)
