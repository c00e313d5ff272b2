"""The one reader of users' features: a pandas, Polars or Arrow table, a dict, or an array."""

from collections import Counter
from collections.abc import Hashable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesbandit.data import checks, labelling, tables
from bayesbandit.data.labelling import Labels
from bayesbandit.data.schema import Feature, Schema, kind_of

_NUMBER_AS_TEXT = r"\W*\d[\d\W]*([eE][-+]?\d+)?"


class Wanted(NamedTuple):
    """The features that a model `names`, or none if it takes all; and its categories' `levels`."""

    names: tuple[str, ...] = ()
    levels: Mapping[str, Labels] = MappingProxyType({})


EVERYTHING = Wanted()


def read(
    x: Any,
    known: Schema | None = None,
    wanted: Wanted = EVERYTHING,
    name: str = "x",
    kept: np.ndarray | None = None,
) -> tuple[np.ndarray, Schema]:
    """Features as floats `[N, ...]`, and their schema. An array is returned in its own shape.

    A `known` schema is followed, and changes only if a type cannot hold its values. In a
    dict, a single value serves every row. Rows that are not `kept` are left out.
    """
    x = tables.as_pandas(x)
    if isinstance(x, pd.Series) and x.name in wanted.names:
        x = x.to_frame()
    if not isinstance(x, pd.DataFrame | Mapping):
        return _read_array(name, x, known, wanted)
    earlier = {feature.name: feature for feature in known.features} if known else {}
    columns = _columns(name, x, tuple(earlier) or wanted.names, bool(wanted.names))
    if (key := next((key for key in wanted.levels if key not in columns), None)) is not None:
        raise ValueError(
            f"levels names {key!r}, which {name} lacks. {checks.suggestion(key, columns)}"
        )
    for key, feature in earlier.items():
        if feature.shape and np.shape(columns[key]) == feature.shape:  # one row's own vector
            columns[key] = np.asarray(columns[key])[None]
    size = max(
        (len(values) for values in columns.values() if not tables.is_scalar(values)), default=1
    )
    found = {
        f"{name}[{key!r}]": _read_column(
            f"{name}[{key!r}]",
            tables.repeated(values, size),
            earlier.get(key) or _declared(key, wanted) or key,
            kept,
        )
        for key, values in columns.items()
    }
    tables.check_lengths({where: own for where, (own, _) in found.items()})
    matrix = np.concatenate([own for own, _ in found.values()], axis=1, dtype=float)
    if known and earlier:
        return matrix, known.widened_for(matrix)
    return matrix, Schema.of([feature for _, feature in found.values()])


def is_table(x: Any) -> bool:
    """Whether features come by name."""
    return hasattr(x, "columns") or isinstance(x, Mapping)


def checked_levels(levels: Any) -> dict[str, Labels]:
    """The `levels=` of a model."""
    if not isinstance(levels, Mapping | None):
        raise TypeError(
            f"levels must be a dict of lists by feature, but it is {checks.brief(levels)}."
        )
    checked = {}
    for name, given in (levels or {}).items():
        listed = [] if isinstance(given, str | set) or tables.is_scalar(given) else list(given)
        if not listed or len(set(listed)) < len(listed):
            raise ValueError(
                f"levels[{name!r}] must list distinct labels, but it is {checks.brief(given)}."
            )
        checked[name] = tuple(map(_plain, listed))
    return checked


def _read_array(
    name: str, x: Any, known: Schema | None, wanted: Wanted
) -> tuple[np.ndarray, Schema]:
    if known.categories if known else wanted.names:
        names = list(known.names if known else wanted.names)
        raise TypeError(
            f"{name} must be a table or a dict with the columns {names}, but it is "
            f"{checks.brief(x)}."
        )
    values = tables.numbers(name, x) if isinstance(x, pd.Series) else checks.array(name, x)
    return values, known.widened_for(values) if known else Schema(values.shape[1:])


def _columns(name: str, x: Any, names: tuple[str, ...], allows_others: bool) -> dict[str, Any]:
    """The columns with these `names`, or all of them if there are none."""
    if isinstance(x, pd.DataFrame) and not set(names) <= set(x.columns):
        x = tables.respelled(x, names)
    by_name, uses = {str(key): key for key in x}, Counter(map(str, x))
    if not by_name or any(uses[each] > 1 for each in names or by_name):
        raise ValueError(f"{name} must have one or more columns, with distinct names.")
    if (lacking := next((each for each in names if each not in by_name), None)) is not None:
        hint = (
            " Check the file's separator and header row."
            if by_name.keys().isdisjoint(names)
            else ""
        )
        raise ValueError(
            f"{name} must have the columns {list(names)}, but it differs in {lacking!r}, which it "
            f"lacks. {checks.suggestion(lacking, by_name)}{hint}"
        )
    if names and not allows_others and len(by_name) > len(names):
        other = next(each for each in by_name if each not in names)
        raise ValueError(
            f"{name} must have the columns {list(names)}, but it differs in {other!r}."
        )
    return {each: x[by_name[each]] for each in names or by_name}


def _declared(name: str, wanted: Wanted) -> Feature | None:
    return Feature(name, "codes", wanted.levels[name]) if name in wanted.levels else None


def _read_column(
    where: str, values: Any, feature: Feature | str, kept: np.ndarray | None
) -> tuple[np.ndarray, Feature]:
    """A column's numbers `[N, width]`. A `feature` that is only a name is a new one."""
    rows, is_kept = slice(None) if kept is None else kept, True if kept is None else kept
    if _holds_vectors(values):
        vectors = checks.array(where, list(values) if isinstance(values, pd.Series) else values)
        kind = kind_of(np.asarray(next(iter(values))).dtype)
        name = feature if isinstance(feature, str) else feature.name
        own = Feature(name, kind, (), vectors.shape[1:])
        if not isinstance(feature, str) and feature.shape != own.shape:
            raise ValueError(f"{where} must have rows of shape {feature.shape}, not {own.shape}.")
        return vectors.reshape(len(vectors), -1)[rows], own
    values = tables.vector(where, values)
    feature = _first_seen(where, feature, values, kept) if isinstance(feature, str) else feature
    if feature.shape:
        raise ValueError(f"{where} must have rows of shape {feature.shape}, not single numbers.")
    if feature.kind == "codes":
        return _codes(where, values, feature.levels, is_kept)[rows, None], feature
    return tables.numbers(where, values, where=is_kept)[rows, None], feature


def _holds_vectors(values: Any) -> bool:
    if isinstance(values, pd.Series) and values.dtype != object:
        return False
    return len(values) > 0 and np.ndim(next(iter(values))) > 0


def _first_seen(where: str, name: str, values: Any, kept: np.ndarray | None) -> Feature:
    """The type of a column. Text that is mostly digits is numbers that pandas did not read."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        return Feature(name, "codes", tuple(map(_plain, values.cat.categories)))
    kept = np.ones(len(values), bool) if kept is None else kept
    if values.dtype.kind in "OUST":
        present = values[kept].dropna().infer_objects()
        counts = present.astype(str).value_counts()
        is_number = counts.index.str.fullmatch(_NUMBER_AS_TEXT)
        if present.dtype.kind not in "biuf" and 2 * counts[is_number].sum() <= counts.sum():
            levels = tables.categories(where, values, kept, labelling.MOST_ARMS)[1]
            return Feature(name, "codes", tuple(map(_plain, levels)))
        values = pd.to_numeric(present.astype(object), errors="coerce")
    return Feature(name, kind_of(values.dtype))


def _codes(where: str, values: Any, levels: Labels, is_kept: Any) -> np.ndarray:
    """Each value's position among the levels, or that of its spelling, as files respell numbers."""
    position = {form: code for code, level in enumerate(levels) for form in (str(level), level)}
    found, distinct = pd.factorize(values)
    codes = np.array([position.get(each, position.get(str(each), -1)) for each in distinct] + [-1])[
        found
    ]
    if (is_unknown := (codes < 0) & is_kept).any():
        row = int(is_unknown.argmax())
        if found[row] < 0:
            raise tables.missing_label(where, row)
        value = _plain(distinct[found[row]])
        raise ValueError(
            f"{where} has {value!r} in row {row}, which is not one of its levels. "
            f"{checks.suggestion(value, levels)} A new level must be in the model's levels=."
        )
    return codes


def _plain(level: Any) -> Hashable:
    """A label that a file can hold. An interval from `pd.cut`, say, is known by its text."""
    level = level.item() if isinstance(level, np.generic) else level
    return level if isinstance(level, str | int | float) else str(level)
