"""Large fits, which "auto" hands to Hamiltonian chains."""

import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro import sample
from scipy import special, stats

import bayesbandit as bb
from bayesbandit.backend import progress
from bayesbandit.inference import chains, condensing, steering
from bayesbandit.inference.history import Columns, History
from bayesbandit.inference.metric import Metric

extended = pytest.mark.extended
SEEDS = st.integers(0, 2**32)


@given(SEEDS, st.integers(1, 12))
def test_the_metric_of_a_gaussian_is_its_covariance_from_any_points(seed, size):
    rng = np.random.default_rng(seed)
    root = 10.0 ** rng.uniform(-3, 3, (size, 1)) * (np.eye(size) + rng.normal(0, 0.1, (size, size)))
    noise = rng.normal(5, 3, (size, 128))
    metric = Metric.fitted(root @ noise, -np.linalg.solve(root.T, noise))
    ratio = np.linalg.solve(root, metric.velocity(np.eye(size)))
    np.testing.assert_allclose(ratio @ ratio.T, np.eye(size), atol=1e-3)
    np.testing.assert_allclose(metric.gradient(metric.force(noise)), noise, atol=1e-6)


@given(SEEDS, st.integers(1, 3000), st.sampled_from([0, -500, 1e6]))
def test_condensing_keeps_three_moments_and_the_range(seed, size, origin):
    rng = np.random.default_rng(seed)
    arm, weight = 2 * rng.integers(3, size=size), rng.uniform(0.1, 3, size)
    reward = origin + rng.lognormal(size=size) * (rng.random(size) < 0.8)
    few = condensing.condensed(12, arm, reward, weight)
    for power in range(4):
        sums = [
            np.bincount(a, w * (r - origin) ** power) for a, r, w in (few, (arm, reward, weight))
        ]
        np.testing.assert_allclose(*sums, rtol=1e-6, atol=1e-6)
    assert reward.min() - 1e-6 <= few[1].min() <= few[1].max() <= reward.max() + 1e-6
    assert few[0].size <= 3 * 2 * 13


def counts(arm, reward=None):
    sample("reward", dist.Poisson(sample("rate", dist.LogNormal().expand([3]))[arm]), obs=reward)


def test_a_history_holds_each_row_whatever_collides(float64):
    program, rng = bb.Model(counts, 3).bound((0, 1, 2), None).program, np.random.default_rng(0)
    history, add, total = History.empty(program, 500), jax.jit(History.add), np.zeros((3, 130))
    for _ in range(6):
        arm, reward = rng.integers(3, size=50, dtype="int32"), rng.choice([0, 1, 64, 129], 50)
        weights = rng.integers(3, size=50) * 1.0
        history, slots = add(history, Columns(arm, None, {"reward": reward * 1.0}), weights)
        np.add.at(total, (arm, reward), weights)
        held = np.asarray(history.columns.arm), np.asarray(history.columns.reward["reward"], int)
        np.testing.assert_equal(
            np.array(held)[:, slots[weights > 0]], np.array([arm, reward])[:, weights > 0]
        )
        found = np.zeros_like(total)
        np.add.at(found, held, np.asarray(history.counts))
        np.testing.assert_equal(found, total)
        assert (history.counts > 0).sum() == history.filled
    plain = add(History.empty(program, 500), Columns(arm, None, {"reward": reward % 2.0}), weights)
    assert plain[0].filled == 6


def pooled(arm, reward=None):
    centre, spread = sample("centre", dist.Normal(500, 100)), sample("spread", dist.HalfNormal(20))
    mu = sample("mu", dist.Normal(centre, spread).expand([300]))
    sample("reward", dist.Normal(mu[arm], 30), obs=reward)


POOLED = bb.Model(pooled, 300)


def assert_pooled(table, means, rows):
    spread = np.linspace(0.01, 60, 3000)[:, None]
    shares = 1 / (spread**2 + 900 / rows)
    precision = 1e-4 + shares.sum(1, keepdims=True)
    centre = (0.05 + (shares * means).sum(1, keepdims=True)) / precision
    logs = (np.log(shares) - shares * (means - centre) ** 2).sum(1, keepdims=True)
    logs -= np.log(precision) + 1e-4 * (centre - 500) ** 2 + spread**2 / 400
    weights, own = special.softmax(logs[:, 0] / 2), spread**2 * shares
    given = centre + own * (means - centre)
    mean = weights @ given
    sd = np.sqrt(weights @ (own * 900 / rows + (1 - own) ** 2 / precision + (given - mean) ** 2))
    np.testing.assert_allclose((table["mean"] - mean) / sd, 0, atol=0.12)
    np.testing.assert_allclose(table.sd, sd, rtol=0.12)


@extended
def test_hundreds_of_latents_fitted_updated_and_live(tmp_path):
    rng = np.random.default_rng(0)
    rows = 2.0 * rng.choice([1, 10, 1000], 300)
    means = rng.normal(rng.normal(480, 8, 300), 30 / rows**0.5)
    half = {"count": rows / 2, "mean": means, "variance": 900}
    posterior = POOLED.fit(range(300), **half)
    assert "302 latents are too many for SMC" in posterior.engine
    assert_pooled(posterior.summary(), means, rows / 2)
    assert_pooled(posterior.update(range(300), **half).summary(), means, rows)

    def opened():
        return bb.Experiment(bb.Thompson(POOLED), seed=0, path=tmp_path / "live.db")

    live = opened()
    live.update(range(300), **half)
    live.observe(live.choose().id, 480)
    assert live.summary().equals(opened().summary())


def located(family):
    def model(arm, reward=None):
        sample("reward", family(sample("mu", dist.Normal(0, 5).expand([2]))[arm]), obs=reward)

    return bb.Model(model, 2)


def assert_located(table, log_density, rewards, weights=1):
    for arm, (mean, sd) in enumerate(table[["mean", "sd"]].to_numpy()):
        grid, own = np.linspace(mean - 8 * sd, mean + 8 * sd, 401), slice(arm, None, 2)
        terms = (
            log_density(rewards[own] - grid[:, None]) * np.broadcast_to(weights, rewards.shape)[own]
        )
        mass = special.softmax(terms.sum(axis=1) - grid**2 / 50)
        assert mean == pytest.approx(mass @ grid, abs=0.12 * sd)
        assert sd == pytest.approx(np.sqrt(mass @ (grid - mass @ grid) ** 2), rel=0.1)


STUDENT = located(lambda mu: dist.StudentT(3, mu))
ARM = np.arange(20_000) % 2
REWARD = np.random.default_rng(0).standard_t(3, ARM.size) - 7 * ARM


@extended
def test_many_rows_are_condensed_only_where_that_changes_nothing(monkeypatch):
    verdicts, agrees = [], chains._Chains.agrees_with
    monkeypatch.setattr(
        chains._Chains,
        "agrees_with",
        lambda *given: verdicts.append(agrees(*given)) or verdicts[-1],
    )
    assert_located(STUDENT.fit(ARM, REWARD).summary(), stats.t(3).logpdf, REWARD)
    assert verdicts == [True]
    # Its likelihood has a kink at every reward.
    assert_located(located(dist.Laplace).fit(ARM, REWARD).summary(), stats.laplace.logpdf, REWARD)
    assert not verdicts[1]


@extended
def test_svi_reads_minibatches_and_is_still_right():
    assert_located(STUDENT.fit(ARM, REWARD, inference="svi").summary(), stats.t(3).logpdf, REWARD)


@extended
def test_discounted_rows_under_a_trend():
    live = bb.Experiment(bb.Discounted(bb.Thompson(STUDENT), 0.9995), seed=0)
    rewards = REWARD[:6000] + np.arange(6000) / 3000
    for day in np.split(np.arange(6000), 3):
        live.update(ARM[day], rewards[day])
    weights = 0.9995 ** np.arange(6000)[::-1]
    assert_located(live.posterior().summary(), stats.t(3).logpdf, rewards, weights)


@extended
def test_a_textbook_vague_prior():
    def model(arm, reward=None):
        mu = sample("mu", dist.Normal(0, 1e4).expand([1]))
        noise = sample("precision", dist.Gamma(0.001, 0.001)) ** -0.5
        sample("reward", dist.Normal(mu[arm] * (arm + 1.0) ** noise, noise), obs=reward)

    reward = np.random.default_rng(0).normal(500, 40, 30)
    posterior = bb.Model(model, 1).fit([0] * 30, reward)
    assert "'precision' is too vague" in posterior.engine
    exact, table = stats.t(29, reward.mean(), stats.sem(reward)), posterior.summary()
    assert table["mean"][0] == pytest.approx(exact.mean(), abs=0.1 * exact.std())
    assert table.sd[0] == pytest.approx(exact.std(), rel=0.1)


@extended
def test_two_modes_are_reported_and_impossible_rows_are_named():
    mirrored = located(lambda mu: dist.Normal(jnp.abs(mu)))
    with pytest.warns(bb.FitWarning, match="did not mix"):
        mirrored.fit(ARM[:2000], 3 + REWARD[:4000:2] / 2)
    with pytest.raises(bb.ModelError, match="not finite at site 'reward'"):
        located(lambda mu: dist.Uniform(mu, mu + 1)).fit(ARM[:2000], REWARD[:2000])


@extended
@pytest.mark.parametrize("inference", ["auto", "nuts"])
def test_a_long_fit_shows_progress_and_can_be_interrupted(inference, monkeypatch, capsys):
    owner, name = (chains._Chains, "_move") if inference == "auto" else (steering, "_step")
    move, moves = getattr(owner, name), []

    def counted(*given):
        moves.append(move(*given))
        if len(moves) == 10:
            signal.raise_signal(signal.SIGINT)
        return moves[-1]

    monkeypatch.setattr(owner, name, counted)
    monkeypatch.setattr(progress, "_PATIENCE_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        STUDENT.fit(ARM, REWARD, inference=inference)
    assert "Fitting" in capsys.readouterr().err
    assert not [thread for thread in threading.enumerate() if "bayesbandit" in thread.name]


@extended
def test_many_rows_that_turn_out_to_be_repeats():
    live = bb.Experiment(bb.Discounted(bb.Thompson(bb.Model(counts, 3)), 0.99999), seed=0)
    arm = np.arange(1500) % 3
    live.update(arm, 2 * arm + 1)
    np.testing.assert_allclose(live.summary()["mean"], [1, 3, 5], atol=0.03)
