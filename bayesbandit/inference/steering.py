"""Drive a refit on real data from Python, so that it shows progress and can be interrupted."""

from contextlib import closing
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from bayesbandit.backend import lanes, threefry
from bayesbandit.backend.progress import Progress
from bayesbandit.inference import automatic
from bayesbandit.inference.engine import Fit
from bayesbandit.inference.particles import Particles


def deferring(belief: Particles, new_rows: int) -> Particles:
    """The belief, set to leave its next refit to `caught_up`."""
    is_hopeless = automatic.is_hopeless(belief, new_rows)
    return belief.replace(deferral="unweighed" if is_hopeless else "weighed")


def caught_up(belief: Particles, key: np.ndarray) -> Particles:
    """The belief after any refit that its last update deferred."""
    plain = belief.replace(deferral=None, unabsorbed=None)
    if not belief.demanded:
        return plain
    # Rows that looked too many to weigh may have turned out to be repeats.
    needs_chains = belief.deferral == "unweighed" or automatic.why_chains(plain)
    fit = automatic.by_chains(plain, key) if needs_chains else _steered(belief, key)
    refitted = plain.replace(
        cloud=fit.cloud,
        state=fit.state,
        latest=fit.troubles,
        counts=jax.tree.map(np.asarray, belief.counts_after(fit.troubles)),
        pending=np.zeros(()),
        demanded=np.asarray(False),
    )
    if belief.kept is None:
        return refitted
    return refitted.replace(evidence=np.asarray(lanes.jit(Particles.row_evidence)(refitted)))


def _steered(belief: Particles, key: np.ndarray) -> Fit:
    held, percent = jax.device_put(belief), 0
    with closing(Progress(None, "Fitting", 100, lambda: percent)) as bar:
        state, is_unfinished = _first(held, key)
        while is_unfinished:
            state, is_unfinished, share = _step(held, key, state)
            percent = max(percent, int(1 + 98 * float(share)))
            bar.refresh()
        return jax.device_get(_result(held, key, state))


def _typed(state: Any) -> Any:
    """Weak types would make the second step compile again."""
    leaves = jax.tree.map(jax.numpy.asarray, state)
    return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype) if leaf.weak_type else leaf, leaves)


@partial(lanes.jit, effort="some")
def _first(belief: Particles, key: Array) -> tuple[Any, Array]:
    refit = belief.deferred_refit(threefry.wrap(key))
    return _typed(refit.first), refit.is_unfinished(refit.first)


@lanes.jit
def _step(belief: Particles, key: Array, state: Any) -> tuple[Any, Array, Array]:
    refit = belief.deferred_refit(threefry.wrap(key))
    state = refit.step(state)
    return _typed(state), refit.is_unfinished(state), refit.progress(state)


@partial(lanes.jit, effort="some")
def _result(belief: Particles, key: Array, state: Any) -> Fit:
    return belief.deferred_refit(threefry.wrap(key)).result(state)
