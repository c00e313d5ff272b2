import jax
import numpy as np
import pytest
from scipy import stats

import bayesbandit as bb
from tests import architectures
from tests.helpers import assert_frequencies, many

SMALL = {"a": [1, 2, 3], "b": ["x", "y"], "c": [np.sin, np.cos]}
HUGE = {f"slot {number}": range(size) for number, size in enumerate([105, 231, 406, 630] * 2)}
METHODS = [
    bb.AdditiveThompson(),
    bb.CMABNAS(),
    bb.NaiveSampling(),
    bb.Evolution(),
    bb.RandomSearch(),
]


def score(net):
    return net["a"] + (net["b"] == "y") + net["c"](0.0)


@pytest.fixture(scope="module")
def table(data):
    return architectures.macro_table(data)


@pytest.mark.extended
def test_nas_bench_macro(table):
    assert (table.value >= architectures.TOP).sum() == 7
    assert table.value[table.flops <= architectures.CAP].max() == pytest.approx(92.1667, abs=1e-4)
    counts = architectures.evaluations_to_goal({type(m).__name__: m for m in METHODS[:4]}, table)
    assert counts.AdditiveThompson.median() <= 45
    assert (counts.AdditiveThompson <= 100).mean() >= 0.9
    assert counts.median().max() < 70 * 1.25
    assert (
        architectures.evaluations_to_goal(METHODS[0], table, capped=True).median().item()
        < 39 * 1.25
    )


def test_random_search_takes_as_long_as_it_should():
    world = bb.envs.Architectures(bb.spaces.Product(SMALL), np.arange(12) // 9)
    result = bb.simulate(bb.RandomSearch(), world, rounds=12, replicates=4000, seed=0)
    times = result.metrics.shortfall.sum("round").values.ravel() + 1
    assert times.mean() == pytest.approx(13 / 4, abs=4 * stats.sem(times))
    assert (result.pulls == [4, 4, 4, 6, 6, 6, 6]).all()


@pytest.mark.extended
def test_additive_weights_are_posterior_draws(float64):
    run = bb.Search(SMALL)
    for trial in run.ask(9)[:7]:
        run.tell(trial, None if trial.id == 3 else score(trial.architecture))
    state, scores = run._caught_up(9), run.log().score[:7].fillna(-np.inf)
    x = np.c_[np.eye(7)[run._options()[:7] + run.space.starts].sum(axis=1), np.ones(7)]
    covariance = np.linalg.inv(np.diag([3.0] * 7 + [1]) + x.T @ x / 0.25)
    mean = covariance @ x.T @ stats.norm.ppf((stats.rankdata(scores) - 0.5) / 7) / 0.25
    draws = many(lambda key: state.weights(key)[0], 40_000)
    np.testing.assert_allclose(draws.mean(axis=0), mean[:7], atol=0.01)
    np.testing.assert_allclose(np.cov(draws.T), covariance[:7, :7], atol=0.006)


def told(method, results):
    space = bb.spaces.Product({"a": [0, 1], "b": [0, 1]})
    state = method.prepare(bb.Problem(space.labels, space, horizon=9, live=True)).as_arrays()
    for number, (options, value) in enumerate(results):
        state = state.proposed(np.array(options)).scored(number, value)
    weights = many(lambda key: jax.tree.map(jax.numpy.asarray, state).weights(key)[0], 4000)
    return weights.reshape(-1, 2, 2).argmax(axis=2) @ [2, 1]


@pytest.mark.extended
def test_the_tree_conditions_on_the_prefix_and_nests():
    results = [((0, 0), 4.0), ((0, 1), 3.0), ((1, 1), 2.0), ((1, 0), 0.0), ((0, 0), 3.5)]
    assert_frequencies(told(bb.CMABNAS(alpha=0), results), [1, 0, 0, 0])
    assert_frequencies(told(bb.CMABNAS(alpha=9), results), [0, 0, 0, 1])
    # After five plays the first slot is fixed at its best mean, whatever the bonus.
    assert_frequencies(told(bb.CMABNAS(5, alpha=9), results), [0, 1, 0, 0])


def test_naive_sampling_mixes_local_and_global_choices():
    results = [((0, 0), 9.0), ((0, 1), 1.0), ((0, 1), 2.0), ((1, 0), 3.0), ((1, 0), 4.0)]
    local = 0.75 * np.outer([0.1, 0.9], [0.9, 0.1]).ravel()
    assert_frequencies(told(bb.NaiveSampling(0.75), results), local + 0.25 * np.eye(4)[0])


@pytest.mark.parametrize(
    "method", [m for m in METHODS if not isinstance(m, bb.NaiveSampling)], ids=repr
)
def test_a_small_space_is_exhausted_without_repeats(method):
    space = bb.spaces.Product(SMALL, lambda net: net["a"] < 3)
    found = bb.search(space, score, budget=50, method=method)
    assert len(found.log()) == len(found.log().drop_duplicates(["a", "b", "c"])) == 8
    assert found.best[1:] == ({"a": 2, "b": "y", "c": np.cos}, 4)
    with pytest.raises(ValueError, match="has been tried"):
        found.ask()


@pytest.mark.extended
def test_a_space_too_large_to_list():
    space = bb.spaces.Product(
        {f"s{n}": [0, 1, 2] for n in range(40)}, lambda z: sum(z.values()) <= 45
    )
    worth = np.random.default_rng(0).random(40)
    scores = {
        method: bb.search(space, lambda z: worth @ list(z.values()), 120, method=method).log()
        for method in (None, METHODS[-1])
    }
    ours, even = scores.values()
    assert space.size > 1e19
    assert ours.filter(regex=r"s\d").sum(axis=1).max() == 45
    assert ours.score.max() > even.score.max() + 3


def test_many_options():
    trials = bb.Search(HUGE, bb.CMABNAS()).ask(20)
    assert len({tuple(trial.architecture.values()) for trial in trials}) == 20


def test_failures_interruptions_and_resuming(tmp_path, figures):
    def objective(net):
        if next(calls) == 5:
            raise KeyboardInterrupt
        if net["a"] == 3 and net["b"] == "x":
            raise MemoryError("too big")
        return np.nan if net["a"] == 1 and net["b"] == "y" else -score(net)

    options, calls = {"minimize": True, "seed": 2}, iter(range(100))
    with pytest.warns(UserWarning, match="interrupted"):
        stopped = bb.search(SMALL, objective, 12, path=tmp_path / "a.db", **options)
    assert len(stopped.pending()) == 1
    with pytest.warns(UserWarning, match="failed"):
        resumed, unbroken = (
            bb.search(SMALL, objective, 12, path=p, **options) for p in (tmp_path / "a.db", None)
        )
    assert resumed.log().equals(unbroken.log())
    assert resumed.log().status.value_counts().to_dict() == {"done": 8, "failed": 4}
    assert "MemoryError: too big" in set(resumed.log().error)
    assert resumed.best.score == resumed.plot().lines[1].get_ydata()[-1] == -5
    for space, more in ((SMALL, {}), (SMALL | {"a": [1, 2]}, options)):
        with pytest.raises(ValueError, match=r"another (goal|space)"):
            bb.Search(space, path=tmp_path / "a.db", **more)
    with pytest.raises(ValueError, match="has the arms"):
        bb.Experiment(bb.UCB(), 7, seed=2, path=tmp_path / "a.db")


def test_a_broken_objective_raises_and_spoils_nothing(tmp_path):
    with pytest.raises(KeyError, match="typo"):
        bb.search(SMALL, lambda net: net["typo"], 12, path=tmp_path / "a.db")
    assert set(bb.search(SMALL, score, 12, path=tmp_path / "a.db").log().status) == {"done"}


def test_workers_share_a_file(tmp_path):
    first, second = (bb.Search(SMALL, path=tmp_path / "a.db") for _ in range(2))
    trials = first.ask(4) + second.ask(20)
    for trial in trials[::-1]:
        first.tell(trial.id, score(trial.architecture))
    assert len(second.log().drop_duplicates(["a", "b", "c"])) == len(trials) == 12
    for trial, value, message in (
        (0, 1, "already has"),
        (12, 1, "not been proposed"),
        (0, "1", "one number"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            second.tell(trial, value)


@pytest.mark.parametrize("slots", [SMALL, {n: [0, 1] for n in range(20)}])
def test_no_feasible_architecture(slots):
    with pytest.raises(ValueError, match="Loosen the constraint"):
        bb.search(bb.spaces.Product(slots, lambda net: False), score, 5, method=bb.RandomSearch())


@pytest.mark.slow
def test_networks_on_digits():
    assert architectures.search_digits(30).best.score > 0.92


def test_a_tight_constraint_on_a_large_space_is_followed_to_its_end():
    space = bb.spaces.Product({k: range(10) for k in "abcdef"}, lambda z: sum(z.values()) <= 4)
    found = bb.search(space, lambda z: z["a"], 40, method=bb.RandomSearch())
    assert len(found.log().drop_duplicates([*"abcdef"])) == 40


def test_two_searches_share_a_budget_and_the_best_is_feasible(tmp_path):
    def joined_by_another(net):
        bb.search(SMALL, score, 11, path=tmp_path / "a.db")
        return score(net)

    assert len(bb.search(SMALL, joined_by_another, 11, path=tmp_path / "a.db").log()) == 11
    tighter = bb.spaces.Product(SMALL, lambda net: net["a"] == 1)
    assert bb.Search(tighter, path=tmp_path / "a.db").best.architecture["a"] == 1
