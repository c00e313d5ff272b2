"""Faults that users of other bandit libraries have met, each tried through an experiment."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import psutil
import pytest

import bayesbandit as bb
from bayesbandit.inference.history import Columns, History
from bayesbandit.inference.target import Target
from bayesbandit.tracing.coordinates import Frame
from tests.helpers import KEY, assert_frequencies, at, problem, rows
from tests.running import ARMS, BETA, beta, clicks, named, outcome, play

M = bb.models
NORMAL = M.NormalNormal(sd=1e6)
FOR_ANY_REWARD = {
    "Thompson": bb.Thompson(NORMAL),
    "Uniform": bb.Uniform(),
    "Greedy": bb.Greedy(),
    "EpsilonGreedy": bb.EpsilonGreedy(0.3),
    "EpsilonFirst": bb.EpsilonFirst(0.01),
    "EpsilonDecreasing": bb.EpsilonDecreasing(5),
    "ExploreThenCommit": bb.ExploreThenCommit(5),
    "UCB": bb.UCB(),
    "BayesUCB": bb.BayesUCB(NORMAL),
    "VBOS": bb.VBOS(NORMAL),
    "DATS": bb.DATS(),
    "TopTwoThompson": bb.TopTwoThompson(NORMAL),
    "IDS": bb.IDS(NORMAL),
}
POLICIES = FOR_ANY_REWARD | {"KLUCB": bb.KLUCB(), "Exp3": bb.Exp3(), "Beta": bb.Thompson(BETA)}


def deployed(name):
    return bb.Experiment(POLICIES[name], ARMS, seed=0, horizon=1000)


@pytest.mark.parametrize("name", POLICIES)
@pytest.mark.extended
def test_ties_and_scarce_data(name):
    live = deployed(name)
    visits = live.choose(3000)
    assert (abs(visits.arm.value_counts()[ARMS] - 1000) < 100).all()
    np.testing.assert_allclose(visits.propensity, 1 / 3)
    live.update(["b"] + ["c"] * 50, [0] + [0, 1] * 25)
    assert np.isfinite(live.probabilities()).all()
    assert "a" in set(live.choose(3000).arm)


@pytest.mark.parametrize("name", POLICIES)
def test_available_arms_bind_the_choice(name):
    plain, masked = deployed(name), deployed(name)
    for live in (plain, masked):
        live.update(ARMS, trials=100, successes=[10, 50, 90])
    assert plain.choose(50).equals(masked.choose(50, available=[True] * 3))
    assert masked.choose(available=["a"])[1:] == ("a", 1)
    probs = masked.probabilities(available=["a", "b"])
    assert probs["c"] == 0
    assert probs["b"] >= 0.5 - 1e-9
    with pytest.raises(ValueError, match="no arm"):
        masked.choose(available=[])


@pytest.mark.parametrize("name", FOR_ANY_REWARD)
def test_probabilities_are_sound_at_any_scale(name):
    for means in [(0, 0), (-0.2, -0.3), (1e6, 0), (-1e6, -1e6)]:
        live = deployed(name)
        live.remove_arm("c")
        live.update(["a", "b"] * 20, np.tile(means, 20))
        probs = live.probabilities()
        assert (probs >= 0).all()
        assert probs.sum() == pytest.approx(1)
        assert_frequencies(live.choose(5000).arm.map(ARMS.index), probs)


@pytest.mark.parametrize("model", [M.GammaExponential(), M.NormalInverseGamma(), M.GammaPoisson()])
@pytest.mark.extended
def test_arms_are_ranked_by_mean_reward(model):
    live = bb.Experiment(bb.Thompson(model), [10, 1], seed=0)
    live.update([10, 1] * 200, np.ceil(np.random.default_rng(0).exponential([10, 1] * 200)))
    assert live.probabilities()[10] > 0.99


@pytest.mark.extended
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_number_that_is_not_finite_changes_nothing(bad):
    live = bb.Experiment(bb.Thompson(M.LinearGaussian()), 2, seed=0)
    ids, before = live.choose(3, np.ones((3, 2))).id, live.summary()
    with pytest.raises(ValueError, match=f"row 1 has {bad}"):
        live.observe(ids, [1, bad, 0])
    with pytest.raises(ValueError, match=rf"x\[1, 0\] is {bad}"):
        live.update([0, 1, 0], [1, 1, 0], [[1, 1], [bad, 1], [0, 0]])
    assert len(live.log()) == len(live.pending()) == 3
    assert live.summary().equals(before)


@pytest.mark.parametrize("rounds", [1, 10_000])
@pytest.mark.parametrize("model", [BETA, M.NormalInverseGamma(alpha=2)], ids=["Beta", "Normal"])
@pytest.mark.extended
def test_decay_leaves_an_arm_without_data_its_prior(model, rounds):
    live = bb.Experiment(bb.Discounted(bb.Thompson(model), 0.9), ["A", "B"], seed=0)
    live.update("A", np.ones(rounds))
    live.update("B", 1)
    columns = ["mean", "sd", "lower", "upper"]
    alone = model.with_arms(("A", "B"), []).fit(["B"], [1]).summary()
    np.testing.assert_allclose(live.summary().loc["B", columns], alone.loc["B", columns])
    assert live.choose(available="B").arm == "B"


@pytest.mark.parametrize("arms", [2, 20])
@pytest.mark.parametrize("calls", [1, 10])
@pytest.mark.extended
def test_forgetting_runs_on_the_round_clock(arms, calls):
    live = bb.Experiment(bb.Discounted(bb.Thompson(BETA), 0.9), arms, seed=0)
    live.update(0, 1)
    for _ in range(calls):
        live.update(1, np.zeros(10 // calls))
    assert live.summary()["mean"][0] == pytest.approx((1 + 0.9**10) / (2 + 0.9**10))


@pytest.mark.extended
def test_collinear_features_keep_the_covariance_definite():
    x, setting = np.array([10000.0, 10001.0]), problem(1, bb.Support(), x_shape=(2,))
    belief = M.LinearGaussian().belief(setting)
    step = jax.jit(lambda belief: belief.update(KEY, rows([0], [1.0], x=jnp.array([x]))))
    for _ in range(100):
        belief = step(belief)
    covariance = np.linalg.inv(np.eye(2) + 100 * np.outer(x, x))
    assert belief.factor.dtype == np.float32
    sd = belief.marginals(at(0, jnp.array([[1.0, 0.0]]))).sd()
    np.testing.assert_allclose(sd**2, covariance[0, 0], rtol=1e-2)


def test_zero_regularisation_is_refused():
    with pytest.raises(ValueError, match="sd must be finite"):
        M.LinearGaussian(sd=np.inf)


@pytest.mark.extended
def test_arms_come_and_go_with_their_own_priors():
    model = M.BetaBernoulli({"A": 1, "B": 2, "C": 3}, [4, 5, 6])
    live = bb.Experiment(bb.Thompson(model), seed=0)
    live.update(["A", "B", "C"], [1, 0, 1])
    late, before = live.choose(available="B"), live.summary()["mean"]
    live.remove_arm("B")
    with pytest.raises(ValueError, match="needs one too"):
        live.add_arm("D")
    live.add_arm("D", prior={"alpha": 7, "beta": 1})
    live.observe(late.id, 1)
    assert live.summary()["mean"].tolist() == pytest.approx([before.A, 3 / 9, before.C, 7 / 8])
    assert "B" not in set(live.choose(500).arm)


def test_the_seed_reaches_everything():
    def run(seed, other):
        np.random.seed(other)
        live = play(beta(seed=seed), 5)
        live.add_arm("d")
        return play(live, 5).log().arm.tolist()

    assert run(1, 10) == run(1, 11) != run(2, 12)


@pytest.mark.extended
@pytest.mark.parametrize("name", ["conjugate", pytest.param("SMC", marks=pytest.mark.slow)])
def test_reloading_keeps_every_setting_and_needs_no_pickle(name, tmp_path):
    """The storage tests do this in a new process, and open the first format."""
    play(named(name, tmp_path / "a.db"), 5)
    resumed, unbroken = play(named(name, tmp_path / "a.db"), 5), play(named(name), 10)
    assert all(
        one.equals(other) for one, other in zip(outcome(resumed), outcome(unbroken), strict=True)
    )


@pytest.mark.parametrize("bad", [-0.69, 0, 1.5, np.nan])
def test_only_probabilities_are_propensities(bad):
    log = pd.DataFrame({"arm": [0, 1, 0], "reward": [1, 0, 1], "propensity": [0.5, bad, 0.5]})
    for analyse in (bb.estimate, lambda log: bb.evaluate(log, {0: 1})):
        with pytest.raises(ValueError, match="row 1"):
            analyse(log)


def test_replay_agrees_with_running_the_policy():
    arm = np.random.default_rng(0).permutation(np.repeat(np.arange(10), 100))
    log = pd.DataFrame({"arm": arm, "reward": np.where(arm < 5, 1, -1), "propensity": 0.1})
    for target in (dict.fromkeys(range(10), 0.1), bb.Uniform()):
        np.testing.assert_allclose(bb.evaluate(log, target).estimate, 0, atol=1e-12)
    exploring = bb.EpsilonGreedy(1.0)
    values = [bb.evaluate(log, exploring, seed=seed).estimate["ipw"] for seed in range(5)]
    assert np.mean(values) == pytest.approx(0, abs=1e-9)


@pytest.mark.extended
def test_refits_compile_once_and_memory_is_flat(compilations):
    live = play(bb.Experiment(bb.Thompson(bb.Model(clicks, ARMS)), seed=0), 20, 1)
    before = psutil.Process().memory_info().rss
    with compilations() as seen:
        play(live, 200, 1)
    assert not seen
    assert psutil.Process().memory_info().rss - before < 50e6


@pytest.mark.parametrize("real", [0, 5])
@pytest.mark.parametrize(
    ("likelihood", "values"),
    [
        (lambda m: dist.Beta(jnp.exp(m), 2), [0.1, 0.3, 0.5, 0.7, 0.9]),
        (lambda m: dist.LogNormal(m, 1), [0.1, 1, 2, 3, 9]),
        (lambda m: dist.Bernoulli(logits=m), [0, 1, 1, 0, 1]),
    ],
)
def test_padding_changes_no_density_or_gradient(likelihood, values, real, float64):
    def model(arm, reward=None):
        m = numpyro.sample("m", dist.Normal(0, 1).expand([2]))
        numpyro.sample("reward", likelihood(m[arm]), obs=reward)

    coordinates = bb.Model(model, 2).binding(problem(2)).coordinates
    arm, reward, weights = np.arange(8) % 2, np.r_[values, 0, 0, 0], 1.0 * (np.arange(8) < real)
    history = jax.tree.map(jnp.asarray, History.empty(coordinates.program, 8))
    history = history.add(Columns(arm.astype("int32"), None, {"reward": reward}), weights)[0]
    target, point = (
        Target(coordinates, history, history.counts, jnp.ones(())),
        jnp.array([0.3, -0.4]),
    )

    def plain(m):
        terms = likelihood(m[arm[:5]]).log_prob(jnp.array(values))[:real]
        return dist.Normal().log_prob(m).sum() + terms.sum()

    found = jax.jit(target.value_and_grad)(point, Frame.non_centred(2))
    np.testing.assert_allclose(
        np.hstack(found), np.hstack(jax.jit(jax.value_and_grad(plain))(point))
    )


def test_each_visitor_of_a_batch_gets_a_draw():
    live = bb.Experiment(bb.Thompson(M.LinearGaussian()), 2, seed=0)
    assert_frequencies(live.choose(500, np.ones((500, 2))).arm, [0.5, 0.5])


def test_a_bad_row_is_named_with_the_nearest_arm():
    live = beta(["control", "bold"])
    with pytest.raises(ValueError, match=r"'contorl' in row 1.*Did you mean 'control'"):
        live.update(["bold", "contorl"], [1, 0])
    with pytest.raises(ValueError, match="0 or 1, but row 1 has 2"):
        live.update(["bold", "control"], [1, 2])
    assert live.summary().n.sum() == 0


@pytest.mark.extended
def test_skewed_revenue_gets_a_converged_posterior():
    def revenue(arm, reward=None):
        mu, sd = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("sd", dist.HalfNormal(5))
        numpyro.sample("reward", dist.LogNormal(mu + 0 * arm, sd), obs=reward)

    logs = np.random.default_rng(0).normal(0.2, 1, 1000)
    live = bb.Experiment(bb.Thompson(bb.Model(revenue, 1)), seed=0)
    live.update(0, np.exp(logs))
    mu, sd = np.meshgrid(np.linspace(-0.1, 0.4, 300), np.linspace(0.8, 1.2, 300))
    squares = logs.var() + (mu - logs.mean()) ** 2
    density = -1000 * (np.log(sd) + squares / (2 * sd**2)) - (mu**2 + sd**2) / 50
    weights, means = np.exp(density - density.max()), np.exp(mu + sd**2 / 2)
    mean = np.average(means, weights=weights)
    spread = np.average((means - mean) ** 2, weights=weights) ** 0.5
    summary = live.summary().iloc[0]
    assert summary["mean"] == pytest.approx(mean, abs=0.15 * spread)
    assert summary.sd == pytest.approx(spread, rel=0.1)
