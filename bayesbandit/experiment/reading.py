"""Keep a stopping rule's evidence up to date with a ledger, reading only what has changed."""

import bisect
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np

from bayesbandit.designs.cells import Basis
from bayesbandit.designs.evidence import Evidence
from bayesbandit.designs.steady import Inverses, Lagged
from bayesbandit.designs.stopping import StopRule
from bayesbandit.designs.walking import Pulls, walk
from bayesbandit.storage.ledger import PENDING, Ledger

_MOST_READERS = 32
_NEAREST_STATE = 128  # rows from the end


class ReadRows(NamedTuple):
    """The evidence of a ledger's first `rows`, and how many rewards `[K]` of those are pending."""

    rows: int
    evidence: Evidence
    pending: np.ndarray
    inverses: Inverses | None = None


class Survey:
    """Facts about all of a ledger's rows.

    Attributes
    ----------
    settled
        The number of rows before the first pending one.
    low, high, is_binary
        The least and greatest reward, and whether all are 0 or 1.
    """

    def __init__(self) -> None:
        self.settled = self.pending = self._edits = 0
        self.low, self.high, self.is_binary = np.inf, -np.inf, True
        self.has_history = self.has_choices = False
        self._waiting = np.zeros(0, np.int64)

    def catch_up(self, ledger: Ledger) -> None:
        first, self._edits = ledger.first_edited(self._edits), len(ledger.edits)
        rows, kept = ledger.rows[first:], self._waiting[: self._waiting.searchsorted(first)]
        is_pending, is_history = rows["rewarded"] == PENDING, rows["rewarded"] == rows["call"]
        self._waiting = np.r_[kept, rows["id"][is_pending]]
        self.pending = self._waiting.size
        self.settled = int(self._waiting[0]) if self.pending else ledger.size
        rewards = rows["reward"][~is_pending, 0]
        self.low, self.high = rewards.min(initial=self.low), rewards.max(initial=self.high)
        self.is_binary &= bool(
            ((rewards == 0) | (rewards == 1)).all() and not rows["variance"].any()
        )
        self.has_history |= bool(is_history.any())
        self.has_choices |= not is_history.all()


class Readers:
    """The evidence for each rule and focus that was lately asked about."""

    def __init__(self) -> None:
        self.survey = Survey()
        self._readers: OrderedDict[Any, _Reader] = OrderedDict()

    def read(
        self, ledger: Ledger, rule: StopRule, basis: Basis, focus: tuple[int, ...], whole: bool
    ) -> ReadRows:
        """Read the rows before the first pending one, or the `whole` ledger.

        History may come from another time or other visitors, so it counts only without choices.
        """
        arms, choices = len(ledger.setup.labels), self.survey.has_choices
        key = arms, rule.bounds, rule.scale, basis, focus, choices, whole
        reader = self._readers.pop(key, None) or _Reader(
            rule.evidence(arms, focus, basis), choices, whole
        )
        self._readers[key] = reader
        if len(self._readers) > _MOST_READERS:
            self._readers.popitem(last=False)
        return reader.read(ledger, ledger.size if whole else self.survey.settled)


class _Reader:
    """The evidence for one rule, with a few earlier states to return to when a reward is late."""

    def __init__(self, start: Evidence, choices: bool, has_pending: bool) -> None:
        self._states = [ReadRows(0, start, np.zeros(start.earlier.offsets.size))]
        self._choices, self._has_pending, self._edits = choices, has_pending, 0

    def read(self, ledger: Ledger, end: int) -> ReadRows:
        first, edits = ledger.first_edited(self._edits), len(ledger.edits)
        states = [state for state in self._states if state.rows <= first]
        # Late rewards are mostly recent, so states are left closer together near the end.
        steps = _NEAREST_STATE << np.arange(40 if self._has_pending else 0)[::-1]
        for stop in [*(end - steps[end - steps > states[-1].rows]).tolist(), end]:
            if states[0].evidence.basis is Basis.BATCHES and self._choices and stop:
                stop = _batch_start(ledger, stop - 1)  # a batch is compared as a whole
            if stop > states[-1].rows:
                states.append(self._continued(states[-1], ledger, stop))
        self._states, self._edits = _thinned(states), edits
        return self._continued(states[-1], ledger, end)

    def _continued(self, state: ReadRows, ledger: Ledger, end: int) -> ReadRows:
        rows, evidence = ledger.rows[state.rows : end], state.evidence
        if self._choices and (is_history := rows["rewarded"] == rows["call"]).any():
            rows = rows[~is_history]
        if not len(rows):
            return state._replace(rows=end)
        pulls = _pulls(ledger, rows, evidence, self._choices)
        lagged = None
        if pulls.chances and pulls.basis is Basis.CONTEXTS:
            pulls = pulls._replace(chances=(lagged := Lagged(pulls.chances, state.inverses)))
        pending = np.bincount(pulls.arm[rows["rewarded"] == PENDING], minlength=pulls.arms)
        evidence = walk(evidence, pulls, int(evidence.earlier.rows))
        inverses = lagged.inverses if lagged else None
        return ReadRows(end, evidence, state.pending + pending, inverses)


def _thinned(states: list[ReadRows]) -> list[ReadRows]:
    """Keep states whose distances from the end about double."""
    kept = [states[-1]]
    for earlier, state in zip(states[-3::-1], states[-2:0:-1], strict=False):
        if kept[-1].rows - earlier.rows > states[-1].rows - kept[-1].rows:
            kept.append(state)
    return states[:1] * (len(states) > 1) + kept[::-1]


def _batch_start(ledger: Ledger, row: int) -> int:
    """The first row that was chosen with no other kind of call between it and this one."""
    calls = ledger.rows["call"]
    return bisect.bisect_left(calls, ledger.batches[calls[row] - 1])


def _pulls(ledger: Ledger, rows: np.ndarray, evidence: Evidence, are_choices: bool) -> Pulls:
    arms, basis, calls = len(ledger.setup.labels), evidence.basis, rows["call"]
    reward = np.where(rows["rewarded"] == PENDING, np.nan, rows["reward"][:, 0])
    pulls = Pulls(arms, basis, rows["arm"], reward, calls)
    if not are_choices:
        return pulls._replace(count=rows["count"], variance=_variances(rows, evidence))
    if basis is Basis.BATCHES:
        batches = np.array(ledger.batches[calls[0] - 1 : calls[-1]])
        return pulls._replace(group=batches[calls - calls[0]])

    def chances(at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        probs = ledger.vectors[rows["vector"][at]]
        return probs, probs if basis is Basis.CHANCES else ledger.active_in(calls[at])

    return pulls._replace(group=rows["vector"], chances=chances)


def _variances(rows: np.ndarray, evidence: Evidence) -> np.ndarray:
    """Totals' variances. Where those were not given, the most that the rule allows."""
    count, mean, variance = rows["count"], rows["reward"][:, 0], rows["variance"]
    if evidence.bounded:
        most = (mean - evidence.low) * (evidence.low + evidence.width - mean)
        return np.where(np.isnan(variance), most * count / np.maximum(count - 1, 1), variance)
    if np.isnan(variance).any() and not evidence.scale:
        raise ValueError(
            "Some totals have no variance=, so their noise is unknown. Pass StopRule(scale=the "
            "noise's sd) or StopRule(bounds=(least, greatest)), or stop with max_loss=."
        )
    return np.nan_to_num(variance, nan=evidence.scale**2)
