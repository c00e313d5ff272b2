"""A Gaussian at the posterior's mode."""

from functools import partial
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from bayesbandit import random
from bayesbandit.backend.lanes import over_particles
from bayesbandit.inference.engine import (
    Cloud,
    Engine,
    Fit,
    Refit,
    Unabsorbed,
    centred,
    checked_draws,
    checked_schedule,
    likeliest,
    non_centred,
)
from bayesbandit.inference.target import Target
from bayesbandit.tracing.coordinates import Coordinates, Frame

_MOST_STEPS, _MOST_HALVINGS = 500, 40
_LEAST_OVERLAP = 0.2  # a fit reports importance weights whose effective share is below this
_TOLERANCE = 0.01  # the distance left to the mode, in posterior standard deviations


class _Climb(NamedTuple):
    """The state of Newton's method. `root` is that of the covariance at `position`."""

    position: Array
    root: Array
    distance: Array
    is_peak: Array
    steps: Array

    @property
    def converged(self) -> Array:
        return self.is_peak & (self.distance <= _TOLERANCE)


class Laplace(Engine):
    """A Gaussian at the mode, which Newton's method finds, with the Hessian as its precision.

    It works in unconstrained, non-centred coordinates. It is fast, but wrong for skewed posteriors
    and for a hierarchy's scale, so it is never chosen automatically.

    Parameters
    ----------
    draws
        The default is 4,000 in a fit and 256 in a simulation.
    refit_below, refit_every
        As for `NUTS`.
    """

    draws: int | None = eqx.field(static=True)
    refit_below: float
    refit_every: int | None
    least_overlap: float = eqx.field(default=0.0, repr=False)
    troubles: ClassVar[dict[str, str]] = {
        "unconverged": "Newton's method found no mode",
        "not_gaussian": "the posterior is far from Gaussian",
    }

    def __init__(
        self, draws: int | None = None, *, refit_below: float = 0.5, refit_every: int | None = None
    ) -> None:
        self.draws = checked_draws("draws", draws)
        self.refit_below, self.refit_every = checked_schedule(refit_below, refit_every)

    def sized(self, dimension: int, thorough: bool) -> Self:
        return self.replace(
            draws=self.draws or (4000 if thorough else 256), least_overlap=_LEAST_OVERLAP * thorough
        )

    def start(self, coordinates: Coordinates, key: Array, cloud: Cloud) -> None:
        return None

    def refit(
        self, key: Array, state: None, target: Target, cloud: Cloud, news: Unabsorbed
    ) -> Refit:
        coordinates, frame = target.coordinates, Frame.non_centred(target.coordinates.size)
        start = non_centred(coordinates, cloud.positions[:, likeliest(cloud, news, 1)])[:, 0]

        def result(found: _Climb) -> Fit:
            noise = random.normal(key, cloud.positions.shape)
            draws = found.position[:, None] + found.root @ noise
            densities = over_particles(lambda draw: target.value_and_grad(draw, frame)[0], draws)
            misfit = jnp.nan_to_num(densities + (noise**2).sum(axis=0) / 2, nan=-jnp.inf)
            overlap = Cloud.even(draws).reweighted(misfit).effective_share
            troubles = {
                "unconverged": ~found.converged,
                "not_gaussian": overlap < self.least_overlap,
            }
            return Fit(Cloud.even(centred(coordinates, draws)), None, troubles)

        def progress(search: _Climb) -> Array:
            return search.steps / (search.steps + 10)

        return Refit(_foot(start), _is_climbing, partial(_newton_step, target), result, progress)


def find_mode(target: Target, start: Array) -> _Climb:
    """Climb from a non-centred `start`. The result's `root` is that of the covariance there."""
    return lax.while_loop(_is_climbing, partial(_newton_step, target), _foot(start))


def _foot(start: Array) -> _Climb:
    far = jnp.asarray(jnp.inf, float)
    return _Climb(start, jnp.eye(start.size), far, jnp.asarray(False), jnp.int32(0))


def _is_climbing(search: _Climb) -> Array:
    return (search.distance > _TOLERANCE) & (search.steps < _MOST_STEPS)


def _newton_step(target: Target, search: _Climb) -> _Climb:
    def evaluate(position: Array) -> tuple[Array, Array]:
        return target.value_and_grad(position, Frame.non_centred(position.size))

    value, gradient = evaluate(search.position)
    hessian = over_particles(
        lambda axis: jax.jvp(lambda p: evaluate(p)[1], (search.position,), (axis,))[1],
        jnp.eye(gradient.size),
    )
    root, is_peak = _inverse_root(-hessian)
    pull = root.T @ gradient
    distance = jnp.linalg.norm(pull)

    def is_too_far(size: Array) -> Array:
        reached = evaluate(search.position + size * (root @ pull))[0]
        # Close to the mode the gain is below rounding, and the full step is safe.
        fine = (reached >= value) | ((distance < 0.3) & jnp.isfinite(reached))
        return ~fine & (size > 2.0**-_MOST_HALVINGS)

    size = lax.while_loop(is_too_far, lambda size: size / 2, jnp.ones(()))
    return _Climb(search.position + size * (root @ pull), root, distance, is_peak, search.steps + 1)


def _inverse_root(precision: Array) -> tuple[Array, Array]:
    """R with R R' the inverse of `precision`, and whether that is positive definite.

    Elsewhere the eigenvalues' signs are dropped, so that Newton's step still climbs.
    """
    epsilon = jnp.finfo(precision.dtype).eps
    scale = lax.rsqrt(jnp.abs(jnp.diag(precision)) + epsilon**2)
    values, vectors = jnp.linalg.eigh(scale[:, None] * precision * scale)
    return scale[:, None] * vectors * lax.rsqrt(jnp.maximum(jnp.abs(values), epsilon)), values[
        0
    ] > 0
