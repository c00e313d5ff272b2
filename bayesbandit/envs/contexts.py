"""A world's features: drawn by a user's function, or from a table of real visitors."""

import inspect
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesbandit.backend import threefry
from bayesbandit.core import Component
from bayesbandit.data import checks, features
from bayesbandit.data.features import Wanted
from bayesbandit.data.schema import Feature, Schema, kind_of
from bayesbandit.tracing import Source
from bayesbandit.tracing.captured import with_own_arrays


class Contexts(Component):
    """The features of each round. `Model.environment` describes the forms of `context`."""

    table: np.ndarray | None
    source: Source | None = eqx.field(static=True)
    arms: int = eqx.field(static=True)
    schema: Schema = eqx.field(static=True)

    def __init__(self, context: Any, arms: int, wanted: Wanted) -> None:
        self.arms, self.table, self.source = arms, None, None
        if features.is_table(context):
            self.table, schema = features.read(context, None, wanted, "context")
            checks.count("the number of rows in context", len(self.table))
            self.schema = schema._replace(per_arm=False)
        elif callable(context):
            source = self.source = Source(with_own_arrays(context, snapshot=True), {})
            drawn = jax.eval_shape(
                lambda *now: _call(source, *now), threefry.seed_key(0), np.int32(0)
            )
            self.schema = _schema_of(drawn, arms, wanted)
        else:
            raise TypeError(
                "context must be a table of visitors, or a function of a key, such as lambda key: "
                f"jax.random.normal(key, (5,)), but it is {checks.brief(context)}."
            )

    def draw(self, key: Array, round: Array) -> Array:
        """Each arm's features `[K, ...]`."""
        if self.source is None:
            table = jnp.asarray(self.table)
            drawn = table[threefry.words(key)[0] % np.uint32(len(table))]
        elif isinstance(drawn := _call(self.source, key, round), dict):
            columns = [
                self._by_arm(drawn[feature.name], feature) for feature in self.schema.features
            ]
            drawn = jnp.concatenate(columns, axis=1)
        return jnp.broadcast_to(drawn.astype(float), (self.arms, *self.schema.shape))

    def _by_arm(self, values: Array, feature: Feature) -> Array:
        whole = jnp.broadcast_to(values.astype(float), (self.arms, *feature.shape))
        return whole.reshape(self.arms, -1)


def _call(source: Source, key: Array, round: Array) -> Any:
    """An array, or a dict of them by name."""
    function = with_own_arrays(source.function)
    arguments = inspect.signature(function).parameters.values()
    required = [a for a in arguments if a.default is a.empty and a.kind <= a.POSITIONAL_OR_KEYWORD]
    drawn = function(key, round) if len(required) == 2 else function(key)
    if isinstance(drawn, Mapping):
        # JAX sorts a dict's keys, so this is the one order that a schema can keep.
        return {name: jnp.asarray(drawn[name]) for name in sorted(drawn)}
    return jnp.asarray(drawn)


def _schema_of(drawn: Any, arms: int, wanted: Wanted) -> Schema:
    if not isinstance(drawn, dict):
        per_arm = drawn.ndim > 1 and drawn.shape[0] == arms
        return Schema(drawn.shape[per_arm:], (), per_arm)
    found, by_arm = [], {name: value.shape[:1] == (arms,) for name, value in drawn.items()}
    for name, value in drawn.items():
        shape, levels = value.shape[by_arm[name] :], wanted.levels.get(name, ())
        if levels and (shape or value.dtype.kind == "f"):
            raise TypeError(
                f"context must give {name!r} as one integer code, from 0 to {len(levels) - 1}."
            )
        number = Feature(name, kind_of(value.dtype), (), shape)
        found.append(Feature(name, "codes", levels) if levels else number)
    return Schema.of(found, any(by_arm.values()))
