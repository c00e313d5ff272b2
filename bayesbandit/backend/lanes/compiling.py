"""`jax.jit` with the XLA settings under which mapped code is fast and right on a CPU."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, lru_cache, wraps
from typing import Any, Literal

import jax

from bayesbandit.backend import plain

TRACING = threading.RLock()
"""Held while users' code is traced: NumPyro has one stack of handlers for all threads."""

Effort = Literal["full", "some", "none"]

_ALWAYS_OFF = ("cpu-parallel-task-assigner",)  # our own threads fill the cores
# Some XLA versions drop optimisation barriers before fusing. Keeping them rules out the pass that
# compiles a tiny loop as one function, which is the better choice when arrays are tiny.
_OFF_UNLESS_TINY = ("cse_barrier_expander", "small-while-loop-hoisting")
# In JAX 0.10.2, YNNPACK's fusions get some large broadcast reductions wrong.
_FOR_RIGHT_ANSWERS: dict[str, str | int] = {"xla_cpu_experimental_ynn_fusion_type": ""}
_FOR_LESS_COMPILING: dict[Effort, dict[str, str | int]] = {
    "full": {},
    "some": {"xla_cpu_use_fusion_emitters": False},
    "none": {"xla_cpu_use_fusion_emitters": False, "xla_backend_optimization_level": 0},
}
# Our code broadcasts and promotes freely, and masks the NaN and infinities that it makes.
_OUR_SETTINGS = (
    (jax.numpy_rank_promotion, "allow"),
    (jax.numpy_dtype_promotion, "standard"),
    (jax.debug_nans, False),
    (jax.debug_infs, False),
)


def settings(float64: bool = True) -> AbstractContextManager[Any]:
    """This precision in this thread, and none of the stricter checks that a user may have set."""
    check_not_forked()
    changes = [(setting, ours) for setting, ours in _OUR_SETTINGS if setting.value != ours]
    return _changed([(jax.enable_x64, float64), *changes]) if changes else jax.enable_x64(float64)


@contextmanager
def _changed(changes: list[tuple[Any, Any]]) -> Iterator[None]:
    with ExitStack() as stack:
        for setting, value in changes:
            stack.enter_context(setting(value))
        yield


def jit(
    function: Callable[..., Any],
    *,
    tiny: bool = False,
    effort: Effort = "full",
    static: tuple[int, ...] = (),
) -> Any:
    """Compile `function`, whose arguments at the positions `static` are not traced.

    Use it for every outermost call. It starts no backend until then. The `effort` spent on
    optimising should be "some" where compiling takes longer than all the runs together, and "none"
    where a run is over at once.
    """
    return wraps(function)(
        lambda *values: _compiled(function, tiny, effort, static, on_cpu())(*values)
    )


def check_not_forked() -> None:
    if _forked_while_running:
        raise RuntimeError(
            "This process was forked after JAX had started, and would hang. Start workers with "
            "multiprocessing.get_context('spawn'), or fork before the first use of bayesbandit, "
            "and open any experiment in the worker."
        )


def _note_fork() -> None:
    global _forked_while_running
    _forked_while_running = _compiled.cache_info().currsize > 0


_forked_while_running = False
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def on_cpu() -> bool:
    """Whether this thread's computations go to a CPU."""
    device = jax.default_device.value or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"


@lru_cache(maxsize=256)
def _compiled(
    function: Callable[..., Any], tiny: bool, effort: Effort, static: tuple[int, ...], cpu: bool
) -> Any:
    @wraps(function)
    def locked(*arguments: Any) -> Any:
        with TRACING, jax.default_matmul_precision("highest"):
            return function(*arguments)

    options = _FOR_RIGHT_ANSWERS | _FOR_LESS_COMPILING[effort]
    if effort != "none" and not plain.is_on():
        passes = _ALWAYS_OFF if tiny else _ALWAYS_OFF + _OFF_UNLESS_TINY
        options |= {"xla_disable_hlo_passes": ",".join(passes), "xla_cpu_prefer_vector_width": 512}
    accepted = {name: value for name, value in options.items() if cpu and _is_accepted(name, value)}
    return jax.jit(locked, static_argnums=static, compiler_options=accepted or None)


@cache
def _is_accepted(option: str, value: Any) -> bool:
    """Whether this XLA has an option. They are not a stable interface."""
    try:
        jax.jit(lambda: None).lower().compile({option: value})
    except (jax.errors.JaxRuntimeError, ValueError, TypeError):
        return False
    return True
