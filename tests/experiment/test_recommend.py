import io

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bayesbandit as bb
from bayesbandit.designs.cells import Basis
from bayesbandit.experiment import reading
from tests.running import BETA, beta


def serve(live, rates, visitors, rng, **options):
    visits = live.choose(visitors, **options)
    live.observe(visits.id, rng.random(visitors) < np.asarray(rates)[visits.arm])


def even(arms=2, seed=0, **options):
    return bb.Experiment(bb.Uniform(), arms, seed=seed, **options)


@pytest.mark.parametrize("basis", [Basis.CHANCES, Basis.CONTEXTS, Basis.BATCHES])
@given(st.lists(st.tuples(st.integers(1, 200), st.floats(0, 1)), min_size=1, max_size=8))
@pytest.mark.extended
def test_reading_as_rewards_come_equals_reading_afresh(basis, days):
    live, rng, readers = beta(3), np.random.default_rng(0), reading.Readers()
    ledger, rule = live._recorder.ledger, bb.StopRule(bounds=(0, 1))

    def read(readers):
        readers.survey.catch_up(ledger)
        both = [readers.read(ledger, rule, basis, (0, 1, 2), whole) for whole in (False, True)]
        return [(each.rows, each.pending, each.evidence.sums) for each in both]

    for visitors, share in days:
        live.choose(visitors)
        ids = live.pending().id.sample(frac=share, random_state=0)
        live.observe(ids, rng.random(len(ids)) < 0.4)
        found = read(readers)
    for kept, fresh in zip(*map(jax.tree.leaves, (found, read(reading.Readers()))), strict=True):
        np.testing.assert_allclose(kept, fresh, atol=1e-9)


@pytest.mark.parametrize("arms", [3, 50])
@pytest.mark.parametrize("context_free", [True, False])
@pytest.mark.extended
def test_an_experiment_stops_where_its_log_does(arms, context_free):
    live, rng, advice = even(arms), np.random.default_rng(0), None
    rates = np.where(np.arange(arms) == arms - 2, 0.7, 0.3)
    while not advice:
        serve(live, rates, 20 * arms, rng)
        advice = live.recommend(context_free=context_free)
        assert advice.arm == bb.StopRule().winner(live.log(), context_free)
    assert advice.arm == arms - 2


@pytest.mark.extended
def test_only_changed_rows_are_read(monkeypatch):
    walked, walk = [], reading.walk
    monkeypatch.setattr(
        reading, "walk", lambda e, p, *a: walked.append(p.arm.size) or walk(e, p, *a)
    )
    live, rng = even(), np.random.default_rng(0)
    live.choose()  # its reward never comes
    late = live.choose(100)
    for _ in range(60):
        walked.clear()
        early, late = late, live.choose(100)
        live.observe(early.id, rng.random(100) < 0.3)
        live.recommend()
    assert 0 < sum(walked) <= 600


@pytest.mark.extended
def test_close_rivals_among_many_arms_are_forecast_without_another_reading():
    live, days = even(30), 0
    live.update(list(range(30)), trials=500, successes=[50] * 17 + [55] + [50] * 12)
    advice = live.recommend()
    assert len(live._readers._readers) == 1
    while not live.recommend():
        live.update(list(range(30)), trials=1000, successes=[100] * 17 + [110] + [100] * 12)
        days += 1
    assert live.recommend().arm == 17
    assert advice.visitors == pytest.approx(30_000 * days, rel=0.2)


def test_a_reward_that_never_comes_counts_as_the_worst():
    live, rng = even(), np.random.default_rng(0)
    live.choose(20)
    serve(live, [0.3, 0.5], 2000, rng)
    assert live.recommend().arm == 1
    blocked = even()
    blocked.choose(1000)
    serve(blocked, [0.3, 0.5], 2000, rng)
    assert "Pending choices: 1,000" in blocked.recommend().reason
    assert not blocked.recommend()


@pytest.mark.extended
def test_the_forecast_is_met_if_the_estimates_hold():
    def day(live):
        live.update([0, 1], trials=1000, successes=[100, 110])

    live, days = even(), 0
    for _ in range(5):
        day(live)
    advice = live.recommend()
    while not live.recommend():
        day(live)
        days += 1
    assert f"about {advice.visitors:,.0f} more visitors" in advice.reason
    assert advice.visitors == pytest.approx(2000 * days, rel=0.1)


@pytest.mark.extended
def test_a_policy_that_starves_its_rivals_is_named():
    greedy, fair = beta(2), even()
    for live in (greedy, fair):
        visits = live.choose(1000)
        live.observe(visits.id, visits.groupby("arm").cumcount() % 20 < 2 + visits.arm)
    assert greedy.probabilities().min() < 0.05
    assert "starving" in greedy.recommend().reason
    assert "starving" not in fair.recommend().reason


@pytest.mark.extended
def test_futility():
    live = even(["old", "a", "b"])
    live.update(["old", "a", "b"], trials=40_000, successes=[4000, 4050, 3900])
    assert live.recommend().visitors > 10**6
    assert live.recommend(bb.StopRule(margin=0.01)).arm == "a"
    advice = live.recommend(bb.StopRule(margin=0.01, control="old"))
    assert (advice.arm, advice.reason[:35]) == ("old", "no arm can beat the control by 0.01")
    assert not live.recommend(bb.StopRule(margin=0.005, control="old"))
    live.remove_arm("old")
    with pytest.raises(ValueError, match="is retired"):
        live.recommend(bb.StopRule(control="old"))


def test_totals_are_compared_within_calls():
    """Arm 1 is worse on both days, but has the better day's visitors."""
    days = [([90_000, 10_000], [4500, 400]), ([10_000, 90_000], [1000, 8100])]
    together, apart = even(), even()
    for trials, successes in days:
        together.update([0, 1], trials=trials, successes=successes)
        for arm in (0, 1):
            apart.update(arm, trials=trials[arm], successes=successes[arm])
    assert together.recommend().arm == 0
    assert "assumes constant rates" in apart.recommend().reason


@pytest.mark.extended
def test_totals_without_variances():
    live = bb.Experiment(bb.Thompson(bb.models.NormalNormal(500, 100, 20)), 2, seed=0)
    live.update([0, 1], count=400, mean=[500, 510])
    with pytest.raises(ValueError, match="no variance="):
        live.recommend()
    assert [live.recommend(bb.StopRule(scale=sd)).arm for sd in (20, 60)] == [1, None]
    rules = [bb.StopRule(bounds=(500 - half, 510 + half)) for half in (10, 100)]
    assert [live.recommend(rule).arm for rule in rules] == [1, None]
    with pytest.raises(ValueError, match="Row 1 has a reward of 510"):
        live.recommend(bb.StopRule(bounds=(0, 505)))


def test_history_with_features_must_be_vouched_for():
    live = even()
    live.update([0, 1] * 100, [0, 1] * 100, x=np.tile([[0.0], [1.0]], (100, 1)))
    with pytest.raises(ValueError, match="context_free=True"):
        live.recommend()
    assert live.recommend(context_free=True).arm == 1


@pytest.mark.extended
def test_ucb_assumes_constant_rates_only_if_it_has_no_floor():
    for floor in (0, 1):
        live = bb.Experiment(bb.WithPropensities(bb.UCB(), floor), 2, seed=0)
        rng = np.random.default_rng(0)
        for _ in range(200):
            serve(live, [0.3, 0.6], 10, rng)
        advice = live.recommend()
        assert (advice.arm, "constant rates" in advice.reason) == (
            (None, False) if floor else (1, True)
        )
        assert live.recommend(bb.StopRule(constant_rates=True)).arm == 1


def test_an_arm_without_a_sale_may_have_large_ones():
    live = even(["monthly", "annual"])
    visits = live.choose(2000)
    live.observe(visits.id, 10 * ((visits.arm == "monthly") & (visits.id % 10 == 0)))
    assert "['annual'] have not yet varied" in live.recommend().reason
    assert bb.StopRule().winner(live.log()) is None
    assert [live.recommend(bb.StopRule(bounds=(0, b))).arm for b in (10, 240)] == ["monthly", None]


@pytest.mark.extended
def test_continue_names_what_is_in_the_way():
    withheld, late, totals = even(3), even(), even()
    for live in (withheld, late):
        live.choose(1, available=[0, 1])
        visits = live.choose(3000)
        live.observe(visits.id, np.random.default_rng(0).normal(visits.arm))
    assert "3,001 rows wait" in late.recommend().reason
    withheld.close_pending()
    withheld.observe(withheld.choose(available=[0, 1]).id, 0)
    assert "context_free=True" in withheld.recommend().reason
    totals.update([0, 1], trials=10, successes=1)
    for arm in (0, 1):
        totals.update(arm, trials=10_000, successes=500 + 500 * arm)
    assert "seldom shared" in totals.recommend().reason
    assert not any("tied" in live.recommend().reason for live in (withheld, late, totals))


@pytest.mark.extended
def test_a_saved_log_of_single_visitors_is_still_context_free():
    live, rng = bb.Experiment(bb.TopTwoThompson(BETA), 3, seed=0), np.random.default_rng(0)
    for _ in range(40):
        serve(live, [0.2, 0.5, 0.8], 1, rng)
    saved = pd.read_csv(io.StringIO(live.log().to_csv(index=False)))
    pd.testing.assert_frame_equal(bb.estimate(saved, control=0), bb.estimate(live.log(), control=0))


def test_zeros_alone_do_not_show_that_rewards_are_small():
    live = even()
    live.observe(live.choose(500).id, 0)
    assert not live.recommend(bb.StopRule(margin=0.5))
    assert live.recommend(bb.StopRule(margin=0.5, bounds=(0, 1)))


@pytest.mark.extended
def test_a_late_arm_gains_nothing_from_better_times(tmp_path):
    live, rng = even(path=tmp_path / "test.db"), np.random.default_rng(0)
    serve(live, [0.1, 0.1], 20_000, rng)
    live.add_arm(2)
    serve(live, [0.3, 0.3, 0.3], 6000, rng)
    assert not live.recommend()
    assert live.recommend(bb.StopRule(constant_rates=True)).arm == 2
    assert even(path=tmp_path / "test.db").recommend() == live.recommend()


def test_a_restored_arm_is_not_charged_for_its_absence():
    live, rng = even(3), np.random.default_rng(0)
    for change in (live.remove_arm, live.add_arm):
        serve(live, [0.2, 0.2, 0.6], 50 if change == live.remove_arm else 5000, rng)
        change(2)
    serve(live, [0.2, 0.2, 0.6], 1500, rng)
    assert live.recommend(context_free=False).arm == 2


def test_a_discounting_policy_can_stop():
    live = bb.Experiment(bb.Discounted(bb.Thompson(BETA), 0.99), 2, seed=0)
    serve(live, [0.3, 0.6], 1000, np.random.default_rng(0))
    assert live.recommend().arm == 1
