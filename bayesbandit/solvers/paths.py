"""The longest path through a layered graph. Paths in a DAG and small matchings are all of this."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesbandit import random
from bayesbandit.core import EMPTY

BLOCKED = -1
_MOST_UNROLLED = 12


class Layer(NamedTuple):
    """From each of S states, D moves `[S, D]`: the arm that each takes, and the state it leads to.

    An arm may be `EMPTY`, for a move that scores 0, or `BLOCKED`. Paths start from state 0.
    """

    arm: np.ndarray
    target: np.ndarray


def packed(layers: Sequence[Layer]) -> list[Layer] | Layer:
    """Few layers as they are, and many as one stack, which compiles as a loop."""
    if len(layers) <= _MOST_UNROLLED:
        return list(layers)
    shape = np.max([layer.arm.shape for layer in layers], axis=0)

    def padded(table: np.ndarray, fill: int) -> np.ndarray:
        return np.pad(table, [(0, n) for n in shape - table.shape], constant_values=fill)

    arms, targets = zip(*((padded(a, BLOCKED), padded(t, 0)) for a, t in layers), strict=True)
    return Layer(np.stack(arms), np.stack(targets))


def longest(key: Array, scores: Array, layers: list[Layer] | Layer) -> Array:
    """The arms along the path with the largest total of `scores[K]`, one for each layer."""
    worth = jnp.concatenate([jnp.array([0, -jnp.inf], scores.dtype), scores])

    def back(ahead: Array, layer: Layer) -> tuple[Array, Array]:
        moves = worth[layer.arm - EMPTY] + ahead[layer.target]
        return moves.max(axis=1), moves

    def forward(state: Array, step: tuple[Array, Layer, Array]) -> tuple[Array, Array]:
        number, layer, moves = step
        here = jnp.where(jnp.arange(len(moves))[:, None] == state, moves, -jnp.inf).max(axis=0)
        move = random.argmax(jax.random.fold_in(key, number), here)
        cell = state * moves.shape[1] + jnp.maximum(move, 0)
        arm = jnp.where(move < 0, random.NO_ARM, jnp.ravel(layer.arm)[cell])
        return jnp.ravel(layer.target)[cell].astype("int32"), arm.astype("int32")

    state = jnp.zeros((), "int32")
    if isinstance(layers, Layer):
        ahead = jnp.zeros(layers.arm.shape[1], scores.dtype)
        moves = lax.scan(back, ahead, layers, reverse=True)[1]
        return lax.scan(forward, state, (jnp.arange(len(moves)), layers, moves))[1]
    ahead, tables, arms = jnp.zeros(1, scores.dtype), [], []
    for layer in reversed(layers):
        ahead, moves = back(ahead, layer)
        tables.append(moves)
    for number, layer in enumerate(layers):
        state, arm = forward(state, (jnp.asarray(number), layer, tables.pop()))
        arms.append(arm)
    return jnp.stack(arms)


@lru_cache(maxsize=16)
def matching_layers(
    edges: tuple[tuple[int, int], ...], items: int, pairs: int
) -> list[Layer] | None:
    """A state is the set of items that are paired, and a move pairs the lowest of the rest.

    Each edge has its lower end first. The result is None if `pairs` pairs cannot be made so.
    """
    arm_of = np.full((items, items), BLOCKED, np.int32)
    arm_of[tuple(np.array(edges).T)] = np.arange(len(edges))
    bits, states, layers = 1 << np.arange(items), np.zeros(1, np.int64), []
    for number in range(pairs):
        free = states[:, None] & bits == 0
        lowest = free.argmax(axis=1)
        arms = np.where(free, arm_of[lowest], BLOCKED)
        if not (width := (arms >= 0).sum(axis=1).max()):
            return None
        partners = np.argsort(arms < 0, axis=1, kind="stable")[:, :width]
        arms = np.take_along_axis(arms, partners, axis=1)
        reached = (states | bits[lowest])[:, None] | bits[partners]
        states = np.unique(reached[arms >= 0])
        targets = np.where(arms >= 0, states.searchsorted(reached), 0) * (number < pairs - 1)
        layers.append(Layer(arms, targets.astype(np.int32)))
    return layers


def dag_layers(edges: Sequence[tuple[int, int]], depth: dict[int, int], source: int) -> list[Layer]:
    """`depth` holds the nodes that lead to the target, with the most steps that each can take.

    A move that gets further than one layer waits at its node, by `EMPTY` moves.
    """
    leaving: dict[int, list[tuple[int, int]]] = {node: [] for node in depth}
    for arm, (start, end) in enumerate(edges):
        if start in depth and end in depth:
            leaving[start].append((arm, end))
    nodes, layers = [source], []
    for left in range(depth[source], 0, -1):
        moves = [leaving[node] if depth[node] == left else [(EMPTY, node)] for node in nodes]
        nodes = sorted({end for options in moves for _, end in options})
        state = {node: number for number, node in enumerate(nodes)}
        table = np.full((2, len(moves), max(map(len, moves))), [[[BLOCKED]], [[0]]], np.int32)
        for row, options in enumerate(moves):
            table[:, row, : len(options)] = np.transpose([(a, state[end]) for a, end in options])
        layers.append(Layer(*table))
    return layers


def count_moves(layers: list[Layer] | Layer | None) -> int:
    return sum(np.size(table) for table in jax.tree.leaves(layers)) // 2
