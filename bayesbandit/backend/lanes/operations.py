"""One operation over all lanes, with the lanes' axis kept last."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from bayesbandit.backend.lanes.graph import ELEMENTWISE, REDUCTIONS, bind
from bayesbandit.backend.lanes.values import Lanes, count_lanes, is_lanes, spread

_SHORT_TABLE, _FOLD = 16, 64


def apply_shared(equation: Any, operands: Sequence[Any]) -> list[Any]:
    """Apply an equation to operands without lanes. A long maximum gets lanes of its own."""
    if equation.primitive.name != "reduce_max" or equation.params["axes"] != (0,):
        return bind(equation, *operands)
    values = jnp.asarray(operands[0])
    if values.ndim > 1 or values.size < 4 * _FOLD:
        return bind(equation, values)
    # The second part repeats some of the first, which a maximum does not mind.
    whole = values[: values.size // _FOLD * _FOLD].reshape(-1, _FOLD).max(axis=0)
    return [jnp.maximum(whole, values[-_FOLD:]).max()]


def apply(equation: Any, operands: Sequence[Any]) -> list[Lanes]:
    """Apply an equation to operands of which at least one has lanes."""
    name = equation.primitive.name
    rule = (
        _elementwise if name in ELEMENTWISE else _leading if name in _LEADING else _RULES.get(name)
    )
    results = rule and rule(equation, operands, count_lanes(operands))
    return [Lanes(data) for data in results or _general(equation, operands)]


def _general(equation: Any, operands: Sequence[Any]) -> list[Any]:
    """Leave the operation to `jax.vmap`. XLA cancels many of the transposes that this adds."""
    mapped = jax.vmap(
        lambda *arrays: bind(equation, *arrays),
        in_axes=[-1 if is_lanes(operand) else None for operand in operands],
        out_axes=-1,
    )
    return mapped(*(operand.data if is_lanes(operand) else operand for operand in operands))


def _widened(operand: Any, shape: tuple[int, ...]) -> Any:
    """Broadcast to `shape`, whose last axis is the lanes'."""
    data = operand.data if is_lanes(operand) else operand
    if is_lanes(operand) and data.shape == shape:
        return data
    axes = range(jnp.ndim(data) - is_lanes(operand))
    return lax.broadcast_in_dim(data, shape, [*axes, *[len(shape) - 1] * is_lanes(operand)])


def _elementwise(equation: Any, operands: Sequence[Any], lanes: int) -> list[Any]:
    shape = (*equation.outvars[0].aval.shape, lanes)
    return bind(equation, *(_widened(operand, shape) for operand in operands))


def _leading(equation: Any, operands: Sequence[Any], lanes: int) -> list[Any]:
    """Operations that count axes from the front, and so ignore one more at the back."""
    return bind(equation, *(spread(operand, lanes).data for operand in operands))


def _broadcast(equation: Any, operands: Sequence[Any], lanes: int) -> list[Any]:
    shape, axes = equation.params["shape"], equation.params["broadcast_dimensions"]
    return [lax.broadcast_in_dim(operands[0].data, (*shape, lanes), (*axes, len(shape)))]


def _reshape(equation: Any, operands: Sequence[Any], lanes: int) -> list[Any] | None:
    if equation.params["dimensions"] is not None:
        return None
    return [operands[0].data.reshape(*equation.outvars[0].aval.shape, lanes)]


def _lookup(equation: Any, operands: Sequence[Any], lanes: int) -> list[Any] | None:
    """Read entries of a vector. A short one is selected from, as a gather is not vectorised."""
    table, index = operands[:2]
    shape, params = equation.invars[0].aval.shape, equation.params
    if params["slice_sizes"] != (1,) or not is_lanes(index):
        return None
    if "mode" in params and (
        params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
        or params["dimension_numbers"].start_index_map != (0,)
    ):
        return None
    entries = table.data if is_lanes(table) else jnp.asarray(table)
    index = _wide(index.data.reshape(*equation.outvars[0].aval.shape, lanes))
    if shape[0] > _SHORT_TABLE:
        # In the flat table, which `jax.vmap` would first transpose.
        cell = jnp.clip(index, 0, shape[0] - 1).astype("int32")
        if is_lanes(table):
            cell = cell * lanes + lax.broadcasted_iota(cell.dtype, cell.shape, cell.ndim - 1)
        return [entries.ravel().at[cell].get(mode="promise_in_bounds", wrap_negative_indices=False)]
    result = jnp.broadcast_to(entries[0], index.shape)
    for position in range(1, shape[0]):
        result = jnp.where(index >= position, entries[position], result)
    return [result]


def _wide(index: Any) -> Any:
    """In a narrow type, the table's length would wrap round."""
    return index if index.dtype.itemsize >= 4 else index.astype("int32")


def _slice(equation: Any, operands: Sequence[Any], lanes: int) -> list[Any] | None:
    """At a shared position, a slice simply takes all the lanes."""
    table, *starts = operands
    if count_lanes(starts) is not None:
        return _lookup(equation, operands, lanes)
    sizes = (*equation.params["slice_sizes"], lanes)
    return [lax.dynamic_slice(table.data, (*starts, jnp.zeros_like(starts[0])), sizes)]


def _update_slice(equation: Any, operands: Sequence[Any], lanes: int) -> list[Any] | None:
    """The reverse of `_slice`."""
    table, update, *starts = operands
    if not starts or count_lanes(starts) is not None:
        return None
    table, update = spread(table, lanes).data, spread(update, lanes).data
    return [lax.dynamic_update_slice(table, update, (*starts, jnp.zeros_like(starts[0])))]


def _gather(equation: Any, operands: Sequence[Any], lanes: int) -> list[Any] | None:
    """With shared indices, each slice simply takes all the lanes."""
    if is_lanes(operands[1]):
        return _lookup(equation, operands, lanes)
    numbers, rank = equation.params["dimension_numbers"], equation.outvars[0].aval.ndim
    params = equation.params | {
        "dimension_numbers": numbers._replace(offset_dims=(*numbers.offset_dims, rank)),
        "slice_sizes": (*equation.params["slice_sizes"], lanes),
    }
    return bind(equation.replace(params=params), operands[0].data, operands[1])


def _scatter(equation: Any, operands: Sequence[Any], lanes: int) -> list[Any] | None:
    """The reverse of `_gather`."""
    target, index, updates = operands
    if is_lanes(index):
        return _add_entries(equation, operands, lanes)
    numbers, rank = equation.params["dimension_numbers"], equation.invars[2].aval.ndim
    numbers = numbers._replace(update_window_dims=(*numbers.update_window_dims, rank))
    wider = equation.replace(params=equation.params | {"dimension_numbers": numbers})
    return bind(wider, spread(target, lanes).data, index, spread(updates, lanes).data)


def _add_entries(equation: Any, operands: Sequence[Any], lanes: int) -> list[Any] | None:
    """The reverse of `_lookup`, in the flat table."""
    shape, params = equation.invars[0].aval.shape, equation.params
    if (
        len(shape) != 1
        or params["dimension_numbers"].inserted_window_dims != (0,)
        or params["mode"] == lax.GatherScatterMode.CLIP
        or (shape[0] + 1) * lanes >= 2**31
    ):
        return None
    target, index, updates = (spread(operand, lanes).data for operand in operands)
    index = _wide(index.reshape(updates.shape))
    cell = index.astype("int32") * lanes + lax.broadcasted_iota(
        "int32", index.shape, index.ndim - 1
    )
    cell = jnp.where((index >= 0) & (index < shape[0]), cell, -1).ravel()
    added = target.ravel().at[cell].add(updates.ravel(), mode="drop", wrap_negative_indices=False)
    return [added.reshape(target.shape)]


def _transpose(equation: Any, operands: Sequence[Any], lanes: int) -> list[Any]:
    order = equation.params["permutation"]
    return [lax.transpose(operands[0].data, (*order, len(order)))]


def _pad(equation: Any, operands: Sequence[Any], lanes: int) -> list[Any] | None:
    if is_lanes(operands[1]):
        return None
    return [lax.pad(operands[0].data, operands[1], (*equation.params["padding_config"], (0, 0, 0)))]


_LEADING = REDUCTIONS | {
    "concatenate",
    "cummax",
    "cumsum",
    "optimization_barrier",
    "rev",
    "split",
    "squeeze",
    "stack",
    "unstack",
}
_RULES = {
    "broadcast_in_dim": _broadcast,
    "dynamic_slice": _slice,
    "dynamic_update_slice": _update_slice,
    "gather": _gather,
    "pad": _pad,
    "scatter-add": _scatter,
    "transpose": _transpose,
    "reshape": _reshape,
}
