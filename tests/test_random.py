import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

from bayesbandit import random
from bayesbandit.backend import threefry
from tests.helpers import KEY, assert_frequencies, many

WORDS = np.unique(np.r_[np.linspace(0, 2**32 - 1, 50_001), np.geomspace(1, 1e5, 50)].astype("u4"))
LEVELS = (WORDS + 0.5) / 2**32
SHAPES = [0.001, 0.01, 0.3, 0.999, 1, 1.5, 4, 30, 1e3, 1e5, 1e8]


def gamma_cdf(shape, log_ratio):
    log_draw = np.log(shape) + np.asarray(log_ratio, float)
    with np.errstate(over="ignore"):
        underflowing = np.exp(shape * np.minimum(log_draw, -600) - special.gammaln(shape + 1))
        return np.where(log_draw < -600, underflowing, special.gammainc(shape, np.exp(log_draw)))


@given(st.integers(0, 2**31 - 1), st.integers(0, 2**32 - 1))
def test_threefry_gives_jax_bits(seed, data):
    key, raw = jax.random.key(seed), jax.random.key_data
    assert (raw(threefry.split(key, (2, 3))) == raw(jax.random.split(key, (2, 3)))).all()
    assert (raw(threefry.fold_in(key, np.uint32(data))) == raw(jax.random.fold_in(key, data))).all()
    left, right = threefry.words(key, (7,))
    assert (left ^ right == jax.random.bits(key, (7,), "uint32")).all()
    assert (raw(jnp.stack(random.split(key, 3))) == raw(jax.random.split(key, 3))).all()


@pytest.mark.parametrize("x64", [False, True])
def test_normal_quantiles(x64):
    with jax.enable_x64(x64):
        z = np.asarray(random._normal_from(jnp.asarray(WORDS)), float)
    assert abs(special.ndtr(z) - LEVELS).max() < 1e-6
    assert abs(z - special.ndtri(LEVELS)).max() < 1e-3


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("shape", [s for s in SHAPES if s >= 1])
def test_gamma_quantiles(shape, x64):
    with jax.enable_x64(x64):
        draw = np.asarray(random._log_gamma_from(jnp.asarray(WORDS), jnp.asarray(shape, float)))
    assert abs(gamma_cdf(shape, draw) - LEVELS).max() < 1e-5


@pytest.mark.parametrize("shape", [s for s in SHAPES if s < 1])
def test_gamma_cdf_under_shape_one(shape):
    """G(a + 1) U^(1/a) is at most g with probability E min(1, (g / G(a + 1))^a)."""
    raised = random._log_gamma_from(jnp.asarray(WORDS), jnp.asarray(shape + 1))
    log_raised = np.asarray(raised, float) + np.log(shape + 1)
    for log_draw in np.r_[np.log(np.linspace(0.01, 0.99, 15)) / shape, 0.5, 1.5]:
        cdf = integrate.trapezoid(np.exp(np.minimum(0, shape * (log_draw - log_raised))), LEVELS)
        assert abs(cdf - gamma_cdf(shape, log_draw - np.log(shape))) < 1e-5


def test_gamma_draws():
    draws = many(lambda key: random.log_gamma(key, jnp.array(SHAPES)), 50_000)
    for shape, column in zip(SHAPES, draws.T, strict=True):
        assert stats.kstest(gamma_cdf(shape, column), "uniform").pvalue > 1e-4


def test_beta_draws(float64):
    a, b = np.array([(0.02, 0.02), (0.5, 3), (1, 1), (200, 0.4), (30, 2000), (1e8, 3e8)]).T
    draws = many(lambda key: random.logit_beta(key, jnp.asarray(a), jnp.asarray(b)), 50_000)
    lower, upper = (
        special.betainc(*ab, special.expit(s * draws)) for ab, s in [((a, b), 1), ((b, a), -1)]
    )
    for column in np.where(draws < 0, lower, 1 - upper).T:
        assert stats.kstest(column, "uniform").pvalue > 1e-4


def test_equal_arms_with_tiny_shapes_win_equally():
    shape = jnp.full(4, 0.001)
    winners = many(lambda key: random.logit_beta(key, shape, shape).argmax(), 20_000)
    assert_frequencies(winners, [0.25] * 4)


@pytest.mark.parametrize("rate", [0, 1e-3, 0.7, 11.99, 12, 40, 1e4, 1e8])
def test_poisson_cdf(rate, monkeypatch):
    monkeypatch.setattr(random, "words", lambda key, shape: (jnp.asarray(WORDS), None))
    with jax.enable_x64(rate > 1e3):
        counts = np.asarray(random.poisson(KEY, jnp.full(WORDS.size, float(rate))), float)
    assert (stats.poisson.cdf(counts - 1, rate) < LEVELS + 1e-4).all()
    assert (stats.poisson.cdf(counts, rate) > LEVELS - 1e-4).all()
    assert counts.max() <= stats.poisson.isf(1e-12, max(rate, 1e-9))


@pytest.mark.parametrize("trials", [0, 1, 10, 23, 25, 60, 1000, 1e6])
def test_binomial_cdf(trials, monkeypatch):
    monkeypatch.setattr(random, "words", lambda key, shape: (jnp.asarray(WORDS), None))
    for chance in [0, 1e-5, 0.0119, 0.0121, 0.2, 0.5, 0.8, 1]:
        counts = np.asarray(random.binomial(KEY, jnp.full(WORDS.size, 1.0 * trials), chance), float)
        levels = 1 - LEVELS if chance > 0.5 else LEVELS
        assert (stats.binom.cdf(counts - 1, trials, chance) < levels + 5e-4).all()
        assert (stats.binom.cdf(counts, trials, chance) > levels - 5e-4).all()


def test_uniform_is_open_and_resolves_tiny_probabilities(monkeypatch):
    assert stats.kstest(random.uniform(KEY, (50_000,)), "uniform").pvalue > 1e-4
    ends = jnp.array([0, 2**32 - 1], "uint32")
    monkeypatch.setattr(random, "words", lambda key, shape: (ends, ends))
    low, high = random.uniform(KEY, (2,))
    assert 0 < low < 1e-19
    assert high < 1


@pytest.mark.extended
def test_draws_agree_between_precisions():
    def draws():
        return [random.normal(KEY, (9,)), random.log_gamma(KEY, jnp.array([0.3, 5.0]))]

    narrow = draws()
    with jax.enable_x64(True):
        for one, other in zip(narrow, draws(), strict=True):
            np.testing.assert_allclose(one, other, atol=1e-3)


@given(
    st.lists(
        st.sampled_from([-np.inf, -1e30, -1, -0.0, 0.0, 1e-30, 2, np.inf]), min_size=6, max_size=6
    )
)
def test_argmax_finds_a_maximum(scores):
    index = int(random.argmax(KEY, jnp.array(scores, float)))
    assert index == random.NO_ARM if max(scores) == -np.inf else scores[index] == max(scores)


@pytest.mark.parametrize(
    "scores", [[0.0, -0.0, -1], [1e9, 1e9, 1e9], [np.inf, 3, np.inf, np.inf], [1.0] * 37, [2, 2, 1]]
)
def test_ties_break_evenly(scores):
    tied = np.array(scores) == max(scores)
    winners = many(lambda key: random.argmax(key, jnp.array(scores)), 200_000)
    assert_frequencies(winners, tied / tied.sum())


def test_ties_break_evenly_for_consecutive_seeds():
    keys = jax.vmap(jax.random.key)(jnp.arange(30_000))
    assert_frequencies(jax.vmap(random.argmax, (0, None))(keys, jnp.zeros(3)), [1 / 3] * 3)


@pytest.mark.parametrize("nan", [np.nan, -np.nan])
@pytest.mark.parametrize("size", [2, 1000])
def test_nan_never_wins_quietly(nan, size):
    assert random.argmax(KEY, jnp.full(size, np.inf).at[1].set(nan)) == random.NO_ARM


def test_categorical():
    probs = jnp.array([0.2, 0, 0.01, 0.79])
    assert_frequencies(many(lambda key: random.categorical(key, probs), 100_000), probs)
    assert random.categorical(KEY, probs.at[0].set(np.nan)) == random.NO_ARM
    assert random.categorical(KEY, jnp.log(probs + 0.01)) == random.NO_ARM
