"""The engine behind "auto": SMC, which hands real data's large refits to Hamiltonian chains."""

from typing import Any, Self

import numpy as np

from bayesbandit.backend import lanes
from bayesbandit.inference import chains
from bayesbandit.inference.engine import Cloud, Fit
from bayesbandit.inference.particles import Particles
from bayesbandit.inference.smc import SMC
from bayesbandit.inference.weighted import check_densities

_MANY_LATENTS, _FEW_ROWS, _MANY_ROWS = 100, 64, 1000
_VAGUE = 30  # between the prior's 16% and 84% points, for a logarithm or log-odds
_WILD, _WILD_LOGARITHM = 1e30, 100
_DRAWS, _FEWER_DRAWS, _COSTLY = 2048, 1024, 4000  # fewer beyond this many latents and rows


class Automatic(SMC):
    """SMC that nobody asked for by name."""

    def sized(self, dimension: int, thorough: bool) -> Self:
        sized = SMC.sized(self, dimension, thorough)
        return sized.replace(draws=_FEWER_DRAWS) if dimension > _COSTLY else sized


def why_chains(belief: Particles, new_rows: int = 0) -> str | None:
    """What makes SMC too slow for a belief about real data, if anything does."""
    if not isinstance(belief.engine, Automatic) or belief.search is None:
        return None
    coordinates, rows = belief.coordinates, int(belief.history.filled) + new_rows
    if flat := belief.program.flat_sites:
        return f"SMC cannot start from the flat prior of {flat[0]!r}"
    if coordinates.size > _MANY_LATENTS:
        return f"{coordinates.size:,} latents are too many for SMC"
    if rows > _MANY_ROWS:
        return f"{rows:,} distinct rows are too many for SMC"
    low, _, high = belief.search.prior
    names = coordinates.by_entry([site.name for site in belief.program.latents])
    vague = [name for name in names[high - low > _VAGUE] if name in coordinates.bounded_sites]
    return f"the prior of {str(vague[0])!r} is too vague for SMC" if vague else None


def is_hopeless(belief: Particles, new_rows: int) -> bool:
    """Whether chains will refit it so surely that its draws need not weigh the new rows."""
    has_no_prior = bool(belief.program.flat_sites) and not belief.counts["refits"]
    are_many = new_rows > max(_FEW_ROWS, belief.history.counts.sum())
    return bool(has_no_prior or are_many) and why_chains(belief, new_rows) is not None


def by_chains(belief: Particles, key: np.ndarray) -> Fit:
    """A refit by Hamiltonian chains."""
    is_large = belief.coordinates.size + belief.history.filled > _COSTLY
    draws, is_near = _FEWER_DRAWS if is_large else _DRAWS, bool(belief.counts["refits"])
    try:
        positions, mixed = chains.sample(key, belief.target, belief.cloud.positions, draws, is_near)
    except chains.NoStart:
        check_densities(lanes.jit(Particles.with_faults_marked, effort="some")(belief).broken)
        raise
    if belief.program.flat_sites:
        _check_proper(belief, positions, mixed)
    troubles: Any = {"collapsed": np.asarray(False), "unmixed": np.asarray(not mixed)}
    return Fit(Cloud(positions, np.zeros_like(positions[0])), belief.state, troubles)


def _check_proper(belief: Particles, positions: np.ndarray, mixed: bool) -> None:
    """Under an improper posterior the chains wander for ever, or until a number overflows."""
    program, coordinates = belief.program, belief.coordinates
    names = coordinates.by_entry([site.name for site in program.latents])
    limits = np.where(np.isin(names, [*coordinates.bounded_sites]), _WILD_LOGARITHM, _WILD)
    reach = np.abs(positions).max(axis=1) / limits * np.isin(names, program.flat_sites)
    if not mixed or reach.max() > 1:
        others = set(program.flat_sites) - {names[reach.argmax()]}
        program.require_proper("these rows do not seem to make its posterior proper", others)
