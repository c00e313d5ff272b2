"""Users' data, checked against a model and packed into rows."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from bayesbandit import checks, lanes, tables
from bayesbandit.core import Support
from bayesbandit.inference.history import Columns
from bayesbandit.models import fitting
from bayesbandit.models.binding import Binding
from bayesbandit.tracing import Program
from bayesbandit.tracing.contract import index_error


class Population(NamedTuple):
    """Visitors' features `[N, ...]` to average over, with their weights."""

    x: np.ndarray
    weights: np.ndarray


def read_design(binding: Binding, arm: Any, x: Any, names: tables.Names) -> tuple[np.ndarray, Any]:
    """Arm indices, and features if the model takes them."""
    program, indices = binding.program, tables.arm_indices(arm, binding.labels)
    if program.x_shape is None:
        if x is not None:
            raise ValueError(
                f"x was given, but {program.source.name} does not take it. Leave it out."
                + " For an arm to compare with, pass control=." * isinstance(x, str)
            )
        return indices, None
    if x is None:
        raise ValueError(f"{program.source.name} needs features. Pass x=.")
    features = tables.features("x", x, names)[0]
    if features.shape[1:] != program.x_shape or features.ndim == 0:
        raise ValueError(
            f"x must have shape (rows, *{program.x_shape}), but it has {features.shape}."
        )
    tables.check_lengths({"arm": indices, "x": features})
    if program.indexes_by_x and indices.size:
        check_indices(program, indices, features)
    return indices, features


def read_context(binding: Binding, x: Any, names: tables.Names) -> Any:
    """Each arm's features `[K, ...]`, from one row or a row for each; a `Population`; or None."""
    shape, labels = binding.program.x_shape, binding.labels
    if shape is None or x is None:
        return read_design(binding, [], x, names)[1]
    if names and (named := checks.by_label(x)) is not None:
        x = {name: np.atleast_1d(value) for name, value in named.items()}
    if tables.is_by_arm(x, labels):
        x = x.loc[list(labels)]
    features = tables.features("x", x, names)[0]
    if features.shape not in (shape, (1, *shape), (len(labels), *shape)):
        if features.shape[1:] == shape and len(features):
            with lanes.settings():
                features = read_design(binding, [labels[0]] * len(features), features, None)[1]
            return Population(features, np.ones(len(features)))
        raise ValueError(
            f"x must have shape {shape}, or {(len(labels), *shape)} with a row for each arm, but "
            f"it has shape {features.shape}."
        )
    with lanes.settings():
        return read_design(binding, labels, np.broadcast_to(features, (len(labels), *shape)), None)[
            1
        ]


def read(binding: Binding, arm: Any, reward: Any, x: Any, names: tables.Names) -> Columns:
    """Checked rows, in the order given."""
    given = by_site(binding.sites, reward)
    tables.check_order({"arm": arm, "x": x, **given})
    indices, features = read_design(binding, arm, x, names)
    return Columns(
        indices, features, filled(binding, read_rewards(binding, indices, features, given))
    )


def by_site(sites: Sequence[str], reward: Any) -> dict[str, Any]:
    """A reward's parts by name."""
    if len(sites) == 1 and not isinstance(reward, Mapping):
        return {sites[0]: reward}
    given = list(getattr(reward, "columns", reward if isinstance(reward, Mapping) else []))
    if any(site not in given for site in sites):
        raise ValueError(f"reward must be a dict or DataFrame with entries {list(sites)}.")
    return {site: reward[site] for site in sites}


def read_rewards(
    binding: Binding, arm: np.ndarray, x: Any, given: dict[str, Any]
) -> dict[str, np.ndarray]:
    """Checked rewards. Those that a mask hides, such as the amount of no purchase, become NaN."""
    program, supports = binding.program, binding.checked.supports
    given = {site: tables.vector(site, values) for site, values in given.items()}
    tables.check_lengths({"arm": arm, **given})
    rewards = {site: np.full(arm.size, np.nan) for site in given}
    for site, values in given.items():
        seen: Any = True
        if program.has_masks and arm.size:
            size = fitting.padded_size(arm.size, 4)
            rows = jax.tree.map(
                lambda c, n=size: np.resize(c, (n, *c.shape[1:])),
                (arm, x, filled(binding, rewards)),
            )
            with lanes.settings():
                seen = np.asarray(_unmasked(program, *rows)[site])[: arm.size]
        rewards[site] = tables.numbers(site, values, supports[site], seen)
    return rewards


def filled(binding: Binding, rewards: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Rewards with legal values in place of the hidden ones."""
    supports = binding.checked.supports
    return {k: np.where(np.isnan(v), _inside(supports[k]), v) for k, v in rewards.items()}


def _inside(support: Support) -> float:
    return (
        float(np.clip(1, support.low, support.high))
        if support.values is None
        else support.values[0]
    )


@lanes.jit
def _unmasked(program: Program, arm: Any, x: Any, reward: Any) -> dict[str, Any]:
    return program.masks(arm, x, reward)


def check_indices(program: Program, arm: np.ndarray, x: np.ndarray) -> None:
    whole = Support(0, integer=True).contains(x).reshape(len(x), -1).all(axis=1)
    if not whole.all():
        raise ValueError(
            f"{program.source.name} indexes by x, so x must hold whole numbers from 0, but row "
            f"{whole.argmin()} has {x[whole.argmin()]}."
        )
    error = index_error(lambda p, *rows: p.row_means(p.sites({}, *rows)), program, arm, x)
    if (message := error.get()) is not None:
        raise ValueError(f"{program.source.name} indexes past the end of an array by x: {message}")
