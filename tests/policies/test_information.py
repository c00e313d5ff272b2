import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

import bayesbandit as bb
from bayesbandit.backend import lanes
from bayesbandit.beliefs import marginals
from bayesbandit.designs.floors import floored
from bayesbandit.policies.information import least_ratio
from tests.helpers import KEY, assert_frequencies, at, problem

best_probs = lanes.jit(lambda arms, nodes: arms.best_probs(nodes), static=(1,))


def by_quadrature(arms):
    """Each arm's chance of beating the others, integrated over its own quantiles."""
    return integrate.quad_vec(
        lambda u: np.prod(arms.cdf(arms.ppf(u)[:, None]), axis=1) / u,
        1e-9,
        1 - 1e-9,
        epsabs=1e-6,
        epsrel=0,
    )[0]


@pytest.mark.parametrize(
    ("family", "reference", "parameters"),
    [
        (marginals.Normal, stats.norm, ([0, -1, -0.002], [0.001, 1, 0.01])),
        (marginals.Beta, stats.beta, ([601, 401, 2], [401, 601, 3])),
        (marginals.Beta, stats.beta, ([0.2, 0.5, 30], [0.5, 9, 3000])),
        (marginals.Gamma, lambda a, r: stats.gamma(a, scale=1 / r), ([0.3, 5, 900], [1, 4, 800])),
        (
            marginals.InverseGamma,
            lambda a, s: stats.invgamma(a, scale=s),
            ([0.7, 5, 90], [1, 4, 80]),
        ),
        (marginals.StudentT, stats.t, ([1, 3, 50], [0, 1, 1.2], [1, 1, 0.1])),
    ],
)
@pytest.mark.extended
def test_probability_of_being_best(family, reference, parameters):
    parameters = np.array(parameters, float)
    exact = by_quadrature(reference(*parameters))
    np.testing.assert_allclose(best_probs(family(*parameters), 64), exact, atol=0.012)
    np.testing.assert_allclose(best_probs(family(*parameters), 2048), exact, atol=3e-4)


def test_probability_of_being_best_among_many():
    loc = np.r_[1.5, np.zeros(999)]
    exact = integrate.quad(lambda x: stats.norm.pdf(x - 1.5) * stats.norm.cdf(x) ** 999, -9, 9)[0]
    assert best_probs(marginals.Normal(loc, np.ones(1000)), 64)[0] == pytest.approx(exact, rel=0.05)


@given(
    st.lists(st.floats(0, 1), min_size=4, max_size=4).filter(lambda w: sum(w) > 0.01),
    st.floats(0, 0.25),
)
def test_floor(weights, floor):
    probs = np.array(weights) / sum(weights)
    result = np.asarray(floored(jnp.array(probs), floor))
    assert result.sum() == pytest.approx(1, abs=1e-5)
    assert result.min() >= floor - 1e-7
    if probs.min() >= floor and floor < 0.24:
        np.testing.assert_allclose(result, probs, atol=1e-5)


@pytest.mark.parametrize("model", [bb.models.BetaBernoulli([6, 2, 1], [4, 2, 9]), None])
@pytest.mark.extended
def test_logged_propensities_are_those_drawn_from(model):
    class Coin(bb.Policy):
        def act(self, key, context, space):
            return bb.Decision((bb.random.uniform(key) < 0.3).astype(int))

    policy = bb.WithPropensities(bb.Thompson(model) if model else Coin(), floor=0.03, decay=0.5)
    world = bb.envs.Bernoulli([0.5, 0.4, 0])
    log = bb.simulate(
        policy, world, rounds=20_000, batch=10_000, replicates=1, seed=0, log=True
    ).log()
    (first,), (second,) = (
        batch.filter(like="p_").drop_duplicates().to_numpy() for _, batch in log.groupby("batch")
    )
    assert_frequencies(log.arm[:10_000], first)
    np.testing.assert_allclose([first[2], second[2]], [0.01, 0.01 / np.sqrt(10_001)], rtol=1e-4)
    expected = by_quadrature(stats.beta([6, 2, 1], [4, 2, 9])) if model else [0.7, 0.3, 0]
    np.testing.assert_allclose(first, expected, atol=0.015 if model else 0.12)


def test_a_policy_with_its_own_floor_is_not_wrapped():
    with pytest.raises(ValueError, match="DATS already logs"):
        bb.WithPropensities(bb.DATS()).prepare(problem(2))


def top_two_probs(mean, beta):
    setting = problem(3, bb.Support())
    policy = bb.TopTwoThompson(bb.models.NormalNormal(mean), beta).prepare(setting)
    return policy.act(KEY, at(0), setting.space).probs


@pytest.mark.extended
def test_top_two_matches_redrawing():
    rng, mean = np.random.default_rng(0), np.array([1.5, 0.5, 0])
    winners = rng.normal(mean, size=(40_000, 60, 3)).argmax(axis=2)
    challenger = winners[np.arange(40_000), (winners != winners[:, :1]).argmax(axis=1)]
    chosen = np.where(rng.random(40_000) < 0.3, winners[:, 0], challenger)
    np.testing.assert_allclose(top_two_probs(mean, 0.3), np.bincount(chosen) / 40_000, atol=0.012)


@pytest.mark.extended
def test_top_two_keeps_challenging_a_certain_leader():
    np.testing.assert_allclose(top_two_probs([100, 0, 5], 0.5), [0.5, 0, 0.5], atol=1e-5)


@given(st.integers(0, 10**6))
def test_least_ratio_beats_every_mixture(seed):
    rng = np.random.default_rng(seed)
    regret, information = rng.random(4), rng.random(4) ** 3
    probs = np.asarray(lanes.jit(least_ratio)(KEY, regret, information), float)
    rivals = np.r_[rng.dirichlet([0.1] * 4, 20_000), np.eye(4)]
    assert probs.sum() == pytest.approx(1)
    assert (probs @ regret) ** 2 / (probs @ information) <= (
        (rivals @ regret) ** 2 / (rivals @ information)
    ).min() * (1 + 1e-4)


@pytest.mark.slow
def test_ids_on_ten_arms():
    model = bb.models.BetaBernoulli(arms=10)
    table = bb.simulate(
        bb.IDS(model), model, rounds=1000, replicates=1000, seed=0, progress=False
    ).summary()
    print(table)
    assert table.regret.item() < 21


@pytest.mark.parametrize("policy", [bb.IDS, bb.TopTwoThompson, bb.VBOS])
@pytest.mark.extended
def test_any_model_will_do(policy):
    model = bb.models.Logistic(arms=3)
    world = model.environment(
        {"weights": [2, -2]}, context=lambda key: bb.random.normal(key, (3, 2))
    )
    policies = {"ours": policy(model, inference="laplace"), "uniform": bb.Uniform()}
    table = bb.simulate(policies, world, rounds=200, replicates=2, seed=0, progress=False).summary()
    assert (
        table.regret["ours"]
        < (0.75 if policy is bb.TopTwoThompson else 0.25) * table.regret["uniform"]
    )
