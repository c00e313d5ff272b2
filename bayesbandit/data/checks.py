"""Checks on users' arguments. Each error names the argument and says what it should be."""

import difflib
import inspect
import itertools
import traceback
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from bayesbandit.backend import machine

_ALWAYS_FITS = 2**26


class StorageError(OSError):
    """A stored experiment, search or study could not be read or written. Nothing in it changed."""


def count(name: str, value: Any, least: int = 1, most: int | None = None) -> int:
    """A whole number. `1e6` counts as one."""
    if hasattr(value, "item") and np.ndim(value) == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a whole number, but it is {value!r}.")
    if value % 1 != 0 or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, but it is {value}.")
    if most is not None and value > most:
        raise ValueError(f"{name} must be at most {most:,}, but it is {value:,}.")
    return int(value)


def array(
    name: str,
    value: Any,
    *,
    above: float | None = None,
    least: float = -np.inf,
    most: float = np.inf,
) -> np.ndarray:
    """A float64 copy of finite numbers within the given limits."""
    try:
        given = np.asarray(value)
        if given.dtype.kind in "cmM" or value is None:
            raise TypeError
        result = given.astype(np.float64)
        if np.ma.is_masked(value):
            result[value.mask] = np.nan
    except (TypeError, ValueError):
        raise TypeError(
            f"{name} must be a number or a rectangular array of numbers, but it is {brief(value)}."
        ) from None
    wanted, good = "finite", np.isfinite(result)
    if good.all():
        good = (result >= least) & (result <= most)
        wanted = f"at least {least:g}" if most == np.inf else f"between {least:g} and {most:g}"
    if good.all() and above is not None:
        wanted, good = f"above {above:g}", result > above
    if not good.all():
        where = tuple(np.argwhere(~good)[0].tolist())
        entry = f"{name}{list(where)}" if where else "it"
        raise ValueError(f"{name} must be {wanted}, but {entry} is {result[where]:g}.")
    return result


def number(name: str, value: Any, **limits: float) -> float:
    """One finite number, within the limits that `array` takes."""
    result = array(name, value, **limits)
    if result.ndim:
        raise ValueError(f"{name} must be one number, but it has shape {result.shape}.")
    return float(result)


def level(value: Any) -> float:
    """A confidence level."""
    result = number("level", value)
    if not 0 < result < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, but it is {result:g}.")
    return result


def one_for_each_replicate(name: str, values: Any, replicates: int) -> None:
    if len(values) != replicates:
        raise ValueError(
            f"{name} has {len(values)} rows, one for each replicate, but replicates is "
            f"{replicates}. Pass replicates={len(values)}, or repeat the rows with np.repeat."
        )


def suggestion(wrong: Any, known: Iterable[Any]) -> str:
    """A sentence that offers the nearest known name, or else lists some."""
    names = {str(name).casefold(): name for name in known}
    close = difflib.get_close_matches(str(wrong).casefold().strip(), names, n=1)
    return (
        f"Did you mean {names[close[0]]!r}?" if close else f"Use one of {brief([*names.values()])}."
    )


def brief(value: Any) -> str:
    """A repr short enough for a message."""
    text = repr(value)
    return text if len(text) <= 100 else text[:97] + "..."


def warn(message: str, category: type[Warning]) -> None:
    """A warning that points at the user's own line."""
    package = str(Path(__file__).parents[1])
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    own = itertools.takewhile(lambda frame: frame.f_code.co_filename.startswith(package), frames)
    warnings.warn(message, category, stacklevel=1 + len(list(own)))


def memory(what: str, size: float, fix: str) -> None:
    """Refuse work of `size` bytes that the job's memory cannot hold."""
    if size > _ALWAYS_FITS and size > (limit := 0.75 * machine.memory()):
        raise MemoryError(
            f"{what} would need {size / 1e9:,.1f} GB, and this job can spare "
            f"{limit / 1e9:.1f} GB. {fix}"
        )
