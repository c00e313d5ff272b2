"""Run blocks of replicates on every core, in calls short enough for Ctrl-C and a progress bar."""

import math
import os
import threading
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax
import numpy as np

from bayesbandit import lanes, threefry
from bayesbandit.beliefs.weighted import density_error
from bayesbandit.core import Environment, Policy, Space
from bayesbandit.simulation import loop
from bayesbandit.simulation.loop import Plan

_CALL_SECONDS = 0.15
_GROWTH = 32  # the most that a call may outgrow the one that was timed
_CACHE_CELLS, _MOST_LANES, _FEWEST_LANES = 10_240, 1024, 64
_PIECE_CELLS, _BATCH_CELLS = 2**16, 2**24
_ACCELERATOR_SCALE = 512
_TINY_CELLS = 256


class SimulationError(ArithmeticError):
    """A simulation met a number that is not finite, or an arm that does not exist."""


def count_workers() -> int:
    """The threads to use: one for each core, or one to feed an accelerator."""
    if jax.default_backend() != "cpu":
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Shape(NamedTuple):
    """A round handles about `width` numbers. `alone` gives each replicate its own block, and
    the environment keeps `stored` numbers for each.
    """

    width: int
    replicates: int
    batch: int
    alone: bool
    stored: int


class Study(NamedTuple):
    """What all policies' runs have in common. `marks` are the rounds to record."""

    environment: Environment
    space: Space
    seed: int
    rounds: int
    replicates: int
    marks: np.ndarray


def make_plan(shape: Shape, workers: int, log: bool, float64: bool) -> Plan:
    """Size blocks to fit the cache and to keep every worker busy."""
    width, replicates, batch, alone, stored = shape
    scale = 1 if jax.default_backend() == "cpu" else _ACCELERATOR_SCALE
    most = scale * min(max(_CACHE_CELLS // width, _FEWEST_LANES), _MOST_LANES)
    most = max(
        1, min(most, _BATCH_CELLS * math.isqrt(scale) // (batch * (width + 4) + stored // 4))
    )
    most = 1 if alone else most
    blocks = math.ceil(replicates / most / workers) * workers
    size = math.ceil(replicates / blocks)
    size = size if size < 16 else -(-size // 16) * 16  # whole SIMD vectors
    pieces = math.ceil(batch / max(1, scale * _PIECE_CELLS // (size * width)))
    stops = max(1, min(128, _BATCH_CELLS // (size * batch * (width + 4)))) if log else 128
    piece = math.ceil(batch / pieces)
    tiny = size * piece * width < _TINY_CELLS and not alone
    return Plan(size, batch, piece, stops, log, float64, tiny)


class Run:
    """One policy's replicates, and the arrays that they fill.

    Attributes
    ----------
    metrics
        Cumulative sums `[marks, replicates]` by name.
    pulls
        `[replicates, arms]`.
    diagnostics
        The policy's, `[replicates]` or `[replicates, arms]` by name.
    rows
        With a log, every row, as `[replicates, rows, ...]`.
    """

    def __init__(self, name: Any, policy: Policy, study: Study, plan: Plan) -> None:
        self.name, self.policy, self.plan = name, policy, plan
        self.environment, self.space, seed, self.rounds, self.replicates, marks = study
        self.seed = threefry.key_words(seed)
        self.marks = -(-marks // plan.batch)
        self.metrics: dict[str, np.ndarray] = {}
        self.diagnostics: dict[str, np.ndarray] = {}
        self.pulls = np.zeros((self.replicates, self.space.arms), np.int64)
        self.rows: Any = None
        self.done = 0
        self._stride = 1
        self._lock = threading.Lock()

    def play_block(self, first: int, cancelled: threading.Event) -> None:
        """Play the replicates from `first` to the end, unless cancelled."""
        plan, step, steps = self.plan, 0, int(self.marks[-1])
        tiny = plan.tiny
        compiled = {
            f: lanes.jit(f, tiny=tiny, static=(0,))
            for f in (loop.draw_instances, loop.begin, loop.advance)
        }
        real = slice(first, min(first + plan.lanes, self.replicates))
        with jax.enable_x64(True):
            instances = compiled[loop.draw_instances](
                plan, self.environment, self.seed, np.int32(first)
            )
        with jax.enable_x64(plan.float64):
            state = compiled[loop.begin](plan, self.policy, self.space, instances)
            while step < steps and not cancelled.is_set():
                stops = self._next_stops(step)
                padded = np.zeros(plan.stops, np.int32)
                padded[: stops.size] = stops
                began = time.perf_counter()
                state, recorded, diagnostics = compiled[loop.advance](
                    plan, state, np.int32(step), padded, np.int32(stops.size), np.int32(self.rounds)
                )
                fault, (totals, rows), diagnostics = self._fetch(
                    (state.fault, recorded, diagnostics), real
                )
                if error := density_error(
                    diagnostics, f" in replicate {first} of policy {self.name!r}"
                ):
                    raise error
                played, step = int(stops[-1]) - step, int(stops[-1])
                self._retime(played, time.perf_counter() - began)
                self._check(fault, {k: v[stops.size - 1] for k, v in totals.items()}, first)
                self._store(real, stops, totals, rows, played)
                for name, values in diagnostics.items():
                    shape = (self.replicates, *values.shape[:-1])
                    self.diagnostics.setdefault(name, np.zeros(shape))[real] = values.T
            self.pulls[real] = self._fetch(state.pulls, real).T

    def _next_stops(self, step: int) -> np.ndarray:
        end = min(step + self._stride, int(self.marks[-1]))
        if self.plan.log:
            return np.arange(step + 1, min(end, step + self.plan.stops) + 1)
        low, high = np.searchsorted(self.marks, [step + 1, end])
        return np.append(self.marks[low:high][: self.plan.stops], end)[: self.plan.stops]

    def _retime(self, steps: int, seconds: float) -> None:
        fitting = steps * _CALL_SECONDS / max(seconds, 1e-9)
        self._stride = max(1, int(min(fitting, max(_GROWTH * steps, self._stride))))

    def _fetch(self, tree: Any, real: slice) -> Any:
        """NumPy arrays with the block's real replicates on the last axis."""
        size = real.stop - real.start

        def fetch(leaf: Any) -> np.ndarray:
            if lanes.is_lanes(leaf):
                return np.asarray(leaf.data)[..., :size]
            return np.broadcast_to(np.asarray(leaf)[..., None], (*leaf.shape, size))

        return jax.tree.map(fetch, tree, is_leaf=lanes.is_lanes)

    def _check(self, fault: np.ndarray, totals: dict[str, np.ndarray], first: int) -> None:
        if fault.min() != loop.NO_FAULT:
            round, kind = divmod(int(fault.min()), 2)
            where = f"in round {round + 1} of replicate {first + fault.argmin()}"
            if kind == loop.BAD_REWARD:
                raise SimulationError(
                    f"The environment gave a reward that is not finite {where}. Check its "
                    "parameters: a very vague prior can draw a mean that overflows."
                )
            raise SimulationError(
                f"Policy {self.name!r} chose no valid arm {where}: a score was NaN, all scores "
                f"were minus infinity, or the arm was outside 0 to {self.space.arms - 1}. Look "
                "for 0 / 0 and inf * 0 on arms without data."
            )
        for name, values in totals.items():
            if not np.isfinite(values).all():
                raise SimulationError(
                    f"The environment's {name} is not finite in replicate "
                    f"{first + np.isfinite(values).argmin()}. Check its expected rewards: a very "
                    "vague prior can draw a mean that overflows."
                )

    def _store(self, real: slice, stops: np.ndarray, totals: Any, rows: Any, played: int) -> None:
        with self._lock:
            self.done += played * (real.stop - real.start)
            if not self.metrics:
                self.metrics = {
                    name: np.empty((self.marks.size, self.replicates)) for name in totals
                }
                self.rows = jax.tree.map(self._empty_log, rows)
        low, high = np.searchsorted(self.marks, [stops[0], stops[-1] + 1])
        wanted = np.searchsorted(stops, self.marks[low:high])
        for name, values in totals.items():
            self.metrics[name][low:high, real] = values[wanted]
        for log, new in zip(jax.tree.leaves(self.rows), jax.tree.leaves(rows), strict=True):
            log[real, stops[0] - 1 : stops[-1]] = np.moveaxis(new[: stops.size], -1, 0)

    def _empty_log(self, leaf: np.ndarray) -> np.ndarray:
        return np.empty((self.replicates, self.marks[-1], *leaf.shape[1:-1]), leaf.dtype)


def play(runs: list[Run], workers: int, progress: bool | None) -> None:
    """Play every block of every run. A failure or Ctrl-C stops them all."""
    cancelled, began, bar = threading.Event(), time.perf_counter(), None
    # Policies take turns, so that they compile side by side and a broken one fails early.
    blocks = sorted(
        ((run, first) for run in runs for first in range(0, run.replicates, run.plan.lanes)),
        key=lambda block: block[1],
    )
    pool = ThreadPoolExecutor(workers, thread_name_prefix="bayesbandit")
    try:
        pending = {pool.submit(run.play_block, first, cancelled) for run, first in blocks}
        while pending:
            finished, pending = wait(pending, timeout=0.2, return_when=FIRST_EXCEPTION)
            for future in finished:
                future.result()
            is_long = time.perf_counter() - began > 3 and any(run.done for run in runs)
            if bar is None and (progress or (progress is None and is_long and pending)):
                bar = _progress_bar(sum(run.replicates * int(run.marks[-1]) for run in runs))
            if bar is not None:
                bar.update(sum(run.done for run in runs) - bar.n)
    finally:
        cancelled.set()
        pool.shutdown(wait=False, cancel_futures=True)
        if bar is not None:
            bar.close()


def _progress_bar(total: int) -> Any:
    from tqdm import tqdm

    return tqdm(total=total, desc="Simulating", bar_format="{l_bar}{bar}| {elapsed}<{remaining}")
