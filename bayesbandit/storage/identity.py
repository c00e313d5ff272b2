"""Tell one policy from another across processes, without storing any code.

A model is known by its densities at fixed points, so comments and variable names do not matter,
and a changed constant does.
"""

import dataclasses
import hashlib
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from bayesbandit.backend import lanes
from bayesbandit.core import Space, Support
from bayesbandit.data import checks, labelling
from bayesbandit.envs.generative import Generative
from bayesbandit.models.binding import Binding
from bayesbandit.models.model import Model
from bayesbandit.tracing import Program
from bayesbandit.tracing.distributions import plausible, unwrapped
from bayesbandit.tracing.program import Sites, log_density
from bayesbandit.tracing.truncated import TruncatedNormal

_SPREADS = np.geomspace(0.05, 8, 16)
_REWARDS = (-2.3, 0.0, 0.4, 1.0, 3.0, 57.0)
_FEATURE_ROWS, _LARGEST_INDEX = 128, 1000
_STORED_NAMES = {"RankOneGibbs": "RankOne"}  # classes keep the names that files know them by

RELEASE = "release"
"""An entry that the identities of 0.1.0 lack."""

Part = TypeVar("Part")


def identity(parts: Mapping[str, Any], bindings: Sequence[Binding]) -> dict[str, Any]:
    """Text, or a list of numbers, for each setting of the named `parts` and for their models."""
    found = dict(pair for name, part in parts.items() for pair in _settings(name, part))
    found[RELEASE] = "later"
    for number, binding in enumerate(bindings, 1):
        model = "the model's" if number == 1 else f"model {number}'s"
        rewards = {site: _possible(support) for site, support in binding.checked.supports.items()}
        with lanes.settings():
            probed = jax.device_get(_probe(binding.program, rewards))
        found[f"{model} sites"] = str(sorted(probed))
        found |= {f"{model} {name}": values.tolist() for name, values in probed.items()}
    return found


def difference(stored: Mapping[str, Any], given: Mapping[str, Any]) -> str | None:
    """The first difference, in words. A setting that only one release knows of is none."""
    for name in (name for name in stored if name in given):
        old, new = stored[name], given[name]
        if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
            if not np.allclose(old, new, rtol=1e-11, atol=1e-9 * (len(old) > 1)):
                was = f"was {old[0]:g}, and is now {new[0]:g}" if len(old) == 1 else "differs"
                return f"{name} {was}"
        elif old != new:
            return f"{name} was {checks.brief(old)}, and is now {checks.brief(new)}"
    return None


def is_first_release(stored: Mapping[str, Any]) -> bool:
    return RELEASE not in stored


def as_first_read(part: Part) -> Part:
    """A policy or an environment, with each model as the same line meant it in 0.1.0."""

    def has_model(node: Any) -> bool:
        return isinstance(node, Model | Generative)

    def convert(node: Any) -> Any:
        return node.as_first_read() if has_model(node) else node

    return jax.tree.map(convert, part, is_leaf=has_model)


@cache
def build() -> str:
    """A name for the running code. Within one, traced programs and states keep their form."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    versions = " ".join(map(version, ("jax", "numpyro", "optax")))
    return "build " + digest(versions, *(source.read_bytes() for source in sources))


def code_digest(function: Callable[..., Any], *arguments: Any) -> str:
    """Of a function's traced code and its arguments. It notices any edit, but only in one build."""
    with lanes.settings(), lanes.TRACING:
        traced = jax.jit(function).trace(*arguments)
        code = traced.lower(lowering_platforms=("cpu",)).as_text().encode()
    return digest(code, *jax.tree.leaves(arguments))


def model_digest(program: Program) -> str:
    """The `code_digest` of a model's densities and expected rewards."""

    def evaluate(program: Program, latents: Any, *rows: Any) -> list[jax.Array]:
        sites = program.sites(latents, *rows)
        densities = [log_density(site) for site in sites.values() if site["type"] == "sample"]
        return [*densities, program.row_means(sites)]

    latents = {s.name: np.zeros(s.shape, int if s.discrete else float) for s in program.latents}
    x = None if program.x_shape is None else np.zeros((2, *program.x_shape))
    rewards = {site.name: np.zeros(2) for site in program.observed}
    return code_digest(evaluate, program, latents, np.zeros(2, "int32"), x, rewards)


def digest(*parts: Any) -> str:
    """Of text, bytes and arrays."""
    found = hashlib.sha256()
    for part in parts:
        found.update(part if isinstance(part, bytes) else plain(part).tobytes())
    return found.hexdigest()[:15]


def plain(leaf: Any) -> np.ndarray:
    """A NumPy array, which for a random key holds its words."""
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _settings(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Model):
        yield name, "a model"
    elif dataclasses.is_dataclass(value):
        yield name, _STORED_NAMES.get(type(value).__name__, type(value).__name__)
        if isinstance(value, Space) and (definition := value.definition()):
            yield f"{name}'s definition", [float(zlib.crc32(definition.encode())), 0.0]
        for field in dataclasses.fields(value):
            if field.repr:
                yield from _settings(f"{name}.{field.name}", getattr(value, field.name))
    elif (named := labelling.by_label(value)) is not None:
        yield name, str(sorted(map(str, named)))
        for label, entry in named.items():
            yield from _settings(f"{name}[{str(label)!r}]", entry)
    elif (
        value is None
        or isinstance(value, str | bool)
        or (type(value) is int and abs(value) > 10**10)
    ):
        yield name, str(value)
    elif callable(value):
        yield name, getattr(value, "__name__", type(value).__name__)
    elif isinstance(value, list | tuple) and not all(map(np.isscalar, value)):
        yield name, f"{len(value)} entries"
        for position, entry in enumerate(value):
            yield from _settings(f"{name}[{position}]", entry)
    elif (array := np.asarray(value)).dtype.kind in "biuf":
        flat = np.nan_to_num(array.ravel().astype(float), posinf=1e100, neginf=-1e100)
        yield name, flat.tolist() if flat.size == 1 else [flat.size, float(_digest(flat))]
    else:
        yield name, str(array.tolist()) if array.dtype.kind == "U" else type(value).__name__


def _digest(values: Any) -> Any:
    """A sum that notices order."""
    return (values.ravel() * (2 + np.sin(np.arange(values.size)))).sum()


def _possible(support: Support) -> np.ndarray:
    if support.values is not None:
        return np.resize(support.values, len(_REWARDS))
    inside = np.clip(_REWARDS, support.low, support.high)
    if support.integer:
        return inside.round()
    margin = min(0.1, (support.high - support.low) / 10)
    return np.clip(inside, support.low + margin, support.high - margin)


def _own_mean(program: Program, sites: Sites) -> jax.Array:
    means = program.row_means(sites)
    reward = unwrapped(sites[program.observed[0].name]["fn"], masks=True)
    if program.overrides_mean or not TruncatedNormal.of(reward):
        return means
    return jnp.broadcast_to(reward.mean, means.shape)


def _wave(shape: tuple[int, ...], phase: Any) -> jax.Array:
    return jnp.sin(1.7 * jnp.arange(np.prod(shape, dtype=int)).reshape(shape) + phase)


@lanes.jit
def _probe(program: Program, rewards: dict[str, jax.Array]) -> dict[str, jax.Array]:
    copies = 1 if program.x_shape is None else -(-_FEATURE_ROWS // program.arms)
    arm = jnp.repeat(jnp.arange(program.arms, dtype="int32"), copies * len(_REWARDS))
    reward = {site: jnp.resize(values, arm.shape) for site, values in rewards.items()}

    def features(number: jax.Array) -> jax.Array | None:
        """Values of every size, so that thresholds and tables are reached."""
        if program.x_shape is None:
            return None
        shape = (arm.size, *program.x_shape)
        spread = (jnp.arange(math.prod(shape)).reshape(shape) * 0.618034 + number * 0.001) % 1
        if "x" in program.indices or (program.source.features and program.looks_up_features):
            return jnp.floor(_LARGEST_INDEX**spread) - 1
        return jnp.sign(_wave(shape, 0.3)) * 10 ** (8 * spread - 2)

    def at(number: jax.Array) -> dict[str, jax.Array]:
        def value_of(site: dict[str, Any]) -> Any:
            if site["fn"].support.is_discrete and site["fn"].has_enumerate_support:
                values = site["fn"].enumerate_support()
                return values[number * len(values) // _SPREADS.size]
            phase = zlib.crc32(site["name"].encode()) % 100 + 2.4 * number
            return plausible(
                site, lambda shape: jnp.asarray(_SPREADS)[number] * _wave(shape, phase)
            )

        sites = program.run(value_of, arm, features(number), reward)
        # NumPyro's own densities and means, which stay as they are when ours are refined.
        terms = {
            f"site {name!r}": site["fn"].log_prob(site["value"])
            * (1 if site["scale"] is None else site["scale"])
            for name, site in sites.items()
            if site["type"] == "sample"
        }
        terms["expected reward"] = _own_mean(program, sites)
        return {
            name: _digest(jnp.where(jnp.isfinite(v), jnp.arcsinh(v), 0))
            for name, v in terms.items()
        }

    return jax.lax.map(at, jnp.arange(_SPREADS.size))
