"""What the columns of `x` mean.

A row's features are always one array of floats, so histories, files and compiled code need no
other form. A `Schema` says which of its columns hold which feature, and of what type.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import pandas as pd
from jax import Array

from bayesbandit.data.labelling import Labels

MOST_INDICATORS = 1000

Matrix = TypeVar("Matrix", np.ndarray, Array)


def kind_of(dtype: Any) -> Literal["real", "integer", "flag"]:
    """The kind of feature that a column of numbers is."""
    return "flag" if dtype.kind == "b" else "integer" if dtype.kind in "iu" else "real"


class Feature(NamedTuple):
    """One column of a user's table.

    Attributes
    ----------
    kind
        A "flag" is True or False. A category is held as "codes", which are positions among its
        `levels`, or as "indicators", with a column for each level.
    shape
        That of one row's value, such as `(16,)` for an embedding.
    """

    name: str
    kind: Literal["real", "integer", "flag", "codes", "indicators"] = "real"
    levels: Labels = ()
    shape: tuple[int, ...] = ()

    @property
    def headings(self) -> list[str]:
        """A name for each column that it takes up."""
        if self.kind == "indicators":
            return [f"{self.name}={level}" for level in self.levels]
        if self.shape:
            return [f"{self.name}[{position}]" for position in range(math.prod(self.shape))]
        return [self.name]

    @property
    def number_type(self) -> type:
        """The type in which a model gets it."""
        return {"real": float, "flag": bool}.get(self.kind, int)

    def value(self, columns: Matrix) -> Matrix:
        """From its columns `[..., width]`. A category's is its code."""
        if self.kind == "indicators":
            return columns.argmax(axis=-1)
        return columns.reshape(*columns.shape[:-1], *self.shape)

    def widened_for(self, columns: np.ndarray) -> "Feature":
        """This feature, as an integer or a real number if its type cannot hold these values."""
        if self.kind in ("integer", "flag") and (columns % 1).any():
            return self._replace(kind="real")
        if self.kind == "flag" and ((columns != 0) & (columns != 1)).any():
            return self._replace(kind="integer")
        return self


class Schema(NamedTuple):
    """One arm's features.

    Attributes
    ----------
    shape
        That of the array.
    features
        In the order of their columns. An array that came without names has none.
    per_arm
        Whether arms have features of their own, and not the visitor's. None until that is known.
    """

    shape: tuple[int, ...]
    features: tuple[Feature, ...] = ()
    per_arm: bool | None = None

    @classmethod
    def of(cls, features: list[Feature], per_arm: bool | None = None) -> "Schema":
        return cls((sum(len(each.headings) for each in features),), tuple(features), per_arm)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(feature.name for feature in self.features)

    @property
    def headings(self) -> tuple[str, ...] | None:
        """A name for each column, if they have names."""
        return tuple(name for feature in self.features for name in feature.headings) or None

    @property
    def categories(self) -> list[Feature]:
        """The features that are held as codes."""
        return [feature for feature in self.features if feature.kind == "codes"]

    def split(self, x: Matrix) -> Iterator[tuple[Feature, Matrix]]:
        """Each feature, with its own columns `[..., width]` of `x`."""
        ends = itertools.accumulate(len(feature.headings) for feature in self.features)
        for feature, end in zip(self.features, ends, strict=True):
            yield feature, x[..., end - len(feature.headings) : end]

    def with_indicators(self) -> "Schema":
        """The schema of `indicators(x)`."""
        for feature in self.categories:
            if len(feature.levels) > MOST_INDICATORS:
                raise ValueError(
                    f"Feature {feature.name!r} has {len(feature.levels):,} distinct values, and "
                    f"the limit is {MOST_INDICATORS:,}. Drop it if it is an identifier, or group "
                    "its values."
                )
        features = [
            f._replace(kind="indicators") if f.kind == "codes" else f for f in self.features
        ]
        return Schema.of(features, self.per_arm) if features else self

    def indicators(self, x: Matrix) -> Matrix:
        """`x`, with a column of 0 or 1 for each level in place of a category's codes."""
        if not self.categories:
            return x
        parts = [
            own == np.arange(len(feature.levels)) if feature.kind == "codes" else own
            for feature, own in self.split(x)
        ]
        return x.__array_namespace__().concat([part.astype(x.dtype) for part in parts], axis=-1)

    def widened_for(self, x: np.ndarray) -> "Schema":
        """This schema, with types that can hold the values in `x`."""
        if x.shape[-1:] != self.shape:
            return self
        return self._replace(features=tuple(f.widened_for(own) for f, own in self.split(x)))

    def with_levels(self, levels: Mapping[str, Labels]) -> "Schema":
        """This schema, with any further `levels` last, so that codes keep their meaning."""
        features = (
            feature._replace(levels=tuple(dict.fromkeys(feature.levels + levels[feature.name])))
            if feature.kind == "codes" and feature.name in levels
            else feature
            for feature in self.features
        )
        return self._replace(features=tuple(features))

    def table(self, x: np.ndarray) -> dict[str, Any]:
        """The rows of `x` as columns of their own types, with labels in place of codes."""
        flat = x.reshape(len(x), math.prod(self.shape)).astype(float)
        if not self.features:
            return {f"x{position}": values for position, values in enumerate(flat.T)}
        columns: dict[str, Any] = {}
        for feature, own in self.split(flat):
            own = own if feature.kind == "indicators" else own.astype(feature.number_type)
            columns |= dict(zip(feature.headings, own.T, strict=True))
            if feature.kind == "codes":
                columns[feature.name] = pd.Categorical.from_codes(own[:, 0], list(feature.levels))
        return columns

    def as_json(self) -> dict[str, Any]:
        columns = [feature._asdict() for feature in self.features]
        return {"shape": self.shape, "per_arm": self.per_arm, "columns": columns}

    @classmethod
    def from_json(cls, plain: dict[str, Any]) -> "Schema":
        """Files of format 1 have only the `names` of real features."""
        features = [Feature(name) for name in plain.get("names") or ()]
        features += [
            Feature(each["name"], each["kind"], tuple(each["levels"]), tuple(each["shape"]))
            for each in plain.get("columns", ())
        ]
        return cls(tuple(plain["shape"]), tuple(features), plain["per_arm"])
