"""Checks on users' arguments. Each error names the argument and says what it should be."""

import difflib
import inspect
import itertools
import traceback
import warnings
from collections.abc import Hashable, Iterable, Mapping, Set
from pathlib import Path
from typing import Any

import numpy as np

from bayesbandit import machine

MOST_ARMS = 1_000_000
_ALWAYS_FITS = 2**26

Labels = tuple[Hashable, ...]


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


def labels(arms: Any) -> Labels:
    """Arm labels, from a count or from distinct labels."""
    if isinstance(arms, str | bytes | Set):
        raise TypeError(f"arms must be a count or a list of labels, but it is {brief(arms)}.")
    if not isinstance(arms, Iterable) or getattr(arms, "ndim", 1) == 0:
        return tuple(range(count("arms", arms, most=MOST_ARMS)))
    if hasattr(arms, "__len__"):
        count("the number of arms", len(arms), most=MOST_ARMS)  # type: ignore[arg-type]
    result = tuple(arms.tolist() if hasattr(arms, "tolist") else arms)
    count("the number of arms", len(result), most=MOST_ARMS)
    seen = set()
    for label in result:
        if not isinstance(label, Hashable) or label is None or (label != label) is not False:
            raise ValueError(f"arms must be strings or numbers, but one label is {label!r}.")
        if label in seen:
            raise ValueError(f"arms must be distinct, but {label!r} appears twice.")
        seen.add(label)
    return result


def is_named(arms: Labels) -> bool:
    """Whether the labels say more than 0, 1, 2, and so on."""
    return arms != tuple(range(len(arms)))


def by_label(value: Any, arms: Labels = ()) -> Mapping[Hashable, Any] | None:
    """`value` as a mapping if it is labelled, or None if it is read by position.

    Dicts and pandas Series are labelled. The exception is a Series whose index is 0, 1, 2 and so
    on, where those numbers are not the `arms`.
    """
    if isinstance(value, Mapping):
        return value
    if hasattr(value, "index") and hasattr(value, "items") and value.ndim == 1:
        index = labels(value.index)
        return dict(value.items()) if is_named(index) or set(index) == set(arms) else None
    return None


def aligned(name: str, value: Any, arms: Labels, strict: bool = True) -> Any:
    """`value`, in the arms' order if it is labelled by arm. A DataFrame may be, on either axis.

    One that has no arm among its labels is read by position, unless it is `strict` and both it and
    the arms have names.
    """
    if hasattr(value, "reindex") and value.ndim == 2:
        axes = [axis for axis in (0, 1) if _are_the_arms(value.axes[axis], arms)]
        return value.reindex(list(arms), axis=axes[-1]) if axes else value
    if (named := by_label(value, arms)) is None:
        return value
    names_arms = any(isinstance(label, str) for label in named) or isinstance(value, Mapping)
    if named.keys().isdisjoint(arms) and not (strict and names_arms and is_named(arms)):
        return list(named.values()) if isinstance(value, Mapping) else np.asarray(value)
    return _in_arm_order(name, named, arms)


def is_by_arm(table: Any, arms: Labels) -> bool:
    """Whether a table's rows are arms, and not visitors: whether it is indexed by the arms.

    Where those are 0, 1, 2 and so on, as visitors' rows are too, the index must have a name.
    """
    if not (hasattr(table, "reindex") and table.ndim == 2 and _are_the_arms(table.index, arms)):
        return False
    return table.index.name is not None or set(arms) != set(range(len(arms)))


def _are_the_arms(axis: Any, arms: Labels) -> bool:
    return len(axis) == len(arms) and set(axis) == set(arms)


def position(name: str, label: Any, arms: Labels) -> int:
    """Where `label` is among the arms."""
    if not isinstance(label, Hashable) or label not in arms:
        raise ValueError(
            f"{name} is {brief(label)}, which is not an arm. {suggestion(label, arms)}"
        )
    return arms.index(label)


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
    package = str(Path(__file__).parent)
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


def _in_arm_order(name: str, values: Mapping[Hashable, Any], arms: Labels) -> list[Any]:
    """The values of a mapping that has exactly the arms as keys."""
    known = set(arms)
    for label in values:
        if label not in known:
            raise ValueError(
                f"{name} names {label!r}, which is not an arm. {suggestion(label, arms)}"
            )
    for label in arms:
        if label not in values:
            raise ValueError(f"{name} has no entry for arm {label!r}. Give one for every arm.")
    return [values[label] for label in arms]
