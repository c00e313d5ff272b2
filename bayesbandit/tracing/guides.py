"""Variational guides, as draws of a model's unconstrained vector with their log density."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.distributions import biject_to, constraints
from numpyro.infer import init_to_feasible
from numpyro.infer.autoguide import AutoGuide

from bayesbandit.backend import lanes
from bayesbandit.tracing.captured import with_own_arrays
from bayesbandit.tracing.contract import ModelError
from bayesbandit.tracing.coordinates import Coordinates, Frame
from bayesbandit.tracing.program import Sites, log_density

Parameters = dict[str, Any]

_VECTOR = "latents"


def is_automatic(guide: Any) -> bool:
    """Whether `guide` is an autoguide class, perhaps with settings, and not a guide function."""
    if isinstance(guide, AutoGuide) or not callable(guide):
        raise TypeError(
            "guide must be an autoguide class such as AutoNormal, a functools.partial of one, or a "
            f"function with the model's arguments, but it is {guide!r}."
        )
    maker = guide.func if isinstance(guide, functools.partial) else guide
    return isinstance(maker, type) and issubclass(maker, AutoGuide)


def initial_parameters(guide: Any, coordinates: Coordinates, key: Array) -> Parameters:
    """The guide's parameters at their initial values, unconstrained."""
    return {
        name: jax.tree.map(
            lambda leaf: jnp.asarray(leaf).astype(float), _transform(site).inv(site["value"])
        )
        for name, site in _trace(guide, coordinates, key, {}).items()
        if site["type"] == "param"
    }


def draw(
    guide: Any,
    coordinates: Coordinates,
    spread: tuple[Array, Array],
    key: Array,
    parameters: Parameters,
) -> tuple[Array, Array]:
    """One draw in non-centred coordinates, and its log density there up to a constant.

    An autoguide describes that vector, less the centre and over the scale in `spread`.
    """
    sites = _trace(guide, coordinates, key, parameters)
    samples = {name: site for name, site in sites.items() if site["type"] == "sample"}
    density = sum((log_density(site).sum() for site in samples.values()), jnp.zeros(()))
    if is_automatic(guide):
        return spread[0] + spread[1] * samples[_VECTOR]["value"], density
    for site in coordinates.program.latents:
        if site.name not in samples or jnp.shape(samples[site.name]["value"]) != site.shape:
            raise ModelError(f"The guide must sample site {site.name!r}, with shape {site.shape}.")
    position = coordinates.at_latents(
        {name: site["value"] for name, site in samples.items()}
    ).position
    point = coordinates.at(position, Frame.non_centred(coordinates.size))
    return point.framed, density + point.log_jacobian


def _trace(guide: Any, coordinates: Coordinates, key: Array, parameters: Parameters) -> Sites:
    def learned(site: dict[str, Any]) -> Any:
        known = site["type"] == "param" and site["name"] in parameters
        return _transform(site)(parameters[site["name"]]) if known else None

    with lanes.TRACING:
        if is_automatic(guide):
            call = _autoguide(guide, coordinates.size, jax.enable_x64.value)
        else:
            program = coordinates.program
            arm, x = program.blank_rows(1)
            call = functools.partial(with_own_arrays(guide), arm, **program.arguments(x, None))
        seeded = handlers.seed(handlers.substitute(call, substitute_fn=learned), key)
        return handlers.trace(seeded).get_trace()


def _transform(site: dict[str, Any]) -> Any:
    return biject_to(site["kwargs"].get("constraint", constraints.real))


@functools.lru_cache(maxsize=64)
def _autoguide(maker: Callable[..., Any], size: int, float64: bool) -> Any:
    def vector() -> None:
        numpyro.sample(_VECTOR, dist.Normal(jnp.zeros(size), 1).to_event(1))

    # An autoguide keeps what it saw on its first call, which must not be tracers.
    with jax.core.eval_context():
        guide = maker(vector, init_loc_fn=init_to_feasible)
        handlers.seed(guide, 0)()
    return guide
