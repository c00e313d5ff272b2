"""A NumPyro function as a pytree that can be run on rows with given latents."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.primitives import Messenger

from bayesbandit.backend import lanes
from bayesbandit.core import Component
from bayesbandit.data.labelling import Labels
from bayesbandit.data.schema import Schema
from bayesbandit.tracing import censoring, distributions, marginal, observing, vectors
from bayesbandit.tracing.captured import with_own_arrays
from bayesbandit.tracing.distributions import plausible
from bayesbandit.tracing.observing import Observation

Latents = dict[str, Array]
Sites = dict[str, dict[str, Any]]

EXPECTED = "expected_reward"


class ModelError(ValueError):
    """A model that cannot be used as a bandit."""


@dataclass(frozen=True, eq=False)
class Source:
    """A function and its untraced keyword arguments.

    Sources compare by identity, so code compiled for one model never serves another.
    """

    function: Callable[..., Any]
    settings: Mapping[str, Any]
    features: tuple[str, ...] = field(default=(), repr=False)
    """The arguments that take a column each."""
    levels: Mapping[str, Labels] = field(default_factory=dict, repr=False)
    """For a category, the labels that its codes stand for, if the model fixes them."""
    encodes: bool = field(default=False, repr=False)
    """Whether `x` gets an indicator for each level of a category."""

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "the model")

    @property
    def takes_features(self) -> bool:
        return bool(self.features) or self.takes("x")

    def takes(self, argument: str) -> bool:
        return argument in self._arguments

    @property
    def optional_arguments(self) -> list[str]:
        """Those that are None unless given, any of which may be a reward."""
        arguments = inspect.signature(self.function).parameters.values()
        return [
            a.name for a in arguments if a.default is None and a.name not in ("x", *self.settings)
        ]

    @cached_property
    def _arguments(self) -> frozenset[str]:
        return frozenset(inspect.signature(self.function).parameters)


class Site(NamedTuple):
    """A sample site's name and shape, and whether its values are whole numbers."""

    name: str
    shape: tuple[int, ...]
    discrete: bool


class Program(Component):
    """A model's function, with its traced parameters and the sites that it was found to have.

    A `reward` is `[N]`, or a dict of `[N]` by site name where the model observes several sites.
    """

    params: dict[str, Any]
    source: Source = eqx.field(static=True)
    arms: int = eqx.field(static=True)
    schema: Schema | None = eqx.field(static=True)
    latents: tuple[Site, ...] = eqx.field(static=True, default=())
    observed: tuple[Site, ...] = eqx.field(static=True, default=())
    factors: tuple[str, ...] = eqx.field(static=True, default=())
    """Other observed sites, which belong to the prior, and latents under a scale or mask."""
    row_factors: tuple[str, ...] = eqx.field(static=True, default=())
    """Other observed sites with one density for each row, which belong to the likelihood."""
    has_masks: bool = eqx.field(static=True, default=False)
    indices: tuple[str, ...] = eqx.field(static=True, default=())
    """The features, or "x", that it can take only as integers."""
    looks_up_features: bool = eqx.field(static=True, default=False)
    """Whether some features would make it read past the end of an array."""
    overrides_mean: bool = eqx.field(static=True, default=False)
    observations: tuple[Observation, ...] = eqx.field(static=True, default=())
    """How its sites observe their arguments, if any has another name or a transform."""
    row_latent: tuple[str, str] | None = eqx.field(static=True, default=None)
    """A site that each row has for itself, and the observed site that it is merged with."""
    vector: tuple[str, int] | None = eqx.field(static=True, default=None)
    """The name and length of a reward that is a vector, each of whose entries is then a site."""
    censors: bool = eqx.field(static=True, default=False)
    """Whether it cuts off its reward at a limit that it knows."""
    learnt_params: tuple[str, ...] = eqx.field(static=True, default=())
    """Sites of `numpyro.param` that it treats as latents with flat priors."""
    flat_sites: tuple[str, ...] = eqx.field(static=True, default=())
    """The latents whose priors are improper."""

    @property
    def x_shape(self) -> tuple[int, ...] | None:
        return None if self.schema is None else self.schema.shape

    def run(
        self,
        value_of: Callable[[dict[str, Any]], Any],
        arm: Array,
        x: Array | None = None,
        reward: Any = None,
    ) -> Sites:
        """Trace the function, asking `value_of(site)` for each value that is not observed."""
        function, arguments = with_own_arrays(self.source.function), self.arguments(x, reward)
        if self.learnt_params:
            function = _Flattening(function, self.learnt_params)
        if self.observations:
            function = observing.as_given(function, self.observations)
        if self.row_latent:
            function = marginal.without(function, *self.row_latent, EXPECTED)
        if self.vector:
            function = vectors.by_entry(function, *self.vector)

        def unobserved(site: dict[str, Any]) -> Any:
            return value_of(site) if site["type"] == "sample" and site["value"] is None else None

        model = handlers.substitute(function, substitute_fn=unobserved)
        with lanes.TRACING:
            return handlers.trace(handlers.seed(model, 0)).get_trace(arm, **arguments)

    def arguments(self, x: Array | None, reward: Any) -> dict[str, Any]:
        """The function's keyword arguments."""
        arguments = with_own_arrays(self.source.settings) | jax.tree.map(jnp.asarray, self.params)
        if self.schema is not None:
            arguments |= self._features(self.schema, jnp.asarray(x))
        if reward is not None:
            given = self.by_site(reward)
            typed = {s.name: _as_observed(given[s.name], s.discrete) for s in self.observed}
            arguments |= (
                {"reward": self.from_sites(typed)} if self.source.takes("reward") else typed
            )
        return arguments

    def _features(self, schema: Schema, x: Array) -> dict[str, Array]:
        """Each feature that the function names, in its own type; and all of them, if it takes x."""
        arguments = {}
        for feature, columns in schema.split(x):
            if (name := feature.name) in self.source.features:
                kind = int if name in self.indices else feature.number_type
                arguments[name] = feature.value(columns).astype(kind)
                if (own := self.source.levels.get(name, feature.levels)) != feature.levels:
                    arguments[name] = _looked_up([*map(own.index, feature.levels)], arguments[name])
        if self.source.takes("x"):
            matrix = schema.indicators(x) if self.source.encodes else _as_numbers(schema, x)
            arguments["x"] = matrix.astype(int if "x" in self.indices else float)
        return arguments

    def sites(
        self, latents: Latents, arm: Array, x: Array | None = None, reward: Any = None
    ) -> Sites:
        """The trace at given latents. Without rewards, the observed sites hold placeholders."""

        def value_of(site: dict[str, Any]) -> Any:
            return latents[site["name"]] if site["name"] in latents else plausible(site)

        return self.run(value_of, arm, x, reward)

    def run_prior(self, value_of: Callable[[dict[str, Any]], Any]) -> Sites:
        """The trace of a run whose rows do not matter, with `value_of` asked only for latents."""
        return self.run(value_of, *self.blank_rows(1), {s.name: jnp.ones(1) for s in self.observed})

    @property
    def likelihood_sites(self) -> tuple[str, ...]:
        return tuple(site.name for site in self.observed) + self.row_factors

    def log_likelihoods(self, latents: Latents, arm: Array, x: Array | None, reward: Any) -> Array:
        """The log density `[sites, N]` of each row, at each of the `likelihood_sites`."""
        sites = self.sites(latents, arm, x, reward)
        return jnp.stack([log_density(sites[name]) for name in self.likelihood_sites])

    def masks(self, arm: Array, x: Array | None, reward: Any) -> dict[str, Array]:
        """Whether each row `[N]` of each observed site counts in the likelihood."""
        sites = self.sites({}, arm, x, reward)
        masks = {site.name: distributions.mask(sites[site.name]["fn"]) for site in self.observed}
        return {name: jnp.broadcast_to(mask, arm.shape) for name, mask in masks.items()}

    def by_site(self, reward: Any) -> dict[str, Any]:
        """Rewards as a dict by observed site."""
        return dict(reward) if isinstance(reward, Mapping) else {self.observed[0].name: reward}

    def from_sites(self, values: Mapping[str, Any]) -> Any:
        """The reverse of `by_site`."""
        named = {site.name: values[site.name] for site in self.observed}
        return named if len(named) > 1 else named[self.observed[0].name]

    def sample_prior(self, key: Array, given: Latents | None = None) -> Latents:
        """Draw the latents that are not `given`, each from its prior given the earlier ones."""
        names = [site.name for site in self.latents]

        def value_of(site: dict[str, Any]) -> Any:
            name = site["name"]
            if given and name in given:
                return given[name]
            prior = site["fn"].expand_by(site["kwargs"].get("sample_shape", ()))
            return distributions.draw(jax.random.fold_in(key, names.index(name)), prior)

        sites = self.run_prior(value_of)
        return {name: sites[name]["value"] for name in names}

    def sample_reward(
        self, key: Array, latents: Latents, arm: Array, x: Array | None = None
    ) -> Any:
        """Draw a reward for each row."""
        names = [site.name for site in self.observed]

        def value_of(site: dict[str, Any]) -> Any:
            name = site["name"]
            if name in latents:
                return latents[name]
            site_key = key if len(names) == 1 else jax.random.fold_in(key, names.index(name))
            return distributions.draw(site_key, site["fn"])

        sites = self.run(value_of, arm, x)
        drawn = self.from_sites({name: sites[name]["value"].astype(float) for name in names})
        return self.censored(latents, arm, x, drawn) if self.censors else drawn

    def censored(self, latents: Latents, arm: Array, x: Array | None, drawn: Array) -> Array | None:
        """Rewards cut off at the model's limit, or None if it has none."""
        name = self.observed[0].name
        return censoring.censored(lambda own: self.sites(latents, arm, x, own)[name]["fn"], drawn)

    def expected_reward(self, latents: Latents, x: Array | None = None) -> Array:
        """Each arm's expected reward `[K]`, at features `x[K, ...]` if the model takes any."""
        return self.row_means(self.sites(latents, jnp.arange(self.arms, dtype="int32"), x))

    def row_means(self, sites: Sites) -> Array:
        """The expected reward of each row of a trace."""
        if self.overrides_mean:
            return jnp.asarray(sites[EXPECTED]["value"]).astype(float)
        return distributions.mean(sites[self.observed[0].name]["fn"])

    def signal_to_noise(self, latents: Latents, x: Array | None = None) -> Array:
        """The largest ratio of a reward's mean to its sd; infinite where either is unknown."""
        sites = self.sites(latents, jnp.arange(self.arms, dtype="int32"), x)
        bases = [distributions.unwrapped(sites[s.name]["fn"], masks=True) for s in self.observed]
        try:
            ratios = [jnp.max(jnp.abs(base.mean) / jnp.sqrt(base.variance)) for base in bases]
        except NotImplementedError:
            return jnp.asarray(jnp.inf)
        return jnp.stack(ratios).max()

    def require_proper(self, purpose: str, known: Collection[str] = ()) -> None:
        """Raise if a latent that is not `known` cannot be drawn from its prior."""
        if flat := [name for name in self.flat_sites if name not in known]:
            kind = (
                "is a numpyro.param" if flat[0] in self.learnt_params else "has an improper prior"
            )
            raise ModelError(
                f"Site {flat[0]!r} of {self.source.name} {kind}, but {purpose}. Give it a prior, "
                f"as in numpyro.sample({flat[0]!r}, dist.Normal(0, 10)), or if it is known, pass "
                "it in params=."
            )

    def blank_rows(self, rows: int) -> tuple[Array, Array | None]:
        """Arms and features for a run whose rows do not matter."""
        x = None if self.x_shape is None else jnp.zeros((rows, *self.x_shape))
        return jnp.zeros(rows, "int32"), x


class _Flattening(Messenger):
    """Makes some `numpyro.param` sites latent, with flat priors over their constraints."""

    def __init__(self, function: Callable[..., Any], names: tuple[str, ...]) -> None:
        super().__init__(function)
        self.names = names

    def process_message(self, message: dict[str, Any]) -> None:
        if message["type"] == "param" and message["name"] in self.names:
            support = message["kwargs"].get("constraint", dist.constraints.real)
            prior = dist.ImproperUniform(support, (), jnp.shape(message["args"][0]))
            message.update(value=numpyro.sample(message["name"], prior), stop=True)


def sample_sites(sites: Sites) -> Sites:
    return {name: site for name, site in sites.items() if site["type"] == "sample"}


def log_density(site: dict[str, Any]) -> Array:
    """The log density of a sample site's value, entry by entry."""
    density = distributions.log_prob(site["fn"], site["value"])
    return density if site["scale"] is None else site["scale"] * density


def is_weighted(site: dict[str, Any]) -> bool:
    """Whether a scale or mask makes a site's density differ from the one that it draws from."""
    return site["scale"] is not None or distributions.mask(site["fn"]) is not True


def drawn_density(site: dict[str, Any]) -> Array:
    """The total log density of a site's value, without any scale or mask."""
    if not is_weighted(site):
        return log_density(site).sum()
    return distributions.log_prob(distributions.unwrapped(site["fn"], True), site["value"]).sum()


def log_factor(site: dict[str, Any]) -> Array:
    """What one of the `factors` adds to the log density that the prior is drawn from."""
    whole = log_density(site).sum()
    return whole if site["is_observed"] else whole - drawn_density(site)


def _looked_up(values: Sequence[Any], codes: Array) -> Array:
    return jnp.asarray(values).at[codes.astype("int32")].get(mode="clip")


def _as_numbers(schema: Schema, x: Array) -> Array:
    """`x`, with their own values in place of the codes of categories that are numbers."""
    numeric = [
        f for f in schema.categories if not any(isinstance(level, str) for level in f.levels)
    ]
    if not numeric:
        return x
    parts = [_looked_up(f.levels, own) if f in numeric else own for f, own in schema.split(x)]
    return jnp.concatenate(parts, axis=-1)


def _as_observed(reward: Array, discrete: bool) -> Array:
    return jnp.asarray(reward).astype(int if discrete else float)
