"""A labelled table as a bandit."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array, lax

from bayesbandit.backend import threefry
from bayesbandit.core import Context, Decision, Environment, Problem, Rows, Support
from bayesbandit.core.component import UNPREPARED
from bayesbandit.data import checks, tables
from bayesbandit.data.features import read
from bayesbandit.data.labelling import Labels
from bayesbandit.data.schema import Schema
from bayesbandit.spaces import TopK

_FEISTEL_ROUNDS = 6


class Classification(Environment):
    """Each round shows one row's features. The arms are the classes, and the right one pays 1.

    Regret counts errors. Each replicate goes through the rows in its own random order, and
    reshuffles when they run out.

    Parameters
    ----------
    features
        A DataFrame or an array. Numbers are used as they are. Text and categorical columns become
        one column for each value. Rows that are blank throughout are dropped.
    classes
        Each row's class, or the name of the column that holds it.
    intercept
        Add a feature that is always 1.
    """

    table: np.ndarray = eqx.field(repr=False)
    answers: np.ndarray = eqx.field(repr=False)
    order_key: Array = eqx.field(repr=False)
    arms: int = eqx.field(static=True)
    labels: Labels = eqx.field(static=True)
    schema: Schema | None = eqx.field(static=True, repr=False)

    def __init__(self, features: Any, classes: Any, *, intercept: bool = True) -> None:
        tables.check_order({"features": features, "classes": classes})
        frame = _as_frame(features)
        if isinstance(classes, str):
            frame = tables.respelled(frame, [classes])
            if classes not in frame:
                raise ValueError(
                    f"features has no column {classes!r}. "
                    f"{checks.suggestion(classes, frame.columns)} If the names look wrong, check "
                    "the file's separator and header row."
                )
            classes = frame.pop(classes)
        classes = tables.column("classes", classes)
        tables.check_lengths({"features": frame, "classes": classes})
        kept = (frame.notna().any(axis=1) | classes.notna()).to_numpy()
        answers, labels = tables.categories("classes", classes, kept)
        checks.count("the number of classes", len(labels), least=2)
        columns = ({"intercept": np.ones(len(frame))} if intercept else {}) | dict(frame.items())
        checks.count("the number of features", len(columns))
        x, schema = read(columns, name="features", kept=kept)
        self.schema = schema.with_indicators()._replace(per_arm=False)
        size = 24.0 * self.schema.shape[0] * len(x)
        checks.memory("The table", size, "Use fewer rows or categories.")
        self.table = schema.indicators(x)
        self.answers, self.order_key = answers.astype(np.int32), UNPREPARED
        self.labels, self.arms = labels, len(labels)

    def problem(self) -> Problem:
        return Problem(
            self.labels,
            TopK(1).prepare(self.arms),
            Support(0, 1, integer=True),
            signal_to_noise=float(np.abs(self.table).max()),
        ).with_schema(self.schema)

    def prepare(self, replicates: int, rounds: int) -> Self:
        return self.replace(labels=(), schema=None)

    def reset(self, key: Array, replicate: Array) -> Self:
        return self.replace(order_key=jax.random.key_data(key))

    def features(self, key: Array, round: Array) -> Array:
        return jnp.broadcast_to(self.table[self._row(round)], (self.arms, self.table.shape[1]))

    def step(
        self, key: Array, context: Context, decision: Decision
    ) -> tuple[Self, Rows, dict[str, Array]]:
        right = decision.arm == self.answers[self._row(context.round)]
        rows = Rows.answering(context, decision, right.astype(float))
        return self, rows, {"regret": ~right[0], "best": right[0]}

    def _row(self, round: Array) -> Array:
        """A Feistel network shuffles the rows without storing an order for each replicate."""
        size = len(self.table)
        key = threefry.fold_in(threefry.wrap(self.order_key), round // size)
        half = max(3, -(-(size - 1).bit_length() // 2))
        mask = np.uint32(2**half - 1)

        def scramble(index: Array) -> Array:
            def mix(step: Array, halves: tuple[Array, Array]) -> tuple[Array, Array]:
                left, right = halves
                counter = right * np.uint32(_FEISTEL_ROUNDS) + step.astype("uint32")
                return right, left ^ (jax.random.key_data(threefry.fold_in(key, counter))[0] & mask)

            left, right = lax.fori_loop(0, _FEISTEL_ROUNDS, mix, (index >> half, index & mask))
            return (left << half) | right

        # Scrambling again until the index is in range keeps the map one-to-one.
        start = (round % size).astype("uint32"), jnp.asarray(True)
        found, _ = lax.while_loop(
            lambda state: state[1] | (state[0] >= size),
            lambda state: (scramble(state[0]), jnp.asarray(False)),
            start,
        )
        return found.astype("int32")


def _as_frame(features: Any) -> pd.DataFrame:
    if not (hasattr(features, "columns") or isinstance(features, dict)):
        features = pd.DataFrame(np.asarray(features)).add_prefix("x")
    frame = tables.frame(features)
    if "intercept" in frame:
        raise ValueError("features has a column 'intercept'. Drop it, as one is added by default.")
    # Spreadsheets save empty columns and row numbers, which pandas names "Unnamed: 0" and so on.
    for name in frame.columns[frame.columns.astype(str).str.match(r"Unnamed: \d+$")]:
        if frame.pop(name).notna().any():
            raise ValueError(
                f"Column {name!r} of features has no header. Name it, drop it, or read the file "
                "with index_col=0 if it holds row numbers, or with skiprows= if a title comes "
                "first."
            )
    return frame
