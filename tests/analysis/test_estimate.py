import io
import warnings

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats

import bayesbandit as bb
from bayesbandit.analysis import weights
from bayesbandit.designs import anytime
from bayesbandit.designs.cells import Totals
from tests import coverage
from tests.test_estimators import by_the_formula


def make_log(probs, reward_of, rng, **extra):
    arm = (rng.random((len(probs), 1)) > probs.cumsum(axis=1)).sum(axis=1)
    columns = {"arm": arm, "reward": reward_of(arm), "propensity": probs[np.arange(len(arm)), arm]}
    return pd.DataFrame(columns | {f"p_{a}": p for a, p in enumerate(probs.T)} | extra)


def drifting(size=300, seed=0):
    rng = np.random.default_rng(seed)
    probs = np.linspace([0.2, 0.3, 0.5], [0.5, 0.1, 0.4], size)
    return make_log(
        probs, lambda arm: (rng.random(size) < 0.3 + 0.2 * arm) * 1, rng, batch=range(size)
    )


def contextual(seed, size=2000):
    """Arm 0 is pulled mostly where it is good. Its mean is 0.5."""
    rng = np.random.default_rng(seed)
    good = rng.random(size) < 0.5
    probs = np.where(good[:, None], [0.9, 0.1], [0.1, 0.9])
    return make_log(
        probs, lambda arm: (rng.random(size) < np.where(good, 0.95, 0.05)) * 1, rng, segment=good
    )


@pytest.mark.parametrize("kind", ["constant", "two-point", "equal"])
def test_means_equal_the_formulas(kind):
    log = drifting()
    probs = log.filter(like="p_").to_numpy()
    h = {"constant": np.sqrt(probs), "two-point": weights.two_point(probs, 0.7), "equal": probs**0}[
        kind
    ]
    mean, errors = by_the_formula(log.arm.to_numpy(), log.reward.to_numpy(), probs, h)
    table = bb.estimate(log, weights=kind)
    np.testing.assert_allclose(table[["estimate", "se"]].T, [mean, np.linalg.norm(errors, axis=0)])
    assert table.n.tolist() == np.bincount(log.arm).tolist()
    assert (table.method == f"AIPW, {kind} weights").all()


def test_two_point_fixture():
    probs = np.array([[0.5], [0.4], [0.2], [0.1]])
    np.testing.assert_allclose(
        weights.two_point(probs, 0.7)[:, 0], [0.392993, 0.319588, 0.213038, 0.144515], atol=1e-6
    )


def test_lagged_weights_ignore_their_own_row():
    probs = np.random.default_rng(0).dirichlet([1, 1], 50)
    changed = np.r_[probs[:30], probs[30:, ::-1]]
    np.testing.assert_array_equal(weights.lagged(probs)[:31], weights.lagged(changed)[:31])
    np.testing.assert_allclose(weights.lagged(np.full((9, 2), 0.5)), np.sqrt(0.5))


def test_a_fixed_split_gives_about_the_textbook_interval():
    rng = np.random.default_rng(0)
    log = make_log(np.full((40_000, 2), 0.5), lambda arm: 1e9 + rng.normal(arm), rng)
    interval = stats.ttest_1samp(log.reward[log.arm == 1] - 1e9, 0).confidence_interval()
    for columns in (log, log[["arm", "reward", "propensity"]]):
        np.testing.assert_allclose(
            bb.estimate(columns).loc[1, ["lower", "upper"]].astype(float) - 1e9,
            interval,
            atol=0.002,
        )


@pytest.mark.parametrize(
    "view",
    [
        lambda log: log,
        lambda log: log.drop(columns="segment"),
        lambda log: log.assign(batch=range(len(log))),
        lambda log: log.drop(columns="segment").assign(batch=range(len(log))),
        lambda log: log.drop(columns="segment").assign(batch=log.index // 100),
        lambda log: log[["arm", "reward", "propensity"]],
    ],
)
def test_contexts_do_not_bias_the_estimate(view):
    log = view(contextual(0, 20_000))
    row = bb.estimate(log).loc[0]
    assert abs(row.estimate - 0.5) < 4 * row.se < 0.05
    row = bb.estimate(log, anytime=True).loc[0]
    assert 0.4 < row.lower < 0.5 < row.upper < 0.6
    with pytest.raises(ValueError, match="weights='auto'"):
        bb.estimate(log, weights="constant")


@pytest.mark.parametrize(
    "scenario", [("Gaussian", "separated", False), ("2% Bernoulli", "tied", True)], ids=str
)
@pytest.mark.extended
def test_coverage(scenario):
    """The benchmark `evidence.long_coverage` holds every scenario to 93% over 2,000 logs."""
    table = coverage.measure(*scenario, 300)
    assert coverage.least_coverage(table) >= 0.95 - 4 * np.sqrt(0.05 * 0.95 / 300)
    assert scenario[2] or coverage.width_ratio(table) <= 1.25


def test_normal_mixture_fixture():
    assert anytime.normal_mixture_radius(100.0, 0.05, 10.0) == pytest.approx(0.303781, abs=1e-6)


@pytest.mark.parametrize(("wins", "count"), [(0, 5), (3, 10), (40, 2000), (3e6, 1e7)])
def test_bernoulli_mixture(wins, count, float64):
    def excess(p):
        mixture = special.betaln(wins + 0.5, count - wins + 0.5) - special.betaln(0.5, 0.5)
        return mixture - special.xlogy(wins, p) - special.xlog1py(count - wins, -p) + np.log(0.05)

    totals = Totals(jnp.array([count * 1.0]), jnp.array([wins / count]), None)
    found = np.ravel(anytime.bounded_means(totals, 0.05))
    low = optimize.brentq(excess, 1e-12, wins / count) if wins else 0
    np.testing.assert_allclose(
        found, [low, optimize.brentq(excess, wins / count, 1 - 1e-12)], atol=1e-6
    )


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.extended
def test_anytime_intervals_rarely_ever_miss(binary):
    means = np.array([0.02, 0.5, 0.52])
    world = bb.envs.Bernoulli(means) if binary else bb.envs.Gaussian(means)
    model = bb.models.BetaBernoulli() if binary else bb.models.NormalNormal()

    class Missing(bb.Thompson):
        missed: bool = False

        def __init__(self, model):
            self.model, self.inference, self.missed = model, "auto", False

        def update(self, key, rows):
            updated = super().update(key, rows)
            totals = Totals(updated.belief.tally.count, updated.belief.tally.mean, jnp.zeros(3))
            lower, upper = (
                anytime.bounded_means(totals, 0.05 / 3)
                if binary
                else anytime.unbounded_means(totals, 0.05 / 3, 1.0, jnp.zeros(3))
            )
            return updated.replace(missed=self.missed | ((lower > means) | (upper < means)).any())

        def diagnostics(self):
            return {"missed": self.missed}

    result = bb.simulate(
        Missing(model), world, rounds=5000, replicates=2000, seed=0, progress=False
    )
    print(f"ever missed {result.diagnostics.missed.mean().item():.3f}")
    assert 0 < result.diagnostics.missed.mean() <= 0.05


def test_weighted_bounds_rarely_ever_miss():
    missed = []
    for seed in range(500):
        log = contextual(seed)
        weight = ((log.arm == 0) / log.propensity).to_numpy()
        bounds = [
            anytime.weighted_lower_bounds(weight * r, 0.025)
            for r in (log.reward.to_numpy(), 1 - log.reward.to_numpy())
        ]
        missed.append(np.max(bounds) > 0.5)
        assert min(bound[-1] for bound in bounds) > 0.2
    print(f"ever missed {np.mean(missed):.3f}")
    assert np.mean(missed) <= 0.05


@pytest.mark.extended
def test_logs_that_lack_something():
    world = bb.envs.Gaussian([0, 0.5])
    policies = {"UCB": bb.UCB(), "TS": bb.Thompson(bb.models.NormalNormal())}
    result = bb.simulate(policies, world, rounds=500, replicates=1, seed=0, log=True)
    assert (bb.estimate(result.log("UCB")).method == "anytime, asymptotic").all()
    assert (bb.estimate(result.log("UCB"), scale=1).method == "anytime").all()
    with pytest.raises(ValueError, match="WithPropensities"):
        bb.estimate(result.log("TS"))
    table = bb.estimate(result.log("TS"), anytime=True, scale=1)
    difference = bb.estimate(result.log("TS"), anytime=True, scale=1, control=0).iloc[0]
    assert (difference.lower, difference.upper) == (
        table.lower[1] - table.upper[0],
        table.upper[1] - table.lower[0],
    )
    assert difference.method == "anytime, assumes constant rates"


def test_an_arm_that_was_never_pulled():
    log = pd.DataFrame(
        {"arm": [0] * 9, "reward": [0, 1, 1] * 3, "propensity": 0.99, "p_0": 0.99, "p_1": 0.01}
    )
    row = bb.estimate(log).loc[1]
    assert (row.lower, row.upper, row.n, row.method) == (0, 1, 0, "too few pulls")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *[
            ({"propensity": value}, f"propensity must be .*row 4 has {value}")
            for value in (-0.69, 0, 1.5, np.nan)
        ],
        ({"reward": np.nan}, "reward must be finite numbers, but row 4"),
        ({"arm": np.nan}, "arm is missing in row 4"),
        ({"p_0": 0.99}, "row 4 do not sum to 1"),
        ({"propensity": 0.99}, "row 4 disagree"),
    ],
)
def test_bad_rows_are_named(change, message):
    log = drifting().astype(float)
    log.loc[4, list(change)] = list(change.values())
    with pytest.raises(ValueError, match=message):
        bb.estimate(log)


def test_foreign_logs():
    log = drifting()
    names = {"arm": "variant", "reward": "click", "propensity": "chance", "batch": "day"}
    foreign = log.rename(columns=names).rename(columns=lambda name: name.replace("p_", "prob "))
    saved = pd.read_csv(io.StringIO(foreign.to_csv(index=False) + ",,,,,,\n"))
    pd.testing.assert_frame_equal(bb.estimate(saved, **names, probs="prob "), bb.estimate(log))
    with pytest.raises(ValueError, match="no column 'propensity'"):
        bb.estimate(log[["arm", "reward"]])
    with pytest.raises(ValueError, match="only in case or spaces"):
        bb.estimate(log.assign(arm=log.arm.map({0: "a", 1: "A ", 2: "b"})))
    shouted = log.rename(columns=lambda name: f" {name.upper()}")
    pd.testing.assert_frame_equal(bb.estimate(shouted), bb.estimate(log))
    with pytest.raises(ValueError, match="Arm 7 was pulled"):
        bb.estimate(log.assign(arm=log.arm.replace(2, 7)))
    with pytest.raises(TypeError, match="Did you mean 'reward'"):
        bb.estimate(log, rewards="click")


def test_forest_plot(figures):
    table = bb.estimate(drifting(), control=0)
    ax = bb.plots.forest(table)
    np.testing.assert_allclose(
        np.array(ax.collections[0].get_segments())[:, :, 0], table[["lower", "upper"]]
    )
    assert "Difference from 0 (95% interval)" in ax.get_xlabel()


def even_split(arms, size, seed=0):
    rng = np.random.default_rng(seed)
    columns = {"arm": rng.choice(list(arms), size), "reward": (rng.random(size) < 0.3) * 1}
    return pd.DataFrame(columns | {"propensity": 1 / len(arms)})


@pytest.mark.extended
@pytest.mark.parametrize(
    "log",
    [
        pd.concat([even_split("AB", 1500), even_split("ABC", 1500, 1)]),
        pd.concat([even_split("ABC", 300), even_split("AB", 2700, 1)]),
        even_split("AC", 2000).assign(p_A=0.5, p_C=0.5).sort_values("arm", kind="stable"),
        even_split("AAAAAAAAAC", 4000).assign(propensity=0.9),
    ],
    ids=["added", "dropped", "sorted", "one propensity for all"],
)
def test_pulls_that_contradict_the_propensities(log):
    with pytest.warns(bb.AnalysisWarning) as caught:
        row = bb.estimate(log).loc["C"]
    assert "contradict their propensities" in str(caught[0].message)
    assert np.isnan(row.lower) or (row.method == "anytime" and row.lower < 0.3 < row.upper)
    with warnings.catch_warnings(action="ignore", category=bb.AnalysisWarning):
        assert bb.StopRule().winner(log) is None
        row = bb.estimate(log, control="A").loc["C"]
    assert np.isnan(row.lower) or row.lower < 0 < row.upper


@pytest.mark.extended
def test_a_saved_log_still_shows_that_it_has_no_context():
    log = next(coverage.logs("Gaussian", "close", False, 1)[1])
    saved = pd.read_csv(io.StringIO(log.to_csv(index=False)))
    pd.testing.assert_frame_equal(bb.estimate(saved), bb.estimate(log))


@pytest.mark.parametrize(
    ("events", "mean"),
    [
        (lambda rng: rng.lognormal(size=1000), np.exp(0.5)),
        (lambda rng: -20, -20),
        (lambda rng: -rng.lognormal(size=1000), -np.exp(0.5)),
        (lambda rng: rng.choice([-20, 30], 1000), 5),
    ],
    ids=["sales", "fines", "refunds", "both"],
)
@pytest.mark.extended
def test_rare_events_are_covered(events, mean):
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        reward = (rng.random(1000) < 0.01) * events(rng)
        table = bb.estimate(make_log(np.full((1000, 2), 0.5), lambda arm, r=reward: r, rng))
        covered += table.eval(f"lower < {0.01 * mean} < upper").tolist()
    assert np.mean(covered) > 0.95 - 3 * np.sqrt(0.05 * 0.95 / 600)


@pytest.mark.extended
@given(
    st.integers(0, 999),
    st.sampled_from(["binary", "sales", "both", "skewed"]),
    st.sampled_from([-20, -1, 0.5]),
    st.sampled_from([0, 500, -1e6]),
)
def test_intervals_follow_the_rewards_sign_origin_and_unit(seed, kind, unit, origin):
    log, rng = drifting(seed=seed), np.random.default_rng(seed)
    sizes = {"binary": 1, "both": rng.normal(size=300)}.get(kind, rng.lognormal(size=300))
    log["reward"] = sizes * ((rng.random(300) < 0.1) | (kind == "skewed"))
    moved = log.assign(reward=origin + unit * log.reward)
    for analyse, shift in (
        (bb.estimate, origin),
        (lambda log: bb.estimate(log, control=0), 0),
        (lambda log: bb.evaluate(log, {2: 1}).loc[["snipw", "dr"]], origin),
    ):
        ends, moved_ends = (analyse(each)[["lower", "upper"]].to_numpy() for each in (log, moved))
        np.testing.assert_allclose(moved_ends - shift, np.sort(unit * ends), atol=1e-6)


def test_each_mean_says_which_rounds_it_describes():
    probs = np.repeat([[0.5, 0.5, 0], [0.5, 0, 0.5]], 1000, axis=0)
    log = make_log(probs, lambda arm: np.arange(2000) % 2, np.random.default_rng(0))
    table = bb.estimate(log.assign(batch=log.index // 1000))
    expected = [[100, 1900], [50, 950], [1050, 1950]]
    np.testing.assert_allclose(table[["from_round", "to_round"]], expected, atol=20)


def test_rewards_that_never_varied_show_no_scale():
    log = even_split("AB", 100).assign(reward=5.0)
    for table in (bb.estimate(log), bb.estimate(log, control="A")):
        assert np.isinf(table[["lower", "upper"]]).all(axis=None)


@pytest.mark.parametrize("form", [str, "datetime64[s]"])
def test_a_log_with_the_newest_row_first_is_refused(form):
    log = make_log(np.full((200, 2), 0.5), lambda arm: arm * 1.0, np.random.default_rng(0))
    log["sent"] = pd.date_range("2027-01-01", periods=200, freq="min").astype(form)
    assert bb.estimate(log).estimate.tolist() == pytest.approx([0, 1], abs=0.02)
    with pytest.raises(ValueError, match="'sent' runs from the newest"):
        bb.estimate(log[::-1])


def test_headings_as_people_type_them():
    log = make_log(np.full((200, 2), 0.5), lambda arm: arm * 1.0, np.random.default_rng(0))
    log = log.assign(id=log.index, batch=log.index)
    typed = log.rename(columns=lambda name: " " + name.replace("_", " ").title())
    assert bb.estimate(typed).equals(bb.estimate(log))
