import numpy as np
import pandas as pd
import pytest

import bayesbandit as bb
from tests import released

M = bb.models
RNG = np.random.default_rng(0)
ARM, X = np.arange(300) % 3, pd.DataFrame({"age": RNG.normal(size=300)})
REWARD = RNG.normal(np.array([0, 0, 2])[ARM] + X.age / 2)


@pytest.mark.extended
def test_every_entry_point_gives_each_arm_its_own_line():
    design = np.c_[np.eye(3)[ARM], np.eye(3)[ARM] * X.to_numpy()]
    covariance = np.linalg.inv(design.T @ design + np.eye(6))
    live = bb.Experiment(bb.Thompson(M.LinearGaussian()), 3, seed=0)
    live.update(ARM, REWARD, X)
    for source in (live, M.LinearGaussian(arms=3).fit(ARM, REWARD, X)):
        table = source.summary({"age": 0})
        np.testing.assert_allclose(table["mean"], (covariance @ design.T @ REWARD)[:3])
        np.testing.assert_allclose(table.sd, np.diag(covariance)[:3] ** 0.5)
        assert table.prob_best[2] > 0.999


@pytest.mark.extended
def test_a_logistic_intercept_allows_rare_conversions():
    arm, x = np.arange(40_000) % 2, RNG.integers(2, size=(40_000, 1)) - 0.5
    clicks = RNG.random(40_000) < np.array([0.002, 0.006])[arm]
    table = M.Logistic(arms=2).fit(arm, clicks, x, "laplace").summary([0])
    np.testing.assert_allclose(table["mean"], [clicks[::2].mean(), clicks[1::2].mean()], rtol=0.1)


def test_a_tables_rows_are_visitors_unless_it_is_indexed_by_arm():
    posterior = M.LinearGaussian(arms=3).fit(ARM, REWARD, X)
    three = pd.DataFrame({"age": [9.0, 0, -6]})
    at = [posterior.summary({"age": age})["mean"] for age in three.age]
    for table in (three, pd.concat([three, three]), three.to_dict("list")):
        np.testing.assert_allclose(posterior.summary(table)["mean"], sum(at) / 3, atol=0.02)
    by_arm = three.rename_axis("arm")[::-1]
    np.testing.assert_allclose(posterior.summary(by_arm)["mean"], np.diag(at))


def test_a_world_with_given_weights_has_no_random_intercepts():
    world = M.LinearGaussian(arms=2).environment({"weights": [[1], [3]]}, context=lambda _: [1.0])
    result = bb.simulate(bb.Uniform(), world, rounds=100, replicates=1, seed=0, log=True)
    assert result.summary().regret.item() == pytest.approx(2 * (result.log().arm == 0).sum())


@pytest.mark.extended
def test_a_released_experiment_opens_and_gains_intercepts(tmp_path):
    path = released.restore("regression", tmp_path / "a.db")
    with pytest.raises(ValueError, match="another policy"):
        released.regression(path, sd=2)
    live = released.regression(path)
    rows = live.log(pending="drop")
    assert (len(rows), len(live.pending())) == (7, 1)
    fresh = M.LinearGaussian(arms=["a", "b"]).fit(rows.arm, rows.reward, rows[["age", "visits"]])
    at = {"age": 0, "visits": 0}
    np.testing.assert_allclose(live.summary(at)["mean"], fresh.summary(at)["mean"])
    assert not released.regression(path, intercept=False).summary(at)["mean"].any()


def test_a_released_experiment_opens_though_its_prior_is_refused(tmp_path):
    live = released.revenue(released.restore("revenue", tmp_path / "a.db"))
    assert len(live.log()) == 8
    live.refit(M.NormalNormal(500, 200, 200))
    assert live.summary()["mean"].between(490, 510).all()


@pytest.mark.extended
def test_a_released_study_goes_on_with_its_own_models(tmp_path):
    folder = released.restore("visitors", tmp_path / "study")
    stored = released.visitors(folder).summary().regret.item()
    assert stored == pytest.approx(4.005557)
    for block in folder.glob("*.npz"):
        block.unlink()
    assert released.visitors(folder).summary().regret.item() == pytest.approx(stored, rel=1e-4)
    with pytest.raises(ValueError, match="another study"):
        released.visitors(folder, sd=2)
