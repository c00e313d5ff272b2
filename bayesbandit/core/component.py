"""The frozen pytree that policies, beliefs, spaces and environments are made of.

All are written for one replicate. Their numbers are array leaves, so new values compile nothing.
Methods that take a `key` are traced by JAX; the others run once, in Python.
"""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

import equinox as eqx
import jax
import numpy as np
from jax import Array

from bayesbandit.data import checks

Leaf: TypeAlias = Any
"""An array that is NumPy's in some calls and JAX's in others, which no static type covers."""

UNPREPARED: Any = None
"""The value of a field until `prepare` or `reset` fills it."""


class Cost(NamedTuple):
    """What a component asks of the code that runs it. It sizes blocks and chooses precision.

    Attributes
    ----------
    work
        About how many numbers it handles for each arm in a round.
    width
        About how many numbers one row's update involves.
    draws
        How many draws it holds in place of a distribution.
    stored
        How many numbers a replicate keeps in buffers.
    is_iterative
        Whether an update can take a long time, which depends on the data. Replicates then run one
        at a time, so that none waits for another.
    needs_float64
        Whether float32 would give other answers.
    needs_probs
        Whether `update` may read `rows.probs`. If not, an experiment saves building them.
    """

    work: int = 1
    width: int = 1
    draws: int = 0
    stored: int = 0
    is_iterative: bool = False
    needs_float64: bool = False
    needs_probs: bool = False


def total_cost(*components: "Component") -> Cost:
    """The cost of some components and all their parts. Buffers add up, and the rest do not."""
    costs = [part.cost() for component in components for part in component.parts()]
    return Cost(*map(max, zip(*costs, strict=True)))._replace(stored=sum(c.stored for c in costs))


class Component(eqx.Module):
    """A frozen dataclass that is a pytree."""

    if not TYPE_CHECKING:
        # Equinox wraps a method as a pytree at each use, which took a third of a small call.
        __getattribute__ = object.__getattribute__

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        names = {field.name for field in dataclasses.fields(self)}
        # Not `copy.copy`: Equinox would keep the copy for ever, as one that is being initialised.
        result = object.__new__(type(self))
        vars(result).update(vars(self))
        for name, value in changes.items():
            if name not in names:
                raise TypeError(
                    f"{type(self).__name__} has no field {name!r}. {checks.suggestion(name, names)}"
                )
            object.__setattr__(result, name, value)
        return result

    def cost(self) -> Cost:
        """What it asks for itself, apart from the components nested in it."""
        return Cost()

    def parts(self) -> Iterator["Component"]:
        """This component, and all those nested in it."""
        yield self
        values = [getattr(self, field.name) for field in dataclasses.fields(self)]
        for node in jax.tree.leaves(values, is_leaf=lambda node: isinstance(node, Component)):
            if isinstance(node, Component):
                yield from node.parts()

    def as_arrays(self) -> Self:
        """A copy whose numbers are NumPy arrays, so that equal shapes share a compilation."""

        def convert(path: Any, leaf: Any) -> Any:
            if isinstance(leaf, Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                return leaf
            array = np.array(leaf)
            if array.dtype.kind not in "biuf":
                raise TypeError(
                    f"{type(self).__name__}{jax.tree_util.keystr(path)} is {checks.brief(leaf)}, "
                    "which is not a number or an array. Declare the field with "
                    "equinox.field(static=True)."
                )
            return array.astype(np.float64) if array.dtype.kind == "f" else array

        return jax.tree.map_with_path(convert, self)

    def _repr_fields(self) -> dict[str, str]:
        """The settings in its repr. One that is named "" is shown without a name."""
        values = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.repr}
        return {name: _as_text(value) for name, value in values.items() if value is not None}

    def __repr__(self) -> str:
        named = self._repr_fields().items()
        settings = ", ".join(f"{name}={text}" if name else text for name, text in named)
        return f"{type(self).__name__}({settings})"


def _as_text(value: Any) -> str:
    if isinstance(value, np.ndarray):
        if value.size > 12:
            return f"array{list(value.shape)}"
        is_floats = value.ndim == 1 and value.dtype.kind == "f"
        return str([float(f"{v:.4g}") for v in value] if is_floats else value.tolist())
    if isinstance(value, Component):
        return repr(value)
    return getattr(value, "__name__", None) or checks.brief(value)
