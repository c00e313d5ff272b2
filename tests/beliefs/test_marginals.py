import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from bayesbandit.beliefs import log_odds, marginals
from bayesbandit.core import Draws

SHAPES = np.array([0.05, 0.5, 1, 2.5, 7, 100, 1e4, 1e6, 1e8])
TAILS = [0.999, 0.9, 0.5, 0.3, 0.01, 1e-4, 1e-8]


@jax.jit
def upper_order(distribution, tail):
    return distribution.upper_order(tail)


def assert_tail(actual, tail):
    assert abs(actual - tail).max() < 1e-3 * min(tail, 1 - tail)


@pytest.mark.parametrize("tail", TAILS)
def test_beta_quantiles(tail, float64):
    a, b = np.array(list(itertools.product(SHAPES, SHAPES))).T
    odds = np.asarray(upper_order(marginals.Beta(a, b), tail))
    right, left = (
        special.betainc(b, a, special.expit(-odds)),
        special.betaincc(a, b, special.expit(odds)),
    )
    assert_tail(np.where(odds > 0, right, left), tail)


@pytest.mark.parametrize("tail", TAILS)
def test_beta_quantiles_in_float32(tail):
    a, b = np.array(list(itertools.product(SHAPES[1:7], SHAPES[1:7]))).T
    odds = np.asarray(upper_order(marginals.Beta(a, b), tail), float)
    assert_tail(special.betainc(b, a, special.expit(-odds)), tail)


def test_the_rough_cdf_in_float32():
    a, b = np.array(list(itertools.product([0.01, *SHAPES], repeat=2))).T[:, :, None]
    offset = np.linspace(-5, 5, 401) * np.sqrt(special.polygamma(1, a) + special.polygamma(1, b))
    odds = np.log(a / b) + offset
    right, left = (
        special.betaincc(b, a, special.expit(-odds)),
        special.betainc(a, b, special.expit(odds)),
    )
    rough = jax.jit(log_odds.rough_log_cdf)(a, b, offset)
    assert abs(np.exp(rough) - np.where(odds > 0, right, left)).max() < 0.004


@pytest.mark.parametrize("tail", TAILS)
def test_other_quantiles(tail, float64):
    two = np.full(SHAPES.size, 2.0)
    gamma = np.exp(upper_order(marginals.Gamma(SHAPES, two), tail))
    assert_tail(stats.gamma.sf(gamma, SHAPES, scale=0.5), tail)
    inverse = np.exp(upper_order(marginals.InverseGamma(SHAPES, two), tail))
    assert_tail(stats.invgamma.sf(inverse, SHAPES, scale=2)[:-1], tail)
    # SciPy's series is cut short in the far lower tail at 1e8, where the cube root is normal.
    cube_root = np.cbrt(2 / inverse[-1] / 1e8)
    assert_tail(stats.norm.cdf(cube_root, 1 - 1 / 9e8, np.sqrt(1 / 9e8)), tail)
    student = upper_order(marginals.StudentT(SHAPES[1:], 1.0, 2.0), tail)
    assert_tail(stats.t.sf(student, SHAPES[1:], 1, 2), tail)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (marginals.Normal(1.0, 2.0), stats.norm(1, 2)),
        (marginals.Beta(2.0, 5.0, 1.0, 4.0), stats.beta(2, 5, 1, 4)),
        (marginals.Gamma(3.0, 2.0), stats.gamma(3, scale=0.5)),
        (marginals.InverseGamma(3.5, 2.0), stats.invgamma(3.5, scale=2)),
        (marginals.StudentT(5.0, 1.0, 2.0), stats.t(5, 1, 2)),
    ],
)
def test_moments_and_quantiles(ours, theirs):
    ours = jax.tree.map(lambda value: jnp.array([value]), ours)
    actual = jnp.concatenate([ours.mean(), ours.sd(), ours.upper(0.1)])
    np.testing.assert_allclose(actual, [theirs.mean(), theirs.std(), theirs.isf(0.1)], rtol=1e-4)


def test_weighted_draws():
    grid = np.random.default_rng(0).permutation(np.linspace(-6, 8, 2001))
    weights = stats.norm.pdf(grid, 1)
    draws = Draws(jnp.array([grid, 2 * grid]), jnp.array(weights / weights.sum()))
    np.testing.assert_allclose(draws.mean(), [1, 2], atol=1e-4)
    np.testing.assert_allclose(draws.sd(), [1, 2], atol=1e-4)
    np.testing.assert_allclose(draws.upper(0.025), [2.96, 5.92], atol=1e-3)
