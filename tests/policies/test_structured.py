"""Semi-bandits, rank-one pairs and colliding players. Figures are from independent programs."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import bayesbandit as bb
from bayesbandit.beliefs.rank_one import RankOneGibbs
from bayesbandit.policies.pairing import round_robin
from tests.helpers import BINARY, KEY, assert_regret, at, many, rows

BETA, NINE = bb.models.BetaBernoulli(), np.arange(1, 10) / 10
QUALITIES = [0.5, 0.9, 0.3, 0.7, 0.3, 0.9, 0.7, 0.5]


def study(policies, world, rounds=5000, replicates=64, **options):
    return bb.simulate(policies, world, rounds=rounds, replicates=replicates, seed=0, **options)


@pytest.mark.extended
def test_top_three_of_nine():
    world = bb.envs.Bernoulli(NINE, space=bb.spaces.TopK(3))
    assert_regret(
        study({"TS": bb.Thompson(BETA), "UCB": bb.UCB(1.5)}, world),
        {"TS": (57, 2), "UCB": (194, 2)},
    )


@pytest.mark.extended
def test_rank_one_matching():
    policies = {
        "Gibbs": bb.RankOneThompson(),
        "adaptive": bb.AdaptiveMatching(),
        "TS": bb.Thompson(BETA),
    }
    result = study(policies, bb.envs.RankOne(QUALITIES), 10_000)
    assert_regret(result, {"Gibbs": (22, 1), "adaptive": (863, 13), "TS": (411, 22)})


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.extended
def test_gibbs_means_match_quadrature(batched):
    grid = np.meshgrid(*[(np.arange(80) + 0.5) / 80] * 3, indexing="ij")
    pairs = zip(itertools.combinations(grid, 2), (6, 3, 2), strict=True)
    density = np.prod([stats.binom.pmf(wins, 10, u * v) for (u, v), wins in pairs], axis=0)
    exact = [np.average(u, weights=density) for u in grid]
    assert exact == pytest.approx([0.758, 0.692, 0.377], abs=0.002)
    space = bb.spaces.Pairs(3, one=True)
    prior = RankOneGibbs().prepare(bb.Problem(space.labels, space, BINARY)).as_arrays()
    data = rows(np.repeat([0, 1, 2], 10), (np.arange(10) < np.array([[6], [3], [2]])).ravel())
    data = jax.tree.map(lambda c: c[np.random.default_rng(0).permutation(30)], data)

    def draw(key):
        keys = jax.random.split(key, 31)
        if batched:
            return prior.update(keys[0], data).biases(keys[1])
        steps = keys[1:], jax.tree.map(lambda column: column[:, None], data)
        belief = jax.lax.scan(lambda b, step: (b.update(*step), None), prior, steps)[0]
        blank = rows([0], [0], valid=[False])
        return jax.lax.scan(
            lambda b, k: (b.update(jax.random.fold_in(k, 9), blank), None), belief, keys
        )[0].biases(keys[0])

    np.testing.assert_allclose(many(draw, 8000).mean(axis=0), exact, atol=0.01)


@pytest.mark.extended
def test_one_pair_of_two_sides():
    side = [0.25] * 7 + [0.75]
    policies = {"Gibbs": bb.RankOneThompson(), "TS": bb.Thompson(BETA)}
    result = study(policies, bb.envs.RankOne(side, side, one=True), 20_000, 16)
    assert_regret(result, {"TS": (460, 4), "Gibbs": (153, 6)})  # unimodal Thompson sampling's


@pytest.mark.slow
def test_the_same_prior_as_a_numpyro_model():
    space = bb.spaces.Pairs(8, rank_one=True)

    def products(arm, reward=None):
        u = numpyro.sample("u", dist.Beta(1, 1).expand([8]))
        numpyro.sample(
            "reward", dist.Bernoulli(u[space.ends[0]][arm] * u[space.ends[1]][arm]), obs=reward
        )

    model = bb.Model(products, space.labels)
    result = study(
        {"SMC": bb.Thompson(model), "Gibbs": bb.RankOneThompson()},
        model.environment(space=space),
        1000,
    )
    gap = result.summary("SMC").loc["Gibbs"]
    assert abs(gap.difference) < 4 * gap.difference_se


@pytest.mark.extended
def test_many_items_need_no_exact_oracle():
    world = bb.envs.RankOne(np.linspace(0.1, 0.9, 40))
    regret = (
        study({"Gibbs": bb.RankOneThompson(), "even": bb.Uniform()}, world, 300, 2).summary().regret
    )
    assert regret["Gibbs"] < regret["even"] / 3


@pytest.mark.parametrize("size", [2, 4, 10])
def test_a_round_robin_covers_each_pair_once(size):
    rivals = np.asarray(round_robin(jnp.arange(size), size, jnp.arange(5, 4 + size)[:, None]))
    assert (np.take_along_axis(rivals, rivals, 1) == np.arange(size)).all()
    assert all(sorted([*rivals[:, place], place]) == list(range(size)) for place in range(size))


@pytest.mark.parametrize(
    ("policy", "feedback", "regret"),
    [
        (bb.MCTopM(), "sensing", (209, 8)),
        (bb.MCTopM(BETA), "sensing", (280, 13)),
        (bb.Thompson(BETA), "reward", (183, 11)),
        (bb.MusicalChairs(2000), "collision", (2467, 39)),
    ],
)
@pytest.mark.extended
def test_three_players(policy, feedback, regret):
    result = study(bb.Players(policy), bb.envs.Collisions(NINE, 3, feedback=feedback))
    assert_regret(result, {"Players": regret})


def test_uniform_players_collide_as_often_as_they_should():
    result = study(bb.Players(bb.Uniform()), bb.envs.Collisions(NINE, 3, feedback="reward"), 500)
    share = result.metrics["collisions"][0, :, -1] / 1500
    assert share.mean() == pytest.approx(1 - (8 / 9) ** 2, abs=4 * float(share.std()) / 8)


def test_seated_players_never_move_and_the_log_shows_the_feedback():
    world = bb.envs.Collisions(NINE, 3, feedback="collision")
    log = study(bb.Players(bb.MusicalChairs(300)), world, 500, 1, log=True).log()
    arms, collided = (log[name].to_numpy().reshape(500, 3) for name in ("arm", "collided"))
    np.testing.assert_array_equal(collided, (arms[:, :, None] == arms[:, None]).sum(axis=2) > 1)
    assert "draw" not in log
    assert not log.reward[log.collided == 1].any()
    for own, hits in zip(arms[300:].T, collided[300:].T, strict=True):
        assert len(set(own[hits.argmin() :])) == 1


def test_a_player_sees_only_its_own_rows():
    setting = bb.envs.Collisions(NINE, 2, feedback="reward").problem()
    players = bb.Players(bb.Greedy()).prepare(setting).as_arrays().reset(KEY)
    seen = bb.Rows(
        jnp.array([0, 5, 1, 5]), {"reward": jnp.array([1.0, 0, 0, 1])}, jnp.ones(4, bool)
    )
    count, total = players.update(KEY, seen).policy.belief.tally
    assert [row.nonzero()[0].tolist() for row in count] == [[0, 1], [5]]
    assert (total[0, 0], total[1, 5]) == (1, 1)
    assert players.act(KEY, at(0), setting.space).arm.shape == (2,)


@pytest.mark.parametrize(
    ("policy", "world", "message"),
    [
        (bb.UCB(), bb.envs.Collisions(NINE, 2, feedback="reward"), r"Players\(policy\)"),
        (bb.Thompson(BETA), bb.envs.Collisions(NINE, 2, feedback="reward"), r"Players\(policy\)"),
        (bb.MCTopM(), bb.envs.Collisions(NINE, 2, feedback="sensing"), r"Players\(MCTopM"),
        (bb.Players(bb.MCTopM()), bb.envs.Collisions(NINE, 2, feedback="collision"), "'sensing'"),
        (
            bb.Players(bb.MusicalChairs(9)),
            bb.envs.Collisions(NINE, 2, feedback="reward"),
            "'collision'",
        ),
        (bb.Players(bb.UCB()), bb.envs.Bernoulli(NINE), "envs.Collisions"),
        (bb.Players(bb.ADeQuA()), bb.envs.Collisions(NINE, 2, feedback="reward"), "envs.Queues"),
        (
            bb.Players(bb.MCTopM()),
            bb.envs.Delayed(bb.envs.Collisions(NINE, 2, feedback="sensing"), 1),
            "Remove the delay",
        ),
        (
            bb.RandomSearch(),
            bb.envs.Delayed(bb.envs.Architectures(bb.spaces.Product({"a": [0, 1]}), [0, 1]), 1),
            "one trial at a time",
        ),
        (bb.RankOneThompson(), bb.envs.Bernoulli(NINE), "RankOne"),
        (bb.AdaptiveMatching(), bb.envs.RankOne(QUALITIES, one=True), "RankOne"),
        (bb.AdditiveThompson(), bb.envs.Bernoulli(NINE), "Architectures"),
    ],
)
def test_mismatches_are_explained(policy, world, message):
    with pytest.raises(ValueError, match=message):
        study(policy, world)
