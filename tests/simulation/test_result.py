import numpy as np
import pytest
from scipy import stats

import bayesbandit as bb

NAMES = ["<b>UCB</b>", "_cost $1 or $2 ^_", ("tuple", 1)]


@pytest.fixture(scope="module")
def result():
    policies = dict(zip(NAMES, [bb.UCB(), bb.UCB(0.5), bb.Uniform()], strict=True))
    environment = bb.envs.Bernoulli({"$a_$": 0.9, "b": 0.8})
    return bb.simulate(policies, environment, rounds=250, replicates=50, seed=0)


def test_labels(result):
    assert result.regret.dims == ("policy", "replicate", "round")
    assert result.regret["round"][-1] == 250
    assert result.pulls["arm"].values.tolist() == ["$a_$", "b"]
    assert result.summary().index.tolist() == NAMES


def test_summary_matches_scipy(result):
    final, table = result.regret.values[:, :, -1], result.summary(baseline=NAMES[0])
    np.testing.assert_allclose(table.se, stats.sem(final, axis=1))
    paired = stats.ttest_rel(final[2], final[0]).statistic
    assert (table.difference / table.difference_se).iloc[2] == pytest.approx(paired)
    assert result.summary().difference.min() == 0


def test_plot_shows_the_mean_its_band_and_the_bound(result, figures):
    ax = result.plot(lai_robbins=True)
    final = result.regret.values[0, :, -1]
    assert ax.lines[0].get_ydata()[-1] == pytest.approx(final.mean())
    top = stats.ttest_1samp(final, 0).confidence_interval().high
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(top)
    assert ax.lines[-1].get_ydata()[-1] == pytest.approx(2.2521 * np.log(250), rel=1e-4)


@pytest.mark.parametrize("what", ["regret", "best_share", "pulls"])
def test_names_stay_text(result, what, figures):
    ax = result.plot(what)
    ax.figure.canvas.draw()
    assert [text.get_text().replace("\\", "") for text in ax.get_legend().texts] == list(
        map(str, NAMES)
    )
    assert "<b>" not in result._repr_html_()


def test_mistakes(result):
    with pytest.raises(ValueError, match="log=True"):
        result.log(NAMES[0])
    with pytest.raises(ValueError, match="no policy 'ucb'"):
        result.summary("ucb")
    with pytest.raises(ValueError, match="Did you mean 'pulls'"):
        result.plot("pull")


def test_final_regret_against_a_setting(figures):
    gaps = np.array([0.5, 0.2, 0.5, 0.2])
    world = bb.envs.Bernoulli(np.c_[gaps, 0 * gaps])
    result = bb.simulate(bb.ExploreThenCommit(50), world, rounds=100, replicates=4, seed=0)
    ax = result.plot(against={"gap": gaps})
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[0.2, 10], [0.5, 25]], rtol=1e-5)
    assert ax.get_xlabel() == "gap"
    with pytest.raises(ValueError, match=r"against\['gap'\] has 2 rows"):
        result.plot(against={"gap": [0.2, 0.5]})


def test_many_pulls_are_plotted_as_a_map(figures):
    policies = {"$a$": bb.ExploreThenCommit(1), "b": bb.ExploreThenCommit(2)}
    result = bb.simulate(
        policies, bb.envs.Bernoulli(np.eye(50)[7]), rounds=100, replicates=2, seed=0
    )
    (image,) = result.plot("pulls").images
    assert image.get_array()[:, 6:9].tolist() == [[1, 51, 1], [2, 2, 2]]
