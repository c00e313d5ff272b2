"""Look for a better mode where the data conflict with the prior.

Samplers that start from the prior can settle for "the noise is huge" when "the means are far out"
fits far better. Coming from the likelihood's side finds the other answer.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesbandit import random
from bayesbandit.inference.engine import Cloud, centred, non_centred
from bayesbandit.inference.laplace import find_mode
from bayesbandit.inference.target import Target
from bayesbandit.tracing.coordinates import Frame

_CONFLICT = 3.0  # prior standard deviations
_MOST_LATENTS = 500
_LIKELIHOOD_POWER = 1e4
_DISTINCT = 5.0  # posterior standard deviations


class Rival(NamedTuple):
    """Draws around another mode, and its log odds against the known one: -inf if there is none."""

    cloud: Cloud
    log_odds: Array


class ModeSearch(NamedTuple):
    """The `quantiles` of the prior's draws, and the number of rows at the last search."""

    prior: np.ndarray
    rows: np.ndarray

    def conflicts(self, positions: Array) -> bool:
        """Whether any latent has moved far into its prior's tail, given draws `[D, P]`."""
        low, middle, high = self.prior
        moved = np.abs(np.median(positions, axis=1) - middle)
        return len(moved) <= _MOST_LATENTS and bool((moved > _CONFLICT * (high - low) / 2).any())


def quantiles(positions: Array) -> np.ndarray:
    """The median of draws `[D, P]`, and about one sd either side."""
    return np.quantile(positions, [0.16, 0.5, 0.84], axis=1)


def rival_mode(key: Array, target: Target, cloud: Cloud) -> Rival:
    """Compare the cloud's mode with the one nearest the likelihood's peak, by Laplace's method."""
    coordinates, frame = target.coordinates, Frame.non_centred(target.coordinates.size)

    def climb(start: Array, power: Array) -> tuple[Array, tuple[Array, ...]]:
        found = find_mode(target._replace(weights=power * target.weights), start)
        log_mass = (
            target.value_and_grad(found.position, frame)[0] + jnp.linalg.slogdet(found.root)[1]
        )
        return found.position, (
            found.position,
            found.root,
            jnp.where(found.converged, log_mass, jnp.nan),
        )

    start = jnp.median(non_centred(coordinates, cloud.positions), axis=1)
    modes, roots, log_masses = lax.scan(climb, start, jnp.array([1, _LIKELIHOOD_POWER, 1]))[1]
    apart = jnp.linalg.norm(jnp.linalg.solve(roots[2], modes[0] - modes[2])) > _DISTINCT
    # The cloud may already cover both, as it does the two ends of a curved ridge.
    draws = centred(
        coordinates, modes[2][:, None] + roots[2] @ random.normal(key, cloud.positions.shape)
    )
    middle = jnp.median(draws, axis=1)
    unseen = ((middle < cloud.positions.min(axis=1)) | (middle > cloud.positions.max(axis=1))).any()
    log_odds = jnp.nan_to_num(log_masses[2] - log_masses[0], nan=-jnp.inf)
    return Rival(Cloud.even(draws), jnp.where(apart & unseen, log_odds, -jnp.inf))
