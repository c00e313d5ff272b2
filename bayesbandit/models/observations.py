"""Users' data, checked against a model and packed into rows."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from bayesbandit.backend import lanes
from bayesbandit.core import Support
from bayesbandit.data import checks, labelling, tables
from bayesbandit.inference import fitting
from bayesbandit.inference.history import Columns
from bayesbandit.models.binding import Binding, Layout
from bayesbandit.tracing import Program
from bayesbandit.tracing.contract import index_error, row_limits


class Population(NamedTuple):
    """Visitors' features `[N, ...]` to average over, with their weights."""

    x: np.ndarray
    weights: np.ndarray


def read_design(layout: Layout, arm: Any, x: Any, names: tables.Names) -> tuple[np.ndarray, Any]:
    """Arm indices, and features if the model takes them."""
    program, indices = layout.program, tables.arm_indices(arm, layout.labels)
    if layout.x_shape is None:
        if x is not None:
            raise ValueError(
                f"x was given, but {layout.name} does not take it. Leave it out."
                + " For an arm to compare with, pass control=." * isinstance(x, str)
            )
        return indices, None
    if x is None:
        raise ValueError(f"{layout.name} needs features. Pass x=.")
    features = tables.features("x", x, names)[0]
    if features.shape[1:] != layout.x_shape or features.ndim == 0:
        raise ValueError(f"x must have shape (rows, *{layout.x_shape}), but it has {features.shape}.")
    tables.check_lengths({"arm": indices, "x": features})
    if program is not None and program.indexes_by_x and indices.size:
        check_indices(program, indices, features)
    return indices, features


def read_context(layout: Layout, x: Any, names: tables.Names, are_visitors: bool = False) -> Any:
    """Each arm's features `[K, ...]`; or a `Population` of visitors; or None.

    A table's rows are visitors, unless it is indexed by arm or the features are known to be the
    arms' own. An array's are too, unless there is one for each arm and `are_visitors` is not known.
    """
    shape, labels = layout.x_shape, layout.labels
    if shape is None or x is None:
        return read_design(layout, [], x, names)[1]
    if names and (named := labelling.by_label(x)) is not None:
        x = {name: np.atleast_1d(value) for name, value in named.items()}
    if is_by_arm := labelling.is_by_arm(x, labels):
        x = x.loc[list(labels)]
    features = tables.features("x", x, names)[0]
    features = features[None] if features.shape == shape else features
    are_visitors = are_visitors or hasattr(x, "columns") or isinstance(x, Mapping)
    are_arms = is_by_arm or layout.x_per_arm or (len(features) == len(labels) and not are_visitors)
    if features.shape[1:] != shape or (are_arms and len(features) not in (1, len(labels))):
        raise ValueError(
            f"x must have shape {shape}, or {(len(labels), *shape)} with a row for each arm, but "
            f"it has shape {features.shape}."
        )
    checks.count("the number of rows in x", len(features))
    with lanes.settings():
        if are_arms or len(features) == 1:
            features = np.broadcast_to(features, (len(labels), *shape))
            return read_design(layout, labels, features, None)[1]
        features = read_design(layout, [labels[0]] * len(features), features, None)[1]
    return Population(features, np.ones(len(features)))


def read(binding: Binding, arm: Any, reward: Any, x: Any, names: tables.Names) -> Columns:
    """Checked rows, in the order given."""
    given = by_site(binding.sites, reward)
    tables.check_order({"arm": arm, "x": x, **given})
    indices, features = read_design(binding.layout, arm, x, names)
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
            rows = _padded((arm, x, filled(binding, rewards)))
            with lanes.settings():
                seen = np.asarray(_unmasked(program, *rows)[site])[: arm.size]
        rewards[site] = tables.numbers(site, values, supports[site], seen)
    if binding.checked.has_row_bounds and arm.size:
        _check_row_bounds(binding, arm, x, rewards)
    return rewards


def _check_row_bounds(binding: Binding, arm: np.ndarray, x: Any, rewards: dict[str, Any]) -> None:
    """Refuse a reward beyond a limit that its own row sets, such as a number of trials."""
    with lanes.settings():
        limits = _row_limits(binding.program, *_padded((arm, x, filled(binding, rewards))))
    for site, ends in jax.device_get(limits).items():
        low, high = (end[: arm.size] for end in ends)
        if (bad := (rewards[site] < low) | (rewards[site] > high)).any():
            row = bad.argmax()
            raise ValueError(
                f"{site} has {rewards[site][row]:g} in row {row}, where the model allows only "
                f"{low[row]:g} to {high[row]:g} ({bad.sum():,} such in all). Correct the reward, "
                "or that row's arm or features."
            )


def _padded(columns: Any) -> Any:
    size = fitting.padded_size(len(columns[0]), 4)
    return jax.tree.map(lambda column: np.resize(column, (size, *column.shape[1:])), columns)


_row_limits = lanes.jit(row_limits)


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
