"""What every exported policy, belief and environment must do."""

import dataclasses
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bayesbandit as bb
from bayesbandit.backend import lanes
from tests.helpers import KEY

M, E = bb.models, bb.envs
BETA, COINS = M.BetaBernoulli(), E.Bernoulli([0.2, 0.5, 0.7])
NETS = E.Architectures(bb.spaces.Product({"width": [1, 2, 3], "depth": [1, 2]}), np.arange(6) / 9)
SENSING = E.Collisions([0.2, 0.5, 0.7], players=2, feedback="sensing")
QUEUES, PAIRS = E.Queues([0.2, 0.3], [0.8, 0.5]), E.RankOne([0.2, 0.4, 0.6, 0.8])
GAME = [[0.0, 1], [1, 0]]
STUDIES = [
    (bb.Thompson(BETA), COINS),
    (bb.Thompson(M.DirichletCategorical([0, 1])), E.Drifting(COINS, {5: [0.7, 0.5, 0.2]})),
    (bb.Thompson(M.GammaPoisson()), M.GammaPoisson(arms=2).environment()),
    (bb.Thompson(M.GammaExponential()), M.GammaExponential(arms=2).environment()),
    (bb.Thompson(M.NormalInverseGamma()), E.Gaussian([0, 1])),
    (bb.Thompson(M.Logistic(), "laplace"), E.Classification(np.eye(2), ["a", "b"])),
    (bb.Thompson(bb.beliefs.SampleMeans()), E.Delayed(COINS, 2)),
    (bb.LinUCB(M.LinearGaussian()), E.Linear(3, 2)),
    (bb.BayesUCB(M.NormalNormal()), E.Gaussian([0, 1])),
    (bb.VBOS(M.NormalNormal()), E.MatrixGame(GAME)),
    (bb.SelfPlay(bb.Thompson(M.NormalNormal())), E.MatrixGame(GAME, self_play=True)),
    *((policy, COINS) for policy in (bb.IDS(BETA), bb.TopTwoThompson(BETA), bb.DATS(), bb.KLUCB())),
    *((policy, COINS) for policy in (bb.Exp3(), bb.Exp3P(), bb.Uniform(), bb.ExploreThenCommit(2))),
    *(
        (policy, COINS)
        for policy in (bb.EpsilonFirst(0.3), bb.EpsilonGreedy(0.3), bb.EpsilonDecreasing(2))
    ),
    (bb.WithPropensities(bb.Greedy()), COINS),
    (bb.Discounted(bb.UCB(), 0.9), COINS),
    *((policy, NETS) for policy in (bb.AdditiveThompson(), bb.CMABNAS(), bb.NaiveSampling())),
    *((policy, NETS) for policy in (bb.Evolution(), bb.RandomSearch())),
    (bb.RankOneThompson(), PAIRS),
    (bb.AdaptiveMatching(), PAIRS),
    (bb.Players(bb.MCTopM()), SENSING),
    (bb.Players(bb.MusicalChairs(4)), SENSING),
    (bb.Players(bb.ADeQuA()), QUEUES),
    (bb.CentralScheduler([0.8, 0.5]), QUEUES),
]
each_study = pytest.mark.parametrize(
    ("policy", "world"), STUDIES, ids=[f"{type(p).__name__}-{type(w).__name__}" for p, w in STUDIES]
)


def test_every_export_has_a_study():
    kinds = bb.Policy | bb.Belief | bb.Environment | bb.Model
    exported = {
        each
        for module in (bb, bb.models, bb.envs, bb.beliefs)
        for each in map(vars(module).get, module.__all__)
        if inspect.isclass(each) and issubclass(each, kinds) and not inspect.isabstract(each)
    }
    parts = [part for study in STUDIES for component in study for part in component.parts()]
    covered = {type(each) for each in parts + jax.tree.leaves(parts)}
    assert exported - covered <= {bb.Model}


def one_round(policy, world, space, key):
    """The policy before and after a round, and after padding of 0 or 1 and the round again."""
    policy, world = policy.reset(key), world.reset(key, jnp.int32(0))
    context = bb.Context(jnp.int32(0), world.features(key, jnp.int32(0)))
    decision = policy.act(key, context, space)
    decision = decision._replace(arm=jnp.atleast_1d(decision.arm).astype("int32"))
    _, rows, metrics = world.step(key, context, decision)
    rows = rows._replace(round=jnp.zeros_like(rows.arm))
    learnt = policy.update(key, rows)

    def padded(reward):
        rewards = jax.tree.map(lambda part: jnp.full_like(part, reward), rows.reward)
        padding = rows._replace(valid=rows.valid & False, reward=rewards)
        return learnt.update(key, padding).update(key, rows)

    return policy, learnt, padded(0), padded(1), decision, metrics | world.levels()


def prepared(policy, world):
    problem = dataclasses.replace(world.problem(), horizon=12)
    with lanes.settings():
        parts = policy.prepare(problem), world.prepare(1, 12), problem.space
        return [part.as_arrays() for part in parts]


@each_study
@pytest.mark.extended
def test_a_round_keeps_its_shapes_and_ignores_padding(policy, world):
    parts = prepared(policy, world)
    with lanes.settings():
        before, after, zeros, ones, decision, metrics = jax.device_get(
            lanes.jit(one_round)(*parts, KEY)
        )
    assert jax.tree.map(np.shape, jax.tree.leaves(before)) == jax.tree.map(
        np.shape, jax.tree.leaves(after)
    )
    assert jax.tree.structure(before) == jax.tree.structure(after)
    if world is NETS:  # searchers never get padding, as they refuse what would bring it
        with pytest.raises(ValueError, match="one trial at a time"):
            prepared(policy, E.Delayed(world, 1))
    else:
        jax.tree.map(np.testing.assert_array_equal, zeros, ones)
    assert decision.arm.shape == (parts[2].slots,)
    assert np.isfinite(metrics[world.measure])
    if decision.probs is not None:
        np.testing.assert_allclose(decision.probs.sum(axis=-1), 1, rtol=1e-6)


@each_study
@pytest.mark.extended
def test_replicates_map_and_a_new_seed_compiles_nothing(policy, world, compilations):
    def final(seed):
        result = bb.simulate(policy, world, rounds=12, replicates=4, seed=seed, workers=1)
        return result.metrics[world.measure].values

    first = final(0)
    with compilations() as seen:
        final(1)
        np.testing.assert_array_equal(final(0), first)
    assert not seen


class Roughly(bb.Belief):
    """It has only the two methods that a belief must."""

    count: jax.Array
    total: jax.Array

    def has_independent_arms(self):
        return True

    def update(self, key, rows):
        count, total = rows.sum_by_arm(1, 2), rows.sum_by_arm(rows.reward, 2)
        return self.replace(count=self.count + count, total=self.total + total)

    def sample(self, key, context):
        return (self.total + jnp.sqrt(self.count) * jax.random.normal(key, (2,))) / self.count


@pytest.mark.extended
def test_a_belief_needs_only_update_and_sample():
    belief, world = Roughly(np.ones(2), np.zeros(2)), E.Gaussian([0, 1])
    for policy in (bb.Thompson(belief), bb.UCB(model=belief)):
        assert (
            bb.simulate(policy, world, rounds=200, replicates=8, seed=0).summary().regret.item()
            < 20
        )
    live = bb.Experiment(bb.Thompson(belief), 2, seed=0)
    live.update([0, 1], count=99, mean=[0, 0.1], variance=1)
    table = live.summary(control=0)
    np.testing.assert_allclose(table[["mean", "sd"]], [[0, 0.1], [0.099, 0.1]], atol=0.002)
    assert table.prob_best[1] == pytest.approx(0.758, abs=0.005)
    assert live.probabilities()[1] == pytest.approx(0.758, abs=0.03)
