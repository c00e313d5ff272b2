"""All that an experiment was told and decided, in memory. Everything else is derived from it."""

import bisect
from array import array
from collections.abc import Hashable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from bayesbandit.data.labelling import Labels
from bayesbandit.data.schema import Schema

PENDING = 0
"""The `rewarded` call of a row that has no reward yet. Calls count from 1."""


class Setup(NamedTuple):
    """What the policy's state depends on, besides the rows. A new one means a refit.

    Attributes
    ----------
    priors
        The settings of each arm that was added since the policy was given. Those arms come last.
    sites
        The names of a reward's parts.
    identity
        What tells this policy from others, in a file.
    """

    seed: int
    labels: Labels
    horizon: int | None
    features: Schema | None = None
    priors: tuple[dict[str, Any], ...] = ()
    sites: tuple[str, ...] = ("reward",)
    identity: dict[str, Any] | None = None

    @property
    def row_type(self) -> np.dtype:
        return _row_type(len(self.sites), self.features and self.features.shape)


class Call(NamedTuple):
    """One call that changed an experiment. docs/storage.md lists the kinds and their details."""

    kind: str
    time: float
    details: Any = None


class Entry(NamedTuple):
    """A call, with the rows that it adds or rewards, and the probability vectors that it adds."""

    call: Call
    rows: np.ndarray | None = None
    vectors: np.ndarray | None = None


@cache
def _row_type(sites: int, x_shape: tuple[int, ...] | None) -> np.dtype:
    """A row is one pull, or with a `span`, totals of `count` pulls over that many rounds.

    `call` made it and `rewarded` gave its reward. `vector` is -1 where probabilities are unknown.
    """
    whole = ["id", "call", "arm", "vector", "round", "span", "rewarded"]
    fields: list[Any] = [(name, "i8") for name in whole]
    fields += [(name, "f8") for name in ("propensity", "count", "variance")]
    fields += [("reward", "f8", (sites,))] + ([] if x_shape is None else [("x", "f8", x_shape)])
    return np.dtype(fields)


class Ledger:
    """An experiment's calls, rows and probability vectors.

    Arrays grow by doubling, so a call costs the same however many came before.
    """

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.setups: dict[int, Setup] = {}
        self.retired: set[int] = set()
        self.names: set[str] = set()
        self.size = self.vector_count = 0
        self.touched = 0
        """No row before this one has changed since it was last set."""
        self.edits = array("q")
        """The first row of each addition or replacement so far."""
        self.batches = array("q")
        """For each call, the latest one up to it that was not a choice."""
        self.dependence: set[str] = set()
        """What of the visitor any choice depended on: "x", "available", both or neither."""
        self._active_since: dict[int, np.ndarray] = {}
        self._rows: np.ndarray = np.zeros(0)
        self._vectors = np.zeros((0, 0))
        self.setup: Setup
        self.active: np.ndarray
        self.positions: dict[Hashable, int]

    @property
    def rows(self) -> np.ndarray:
        return self._rows[: self.size]

    @property
    def vectors(self) -> np.ndarray:
        """The distinct probabilities `[D, K]` that arms were drawn from."""
        return self._vectors[: self.vector_count]

    @property
    def next_call(self) -> int:
        return len(self.calls) + 1

    @property
    def rounds(self) -> int:
        return int(self._rows["round"][self.size - 1]) + 1 if self.size else 0

    def rewarded(self, after: int = PENDING, before: float = np.inf, first: int = 0) -> np.ndarray:
        """The rows whose rewards came between two calls, from row `first` on."""
        rows = self.rows[first:]
        return rows[(rows["rewarded"] > after) & (rows["rewarded"] < before)]

    def pending(self) -> np.ndarray:
        return self.rows[self.rows["rewarded"] == PENDING]

    def first_edited(self, edits: int) -> int:
        """The first row that was added or changed after that many `edits`."""
        return min(self.edits[edits:], default=self.size)

    def active_in(self, calls: np.ndarray) -> np.ndarray:
        """Which arms `[N, K]` could be chosen in these calls."""
        which, index = np.unique(np.searchsorted([*self._active_since], calls), return_inverse=True)
        stages, arms = [*self._active_since.values()], len(self.setup.labels)
        return np.array([np.pad(stages[i - 1], (0, arms - stages[i - 1].size)) for i in which])[
            index
        ]

    def joined(self) -> np.ndarray:
        """The number of rows `[K]` before each arm was added."""
        rows = np.zeros(len(self.setup.labels))
        for call, setup in reversed(self.setups.items()):
            rows[: len(setup.labels)] = bisect.bisect_left(self.rows["call"], call)
        return rows

    def times(self, calls: np.ndarray) -> np.ndarray:
        return np.array([call.time for call in self.calls])[calls - 1]

    def add(self, entries: list[Entry], calls: int, vectors: int) -> None:
        """Add entries after that many calls and vectors. Doing so again changes nothing."""
        del self.calls[calls:], self.batches[calls:]
        self.vector_count = vectors
        for call, rows, probs in entries:
            self.add_call(call)
            if probs is not None:
                self.add_vectors(probs)
            if rows is not None and len(rows):
                self.put_rows(rows)

    def add_call(self, call: Call) -> None:
        if call.kind == "setup":
            self._arrange(call.details)
            self.setups[self.next_call] = call.details
        elif call.kind == "retire":
            self.retired.add(call.details)
        elif call.kind == "restore":
            self.retired.discard(call.details)
        elif call.kind in ("update", "totals") and call.details is not None:
            self.names.add(call.details)
        if call.kind in ("setup", "retire", "restore"):
            self.active = ~np.isin(np.arange(len(self.setup.labels)), list(self.retired))
            self._active_since[self.next_call] = self.active
        if call.kind == "choose" and call.details:
            self.dependence.add(call.details)
        self.batches.append(self.batches[-1] if call.kind == "choose" else self.next_call)
        self.calls.append(call)

    def add_vectors(self, vectors: np.ndarray) -> None:
        """Vectors from before an arm was added are shorter, and give it 0."""
        end = self.vector_count + len(vectors)
        self._vectors = _with_room(self._vectors, end)
        self._vectors[self.vector_count : end, : vectors.shape[1]] = vectors
        self.vector_count = end

    def put_rows(self, rows: np.ndarray) -> None:
        """Add rows, or replace those with the same ids, which must be in rising order."""
        end = max(self.size, int(rows["id"][-1]) + 1)
        self._rows = _with_room(self._rows, end)
        self.edits.append(int(rows["id"][0]))
        self._rows[rows["id"]] = rows
        self.size, self.touched = end, min(self.touched, int(rows["id"][0]))

    def _arrange(self, setup: Setup) -> None:
        if not self.size:
            self._rows = np.zeros(0, setup.row_type)
        extra = len(setup.labels) - self._vectors.shape[1]
        self._vectors = np.pad(self._vectors, ((0, 0), (0, extra)))
        self.setup = setup
        self.positions = {label: position for position, label in enumerate(setup.labels)}


def _with_room(old: np.ndarray, size: int) -> np.ndarray:
    if size <= len(old):
        return old
    larger = np.zeros((max(size, 2 * len(old)), *old.shape[1:]), old.dtype)
    larger[: len(old)] = old
    return larger
