"""Recognise conjugate models from their structure, and read off their priors.

Once `forms` has proved that a parameter is affine or monomial in the latents, its values at a few
points settle which latent each entry copies.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from bayesbandit.backend import lanes
from bayesbandit.tracing import forms, linearity
from bayesbandit.tracing.coordinates import Coordinates
from bayesbandit.tracing.distributions import Valued
from bayesbandit.tracing.program import Latents, Program


class NotConjugate(ValueError):
    """The reason why a model has no exact update."""


class Place(NamedTuple):
    """Where a latent site sits among a family's parameters: its value is `role ** power`."""

    name: str
    shape: tuple[int, ...]
    role: str
    power: int


Places = tuple[Place, ...]


class Conjugacy(NamedTuple):
    """A proof that a model is conjugate.

    Attributes
    ----------
    family
        The pair's name, such as "Beta-Bernoulli".
    prior
        The hyperparameters of G groups, each of which has parameters of its own.
    group
        Each arm's group `[K]`, or None if arm k is group k.
    places
        How to rebuild the model's latents from the family's parameters.
    """

    family: str
    prior: dict[str, Any]
    group: np.ndarray | None
    places: tuple[Place, ...]


def assemble(places: tuple[Place, ...], parameters: dict[str, Array]) -> Latents:
    """A model's latents, from a draw of its family's parameters."""
    latents, used = {}, dict.fromkeys(parameters, 0)
    for name, shape, role, power in places:
        start, used[role] = used[role], used[role] + math.prod(shape)
        latents[name] = parameters[role].ravel()[start : used[role]].reshape(shape) ** power
    return latents


def find_conjugacy(program: Program) -> Conjugacy:
    """Prove a program conjugate, or raise NotConjugate. Call in 64-bit mode."""
    if len(program.observed) > 1:
        raise NotConjugate("its reward has several parts")
    if not program.latents:
        raise NotConjugate("it has no latent sites")
    sites = forms.site_forms(program)
    if sites is None:
        raise NotConjugate("its code depends on the number of rows")
    declared = {site.name for site in program.latents + program.observed}
    for name, site in sites.items():
        if name not in declared:
            raise NotConjugate(f"site {name!r} adds a factor to the density")
        if site.weighted or site.family is dist.MaskedDistribution:
            raise NotConjugate(f"site {name!r} is scaled or masked")
        if any(form.tangled for form in site.parameters.values()):
            raise NotConjugate(f"site {name!r} depends on the rewards or on other rows")
    likelihood = sites[program.observed[0].name].family
    if likelihood not in _MATCHERS:
        raise NotConjugate(f"its reward distribution is {likelihood.__name__}")
    return _MATCHERS[likelihood](ParameterProbe(program, sites))


class ParameterProbe:
    """A program's distribution parameters at three points, in terms of its latents' roles."""

    def __init__(self, program: Program, sites: dict[str, forms.SiteForm]) -> None:
        self.program, self.sites = program, sites
        self.reward = program.observed[0].name

    def assign(self, roles: dict[type, tuple[str, int]]) -> None:
        """Give each latent site the role and power listed for its prior, and evaluate."""
        for site in self.program.latents:
            family = self.sites[site.name].family
            if family not in roles:
                likelihood = self.sites[self.reward].family.__name__
                raise NotConjugate(
                    f"site {site.name!r} has a {family.__name__} prior under {likelihood} rewards"
                )
        self.places = tuple(
            Place(site.name, site.shape, *roles[self.sites[site.name].family])
            for site in self.program.latents
        )
        rng, self.points = np.random.default_rng(0), {}
        for role in {place.role: None for place in self.places}:
            size = sum(math.prod(place.shape) for place in self.places if place.role == role)
            # All ones give the coefficients, a ramp the indices, and a random point confirms both.
            ramp = np.exp(np.arange(1, size + 1) / size)
            self.points[role] = np.stack([np.ones(size), ramp, rng.uniform(1, 2, size)])
        self.values = jax.device_get(_evaluate(self.program, self.points, self.places))

    def constant(self, site: str, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """A parameter that depends on neither the latents nor x."""
        form = self.sites[site].parameters[name]
        if not form.constant:
            cause = "other latents" if form.latent else "x"
            raise NotConjugate(f"the {name} of site {site!r} depends on {cause}")
        return np.broadcast_to(self.values[site][name][0], shape).ravel()

    def prior(self, role: str, read: Callable[[type, Callable[[str], Any]], Any]) -> np.ndarray:
        """Hyperparameters `[P, G]` of one role, as `read(family, constant)` gives them by site."""
        parts = [
            read(self.sites[name].family, lambda key, n=name, s=shape: self.constant(n, key, s))  # type: ignore[misc]
            for name, shape, site_role, _ in self.places
            if site_role == role
        ]
        return np.concatenate([np.broadcast_arrays(*part) for part in parts], axis=1)

    def scaled_copy(
        self, site: str, name: str, shape: tuple[int, ...], role: str, power: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The index and coefficient that make a parameter `coefficient * role[index]**power`."""
        form = self.sites[site].parameters[name]
        if form.contextual:
            raise NotConjugate(f"the {name} of site {site!r} depends on x")
        if role in self.points and (form.monomial or (form.affine and power == 1)):
            points = self.points[role]
            ones, ramp, random = (
                np.broadcast_to(v, shape).ravel() for v in self.values[site][name]
            )
            with np.errstate(all="ignore"):
                position = np.nan_to_num(np.log(ramp / ones) / power * points.shape[1])
            index = np.clip(np.rint(position) - 1, 0, points.shape[1] - 1).astype(np.int32)
            if (ones > 0).all() and _same(random, ones * points[2, index] ** power):
                return index, ones
        raise NotConjugate(f"the {name} of site {site!r} is not a plain function of one latent")

    def copy(
        self, name: str, role: str, power: float = 1, events: tuple[int, ...] = ()
    ) -> np.ndarray:
        """The index such that a parameter of the reward is `role[index] ** power`."""
        shape = (self.program.arms, *events)
        index, coefficient = self.scaled_copy(self.reward, name, shape, role, power)
        if not _same(coefficient, 1):
            raise NotConjugate(f"the {name} of site {self.reward!r} is a rescaled latent")
        return index

    def proof(self, family: str, group: np.ndarray, groups: int, **prior: Any) -> Conjugacy:
        return Conjugacy(family, prior, _unless_identity(group, groups), self.places)


@partial(lanes.jit, static=(2,))
def _evaluate(program: Program, points: dict[str, Array], places: tuple[Place, ...]) -> Any:
    arm, x = jnp.arange(program.arms, dtype="int32"), program.blank_rows(program.arms)[1]
    return jax.vmap(lambda at: forms.parameters(program, assemble(places, at), arm, x))(points)


def _same(first: Any, second: Any) -> bool:
    return np.allclose(first, second, rtol=1e-12, atol=0)


def _unless_identity(index: np.ndarray, size: int) -> np.ndarray | None:
    return None if np.array_equal(index, np.arange(size)) else index


def _beta_prior(family: type, constant: Callable[[str], Any]) -> Any:
    if family is dist.Beta:
        return constant("concentration1"), constant("concentration0")
    low, high = constant("low"), constant("high")
    if (low != 0).any() or (high != 1).any():
        raise NotConjugate("its Uniform prior is not on (0, 1)")
    return high, high


def _gamma_prior(family: type, constant: Callable[[str], Any]) -> Any:
    return 1.0 if family is dist.Exponential else constant("concentration"), constant("rate")


def _gamma_roles(role: str) -> dict[type, tuple[str, int]]:
    return {dist.Gamma: (role, 1), dist.Exponential: (role, 1), dist.InverseGamma: (role, -1)}


def _match_bernoulli(probe: ParameterProbe) -> Conjugacy:
    probe.assign({dist.Beta: ("probability", 1), dist.Uniform: ("probability", 1)})
    alpha, beta = probe.prior("probability", _beta_prior)
    group = probe.copy("probs", "probability")
    return probe.proof("Beta-Bernoulli", group, alpha.size, alpha=alpha, beta=beta)


def _match_rate(probe: ParameterProbe) -> Conjugacy:
    probe.assign(_gamma_roles("rate"))
    alpha, beta = probe.prior("rate", _gamma_prior)
    family = f"Gamma-{probe.sites[probe.reward].family.__name__}"
    return probe.proof(family, probe.copy("rate", "rate"), alpha.size, alpha=alpha, beta=beta)


def _match_normal(probe: ParameterProbe) -> Conjugacy:
    program, sites = probe.program, probe.sites
    obstacle = linearity.obstacle(program, sites)
    try:
        return _match_independent_normal(probe)
    except NotConjugate:
        if obstacle is not None and not any(
            sites[s.name].family in _gamma_roles("") for s in program.latents
        ):
            raise NotConjugate(obstacle) from None
        if obstacle is not None:
            raise
    coordinates = Coordinates.of(program, frame_all=True)
    prior = {"coordinates": coordinates, "blocks": linearity.independent_blocks(coordinates, sites)}
    places = tuple(Place(site.name, site.shape, site.name, 1) for site in program.latents)
    return Conjugacy("linear-Gaussian", prior, None, places)


def _match_independent_normal(probe: ParameterProbe) -> Conjugacy:
    probe.assign({dist.Normal: ("mean", 1), **_gamma_roles("precision")})
    group = probe.copy("loc", "mean")
    (mean,) = probe.prior("mean", lambda _, constant: [constant("loc")])
    if "precision" in probe.points:
        return _match_unknown_noise(probe, group, mean)
    (sd,) = probe.prior("mean", lambda _, constant: [constant("scale")])
    by_arm, noise = probe.constant(probe.reward, "scale", group.shape), np.ones(mean.size)
    noise[group] = by_arm
    if not _same(noise[group], by_arm):
        raise NotConjugate("arms that share a mean differ in their noise")
    return probe.proof("Normal-Normal", group, mean.size, mean=mean, sd=sd, noise=noise)


def _match_unknown_noise(probe: ParameterProbe, group: np.ndarray, mean: np.ndarray) -> Conjugacy:
    alpha, beta = probe.prior("precision", _gamma_prior)
    try:
        scales = [
            probe.scaled_copy(place.name, "scale", place.shape, "precision", -0.5)
            for place in probe.places
            if place.role == "mean"
        ]
    except NotConjugate:
        raise NotConjugate("the prior sd of its means is not a multiple of the noise sd") from None
    noise_group, multiple = (np.concatenate(part) for part in zip(*scales, strict=True))
    if not np.array_equal(probe.copy("scale", "precision", -0.5), noise_group[group]):
        raise NotConjugate("a mean's prior and its rewards use different noise latents")
    prior = {"mean": mean, "kappa": multiple**-2, "alpha": alpha, "beta": beta}
    noise_index = _unless_identity(noise_group, alpha.size)
    return probe.proof("Normal-Inverse-Gamma", group, mean.size, **prior, noise_group=noise_index)


def _match_categorical(probe: ParameterProbe) -> Conjugacy:
    probe.assign({dist.Dirichlet: ("probs", 1)})
    size = probe.values[probe.reward]["probs"].shape[-1]
    (alpha,) = probe.prior("probs", lambda _, constant: [constant("concentration")])
    index = probe.copy("probs", "probs", events=(size,)).reshape(-1, size)
    group = index[:, 0] // size
    if any(place.shape[-1] != size for place in probe.places) or not np.array_equal(
        index, group[:, None] * size + np.arange(size)
    ):
        raise NotConjugate("its category probabilities are not one whole Dirichlet vector")
    valued = probe.sites[probe.reward].family is Valued
    values = probe.constant(probe.reward, "values", (size,)) if valued else np.arange(size) * 1.0
    alpha = alpha.reshape(-1, size)
    return probe.proof("Dirichlet-Categorical", group, len(alpha), alpha=alpha, values=values)


_MATCHERS: dict[type, Callable[[ParameterProbe], Conjugacy]] = {
    dist.BernoulliProbs: _match_bernoulli,
    dist.Poisson: _match_rate,
    dist.Exponential: _match_rate,
    dist.Normal: _match_normal,
    dist.CategoricalProbs: _match_categorical,
    Valued: _match_categorical,
}
