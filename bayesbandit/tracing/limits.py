"""The rewards that a model allows, for all rows and for each."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints

from bayesbandit.core import Support
from bayesbandit.tracing import distributions
from bayesbandit.tracing.distributions import plausible
from bayesbandit.tracing.program import Program

_ENDS = (("lower_bound", -math.inf), ("upper_bound", math.inf))


def widest_bounds(first: Any, second: Any) -> dict[str, Any]:
    """The widest limits on a site's values. One that moves with the latents or x is none."""
    one, other = distributions.base_support(first), distributions.base_support(second)
    if hasattr(one, "values"):
        return {"values": one.values}

    def limit(name: str, default: float, widest: Any) -> Array:
        a, b = (jnp.asarray(getattr(s, name, default), float) for s in (one, other))
        return jnp.where(jnp.array_equal(a, b), widest(a), default)

    boolean = type(one) is type(constraints.boolean)
    low = limit("lower_bound", 0 if boolean else -math.inf, jnp.min)
    high = limit("upper_bound", 1 if boolean else math.inf, jnp.max)
    ends = [jnp.asarray(getattr(one, name, 0), float) for name, _ in _ENDS]
    varies = any(end.ndim for end in ends)
    closed = jnp.any(one(low))
    return {
        "low": low,
        "high": high,
        "integer": one.is_discrete,
        "closed": closed,
        "varies": varies,
    }


def as_support(
    values: Any = None,
    low: Any = 0,
    high: Any = 0,
    integer: Any = False,
    closed: Any = True,
    **_: Any,
) -> Support:
    if values is not None:
        return Support.of(np.asarray(values))
    low = float(low) if closed or math.isinf(low) else math.nextafter(low, math.inf)
    return Support(low, float(high), bool(integer))


def row_limits(program: Program, arm: Array, x: Array | None, reward: Any) -> dict[str, Any]:
    """Each row's least and greatest reward `[N]`, by site. One that latents move is infinite."""

    def limits(shift: float) -> dict[str, list[Array]]:
        sites = program.run(
            lambda site: plausible(site, lambda shape: jnp.full(shape, shift)), arm, x, reward
        )
        supports = {
            s.name: distributions.base_support(sites[s.name]["fn"]) for s in program.observed
        }
        return {
            name: [jnp.broadcast_to(getattr(support, end, none), arm.shape) for end, none in _ENDS]
            for name, support in supports.items()
        }

    first, second = limits(-2.0), limits(3.0)
    return {
        name: [
            jnp.where(a == b, a, none)
            for a, b, (_, none) in zip(first[name], second[name], _ENDS, strict=True)
        ]
        for name in first
    }
