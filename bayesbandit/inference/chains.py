"""Hamiltonian chains for large fits. They tune each other, and Python steers them.

Only single moves are compiled, so a fit can show its progress and be interrupted.
"""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from numpyro.diagnostics import effective_sample_size

from bayesbandit.backend import lanes, machine, plain, threefry
from bayesbandit.backend.progress import Progress
from bayesbandit.core.component import Leaf
from bayesbandit.inference import condensing, moves
from bayesbandit.inference.metric import Metric
from bayesbandit.inference.moves import Evaluated
from bayesbandit.inference.target import Target
from bayesbandit.tracing.coordinates import Coordinates, Frame

_CHAINS, _BLOCK = 16, 8  # a block of chains fills the vectors of one core
_WINDOW = 8  # moves between two tunings
_POINTS = _CHAINS * _WINDOW
_MOST_WINDOWS, _MOST_STEPS, _MOST_GRADIENTS = 50, 256, 50_000
_ACCEPTANCE, _DURATION = 0.8, 1.6
_EFFECTIVE_SHARE = 0.4
_ATTEMPTS, _PATIENCE = 4, 10  # an attempt may take this many times the fewest moves
_SPLIT = 2 * _CHAINS  # effective draws, if chains are in different modes
_CHUNK, _SHORT_CHUNK = 1024, 64
_LARGEST_ERROR = 0.05  # the sd of a stand-in's log density about the true one


class NoStart(ArithmeticError):
    """The density is not finite at any of the draws that were given."""


def sample(
    key: np.ndarray, target: Target, positions: Leaf, draws: int, is_near: bool
) -> tuple[Leaf, bool]:
    """`draws` positions from `target`, and whether they mixed. Call in 64-bit mode.

    The chains start among `positions[D, P]`, which are from the prior unless it `is_near`.
    """
    workers = 1 if plain.is_on() else min(machine.cores(), _CHAINS // _BLOCK)
    with ThreadPoolExecutor(workers, thread_name_prefix="bayesbandit") as pool:
        chains = _Chains(key, target, pool)
        with closing(chains.bar):
            for stand_in in condensing.stand_ins(target):
                with suppress(NoStart):
                    found, mixed = chains.run(stand_in, positions, draws, is_near)
                    if chains.agrees_with(target, found):
                        return found, mixed
            return chains.run(target, positions, draws, is_near)


class _Chains:
    """The chains' `state`, in the coordinates of a `frame`, and how they are tuned to move."""

    def __init__(self, key: np.ndarray, target: Target, pool: ThreadPoolExecutor) -> None:
        self.target, self.pool = target, pool
        self.rng, self.size = np.random.default_rng(key), target.coordinates.size
        self.is_smooth, self.percent = target.coordinates.choices[:, None] == 0, 0
        self.spread = np.sqrt(self.size / 2) + 2  # a little over the log density's sd
        # A chunk costs the same however little of it is filled.
        self.chunk = _CHUNK if target.history.filled > _CHUNK // 2 else _SHORT_CHUNK
        self.bar = Progress(None, "Fitting", 100, lambda: self.percent)
        self.state: Any = None

    def run(
        self, target: Target, positions: np.ndarray, draws: int, is_near: bool
    ) -> tuple[np.ndarray, bool]:
        self.target, self.gradients = jax.device_put(target.padded(_CHUNK)), 0
        zeros: Any = np.zeros(self.size)
        self.frame = Frame(zeros, zeros)
        self.metric = Metric.diagonal(np.ones(self.size))
        self.step_size, self.duration, self.most_steps = self.size**-0.25, _DURATION, _MOST_STEPS
        self.acceptance = _ACCEPTANCE
        self._start(positions, is_near)
        self._warm_up()
        were_split = False
        for attempt in range(_ATTEMPTS):
            # Tuning does nothing for discrete latents, which only need time.
            may_give_up = attempt < _ATTEMPTS - 1 and bool(self.is_smooth.all())
            found, effective = self._draw(draws, may_give_up)
            share, is_split = effective / (_EFFECTIVE_SHARE * draws), effective < _SPLIT
            if share >= 1 or (is_split and were_split) or self.gradients > _MOST_GRADIENTS:
                break
            were_split = is_split
            self._try_harder(found)
        return self._converted(_plain, found), share >= 0.5

    def _try_harder(self, framed: np.ndarray) -> None:
        """Learn from these draws, and take smaller steps and longer moves."""
        self._retune(self._evaluated(framed[:, :: framed.shape[1] // _POINTS]))
        self.acceptance, self.duration = (1 + self.acceptance) / 2, 2 * self.duration
        for _ in range(3 * _WINDOW):
            self._move(True)

    def agrees_with(self, other: Target, positions: np.ndarray) -> bool:
        """Whether another target is this one at these draws. If so, no mean moves by 0.05 sd."""
        framed = self._converted(_framed, positions[:, :: positions.shape[1] // _POINTS])
        own = self._evaluated(framed).density
        self.target = jax.device_put(other.padded(_CHUNK))
        errors = self._evaluated(framed).density - own
        return bool(np.isfinite(errors).all() and errors.std() < _LARGEST_ERROR)

    def _start(self, positions: np.ndarray, is_near: bool) -> None:
        for tried in np.split(positions, positions.shape[1] // _POINTS, axis=1):
            framed = self._converted(_framed, tried)
            points = self._evaluated(framed if is_near else self._with_tamer_points(framed))
            if (is_finite := np.isfinite(points.density)).any():
                break
        else:
            raise NoStart
        # The very best may all lie in one mode, so any that are not lost may be taken.
        wanted = min(max(_CHAINS, (~self._is_lost(points.density)).sum()), is_finite.sum())
        ranks = np.arange(_CHAINS) * wanted // _CHAINS
        self.state = _taken(points, np.argsort(-points.density)[ranks])
        if is_near and is_finite.all():
            self._retune(points)
        else:
            slope = np.abs(self.state.gradient).mean(axis=1)
            self.metric, self.most_steps = Metric.diagonal(1 / np.sqrt(1 + slope)), 8

    def _warm_up(self) -> None:
        """Tune until the chains have stopped climbing, and for one window more."""
        level, calm = -np.inf, 0
        for number in range(_MOST_WINDOWS):
            self.percent = max(self.percent, min(5 * number + 1, 40))
            window: Any = jax.tree.map(
                lambda *each: np.stack(each, axis=-2), *(self._move(True) for _ in range(_WINDOW))
            )
            heights = window.density[_WINDOW // 2 :].mean(axis=0)
            is_lost = self._is_lost(heights)
            rise = window.density[_WINDOW // 2 :].mean() - window.density[: _WINDOW // 2].mean()
            is_calm = max(rise, heights.mean() - level) < self.spread and not is_lost.any()
            calm = calm + 1 if is_calm else 0
            if calm == 3:
                return
            chosen = np.where(
                is_lost, self.rng.choice(np.flatnonzero(~is_lost), _CHAINS), range(_CHAINS)
            )
            self.state, window = _taken(self.state, chosen), _taken(window, chosen)
            if is_calm:
                self._relengthen(window.position)
            else:
                self.step_size = np.sqrt(self.step_size * self.size**-0.25)
            self.most_steps = min(2 * self.most_steps, _MOST_STEPS)
            if calm < 2:
                self._retune(jax.tree.map(lambda each: each.reshape(*each.shape[:-2], -1), window))
            level = self.state.density.mean()

    def _is_lost(self, densities: np.ndarray) -> np.ndarray:
        return densities < densities.max() - 6 * self.spread

    def _draw(self, count: int, may_give_up: bool) -> tuple[np.ndarray, float]:
        """Thin more and more, until even the slowest latent has enough effective draws.

        Returns the draws, in the frame's coordinates, and that number.
        """
        length, kept, stride = count // _CHAINS, [], 1
        for moved in itertools.count(1):
            position = self._move(False).position
            kept += [position] * (moved % stride == 0)
            if moved < length or moved % (stride * length // 4):
                continue
            draws = np.stack([kept[i] for i in np.linspace(0, len(kept) - 1, length, dtype=int)], 1)
            varies = self.is_smooth[:, 0] | (np.ptp(draws, axis=(1, 2)) > 0)
            effective = _least_effective(draws[varies])
            share = effective / (_EFFECTIVE_SHARE * count)
            self.percent = max(self.percent, int(40 + 59 * min(share, 1)))
            is_behind = may_give_up and moved >= 2 * length and share < moved / (_PATIENCE * length)
            if share >= 1 or is_behind or self.gradients > _MOST_GRADIENTS:
                break
            if len(kept) >= 4 * length:
                kept, stride = kept[1::2], 2 * stride
        return draws.swapaxes(1, 2).reshape(self.size, count), effective

    def _move(self, adapts: bool) -> Evaluated:
        steps = int(np.clip(np.ceil(self.duration / self.step_size), 1, self.most_steps))
        self.state, chance = self._travel(self.state, self.step_size, steps)
        self.gradients += steps + int((~self.is_smooth).sum())
        if adapts:
            miss = chance - self.acceptance
            change = (
                0.25 if chance < 0.1 else np.exp(np.clip(miss / (1 - self.acceptance) / 5, -1, 1))
            )
            self.step_size = min(self.step_size * change, _DURATION / 2)
        return self.state

    def _travel(self, points: Any, step_size: float, steps: int) -> tuple[Evaluated, float]:
        """One trajectory from each point, and the mean chance of accepting."""
        count = points.density.size // _BLOCK
        blocks = [_taken(points, slice(i * _BLOCK, (i + 1) * _BLOCK)) for i in range(count)]
        keys = self.rng.integers(2**32, size=(count, 2), dtype="uint32")
        shared = (
            self.chunk,
            self.target,
            self.frame,
            self.metric,
            np.float64(step_size),
            np.int32(steps),
        )

        device = jax.default_device.value

        def run(block: Evaluated, key: np.ndarray) -> Any:
            with lanes.settings(), jax.default_device(device):
                return jax.device_get(_trajectory(*shared, block, key))

        # The first block runs alone, or both threads would compile it.
        first = [] if self.state else [run(blocks[0], keys[0])]
        results = first + list(self.pool.map(run, blocks[len(first) :], keys[len(first) :]))
        ends, chances = jax.tree.map(lambda *each: np.concatenate(each, axis=-1), *results)
        self.bar.refresh()
        return ends, chances.mean()

    def _evaluated(self, framed: np.ndarray) -> Any:
        """Points whose density is not finite get minus infinity."""
        unknown: Any = framed, np.full(framed.shape[1], -np.inf), np.zeros_like(framed)
        return self._travel(Evaluated(*unknown), 0, 1)[0]

    def _retune(self, points: Any) -> None:
        """Fit the frame and the metric to these points."""
        if self.target.coordinates.has_hierarchy:
            own = np.resize(self.state.position.T, (_POINTS, self.size)).T
            positions = self._converted(_plain, np.hstack([points.position, own]))
            self.frame = jax.device_get(_frame(self.target, positions[:, :_POINTS]))
            framed = self._converted(_framed, positions)[:, : _POINTS + _CHAINS]
            both = self._evaluated(framed)
            points, self.state = _taken(both, slice(_POINTS)), _taken(both, slice(_POINTS, None))
        self.metric = Metric.fitted(points.position * self.is_smooth, points.gradient)

    def _relengthen(self, positions: np.ndarray) -> None:
        """Go further while some latent remembers its last value, given `[D, moves, chains]`."""
        jumps = (np.diff(positions, axis=1) ** 2).mean(axis=(1, 2))
        shares = jumps / (2 * positions.var(axis=(1, 2)) + 1e-300)
        correlation = 1 - shares.min(where=self.is_smooth[:, 0], initial=1)
        if correlation > 0.6:
            self.duration = min(self.duration * (2 if correlation < 0.85 else 3), _MOST_STEPS)

    def _with_tamer_points(self, framed: np.ndarray) -> np.ndarray:
        """A vague prior's draws are absurd, so half give way to points near its median or 0."""
        quarter = _POINTS // 4
        low, middle, high = np.quantile(framed, [0.16, 0.5, 0.84], axis=1)[..., None]
        noise = np.minimum((high - low) / 2, 1) * self.rng.uniform(-1, 1, (self.size, 2 * quarter))
        near = middle + noise[:, :quarter], np.maximum(low, 0) + noise[:, quarter:]
        return np.where(self.is_smooth, np.hstack([framed[:, : 2 * quarter], *near]), framed)

    def _converted(self, conversion: Any, vectors: np.ndarray) -> np.ndarray:
        pieces = np.split(vectors, vectors.shape[1] // _POINTS, axis=1)
        return np.hstack([conversion(self.target.coordinates, self.frame, p) for p in pieces])


def _taken(points: Any, chains: Any) -> Any:
    return jax.tree.map(lambda each: each[..., chains], points)


def _least_effective(draws: np.ndarray) -> float:
    """The smallest effective sample size among `[D, draws, chains]`, which allows for disagreement.

    Estimates are noisy, so only the latents that move slowest are looked at.
    """
    standard = np.tanh(
        (draws - np.median(draws, (1, 2))[:, None, None])
        / (2 * draws.std((1, 2))[:, None, None] + 1e-300)
    )
    jumps = (np.diff(standard, axis=1) ** 2).mean(axis=(1, 2)) / (standard.var((1, 2)) + 1e-300)
    with np.errstate(all="ignore"):
        sizes = effective_sample_size(standard[np.argsort(jumps)[:8]].T)
    return float(np.nan_to_num(np.where(sizes < 0, np.inf, sizes)).min(initial=np.inf))


@partial(lanes.jit, static=(0,))
def _trajectory(
    chunk: int,
    target: Target,
    frame: Frame,
    metric: Metric,
    step_size: Array,
    steps: Array,
    start: Evaluated,
    key: Array,
) -> tuple[Evaluated, Array]:
    def evaluate(position: Array) -> Evaluated:
        density, gradient = lanes.over_particles(
            lambda one: target.value_and_grad(one, frame, chunk), position
        )
        return Evaluated(position, density, metric.force(gradient))

    start = start._replace(gradient=metric.force(start.gradient))
    end, chance = moves.hamiltonian(
        threefry.wrap(key),
        evaluate,
        metric.velocity,
        start,
        step_size,
        steps,
        target.coordinates.choices,
    )
    return end._replace(gradient=metric.gradient(end.gradient)), chance


@partial(lanes.jit, effort="some")
def _framed(coordinates: Coordinates, frame: Frame, positions: Array) -> Array:
    return lanes.over_particles(lambda one: coordinates.at(one, frame).framed, positions)


@partial(lanes.jit, effort="some")
def _plain(coordinates: Coordinates, frame: Frame, framed: Array) -> Array:
    return lanes.over_particles(lambda one: coordinates.at_framed(one, frame).position, framed)


_frame = lanes.jit(moves.fitted_frame, effort="some")
