"""How many replicates to play side by side. Results never depend on it."""

import math
from typing import NamedTuple

from bayesbandit.backend import lanes, machine, plain
from bayesbandit.simulation.loop import Plan

_CACHE_CELLS, _MOST_LANES, _FEWEST_LANES = 20_480, 2048, 64
_PIECE_CELLS, _BATCH_CELLS = 2**16, 2**24
_ACCELERATOR_SCALE = 512
_VECTOR, _MANY_ARMS, _TINY_CELLS, _MOST_STOPS = 16, 256, 256, 128


class Shape(NamedTuple):
    """One process's share of a study.

    Attributes
    ----------
    width
        About how many numbers a replicate handles in a round.
    stored
        How many numbers it keeps in buffers.
    iterative
        Whether its updates can take a long time.
    """

    replicates: int
    batch: int
    arms: int
    width: int
    stored: int
    iterative: bool


def count_workers(devices: int = 1) -> int:
    """The threads to use: one to feed accelerators, or enough for every core. Each feeds all the
    `devices`.
    """
    if not lanes.on_cpu() or plain.is_on():  # only `lanes` keeps threads from hanging LAPACK
        return 1
    return max(1, machine.cores() // devices)


def make_plan(shape: Shape, hands: int, log: bool, float64: bool) -> Plan:
    """Size blocks to suit the device, and to keep all `hands` busy: each worker on each device."""
    replicates, batch, arms, width, stored, iterative = shape
    scale = 1 if lanes.on_cpu() else _ACCELERATOR_SCALE
    most = scale * min(max(_CACHE_CELLS // width, _FEWEST_LANES), _MOST_LANES)
    room = _BATCH_CELLS * math.isqrt(scale) // (batch * (width + 4) + stored // 4)
    # On a CPU no replicate should wait for another's refit. An accelerator has cores to spare.
    alone = iterative and scale == 1
    most = 1 if alone else max(1, min(most, room))
    size = math.ceil(replicates / (math.ceil(replicates / most / hands) * hands))
    if size >= _VECTOR:
        size = -(-size // _VECTOR) * _VECTOR
    elif arms >= _MANY_ARMS and scale == 1:
        size = 1  # the arms then fill the vectors, which so few replicates do not
    pieces = math.ceil(batch / max(1, scale * _PIECE_CELLS // (size * width)))
    piece = math.ceil(batch / pieces)
    logged = max(1, _BATCH_CELLS // (size * batch * (width + 4)))
    stops = min(_MOST_STOPS, logged) if log else _MOST_STOPS
    tiny = size * piece * width < _TINY_CELLS and not iterative
    return Plan(size, batch, piece, stops, log, float64, tiny)
