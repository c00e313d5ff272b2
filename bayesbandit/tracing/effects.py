"""Refuse the parts of a NumPyro function that a posterior or a world would silently leave out."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.primitives import Messenger

from bayesbandit.backend import lanes
from bayesbandit.backend.lanes import graph
from bayesbandit.tracing import distributions
from bayesbandit.tracing.program import Latents, ModelError, Program, log_density, plausible

_KEY = "numpyro.prng_key()"
_CENSORED = (
    dist.LeftCensoredDistribution,
    dist.RightCensoredDistribution,
    dist.IntervalCensoredDistribution,
)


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


def check_effects(program: Program) -> None:
    """Raise unless the density depends only on the latents, the rows and `params`."""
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
        return
    flat = graph.flatten(jax.make_jaxpr(densities)(shifts, program))
    used = {value for operation in flat.operations for value in operation.inputs}
    for name, value in zip(shifts, flat.inputs, strict=False):
        if value in used and name == _KEY:
            raise ModelError(
                f"{model} depends on {_KEY}, which would be the same in every run. Draw what is "
                "random, such as a network's weights, with numpyro.sample."
            )
        if value in used:
            raise ModelError(
                f"Site {name!r} of {model} is a numpyro.param, which would keep its first value. "
                f"Give it a prior, as in numpyro.sample({name!r}, dist.LogNormal(0, 2)), or if it "
                "is known, pass it in params=."
            )


def misdrawn_sites(
    program: Program, latents: Latents, arm: Array, x: Array | None, rewards: dict[str, Array]
) -> Array:
    """Which `likelihood_sites` drew these rewards from another density than fits them."""
    fitted = program.sites(latents, arm, x, rewards)
    drawn = program.sites(latents | {name: fitted[name]["value"] for name in rewards}, arm, x)

    def is_misdrawn(name: str) -> Array:
        density = log_density(drawn[name] | {"scale": None}) if name in rewards else 0
        is_censored = isinstance(distributions.unwrapped(fitted[name]["fn"], True), _CENSORED)
        agrees = jnp.isclose(log_density(fitted[name]), density, rtol=1e-9, equal_nan=True)
        return is_censored | ~agrees.all()

    return jnp.stack([is_misdrawn(name) for name in program.likelihood_sites])
