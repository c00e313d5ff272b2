import collections
import itertools

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog

import bayesbandit as bb
from bayesbandit.backend import lanes
from bayesbandit.solvers import scheduling
from tests.helpers import KEY, at

HARD = bb.envs.Queues([5 / 16] * 4, [1, 3 / 16, 3 / 16, 3 / 16])
SKEWED = bb.envs.Queues([0.6, 0.3, 0.1], [0.8, 0.45, 0.2])
EASY = bb.envs.Queues([0.45, 0.35, 0.25, 0.15], 2.1 * np.array([0.45, 0.35, 0.25, 0.15]))
EASY_SHARES = [[39, 27, 15, 3], [27, 23, 19, 15], [15, 19, 23, 27], [3, 15, 27, 39]]
mapping, birkhoff = lanes.jit(scheduling.dominant_mapping), lanes.jit(scheduling.birkhoff)


@pytest.mark.parametrize(
    ("world", "slack", "margin", "shares"),
    [
        (HARD, 1.25, 5 / 64, np.full((4, 4), 0.25)),
        (EASY, 2.1, 0.33, np.array(EASY_SHARES) / 84),
        (SKEWED, 4 / 3, 0.15, np.array([[30, 5, 0], [5, 23, 7], [0, 7, 28]]) / 35),
    ],
)
def test_reference_instances(world, slack, margin, shares, float64):
    assert (world.slack, world.margin) == pytest.approx((slack, margin))
    np.testing.assert_allclose(mapping(world.arrivals, world.service), shares, atol=1e-4)


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")  # older CVXPY, at 1e-9
@given(st.integers(0, 2**32), st.sampled_from([2, 4]), st.sampled_from([0.002, 0.02, 0.2]))
def test_the_margin_and_the_dominant_mapping_against_solvers(seed, queues, spare):
    rng = np.random.default_rng(seed)
    service = rng.uniform(0.2, 1, 4)
    arrivals = rng.dirichlet([0.3] * 4, 1)[0] @ [rng.permutation(service) for _ in range(4)]
    arrivals = arrivals[:queues] - spare
    margin = bb.envs.Queues(arrivals, service).margin
    sums = np.c_[np.r_[np.kron(np.eye(4), np.ones(4)), np.tile(np.eye(4), 4)], np.zeros(8)]
    served = np.c_[-np.kron(np.eye(4), service)[:queues], np.ones(queues)]
    assert margin == pytest.approx(
        -linprog(-np.eye(17)[16], served, -arrivals, sums, np.ones(8)).fun
    )

    shares = cp.Variable((4, 4), nonneg=True)
    cost = (
        -cp.log(cp.min(shares[:queues] @ service - arrivals) / margin) + cp.sum_squares(shares) / 8
    )
    problem = cp.Problem(cp.Minimize(cost), [shares.sum(axis=0) == 1, shares.sum(axis=1) == 1])
    problem.solve(tol_gap_abs=1e-9, tol_gap_rel=1e-9)
    with jax.enable_x64(True):
        found, costs = np.asarray(mapping(arrivals, service)), rng.random((4, 4))
        permutations, weights = jax.device_get(birkhoff(found, costs))
    np.testing.assert_allclose(found, shares.value, atol=1e-3)
    assert (found[:queues] @ service - arrivals).min() >= margin / np.sqrt(np.e)
    np.testing.assert_allclose(np.tensordot(weights, np.eye(4)[permutations], 1), found, atol=1e-5)


def test_the_ordered_decomposition():
    shares = np.array([[0.5, 0.3, 0.2], [0.3, 0.4, 0.3], [0.2, 0.3, 0.5]])
    permutations, weights = birkhoff(shares, 2.0 ** np.arange(9).reshape(3, 3) / 512)
    assert permutations[:4].tolist() == [[2, 1, 0], [0, 2, 1], [1, 0, 2], [0, 1, 2]]
    np.testing.assert_allclose(weights, [0.2, 0.3, 0.3, 0.2, 0], atol=1e-6)


def test_against_lists_of_packets():
    """Rare and frequent arrivals, perfect servers, and packets leaving from both ends."""
    world = bb.envs.Queues([0.02, 0.9, 0.5], [1, 1, 0]).prepare(1, 3000).as_arrays().reset(KEY, 0)
    rng, ties = np.random.default_rng(0), []
    arms, options = rng.choice(3, (3000, 3), p=[0.2, 0.2, 0.6]), rng.random((3000, 3)) < 0.3
    arms[:1500, 0] = 2

    def play(world, step):
        round, arm, option = step
        x_key, key = jax.random.split(jax.random.fold_in(KEY, round))
        context = at(round, world.features(x_key, round))
        world, rows, _ = world.step(key, context, bb.Decision(arm, option=option))
        return world, (rows.x[:, 1], rows.valid, rows.reward["reward"], world.length)

    seen = jax.device_get(jax.lax.scan(play, world, (jnp.arange(3000), arms, options))[1])
    queues = [collections.deque() for _ in range(3)]
    for round, (arm, option, fresh, sent, cleared, length) in enumerate(
        zip(arms, options, *seen, strict=True)
    ):
        for queue in itertools.compress(queues, fresh):
            queue.append(round)
        offers = {
            i: q[-1 if option[i] else 0]
            for i, q in enumerate(queues)
            if q and (fresh[i] or not option[i])
        }
        assert sent.nonzero()[0].tolist() == list(offers)
        for server in (0, 1):
            rivals = [i for i in offers if arm[i] == server]
            assert cleared[rivals].sum() == bool(rivals)
            oldest = [i for i in rivals if offers[i] == min(offers[j] for j in rivals)]
            assert cleared[oldest].sum() == bool(rivals)
            ties += [cleared[oldest[0]]] * (len(oldest) == 2) if oldest else []
        for i in cleared.nonzero()[0]:
            queues[i].remove(offers[i])
        assert length.tolist() == [len(queue) for queue in queues]
    assert abs(np.mean(ties) - 0.5) < 2 / np.sqrt(len(ties))


@pytest.mark.parametrize("batch", [1, 7])
@pytest.mark.extended
def test_a_growing_backlog_is_whole(batch, figures):
    world = bb.envs.Queues([1, 0.5], [0.1, 0.2])
    result = bb.simulate(bb.Uniform(), world, rounds=200_000, replicates=2, batch=batch, seed=0)
    metrics = result.metrics
    np.testing.assert_array_equal(2 * metrics.backlog, metrics.arrived - metrics.cleared)
    assert result.summary().backlog.item() == pytest.approx(100_000 * (1.5 - 0.225), rel=0.01)
    assert result.plot().get_ylabel().startswith("Backlog")


@pytest.mark.extended
def test_a_short_last_batch_ends():
    policy = bb.CentralScheduler(SKEWED.service)
    metrics = bb.simulate(policy, SKEWED, rounds=1050, batch=1000, replicates=4, seed=0).metrics
    np.testing.assert_allclose(3 * metrics.backlog, metrics.arrived - metrics.cleared, atol=1e-3)


def test_exploration_avoids_collisions_and_pairs_queues():
    world = bb.envs.Queues([0.1] * 3, [0.5] * 4)
    players = bb.Players(bb.ADeQuA()).prepare(world.problem()).as_arrays().reset(KEY).policy
    plan = jax.device_get(
        jax.vmap(lambda t: jax.vmap(lambda p: p._plan(t))(players))(jnp.arange(300))
    )
    meets = plan.server[:, :, None] == plan.server[:, None]
    assert (meets[plan.probes_servers[:, 0]] == np.eye(3)).all()
    partners = np.eye(4)[plan.partner][:, :, :3] + np.eye(3)
    assert (meets == partners)[plan.probes_queues[:, 0]].all()
    assert plan.probes_servers[:, 0].mean() == pytest.approx(4 / 7, abs=0.1)


@pytest.mark.extended
def test_the_baselines_early_backlogs():
    policies = {"central": bb.CentralScheduler(HARD.service), "selfish": bb.Players(bb.Exp3P())}
    backlog = bb.simulate(policies, HARD, rounds=100_000, replicates=8, seed=0).summary().backlog
    assert backlog["central"] < 2
    assert backlog["selfish"] == pytest.approx(1425, rel=0.25)


@pytest.mark.extended
def test_cooperation_drains_the_skewed_queues():
    result = bb.simulate(bb.Players(bb.ADeQuA()), SKEWED, rounds=500_000, replicates=8, seed=0)
    assert result.metrics.backlog.sel(round=100_000).mean() < 1.25 * 1575  # a reference's mean
    assert result.summary()["median"].item() < 50


@pytest.mark.slow
def test_the_hard_instance():
    policies = {"ADeQuA": bb.Players(bb.ADeQuA()), "selfish": bb.Players(bb.Exp3P())}
    median = bb.simulate(policies, HARD, rounds=10**6, replicates=8, seed=0).summary()["median"]
    assert median["ADeQuA"] < 50
    assert median["selfish"] > 15_000
