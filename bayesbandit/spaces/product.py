"""Architectures: one option in each of some named slots."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from bayesbandit import random
from bayesbandit.core import Cost, Space
from bayesbandit.core.component import Leaf
from bayesbandit.data import checks
from bayesbandit.data.labelling import Labels
from bayesbandit.spaces.combinatorial import capped

MOST_LISTED = 2**20


class _Choices:
    """Options may be any objects, which JAX need not look into."""

    def __init__(self, options: dict[str, list[Any]], feasible: Callable[..., Any] | None) -> None:
        self.options, self.feasible = options, feasible


class Product(Space):
    """One option for each slot. Each pair of a slot and an option is an arm.

    Parameters
    ----------
    slots
        A dict from each slot's name to its options, which may be any objects.
    feasible
        A function that says whether an architecture, given as a dict by slot, is allowed.

    Examples
    --------
    >>> Product({"width": [16, 32, 64], "activation": ["relu", "tanh"]})
    Product(2 slots, 6 architectures)
    """

    choices: Any = eqx.field(static=True)
    allowed: Leaf
    """In a simulation, whether each architecture is feasible."""
    sizes: tuple[int, ...] = eqx.field(static=True)
    slots: int = eqx.field(static=True)
    arms: int = eqx.field(static=True)
    ordinal: ClassVar[bool] = False

    def __init__(
        self, slots: Mapping[str, Any], feasible: Callable[..., Any] | None = None
    ) -> None:
        if not isinstance(slots, Mapping) or not slots:
            raise TypeError(
                f"slots must be a dict of options by name, but it is {checks.brief(slots)}."
            )
        if feasible is not None and not callable(feasible):
            raise TypeError(f"feasible must be a function, but it is {checks.brief(feasible)}.")
        options = {}
        for name, given in slots.items():
            if not (isinstance(given, Sequence) or hasattr(given, "tolist")) or isinstance(
                given, str
            ):
                raise TypeError(
                    f"slots[{name!r}] must be a list of options, but it is {checks.brief(given)}."
                )
            checks.count(f"the number of options for {name!r}", len(given), most=100_000)
            options[name] = given.tolist() if hasattr(given, "tolist") else list(given)
            if pd.Index([_distinct(option) for option in options[name]]).has_duplicates:
                raise ValueError(f"slots[{name!r}] lists an option twice. Give each once.")
        self.choices, self.allowed = _Choices(options, feasible), None
        self.sizes = tuple(map(len, options.values()))
        self.slots, self.arms = len(self.sizes), sum(self.sizes)

    @property
    def size(self) -> int:
        """The number of architectures, feasible or not."""
        return math.prod(self.sizes)

    def cost(self) -> Cost:
        return Cost(work=self.size // self.arms + 1 if self.allowed is not None else 1)

    @property
    def starts(self) -> np.ndarray:
        """Each slot's first arm."""
        return np.cumsum((0, *self.sizes[:-1]), dtype=np.int32)

    @property
    def labels(self) -> Labels:
        labels: dict[str, None] = {}
        for name, options in self.choices.options.items():
            for number, option in enumerate(options):
                label = f"{name}={_text(option)}"
                labels[f"{label} ({number})" if label in labels else label] = None
        return tuple(labels)

    def architecture(self, options: Sequence[int]) -> dict[str, Any]:
        """The architecture with these indices of options."""
        return {
            name: own[i]
            for (name, own), i in zip(self.choices.options.items(), options, strict=True)
        }

    def is_feasible(self, options: Sequence[int]) -> bool:
        if self.choices.feasible is None:
            return True
        answer = self.choices.feasible(architecture := self.architecture(options))
        if answer is None:
            raise TypeError(
                f"feasible must return True or False, but gave None for {architecture}."
            )
        return bool(answer)

    def table(self) -> pd.DataFrame:
        """Every architecture, feasible or not, with the last slot changing fastest."""
        checks.count("the number of architectures to list", self.size, most=MOST_LISTED)
        indices = np.unravel_index(np.arange(self.size), self.sizes)
        return pd.DataFrame(self.columns(np.transpose(indices)))

    def columns(self, options: np.ndarray) -> dict[str, Any]:
        """By slot, the options at the indices `[N, slots]`, with the types that they had."""
        found = {}
        for (name, own), chosen in zip(self.choices.options.items(), options.T, strict=True):
            column = pd.Series(np.fromiter(own, object, len(own)), dtype=object)
            is_alike = len({*map(type, own)}) == 1
            found[name] = (column.infer_objects() if is_alike else column).take(chosen)
        return {name: column.reset_index(drop=True) for name, column in found.items()}

    def prepare(self, arms: int) -> "Product":
        if arms != self.arms:
            raise ValueError(
                f"This Product has {self.arms} options in all, but there are {arms} arms."
            )
        if self.allowed is not None:
            return self
        if self.size > MOST_LISTED:
            raise ValueError(
                f"Only Search takes over {MOST_LISTED:,} architectures, and this space has "
                f"{self.size:.3g}. For a semi-bandit, use Partition."
            )
        allowed = np.ones(self.size, bool)
        if self.choices.feasible is not None:
            allowed[:] = [self.is_feasible(options) for options in np.ndindex(self.sizes)]
        if not allowed.any():
            raise ValueError("No architecture is feasible. Loosen the constraint.")
        # Without the options, spaces of one shape share a compilation.
        return self.replace(allowed=allowed, choices=None)

    def totals(self, scores: Any) -> Any:
        """The sum of `scores[K]` for every architecture, in the order of `table`."""
        total = scores[self.starts[-1] :]
        for start, size in zip(self.starts[-2::-1], self.sizes[-2::-1], strict=True):
            total = (scores[start : start + size, None] + total).ravel()
        return total

    def row(self, options: Array) -> Array:
        """Where an architecture is in `table`."""
        return (options * self._strides).sum(axis=-1)

    def best(self, key: Array, scores: Array, skipped: Any = False) -> Array:
        """The best of the feasible architectures that are not `skipped`, or else of them all."""
        scores = capped(scores, self.slots)
        left = self.allowed & ~jnp.asarray(skipped)
        row = random.argmax(
            key, jnp.where(left | (self.allowed & ~left.any()), self.totals(scores), -jnp.inf)
        )
        arms = self.starts + row // self._strides % np.array(self.sizes, np.int32)
        return jnp.where(row < 0, random.NO_ARM, arms)

    def random(self, key: Array) -> Array:
        return self.best(key, jnp.zeros(self.arms))

    @property
    def _strides(self) -> np.ndarray:
        return np.cumprod((1, *self.sizes[:0:-1]))[::-1].astype(np.int32)

    def __repr__(self) -> str:
        count = f"{self.size:,}" if self.size < 1e9 else f"about 1e{math.log10(self.size):.0f}"
        return f"Product({self.slots} slots, {count} architectures)"


def _distinct(option: Any) -> str:
    """Options are the same if they print alike, with any addresses of the objects in them."""
    return f"object {id(option)}" if callable(option) else str(option)


def _text(option: Any) -> str:
    """A name that is the same in the next process."""
    return getattr(option, "__name__", None) or re.sub(r" at 0x\w+", "", str(option))
