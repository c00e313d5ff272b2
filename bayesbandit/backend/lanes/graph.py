"""Flatten a jaxpr into one list of operations, and mark where XLA must stop fusing them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn as Equation
from jax.extend.core import Literal

from bayesbandit.backend import threefry

CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
"""Primitives that only call a jaxpr, and the parameter that holds it."""

ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp
    convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt
    integer_pow is_finite le lgamma log log1p logistic lt max min mul ne neg not or population_count
    pow rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign
    sin sinh sqrt square stop_gradient sub tan tanh xor""".split()
)
REDUCTIONS = frozenset(
    """reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum argmax argmin""".split()
)
LOOKUPS = frozenset({"dynamic_slice", "gather"})  # in their first operand
_RESHAPES = frozenset({"broadcast_in_dim", "reshape", "squeeze"})


@dataclass(eq=False)
class Value:
    """An array in the graph.

    A `stored` value is computed once and written to memory. Otherwise XLA would recompute it for
    every element that it is broadcast to, or fuse it into a reduction, where it turns scalar.
    """

    aval: Any
    constant: Any = None
    stored: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.aval.shape)


class Operation(NamedTuple):
    """One primitive, with the values that it reads and makes."""

    equation: Equation
    inputs: list[Value]
    outputs: list[Value]


class Graph(NamedTuple):
    """A function's operations, in an order in which they can run."""

    inputs: list[Value]
    operations: list[Operation]
    outputs: list[Value]


def flatten(closed: Any) -> Graph:
    """Inline the calls of a closed jaxpr, and drop what its outputs do not need."""
    inputs = [Value(variable.aval) for variable in closed.jaxpr.invars]
    operations: list[Operation] = []
    outputs = _inline(closed, inputs, operations)
    needed, kept = set(outputs), []
    for operation in reversed(operations):
        if operation.equation.effects or needed.intersection(operation.outputs):
            needed.update(operation.inputs)
            _mark_stored(operation)
            kept.append(operation)
    return Graph(inputs, kept[::-1], outputs)


def bind(equation: Any, *operands: Any) -> list[Any]:
    """Apply an equation's primitive as it is."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def evaluate(
    graph: Graph, inputs: Sequence[Any], apply: Callable[[Operation, list[Any]], list[Any]]
) -> list[Any]:
    """The graph's outputs, with `apply(operation, operands)` doing each step."""
    known = dict(zip(graph.inputs, inputs, strict=True))
    for operation in graph.operations:
        with operation.equation.ctx.manager:
            results = apply(operation, [known.get(v, v.constant) for v in operation.inputs])
        known.update(zip(operation.outputs, results, strict=True))
    return [
        known[value] if value in known else jax.numpy.asarray(value.constant, value.aval.dtype)
        for value in graph.outputs
    ]


def _inline(closed: Any, inputs: Sequence[Value], operations: list[Operation]) -> list[Value]:
    jaxpr = closed.jaxpr
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, constant in zip(jaxpr.constvars, closed.consts, strict=True):
        values[variable] = Value(variable.aval, constant)

    def read(atom: Any) -> Value:
        return Value(atom.aval, atom.val) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        operands = [read(atom) for atom in equation.invars]
        if CALLS.get(equation.primitive.name) in equation.params:
            results = _inline(equation.params[CALLS[equation.primitive.name]], operands, operations)
        elif unrolled := _unrolled(equation):
            avals = (jax.ShapeDtypeStruct(value.aval.shape, value.aval.dtype) for value in operands)
            results = _inline(jax.make_jaxpr(unrolled)(*avals), operands, operations)
        else:
            results = [Value(variable.aval) for variable in equation.outvars]
            operations.append(Operation(equation, operands, results))
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _unrolled(equation: Any) -> Callable[..., jax.Array] | None:
    """The fusable equivalent of one of `jax.random`'s operations on a single Threefry key."""
    name, params = equation.primitive.name, equation.params
    if (
        name not in ("random_fold_in", "random_split", "random_bits")
        or str(equation.invars[0].aval.dtype) != "key<fry>"
        or any(atom.aval.shape for atom in equation.invars)
        or not jax.threefry_partitionable.value
    ):
        return None
    if name == "random_fold_in":
        return threefry.fold_in
    if name == "random_split":
        return lambda key: threefry.split(key, params["shape"])
    if params["bit_width"] == 32 and params.get("num_streams", 1) == 1:
        return lambda key: jax.lax.bitwise_xor(*threefry.words(key, params["shape"]))
    return None


def _mark_stored(operation: Operation) -> None:
    """Called on consumers before producers, so a mark can move up through reshapes."""
    name = operation.equation.primitive.name
    if name in REDUCTIONS:
        operation.inputs[0].stored = True
    elif name in LOOKUPS:
        operation.inputs[1].stored = operation.outputs[0].stored = True
    elif name in ELEMENTWISE or name in _RESHAPES:
        result = operation.outputs[0]
        for operand in operation.inputs:
            operand.stored |= operand.size < result.size
        if name in _RESHAPES and result.stored:
            result.stored, operation.inputs[0].stored = False, True
