"""Check that a NumPyro function describes a bandit, with errors that show the fix."""

import difflib
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from bayesbandit.backend import lanes
from bayesbandit.backend.lanes import graph
from bayesbandit.core import Support
from bayesbandit.data import checks
from bayesbandit.data.schema import Schema
from bayesbandit.tracing import censoring, distributions, idioms, vectors
from bayesbandit.tracing.distributions import plausible, site_shape
from bayesbandit.tracing.effects import check_effects
from bayesbandit.tracing.idioms import FEW, MORE
from bayesbandit.tracing.indexing import strays
from bayesbandit.tracing.limits import as_support, widest_bounds
from bayesbandit.tracing.program import (
    EXPECTED,
    ModelError,
    Program,
    Site,
    Sites,
    Source,
    is_weighted,
    log_density,
    sample_sites,
)
from bayesbandit.tracing.signature import check_features

_REWARD_LINE = 'numpyro.sample("reward", dist.Normal(mean[arm], 1), obs=reward)'


class CheckedProgram(NamedTuple):
    """A program that meets the contract, with the support of each observed site."""

    program: Program
    supports: dict[str, Support]
    has_row_bounds: bool
    """Whether some rows allow fewer rewards than `supports` does."""


class _Seen(NamedTuple):
    """One site, as an abstract trace shows it."""

    shape: tuple[int, ...]
    observed: bool
    discrete: bool
    density_shape: tuple[int, ...]
    holds_reward: bool
    masked: bool
    weighted: bool
    flat: bool
    finite: bool
    censored: bool


def check_contract(
    source: Source, params: dict[str, Any], arms: int, schema: Schema | None
) -> CheckedProgram:
    """Find a function's sites and check it. Call in 64-bit mode."""
    if schema is not None:
        check_features(source, schema)
    shapes = tuple((name, np.shape(value), np.result_type(value)) for name, value in params.items())
    program = _inspect(source, shapes, arms, schema).replace(params=params)
    is_stray, (together, alone, bounds, illegal) = jax.device_get(_probe(program))
    if is_stray is not None and is_stray.any():
        raise ModelError(
            f"{source.name} indexes past the end of an array when arm runs from 0 to {arms - 1}. "
            f"Give every per-arm array {arms} entries, or change arms=."
        )
    for (site, argument), found in illegal.items():
        if found:
            raise ModelError(
                f"In {source.name}, the {argument} of site {site!r} is outside the range that its "
                "distribution allows. Check the numbers given to it."
            )
    for name, value in together.items():
        if not np.allclose(value, alone[name], rtol=1e-5, atol=1e-8, equal_nan=True):
            raise ModelError(
                f"In {source.name}, the {name} changes with the other rows passed beside it. Each "
                "row must depend only on the latents and on its own arm and x, and priors must not "
                "depend on the rows. Compute totals, centring and time trends outside the model, "
                "and pass them in through params= or x."
            )
    has_row_bounds = any(bound.get("varies", False) for bound in bounds.values())
    supports = {name: as_support(**bound) for name, bound in bounds.items()}
    return CheckedProgram(program, supports, has_row_bounds)


@lru_cache(maxsize=256)
def _inspect(source: Source, shapes: tuple[Any, ...], arms: int, schema: Schema | None) -> Program:
    params = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape, dtype in shapes}
    written = Program(params, source, arms, schema)
    try:
        return _with_sites(_with_indices(written))
    except (ModelError, TypeError, AttributeError):
        if (rewritten := idioms.rewritten(written, _with_indices)) is None:
            raise
    return _with_sites(rewritten)


def _with_sites(bare: Program) -> Program:
    program, source, schema = bare, bare.source, bare.schema
    (few, mean_shape), (more, _) = (_sketch(program, rows, False) for rows in (FEW, MORE))
    entries = vectors.entry_names(*program.vector) if program.vector else None
    observed = entries or _observed_names(source, few, more)
    for name, seen in few.items():
        if name in observed and len(seen.shape) > 1 and more[name].shape == (MORE, *seen.shape[1:]):
            raise ModelError(
                f"Site {name!r} of {source.name} must give one number for each row, but gives a "
                "vector. Give each part a site and an argument of its own, as in fn(arm, "
                f'clicks=None, spend=None), and add numpyro.deterministic("{EXPECTED}", ...).'
            )
        if name in observed and (seen.shape, more[name].shape) != ((FEW,), (MORE,)):
            raise ModelError(
                f"Site {name!r} of {source.name} must give one number for each row, but for {FEW} "
                f"rows its shape is {seen.shape}. Index its parameters by arm, as in "
                f"{_REWARD_LINE}."
            )
        if name not in observed and not seen.observed and seen != more.get(name):
            raise ModelError(
                f"The shape of latent site {name!r} in {source.name} depends on the number of "
                "rows. Size latents by the number of arms, and integrate out per-row effects, "
                "for instance with dist.NegativeBinomial2 or dist.StudentT."
            )
    if mean_shape not in (None, (FEW,)):
        raise ModelError(
            f"Site {EXPECTED!r} of {source.name} must give one number for each row, but for {FEW} "
            f"rows its shape is {mean_shape}. Index it by arm."
        )
    sites = {name: Site(name, seen.shape, seen.discrete) for name, seen in few.items()}
    program = program.replace(
        latents=tuple(sites[n] for n in few if n not in observed and not few[n].observed),
        observed=tuple(sites[name]._replace(shape=()) for name in observed),
        overrides_mean=mean_shape is not None,
    )
    given = _check_observing(program)
    if learnt := check_effects(program):
        return _with_sites(bare.replace(learnt_params=learnt))
    _check_mean(program)
    _check_discrete(program, few)
    factors = [name for name in given if given[name].observed and name not in observed]
    longer = _sketch(program, MORE, True)[0] if factors else {}
    per_row = [
        name
        for name in factors
        if (given[name].density_shape, longer[name].density_shape) == ((FEW,), (MORE,))
    ]
    may_stray = schema is not None and not source.encodes
    return program.replace(
        looks_up_features=may_stray and jax.eval_shape(_stray_by_features, program) is not None,
        has_masks=any(given[name].masked for name in observed),
        factors=tuple(name for name in factors if name not in per_row)
        + tuple(site.name for site in program.latents if given[site.name].weighted),
        row_factors=tuple(per_row),
        censors=len(observed) == 1 and given[observed[0]].censored and _knows_limit(program),
        flat_sites=tuple(site.name for site in program.latents if few[site.name].flat),
    )


def _with_indices(program: Program) -> Program:
    """The program, with integers for any other features that it cannot be traced without."""

    def traces(indices: list[str]) -> bool:
        try:
            _sketch(program.replace(indices=tuple(indices)), FEW, False)
        except TypeError as error:
            if program.schema is None or "integer" not in str(error):
                raise
            return False
        except jax.errors.NonConcreteBooleanIndexError:
            if program.schema is None:
                raise
            return False
        return True

    if traces([]):
        return program
    assert program.schema is not None
    real = [feature.name for feature in program.schema.features if feature.number_type is not int]
    needed = [name for name in program.source.features if name in real]
    needed += ["x"] if program.source.takes("x") else []
    for name in list(needed):
        if traces(fewer := [other for other in needed if other != name]):
            needed = fewer
    program = program.replace(indices=tuple(needed))
    _check_flags(program)
    return program


def _check_flags(program: Program) -> None:
    """A flag that serves as an index is an integer, of which `~` is not the opposite."""
    assert program.schema is not None
    flags = [
        f.name for f in program.schema.features if f.kind == "flag" and f.name in program.indices
    ]
    if not flags:
        return

    def densities(program: Program, arm: Array, x: Array) -> list[Array]:
        return [log_density(site) for site in sample_sites(program.run(plausible, arm, x)).values()]

    for equation, _, outputs in graph.flatten(
        jax.make_jaxpr(densities)(program, *program.blank_rows(1))
    ).operations:
        if equation.primitive.name == "not" and outputs[0].aval.dtype != bool:
            raise ModelError(
                f"{program.source.name} both indexes by {flags[0]!r} and applies ~ to an integer. "
                f"Index by {flags[0]}.astype(int)."
            )


def _knows_limit(program: Program) -> bool:
    def cut(program: Program) -> Array | None:
        return program.censored({}, *program.blank_rows(FEW), jnp.ones(FEW))

    return jax.eval_shape(cut, program) is not None


def _stray_by_features(program: Program) -> Array | None:
    return strays(program, *program.blank_rows(1), by_features=True)


def _sketch(
    program: Program, rows: int, with_rewards: bool
) -> tuple[dict[str, _Seen], tuple[int, ...] | None]:
    """The sample sites and the shape of the expected reward, without computing anything."""
    found: dict[str, _Seen] = {}

    def trace(program: Program) -> Array | None:
        rewards = {
            site.name: jnp.zeros(rows, int if site.discrete else float) for site in program.observed
        }
        sites = program.run(plausible, *program.blank_rows(rows), rewards if with_rewards else None)
        for name, site in sample_sites(sites).items():
            support = site["fn"].support
            found[name] = _Seen(
                site_shape(site),
                site["is_observed"],
                support.is_discrete and not hasattr(support, "values"),
                jnp.shape(log_density(site)),
                site["value"] is rewards.get(name),
                distributions.mask(site["fn"]) is not True,
                is_weighted(site),
                type(distributions.unwrapped(site["fn"], masks=True)) is dist.ImproperUniform,
                distributions.unwrapped(site["fn"], masks=True).has_enumerate_support,
                censoring.is_censored(site["fn"]),
            )
        if EXPECTED not in sites and (
            close := difflib.get_close_matches(EXPECTED, sites, cutoff=0.9)
        ):
            raise ModelError(
                f"Site {close[0]!r} of {program.source.name} would be ignored. Name it "
                f"{EXPECTED!r} to rank arms by it, or give it a clearly different name."
            )
        return sites[EXPECTED]["value"] if EXPECTED in sites else None

    try:
        mean = jax.eval_shape(trace, program)
    except jax.errors.JAXTypeError as error:
        raise ModelError(
            f"JAX cannot trace {program.source.name}: it uses arm, x, reward, a latent or a float "
            "from params in Python or NumPy code. Replace `if` by jnp.where and np by jnp, and "
            "wrap a table in jnp.asarray before indexing it by arm."
        ) from error
    return found, None if mean is None else mean.shape


def _observed_names(source: Source, few: dict[str, _Seen], more: dict[str, _Seen]) -> list[str]:
    free = [name for name, seen in few.items() if not seen.observed]
    if source.takes("reward"):
        if "reward" in free:
            return ["reward"]
        per_row = [name for name in free if few[name] != more.get(name)]
        if len(per_row) > 1:
            return per_row
    elif named := [name for name in free if source.takes(name)]:
        return named
    raise ModelError(
        f"{source.name} needs an argument reward=None and a site named 'reward' that observes it, "
        f"but its sites are {checks.brief(list(few))}. End it with a line like {_REWARD_LINE}."
    )


def _check_observing(program: Program) -> dict[str, _Seen]:
    name = program.source.name
    try:
        seen, _ = _sketch(program, FEW, True)
    except (TypeError, KeyError) as error:
        if len(program.observed) == 1:
            raise
        names = [site.name for site in program.observed]
        raise ModelError(
            f"{name} has no site named 'reward' and several per-row sites, {names}, so it is given "
            f"its rewards by site name. Write it as fn(arm, {'=None, '.join(names)}=None)."
        ) from error
    for site in program.observed:
        if site.name not in seen or not seen[site.name].holds_reward:
            raise ModelError(
                f"Site {site.name!r} of {name} must observe its argument unchanged, as in "
                f"{_REWARD_LINE}."
            )
        if seen[site.name].density_shape != (FEW,):
            raise ModelError(
                f"Site {site.name!r} of {name} must have one log density for each row, but for "
                f"{FEW} rows their shape is {seen[site.name].density_shape}. Remove to_event, and "
                "check the shapes of its parameters."
            )
    latents = {site: found.shape for site, found in seen.items() if not found.observed}
    if latents != {site.name: site.shape for site in program.latents}:
        raise ModelError(f"{name} must have the same latents whether or not rewards are given.")
    return seen


def _check_discrete(program: Program, seen: dict[str, _Seen]) -> None:
    if endless := [s.name for s in program.latents if s.discrete and not seen[s.name].finite]:
        raise ModelError(
            f"Latent site {endless[0]!r} of {program.source.name} is discrete, and its values "
            "cannot be listed. List them with dist.Categorical, or marginalise it."
        )


def _check_mean(program: Program) -> None:
    if program.overrides_mean:
        return
    try:
        if len(program.observed) == 1:
            jax.eval_shape(lambda p: p.row_means(p.run(plausible, *p.blank_rows(1))), program)
            return
        reason = "its reward has several parts"
    except NotImplementedError:
        reason = "its reward distribution has no mean"
    raise ModelError(
        f"{program.source.name} must say what an arm is worth, because {reason}. Add "
        f'numpyro.deterministic("{EXPECTED}", ...) with one value for each row.'
    )


@partial(lanes.jit, effort="none")
def _probe(program: Program) -> Any:
    """Evaluate rows of every arm at arbitrary latents, together and one at a time."""
    rows = program.arms + MORE
    arm = jnp.concatenate([jnp.arange(program.arms)[::-1], np.arange(MORE) ** 2 % program.arms])
    arm = arm.astype("int32")
    rng = np.random.default_rng(0)

    def noise(shape: tuple[int, ...]) -> Array:
        return jnp.asarray(rng.uniform(-0.5, 0.5, shape))

    def generate(x_centre: float) -> tuple[Array | None, Sites]:
        x = None if program.x_shape is None else noise((rows, *program.x_shape)) + x_centre
        return x, program.run(lambda site: plausible(site, noise), arm, x)

    (x, first), (_, second) = generate(0.5), generate(7.5)
    latents = {site.name: first[site.name]["value"] for site in program.latents}
    reward = {site.name: first[site.name]["value"] for site in program.observed}

    def evaluate(arm: Array, x: Array | None, reward: Any) -> dict[str, Any]:
        sites = program.sites(latents, arm, x, reward)
        densities = {name: log_density(site) for name, site in sample_sites(sites).items()}
        priors = [densities[name].sum() for name in (*latents, *program.factors)]
        return {
            "expected reward of a row": program.row_means(sites),
            "likelihood of a row": sum(densities[name] for name in program.likelihood_sites),
            "prior": jnp.broadcast_to(sum(priors), arm.shape),
        }

    is_stray = strays(program, arm, x, by_features=False, latents=latents)
    together = evaluate(arm, x, reward)
    alone = jax.vmap(evaluate)(*jax.tree.map(lambda column: column[:, None], (arm, x, reward)))
    bounds = {name: widest_bounds(first[name]["fn"], second[name]["fn"]) for name in reward}
    alone = {name: value[:, 0] for name, value in alone.items()}
    return is_stray, (together, alone, bounds, _illegal_arguments(first, second))


def _illegal_arguments(first: Sites, second: Sites) -> dict[tuple[str, str], Array]:
    """Whether each distribution's argument breaks its constraint whatever the latents are."""
    illegal = {}
    for name, site in sample_sites(first).items():
        one, other = (distributions.unwrapped(s["fn"], masks=True) for s in (site, second[name]))
        for argument, constraint in one.arg_constraints.items():
            if argument in vars(one) and not constraints.is_dependent(constraint):
                value = jnp.asarray(getattr(one, argument))
                fixed = jnp.array_equal(value, getattr(other, argument), equal_nan=True)
                illegal[name, argument] = fixed & ~jnp.all(constraint(value))
    return illegal
