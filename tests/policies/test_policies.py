import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

import bayesbandit as bb
from tests.helpers import KEY, assert_frequencies, at, many, problem, rows

BETA = bb.models.BetaBernoulli()
POLICIES = {
    "Thompson": bb.Thompson(BETA),
    "Uniform": bb.Uniform(),
    "Greedy": bb.Greedy(),
    "posterior Greedy": bb.Greedy(BETA),
    "EpsilonGreedy": bb.EpsilonGreedy(0.3),
    "EpsilonFirst": bb.EpsilonFirst(0.1),
    "EpsilonDecreasing": bb.EpsilonDecreasing(5),
    "ExploreThenCommit": bb.ExploreThenCommit(5),
    "UCB": bb.UCB(),
    "KLUCB": bb.KLUCB(),
    "BayesUCB": bb.BayesUCB(BETA),
    "Exp3": bb.Exp3(),
    "VBOS": bb.VBOS(BETA),
    "DATS": bb.DATS(),
    "TopTwoThompson": bb.TopTwoThompson(BETA),
    "WithPropensities": bb.WithPropensities(bb.UCB()),
}
THREE = problem(3)


def after(policy, arm=(), reward=(), setting=THREE):
    policy = policy.prepare(setting).reset(KEY)
    even = jnp.full((len(arm), setting.arms), 1 / setting.arms)
    return policy.update(KEY, rows(arm, reward, probs=even)) if len(arm) else policy


def decisions(policy, round, count=20_000, setting=THREE):
    return many(lambda key: policy.act(key, at(round), setting.space), count)


def log_of(policy, environment, **options):
    options = {"rounds": 200, "replicates": 1, "seed": 0, "log": True} | options
    return bb.simulate(policy, environment, **options).log()


@pytest.mark.parametrize("name", POLICIES)
def test_untouched_arms_share_the_choices(name):
    policy, keys = after(POLICIES[name]), jax.random.split(KEY, 3000)
    decision = jax.jit(jax.vmap(lambda k, t: policy.act(k, at(t), THREE.space)))(
        keys, jnp.arange(3000)
    )
    assert abs(np.bincount(decision.arm[:, 0]) - 1000).max() < 100
    if decision.probs is not None:
        np.testing.assert_allclose(decision.probs.mean(0), 1 / 3, rtol=1e-4)


@pytest.mark.parametrize("name", POLICIES)
@pytest.mark.extended
def test_contract(name):
    """With 0, 1 and 50 observations: valid arms, honest probabilities, and ignored padding."""
    policy = after(POLICIES[name], [1] + [2] * 50, [0] + [0, 1] * 25)
    padding = rows([0], [np.nan], [False], probs=jnp.zeros((1, 3)))
    padded = jax.jit(lambda policy: policy.update(KEY, padding))(policy)
    assert jax.tree.structure(padded) == jax.tree.structure(policy)
    for one, other in zip(jax.tree.leaves(padded), jax.tree.leaves(policy), strict=True):
        np.testing.assert_allclose(one, other)
    arm, probs, _ = decisions(policy, 51)
    assert arm.min() == 0
    if probs is not None:
        np.testing.assert_allclose(probs.sum(1), 1, rtol=1e-6)
        assert_frequencies(arm, probs[0])


def test_thompson_probabilities():
    model = bb.models.BetaBernoulli([601, 401, 2], [401, 601, 3])
    assert_frequencies(decisions(after(bb.Thompson(model)), 0, 100_000).arm, [0.82011, 0, 0.17989])


@pytest.mark.parametrize(
    ("epsilon", "probs"), [(0, [0.5, 0.5, 0]), (0.3, [0.45, 0.45, 0.1]), (1, [1 / 3] * 3)]
)
def test_epsilon_greedy(epsilon, probs):
    policy = after(bb.EpsilonGreedy(epsilon), [0, 1, 2], [1, 1, 0])
    np.testing.assert_allclose(decisions(policy, 3, 1).probs[0], probs, rtol=1e-6)


@pytest.mark.parametrize("t", [1, 3, 1000])
def test_epsilon_decreasing(t):
    policy = after(bb.EpsilonDecreasing(4), [0, 1, 2], [1, 0, 0])
    assert decisions(policy, t - 1, 1).probs[0, 2] * 3 == pytest.approx(min(1, 4 * np.log(t) / t))


@pytest.mark.parametrize(
    ("policy", "width"),
    [
        (bb.UCB(), np.sqrt(2 * np.log(10))),
        (bb.UCB(1, scale=3), 3 * np.sqrt(np.log(10))),
        (bb.UCB(4, fixed_horizon=True), np.sqrt(4 * np.log(1000))),
    ],
)
def test_ucb_switches_where_the_indices_cross(policy, width):
    setting = problem(2, bb.Support())
    for shift, best in [(-1e-3, 0), (1e-3, 1)]:
        ready = after(policy, [0, 1, 1, 1, 1], [0] + [width / 2 + shift] * 4, setting)
        assert decisions(ready, 9, 1, setting).arm == best


def test_ucb_is_unchanged_by_the_rewards_units():
    means = np.array([0.1, 0.5, 0.3])
    one = log_of(bb.UCB(), bb.envs.Gaussian(means))
    other = log_of(bb.UCB(scale=64), bb.envs.Gaussian(64 * means, 64))
    assert sorted(one.arm[:3]) == [0, 1, 2]
    assert one.arm.equals(other.arm)


@pytest.mark.parametrize("c", [0, 3])
@pytest.mark.parametrize("t", [2, 50, 10**7])
def test_klucb_index(t, c):
    count = np.array([1, 1, 2, 10, 10, 1000, 1e6, 1e6, 1e7, 5])
    total = np.array([0, 1, 1, 1, 9, 0, 3e5, 2, 1e7 - 9, 1.7])
    policy = after(bb.KLUCB(c), setting=problem(10))
    policy = policy.replace(belief=policy.belief.replace(tally=bb.beliefs.Tally(count, total)))
    depth = np.log(t) + c * np.log(max(np.log(t), 1))
    for n, p, index in zip(count, total / count, policy.index(at(t - 1)), strict=True):

        def excess(q, n=n, p=p):
            return n * (special.rel_entr(p, q) + special.rel_entr(1 - p, 1 - q)) - depth

        top = 1 - 1e-15
        exact = optimize.brentq(excess, p, top, xtol=1e-15) if excess(top) > 0 else 1
        assert abs(index - exact) <= 1e-4 * (exact - p) + 3e-7 * exact


@pytest.mark.extended
def test_bayes_ucb_takes_the_highest_quantile():
    alpha, beta = np.array([60, 6, 1]), np.array([40, 6, 3])
    policy = after(bb.BayesUCB(bb.models.BetaBernoulli(alpha, beta)))
    expected = [stats.beta.isf(1 / t, alpha, beta).argmax() for t in (2, 20, 5000)]
    assert [decisions(policy, t - 1, 1).arm.item() for t in (2, 20, 5000)] == expected == [0, 1, 2]


def test_exp3_weights():
    policy = after(bb.Exp3(), [0, 1, 1], [0, 0.5, 1])
    expected = special.softmax(-np.sqrt(np.log(3) / (4 * 3)) * np.array([3, 1.5, 0]))
    np.testing.assert_allclose(decisions(policy, 3, 1).probs[0], expected, rtol=1e-5)
    mixed = after(bb.Exp3(100, gamma=0.3), [0, 1], [0, 0])
    np.testing.assert_allclose(decisions(mixed, 2, 1).probs[0], [0.1, 0.1, 0.8], rtol=1e-5)


def test_exp3_meets_its_bound():
    study = bb.simulate(
        bb.Exp3(), bb.envs.Bernoulli([0.9, 0.1]), rounds=5000, replicates=64, seed=0
    )
    assert study.summary().regret.item() < 2 * np.sqrt(5000 * 2 * np.log(2))


@pytest.mark.parametrize("batch", [1, 7])
@pytest.mark.parametrize("policy", [bb.ExploreThenCommit(4), bb.EpsilonFirst(0.12)])
@pytest.mark.extended
def test_commitment_is_to_the_leader_and_for_good(policy, batch):
    environment = bb.envs.Bernoulli([0.5] * 3)
    study = bb.simulate(
        policy, environment, rounds=100, replicates=200, batch=batch, seed=0, log=True
    )
    end, winners = -(-12 // batch) * batch, []
    for replicate in range(200):
        log = study.log(replicate=replicate)
        means = log[:end].groupby("arm").reward.mean()
        if len(means) == 3:
            (winner,) = log.arm[end:].unique()
            assert means[winner] == means.max()
            assert (log.propensity[end:] == 1).all()
            winners.append(winner)
    assert len(winners) > 180
    assert_frequencies(winners, [1 / 3] * 3)


def test_explore_then_commit_rotates():
    assert log_of(bb.ExploreThenCommit(2), bb.envs.Bernoulli([0, 1, 0])).arm[:8].tolist() == [
        0,
        1,
        2,
        0,
        1,
        2,
        1,
        1,
    ]


def test_epsilon_first_does_not_commit_to_an_arm_it_never_saw():
    log = log_of(bb.EpsilonFirst(0.005), bb.envs.Bernoulli([0, 0, 1, 0]))
    assert sorted(log.arm[:4]) == [0, 1, 2, 3]
    assert (log.arm[4:] == 2).all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: bb.EpsilonGreedy(1.5), "epsilon must be between 0 and 1"),
        (lambda: bb.EpsilonGreedy("high"), "epsilon must be a number"),
        (lambda: bb.UCB(np.nan), "c must be finite"),
        (lambda: bb.UCB(scale=0), "scale must be above 0"),
        (lambda: bb.ExploreThenCommit(0), "m must be a whole number of at least 1"),
        (lambda: bb.ExploreThenCommit(334).prepare(THREE), "Lower m"),
        (lambda: bb.Thompson(bb.models.BetaBernoulli), "Call it"),
        (lambda: bb.Thompson(lambda arm: None), r"Model\(fn, arms\)"),
        (lambda: bb.KLUCB().prepare(problem(2, bb.Support())), "from 0 to 1"),
        (lambda: bb.Exp3().prepare(problem(2, bb.Support())), "from 0 to 1"),
        (lambda: bb.EpsilonFirst(0.1).prepare(problem(2, horizon=None)), "horizon="),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


def test_reprs_show_the_settings():
    model = bb.models.BetaBernoulli(arms=2)
    shown = {
        "Discounted(EpsilonGreedy(epsilon=0.1), discount=0.9)": bb.Discounted(
            bb.EpsilonGreedy(0.1), 0.9
        ),
        "Bernoulli(means=[0.1, 0.2], space=TopK(1), labels=('a', 'b'))": bb.envs.Bernoulli(
            {"a": 0.1, "b": 0.2}
        ),
        "Generative(beta_bernoulli, arms=2, truth=['rate'])": model.environment(
            {"rate": [0.1, 0.2]}
        ),
    }
    assert [*map(repr, shown.values())] == [*shown]
