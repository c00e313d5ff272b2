"""Feed rows of real data to a belief, or to a policy that holds one. Use it in 64-bit mode."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np
import pandas as pd

from bayesbandit.backend import lanes, threefry
from bayesbandit.core import Belief, Policy, Rows, total_cost
from bayesbandit.data import checks
from bayesbandit.inference import SVI, FitWarning, automatic, modes, steering
from bayesbandit.inference.particles import Particles
from bayesbandit.inference.weighted import broken_densities, check_densities

Fitted = TypeVar("Fitted", Belief, Policy)
Keys = Callable[[int, int], np.ndarray]
"""The words of a key, given a purpose and a step."""

_FEWEST_ROWS = 16
_FIRST_INSTALMENT, _GROWTH = 256, 4
_DECISIVE = 4.0  # log odds between two modes
_CELLS_AT_ONCE = 2**22


def started(fitted: Fitted, key: np.ndarray) -> Fitted:
    """A belief or policy before any rows."""

    def searching(belief: Particles) -> Particles:
        prior = modes.quantiles(belief.cloud.positions)
        return belief.replace(search=modes.ModeSearch(prior, np.zeros(())))

    return _each(_checked(_reset(fitted.as_arrays(), key)), searching)


def _particles(fitted: Fitted) -> list[Particles]:
    """The approximate posteriors that a belief or policy is or holds."""
    return [part for part in fitted.parts() if isinstance(part, Particles)]


def rows_at_once(fitted: Fitted, least_width: int = 1) -> int:
    """A power of 4: how many rows an exact update should take."""
    width = max(least_width, total_cost(fitted).width)
    return 4 ** (max(_CELLS_AT_ONCE // width, 1).bit_length() - 1 >> 1)


def merged(rows: Rows, key: np.ndarray) -> Rows:
    """The distinct rows with their counts, shuffled, where their order does not matter."""
    size, columns = len(rows.arm), jax.tree.leaves((rows.arm, rows.reward, rows.x))
    flat = np.column_stack([column.reshape(size, -1) for column in columns])
    codes = pd.DataFrame(flat).groupby(list(range(flat.shape[1])), sort=False).ngroup().to_numpy()
    count = np.bincount(codes, rows.repeats).astype(float)
    example = np.empty(count.size, np.int64)
    example[codes] = np.arange(size)
    order = np.random.default_rng(key).permutation(count.size)
    return jax.tree.map(lambda c: c[example[order]], rows)._replace(repeats=count[order])


def padded_size(rows: int, base: int, fewest: int = 1) -> int:
    """The next power of `base`, so that few sizes are compiled for."""
    size = fewest
    while size < rows:
        size *= base
    return size


def padded(rows: Rows, size: int) -> Rows:
    """`size` rows, of which the extra ones are copies that are not valid."""
    index = np.arange(size)
    real = index < len(rows.arm)
    return jax.tree.map(lambda column: column[index * real], rows)._replace(valid=real)


def absorb(fitted: Fitted, rows: Rows, keys: Keys) -> tuple[Fitted, list[str]]:
    """A belief or policy after `rows`, which are all valid, and what may be wrong with its fit."""
    beliefs, size = _particles(fitted), len(rows.arm)
    if not beliefs:
        step = rows_at_once(fitted)
        for number, first in enumerate(range(0, size, step)):
            piece = jax.tree.map(operator.itemgetter(slice(first, first + step)), rows)
            piece = padded(piece, min(step, padded_size(size, 4, _FEWEST_ROWS)))
            fitted = _checked(lanes.jit(_updated)(fitted, keys(4, number), piece))
        return fitted, []

    # Early instalments are cheap, and bring the particles close before all rows count.
    ends: list[int] = [size]
    small = 2 * max(_FIRST_INSTALMENT, int(beliefs[0].history.filled))
    is_gradual = beliefs[0].engine.benefits_from_instalments
    while is_gradual and ends[0] > small and not automatic.why_chains(beliefs[0], size):
        ends.insert(0, ends[0] // _GROWTH)
    fitted = _each(fitted, lambda belief: belief.with_room(size))
    rows = padded(rows, padded_size(size, 16, _FEWEST_ROWS))
    position: Any = np.arange(rows.valid.size)
    for number, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        piece = rows._replace(valid=(position >= start) & (position < end))
        fitted = _after(fitted, keys(4, number), piece)
    fitted, troubles = _at_best_mode(fitted, rows._replace(valid=position < 0), keys)
    return fitted, troubles + _troubles(fitted)


def settled(belief: Belief, keys: Keys) -> tuple[Belief, list[str]]:
    """The belief with equal weights on its draws, and what may be wrong with that fit."""
    if not isinstance(belief, Particles) or not belief.history.filled:
        return belief, []
    if not (belief.pending > 0 or np.any(belief.cloud.log_weights)):
        return belief, []
    arm, x, reward = jax.tree.map(lambda column: column[:1], belief.history.columns)
    blank: Any = arm, belief.program.from_sites(reward), None, x, None, np.ones(1)
    rows = padded(Rows(*blank), _FEWEST_ROWS)
    demanding = belief.replace(demanded=np.asarray(True))
    refitted = _refitted(demanding, rows._replace(valid=rows.valid & False), keys)
    return refitted, _troubles(refitted)


def refreshed(belief: Belief, keys: Keys) -> Belief:
    """The belief with all its rows in its draws, even if it refits only every so many."""
    is_stale = any(held.engine.refit_every for held in _particles(belief))
    return settled(belief, keys)[0] if is_stale else belief


def sampler_report(belief: Belief) -> tuple[int, dict[str, np.ndarray]]:
    """How many chains a belief's draws come from, and their statistics under ArviZ's names."""
    if not isinstance(belief, Particles):
        return 1, {}
    statistics = belief.engine.statistics(belief.state) if belief.history.filled else {}
    statistics = statistics | {"lp": lanes.jit(Particles.log_densities)(belief)}
    return belief.engine.count_chains(), jax.device_get(statistics)


def why_chains(belief: Belief) -> str | None:
    """Why "auto" has left SMC for Hamiltonian chains, if it has."""
    return automatic.why_chains(belief) if isinstance(belief, Particles) else None


def warn(model: str, troubles: list[str]) -> None:
    if troubles:
        checks.warn(
            f"The posterior of {model} may be wrong: {'; '.join(troubles)}. Check the model's "
            "priors and scales against the data, or compare another engine.",
            FitWarning,
        )


def _at_best_mode(fitted: Fitted, blank: Rows, keys: Keys) -> tuple[Fitted, list[str]]:
    """Move to a far better mode, if there is one. It is sought each time the rows double."""
    troubles = []

    def moved(belief: Particles) -> Particles:
        rows = np.asarray(belief.history.counts.sum())
        if rows < 2 * belief.search.rows or belief.coordinates.choices.any():
            return belief
        if belief.program.flat_sites or not belief.search.conflicts(belief.cloud.positions):
            return belief
        belief = belief.replace(search=belief.search._replace(rows=rows))
        rival = jax.device_get(_rival_mode(belief, keys(6, 0)))
        if rival.log_odds > _DECISIVE and not isinstance(belief.engine, SVI):
            return belief.replace(cloud=rival.cloud, demanded=np.asarray(True))
        if rival.log_odds > -_DECISIVE:
            troubles.append("it has another mode, which the draws leave out")
        return belief

    fitted = _each(fitted, moved)
    is_due = any(belief.demanded for belief in _particles(fitted))
    return _refitted(fitted, blank, keys) if is_due else fitted, troubles


def _refitted(fitted: Fitted, blank: Rows, keys: Keys) -> Fitted:
    """Refit the beliefs that demand it."""
    refitted = _after(fitted, keys(5, 0), blank)
    return _each(refitted, lambda belief: belief.replace(demanded=np.asarray(False)))


def _after(fitted: Fitted, key: np.ndarray, rows: Rows) -> Fitted:
    """One update, and any refit that it makes due."""
    deferring = _each(fitted, partial(steering.deferring, new_rows=int(rows.valid.sum())))
    updated = _checked(lanes.jit(_updated, effort="some")(deferring, key, rows))
    return _each(updated, partial(steering.caught_up, key=key))


def _troubles(fitted: Fitted) -> list[str]:
    """What went wrong in the refits that have just been made."""
    fresh = [belief for belief in _particles(fitted) if belief.pending == 0]
    return [text for b in fresh for name, text in b.engine.troubles.items() if b.latest[name]]


def _each(fitted: Fitted, change: Callable[[Particles], Particles]) -> Fitted:
    def is_belief(node: Any) -> bool:
        return isinstance(node, Particles)

    return jax.tree.map(lambda n: change(n) if is_belief(n) else n, fitted, is_leaf=is_belief)


def _checked(fitted: Fitted) -> Fitted:
    """It as NumPy arrays, which keep their precision outside 64-bit mode."""
    fitted = jax.device_get(fitted)
    check_densities(broken_densities(fitted))
    return fitted


@partial(lanes.jit, effort="some")
def _reset(fitted: Fitted, key: jax.Array) -> Fitted:
    return fitted.reset(threefry.wrap(key))


def _updated(fitted: Fitted, key: jax.Array, rows: Rows) -> Fitted:
    return fitted.update(threefry.wrap(key), rows)


@partial(lanes.jit, effort="some")
def _rival_mode(belief: Particles, key: jax.Array) -> modes.Rival:
    return modes.rival_mode(threefry.wrap(key), belief.target, belief.cloud)
