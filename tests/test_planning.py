import numpy as np
import pytest
from scipy import stats

import bayesbandit as bb
from bayesbandit import planning


def test_lai_robbins():
    assert planning.lai_robbins([0.9, 0.8]) == pytest.approx(2.25210, abs=1e-5)
    assert planning.lai_robbins([0.7, 0.6, 0.5]) == pytest.approx(6.72241, abs=1e-5)
    assert planning.lai_robbins([1, 0.5, 0], sd=2) == pytest.approx(8 / 0.5 + 8 / 1)
    assert planning.lai_robbins([[0.5, 0.5], [1, 0], [0.5, 0]]) == pytest.approx(
        [0, 0, 0.5 / np.log(2)]
    )


def test_tuned_m():
    gaps = [0.1, 0.2, 0.3, 0.4, 0.5, 1.0]
    assert [planning.etc_pulls(gap, 1000) for gap in gaps] == [367, 231, 139, 93, 67, 23]
    assert planning.etc_pulls(2, 1000, scale=10) == 231
    assert planning.etc_pulls(0.001, 1000) == 1


@pytest.mark.parametrize(("arms", "alpha", "delta"), [(2, 0.1, 0.05), (10, 0.3, 0.01)])
def test_epsilon_first_sample_size_is_the_least_that_hoeffding_allows(arms, alpha, delta):
    pulls = planning.epsilon_first_pulls(arms, alpha, delta)
    risk = 2 * arms * np.exp(-2 * np.array([pulls, pulls - 1]) * (alpha / 2) ** 2)
    assert risk[0] <= delta < risk[1]
    assert 2 * arms * stats.binom.sf(pulls * (0.5 + alpha / 2), pulls, 0.5) <= delta


@pytest.mark.parametrize("m", [5, 100, 500])
def test_etc_bound_is_above_the_exact_regret(m):
    exact = m * 0.2 + (1000 - 2 * m) * 0.2 * stats.norm.cdf(-0.2 * np.sqrt(m / 2))
    bound = planning.etc_regret_bound([0, -0.2], 1000, m)
    assert exact <= bound + 1e-9
    assert bound == pytest.approx(0.2 * m + (1000 - 2 * m) * 0.2 * np.exp(-m / 100))


def test_ucb_bounds():
    bound = planning.ucb_regret_bound([1, 0.5], 1000)
    assert bound == pytest.approx(112.669, abs=1e-3)
    assert planning.ucb_regret_bound([1, 0.5], 1000, fixed_horizon=True) == pytest.approx(
        222.548, abs=1e-3
    )
    assert planning.ucb_regret_bound([10, 5], 1000, scale=10) == pytest.approx(10 * bound)
    study = bb.simulate(bb.UCB(), bb.envs.Bernoulli([1, 0.5]), rounds=1000, replicates=64, seed=0)
    assert study.summary().regret.item() < bound


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: planning.lai_robbins([1.2, 0]), r"means\[0\] is 1.2"),
        (lambda: planning.lai_robbins([]), "one mean for each arm"),
        (lambda: planning.epsilon_first_pulls(2, 0.1, 0), "delta must be above 0"),
        (lambda: planning.etc_regret_bound([0, 1], 10, 6), "m must be at most 5"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
