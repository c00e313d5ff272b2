"""The set of values that a reward can take."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Support:
    """An interval, or the whole numbers in one, or a list of values.

    Examples
    --------
    >>> print(Support(0, 1, integer=True), "|", Support(0), "|", Support())
    0 or 1 | numbers from 0 up | finite numbers
    """

    low: float = -math.inf
    high: float = math.inf
    integer: bool = False
    values: tuple[float, ...] | None = None

    @classmethod
    def of(cls, values: np.ndarray) -> "Support":
        """Exactly these values."""
        listed = tuple(np.unique(values).tolist())
        return cls(listed[0], listed[-1], all(value % 1 == 0 for value in listed), listed)

    def contains(self, rewards: np.ndarray) -> np.ndarray:
        """Whether each reward is possible."""
        if self.values is not None:
            return np.isin(rewards, self.values)
        inside = np.isfinite(rewards) & (rewards >= self.low) & (rewards <= self.high)
        return inside & (rewards == np.floor(rewards)) if self.integer else inside

    def covers(self, other: "Support") -> bool:
        """Whether every reward in `other` is possible here."""
        if other.values is not None:
            return bool(self.contains(np.array(other.values)).all())
        if self.values is not None:
            return (
                other.integer
                and other.high - other.low < len(self.values)
                and bool(self.contains(np.arange(other.low, other.high + 1)).all())
            )
        return self.low <= other.low and other.high <= self.high and other.integer >= self.integer

    def __str__(self) -> str:
        if self.values is not None:
            return "one of " + ", ".join(f"{value:g}" for value in self.values)
        if self.integer and self.high == self.low + 1:
            return f"{self.low:g} or {self.high:g}"
        kind = "whole number" if self.integer else "number"
        # An open end at zero is stored as the smallest positive float.
        start = "above 0" if 0 < self.low < 1e-300 else f"from {self.low:g}"
        if self.high == math.inf:
            ending = " up" if start.startswith("from") else ""
            return f"finite {kind}s" if self.low == -math.inf else f"{kind}s {start}{ending}"
        return f"{kind}s {start} {'to' if start[0] == 'f' else 'and up to'} {self.high:g}"
