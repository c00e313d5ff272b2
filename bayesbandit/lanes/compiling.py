"""`jax.jit` with the XLA settings under which mapped code is fast and right on a CPU."""

import threading
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

import jax

TRACING = threading.RLock()
"""Held while users' code is traced: NumPyro has one stack of handlers for all threads."""

_ALWAYS_OFF = ("cpu-parallel-task-assigner",)  # our own threads fill the cores
# Some XLA versions drop optimisation barriers before fusing. Keeping them rules out the pass that
# compiles a tiny loop as one function, which is the better choice when arrays are tiny.
_OFF_UNLESS_TINY = ("cse_barrier_expander", "small-while-loop-hoisting")


def jit(function: Callable[..., Any], *, tiny: bool = False, static: tuple[int, ...] = ()) -> Any:
    """Compile `function`, whose arguments at the positions `static` are not traced.

    Use it for every outermost call. It starts no backend until then.
    """
    return wraps(function)(lambda *values: _compiled(function, tiny, static, on_cpu())(*values))


def on_cpu() -> bool:
    """Whether this thread's computations go to a CPU."""
    device = jax.default_device.value or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"


@lru_cache(maxsize=256)
def _compiled(function: Callable[..., Any], tiny: bool, static: tuple[int, ...], cpu: bool) -> Any:
    @wraps(function)
    def locked(*arguments: Any) -> Any:
        with TRACING, jax.default_matmul_precision("highest"):
            return function(*arguments)

    passes = _ALWAYS_OFF if tiny else _ALWAYS_OFF + _OFF_UNLESS_TINY
    options = {
        "xla_disable_hlo_passes": ",".join(passes),
        "xla_cpu_prefer_vector_width": 512,
        # In JAX 0.10.2, YNNPACK's fusions get some large broadcast reductions wrong.
        "xla_cpu_experimental_ynn_fusion_type": "",
    }
    return jax.jit(locked, static_argnums=static, compiler_options=options if cpu else None)
