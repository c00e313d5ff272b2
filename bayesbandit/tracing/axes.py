"""Which of a model's sites are worth reporting, and which of their axes run over the arms."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import handlers

from bayesbandit.backend import lanes
from bayesbandit.tracing.program import EXPECTED, Latents, Program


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


def dimension_names(program: Program, latents: Latents) -> dict[str, tuple[str, ...]]:
    """Names for the axes of each of the `parameters`, given one draw of the latents."""
    names = {}
    for site, by_axis in jax.device_get(_follows_arms(program, latents)).items():
        first = next((axis for axis, follows in enumerate(by_axis) if follows), None)
        names[site] = tuple("arm" if a == first else f"{site}_dim_{a}" for a in range(len(by_axis)))
    return names


@lanes.jit
def _follows_arms(program: Program, latents: Latents) -> dict[str, list[Any]]:
    """An axis runs over the arms if its first and last entries move no other arms than those."""
    x: Any = None
    if program.x_shape is not None:
        x = np.random.default_rng(0).uniform(0.1, 1, (program.arms, *program.x_shape))

    def moved(name: str, value: Array, direction: Array) -> Array:
        def expected(value: Array) -> Array:
            with lanes.TRACING, handlers.substitute(data={name: value}):  # deterministic sites too
                return program.expected_reward(latents | {name: value}, x)

        return jax.jvp(expected, (value,), (direction,))[1] != 0

    def follows(name: str, value: Array, axis: int) -> Any:
        if value.shape[axis] != program.arms or name == EXPECTED:
            return name == EXPECTED
        if not jnp.issubdtype(value.dtype, jnp.floating):
            return False
        slope = jnp.asarray(np.random.default_rng(0).uniform(1, 2, value.shape), value.dtype)
        position = jax.lax.broadcasted_iota("int32", value.shape, axis)
        strays = [
            moved(name, value, slope * (position == end)).at[end].set(False)
            for end in (0, program.arms - 1)
        ]
        return ~jnp.stack(strays).any()

    return {
        name: [follows(name, value, axis) for axis in range(value.ndim)]
        for name, value in parameters(program, latents).items()
    }
