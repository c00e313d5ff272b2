"""Censor drawn rewards where the model says that they would be.

NumPyro's censored distributions draw uncensored values, as they are told only which rows are cut.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from bayesbandit.backend.lanes import graph
from bayesbandit.tracing import distributions

_ONE_SIDED = dist.LeftCensoredDistribution, dist.RightCensoredDistribution
_FAMILIES = (*_ONE_SIDED, dist.IntervalCensoredDistribution)

_COPIES = ("convert_element_type", "broadcast_in_dim", "copy")
_MIRRORED = {"ge": "le", "gt": "lt", "le": "ge", "lt": "gt", "eq": "eq"}


def is_censored(distribution: Any) -> bool:
    return isinstance(distributions.unwrapped(distribution, masks=True), _FAMILIES)


def censored(distribution_given: Callable[[Array], Any], drawn: Array) -> Array | None:
    """Rewards `[N]` as they would be recorded; or None unless the flag of a one-sided censored
    distribution compares the reward with a limit.
    """
    found = []

    def flags(reward: Array) -> list[Array]:
        found.append(distributions.unwrapped(distribution_given(reward), masks=True))
        return [jnp.asarray(found[0].censored)] if isinstance(found[0], _ONE_SIDED) else []

    flat = graph.flatten(jax.make_jaxpr(flags)(drawn))
    if not flat.outputs or found[0].support.is_discrete or not (comparison := _comparison(flat)):
        return None
    (name, value), is_right = comparison, isinstance(found[0], dist.RightCensoredDistribution)
    if name not in (("ge", "gt", "eq") if is_right else ("le", "lt", "eq")):
        return None
    (limit,) = graph.evaluate(
        flat._replace(outputs=[value]),
        [drawn],
        lambda step, given: graph.bind(step.equation, *given),
    )
    limit = jnp.asarray(limit, drawn.dtype)
    if name in ("gt", "lt"):
        step = jnp.maximum(jnp.abs(limit), 1e-20) * jnp.finfo(limit.dtype).eps
        limit = limit + step if is_right else limit - step
    return jnp.minimum(drawn, limit) if is_right else jnp.maximum(drawn, limit)


def _comparison(flat: graph.Graph) -> tuple[str, graph.Value] | None:
    """How the output compares the input with a value that does not depend on it, and that value."""
    copied: dict[graph.Value, graph.Value] = {}
    makers, moved = {}, set(flat.inputs)
    for operation in flat.operations:
        name, inputs, output = (
            operation.equation.primitive.name,
            operation.inputs,
            operation.outputs[0],
        )
        if moved.intersection(inputs):
            moved.update(operation.outputs)
        if name in _COPIES and (output.aval.dtype.kind == "f" or inputs[0].aval.dtype.kind != "f"):
            copied[output] = copied.get(inputs[0], inputs[0])
        elif name in _MIRRORED:
            makers[output] = name, inputs
    if (flag := copied.get(flat.outputs[0], flat.outputs[0])) not in makers:
        return None
    name, (first, second) = makers[flag]
    for how, own, limit in (name, first, second), (_MIRRORED[name], second, first):
        if copied.get(own, own) is flat.inputs[0] and limit not in moved:
            return how, limit
    return None
