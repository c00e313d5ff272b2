"""`jax.jit` with the XLA settings under which mapped code is fast on a CPU."""

import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import jax

TRACING = threading.RLock()
"""Held while users' code is traced: NumPyro has one stack of handlers for all threads."""

_ALWAYS_OFF = ("cpu-parallel-task-assigner",)  # our own threads fill the cores
# Some XLA versions drop optimisation barriers before fusing. Keeping them rules out the pass that
# compiles a tiny loop as one function, which is the better choice when arrays are tiny.
_OFF_UNLESS_TINY = ("cse_barrier_expander", "small-while-loop-hoisting")


@cache
def jit(function: Callable[..., Any], *, tiny: bool = False, static: tuple[int, ...] = ()) -> Any:
    """Compile `function`, whose arguments at the positions `static` are not traced."""

    @wraps(function)
    def locked(*arguments: Any) -> Any:
        with TRACING:
            return function(*arguments)

    return jax.jit(locked, static_argnums=static, compiler_options=_options(tiny))


@cache
def _options(tiny: bool) -> dict[str, Any]:
    if jax.default_backend() != "cpu":
        return {}
    passes = _ALWAYS_OFF if tiny else _ALWAYS_OFF + _OFF_UNLESS_TINY
    return {"xla_disable_hlo_passes": ",".join(passes), "xla_cpu_prefer_vector_width": 512}
