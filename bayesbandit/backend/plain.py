"""The switch that runs everything on plain `jax.vmap` and `jax.jit`, without our interpreters."""

import os
import warnings
from collections.abc import Callable
from typing import TypeVar

import jax

SWITCH = "BAYESBANDIT_PLAIN_JAX"

Answer = TypeVar("Answer")

_is_on = os.environ.get(SWITCH, "0") not in ("", "0")


def is_on() -> bool:
    return _is_on


def unless_on(ours: Callable[[], Answer], plain: Callable[[], Answer]) -> Answer:
    """`ours()`; or `plain()` if the switch is on, or if `ours` does not understand this JAX."""
    global _is_on
    if _is_on:
        return plain()
    try:
        return ours()
    except Exception as error:
        misunderstanding = error
    answer = plain()  # if this fails too, the fault is in the code that was traced
    _is_on = True
    report(misunderstanding, f"It runs on plain JAX, which is slower. {SWITCH}=1 silences this.")
    return answer


def report(error: Exception, consequence: str) -> None:
    warnings.warn(
        f"bayesbandit does not understand JAX {jax.__version__} ({error!r:.200}). {consequence}",
        RuntimeWarning,
        stacklevel=2,
    )
