"""A model's latents as one unconstrained vector.

A site whose prior depends on other latents makes a funnel: centred coordinates suit it when data
are plentiful, and non-centred ones when they are scarce. A `Frame` moves between the two, entry by
entry, by standardising each against a Gaussian guess at its conditional posterior.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jax.scipy.special import betaln, gammaln
from numpyro.distributions import biject_to, transforms

from bayesbandit.core import Component
from bayesbandit.tracing import distributions, forms
from bayesbandit.tracing.program import Latents, Program, drawn_density, log_factor


class Frame(NamedTuple):
    """A Gaussian stand-in for the likelihood, `slope * u - precision * u**2 / 2`, for each entry.

    Zeros give non-centred coordinates. A frame only ever changes efficiency, not the posterior.
    """

    precision: Array
    slope: Array

    @classmethod
    def non_centred(cls, size: int) -> "Frame":
        return cls(jnp.zeros(size), jnp.zeros(size))


class Point(NamedTuple):
    """One value of the latents.

    Attributes
    ----------
    position, framed
        The vector in plain unconstrained coordinates, and in the frame's.
    log_priors
        The log prior density of each site's part of `framed`.
    log_jacobian
        What the change from latents to `framed` adds to a log density.
    log_factors
        The log density of each of the program's `factors`.
    """

    latents: Latents
    position: Array
    framed: Array
    log_priors: Array
    log_jacobian: Array
    log_factors: Array


class Coordinates(Component):
    """Maps between a program's latents and vectors. A frame acts on the `framed_sites`."""

    program: Program
    shapes: tuple[tuple[int, ...], ...] = eqx.field(static=True)
    framed_sites: frozenset[str] = eqx.field(static=True)
    has_hierarchy: bool = eqx.field(static=True)
    """Whether a frame's numbers matter."""
    bounded_sites: frozenset[str] = eqx.field(static=True, default=frozenset())
    choice_counts: tuple[int, ...] = eqx.field(static=True, default=())

    @classmethod
    def of(cls, program: Program, frame_all: bool = False) -> "Coordinates":
        """Coordinates that frame the hierarchical and the correlated sites, or all sites."""
        shapes: dict[str, tuple[int, ...]] = {}
        bounded, choices = set(), {}

        def value_of(site: dict[str, Any]) -> Array:
            transform = _to_support(site["fn"])
            if isinstance(transform, _Listing):
                choices[site["name"]] = transform.count
            elif not isinstance(transform, transforms.IdentityTransform):
                bounded.add(site["name"])
            shapes[site["name"]] = tuple(transform.inverse_shape(sizes[site["name"]]))
            return transform(jnp.zeros(shapes[site["name"]]))

        sizes = {site.name: site.shape for site in program.latents}
        jax.eval_shape(lambda program: [program.run_prior(value_of)][:0], program)
        priors = {n: form for n, form in (forms.site_forms(program) or {}).items() if n in sizes}
        correlated = {n for n, form in priors.items() if form.family in _CORRELATED}
        hierarchical = {
            name
            for name, form in priors.items()
            if form.family in _STANDARDISERS
            and (frame_all or any(parameter.latent for parameter in form.parameters.values()))
        }
        ordered = tuple(shapes[site.name] for site in program.latents)
        counts = tuple(choices.get(site.name, 0) for site in program.latents)
        framed = frozenset(correlated | hierarchical)
        return cls(program, ordered, framed, bool(hierarchical), frozenset(bounded), counts)

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def choices(self) -> np.ndarray:
        """How many values `[D]` each discrete entry has, which it numbers from 0. Others have 0."""
        return self.by_entry(self.choice_counts)

    def by_entry(self, by_site: Sequence[Any]) -> np.ndarray:
        return np.repeat(by_site, [math.prod(shape) for shape in self.shapes])

    def at(self, position: Array, frame: Frame | None = None) -> Point:
        """The point at plain unconstrained coordinates."""
        pieces = self._split(position)
        return self._walk(
            frame, lambda name, _, standard: (pieces[name], standard.inverse(pieces[name]))
        )

    def at_framed(self, framed: Array, frame: Frame) -> Point:
        """The point at a frame's coordinates."""
        pieces = self._split(framed)
        return self._walk(
            frame, lambda name, _, standard: (standard.forward(pieces[name]), pieces[name])
        )

    def at_latents(self, latents: Latents) -> Point:
        return self._walk(None, lambda name, transform, _: (transform.inv(latents[name]),) * 2)

    def _walk(self, frame: Frame | None, free_value: Callable[..., Any]) -> Point:
        """Run the prior, since a site's support and frame can depend on the sites before it.

        `free_value(name, transform, standardiser)` gives a site's plain and framed coordinates.
        """
        precision, slope = ({}, {}) if frame is None else map(self._split, frame)
        plain, framed, jacobians, densities = {}, {}, {}, {}

        def value_of(site: dict[str, Any]) -> Array:
            name, standard = site["name"], _Affine(0.0, 1.0)
            if frame is not None and name in self.framed_sites:
                prior = distributions.unwrapped(site["fn"])
                standard = _standardiser(prior, precision[name], slope[name])
            transform = _to_support(site["fn"])
            plain[name], framed[name] = free_value(name, transform, standard)
            free, value = plain[name], transform(plain[name])
            stretch = transform.log_abs_det_jacobian(free, value).sum()
            jacobians[name] = stretch + standard.log_jacobian(free)
            prior = distributions.unwrapped(site["fn"], masks=True)
            if isinstance(standard, _Triangular) and type(prior) is dist.MultivariateNormal:
                densities[name] = dist.Normal().log_prob(framed[name]).sum()
            elif type(prior) in _FREE_DENSITIES:
                density = _FREE_DENSITIES[type(prior)](prior, free).sum()
                densities[name] = density + standard.log_jacobian(free)
            else:
                densities[name] = drawn_density(site | {"value": value}) + jacobians[name]
            return value

        sites = self.program.run_prior(value_of)
        names = [site.name for site in self.program.latents]
        return Point(
            {name: sites[name]["value"] for name in names},
            jnp.concatenate([plain[name].ravel() for name in names]),
            jnp.concatenate([framed[name].ravel() for name in names]),
            jnp.stack([densities[name] for name in names]),
            sum(jacobians.values(), jnp.zeros(())),
            jnp.array([log_factor(sites[name]) for name in self.program.factors], float),
        )

    def _split(self, vector: Array) -> dict[str, Array]:
        pieces = lax.split(vector, [math.prod(shape) for shape in self.shapes])
        return {
            site.name: piece.reshape(shape)
            for site, shape, piece in zip(self.program.latents, self.shapes, pieces, strict=True)
        }


class _Listing:
    """Maps the numbers from 0 to a discrete site's values, as a transform would."""

    def __init__(self, prior: Any) -> None:
        values = distributions.unwrapped(prior, masks=True).enumerate_support(expand=False)
        self.lowest, self.count = jnp.asarray(values, "int32").ravel()[0], len(values)

    def __call__(self, free: Array) -> Array:
        return self.lowest + jnp.round(free).astype("int32")

    def inv(self, value: Array) -> Array:
        return (value - self.lowest).astype(float)

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape

    def log_abs_det_jacobian(self, free: Array, value: Array) -> Array:
        return jnp.zeros(())


def _to_support(prior: Any) -> Any:
    support = distributions.base_support(prior)
    return _Listing(prior) if support.is_discrete else biject_to(support)


class _Affine(NamedTuple):
    """Standardises each entry by its own location and scale."""

    loc: float | Array
    scale: float | Array

    def forward(self, framed: Array) -> Array:
        return self.loc + self.scale * framed

    def inverse(self, free: Array) -> Array:
        return (free - self.loc) / self.scale

    def log_jacobian(self, free: Array) -> Array:
        return jnp.broadcast_to(jnp.log(self.scale), free.shape).sum()


class _Triangular(NamedTuple):
    """Standardises a vector by its mean and its covariance's Cholesky factor."""

    loc: Array
    tril: Array

    def forward(self, framed: Array) -> Array:
        return self.loc + jnp.einsum("...ij,...j->...i", self.tril, framed)

    def inverse(self, free: Array) -> Array:
        tril = jnp.broadcast_to(self.tril, (*free.shape, free.shape[-1]))
        return jax.scipy.linalg.solve_triangular(tril, (free - self.loc)[..., None], lower=True)[
            ..., 0
        ]

    def log_jacobian(self, free: Array) -> Array:
        diagonal = jnp.diagonal(self.tril, axis1=-2, axis2=-1)
        return jnp.broadcast_to(jnp.log(diagonal), free.shape).sum()


class _Walk(NamedTuple):
    """Standardises each entry as a `step` from `pull` times the entry before it."""

    step: _Affine
    pull: Array

    def forward(self, framed: Array) -> Array:
        def walk(before: Array, own: tuple[Array, Array]) -> tuple[Array, Array]:
            return (own[0] + own[1] * before,) * 2

        steps, pulls = (jnp.moveaxis(a, -1, 0) for a in (self.step.forward(framed), self.pull))
        return jnp.moveaxis(lax.scan(walk, jnp.zeros_like(steps[0]), (steps, pulls))[1], 0, -1)

    def inverse(self, free: Array) -> Array:
        before = jnp.concatenate([jnp.zeros_like(free[..., :1]), free[..., :-1]], axis=-1)
        return self.step.inverse(free - self.pull * before)

    def log_jacobian(self, free: Array) -> Array:
        return self.step.log_jacobian(free)


def _standardiser(prior: Any, precision: Array, slope: Array) -> Any:
    if type(prior) in _CORRELATED:
        return _Triangular(prior.loc, prior.scale_tril)
    loc, scale = _STANDARDISERS[type(prior)](prior)
    narrowed = scale * lax.rsqrt(1 + precision * scale**2)
    entries = _Affine(loc + (slope - precision * loc) * narrowed**2, narrowed)
    if type(prior) is dist.GaussianRandomWalk:
        return _Walk(entries, 1 / (1 + precision * scale**2))
    return entries


def _vector_scale(prior: Any) -> tuple[float, Array]:
    return 0.0, jnp.expand_dims(prior.scale, tuple(range(-prior.event_dim, 0)))


def _log_gamma_variance(shape: Array) -> Array:
    return (1 + 1 / shape) / shape


def _beta_odds(prior: Any) -> tuple[Array, Array]:
    a, b = prior.concentration1, prior.concentration0
    return jnp.log(a / b), jnp.sqrt(_log_gamma_variance(a) + _log_gamma_variance(b))


def _odds_density(prior: Any, odds: Array) -> Array:
    a, b = prior.concentration1, prior.concentration0
    return a * jax.nn.log_sigmoid(odds) + b * jax.nn.log_sigmoid(-odds) - betaln(a, b)


def _log_gamma_density(prior: Any, free: Array) -> Array:
    scaled = free + jnp.log(prior.rate)
    return prior.concentration * scaled - jnp.exp(scaled) - gammaln(prior.concentration)


# Densities of the unconstrained value, for families whose values round to 0 or 1 at small shapes.
_FREE_DENSITIES: dict[type, Callable[[Any, Array], Array]] = {
    dist.Beta: _odds_density,
    dist.BetaProportion: _odds_density,
    dist.Gamma: _log_gamma_density,
}

_CORRELATED = (dist.MultivariateNormal, dist.MultivariateStudentT)

# Roughly the location and scale of each family's unconstrained value.
_STANDARDISERS: dict[type, Callable[[Any], tuple[Any, Any]]] = {
    **dict.fromkeys(
        (
            dist.Normal,
            dist.LogNormal,
            dist.StudentT,
            dist.Cauchy,
            dist.Laplace,
            dist.Logistic,
            dist.Gumbel,
            dist.SoftLaplace,
            dist.AsymmetricLaplace,
        ),
        lambda prior: (prior.loc, prior.scale),
    ),
    **dict.fromkeys((dist.HalfNormal, dist.HalfCauchy), lambda prior: (jnp.log(prior.scale), 1.0)),
    **dict.fromkeys((dist.Beta, dist.BetaProportion), _beta_odds),
    **dict.fromkeys((dist.GaussianRandomWalk, dist.ZeroSumNormal), _vector_scale),
    dist.Weibull: lambda prior: (jnp.log(prior.scale), 1 / prior.concentration),
    dist.InverseGamma: lambda prior: (
        jnp.log(prior.rate / prior.concentration),
        jnp.sqrt(_log_gamma_variance(prior.concentration)),
    ),
    dist.Exponential: lambda prior: (-jnp.log(prior.rate), 1.0),
    dist.Gamma: lambda prior: (
        jnp.log(prior.concentration / prior.rate),
        jnp.sqrt(_log_gamma_variance(prior.concentration)),
    ),
}
