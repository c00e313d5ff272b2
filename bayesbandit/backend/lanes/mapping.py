"""Evaluate a traced function over many lanes at once, one operation at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from bayesbandit.backend import plain
from bayesbandit.backend.lanes import lapack
from bayesbandit.backend.lanes.graph import Operation, bind, evaluate, flatten
from bayesbandit.backend.lanes.operations import apply, apply_shared
from bayesbandit.backend.lanes.values import Lanes, count_lanes, is_lanes, one_lane, spread


def vmap(function: Callable[..., Any]) -> Callable[..., Any]:
    """Map `function` over the `Lanes` among its arguments. Results that vary are `Lanes` too.

    Custom derivative rules do not survive, so take gradients inside `function`.

    Examples
    --------
    >>> vmap(jnp.dot)(Lanes(jnp.array([[1, 2, 3], [4, 5, 6]])), jnp.array([1, 10])).data.tolist()
    [41, 52, 63]
    """

    def mapped(*arguments: Any) -> Any:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*one_lane(arguments))
        leaves = jax.tree.leaves(arguments, is_leaf=is_lanes)
        results = plain.unless_on(
            lambda: _evaluate(closed, leaves), lambda: _by_jax_vmap(function, arguments)
        )
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return mapped


def _by_jax_vmap(function: Callable[..., Any], arguments: tuple[Any, ...]) -> list[Any]:
    """The leaves of the same results, from JAX's public interface alone."""
    leaves, structure = jax.tree.flatten(arguments, is_leaf=is_lanes)
    if (lanes := count_lanes(leaves)) is None:
        return [jnp.asarray(leaf) for leaf in jax.tree.leaves(function(*arguments))]
    varies: list[bool] = []

    @jax.custom_batching.custom_vmap
    def noted(lane: jax.Array, results: list[Any]) -> list[Any]:
        return results

    @noted.def_vmap
    def note(size: int, is_mapped: list[Any], lane: jax.Array, results: list[Any]) -> Any:
        varies[:] = is_mapped[1]
        return results, is_mapped[1]

    def of_lane(lane: jax.Array, own: list[Any]) -> list[Any]:
        whole = [shared if one is None else one for one, shared in zip(own, leaves, strict=True)]
        return noted(lane, jax.tree.leaves(function(*jax.tree.unflatten(structure, whole))))

    own = [leaf.data if is_lanes(leaf) else None for leaf in leaves]
    results = jax.vmap(of_lane, in_axes=-1, out_axes=-1)(jnp.arange(lanes), own)
    return [Lanes(x) if flag else x[..., 0] for x, flag in zip(results, varies, strict=True)]


def _evaluate(closed: Any, arguments: Sequence[Any]) -> list[Any]:
    graph = flatten(closed)
    live = set(graph.inputs)  # the rest are constants, which XLA should be free to fold

    def step(operation: Operation, operands: list[Any]) -> list[Any]:
        equation, inputs, outputs = operation
        if live.intersection(inputs):
            live.update(outputs)
        if equation.primitive.name in _CONTROL_FLOW and not equation.effects:
            results = _CONTROL_FLOW[equation.primitive.name](equation, operands)
        elif lapack.is_risky(equation, operands):
            results = lapack.in_turn(equation, partial(bind, equation), operands)
        elif count_lanes(operands) is None:
            results = apply_shared(equation, operands)
        else:
            results = apply(equation, operands)
        return [
            lax.optimization_barrier(result) if value.stored and value in live else result
            for value, result in zip(outputs, results, strict=True)
        ]

    return evaluate(graph, arguments, step)


def _varying(closed: Any, varies: Sequence[bool]) -> list[bool]:
    """Which outputs depend on the inputs that vary."""
    reached = {v for v, flag in zip(closed.jaxpr.invars, varies, strict=True) if flag}

    def is_reached(atom: Any) -> bool:
        return not hasattr(atom, "val") and atom in reached

    for equation in closed.jaxpr.eqns:
        if any(map(is_reached, equation.invars)):
            reached.update(equation.outvars)
    return [is_reached(atom) for atom in closed.jaxpr.outvars]


def _carried(body: Any, before: list[Any], carry: list[Any], after: list[Any]) -> list[bool]:
    """Which parts of a loop's carry vary at some point."""
    varies = [is_lanes(value) for value in carry]
    while True:
        flags = [*map(is_lanes, before), *varies, *map(is_lanes, after)]
        wider = [old or new for old, new in zip(varies, _varying(body, flags), strict=False)]
        if wider == varies:
            return varies
        varies = wider


def _spread_where(varies: Sequence[bool], values: Sequence[Any], lanes: Any) -> list[Any]:
    return [spread(x, lanes) if flag else x for flag, x in zip(varies, values, strict=True)]


def _select(chosen: Any, first: Sequence[Lanes], second: Sequence[Lanes]) -> list[Lanes]:
    return [Lanes(jnp.where(chosen, a.data, b.data)) for a, b in zip(first, second, strict=True)]


def _cond(equation: Any, operands: list[Any]) -> list[Any]:
    index, *arguments = operands
    branches, lanes = equation.params["branches"], count_lanes(operands)
    each = [_varying(branch, [*map(is_lanes, arguments)]) for branch in branches]
    varies = [is_lanes(index) or any(flags) for flags in zip(*each, strict=True)]

    def taking(branch: Any) -> Callable[[], list[Any]]:
        return lambda: _spread_where(varies, _evaluate(branch, arguments), lanes)

    if not is_lanes(index):
        return lax.switch(index, [taking(branch) for branch in branches])
    # A branch that no lane takes is skipped.
    results = taking(branches[0])()

    def overwrite(chosen: Any, branch: Any, old: list[Any]) -> list[Any]:
        return lax.cond(chosen.any(), lambda: _select(chosen, taking(branch)(), old), lambda: old)

    for number, branch in enumerate(branches[1:], 1):
        results = overwrite(index.data == number, branch, results)
    return results


def _while(equation: Any, operands: list[Any]) -> list[Any]:
    params, lanes = equation.params, count_lanes(operands)
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    test_constants, constants, carry = operands[:first], operands[first:second], operands[second:]
    test, body = params["cond_jaxpr"], params["body_jaxpr"]
    varies = _carried(body, constants, carry, [])
    (uneven,) = _varying(test, [*map(is_lanes, test_constants), *varies])
    varies = [flag or uneven for flag in varies]

    def running(carry: list[Any]) -> Any:
        (going,) = _evaluate(test, [*test_constants, *carry])
        return spread(going, lanes).data if uneven else going

    def step(carry: list[Any]) -> list[Any]:
        stepped = _spread_where(varies, _evaluate(body, [*constants, *carry]), lanes)
        return _select(running(carry), stepped, carry) if uneven else stepped

    return lax.while_loop(lambda c: jnp.any(running(c)), step, _spread_where(varies, carry, lanes))


def _scan(equation: Any, operands: list[Any]) -> list[Any]:
    params, lanes = equation.params, count_lanes(operands)
    body = params["jaxpr"]

    # JAX versions record the layout differently, but scanned arrays always have one more axis.
    def unscanned(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    carried = unscanned(equation.outvars, body.jaxpr.outvars)
    fixed = unscanned(equation.invars, body.jaxpr.invars)
    constants, carry, inputs = (
        operands[: fixed - carried],
        operands[fixed - carried : fixed],
        operands[fixed:],
    )
    varies = _carried(body, constants, carry, inputs)

    def step(carry: list[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
        results = _evaluate(body, [*constants, *carry, *inputs])
        return _spread_where(varies, results[:carried], lanes), results[carried:]

    settings = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, outputs = lax.scan(step, _spread_where(varies, carry, lanes), inputs, **settings)
    return [*carry, *outputs]


_CONTROL_FLOW = {"cond": _cond, "while": _while, "scan": _scan}
