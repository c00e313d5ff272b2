import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats

from bayesbandit.backend import lanes
from bayesbandit.designs import anytime, verdict
from bayesbandit.designs.cells import Basis, Cells, Totals, stretch_of, stretch_start
from bayesbandit.designs.evidence import Evidence

STAKES = 0.85 * 0.64 ** np.arange(28)


def log_wealth(gain, squares, risk, stake):
    return stake * gain - stake**2 * squares / 2 + (np.log1p(-stake) + stake + stake**2 / 2) * risk


@lanes.jit
def sums_after(start, cells):
    """For each sequence of pieces. Baselines are renewed after every piece."""

    def one(cells):
        return jax.lax.scan(lambda e, piece: (e.add(piece, True), None), start, cells)[0].sums

    return jax.tree.map(lambda sums: sums[:, 0, 1], jax.vmap(one)(cells))


def mean_wealths(basis, cells, chance, leads):
    """By stake, when bets are charged for the true leads `[pieces]` of arm 0 over arm 1."""
    start = Evidence(cells.probs.shape[-1], [0], basis, (0, 1), None)
    sums = sums_after(start, jax.tree.map(lambda values: values[:, :, None], cells))
    weights = cells.size / (1 / cells.steady[..., 0] + 1 / cells.steady[..., 1])
    weights[:, 0] *= basis is Basis.BATCHES
    np.testing.assert_allclose(sums.weight, weights.sum(axis=1))
    assert chance.sum() == pytest.approx(1)
    excess = np.asarray(sums.gain) - weights @ leads
    return chance @ np.exp(
        log_wealth(*np.array([excess, sums.squares, sums.risk])[..., None], STAKES)
    )


@pytest.mark.parametrize("basis", [Basis.CHANCES, Basis.CONTEXTS, Basis.PROPENSITY])
def test_no_bet_gains_on_average_however_the_rates_move(basis, float64):
    """Every sequence of five rows, under a policy that follows the last reward."""
    rates = np.array([[9, 9, 5], [1, 2, 5], [9, 7, 0], [0, 0, 9], [9, 9.9, 1]]) / 10
    arm, reward = np.divmod([*itertools.product(range(6), repeat=5)], 2)
    won = np.roll(reward, 1, axis=1) * (np.arange(5) > 0) == 1
    probs = np.where(won[..., None], [0.9, 0.02, 0.08], [0.03, 0.6, 0.37])
    steady = probs if basis is Basis.CHANCES else np.full(probs.shape, 1 / 3)
    pulled, rate = np.eye(3)[arm], rates[np.arange(5), arm]
    chance = ((probs * pulled).sum(axis=2) * np.where(reward, rate, 1 - rate)).prod(axis=1)
    seen = Totals(pulled, pulled * reward[..., None], 0 * pulled)
    cells = Cells(np.ones(arm.shape), None, seen, None, probs, steady)
    wealths = mean_wealths(basis, cells, chance, rates[:, 0] - rates[:, 1])
    assert wealths.max() <= 1 + 1e-12
    assert wealths[3:].min() > 0.9  # and the bound gives little away


def test_no_bet_on_totals_gains_on_average(float64):
    counts, rates = np.array([[9, 4], [3, 12]]), np.array([[0.1, 0.15], [0.8, 0.8]])
    wins = np.reshape([*itertools.product(*map(range, counts.ravel() + 1))], (-1, 2, 2))
    count = np.broadcast_to(counts * 1.0, wins.shape)
    size, seen = count.sum(axis=2), Totals(count, wins / count, wins * (1 - wins / count))
    cells = Cells(size, None, seen, None, count / size[..., None], count / size[..., None])
    chance = stats.binom.pmf(wins, counts, rates).prod(axis=(1, 2))
    wealths = mean_wealths(Basis.BATCHES, cells, chance, rates[:, 0] - rates[:, 1])
    assert 0.95 < wealths[3:].min() <= wealths.max() <= 1 + 1e-12


@pytest.mark.parametrize("squares", [0, 0.3, 40, 1e4, 1e9])
def test_the_needed_gain_is_where_the_mean_wealth_crosses(squares, float64):
    prior = np.minimum(1, np.sqrt(STAKES / 0.05))

    def excess(gain):
        wealths = log_wealth(gain, squares, squares / 4, STAKES)
        return special.logsumexp(wealths, b=prior / prior.sum()) - 4

    sums, crossing = jnp.array([squares, squares / 4, 4.0]), optimize.brentq(excess, 0, 1e7)
    assert 0 <= anytime.needed_gain(*sums) / crossing - 1 + 1e-12 < 1e-4
    shown = anytime.has_evidence(crossing * jnp.array([0.999, 1.001]), *sums)
    assert shown.tolist() == [False, True]


@given(st.integers(2, 40), st.integers(0, 40))
def test_the_shares_of_the_error_rate_never_exceed_it(founders, late):
    joined = np.r_[np.zeros(founders), 1000 * np.arange(1, late + 1)]
    everyone = np.ones(joined.size, bool)
    intact, thinned = (np.exp(-verdict.depths(joined, 0.05, a)) for a in (everyone, ~everyone))
    spent = founders * (intact[0] + (founders - 2) * thinned[0])
    assert spent + intact[founders:] @ (2 * np.arange(founders, joined.size)) <= 0.05 * 0.99
    assert (thinned <= intact).all()
    before = np.exp(-verdict.depths(joined[:founders], 0.05, everyone[:founders]))
    np.testing.assert_allclose(before, intact[:founders])


@pytest.mark.parametrize("arms", [2, 100_000])
def test_stretches_start_where_they_say(arms):
    stretches = stretch_of(np.arange(30_000), arms)
    starts = np.flatnonzero(np.diff(stretches, prepend=-1))
    assert starts[:6].tolist() == [0, 1, 2, 4, 8, 16]
    np.testing.assert_array_equal(stretch_start(jnp.arange(starts.size), arms), starts)
