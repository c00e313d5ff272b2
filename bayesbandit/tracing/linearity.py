"""Recognise linear-Gaussian models, and find which weights are independent of which."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from scipy.sparse import coo_array, csgraph

from bayesbandit import lanes
from bayesbandit.tracing import distributions, forms
from bayesbandit.tracing.coordinates import Coordinates, Frame
from bayesbandit.tracing.program import Program

_CELLS_AT_ONCE = 2**22


def obstacle(program: Program, sites: dict[str, forms.SiteForm]) -> str | None:
    """Why a model with Normal rewards is not linear-Gaussian, or None if it is."""
    for latent in program.latents:
        site = sites[latent.name]
        if site.family not in (dist.Normal, dist.MultivariateNormal):
            return f"site {latent.name!r} has a {site.family.__name__} prior under Normal rewards"
        if not all(form.constant for form in site.parameters.values()):
            return f"the prior of site {latent.name!r} depends on other latents or on x"
    reward = sites[program.observed[0].name].parameters
    if reward["scale"].latent:
        return "its noise depends on the latents"
    return None if reward["loc"].affine else "its mean is not linear in the latents"


def mean_and_noise(
    coordinates: Coordinates, weights: Array, arm: Array, x: Array | None
) -> tuple[Array, Array]:
    """The rows' means and noise `[N]`, at weights whose prior is standard normal."""
    program = coordinates.program
    latents = coordinates.at_framed(weights, Frame.non_centred(coordinates.size)).latents
    reward = distributions.unwrapped(program.sites(latents, arm, x)[program.observed[0].name]["fn"])
    loc, scale = (
        jnp.broadcast_to(value, arm.shape).astype(float) for value in (reward.loc, reward.scale)
    )
    return loc, scale


def independent_blocks(coordinates: Coordinates, sites: dict[str, forms.SiteForm]) -> np.ndarray:
    """Groups `[G, d]` of weights such that each arm reads from one. Padding is the index D."""
    size, program = coordinates.size, coordinates.program
    if sites[program.observed[0].name].parameters["loc"].rerouted:
        return np.arange(size, dtype=np.int32)[None]
    step = min(program.arms, max(1, _CELLS_AT_ONCE // size))
    edges = []
    for first in range(0, program.arms, step):
        arms = np.minimum(np.arange(first, first + step, dtype=np.int32), program.arms - 1)
        arm, weight = np.nonzero(np.asarray(_reads(coordinates, arms)))
        edges.append((size + arms[arm], weight))
    ends = tuple(np.concatenate(part) for part in zip(*edges, strict=True))
    graph = coo_array((np.ones(ends[0].size, bool), ends), shape=(size + program.arms,) * 2)
    block = np.unique(
        csgraph.connected_components(graph, directed=False)[1][:size], return_inverse=True
    )[1]
    order, sizes = np.argsort(block, kind="stable"), np.bincount(block)
    blocks = np.full((sizes.size, sizes.max()), size, np.int32)
    blocks[np.arange(sizes.max()) < sizes[:, None]] = order
    return blocks


@lanes.jit
def _reads(coordinates: Coordinates, arms: Array) -> Array:
    """Whether each arm reads each weight. NaN marks the path even where a feature is 0."""
    x = coordinates.program.blank_rows(1)[1]

    def of_arm(arm: Array) -> Array:
        zeros = jnp.zeros(coordinates.size)
        _, pull = jax.vjp(lambda w: mean_and_noise(coordinates, w, arm[None], x)[0], zeros)
        return jnp.isnan(pull(jnp.full(1, jnp.nan))[0])

    return jax.vmap(of_arm)(arms)
