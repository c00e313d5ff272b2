"""Prove how a model's distribution parameters depend on its latents, from the operations used.

Trying values would not do: it misses a clip that is rarely reached, or a branch rarely taken.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from bayesbandit.backend.lanes import graph
from bayesbandit.tracing import distributions
from bayesbandit.tracing.program import Latents, Program

# Two unlikely sizes, so that an axis of either size is the row axis.
_ROW_COUNTS = (1_009, 100_003)

_MOVES = frozenset(
    """broadcast_in_dim concatenate copy reshape rev slice split squeeze stack stop_gradient tile
    transpose unstack""".split()
)
_SUMS = frozenset({"add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "pad"})
_ROOTS = {"sqrt": 0.5, "rsqrt": -0.5}
_ROW_WISE = graph.ELEMENTWISE | graph.REDUCTIONS | _MOVES - {"rev"} | {"dot_general", "gather"}


class Form(NamedTuple):
    """What is known of every entry of an array.

    Attributes
    ----------
    latent
        It depends on the latents.
    affine, monomial
        It is an affine function of the latents, or a constant times a product of their powers.
    contextual
        It depends on x.
    tangled
        It depends on the rewards, on other rows or on the row's position.
    rerouted
        Which latents it reads depends on x.
    signed
        It depends on a latent that can be negative, whose sign a root would lose.
    """

    latent: bool = False
    affine: bool = True
    monomial: bool = True
    contextual: bool = False
    tangled: bool = False
    rerouted: bool = False
    signed: bool = False

    @property
    def constant(self) -> bool:
        return not (self.latent or self.contextual or self.tangled)


class SiteForm(NamedTuple):
    """A sample site's distribution class, and the form of each of its parameters."""

    family: type
    parameters: dict[str, Form]
    weighted: bool


def parameters(
    program: Program, latents: Latents, arm: Array, x: Array | None, reward: Any = None
) -> dict[str, dict[str, Array]]:
    """The parameters of each sample site's distribution."""
    return parameters_of(program.sites(latents, arm, x, reward))


def site_forms(program: Program) -> dict[str, SiteForm] | None:
    """The form of every sample site, or None if the code run depends on the number of rows."""
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(np.shape(a), np.result_type(a)), program)
    leaves, structure = jax.tree.flatten(shapes)
    return _site_forms(structure, tuple(leaves))


@lru_cache(maxsize=256)
def _site_forms(structure: Any, leaves: tuple[Any, ...]) -> dict[str, SiteForm] | None:
    program = jax.tree.unflatten(structure, leaves)
    (forms, code), (_, other_code) = (_analyse(program, rows) for rows in _ROW_COUNTS)
    return forms if code == other_code else None


def parameters_of(sites: dict[str, Any]) -> dict[str, dict[str, Array]]:
    found = {}
    for name, site in sites.items():
        if site["type"] == "sample":
            base = distributions.unwrapped(site["fn"])
            held = [key for key in base.arg_constraints if key in vars(base)]
            found[name] = {key: jnp.asarray(getattr(base, key)).astype(float) for key in held}
    return found


def _analyse(program: Program, rows: int) -> tuple[dict[str, SiteForm], list[Any]]:
    kinds = {}

    def trace(program: Program, latents: Latents, arm: Array, x: Any, reward: Any) -> Any:
        sites = program.sites(latents, arm, x, reward)
        found = parameters_of(sites)
        for name in found:
            family = type(distributions.unwrapped(sites[name]["fn"]))
            kinds[name] = family, sites[name]["scale"] is not None
        return found

    def shaped(*shape: int, whole: bool = False) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, np.int32 if whole else np.float64)

    arguments = (
        (program, Form()),
        ({s.name: shaped(*s.shape, whole=s.discrete) for s in program.latents}, Form(latent=True)),
        (shaped(rows, whole=True), Form()),
        (
            None if program.x_shape is None else shaped(rows, *program.x_shape),
            Form(contextual=True),
        ),
        ({site.name: shaped(rows) for site in program.observed}, Form(tangled=True)),
    )
    closed, shapes = jax.make_jaxpr(trace, return_shape=True)(*(tree for tree, _ in arguments))
    flat = graph.flatten(closed)
    given = [form for tree, form in arguments for _ in jax.tree.leaves(tree)]
    for index, name in enumerate(sorted(arguments[1][0]), len(jax.tree.leaves(program))):
        given[index] = Form(latent=True, signed=kinds[name][0] is dist.Normal)
    form_of, code = value_forms(flat, given, rows), []
    for operation in flat.operations:
        literals = [str(v.constant) for v in operation.inputs if _is_literal(v)]
        code.append((operation.equation.primitive.name, literals))
    results = iter(flat.outputs)
    forms = {
        name: SiteForm(
            kinds[name][0], {key: form_of(next(results)) for key in sorted(found)}, kinds[name][1]
        )
        for name, found in sorted(shapes.items())
    }
    return forms, code


def value_forms(
    flat: graph.Graph, given: list[Form], rows: int = -1
) -> Callable[[graph.Value], Form]:
    """The form of any value in a graph, from those of its inputs. `rows` is the row axis's size."""
    known = dict(zip(flat.inputs, given, strict=True))

    def form_of(value: graph.Value) -> Form:
        return known.get(value, Form(tangled=rows in value.aval.shape))

    for operation in flat.operations:
        form = _propagate(operation, [form_of(value) for value in operation.inputs], rows)
        known.update(dict.fromkeys(operation.outputs, form))
    return form_of


def _is_literal(value: graph.Value) -> bool:
    is_known = value.constant is not None and not isinstance(value.constant, jax.core.Tracer)
    return is_known and value.aval.shape == ()


def _propagate(operation: graph.Operation, forms: list[Form], rows: int) -> Form:
    affine, monomial = _preserves(operation, forms)
    latent, name = any(form.latent for form in forms), operation.equation.primitive.name
    choosers = forms[1:] if name in graph.LOOKUPS else forms[:1] if name == "select_n" else []
    return Form(
        latent,
        affine=not latent or (affine and all(form.affine for form in forms)),
        monomial=not latent or (monomial and all(form.monomial for form in forms)),
        contextual=any(form.contextual for form in forms),
        tangled=any(form.tangled for form in forms) or _mixes_rows(operation, rows),
        rerouted=any(form.rerouted for form in forms)
        or (latent and any(form.contextual for form in choosers)),
        signed=any(form.signed for form in forms),
    )


def _preserves(operation: graph.Operation, forms: list[Form]) -> tuple[bool, bool]:
    """Whether an operation keeps affine operands affine, and monomials monomial."""
    name, latent = operation.equation.primitive.name, [form.latent for form in forms]
    if name in _MOVES or (name in graph.LOOKUPS and not any(latent[1:])):
        return True, True
    if name == "select_n":
        return not latent[0], not latent[0]
    if name == "convert_element_type":
        exact = operation.outputs[0].aval.dtype in (np.float32, np.float64)
        return exact, exact
    if name in ("mul", "dot_general"):
        return not all(latent), name == "mul"
    if name == "div":
        return not latent[1], True
    if name in ("integer_pow", "square") or name in _ROOTS or (name == "pow" and not latent[1]):
        power = _power(operation)
        return power == 1, not forms[0].signed or power % 1 == 0
    return name in _SUMS, False


def _power(operation: graph.Operation) -> float:
    """The exponent, or NaN if it is not written in the code."""
    name = operation.equation.primitive.name
    if name == "pow":
        return float(operation.inputs[1].constant) if _is_literal(operation.inputs[1]) else np.nan
    return _ROOTS.get(name, operation.equation.params.get("y", 2))


def _mixes_rows(operation: graph.Operation, rows: int) -> bool:
    """Whether a result's row might depend on another row, or on its own position."""
    name, params = operation.equation.primitive.name, operation.equation.params
    before = [value.aval.shape.count(rows) for value in operation.inputs]
    after = {value.aval.shape.count(rows) for value in operation.outputs}
    if not any(before):
        return after != {0} and name != "broadcast_in_dim"
    if name == "gather" and before[0]:
        axis = operation.inputs[0].aval.shape.index(rows)
        return axis in params["dimension_numbers"].start_index_map or after != {1}
    return after != {1} or name not in _ROW_WISE
