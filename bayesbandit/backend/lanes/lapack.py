"""Run batches of matrix factorisations one at a time on a CPU.

jaxlib splits a batched LAPACK call over XLA's thread pool, and waits for it from inside that pool.
When every thread does so at once, as ours would, the process hangs for good.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxprs_in_params

from bayesbandit.backend.lanes import compiling
from bayesbandit.backend.lanes.values import Lanes, count_lanes, is_lanes

_ON_MATRICES = frozenset({"cholesky", "eig", "eigh", "lu", "qr", "svd", "triangular_solve"})


def is_risky(equation: Any, operands: Sequence[Any]) -> bool:
    """Whether the operation would hand LAPACK a batch."""
    name = equation.primitive.name
    if name in _ON_MATRICES:
        batched = is_lanes(operands[0]) or equation.invars[0].aval.ndim > 2
    else:
        batched = count_lanes(operands) is not None and _calls_lapack(equation)
    return batched and compiling.on_cpu()


def in_turn(equation: Any, bind: Callable[..., list[Any]], operands: Sequence[Any]) -> list[Any]:
    """Apply `bind` lane by lane, and within a lane matrix by matrix."""
    depth = equation.invars[0].aval.ndim - 2 if equation.primitive.name in _ON_MATRICES else 0

    def of_matrices(arrays: list[Any], depth: int) -> list[Any]:
        return lax.map(lambda one: of_matrices(one, depth - 1), arrays) if depth else bind(*arrays)

    def of_lane(own: list[Any]) -> list[Any]:
        arrays = [shared if one is None else one for one, shared in zip(own, operands, strict=True)]
        return of_matrices(arrays, depth)

    if count_lanes(operands) is None:
        return of_matrices(list(operands), depth)
    leading = [jnp.moveaxis(x.data, -1, 0) if is_lanes(x) else None for x in operands]
    return [Lanes(jnp.moveaxis(result, 0, -1)) for result in lax.map(of_lane, leading)]


def _calls_lapack(equation: Any) -> bool:
    jaxprs = [*jaxprs_in_params(equation.params), *equation.params.get("jaxprs", ())]
    return equation.primitive.name in _ON_MATRICES or any(
        _calls_lapack(inner) for jaxpr in jaxprs if jaxpr is not None for inner in jaxpr.eqns
    )
