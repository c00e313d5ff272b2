"""Which of a model's sites are worth reporting, and what their axes run over."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import handlers

from bayesbandit.backend import lanes
from bayesbandit.data.labelling import Labels
from bayesbandit.tracing.program import EXPECTED, Latents, Program, log_density

COLUMNS = "feature"
"""The dimension that runs over the columns of x."""


def parameters(program: Program, latents: Latents) -> dict[str, Array]:
    """The latents, the deterministic sites that are not per row, and any fixed expected rewards."""
    one, two = (program.sites(latents, *program.blank_rows(rows)) for rows in (1, 2))
    values = dict(latents)
    for name, site in one.items():
        if site["type"] == "deterministic" and jnp.shape(site["value"]) == jnp.shape(
            two[name]["value"]
        ):
            values[name] = jnp.asarray(site["value"])
    if program.x_shape is None:
        values[EXPECTED] = program.expected_reward(latents)
    return values


def dimension_names(
    program: Program, latents: Latents
) -> tuple[dict[str, tuple[str, ...]], dict[str, Labels]]:
    """Names for the axes of each of the `parameters`, given one draw of the latents; and the labels
    of the axes that run over a category's levels or over the columns of x.
    """
    if program.source.encodes and program.schema is not None:
        program = program.replace(schema=program.schema.with_indicators())
    names, labels = {}, _feature_axes(program)
    for site, by_axis in jax.device_get(_followed(program, latents)).items():
        own: list[str] = []
        for axis, follows in enumerate(by_axis):
            matches = (name for name in ("arm", *labels) if follows.get(name) and name not in own)
            own.append(next(matches, f"{site}_dim_{axis}"))
        names[site] = tuple(own)
    return names, labels


def _feature_axes(program: Program) -> dict[str, Labels]:
    if (schema := program.schema) is None:
        return {}
    source = program.source
    categories = [f for f in schema.features if f.levels and f.name in source.features]
    axes = {each.name: source.levels.get(each.name, each.levels) for each in categories}
    return axes | {COLUMNS: schema.headings} if schema.headings and source.takes("x") else axes


def _first_and_last(program: Program, dimension: str) -> tuple[Array, Array | None]:
    """Two rows that are alike, but for being at the two ends of a dimension."""
    arm = jnp.array([0, program.arms - 1] if dimension == "arm" else [0, 0], "int32")
    if (schema := program.schema) is None:
        return arm, None
    x = np.tile(
        np.random.default_rng(0).uniform(0.1, 0.9, schema.shape), (2, *[1] * len(schema.shape))
    )
    if dimension == COLUMNS:
        return arm, jnp.asarray(np.eye(schema.shape[0])[[0, -1]])
    for feature, columns in schema.split(x):
        if feature.name == dimension:
            own = program.source.levels.get(dimension, feature.levels)
            codes = [
                feature.levels.index(own[end]) if own[end] in feature.levels else end
                for end in (0, -1)
            ]
            every = np.arange(len(feature.levels))
            columns[:] = (every[:, None] if feature.kind == "codes" else np.eye(every.size))[codes]
    return arm, jnp.asarray(x)


@partial(lanes.jit, effort="none")
def _followed(program: Program, latents: Latents) -> dict[str, list[dict[str, Array]]]:
    """An axis runs over a dimension if neither of its ends moves the row at the other end."""
    sizes = {"arm": program.arms} | {
        name: len(found) for name, found in _feature_axes(program).items()
    }

    def moved(name: str, value: Array, direction: Array, dimension: str) -> Array:
        rows = _first_and_last(program, dimension)
        placeholders = program.sites(latents, *rows)
        rewards = {site.name: placeholders[site.name]["value"] for site in program.observed}

        def of_rows(value: Array) -> Array:
            with lanes.TRACING, handlers.substitute(data={name: value}):  # deterministic sites too
                sites = program.sites(latents | {name: value}, *rows, rewards)
            return jnp.stack([program.row_means(sites), *(log_density(sites[n]) for n in rewards)])

        return (jnp.abs(jax.jvp(of_rows, (value,), (direction,))[1]) > 0).any(axis=0)

    def follows(name: str, value: Array, axis: int) -> dict[str, Array]:
        if name == EXPECTED or not jnp.issubdtype(value.dtype, jnp.floating):
            return {"arm": jnp.asarray(name == EXPECTED)}
        slope = jnp.asarray(np.random.default_rng(0).uniform(1, 2, value.shape), value.dtype)
        position = jax.lax.broadcasted_iota("int32", value.shape, axis)
        found = {}
        for dimension in (each for each, size in sizes.items() if size == value.shape[axis]):
            first, last = (
                moved(name, value, slope * (position == end), dimension)
                for end in (0, sizes[dimension] - 1)
            )
            found[dimension] = ~(first[1] | last[0]) | (sizes[dimension] == 1)
        return found

    return {
        name: [follows(name, value, axis) for axis in range(value.ndim)]
        for name, value in parameters(program, latents).items()
    }
