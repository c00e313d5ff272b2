"""Read and check a log."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesbandit.data import checks, features, labelling, propensities, tables
from bayesbandit.data.features import Wanted
from bayesbandit.data.labelling import Labels
from bayesbandit.data.schema import Schema
from bayesbandit.data.support import Support

_COLUMNS = {
    "arm": "arm",
    "reward": "reward",
    "propensity": "propensity",
    "batch": "batch",
    "probs": "p_",
}
WITHHELD, _VOUCHED = "arms_withheld", "context_free"
_BOOKKEEPING = ("id", "round", "time", WITHHELD, _VOUCHED)
_ROUNDING = 0.011  # probabilities may have been saved to two decimals
_PROBABILITY = Support(np.nextafter(0, 1), 1)


class AnalysisWarning(UserWarning):
    """A log supports only part of what was asked, or supports it weakly."""


class Log(NamedTuple):
    """A checked log of N rows and K arms.

    Attributes
    ----------
    propensity, probs
        The chosen arm's probability `[N]` and every arm's `[N, K]`, where the log has them.
    batch
        Each row's batch `[N]`, numbered as they first appear, where the log has them.
    context_free
        Whether the probabilities are known not to depend on a row's own context.
    kept
        Which of the table's rows these are. Those that were blank throughout are left out.
    """

    labels: Labels
    arm: np.ndarray
    reward: np.ndarray
    propensity: Any
    probs: Any
    batch: Any
    context_free: bool
    table: pd.DataFrame
    kept: np.ndarray

    @property
    def counts(self) -> np.ndarray:
        return np.bincount(self.arm, minlength=len(self.labels))

    @property
    def is_binary(self) -> bool:
        return bool(((self.reward == 0) | (self.reward == 1)).all())

    def mismatched(self) -> np.ndarray:
        """Which arms' pulls contradict their probabilities."""
        return propensities.mismatched(self.arm, len(self.labels), self.propensity, self.probs)

    def features(self, columns: str | Sequence[str], wanted: Wanted) -> tuple[np.ndarray, Schema]:
        """The named context columns as numbers `[N, d]`, with indicators for text."""
        names = [columns] if isinstance(columns, str) else list(columns)
        table = tables.respelled(self.table, names)
        given = {name: _column(table, name, "context") for name in names}
        levels = {name: found for name, found in wanted.levels.items() if name in given}
        x, schema = features.read(given, None, Wanted((), levels), "log", self.kept)
        encoded = schema.with_indicators()._replace(per_arm=False)
        checks.memory("The contexts", 24.0 * encoded.shape[0] * self.arm.size, "Use fewer columns.")
        return schema.indicators(x), encoded


def read(
    log: Any,
    names: Mapping[str, str],
    context_free: bool | None = None,
    needs_propensity: bool = True,
) -> Log:
    """`names` replaces any of the default column names; "probs" is the prefix of `p_<arm>`."""
    for name in names:
        if name not in _COLUMNS:
            raise TypeError(f"There is no option {name!r}. {checks.suggestion(name, _COLUMNS)}")
    if not (hasattr(log, "columns") or isinstance(log, Mapping)):
        raise TypeError(f"log must be a DataFrame, but it is {checks.brief(log)}.")
    given, names = set(names), _COLUMNS | dict(names)
    table = tables.respelled(tables.frame(log), (*names.values(), *_BOOKKEEPING))
    kept = table.notna().any(axis=1).to_numpy()
    arms = _column(table, names["arm"], "arm")
    if "id" in table and {names["propensity"], names["reward"]} <= set(table.columns):
        kept = _decided(table, kept, table[names["propensity"]], table[names["reward"]])
    arm, labels = tables.categories(names["arm"], arms, kept, labelling.MOST_ARMS)
    if arm.size == 0:
        raise ValueError(
            "log has no rows. Totals are not in a log: use the experiment's summary()."
        )
    _check_time_order(table, kept)
    labels = _as_in_headings(labels, table.columns, names["probs"])
    table = tables.respelled(table, (f"{names['probs']}{label}" for label in labels))

    def numbers(role: str, name: str, support: Support | None = None) -> np.ndarray:
        return tables.numbers(name, _column(table, name, role), support, kept)[kept]

    reward, probs, propensity = numbers("reward", names["reward"]), None, None
    vector = _vector_columns(table, kept, labels, names["probs"])
    if vector:
        probs = np.stack([numbers("probs", name, Support(0, 1)) for name in vector]).T
        position = {label: index for index, label in enumerate(vector.values())}
        arm, labels = np.array([position[label] for label in labels])[arm], tuple(position)
        propensity = probs[np.arange(arm.size), arm]
    if names["propensity"] in table and (
        needs_propensity or table[names["propensity"]].notna().any()
    ):
        if table[names["propensity"]].isna().all():
            raise ValueError(
                f"Column {names['propensity']!r} is NaN from row 0 on. Simulate "
                "WithPropensities(policy), or estimate with control= or anytime=True."
            )
        propensity = numbers("propensity", names["propensity"], _PROBABILITY)
    elif needs_propensity and (propensity is None or "propensity" in given):
        _column(table, names["propensity"], "propensity")
    if probs is not None:
        _check_probs(probs, arm, propensity, kept.nonzero()[0])
    has_batch = "batch" in given or names["batch"] in table
    batch = None
    if has_batch:
        batch = pd.factorize(_column(table, names["batch"], "batch")[kept], use_na_sentinel=False)[
            0
        ]
    # An experiment vouches for its own choices, and not for its history.
    if context_free is None and not ("id" in table and table["id"][kept].isna().all()):
        context_free = getattr(log, "attrs", {}).get(_VOUCHED)
        if context_free is None and _VOUCHED in table:
            context_free = bool(table[_VOUCHED][kept].isin([1, "1"]).all())
    if propensity is None and not context_free:
        raise ValueError(
            "This log has no propensities, so nothing shows that its arms met the same kinds of "
            "visitors. If no choice depended on who the visitor was, pass context_free=True. "
            "Otherwise the arms cannot be compared without a propensity column."
        )
    if context_free is None and WITHHELD in table:
        context_free = None if table[WITHHELD][kept].isin([0, "False", "FALSE"]).all() else False
    if context_free is None:
        known = {*names.values(), *vector, *_BOOKKEEPING}
        bare = all(name in known or table[name].isna().all() for name in table.columns)
        context_free = propensities.shows_no_context(batch, arm, propensity, probs, bare)
    return Log(labels, arm, reward, propensity, probs, batch, bool(context_free), table, kept)


def write(
    arm: Any,
    rewards: Mapping[str, np.ndarray],
    propensity: np.ndarray,
    probs: Mapping[Any, np.ndarray],
    *,
    before: Mapping[str, Any],
    after: Mapping[str, Any],
    features: Mapping[str, Any],
    context_free: bool,
) -> pd.DataFrame:
    """The log that `read` takes. `probs` are by arm, and `before` and `after` are bookkeeping.

    Whether it is context-free is in a column, which survives saving, and in its `attrs`, which
    survive a choice of columns.
    """
    columns = {
        **before,
        "arm": arm,
        **(rewards if len(rewards) > 1 else {"reward": next(iter(rewards.values()))}),
    }
    columns |= {"propensity": propensity} | {
        f"{_COLUMNS['probs']}{label}": p for label, p in probs.items()
    }
    log = with_features({**columns, **after}, features)
    log[_VOUCHED], log.attrs[_VOUCHED] = np.int8(context_free), context_free
    return log


def with_features(columns: dict[str, Any], features: Mapping[str, Any]) -> pd.DataFrame:
    """A table of these columns and features, renamed where a log's reader would misread them."""
    taken = {*columns, *_BOOKKEEPING, *_COLUMNS}
    for name, values in features.items():
        while name in taken or name.startswith(_COLUMNS["probs"]):
            name = f"x_{name}"
        columns, taken = columns | {name: values}, taken | {name}
    return pd.DataFrame(columns)


def _decided(
    table: pd.DataFrame, kept: np.ndarray, propensity: pd.Series, reward: pd.Series
) -> np.ndarray:
    """The rows of an experiment's log to analyse: not its history, which has no ids or chances."""
    history = kept & (table["id"].isna() & propensity.isna()).to_numpy()
    ids = pd.to_numeric(table["id"][kept & ~history], errors="coerce")
    if {"time", "batch"} <= set(table.columns) and (backwards := ids.diff() <= 0).any():
        raise ValueError(
            f"id does not rise in row {backwards.idxmax()}, so rows are repeated or out of order. "
            "Use .drop_duplicates('id').sort_values('id'), or drop the column if it is not a "
            "row's id."
        )
    pending = kept & ~history & reward.isna().to_numpy()
    if pending.any():
        raise ValueError(
            f"{reward.name} is missing in row {pending.argmax()} ({pending.sum():,} such in all). "
            "If no reward means 0, call close_pending() or take log(pending=0). If rewards are "
            "only late, whatever their value, take log(pending='drop')."
        )
    if not history.any() or not (kept & ~history).any():
        return kept
    warnings.warn(
        f"{history.sum():,} rows have no id or propensity, as history given to update() does, and "
        "are left out. Take log(history=False) to silence this.",
        AnalysisWarning,
        4,
    )
    return kept & ~history


def _check_time_order(table: pd.DataFrame, kept: np.ndarray) -> None:
    """Exports often put the newest row first."""
    rows = np.flatnonzero(kept)
    sample = table.iloc[rows[:: -(-rows.size // 1000)]]
    for name, times in sample.items():
        is_time = re.match(r"\d{4}-\d\d-\d\d", str(times.iloc[0])) is not None
        if is_time and (text := times.astype(str)).nunique() > 3 and text.is_monotonic_decreasing:
            raise ValueError(
                f"Column {name!r} runs from the newest row to the oldest, but a log starts with "
                "the oldest. Reverse it with log[::-1], or drop the column if it is another time."
            )


def _column(table: pd.DataFrame, name: str, role: str) -> pd.Series:
    if name not in table:
        advice = "If the names look wrong, check the file's separator and header row."
        if role == "reward" and "arm" in table:
            advice = "If a reward has several parts, add a column that combines them."
        raise ValueError(
            f"log has no column {name!r}. {checks.suggestion(name, table.columns)} Name it with "
            f"{role}=. {advice}"
        )
    return table[name]


def _as_in_headings(labels: Labels, headings: pd.Index, prefix: str) -> Labels:
    """Numeric labels as their `p_<arm>` columns spell them. Reading makes 10 of 10.0 and "010"."""
    endings = [str(name).removeprefix(prefix) for name in headings if str(name).startswith(prefix)]
    numbers = pd.to_numeric(pd.Series(endings, dtype=object), errors="coerce").astype(float)
    spelt = {
        number: number if str(number) == text else text
        for number, text in zip(numbers.tolist(), endings, strict=True)
    }
    return tuple(
        label if f"{prefix}{label}" in headings else spelt.get(label, label) for label in labels
    )


def _vector_columns(
    table: pd.DataFrame, kept: np.ndarray, labels: Labels, prefix: str
) -> dict[str, Any]:
    """The arm of each `p_<arm>` column, if together they hold whole probability vectors."""
    pulled = {f"{prefix}{label}": label for label in labels}
    columns = [name for name in table.columns if str(name).startswith(prefix)]

    def distance_from_one(names: Iterable[str]) -> float:
        values = table.loc[kept, list(names)].apply(pd.to_numeric, errors="coerce").to_numpy(float)
        return abs(values.sum(axis=1) - 1).max()

    if lacking := [label for name, label in pulled.items() if name not in table]:
        if columns and distance_from_one(columns) <= _ROUNDING:
            raise ValueError(
                f"Arm {lacking[0]!r} was pulled, but the probabilities in {checks.brief(columns)} "
                "leave no chance for it. Correct its spelling, or that of its column."
            )
        return {}
    # Other columns with the prefix are arms that were never pulled, if the sums need them.
    if (
        len(columns) > len(pulled)
        and not distance_from_one(columns) < distance_from_one(pulled) / 10
    ):
        columns = [name for name in columns if name in pulled]

    def unpulled(text: str) -> Any:
        is_number = isinstance(labels[0], int | float) and re.fullmatch(r"-?\d+(\.\d+)?", text)
        return text if not is_number else float(text) if "." in text else int(text)

    return {name: pulled.get(name, unpulled(name.removeprefix(prefix))) for name in columns}


def _check_probs(probs: np.ndarray, arm: np.ndarray, propensity: Any, rows: np.ndarray) -> None:
    chosen, sums = probs[np.arange(arm.size), arm], probs.sum(axis=1)
    faults = {
        "do not sum to 1": abs(sums - 1) > _ROUNDING * max(1, probs.shape[1] / 2),
        "give the chosen arm a probability of 0": chosen == 0,
        "disagree with the propensity": abs(chosen - propensity) > _ROUNDING * np.sqrt(propensity),
    }
    for fault, bad in faults.items():
        if bad.any():
            raise ValueError(
                f"The arms' probabilities in row {rows[bad.argmax()]} {fault}: they are "
                f"{checks.brief(probs[bad.argmax()].tolist())}. Log them unrounded, for every arm."
            )
