"""Split a function of latents and rows, so that its work on the latents alone is done once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Literal

from bayesbandit.backend import plain
from bayesbandit.backend.lanes.graph import bind


class Stages(NamedTuple):
    """`function(latents, rows)` is `finish(*start(latents), rows)`.

    `start` gives the values that have a gradient, and then the others.
    """

    start: Callable[[Any], tuple[list[Array], list[Any]]]
    finish: Callable[[list[Array], list[Any], Any], Any]


def stage(function: Callable[[Any, Any], Array], latents: Any, rows: Any) -> Stages:
    """Trace `function` on examples of its arguments, and sort its operations into two stages."""
    closed = jax.make_jaxpr(function)(latents, rows)
    return plain.unless_on(
        lambda: _sorted(closed, latents, rows), lambda: _whole(function, latents)
    )


def _whole(function: Callable[[Any, Any], Array], latents: Any) -> Stages:
    """All the work in the second stage."""
    structure = jax.tree.structure(latents)
    return Stages(
        lambda latents: (jax.tree.leaves(latents), []),
        lambda smooth, _, rows: function(jax.tree.unflatten(structure, smooth), rows),
    )


def _sorted(closed: Any, latents: Any, rows: Any) -> Stages:
    jaxpr, split = closed.jaxpr, len(jax.tree.leaves(latents))
    length = len(jax.tree.leaves(rows)[0])
    moving, per_row = set(jaxpr.invars[:split]), set(jaxpr.invars[split:])
    early, late = [], []
    for equation in _needed(jaxpr):
        operands = _variables(equation.invars)
        # Broadcasting to the rows early would only make the gradient's running sum larger.
        widens = equation.primitive.name == "broadcast_in_dim"
        if per_row.intersection(operands) or (widens and equation.params["shape"][:1] == (length,)):
            per_row.update(equation.outvars)
            late.append(equation)
        else:
            moving.update(equation.outvars if moving.intersection(operands) else ())
            early.append(equation)
    used = _variables([*(atom for equation in late for atom in equation.invars), *jaxpr.outvars])
    passed = [variable for variable in dict.fromkeys(used) if variable not in per_row]
    smooth = [v for v in passed if v in moving and jnp.issubdtype(v.aval.dtype, jnp.floating)]
    others = [variable for variable in passed if variable not in smooth]

    def start(latents: Any) -> tuple[list[Array], list[Any]]:
        inputs = [*jaxpr.constvars, *jaxpr.invars[:split]]
        values = _run(early, inputs, [*closed.consts, *jax.tree.leaves(latents)], smooth + others)
        return values[: len(smooth)], values[len(smooth) :]

    def finish(smooth_values: list[Array], other_values: list[Any], rows: Any) -> Any:
        values = [*smooth_values, *other_values, *jax.tree.leaves(rows)]
        return _run(late, [*smooth, *others, *jaxpr.invars[split:]], values, jaxpr.outvars)[0]

    for equation in early + late:  # so that an unknown JAX fails here, where there is a way round
        equation.primitive.get_bind_params(equation.params)
    return Stages(start, finish)


def _needed(jaxpr: Any) -> list[Any]:
    wanted, kept = set(_variables(jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if wanted.intersection(equation.outvars):
            wanted.update(_variables(equation.invars))
            kept.append(equation)
    return kept[::-1]


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _run(equations: list[Any], inputs: list[Any], values: list[Any], outputs: Any) -> list[Any]:
    known = dict(zip(inputs, values, strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else known[atom]

    for equation in equations:
        with equation.ctx.manager:
            results = bind(equation, *map(read, equation.invars))
        known.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in outputs]
