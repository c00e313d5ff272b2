"""Decide whether float32 gives the same answers as float64 on a problem."""

from typing import Any

import jax
import numpy as np

from bayesbandit.core import Problem

_EXACT_COUNTS = 2**24
# Summing n rewards in float32 errs by about 2e-8 * n * signal_to_noise standard errors.
_SAFE_SUMS = 2**21
_SAFE_DENSITIES = 2**16  # rows whose summed log density is still good to about 0.01
_SMALLEST, _LARGEST = 1e-12, 1e5


def needs_float64(problem: Problem, rounds: int, components: Any, iterative: bool) -> bool:
    """True if counts or sums would lose digits that matter, or if any parameter is extreme."""
    rows = rounds * problem.space.slots
    most = _SAFE_DENSITIES if iterative else _EXACT_COUNTS
    if rows > most or max(rows, 1000) * problem.signal_to_noise > _SAFE_SUMS:
        return True
    for leaf in jax.tree.leaves(components):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "fi":
            size = np.abs(leaf[np.isfinite(leaf) & (leaf != 0)])
            largest = _LARGEST if leaf.dtype.kind == "f" else np.iinfo(np.int32).max
            if size.size and (size.max() > largest or size.min() < _SMALLEST):
                return True
    return False
