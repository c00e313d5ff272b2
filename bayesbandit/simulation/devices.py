"""Spread replicates over devices and processes. Replicates never talk to each other.

A process's devices play their blocks in step, as one sharded program. Processes play on their own,
and meet only to exchange results.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, PartitionSpec

from bayesbandit.backend import lanes
from bayesbandit.data import checks
from bayesbandit.simulation.loop import Plan

_AXIS = "replicates"


class Devices:
    """The devices of this process that a study uses. Each plays one block at a time."""

    def __init__(self, given: Any, replicates: int) -> None:
        local = jax.local_devices()
        if given is None and (default := jax.default_device.value) is not None:
            given = jax.local_devices(backend=default) if isinstance(default, str) else default
        given = local if given is None else [given] if isinstance(given, jax.Device) else given
        if not isinstance(given, list | tuple) or not given or not all(map(_is_local, given)):
            raise ValueError(
                "devices must list some of jax.local_devices(), such as jax.local_devices()[:2], "
                f"but it is {checks.brief(given)}."
            )
        used = list(dict.fromkeys(given))[:replicates]
        self.first, self.count = used[0], len(used)
        self._mesh = Mesh(used, (_AXIS,), axis_types=(AxisType.Auto,)) if used[1:] else None

    def call(self, function: Callable[..., Any], plan: Plan, own: Any, *shared: Any) -> Any:
        """`function(plan, own, *shared)` on each device, which has its own part of `own`."""
        if self._mesh is None:
            return lanes.jit(function, tiny=plan.tiny, static=(0,))(plan, own, *shared)
        compiled = lanes.jit(sharded, tiny=plan.tiny, static=(0, 1, 2))
        return compiled(function, self._mesh, plan, own, *shared)

    def firsts(self, first: int, plan: Plan) -> np.ndarray:
        """Each device's first replicate."""
        firsts = (first + plan.lanes * np.arange(self.count)).astype(np.int32)
        return firsts[0] if self._mesh is None else firsts

    def fetch(self, tree: Any, plan: Plan, size: int) -> Any:
        """NumPy arrays with the first `size` replicates on the last axis."""

        def fetch(leaf: Any) -> np.ndarray:
            if lanes.is_lanes(leaf):
                array = np.asarray(leaf.data)
            else:
                array = np.asarray(leaf)[..., None].repeat(plan.lanes, axis=-1)
            return (array if self._mesh is None else np.concatenate(array, axis=-1))[..., :size]

        return jax.tree.map(fetch, tree, is_leaf=lanes.is_lanes)


def sharded(function: Callable[..., Any], mesh: Mesh, plan: Plan, own: Any, *shared: Any) -> Any:
    """`own` and the result have a first axis for the devices."""

    def on_one(own: Any, shared: Any) -> Any:
        result = function(plan, jax.tree.map(lambda leaf: leaf[0], own), *shared)
        return jax.tree.map(lambda leaf: jax.numpy.asarray(leaf)[None], result)

    split, whole = PartitionSpec(_AXIS), PartitionSpec()
    return jax.shard_map(
        on_one, mesh=mesh, in_specs=(split, whole), out_specs=split, check_vma=False
    )(own, shared)


def _is_local(device: Any) -> bool:
    return isinstance(device, jax.Device) and device.process_index == device.client.process_index()


def share(replicates: int, process: int | None = None) -> range:
    """A process's replicates. Shares are of one size, so the last may repeat some others."""
    size = -(-replicates // jax.process_count())
    first = min(size * (jax.process_index() if process is None else process), replicates - size)
    return range(first, first + size)


def gathered(own: np.ndarray, replicates: int) -> np.ndarray:
    """Every process's share of an array, whose first axis is the replicates'."""
    if jax.process_count() == 1:
        return own
    whole = np.empty((replicates, *own.shape[1:]), own.dtype)
    for process, part in enumerate(_from_all(own)):
        rows = share(replicates, process)
        whole[rows.start : rows.stop] = part
    return whole


@contextmanager
def together(what: Callable[[], int]) -> Iterator[None]:
    """Check that all processes agree on `what` the study is, and that none fails in this block.

    The others would otherwise wait for a failed one's results for ever.
    """
    if jax.process_count() == 1:
        yield
        return
    study = -1
    try:
        yield
        study = what()
    finally:
        studies = _from_all(np.array(study, np.int64))
    if (studies < 0).any():
        raise RuntimeError(f"The study failed in process {studies.argmin()}, which has the error.")
    if (studies != study).any():
        raise ValueError(
            f"Process {(studies != study).argmax()} ran another study than this one. All must call "
            "simulate with the same arguments, the seed included."
        )


def _from_all(array: np.ndarray) -> np.ndarray:
    from jax.experimental.multihost_utils import process_allgather

    with lanes.settings():
        return np.asarray(process_allgather(array))
