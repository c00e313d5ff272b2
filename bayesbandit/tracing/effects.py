"""Refuse the parts of a NumPyro function that a posterior or a world would silently leave out."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from numpyro.primitives import Messenger

from bayesbandit.backend import lanes
from bayesbandit.backend.lanes import graph
from bayesbandit.tracing import censoring, distributions
from bayesbandit.tracing.distributions import plausible
from bayesbandit.tracing.program import Latents, ModelError, Program, log_density

_KEY = "numpyro.prng_key()"


class _Inputs(Messenger):
    """Lists the values that are neither latent nor given, and moves each by its entry in `shifts`.

    Raises on a message that has no meaning here.
    """

    def __init__(self, model: str, shifts: dict[str, Array]) -> None:
        super().__init__()
        self.model, self.shifts = model, shifts
        self.names: list[str] = []

    def process_message(self, message: dict[str, Any]) -> None:
        kind, site = message["type"], f"Site {message.get('name')!r} of {self.model}"
        if kind == "mutable":
            raise ModelError(f"{site} is mutable state, which would never change. Use params=.")
        if kind == "control_flow":
            raise ModelError(
                f"{self.model} uses NumPyro's scan or cond. Draw all the steps' noise at one site, "
                "and pass it through jnp.cumsum, jax.lax.scan or jnp.where."
            )
        if kind == "plate" and message["args"][1] not in (None, message["args"][0]):
            raise ModelError(f"{site} is a plate that subsamples. Remove its subsample_size.")

    def postprocess_message(self, message: dict[str, Any]) -> None:
        if message["type"] == "prng_key":
            self.names.append(_KEY)
            message["value"] = jax.random.fold_in(message["value"], self.shifts.get(_KEY, 0))
        elif message["type"] == "param":
            self.names.append(message["name"])
            if (shift := self.shifts.get(message["name"])) is not None:
                message["value"] = jax.tree.map(
                    lambda leaf: leaf + shift if eqx.is_array_like(leaf) else leaf, message["value"]
                )


def check_effects(program: Program) -> tuple[str, ...]:
    """Raise unless the density depends only on the latents, the rows, `params`, and the sites of
    `numpyro.param` that are returned.
    """
    model, sites, asked = program.source.name, {}, set()
    names: list[str] = []

    def value_of(site: dict[str, Any]) -> Array:
        asked.add(site["name"])
        return plausible(site)

    def densities(shifts: dict[str, Array], program: Program) -> list[Array]:
        rewards = {site.name: jnp.ones(2) for site in program.observed}
        inputs = _Inputs(model, shifts)
        with lanes.TRACING, inputs:
            sites.update(program.run(value_of, *program.blank_rows(2), rewards))
        names[:] = inputs.names
        found = [log_density(site) for site in sites.values() if site["type"] == "sample"]
        return [*found, program.row_means(sites)] if shifts else []

    jax.eval_shape(densities, {}, program)
    for site in program.latents:
        if site.name not in asked:
            raise ModelError(
                f"Site {site.name!r} of {model} gets its value from a handler, so it cannot be "
                "learnt. Remove the handler, or make the site a constant."
            )
    # LocScaleReparam's own parameter changes the coordinates, and not the model.
    shifts = {
        n: jnp.int32(0)
        for n in sorted(names)
        if n.removesuffix("centered") + "decentered" not in sites
    }
    if not shifts:
        return ()
    flat = graph.flatten(jax.make_jaxpr(densities)(shifts, program))
    used = {value for operation in flat.operations for value in operation.inputs}
    needed = [name for name, value in zip(shifts, flat.inputs, strict=False) if value in used]
    if _KEY in needed:
        raise ModelError(
            f"{model} depends on {_KEY}, which would be the same in every run. Draw what is "
            "random, such as a network's weights, with numpyro.sample."
        )
    for name in needed:
        if not eqx.is_array_like(next(iter(sites[name]["args"]), None)):
            raise ModelError(
                f"Site {name!r} of {model} is a numpyro.param whose first value is not one array. "
                "Give it a prior with numpyro.sample, or for a network with random_eqx_module, "
                "random_nnx_module or random_flax_module."
            )
    return tuple(needed)


def misdrawn_sites(
    program: Program, latents: Latents, arm: Array, x: Array | None, rewards: dict[str, Array]
) -> Array:
    """Which `likelihood_sites` drew these rewards from another density than fits them."""
    fitted = program.sites(latents, arm, x, rewards)
    drawn = program.sites(latents | {name: fitted[name]["value"] for name in rewards}, arm, x)

    def is_misdrawn(name: str) -> Array:
        density = log_density(drawn[name] | {"scale": None}) if name in rewards else 0
        own, is_censored = log_density(fitted[name]), censoring.is_censored(fitted[name]["fn"])
        if is_censored and program.censors and name in rewards:
            own, density = (log_density(_uncensored(sites[name])) for sites in (fitted, drawn))
            is_censored = fitted[name]["scale"] is not None
        return is_censored | ~jnp.isclose(own, density, rtol=1e-9, equal_nan=True).all()

    return jnp.stack([is_misdrawn(name) for name in program.likelihood_sites])


def _uncensored(site: dict[str, Any]) -> dict[str, Any]:
    if not censoring.is_censored(site["fn"]):
        return site
    return site | {"fn": distributions.unwrapped(site["fn"], masks=True).base_dist}
