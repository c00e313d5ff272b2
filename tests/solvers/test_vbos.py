import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro import sample
from scipy import optimize, special, stats

import bayesbandit as bb
from bayesbandit import vbos
from bayesbandit.backend import lanes
from bayesbandit.beliefs import marginals
from bayesbandit.solvers import simplex
from tests.helpers import KEY, assert_regret, at, problem

maximiser, objective = lanes.jit(simplex.maximiser), lanes.jit(simplex.objective)


@pytest.mark.parametrize("solver", ["jax", "cvxpy"])
@pytest.mark.parametrize(
    ("mean", "sd", "probs", "value", "best"),
    [
        ([0, 0], [1, 1], [0.5, 0.5], 1.177410, 0.564),
        ([0.5, 0], [1, 1], [0.584595, 0.415405], 1.448672, 0.849),
        ([0, 0.5, 1], [1, 0.5, 0.1], [0.259117, 0.248344, 0.492540], 1.308431, 1.123),
        ([0, 0, 0], [1, 2, 3], [0.167010, 0.376713, 0.456278], 3.083523, 1.795),
    ],
)
def test_fixtures(mean, sd, probs, value, best, solver):
    found = bb.vbos_policy(mean, sd, solver)
    np.testing.assert_allclose(found, probs, atol=1e-5)
    assert vbos.optimism(found, mean, sd) == pytest.approx(value, abs=1e-6)
    assert vbos.expected_maximum(mean, sd) == pytest.approx(best, abs=0.002)


def random_problem(rng, sizes):
    size, scale = rng.choice(sizes), 10 ** rng.uniform(-6, 6)
    return scale * (rng.normal(size=size) + rng.normal()), scale * 10 ** rng.uniform(-2, 0.5, size)


def by_cvxpy(*arguments, **options):
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # "may be inaccurate"
        return bb.vbos_policy(*arguments, solver="cvxpy", **options)


@pytest.mark.parametrize(
    ("count", "sizes"),
    [(60, [2, 9, 100]), pytest.param(1000, range(2, 101), marks=pytest.mark.slow)],
)
def test_solvers_agree(count, sizes):
    rng = np.random.default_rng(0)
    problems = [random_problem(rng, sizes) for _ in range(count)]
    worst = max(abs(bb.vbos_policy(*problem) - by_cvxpy(*problem)).max() for problem in problems)
    print(f"largest difference {worst:.1e}")
    assert worst < 2e-4


def test_float32_agrees_with_float64():
    rng = np.random.default_rng(0)
    for _ in range(100):
        mean, sd = (values.astype("f4") for values in random_problem(rng, [2, 9]))
        np.testing.assert_allclose(
            maximiser(bb.core.Cumulants(mean, sd)), bb.vbos_policy(mean, sd), atol=2e-5
        )


def test_solvers_agree_under_constraints():
    rng = np.random.default_rng(0)
    for _ in range(30):
        mean, sd = random_problem(rng, [6])
        cost = rng.random(6) * 1e3
        limits = bb.Constraints(
            min_share=rng.uniform(0, 0.15), max_share=0.6, cost=cost, budget=cost.mean()
        )
        probs = bb.vbos_policy(mean, sd, constraints=limits)
        np.testing.assert_allclose(probs, by_cvxpy(mean, sd, constraints=limits), atol=2e-4)
        assert probs @ cost <= cost.mean() * (1 + 1e-6)


@pytest.mark.parametrize(
    ("limits", "probs"),
    [
        (bb.Constraints(min_share={"b": 0.2}), [0.8, 0.2]),
        (bb.Constraints(min_share=0.5), [0.5, 0.5]),
        (bb.Constraints(max_share={"a": 0}), [0, 1]),
        (bb.Constraints(cost={"b": 1, "a": 3}, budget=1.5), [0.25, 0.75]),
        (bb.Constraints(), [1, 0]),
    ],
)
def test_constraints_that_bind(limits, probs):
    np.testing.assert_allclose(
        bb.vbos_policy({"a": 1, "b": 0}, 1e-5, constraints=limits), probs, atol=1e-5
    )


@pytest.mark.parametrize("sd", [1e-3, 1, 1e3])
def test_an_arm_can_be_shut_out(sd):
    for size in (2, 3):
        limits = bb.Constraints(max_share={0: 0})
        probs = bb.vbos_policy([1, 0, 0][:size], sd, constraints=limits)
        assert probs[0] == 0
        np.testing.assert_allclose(probs[1:], 1 / (size - 1))


def test_ten_thousand_arms():
    rng = np.random.default_rng(0)
    mean, sd = rng.normal(size=10_000), rng.uniform(0.5, 1, 10_000)
    bonus = np.sqrt(-2 * np.log(bb.vbos_policy(mean, sd)))
    assert np.ptp(mean + sd * (bonus - 1 / bonus)) < 1e-9  # equal gradients mark the optimum
    np.testing.assert_allclose(bb.vbos_policy(0 * mean, 1), 1e-4)


@pytest.mark.parametrize(
    ("mean", "sd"), [([0, 0.1], [1, 0]), ([2, 0], [0, 1]), ([1, 0.9, 0], [0.2, 0, 0]), ([3], [0])]
)
def test_zero_sds(mean, sd):
    np.testing.assert_allclose(bb.vbos_policy(mean, sd), by_cvxpy(mean, sd), atol=2e-4)


def test_certain_ties_are_shared():
    np.testing.assert_allclose(bb.vbos_policy([1, 1, 0], 0), [0.5, 0.5, 0], atol=1e-9)


@given(st.lists(st.tuples(st.floats(-3, 3), st.floats(0.05, 3)), min_size=3, max_size=3))
def test_thompson_sampling_is_optimistic_and_vbos_more_so(arms):
    mean, sd = np.array(arms).T
    thompson = np.asarray(
        lanes.jit(marginals.Normal.best_probs, static=(1,))(marginals.Normal(mean, sd), 512), float
    )
    assert (
        vbos.optimism(thompson, mean, sd)
        <= vbos.optimism(bb.vbos_policy(mean, sd), mean, sd) + 1e-9
    )
    assert vbos.optimism(thompson, mean, sd) >= vbos.expected_maximum(mean, sd) - 1e-5


def test_greedy_is_not_optimistic():
    assert vbos.is_optimistic([0.5, 0.5], [0.1, 0], 1)
    assert not vbos.is_optimistic([1, 0], [0.1, 0], 1)


def two_arm_optimum(cgfs, means, largest):
    """Brute force from the definition."""

    def bonus(cgf, cost):
        return optimize.minimize_scalar(lambda b: (cgf(b) + cost) / b, bounds=(1e-3, largest)).fun

    def loss(p):
        return -sum(
            q * (m + bonus(f, -np.log(q))) for q, m, f in zip((p, 1 - p), means, cgfs, strict=True)
        )

    found = optimize.minimize_scalar(loss, bounds=(1e-4, 1 - 1e-4))
    return found.x, -found.fun


def test_gamma_is_exact(float64):
    shape = np.array([0.7, 4])
    cgfs = [lambda b, a=a: -a * (np.log1p(-b / 2) + b / 2) for a in shape]
    first, value = two_arm_optimum(cgfs, shape / 2, 2 - 1e-9)
    arms = marginals.Gamma(shape, np.full(2, 2.0)).cumulants()
    assert maximiser(arms)[0] == pytest.approx(first, abs=1e-4)
    assert objective(maximiser(arms), arms) == pytest.approx(value, abs=1e-6)


@given(st.floats(-3, 3), st.floats(-3, 3), st.floats(0.01, 100))
def test_the_beta_cgf_is_bounded(log_alpha, log_beta, b):
    alpha, beta = np.exp([log_alpha, log_beta])
    mean, variance, skewness = stats.beta.stats(alpha, beta, moments="mvs")
    with jax.enable_x64(True):
        np.testing.assert_allclose(
            marginals.Beta(alpha, beta).cumulants(), [mean, variance**0.5, skewness], atol=1e-9
        )
    x = b * skewness * variance**0.5 / 2
    bound = (
        np.inf
        if x >= 1
        else variance * b * b * (0.5 if abs(x) < 1e-5 else -(x + np.log1p(-x)) / x**2)
    )
    assert np.log(special.hyp1f1(alpha, alpha + beta, b)) - b * mean <= bound * (1 + 1e-5)


def test_the_beta_bound_is_tight(float64):
    arms = marginals.Beta(np.array([3.0, 6]), np.array([7.0, 4])).cumulants()
    probs = maximiser(arms)
    np.testing.assert_allclose(probs, [0.19505, 0.80495], atol=0.01)
    assert 0.669846 <= objective(probs, arms) < 0.669846 + 0.006


@pytest.mark.extended
def test_skewed_arms_agree_between_the_two_jax_solvers(float64):
    from bayesbandit.solvers.saddle import constrained_maximiser

    arms = marginals.Beta(np.array([9, 0.5, 30]), np.array([1.0, 2, 8])).cumulants()
    slack = lanes.jit(constrained_maximiser)(arms, np.eye(3), np.ones(3))
    np.testing.assert_allclose(slack, maximiser(arms), atol=1e-5)


@pytest.mark.parametrize(
    "model",
    [
        bb.models.NormalInverseGamma(0, 0.001, 0.001, 0.001),
        bb.models.GammaExponential(0.01, 0.01),
        bb.models.BetaBernoulli(0.001, 0.001),
    ],
)
def test_vague_priors_and_missing_cgfs_give_probabilities(model):
    rewards = bb.Support(1, 1, integer=True)
    setting = problem(3, rewards)
    probs = bb.VBOS(model).prepare(setting).act(KEY, at(0), setting.space).probs
    np.testing.assert_allclose(probs, 1 / 3, rtol=1e-4)


@pytest.mark.extended
def test_regret_on_ten_gaussian_arms():
    model = bb.models.NormalNormal(arms=10)
    result = bb.simulate(
        bb.VBOS(model), model, rounds=1000, replicates=2000, seed=0, progress=False
    )
    assert_regret(result, {"VBOS": (93.9, 0.6)})
    assert vbos.regret_bound(10, 1000) == pytest.approx(603.46, abs=0.01)


@pytest.mark.extended
def test_draws_stand_in_for_a_cgf():
    model = bb.models.GammaPoisson([2, 3, 9], [1, 1, 4])
    setting = model.environment().problem()
    exact, sampled = (
        bb.VBOS(model, engine).prepare(setting).reset(KEY).act(KEY, at(0), setting.space).probs
        for engine in ("auto", bb.SMC(20_000))
    )
    np.testing.assert_allclose(sampled, exact, atol=0.015)


@pytest.mark.extended
def test_a_policy_keeps_its_constraints():
    limits = bb.Constraints(min_share=0.1, cost={"a": 1, "b": 1, "c": 5}, budget=3)
    policy, world = (
        bb.VBOS(bb.models.BetaBernoulli(), constraints=limits),
        {"a": 0.1, "b": 0.3, "c": 0.9},
    )
    log = bb.simulate(
        policy,
        bb.envs.Bernoulli(world),
        rounds=1500,
        replicates=2,
        seed=0,
        log=True,
        progress=False,
    ).log()
    probs = log[["p_a", "p_b", "p_c"]].to_numpy()
    assert probs.min() > 0.1 - 1e-6
    assert (probs @ [1, 1, 5]).max() < 3 + 1e-6
    np.testing.assert_allclose(probs[-1], [0.1, 0.4, 0.5], atol=0.01)


@pytest.mark.extended
def test_game_fixture():
    rows, columns, value = vbos.game([[1, -0.5], [0, 0.5]], [[0.5, 1], [0.2, 0.3]])
    np.testing.assert_allclose([rows, columns], [[0.5163, 0.4837], [0.4522, 0.5478]], atol=1e-4)
    assert value == pytest.approx(0.685717, abs=1e-6)
    np.testing.assert_allclose(vbos.game([[0.5], [0]], 1)[0], [0.584595, 0.415405], atol=1e-6)


@given(st.lists(st.integers(-3, 3), min_size=12, max_size=12))
def test_game_value_matches_a_linear_program(entries):
    payoffs = np.reshape(entries, (3, 4))
    program = optimize.linprog(
        [0, 0, 0, -1],
        np.c_[-payoffs.T, np.ones(4)],
        np.zeros(4),
        [[1, 1, 1, 0]],
        [1],
        [(0, 1)] * 3 + [(None, None)],
    )
    rows, columns, value = vbos.game(payoffs)
    np.testing.assert_allclose(
        [value, (rows @ payoffs).min(), (payoffs @ columns).max()], -program.fun, atol=1e-5
    )


@pytest.mark.extended
def test_the_game_that_thompson_sampling_loses():
    def unknown_corner(arm, reward=None):
        corner = 2.0 * sample("positive", dist.Bernoulli(0.5)) - 1
        sample("reward", dist.Normal(jnp.array([corner, 0, 0, -1])[arm], 1), obs=reward)

    model = bb.Model(unknown_corner, 4)
    policies = {"TS": bb.Thompson(model), "VBOS": bb.VBOS(model)}
    result = bb.simulate(
        policies,
        bb.envs.MatrixGame([[1, 0], [0, -1]]),
        rounds=400,
        replicates=16,
        seed=0,
        progress=False,
    )
    print(result)
    assert_regret(result, {"TS": (100, 0)})
    assert abs(result.summary().regret["VBOS"]) < 0.01


@pytest.mark.extended
def test_self_play_approaches_the_equilibrium():
    model, payoffs = bb.models.NormalNormal(), np.random.default_rng(0).normal(size=(8, 3, 2))
    policies = {"TS": bb.SelfPlay(bb.Thompson(model)), "VBOS": bb.SelfPlay(bb.VBOS(model))}
    game = bb.envs.MatrixGame(payoffs, self_play=True)
    result = bb.simulate(
        policies, game, rounds=500, replicates=8, seed=0, record=10, progress=False
    )
    gap = result.metrics.gap.mean("replicate").values
    assert (gap[:, -1] - gap[:, -2] < 0.4 * gap[:, 0]).all()
    with pytest.raises(ValueError, match=r"SelfPlay\(policy\)"):
        bb.simulate(bb.Thompson(model), game, rounds=5, replicates=8, seed=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bb.vbos_policy([0, np.nan], 1), r"mean\[1\] is nan"),
        (lambda: bb.vbos_policy([0, 1], [1, -1]), "sd must be at least 0"),
        (lambda: bb.vbos_policy([0, 1], 1, "scs"), "solver must be"),
        (
            lambda: bb.vbos_policy([0, 1], 1, constraints=bb.Constraints(min_share=0.6)),
            "No probabilities",
        ),
        (lambda: bb.Constraints(cost=[1, 2]), "go together"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_optimistic_set_is_drawn_around_both_policies(figures):
    ax = bb.plots.optimistic_set({"a": 0, "b": 0.5, "c": 1}, {"c": 0.1, "b": 0.5, "a": 1})
    shaded = ax.collections[-1].get_paths()[0]
    peak, thompson = (line.get_xydata()[0] for line in ax.lines)
    assert peak[1] == pytest.approx(bb.vbos_policy([0, 0.5, 1], [1, 0.5, 0.1])[2] * 0.75**0.5)
    assert shaded.contains_points([peak, thompson, (0.01, 0.01)]).tolist() == [True, True, False]
