import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

import bayesbandit as bb
from bayesbandit.backend import lanes
from bayesbandit.core import EMPTY
from bayesbandit.spaces import Listed, Matching, Oracle, Pairs, Partition, Path, Product, TopK
from tests.helpers import KEY, assert_frequencies, many


def splits(items):
    if not items:
        yield []
    for partner in items[1:]:
        for rest in splits([item for item in items[1:] if item != partner]):
            yield [(items[0], partner), *rest]


def pairings(items, edges=None):
    edges = edges or list(itertools.combinations(range(items), 2))
    whole = (split for split in splits(list(range(items))) if set(split) <= set(edges))
    return [[edges.index(pair) for pair in split] for split in whole]


def assignments(rows, columns):
    if rows > columns:
        return [
            [r * columns + c for c, r in enumerate(p)]
            for p in itertools.permutations(range(rows), columns)
        ]
    return [
        [r * columns + c for r, c in enumerate(p)]
        for p in itertools.permutations(range(columns), rows)
    ]


def routes(edges, node, target):
    onward = [(arm, end) for arm, (start, end) in enumerate(edges) if start == node]
    return (
        [[]]
        if node == target
        else [[a, *r] for a, end in onward for r in routes(edges, end, target)]
    )


def by_scipy(weights):
    rows, columns = linear_sum_assignment(weights.reshape(3, 3), maximize=True)
    return 3 * rows + columns


DAG = [(0, 1), (0, 2), (1, 2), (0, 5), (1, 4), (2, 3), (3, 4), (2, 5), (4, 5), (3, 6), (7, 1)]
LADDER = [(i, i + 1) for i in range(14)] + [(i, i + 3) for i in range(0, 12, 2)]
TRIANGLES = [(0, 1), (0, 2), (1, 2), (2, 3), (3, 4), (3, 5), (4, 5), (1, 5)]
SETS = [[0], [1, 2], [3, 1, 0], [2, 4]]
CASES = {
    "top 3": (TopK(3), 6, list(itertools.combinations(range(6), 3))),
    "top 34": (TopK(34), 35, list(itertools.combinations(range(35), 34))),
    "partition": (
        Partition([[4, 0], [2], [1, 3, 5]]),
        6,
        list(itertools.product([4, 0], [2], [1, 3, 5])),
    ),
    "listed": (Listed(SETS), 6, SETS),
    "path": (Path(DAG, 0, 5), 11, routes(DAG, 0, 5)),
    "long path": (Path(LADDER), 20, routes(LADDER, 0, 14)),
    "square": (Matching(4, 4), 16, assignments(4, 4)),
    "wide": (Matching(2, 4), 8, assignments(2, 4)),
    "tall": (Matching(5, 3), 15, assignments(5, 3)),
    "Hungarian": (Matching(4, 4).replace(layers=None), 16, assignments(4, 4)),
    "tall Hungarian": (Matching(64, 2), 128, assignments(64, 2)),
    "pairs": (Pairs(8), 28, pairings(8)),
    "graph": (Pairs(6, TRIANGLES), 8, pairings(6, TRIANGLES)),
    "one pair": (Pairs(3, one=True), 3, [[0], [1], [2]]),
    "product": (
        Product({"a": [1, 2], "b": [1, 2, 3]}, lambda z: z["a"] != z["b"]),
        5,
        [[0, 3], [0, 4], [1, 2], [1, 4]],
    ),
    "mask oracle": (
        Oracle(lambda w: w >= jnp.sort(w)[-2], 3),
        4,
        list(itertools.combinations(range(4), 2)),
    ),
    "Python oracle": (Oracle(by_scipy, 3, in_python=True), 9, assignments(3, 3)),
}


@lanes.jit
def best(space, scores):
    """Through the lanes, as in a simulation."""
    solve = lanes.vmap(lambda number, scores: space.best(jax.random.fold_in(KEY, number), scores))
    return solve(lanes.Lanes(jnp.arange(len(scores))), lanes.Lanes(scores.T)).data.T


@pytest.mark.parametrize("name", CASES)
@given(seed=st.integers(0, 2**32))
@pytest.mark.extended
def test_oracles_equal_brute_force(name, seed):
    space, arms, actions = CASES[name]
    rng, known = np.random.default_rng(seed), {frozenset(action) for action in actions}
    scores = np.r_[
        rng.integers(-2, 3, (8, arms)), rng.normal(size=(4, arms)), -rng.random((4, arms))
    ]
    # Untried arms count for more than all else, and withheld ones must be avoided.
    scores[::4] = np.where(rng.random((4, arms)) < 0.2, np.inf, scores[::4])
    scores[1::4, rng.integers(arms)] = -np.inf
    if name == "mask oracle":
        scores = np.where(scores == np.inf, 5, scores) + rng.normal(size=scores.shape) / 100
    for found, row in zip(np.asarray(best(space.prepare(arms), scores)), scores, strict=True):
        worth = np.where(row == np.inf, 1e4, row)
        most = max(worth[list(action)].sum() for action in actions)
        if most == -np.inf:
            assert -1 in found
            continue
        assert frozenset(found[found != EMPTY].tolist()) in known
        assert worth[found[found != EMPTY]].sum() == pytest.approx(most, abs=1e-3)


@pytest.mark.parametrize(
    ("space", "actions"),
    [(Pairs(8, rank_one=True), pairings(8)), (Matching(3, 4, rank_one=True), assignments(3, 4))],
)
@given(qualities=st.lists(st.integers(0, 4), min_size=8, max_size=8))
def test_sort_and_pair_equals_brute_force(space, actions, qualities):
    scores = np.array(qualities)[space.ends].prod(axis=0)
    found = np.asarray(best(space, 1.0 * scores[None]))[0]
    assert sorted(found) in [sorted(action) for action in actions]
    assert scores[found].sum() == scores[np.array(actions)].sum(axis=1).max()


@pytest.mark.extended
@pytest.mark.parametrize("name", ["top 3", "partition", "square", "Hungarian", "pairs", "product"])
def test_ties_and_random_actions_are_even_and_nan_gives_no_arm(name):
    space, arms, actions = CASES[name]
    space, number = space.prepare(arms), {frozenset(a): i for i, a in enumerate(actions)}

    def draws(key):
        scores = jnp.zeros(arms)
        return (
            space.random(key),
            space.best(key, scores + jnp.inf),
            space.best(key, scores.at[0].set(np.nan)),
        )

    *even, broken = many(draws, 20_000)
    for drawn in even:
        assert_frequencies(
            [number[frozenset(a)] for a in drawn.tolist()], [1 / len(actions)] * len(actions)
        )
    assert (broken == -1).any(axis=1).all()


@pytest.mark.extended
def test_spaces_find_their_arms_by_label():
    means = {("b", "t"): 0.1, ("s", "t"): 0.55, ("s", "b"): 0.5}
    world = bb.envs.Bernoulli(means, space=Path([("s", "b"), ("b", "t"), ("s", "t")]))
    result = bb.simulate(bb.Uniform(), world, rounds=50, replicates=1, seed=0, log=True)
    log = result.log()
    assert set(log.groupby("round").arm.agg(frozenset)) == {
        frozenset([("s", "t")]),
        frozenset([("s", "b"), ("b", "t")]),
    }
    assert result.summary().regret.item() == pytest.approx(
        0.05 * (log.arm == ("s", "t")).sum(), abs=1e-5
    )


@pytest.mark.parametrize(
    ("space", "arms"),
    [
        (Partition({"colour": ["red", "blue"], "size": ["small", "large"]}), None),
        (Matching(["ann", "bo"], 3), None),
        (Path(DAG, 0, 5), None),
        (Listed(SETS), 6),
    ],
)
def test_spaces_work_live(space, arms, tmp_path):
    def opened():
        return bb.Experiment(bb.UCB(), arms, seed=0, space=space, path=tmp_path / "a.db")

    live = opened()
    live.remove_arm(banned := live.arms[1])
    visits = live.choose(30)
    live.observe(visits.id, 1)
    assert banned not in set(visits.arm)
    assert visits.visitor.nunique() == 30
    assert opened().log().arm.tolist() == visits.arm.tolist()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: TopK(3).prepare(2), "at most the number of arms, 2"),
        (lambda: Pairs(5), "cannot all be paired"),
        (lambda: Pairs(4, [(0, 1), (0, 2), (0, 3)]), "cannot pair all"),
        (lambda: Pairs(26).best(KEY, jnp.zeros(325)), "at most 24 items"),
        (lambda: Path([(0, 1), (1, 2), (2, 1), (2, 3)]), "cycle"),
        (lambda: Path(DAG), "source could be"),
        (lambda: Path(DAG, 5, 0), "No path"),
        (lambda: Partition([[0, 1], [1, 2]]), "two groups"),
        (lambda: Partition([["a"], ["b"]]).over(("a", "B")), "Did you mean 'B'"),
        (lambda: Partition([[0], [1]]).prepare(3), "there are 3"),
        (lambda: Listed([[0, 7]]).prepare(3), "7, which is not an arm"),
        (lambda: Listed([0, 1]), "list of arms"),
        (lambda: Oracle(by_scipy, 3).prepare(9), "in_python=True"),
        (lambda: Oracle(lambda w: jnp.array([0, 0]), 2).prepare(3), "distinct"),
        (lambda: Product({"a": [1, 2]}, lambda z: False).prepare(2), "No architecture"),
        (lambda: Product({"a": [1, 1]}), "twice"),
        (lambda: bb.envs.Bernoulli(np.arange(16).reshape(4, 4) / 20, space=Pairs(4)), "symmetric"),
        (lambda: bb.envs.Collisions([0.1, 0.2], 3, feedback="reward"), "3 players but only 2"),
        (lambda: bb.envs.Queues([0.1] * 3, [1, 1]), "3 players but only 2"),
    ],
)
def test_impossible_set_ups(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


def test_a_table_of_means_is_read_by_label():
    space = Matching(["a", "b"], ["x", "y", "z"])
    table = pd.DataFrame([[0.1, 0.2, 0.3], [0.4, 0.5, 0.6]], ["b", "a"], ["x", "z", "y"])
    assert bb.envs.Bernoulli(table, space=space).means.tolist() == [0.4, 0.6, 0.5, 0.1, 0.3, 0.2]
    square = pd.DataFrame(np.add.outer(*[[8, 1, 2, 4]] * 2), [*"dabc"], [*"dabc"])
    assert bb.envs.Gaussian(square, space=Pairs([*"abcd"])).means.tolist() == [3, 5, 9, 6, 10, 12]
    for means, message in [
        (table.T, "Transpose"),
        (table.rename(index={"b": "B"}), "Did you mean 'b'"),
        ({pair[::-1]: 0.5 for pair in space.labels}, "which is not an arm"),
    ]:
        with pytest.raises(ValueError, match=message):
            bb.envs.Bernoulli(means, space=space)


@pytest.mark.extended
@pytest.mark.parametrize(
    "space", [Matching(3, 3, rank_one=True), Pairs(4, rank_one=True)], ids=repr
)
def test_rank_one_spaces_avoid_a_retired_pair(space):
    live = bb.Experiment(bb.RankOneThompson(), seed=0, space=space)
    live.remove_arm(space.labels[0])
    assert set(live.choose(200).arm) <= set(space.labels[1:])
