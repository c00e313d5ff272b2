"""Columns of users' data as arrays. Errors name the row, counting from 0."""

import unicodedata
from collections.abc import Collection, Iterable, Mapping
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from bayesbandit.data import checks
from bayesbandit.data.labelling import Labels
from bayesbandit.data.support import Support

_INDEXED = (pd.Series, pd.DataFrame)
_PLAIN = (float, int, bool, np.float64, np.int64, np.bool_)
_SCALARS = (int, float, str, np.generic, type(None), type(pd.NA), Number)
LARGEST = 1e100  # sums of squares stay finite


def is_scalar(value: Any) -> bool:
    return isinstance(value, _SCALARS) or getattr(value, "ndim", None) == 0


def repeated(value: Any, size: int) -> Any:
    """One value for each of `size` rows, if it is a single one."""
    if not is_scalar(value):
        return value
    return [value] * size if size == 1 or isinstance(value, str) else np.full(size, value)


def vector(name: str, values: Any) -> np.ndarray | pd.Series:
    """One column: as an array if it plainly holds numbers, which is far quicker to check."""
    if isinstance(values, list | tuple) and all(type(value) in _PLAIN for value in values):
        values = np.array(values)
    is_plain = type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind in "biuf"
    return values if is_plain else column(name, values)


def column(name: str, values: Any) -> pd.Series:
    """One column, indexed by position."""
    if not isinstance(values, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        is_list = isinstance(values, list | tuple | range)
        values = list(values) if is_list else np.asanyarray(values)
        if not is_list and values.ndim != 1:
            raise ValueError(
                f"{name} must have one entry for each row, but its shape is {values.shape}."
            )
    return pd.Series(values).reset_index(drop=True)


def numbers(
    name: str, values: Any, support: Support | None = None, where: Any = True
) -> np.ndarray:
    """A column as float64. Rows outside `where` may hold anything, and become NaN."""
    given, support = vector(name, values), support or Support()
    if isinstance(given, np.ndarray):
        result = given.astype(float)
    elif given.dtype.kind in "cmM":
        raise TypeError(f"{name} must hold real numbers, but its type is {given.dtype}.")
    else:
        is_text = given.dtype.kind not in "biuf"
        parsed = pd.to_numeric(given.astype(object), errors="coerce") if is_text else given
        result = parsed.to_numpy(float, na_value=np.nan)
    if result.size and where is True and not support.integer and support.values is None:
        ends = np.array([result.min(), result.max()])  # far quicker than looking at each row
        if support.contains(ends).all() and np.abs(ends).max() <= LARGEST:
            return result
    good = support.contains(result)
    bad = ~(good & (np.abs(result) <= LARGEST)) & where
    if bad.any():
        row = int(bad.argmax())
        value = given[row : row + 1].tolist()[0]
        wanted = f"at most {LARGEST:g} in size" if good[row] else support
        raise ValueError(
            f"{name} must be {wanted}, but row {row} has {value!r} ({bad.sum():,} such in all). "
            f"{_advice(value, np.isnan(result).all())}"
        )
    return result if where is True else np.where(where, result, np.nan)


def _advice(value: Any, are_all_bad: bool) -> str:
    """What to do about a value that is not a usable number."""
    if np.ndim(value):
        return "Give one number for each row, and a column of its own to each part."
    if isinstance(value, str) and "," in value:
        return "Read the file with decimal=',' or thousands=',', or correct such rows."
    if isinstance(value, str) and are_all_bad:
        return "Give this column as numbers."
    return "Correct such rows."


def arm_index(labels: Iterable[Any], name: str | None = "arm") -> pd.Index:
    """An index that keeps its labels as they are, tuples too."""
    return pd.Index(list(labels), name=name, tupleize_cols=False)


def as_html(caption: str, table: pd.DataFrame) -> str:
    """A table for a notebook, under a caption that is HTML already. Dollars are not mathematics."""
    body = table.to_html(float_format="{:.4g}".format, max_rows=60)
    return f'<div class="tex2jax_ignore mathjax_ignore"><p>{caption}</p>{body}</div>'


def arm_indices(values: Any, labels: Labels, positions: bool = True) -> np.ndarray:
    """Each row's position among `labels`. Where those are text, `positions` may be given too."""
    given = column("arm", values)
    if given.dtype.kind in "iu" and all(isinstance(label, str) for label in labels):
        if any(label.strip().lstrip("-").isdigit() for label in labels):  # type: ignore[attr-defined]
            given = given.astype(str)  # labels such as "10" come back from a file as numbers
        elif positions:
            labels = tuple(range(len(labels)))
    codes, found = pd.factorize(given)
    known = {label: position for position, label in enumerate(labels)}
    indices = np.array([known.get(label, -1) for label in found] + [-1], np.int32)[codes]
    if (indices < 0).any():
        row = int((indices < 0).argmax())
        value = given[row : row + 1].tolist()[0]
        raise ValueError(
            f"arm has {value!r} in row {row}, which is not one of the arms. "
            f"{checks.suggestion(value, labels)}"
        )
    return indices


def check_lengths(columns: Mapping[str, Any]) -> None:
    lengths = {name: len(values) for name, values in columns.items() if values is not None}
    if len(set(lengths.values())) > 1:
        raise ValueError(
            f"There must be one entry for each row, but the lengths differ: {lengths}."
        )


def check_order(columns: Mapping[str, Any]) -> None:
    """Refuse pandas objects whose rows do not line up, since rows are matched by position."""
    indexed = {name: values for name, values in columns.items() if isinstance(values, _INDEXED)}
    for name, values in list(indexed.items())[1:]:
        first, reference = next(iter(indexed.items()))
        if len(values) != len(reference) or values.index.equals(reference.index):
            continue
        if isinstance(reference, pd.Series) and values.index.tolist() == reference.tolist():
            continue  # indexed by the very arms or ids that were given
        is_shuffled = values.index.isin(reference.index).all()
        how = "the same index in different orders" if is_shuffled else "different indexes"
        raise ValueError(
            f"{name} and {first} have {how}. Align them, or pass .to_numpy() to match rows by "
            "position."
        )


def check_keys(key: str, keys: Any, name: str, values: Any, known: Collection[Any] = ()) -> None:
    """Refuse `values` that are indexed by arm or id, but not in the order of `keys`."""
    index = values.index if isinstance(values, _INDEXED) else None
    if index is None or len(index) != len(keys):
        return
    if isinstance(keys, pd.Series) and keys.index.equals(index):
        return  # columns of one table
    given = column(key, keys)
    is_default = isinstance(index, pd.RangeIndex) and index.start == 0 and index.step == 1
    if is_default and len(index) == len(known) and list(known) != index.tolist():
        is_default = set(known) != set(index)  # 0, 1, 2 may be the arms themselves
    is_keyed = index.name == key or (not is_default and index.isin(given).all() and index.is_unique)
    is_keyed = is_keyed or (index.inferred_type == "string" and all(i in known for i in index))
    if is_keyed and index.tolist() != given.tolist():
        raise ValueError(
            f"{name} seems to be indexed by {key}, in different orders from the {key}s given. Pass "
            f"{name}.index as the {key}s, or {name}.to_numpy() to match rows by position."
        )


def spelling(label: Any) -> str:
    """A label without the differences that typing and exporting bring."""
    text = unicodedata.normalize("NFKC", str(label)).casefold()
    return " ".join(text.split()).strip(".\0")


def respelled(table: pd.DataFrame, wanted: Iterable[str]) -> pd.DataFrame:
    """The table, with any one column that spells a missing name differently renamed to it."""

    def words(name: Any) -> str:
        return spelling(str(name).replace("_", " "))

    columns: dict[str, list[Any]] = {}
    for column in table.columns:
        columns.setdefault(words(column), []).append(column)
    missing = {name: columns.get(words(name), []) for name in wanted if name not in table}
    return table.rename(
        columns={found[0]: name for name, found in missing.items() if len(found) == 1}
    )


def as_pandas(table: Any) -> Any:
    """A Polars or Arrow table as a DataFrame, with its categories. Anything else stays as it is."""
    if not hasattr(table, "columns") or isinstance(table, pd.DataFrame):
        return table
    import narwhals.stable.v2 as nw  # slow to import, and needless for pandas

    columns = nw.from_native(table, eager_only=True).iter_columns()
    return pd.DataFrame({column.name: _as_pandas(column) for column in columns})


def _as_pandas(column: Any) -> Any:
    import narwhals.stable.v2 as nw

    if column.dtype == nw.Enum or (
        column.dtype == nw.Categorical and column.implementation.is_pyarrow()
    ):
        return pd.Categorical(column.to_list(), column.cat.get_categories().to_list())
    if column.dtype == nw.Categorical:  # Polars gives these no order of their own
        return pd.Categorical(column.to_list())
    values = column.to_numpy()
    return list(values) if values.ndim > 1 else values


def frame(table: Any) -> pd.DataFrame:
    """Any table, or a dict of columns, as a DataFrame indexed by position."""
    result = pd.DataFrame(as_pandas(table)).reset_index(drop=True)
    if result.columns.has_duplicates:
        raise ValueError(
            f"Column {result.columns[result.columns.duplicated()][0]!r} appears twice. Rename one."
        )
    return result


def missing_label(name: str, row: int) -> ValueError:
    return ValueError(
        f"{name} is missing in row {row}. Fill it in. If it is a label such as 'NA' or 'None', "
        "read the file with keep_default_na=False, na_values=['']."
    )


def categories(
    name: str, values: pd.Series, kept: np.ndarray, most: int = 1000
) -> tuple[np.ndarray, Labels]:
    """The code of each `kept` row, and the sorted values that the codes stand for."""
    missing = values.isna().to_numpy() & kept
    if missing.any():
        raise missing_label(name, int(missing.argmax()))
    codes, found = pd.factorize(values[kept].infer_objects().convert_dtypes(), sort=True)
    if len(found) > most:
        raise ValueError(
            f"{name} has {len(found):,} distinct values, and the limit is {most:,}. "
            "Drop it if it is an identifier, or group its values."
        )
    spellings: dict[str, Any] = {}
    for category in found:
        other = spellings.setdefault(spelling(category), category)
        if other != category and not isinstance(values.dtype, pd.CategoricalDtype):
            raise ValueError(
                f"{name} has both {other!r} and {category!r}, which differ only in case or "
                "spaces, or in how they are typed. Make them the same, or use "
                ".astype('category') if they really differ."
            )
    return codes, tuple(found.tolist())
