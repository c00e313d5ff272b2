"""Recognise linear-Gaussian models, and find which weights are independent of which."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from bayesbandit.backend import lanes
from bayesbandit.backend.lanes import graph
from bayesbandit.backend.lanes.graph import bind
from bayesbandit.tracing import distributions, forms
from bayesbandit.tracing.coordinates import Coordinates, Frame
from bayesbandit.tracing.program import Program

FormOf = Callable[[graph.Value], forms.Form]

_CELLS_AT_ONCE = 2**22
_PRODUCTS = ("mul", "div", "dot_general")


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
    from scipy.sparse import coo_array, csgraph  # slow to import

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


def slopes(coordinates: Coordinates, arm: Array, x: Array | None) -> Array:
    """How one row's mean changes with each weight `[D]`.

    It follows the operations that give the mean's value. `jax.grad` would also follow custom
    derivatives and `stop_gradient`, and take NaN from a branch that is not chosen.
    """
    flat, form_of, values = _mean_graph(coordinates, arm, x)
    has_branches = any(
        each.equation.primitive.name == "select_n" and form_of(each.outputs[0]).latent
        for each in flat.operations
    )

    def apply(operation: graph.Operation, operands: list[Any]) -> list[Any]:
        name = operation.equation.primitive.name
        if has_branches and name in _PRODUCTS:
            for index, value in enumerate(operation.inputs):
                if not form_of(value).latent:
                    factor = operands[index]
                    is_sound = jnp.isfinite(factor) & ((factor != 0) | (name != "div"))
                    operands[index] = jnp.where(is_sound, factor, 1).astype(value.aval.dtype)
        return operands if name == "stop_gradient" else bind(operation.equation, *operands)

    return _gradient(flat, form_of, values, apply)


@lanes.jit
def _reads(coordinates: Coordinates, arms: Array) -> Array:
    """Whether each arm reads each weight, at any x.

    With every sign dropped, and 1 for each factor that need not be 0, the mean's gradient counts
    the paths from each weight. Nothing can cancel.
    """
    x = coordinates.program.blank_rows(1)[1]

    def of_arm(arm: Array) -> Array:
        flat, form_of, values = _mean_graph(coordinates, arm[None], x)

        def apply(operation: graph.Operation, operands: list[Any]) -> list[Any]:
            name = operation.equation.primitive.name
            for index, value in enumerate(operation.inputs):
                if name in _PRODUCTS and not (form := form_of(value)).latent:
                    may_count = (operands[index] != 0) | form.contextual | (name == "div")
                    operands[index] = jnp.asarray(may_count, value.aval.dtype)
            if name == "sub":
                return [operands[0] + operands[1]]
            is_kept = name in ("neg", "stop_gradient")
            return operands if is_kept else bind(operation.equation, *operands)

        return _gradient(flat, form_of, values, apply) != 0

    return jax.vmap(of_arm)(arms)


def _mean_graph(
    coordinates: Coordinates, arm: Array, x: Array | None
) -> tuple[graph.Graph, FormOf, list[Any]]:
    """The operations that give a row's mean, their forms, and their inputs at weights of 0."""

    def mean(weights: Array, x: Array | None, arm: Array, coordinates: Coordinates) -> Array:
        return mean_and_noise(coordinates, weights, arm, x)[0][0]

    arguments = jnp.zeros(coordinates.size), x, arm, coordinates
    flat, values = graph.flatten(jax.make_jaxpr(mean)(*arguments)), jax.tree.leaves(arguments)
    given = [forms.Form(latent=True), *[forms.Form(contextual=True)] * (x is not None)]
    given += [forms.Form()] * (len(values) - len(given))
    return flat, forms.value_forms(flat, given), values


def _gradient(
    flat: graph.Graph,
    form_of: FormOf,
    values: list[Any],
    apply: Callable[[graph.Operation, list[Any]], list[Any]],
) -> Array:
    """Of the graph's result by its first input, with `apply` doing each step that reads that."""

    def step(operation: graph.Operation, operands: list[Any]) -> list[Any]:
        if any(form_of(value).latent for value in operation.inputs):
            return apply(operation, operands)
        return bind(operation.equation, *operands)

    return jax.grad(lambda weights: graph.evaluate(flat, [weights, *values[1:]], step)[0])(
        values[0]
    )
