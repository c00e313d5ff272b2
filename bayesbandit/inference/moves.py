"""Hamiltonian moves for a whole cloud, tuned from the cloud itself."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesbandit import random
from bayesbandit.backend.lanes import over_particles
from bayesbandit.inference.engine import Cloud
from bayesbandit.inference.target import Target
from bayesbandit.tracing.coordinates import Frame

_DURATION = 1.6  # about a quarter turn, after which a Gaussian's draw is independent
_MOST_STEPS, _MOST_MOVES = 256, 10
_ACCEPTANCE = 0.75
_PARTICLES_PER_DENSE_AXIS = 8


class Moved(NamedTuple):
    """Particles after their moves, and whether they forgot where they started."""

    positions: Array
    step_size: Array
    mixed: Array


class Evaluated(NamedTuple):
    """Positions, with the log density and its gradient at each."""

    position: Array
    density: Array
    gradient: Array


class _Progress(NamedTuple):
    """The state of the loop over moves."""

    particles: Evaluated
    step_size: Array
    moves: Array
    mixed: Array


def rejuvenate(
    key: Array, target: Target, cloud: Cloud, step_size: Array, correlation: float, careful: Array
) -> Moved:
    """Resample, then move until no coordinate keeps more than `correlation` with its start.

    If `careful`, steps are halved and may not grow again, to free particles stuck in a tight
    region.
    """
    step_size = jnp.where(careful, step_size / 2, step_size)
    longest = jnp.where(careful, step_size, _DURATION / 2)
    coordinates, (pick_key, move_key) = target.coordinates, random.split(key)
    positions = cloud.positions[:, cloud.resampled(pick_key)]
    frame = fitted_frame(target, positions)
    start = over_particles(lambda position: coordinates.at(position, frame).framed, positions)
    root, choices = _covariance_root(start), coordinates.choices
    noise = 2 / jnp.sqrt(start.shape[1])

    def evaluate(position: Array) -> Evaluated:
        density, gradient = over_particles(lambda p: target.value_and_grad(p, frame), position)
        return Evaluated(position, density, _times(root.T, gradient))

    def move(progress: _Progress) -> _Progress:
        # Move 0 goes nowhere: it fills in the densities, so that `evaluate` is compiled only once.
        real, before = progress.moves > 0, progress.particles
        steps = jnp.clip(jnp.round(_DURATION / progress.step_size), 1, _MOST_STEPS).astype("int32")
        after, chances = hamiltonian(
            jax.random.fold_in(move_key, progress.moves),
            evaluate,
            partial(_times, root),
            before,
            progress.step_size * real,
            jnp.where(real, steps, 1),
            choices,
        )
        acceptance = chances.mean()
        change = jnp.where(acceptance < 0.1, 0.25, jnp.exp(1.5 * (acceptance - _ACCEPTANCE)))
        drift = jnp.abs((after.position - before.position).mean(axis=1)) / after.position.std(
            axis=1
        )
        memory, smooth = _correlation(start, after.position), choices.argmin()
        is_stuck = (after.position[smooth] == start[smooth]) & (choices[smooth] == 0)
        if choices.any():  # all particles may agree on a discrete value
            drift, memory = (
                jnp.where((choices > 0) & ~jnp.isfinite(v), 0, v) for v in (drift, memory)
            )
        mixed = (
            real
            & (memory.max() < correlation + noise)
            & (drift.max() < 0.1 + 2 * noise)
            & (is_stuck.mean() < correlation / 2)
        )
        next_size = jnp.clip(progress.step_size * jnp.where(real, change, 1), 1e-6, longest)
        return _Progress(after, next_size, progress.moves + 1, mixed)

    unknown = Evaluated(start, jnp.full(start.shape[1], -jnp.inf), jnp.zeros_like(start))
    last = lax.while_loop(
        lambda progress: ~progress.mixed & (progress.moves <= _MOST_MOVES),
        move,
        _Progress(unknown, step_size, jnp.zeros((), "int32"), jnp.asarray(False)),
    )
    framed = last.particles.position
    positions = over_particles(lambda p: coordinates.at_framed(p, frame).position, framed)
    return Moved(positions, last.step_size, last.mixed)


def hamiltonian(
    key: Array,
    evaluate: Callable[[Array], Evaluated],
    velocity: Callable[[Array], Array],
    start: Evaluated,
    step_size: Array,
    steps: Array,
    choices: np.ndarray,
) -> tuple[Evaluated, Array]:
    """One Metropolis-adjusted trajectory for each particle, and its chance of being accepted.

    Entries that have `choices` stay as they are, and then get a Metropolis step each.
    """
    momentum_key, size_key, accept_key = random.split(key, 3)
    momentum = random.normal(momentum_key, start.position.shape)
    # Sizes vary, mostly a little but sometimes a lot, to free particles in tight corners.
    jitter = random.uniform(size_key, start.density.shape)
    size = step_size * jnp.where(jitter < 0.1, (10 * jitter) ** 2 * 0.7, 0.6 + 0.8 * jitter)

    def leap(_: int, state: tuple[Evaluated, Array]) -> tuple[Evaluated, Array]:
        particles, momentum = state
        momentum = momentum + size / 2 * particles.gradient
        shift = size * velocity(momentum)
        shift = jnp.where(choices[:, None] > 0, 0, shift) if choices.any() else shift
        particles = evaluate(particles.position + shift)
        return particles, momentum + size / 2 * particles.gradient

    end, last_momentum = lax.fori_loop(0, steps, leap, (start, momentum))
    kinetic = (momentum**2 - last_momentum**2).sum(axis=0) / 2
    gain = end.density - start.density + kinetic
    chance = jnp.where(
        jnp.isfinite(end.density) & ~jnp.isnan(gain), jnp.exp(jnp.minimum(gain, 0)), 0
    )
    accepted = random.uniform(accept_key, chance.shape) < chance
    end = _where(accepted, end, start)
    if choices.any():
        end = _swept(jax.random.fold_in(key, 3), evaluate, end, choices, jnp.any(step_size > 0))
    return end, chance


def _swept(
    key: Array,
    evaluate: Callable[[Array], Evaluated],
    start: Evaluated,
    choices: np.ndarray,
    is_wanted: Array,
) -> Evaluated:
    """Offer each discrete entry in turn another value: a neighbour, or any other."""
    entries = np.flatnonzero(choices).astype("int32")

    def offer(number: Array, old: Evaluated) -> Evaluated:
        entry, count = jnp.asarray(entries)[number], jnp.asarray(choices[entries], float)[number]
        kind, far, level = random.uniform(jax.random.fold_in(key, number), (3, old.density.size))
        hop = jnp.where(kind < 0.5, jnp.sign(far - 0.5), jnp.ceil(far * (count - 1)))
        new = evaluate(old.position.at[entry].set((old.position[entry] + hop) % count))
        # Some offers lapse, or an entry that does not matter would only ever alternate.
        is_taken = (jnp.log(level) < new.density - old.density) & (kind % 0.5 < 0.4)
        return _where(is_taken & jnp.isfinite(new.density), new, old)

    return lax.fori_loop(0, entries.size * is_wanted.astype("int32"), offer, start)


def _where(chosen: Array, first: Evaluated, second: Evaluated) -> Evaluated:
    return jax.tree.map(lambda a, b: jnp.where(chosen, a, b), first, second)


def fitted_frame(target: Target, positions: Array) -> Frame:
    """Regress the likelihood's gradient on each coordinate, across the particles."""
    if not target.coordinates.has_hierarchy:
        return Frame.non_centred(len(positions))
    gradient = over_particles(target.likelihood_gradient, positions)
    gradient = jnp.where(jnp.isfinite(gradient), gradient, 0)
    centre = positions.mean(axis=1)
    offsets = positions - centre[:, None]
    precision = -(gradient * offsets).sum(axis=1) / (offsets**2).sum(axis=1)
    informed = jnp.isfinite(precision) & (precision > 0)
    slope = gradient.mean(axis=1) + precision * centre
    return Frame(jnp.where(informed, precision, 0), jnp.where(informed, slope, 0))


def _covariance_root(positions: Array) -> Array:
    """A Cholesky factor `[D, D]`, or standard deviations `[D]` if particles are too few for one."""
    dimension, count = positions.shape
    epsilon = jnp.finfo(positions.dtype).eps
    centre = positions.mean(axis=1, keepdims=True)
    offsets = positions - centre
    sd = jnp.sqrt((offsets**2).mean(axis=1)) + epsilon * (jnp.abs(centre[:, 0]) + epsilon)
    if dimension * _PARTICLES_PER_DENSE_AXIS > count:
        return sd
    scaled = offsets / sd[:, None]
    root = jnp.linalg.cholesky(scaled @ scaled.T / count + 30 * epsilon * jnp.eye(dimension))
    return sd[:, None] * jnp.where(jnp.isfinite(root).all(), root, jnp.eye(dimension))


def _times(root: Array, vectors: Array) -> Array:
    return root[:, None] * vectors if root.ndim == 1 else root @ vectors


def _correlation(first: Array, second: Array) -> Array:
    """Row by row. Taken through tanh, so that a heavy tail's few particles do not decide it."""

    def standard(values: Array) -> Array:
        values = jnp.tanh(
            (values - values.mean(1, keepdims=True)) / (2 * values.std(1, keepdims=True))
        )
        return (values - values.mean(1, keepdims=True)) / values.std(1, keepdims=True)

    return (standard(first) * standard(second)).mean(axis=1)
