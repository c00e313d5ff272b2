"""A reward that is a vector, as one site for each entry. The last site holds the joint density."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.distributions import constraints

from bayesbandit.tracing import distributions

MOST_ENTRIES = 100


def entry_names(name: str, size: int) -> list[str]:
    return [f"{name}[{index}]" for index in range(size)]


def whole_name(sites: Sequence[str]) -> str | None:
    """The vector whose entries these sites are, if they are."""
    name = sites[0].removesuffix("[0]")
    return name if list(sites) == entry_names(name, len(sites)) else None


def by_entry(function: Callable[..., Any], name: str, size: int) -> Any:
    """The function, with an argument and a site for each entry of the site `name`."""
    names = entry_names(name, size)

    def placeholder(site: dict[str, Any]) -> Array | None:
        is_wanted = site["name"] == name and site["value"] is None
        return distributions.plausible(site) if is_wanted else None

    def model(arm: Array, **arguments: Any) -> None:
        given: Mapping[str, Any] = arguments.pop(name, None) or arguments
        entries: list[Any] = [given.get(each) for each in names]
        arguments = {key: value for key, value in arguments.items() if key not in names}
        arguments[name] = None if entries[0] is None else jnp.stack(entries, axis=-1)
        hidden = handlers.block(hide=[name])
        with hidden, handlers.trace() as seen, handlers.substitute(substitute_fn=placeholder):
            function(arm, **arguments)
        vector = _Vector(seen[name])
        for index, (each, entry) in enumerate(zip(names, entries, strict=True)):
            vector.values.append(numpyro.sample(each, Entry(vector, index), obs=entry))

    return model


class _Vector:
    """What the entries of one run share: the site, their `values` so far, and any joint draw."""

    def __init__(self, site: dict[str, Any]) -> None:
        self.distribution, self.scale = site["fn"], site["scale"]
        self.values: list[Array] = []
        self.drawn: Any = None


class Entry(dist.Distribution):
    """One entry of each row's vector."""

    def __init__(self, vector: _Vector, index: int) -> None:
        self._vector, self._index = vector, index
        super().__init__(batch_shape=vector.distribution.shape()[:1], validate_args=False)

    @property
    def support(self) -> Any:
        whole = distributions.base_support(self._vector.distribution)
        if whole.is_discrete:
            return whole if whole is constraints.boolean else constraints.nonnegative_integer
        if whole is constraints.simplex:
            return constraints.unit_interval
        return whole if whole is constraints.positive else constraints.real

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        if self._index == 0:
            self._vector.drawn = distributions.draw(key, self._vector.distribution)
        return self._vector.drawn[:, self._index]

    def is_possible(self) -> Array:
        """Whether each row's whole vector is, given the values that the entries took."""
        vector = self._vector
        is_inside = distributions.base_support(vector.distribution)(jnp.stack(vector.values, -1))
        return is_inside.reshape(len(is_inside), -1).all(axis=1)

    def log_prob(self, value: Array) -> Array:
        vector = self._vector
        if self._index < len(vector.values) - 1:
            return jnp.zeros(self.batch_shape)
        density = vector.distribution.log_prob(jnp.stack(vector.values, axis=-1))
        density = density if vector.scale is None else vector.scale * density
        return jnp.where(self.is_possible(), density.reshape(len(density), -1).sum(1), -jnp.inf)
