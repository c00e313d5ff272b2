"""Find the rows at which a model reads past the end of an array, where JAX would clamp."""

from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import GatherScatterMode

from bayesbandit.backend.lanes import graph
from bayesbandit.tracing import forms
from bayesbandit.tracing.program import Latents, Program, log_density

_MOVES = ("broadcast_in_dim", "concatenate", "convert_element_type", "reshape", "squeeze")


def strays(
    program: Program,
    arm: Array,
    x: Array | None,
    *,
    by_features: bool,
    latents: Latents | None = None,
) -> Array | None:
    """Whether each row `[N]` uses an entry that its array lacks; or None if no row could.

    It follows the indices that depend on the features, or else the others. An index with a `mode=`
    does not count, nor does an entry that `where` discards.
    """

    def of_row(arm: Array, x: Array | None) -> Array | None:
        def evaluate(x: Array | None, arm: Array, program: Program) -> list[Array]:
            sites = program.sites(latents or {}, arm, x)
            densities = [log_density(site) for site in sites.values() if site["type"] == "sample"]
            return [*densities, program.row_means(sites)]

        arguments = jax.tree.leaves((x, arm, program))
        given = [forms.Form(contextual=x is not None and n == 0) for n in range(len(arguments))]
        flat = graph.flatten(jax.make_jaxpr(evaluate)(x, arm, program))
        return _is_tainted(flat, arguments, given, by_features)

    return jax.vmap(of_row)(arm[:, None], None if x is None else x[:, None])


def _is_tainted(
    flat: graph.Graph, arguments: list[Array], given: list[forms.Form], by_features: bool
) -> Array | None:
    form_of = forms.value_forms(flat, given)
    tainted: dict[graph.Value, Array] = {}
    wrapped: dict[graph.Value, Array] = {}  # indices that were negative, and counted from the end
    tests_sign: set[graph.Value] = set()

    def apply(operation: graph.Operation, operands: list[Array]) -> list[Array]:
        equation, inputs, outputs = operation
        name, flags = equation.primitive.name, [tainted[v] for v in inputs if v in tainted]
        if (
            name == "lt"
            and np.array_equal(inputs[1].constant, 0)
            and inputs[0].aval.dtype.kind == "i"
        ):
            tests_sign.add(outputs[0])
        if name == "select_n" and by_features and inputs[0] in tests_sign:
            wrapped[outputs[0]] = jnp.any(operands[0])
        elif name in _MOVES and (signs := [wrapped[v] for v in inputs if v in wrapped]):
            wrapped[outputs[0]] = reduce(jnp.logical_or, signs)
        if name == "select_n" and flags:
            cases = (
                jnp.any(operands[0] == n) & tainted.get(v, False) for n, v in enumerate(inputs[1:])
            )
            flags = [jnp.asarray(tainted.get(inputs[0], False)), *cases]
        if name == "gather" and form_of(inputs[1]).contextual == by_features and _clamps(equation):
            axes = list(equation.params["dimension_numbers"].start_index_map)
            last = np.subtract(inputs[0].aval.shape, equation.params["slice_sizes"])[axes]
            flags.append(
                jnp.any((operands[1] < 0) | (operands[1] > last)) | wrapped.get(inputs[1], False)
            )
        if flags:
            tainted.update(dict.fromkeys(outputs, reduce(jnp.logical_or, flags)))
        return graph.bind(equation, *operands)

    graph.evaluate(flat, arguments, apply)
    found = [tainted[value] for value in flat.outputs if value in tainted]
    return reduce(jnp.logical_or, found) if found else None


def _clamps(gather: graph.Equation) -> bool:
    """Whether the code leaves it to JAX what an index past the end gives."""
    mode, fill = gather.params["mode"], gather.params["fill_value"]
    has_fill = mode == GatherScatterMode.FILL_OR_DROP and abs(fill or 0) < 2**31 - 1
    return mode != GatherScatterMode.CLIP and not has_fill
