"""Arms' labels, and the one rule for what is read by label and what by position."""

from collections.abc import Hashable, Iterable, Mapping, Set
from typing import Any

import numpy as np

from bayesbandit.data.checks import brief, count, suggestion

MOST_ARMS = 1_000_000


Labels = tuple[Hashable, ...]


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


def position(name: str, label: Any, arms: Labels) -> int:
    """Where `label` is among the arms."""
    if not isinstance(label, Hashable) or label not in arms:
        raise ValueError(
            f"{name} is {brief(label)}, which is not an arm. {suggestion(label, arms)}"
        )
    return arms.index(label)


def _are_the_arms(axis: Any, arms: Labels) -> bool:
    return len(axis) == len(arms) and set(axis) == set(arms)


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
