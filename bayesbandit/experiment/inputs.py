"""What users pass to an experiment, checked and made into arrays."""

import contextlib
import datetime
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from bayesbandit.core import Support
from bayesbandit.data import checks, features, labelling, tables
from bayesbandit.data.features import Wanted
from bayesbandit.data.labelling import Labels
from bayesbandit.data.schema import Schema
from bayesbandit.storage.ledger import PENDING, Ledger

_ID = Support(0, 2**53, integer=True)


def labels(arms: Any) -> Labels:
    """Labels that a file and a log can hold."""

    def plain(label: Any) -> Any:
        if isinstance(label, tuple):
            return tuple(map(plain, label))
        label = label.item() if isinstance(label, np.generic) else label
        if not isinstance(label, str | int | float):
            raise TypeError(f"arms must be strings or numbers, but one label is {label!r}.")
        return label.encode().decode() if isinstance(label, str) else label

    result = tuple(map(plain, labelling.labels(arms)))
    shown: dict[str, Any] = {}
    for label in result:
        if (other := shown.setdefault(str(label), label)) is not label:
            raise ValueError(f"arms {other!r} and {label!r} would look alike in a log. Rename one.")
    return result


def prior(given: Any) -> dict[str, Any]:
    """An added arm's settings, in a form that a file can hold."""
    if not isinstance(given, Mapping | None):
        raise TypeError(f"prior must be a dict by name, but it is {checks.brief(given)}.")
    return {k: checks.array(f"prior[{k!r}]", v).tolist() for k, v in (given or {}).items()}


def pending_ids(ids: Any, ledger: Ledger) -> np.ndarray:
    """Distinct ids of decisions that await their rewards."""
    given = tables.vector("ids", tables.repeated(ids, 1))
    if given.dtype.kind == "b":
        raise TypeError("ids holds True and False. Select with them first, as in visits.id[mask].")
    found = tables.numbers("ids", given, _ID).astype(np.int64)

    def refuse(bad: np.ndarray, problem: str) -> ValueError:
        row = bad.argmax()
        return ValueError(
            f"ids has {found[row]} in row {row}, which {problem} ({bad.sum():,} such in all). "
            "Nothing was recorded. pending() lists the ids that await rewards."
        )

    if found.size and found.max() >= ledger.size:
        raise refuse(found >= ledger.size, "this experiment has not given out")
    if (calls := ledger.rows["rewarded"][found]).any():
        kind = ledger.calls[calls[(calls != PENDING).argmax()] - 1].kind
        problems = {"observe": "already has its reward", "close": "close_pending() has closed"}
        raise refuse(calls != PENDING, problems.get(kind, "this experiment has not given out"))
    if found.size > 1 and (again := pd.Index(found).duplicated()).any():
        raise refuse(again, "an earlier row has too")
    return found


def seconds(name: str, span: Any) -> float:
    """A length of time, such as "36h"."""
    if isinstance(span, str | datetime.timedelta | np.timedelta64) and not str(span).isdigit():
        with contextlib.suppress(ValueError):
            return checks.number(name, pd.Timedelta(span).total_seconds(), least=0)
    raise ValueError(
        f"{name} must be a time with a unit, such as '36h' or '7D', but it is {span!r}."
    )


def visitors(x: Any, ledger: Ledger) -> int | None:
    """The number of visitors in a table of features, or None if `x` describes one."""
    known, arms = ledger.setup.features, ledger.setup.labels
    if not hasattr(x, "columns") or len(x) == 1 or labelling.is_by_arm(x, arms):
        return None
    per_arm = known and known.per_arm
    if per_arm is None and len(x) == len(arms) and not labelling.is_named(arms):
        raise ValueError(
            "x may have a row for each visitor or for each arm. Pass n=len(x) for visitors, and an "
            "array for arms."
        )
    return None if per_arm else len(x)


def available(given: Any, size: int, ledger: Ledger) -> np.ndarray:
    """Which arms may be chosen, `[1, K]` for all visitors or `[size, K]`."""
    mask = ledger.active[None] if given is None else _mask(given, ledger) & ledger.active
    if len(mask) not in (1, size):
        raise ValueError(f"available has {len(mask)} rows, but there are {size} choices to make.")
    if given is not None and not (offered := mask.any(axis=1)).all():
        raise ValueError(
            f"available leaves no arm in row {offered.argmin()}. Allow one that is not retired."
        )
    return mask


def _mask(given: Any, ledger: Ledger) -> np.ndarray:
    arms, positions = ledger.setup.labels, ledger.positions

    def is_label(value: Any) -> bool:
        if isinstance(value, tuple):
            return (
                isinstance(value, Hashable)
                and all(map(tables.is_scalar, value))
                and value in positions
            )
        return tables.is_scalar(value)

    def listed(names: Iterable[Any], where: str) -> np.ndarray:
        row = np.zeros(len(arms), bool)
        for name in names:
            if name not in positions or isinstance(name, bool | np.bool_):
                raise ValueError(
                    f"available has {name!r}{where}, which is not an arm. "
                    f"{checks.suggestion(name, arms)}"
                )
            if row[positions[name]] and not isinstance(name, str):
                raise ValueError(f"available has {name!r} twice. For a mask, use True and False.")
            row[positions[name]] = True
        return row

    is_flags = isinstance(given, pd.Series) and given.dtype.kind == "b"
    named = labelling.by_label(given, arms) if is_flags or isinstance(given, Mapping) else None
    if hasattr(given, "columns"):
        named = dict(tables.as_pandas(given).items())
    if named is not None:
        spelled = {str(label): label for label in arms}
        flags = {spelled.get(str(name), name): values for name, values in named.items()}
        listed(flags, "")
        size = max(np.size(values) for values in flags.values()) if flags else 1
        binary = Support(0, 1, integer=True)
        absent = dict.fromkeys((arms[position] for position in ledger.retired), False)
        columns = labelling.aligned("available", absent | flags, arms)
        return np.stack(
            [
                tables.numbers(f"available[{label!r}]", tables.repeated(values, size), binary) == 1
                for label, values in zip(arms, columns, strict=True)
            ],
            axis=1,
        )
    if is_label(given):
        return listed([given], "")[None]
    if getattr(getattr(given, "dtype", None), "kind", "") != "b":
        given = list(given)
    first = given[0] if isinstance(given, list) and given else None
    first = next(iter(first), None) if first is not None and not is_label(first) else first
    if not isinstance(given, list) or isinstance(first, bool | np.bool_):
        mask = np.atleast_2d(checks.array("available", given)) != 0
        if mask.shape[1:] != (len(arms),):
            raise ValueError(
                f"available must have a flag for each of the {len(arms)} arms, retired ones too, "
                f"but its shape is {mask.shape}. A list of labels works as well."
            )
        return mask
    if all(map(is_label, given)):
        return listed(given, "")[None]
    return np.stack(
        [listed([row] if is_label(row) else row, f" in row {i}") for i, row in enumerate(given)]
    )


def contexts(x: Any, size: int | None, ledger: Ledger, wanted: Wanted) -> tuple[Any, Schema | None]:
    """The features of a choice, `[1 or size, ...]`, and what they show of all features."""
    known, arms = ledger.setup.features, ledger.setup.labels
    if x is None:
        return _absent(known)
    by_arm = labelling.is_by_arm(x, arms)
    values, schema = _values(x.loc[list(arms)] if by_arm else x, ledger, wanted)
    count, width, names = size or 1, len(arms), schema.names
    # Each reading is the leading axes, and whether arms have features of their own.
    readings = [
        ((count,), False),
        ((1,), False),
        ((), False),
        ((count, width), True),
        ((width,), True),
    ]
    if names and not by_arm and labelling.is_named(arms) and not (known and known.per_arm):
        readings.pop()
    for axes, per_arm in readings[-1:] if by_arm else readings:
        shape = values.shape[len(axes) :]
        if known:
            fits = shape == known.shape and known.per_arm in (None, per_arm)
        else:
            fits = len(shape) == 1 or bool(
                not shape and not per_arm and (size or not axes) and not names
            )
        if fits and values.shape[: len(axes)] == axes:
            shown = Schema(shape, schema.features, per_arm)
            return values.reshape(-1, *(width,) * per_arm, *shape), shown
    needed = f"features of shape {known.shape}" if known else "features"
    each = " for each arm" if known and known.per_arm else ""
    raise ValueError(
        f"x must hold {needed}{each}, once or for each of the n={count} choices, but its shape is "
        f"{values.shape}. choose(len(x), x) takes a row for each visitor."
    )


def pulled_features(x: Any, size: int, ledger: Ledger, wanted: Wanted) -> tuple[Any, Schema | None]:
    """The features `[size, ...]` of rows whose arms are known."""
    known = ledger.setup.features
    if x is None:
        return _absent(known)
    values, schema = _values(x, ledger, wanted)
    if size == 1 and (values.shape == known.shape if known else values.shape[:1] != (1,)):
        values = values[None]
    if values.shape[:1] != (size,) or (known and values.shape[1:] != known.shape):
        needed = (size, *known.shape) if known else f"({size}, ...)"
        raise ValueError(f"x must have shape {needed}, but it has shape {values.shape}.")
    return values, Schema(values.shape[1:], schema.features, known.per_arm if known else None)


def _absent(known: Schema | None) -> tuple[None, None]:
    if known is not None:
        names = f", with {list(known.names)}" if known.names else ""
        raise ValueError(f"This experiment records features for every row. Pass x={names}.")
    return None, None


def _values(x: Any, ledger: Ledger, wanted: Wanted) -> tuple[np.ndarray, Schema]:
    known = ledger.setup.features
    if known is None and ledger.size:
        raise ValueError("x was given, but this experiment's earlier rows have none. Leave it out.")
    if isinstance(x, pd.Series) and x.index.inferred_type == "string" and x.index.is_unique:
        is_row = set(x.index) >= set(known.names) if known and known.names else known is None
        x = dict(x.items()) if is_row else x
    values, schema = features.read(x, known, wanted)
    if values.size and np.abs(values).max() > tables.LARGEST:
        raise ValueError(f"x must be at most {tables.LARGEST:g} in size. Rescale it.")
    for name, _, levels, _ in schema.categories if known is None else ():
        if len(levels) == 1 and name not in wanted.levels:
            raise ValueError(
                f"The first rows fix the levels of {name!r}, and these show only {levels[0]!r}. "
                f"Give the model levels={{{name!r}: [...]}}, or pass a categorical column."
            )
    return values, schema
