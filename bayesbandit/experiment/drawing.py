"""Turn a policy's probabilities into new rows."""

from typing import Any

import numpy as np

from bayesbandit.core import EMPTY
from bayesbandit.data import checks
from bayesbandit.experiment.recorder import Learner
from bayesbandit.storage.ledger import Ledger

_STREAM = 0x42616E64


class Drawer:
    """Draws visitors' arms. Row i uses the i-th word of one stream, so only the seed is stored."""

    def __init__(self, seed: int) -> None:
        # Not the stream of `default_rng(seed)`, from which a rehearsal may draw its rewards.
        own = np.random.SeedSequence(seed, spawn_key=(_STREAM,))
        self._stream, self._position = np.random.PCG64(own), 0
        self._start = self._stream.state
        self._cached: tuple[Any, Any, Any] = None, None, None

    def draw(
        self, learner: Learner, ledger: Ledger, count: int, available: np.ndarray, x: Any
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Rows for `count` visitors, and the probability vectors that `ledger` lacks for them."""
        deployment, row_type = learner.deployment, learner.setup.row_type
        if count > 10_000:
            size = 3.0 * count * deployment.space.slots * row_type.itemsize
            checks.memory(f"{count:,} choices", size, "Lower n.")
        visitor, vectors = np.arange(count), None
        if deployment.space.is_single:
            rows = np.zeros(count, row_type)
            vectors = self._draw_arms(rows, self._probs(learner, available, x), ledger)
        else:
            arms = deployment.actions(learner.state, available, x, ledger.rounds + visitor)
            visitor = (arms != EMPTY).nonzero()[0]
            rows = np.zeros(visitor.size, row_type)
            rows["arm"], rows["propensity"], rows["vector"] = arms[arms != EMPTY], np.nan, -1
        rows["id"] = np.arange(ledger.size, ledger.size + len(rows))
        rows["round"], rows["reward"] = ledger.rounds + visitor, np.nan
        if x is not None:
            visitor = visitor if len(x) > 1 else 0 * visitor
            rows["x"] = x[visitor, rows["arm"]] if learner.setup.features.per_arm else x[visitor]  # type: ignore[union-attr]
        return rows, vectors

    def _probs(self, learner: Learner, available: np.ndarray, x: Any) -> tuple[np.ndarray, Any]:
        """Distinct vectors `[D, K]`, and each visitor's among them unless there is only one."""
        if x is not None:
            probs = learner.deployment.probs(learner.state, available, x)
            return probs, np.arange(len(probs))
        if len(available) > 1:
            packed = np.packbits(available, axis=1)
            _, first, which = np.unique(packed.view(f"V{packed.shape[1]}")[:, 0], True, True)
            return learner.deployment.probs(learner.state, available[first], None), which
        if self._cached[0] is not learner.state or self._cached[1] != available.tobytes():
            probs = learner.deployment.probs(learner.state, available, None)
            self._cached = learner.state, available.tobytes(), probs
        return self._cached[2], None

    def _draw_arms(self, rows: np.ndarray, drawn_from: Any, ledger: Ledger) -> np.ndarray | None:
        (probs, which), levels = drawn_from, self._uniforms(ledger.size, len(rows))
        below = probs.cumsum(axis=1)
        if len(probs) == 1:
            arms = below[0, :-1].searchsorted(levels * below[0, -1], "right")
            is_known = ledger.vector_count > 0 and (ledger.vectors[-1] == probs[0]).all()
            rows["arm"], rows["propensity"] = arms, probs[0, arms]
            rows["vector"] = ledger.vector_count - is_known
            return None if is_known else probs
        # A binary search of each visitor's own vector, without a copy of it for each.
        arms, levels, last = (
            np.zeros(len(rows), np.int64),
            levels * below[which, -1],
            below.shape[1] - 1,
        )
        for bit in reversed(range(last.bit_length())):
            further = np.minimum(arms + 2**bit, last)
            arms = np.where(below[which, further - 1] <= levels, further, arms)
        rows["arm"], rows["propensity"] = arms, probs[which, arms]
        rows["vector"] = ledger.vector_count + which
        return probs

    def _uniforms(self, first: int, count: int) -> np.ndarray:
        position, self._position = self._position, -1
        if position != first:
            self._stream.state = self._start
            self._stream.advance(first)
        words = self._stream.random_raw(count)
        self._position = first + count
        return (words >> np.uint64(12)) * 2.0**-52
