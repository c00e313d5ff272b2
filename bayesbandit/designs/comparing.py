"""Choose how a log's arms can be compared at the same times."""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayesbandit.data import checks, logs
from bayesbandit.data.propensities import mismatched
from bayesbandit.designs.cells import Basis
from bayesbandit.designs.steady import Lagged, carried
from bayesbandit.designs.walking import Pulls

METHODS = {
    Basis.CHANCES: "concurrent",
    Basis.CONTEXTS: "concurrent, lagged weights",
    Basis.PROPENSITY: "concurrent, lagged weights",
    Basis.BATCHES: "within batches",
}
_ROWS_IN_A_CELL = 5  # with fewer, too many batches lack an arm
_ROUNDING = 1e-3


class Design(NamedTuple):
    """A log's rows, the row `[K]` at which each arm `joined`, and whether chance played no part."""

    pulls: Pulls
    joined: np.ndarray
    is_deterministic: bool = False


def design(log: logs.Log, constant_rates: bool = False) -> Design | None:
    """None, with a warning, if wrong propensities leave no way to compare the arms."""
    arms, size = len(log.labels), log.arm.size
    joined = np.full(arms, size)
    np.minimum.at(joined, log.arm, np.arange(size))
    if log.propensity is None or (constant_rates and log.context_free):
        return Design(_by_batch(log), joined)
    if log.context_free and _is_deterministic(log):
        return Design(_by_batch(log), joined, is_deterministic=True)
    if (wrong := mismatched(log.arm, arms, log.propensity, log.probs, allow_absence=True)).any():
        warn_of_mismatch(log, wrong, 5)
        return Design(_by_batch(log), joined) if log.context_free else None
    probs = _whole_vectors(log) if log.probs is None else log.probs
    if probs is not None:
        joined = np.where((probs > 0).any(axis=0), (probs > 0).argmax(axis=0), size)
        return Design(_by_vector(log, probs), joined)
    if log.context_free and log.batch is not None:
        cells = pd.unique(log.batch * arms + log.arm).size
        if cells * _ROWS_IN_A_CELL <= size:
            return Design(_by_batch(log), joined)
    rows = np.arange(size)
    return Design(
        Pulls(
            arms,
            Basis.PROPENSITY,
            log.arm,
            log.reward,
            rows,
            carried(log.arm, arms, log.propensity),
        ),
        joined,
    )


def warn_of_mismatch(log: logs.Log, wrong: np.ndarray, stacklevel: int) -> None:
    warnings.warn(
        f"The pulls of arms {checks.brief([log.labels[arm] for arm in wrong.nonzero()[0]])} "
        "contradict their propensities, so those were not used. Check that the log is whole, "
        "unrounded and in time order. If arms came or went, add a p_<arm> column for each.",
        logs.AnalysisWarning,
        stacklevel,
    )


def _is_deterministic(log: logs.Log) -> bool:
    """Whether most choices were certain, even among those of the less pulled arms."""
    others = log.propensity[log.arm != log.counts.argmax()]
    return bool(2 * np.count_nonzero(others == 1) > others.size)


def _by_batch(log: logs.Log) -> Pulls:
    batch = np.arange(log.arm.size) if log.batch is None else log.batch
    order = np.argsort(batch, kind="stable")
    return Pulls(len(log.labels), Basis.BATCHES, log.arm[order], log.reward[order], batch[order])


def _whole_vectors(log: logs.Log) -> np.ndarray | None:
    """Every arm's probability, where the propensities imply it: for two arms, or a fixed split."""
    arms, own = len(log.labels), log.propensity
    split = np.zeros(arms)
    split[log.arm] = own
    if (split[log.arm] == own).all() and abs(split.sum() - 1) < _ROUNDING * arms:
        return np.broadcast_to(split, (own.size, arms))
    if arms == 2:
        return np.where(log.arm[:, None] == np.arange(2), own[:, None], 1 - own[:, None])
    return None


def _by_vector(log: logs.Log, probs: np.ndarray) -> Pulls:
    arms, rows = len(log.labels), np.arange(log.arm.size)
    if log.context_free:
        group = np.r_[0, (probs[1:] != probs[:-1]).any(axis=1).cumsum()]
        return Pulls(arms, Basis.CHANCES, log.arm, log.reward, group, lambda at: (probs[at],) * 2)
    last = rows[-1] - (probs[::-1] > 0).argmax(axis=0)
    chances = Lagged(lambda at: (probs[at], at[:, None] <= last))
    return Pulls(arms, Basis.CONTEXTS, log.arm, log.reward, rows, chances)
