"""Sequential Monte Carlo: temper new rows in, resample, and move with Hamiltonian steps."""

from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax

from bayesbandit import random
from bayesbandit.backend.lanes import over_particles
from bayesbandit.inference import moves
from bayesbandit.inference.engine import (
    Cloud,
    Engine,
    Fit,
    Refit,
    Unabsorbed,
    checked_draws,
    checked_schedule,
)
from bayesbandit.inference.target import Target
from bayesbandit.tracing.coordinates import Coordinates

_MOST_STAGES = 2000
_MOST_RETRIES = 4
_STAGE_SHARE = 0.7  # of `refit_below`: the effective share that one tempering step may fall to


class _Stage(NamedTuple):
    """The state of tempering: a `cloud` that holds the new rows to this `power`."""

    key: Array
    cloud: Cloud
    gain: Array
    power: Array
    step_size: Array
    number: Array
    retries: Array
    mixed: Array

    @property
    def left(self) -> Array:
        return 1 - self.power


class SMC(Engine):
    """Weighted particles that follow the posterior row by row. The default for custom models.

    When the effective sample size falls, new rows are tempered in. After each step the particles
    are resampled, and moved by Hamiltonian Monte Carlo until they forget where they started.

    Parameters
    ----------
    particles
        The default is 2,048 in a fit, and 256 in a simulation.
    refit_below
        The effective sample size, as a share of the particles, that sets off a refit.
    """

    draws: int | None = eqx.field(static=True)
    refit_below: float
    refit_every: int | None = None
    correlation: float = 0.5
    benefits_from_instalments: ClassVar[bool] = True
    troubles: ClassVar[dict[str, str]] = {
        "collapsed": "the particles collapsed, as the data lie very far from the prior",
        "unmixed": "the draws did not mix, which suggests several modes or a narrow ridge",
    }

    def __init__(self, particles: int | None = None, *, refit_below: float = 0.5) -> None:
        self.draws = checked_draws("particles", particles)
        self.refit_below = min(checked_schedule(refit_below, None)[0], 0.999)

    def sized(self, dimension: int, thorough: bool) -> Self:
        usual = 2048 if thorough else 256
        return self.replace(draws=self.draws or usual, correlation=0.3 if thorough else 0.5)

    def start(self, coordinates: Coordinates, key: Array, cloud: Cloud) -> Array:
        return jnp.asarray(coordinates.size**-0.25, float)

    def refit(
        self, key: Array, state: Array, target: Target, cloud: Cloud, news: Unabsorbed
    ) -> Refit:
        def is_thin(stage: _Stage) -> Array:
            return _tempered(stage.cloud, stage.gain, stage.left).effective_share < self.refit_below

        def is_unfinished(stage: _Stage) -> Array:
            restless = ~stage.mixed & (stage.retries < _MOST_RETRIES)
            demanded = news.demanded & ((stage.left > 0) | (stage.number == 0))
            return (is_thin(stage) | restless | demanded) & (stage.number < _MOST_STAGES)

        def advance(stage: _Stage) -> _Stage:
            key, move_key = random.split(stage.key)
            # Particles that have not mixed get more moves before any more of the new rows.
            waits = ~stage.mixed & (stage.retries < _MOST_RETRIES)
            step = jnp.where(waits, 0, _largest_step(stage, _STAGE_SHARE * self.refit_below))
            power = jnp.where(step < stage.left, stage.power + step, 1)
            tempered = target._replace(
                weights=_blend(target.weights, news.target.weights, power),
                factor_weight=_blend(target.factor_weight, news.target.factor_weight, power),
            )
            cloud = _tempered(stage.cloud, stage.gain, step)
            moved = moves.rejuvenate(
                move_key, tempered, cloud, stage.step_size, self.correlation, waits
            )
            gain = lax.cond(
                power < 1,
                lambda: over_particles(lambda p: news.target.evidence(p).sum(), moved.positions),
                lambda: jnp.zeros_like(stage.gain),
            )
            retries = jnp.where(moved.mixed | ((power == 1) & (step > 0)), 0, stage.retries + waits)
            return _Stage(
                key,
                Cloud.even(moved.positions),
                jnp.where(jnp.isnan(gain), -jnp.inf, gain),
                power,
                moved.step_size,
                stage.number + 1,
                retries,
                moved.mixed,
            )

        def result(last: _Stage) -> Fit:
            troubles = {"collapsed": is_thin(last), "unmixed": ~last.mixed}
            return Fit(_tempered(last.cloud, last.gain, last.left), last.step_size, troubles)

        zero = jnp.zeros((), "int32")
        first = _Stage(key, cloud, news.gain, jnp.zeros(()), state, zero, zero, jnp.asarray(True))
        return Refit(first, is_unfinished, advance, result, lambda stage: stage.power**0.25)

    def __repr__(self) -> str:
        return f"SMC(particles={self.draws}, refit_below={self.refit_below})"


def _tempered(cloud: Cloud, gain: Array, power: Array) -> Cloud:
    return cloud.reweighted(jnp.where(power > 0, power * (gain - gain.max()), 0))


def _blend(total: Array, new: Array, power: Array) -> Array:
    return (total - new) + power * new


def _largest_step(stage: _Stage, share: float) -> Array:
    """The largest power of the new rows' likelihood that keeps the effective share, up to all."""

    def keeps(log_fraction: Array) -> Array:
        power = stage.left * jnp.exp(log_fraction)
        return _tempered(stage.cloud, stage.gain, power).effective_share >= share

    def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, width = bracket
        return jnp.where(keeps(low + width), low + width, low), width / 2

    def search() -> Array:
        depth = -jnp.log(jnp.finfo(stage.left.dtype).tiny) * 0.8
        return jnp.exp(lax.fori_loop(0, 14, halve, (-depth, depth / 2))[0])

    return stage.left * lax.cond(keeps(jnp.zeros(())), lambda: jnp.ones(()), search)
