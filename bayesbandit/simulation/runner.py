"""Run blocks of replicates on every core, in calls short enough for Ctrl-C and a progress bar."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing
from typing import Any, NamedTuple

import jax
import numpy as np

from bayesbandit.backend import lanes, threefry
from bayesbandit.backend.progress import Progress
from bayesbandit.core import Environment, Policy, Rows, Space
from bayesbandit.inference.weighted import check_densities
from bayesbandit.simulation import loop
from bayesbandit.simulation.devices import Devices
from bayesbandit.simulation.loop import Plan, State
from bayesbandit.simulation.watching import Watches
from bayesbandit.storage import checkpoints, identity
from bayesbandit.storage.checkpoints import Arrays, Checkpoint

_CALL_SECONDS = 0.15
_GROWTH, _FIRST_GROWTH = 32, 1024  # the most that a call may outgrow the one that was timed


class SimulationError(ArithmeticError):
    """A simulation met a number that is not finite, or an arm that does not exist."""


class Study(NamedTuple):
    """What all policies' runs have in common.

    Attributes
    ----------
    replicates
        Those that this process plays.
    marks
        The rounds to record.
    """

    environment: Environment
    space: Space
    seed: int
    rounds: int
    replicates: range
    marks: np.ndarray
    devices: Devices


class Run:
    """One policy's replicates, and the arrays that they fill.

    Attributes
    ----------
    outputs
        Arrays with a row for each replicate: "pulls" by arm, "metrics/<name>" by mark,
        "diagnostics/<name>", and with a log "rows/<field>" by batch and row.
    """

    def __init__(
        self,
        number: int,
        name: Any,
        policy: Policy,
        watches: Watches | None,
        study: Study,
        plan: Plan,
    ) -> None:
        self.number, self.name, self.policy, self.watches = number, name, policy, watches
        self.study, self.plan = study, plan
        self.outputs: Arrays = {}
        self.checkpoint: Checkpoint | None = None
        self.marks = -(-study.marks // plan.batch)
        self.steps, self.done = int(self.marks[-1]), 0
        self._stride, self._lock = 1, threading.Lock()
        self._finished = np.zeros(len(study.replicates), bool)

    def resume(self, checkpoint: Checkpoint) -> None:
        """Take the finished blocks from `checkpoint`, and save to it from now on."""
        self.checkpoint, own = checkpoint, self.study.replicates
        for block, outputs in checkpoint.finished(self.number):
            if wanted := range(max(block.start, own.start), min(block.stop, own.stop)):
                rows = slice(wanted.start - block.start, wanted.stop - block.start)
                self._put(wanted, {name: values[rows] for name, values in outputs.items()})
                self._finished[self._rows(wanted)] = True

    @property
    def finished_replicates(self) -> int:
        """How many of its first replicates a checkpoint held."""
        return int(np.append(self._finished, False).argmin())

    def blocks(self) -> list[range]:
        """The replicates still to play, in the groups that all devices play at once."""
        own, size = self.study.replicates, self.plan.lanes * self.study.devices.count
        blocks = (own[first : first + size] for first in range(0, len(own), size))
        return [block for block in blocks if not self._finished[self._rows(block)].all()]

    def program(self) -> str:
        """A digest of the traced code and the numbers of one replicate, to tell studies apart."""
        plan = Plan(1, 1, 1, 1, log=False, float64=True, tiny=False)
        parts = self.study.environment, (self.policy, self.study.space, self.watches)

        def play(environment: Environment, others: Any, i: Any, seed: Any) -> Any:
            state = loop.begin(plan, loop.draw_instances(plan, i, environment, seed), *others)
            return loop.advance(plan, state, i, i[None], i, i)

        return identity.code_digest(play, *parts, np.int32(0), np.zeros(2, np.uint32))

    def play_block(self, block: range, should_stop: Callable[[], bool | None]) -> None:
        """Play these replicates to the end, asking `should_stop` between calls."""
        plan, study, devices = self.plan, self.study, self.study.devices
        with jax.default_device(devices.first):
            with lanes.settings():
                firsts, seed = devices.firsts(block.start, plan), threefry.key_words(study.seed)
                instances = devices.call(loop.draw_instances, plan, firsts, study.environment, seed)
            with lanes.settings(plan.float64):
                players = self.policy, study.space, self.watches
                state = devices.call(loop.begin, plan, instances, *players)
                (state, step), saved = self._unpaused(block, state), time.perf_counter()
                is_stopped = should_stop()
                while step < self.steps and not is_stopped:
                    (state, step), is_stopped = self._advance(block, state, step), should_stop()
                    is_due = time.perf_counter() - saved > checkpoints.SAVE_SECONDS
                    if step < self.steps and (is_due or is_stopped):
                        self._save(block, state, step)
                        saved = time.perf_counter()
                if step == self.steps:
                    self._put(block, {"pulls": devices.fetch(state.pulls, plan, len(block)).T})
                    self._save(block, None, step)

    def _advance(self, block: range, state: State, step: int) -> tuple[State, int]:
        plan, devices, stops = self.plan, self.study.devices, self._next_stops(step)
        padded = np.zeros(plan.stops, np.int32)
        padded[: stops.size] = stops
        when = np.int32(step), padded, np.int32(stops.size), np.int32(self.study.rounds)
        began = time.perf_counter()
        state, recorded, diagnostics = devices.call(loop.advance, plan, state, *when)
        fault, (totals, rows), (diagnostics, broken) = devices.fetch(
            (state.fault, recorded, diagnostics), plan, len(block)
        )
        played = int(stops[-1]) - step
        self._retime(played, time.perf_counter() - began)
        where = f" in replicate {block.start} of policy {self.name!r}"
        check_densities(broken, where)
        self._check(fault, {k: v[stops.size - 1] for k, v in totals.items()}, block.start)
        self._store(block, stops, totals, rows)
        self._put(block, {f"diagnostics/{k}": v.T.astype(float) for k, v in diagnostics.items()})
        with self._lock:
            self.done += played * len(block)
        return state, step + played

    def _next_stops(self, step: int) -> np.ndarray:
        end = min(step + self._stride, self.steps)
        if self.plan.log:
            return np.arange(step + 1, min(end, step + self.plan.stops) + 1)
        low, high = np.searchsorted(self.marks, [step + 1, end])
        return np.append(self.marks[low:high][: self.plan.stops], end)[: self.plan.stops]

    def _retime(self, steps: int, seconds: float) -> None:
        fitting = steps * _CALL_SECONDS / max(seconds, 1e-9)
        self._stride = max(1, int(min(fitting, max(_GROWTH * steps, _FIRST_GROWTH, self._stride))))

    def _check(self, fault: np.ndarray, totals: dict[str, np.ndarray], first: int) -> None:
        if fault.min() != loop.NO_FAULT:
            round, kind = divmod(int(fault.min()), len(loop.FAULTS))
            where = f"in round {round + 1} of replicate {first + fault.argmin()}"
            if kind == loop.BAD_FEATURES:
                raise IndexError(
                    f"The features {where} make a model index past the end of an array, under "
                    f"policy {self.name!r}. Give the array more entries, or limit the features."
                )
            if kind == loop.BAD_REWARD:
                raise SimulationError(
                    f"The environment gave a reward that is not finite {where}. Check its "
                    "parameters: a very vague prior can draw a mean that overflows."
                )
            raise SimulationError(
                f"Policy {self.name!r} chose no valid arm {where}: a score was NaN, all scores "
                f"were minus infinity, or the arm was outside 0 to {self.study.space.arms - 1}. "
                "Look for 0 / 0 and inf * 0 on arms without data."
            )
        for name, values in totals.items():
            if not np.isfinite(values).all():
                raise SimulationError(
                    f"The environment's {name} is not finite in replicate "
                    f"{first + np.isfinite(values).argmin()}. Check its expected rewards: a very "
                    "vague prior can draw a mean that overflows."
                )

    def _store(self, block: range, stops: np.ndarray, totals: Arrays, rows: Rows | None) -> None:
        own, (low, high) = self._rows(block), np.searchsorted(self.marks, [stops[0], stops[-1] + 1])
        wanted = np.searchsorted(stops, self.marks[low:high])
        for name, values in totals.items():
            # Stored mark by mark, which is how they arrive.
            output = self._output(f"metrics/{name}", self.marks.shape, values.dtype, "F")
            output[own, low:high] = values[wanted].T
        for path, values in jax.tree.leaves_with_path(rows):
            name = "rows/" + jax.tree_util.keystr(path, simple=True, separator="/")
            output = self._output(name, (self.steps, *values.shape[1:-1]), values.dtype)
            output[own, stops[0] - 1 : stops[-1]] = np.moveaxis(values[: stops.size], -1, 0)

    def _put(self, block: range, outputs: Arrays) -> None:
        for name, values in outputs.items():
            dtype = np.int64 if name == "pulls" else values.dtype
            self._output(name, values.shape[1:], dtype)[self._rows(block)] = values

    def _output(
        self, name: str, shape: tuple[int, ...], dtype: Any, order: Any = "C"
    ) -> np.ndarray:
        with self._lock:
            if name not in self.outputs:
                self.outputs[name] = np.zeros((len(self.study.replicates), *shape), dtype, order)
            return self.outputs[name]

    def _rows(self, block: range) -> slice:
        return slice(
            block.start - self.study.replicates.start, block.stop - self.study.replicates.start
        )

    def _save(self, block: range, state: State | None, step: int) -> None:
        if self.checkpoint is None:
            return
        with self._lock:
            outputs = {name: values[self._rows(block)] for name, values in self.outputs.items()}
        paused = state and {
            **{f"state/{i}": identity.plain(x) for i, x in enumerate(jax.tree.leaves(state))},
            "state/step": np.array(step),
            "state/layout": np.array(self._layout),
        }
        self.checkpoint.save(self.number, block, outputs, paused)

    def _unpaused(self, block: range, state: State) -> tuple[State, int]:
        """The block as it was last saved, if it was, and in a form that still fits."""
        saved = self.checkpoint and self.checkpoint.paused(self.number, block)
        if not saved or saved["state/layout"] != self._layout:
            return state, 0
        leaves, structure = jax.tree.flatten(state)
        leaves = [checkpoints.restored(like, saved[f"state/{i}"]) for i, like in enumerate(leaves)]
        self._put(block, {k: v for k, v in saved.items() if not k.startswith("state/")})
        with self._lock:
            self.done += int(saved["state/step"]) * len(block)
        return jax.tree.unflatten(structure, leaves), int(saved["state/step"])

    @property
    def _layout(self) -> str:
        return f"{identity.build()}, {self.study.devices.count} x {self.plan.lanes} replicates"


def play(runs: list[Run], workers: int, progress: bool | None) -> None:
    """Play every block of every run. A failure or Ctrl-C stops them all."""
    # Policies take turns, so that they compile side by side and a broken one fails early.
    blocks = sorted(
        ((run, block) for run in runs for block in run.blocks()), key=lambda pair: pair[1].start
    )
    total, saves = sum(len(block) * run.steps for run, block in blocks), bool(runs[0].checkpoint)
    bar = Progress(progress, "Simulating", total, lambda: sum(run.done for run in runs))
    with closing(bar):
        if len(blocks) == 1 and not saves:  # a thread would double a small study's time
            blocks[0][0].play_block(blocks[0][1], bar.refresh)
            return
        cancelled = threading.Event()
        pool = ThreadPoolExecutor(workers, thread_name_prefix="bayesbandit")
        try:
            pending = {
                pool.submit(run.play_block, block, cancelled.is_set) for run, block in blocks
            }
            while pending:
                finished, pending = wait(pending, timeout=0.2, return_when=FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                bar.refresh()
        finally:
            cancelled.set()
            pool.shutdown(wait=saves, cancel_futures=True)
