"""Find the idioms that a program must rewrite before it meets the contract."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from bayesbandit.backend.lanes import graph
from bayesbandit.data import checks
from bayesbandit.tracing import distributions, forms, marginal
from bayesbandit.tracing.distributions import plausible, site_shape
from bayesbandit.tracing.observing import Observation, steps_back, whole_shift
from bayesbandit.tracing.program import (
    EXPECTED,
    ModelError,
    Program,
    Sites,
    is_weighted,
    sample_sites,
)
from bayesbandit.tracing.vectors import MOST_ENTRIES

FEW, MORE = 5, 7
"""Numbers of rows to trace with."""

_MOST_VALUES, _UNUSUAL_ROWS = 1000, 1009
# Their likelihood has one peak and light tails, as quadrature needs.
_SMOOTH = (
    *(dist.BernoulliLogits, dist.BernoulliProbs, dist.BinomialLogits, dist.BinomialProbs),
    *(dist.Poisson, dist.NegativeBinomial2, dist.OrderedLogistic, dist.Normal, dist.LogNormal),
    *(dist.Exponential, dist.Gamma, dist.Weibull),
)


def rewritten(program: Program, with_indices: Callable[[Program], Program]) -> Program | None:
    """The program with what it needs to rewrite them; or None if it has none of these idioms."""
    found: dict[str, tuple[Observation, Program]] = {}
    for argument in program.source.optional_arguments:
        if argument not in program.params:
            found |= _observing(program, argument, with_indices)
    if not found:
        return None
    observations = tuple(observation for observation, _ in found.values())
    typed = program.replace(indices=next(iter(found.values()))[1].indices)
    if _fails(typed) or any(each.steps for each in observations):
        if len(observations) > 1:
            return None
        observations = (observations[0]._replace(is_required=True),)
    if any(each.site != each.argument or each.is_required for each in observations):
        typed = typed.replace(observations=observations)
    row_latent, size = _by_row(typed, [each.argument for each in observations])
    reward = observations[0].argument
    if row_latent:
        return typed.replace(row_latent=(row_latent, reward))
    if size and len(observations) == 1:
        return typed.replace(vector=(reward, size))
    return typed if typed.observations else None


def _fails(program: Program) -> bool:
    """Whether the function computes with its reward even when that is None."""
    try:
        jax.eval_shape(lambda own: [own.run(plausible, *own.blank_rows(FEW))][:0], program)
    except (TypeError, AttributeError):
        return True
    return False


def _observing(
    program: Program, argument: str, with_indices: Callable[[Program], Program]
) -> dict[str, tuple[Observation, Program]]:
    """The one site that observes an argument, in a way that can be undone, if there is one."""

    def observed(reward: jax.Array, program: Program) -> dict[str, jax.Array]:
        given = program.replace(params=program.params | {argument: reward})
        sites = sample_sites(given.run(plausible, *program.blank_rows(FEW)))
        discrete.update({name: site["fn"].support.is_discrete for name, site in sites.items()})
        return {name: jnp.asarray(s["value"]) for name, s in sites.items() if s["is_observed"]}

    reward = jax.ShapeDtypeStruct((FEW,), float)
    discrete: dict[str, bool] = {}
    try:
        try:
            typed = with_indices(program)
        except (TypeError, AttributeError):  # it may compute with the reward
            typed = with_indices(program.replace(params=program.params | {argument: reward}))
        closed, shapes = jax.make_jaxpr(observed, return_shape=True)(reward, typed)
    except (TypeError, ValueError, IndexError, AttributeError, AssertionError):
        return {}  # the argument is some other setting
    flat = graph.flatten(closed)
    ways = {name: steps_back(flat, v) for name, v in zip(sorted(shapes), flat.outputs, strict=True)}
    sites = [
        Observation(name, argument, steps) for name, steps in ways.items() if steps is not None
    ]
    per_row = [name for name in shapes if shapes[name].shape == (FEW,)]
    if per_row and not sites and any(flat.inputs[0] in step.inputs for step in flat.operations):
        raise ModelError(
            f"Site {per_row[0]!r} of {program.source.name} must observe {argument} unchanged, or "
            "through logarithms and constants. For anything else, transform the distribution "
            "instead, with dist.TransformedDistribution, or the rewards before you pass them."
        )
    if len(sites) != 1:
        return {}
    if discrete[sites[0].site] and whole_shift(sites[0].steps) is None:
        raise ModelError(
            f"Site {sites[0].site!r} of {program.source.name} is discrete, so it may only add a "
            f"whole number to {argument}. Transform the rewards before you pass them."
        )
    return {sites[0].site: (sites[0], typed)}


def _by_row(program: Program, rewards: list[str]) -> tuple[str | None, int]:
    """Any latent site that has a value for each row; and the reward's length, if it is a vector."""
    traces: list[Sites] = []

    def trace(program: Program) -> None:
        for rows in (FEW, MORE):
            traces.append(sample_sites(program.run(plausible, *program.blank_rows(rows))))
        few, more = traces
        names[:] = [
            name
            for name, site in few.items()
            if not (name in rewards or site["is_observed"])
            and (site_shape(site), name in more and site_shape(more[name])) == ((FEW,), (MORE,))
        ]
        if names and (obstacle := _obstacle(few, names, rewards) or _mixing(program, names[0])):
            raise ModelError(
                f"The shape of latent site {names[0]!r} in {program.source.name} depends on the "
                f"number of rows, and it cannot be integrated out, as {obstacle}. Size latents by "
                "the number of arms, or use a distribution that holds the effect, such as "
                "dist.NegativeBinomial2, dist.StudentT, dist.BetaBinomial or dist.MixtureGeneral."
            )

    names: list[str] = []
    jax.eval_shape(trace, program)
    first, second = (site_shape(sites[rewards[0]]) for sites in traces)
    is_vector = len(first) == 2 and first[1] > 1 and second == (MORE, first[1])
    size = checks.count("the length of a reward", first[1], 2, MOST_ENTRIES) if is_vector else 0
    return names[0] if names else None, size


def _obstacle(sites: Sites, names: list[str], rewards: list[str]) -> str | None:
    latent, reward = sites[names[0]], sites[rewards[0]]
    prior, later = latent["fn"], list(sites)[list(sites).index(names[0]) + 1 :]
    if len(names) > 1 or len(rewards) > 1 or any(sites[name]["is_observed"] for name in later):
        return "that needs one such site and one observed site"
    if sum(not site["is_observed"] for site in sites.values()) == 2:
        return "nothing would be left to learn"
    is_vector = prior.event_shape or reward["fn"].shape() != (FEW,)
    if is_weighted(latent) or is_weighted(reward) or is_vector:
        return "it or the reward is scaled, masked or a vector"
    if not _has_fixed_support(reward["fn"]):
        return "the rewards' range may depend on it"
    if prior.has_enumerate_support:
        return "it has too many values" if len(prior.enumerate_support()) > _MOST_VALUES else None
    if type(distributions.unwrapped(prior)) not in marginal.EFFECTS:
        return "its prior is not finite, Normal or LogNormal"
    family = type(distributions.unwrapped(reward["fn"]))
    return None if family in _SMOOTH else f"quadrature is not safe under {family.__name__} rewards"


def _mixing(program: Program, name: str) -> str | None:
    """Integrating row by row would hide a row's reading of another row's latent."""

    def parameters(arm: jax.Array, x: Any, own: jax.Array, program: Program) -> Any:
        sites = program.sites({name: own}, arm, x)
        return forms.parameters_of(sites), [sites[n]["value"] for n in sites if n == EXPECTED]

    rows = program.blank_rows(_UNUSUAL_ROWS)
    arguments = *rows, program.sites({}, *rows)[name]["value"], program
    flat = graph.flatten(jax.make_jaxpr(parameters)(*arguments))
    form_of = forms.value_forms(flat, [forms.Form()] * len(flat.inputs), _UNUSUAL_ROWS)
    is_tangled = any(form_of(value).tangled for value in flat.outputs)
    return "a row may read the values of other rows" if is_tangled else None


def _has_fixed_support(reward: Any) -> bool:
    is_counted = type(distributions.unwrapped(reward)) in _SMOOTH
    bounds = (getattr(reward.support, end, 0) for end in ("lower_bound", "upper_bound"))
    return is_counted or all(isinstance(bound, int | float) for bound in bounds)
