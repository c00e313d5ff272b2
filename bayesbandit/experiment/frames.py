"""Between a ledger's rows and users' tables."""

import math
import warnings
from typing import Any

import numpy as np
import pandas as pd

from bayesbandit.data import checks, logs, tables
from bayesbandit.data.labelling import Labels
from bayesbandit.data.logs import AnalysisWarning
from bayesbandit.experiment import inputs
from bayesbandit.experiment.recorder import Learner, Recorder, read_rewards
from bayesbandit.models import observations
from bayesbandit.models import totals as totalling
from bayesbandit.storage.ledger import PENDING, Ledger

_MOST_PROBS = 100_000_000
_MOST_ROUNDS = 2**53


def history(
    recorder: Recorder, arms: Any, given: dict[str, Any], x: Any
) -> tuple[np.ndarray, Learner]:
    """New rows from the arguments of `update`, and the learner that can learn from them."""
    ledger = recorder.ledger
    is_one = tables.is_scalar(arms) or (isinstance(arms, tuple) and arms in ledger.positions)
    if is_one:
        columns = [c for v in given.values() for c in (v.values() if isinstance(v, dict) else [v])]
        arms = [arms] * max((len(c) for c in columns if not tables.is_scalar(c)), default=1)
    arm = tables.arm_indices(arms, ledger.setup.labels, positions=False)
    if "rewards" not in given:
        given = totalling.in_order(given, arm, ledger.setup.labels)
    for name, values in (given | {"x": x}).items():
        tables.check_keys("arm", arms, name, values, ledger.positions)
    x, features = inputs.pulled_features(x, arm.size, ledger, recorder.learner.wanted)
    learner = recorder.learner_for(features, x)
    deployment, slots = learner.deployment, learner.deployment.space.slots
    is_single = given.keys() == {"rewards"}
    given = observations.by_site(deployment.sites, given["rewards"]) if is_single else given
    given = {name: tables.repeated(values, arm.size) for name, values in given.items()}
    tables.check_lengths({"arms": arm, **given})
    if not is_single:
        totalling.check_one_part(deployment.sites)
    found = {"row": np.arange(arm.size)} if is_single else totalling.read(given, deployment.support)
    source = found.pop("row")
    rows = np.zeros(source.size, learner.setup.row_type)
    for name, values in (
        found | {"arm": arm[source]} | ({} if x is None else {"x": x[source]})
    ).items():
        rows[name] = values
    if is_single:
        rows["reward"], rows["count"] = read_rewards(deployment, rows, given), 1
        rows["round"] = ledger.rounds + source // slots
    else:
        span = math.ceil(rows["count"].sum() / slots)
        checks.count("the number of observations", ledger.rounds + span, 0, _MOST_ROUNDS)
        rows["span"], rows["round"] = span, ledger.rounds + span - 1
    rows["id"], rows["vector"], rows["propensity"] = ledger.size + np.arange(len(rows)), -1, np.nan
    rows["call"] = rows["rewarded"] = recorder.next_call(learner)
    return rows, learner


def choices(rows: np.ndarray, labels: Labels, visitor: np.ndarray | None) -> pd.DataFrame:
    columns = {"id": rows["id"], "arm": _labelled(rows, labels)}
    last = {"propensity": rows["propensity"]} if visitor is None else {"visitor": visitor}
    return pd.DataFrame(columns | last)


def times(ledger: Ledger, rows: np.ndarray) -> pd.DatetimeIndex:
    return pd.to_datetime((ledger.times(rows["call"]) * 1e6).astype("datetime64[us]"), utc=True)


def totals(ledger: Ledger) -> pd.DataFrame:
    rows = ledger.rows[ledger.rows["span"] > 0]
    columns = {"time": times(ledger, rows), "arm": _labelled(rows, ledger.setup.labels)}
    columns |= {"count": rows["count"].astype(np.int64), "mean": rows["reward"][:, 0]}
    columns["variance"] = rows["variance"]
    return logs.with_features(columns, _features(ledger, rows))


def log(
    ledger: Ledger, learner: Learner, pending: Any, history: bool, probs: bool | None
) -> pd.DataFrame:
    setup, rows = ledger.setup, ledger.rows
    is_history = rows["rewarded"] == rows["call"]
    kept = (rows["span"] == 0) & (~is_history | bool(history))
    if isinstance(pending, str) and pending not in ("keep", "drop"):
        raise ValueError(f"pending must be 'keep', 'drop' or a number, but it is {pending!r}.")
    kept &= (rows["rewarded"] != PENDING) | (pending != "drop")
    rows, is_history = rows[kept], is_history[kept]
    if not isinstance(pending, str):
        rows["reward"][rows["rewarded"] == PENDING] = checks.number("pending", pending)
    ids = pd.arrays.IntegerArray(rows["id"].copy(), is_history) if is_history.any() else rows["id"]
    arm: Any = _labelled(rows, setup.labels)
    if len({tables.spelling(label) for label in setup.labels}) < len(setup.labels):
        arm = pd.Categorical(arm)  # these labels do differ, however alike they look
    by_arm = {}
    cells = len(rows) * len(setup.labels) * (ledger.vector_count > 0)
    if probs is None and cells > _MOST_PROBS:
        warnings.warn(
            f"The columns p_<arm> would hold {cells:,} numbers, and are left out. Pass probs=True "
            "to add them, or False to silence this.",
            AnalysisWarning,
            3,
        )
    elif ledger.vector_count and (probs is None or probs):
        checks.memory("The log's probabilities", 24.0 * cells, "Pass probs=False.")
        vectors = ledger.vectors.T[:, rows["vector"]]
        vectors[:, rows["vector"] < 0] = np.nan
        by_arm = dict(zip(setup.labels, vectors, strict=True))
    columns = {
        "batch": pd.factorize(2 * np.array(ledger.batches)[rows["call"] - 1] - is_history)[0]
    }
    if learner.deployment and learner.deployment.space.slots > 1:
        columns["round"] = rows["round"]
    if "available" in ledger.dependence:  # a column, so that it survives saving
        withheld = np.array(
            [call.kind == "choose" and call.details == "available" for call in ledger.calls]
        )
        columns[logs.WITHHELD] = withheld[rows["call"] - 1]
    return logs.write(
        arm,
        dict(zip(setup.sites, rows["reward"].T, strict=True)),
        rows["propensity"],
        by_arm,
        before={"id": ids, "time": times(ledger, rows)},
        after=columns,
        features=_features(ledger, rows),
        context_free=not ledger.dependence,
    )


def _features(ledger: Ledger, rows: np.ndarray) -> dict[str, Any]:
    schema = ledger.setup.features
    return {} if schema is None else schema.table(rows["x"])


def _labelled(rows: np.ndarray, labels: Labels) -> pd.Index:
    return tables.arm_index(labels, None)[rows["arm"]]
